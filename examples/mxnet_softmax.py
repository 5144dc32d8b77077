"""Train a classifier in JAX through a softmax loss head that was written for MXNet."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops.mxnet as mx  # Was `import mxnet as mx`. The two classes are as they were.


class SoftmaxLoss(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], mx.nd.softmax(in_data[0]))

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        batch, classes = out_data[0].shape
        error = out_data[0] - mx.nd.one_hot(in_data[1], classes)
        self.assign(in_grad[0], req[0], error / batch)


@mx.operator.register("softmax_loss")
class SoftmaxLossProp(mx.operator.CustomOpProp):
    def __init__(self):
        super().__init__(need_top_grad=False)

    def list_arguments(self):
        return ["data", "label"]

    def infer_shape(self, in_shape):
        scores = in_shape[0]
        return [scores, scores[:1]], [scores]

    def create_operator(self, ctx, shapes, dtypes):
        return SoftmaxLoss()


# The model around it is JAX. JAX has no training mode, so the call says which it is.
def predict(params, points, labels, is_train):
    scores = points @ params["weight"] + params["bias"][None]
    return mx.nd.Custom(scores, labels, op_type="softmax_loss", is_train=is_train)


@jax.jit
def step(params, points, labels):
    # A loss head makes its own gradient and ignores the one from above: the sum only starts it.
    grads = jax.grad(lambda params: predict(params, points, labels, is_train=True).sum())(params)
    return jax.tree.map(lambda param, grad: param - 0.5 * grad, params, grads)


def main():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=300)
    centres = np.array([[2, 0], [-1, 2], [-1, -2]])
    points = jnp.asarray(rng.normal(centres[labels], 0.7), jnp.float32)

    params = {"weight": jnp.zeros((2, 3)), "bias": jnp.zeros(3)}
    for count in range(61):
        if count % 20 == 0:
            chances = np.asarray(predict(params, points, labels, is_train=False))
            loss = -np.log(chances[np.arange(len(labels)), labels]).mean()
            accuracy = (chances.argmax(axis=1) == labels).mean()
            print(f"step {count:2}: loss {loss:.3f}, accuracy {accuracy:.0%}")
        params = step(params, points, labels)
    assert accuracy > 0.95


if __name__ == "__main__":
    main()
