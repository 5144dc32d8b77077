"""NDArray code that MXNet and jaxops both run. The last expression of a line is its value."""

import numpy as np

LINES = """
nd.array([1, 2])
nd.array(np.arange(3))
nd.array(np.ones(2), dtype="float64")
nd.array(i)
nd.array(3)
nd.array([True, False], ctx=mx.cpu())
nd.zeros(2)
nd.zeros(shape=(1, 2), ctx=a.context, dtype=np.int32)
nd.ones((2, 1), a.ctx, a.dtype)
nd.full((2,), 1.5)
nd.empty((2, 1)).shape
nd.arange(3)
nd.arange(1, 6, 2, dtype="int32")
nd.zeros_like(i)
nd.ones_like(h)
a.shape, a.size, a.ndim, len(a), a.stype, str(a.context), a.dtype is np.float32
a.context == mx.cpu(), a.ctx.device_type, a.ctx.device_id
a.asnumpy()
c = a.asnumpy(); c[0] = 9; a
a[0, 1].asscalar()
bool(v[0]), bool(v[0] * 0)
bool(v)
a.asscalar()
a.astype("int32")
a.astype(np.float16)
c = a.astype("float32"); c[:] = 0; a
c = a.astype("float32", copy=False); c[:] = 0; a
c = a.copy(); c[:] = 0; a
a.copyto(b); b
a.copyto(mx.cpu())
a.as_in_context(mx.cpu())
a.wait_to_read(); a.detach()
a + b
a - v
2 - a
a * 0.1
a * np.float64(0.1)
np.float32(2) * a
np.float64(2) / a
a / b
a / 0
a % 0.7
a ** 2
2 ** a
b ** a
-a
abs(a)
h * 0.1
d * 0.1
i + 1.7
i * 2.5
i / 2
i / (i + 9)
i % 3
a > 0
a <= b
0 < a
i == 2
i >= 2.5
h != 1
c = a; c += b; a
c = a; c -= 1; a
c = a; c *= v; a
c = a; c /= 2; a
a[1]
a[-1]
v[1]
a[1, 2]
a[2]
a[:, 1]
a[0:1]
a[:, ::-2]
a[..., 0]
a[None, 1]
a[[1, 0]]
a[k]
a[nd.arange(2), k]
a[np.arange(2), np.array([2, 0])]
a[:, k]
a[a > 0]
[row.shape for row in a], [x.shape for x in v]
a[:] = 3; a
a[:] = v; a
a[:] = np.arange(3); a
a[:] = [[1], [2]]; a
a[:] = d; a
i[:] = a; i
a[1] = 0.5; a
a[0, 1] = v[2]; a
v[:] = a[0:1]; v
v[:] = v.reshape(3, 1) * 2; v
a[:] = nd.ones(4); a
a[:, 1] = v[:2]; a
a[nd.arange(2), k] = 7; a
a[nd.arange(2), k] -= 1; a
a[0][1] = 9; a
a[1][:] = 9; a
c = a[0:1]; c[:] = 9; a
c = a[1, 1:]; c[:] = 9; a
c = a[1, 1]; c[:] = 9; a
c = v[1]; c[:] = 9; v
c = a[:, 1]; c[:] = 9; a
c = a[::-1]; c[:] = 9; a
c = a.T; c[:] = 9; a
c = a.reshape(-1); c[4] = 9; a
c = nd.reshape(a, shape=(-1,)); c[4] = 9; a
c = nd.expand_dims(a, 0); c[:] = 9; a
c = a.expand_dims(0); c[:] = 9; a
c = a.flatten(); c[:] = 9; a
c = a.T.reshape(-1); c
a.reshape((3, 2))
a.reshape(shape=(6,))
a.reshape(4, 2)
t.reshape(0, -1).shape, t.reshape(-1, 0).shape, t.reshape(-2).shape, t.reshape(0, -2, 1).shape
t.reshape(-3, 0).shape, t.reshape(0, -3).shape, t.reshape(-3, -2).shape
t.reshape(-4, 1, 2, -2).shape, t.reshape(0, 0, -4, -1, 2).shape, t.reshape(0, 0, -4, 4, -1).shape
t.reshape(-1, 0, reverse=True).shape
a.reshape_like(b.T)
t.flatten().shape, v.flatten().shape, t.transpose().shape, t.transpose((1, 0, 2)).shape
t.T.shape, v.T.shape, t.swapaxes(0, 1).shape, nd.transpose(t, axes=(0, 2, 1)).shape
nd.expand_dims(a, axis=-1).shape, nd.squeeze(a[0:1]).shape, nd.squeeze(a[0:1, 0:1]).shape
nd.tile(v, reps=(2, 2))
nd.tile(a, (2,))
nd.repeat(a, repeats=2, axis=0)
nd.broadcast_to(v.reshape(1, 3), shape=(2, 0))
nd.concat(a, b)
nd.concat(a, b, dim=0)
nd.stack(a, b, axis=1)
nd.slice_axis(a, axis=1, begin=1, end=None)
nd.sum(a)
nd.sum(i)
nd.sum(h, axis=0)
nd.sum(v, axis=0)
nd.sum(t, axis=(0, 2))
nd.sum(t, axis=1, exclude=True)
nd.sum(a, axis=())
a.sum(keepdims=True)
a.sum(1, True)
nd.mean(a)
a.mean(axis=-1, keepdims=True)
nd.mean(i, axis=0)
nd.prod(a, axis=1)
a.max()
nd.min(a, axis=0)
nd.norm(a)
nd.norm(a, ord=1, axis=1)
nd.argmax(a, axis=1)
a.argmin(axis=0, keepdims=True)
nd.argmax(i, axis=1)
nd.exp(a)
nd.exp(h)
nd.log(a)
nd.log1p(b)
nd.expm1(a)
b.sqrt()
nd.rsqrt(b)
nd.square(i)
nd.abs(data=a)
nd.sign(a)
nd.floor(a)
nd.ceil(a)
nd.round(nd.array([0.5, 1.5, -2.5, 0.4]))
nd.sin(a)
nd.cos(a)
nd.tanh(a)
nd.relu(a)
nd.negative(a)
nd.reciprocal(a)
nd.sigmoid(a * 100)
nd.sigmoid(a, out=b); b
nd.exp(a, out=a) is a
nd.clip(a, -0.5, 0.5)
a.clip(a_min=0, a_max=1)
nd.cast(a, dtype="float64")
nd.add(a, 1)
nd.subtract(1, a)
nd.multiply(a, v)
nd.divide(a, b.sum(axis=1, keepdims=True))
nd.divide(1, 4)
nd.power(b, 0.5)
nd.maximum(a, 0)
nd.maximum(0.5, i)
nd.minimum(a, v)
nd.broadcast_add(a, v.reshape(1, 3))
nd.broadcast_sub(a, v)
nd.broadcast_mul(lhs=a, rhs=v)
nd.broadcast_div(a, v)
nd.where(a > 0, a, b)
nd.where(k, a, b)
nd.one_hot(k, 3)
nd.one_hot(nd.array([-1, 1.9, 3]), depth=3, on_value=2, off_value=-1, dtype="int32")
nd.pick(a, k)
nd.pick(a, v, axis=0, keepdims=True)
nd.softmax(a)
nd.softmax(a * 1000, axis=0)
nd.softmax(a, temperature=2)
nd.log_softmax(d)
nd.SoftmaxOutput(a, k)
nd.SoftmaxOutput(t, a)
nd.SoftmaxOutput(t, nd.zeros((2, 4)), multi_output=True)
nd.SoftmaxOutput(data=t, label=a, preserve_shape=True, grad_scale=2)
nd.dot(a, b.T)
nd.dot(a, b, transpose_a=True)
nd.dot(a, b, transpose_b=True)
nd.dot(v, v)
nd.dot(a, v)
nd.dot(t, t.T[:, :, 0])
nd.dot(t, a, transpose_a=True)
nd.dot(nd.ones((1, 4)), t, transpose_b=True)
nd.dot(a, b)
nd.batch_dot(t, t, transpose_b=True)
nd.linalg.gemm2(a, b, transpose_b=True, alpha=2.0)
nd.linalg.gemm2(t, t, False, True)
nd.linalg.gemm(a, b, nd.ones((3, 3)), transpose_a=True, alpha=0.5, beta=3.0)
nd.linalg_gemm2(a, b.T)
nd.linalg_gemm(a, b.T, nd.ones((2, 2)))
x = nd.random.uniform(); x.shape, x.dtype is np.float32
x = nd.random.uniform(2, 3, shape=(50,), dtype="float64"); (x >= 2) * (x <= 3) + 0 * x[0]
nd.random.uniform(low=1, high=1, out=a); a
nd.round(nd.random.normal(2, 1e-3, shape=2, ctx=a.context))
nd.random.uniform(v, v, shape=2)
x = nd.random.randint(3, 4, shape=(2,)); x
nd.pad(p, mode="constant", pad_width=(0, 0, 0, 0, 1, 0, 0, 2))
nd.pad(p, mode="constant", pad_width=(0, 0, 0, 0, 0, 1, 1, 0), constant_value=1.5)
nd.pad(p, "edge", (0, 0, 0, 0, 1, 1, 0, 2))
nd.Pad(p, mode="reflect", pad_width=(0, 0, 0, 0, 1, 0, 2, 1))
nd.Activation(a, act_type="relu")
nd.Activation(a, "sigmoid")
nd.Activation(d, "tanh")
nd.Activation(data=a, act_type="softrelu")
nd.Activation(h, "softsign")
nd.LeakyReLU(a)
nd.LeakyReLU(a, act_type="leaky", slope=0.1)
nd.LeakyReLU(a, act_type="elu")
nd.LeakyReLU(a, act_type="selu")
nd.LeakyReLU(a, act_type="gelu")
nd.LeakyReLU(a, v, act_type="prelu")
nd.LeakyReLU(t, gamma=v, act_type="prelu")
nd.LeakyReLU(a, v[0], act_type="prelu")
nd.LeakyReLU(v - 1, v, act_type="prelu")
nd.LeakyReLU(a, b, act_type="prelu")
a.astype("float32").reshape(1, 1, 2, 3).pad("edge", (0, 0, 0, 0, 1, 0, 0, 1))
a % 0, i % 0, -7 % b
nd.power(2, a), nd.greater(2, 1), nd.lesser(0.5, a), nd.modulo(7, 4), nd.logical_and(a, 0)
nd.degrees(e), e.radians()
nd.add_n(a, b, a), nd.ElementWiseSum(i, i)
nd.hard_sigmoid(a * 2), nd.hard_sigmoid(a, alpha=0.5, beta=0.1)
nd.smooth_l1(a), nd.smooth_l1(a, scalar=2), nd.smooth_l1(data=d, scalar=0.7), nd.smooth_l1(h, 3)
nd.Cast(a, "int32"), nd.amp_cast(a, dtype="float16")
nd.eye(2), nd.eye(2, 3, 1, dtype="int32")
nd.linspace(0, 1, 3), nd.linspace(0, 1, 4, endpoint=False)
nd.sum(a, axis="1", keepdims="False"), nd.max(t, axis="(0, 2)", keepdims="true")
nd.topk(a, k="2", is_ascend="False"), nd.smooth_l1(a, scalar="2.0")
nd.nansum(nd.log(a), axis=0), nd.log(a).nanprod(axis=1), nd.log(a).nansum()
nd.norm(t, axis=(1, 2)), nd.norm(a, axis=()), nd.norm(a, 2, 1, "float32", True)
nd.norm(h * 200), nd.ones((3000, 2), dtype="float16").sum(axis=0)
nd.moments(a, (0, 1)), nd.moments(t, axes=(0, 2), keepdims=True), nd.moments(a, axes=1)
nd.cumsum(a), nd.cumsum(i, axis=1), nd.cumsum(i, 0, "float64")
nd.softmin(a), a.softmin(axis=0, temperature=2)
nd.SoftmaxActivation(a), nd.SoftmaxActivation(t), nd.SoftmaxActivation(t, mode="channel")
nd.Softmax(a, k)
nd.softmax_cross_entropy(a, k), nd.softmax_cross_entropy(a * 100, k)
nd.argmax_channel(a), t.argmax_channel()
nd.sort(a), a.sort(axis=0, is_ascend=False), nd.sort(i, is_ascend=0)
nd.sort(a, axis=None)
nd.argsort(a), t.argsort(axis=1, is_ascend=False), nd.argsort(i, dtype="int32"), nd.argsort(d)
nd.argsort(a, axis=None)
nd.argsort(a > 0), nd.argsort(a > 0, is_ascend=False)
nd.argsort(nd.array([0, 200, 3], dtype="uint8"), is_ascend=False)
nd.topk(a), nd.topk(v), a.topk(k=2, ret_typ="value"), nd.topk(i, axis=0, dtype="int32")
nd.topk(t, axis=1, k=2, ret_typ="both", is_ascend=True)
nd.topk(d, k=2, ret_typ="mask"), nd.topk(i, axis=0, ret_typ="mask")
nd.topk(a, axis=None, k=3), nd.topk(a, axis=None, k=2, ret_typ="mask")
nd.topk(a, k=0), nd.topk(a, k=-1, ret_typ="value")
nd.topk(a, k=4)
nd.topk(a, ret_typ="values")
nd.topk(a, k=3, ret_typ="both", out=[b, a * 0]); b
nd.slice(t, begin=(0, 1), end=(1, None)), t.slice((None, 2, 0), (None, 0, 4), (1, -1, 2))
nd.slice(v, begin=1, end=3), nd.crop(a, begin=(0, -2), end=(2, 3), step=(None, 1))
c = nd.slice(a, (0,), (1,)); c[:] = 9; a
nd.slice_like(t, t[:1, :2, :3]), t.slice_like(a.T, axes=(1,)), nd.slice_like(a, a[:, :2], axes=-1)
nd.slice_like(a, a.T)
a.slice_assign(b[:, :2], (0, 1), (2, 3), (1, 1)) is a, a
a.slice_assign_scalar(7, (0, 0), (1, 3), (None, 2)); a
nd.split(a, 3), a.split(num_outputs=2, axis=0, squeeze_axis=True), nd.SliceChannel(t, 2, axis=-1)
nd.split(a, 1), nd.split(v, 3, axis=0)
nd.split(a, 2)
nd.split(t, 2, axis=2, squeeze_axis=True)
x, y = a.split(2, axis=0); x[:] = 9; a
nd.split_v2(a, 2), t.split_v2((1, 3), axis=2), nd.split_v2(a, 3, 1, True)
nd.take(a, k), a.take(v * 2, axis=1), nd.take(v, i, mode="wrap"), nd.take(v, nd.array([1.9]))
nd.take(a, nd.array([2]), mode="raise")
nd.pick(a, nd.array([-1, 4]), mode="wrap"), nd.choose_element_0index(a, k), a.pick(k, keepdims=1)
nd.batch_take(a, k.astype("int32")), nd.batch_take(a, nd.array([-1, 5], dtype="int32"))
nd.fill_element_0index(a, v[:2], k), a
nd.gather_nd(t, nd.array([[1, 0], [2, -1]])), nd.gather_nd(a, nd.array([[1], [2]]))
nd.scatter_nd(v[:2], nd.array([[1, 0], [2, 1]]), shape=(2, 3))
nd.diag(v), nd.diag(v, k=-1), a.diag(1), nd.diag(t, axis1=1, axis2=2)
nd.ravel_multi_index(nd.array([[1, 0], [2, 1]]), shape=(2, 3))
nd.ravel_multi_index(nd.array([[4, 0], [2, 1]], dtype="int32"), shape=(-1, 3))
nd.unravel_index(nd.array([5, 22]), shape=(2, 3, 4)), nd.unravel_index(abs(i[1]), shape=(-1, 3))
nd.broadcast_axis(a[:1], axis=0, size=2), a[:1, :1].broadcast_axes(axis=(0, 1), size=(2, 3))
nd.broadcast_axes(a, axis=0, size=4)
nd.broadcast_like(a[:1], b), a[:, :1].broadcast_like(b), v.broadcast_like(a)
nd.broadcast_like(a[:1], t, lhs_axes=(0,), rhs_axes=(-1,))
nd.reshape_like(t, nd.ones((5, 6)), lhs_begin=0, lhs_end=2, rhs_begin=1).shape
nd.flip(a, 1), t.flip(axis=(0, 2)), nd.reverse(a, axis=0)
nd.moveaxis(t, 0, -1), nd.moveaxis(t, (0, 1), (2, 0)).shape
nd.depth_to_space(nd.arange(48).reshape(1, 8, 2, 3), 2)
nd.arange(48).reshape(1, 2, 4, 6).space_to_depth(block_size=2)
nd.shape_array(t), t.size_array(), nd.size_array(a)
nd.concatenate([a, b]), nd.concatenate([i, i], axis=1), nd.Concat(a, b, dim=0)
nd.Flatten(t).shape, nd.Reshape(t, shape=(0, -1)).shape, nd.SwapAxis(t, 0, 2).shape
nd.sparse.elemwise_mul(a, b), nd.sparse.add(a, v), nd.sparse.dot(a, b.T), nd.sparse.sum(a, axis=1)
""".strip().splitlines()

