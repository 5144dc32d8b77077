"""A module's two modes, as functions of JAX arrays."""

from collections.abc import Mapping
from typing import Any

from jaxops.torch._module import ModuleTarget
from jaxops.torch._module_copy import ModuleCopy
from jaxops.torch._wrapper import Wrapper


class Modes:
    """A module's training and evaluation modes, each made when it is first used."""

    def __init__(
        self, source: ModuleCopy, method: str, examples: Any, options: Mapping[str, Any]
    ) -> None:
        self._source, self._method, self._examples = source, method, examples
        self._options = options
        self._wrappers: dict[bool, Wrapper] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_wrappers": {}, "_options": {**self._options, "executor": None}}

    def wrapper(self, is_train: bool) -> Wrapper:
        if is_train not in self._wrappers:
            target = ModuleTarget(self._source, self._method, is_train)
            self._wrappers[is_train] = Wrapper(target, self._examples, self._options)
        return self._wrappers[is_train]
