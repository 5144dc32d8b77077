"""Asking a `CustomOpProp` everything that the shapes and dtypes of a call decide."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._core.dtypes import DType
from jaxops.mxnet._surface import DENSE_ONLY
from jaxops.mxnet.operator import CustomOpProp

ArrayType = tuple[tuple[int, ...], np.dtype]

_LISTS = ("list_arguments", "list_outputs", "list_auxiliary_states")


class Buffer(NamedTuple):
    """One array, as the operator sees it."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Plan:
    prop: CustomOpProp
    inputs: list[Buffer]
    outputs: list[Buffer]
    aux: list[Buffer]
    type_codes: list[int]
    """Of the inputs, then the auxiliary states."""
    keeps: dict[str, list[bool]]
    """For `out_grad`, `in_data` and `out_data`, which arrays backward depends on."""


def make_plan(prop: CustomOpProp, inputs: Sequence[ArrayType], aux: Sequence[ArrayType]) -> Plan:
    names = [list(getattr(prop, method)()) for method in _LISTS]
    _check_counts(names[0], names[2], len(inputs), len(aux))
    shapes = _ask(prop, "infer_shape", [list(shape) for shape, _ in inputs], names)
    dtypes = _ask(prop, "infer_type", [_shown(dtype) for _, dtype in inputs], names)
    for group in prop.infer_storage_type(["default"] * len(inputs)):
        if any(storage != "default" for storage in group):
            raise ValueError(f"infer_storage_type returned {list(group)}. {DENSE_ONLY}")

    first_dtype = inputs[0][1] if inputs else np.dtype(np.float32)
    in_buffers = list(map(_given, names[0], shapes[0], dtypes[0], inputs))
    aux_buffers = list(map(_given, names[2], shapes[2], dtypes[2], aux))
    out_buffers = [
        Buffer(name, _shape(name, shape), _dtype(name, dtype, first_dtype))
        for name, shape, dtype in zip(names[1], shapes[1], dtypes[1], strict=True)
    ]
    codes = [int(DType.of(buffer.dtype)) for buffer in in_buffers + aux_buffers]
    keeps = _dependencies(prop, len(in_buffers), len(out_buffers))
    return Plan(prop, in_buffers, out_buffers, aux_buffers, codes, keeps)


def _check_counts(arguments: list[str], states: list[str], inputs: int, aux: int) -> None:
    if inputs != len(arguments):
        then = f", and the auxiliary states {states} as aux=[...]" if states else ""
        raise TypeError(
            f"its arguments are {arguments}, but the call has {inputs}. "
            f"Pass each by position{then}."
        )
    if aux != len(states):
        remedy = "Pass aux=[...], an array for each." if states else "Leave out `aux`."
        raise TypeError(f"its auxiliary states are {states}, but the call has {aux}. {remedy}")


def _ask(prop: CustomOpProp, method: str, known: list[Any], names: list[list[str]]) -> list[Any]:
    """The answer of `infer_shape` or `infer_type`, with an entry for every name."""
    answer = getattr(prop, method)(known)
    if not isinstance(answer, tuple | list) or len(answer) not in (2, 3):
        raise TypeError(
            f"{method} returned {answer!r}. Return (inputs, outputs) or (inputs, outputs, aux)."
        )
    groups: list[Any] = [*answer, []][:3]
    for group, expected, source in zip(groups, names, _LISTS, strict=True):
        if not isinstance(group, tuple | list) or len(group) != len(expected):
            raise ValueError(
                f"{method} returned {group!r} where {source} has {expected}. "
                "Return a list with one entry for each name."
            )
    return groups


def _shown(dtype: np.dtype) -> type | None:
    return None if DType.of(dtype) is DType.UNKNOWN else dtype.type


def _shape(name: str, shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
        if all(size >= 0 for size in sizes):
            return sizes
    except TypeError:
        pass
    raise ValueError(
        f"infer_shape returned {shape!r} for `{name}`. Return a tuple of integers, each at least 0."
    )


def _dtype(name: str, answer: Any, default: np.dtype) -> np.dtype:
    if answer is None or (isinstance(answer, int) and answer == DType.UNKNOWN):
        return default
    dtype = DType.of(answer).numpy
    if dtype is None:
        raise TypeError(
            f"infer_type returned {answer!r} for `{name}`, which is not a type of MXNet's. "
            "Return one such as np.float32, or None."
        )
    return dtype


def _given(name: str, shape: Any, dtype: Any, actual: ArrayType) -> Buffer:
    """The buffer for an array that the caller passed, which must be as inferred."""
    buffer = Buffer(name, _shape(name, shape), _dtype(name, dtype, actual[1]))
    if buffer.shape != actual[0]:
        raise ValueError(
            f"`{name}` has shape {actual[0]}, but infer_shape expects {buffer.shape}. "
            "Pass an array of that shape."
        )
    # With x64 off, no caller could pass the 64 bits that a class may ask for.
    if actual[1] not in (buffer.dtype, jax.dtypes.canonicalize_dtype(buffer.dtype)):
        raise TypeError(
            f"`{name}` has dtype {actual[1]}, but infer_type expects {buffer.dtype}. "
            "Convert it with `astype`."
        )
    return buffer


def _dependencies(prop: CustomOpProp, inputs: int, outputs: int) -> dict[str, list[bool]]:
    ids = range(outputs + inputs + outputs)
    groups = {
        "out_grad": ids[:outputs],
        "in_data": ids[outputs : outputs + inputs],
        "out_data": ids[outputs + inputs :],
    }
    kept = prop.declare_backward_dependency(*map(list, groups.values()))
    if not isinstance(kept, tuple | list) or any(entry not in ids for entry in kept):
        raise ValueError(
            f"declare_backward_dependency returned {kept!r}. "
            "Return one flat list of ids from those that it was given."
        )
    return {name: [entry in kept for entry in group] for name, group in groups.items()}
