"""Both modes, to first and higher orders."""

import functools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_fails, assert_same_function, normal, value_and_grads
from torch_adapter.helpers import (
    KEY,
    F,
    Wrapped,
    assert_matches_torch,
    is_real,
    jaxops_torch,
    nn,
    numpy,
    seed_like,
    tensor,
    torch,
)


@pytest.mark.parametrize(
    ("fn", "dtype", "shape"),
    [
        (lambda z: (z * z.conj().exp()).conj(), np.complex64, (4,)),
        (lambda z: (z * z).abs(), np.complex64, ()),
        (torch.fft.rfft, np.float32, (6,)),
        (lambda x: x.mul_(3).relu_() * 2, np.float32, (5,)),
        (lambda x: (x.detach().sin(), x.cos(), torch.ones(2)), np.float32, (3,)),
        (lambda x: x.T.exp(), np.float32, (0, 3)),
        (lambda x: x * x.max().item(), np.float32, (3,)),
    ],
    ids=["complex", "to real", "to complex", "in place", "detached", "empty", "item"],
)
def test_values_and_gradients(from_torch, fn, dtype, shape):
    assert_matches_torch(from_torch(fn), fn, normal(*shape, dtype=dtype))


def test_only_what_is_differentiated_is_recorded(from_torch, run):
    seen = []

    def fn(x, y):
        if is_real(x):
            seen.append((torch.is_grad_enabled(), x.requires_grad, y.requires_grad))
        return (x * y).sum()

    op = run(from_torch(fn))
    jax.block_until_ready(op(normal(3), normal(3)))
    jax.block_until_ready(jax.grad(op, 1)(normal(3), normal(3)))
    assert seen == [(False, False, False), (True, False, True)]


def test_a_jacobian_takes_one_forward_and_leaves_no_graph(from_torch):
    outputs = []

    def fn(x):
        y = x.cumsum(0).sin()
        outputs.extend([weakref.ref(y)] if is_real(x) else [])
        return y

    x = normal(4)
    actual = jax.jit(jax.jacrev(from_torch(fn)))(x)
    assert_close(actual, jax.jacrev(lambda x: jnp.sin(x.cumsum()))(x))
    assert [ref() for ref in outputs] == [None]


def test_forward_mode_of_complex_and_random_code(from_torch):
    op = from_torch(lambda z: (z * z.conj().exp() * torch.rand(3), z.real.argmax()))
    z, direction = (normal(3, dtype=np.complex64, seed=seed) for seed in (0, 1))
    torch.manual_seed(int(jax.random.bits(KEY)))
    noise = numpy(torch.rand(3)).astype(np.complex64)
    assert_close(
        jax.jvp(lambda z: op(z, key=KEY)[0], [z], [direction]),
        jax.jvp(lambda z: z * jnp.exp(z.conj()) * noise, [z], [direction]),
    )


def test_forward_mode_of_python_scalars_written_in_place():
    op = jaxops_torch.from_torch(lambda x: x.mul_(2).sin_())
    assert_close(jax.jvp(op, [1.0], [3.0]), (np.sin(2), 6 * np.cos(2)))


def test_an_outer_derivative_in_another_input():
    op = jaxops_torch.from_torch(torch.mul)
    assert jax.grad(lambda w: jax.vjp(lambda x: op(x, w), 2.0)[0])(3.0) == 2


def test_inside_another_derivative_that_passes_it_by():
    def outer(sin, w):
        def inner(a):
            return jax.lax.scan(lambda c, _: (c * a * sin(w), None), 1.0, length=2)[0]

        return jax.grad(inner)(2.0)

    ours, theirs = (
        functools.partial(outer, f) for f in (jaxops_torch.from_torch(torch.sin), jnp.sin)
    )
    assert_close(jax.grad(ours)(0.5), jax.grad(theirs)(0.5))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.from_numpy(x.detach().numpy() ** 2),
        lambda x: (x > 0).float(),
        lambda x: x.detach().sin(),
    ],
    ids=["numpy", "flat", "detach"],
)
def test_a_result_cut_off_from_every_input(fn, run):
    op, x = jaxops_torch.from_torch(fn), normal(3)
    assert_fails(run(jax.grad(lambda x: op(x).sum())), x, match="stop_gradient", raises=ValueError)
    assert_fails(run(lambda x: jax.jvp(op, [x], [x])), x, match="stop_gradient", raises=ValueError)
    gradient = run(jax.grad(lambda x: (x * jax.lax.stop_gradient(op(x))).sum()))(x)
    assert_close(gradient, numpy(fn(tensor(x))))


