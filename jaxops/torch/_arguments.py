"""A call's arguments, parted into arrays for JAX and constants that arrive as they were written."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.tree_util import PyTreeDef

from jaxops.torch._constants import Constant
from jaxops.torch._pytrees import can_register, holds, register

_ARRAYS = (jax.Array, np.ndarray)
_OPERANDS = (*_ARRAYS, np.generic, float, complex)


@dataclasses.dataclass(frozen=True)
class Arguments:
    """All of a call's arguments but their arrays."""

    tree: PyTreeDef
    """Of the positional arguments, and the keywords that hold arrays."""
    constants: Constant | None
    """The leaves of `tree` that are not arrays, by position, and the other keywords."""

    @classmethod
    def split(
        cls, inputs: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple["Arguments", list[Any]]:
        traced = {name: value for name, value in keywords.items() if _holds_array(value)}
        leaves, tree = jax.tree.flatten((inputs, traced))
        others = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, _OPERANDS)}
        if not others and len(traced) == len(keywords):
            return cls(tree, None), leaves
        for leaf in others.values():
            if isinstance(leaf, torch.Tensor):
                raise TypeError(
                    "an input is a Tensor, but inputs are JAX or NumPy arrays. "
                    "Pass tensor.numpy(force=True)."
                )
            kinds = _ARRAYS if dataclasses.is_dataclass(leaf) else jax.Array
            if can_register(leaf) and holds(leaf, kinds):
                register(type(leaf))
                return cls.split(inputs, keywords)
        statics = {name: value for name, value in keywords.items() if name not in traced}
        arrays = [leaf for i, leaf in enumerate(leaves) if i not in others]
        return cls(tree, Constant((others, statics))), arrays

    @property
    def objects(self) -> list[Any]:
        """The caller's own objects among the constants."""
        return self.constants.objects if self.constants else []

    def join(self, arrays: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The positional arguments and the keywords, with these in place of their arrays."""
        if self.constants is None:
            return self.tree.unflatten(arrays)
        others, statics = self.constants.copy()
        rest = iter(arrays)
        leaves = [others[i] if i in others else next(rest) for i in range(self.tree.num_leaves)]
        inputs, traced = self.tree.unflatten(leaves)
        return inputs, traced | statics

    def paths(self) -> list[Any]:
        """Where each array is in `(inputs, keywords)`."""
        others = self.constants.copy()[0] if self.constants else {}
        numbered = jax.tree.leaves_with_path(self.tree.unflatten(range(self.tree.num_leaves)))
        return [path for path, i in numbered if i not in others]


def _holds_array(keyword: Any) -> bool:
    """An object that JAX cannot open stays a constant if its arrays are all NumPy's."""
    if isinstance(keyword, int | float | str | None):
        return False
    leaves = jax.tree.leaves(keyword)
    return any(isinstance(leaf, np.ndarray) or holds(leaf, jax.Array) for leaf in leaves)
