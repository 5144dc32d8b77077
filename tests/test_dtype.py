import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import DType

NAMES = "float32 float64 float16 uint8 int32 int8 int64 bool int16 uint16 uint32 uint64 bfloat16"


@pytest.mark.parametrize(("code", "name"), list(enumerate(NAMES.split())))
def test_codes_are_mxnets(code, name):
    dtype = jnp.dtype(name)
    for form in (
        code,
        np.int64(code),
        name,
        dtype,
        dtype.type,
        np.zeros(1, dtype),
        getattr(jnp, name),
    ):
        assert DType.of(form) is DType(code)
    assert (DType(code).numpy, DType(code).itemsize) == (dtype, dtype.itemsize)


@pytest.mark.parametrize(
    "x", [-1, 99, None, "junk", "a,(", object(), 1.5, np.complex64, jax.random.key(0).dtype, [1]]
)
def test_anything_else_is_unknown(x):
    member = DType.of(x)
    assert (member, member.itemsize, member.numpy) == (-1, 0, None)
