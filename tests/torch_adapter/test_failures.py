"""`nan_on` covers what the PyTorch code raises, and no refusal of the adapter's."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close
from torch_adapter.helpers import jaxops_torch, torch

X = np.float32([4, -1, 9])


def root(x, w):
    return torch.linalg.cholesky((x * w).reshape(1, 1)).sum()


def at_least_one(x):
    if x < 1:
        raise ValueError("too small")
    return x * 2


@pytest.mark.parametrize("nan_on", [torch.linalg.LinAlgError, (KeyError, Exception)], ids=str)
def test_a_failed_element_is_nan_and_can_be_masked(from_torch, nan_on):
    op, one = jax.vmap(from_torch(root, nan_on=nan_on), (0, None)), np.float32(1)
    value, tangent = jax.jvp(lambda w: op(X, w), [one], [one])
    np.testing.assert_allclose([value, tangent], [[2, np.nan, 3], [1, np.nan, 1.5]], rtol=1e-6)
    gradients = jax.jit(jax.grad(lambda x, w: jnp.nansum(op(x, w)), (0, 1)))(X, one)
    assert_close(gradients, (np.float32([1 / 4, 0, 1 / 6]), np.float32(2.5)))


def test_a_compiled_function_may_fail_too():
    op = jax.vmap(jaxops_torch.from_torch(torch.linalg.cholesky, nan_on=RuntimeError))
    np.testing.assert_array_equal(op(X.reshape(3, 1, 1)).ravel(), [2, np.nan, 3])


@pytest.mark.parametrize(
    ("fn", "wrap", "match"),
    [
        (lambda x: x[x > 0], jax.jit, "the trial run gave"),
        (lambda x: x + torch.rand(()) if x.min() < 0 else x, jax.jit, "has no key"),
        (lambda x: x.detach().sum(), jax.grad, "none of the inputs"),
        (lambda x: x.detach().sum(), jax.jacfwd, "none of the inputs"),
    ],
    ids=["shape", "key", "reverse", "forward"],
)
def test_a_refusal_is_still_an_error(fn, wrap, match):
    with pytest.raises(Exception, match=match):
        wrap(jaxops_torch.from_torch(fn, nan_on=Exception))(X).block_until_ready()


def test_a_failed_trial_run_names_the_remedy():
    with pytest.raises(ValueError, match="`nan_on` needs the result's shapes"):
        jaxops_torch.from_torch(at_least_one, nan_on=ValueError)(-1.0)
    op = jaxops_torch.from_torch(at_least_one, nan_on=ValueError, example_inputs=(2.0,))
    assert np.isnan(op(-1.0))
    np.testing.assert_array_equal(jax.jit(jax.vmap(op))(X), [8, np.nan, 18])


@pytest.mark.heavy
def test_an_element_may_fail_in_a_worker_process():
    pytest.importorskip("cloudpickle")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        op = jaxops_torch.from_torch(torch.linalg.cholesky, nan_on=RuntimeError, executor=pool)
        gradient = jax.grad(lambda x: jnp.nansum(jax.vmap(op)(x.reshape(3, 1, 1))))(X)
        assert_close(gradient, np.float32([1 / 4, 0, 1 / 6]))
