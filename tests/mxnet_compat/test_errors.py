import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mxnet_compat.declare import ONE_STATE, declare, gradient, output
from support import assert_fails, normal

import jaxops.mxnet as mx
from jaxops.mxnet import nd

X = normal(2, 3)


@pytest.mark.parametrize(
    ("methods", "keywords", "match"),
    [
        ({}, {"op_type": "opp"}, "no operator is registered as op_type='opp'. Did you mean 'op'"),
        ({}, {"is_train": None}, "custom op 'op': is_train is required"),
        ({}, {"is_train": "False"}, "Pass True or False"),
        ({}, {"is_train": jnp.array(True)}, "static_argnames"),
        ({}, {"key": 3}, "Pass one JAX key"),
        ({}, {"key": jax.random.split(jax.random.key(0))}, "Pass one JAX key"),
        ({}, {"label": jnp.ones(2)}, "`label` is an array.*by position"),
        ({}, {"aux": [X]}, "Leave out `aux`"),
        (ONE_STATE, {}, r"auxiliary states are \['total'\].*Pass aux="),
        (ONE_STATE, {"aux": X}, "Pass a list of arrays"),
        (ONE_STATE, {"aux": [X[0]]}, r"`total` has shape \(3,\), but infer_shape expects \(2, 3\)"),
        (ONE_STATE, {"aux": [np.int32(X)]}, "`total` has dtype int32, but infer_type expects"),
        (ONE_STATE, {"aux": [X.tolist()]}, "got a list for an array"),
        ({"list_arguments": lambda _: ["data", "label"]}, {}, "'label'.*the call has 1"),
        ({"infer_shape": lambda _, s: None}, {}, r"Return \(inputs, outputs\)"),
        ({"infer_shape": lambda _, s: (s, s + s)}, {}, r"list_outputs has \['output'\]"),
        ({"infer_shape": lambda _, s: (s, [(2.0,)])}, {}, "for `output`. Return a tuple of int"),
        ({"infer_shape": lambda _, s: (s, [(-1,)])}, {}, "at least 0"),
        ({"infer_shape": lambda _, s: ([(6,)], s)}, {}, r"`data` has shape \(2, 3\)"),
        ({"infer_type": lambda _, t: ([np.int32], t)}, {}, "`data` has dtype float32"),
        ({"infer_type": lambda _, t: (t, ["real"])}, {}, "not a type of MXNet's"),
        ({"infer_storage_type": lambda _, s: (s, ["csr"])}, {}, "Sparse storage is out of scope"),
        ({"declare_backward_dependency": lambda _, g, x, y: [g, x]}, {}, "one flat list of ids"),
    ],
)
def test_a_bad_call_fails_while_tracing(methods, keywords, match):
    with pytest.raises((TypeError, ValueError), match=match):
        jax.eval_shape(functools.partial(declare(**methods), **keywords), X)


@pytest.mark.parametrize(
    ("code", "match"),
    [
        ("nd.Convolution", r"`mx.nd.Convolution` is outside .* Compute it in NumPy"),
        ("nd.linalg.potrf", "`mx.nd.linalg.potrf` is outside"),
        ("nd.random.poisson", "`mx.nd.random.poisson` is outside"),
        ("x.as_np_ndarray", "`NDArray.as_np_ndarray` is outside"),
        ("x.topk(k=4)", "Pass at most 3"),
        ("x.topk(ret_typ='values')", "Choose from: both, indices, mask, value"),
        ("nd.arange(300).argsort(dtype='uint8')", "uint8 cannot hold every index"),
        ("x.slice_like(x.T)", "Pass the larger array first"),
        ("x.pick(x[:, 0], mode='raise')", "Choose from: clip, wrap"),
        ("nd.SoftmaxActivation(x, 'rows')", "Choose from: channel, instance"),
        ("nd.softmax(x, use_length=True)", "use_length.*\n.*outside"),
        ("mx.autograd.record", "jax.grad"),
        ("mx.random.seed", "Pass key="),
        ("mx.gluon", "Build the model in JAX"),
        ("mx.operator.NumpyOp", "is outside"),
        ("mx.rtc", "CUDA kernels are out of scope"),
        ("nd.sparse.csr_matrix", "Sparse storage is out of scope"),
        ("x.tostype('csr')", "Sparse storage is out of scope"),
        ("nd.zeros(2, stype='csr')", "Sparse storage is out of scope"),
        ("nd.exp(jnp.ones(2))", "Use jax.numpy"),
        ("nd.maximum(jnp.ones(2), 0)", "jax.numpy outside"),
        ("nd.random.uniform()", "Use jax.random"),
        ("x.reshape(0, 0, 0)", "more axes than"),
        ("mx.operator.CustomOp().assign(x, ['write'], 0)", r"such as req\[0\]"),
        ("mx.operator.CustomOp().assign(x, 'write', None)", "cannot assign None"),
        ("mx.operator.register(mx.operator.CustomOpProp)", "register takes a name"),
        ("mx.operator.register('op')(mx.operator.CustomOp)", "subclass of .*CustomOpProp"),
        ("nd.pad(x, 'wrap', (0, 0, 1, 1))", "constant, edge, reflect"),
        ("nd.pad(x, 'edge', ((0, 0), (1, 1)))", "4 integers in one flat tuple"),
        ("nd.Activation(x, 'softplus')", "Choose from: .*softrelu"),
        ("nd.Activation(jnp.ones(2), 'relu', out=x)", "a JAX array cannot change"),
        ("nd.LeakyReLU(x, act_type='rrelu')", "does not support act_type='rrelu'"),
        ("nd.LeakyReLU(x, act_type='prelu')", "without gamma"),
        ("nd.LeakyReLU(x, 0.1)", "with gamma"),
    ],
)
def test_a_mistake_names_its_remedy(code, match):
    with pytest.raises((AttributeError, RuntimeError, TypeError, ValueError), match=match):
        eval(code, {"mx": mx, "nd": nd, "jnp": jnp, "x": nd.array(X)})


def test_an_error_in_a_pass_names_the_op_and_the_pass(run):
    op = declare(output(lambda x: nd.LRN(x)))
    assert_fails(
        run(op),
        X,
        match=r"(?s)`mx.nd.LRN` is outside.*custom op 'op', forward pass",
        raises=AttributeError,
    )
    assert not mx.autograd.is_training()


@pytest.mark.parametrize(("name", "instead"), [("int", "int"), ("product", "np.prod")])
def test_a_name_that_numpy_removed_gets_its_replacement(name, instead, run):
    def old_code(*_):
        return getattr(np, name)

    for methods in (
        {"forward": old_code},
        {"backward": gradient(old_code)},
        {"infer_type": old_code},
        {"__init__": old_code},
    ):
        step = jax.value_and_grad(lambda x, methods=methods: declare(**methods)(x).sum())
        assert_fails(
            run(step),
            X,
            match=f"uses `np.{name}`.* Write `{instead}` in its place",
            raises=AttributeError,
        )


def test_create_operator_must_return_an_operator():
    assert_fails(
        declare(create_operator=lambda *_: None), X, match="Return a new CustomOp", raises=TypeError
    )


def test_every_public_name_has_a_docstring():
    modules = [mx, nd, nd.linalg, nd.random, nd.sparse, mx.operator, mx.autograd]
    assert [n for m in modules for n in m.__all__ if not getattr(m, n).__doc__] == []
