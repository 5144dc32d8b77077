"""Batches on other processes: a real process pool, loky's, and a Dask cluster on this machine."""

import multiprocessing
import os
import pathlib
import pickle
import runpy
import sys
import threading
import time
from concurrent.futures import CancelledError, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support import assert_close, assert_fails, derivatives, normal, run_script, within

import jaxops

# Workers cannot import a test module.
cloudpickle.register_pickle_by_value(sys.modules[__name__])

X, W = normal(40, 3), normal(3)


def process_pool():
    return ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


def dask_client():
    from distributed import Client

    return Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


def outcome(executor, save, run=jax.jit, **options):
    @jaxops.custom_op(signature="(n),(n)->(n)", executor=executor, **options)
    def op(x, w, *, ctx):
        if x[0] > 1.5:
            raise OverflowError
        ctx.slope = save(np.cos(x * w))
        return np.sin(x * w)

    op.def_backward(lambda grad, x, w, ctx: (grad * ctx.slope() * w, grad * ctx.slope() * x))
    op.def_tangent(lambda t, x, w, ctx: ctx.slope() * (t[0] * w + x * t[1]))

    def masked(x, w):
        return jnp.where(x[:, :1] > 1.5, 0, op(x, w))

    return run(lambda x, w: (derivatives(masked, x, w), jax.jacrev(op)(x[0] * 0, w)))(X, W)


def picklable(value):
    return value.copy


def unpicklable(value):
    lock = threading.Lock()
    return lambda: lock and value


class Checks:
    """What holds for any `executor`. Each subclass makes one for all of its tests."""

    @pytest.mark.parametrize("save", [picklable, unpicklable])
    def test_the_same_bits_in_the_same_order(self, save, executor, transport):
        options = {"nan_on": OverflowError, "transport": transport}
        actual, expected = (outcome(pool, save, **options) for pool in (executor, None))
        jax.tree.map(np.testing.assert_array_equal, actual, expected)

    def test_elements_run_side_by_side(self, executor, tmp_path, run):
        @jaxops.custom_op(signature="()->()", executor=executor)
        def meet(x):
            (tmp_path / str(os.getpid())).touch()
            for _ in range(6000):
                if len(os.listdir(tmp_path)) == 2:
                    break
                threading.Event().wait(0.01)
            return os.getpid()

        workers = set(run(meet)(np.arange(20)).tolist())
        assert len(workers - {os.getpid()}) == 2

    def test_ctx_travels_where_it_can(self, executor, tmp_path):
        @jaxops.custom_op(signature="()->()", executor=executor)
        def op(x, *, ctx):
            with open(tmp_path / "runs", "a") as runs:
                runs.write(".")
            ctx.slope = 2 * x
            return x * x

        op.def_backward(lambda grad, ctx: grad * ctx.slope)
        assert_close(jax.grad(lambda x: op(x).sum())(X[:, 0]), 2 * X[:, 0])
        assert (tmp_path / "runs").read_text() == "." * len(X)

    def test_a_large_static_is_not_sent_for_each_element(self, executor, monkeypatch):
        sizes, submit = [], executor.submit

        def measured(*args):
            sizes.append(len(pickle.dumps(args)))
            return submit(*args)

        monkeypatch.setattr(executor, "submit", measured)
        table = np.arange(100_000.0)
        op = jaxops.custom_op(
            lambda i, *, table: table[i], signature="()->()", out_dtype=float, executor=executor
        )
        look_up = jax.jit(lambda i: op(i, table=table))
        for _ in range(3):
            assert_close(look_up(np.arange(200)), np.arange(200))
        assert sum(size > table.nbytes for size in sizes) <= 8

    def test_a_numeric_gradient_on_a_mesh(self, executor, make_mesh):
        op = jaxops.custom_op(np.sin, signature="(n)->(n)", executor=executor, host_dtype=float)
        op.def_numeric_gradient()
        make_mesh("Explicit")
        gradient = jax.jit(jax.grad(lambda x: op(x).sum()))
        assert_close(gradient(jax.device_put(X[:8], P("i"))), np.cos(X[:8]))

    def test_an_exception_arrives_with_its_traceback(self, executor, run):
        class OwnError(Exception):
            pass

        def deep_inside(x):
            if x == 17:
                raise OwnError("seventeen")
            return x

        op = jaxops.custom_op(deep_inside, signature="()->()", executor=executor)
        message = r"(?s)seventeen.*worker process.*in deep_inside.*at batch index 17"
        assert_fails(run(op), np.arange(40), match=message, raises=OwnError)

    def test_what_cannot_be_pickled_is_named_while_lowering(self, executor):
        lock = threading.Lock()
        op = jaxops.custom_op(lambda x, *, extra: lock and x, executor=executor)
        with pytest.raises(TypeError, match=r"'<lambda>'.*function cannot be pickled.*Make locks"):
            jax.jit(lambda x: op(x, extra=1)).lower(W)
        op = jaxops.custom_op(lambda x, *, extra: x, executor=executor)
        assert_fails(lambda: op(W, extra=lock), match="static argument cannot", raises=TypeError)


