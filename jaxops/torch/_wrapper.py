"""PyTorch code as a function of JAX arrays: what is settled once for each kind of call."""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxops import custom_op
from jaxops._core.dtypes import is_key
from jaxops._extension import call_infer, naming, on_host, one_key
from jaxops.torch._arguments import Arguments
from jaxops.torch._call import Arrays, Call
from jaxops.torch._kernel import Code, Findings, Result, ResultChangedError
from jaxops.torch._primitive import bind
from jaxops.torch._random import needs_key
from jaxops.torch._target import Target
from jaxops.torch._tensors import NUMPY_DTYPES, TORCH_DTYPES, to_array
from jaxops.torch._trial import Structs, Trial, Values, try_out

_MOST_PLANS = 256
_SEED = jax.ShapeDtypeStruct((), np.uint32)


class _Plan(NamedTuple):
    call: Call
    missing_axes: Sequence[int] = ()
    """How many leading axes each operand lacks of those that a signature broadcasts."""


class Wrapper:
    """Calls a target with its weights, arguments and key."""

    def __init__(self, target: Target, examples: Any, options: Mapping[str, Any]) -> None:
        self._target, self._examples = target, examples
        self._options = dict(options)
        self._infer, self._signature = (self._options.pop(k, None) for k in ("infer", "signature"))
        self._plans: dict[Hashable, _Plan] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plans": {}, "_options": {**self._options, "executor": None}}

    def __call__(
        self, weights: Arrays, inputs: Sequence[Any], keywords: Mapping[str, Any], key: Any
    ) -> Any:
        try:
            seeds = [] if key is None else [self._seed(key)]
            arguments, arrays = Arguments.split(inputs, keywords)
            operands = [*seeds, *weights, *arrays]
            kind = (arguments, tuple(map(jax.typeof, operands)), jax.enable_x64.value)
        except (TypeError, ValueError):
            with naming(self._target.name):
                raise
        if (plan := self._plans.get(kind)) is not None:
            try:
                return _run(plan, operands)
            except ResultChangedError:  # Outside jit, the shapes can follow the values.
                pass
        plan = self._plan(arguments, operands, has_seed=bool(seeds))
        if not arguments.objects:  # An object may change, and a plan would keep it alive.
            for oldest in list(self._plans)[: -_MOST_PLANS + 1]:
                self._plans.pop(oldest, None)
            self._plans[kind] = plan
        return _run(plan, operands)

    def _seed(self, key: Any) -> jax.Array:
        try:
            key = one_key(key)
        except TypeError as error:
            hint = "If the PyTorch code has a `key` argument of its own, pass that by position."
            raise TypeError(f"{error} {hint}") from None
        if self._options.get("vectorized"):
            raise TypeError(
                "a vectorized call cannot seed each element of its batch. "
                "Remove vectorized=True, or pass the random numbers as an input."
            )
        return _seed_of(key)

    def _plan(self, arguments: Arguments, operands: Arrays, has_seed: bool) -> _Plan:
        with naming(self._target.name):
            structs = list(map(_struct, operands[has_seed:]))
        code = functools.partial(self._code, arguments, operands[has_seed:], has_seed)
        if self._signature is None:
            with naming(self._target.name):
                return _Plan(Call(code(structs), 0, self._options))
        kernel = self._with_core_shapes(arguments, structs, code)
        pairs = zip(operands, kernel.inputs, strict=True)
        ranks = [jnp.ndim(x) - len(core.shape) for x, core in pairs]
        return _Plan(Call(kernel, max(ranks), self._options), [max(ranks) - r for r in ranks])

    def _with_core_shapes(
        self, arguments: Arguments, structs: Structs, code: Callable[[Structs], Code]
    ) -> Code:
        """Have the bridge match the signature against the arrays, and against the results."""
        positions = [path[1].idx if path[0].idx == 0 else -1 for path in arguments.paths()]
        entries, arrow, results = self._signature.replace(" ", "").partition("->")
        cores = [f"({core.strip('(,')})" for core in entries.split(")")[:-1]]
        count = len(arguments.tree.children()[0].children())
        # An argument with no array, such as an axis, may have an entry or not.
        described = range(count) if count == len(cores) else sorted(set(positions))
        if -1 in positions or len(described) != len(cores):
            raise TypeError(
                f"{self._target.name}: the signature {self._signature!r} describes {len(cores)} "
                "inputs. Pass that many by position, and no array by keyword."
            )
        kernels = []

        def infer(*inputs: jax.ShapeDtypeStruct) -> Any:
            kernels.append(code(inputs))
            return [jax.ShapeDtypeStruct(r.shape, r.dtype) for r in kernels[-1].results]

        signature = ",".join(cores[described.index(p)] for p in positions) + arrow + results
        jax.eval_shape(declare_only(self._target.name, signature=signature, infer=infer), *structs)
        return kernels[-1]

    def _code(
        self, arguments: Arguments, operands: Arrays, has_seed: bool, structs: Structs
    ) -> Code:
        casts = self._casts([struct.dtype for struct in structs])
        if self._infer is None:
            trial = self._trial(arguments, operands, structs, casts)
        else:
            inputs, keywords = arguments.join(structs[len(self._target.weights) :])
            output = call_infer(self._infer, inputs, {**keywords, **self._target.infer_keywords})
            leaves, tree = jax.tree.flatten(self._target.with_state(output, structs))
            trial = Trial(list(map(_declared, leaves)), tree, None, Findings())
        if trial.draw and not has_seed:
            raise ValueError(needs_key(trial.draw))
        canonical = jax.dtypes.canonicalize_dtype
        return Code(
            self._target,
            arguments,
            inputs=[*[_SEED] * has_seed, *structs],
            casts=[*[(0, np.dtype(np.int64))] * has_seed, *((i + has_seed, d) for i, d in casts)],
            has_seed=has_seed,
            results=[Result(s.shape, canonical(s.dtype)) for s in trial.results],
            out_tree=trial.tree,
            is_declared=self._infer is not None,
            findings=trial.findings,
            is_vectorized=self._options.get("vectorized", False),
        )

    def _casts(self, dtypes: Sequence[np.dtype]) -> list[tuple[int, np.dtype]]:
        """Which arrays are 32 bits wide only because x64 is off, and what they stand for."""
        own = [NUMPY_DTYPES[tensor.dtype] for tensor in self._target.weights]
        wide = [*own, *(self._target.input_casts.get(d, d) for d in dtypes[len(own) :])]
        return [
            (i, meant)
            for i, (dtype, meant) in enumerate(zip(dtypes, wide, strict=True))
            if dtype != meant and dtype == jax.dtypes.canonicalize_dtype(meant)
        ]

    def _trial(
        self, arguments: Arguments, operands: Arrays, structs: Structs, casts: Sequence[Any]
    ) -> Trial:
        host_dtype = self._options.get("host_dtype")
        dtypes = [on_host(struct.dtype, host_dtype) for struct in structs]
        # A result in the host's dtype goes back to that of the widest input which it stood for.
        by_width = sorted((struct.dtype for struct in structs), key=lambda dtype: dtype.itemsize)
        narrowed = {on_host(dtype, host_dtype): dtype for dtype in by_width}
        for i, dtype in casts:
            dtypes[i] = dtype
        seen = [jax.ShapeDtypeStruct(s.shape, d) for s, d in zip(structs, dtypes, strict=True)]
        values = functools.partial(self._values, arguments, operands)
        nan_on = self._options.get("nan_on") or ()
        try:
            trial = try_out(self._target, arguments, seen, values)
        except nan_on as error:
            error.add_note(
                "`nan_on` needs the result's shapes, and the trial run that finds them failed. "
                "Pass `example_inputs` on which the code succeeds, or declare them with `infer`."
            )
            raise
        results = [s.update(dtype=narrowed.get(s.dtype, s.dtype)) for s in trial.results]
        return trial._replace(results=results)

    def _values(self, arguments: Arguments, operands: Arrays) -> list[Values]:
        """The operands' own numbers where they are at hand; then the module's and the examples'."""
        examples = dict(jax.tree.leaves_with_path(self._examples))
        given = [*self._target.weights, *map(examples.get, arguments.paths())]
        fallbacks, own = list(map(_numbers, given)), list(map(_numbers, operands))
        if all(value is None for value in own):
            return [fallbacks]
        return [[b if a is None else a for a, b in zip(own, fallbacks, strict=True)], fallbacks]


