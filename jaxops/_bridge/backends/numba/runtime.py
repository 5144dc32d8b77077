"""What a generated handler calls, compiled by Numba. Addresses are plain integers.

Any fault here, at compile time or at run time, only hands the call to the host's own logic, which
says what is wrong. So the exceptions carry no message.
"""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload, register_jitable
from numba.np.numpy_support import as_dtype

from jaxops._bridge.backends.numba import frame
from jaxops._bridge.run.results import kind_of


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), build


def _cast_to(target: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = context.cast(builder, args[0], value, target)
        context.nrt.incref(builder, target, result)
        return result

    return target(value), build


@intrinsic
def read_only(_: Any, array: Any) -> Any:
    """The same array, typed so that code that writes to it does not compile."""
    return _cast_to(array.copy(readonly=True), array)


@intrinsic
def _not_none(_: Any, value: Any) -> Any:
    return _cast_to(value.type, value)


@register_jitable
def word(address: int) -> int:
    return numba.carray(pointer(address), 1, np.int64)[0]


@register_jitable
def buffer(buffers: int, index: int) -> tuple[int, int, int]:
    """The addresses of a buffer's data, of its sizes, and of their end."""
    address = word(buffers + 8 * index)
    dims = word(address + frame.BUFFER_DIMS)
    return word(address + frame.BUFFER_DATA), dims, dims + 8 * word(address + frame.BUFFER_RANK)


@register_jitable
def product(dims: int, count: int) -> int:
    total = 1
    for axis in range(count):
        total *= word(dims + 8 * axis)
    return total


@register_jitable
def row(element: int, batch: int, rank: int, dims: int) -> int:
    """Which row of a buffer belongs to a batch element. Its axes of size 1 are shared."""
    index, stride = 0, 1
    for axis in range(rank - 1, -1, -1):
        place = element
        if axis:
            element, place = divmod(element, word(batch + 8 * axis))
        size = word(dims + 8 * axis)
        if size != 1:
            index += stride * place
            stride *= size
    return index


@register_jitable
def answer_metadata(call_frame: int, minor: int) -> bool:
    """Tell XLA which version of its interface this is, if that is all that it is asking."""
    extension = word(call_frame + frame.FRAME_EXTENSION)
    if extension == 0:
        return False
    if (
        numba.carray(pointer(extension + frame.EXTENSION_TYPE), 1, np.int32)[0]
        != frame.METADATA_REQUEST
    ):
        return False
    metadata = word(extension + frame.EXTENSION_METADATA)
    numba.carray(pointer(metadata + frame.METADATA_VERSION_SIZE), 1, np.int64)[0] = (
        frame.VERSION_SIZE
    )
    halves = numba.carray(pointer(metadata), 16, np.int32)
    halves[frame.METADATA_MAJOR // 4] = 0
    halves[frame.METADATA_MINOR // 4] = minor
    halves[frame.METADATA_TRAITS // 4] = 0
    return True


@register_jitable
def put(target: Any, start: int, values: Any) -> None:
    part = target[start : start + len(values)]
    for i in range(len(values)):
        part[i] = values[i]


@register_jitable
def copied(source: Any, target: Any) -> Any:
    values = numba.carray(pointer(np.int64(source.ctypes.data)), source.size, source.dtype)
    put(numba.carray(pointer(np.int64(target.ctypes.data)), target.size, target.dtype), 0, values)
    return target


@register_jitable
def differs(tags: Any, tag: int) -> bool:
    for value in tags.flat:  # noqa: SIM110  (Numba has no generator expressions)
        if value != tag:
            return True
    return False


@register_jitable
def add(target: Any, start: int, values: Any) -> None:
    part = target[start : start + len(values)]
    for i in range(len(values)):
        part[i] += values[i]


def checked(value: Any, shape: Any, like: Any) -> Any:
    """`value` flattened, if it has this shape and the dtype of the array `like` can hold it."""


@overload(checked, strict=False)
def _checked(value: Any, shape: Any, like: Any) -> Any:
    if isinstance(value, types.Optional):
        return lambda value, shape, like: checked(_not_none(value), shape, like)
    if isinstance(value, types.Number | types.Boolean | types.List):
        return lambda value, shape, like: checked(np.array(value), shape, like)
    if not isinstance(value, types.Array) or value.ndim != len(shape):
        raise TypingError("not an array of the declared rank")
    source, target = as_dtype(value.dtype), as_dtype(like.dtype)
    if kind_of(source) > kind_of(target):  # type: ignore[operator]
        raise TypingError("not of the declared kind")
    narrows = target.kind in "iu" and not np.can_cast(source, target)
    low = high = 0
    if narrows:
        low = source.type(max(np.iinfo(source).min, np.iinfo(target).min))
        high = source.type(min(np.iinfo(source).max, np.iinfo(target).max))

    def flatten(value: Any, shape: Any, like: Any) -> Any:
        if value.shape != shape:
            raise ValueError
        values = value.ravel()
        if narrows:
            for number in values:
                if number < low or number > high:
                    raise OverflowError
        return values

    return flatten


def parts(value: Any, fewest: int, most: int) -> Any:
    """`value`, if it is a tuple, or a list, of an acceptable length."""


@overload(parts, strict=False)
def _parts(value: Any, fewest: Any, most: Any) -> Any:
    if not isinstance(value, types.BaseTuple | types.List):
        raise TypingError("not a tuple")

    def count(value: Any, fewest: Any, most: Any) -> Any:
        if not fewest <= len(value) <= most:
            raise ValueError
        return value

    return count


def bare(value: Any) -> Any:
    """The only gradient, whether or not it came in a tuple."""


@overload(bare, strict=False)
def _bare(value: Any) -> Any:
    is_wrapped = isinstance(value, types.BaseTuple) and len(value) == 1
    return (lambda value: value[0]) if is_wrapped else (lambda value: value)


def require_written(result: Any, out: Any) -> None:
    """With `zero_copy`, user code returns nothing, or `out` itself."""


@overload(require_written, strict=False)
def _require_written(result: Any, out: Any) -> Any:
    if result == types.none:
        return lambda result, out: None

    def compare(result: Any, out: Any) -> None:
        if result.ctypes.data != out.ctypes.data:
            raise ValueError

    return compare