def dying_once(executor, marker):
    @jaxops.custom_op(signature="()->()", executor=executor)
    def op(x):
        if x == 25 and not marker.exists():
            marker.touch()
            os._exit(1)
        return 2 * x

    return jax.jit(op)


class TestProcessPool(Checks):
    @pytest.fixture(scope="class")
    @staticmethod
    def executor():
        with process_pool() as pool:
            yield pool

    def test_a_dead_worker_is_an_error(self, executor, tmp_path):
        op = dying_once(executor, tmp_path / "died")
        assert_fails(op, np.arange(40), match="A worker died", raises=BrokenProcessPool)


def test_a_shutdown_in_the_middle_of_a_batch_is_an_error(tmp_path):
    def slow(x):
        (tmp_path / "started").touch()
        time.sleep(0.2)
        return x

    def shut_down():
        while not (tmp_path / "started").exists():
            time.sleep(0.01)
        executor.shutdown(cancel_futures=True)

    with process_pool() as executor:
        op = jaxops.custom_op(slow, signature="()->()", executor=executor)
        (thread := threading.Thread(target=shut_down, daemon=True)).start()
        with pytest.raises(CancelledError, match="executor cancelled the work"):
            within(100, lambda: op(np.ones(60)))
        thread.join()


@pytest.mark.heavy
class TestDask(Checks):
    @pytest.fixture(scope="class")
    @staticmethod
    def executor():
        with dask_client() as client:
            yield client.get_executor()

    def test_the_example(self, executor):
        example = pathlib.Path(__file__).parents[2] / "examples/process_pool.py"
        runpy.run_path(str(example))["aim"](executor)

    def test_a_dead_workers_elements_run_elsewhere(self, executor, tmp_path):
        assert_close(dying_once(executor, tmp_path / "died")(np.arange(40)), 2 * np.arange(40))
        assert (tmp_path / "died").exists()


@jaxops.custom_op
def by_name(x):
    return x


def wave_op():
    """An op whose rules call it, with a Jacobian that has rules of its own."""
    from concurrent.futures import ThreadPoolExecutor

    @jaxops.custom_op(executor=ThreadPoolExecutor(1), host_dtype=float)
    def wave(x, *, phase=0):
        """A sine."""
        return np.sin(x + phase * np.pi / 2)

    wave.def_backward(lambda grad, x, phase: grad * wave(x, phase=phase + 1), traced=True)
    wave.def_jacobian(lambda x, phase: np.cos(x + phase * np.pi / 2)).def_numeric_gradient()
    return wave


def test_by_value_with_its_rules():
    op = wave_op()
    jax.jit(jax.grad(op))(1.0)
    copy = pickle.loads(cloudpickle.dumps(op))
    assert copy is not op
    assert (copy.__name__, copy.__doc__, repr(copy)) == ("wave", "A sine.", repr(op))
    assert_close(jax.hessian(copy)(1.0), -np.sin(1))
    assert_close(pickle.loads(pickle.dumps(jaxops.custom_op(np.sin)))(1.0), np.sin(1))


def test_by_name_where_it_can_be_imported():
    assert pickle.loads(pickle.dumps(by_name)) is by_name


SCRIPT = """
import pathlib
import pickle
import runpy
import jax, jaxops, joblib, numpy as np
from joblib.externals import loky

@jaxops.custom_op
def sine(x):
    return np.sin(x)

@sine.def_backward(traced=True)
def _(grad, x):
    return grad * sine(x + np.pi / 2)

assert pickle.loads(pickle.dumps(sine)) is sine
work = [lambda: jax.hessian(sine)(1.0) + np.sin(1)]
try:
    import torch
except ImportError:
    pass
else:
    from jaxops.torch import from_torch_module
    apply, params, _ = from_torch_module(torch.nn.Linear(2, 1))
    ones = np.ones(2, np.float32)
    apply(params, ones)
    work.append(lambda: jax.grad(lambda p: apply(p, ones)[0])(params)["bias"][0] - 1)
np.testing.assert_allclose(joblib.Parallel(2)(joblib.delayed(f)() for f in work), 0, atol=1e-6)
on_loky = jaxops.custom_op(lambda x: sine(x), executor=loky.get_reusable_executor(2, reuse=True))
np.testing.assert_allclose(jax.vmap(on_loky)(np.arange(4.0)), np.sin(np.arange(4)), 1e-6)
"""


@pytest.mark.heavy
def test_from_a_script_under_joblib():
    run_script(SCRIPT)
