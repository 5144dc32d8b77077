"""Host code as JAX operations, and operators with hand-written backward passes."""

from jaxops._bridge.declare.op import CustomOp, custom_op
from jaxops._core.dtypes import DType
from jaxops._ops.activations import (
    abs,
    elu,
    exp,
    gelu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    log_sigmoid,
    mish,
    prelu,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softplus,
    softsign,
    sqrt,
    tanh,
)
from jaxops._ops.bias import add, add_constant, mul, mul_constant
from jaxops._ops.criteria import abs_criterion, mse_criterion, smooth_l1_criterion
from jaxops._ops.padding.pad import pad
from jaxops._ops.windows.accelerate import accelerate, conv_general_dilated, conv_transpose
from jaxops._ops.windows.pooling import avg_pool, max_pool

__all__ = [
    "CustomOp",
    "DType",
    "abs",
    "abs_criterion",
    "accelerate",
    "add",
    "add_constant",
    "avg_pool",
    "conv_general_dilated",
    "conv_transpose",
    "custom_op",
    "elu",
    "exp",
    "gelu",
    "hard_sigmoid",
    "hard_swish",
    "leaky_relu",
    "log_sigmoid",
    "max_pool",
    "mish",
    "mse_criterion",
    "mul",
    "mul_constant",
    "pad",
    "prelu",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "smooth_l1_criterion",
    "softplus",
    "softsign",
    "sqrt",
    "tanh",
]
