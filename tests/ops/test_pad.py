import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support import assert_close, normal

import jaxops
from jaxops._ops.padding import cpu

MODES = ["constant", "edge", "reflect", "symmetric", "wrap"]


def numpy_pad(x, widths, mode, **fill):
    """`numpy.pad`, and then the crops."""
    y = np.pad(x, np.maximum(widths, 0), mode, **fill) if x.ndim else x
    spans = [slice(-min(a, 0), n + min(b, 0)) for n, (a, b) in zip(y.shape, widths, strict=True)]
    return y[tuple(spans)]


def check(shape, widths, mode):
    """Value and gradient, exactly: padding the elements' own indices shows where each one goes."""
    size = int(np.prod(shape))
    index = np.arange(1, size + 1).reshape(shape)
    sources = numpy_pad(index, widths, mode)
    cotangent = np.random.default_rng(size).integers(-9, 9, sources.shape).astype(np.float32)

    @jax.jit
    def both(x, cotangent):
        y, pullback = jax.vjp(lambda x: jaxops.pad(x, widths, mode), x)
        return y, pullback(cotangent)[0]

    y, gradient = both(index.astype(np.float32), cotangent)
    expected = np.bincount(np.ravel(sources), cotangent.ravel(), size + 1)[1:].reshape(shape)
    np.testing.assert_array_equal(
        y, np.asarray(sources, np.float32), f"{shape} {widths}", strict=True
    )
    np.testing.assert_array_equal(gradient, expected, f"{shape} {widths}")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("as_if_large", [False, True])
@pytest.mark.sweep
def test_random_shapes_and_widths(mode, as_if_large, monkeypatch):
    if as_if_large:  # The CPU has its own formulation for large arrays.
        monkeypatch.setattr(cpu, "_SMALL", 0)
        monkeypatch.setattr(cpu, "_IN_CACHE", 0)
    rng = random.Random(f"{mode} {as_if_large}")
    for _ in range(16):
        shape = [rng.choice([1, 2, 3, 5, 8, 19]) for _ in range(rng.choice([0, 1, 1, 2, 2, 3, 4]))]
        choices = [0, 0, 1, 1, 2, 3, -1, -2] + [7, 8, 12, 41] * (len(shape) < 3)
        widths = [(rng.choice(choices), rng.choice(choices)) for _ in shape]
        check(
            shape,
            [w if n + sum(w) >= 0 else (0, 0) for n, w in zip(shape, widths, strict=True)],
            mode,
        )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("shape", "widths"),
    [
        ((4, 30, 150, 130), ((0, 0), (0, 0), (3, 1), (2, 4))),
        ((2, 70, 90, 16), ((0, 0), (1, 2), (2, 1), (0, 0))),
        ((3, 30, 32, 34), ((0, 0), (1, 1), (2, 2), (1, 1))),
        ((3, 50_000), ((0, 0), (300, 5))),
        ((3,), ((20_000, 30_001),)),
        ((4,), ((9, -6),)),
        ((0, 3), ((0, 0), (2, 4))),
    ],
)
def test_images_long_signals_and_edge_cases(shape, widths, mode):
    check(shape, widths, mode)


def test_the_gradient_of_a_reflection():
    _, pullback = jax.vjp(lambda x: jaxops.pad(x, (2, 2), "reflect"), jnp.array([1.0, 2, 3]))
    assert pullback(jnp.arange(1.0, 8))[0].tolist() == [10, 12, 6]
    assert not jax.tree.leaves(pullback)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "dtype",
    [bool, np.int8, np.uint32, np.int64, np.uint64, np.float16, jnp.bfloat16, np.complex128],
)
@pytest.mark.parametrize("shape", [(3, 4), (300, 250)])
@pytest.mark.sweep
def test_every_dtype_bit_for_bit(shape, dtype, mode, x64, monkeypatch):
    monkeypatch.setattr(cpu, "_IN_CACHE", 0)
    bits = np.random.default_rng(0).integers(
        0, 2 if dtype is bool else 120, (shape[0], shape[1] * np.dtype(dtype).itemsize)
    )
    x = bits.astype(np.uint8).view(dtype)
    np.testing.assert_array_equal(jaxops.pad(x, (2, 5), mode), np.pad(x, (2, 5), mode), strict=True)


def test_keys():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)
    assert (jaxops.pad(keys, (2, 1), "reflect") == keys[np.array([2, 1, 0, 1, 2, 1])]).all()
    with pytest.raises(TypeError, match="`x` holds PRNG keys"):
        jaxops.pad(keys, 1)


@pytest.mark.parametrize("mode", MODES)
def test_infinities_and_negative_zero_stay_where_they_are(mode):
    x = np.array([[-0.0, np.inf, 1], [np.nan, -np.inf, -0.0]], np.float32)
    assert np.asarray(jaxops.pad(x, 1, mode)).tobytes() == np.pad(x, 1, mode).tobytes()


