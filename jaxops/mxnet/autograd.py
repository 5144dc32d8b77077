"""The two flags of MXNet's autograd that operator classes read."""

from jaxops.mxnet._scope import current
from jaxops.mxnet._surface import missing_from

__all__ = ["is_recording", "is_training"]


def is_training() -> bool:
    """The `is_train` of the call whose forward or backward is running; false outside one."""
    return current.scope is not None and current.scope.is_train


def is_recording() -> bool:
    """Always false: nothing that an operator class does is recorded for differentiation."""
    return False


__getattr__ = missing_from("mx.autograd")
