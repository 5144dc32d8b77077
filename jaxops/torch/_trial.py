"""A trial run while tracing, which finds the result's shapes and any use of random numbers."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from jaxops.torch import _ambient as ambient
from jaxops.torch._target import Target
from jaxops.torch._tensors import TORCH_DTYPES, flatten_result, numpy_dtype

_fake_logger = logging.getLogger(FakeTensorMode.__module__)

# An operator that can draw does not when one of these arguments is zero or False.
_SWITCHES = frozenset({"dropout", "dropout_p", "train", "training"})


class Trial(NamedTuple):
    results: Any
    """A pytree of `jax.ShapeDtypeStruct`."""
    draw: str | None
    """An operator that drew from the global generator."""
    is_conclusive: bool
    """Whether the code ran without reading a value, so that every call takes the same path."""
    may_write: bool
    """Whether a call may write into one of its inputs."""


def try_out(
    run: Callable[[list[torch.Tensor]], Any],
    structs: Sequence[jax.ShapeDtypeStruct],
    target: Target,
) -> Trial:
    """Call `run` with fake tensors, or else real ones: first the weights, then the inputs."""
    weights = target.own_weights
    with ambient.seeded(0), ambient.default_modes(grad=False):
        was_disabled, _fake_logger.disabled = _fake_logger.disabled, True
        try:
            return _observe(run, _fakes(structs), target, is_conclusive=True)
        except Exception:
            pass  # Either the code needs values, or the real run gives the clearer error.
        finally:
            _fake_logger.disabled = was_disabled
        try:
            examples = list(itertools.starmap(_example, itertools.zip_longest(structs, weights)))
            return _observe(run, examples, target, is_conclusive=False)
        except Exception as error:
            error.add_note(
                "Raised in a trial run on made-up values, which finds the result's shapes. "
                "If only the values are at fault, pass `infer` to declare the shapes."
            )
            raise


def _fakes(structs: Sequence[jax.ShapeDtypeStruct]) -> list[torch.Tensor]:
    # The mode ends here, so that constants which the code makes, and may cache, are real.
    with FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False):
        return [torch.empty(s.shape, dtype=TORCH_DTYPES[s.dtype], device="cpu") for s in structs]


def _example(struct: jax.ShapeDtypeStruct, known: torch.Tensor | None) -> torch.Tensor:
    dtype = TORCH_DTYPES[struct.dtype]
    if known is not None and known.shape == struct.shape:
        return known.detach().to(dtype, copy=True)
    if dtype.is_floating_point or dtype.is_complex:  # Inside the domain of most functions.
        return torch.empty(struct.shape, device="cpu").uniform_(0.25, 0.75).to(dtype)
    return torch.zeros(struct.shape, dtype=dtype, device="cpu")


def _observe(
    run: Callable[[list[torch.Tensor]], Any],
    tensors: list[torch.Tensor],
    target: Target,
    is_conclusive: bool,
) -> Trial:
    with _Watcher(target.originals) as watcher:
        leaves, tree = flatten_result(run(tensors))
    if not leaves:
        raise TypeError("it returned no tensor. Return the result, even after an in-place update.")
    structs = [jax.ShapeDtypeStruct(tuple(t.shape), numpy_dtype(t)) for t in leaves]
    may_write = not is_conclusive or any(x._version for x in tensors[len(target.own_weights) :])
    return Trial(tree.unflatten(structs), watcher.draw, is_conclusive, may_write)


class _Watcher(TorchDispatchMode):
    """Sees this thread's operators only, whatever other threads do to the generator."""

    def __init__(self, forbidden: Mapping[int, Any]) -> None:
        super().__init__()
        self._forbidden = forbidden
        self.draw: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(id(leaf) in self._forbidden for leaf in jax.tree.leaves((args, kwargs))):
            raise ValueError(
                "it reaches a weight of the original module, as through a global variable, where "
                "`params` could not replace it. Reach submodules through `self`."
            )
        if torch.Tag.nondeterministic_seeded in func.tags:
            defaults = {a.name: a.default_value for a in func._schema.arguments}
            given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
            is_off = any(given.get(name) == 0 for name in _SWITCHES)
            if not is_off and given.get("generator") is None:
                self.draw = self.draw or str(func.overloadpacket)
        return func(*args, **kwargs)
