"""Convolution against JAX's own, on seeded random arguments that reach each tuned form."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from support import assert_close, assert_same_function, derivatives, normal, value_and_grads

import jaxops

NHWC = ("NHWC", "HWIO", "NHWC")
# The groups, and each one's input and output channels.
CHANNELS = [(1, 5, 7), (8, 1, 1), (6, 1, 2), (8, 2, 4), (3, 6, 5), (1, 1, 1)]


def random_case(seed):
    rng = np.random.default_rng(seed)
    rank, (groups, ins, outs) = 1 + seed % 3, CHANNELS[seed // 3 % len(CHANNELS)]

    def sizes(low, high):
        return tuple(rng.integers(low, high + 1, rank).tolist())

    kind = rng.choice(
        ["plain", "strided", "transposed", "tiled", "both"], p=[0.2, 0.3, 0.3, 0.15, 0.05]
    )
    strides = sizes(1, 3 if rank < 3 else 2) if kind in ("strided", "both") else (1,) * rank
    spacing = sizes(1, 3 if rank < 3 else 2) if kind not in ("plain", "strided") else (1,) * rank
    window = (
        tuple(np.multiply(spacing, sizes(1, 2)).tolist())
        if kind == "tiled"
        else sizes(1, 4 - rank // 3)
    )
    by_batch = rng.random() < 0.2
    low = (700, 16, 7)[rank - 1]
    x = (2 * groups if by_batch else 2, ins if by_batch else groups * ins, *sizes(low, low + 3))
    shapes = [x, (groups * outs, ins, *window)]
    specs = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    options = {
        "window_strides": strides,
        "padding": list(zip(sizes(-1, 3), sizes(-1, 3), strict=True)),
        "lhs_dilation": spacing,
        "rhs_dilation": sizes(1, 2) if rng.random() < 0.3 else None,
        "dimension_numbers": lax.ConvDimensionNumbers(*specs),
        "batch_group_count" if by_batch else "feature_group_count": groups,
    }
    arrays = [
        normal(*s, seed=seed).transpose(np.argsort(p)) for s, p in zip(shapes, specs, strict=False)
    ]
    return options, arrays


def pair(name="conv_general_dilated", **options):
    return [functools.partial(getattr(library, name), **options) for library in (jaxops, lax)]


def assert_alike(actual, expected, tol=1e-5):
    """To within `tol` of each array's largest number, since sums are taken in another order."""
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        a, e = (np.asarray(x).astype(complex) for x in (a, e))
        np.testing.assert_allclose(a, e, 0, tol * abs(e).max(initial=0))


def compare(functions, *args, transform=value_and_grads, tol=1e-5):
    assert_alike(*(jax.jit(functools.partial(transform, fn))(*args) for fn in functions), tol)


@pytest.mark.parametrize("seed", range(36))
@pytest.mark.sweep
def test_random_arguments(seed):
    options, arrays = random_case(seed)
    compare(pair(**options), *arrays)


def same(groups=1, strides=(1, 1)):
    return pair(
        window_strides=strides, padding="SAME", dimension_numbers=NHWC, feature_group_count=groups
    )


