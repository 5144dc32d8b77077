"""What arrives as a tensor, and what as it was written."""

import types

import jax
import numpy as np
import pytest
from support import assert_close, assert_fails, assert_same_function, normal
from torch_adapter.helpers import KEY, F, assert_matches_torch, jaxops_torch, torch


def test_pytrees(from_torch, run):
    def fn(tree, scale):
        product = tree["a"] @ tree["b"][0]
        return {"y": product.tanh() * scale, "rest": [product.sum(), None, tree["a"]]}

    tree = {"a": normal(2, 3), "b": (normal(3, 4), normal(5))}
    assert_matches_torch(from_torch(fn), fn, tree, np.float32(1.5), wrap=run)


def test_keywords_are_static_unless_they_hold_arrays(from_torch):
    def fn(x, *, ctx, seed, weight):
        return (x * weight).sum(ctx) + len(seed)

    op = from_torch(fn)
    for axis in (0, 1):
        assert_matches_torch(
            lambda x, w, axis=axis: op(x, ctx=axis, seed=["a"], weight=w),
            lambda x, w, axis=axis: fn(x, ctx=axis, seed=["a"], weight=w),
            normal(2, 3),
            normal(3),
        )


def test_signature_broadcasts_and_checks(from_torch):
    op = from_torch(torch.mv, signature="(m,n),(n)->(m)")
    assert_same_function(op, lambda a, x: (a * x[None, None]).sum(-1), normal(4, 2, 3), normal(3))
    assert_fails(op, normal(2, 3), normal(4), match=r"inputs\[1\]", raises=ValueError)
    assert_fails(op, normal(2, 3), match="describes 2 inputs", raises=TypeError)


@pytest.mark.parametrize(
    ("fn", "constants"),
    [
        (F.max_pool2d, (2,)),
        (F.pad, ((1, 2, 0, 1), "reflect")),
        (torch.sum, ([1, -1], True)),
        (F.interpolate, (torch.Size([3, 5]), None, "bilinear")),
        (torch.softmax, (2, torch.float32)),
        (lambda x, spec: getattr(x, spec["name"])(*spec["args"]), ({"name": "roll", "args": [1]},)),
    ],
)
def test_python_values_arrive_as_they_were_written(fn, constants, run):
    op, x = jaxops_torch.from_torch(fn), normal(1, 2, 4, 4)
    assert_matches_torch(lambda x: op(x, *constants), lambda x: fn(x, *constants), x, wrap=run)


def test_equal_constants_of_other_types_are_other_calls():
    op = jaxops_torch.from_torch(lambda x, *, fill: torch.full(x.shape, fill))
    dtypes = [op(normal(2), fill=fill).dtype for fill in (1, True, 1.0)]
    assert dtypes == [np.int32, bool, np.float32]


def test_constants_beside_arrays_in_a_keyword():
    op = jaxops_torch.from_torch(lambda *, how: how["x"].sum(how["dim"]))
    assert_close(op(how={"x": normal(2, 3), "dim": 1}), normal(2, 3).sum(1))


def test_a_call_without_arrays(run):
    assert_close(run(lambda: jaxops_torch.from_torch(torch.eye)(2))(), np.eye(2))


def test_a_list_counts_as_it_was_at_the_call():
    op = jaxops_torch.from_torch(lambda x, *, scales: x * scales.pop())

    def fn(x):
        scales = [2]
        first = op(x, scales=scales)
        scales[0] = 3
        return first + op(x, scales=scales)

    jitted = jax.jit(fn)
    assert jitted(1.0) == jitted(1.0) == 5


def test_an_object_keeps_its_identity_and_may_change_between_calls():
    config = types.SimpleNamespace(size=1)
    op = jaxops_torch.from_torch(lambda x, given: x[: given.size] * (given is config))
    assert_close(op(normal(3), config), normal(3)[:1])
    config.size = 2
    assert_close(op(normal(3), config), normal(3)[:2])


def test_a_signature_with_a_constant_and_a_key():
    op = jaxops_torch.from_torch(
        lambda x, dim: x.cumsum(dim) * torch.rand(()), signature="(n)->(n)"
    )
    x = normal(2, 3)
    assert_close(op(x, 0, key=KEY), np.stack([op(row, 0, key=KEY) for row in x]))
