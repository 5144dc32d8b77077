"""A parameter is the same parameter wherever the module holds it."""

import collections
import functools
import types

import jax
import jax.numpy as jnp
import pytest
from support import assert_fails, assert_same_function, normal
from torch_adapter.helpers import Wrapped, jaxops_torch, nn, torch


def in_unregistered_module(w):
    layer = nn.Linear(3, 2)
    layer.weight = w
    return [layer]


PLACES = {
    "list": (lambda w: [w], lambda held: held[0]),
    "tuples in a dict": (lambda w: {"a": (1, (w,))}, lambda held: held["a"][1][0]),
    "object": (lambda w: types.SimpleNamespace(w=w), lambda held: held.w),
    "unregistered module": (in_unregistered_module, lambda held: held[0].weight),
    "closure": (lambda w: lambda: w, lambda held: held()),
    "closure in a list": (lambda w: [lambda: w], lambda held: held[0]()),
    "closure in a tuple": (lambda w: {"a": (1, lambda: w)}, lambda held: held["a"][1]()),
    "closure in a partial": (lambda w: functools.partial(lambda f: f(), lambda: w), lambda f: f()),
    "closure in an object": (lambda w: types.SimpleNamespace(f=lambda: w), lambda held: held.f()),
    "closure in a deque": (lambda w: collections.deque([lambda: w]), lambda held: held[0]()),
    "closure deep in lists": (lambda w: [[[[[lambda: w]]]]], lambda held: held[0][0][0][0][0]()),
    "partial": (lambda w: functools.partial(torch.mul, other=w), lambda held: held(1)),
    "view": (lambda w: w.t(), lambda held: held.t()),
    "slices": (lambda w: [w[:1], w[1:]], torch.cat),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_parameter_that_is_also_held_elsewhere(place):
    hold, find = PLACES[place]
    w = nn.Parameter(torch.ones(2, 3))
    module = Wrapped(lambda m, x: m.w @ x + find(m.held).square().sum(1), w=w, held=hold(w))
    apply, _, _ = jaxops_torch.from_torch_module(module)

    def reference(params, x):
        return params["w"] @ x + jnp.square(params["w"]).sum(1)

    assert_same_function(apply, reference, {"w": normal(2, 3)}, normal(3))
    stacks = {"w": normal(4, 2, 3)}, normal(4, 3)
    assert_same_function(jax.vmap(apply), jax.vmap(reference), *stacks)


def test_a_detached_alias_follows_the_value_and_has_no_gradient():
    w = nn.Parameter(torch.ones(3))
    apply, _, _ = jaxops_torch.from_torch_module(Wrapped(lambda m: m.w * m.same, w=w, same=w.data))
    assert_same_function(apply, lambda p: p["w"] * jax.lax.stop_gradient(p["w"]), {"w": normal(3)})


def test_a_buffer_that_is_also_in_a_list():
    total = nn.Buffer(torch.zeros(()))
    module = Wrapped(lambda m, x: m.totals[0].add_(x) * 2, total=total, totals=[total])
    apply, params, _ = jaxops_torch.from_torch_module(module)
    assert apply(params, 1.0, is_train=True, state={"total": 2.0}) == (6, {"total": 3})


@pytest.mark.parametrize("options", [{}, {"infer": lambda: jnp.ones(3)}], ids=["trial", "infer"])
@pytest.mark.parametrize(
    ("hold", "message"),
    [(lambda w: [w * 2], r"`held\[0\]` was computed from a"), (lambda w: {w}, "holds `w` where")],
    ids=["computed", "set"],
)
def test_what_cannot_follow_the_parameter_is_refused(hold, message, options):
    w = nn.Parameter(torch.ones(3))
    module = Wrapped(lambda m: m.w + sum(m.held), w=w, held=hold(w))
    apply, params, _ = jaxops_torch.from_torch_module(module, **options)
    assert_fails(apply, params, match=message, raises=ValueError)


def test_a_tensor_computed_from_something_else_is_a_constant():
    target = torch.ones(3, requires_grad=True) * 2
    module = Wrapped(lambda m: m.w * m.targets[0], w=nn.Parameter(torch.ones(3)), targets=[target])
    apply, params, _ = jaxops_torch.from_torch_module(module)
    assert_same_function(apply, lambda p: 2 * p["w"], params)
