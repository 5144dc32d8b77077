"""The classes that an MXNet operator derives from, and their registry."""

import difflib
from collections.abc import Callable, Sequence
from typing import Any

from jaxops.mxnet._surface import missing_from

__all__ = ["CustomOp", "CustomOpProp", "register"]


class CustomOp:
    """The computation. Each call has an instance of its own, which its backward reuses."""

    def forward(self, is_train: bool, req: Any, in_data: Any, out_data: Any, aux: Any) -> None:
        """Override this to write `out_data`, which starts as zeros, and to update `aux`."""

    def backward(
        self, req: Any, out_grad: Any, in_data: Any, out_data: Any, in_grad: Any, aux: Any
    ) -> None:
        """Override this to write `in_grad`, which starts as zeros. It may only read `aux`."""
        raise NotImplementedError(
            f"{type(self).__name__} has no backward method, but its gradient is needed. "
            "Write one, or pass its inputs through jax.lax.stop_gradient."
        )

    def assign(self, dst: Any, req: str, src: Any) -> None:
        """Put `src`, an NDArray, a NumPy array or a number, into `dst` as `req` asks."""
        if req == "write" or req == "inplace":
            dst[:] = src
        elif req == "add":
            dst[:] += src
        elif req != "null":
            raise ValueError(
                f"assign got req={req!r}. Pass one entry of the list, such as req[0]: "
                "'write', 'inplace', 'add' or 'null'."
            )


class CustomOpProp:
    """The description: names, shapes and types. `Custom`'s keywords arrive here as strings.

    Args:
        need_top_grad: Whether backward reads `out_grad`. If not, the op is a loss head: it starts
            a gradient of its own, whatever its cotangent.
    """

    need_top_grad_ = True

    def __init__(self, need_top_grad: bool = True) -> None:
        self.need_top_grad_ = need_top_grad

    def list_arguments(self) -> Sequence[str]:
        """The names of the inputs."""
        return ["data"]

    def list_outputs(self) -> Sequence[str]:
        """The names of the outputs."""
        return ["output"]

    def list_auxiliary_states(self) -> Sequence[str]:
        """The names of the arrays that forward updates and that have no gradient."""
        return []

    def infer_shape(self, in_shape: Any) -> Any:
        """Shapes as `(inputs, outputs[, aux])`. By default outputs are shaped as input 0."""
        return in_shape, [in_shape[0]] * len(self.list_outputs()), []

    def infer_type(self, in_type: Any) -> Any:
        """Types as `(inputs, outputs[, aux])`, with `None` for unknown. By default input 0's."""
        outputs, aux = self.list_outputs(), self.list_auxiliary_states()
        return in_type, [in_type[0]] * len(outputs), [in_type[0]] * len(aux)

    def infer_storage_type(self, in_stype: Any) -> Any:
        """Storage as `(inputs, outputs[, aux])`. Only `'default'`, which is dense, is supported."""
        outputs, aux = self.list_outputs(), self.list_auxiliary_states()
        return in_stype, ["default"] * len(outputs), ["default"] * len(aux)

    def declare_backward_dependency(self, out_grad: Any, in_data: Any, out_data: Any) -> Any:
        """Of these ids, those of the arrays that backward reads. The rest arrive empty."""
        return [*(out_grad if self.need_top_grad_ else ()), *in_data, *out_data]

    def create_operator(self, ctx: Any, in_shapes: Any, in_dtypes: Any) -> CustomOp:
        """A new `CustomOp`, given the shapes and type codes of the inputs and auxiliary states."""
        return CustomOp()


_registry: dict[str, type[CustomOpProp]] = {}


def register[Prop: type[CustomOpProp]](reg_name: str) -> Callable[[Prop], Prop]:
    """Decorate a `CustomOpProp` class to name it for `Custom`, in place of any earlier one.

    A function that `jax.jit` has already compiled keeps the class that it was traced with.
    """
    if not isinstance(reg_name, str):
        raise TypeError(f'register takes a name, not {reg_name!r}. Write @register("name").')

    def decorate(prop_class: Prop) -> Prop:
        if not (isinstance(prop_class, type) and issubclass(prop_class, CustomOpProp)):
            raise TypeError(
                f"register({reg_name!r}) got {prop_class!r}. "
                "Put it on the subclass of jaxops.mxnet.operator.CustomOpProp."
            )
        _registry[reg_name] = prop_class
        return prop_class

    return decorate


def _registered(op_type: Any) -> Callable[..., CustomOpProp]:
    try:
        return _registry[op_type]
    except (KeyError, TypeError):
        close = difflib.get_close_matches(str(op_type), _registry, 1)
        guess = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(
            f"no operator is registered as op_type={op_type!r}.{guess} "
            "Import the module that calls mx.operator.register for it."
        ) from None


__getattr__ = missing_from("mx.operator")
