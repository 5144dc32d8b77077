"""An operator class's two passes, as functions of NumPy arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxops._extension import PrivateState
from jaxops.mxnet._plan import Buffer, Plan
from jaxops.mxnet._scope import run_pass
from jaxops.mxnet.context import HOST
from jaxops.mxnet.ndarray._array import NDArray
from jaxops.mxnet.operator import CustomOp

Arrays = Sequence[np.ndarray]


class Finished(NamedTuple):
    """What a forward pass leaves behind."""

    operator: CustomOp
    out_data: Sequence[NDArray]
    aux: Sequence[NDArray]


class Unused(PrivateState):
    """A forward pass's leavings, which only the first backward pass gets."""

    def __init__(self, finished: Finished) -> None:
        self._remaining = iter([finished])

    def take(self) -> Finished | None:
        return next(self._remaining, None)


def forward(
    plan: Plan, inputs: Arrays, aux: Arrays, key: np.ndarray | None, is_train: bool
) -> Finished:
    def body() -> Finished:
        shapes = [list(buffer.shape) for buffer in plan.inputs + plan.aux]
        operator = plan.prop.create_operator(HOST, shapes, list(plan.type_codes))
        if not isinstance(operator, CustomOp):
            raise TypeError(f"create_operator returned {operator!r}. Return a new CustomOp.")
        out_data, states = _zeros(plan.outputs), _copies(aux, plan.aux)
        # The lists are copies: as in MXNet, replacing an entry changes nothing.
        operator.forward(
            is_train=is_train,
            req=["write"] * len(out_data),
            in_data=_copies(inputs, plan.inputs),
            out_data=list(out_data),
            aux=list(states),
        )
        return Finished(operator, out_data, states)

    return run_pass(body, is_train, key, stream=0)


def backward(
    plan: Plan,
    unused: Unused,
    cotangents: Arrays,
    inputs: Arrays,
    aux: Arrays,
    key: np.ndarray | None,
    is_train: bool,
    needs_grad: Sequence[bool],
) -> list[np.ndarray]:
    """The inputs' gradients. It uses up `unused`, or else runs forward again.

    A backward is free to spoil its instance and its arrays, so no two may share them.
    """

    def body() -> list[np.ndarray]:
        operator, out_data, states = unused.take() or forward(plan, inputs, aux, key, is_train)
        in_grad = _zeros(plan.inputs)
        before = [state._data.tobytes() for state in states]
        operator.backward(
            req=["write" if needed else "null" for needed in needs_grad],
            out_grad=_declared(plan, "out_grad", _copies(cotangents, plan.outputs)),
            in_data=_declared(plan, "in_data", _copies(inputs, plan.inputs)),
            out_data=_declared(plan, "out_data", out_data),
            in_grad=list(in_grad),
            aux=list(states),
        )
        for buffer, state, old in zip(plan.aux, states, before, strict=True):
            if state._data.tobytes() != old:
                raise RuntimeError(
                    f"backward changed the auxiliary state `{buffer.name}`, but a gradient has no "
                    "way to return it. Update the state in forward."
                )
        return [gradient._data for gradient in in_grad]

    return run_pass(body, is_train, key, stream=1)


def _zeros(buffers: Sequence[Buffer]) -> list[NDArray]:
    return [NDArray(np.zeros(shape, dtype)) for _, shape, dtype in buffers]


def _copies(arrays: Arrays, buffers: Sequence[Buffer]) -> list[NDArray]:
    """Copies, so that the pass can be run again whatever it does to them."""
    return [NDArray(x.astype(buffer.dtype)) for x, buffer in zip(arrays, buffers, strict=True)]


def _declared(plan: Plan, group: str, arrays: Sequence[NDArray]) -> list[NDArray]:
    keeps = plan.keeps[group]
    return [x if keeps[i] else _Placeholder(f"{group}[{i}]", x.dtype) for i, x in enumerate(arrays)]


class _Placeholder(NDArray):
    """An array that backward did not declare. It is empty, and reading it is an error."""

    shape, size, ndim = (0,), 0, 1

    def __init__(self, label: str, dtype: Any) -> None:
        self._label, self._dtype = label, dtype

    def __repr__(self) -> str:
        return f"<empty placeholder for {self._label}>"

    def __len__(self) -> int:
        return 0

    @property
    def dtype(self) -> Any:
        return self._dtype

    @property
    def _data(self) -> NoReturn:  # type: ignore[override]
        also = ", or set need_top_grad=True" if self._label.startswith("out_grad") else ""
        raise ValueError(
            f"backward read {self._label}, an empty placeholder for an array that it does not "
            f"depend on. Return its id from declare_backward_dependency{also}."
        )
