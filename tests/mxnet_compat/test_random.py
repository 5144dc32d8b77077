import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from mxnet_compat import classes  # noqa: F401  (registers them)
from mxnet_compat.declare import declare, gradient, output
from support import assert_close, assert_fails, normal, value_and_grads

from jaxops.mxnet import nd

X = normal(40)
KEY = jax.random.key(0)
DRAWS = {
    "nd": lambda x: nd.random.normal(shape=x.shape),
    "numpy": lambda x: np.random.randn(*x.shape),
}


@pytest.fixture(params=["nd", "numpy"])
def source(request):
    return request.param


@pytest.fixture
def dropout(source):
    return functools.partial(nd.Custom, op_type="dropout", is_train=True, source=source)


def test_the_key_alone_decides_the_numbers(dropout):
    keys = jax.random.split(KEY, 3)
    each = [dropout(X, key=key) for key in keys]
    assert len({y.tobytes() for y in each}) == 3
    assert_close(jax.jit(jax.vmap(lambda key: dropout(X, key=key)))(keys), np.stack(each), tol=0)
    assert_close(dropout(X, key=jax.random.key_data(keys[0])), each[0], tol=0)


def test_dropout_drops_at_its_rate(dropout):
    y = np.asarray(dropout(np.ones(10_000, np.float32), key=KEY, rate=0.2))
    assert set(y.tolist()) == {0, 1.25}
    assert abs((y == 0).mean() - 0.2) < 0.02


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_every_backward_has_the_mask_of_forward(dropout, wrap, run):
    op = wrap(functools.partial(dropout, key=KEY))
    assert_close(run(jax.jacrev(op))(X), np.diag(op(np.ones_like(X))))


def test_backward_draws_numbers_of_its_own(source, run):
    op = declare(output(DRAWS[source]), gradient(lambda c: DRAWS[source](c.in_data[0])))
    y, (grad,) = run(lambda x: value_and_grads(functools.partial(op, key=KEY), x))(X)
    assert not np.isin(grad, y).any()
    assert_close(jax.jacrev(op)(X, key=KEY), np.tile(grad, (len(X), 1)), tol=0)


def test_drawing_without_a_key_is_an_error(dropout, run):
    assert_fails(run(dropout), X, match="has no key. Pass key=", raises=RuntimeError)


def test_drawing_without_a_key_in_backward_is_an_error(source, run):
    op = declare(None, gradient(lambda c: DRAWS[source](c.in_data[0])))
    assert_fails(
        run(lambda x: value_and_grads(op, x)), X, match="has no key. Pass key=", raises=RuntimeError
    )


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("earlier", [0, 1, 2])
@pytest.mark.parametrize("fails", [False, True])
def test_the_global_generator_is_put_back(kind, earlier, fails):
    original = np.random.get_bit_generator()
    op = declare(output(lambda x: np.random.randn(3 if fails else 1)))
    try:
        np.random.set_bit_generator(kind(5))
        np.random.randn(earlier)  # An odd number leaves half of a pair waiting.
        if fails:
            assert_fails(lambda: op(X, key=KEY), match="broadcast", raises=ValueError)
        else:
            op(X, key=KEY)
        following = np.random.randn(700)
    finally:
        np.random.set_bit_generator(original)
    expected = np.random.RandomState(kind(5)).randn(earlier + 700)[earlier:]
    np.testing.assert_array_equal(following, expected)


def test_ops_on_different_threads_do_not_disturb_each_other():
    pause = threading.Event().wait

    def slowly(x):
        return [pause(0.001) + np.random.rand() for _ in range(len(x))]

    op = declare(output(slowly))

    def call(size):  # Each size is an op of its own, with its own turns.
        y = op(X[:size], key=jax.random.key(size))
        return y, nd.Custom(X[:size], op_type="swish", is_train=True)

    sizes = [3, 4, 5, 6] * 3
    expected = list(map(call, sizes))
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(call, sizes)), expected, tol=0)


def test_a_draw_by_another_thread_is_not_blamed_on_the_op():
    draws = []

    def forward(c):
        if not draws:
            with ThreadPoolExecutor(1) as pool:
                draws.append(pool.submit(np.random.rand).result())
        c.in_data[0] += 1
        c.out_data[0][:] = c.in_data[0]

    assert_close(declare(forward)(X), X + 1)
