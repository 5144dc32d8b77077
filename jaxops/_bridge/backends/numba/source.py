"""Writing the Python source of a call's handler, for Numba to compile.

Sizes, numeric static parameters and the number of batch axes are read at run time, so one handler
serves every shape. Its operands are the call's, then a header, then the static values as bytes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.tree_util import PyTreeDef

from jaxops._bridge.plan import Argument, Plan, Shape, Slot, Spec, on_host
from jaxops._bridge.run.arguments import input_shapes, passed
from jaxops._bridge.run.results import returned_tree
from jaxops._bridge.statics import Statics


class NotNativeError(Exception):
    """The call holds something that Numba cannot be handed."""


class Source:
    """The handler's text, the names that it needs, and the arrays to pass for static values."""

    def __init__(self, plan: Plan, statics: Statics, batch: Shape) -> None:
        self._plan, self._statics = plan, statics
        self._loops = all(plan.looped)
        self._visible = () if self._loops else batch
        self.names: dict[str, Any] = {}
        self.data: list[np.ndarray] = []
        self._setup: list[str] = []
        self._element: list[str] = []
        self._finish: list[str] = []
        self._write()
        loop = f"for element in range({'count' if self._loops else 'min(count, 1)'}):"
        lines = [*self._setup, loop, *(f"    {line}" for line in self._element), *self._finish]
        self.text = "def run(operands, results):\n" + "".join(f"    {line}\n" for line in lines)

    def _write(self) -> None:
        plan = self._plan
        self._setup += [
            f"header = buffer(operands, {len(plan.operands)})[0]",
            "rank, batch = word(header + 8), header + 16",
            "count = product(batch, rank)",
        ]
        for i, operand in enumerate(plan.operands):
            self._open(f"x{i}", f"operands, {i}", operand.spec)
        for i, result in enumerate(plan.results):
            self._open_result(f"y{i}", i, result.spec, any(result.summed))

        operands = map(self._operand, passed(plan))
        arguments = ", ".join([self._argument(argument, operands) for argument in plan.arguments])
        self._element.append(f"returned = fn({arguments})")
        if plan.convention.zero_copy:
            self._element.append("require_written(returned, out)")
            values = [f"out{leaf}" for leaf in range(len(plan.returns.specs))]
        else:
            values = self._returned_values()
        for i, result in enumerate(plan.results):
            self._store(f"y{i}", values[result.slot.position], any(result.summed))

    def _open(self, name: str, place: str, spec: Spec) -> None:
        """Read a buffer's address, its core's size, and the shape that user code sees."""
        core, rank = len(spec.shape), len(spec.shape) + len(self._visible)
        self._setup += [
            f"{name}_data, {name}_dims, end = buffer({place})",
            f"{name}_size = product(end - {8 * core}, {core})",
            f"{name}_shape = {_tuple([f'word(end - {8 * (rank - a)})' for a in range(rank)])}",
        ]

    def _open_result(self, name: str, index: int, spec: Spec, summed: bool) -> None:
        self._open(name, f"results, {index}", spec)
        size = f"{name}_size * product({name}_dims, rank)"
        self._setup.append(f"{name} = carray(pointer({name}_data), {size}, {_type(spec.dtype)})")
        if summed:
            wide = "np.complex128" if spec.dtype.kind == "c" else "np.float64"
            sizes = [f"word(batch + {8 * axis})" for axis in range(len(self._visible))]
            self._setup += [
                f"{name}_total = np.zeros(len({name}), {wide})",
                f"{name}_shape = {_tuple(sizes)} + {name}_shape[{len(sizes)}:]",
            ]
            self._finish.append(f"put({name}, 0, {name}_total)")

    def _view(self, name: str, spec: Spec) -> str:
        start = f"row(element, batch, rank, {name}_dims) * {name}_size * {spec.dtype.itemsize}"
        address = f"{name}_data + {start}" if self._loops else f"{name}_data"
        return f"carray(pointer({address}), {name}_shape, {_type(spec.dtype)})"

    def _operand(self, index: int) -> str:
        spec, options = self._plan.operands[index].spec, self._plan.convention
        view, host = self._view(f"x{index}", spec), on_host(spec.dtype, options.host_dtype)
        if options.zero_copy:
            return f"read_only({view})"
        return f"{view}.copy()" if host == spec.dtype else f"{view}.astype({_type(host)})"

    def _argument(self, argument: Argument, operands: Iterator[str]) -> str:
        if argument.source == "operands":
            return _nest(argument.value, operands)
        if argument.source == "out":
            return self._out()
        if argument.source == "input_shapes":
            return self._constant(input_shapes(self._plan, self._visible))
        is_static = argument.source == "static"
        return self._constant(self._statics.values[argument.value] if is_static else argument.value)

    def _constant(self, value: Any) -> str:
        if type(value) is tuple:
            return _tuple([self._constant(item) for item in value])
        if type(value) not in (bool, int, float, complex, np.ndarray) and not isinstance(
            value, np.number | np.bool_
        ):
            try:
                hash(value)
            except TypeError:
                raise NotNativeError(f"a static {type(value).__name__}") from None
            name = f"constant{len(self.names)}"
            self.names[name] = value
            return name
        array, name = np.asarray(value), f"static{len(self.data)}"
        sizes = _tuple([f"word(dims + {8 * axis})" for axis in range(array.ndim)])
        view = f"carray(pointer(data), {sizes}, {_type(array.dtype)})"
        self._setup += [
            f"data, dims, end = buffer(operands, {len(self._plan.operands) + 1 + len(self.data)})",
            f"{name} = read_only({view})" if type(value) is np.ndarray else f"{name} = {view}[()]",
        ]
        self.data.append(as_bytes(array))
        return name

    def _out(self) -> str:
        plan = self._plan
        for leaf, spec in enumerate(plan.returns.specs):
            index = plan.result_index(Slot("returned", leaf))
            if index is None or any(plan.results[index].summed):
                shape = self._constant((*self._visible, *spec.shape))
                self._element.append(f"out{leaf} = np.empty({shape}, {_type(spec.dtype)})")
            else:
                self._element.append(f"out{leaf} = {self._view(f'y{index}', spec)}")
        names = (f"out{leaf}" for leaf in range(len(plan.returns.specs)))
        self._element.append(f"out = {_nest(returned_tree(plan), names)}")
        return "out"

    def _returned_values(self) -> list[str]:
        plan, tree = self._plan, returned_tree(self._plan)
        if not plan.returns.per_input or plan.returns.tree.node_data() is not None:
            return list(_paths(tree, "returned"))
        trees = plan.layout.in_tree.children()
        if plan.layout.given == 1 and trees[0].node_data() is None:
            return ["bare(returned)"]
        return list(_paths(tree, "returned", plan.layout.given if len(trees) > 1 else None))

    def _store(self, name: str, value: str, summed: bool) -> None:
        if self._plan.convention.zero_copy and not summed:
            return
        values, size = f"{name}_values", f"{name}_size"
        self._element.append(f"{values} = checked({value}, {name}_shape, {name})")
        if not summed:
            self._element.append(f"put({name}, element * {size}, {values})")
            return
        self._element += [
            f"for i in range({'1' if self._loops else 'count'}):",
            f"    start = row(element + i, batch, rank, {name}_dims) * {size}",
            f"    add({name}_total, start, {values}[i * {size} : (i + 1) * {size}])",
        ]


