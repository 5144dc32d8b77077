import itertools
import logging
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_fails, assert_same_function, normal, value_and_grads


def reference(a, x):
    return jnp.tanh(a @ x)


@pytest.fixture(params=["loop", "vectorized", "loop with ctx", "vectorized with ctx"])
def layer(request, custom_op):
    """`reference` as an op, written to work with and without batch axes."""

    vectorized = "vectorized" in request.param  # Closing over `request` would be slow to search.

    @custom_op(signature="(m,n),(n)->(m)", vectorized=vectorized)
    def layer(a, x, *, ctx):
        assert vectorized or (a.ndim, x.ndim) == (2, 1)
        y = np.tanh(np.einsum("...mn,...n->...m", a, x))
        ctx.slope = 1 - y * y
        return y

    def gradients(inner, a, x):
        return inner[..., None] * x[..., None, :], np.einsum("...mn,...m->...n", a, inner)

    def with_ctx(grad, a, x, ctx):
        assert grad.shape == ctx.slope.shape
        return gradients(grad * ctx.slope, a, x)

    if "ctx" in request.param:
        layer.def_backward(with_ctx)
    else:
        layer.def_backward(lambda grad, a, x, output: gradients(grad * (1 - output**2), a, x))
    return layer


def test_a_batch_is_not_mistaken_for_broadcasting(custom_op, run):
    add = jax.vmap(custom_op(lambda a, b: a + b))
    assert run(add)(jnp.array([[1, 2], [3, 4]]), jnp.array([10, 20])).tolist() == [
        [11, 12],
        [23, 24],
    ]


def per_example(fn):
    return lambda *args: value_and_grads(fn, *args)


TRANSFORMS = {
    "both": (lambda f: jax.vmap(f), (5, 2, 3), (5, 3)),
    "shared matrix": (lambda f: jax.vmap(f, (None, 0)), (2, 3), (3, 3)),
    "inner axes": (lambda f: jax.vmap(f, (2, 1), 1), (2, 3, 4), (3, 4)),
    "nested": (lambda f: jax.vmap(jax.vmap(f, (None, 0)), (1, None)), (2, 4, 3), (5, 3)),
    "size one": (lambda f: jax.vmap(f, (None, 0)), (2, 3), (1, 3)),
    "empty": (lambda f: jax.vmap(f, (None, 0)), (2, 3), (0, 3)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.sweep
def test_vmap_inside_and_outside_grad(name, layer, run):
    transform, *shapes = TRANSFORMS[name]
    args = [normal(*shape) for shape in shapes]
    assert_same_function(transform(layer), transform(reference), *args, wrap=run)
    assert_close(
        run(transform(per_example(layer)))(*args), transform(per_example(reference))(*args)
    )


@pytest.mark.parametrize(
    ("a", "x"), [((4, 2, 3), (3,)), ((4, 1, 2, 3), (5, 3)), ((1, 2, 3), (2, 1, 3))]
)
@pytest.mark.sweep
def test_a_signature_broadcasts(a, x, layer):
    def broadcasting(a, x):
        with jax.numpy_rank_promotion("allow"):
            return jnp.vectorize(reference, signature="(m,n),(n)->(m)")(a, x)

    assert_same_function(layer, broadcasting, normal(*a), normal(*x))
    assert_same_function(
        jax.vmap(layer, (None, 0)), jax.vmap(broadcasting, (None, 0)), normal(*a), normal(2, *x)
    )


def test_jacobians_of_batches_and_batches_of_jacobians(layer):
    a, x = normal(2, 3), normal(4, 3)
    for nest in (
        lambda f: jax.jacrev(jax.vmap(f, (None, 0)), (0, 1)),
        lambda f: jax.vmap(jax.jacrev(f, (0, 1)), (None, 0)),
    ):
        assert_close(jax.jit(nest(layer))(a, x), nest(reference)(a, x))


def test_a_batch_crosses_to_the_host_once(layer, run, caplog):
    nested = jax.vmap(jax.vmap(layer, (None, 0)), (0, None))
    with caplog.at_level(logging.DEBUG, "jaxops"):
        jax.block_until_ready(run(per_example(nested))(normal(4, 2, 3), normal(5, 3)))
    assert len(caplog.messages) == 2


def test_vectorized_code_sees_size_one_on_a_shared_input(custom_op):
    seen = []
    add = custom_op(lambda a, b: seen.append((a.shape, b.shape)) or a + b, vectorized=True)
    add.def_backward(lambda grad, input_shapes: seen.append(input_shapes) or (grad, grad))
    gradients = jax.vmap(jax.grad(lambda a, b: add(a, b) ** 2, (0, 1)), (0, None))(normal(4), 1.0)
    assert seen == [((4,), (1,)), ((4,), (4,))]
    assert_close(gradients, [2 * (normal(4) + 1)] * 2)


def test_vectorized_code_must_return_the_full_batch(custom_op, run):
    op = custom_op(lambda a, b: a, vectorized=True)
    assert_fails(
        run(jax.vmap(op, (None, 0))),
        normal(2),
        normal(3, 2),
        match="returns the full batch",
        raises=ValueError,
    )


def test_each_element_owns_its_copy_of_a_shared_input(custom_op, run):
    @custom_op
    def op(shared, x):
        assert type(x) is np.ndarray
        shared += x
        return shared

    assert_close(run(jax.vmap(op, (None, 0)))(1.0, normal(4)), 1 + normal(4))


def test_a_shared_gradient_is_not_stored_for_each_element(custom_op):
    op = custom_op(lambda w, x: w @ x, signature="(n,n),(n)->(n)")
    op.def_backward(lambda grad, x: (np.outer(grad, x), None))
    w, x = normal(128, 128), normal(500, 128)
    step = jax.jit(jax.grad(lambda w: jax.vmap(op, (None, 0))(w, x).sum())).lower(w).compile()
    assert step.memory_analysis().temp_size_in_bytes < 20 * w.nbytes
    tracemalloc.start()
    gradient = step(w).block_until_ready()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20 * w.nbytes
    assert_close(gradient, np.tile(x.sum(0, float), (128, 1)))


def test_a_shared_half_precision_gradient_does_not_stall(custom_op):
    op = custom_op(lambda x, b: x + b)
    op.def_backward(lambda grad: (grad, grad))
    x = jnp.zeros(1024, jnp.bfloat16)
    assert jax.grad(lambda b: jax.vmap(op, (0, None))(x, b).sum())(x[0]) == 1024


def test_every_mix_of_shared_axes(custom_op):
    op = custom_op(lambda a, b: a * b, signature="(),()->()")
    op.def_backward(lambda grad, a, b: (grad * b, grad * a))
    for shape in itertools.product((1, 2), (1, 3)):
        assert_same_function(op, jnp.multiply, normal(*shape), normal(2, 3, seed=1))
