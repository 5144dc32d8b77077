"""Operator classes of the usual kinds. MXNet and jaxops run this one file."""

import ast
import sys

import numpy as np

# Only the recording script has imported the real one.
if "mxnet" in sys.modules:
    import mxnet as mx
    from mxnet import autograd, nd
else:
    import jaxops.mxnet as mx
    from jaxops.mxnet import autograd, nd


class Softmax(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        scores = in_data[0].asnumpy()
        scores -= scores.max(axis=1, keepdims=True)
        weights = np.exp(scores)
        self.assign(out_data[0], req[0], mx.nd.array(weights / weights.sum(1, keepdims=True)))

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        labels = in_data[1].asnumpy().astype(int)
        error = out_data[0].asnumpy()
        error[np.arange(len(labels)), labels] -= 1
        self.assign(in_grad[0], req[0], error)


@mx.operator.register("softmax_head")
class SoftmaxProp(mx.operator.CustomOpProp):
    def __init__(self):
        super().__init__(need_top_grad=False)

    def list_arguments(self):
        return ["data", "label"]

    def infer_shape(self, in_shape):
        return [in_shape[0], (in_shape[0][0],)], [in_shape[0]], []

    def create_operator(self, ctx, shapes, dtypes):
        return Softmax()


class WeightedLogistic(mx.operator.CustomOp):
    def __init__(self, positive, negative):
        self.positive, self.negative = positive, negative

    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], nd.divide(1.0, 1.0 + mx.ndarray.exp(-in_data[0])))

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        chance, label = out_data[0], in_data[1]
        weight = (label == 1) * self.positive + (label == 0) * self.negative
        in_grad[0][:] = weight * (chance - label) / chance.shape[1]
        in_grad[1][:] = 0


@mx.operator.register("weighted_logistic")
class WeightedLogisticProp(mx.operator.CustomOpProp):
    def __init__(self, positive, negative="1"):
        self.weights = float(positive), float(negative)
        super().__init__(False)

    def list_arguments(self):
        return ["data", "label"]

    def infer_shape(self, in_shape):
        return [in_shape[0], in_shape[0]], [in_shape[0]]

    def create_operator(self, ctx, shapes, dtypes):
        return WeightedLogistic(*self.weights)


class Dense(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        x, weight, bias = in_data
        rows = nd.tile(nd.expand_dims(bias, 0), reps=(x.shape[0], 1))
        self.assign(out_data[0], req[0], nd.linalg.gemm(x, weight, rows, transpose_b=True))

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], nd.dot(out_grad[0], in_data[1]))
        self.assign(in_grad[1], req[1], nd.linalg.gemm2(out_grad[0], in_data[0], transpose_a=True))
        self.assign(in_grad[2], req[2], nd.sum(out_grad[0], axis=0))


@mx.operator.register("dense")
class DenseProp(mx.operator.CustomOpProp):
    def list_arguments(self):
        return ["data", "weight", "bias"]

    def infer_shape(self, in_shape):
        return in_shape, [(in_shape[0][0], in_shape[1][0])]

    def declare_backward_dependency(self, out_grad, in_data, out_data):
        return out_grad + in_data[:2]

    def create_operator(self, ctx, shapes, dtypes):
        return Dense()


class Summary(mx.operator.CustomOp):
    def __init__(self, scales):
        self.scales = scales

    def forward(self, is_train, req, in_data, out_data, aux):
        x = in_data[0]
        self.assign(out_data[0], req[0], self.scales[0] * nd.maximum(x, 0))
        self.assign(out_data[1], req[1], self.scales[1] * nd.sum(x * x))
        self.assign(out_data[2], req[2], x.asnumpy().argmax(axis=1))

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        x = in_data[0]
        self.assign(in_grad[0], req[0], self.scales[0] * out_grad[0] * (x > 0))
        self.assign(in_grad[0], "add", self.scales[1] * out_grad[1] * 2 * x)


@mx.operator.register("summary")
class SummaryProp(mx.operator.CustomOpProp):
    def __init__(self, scales):
        super().__init__()
        self.scales = ast.literal_eval(scales)

    def list_outputs(self):
        return ["rectified", "energy", "best"]

    def infer_shape(self, in_shape):
        return in_shape, [in_shape[0], (1,), in_shape[0][:1]]

    def infer_type(self, in_type):
        return in_type, [in_type[0], in_type[0], np.int32]

    def create_operator(self, ctx, shapes, dtypes):
        return Summary(self.scales)