def as_bytes(array: np.ndarray) -> np.ndarray:
    """An array as JAX will pass it on unchanged, with x64 off too. Its bytes are a last axis."""
    return np.array(array, order="C")[..., None].view(np.uint8)


def _type(dtype: np.dtype) -> str:
    if dtype.kind not in "biufc" or dtype == np.float16 or not dtype.isnative:
        raise NotNativeError(f"an array of {dtype}")
    return "np.bool_" if dtype.kind == "b" else f"np.{dtype.name}"


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _children(tree: PyTreeDef) -> list[PyTreeDef] | None:
    """A tuple's subtrees, or `None` for a single array."""
    node = tree.node_data()
    if node is not None and node[0] not in (tuple, type(None)):
        raise NotNativeError(f"a {node[0].__name__} of arrays")
    return None if node is None else tree.children()


def _nest(tree: PyTreeDef, leaves: Iterator[str]) -> str:
    children = _children(tree)
    if children is None:
        return next(leaves)
    is_none = tree.node_data()[0] is type(None)
    return "None" if is_none else _tuple([_nest(child, leaves) for child in children])


def _paths(tree: PyTreeDef, value: str, fewest: int | None = None) -> Iterator[str]:
    children = _children(tree)
    if children is None:
        yield value
        return
    for i, child in enumerate(children):
        yield from _paths(child, f"parts({value}, {fewest or len(children)}, {len(children)})[{i}]")
