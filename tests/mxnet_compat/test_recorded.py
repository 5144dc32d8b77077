"""jaxops against what MXNet 1.9.1 gave for the same code."""

import importlib
import json
import pathlib
import re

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


# All of MXNet's functions and methods but these are supported.
OUT_OF_SCOPE = {
    "layers": r"BatchNorm.*|.*(Convolution|Deconvolution|Pooling|Norm|RegressionOutput).*|RNN|LRN"
    r"|BilinearSampler|CTCLoss|ctc_loss|Correlation|Crop|Dropout|Embedding|FullyConnected|MakeLoss"
    r"|GridGenerator|IdentityAttachKLSparseReg|SVMOutput|Sequence.*|SpatialTransformer|UpSampling"
    r"|col2im|im2col",
    "optimisers": r".*_update.*|multi_.*|all_finite|amp_multicast|reset_arrays",
    "random numbers": r"random_.*|sample_.*|normal|uniform|shuffle",
    "linear algebra": r"linalg_(?!gemm).*|khatri_rao",
    "autograd": r"attach_grad|backward",
    "storage": r"cast_storage|tostype|load.*|save|imdecode|.*dlpack.*|from_numpy|as_n._ndarray",
    "others": r"histogram|onehot_encode|waitall|get_.*|indexing_key_expand_implicit_axes",
}


@pytest.mark.parametrize(("name", "owner"), [("nd", mx.nd), ("NDArray", mx.nd.NDArray)])
def test_the_families_are_whole(name, owner):
    names = RECORDED["names"][name]
    left_out = [n for n in names if re.fullmatch("|".join(OUT_OF_SCOPE.values()), n)]
    assert [n for n in names if not hasattr(owner, n)] == left_out


def test_sparse_has_the_functions_that_take_dense_arrays():
    shared = set(RECORDED["names"]["sparse"]) & set(mx.nd.__all__) - {"array", "empty", "zeros"}
    assert set(mx.nd.sparse.__all__) == shared
    assert all(getattr(mx.nd.sparse, name) is getattr(mx.nd, name) for name in shared)


def test_every_function_is_one_of_mxnets_and_has_a_recorded_result():
    functions = set(mx.nd.__all__) - {"NDArray", "linalg", "random", "sparse"}
    assert functions <= set(RECORDED["names"]["nd"])
    code = " ".join(line for line in LINES if RECORDED[line] != "error")
    assert functions - set(re.findall(r"\.(\w+)\(", code)) == {"Custom"}
