"""Checks for differentiable functions, custom ops or not."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._bridge.derivatives import MissingRuleError
from jaxops._linear import replaced

try:
    import chex
except ImportError as error:
    raise ImportError("jaxops.testing needs chex. Install it with: pip install chex") from error

__all__ = ["check_op"]

_ELEMENTS = 24
"""How many elements of each input are differenced one at a time."""
_STEPS = 10


def check_op(op: Callable[..., Any], /, *args: Any, **params: Any) -> None:
    """Check `op(*args, **params)`, and raise an `AssertionError` that says what is wrong.

    The checks are repeatability, eager against jit, vmap against a loop, the gradient against
    finite differences, and forward mode where there is one. Every floating array in `args` is
    differentiated. Choose a point away from kinks, and small arrays: of each, 24 elements are
    differenced one by one, and the rest together.
    """
    paths, tree = jax.tree.flatten_with_path(args)
    leaves = [jnp.asarray(leaf) for _, leaf in paths]
    smooth = [i for i, leaf in enumerate(leaves) if _is_smooth(leaf)]

    def flat(*values: Any) -> list[jax.Array]:
        return jax.tree.leaves(
            op(*jax.tree.unflatten(tree, replaced(leaves, smooth, values)), **params)
        )

    labels = [f"input {paths[i][0][0].idx}{jax.tree_util.keystr(paths[i][0][1:])}" for i in smooth]
    _Checker(flat, [leaves[i] for i in smooth], labels).run()


class _Checker:
    def __init__(self, fn: Callable[..., Any], inputs: list[Any], labels: list[str]) -> None:
        self.fn, self.inputs, self.labels = fn, inputs, labels
        self.rng = np.random.default_rng(0)
        self.outputs = fn(*inputs)
        self.results = [f"result {i}" for i in range(len(self.outputs))]
        self.gradient_labels = [f"the gradient of {label}" for label in labels]
        self.smooth = [i for i, y in enumerate(self.outputs) if _is_smooth(y)]
        arrays = [*inputs, *(self.outputs[i] for i in self.smooth)]
        self.eps = max([float(jnp.finfo(x.dtype).eps) for x in arrays], default=0.0)

    def run(self) -> None:
        for _ in range(2):
            self.compare("repeatability", self.results, self.fn(*self.inputs), self.outputs)
        compiled = jax.jit(self.fn)
        self.compare("eager against jit", self.results, compiled(*self.inputs), self.outputs)
        if not self.inputs:
            return
        self.check_vmap(compiled, self.results)
        if not self.smooth:
            return
        self.cotangents = [self.random_like(self.outputs[i]) for i in self.smooth]
        gradients, compiled = self.gradients(*self.inputs), jax.jit(self.gradients)
        self.check_differences(gradients)
        self.compare("repeatability", self.gradient_labels, self.gradients(*self.inputs), gradients)
        self.compare("eager against jit", self.gradient_labels, compiled(*self.inputs), gradients)
        self.check_vmap(compiled, self.gradient_labels)
        self.check_forward_mode(gradients)

    def smooth_outputs(self, *inputs: Any) -> list[jax.Array]:
        outputs = self.fn(*inputs)
        return [outputs[i] for i in self.smooth]

    def gradients(self, *inputs: Any) -> Sequence[jax.Array]:
        return jax.vjp(self.smooth_outputs, *inputs)[1](self.cotangents)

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
            a, e = (_wide(a), _wide(e)) if _is_smooth(e) else (np.asarray(a), np.asarray(e))
            size = np.abs(_wide(e))
            _assert_near(
                check, label, a, e, tolerance * np.max(size, initial=0, where=np.isfinite(size))
            )

    def check_vmap(self, fn: Callable[..., Any], labels: Sequence[str]) -> None:
        # Scaling a whole array keeps its signs, symmetry and definiteness: what a domain needs.
        scales = (1, 0.95, 0.89)
        rows = [[np.asarray(_wide(x) * s, x.dtype) for x in self.inputs] for s in scales]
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
            actual, expected = np.zeros(x.shape, _wide(x).dtype), _wide(gradients[i])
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
                        (_wide(c) * _wide(t)).ravel() / -2
                        for c, t in zip(self.cotangents, tangents, strict=True)
                    ]
                )
                allowed = min(200 * self.eps, 0.05) * (np.abs(terms).sum() + np.abs(expected).max())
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
                found.append((index, np.zeros(x.shape, _wide(x).dtype)))
                found[-1][1][index] = unit
        return found + ([(None, _wide(self.random_like(x)))] if x.size > _ELEMENTS else [])

    def check_differences(self, gradients: Sequence[Any]) -> None:
        check = "gradient against finite differences"
        for i, (x, label) in enumerate(zip(self.inputs, self.gradient_labels, strict=True)):
            gradient = _wide(gradients[i])
            estimate, slack = np.zeros_like(gradient), np.full(x.shape, np.inf)
            # What rounding alone may do to a right gradient: far less than the faults to be caught.
            rounding = min(max(1e-6, 1000 * self.eps), 8 * self.eps**0.5, 0.05)
            floor = rounding * np.max(np.abs(gradient), initial=0, where=np.isfinite(gradient))
            for index, direction in self.directions(x):
                slope, doubt = self.slope(i, direction)
                if index is None:
                    allowed = doubt + rounding * np.linalg.norm(gradient) * 4
                    _assert_near(
                        check,
                        f"{label} along a random direction",
                        (gradient * direction).sum().real,
                        slope,
                        allowed,
                    )
                else:
                    estimate[index] += slope * direction[index].conjugate()
                    slack[index] = floor + doubt + (slack[index] if direction[index] == 1j else 0)
            _assert_near(check, label, gradient, estimate, slack)

    @functools.cached_property
    def evaluate(self) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
        """The outputs at float64 inputs, computed as precisely as the function allows."""
        compiled = jax.jit(self.smooth_outputs)

        def in_float64(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
            with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
                return [np.asarray(y) for y in compiled(*inputs)]

        def as_given(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
            narrow = [
                np.asarray(x, like.dtype) for x, like in zip(inputs, self.inputs, strict=True)
            ]
            return [np.asarray(y) for y in compiled(*narrow)]

        try:
            outputs = in_float64([_wide(x) for x in self.inputs])
            narrowed = [
                y.astype(self.outputs[i].dtype) for i, y in zip(self.smooth, outputs, strict=True)
            ]
            self.compare(
                "float64",
                self.results[: len(narrowed)],
                narrowed,
                self.smooth_outputs(*self.inputs),
            )
        except Exception:  # Code may insist on its dtype, or be another function in another one.
            return as_given
        return in_float64

    def slope(self, position: int, direction: np.ndarray) -> tuple[float, float]:
        """The derivative of the cotangent-weighted outputs along `direction`, and its uncertainty.

        Central differences at falling steps are extrapolated in pairs. Large steps suffer from
        curvature and small ones from rounding, so the best is where neighbours agree the most.
        """
        inputs = [_wide(x) for x in self.inputs]
        x = inputs[position]
        size = float(np.abs(x[direction != 0]).max())

        def difference(step: float) -> tuple[float, float]:
            ends = [
                self.evaluate(replaced(inputs, [position], [x + s * direction]))
                for s in (step, -step)
            ]
            change = noise = 0.0
            for cotangent, high, low in zip(self.cotangents, *ends, strict=True):
                moved = _wide(cotangent) * (_wide(high) - _wide(low))
                change += moved.sum().real
                noise += float(jnp.finfo(high.dtype).eps) * np.linalg.norm(_wide(high)[moved != 0])
            return change / (2 * step), (noise if change else np.inf) / (2 * step)

        steps = [max(size, 0.5) * 0.11 / 3**k for k in range(_STEPS)]
        if 0 < size < 0.01:
            steps += [size * 0.11 / 3**k for k in range(_STEPS) if size * 0.11 / 3**k < steps[-1]]
        with np.errstate(all="ignore"):
            slopes, noises = np.array([difference(step) for step in steps]).T
            if (
                not slopes[np.isfinite(slopes)][-4:].any()
                and np.isinf(noises[-_STEPS // 2 :]).all()
            ):
                flat_from = np.flatnonzero(slopes != 0)
                if not flat_from.size or flat_from[-1] < 3 or self.eps < 1e-10:
                    return 0.0, 0.0
            extrapolated = slopes[1:] + np.diff(slopes) / 8
            gaps = np.abs(np.diff(extrapolated))
            doubts = np.nan_to_num(
                np.maximum(gaps[:-1], gaps[1:]) + noises[2:-1], nan=np.inf, posinf=np.inf
            )
        best = int(np.argmin(doubts))
        return extrapolated[best + 1], 2 * doubts[best]


def _is_smooth(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _wide(x: Any) -> np.ndarray:
    return np.asarray(x).astype(complex if jnp.iscomplexobj(x) else float)


def _assert_near(check: str, label: str, actual: Any, expected: Any, allowed: Any) -> None:
    actual, expected = np.asarray(actual), np.asarray(expected)
    same = (
        (actual == expected) | ((actual != actual) & (expected != expected)) | np.isposinf(allowed)
    )
    with np.errstate(invalid="ignore"):
        error = np.nan_to_num(np.abs(_wide(actual) - _wide(expected)), nan=np.inf)
    wrong = ~same & ((error > allowed) | (np.asarray(allowed) == 0))
    if wrong.any():
        worst = np.unravel_index(np.argmax(np.where(wrong, error, -1)), wrong.shape)
        raise AssertionError(
            f"check_op: {check} failed for {label}. The worst element is at "
            f"{tuple(map(int, worst))}: {actual[worst]}, where {expected[worst]} was expected."
        )
