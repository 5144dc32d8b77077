"""Host code as JAX operations, and operators with hand-written backward passes."""

from jaxops._bridge.op import CustomOp, custom_op
from jaxops._dtype import DType

__all__ = ["CustomOp", "DType", "custom_op"]