def _numbers(value: Any) -> np.ndarray | None:
    if isinstance(value, jax.core.Tracer):
        value = value.to_concrete_value()
    if isinstance(value, torch.Tensor):
        return to_array(value)
    return None if value is None else np.asarray(value)


def declare_only(name: str, **options: Any) -> Callable[..., Any]:
    """An op that never runs, through which the bridge checks options and shapes."""

    def forward(*inputs: Any) -> None: ...

    forward.__name__ = name
    return custom_op(forward, **options)


def _run(plan: _Plan, operands: Arrays) -> Any:
    if any(plan.missing_axes):
        pairs = zip(operands, plan.missing_axes, strict=True)
        operands = [jnp.expand_dims(x, range(count)) for x, count in pairs]
    return plan.call.kernel.code.out_tree.unflatten(bind(plan.call, operands))


def _declared(leaf: Any) -> jax.ShapeDtypeStruct:
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        raise TypeError(
            f"`infer` returned {leaf!r}. Return jax.ShapeDtypeStruct(shape, dtype) for each result."
        )
    return jax.ShapeDtypeStruct(tuple(map(operator.index, leaf.shape)), leaf.dtype)


def _struct(operand: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(operand)
    if aval.dtype not in TORCH_DTYPES:
        remedy = "Pass it as `key=`." if is_key(aval.dtype) else "Convert it with `astype`."
        raise TypeError(f"an input has dtype {aval.dtype}, which PyTorch lacks. {remedy}")
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


@jax.jit
def _seed_of(key: jax.Array) -> jax.Array:
    return jax.random.bits(key, (), np.uint32)  # PyTorch's generator reads 32 bits of a seed.
