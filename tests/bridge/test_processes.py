"""What would hang or abort a process. Each script must end by itself, with status 0."""

import pytest
from support import run_script

START = """
import os, signal, threading, time
import jax, jax.numpy as jnp, numpy as np, jaxops
from jax import P

def on_mesh(x, kind):
    jax.set_mesh(jax.make_mesh((2,), ("b",), (getattr(jax.sharding.AxisType, kind),)))
    return jax.device_put(x, P("b"))

heavy = jax.jit(lambda x: jnp.sin(x @ x @ x))
TRANSPORTS = "auto", "pure_callback"
"""

SCRIPTS = {
    "user code that calls JAX while steps are queued": """
for transport in TRANSPORTS:
    inner = jaxops.custom_op(np.sin, transport=transport)
    calls_jax = lambda x: inner(jnp.asarray(x) @ x) + jax.jit(inner)(x)
    f, x = jax.jit(jaxops.custom_op(calls_jax, transport=transport)), jnp.ones((200, 200))
    for _ in range(50):
        x = f(heavy(x))
    x.block_until_ready()
""",
    "large arrays, and user code that calls JAX, on a mesh": """
for kind in ("Auto", "Explicit"):
    x = on_mesh(np.ones((1024, 1024), np.float32), kind)
    for transport in TRANSPORTS:
        op = jaxops.custom_op(jnp.sin, signature="()->()", vectorized=True, transport=transport)
        f = jax.jit(lambda x: op(x).sum())
        for _ in range(4):
            f(x).block_until_ready()
""",
    "MXNet's layers inside an op, on a mesh": """
from jaxops.mxnet import nd

relu = lambda x: nd.Activation(nd.array(x), "relu").asnumpy()
f = jax.jit(lambda x: jaxops.custom_op(relu, signature="()->()", vectorized=True)(x).mean())
for kind in ("Auto", "Explicit"):
    x = on_mesh(np.ones((1024, 1024), np.float32), kind)
    assert [f(x) for _ in range(4)] == [1] * 4
""",
    "a slow op before a collective": """
for kind in ("Auto", "Explicit"):
    slow = jaxops.custom_op(lambda x: time.sleep(2.5 * float(x[0])) or x, signature="(n)->(n)")
    assert jax.jit(lambda x: slow(x).sum())(on_mesh(np.float32([[0], [1]]), kind)) == 1
""",
    "an end with work in flight": """
op = jaxops.custom_op(np.sin)
f = jax.jit(lambda x: jax.lax.fori_loop(0, 300, lambda _, x: op(x), x))
x = f(heavy(jnp.ones((500, 500)))).block_until_ready()
for _ in range(3):
    f(heavy(x))
""",
    "Ctrl-C in a batch": """
from concurrent.futures import ThreadPoolExecutor

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts by ignoring it.

def slow(x):
    calls.append(x)
    if len(calls) == 5:
        os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.01 * float(x))
    return x

pool = ThreadPoolExecutor(2)
for options in ({}, {"transport": "pure_callback"}, {"executor": pool, "thread_safe": True}):
    op = jaxops.custom_op(slow, signature="()->()", **options)
    for f in (op, jax.jit(op), jax.jit(lambda x: op(x + 0 * heavy(jnp.outer(x, x))[0]))):
        calls = [0] * 5
        for _ in range(2):  # The second call takes JAX's fast path.
            f(jnp.zeros(600)).block_until_ready()
        calls, x = [], jnp.ones(600)
        try:
            f(x).block_until_ready()
        except KeyboardInterrupt:
            calls.extend([0] * 5)
        else:
            raise SystemExit("no interrupt")
        f(x * 0).block_until_ready()
        assert len(calls) < 600 + 400, len(calls)
""",
    "Ctrl-C while another device waits its turn": """
from concurrent.futures import ThreadPoolExecutor

signal.signal(signal.SIGINT, signal.default_int_handler)

def slow(x):
    calls.append(x)
    if len(calls) == 20:
        os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.01)
    return x

x = on_mesh(np.ones(1200, np.float32), "Explicit")
for options in ({}, {"executor": ThreadPoolExecutor(1)}):
    calls, op = [], jaxops.custom_op(slow, signature="()->()", **options)
    try:
        jax.jit(jax.shard_map(op, out_specs=P("b")))(x).block_until_ready()
    except KeyboardInterrupt:
        time.sleep(1)
    else:
        raise SystemExit("no interrupt")
    stopped_at = len(calls)
    time.sleep(0.2)
    assert len(calls) == stopped_at < 400, len(calls)
""",
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", SCRIPTS)
def test_it_ends_well(name):
    environment = {}
    if "on_mesh" in SCRIPTS[name]:  # These are hangs and limits of the CPU's runtime.
        environment |= {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    if "collective" in name:  # XLA's own limit is 40 s.
        flag = "--xla_cpu_collective_call_{}_timeout_seconds={}".format
        environment["XLA_FLAGS"] = f"{flag('warn_stuck', 0)} {flag('terminate', 1)}"
    run_script(START + SCRIPTS[name], **environment)
