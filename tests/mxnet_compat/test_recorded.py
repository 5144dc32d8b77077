"""jaxops against what MXNet 1.9.1 gave for the same code."""

import importlib
import json
import pathlib

import jax
import numpy as np
import pytest
from mxnet_compat import classes
from mxnet_compat.calls import CALLS, cotangent
from mxnet_compat.expressions import LINES, encode, evaluate

import jaxops.mxnet as mx

RECORDED = json.loads(pathlib.Path(__file__).with_name("recorded.json").read_text())
TOLERANCES = {"float16": 1e-3, "float32": 1e-6, "float64": 1e-13}


def assert_matches(actual, recorded):
    if isinstance(recorded, list):
        assert isinstance(actual, list)
        for pair in zip(actual, recorded, strict=True):
            assert_matches(*pair)
    elif isinstance(recorded, dict):
        assert isinstance(actual, dict)
        assert (actual["dtype"], actual["shape"]) == (recorded["dtype"], recorded["shape"])
        tol = TOLERANCES.get(recorded["dtype"], 0)
        np.testing.assert_allclose(actual["data"], recorded["data"], rtol=tol, atol=tol)
    else:
        assert actual == recorded


@pytest.mark.parametrize("name", CALLS)
def test_a_class_gives_what_it_gave_in_mxnet(name, run):
    call = CALLS[name]
    seen = importlib.reload(classes).seen  # New classes, so that inference runs again.
    constants = call.inputs[call.differentiated :]

    def apply(*inputs):
        options = {"op_type": call.op_type, "is_train": call.is_train, **(call.keywords or {})}
        result = mx.nd.Custom(*inputs, *constants, aux=call.aux, **options)
        return result if call.aux else (result, [])

    def both_passes(*inputs):
        result, pullback, aux = jax.vjp(apply, *inputs, has_aux=True)
        outputs, tree = jax.tree.flatten(result)
        seeds = [
            cotangent(i, y) if y.dtype.kind == "f" else np.zeros(y.shape, jax.dtypes.float0)
            for i, y in enumerate(outputs)
        ]
        return result, aux, pullback(tree.unflatten(seeds))

    with jax.enable_x64(call.inputs[0].dtype == np.float64):
        results = run(both_passes)(*call.inputs[: call.differentiated])
    assert_matches(encode(jax.tree.map(np.asarray, results)), RECORDED[name]["results"])
    assert json.loads(json.dumps(seen)) == RECORDED[name]["seen"]


@pytest.mark.parametrize("line", LINES)
def test_an_expression_gives_what_it_gave_in_mxnet(line):
    values = []

    class Evaluate(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            values.append(evaluate(line, mx))

    @mx.operator.register("evaluate")
    class EvaluateProp(mx.operator.CustomOpProp):
        def create_operator(self, ctx, shapes, dtypes):
            return Evaluate()

    mx.nd.Custom(np.float32([0]), op_type="evaluate", is_train=False, key=np.uint32([0, 1]))
    assert_matches(values[0], RECORDED[line])
