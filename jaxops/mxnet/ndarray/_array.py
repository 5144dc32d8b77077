"""`NDArray`: a NumPy array with MXNet's rules for indexing and arithmetic."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxops.mxnet._surface import missing_from
from jaxops.mxnet.context import HOST, Context

Arithmetic = Callable[[Any, Any], np.ndarray]

_INTEGERS = frozenset({int, np.int32, np.int64})


@np.errstate(all="ignore")  # MXNet gives infinities and NaN in silence.
def combine(fn: Arithmetic, lhs: Any, rhs: Any) -> "NDArray":
    """`fn` of two operands. A number takes the array's dtype, and so does a comparison's result."""
    if not isinstance(rhs, NDArray):
        dtype = lhs._data.dtype
        result = fn(lhs._data, np.asarray(rhs).astype(dtype))
    elif not isinstance(lhs, NDArray):
        dtype = rhs._data.dtype
        result = fn(np.asarray(lhs).astype(dtype), rhs._data)
    else:
        dtype = np.promote_types(lhs._data.dtype, rhs._data.dtype)
        result = fn(lhs._data, rhs._data)
    return NDArray(np.asarray(result, dtype))


def remainder(lhs: Any, rhs: Any) -> np.ndarray:
    """Python's `%`, except that MXNet's is 0 for a divisor of 0."""
    return np.where(rhs == 0, 0, np.mod(lhs, rhs))


def slices(begin: Any, end: Any, step: Any) -> tuple[slice, ...]:
    """An index, from MXNet's three tuples. A number stands for a tuple of one."""
    columns = (x if np.iterable(x) else [x] for x in (begin, end, step))
    return tuple(itertools.starmap(slice, itertools.zip_longest(*columns)))


def _operators(fn: Arithmetic) -> tuple[Any, Any, Any]:
    def plain(self: "NDArray", other: Any) -> "NDArray":
        return NotImplemented if other is None else combine(fn, self, other)

    def reflected(self: "NDArray", other: Any) -> "NDArray":
        return combine(fn, other, self)

    def in_place(self: "NDArray", other: Any) -> "NDArray":
        self._data[...] = combine(fn, self, other)._data
        return self

    return plain, reflected, in_place