UNARY = """
abs arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cos cosh erf erfinv exp expm1 fix
floor gamma gammaln identity BlockGrad make_loss stop_gradient log log10 log1p log2 logical_not
negative rcbrt reciprocal relu rint round rsqrt sigmoid sign sin sinh softsign sqrt square
tan tanh trunc
"""
WITH_NUMBERS = """
add subtract multiply divide true_divide modulo power maximum minimum equal not_equal greater
greater_equal lesser lesser_equal logical_and logical_or logical_xor
"""
BROADCAST = """
add plus sub minus mul div mod power maximum minimum hypot equal not_equal greater greater_equal
lesser lesser_equal logical_and logical_or logical_xor
"""
FAMILIES = {
    "nd.{0}(e), nd.{0}(d[0])": UNARY,
    "nd.{0}(e, e[::-1]), nd.{0}(a, 1), nd.{0}(2, abs(i))": WITH_NUMBERS,
    "nd.broadcast_{0}(e[4:8].reshape(4, 1), e[3:7]), nd.broadcast_{0}(i, abs(i[1]))": BROADCAST,
    "nd.elemwise_{0}(a, b)": "add sub mul div",
    "nd.{0}(a), nd.{0}(t, 1, True, True), nd.{0}(i, axis=-1)": (
        "sum sum_axis nansum prod nanprod mean max max_axis min min_axis"
    ),
}
LINES += [line.format(name) for line, names in FAMILIES.items() for name in names.split()]


