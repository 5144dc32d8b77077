"""Keys, and draws without one."""

import functools
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from support import assert_close, assert_fails, normal, value_and_grads, within
from torch_adapter.helpers import KEY, F, jaxops_torch, nn, numpy, seed_like, tensor, torch


def test_key_seeds_the_call_and_restores_the_generator(from_torch, run):
    op = from_torch(torch.rand_like)
    draw, before = run(lambda key: op(normal(5), key=key)), torch.get_rng_state()
    keys = jax.random.split(KEY)
    first, second = (np.asarray(draw(key)) for key in keys)
    assert torch.equal(before, torch.get_rng_state())
    assert not np.array_equal(first, second)
    assert_close(jax.vmap(draw)(keys), np.stack([first, second]), tol=0)
    assert_close(draw(jax.random.key_data(keys[0])), first, tol=0)
    torch.manual_seed(int(jax.random.bits(keys[0])))
    assert_close(first, numpy(torch.rand(5)), tol=0)


def test_drawing_without_a_key_fails_while_tracing():
    apply, params, _ = jaxops_torch.from_torch_module(nn.Dropout())
    with pytest.raises(ValueError, match=r"'Dropout'.*bernoulli.*Pass key="):
        jax.eval_shape(lambda x: apply(params, x, is_train=True), normal(3))
    assert_close(apply(params, normal(3)), normal(3))


def test_drawing_that_depends_on_values_fails_when_it_happens(from_torch, run):
    op = run(from_torch(lambda x: torch.rand(()) if x < 0 else x))
    before = torch.get_rng_state()
    assert_fails(op, np.float32(-1), match="Pass key=", raises=ValueError)
    assert op(np.float32(2)) == 2
    assert torch.equal(before, torch.get_rng_state())


def test_ops_on_different_threads_do_not_disturb_each_other():
    def slow_noise(x):
        first = torch.rand(2)
        time.sleep(0.001)
        return x + first + torch.rand(2)

    def slow_identity(x):
        time.sleep(0.001)
        return x + 0 * x.sum().item()

    noisy = [functools.partial(jaxops_torch.from_torch(slow_noise), key=KEY) for _ in range(2)]
    ops, x = [*noisy, jaxops_torch.from_torch(slow_identity)], normal(2)
    expected = [[op(x)] * 10 for op in ops]
    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(lambda op: [op(x) for _ in range(10)], ops))
    assert_close(actual, expected, tol=0)


def test_another_threads_draws_are_not_blamed_on_the_op():
    def fn(x):
        with ThreadPoolExecutor(1) as other:
            other.submit(torch.rand, 1).result()
        return x + 1

    assert jaxops_torch.from_torch(fn)(1.0) == 2


@pytest.mark.parametrize(
    ("wrap", "max_saved"),
    [(lambda f: f, None), (lambda f: f, 0), (jax.checkpoint, None)],
    ids=["plain", "graph dropped", "checkpoint"],
)
def test_dropouts_gradient_matches_its_mask_under_scan(from_module, wrap, max_saved):
    apply, params, _ = from_module(nn.Dropout(), max_saved=max_saved)

    def layers(x):
        def layer(x, key):
            return apply(params, x, is_train=True, key=key)[0], None

        return jax.lax.scan(wrap(layer), x, jax.random.split(KEY, 2))[0]

    y, (gradient,) = jax.jit(lambda x: value_and_grads(layers, x))(np.ones(200, np.float32))
    assert 25 < np.count_nonzero(y) < 75
    assert_close(gradient, y * normal(200, seed=7))


def test_attention_without_dropout_needs_no_key():
    op, x = jaxops_torch.from_torch(F.scaled_dot_product_attention), normal(1, 2, 3, 4)
    assert_close(op(x, x, x), numpy(F.scaled_dot_product_attention(*[tensor(x)] * 3)))


@pytest.mark.parametrize(
    ("draw", "source"),
    [
        (np.random.rand, "np.random"),
        (lambda: random.random(), "Python's random"),
        (lambda: torch.rand(()).tolist(), "aten.rand"),
    ],
    ids=["numpy", "python", "torch"],
)
def test_every_global_generator(draw, source, run):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    op, before = jaxops_torch.from_torch(lambda x: x * draw()), states()
    actual = jax.block_until_ready(run(jax.value_and_grad(lambda x: op(x, key=KEY)))(2.0))
    assert_fails(lambda: jax.eval_shape(op, 2.0), match=f"{source}.*Pass key=", raises=ValueError)
    assert states() == before
    seed_like(KEY)
    assert_close(list(actual), list(np.array([2, 1]) * draw()))

    rarely = jaxops_torch.from_torch(lambda x: x * draw() if x < 0 else x)
    assert rarely(1.0) == 1
    assert_fails(run(rarely), -1.0, match=f"{source}.*Pass key=", raises=ValueError)


def test_the_generators_draw_different_numbers():
    op = jaxops_torch.from_torch(lambda: (np.random.rand(), random.random(), torch.rand(())))
    assert len({float(x) for x in op(key=KEY)}) == 3


def test_the_key_seeds_cudas_generators(monkeypatch):
    stand_in = torch.Generator()
    monkeypatch.setattr(torch.cuda, "default_generators", (stand_in,))
    before = stand_in.get_state()
    op = jaxops_torch.from_torch(lambda: torch.rand(3, generator=stand_in))
    actual = op(key=KEY)
    seed_like(KEY)
    assert_close(actual, numpy(torch.rand(3)), tol=0)
    assert torch.equal(before, stand_in.get_state())


@pytest.mark.parametrize("read", [lambda x: 1, torch.Tensor.item], ids=["fake", "real"])
def test_a_draw_that_is_ignored_needs_no_key(read):
    def layer_drop(x, training):
        chance = torch.rand([])
        return x if training and chance < 0.5 else 2 * x * read(x)

    op = jaxops_torch.from_torch(layer_drop)
    assert op(1.0, False) == 2
    assert_fails(op, 1.0, True, match="Pass key=", raises=ValueError)


@pytest.mark.parametrize("draw", [lambda: torch.rand(1), random.random], ids=["torch", "python"])
def test_another_threads_draws_are_not_blamed_at_run_time(draw):
    def fn(x):
        with ThreadPoolExecutor(1) as other:
            other.submit(draw).result()
        return x + x.item()

    assert jaxops_torch.from_torch(fn)(1.0) == 2


def test_code_may_wait_for_a_thread_that_draws_from_numpy():
    def fn(x):
        with ThreadPoolExecutor(1) as worker:
            return x * worker.submit(np.random.rand).result()

    op = jaxops_torch.from_torch(fn)
    actual = within(20, lambda: op(1.0, key=KEY))
    assert_fails(within, 20, lambda: op(1.0), match="np.random.*Pass key=", raises=ValueError)
    seed_like(KEY)
    assert_close(actual, np.random.rand())


def test_a_loaders_draws_from_numpy_are_not_blamed_on_the_op():
    sizes = itertools.count(1)

    def fn(x):
        with ThreadPoolExecutor(1) as loader:
            loader.submit(np.random.rand, next(sizes)).result()
        return x + x.item()

    assert jaxops_torch.from_torch(fn)(1.0) == 2
