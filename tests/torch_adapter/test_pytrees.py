"""The structure and type of results."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_same_function, normal
from torch_adapter.helpers import (
    jaxops_torch,
    torch,
)


def test_named_results_with_indices(from_torch):
    x, topk = normal(5), from_torch(torch.topk)
    result = jax.jit(lambda x: topk(x, k=2))(x)
    assert result.indices.dtype == np.int32
    assert_close(tuple(result), tuple(jax.lax.top_k(x, 2)))
    assert_same_function(lambda x: topk(x, k=2).values, lambda x: jax.lax.top_k(x, 2)[0], x)


def test_mappings_and_numbers_as_results():
    op = jaxops_torch.from_torch(lambda x: collections.UserDict(y=x + 1, n=len(x)))
    assert_close(op(np.zeros(2, np.float32)), {"n": 2, "y": np.ones(2)})


@pytest.mark.parametrize("options", [{}, {"frozen": True, "slots": True}], ids=str)
def test_a_dataclass_keeps_its_type(options, run):
    @dataclasses.dataclass(**options)
    class Output:
        loss: object
        parts: list
        size: int
        unit: str = "nats"
        extra: object = None

        def __post_init__(self):
            assert isinstance(self.loss, torch.Tensor)

    op = jaxops_torch.from_torch(lambda x: Output(x.square().sum(), [x.sin()], len(x)))
    x = normal(3)
    result = run(op)(x)
    assert (type(result), result.unit, result.extra, result.size) == (Output, "nats", None, 3)
    assert_close(run(jax.grad(lambda x: op(x).loss))(x), 2 * x)
    assert_close(run(jax.vmap(op))(normal(2, 3)).parts, [np.sin(normal(2, 3))])


class Memory:
    def __init__(self):
        self.rows, self.length, self.seen = None, 0, {}

    def add(self, x):
        self.rows = x if self.rows is None else torch.cat([self.rows, x])
        self.length += len(x)
        self.seen[self.length] = True
        return self.rows[self.length - 1], self


def test_an_object_goes_out_and_in(run):
    op, empty = jaxops_torch.from_torch(lambda x, memory: memory.add(x)), Memory()
    _, first = run(lambda x: op(x, empty))(normal(2))
    last, second = run(op)(normal(3), first)
    assert vars(empty) == vars(Memory())
    assert (first.seen, second.seen, second.length) == ({2: True}, {2: True, 5: True}, 5)
    assert_close((last, second.rows), (normal(3)[-1], np.concatenate([normal(2), normal(3)])))
    assert jax.tree.structure(jax.tree.map(lambda _: 0, second)) == jax.tree.structure(second)


def test_a_dataclass_of_arrays_goes_in():
    @dataclasses.dataclass
    class Batch:
        x: object
        dim: int

    op = jaxops_torch.from_torch(lambda *, batch: batch.x.sin().sum(batch.dim))
    assert_same_function(lambda x: op(batch=Batch(x, 1)), lambda x: jnp.sin(x).sum(1), normal(2, 3))


def test_infer_may_declare_a_dict_for_a_dataclass():
    @dataclasses.dataclass
    class Output:
        b: object
        a: object

    op = jaxops_torch.from_torch(lambda x: Output(x + 1, x + 2), infer=lambda x: {"a": x, "b": x})
    assert op(0.0) == {"a": 2, "b": 1}
