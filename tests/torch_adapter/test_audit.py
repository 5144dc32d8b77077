"""A write that a later call would miss is an error. Any other is forgotten."""

import functools

import jax
import numpy as np
import pytest
from support import assert_close, assert_fails, normal
from torch_adapter.helpers import (
    Wrapped,
    assert_matches_module,
    assert_matches_torch,
    jaxops_torch,
    nn,
    tensor,
    torch,
)


def module_of(fn):
    return Wrapped(
        fn,
        w=nn.Parameter(torch.tensor([1.0, 2.0, 3.0])),
        frozen=nn.Parameter(torch.zeros(3), requires_grad=False),
        ready=nn.Buffer(torch.tensor(0)),
        plain=torch.zeros(3),
        calls=0,
        last=None,
        cache={},
        history=[],
        counts=np.zeros(1),
        rng=np.random.default_rng(0),
    )


def counter(m, x):
    m.calls += 1
    return x * m.w


def delay(m, x):
    last, m.last = m.last, x
    return x if last is None else last


def act_norm(m, x):
    if not m.ready.item():
        m.w.data.copy_(-x)
        m.ready.fill_(1)
    return x + m.w


def assigned_data(m, x):
    m.w.data = 0.9 * m.w.data + 0.1 * x
    return x * m.w


def counts(m, x):
    m.counts[0] += 1
    return x


LOST = {
    "calls": counter,
    "last": delay,
    "w": act_norm,
    "w ": assigned_data,
    "frozen": lambda m, x: x + m.frozen.lerp_(x, 0.001),
    "plain": lambda m, x: x + m.plain.add_(1),
    "history": lambda m, x: m.history.append(x) or x,
    "cache.mean": lambda m, x: x - m.cache.setdefault("mean", x.mean()),
    "counts": counts,
    "rng": lambda m, x: x * m.rng.random(),
}


@pytest.mark.parametrize("options", [{}, {"infer": lambda x: x}], ids=["trial", "infer"])
@pytest.mark.parametrize("name", LOST)
def test_a_lost_write_is_an_error_every_time(name, options):
    apply, params, _ = jaxops_torch.from_torch_module(module_of(LOST[name]), **options)
    call = functools.partial(apply, params, is_train=True)
    for fn, x in ((call, normal(3)), (jax.jit(jax.vmap(call)), normal(2, 3))):
        assert_fails(fn, x, match=f"writes to `{name.strip()}`", raises=ValueError)


def test_a_buffer_lasts_only_in_training():
    apply, params, _ = jaxops_torch.from_torch_module(module_of(lambda m, x: x * m.ready.add_(1)))
    assert apply(params, 2.0, is_train=True) == (2, {"ready": 1})
    assert_fails(apply, params, 2.0, match="writes to `ready`.*is_train=True", raises=ValueError)


@pytest.mark.parametrize(
    ("write", "name"), [(counter, "calls"), (lambda m, x: m.plain.add_(x), "plain")]
)
def test_a_write_that_only_some_values_cause(write, name):
    module = module_of(lambda m, x: write(m, x) if x[0] > 5 else x)
    apply, params, _ = jaxops_torch.from_torch_module(module)
    for _ in range(2):
        assert_close(apply(params, normal(3)), normal(3))
        assert_fails(
            apply, params, np.float32([100, 0, 0]), match=f"writes to `{name}`", raises=ValueError
        )


def masked(m, x):
    m.w.data *= torch.tensor([1.0, 0.0, 1.0])
    return x * m.w


def kept_for_display(m, x):
    m.last = x * m.w
    return m.last


HARMLESS = {
    "cache": lambda m, x: x * m.cache.setdefault("doubled", m.w * 2),
    "mask": masked,
    "display": kept_for_display,
    "scratch": lambda m, x: m.w * x * m.plain.fill_(2),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_write_is_forgotten(name):
    apply, _, _ = jaxops_torch.from_torch_module(module_of(HARMLESS[name]))

    def theirs(params, x):
        return torch.func.functional_call(module_of(HARMLESS[name]), params, x)

    for seed in range(2):
        assert_matches_torch(apply, theirs, {"w": normal(3, seed=seed)}, normal(3))


def test_a_module_that_pytorch_has_initialised_runs():
    module = module_of(act_norm)
    module(tensor(normal(3)))
    assert_matches_module(jaxops_torch.from_torch_module, module, normal(3, seed=1), is_train=True)
