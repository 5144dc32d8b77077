"""Static values: when they are copied, and which arguments are static."""

import collections
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.sparse
from jax import P
from support import assert_close, assert_fails, assert_same_function, derivatives, normal

import jaxops

X = np.float32([1, 2, 3])


def assign(container, key):
    return lambda value: container.__setitem__(key, value)


def holders():
    """A static value, how to change the number in it, and how to read that."""
    array, nested, members = np.ones(1), collections.OrderedDict(k=([0],)), set()
    csr, lil = scipy.sparse.eye_array(1, format="csr"), scipy.sparse.eye_array(1, format="lil")
    return {
        "array": (array, assign(array, 0), lambda w: w[0]),
        "read-only view": (np.broadcast_to(array, (2,)), assign(array, 0), lambda w: w[1]),
        "nested": (nested, assign(nested["k"][0], 0), lambda w: w["k"][0][0]),
        "set": (members, members.add, max),
        "csr": (csr, assign(csr.data, 0), lambda w: w[0, 0]),
        "lil": (lil, assign(lil, (0, 0)), lambda w: w[0, 0]),
    }


@pytest.mark.parametrize("name", holders())
def test_a_static_counts_as_it_was_at_the_call(name, custom_op, run):
    w, change, read = holders()[name]
    scale = custom_op(lambda x, *, w: x * float(read(w)))
    scale.def_backward(lambda grad, w: grad * float(read(w)))

    def loss(x):
        total = 0
        for k in (1, 2, 3):
            change(k)
            total += scale(x, w=w).sum()
        return total

    assert_close(run(jax.value_and_grad(loss))(X), (36, np.full(3, 6)))


def test_a_static_is_read_afresh_on_a_mesh_outside_jit(custom_op, make_mesh):
    op, w = custom_op(lambda x, *, w: x * w[0][0], signature="()->()"), [np.ones(1)]
    make_mesh("Explicit")
    x = jax.device_put(normal(4), P("i"))
    for value in (2, 5):
        w[0][0] = value
        assert_close(op(x, w=w), value * normal(4))


def test_only_calls_that_run_later_copy_and_they_share_the_copy(custom_op):
    w, seen = np.ones(3), []
    op = functools.partial(custom_op(lambda x, *, w: seen.append(w) or x), w=w)
    op(X), jax.vmap(op)(X)
    assert all(array is w for array in seen)
    seen.clear()
    jax.jit(lambda x: op(op(x)))(X).block_until_ready()
    assert seen[0] is seen[1] is not w


def test_infer_sees_a_static_object_change():
    sizes = [2]
    op = jaxops.custom_op(
        lambda x, *, sizes: x[: sizes[0]],
        infer=lambda x, sizes: jax.ShapeDtypeStruct((sizes[0],), x.dtype),
    )
    assert op(X, sizes=sizes).shape == (2,)
    sizes[0] = 1
    assert op(X, sizes=sizes).shape == (1,)


def test_static_argnames_for_a_function_that_is_not_ours(custom_op, run):
    roll = custom_op(np.roll, static_argnames=("shift", "axis"), linear="a")
    roll.def_backward(lambda grad, shift, axis: np.roll(grad, -shift, axis))
    for call in (lambda f, x: f(x, 1), lambda f, x: f(x, shift=2, axis=1)):
        ours, theirs = (functools.partial(call, f) for f in (roll, jnp.roll))
        assert_same_function(ours, theirs, normal(2, 3), wrap=run)
    assert_fails(run(roll), X, jnp.ones((), int), match="`shift` holds a JAX", raises=TypeError)
    with pytest.raises(ValueError, match=r"'shifts', which is not a parameter.*a, shift, axis"):
        jaxops.custom_op(np.roll, static_argnames="shifts")


@pytest.mark.parametrize("placeholder", [(), (None,)])
def test_a_leaf_that_is_no_number_is_static(placeholder, custom_op, run):
    @custom_op(signature="(n),()->(n)")
    def op(x, how, w):
        return getattr(np, how)(x) * w

    @op.def_backward
    def _(grad, x, how, w):
        return grad * np.cos(x) * w, *placeholder, grad @ getattr(np, how)(x)

    assert_same_function(
        lambda x, w: op(x, "sin", w), lambda x, w: jnp.sin(x) * w, X, 2.0, wrap=run
    )


def test_static_leaves_inside_a_pytree(custom_op, run):
    def infer(spec, x):
        return jax.ShapeDtypeStruct(spec["f"](np.ones(x.shape)).shape, x.dtype)

    op = custom_op(lambda spec, x: spec["f"](x) * spec["w"], infer=infer, host_dtype=np.float64)
    op.def_numeric_gradient()
    for f in (np.sum, np.cumsum):
        actual = run(lambda w, x, f=f: derivatives(lambda w, x: op({"f": f, "w": w}, x), w, x))
        expected = derivatives(lambda w, x, f=f: getattr(jnp, f.__name__)(x) * w, X[0], X)
        assert_close(actual(X[0], X), expected)


def test_an_array_of_another_library_is_not_taken_for_static():
    foreign = types.SimpleNamespace(__array__=lambda: X)
    assert_fails(jaxops.custom_op(np.sin), foreign, match="np.asarray", raises=TypeError)


class Spring:
    unbound = jaxops.custom_op(np.sin)

    def __init__(self, stiffness):
        self.stiffness = stiffness

    @jaxops.custom_op(signature="()->()")
    def energy(self, x):
        return self.stiffness * x * x / 2

    @energy.def_backward
    def _(self, grad, x):
        return grad * self.stiffness * x

    @energy.def_jacobian
    def force(self, x):
        return self.stiffness * x


def test_a_method_binds_self(run):
    soft, hard = Spring(1), Spring(10)
    both = run(lambda x: derivatives(lambda x: soft.energy(x) + Spring.energy(hard, x), x))
    assert_close(both(X), derivatives(lambda x: 5.5 * x * x, X))
    assert_close((hard.force(X), hard.unbound(X)), (10 * X, np.sin(X)))