def test_a_result_cut_off_from_one_input_has_a_zero_gradient():
    op = jaxops_torch.from_torch(lambda x, target: x - target.detach())
    assert jax.grad(op, 1)(1.0, 2.0) == jax.jacfwd(op, 1)(1.0, 2.0) == 0


def _penalty(fn):
    return jax.grad(lambda x, w: jnp.sum(jnp.sin(jax.grad(fn)(x, w))), (0, 1))


HIGHER = {
    "penalty": _penalty,
    "penalty across jit": lambda fn: _penalty(jax.jit(jax.checkpoint(fn))),
    "hessian": lambda fn: jax.hessian(fn, (0, 1)),
    "reverse of reverse": lambda fn: jax.jacrev(jax.jacrev(fn)),
    "reverse of forward": lambda fn: jax.jacrev(jax.jacfwd(fn), 1),
    "forward of forward": lambda fn: jax.jacfwd(jax.jacfwd(fn)),
    "third": lambda fn: jax.jacfwd(jax.jacrev(jax.jacrev(fn), 1)),
    "penalty of a batch": lambda fn: _penalty(lambda x, w: jax.vmap(fn, (0, None))(x, w).sum()),
    "hessian of a batch": lambda fn: jax.hessian(
        lambda x, w: jax.vmap(fn, (0, None))(x, w).prod(), 1
    ),
    "batch of penalties": lambda fn: jax.vmap(_penalty(fn), (0, None)),
    "penalty of a scan": lambda fn: _penalty(
        lambda x, w: jax.lax.scan(lambda c, row: (fn(row * c, w), None), 1.0, x)[0]
    ),
}


@pytest.mark.parametrize("name", HIGHER)
@pytest.mark.parametrize("loops", [False, True], ids=["batched", "looped"])
@pytest.mark.sweep
def test_higher_orders(name, loops):
    def fn(x, w):
        if loops:
            x.sum().item()
        return (x * w).sin().cumsum(-1).square().sum(), x.argmax()

    def reference(x, w):
        return jnp.tanh(jnp.square(jnp.sin(x * jnp.broadcast_to(w, x.shape)).cumsum(-1)).sum() / 4)

    op, x, w = jaxops_torch.from_torch(fn), normal(2, 3), normal(3)
    ours = HIGHER[name](lambda x, w: jnp.tanh(op(x, w)[0] / 4))
    assert_close(jax.jit(ours)(x, w), jax.jit(HIGHER[name](reference))(x, w))


def test_second_order_without_jit(from_torch):
    op = from_torch(torch.sin)
    assert_close(jax.grad(jax.grad(op))(0.5), -np.sin(0.5))
    assert_close(jax.hessian(op)(0.5), -np.sin(0.5))


def test_second_order_of_complex_numbers():
    def twice(fn):
        return lambda z: value_and_grads(fn, z)[1]

    op = jaxops_torch.from_torch(lambda z: z * z * z.conj().exp())
    reference = twice(lambda z: z * z * jnp.exp(z.conj()))
    assert_same_function(twice(op), reference, normal(3, dtype=np.complex64))


def test_a_critics_gradient_penalty_with_dropout_and_a_checkpoint(from_module):
    net = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Tanh(), nn.Linear(4, 1))
    checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    apply, params, _ = from_module(Wrapped(lambda m, x: checkpoint(m.net, x), net=net))

    def ours(params, x):
        return jax.grad(lambda x: apply(params, x, is_train=True, key=KEY)[0].sum())(x)

    def theirs(params, x):
        seed_like(KEY)
        y = torch.func.functional_call(Wrapped(lambda m, x: m.net(x), net=net), params, x)
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    assert_matches_torch(ours, theirs, jax.tree.map(lambda p: 2 * p, params), normal(5, 3))


