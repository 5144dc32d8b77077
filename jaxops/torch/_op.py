"""PyTorch code as a custom op: what is settled while tracing."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from jaxops import custom_op
from jaxops._core.dtypes import is_key
from jaxops._extension import adapter_op, call_infer, naming, on_host, one_key
from jaxops.torch import _ambient as ambient
from jaxops.torch._passes import Pairs, Passes
from jaxops.torch._target import Target
from jaxops.torch._tensors import NUMPY_DTYPES, TORCH_DTYPES
from jaxops.torch._trial import try_out


class TorchOp:
    """A custom op whose inputs are `(seed, weights, keywords, *inputs)`."""

    def __init__(self, target: Target, options: Mapping[str, Any]) -> None:
        self._target, self._options = target, options
        self._passes = Passes(
            target, options.get("vectorized", False), options.get("thread_safe", False)
        )
        infer, signature = options.get("infer"), options.get("signature")
        if infer is not None:  # No trial run will tell.
            self._passes.prepare_for(unseen_draws=True, writes=True)
        forward = functools.partial(self._passes.forward)
        forward.__name__ = target.name  # type: ignore[attr-defined]
        own: dict[str, Any] = {}
        if infer is None or callable(infer):  # Anything else is for custom_op to refuse.
            own["infer"] = self._infer if infer is None else self._infer_as_declared
        if signature is not None:
            custom_op(forward, signature=signature)  # Refuses a bad one as it was written.
            own["signature"] = f"(),(),(),{signature}"
        remedy = "PyTorch code has first derivatives only: rewrite it in JAX."
        self._op = adapter_op(forward, remedy=remedy, **{**options, **own})
        self._op.def_backward(self._passes.backward)
        self._op.def_tangent(self._passes.tangent)

    def __call__(
        self, weights: Any, inputs: Sequence[Any], keywords: Mapping[str, Any], key: Any
    ) -> Any:
        arrays = {name: value for name, value in keywords.items() if _holds_array(value)}
        statics = tuple(item for item in keywords.items() if item[0] not in arrays)
        if (signature := self._options.get("signature")) is not None:
            self._check_count(signature, inputs, arrays)
        casts = self._casts(jax.tree.leaves((weights, arrays, *inputs)))
        return self._op(self._seed(key), weights, arrays, *inputs, statics=statics, casts=casts)

    def _check_count(self, signature: str, inputs: Sequence[Any], arrays: Any) -> None:
        count = signature.partition("->")[0].count("(")
        if arrays or len(inputs) != count:
            raise TypeError(
                f"{self._target.name}: the signature {signature!r} describes {count} inputs. "
                "Pass that many by position, and no array by keyword."
            )

    def _seed(self, key: Any) -> Any:
        if not self._options.get("vectorized"):
            with naming(self._target.name):
                return None if key is None else _seed_of(one_key(key))
        if key is not None:
            raise TypeError(
                f"{self._target.name}: a vectorized call cannot seed each element of its batch. "
                "Remove vectorized=True, or pass the random numbers as an input."
            )
        return np.uint32(0)  # On the host, its rank tells how many batch axes there are.

    def _casts(self, leaves: Sequence[Any]) -> Pairs:
        """Which arrays are 32 bits wide only because x64 is off, and what they stand for."""
        dtypes = list(map(self._dtype, leaves))
        if jax.dtypes.canonicalize_dtype(np.int64) == np.int64:
            return ()
        own = [NUMPY_DTYPES[tensor.dtype] for tensor in self._target.own_weights]
        wide = [*own, *(self._target.input_casts.get(d, d) for d in dtypes[len(own) :])]
        return tuple(
            (i, meant)
            for i, (dtype, meant) in enumerate(zip(dtypes, wide, strict=True))
            if dtype != meant and dtype == jax.dtypes.canonicalize_dtype(meant)
        )

    def _dtype(self, leaf: Any) -> np.dtype:
        try:
            dtype = jax.typeof(leaf).dtype
        except TypeError:
            problem, remedy = f"is a {type(leaf).__name__}", "To pass it as it is, use a keyword."
            if isinstance(leaf, torch.Tensor):
                remedy = "Pass tensor.numpy(force=True)."
        else:
            if dtype in TORCH_DTYPES:
                return dtype
            problem = f"has dtype {dtype}"
            remedy = "Pass it as `key=`." if is_key(dtype) else "Convert it with `astype`."
        raise TypeError(
            f"{self._target.name}: an input {problem}, but inputs are JAX or NumPy arrays of "
            f"dtypes that PyTorch has, or pytrees of them. {remedy}"
        )

    def _infer(self, seed: Any, *arguments: Any, statics: Pairs, casts: Pairs) -> Any:
        given, tree = jax.tree.flatten(arguments)
        host_dtype = self._options.get("host_dtype")
        dtypes = [on_host(struct.dtype, host_dtype) for struct in given]
        # A result in the host's dtype goes back to that of the widest input which it stood for.
        by_width = sorted((struct.dtype for struct in given), key=lambda dtype: dtype.itemsize)
        narrowed = {on_host(dtype, host_dtype): dtype for dtype in by_width}
        for i, dtype in casts:
            dtypes[i] = dtype
        structs = [jax.ShapeDtypeStruct(s.shape, d) for s, d in zip(given, dtypes, strict=True)]

        def run(tensors: list[torch.Tensor]) -> Any:
            weights, keywords, *inputs = jax.tree.unflatten(tree, tensors)
            with self._target.scratch().holding(weights, dict(statics)) as fn:
                return fn(*inputs, **keywords)

        trial = try_out(run, structs, self._target)
        if trial.draw and (seed is None or self._options.get("vectorized")):
            raise ValueError(ambient.needs_key(trial.draw))
        self._passes.prepare_for(unseen_draws=not trial.is_conclusive, writes=trial.may_write)
        return jax.tree.map(
            lambda s: jax.ShapeDtypeStruct(s.shape, narrowed.get(s.dtype, s.dtype)), trial.results
        )

    def _infer_as_declared(
        self, seed: Any, weights: Any, keywords: Any, *inputs: Any, statics: Pairs
    ) -> Any:
        output = call_infer(self._options["infer"], inputs, {**keywords, **dict(statics)})
        return self._target.with_state(output, weights, dict(statics))


@jax.jit
def _seed_of(key: jax.Array) -> jax.Array:
    return jax.random.bits(key, (), np.uint32)  # PyTorch's generator reads 32 bits of a seed.


def _holds_array(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(value))
