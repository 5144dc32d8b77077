"""The public functions: their options, their errors, and pickling what they return."""

import dataclasses
import importlib
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from support import assert_close, assert_fails, normal
from torch_adapter.helpers import (
    KEY,
    F,
    Wrapped,
    assert_matches_torch,
    jaxops_torch,
    nn,
    numpy,
    tensor,
    torch,
)


def test_import_without_torch_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "jaxops.torch")
    with pytest.raises(ImportError, match="pip install torch"):
        importlib.import_module("jaxops.torch")


def linear(params=None, *inputs, **keywords):
    apply, own, _ = jaxops_torch.from_torch_module(nn.Linear(3, 2))
    return apply(own if params is None else params, *(inputs or [normal(3)]), **keywords)


def huge_buffer():
    return Wrapped(None, ids=nn.Buffer(torch.tensor([1 << 40])))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda t: t.from_torch(3), "takes a function"),
        (lambda t: t.from_torch(nn.Linear(1, 1)), "Use from_torch_module"),
        (lambda t: t.from_torch_module(nn.Linear), "takes an instance"),
        (lambda t: t.from_torch_module(nn.LazyLinear(2)), "`weight` has no values yet"),
        (lambda t: t.from_torch_module(huge_buffer()), "`ids`.*jax_enable_x64"),
        (lambda t: t.from_torch_module(Wrapped(threading.Lock())), "works on a copy"),
        (lambda t: t.from_torch(torch.sin, zero_copy=True), "does not take `zero_copy`"),
        (lambda t: t.from_torch(torch.sin, out_dtype=np.int8), "does not take `out_dtype`"),
        (lambda t: t.from_torch(torch.sin, infer=3), "not callable"),
        (lambda t: t.from_torch(torch.sin, signature="n->n"), "'sin'.*'n->n'"),
        (lambda t: t.from_torch_module(nn.ReLU(), vectorized=True), "does not take `vectorized`"),
        (lambda t: t.from_torch(torch.sin, vectorized=True)(1.0, key=KEY), "cannot seed each"),
        (lambda t: t.from_torch(lambda x: None)(1.0), "returned no tensor"),
        (lambda t: t.from_torch(lambda x: (x, "a"))(1.0), "holds a str"),
        (lambda t: t.from_torch(torch.sin, static_argnames="a"), "not take `static_argnames`"),
        (lambda t: t.from_torch(torch.sin, example_inputs=normal(2)), "a tuple.*even for one"),
        (lambda t: t.from_torch(torch.sin, infer=lambda x: 3)(1.0), "`infer` returned 3"),
        (lambda t: t.from_torch(torch.sin, infer=lambda x: (x, x))(1.0), "`infer` declares"),
        (lambda t: t.from_torch_module(nn.ReLU(), method="encode"), "no method 'encode'"),
        (lambda t: linear(key=normal(3)), "`key` argument of its own, pass that by position"),
        (lambda t: linear(state=normal(3)), "`state` argument of its own, pass that by position"),
        (lambda t: t.from_torch(torch.sin)(torch.ones(1)), r"is a Tensor.*numpy\("),
        (lambda t: t.from_torch(torch.sin)(KEY), "Pass it as `key=`"),
        (lambda t: linear(key=0), "not one PRNG key"),
        (lambda t: linear(key=jax.random.split(KEY)), "not one PRNG key"),
        (lambda t: linear(normal(3)), "`params` is a ndarray"),
        (lambda t: linear({"weight": normal(2, 3)}), r"lacks \['bias'\]"),
        (lambda t: linear({"weight": normal(3, 2), "bias": normal(2)}), r"not \(2, 3\)"),
        (lambda t: linear(state={"mean": 0.0}), r"unknown names \['mean'\]"),
        (lambda t: linear(None, normal(1, 4)), "cannot be multiplied"),
        (lambda t: jax.jit(lambda b: linear(is_train=b))(True), "static_argnames"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises((TypeError, ValueError, OverflowError, RuntimeError), match=message):
        mistake(jaxops_torch)


class Coder(nn.Linear):
    def encode(self, x, scale):
        return self(x).tanh() * scale


def test_another_method():
    module, x = Coder(3, 2), normal(4, 3)
    apply, params, _ = jaxops_torch.from_torch_module(module, method="encode")
    assert_matches_torch(
        lambda p, x: apply(p, x, 2), lambda p, x: F.linear(x, **p).tanh() * 2, params, x
    )


def test_a_modules_own_key_goes_by_position():
    module, x = nn.MultiheadAttention(4, 2).eval(), normal(3, 4)
    apply, params, _ = jaxops_torch.from_torch_module(module)
    assert_fails(
        lambda: apply(params, query=x, key=x, value=x),
        match="pass that by position",
        raises=TypeError,
    )
    assert_close(apply(params, x, x, x), numpy(module(*[tensor(x)] * 3)))


PICKLED = """
import pickle, sys
import jax, numpy as np

apply, params, op, passes = pickle.load(sys.stdin.buffer)
x = np.ones((2, 3), np.float32)
ctx = type("Context", (), {})()
on_host = passes.forward(x, ctx=ctx, needs_grad=(False,))
results = jax.grad(lambda p: apply(p, x)[0].sum())(params), op(x).top.values, on_host
pickle.dump(jax.device_get(results), sys.stdout.buffer)
"""


@pytest.mark.heavy
def test_pickling_to_another_process(monkeypatch):
    cloudpickle = pytest.importorskip("cloudpickle")

    @dataclasses.dataclass
    class Found:
        top: object
        name: str = "top"

    # What the bridge would send to a worker: the object whose methods are the op's rules.
    passes, module = [], importlib.import_module("jaxops.torch._call")
    make = module.Passes
    monkeypatch.setattr(module, "Passes", lambda *a: passes.append(make(*a)) or passes[-1])
    x = np.ones((2, 3), np.float32)
    with ThreadPoolExecutor(1) as pool:
        apply, params, _ = jaxops_torch.from_torch_module(nn.GRU(3, 2), executor=pool)
        op = jaxops_torch.from_torch(lambda x: Found((x * 2).topk(1)), executor=pool)
        gradient, found = jax.grad(lambda p: apply(p, x)[0].sum())(params), op(x)
        sent = cloudpickle.dumps((apply, jax.device_get(params), op, passes[-1]))
    arrays = [*(np.array(params[name]) for name, _ in nn.GRU(3, 2).named_parameters()), x]
    first, second = (
        p.forward(*arrays, ctx=types.SimpleNamespace(), needs_grad=(False,) * 5)
        for p in (passes[0], cloudpickle.loads(cloudpickle.dumps(passes[0])))
    )
    assert_close(first, second, tol=0)
    done = subprocess.run([sys.executable, "-c", PICKLED], input=sent, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert_close(cloudpickle.loads(done.stdout), (gradient, found.top.values, found))