class NDArray:
    """MXNet's array, as operator classes see it. Make one with `mx.nd.array`.

    Most functions of `mx.nd` that take one array are also its methods.
    """

    __slots__ = ("_data",)
    __array_priority__ = 1000.0  # So that a NumPy scalar on the left leaves the result to us.

    context = ctx = HOST
    stype = "default"

    def __init__(self, data: np.ndarray) -> None:
        # As in MXNet, storage is contiguous: a contiguous slice is a view, and any other a copy.
        self._data = data if data.flags.c_contiguous else data.copy()

    def __getattr__(self, name: str) -> Any:
        return missing_from("NDArray")(name)

    def __repr__(self) -> str:
        return f"\n{self._data}\n<NDArray {'x'.join(map(str, self.shape))} @{self.context}>"

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._data.shape

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._data.size

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._data.ndim

    @property
    def dtype(self) -> Any:
        """The element type, as a class such as `np.float32`."""
        return self._data.dtype.type

    @property
    def T(self) -> "NDArray":
        """A copy with the axes reversed; with fewer than two axes, the array itself."""
        return self if self.ndim < 2 else NDArray(self._data.T.copy())

    def asnumpy(self) -> np.ndarray:
        """A copy, as a NumPy array."""
        return self._data.copy()

    def asscalar(self) -> Any:
        """The only element."""
        if self._data.size != 1:
            raise ValueError(f"an NDArray of shape {self.shape} is not one number. Use asnumpy().")
        return self._data.flat[0]

    def astype(self, dtype: Any, copy: bool = True) -> "NDArray":
        """The array in another dtype."""
        return NDArray(self._data.astype(dtype, copy=copy))

    def copy(self) -> "NDArray":
        """A copy."""
        return NDArray(self._data.copy())

    def copyto(self, other: "NDArray | Context") -> "NDArray":
        """Write into another NDArray and return it. Given a context, return a copy."""
        if isinstance(other, Context):
            return self.copy()
        other[:] = self
        return other

    def as_in_context(self, context: Context) -> "NDArray":
        """The array itself, since every NDArray is on the host."""
        return self

    def detach(self) -> "NDArray":
        """A view. Nothing is recorded, so there is nothing to detach from."""
        return NDArray(self._data)

    def wait_to_read(self) -> None:
        """Return at once, since every result is ready when its function returns."""

    def reshape(self, *sizes: Any, shape: Any = None, reverse: bool = False) -> "NDArray":
        """A view in another shape, which may hold MXNet's codes.

        0 keeps an axis, -1 takes what is left, -2 keeps all the remaining axes, -3 merges two, and
        -4 splits one into the next two sizes. `reverse` reads them from the right.
        """
        if shape is None:
            shape = sizes[0] if len(sizes) == 1 else sizes
        step = -1 if reverse else 1
        codes = list(shape) if np.iterable(shape) else [shape]
        try:
            return NDArray(self._data.reshape(_decode(codes[::step], self.shape[::step])[::step]))
        except StopIteration:
            raise ValueError(
                f"reshape's codes {tuple(codes)} ask for more axes than {self.shape} has."
            ) from None

    def slice_assign(self, rhs: Any, begin: Any, end: Any, step: Any) -> "NDArray":
        """Write `rhs` to the part that `slice` would read, and return the array."""
        self[slices(begin, end, step)] = rhs
        return self

    slice_assign_scalar = slice_assign

    def __getitem__(self, key: Any) -> "NDArray":
        key = self._index(key)
        part = self._data[key]
        # One element has shape (1,), and is a view like any other.
        return NDArray(part if part.ndim else self._data[*key, None])

    def __setitem__(self, key: Any, value: Any) -> None:
        if value is None:  # NumPy would store NaN.
            raise TypeError("cannot assign None to an NDArray. Assign an array or a number.")
        key = self._index(key)
        if _INTEGERS.issuperset(map(type, key)):
            key = (*key, ...)  # Or NumPy would refuse one element of shape (1,).
        self._data[key] = value._data if isinstance(value, NDArray) else value

    def _index(self, key: Any) -> tuple[Any, ...]:
        if type(key) is slice:
            return (key,) if self._data.ndim else (...,)
        # Indices are usually floats in MXNet. A comparison's result is indices too, not a mask.
        return tuple(
            part._data.astype(np.intp) if isinstance(part, NDArray) else _as_indices(part)
            for part in (key if isinstance(key, tuple) else (key,))
        )

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator["NDArray"]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return self._data.size > 0 and bool(self.asscalar())

    def __float__(self) -> float:
        return float(self.asscalar())

    def __int__(self) -> int:
        return int(self.asscalar())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._data, dtype, copy=copy is not False)

    def __neg__(self) -> "NDArray":
        return NDArray(np.asarray(-self._data))

    def __abs__(self) -> "NDArray":
        return NDArray(np.asarray(abs(self._data)))

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __mod__, __rmod__, __imod__ = _operators(remainder)
    __pow__, __rpow__ = _operators(np.power)[:2]
    __lt__, __gt__ = _operators(np.less)[:2]
    __le__, __ge__ = _operators(np.less_equal)[:2]
    __eq__ = _operators(np.equal)[0]
    __ne__ = _operators(np.not_equal)[0]
    __hash__ = object.__hash__


def _as_indices(part: Any) -> Any:
    return part.astype(np.intp) if isinstance(part, np.ndarray) and part.dtype.kind == "f" else part


def _decode(codes: list[int], shape: tuple[int, ...]) -> list[int]:
    """A shape for NumPy, from one with MXNet's codes."""
    axes, remaining = iter(shape), iter(codes)
    sizes: list[int] = []
    for code in remaining:
        if code == 0:
            sizes.append(next(axes))
        elif code == -2:
            sizes.extend(axes)
        elif code == -3:
            sizes.append(next(axes) * next(axes))
        elif code == -4:
            whole, parts = next(axes), (next(remaining), next(remaining))
            sizes.extend(whole // -math.prod(parts) if part == -1 else part for part in parts)
        else:
            sizes.append(code)
            next(axes, None)
    return sizes
