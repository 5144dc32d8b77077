"""Threads, and the modes that a caller may be in."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_same_function, normal, value_and_grads
from torch_adapter.helpers import (
    is_real,
    jaxops_torch,
    nn,
    numpy,
    tensor,
    torch,
    torch_value_and_grads,
)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, functools.partial(torch.autocast, "cpu")]
)
def test_the_callers_modes_have_no_effect(from_module, run, mode):
    module, x = nn.Linear(3, 2), normal(4, 3)
    with mode():
        apply, params, _ = from_module(module)
        before = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        actual = jax.block_until_ready(run(lambda *a: value_and_grads(apply, *a))(params, x))
        assert before == (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"))
    theirs = functools.partial(torch.func.functional_call, module)
    assert_close(actual, torch_value_and_grads(theirs, params, x))


def test_executor(from_torch):
    threads = set()

    def fn(x):
        threads.update([threading.current_thread().name] if is_real(x) else [])
        return x.sin()

    with ThreadPoolExecutor(1, "pinned") as pool:
        assert_same_function(from_torch(fn, executor=pool), jnp.sin, normal(3))
    assert threads == {"pinned_0"}


def test_thread_safe_calls_overlap():
    barrier = threading.Barrier(2, timeout=10)

    def fn(x):
        if is_real(x):
            barrier.wait()
        return x.sin()

    with ThreadPoolExecutor(2) as pool:
        op = jaxops_torch.from_torch(fn, executor=pool, thread_safe=True)
        assert_close(jax.vmap(op)(normal(2)), np.sin(normal(2)))


def test_the_value_is_the_same_with_and_without_its_gradient():
    module = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    apply, params, _ = jaxops_torch.from_torch_module(module)
    x, mask = normal(2, 5, 8), np.array([[0] * 5, [0, 0, 0, 1, 1]], bool)
    expected = numpy(module.eval()(tensor(x), src_key_padding_mask=tensor(mask)))
    fn = functools.partial(apply, params, src_key_padding_mask=mask)
    assert_close([fn(x), jax.vjp(fn, x)[0]], [expected] * 2)
    assert torch.backends.mha.get_fastpath_enabled()