def evaluate(line, mx):
    """The line's value as JSON, or "error"."""
    nd = mx.nd
    a = [[0.3, -1.2, 2.5], [-0.4, 1.0, 0.8]]
    names = {
        "mx": mx,
        "nd": nd,
        "np": np,
        "a": nd.array(a),
        "b": nd.array([[1.5, 0.2, 2.5], [0.7, 3.0, 1.1]]),
        "d": nd.array(a, dtype="float64"),
        "e": nd.array([np.nan, -np.inf, -2.5, -1, -0.5, 0, 0.3, 1, 1.5, 2.5, 7.7, np.inf]),
        "h": nd.array(a, dtype="float16"),
        "i": nd.array([[1, 2, 3], [-5, 7, 2]], dtype="int32"),
        "k": nd.array([1, 0]),
        "p": nd.array([[a]]),
        "t": nd.array(np.arange(24).reshape(2, 3, 4) % 7 / 4 - 0.75),
        "v": nd.array([0.5, -2.0, 1.0]),
    }
    *statements, expression = line.split("; ")
    try:
        exec("\n".join(statements), names)
        return encode(eval(expression, names))
    except Exception:
        return "error"


def encode(value):
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if hasattr(value, "asnumpy"):
        return encode(value.asnumpy())
    if isinstance(value, np.ndarray | np.generic):
        data = [float(str(number)) for number in value.ravel()]
        return {"dtype": value.dtype.name, "shape": list(value.shape), "data": data}
    return value
