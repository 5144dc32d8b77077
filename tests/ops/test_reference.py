"""Results recorded from MXNet 1.9.1, PaddlePaddle 3.3.1 and BigDL 2.4.0; each names its source.

The frameworks' numbers stand as they were given, so the elements where they are wrong, or disagree
with each other, are left out below.
"""

import json
import pathlib

import jax
import numpy as np
import pytest

import jaxops

CASES = json.loads(pathlib.Path(__file__).with_name("reference_cases.json").read_text())
NAMES = {"cadd": "add", "cmul": "mul"}
TOLERANCES = {"float16": 5e-3, "float32": 1e-5, "float64": 1e-12}
# The frameworks compute these to about float32's accuracy, whatever the dtype.
COARSE = {"gelu", "hard_sigmoid", "leaky_relu", "prelu", "elu", "selu", "softplus"}


def read(array):
    data = [float(v) if isinstance(v, str) else v for v in array["data"]]
    return np.array(data, array["dtype"]).reshape(array["shape"])


def disputed(case, inputs):
    """Where the value, and where the gradient of the first input, cannot be compared."""
    path, op, x = case["id"].split("/")[0], case["op"], inputs[0]
    if op == "pad":
        return False, False
    if op.endswith("criterion"):
        difference = x - inputs[1]
        return False, np.isnan(difference) | ((difference == 0) & (op == "abs_criterion"))
    value = np.isnan(x) & (op in ("relu", "relu6", "exp"))
    gradient = np.isnan(x)
    if op in ("silu", "gelu", "mish", "softsign", "hard_swish") or path.startswith("paddle"):
        # Several give NaN at infinity, where jaxops gives the limit.
        value = value | (np.isinf(x) & np.isnan(read(case["output"])))
        gradient = gradient | (np.isinf(x) & ~np.isfinite(read(case["grads"][0])))
    faults = {
        ("bigdl", "abs"): x == 0,
        ("paddle-native", "leaky_relu"): x == 0,
        ("paddle-native", "sqrt"): (x == 0) & np.signbit(x),
        ("mxnet-native", "selu"): x < 0,
        ("mxnet-onednn", "selu"): x < 0,
        ("mxnet-onednn", "elu"): (x > 0) & (x < 2e-8),
        ("paddle-native", "silu"): x <= -87,
        ("paddle-onednn", "mish"): x > 6e4,
        ("paddle-native", "gelu"): abs(x) > 6e4,
        ("paddle-onednn", "gelu"): abs(x) > 6e4,
    }
    gradient = gradient | faults.get((path, op), False)
    if op in ("relu", "abs"):
        flat = x <= 0 if op == "relu" else x == 0
        gradient = gradient | (flat & ~np.isfinite(read(case["cotangent"])))
    return value, gradient


def check(case):
    inputs = [read(array) for array in case["inputs"]]

    def op(*args):
        return getattr(jaxops, NAMES.get(case["op"], case["op"]))(*args, **case["params"])

    def compare(actual, recorded, skip):
        expected = read(recorded)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        tol = max(TOLERANCES.get(recorded["dtype"], 0), 1e-6 if case["op"] in COARSE else 0)
        keep = ~np.broadcast_to(skip, expected.shape)
        if case["op"] == "pad":
            np.testing.assert_array_equal(np.asarray(actual), expected)
        np.testing.assert_allclose(np.asarray(actual)[keep], expected[keep], rtol=tol, atol=tol)

    with np.errstate(invalid="ignore"):
        skip_value, skip_gradient = disputed(case, inputs)
    if case["cotangent"] is None:
        compare(op(*inputs), case["output"], skip_value)
        return
    value, pullback = jax.vjp(op, *inputs)
    compare(value, case["output"], skip_value)
    gradients = pullback(read(case["cotangent"]))
    compare(gradients[0], case["grads"][0], skip_gradient)
    if len(inputs) == 2 and case["grads"][1] is not None and "/nonfinite/" not in case["id"]:
        compare(gradients[1], case["grads"][1], False)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
@pytest.mark.sweep
def test_matches_the_frameworks(case, x64):
    check(case)