@pytest.mark.parametrize(
    ("x", "w", "strides"),
    [
        ((2, 20, 20, 8), (11, 11, 1, 8), (1, 1)),
        ((2, 30, 30, 8), (17, 17, 1, 8), (2, 2)),
        ((2, 1, 200, 8), (1, 61, 1, 8), (1, 1)),
        ((2, 32, 32, 3), (8, 8, 3, 4), (8, 8)),
        ((3, 6, 6, 4), (9, 9, 4, 5), (1, 1)),
        ((2, 12, 12, 16), (1, 1, 16, 8), (2, 2)),
    ],
)
def test_large_and_small_windows(x, w, strides):
    compare(same(x[-1] // w[2], strides), normal(*x), normal(*w))


@pytest.mark.parametrize("w", [(3, 3, 8, 8), (3, 3, 1, 8), (9, 9, 1, 8)])
def test_the_forms_with_loops_in_a_shard_map(w, make_mesh):
    ours, theirs = same(8 // w[2])
    args = normal(8, 12, 12, 8), normal(*w)

    def step(fn):
        return jax.jit(jax.grad(lambda x, w: (fn(x, w) ** 2).sum(), (0, 1)))

    expected, specs = step(theirs)(*args), (P("i"), P())
    make_mesh("Explicit")
    ours = jax.shard_map(ours, in_specs=specs, out_specs=P("i"))
    assert_alike(step(ours)(*jax.device_put(args, specs)), expected)


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
@pytest.mark.sweep
def test_vmap_inside_and_outside_grad(axes, groups):
    shapes = (2, 9, 9, 8), (3, 3, 8 // groups, 8)
    args = [normal(*[3] * (axis is not None), *s) for axis, s in zip(axes, shapes, strict=True)]

    def both(fn, *args):
        each = jax.vmap(functools.partial(value_and_grads, fn), axes)
        return value_and_grads(jax.vmap(fn, axes), *args), each(*args)

    compare(same(groups, (2, 1)), *args, transform=both)


@pytest.mark.parametrize(
    "options",
    [
        {"strides": (2, 2), "padding": "SAME"},
        {"strides": (3, 1), "padding": "VALID", "transpose_kernel": True, "rhs_dilation": (2, 1)},
        {"strides": [2, 2], "padding": [(1, 0), (2, 2)], "use_consistent_padding": True},
    ],
)
def test_conv_transpose(options):
    compare(
        pair("conv_transpose", **options),
        normal(2, 7, 8, 6),
        normal(4, 3, 6, 6),
        transform=derivatives,
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("groups", [1, 8])
def test_half_precision_is_summed_in_single(dtype, groups):
    x, w = normal(4, 20, 20, 8, dtype=dtype), normal(3, 3, 8 // groups, 8, dtype=dtype)
    ours, theirs = same(groups)

    def widened(x, w):
        return theirs(x.astype(np.float32), w.astype(np.float32)).astype(dtype)

    compare([ours, widened], x, w, tol=float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize(
    ("dtype", "preferred"),
    [(np.int8, np.int32), (np.complex64, None), (np.float64, None), (jnp.bfloat16, np.float32)],
)
def test_other_types(dtype, preferred, x64):
    x, w = (4 * normal(2, 9, 9, 8)).astype(dtype), (4 * normal(3, 3, 1, 8)).astype(dtype)
    functions = [
        functools.partial(f, preferred_element_type=preferred, precision="highest") for f in same(8)
    ]
    compare(
        functions,
        x,
        w,
        transform=lambda fn, *args: fn(*args),
        tol=1e-13 if dtype is np.float64 else 1e-5,
    )


@pytest.mark.parametrize("odd", [np.inf, np.nan])
@pytest.mark.parametrize("strides", [(1, 1), (2, 2)])
@pytest.mark.parametrize("groups", [1, 2, 4, 16])
def test_an_infinity_stays_in_its_group_and_windows(groups, strides, odd):
    x, w = normal(2, 12, 12, 16), normal(3, 3, 16 // groups, 16)
    ours, theirs = same(groups, strides)
    cotangent = normal(*jax.eval_shape(theirs, x, w).shape)
    marks = np.zeros_like(x), np.zeros_like(cotangent)
    x[0, 5, 5, 3], cotangent[1, 2, 3, 9], marks[0][0, 5, 5, 3], marks[1][1, 2, 3, 9] = (
        odd,
        odd,
        1,
        1,
    )

    @functools.partial(jax.jit, static_argnums=0)
    def sides(fn, x, w, cotangent):
        y, pullback = jax.vjp(lambda x: fn(x, w), x)
        return y, *pullback(cotangent)

    reached = sides(theirs, marks[0], np.ones_like(w), marks[1])
    for actual, is_reached in zip(sides(ours, x, w, cotangent), reached, strict=True):
        np.testing.assert_array_equal(~np.isfinite(actual), is_reached > 0)


@pytest.mark.parametrize("x", [(0, 9, 9, 8), (2, 2, 9, 8)])
def test_empty_batches_and_results(x):
    functions = pair(window_strides=(1, 1), padding="VALID", dimension_numbers=NHWC)
    assert_same_function(*functions, normal(*x), normal(3, 3, 8, 4))


def test_outside_jit_and_the_same_bits_each_run():
    (ours, theirs), args = same(8), (normal(8, 30, 30, 8), normal(3, 3, 1, 8))
    first = value_and_grads(ours, *args)
    assert_alike(first, value_and_grads(theirs, *args))
    jax.tree.map(np.testing.assert_array_equal, first, value_and_grads(ours, *args))
    with jax.disable_jit():
        assert_close(ours(*args), first[0])


@pytest.mark.parametrize("groups", [1, 8])
def test_other_platforms_get_xlas_own(groups):
    def convolutions(fn, platform):
        both = jax.jit(functools.partial(value_and_grads, fn))
        traced = both.trace(normal(4, 9, 9, 8), normal(3, 3, 8 // groups, 8))
        lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
        return sorted(line[line.index("dim_numbers") :] for line in lines if "dim_numbers" in line)

    ours, theirs = same(groups, (2, 2))
    assert convolutions(ours, "cuda") == convolutions(theirs, "cuda") != convolutions(ours, "cpu")


@pytest.mark.parametrize(
    "mistake",
    [
        {"feature_group_count": 3},
        {"padding": "FULL"},
        {"window_strides": (1,)},
        {"lhs_dilation": (2, 2)},
    ],
)
def test_a_bad_argument_gets_jaxs_error(mistake):
    errors = []
    for fn in same():
        with pytest.raises(Exception) as caught:
            fn(normal(2, 9, 9, 8), normal(3, 3, 8, 4), **mistake)
        errors.append((caught.type, str(caught.value).partition("\n")[0]))
    assert errors[0] == errors[1]