@pytest.mark.parametrize(
    "width", [2, (2,), (1, 2), [[1, 2]], ((1,), (2,)), [(1, 2), (0, 3)], np.array([1, 2])]
)
@pytest.mark.parametrize(
    "fill", [7, (7, 8), ((7,), (8,)), [[1, 2], [3, 4]], np.array([7, 8]), jnp.float32(7), -0.0]
)
def test_every_form_of_width_and_fill(width, fill):
    x = normal(2, 3)
    expected = np.pad(x, width, constant_values=fill)
    assert np.asarray(jaxops.pad(x, width, constant_values=fill)).tobytes() == expected.tobytes()


def test_widths_by_axis_an_empty_axis_and_a_scalar():
    x = normal(2, 3)
    assert_close(jaxops.pad(x, {-1: 2, 0: (1, 0)}, "edge"), np.pad(x, ((1, 0), (2, 2)), "edge"))
    assert jaxops.pad(np.zeros((0, 1)), ((1, 1), (0, 0)), constant_values=3).tolist() == [[3], [3]]
    assert jaxops.pad(2.0, 1, "reflect") == 2


@pytest.mark.parametrize("shape", [(), (2,), (2, 1), (2, 2)])
def test_a_traced_fill_gets_its_gradient(shape):
    widths, cotangent = ((1, 2), (3, -1)), normal(5, 5)
    count = int(np.prod(shape))
    owners = numpy_pad(
        np.zeros((2, 3), int),
        widths,
        "constant",
        constant_values=np.arange(1, count + 1).reshape(shape),
    )
    _, pullback = jax.vjp(
        lambda fill: jaxops.pad(normal(2, 3), widths, constant_values=fill), normal(*shape)
    )
    assert_close(
        pullback(cotangent),
        np.bincount(owners.ravel(), cotangent.ravel(), count + 1)[1:].reshape(shape),
    )


def test_a_large_integer_fill_is_exact(x64):
    assert jaxops.pad(np.zeros(1, np.uint64), (1, 0), constant_values=2**64 - 1)[0] == np.uint64(
        2**64 - 1
    )
    assert jaxops.pad(np.zeros(1, np.int64), 1, constant_values=(2**62 + 1, 2.0)).tolist() == [
        2**62 + 1,
        0,
        2,
    ]


@pytest.mark.parametrize("mode", ["edge", "reflect"])
def test_a_half_precision_gradient_is_summed_in_float32(mode):
    gradient = jax.grad(lambda x: jaxops.pad(x, 1023, mode).sum())(jnp.ones(2, jnp.bfloat16))
    assert gradient.tolist() == [1024, 1024]


@pytest.mark.parametrize("mode", MODES)
def test_linear_transpose(mode):
    x, y = normal(3, 4), normal(7, 8)
    transposes = [
        jax.linear_transpose(lambda x, f=f: f(x, 2, mode), x)(y) for f in (jaxops.pad, jnp.pad)
    ]
    assert_close(*transposes)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("width", [2, (1, 2)])
@pytest.mark.sweep
def test_a_sharded_axis(width, mode, make_mesh):
    x, expected = normal(8), jax.grad(lambda x: (jnp.pad(x, width, mode) ** 3).sum())(normal(8))
    make_mesh("Explicit")
    x = jax.device_put(x, P("i"))
    assert jax.typeof(jaxops.pad(x, width, mode)).sharding.spec == (
        P("i") if width == 2 else P(None)
    )
    assert_close(jax.grad(lambda x: (jaxops.pad(x, width, mode) ** 3).sum())(x), expected)


@pytest.mark.parametrize("mode", MODES)
def test_the_program_does_not_grow_with_width_or_length(mode):
    def lines(length, width):
        step = jax.jit(jax.value_and_grad(lambda x: (jaxops.pad(x, width, mode) ** 2).sum()))
        return len(step.lower(jax.ShapeDtypeStruct((length,), np.float32)).as_text())

    assert max(lines(2**31 + 5, 3), lines(3, 10**7), lines(10**7, 10**6)) < 20_000


@pytest.mark.heavy
@pytest.mark.parametrize("mode", ["edge", "reflect"])
def test_past_two_to_the_31_elements(mode):
    x = np.zeros(2**31 + 8, np.uint8)
    x[:3], x[-3:] = (1, 2, 3), (4, 5, 6)
    y = np.asarray(jaxops.pad(x, 2, mode))
    assert y.size == x.size + 4
    np.testing.assert_array_equal(y[:5], np.pad(x[:3], (2, 0), mode))
    np.testing.assert_array_equal(y[-5:], np.pad(x[-3:], (0, 2), mode))


