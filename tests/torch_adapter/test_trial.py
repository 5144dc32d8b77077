"""Finding shapes."""

import copy
import functools
import types

import jax
import numpy as np
import pytest
from support import assert_close, assert_fails, normal
from torch_adapter.helpers import Wrapped, jaxops_torch, nn, numpy, tensor, torch


def test_tracing_computes_nothing_and_spoils_no_cache():
    window = functools.cache(torch.hann_window)

    def fn(x):
        return x * window(x.shape[-1])

    op = jaxops_torch.from_torch(fn)
    huge = jax.ShapeDtypeStruct((1 << 20, 1 << 20, 4), np.float32)
    assert jax.eval_shape(op, huge).shape == huge.shape
    assert_close(op(np.ones(4, np.float32)), numpy(torch.hann_window(4)))


def test_infer_replaces_the_trial_run(from_torch):
    def factor(a, *, upper, unnamed):
        return tensor(np.linalg.cholesky(a.numpy(), upper=upper))

    a = np.diag(np.float32([1, 4, 9, 16, 25, 36]))
    with pytest.raises(np.linalg.LinAlgError, match=r"(?s)made-up values.*`infer`"):
        jax.eval_shape(lambda a: from_torch(factor)(a, upper=True, unnamed=0), a)
    op = from_torch(factor, infer=lambda a, upper: a)
    assert_close(op(a, upper=True, unnamed=0), np.sqrt(a))


def test_module_with_declared_shapes(from_module):
    apply, params, _ = from_module(nn.BatchNorm1d(3), infer=lambda x: x)
    _, state = apply(params, normal(4, 3), is_train=True)
    assert_close(state["running_mean"], 0.1 * normal(4, 3).mean(0))


@pytest.mark.parametrize("read", [lambda x: 1, lambda x: x.max().item()], ids=["fake", "real"])
def test_tracing_leaves_the_callers_objects_alone(read):
    norm, total, log, cache = nn.BatchNorm1d(2), torch.zeros(()), [], {}
    counts, rng, calls = np.zeros(2), torch.Generator().manual_seed(0), 0
    before = copy.deepcopy(norm.state_dict()), rng.get_state()

    def fn(x, *, notes):
        nonlocal calls
        calls += 1
        counts[0] += 1
        total.data += 1
        log.append(x)
        notes.last = cache["last"] = x
        return norm(x) * read(x) + torch.rand(2, generator=rng)

    notes = types.SimpleNamespace()
    jax.eval_shape(lambda x: jaxops_torch.from_torch(fn)(x, notes=notes), normal(4, 2))
    assert (calls, counts[0], total, log, cache, vars(notes)) == (0, 0, 0, [], {}, {})
    assert_close(numpy((norm.state_dict(), rng.get_state())), numpy(before), tol=0)


_GLOBAL_CACHE = {}


class Cached(nn.Module):
    shared = None

    def forward(self, x):
        if Cached.shared is None:
            Cached.shared = torch.ones_like(x)
        return x + Cached.shared + _GLOBAL_CACHE.setdefault("ones", torch.ones_like(x))


def test_caches_in_globals_and_classes_get_no_fake_tensors():
    apply, params, _ = jaxops_torch.from_torch_module(Cached())
    jax.eval_shape(apply, params, normal(3))
    assert (Cached.shared, _GLOBAL_CACHE) == (None, {})
    assert_close(apply(params, normal(3)), normal(3) + 2)


def test_a_cache_that_cannot_be_restored_is_explained():
    store = functools.cache(dict)
    op = jaxops_torch.from_torch(lambda x: x + store().setdefault("ones", torch.ones_like(x)))
    assert_fails(op, normal(3), match="Pass `infer`", raises=TypeError)


def test_lengths_of_zero_are_not_the_only_guess():
    def repack(x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths)
        return nn.utils.rnn.pad_packed_sequence(packed, total_length=3)[0]

    op = jax.jit(jaxops_torch.from_torch(repack))
    assert op(np.ones((3, 2, 1), np.float32), np.array([3, 2])).sum() == 5


def split(x, sizes):
    return torch.stack([part.sum() for part in x.split(sizes.tolist())])


def test_real_values_are_used_where_they_are_at_hand():
    x, sizes = normal(5), np.array([2, 3])
    expected = [x[:2].sum(), x[2:].sum()]
    assert_fails(
        jax.jit(jaxops_torch.from_torch(split)),
        x,
        sizes,
        match="`example_inputs`",
        raises=RuntimeError,
    )
    assert_close(list(jaxops_torch.from_torch(split)(x, sizes)), expected)
    assert_close(list(jax.jit(lambda x: jaxops_torch.from_torch(split)(x, sizes))(x)), expected)


def test_example_inputs():
    x, sizes = normal(5), np.array([2, 3])
    expected = numpy(split(tensor(x), sizes))
    op = jaxops_torch.from_torch(split, example_inputs=(torch.ones(7), torch.tensor([4, 1])))
    assert_close(jax.jit(op)(x, sizes), expected)
    op = jaxops_torch.from_torch(split, example_inputs={"sizes": np.array([4, 1])})
    assert_close(jax.jit(op)(x, sizes=sizes), expected)
    module = Wrapped(lambda m, x, sizes: m.w * split(x, sizes), w=nn.Parameter(torch.ones(())))
    apply, params, _ = jaxops_torch.from_torch_module(module, example_inputs=(x, sizes))
    assert_close(jax.jit(apply)(params, x, sizes), expected)


def test_shapes_follow_values_only_outside_jit():
    op = jaxops_torch.from_torch(lambda x: x[x > 0])
    assert [len(op(np.float32(x))) for x in ([1, 2], [1, -2])] == [2, 1]
    assert_fails(
        jax.jit(op),
        np.float32([1, 2]),
        match="shapes that do not depend on values",
        raises=jaxops_torch._kernel.ResultChangedError,
    )


def test_values_that_fail_in_the_trial_run_fail_in_the_call():
    def checked_root(x):
        if x < 0:
            raise ArithmeticError
        return x.sqrt()

    with pytest.raises(ArithmeticError) as caught:
        jaxops_torch.from_torch(checked_root)(-1.0)
    assert "forward pass" in caught.value.__notes__[0]
