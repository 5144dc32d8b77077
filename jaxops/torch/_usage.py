"""Which of a call's results a gradient starts from.

PyTorch refuses to differentiate a result that autograd did not record, even if it recorded others.
A backward rule cannot tell an unused result from one whose cotangent happens to be zero, but JAX
can while it transposes. So the results' tangents pass through an identity that takes note.
"""

from collections.abc import Sequence
from typing import Any

from jax.interpreters import ad, batching, mlir

from jaxops._core.primitive import Primitive
from jaxops.torch._call import Arrays, Call

_note_usage_p = Primitive("jaxops_torch_note_usage")


def noting_usage(call: Call, tangents: Arrays) -> Arrays:
    """`tangents`. Each transposition adds the results that it uses to the kernel's `usages`."""
    return _note_usage_p(*tangents, call=call) if len(tangents) > 1 else tangents


def _identity(*arrays: Any, **_: Any) -> Arrays:
    return arrays


def _transpose(cotangents: Sequence[Any], *tangents: Any, call: Call, **_: Any) -> Sequence[Any]:
    used = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]
    call.kernel.usages |= {frozenset(call.kernel.smooth[i] for i in used)}
    pairs = zip(cotangents, tangents, strict=True)
    return [cotangent if ad.is_undefined_primal(x) else None for cotangent, x in pairs]


def _batch(_: Any, arrays: Arrays, dims: Any, *, call: Call, **__: Any) -> tuple[Arrays, Any]:
    return noting_usage(call, arrays), dims


def _jvp(arrays: Arrays, tangents: Arrays, *, call: Call, **_: Any) -> tuple[Arrays, Arrays]:
    return noting_usage(call, arrays), tangents


_note_usage_p.def_impl(_identity)
_note_usage_p.def_abstract_eval(_identity)
mlir.register_lowering(_note_usage_p, lambda ctx, *values, **_: values, cacheable=False)
ad.primitive_transposes[_note_usage_p] = _transpose
ad.primitive_jvps[_note_usage_p] = _jvp
batching.fancy_primitive_batchers[_note_usage_p] = _batch