def cube(backward):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

    Cube.backward = staticmethod(backward)
    return jaxops_torch.from_torch(lambda x: (Cube.apply(x) + x**2).sum())


def test_a_function_with_only_a_backward_has_both_modes():
    op, x = cube(lambda ctx, grad: 3 * grad * ctx.saved_tensors[0] ** 2), normal(3)
    assert_close(jax.jit(jax.jacfwd(op))(x), 3 * x**2 + 2 * x)
    assert_close(jax.jit(jax.hessian(op))(x), np.diag(6 * x + 2))


def test_a_backward_that_autograd_cannot_follow_is_refused():
    def backward(ctx, grad):
        return tensor(3 * numpy(grad) * numpy(ctx.saved_tensors[0]) ** 2)

    once, x = cube(torch.autograd.function.once_differentiable(backward)), normal(3)
    assert_close(jax.grad(once)(x), 3 * x**2 + 2 * x)
    assert_fails(
        jax.jacrev(jax.grad(once)), x, match="once_differentiable", raises=NotImplementedError
    )
    assert_fails(
        jax.jacfwd(cube(backward)),
        x,
        match="cannot follow its backward",
        raises=NotImplementedError,
    )


@pytest.mark.parametrize(
    "transform",
    [jax.value_and_grad, lambda f: jax.vmap(jax.grad(f)), lambda f: lambda x: jax.jvp(f, [x], [x])],
    ids=["grad", "vmap of grad", "jvp"],
)
def test_no_graph_outlives_a_compiled_call(transform):
    kept = []

    def fn(x):
        marker = x.exp()
        kept.append(weakref.ref(marker))
        return (marker * x).sum()

    jax.block_until_ready(jax.jit(transform(jaxops_torch.from_torch(fn)))(normal(2, 3)))
    assert {ref() for ref in kept} == {None}


def test_a_first_derivative_runs_forward_once_and_saves_each_input_once(run):
    runs = []
    op = jaxops_torch.from_torch(lambda x: runs.append(1) or x.sin())

    def fn(x):
        return jax.lax.scan(lambda x, _: (op(op(x)), None), x, length=5)[0].sum()

    jax.block_until_ready(run(jax.value_and_grad(fn))(normal(7)))
    assert len(runs) == 10
    _, pullback = jax.vjp(fn, normal(7000))  # A small result is saved whole, to check a rerun.
    assert [x.shape for x in jax.tree.leaves(pullback)].count((5, 7000)) == 2


def test_a_gradient_from_only_the_cut_off_results(run):
    op = jaxops_torch.from_torch(lambda x: (x.sin(), (x > 0).float()))
    assert_close(run(jax.jacrev(op))(normal(2)), (np.diag(np.cos(normal(2))), np.zeros((2, 2))))
    masked = jax.grad(lambda x: jnp.vdot(*op(x)))
    assert_close(run(masked)(np.float32([-1, -2])), np.zeros(2))  # Here sin's cotangent is zero.
    assert_fails(
        run(jax.grad(lambda x: op(x)[1].sum())), normal(2), match="stop_gradient", raises=ValueError
    )


def test_attention_has_forward_mode_and_a_second_order():
    op = jaxops_torch.from_torch(lambda x: F.scaled_dot_product_attention(x, x, x))

    def derivatives(fn):
        x = normal(1, 1, 3, 4)
        return jax.jvp(fn, [x], [x]), value_and_grads(lambda x: value_and_grads(fn, x)[1], x)

    assert_close(derivatives(op), derivatives(lambda x: jax.nn.softmax(x @ x.mT / 2) @ x))


def test_a_constant_branch_is_told_how_to_stay_connected(from_torch):
    def slopes(constant):
        op = from_torch(lambda x: x * x if x > 0 else constant(x))
        return jax.vmap(jax.grad(op))(np.float32([2, -1]))

    with pytest.raises(Exception, match="only one branch is constant"):
        slopes(lambda x: torch.ones(())).block_until_ready()
    assert_close(slopes(lambda x: 0 * x.sum() + 1), np.float32([4, 0]))
