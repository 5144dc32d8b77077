"""One MXNet operator class, for jaxops and for MXNet.

Run as a script, under a Python that has MXNet, it answers each line of input with `CALLS` calls.
"""

import sys
from typing import Any

CALLS, SIZE = 50, 16


def register(mx: Any) -> None:
    class Square(mx.operator.CustomOp):
        def forward(self, is_train: Any, req: Any, in_data: Any, out_data: Any, aux: Any) -> None:
            self.assign(out_data[0], req[0], in_data[0] * in_data[0])

        def backward(
            self, req: Any, out_grad: Any, in_data: Any, out_data: Any, in_grad: Any, aux: Any
        ) -> None:
            self.assign(in_grad[0], req[0], 2 * in_data[0] * out_grad[0])

    @mx.operator.register("square")
    class SquareProp(mx.operator.CustomOpProp):
        def create_operator(self, ctx: Any, shapes: Any, dtypes: Any) -> Square:
            return Square()


def _serve() -> None:
    import mxnet as mx

    register(mx)
    x, cotangent = mx.nd.random.normal(shape=SIZE), mx.nd.random.normal(shape=SIZE)
    x.attach_grad()
    for line in sys.stdin:
        for _ in range(CALLS):
            if line.strip() == "forward":
                mx.nd.Custom(x, op_type="square").wait_to_read()
            else:
                with mx.autograd.record():
                    y = mx.nd.Custom(x, op_type="square")
                y.backward(cotangent)
                x.grad.wait_to_read()
        print(flush=True)


if __name__ == "__main__":
    _serve()
