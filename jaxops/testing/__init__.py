"""Checks for differentiable functions, custom ops or not."""

import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import CustomOp
from jaxops._core.dtypes import in_double, is_key
from jaxops._core.linear import replaced
from jaxops._extension import MissingRuleError
from jaxops.testing._declarations import check_declarations
from jaxops.testing._differences import Differences

try:
    import chex
except ImportError as error:
    raise ImportError("jaxops.testing needs chex. Install it with: pip install chex") from error

__all__ = ["check_op"]

_ELEMENTS = 24
"""How many elements of each input are differenced one at a time."""
_NO_SECOND_ORDER = re.compile("NotImplementedError|not support JVP|does not work for lax.while")
"""What JAX and PyTorch say of code that has no second derivative."""
_DATA = np.ndarray | np.generic | float | complex
"""A Python integer may be an axis, so it stays as it is."""


def check_op(op: Callable[..., Any], /, *args: Any, **params: Any) -> None:
    """Check `op(*args, **params)`, and raise an `AssertionError` that says what is wrong.

    The checks are repeatability, eager against jit, vmap against a loop, the gradient against
    finite differences, and forward mode and second derivatives where there are any. For a custom
    op, a `def_implicit` residual must be zero at the solution, and what is `linear` must be so.

    Every floating array in `args` is differentiated. Choose a point away from kinks, and small
    arrays: of each, 24 elements are differenced one by one, and the rest together.
    """
    paths, tree = jax.tree.flatten_with_path(args)
    leaves = [jnp.asarray(x) if isinstance(x, _DATA) else x for _, x in paths]
    arrays = [i for i, x in enumerate(leaves) if isinstance(x, jax.Array) and not is_key(x.dtype)]
    varied = [i for i in arrays if _is_smooth(leaves[i])] or arrays

    def flat(*values: Any) -> list[jax.Array]:
        results = op(*jax.tree.unflatten(tree, replaced(leaves, varied, values)), **params)
        results = map(jnp.asarray, jax.tree.leaves(results))
        return [jax.random.key_data(y) if is_key(y.dtype) else y for y in results]

    labels = [f"input {paths[i][0][0].idx}{jax.tree_util.keystr(paths[i][0][1:])}" for i in varied]
    if isinstance(op, types.MethodType) and isinstance(op.__func__, CustomOp):
        check_declarations(op.__func__, (op.__self__, *args), params)
    elif isinstance(op, CustomOp):
        check_declarations(op, args, params)
    _Checker(flat, [leaves[i] for i in varied], labels).run()