class Centre(mx.operator.CustomOp):
    def __init__(self, momentum):
        self.momentum = momentum

    def forward(self, is_train, req, in_data, out_data, aux):
        running, count = aux
        mean = nd.mean(in_data[0], axis=0) if is_train else running
        self.assign(out_data[0], req[0], in_data[0] - mean)
        if is_train:
            running[:] = self.momentum * running + (1 - self.momentum) * mean
            count += 1

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        grad = out_grad[0]
        if autograd.is_training():
            grad = grad - grad.mean(axis=0, keepdims=True)
        # Not the true gradient: the count shows which state backward sees.
        self.assign(in_grad[0], req[0], grad / aux[1])


@mx.operator.register("centre")
class CentreProp(mx.operator.CustomOpProp):
    def __init__(self, momentum="0.9"):
        super().__init__()
        self.momentum = float(momentum)

    def list_auxiliary_states(self):
        return ["running_mean", "count"]

    def infer_shape(self, in_shape):
        return in_shape, in_shape, [in_shape[0][1:], [1]]

    def create_operator(self, ctx, shapes, dtypes):
        return Centre(self.momentum)


class Swish(mx.operator.CustomOp):
    """Its backward works in place, and so spoils what forward saved."""

    def forward(self, is_train, req, in_data, out_data, aux):
        self.gate = nd.zeros_like(in_data[0])
        nd.sigmoid(in_data[0], out=self.gate)
        self.rest = [1 - self.gate.asnumpy()]
        self.assign(out_data[0], req[0], in_data[0] * self.gate)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        out_data[0][:] = out_data[0] * nd.array(self.rest.pop(), dtype=self.gate.dtype)
        self.gate += out_data[0]
        self.gate *= out_grad[0]
        self.assign(in_grad[0], req[0], self.gate)


@mx.operator.register("swish")
class SwishProp(mx.operator.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        return Swish()


class Dropout(mx.operator.CustomOp):
    def __init__(self, rate, source):
        self.rate, self.source = rate, source

    def forward(self, is_train, req, in_data, out_data, aux):
        x = in_data[0]
        self.mask = 1
        if is_train and self.source == "numpy":
            self.mask = nd.array(np.random.rand(*x.shape) >= self.rate) / (1 - self.rate)
        elif is_train:
            draws = nd.random.uniform(shape=x.shape, ctx=x.context)
            self.mask = (draws >= self.rate) / (1 - self.rate)
        self.assign(out_data[0], req[0], x * self.mask)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0] * self.mask)


@mx.operator.register("dropout")
class DropoutProp(mx.operator.CustomOpProp):
    def __init__(self, rate="0.5", source="nd"):
        super().__init__()
        self.options = float(rate), source

    def create_operator(self, ctx, shapes, dtypes):
        return Dropout(*self.options)


seen = {}
"""What the last call of `witness` was given, by method."""


class Witness(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        flags = [bool(is_train), autograd.is_training(), autograd.is_recording()]
        seen["forward"] = [flags, req, [x.shape for x in in_data + out_data + aux]]
        self.token = "from forward"
        out_data[0][:] = 1.5

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        flags = [autograd.is_training(), autograd.is_recording()]
        is_kept = [x.shape not in ((), (0,)) for x in out_grad + in_data + out_data]
        seen["backward"] = [flags, req, is_kept, [x.shape for x in in_grad], self.token]
        for gradient, request in zip(in_grad, req, strict=True):
            self.assign(gradient, request, 2)


@mx.operator.register("witness")
class WitnessProp(mx.operator.CustomOpProp):
    def __init__(self, **keywords):
        super().__init__()
        seen["keywords"] = keywords

    def list_arguments(self):
        return ["data", "other"]

    def list_auxiliary_states(self):
        return ["state"]

    def infer_shape(self, in_shape):
        seen["infer_shape"] = repr(in_shape)
        return in_shape, [(2,)], [(1,)]

    def infer_type(self, in_type):
        seen["infer_type"] = repr(in_type)
        return [None, in_type[1]], [np.float16], [np.float32]

    def declare_backward_dependency(self, out_grad, in_data, out_data):
        seen["ids"] = [out_grad, in_data, out_data]
        return [in_data[1], out_data[0]]

    def create_operator(self, ctx, shapes, dtypes):
        seen["create_operator"] = repr([ctx, shapes, dtypes])
        return Witness()
