"""The shapes and dtypes of one call's inputs and results."""

import operator
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.tree_util import PyTreeDef

from jaxops._bridge.declare.options import Options
from jaxops._bridge.declare.parameters import Interface, parameters_of
from jaxops._bridge.declare.signature import Sizes, spread
from jaxops._bridge.plan import Layout, Shape, Spec, StaticLeaf, with_static_leaves
from jaxops._core.dtypes import is_key


def input_labels(interface: Interface, in_tree: PyTreeDef) -> list[str]:
    return [
        f"`{interface.label(position)}{path}`"
        for position, tree in enumerate(in_tree.children())
        for path in _paths(tree)
    ]


def _paths(tree: PyTreeDef) -> list[str]:
    paths = jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))
    return [jax.tree_util.keystr(path) for path, _ in paths]


def find_layout(
    interface: Interface,
    options: Options,
    with_statics: PyTreeDef,
    avals: Sequence[ShapedArray],
    omitted: tuple[int, ...],
    statics: Mapping[Any, Any],
) -> Layout:
    keys = dict.fromkeys(key for key in statics if isinstance(key, int))
    named = {name: value for name, value in statics.items() if name not in keys}
    arguments = with_statics.unflatten(avals)
    in_tree = jax.tree.structure(with_static_leaves(arguments, keys)) if keys else with_statics
    labels = input_labels(interface, in_tree)
    sizes = Sizes()
    batches: list[Shape] = [()] * len(avals)
    if options.signature:
        counts = [tree.num_leaves for tree in in_tree.children()]
        for i in reversed(range(len(counts))):  # The signature may leave these out.
            is_last_omitted = i in omitted and i == len(counts) - 1
            is_spare = is_last_omitted or isinstance(arguments[i], StaticLeaf)
            if is_spare and len(counts) > len(options.signature.inputs):
                del counts[i]
        cores = spread(options.signature.inputs, counts)
        batches = list(map(sizes.match, labels, [aval.shape for aval in avals], cores))
    inputs = tuple(map(_input_spec, avals, batches, labels))

    shaped_as = None
    if options.infer is not None:
        tree = with_statics.unflatten(jax.ShapeDtypeStruct(s.shape, s.dtype) for s in inputs)
        structs = list(with_static_leaves(tree, statics) if keys else tree)
        for position in omitted:
            structs[position] = interface.inputs[position].default
        results = call_infer(options.infer, structs, named)
    elif options.signature:
        shapes = [sizes.resolve(core, statics) for core in options.signature.results]
        results = _with_dtypes(shapes, options, avals)
    else:
        shaped_as = next((i for i, aval in enumerate(avals) if not is_key(aval.dtype)), None)
        if shaped_as is None:
            raise TypeError("no input gives the result a shape. Pass an array, or declare `infer`.")
        count = len(options.out_dtype) if isinstance(options.out_dtype, tuple) else 1
        results = _with_dtypes([avals[shaped_as].shape] * count, options, avals)

    leaves, out_tree = jax.tree.flatten(results)
    outputs = tuple(map(_output_spec, leaves, _paths(out_tree)))
    if options.signature and options.infer is not None:
        _check_inferred(outputs, options.signature.results, sizes)
    batch_rank = _batch_rank(batches, labels)
    return Layout(
        in_tree,
        inputs,
        out_tree,
        outputs,
        batch_rank,
        shaped_as,
        omitted,
        tuple(named),
        with_statics,
    )


def _input_spec(aval: ShapedArray, batch: Shape, label: str) -> Spec:
    if is_key(aval.dtype):
        aval = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
    return Spec(aval.shape[len(batch) :], aval.dtype, label)


def _output_spec(struct: Any, path: str) -> Spec:
    if not (hasattr(struct, "shape") and hasattr(struct, "dtype")):
        raise _not_structs(struct)
    shape = tuple(map(operator.index, struct.shape))
    if any(size < 0 for size in shape):
        raise ValueError(f"`infer` returned the shape {shape}. Sizes must be at least 0.")
    label = f"result{path}" if path else "the result"
    return Spec(shape, jax.dtypes.canonicalize_dtype(struct.dtype), label)


def _batch_rank(batches: Sequence[Shape], labels: Sequence[str]) -> int:
    try:
        return len(jnp.broadcast_shapes(*batches))
    except ValueError:
        found = ", ".join(f"{label} {batch}" for label, batch in zip(labels, batches, strict=True))
        raise ValueError(
            f"the axes before the core dimensions do not broadcast: {found}. "
            "Give them equal sizes, or size 1."
        ) from None


def _with_dtypes(shapes: Sequence[Shape], options: Options, avals: Sequence[ShapedArray]) -> Any:
    declared = options.out_dtype
    dtypes = declared if isinstance(declared, tuple) else (declared,) * len(shapes)
    structs = tuple(
        jax.ShapeDtypeStruct(shape, _promoted(avals) if dtype is None else dtype)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    )
    return structs if len(structs) > 1 or isinstance(declared, tuple) else structs[0]


def _promoted(avals: Sequence[ShapedArray]) -> np.dtype:
    data = [
        np.zeros((), aval.dtype).item() if aval.weak_type else aval.dtype  # A Python scalar yields.
        for aval in avals
        if not is_key(aval.dtype)
    ]
    # Strict promotion guards arithmetic; an index beside a float is none.
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*data or [float])


def call_infer(infer: Callable[..., Any], structs: Any, statics: Mapping[str, Any]) -> Any:
    parameters = parameters_of(infer)
    if not any(p.kind is Parameter.VAR_KEYWORD for p in parameters):
        statics = {p.name: statics[p.name] for p in parameters if p.name in statics}
    results = infer(*structs, **statics)
    if not jax.tree.leaves(results):
        raise _not_structs(results)
    return results


def _not_structs(returned: Any) -> TypeError:
    return TypeError(
        f"`infer` returned {returned!r}. Return jax.ShapeDtypeStruct(shape, dtype) for each result."
    )


def _check_inferred(outputs: Sequence[Spec], cores: Sequence[Any], sizes: Sizes) -> None:
    if [len(spec.shape) for spec in outputs] != [len(core) for core in cores]:
        raise ValueError(
            f"`infer` returned the shapes {[spec.shape for spec in outputs]}, unlike the "
            "signature's results. Return their core shapes, without batch axes."
        )
    for spec, core in zip(outputs, cores, strict=True):
        sizes.match(f"{spec.label} from `infer`", spec.shape, core)
