"""Short operator classes, made from their methods."""

import functools
import types

import jaxops.mxnet as mx


def declare(forward=None, backward=None, need_top_grad=True, **prop_methods):
    """Register a class as "op", and return `Custom` for it.

    `forward` and `backward` take one namespace: the method's arguments, and `self`.
    """

    class Op(mx.operator.CustomOp):
        def forward(self, **arguments):
            if forward:
                forward(types.SimpleNamespace(self=self, **arguments))

        def backward(self, **arguments):
            backward(types.SimpleNamespace(self=self, **arguments))

    methods = {
        "need_top_grad_": need_top_grad,
        "__init__": lambda self, **keywords: None,
        "create_operator": lambda *_: Op(),
        **prop_methods,
    }
    mx.operator.register("op")(type("Prop", (mx.operator.CustomOpProp,), methods))
    return functools.partial(mx.nd.Custom, op_type="op", is_train=True)


def output(fn):
    """A forward that writes `fn(in_data[0])`."""
    return lambda c: c.self.assign(c.out_data[0], c.req[0], fn(c.in_data[0]))


def gradient(fn):
    """A backward that writes `fn` of its namespace."""
    return lambda c: c.self.assign(c.in_grad[0], c.req[0], fn(c))


ONE_STATE = {
    "list_auxiliary_states": lambda self: ["total"],
    "infer_shape": lambda self, shapes: (shapes, shapes, shapes),
}
