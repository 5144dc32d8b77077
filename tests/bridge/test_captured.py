"""A traced value that an op reaches other than through its inputs is an error, never a zero."""

import collections
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_fails, normal

import jaxops

X = normal(3)
GLOBALS = {}
Pair = collections.namedtuple("Pair", "w scale")


class Layer:
    def __init__(self, w):
        self.params, self.scale = {"w": w}, 2.0

    def __call__(self, x):
        return jnp.multiply(x, self.params["w"])

    def through_a_method(self, x):
        return self(x)

    def scaled(self, x):
        return x * self.scale

    @property
    def weight(self):
        return self.params["w"]

    @property
    def factor(self):
        return self.scale

    @staticmethod
    def two():
        return 2.0


def calling(fn):
    return lambda x: fn(x)


def in_a_global(w):
    GLOBALS["w"] = w
    return lambda x: x * GLOBALS["w"].item()


def among_many(w):
    many = [*([] for _ in range(500)), [w]]
    return lambda x: x * np.asarray(many[-1][0])


HOLDERS = {
    "closure": lambda w: lambda x: jnp.multiply(x, w),
    "dict": lambda w: (lambda box: lambda x: jnp.multiply(x, box[0]))({0: w, "unsortable": 1}),
    "object": Layer,
    "closed-over object": lambda w: calling(Layer(w)),
    "object in an object": lambda w: calling(Layer(Layer(w)).params["w"].through_a_method),
    "comprehension": lambda w: (lambda layer: lambda x: sum([layer(y) for y in [x]]))(Layer(w)),
    "method": lambda w: Layer(w).through_a_method,
    "partial": lambda w: functools.partial(lambda w, x: jnp.multiply(x, w), w),
    "pytree": lambda w: calling(jax.tree_util.Partial(jnp.multiply, w)),
    "jitted": lambda w: calling(jax.jit(lambda x: x * w)),
    "global": in_a_global,
    "many": among_many,
    "property": lambda w: (lambda layer: lambda x: x * layer.weight)(Layer(w)),
    "field": lambda w: (lambda pair: lambda x: x * pair.w)(Pair(w, 1.0)),
    "computed key": lambda w: (lambda box: lambda x: x * box[x.ndim])([1.0, w]),
    "chosen key": lambda w: (lambda box: lambda x: x * box[1 if x.ndim else 0])([1.0, w]),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_in_the_function_or_a_keyword(hold, run):
    apply = jaxops.custom_op(lambda x, *, fn: fn(x))
    with pytest.raises(TypeError, match=r"closes over.*positional argument"):
        run(jax.grad(lambda w: jaxops.custom_op(hold(w))(X).sum()))(1.0)
    with pytest.raises(TypeError, match=r"`fn` holds a JAX array.*positional"):
        run(jax.grad(lambda w: apply(X, fn=hold(w)).sum()))(1.0)


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_constant_is_allowed(hold):
    constant = np.float32(2)
    assert_close(jax.jit(lambda x: jaxops.custom_op(hold(constant))(x))(X), 2 * X)


@pytest.mark.parametrize("others", [0, 500])
@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd, lambda f: jax.grad(jax.checkpoint(f))])
def test_one_that_arrives_after_the_op_has_been_used(transform, others, run):
    holder = types.SimpleNamespace(layer=[2.0, *([] for _ in range(others))])
    op = jaxops.custom_op(lambda x: x * np.asarray(holder.layer[0]))
    jax.vmap(op)(X)

    def loss(w):
        holder.layer[0] = w
        return op(X).sum()

    assert_fails(run(transform(loss)), 2.0, match="(?i)pass it as a positional", raises=TypeError)


def test_in_a_rule():
    def loss(w):
        op = jaxops.custom_op(np.sin)
        op.def_backward(lambda grad: grad * w)
        return op(w)

    assert_fails(jax.jit(jax.grad(loss)), 1.0, match="backward function closes", raises=TypeError)


def test_a_traced_attribute_that_is_not_read_is_allowed(run):
    def loss(w):
        layer = Layer(w)
        ops = jaxops.custom_op(lambda x: x * layer.scale), jaxops.custom_op(layer.scaled)
        keyword = jaxops.custom_op(lambda x, *, layer: x * layer.scale)(X, layer=layer)
        return layer(ops[0](X) + ops[1](X) + keyword).sum()

    assert_close(run(jax.grad(loss))(1.0), 6 * X.sum())


BESIDE = {
    "item of a global": lambda w: lambda x: x * GLOBALS["scale"],
    "item of a list": lambda w: (lambda box: lambda x: x * box[1])([w, 2.0]),
    "property": lambda w: (lambda layer: lambda x: x * layer.factor)(Layer(w)),
    "static method": lambda w: (lambda layer: lambda x: x * layer.two())(Layer(w)),
    "field": lambda w: (lambda pair: lambda x: x * pair.scale)(Pair(w, 2.0)),
    "shape": lambda w: lambda x: x * np.full(w.shape, 2, w.dtype),
}


@pytest.mark.parametrize("hold", BESIDE.values(), ids=BESIDE)
def test_what_lies_beside_a_traced_value_may_be_read(hold, run):
    def loss(w):
        GLOBALS.update(w=w, scale=2.0)
        return (w * jaxops.custom_op(hold(w))(X)).sum()

    assert_close(run(jax.grad(loss))(jnp.float32(1)), 2 * X.sum())