@pytest.mark.parametrize(
    ("x", "args", "fill", "message"),
    [
        (normal(3), (1, "mirror"), 0, "`mode` is 'mirror'. Choose from"),
        (normal(3), (1.5,), 0, "`pad_width` is 1.5. Pass integers"),
        (normal(3), ((1, 2, 3),), 0, r"`pad_width` has shape \(3,\)"),
        (normal(3, 3), (((1, 2), (3,)),), 0, "`pad_width`.*pair for each axis"),
        (normal(3), ({1: 1},), 0, "`pad_width` names axis 1"),
        (normal(3), ((-2, -2),), 0, "`pad_width` .* crops more than axis 0"),
        (normal(3, 3), (10**12,), 0, "`pad_width` would grow shape .* Pass smaller widths"),
        (normal(3, 3), ((10**12, -(10**12)), "wrap"), 0, "`pad_width` would grow"),
        (np.zeros(3, np.int32), (2**62, "edge"), 0, "`pad_width` would grow"),
        (normal(3), (10**30, "reflect"), 0, "`pad_width` would grow"),
        (normal(0), (1, "edge"), 0, "axis 0 is empty"),
        (normal(3), (1, "edge"), 1, "`constant_values` has no effect"),
        (normal(3), (1,), (1, 2, 3), r"`constant_values` has shape \(3,\)"),
        (normal(3), (1,), 1j, "`constant_values` holds 1j"),
        (normal(3), (1,), None, "`constant_values` is None"),
        (np.zeros(3, np.uint8), (1,), 256, "uint8 cannot hold"),
        (np.zeros(3, np.uint8), (1,), np.int32(-1), "uint8 cannot hold"),
        (np.zeros(3, np.int32), (1,), (1, 0.5), "int32 cannot hold"),
        (np.zeros(3, np.int32), (1,), np.nan, "int32 cannot hold"),
        (np.zeros(3, bool), (1,), 2, "bool cannot hold"),
        ([1.0], (1,), 0, "`x` is a list"),
    ],
)
def test_errors_name_the_argument(x, args, fill, message):
    with pytest.raises((TypeError, ValueError), match=f"pad: .*{message}"):
        jaxops.pad(x, *args, constant_values=fill)


def test_what_cannot_be_traced():
    with pytest.raises(TypeError, match="`pad_width` is traced"):
        jax.jit(lambda width: jaxops.pad(normal(3), width))(1)
    with pytest.raises(TypeError, match="traced float32, which int32 may not hold"):
        jax.jit(lambda fill: jaxops.pad(np.zeros(3, np.int32), 1, constant_values=fill))(0.5)


@pytest.mark.parametrize(("dtype", "fill"), [(np.uint8, 300), (np.int32, np.uint32(2**32 - 1))])
def test_a_traced_fill_cannot_wrap(dtype, fill):
    pad = jax.jit(lambda fill: jaxops.pad(np.ones(1, dtype), 1, constant_values=fill))
    with pytest.raises(TypeError, match="may not hold"):
        pad(fill)
    assert pad(np.uint8(200)).tolist() == [200, 1, 200]


def test_a_symbolic_width():
    def to_a_multiple(x):
        y, pullback = jax.vjp(lambda x: jaxops.pad(x, (0, -x.shape[0] % 4), constant_values=2), x)
        return y, pullback(3 * y)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    exported, x = jax.export.export(jax.jit(to_a_multiple))(spec), normal(5)
    assert_close(exported.call(x), (np.pad(x, (0, 3), constant_values=2), 3 * x))


def test_the_program_grows_no_faster_than_the_padded_axes():
    def length(rank):
        x = jax.ShapeDtypeStruct((9,) * rank, np.float32)
        gradient = jax.grad(lambda x: jnp.sin(jaxops.pad(x, 2, "reflect")).sum())
        return jax.jit(gradient).lower(x).as_text().count("\n")

    assert length(8) < 1.5 * length(6)


def test_a_large_pad_exports_for_every_platform():
    x, both = normal(300, 250), jax.value_and_grad(lambda x: jaxops.pad(x, 2, "reflect").var())
    exported = jax.export.export(jax.jit(both), platforms=("cpu", "cuda", "tpu"))(x)
    assert_close(exported.call(x), jax.value_and_grad(lambda x: jnp.pad(x, 2, "reflect").var())(x))


def stencil(pad, x):
    y = pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
    return y[:, 2:, 1:-1] + y[:, :-2, 1:-1] - 2 * y[:, 1:-1, 2:] + y[:, 1:-1, :-2]


def several(pad, x):
    return [pad(part, ((0, 0), (1, 1), (1, 1), (0, 0)), "edge") for part in (x, -x, 2 * x)]


@pytest.mark.parametrize("use", [stencil, several])
def test_no_indices_are_stored(use):
    x = jax.device_put(normal(2, 50, 50, 16), jax.devices("cpu")[0])
    program = jax.jit(lambda x: use(jaxops.pad, x)).lower(x).compile()
    assert_close(program(x), use(np.pad, np.asarray(x)))
    assert program.memory_analysis().temp_size_in_bytes < 2.5 * x.nbytes
