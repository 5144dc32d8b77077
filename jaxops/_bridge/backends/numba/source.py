"""Writing the Python source of a call's handler, for Numba to compile.

Sizes, numeric static parameters and the number of batch axes are read at run time, so one handler
serves every shape. Its operands are the call's, then a header, then the static values as bytes.

Numba frees nothing when code raises, so the handler's own arrays are views of one block of
scratch memory, which its caller owns.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.tree_util import PyTreeDef

from jaxops._bridge.backends import float_mode
from jaxops._bridge.plan import FAILED, TAG, Argument, Plan, Result, Shape, Slot, Spec, on_host
from jaxops._bridge.run.arguments import input_shapes, passed
from jaxops._bridge.run.results import gradient_tree, returned_tree
from jaxops._bridge.statics import Statics


class NotNativeError(Exception):
    """The call holds something that Numba cannot be handed."""


# The words of the header. After them come the batch's shape, and each scratch array's offset.
CALL, DEVICES, SCRATCH_BYTES, TAG_VALUE, RANK = range(5)

_ALIGNMENT = 64


class Source:
    """The handler's text, the names that it needs, and the arrays to pass for static values."""

    def __init__(self, plan: Plan, statics: Statics, shapes: Sequence[Shape]) -> None:
        self._plan, self._statics, self._shapes = plan, statics, shapes
        self._batch, self._loops = plan.batch_shape(shapes), all(plan.looped)
        if any(plan.looped) and not self._loops:
            raise NotNativeError("a batch that is partly a loop")
        self._visible = () if self._loops else self._batch
        self.names: dict[str, Any] = {}
        self.data: list[np.ndarray] = []
        self._offsets = [float_mode.MODE_BYTES]  # The caller's floating-point mode comes first.
        self._setup: list[str] = []
        self._element: list[str] = []
        self._finish: list[str] = []
        self._write()
        loop = f"for element in range({'count' if self._loops else 'min(count, 1)'}):"
        lines = [*self._setup, loop, *(f"    {line}" for line in self._element), *self._finish]
        body = "".join(f"    {line}\n" for line in lines)
        self.text = f"def run(operands, results, header, scratch):\n{body}"

    def header(self, call: int, devices: int) -> np.ndarray:
        fixed = [call, devices, self._offsets[-1], self._plan.tag, len(self._batch)]
        return as_bytes(np.array([*fixed, *self._batch, *self._offsets], np.int64))

    def _write(self) -> None:
        plan = self._plan
        self._setup += [
            f"rank, batch = word(header + {8 * RANK}), header + {8 * RANK + 8}",
            "count, offsets = product(batch, rank), batch + 8 * rank",
        ]
        for i, operand in enumerate(plan.operands):
            self._open(f"x{i}", f"operands, {i}", operand.spec)
        for i, result in enumerate(plan.results):
            self._open_result(i, result)
        self._skip_other_residuals()

        operands = map(self._operand, passed(plan))
        arguments = ", ".join([self._argument(argument, operands) for argument in plan.arguments])
        self._element.append(f"returned = fn({arguments})")
        if plan.convention.zero_copy:
            self._element.append("require_written(returned, out)")
            values = [f"out{leaf}" for leaf in range(len(plan.returns.specs))]
        else:
            values = self._returned_values()
        for i, result in enumerate(plan.results):
            if result.slot == FAILED:  # A failure is for the host to deal with.
                self._setup.append(f"y{i}[:] = False")
            else:
                self._store(f"y{i}", values[result.slot.position], any(result.summed))

    def _skip_other_residuals(self) -> None:
        """As `run.residuals` does. Its harder cases are left to it."""
        plan = self._plan
        if (i := plan.operand_index(FAILED)) is not None:
            view = self._view(f"x{i}", plan.operands[i].spec)
            self._element += [f"if {view}.any():", "    raise ValueError"]
        if (i := plan.operand_index(TAG)) is not None:
            view = self._view(f"x{i}", plan.operands[i].spec)
            self._element.append(f"if differs({view}, word(header + {8 * TAG_VALUE})):")
            rows = [
                f"y{i}[element * y{i}_size : (element + 1) * y{i}_size] = 0"
                for i, y in enumerate(plan.results)
                if not any(y.summed)
            ]
            skip = [*rows, "continue"] if self._loops else ["raise ValueError"]
            self._element += [f"    {line}" for line in skip]

    def _scratch(self, shape: Shape, dtype: np.dtype) -> str:
        """The address of room for an array."""
        size = -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        self._offsets.append(self._offsets[-1] + size)
        return f"pointer(scratch + word(offsets + {8 * (len(self._offsets) - 2)}))"

    def _open(self, name: str, place: str, spec: Spec) -> None:
        """Read a buffer's address, its core's size, and the shape that user code sees."""
        core, rank = len(spec.shape), len(spec.shape) + len(self._visible)
        self._setup += [
            f"{name}_data, {name}_dims, end = buffer({place})",
            f"{name}_size = product(end - {8 * core}, {core})",
            f"{name}_shape = {_tuple([f'word(end - {8 * (rank - a)})' for a in range(rank)])}",
        ]

    def _open_result(self, index: int, result: Result) -> None:
        name, spec = f"y{index}", result.spec
        self._open(name, f"results, {index}", spec)
        size = f"{name}_size * product({name}_dims, rank)"
        self._setup.append(f"{name} = carray(pointer({name}_data), {size}, {_type(spec.dtype)})")
        if any(result.summed):
            wide = np.dtype(complex if spec.dtype.kind == "c" else float)
            room = self._scratch(self._plan.result_shapes(self._shapes)[index], wide)
            sizes = [f"word(batch + {8 * axis})" for axis in range(len(self._visible))]
            self._setup += [
                f"{name}_total = carray({room}, len({name}), {_type(wide)})",
                f"{name}_total[:] = 0",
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
        room = self._scratch(spec.shape if self._loops else self._shapes[index], host)
        return f"copied({view}, carray({room}, x{index}_shape, {_type(host)}))"

    def _argument(self, argument: Argument, operands: Iterator[str]) -> str:
        if argument.source == "operands":
            return _nest(argument.value, operands)
        if argument.source == "out":
            return self._out()
        if argument.source == "input_shapes":
            return self._constant(input_shapes(self._plan, self._visible))
        if argument.source == "mixed":
            raise NotNativeError("a pytree of arrays and other things")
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
                shape = (*self._visible, *spec.shape)
                room, sizes = self._scratch(shape, spec.dtype), self._constant(shape)
                self._element.append(f"out{leaf} = carray({room}, {sizes}, {_type(spec.dtype)})")
            else:
                self._element.append(f"out{leaf} = {self._view(f'y{index}', spec)}")
        names = (f"out{leaf}" for leaf in range(len(plan.returns.specs)))
        self._element.append(f"out = {_nest(returned_tree(plan), names)}")
        return "out"

    def _returned_values(self) -> list[str]:
        plan = self._plan
        values = _paths(plan.returns.tree, "returned")
        if not plan.returns.per_input:
            return list(values)
        trees, tree = plan.layout.in_tree.children(), gradient_tree(plan.layout)
        if plan.layout.given == 1 and trees[0].node_data() is None:
            return [f"bare({value})" for value in values]
        fewest = plan.layout.given if len(trees) > 1 else None
        return [path for value in values for path in _paths(tree, value, fewest)]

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