class _Checker:
    def __init__(self, fn: Callable[..., Any], inputs: list[Any], labels: list[str]) -> None:
        self.fn, self.inputs, self.labels = fn, inputs, labels
        self.rng = np.random.default_rng(0)
        self.outputs = fn(*inputs)
        self.results = [f"result {i}" for i in range(len(self.outputs))]
        self.gradient_labels = [f"the gradient of {label}" for label in labels]
        self.floors: dict[str, float] = {}
        """For each gradient's label, the error that rounding excuses where it is near zero."""
        self.smooth = [i for i, y in enumerate(self.outputs) if _is_smooth(y)]
        arrays = list(filter(_is_smooth, [*inputs, *self.outputs]))
        self.eps = max([float(jnp.finfo(x.dtype).eps) for x in arrays], default=0.0)

    def run(self) -> None:
        for _ in range(2):
            self.compare("repeatability", self.results, self.fn(*self.inputs), self.outputs)
        compiled = jax.jit(self.fn)
        self.compare("eager against jit", self.results, compiled(*self.inputs), self.outputs)
        if not self.inputs:
            return
        self.check_vmap(compiled, self.results)
        if not self.smooth or not _is_smooth(self.inputs[0]):
            return
        results = [self.outputs[i] for i in self.smooth]
        self.cotangents = [
            np.where(np.isfinite(y), self.random_like(y), np.zeros_like(y)) for y in results
        ]
        gradients, compiled = self.gradients(*self.inputs), jax.jit(self.gradients)
        noise = self.noise(compiled, gradients)
        self.floors = dict(zip(self.gradient_labels, noise, strict=True))
        differences = Differences(self.smooth_outputs, self.inputs, self.cotangents, self.eps)
        self.check_differences("gradient", differences, self.gradient_labels, gradients)
        self.compare("repeatability", self.gradient_labels, self.gradients(*self.inputs), gradients)
        self.compare("eager against jit", self.gradient_labels, compiled(*self.inputs), gradients)
        self.check_vmap(compiled, self.gradient_labels)
        self.check_forward_mode(gradients)
        self.check_second_order(gradients)

    def check_second_order(self, gradients: Sequence[Any]) -> None:
        """The gradient, which is known good, is a function too: check that one's gradient."""
        weights = [
            np.where(np.isfinite(g), self.random_like(g), np.zeros_like(g)) for g in gradients
        ]
        try:
            seconds = jax.jit(lambda *xs: jax.vjp(self.gradients, *xs)[1](tuple(weights)))(
                *self.inputs
            )
            jax.block_until_ready(seconds)
        except Exception as error:
            if isinstance(error, MissingRuleError) or _NO_SECOND_ORDER.search(repr(error)):
                return
            raise
        labels = [f"the second derivative in {label}" for label in self.labels]
        floor = max(
            *self.floors.values(), 200 * self.eps * max(map(_largest, map(in_double, gradients)))
        )
        self.floors |= dict.fromkeys(labels, floor)
        differences = Differences(self.gradients, self.inputs, weights, self.eps)
        self.check_differences("second derivative", differences, labels, seconds)

    def smooth_outputs(self, *inputs: Any) -> list[jax.Array]:
        outputs = self.fn(*inputs)
        return [outputs[i] for i in self.smooth]

    def gradients(self, *inputs: Any) -> Sequence[jax.Array]:
        outputs, pullback = jax.vjp(self.smooth_outputs, *inputs)
        pairs = zip(self.cotangents, outputs, strict=True)  # Differences may be taken in float64.
        return pullback([cotangent.astype(y.dtype) for cotangent, y in pairs])

    def noise(self, compiled: Callable[..., Any], gradients: Sequence[Any]) -> list[float]:
        """How far rounding may move each gradient, seen by nudging the inputs' last bits."""
        moves = [0.0] * len(gradients)
        for nudge in (-2, -1, 2, 3):
            moved = compiled(*[_scaled(x, 1 + nudge * self.eps) for x in self.inputs])
            gaps = [
                np.abs(in_double(a) - in_double(b)) for a, b in zip(moved, gradients, strict=True)
            ]
            moves = list(map(max, moves, map(_largest, gaps)))
        return [4 * move for move in moves]

    def random_like(self, x: Any) -> np.ndarray:
        """Uneven numbers, none near zero, so that every element counts."""
        parts = self.rng.uniform(0.5, 1.5, (2, *x.shape)) * self.rng.choice([-1, 1], (2, *x.shape))
        return np.asarray(parts[0] + 1j * parts[1] if jnp.iscomplexobj(x) else parts[0], x.dtype)

    def compare(self, check: str, labels: Sequence[str], actual: Any, expected: Any) -> None:
        try:
            chex.assert_trees_all_equal_shapes_and_dtypes(list(actual), list(expected))
        except AssertionError as error:
            raise AssertionError(f"check_op: {check} failed: {error}") from None
        for label, a, e in zip(labels, actual, expected, strict=True):
            tolerance = min(200 * self.eps, 0.05) if _is_smooth(e) else 0.0
            a, e = (in_double(a), in_double(e)) if _is_smooth(e) else (np.asarray(a), np.asarray(e))
            allowed = tolerance * _largest(in_double(e)) + self.floors.get(label, 0)
            _assert_near(check, label, a, e, allowed)

    def check_vmap(self, fn: Callable[..., Any], labels: Sequence[str]) -> None:
        # Scaling a whole array keeps its signs, symmetry and definiteness: what a domain needs.
        rows = [
            [_scaled(x, scale) if _is_smooth(x) else np.roll(x, shift) for x in self.inputs]
            for shift, scale in enumerate((1, 0.95, 0.89))
        ]
        count = len(self.inputs)
        for mapped in dict.fromkeys([tuple(range(count)), (0,), (count - 1,)]):
            calls = [replaced(self.inputs, mapped, [row[i] for i in mapped]) for row in rows]
            batch = replaced(
                self.inputs, mapped, [np.stack([row[i] for row in rows]) for i in mapped]
            )
            axes = [0 if i in mapped else None for i in range(count)]
            loop = [np.stack(column) for column in zip(*(fn(*call) for call in calls), strict=True)]
            check = f"vmap over {', '.join(self.labels[i] for i in mapped)} against a loop"
            try:
                batched = jax.jit(jax.vmap(fn, axes))(*batch)
                jax.block_until_ready(batched)
            except jax.errors.JaxRuntimeError as error:
                raise AssertionError(f"check_op: {check} failed: {error}") from None
            self.compare(check, labels, batched, loop)

    def check_forward_mode(self, gradients: Sequence[Any]) -> None:
        """The tangent map must be the transpose of the gradient, which is already known good."""
        for i, (x, label) in enumerate(zip(self.inputs, self.labels, strict=True)):

            def in_one(x: Any, i: int = i) -> list[jax.Array]:
                return self.smooth_outputs(*replaced(self.inputs, [i], [x]))

            push = jax.jit(lambda t, x=x: jax.jvp(in_one, (x,), (t,))[1])
            actual, expected = np.zeros(x.shape, in_double(x).dtype), in_double(gradients[i])
            slack = np.full(x.shape, np.inf)
            for index, direction in self.directions(x):
                try:
                    # Not the direction itself, on which `abs`, say, would pass for linear.
                    tangents = push(np.asarray(-2 * direction, x.dtype))
                except TypeError as error:
                    if isinstance(error, MissingRuleError) or "custom_vjp" in str(error):
                        break
                    raise
                terms = np.concatenate(
                    [
                        (in_double(c) * in_double(t)).ravel() / -2
                        for c, t in zip(self.cotangents, tangents, strict=True)
                    ]
                )
                allowed = min(200 * self.eps, 0.05) * (np.abs(terms).sum() + np.abs(expected).max())
                allowed += self.floors[self.gradient_labels[i]] * np.abs(direction).sum()
                if index is None:
                    wanted = (expected * direction).sum().real
                    _assert_near(
                        "forward mode",
                        f"a tangent of all {label}",
                        terms.sum().real,
                        wanted,
                        allowed,
                    )
                else:
                    actual[index] += terms.sum().real * direction[index].conjugate()
                    slack[index] = 2 * allowed
            _assert_near("forward mode", f"the derivative in {label}", actual, expected, slack)

    def directions(self, x: Any) -> list[tuple[Any, np.ndarray]]:
        """Unit steps in some of the elements, each with its index, and then a step in all."""
        found: list[tuple[Any, np.ndarray]] = []
        for flat in self.rng.permutation(x.size)[:_ELEMENTS]:
            index = np.unravel_index(flat, x.shape)
            for unit in (1, 1j) if jnp.iscomplexobj(x) else (1,):
                found.append((index, np.zeros(x.shape, in_double(x).dtype)))
                found[-1][1][index] = unit
        return found + ([(None, in_double(self.random_like(x)))] if x.size > _ELEMENTS else [])

    def check_differences(
        self, what: str, differences: Differences, labels: Sequence[str], gradients: Sequence[Any]
    ) -> None:
        check = f"{what} against finite differences"
        # What rounding alone may do to a right gradient: far less than the faults to be caught.
        rounding = min(max(1e-6, 1000 * self.eps), 8 * self.eps**0.5, 0.05)
        for i, (x, label) in enumerate(zip(self.inputs, labels, strict=True)):
            gradient = in_double(gradients[i])
            estimate, slack = np.zeros_like(gradient), np.full(x.shape, np.inf)
            shared = rounding * _largest(gradient) / 32 + self.floors[label]
            for index, direction in self.directions(x):
                direction = np.where(np.isfinite(in_double(x)), direction, 0)  # As in a mask.
                if not direction.any():
                    continue
                slope, doubt = differences.slope(i, direction)
                if np.isnan(slope):
                    raise AssertionError(
                        f"check_op: {check} failed for {label}: the function is not finite on both "
                        f"sides of element {tuple(map(int, index or ()))}. Choose another point."
                    )
                if index is None:
                    allowed = doubt + 4 * rounding * np.linalg.norm(gradient) + shared * x.size**0.5
                    along = f"{label} along a random direction"
                    _assert_near(check, along, (gradient * direction).sum().real, slope, allowed)
                else:
                    estimate[index] += slope * direction[index].conjugate()
                    earlier = slack[index] if direction[index] == 1j else 0
                    slack[index] = earlier + shared + doubt + rounding * abs(slope)
            _assert_near(check, label, gradient, estimate, slack)


def _scaled(x: Any, scale: float) -> np.ndarray:
    return np.asarray(in_double(x) * scale, x.dtype)


def _largest(x: np.ndarray) -> float:
    return float(np.max(np.abs(x), initial=0, where=np.isfinite(x)))


def _is_smooth(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _assert_near(check: str, label: str, actual: Any, expected: Any, allowed: Any) -> None:
    actual, expected = np.asarray(actual), np.asarray(expected)
    same = (
        (actual == expected) | ((actual != actual) & (expected != expected)) | np.isposinf(allowed)
    )
    with np.errstate(invalid="ignore"):
        error = np.nan_to_num(np.abs(in_double(actual) - in_double(expected)), nan=np.inf)
    wrong = ~same & ((error > allowed) | (np.asarray(allowed) == 0))
    if wrong.any():
        worst = np.unravel_index(np.argmax(np.where(wrong, error, -1)), wrong.shape)
        raise AssertionError(
            f"check_op: {check} failed for {label}. The worst element is at "
            f"{tuple(map(int, worst))}: {actual[worst]}, where {expected[worst]} was expected."
        )
