"""`custom_op`, and the op that it returns."""

import functools
import math
import numbers
import types
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, Literal, overload

from jaxops._bridge.declare import pickling
from jaxops._bridge.declare.calls import Calls
from jaxops._bridge.declare.definition import Definition, JacobianDefinition, naming
from jaxops._bridge.declare.options import Options, parse_dtype
from jaxops._bridge.declare.parameters import FROM_FORWARD
from jaxops._bridge.declare.signature import Signature
from jaxops._bridge.trace import autodiff, recomputation  # noqa: F401  (they register rules)
from jaxops._bridge.trace.derivatives.host_rules import Backward, Tangent
from jaxops._bridge.trace.derivatives.implicit import Implicit, Solve
from jaxops._bridge.trace.derivatives.jacobian import Jacobian, JacobianRule
from jaxops._bridge.trace.derivatives.numeric import Numeric
from jaxops._bridge.trace.derivatives.traced import Traced


class _InstanceSignature:
    """Gives `inspect` an op's signature, and leaves that of the class alone."""

    def __get__(self, op: Any, owner: Any = None) -> Any:
        return op and op._definition.interface.signature


class CustomOp:
    """Host code as a JAX operation. Made by `custom_op`, and called as the function was."""

    def __init__(self, definition: Definition, named_after: Callable[..., Any]) -> None:
        functools.update_wrapper(self, named_after, updated=())
        self.__name__ = definition.name
        self._adopt(definition)

    def _adopt(self, definition: Definition) -> None:
        self._definition = definition
        pickling.install(self, definition)

    # While ops that refer to each other are unpickled, a definition may not be whole yet.
    @functools.cached_property
    def _calls(self) -> Calls:
        return Calls(self._definition)

    __signature__ = _InstanceSignature()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_bound = instance is not None and self._definition.interface.forward.is_method
        return types.MethodType(self, instance) if is_bound else self

    def __repr__(self) -> str:
        return f"<custom op {self.__name__}{self.__signature__}>"

    def __deepcopy__(self, memo: Any) -> "CustomOp":
        return self  # As for a function, so that a model that holds an op can be copied.

    def __reduce__(self) -> Any:
        make, arguments, contents = pickling.reduce(self, self._definition)
        names = {k: v for k, v in vars(self).items() if k in functools.WRAPPER_ASSIGNMENTS[:4]}
        return make, arguments, (contents, names)

    def __setstate__(self, state: Any) -> None:
        contents, names = state
        if "_definition" not in vars(self):  # One that was found by name is whole already.
            vars(self).update(names)
            self._adopt(contents())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Apply the op. Positional arguments are arrays or pytrees, and keywords are static."""
        return self._calls.apply(args, kwargs)

    @overload
    def def_backward[F: Callable[..., Any]](self, fn: F, /, *, traced: bool = False) -> F: ...
    @overload
    def def_backward[F: Callable[..., Any]](
        self, /, *, traced: bool = False
    ) -> Callable[[F], F]: ...
    def def_backward(self, fn: Any = None, /, *, traced: bool = False) -> Any:
        """Decorate the backward rule, which gives `grad` and `vjp`.

        Its first parameter is the result's cotangent, in JAX's convention. The others are picked
        by name, and only those are saved: forward's inputs and static parameters, `output`, `ctx`,
        `needs_grad` and `input_shapes`. It returns one gradient for each input, or `None` for one
        that is not needed.

        Args:
            traced: The rule is written in JAX, without `ctx`. It may call custom ops, and it also
                gives `jvp`, `hessian` and higher orders.
        """
        if fn is None:
            return functools.partial(self.def_backward, traced=traced)
        with naming(self.__name__):
            rule = self._definition.interface.rule(
                "backward", fn, "the result's cotangent", traced=traced
            )
        way, other = (Traced, Backward) if traced else (Backward, Traced)
        self._definition.set_derivative(way, rule, replacing=other)
        return fn

    def def_tangent[F: Callable[..., Any]](self, fn: F, /) -> F:
        """Decorate the tangent rule, which gives `jvp` and `jacfwd`.

        Its first parameter is the tuple of the inputs' tangents; the others are picked by name, as
        for `def_backward`. It returns the result's tangent.
        """
        with naming(self.__name__):
            rule = self._definition.interface.rule("tangent", fn, "the tuple of input tangents")
        self._definition.set_derivative(Tangent, rule)
        return fn

    def def_jacobian(self, fn: Callable[..., Any], /) -> "CustomOp":
        """Decorate the Jacobian rule, which gives both modes and runs once for a linearisation.

        Its parameters are all picked by name, as for `def_backward`. It returns what `jax.jacobian`
        would for one unbatched call: for each result, a block of shape `result.shape + input.shape`
        for each input, or `None` for one that is not needed.

        Returns:
            The Jacobian as an op of forward's inputs. Its own rules give the next order.
        """
        op = self._definition
        with naming(self.__name__):
            rule = op.interface.rule("Jacobian", fn, None)
        name = _name_of(fn) if _name_of(fn).strip("_").isidentifier() else f"{op.name}_jacobian"
        jacobian = JacobianDefinition(name, op, rule)
        op.set_derivative(Jacobian, JacobianRule(rule, jacobian))
        return CustomOp(jacobian, fn)

    def def_implicit[F: Callable[..., Any]](self, fn: F, /) -> F:
        """Decorate the equation that forward solves, which gives both modes, to every order.

        The rule is written in JAX. It takes the solution first, and then inputs and static
        parameters by name. It returns the residual, which is zero at the solution, and has its
        structure and size. The linear solves are dense, unless there is a `def_solve`.
        """
        interface = self._definition.interface
        with naming(self.__name__):
            rule = interface.rule("implicit", fn, "the solution", traced=True, offers=frozenset())
        self._definition.set_derivative(Implicit, rule)
        return fn

    def def_solve[F: Callable[..., Any]](self, fn: F, /) -> F:
        """Decorate the linear solve for `def_implicit`, which runs on the host.

        It takes a right-hand side first, and then by name `transpose` and whatever a backward rule
        may name. With `A` the residual's Jacobian in the solution, it returns `v` such that
        `A @ v == rhs` or, if `transpose`, `A.T @ v == rhs`.
        """
        interface, offers = self._definition.interface, FROM_FORWARD | {"transpose"}
        with naming(self.__name__):
            rule = interface.rule("solve", fn, "the right-hand side", offers=offers)
        self._definition.set_derivative(Solve, rule)
        return fn

    def def_numeric_gradient(self, step: float | None = None) -> "CustomOp":
        """Differentiate by finite differences, and return the op.

        Each differentiated number costs five forward calls where the function is smooth, so this
        suits a black box with few inputs. Set `host_dtype=np.float64` for accuracy.

        Args:
            step: An absolute step. By default one is found that suits the function and its noise.
        """
        if step is not None and not (isinstance(step, numbers.Real) and 0 < step < math.inf):
            with naming(self.__name__):
                raise ValueError(f"step={step!r} must be a positive number, or None to find one.")
        self._definition.set_derivative(Numeric, step and float(step))
        return self


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _name_of(fn: Any) -> str:
    if isinstance(fn, functools.partial) and not hasattr(fn, "__name__"):
        return _name_of(fn.func)
    return getattr(fn, "__name__", type(fn).__name__)


@overload
def custom_op(
    fn: None = None,
    /,
    *,
    signature: str | None = None,
    out_dtype: Any = None,
    infer: Callable[..., Any] | None = None,
    vectorized: bool = False,
    host_dtype: Any = None,
    zero_copy: bool = False,
    linear: str | Sequence[str] = (),
    thread_safe: bool = False,
    executor: Executor | None = None,
    max_saved: int | None = None,
    transport: Literal["auto", "pure_callback"] = "auto",
    nan_on: type[Exception] | tuple[type[Exception], ...] = (),
    static_argnames: str | Sequence[str] = (),
) -> Callable[[Callable[..., Any]], CustomOp]: ...
@overload
def custom_op(
    fn: Callable[..., Any],
    /,
    *,
    signature: str | None = None,
    out_dtype: Any = None,
    infer: Callable[..., Any] | None = None,
    vectorized: bool = False,
    host_dtype: Any = None,
    zero_copy: bool = False,
    linear: str | Sequence[str] = (),
    thread_safe: bool = False,
    executor: Executor | None = None,
    max_saved: int | None = None,
    transport: Literal["auto", "pure_callback"] = "auto",
    nan_on: type[Exception] | tuple[type[Exception], ...] = (),
    static_argnames: str | Sequence[str] = (),
) -> CustomOp: ...
def custom_op(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    signature: str | None = None,
    out_dtype: Any = None,
    infer: Callable[..., Any] | None = None,
    vectorized: bool = False,
    host_dtype: Any = None,
    zero_copy: bool = False,
    linear: str | Sequence[str] = (),
    thread_safe: bool = False,
    executor: Executor | None = None,
    max_saved: int | None = None,
    transport: Literal["auto", "pure_callback"] = "auto",
    nan_on: type[Exception] | tuple[type[Exception], ...] = (),
    static_argnames: str | Sequence[str] = (),
) -> Any:
    """Make a function of NumPy arrays work under jit, grad, vmap and sharding.

    Use it as a decorator, bare or with options. Positional parameters are arrays or pytrees of
    arrays. Keyword-only parameters are static, and so are `self` and leaves that are no numbers.
    The exceptions are `ctx`, on which forward may save anything for its rules, and `needs_grad`,
    which says for which inputs that is worth doing. Results must depend on the arguments alone: JAX
    may merge, drop or repeat calls.

    Args:
        fn: The forward function. It gets NumPy arrays of its own. One compiled with `numba.njit`
            runs on the CPU as a native call.
        signature: Core dimensions, as for a gufunc: `"(m,n),(n)->(m)"`. Leading axes broadcast.
            Without it or `infer`, the result has the first input's shape.
        out_dtype: The result's dtype, or a tuple of them. By default, the inputs' promoted dtype.
        infer: Takes a `jax.ShapeDtypeStruct` for each input of one unbatched call, and the static
            parameters that it names. Returns a pytree of them for the results.
        vectorized: Forward and rules take leading batch axes, of size 1 on a shared input, and
            return the full batch. Without it a batch is a loop on the host.
        host_dtype: Floating arrays reach forward and rules in this dtype, even with x64 off.
        zero_copy: Inputs are read-only views that live for the call, and forward and rules write
            their results into the keyword `out`.
        linear: The inputs in which the op is jointly linear. Forward mode, `linear_transpose` and
            higher orders in them then follow from forward and backward.
        thread_safe: Calls may overlap. By default the calls of one op run one at a time.
        executor: Run on this `concurrent.futures.Executor`. A batch's elements run side by side in
            worker processes, and on a thread pool with `thread_safe`.
        max_saved: How many callbacks' `ctx` may wait for their backward. Past it, the oldest is
            dropped and its forward runs again. By default 4,096, or fewer once they hold 256 MiB.
        transport: `"pure_callback"` uses the portable transport on the CPU too.
        nan_on: An element whose forward or rule raises one of these exceptions gets NaN, or 0 in an
            integer result, and the rest of the batch goes on.
        static_argnames: Ordinary parameters to treat as static, as keyword-only ones are.

    Returns:
        The op. Add derivatives with its methods, such as `def_backward` or `def_jacobian`.
    """

    def declare(fn: Callable[..., Any]) -> CustomOp:
        if not callable(fn):
            raise TypeError(f"custom_op takes a function, not {fn!r}. Pass options by keyword.")
        with naming(_name_of(fn)):
            dtypes: Any
            if isinstance(out_dtype, tuple | list) and out_dtype:
                dtypes = tuple(parse_dtype("out_dtype", dtype) for dtype in out_dtype)
            else:
                dtypes = parse_dtype("out_dtype", out_dtype)
            options = Options(
                signature=None if signature is None else Signature.parse(signature),
                out_dtype=dtypes,
                infer=infer,
                vectorized=vectorized,
                host_dtype=parse_dtype("host_dtype", host_dtype),
                zero_copy=zero_copy,
                linear=_names(linear),
                thread_safe=thread_safe,
                executor=executor,
                max_saved=max_saved,
                transport=transport,
                nan_on=tuple(nan_on) if isinstance(nan_on, tuple | list) else (nan_on,),
                static_argnames=_names(static_argnames),
            )
            return CustomOp(Definition(_name_of(fn), fn, options), fn)

    return declare if fn is None else declare(fn)
