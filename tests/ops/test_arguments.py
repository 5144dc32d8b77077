"""What the activations, bias and criteria accept, and what they refuse."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_same_function, normal, value_and_grads

import jaxops

UNARY = [
    "relu",
    "relu6",
    "abs",
    "sqrt",
    "exp",
    "tanh",
    "sigmoid",
    "log_sigmoid",
    "softplus",
    "softsign",
    "selu",
    "silu",
    "mish",
]
UNARY += ["hard_swish", "leaky_relu", "elu", "gelu", "hard_sigmoid"]
BINARY = ["prelu", "add", "mul", "add_constant", "mul_constant", "pad"]
BINARY += ["abs_criterion", "mse_criterion", "smooth_l1_criterion"]


@pytest.mark.parametrize("name", UNARY)
@pytest.mark.sweep
def test_any_rank_layout_or_kind_of_number(name):
    op, x = getattr(jaxops, name), abs(normal(2, 3, 4, 5))
    whole = np.asarray(op(x.ravel())).reshape(x.shape)
    assert_close(op(x.T[::2, ::-1]), whole.T[::2, ::-1])
    assert_close([op(float(x[0, 0, 0, 0])), op(2)], [whole[0, 0, 0, 0], op(2.0)])
    assert jax.typeof(op(2.0)).weak_type == jax.typeof(jnp.exp(2.0)).weak_type
    chex.assert_shape(jax.tree.leaves(value_and_grads(op, x[:0])), (0, 3, 4, 5))


class TestVariants(chex.TestCase):
    @chex.all_variants(with_pmap=False)
    def test_a_layer(self):
        def layer(x, bias):
            return jaxops.relu(jaxops.add(jaxops.pad(x, 1, "reflect"), bias))

        x, bias = normal(3, 4), normal(6)
        assert_close(self.variant(layer)(x, bias), np.maximum(np.pad(x, 1, "reflect") + bias, 0))


def test_parameters_may_change_without_a_new_trace():
    step = jax.jit(
        chex.assert_max_traces(lambda x, a: jaxops.add_constant(jaxops.elu(x, a), a), n=1)
    )
    assert [step(-np.inf, alpha) for alpha in (1.0, 2.0)] == [0, 0]


def test_integers_stay_integers_where_they_can():
    x = np.array([-(2**30) - 1, 2**30 + 1], np.int32)
    chex.assert_trees_all_equal(
        [jaxops.relu(x), jaxops.abs(x), jaxops.add(x, x // 4), jaxops.mul_constant(x, -1)],
        [jnp.asarray(y) for y in (np.maximum(x, 0), abs(x), x + x // 4, -x)],
        strict=True,
    )
    assert jaxops.relu6(x).dtype == np.int32
    assert jaxops.add_constant(np.arange(2), 0.5).tolist() == [0.5, 1.5]


@pytest.mark.parametrize(("name", "plain"), [("add", jnp.add), ("mul", jnp.multiply)])
@pytest.mark.parametrize(
    ("shape", "axis", "placed"),
    [
        ((4,), None, (1, 1, 4)),
        ((3, 1), None, (1, 3, 1)),
        ((12,), None, (1, 3, 4)),
        ((2,), 0, (2, 1, 1)),
        ((3,), -2, (1, 3, 1)),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_where_the_second_argument_goes(name, plain, shape, axis, placed, dtype):
    op = functools.partial(getattr(jaxops, name), axis=axis)
    x, y = normal(4, 6, 2, dtype=dtype).T[:, ::2], normal(*shape, dtype=dtype)
    assert_same_function(op, lambda x, y: plain(x, y.reshape(placed)), x, y, wrap=lambda f: f)


@pytest.mark.parametrize("op", [jaxops.add, jaxops.mul, lambda x, y: jaxops.prelu(-x, -y)])
def test_a_bfloat16_gradient_does_not_stall(op):
    x, y = jnp.ones((4096, 2), jnp.bfloat16), jnp.ones(2, jnp.bfloat16)
    assert jax.grad(lambda y: op(x, y).sum())(y).tolist() == [4096, 4096]


def test_the_result_has_the_inputs_dtype_and_each_gradient_its_own():
    x, y = normal(2, 3).astype(jnp.bfloat16), normal(2, 3, seed=1)
    for op in (jaxops.add, jaxops.mul, jaxops.elu, jaxops.mse_criterion):
        value, gradients = value_and_grads(op, x, y)
        assert [a.dtype for a in (value, *gradients)] == [x.dtype, x.dtype, y.dtype]


def test_mul_saves_the_input_only_for_the_weights_gradient():
    _, pullback = jax.vjp(lambda x: jaxops.mul(x, normal(3)), normal(5, 3))
    assert [x.size for x in jax.tree.leaves(pullback)] == [3]


def test_criteria_at_their_edges():
    x, target = normal(3, 4).T, normal(8, 3)[::2]
    assert_close(jaxops.abs_criterion(x, target, size_average=False), abs(x - target).sum())
    assert_same_function(
        functools.partial(jaxops.smooth_l1_criterion, beta=0), jaxops.abs_criterion, x, target
    )
    for criterion in (jaxops.abs_criterion, functools.partial(jaxops.smooth_l1_criterion, beta=0)):
        assert not jax.grad(criterion)(x, x).any()
    assert (
        jaxops.mse_criterion(jnp.full(10_000, 200, jnp.float16), jnp.zeros(10_000, jnp.float16))
        == 40_000
    )
    assert jaxops.abs_criterion(np.uint8(1), np.uint8(3)) == 2
    assert jaxops.mse_criterion(normal(0), normal(0)) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jaxops.add(x, normal(2)), r"add: `bias` has shape \(2,\).*`axis`"),
        (lambda x: jaxops.mul(x[0], x), r"mul: `weight` has shape \(2, 3\)"),
        (lambda x: jaxops.add(x, normal(3), axis=0), "axis 0 of the input has size 2"),
        (lambda x: jaxops.add(x, normal(3), axis=2), "add: `axis` is 2"),
        (lambda x: jaxops.add_constant(x, normal(3)), "`constant` has shape.*use `add`"),
        (lambda x: jaxops.prelu(x, normal(2)), "prelu: `alpha` has shape"),
        (lambda x: jaxops.elu(x, normal(2)), "elu: `alpha` has shape"),
        (
            lambda x: jaxops.abs_criterion(x, x[:1]),
            r"`input` has shape \(2, 3\) and `target` \(1, 3\)",
        ),
        (lambda x: jaxops.smooth_l1_criterion(x, x, beta=-1), "`beta` is -1"),
        (lambda x: jaxops.smooth_l1_criterion(x, x, beta=x), "`beta` has shape"),
        (lambda x: jaxops.mse_criterion(x, x, axis=2), r"mse_criterion: `axis` is \(2,\)"),
        (lambda x: jaxops.mse_criterion(x, x, axis=(1, -1)), "each at most once"),
        (lambda x: jaxops.mse_criterion(x, x, axis="none"), "`axis` is 'none'. Pass an integer"),
        (lambda x: jaxops.mse_criterion(x, x, where=x), "`where` has dtype float32. Pass booleans"),
        (lambda x: jaxops.mse_criterion(x, x, where=x.T > 0), r"`where` has shape \(3, 2\)"),
        (lambda x: jaxops.gelu(x * 1j), "gelu: `x` is complex"),
        (lambda x: jaxops.relu([1.0]), "relu: `x` is a list"),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(normal(2, 3))


@pytest.mark.parametrize("name", [*UNARY, *BINARY])
def test_an_unknown_keyword_is_named(name):
    with pytest.raises(TypeError, match="unexpected keyword argument 'reduction'"):
        getattr(jaxops, name)(*[1] * (1 + (name in BINARY)), reduction="none")


def test_an_operator_can_be_lowered_as_a_jitted_function_can():
    assert jaxops.relu.lower(np.float32([1, 2])).compile()(np.float32([-1, 2])).tolist() == [0, 2]


def test_a_flat_stretch_stops_an_infinite_cotangent():
    x = jnp.array([-5.0, 1.0])
    ours, theirs = (
        jax.grad(lambda x, f=f: jnp.sqrt(f(x)).sum())(x)
        for f in (jaxops.hard_sigmoid, jax.nn.hard_sigmoid)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["tanh", "exp", "sqrt"])
def test_complex_numbers(name):
    assert_same_function(getattr(jaxops, name), getattr(jnp, name), normal(5, dtype=np.complex64))


def test_an_integer_input_is_not_rounded_to_its_target():
    assert jaxops.mse_criterion(np.int32([257]), jnp.bfloat16([256])) == 1
    assert jaxops.abs_criterion(np.int32([70_000]), np.float16([60_000])) == 10_000


def test_python_numbers_stay_weakly_typed():
    assert all(jax.typeof(op(64)).weak_type for op in (jaxops.sqrt, jaxops.relu, jaxops.relu6))
    assert jax.typeof(jaxops.pad(jnp.full(3, 1.0), 1)).weak_type


def test_gelu_refuses_pytorchs_spelling():
    with pytest.raises(ValueError, match="`approximate` is 'none'"):
        jaxops.gelu(1.0, "none")


@pytest.mark.parametrize("name", ["prelu", "mul"])
def test_a_parameter_sharded_unlike_its_input(name, make_mesh):
    op, x, vector = getattr(jaxops, name), normal(4, 4), normal(4)
    expected = value_and_grads(op, x, vector)
    make_mesh("Explicit", (2, 2), ("a", "b"))
    x, vector = jax.device_put((x, vector), (jax.P("a"), jax.P("b")))
    value, pullback = jax.vjp(op, x, vector)
    assert_close((value, pullback(jax.device_put(normal(4, 4, seed=7), jax.P("a")))), expected)
