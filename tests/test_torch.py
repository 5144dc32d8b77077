import collections
import copy
import functools
import importlib
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support import assert_close, assert_fails, assert_same_function, normal, value_and_grads

torch = pytest.importorskip("torch")
jaxops_torch = importlib.import_module("jaxops.torch")
nn, F = torch.nn, torch.nn.functional

KEY = jax.random.key(3)


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture
def from_torch(transport):
    return functools.partial(jaxops_torch.from_torch, transport=transport)


@pytest.fixture
def from_module(transport):
    return functools.partial(jaxops_torch.from_torch_module, transport=transport)


def tensor(x, dtype=None):
    return torch.tensor(np.asarray(x), dtype=dtype)


def numpy(tree):
    return jax.tree.map(lambda t: t.numpy(force=True), tree)


def torch_value_and_grads(fn, *args):
    """`support.value_and_grads` by PyTorch alone, in JAX's convention for complex numbers."""
    args = jax.tree.map(lambda x: tensor(x).requires_grad_(), args)
    value = fn(*jax.tree.map(torch.clone, args))
    for y in jax.tree.leaves(value):
        if y.requires_grad:
            cotangent = normal(*y.shape, dtype=numpy(y).dtype, seed=7)
            y.backward(tensor(cotangent).conj(), retain_graph=True)
    grads = jax.tree.map(lambda x: torch.zeros_like(x) if x.grad is None else x.grad.conj(), args)
    return numpy((value, grads))


def assert_matches_torch(op, fn, *args, wrap=jax.jit):
    actual = wrap(lambda *args: value_and_grads(op, *args))(*args)
    assert_close(actual, torch_value_and_grads(fn, *args))


def assert_matches_module(from_module, module, x, *rest, is_train=False, **keywords):
    """The output and the gradients of parameters and `x` are those of the module itself."""
    apply, params, _ = from_module(module)

    def ours(params, x):
        result = apply(params, x, *rest, is_train=is_train, key=KEY, **keywords)
        return result[0] if is_train else result

    def theirs(params, x):
        named = {k: tensor(v) if isinstance(v, np.ndarray) else v for k, v in keywords.items()}
        torch.manual_seed(int(jax.random.bits(KEY)))
        return torch.func.functional_call(module, params, (x, *map(tensor, rest)), named)

    module.train(is_train)
    assert_matches_torch(ours, theirs, params, x)


class Wrapped(nn.Module):
    """`fn(self, *inputs)` as a module with the given attributes."""

    def __init__(self, fn, **attributes):
        super().__init__()
        self.fn = fn
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *inputs):
        return self.fn(self, *inputs)


def is_real(x):
    return type(x) is torch.Tensor


def test_import_without_torch_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "jaxops.torch")
    with pytest.raises(ImportError, match="pip install torch"):
        importlib.import_module("jaxops.torch")


def test_pytrees(from_torch, run):
    def fn(tree, scale):
        product = tree["a"] @ tree["b"][0]
        return {"y": product.tanh() * scale, "rest": [product.sum(), None, tree["a"]]}

    tree = {"a": normal(2, 3), "b": (normal(3, 4), normal(5))}
    assert_matches_torch(from_torch(fn), fn, tree, np.float32(1.5), wrap=run)


@pytest.mark.parametrize(
    ("fn", "dtype", "shape"),
    [
        (lambda z: (z * z.conj().exp()).conj(), np.complex64, (4,)),
        (lambda z: (z * z).abs(), np.complex64, ()),
        (torch.fft.rfft, np.float32, (6,)),
        (lambda x: x.mul_(3).relu_() * 2, np.float32, (5,)),
        (lambda x: (x.detach().sin(), x.cos(), torch.ones(2)), np.float32, (3,)),
        (lambda x: (x > 0).float(), np.float32, (3,)),
        (lambda x: x.T.exp(), np.float32, (0, 3)),
        (lambda x: x * x.max().item(), np.float32, (3,)),
    ],
    ids=["complex", "to real", "to complex", "in place", "detached", "flat", "empty", "item"],
)
def test_values_and_gradients(from_torch, fn, dtype, shape):
    assert_matches_torch(from_torch(fn), fn, normal(*shape, dtype=dtype))


def test_bfloat16(from_module):
    module = nn.Linear(3, 2).bfloat16()
    apply, params, _ = from_module(module)
    x = normal(4, 3, dtype=jnp.bfloat16)
    y, (grads, gx) = jax.jit(lambda *args: value_and_grads(apply, *args))(params, x)
    tx = tensor(x.astype(np.float32), torch.bfloat16).requires_grad_()
    ty = module(tx)
    ty.backward(tensor(normal(4, 2, seed=7), torch.bfloat16))
    assert y.dtype == gx.dtype == grads["weight"].dtype == jnp.bfloat16
    expected = [t.float() for t in (ty, tx.grad, module.weight.grad)]
    assert_close([y, gx, grads["weight"]], numpy(expected), tol=0)


def test_indices_are_long_with_x64_off(from_torch, run):
    labels = np.array([2, 0, 1, 2], np.int32)
    loss = from_torch(F.cross_entropy)
    assert_matches_torch(
        lambda x: loss(x, labels, reduction="none"),
        lambda x: F.cross_entropy(x, tensor(labels).long(), reduction="none"),
        normal(4, 3),
        wrap=run,
    )


def test_named_results_with_indices(from_torch):
    x, topk = normal(5), from_torch(torch.topk)
    result = jax.jit(lambda x: topk(x, k=2))(x)
    assert result.indices.dtype == np.int32
    assert_close(tuple(result), tuple(jax.lax.top_k(x, 2)))
    assert_same_function(lambda x: topk(x, k=2).values, lambda x: jax.lax.top_k(x, 2)[0], x)


def test_integer_result_that_does_not_fit(from_torch):
    assert_fails(from_torch(lambda i: i << 40), np.int32(1), match="does not fit int32")


def test_mappings_and_numbers_as_results():
    op = jaxops_torch.from_torch(lambda x: collections.UserDict(y=x + 1, n=len(x)))
    assert_close(op(np.zeros(2, np.float32)), {"n": 2, "y": np.ones(2)})


def test_x64_keeps_dtypes(from_torch, x64):
    y, i = jax.jit(from_torch(lambda x, i: (x + 1e-12, i + 1)))(np.ones(1), np.int32(1))
    assert (y.dtype, i.dtype, y.item()) == (np.float64, np.int32, 1 + 1e-12)


def test_double_module_with_x64_off(from_module):
    module = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).double().eval()
    apply, params, _ = from_module(module)
    assert params["0.weight"].dtype == np.float32

    def theirs(params, x):
        params = {name: p.double() for name, p in params.items()}
        return torch.func.functional_call(module, params, x.double()).float()

    assert_matches_torch(apply, theirs, params, normal(4, 3))


def test_host_dtype(from_torch):
    matrix = tensor(normal(3, 3, dtype=np.float64))
    op = from_torch(lambda x: matrix @ x, host_dtype=np.float64)
    assert_matches_torch(op, lambda x: matrix.float() @ x, normal(3))
    assert op(normal(3, dtype=np.float16)).dtype == np.float16


def test_keywords_are_static_unless_they_hold_arrays(from_torch):
    def fn(x, *, ctx, seed, weight):
        return (x * weight).sum(ctx) + len(seed)

    op = from_torch(fn)
    for axis in (0, 1):
        assert_matches_torch(
            lambda x, w, axis=axis: op(x, ctx=axis, seed=["a"], weight=w),
            lambda x, w, axis=axis: fn(x, ctx=axis, seed=["a"], weight=w),
            normal(2, 3),
            normal(3),
        )


def test_tracing_computes_nothing_and_spoils_no_cache():
    window, real_calls = functools.cache(torch.hann_window), []

    def fn(x):
        real_calls.append(is_real(x))
        return x * window(x.shape[-1])

    op = jaxops_torch.from_torch(fn)
    huge = jax.ShapeDtypeStruct((1 << 20, 1 << 20, 4), np.float32)
    assert jax.eval_shape(op, huge).shape == huge.shape
    assert not any(real_calls)
    assert_close(op(np.ones(4, np.float32)), numpy(torch.hann_window(4)))


def test_infer_replaces_the_trial_run(from_torch):
    def factor(a, *, upper, unnamed):
        return tensor(np.linalg.cholesky(a.numpy(), upper=upper))

    a = np.diag(np.float32([1, 4, 9, 16, 25, 36]))
    with pytest.raises(np.linalg.LinAlgError, match=r"(?s)made-up values.*`infer`"):
        from_torch(factor)(a, upper=True, unnamed=0)
    op = from_torch(factor, infer=lambda a, upper: a)
    assert_close(op(a, upper=True, unnamed=0), np.sqrt(a))


def test_only_what_is_differentiated_is_recorded(from_torch, run):
    seen = []

    def fn(x, y):
        if is_real(x):
            seen.append((torch.is_grad_enabled(), x.requires_grad, y.requires_grad))
        return (x * y).sum()

    op = run(from_torch(fn))
    jax.block_until_ready(op(normal(3), normal(3)))
    jax.block_until_ready(jax.grad(op, 1)(normal(3), normal(3)))
    assert seen == [(False, False, False), (True, False, True)]


def test_a_jacobian_takes_one_forward_and_leaves_no_graph(from_torch):
    outputs = []

    def fn(x):
        y = x.cumsum(0).sin()
        outputs.extend([weakref.ref(y)] if is_real(x) else [])
        return y

    x = normal(4)
    actual = jax.jit(jax.jacrev(from_torch(fn)))(x)
    assert_close(actual, jax.jacrev(lambda x: jnp.sin(x.cumsum()))(x))
    assert [ref() for ref in outputs] == [None]


@pytest.mark.parametrize("options", [{}, {"vectorized": True}, {"max_saved": 0}], ids=str)
def test_vmap_and_jacobians(from_torch, options):
    op = from_torch(lambda x, w: (x * w).sin().cumsum(-1), **options)

    def reference(x, w):
        return jnp.sin(x * w).cumsum()

    x, w = normal(2, 3), normal(3)
    assert_same_function(jax.vmap(op, (0, None)), jax.vmap(reference, (0, None)), x, w)
    for jacobian in (jax.jacrev, jax.jacfwd):
        assert_close(jax.jit(jacobian(op, 1))(x[0], w), jacobian(reference, 1)(x[0], w))


def test_signature_broadcasts_and_checks(from_torch):
    op = from_torch(torch.mv, signature="(m,n),(n)->(m)")
    assert_same_function(op, lambda a, x: (a * x[None, None]).sum(-1), normal(4, 2, 3), normal(3))
    assert_fails(op, normal(2, 3), normal(4), match=r"inputs\[1\]")
    assert_fails(op, normal(2, 3), match="describes 2 inputs")


def test_forward_mode_of_complex_and_random_code(from_torch):
    op = from_torch(lambda z: (z * z.conj().exp() * torch.rand(3), z.real.argmax()))
    z, direction = (normal(3, dtype=np.complex64, seed=seed) for seed in (0, 1))
    torch.manual_seed(int(jax.random.bits(KEY)))
    noise = numpy(torch.rand(3)).astype(np.complex64)
    assert_close(
        jax.jvp(lambda z: op(z, key=KEY)[0], [z], [direction]),
        jax.jvp(lambda z: z * jnp.exp(z.conj()) * noise, [z], [direction]),
    )


def test_forward_mode_of_python_scalars_written_in_place():
    op = jaxops_torch.from_torch(lambda x: x.mul_(2).sin_())
    assert_close(jax.jvp(op, [1.0], [3.0]), (np.sin(2), 6 * np.cos(2)))


def test_an_outer_derivative_in_another_input():
    op = jaxops_torch.from_torch(torch.mul)
    assert jax.grad(lambda w: jax.vjp(lambda x: op(x, w), 2.0)[0])(3.0) == 2


def test_second_derivatives_are_an_error():
    op = jaxops_torch.from_torch(torch.sin)
    assert_fails(jax.grad(jax.grad(op)), 1.0, match="no second derivative")


def test_inside_another_derivative_that_passes_it_by():
    def outer(sin, w):
        def inner(a):
            return jax.lax.scan(lambda c, _: (c * a * sin(w), None), 1.0, length=2)[0]

        return jax.grad(inner)(2.0)

    ours, theirs = (
        functools.partial(outer, f) for f in (jaxops_torch.from_torch(torch.sin), jnp.sin)
    )
    assert_close(jax.grad(ours)(0.5), jax.grad(theirs)(0.5))


def test_shard_map(from_module, make_mesh):
    apply, params, _ = from_module(nn.Linear(3, 2))
    x = normal(8, 3)
    expected = value_and_grads(apply, params, x)
    make_mesh("Auto")
    mapped = jax.shard_map(apply, in_specs=(P(), P("i")), out_specs=P("i"))
    actual = jax.jit(lambda *args: value_and_grads(mapped, *args))(jax.device_get(params), x)
    assert_close(actual, expected)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, functools.partial(torch.autocast, "cpu")]
)
def test_the_callers_modes_have_no_effect(from_module, run, mode):
    module, x = nn.Linear(3, 2), normal(4, 3)
    with mode():
        apply, params, _ = from_module(module)
        before = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        actual = jax.block_until_ready(run(lambda *a: value_and_grads(apply, *a))(params, x))
        assert before == (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"))
    theirs = functools.partial(torch.func.functional_call, module)
    assert_close(actual, torch_value_and_grads(theirs, params, x))


def test_executor(from_torch):
    threads = set()

    def fn(x):
        threads.update([threading.current_thread().name] if is_real(x) else [])
        return x.sin()

    with ThreadPoolExecutor(1, "pinned") as pool:
        assert_same_function(from_torch(fn, executor=pool), jnp.sin, normal(3))
    assert threads == {"pinned_0"}


def test_thread_safe_calls_overlap():
    barrier = threading.Barrier(2, timeout=10)

    def fn(x):
        if is_real(x):
            barrier.wait()
        return x.sin()

    with ThreadPoolExecutor(2) as pool:
        op = jaxops_torch.from_torch(fn, executor=pool, thread_safe=True)
        assert_close(jax.vmap(op)(normal(2)), np.sin(normal(2)))


def test_key_seeds_the_call_and_restores_the_generator(from_torch, run):
    op = from_torch(torch.rand_like)
    draw, before = run(lambda key: op(normal(5), key=key)), torch.get_rng_state()
    keys = jax.random.split(KEY)
    first, second = (np.asarray(draw(key)) for key in keys)
    assert torch.equal(before, torch.get_rng_state())
    assert not np.array_equal(first, second)
    assert_close(jax.vmap(draw)(keys), np.stack([first, second]), tol=0)
    assert_close(draw(jax.random.key_data(keys[0])), first, tol=0)
    torch.manual_seed(int(jax.random.bits(keys[0])))
    assert_close(first, numpy(torch.rand(5)), tol=0)


def test_drawing_without_a_key_fails_while_tracing():
    apply, params, _ = jaxops_torch.from_torch_module(nn.Dropout())
    with pytest.raises(ValueError, match=r"'Dropout'.*bernoulli.*Pass key="):
        jax.eval_shape(lambda x: apply(params, x, is_train=True), normal(3))
    assert_close(apply(params, normal(3)), normal(3))


def test_drawing_that_depends_on_values_fails_when_it_happens(from_torch, run):
    op = run(from_torch(lambda x: torch.rand(()) if x < 0 else x))
    before = torch.get_rng_state()
    assert_fails(op, np.float32(-1), match="Pass key=")
    assert op(np.float32(2)) == 2
    assert torch.equal(before, torch.get_rng_state())


def test_ops_on_different_threads_do_not_disturb_each_other():
    def slow_noise(x):
        first = torch.rand(2)
        time.sleep(0.001)
        return x + first + torch.rand(2)

    def slow_identity(x):
        time.sleep(0.001)
        return x + 0 * x.sum().item()

    noisy = [functools.partial(jaxops_torch.from_torch(slow_noise), key=KEY) for _ in range(2)]
    ops, x = [*noisy, jaxops_torch.from_torch(slow_identity)], normal(2)
    expected = [[op(x)] * 10 for op in ops]
    with ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(lambda op: [op(x) for _ in range(10)], ops))
    assert_close(actual, expected, tol=0)


def test_another_threads_draws_are_not_blamed_on_the_op():
    def fn(x):
        with ThreadPoolExecutor(1) as other:
            other.submit(torch.rand, 1).result()
        return x + 1

    assert jaxops_torch.from_torch(fn)(1.0) == 2


@pytest.mark.parametrize(
    ("wrap", "max_saved"),
    [(lambda f: f, None), (lambda f: f, 0), (jax.checkpoint, None)],
    ids=["plain", "graph dropped", "checkpoint"],
)
def test_dropouts_gradient_matches_its_mask_under_scan(from_module, wrap, max_saved):
    apply, params, _ = from_module(nn.Dropout(), max_saved=max_saved)

    def layers(x):
        def layer(x, key):
            return apply(params, x, is_train=True, key=key)[0], None

        return jax.lax.scan(wrap(layer), x, jax.random.split(KEY, 2))[0]

    y, (gradient,) = jax.jit(lambda x: value_and_grads(layers, x))(np.ones(200, np.float32))
    assert 25 < np.count_nonzero(y) < 75
    assert_close(gradient, y * normal(200, seed=7))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_batch_norm_updates_once_a_step(from_module, wrap):
    module = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    apply, params, state = from_module(module)
    batches = normal(3, 8, 3)

    def loss(params):
        def step(state, x):
            y, state = apply(params, x, is_train=True, state=state)
            return state, jnp.sin(y).sum()

        final, losses = jax.lax.scan(wrap(step), state, batches)
        return losses.sum(), final

    grads, final = jax.jit(jax.grad(loss, has_aux=True))(params)
    sum(module(tensor(x)).sin().sum() for x in batches).backward()
    assert final["1.num_batches_tracked"] == 3
    assert_close(final, numpy(dict(module.named_buffers())))
    assert_close(grads, numpy({name: p.grad for name, p in module.named_parameters()}))
    assert_close(apply(params, batches[0], state=final), numpy(module.eval()(tensor(batches[0]))))


def tied():
    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    module[2].weight = module[0].weight
    return module


MODULES = {
    "conv": lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Conv1d(3, 2, 2), nn.BatchNorm1d(2)),
    "tied": tied,
    "unused": lambda: Wrapped(lambda m, x: m.a(x), a=nn.Linear(4, 2), b=nn.Linear(1, 1)),
    "gru": lambda: nn.GRU(4, 2),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)),
}


@pytest.mark.parametrize("name", MODULES)
def test_modules_in_training(from_module, name):
    assert_matches_module(from_module, MODULES[name](), normal(2, 3, 4), is_train=True)


def test_torch_checkpoint_recomputes_with_the_calls_weights_and_mask(from_module):
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 2))
    checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    apply, params, _ = from_module(Wrapped(lambda m, x: checkpoint(m.net, x), net=net))
    plain, _, _ = from_module(Wrapped(lambda m, x: m.net(x), net=net))
    assert_same_function(
        lambda *args: apply(*args, is_train=True, key=KEY)[0],
        lambda *args: plain(*args, is_train=True, key=KEY)[0],
        {name: 2 * p for name, p in params.items()},
        normal(2, 4),
    )


def test_attention_with_a_mask_by_keyword(from_module):
    module = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    mask = np.array([[False, False, True], [False, False, False]])
    assert_matches_module(from_module, module, normal(2, 3, 4), src_key_padding_mask=mask)


def test_attention_without_dropout_needs_no_key():
    op, x = jaxops_torch.from_torch(F.scaled_dot_product_attention), normal(1, 2, 3, 4)
    assert_close(op(x, x, x), numpy(F.scaled_dot_product_attention(*[tensor(x)] * 3)))


def test_embedding_with_sparse_gradients(from_module):
    apply, params, _ = from_module(nn.Embedding(5, 2, sparse=True))
    indices = np.array([4, 1, 4], np.int32)
    assert_same_function(lambda p: apply(p, indices), lambda p: p["weight"][indices], params)


def test_params_hold_each_trainable_tensor_once(from_module):
    module = tied()
    module[2].bias.requires_grad_(False)
    assert list(from_module(module)[1]) == ["0.weight", "0.bias"]
    assert_matches_module(from_module, module, normal(2, 4))


def test_assigned_and_non_persistent_buffers(from_module, run):
    def fn(self, x):
        self.total = self.total + x
        self.calls += 1
        return torch.sparse.mm(self.swap, self.total[:, None])[:, 0] * self.calls

    total = nn.Buffer(torch.ones(2), persistent=False)
    swap = nn.Buffer(torch.eye(2).flip(0).to_sparse())
    apply, params, state = from_module(Wrapped(fn, total=total, swap=swap, calls=0))
    step = run(lambda state: apply(params, np.float32([1, 2]), is_train=True, state=state))
    assert_close(step(step(state)[1]), (np.array([5, 3]), {"total": np.array([3, 5])}))


def test_the_module_and_the_op_are_independent(from_module):
    module = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Dropout())
    module[0].bias.requires_grad_(False)
    module[2].eval()
    original, x = copy.deepcopy(module), normal(4, 3)
    apply, params, state = from_module(module)
    jax.grad(lambda p: apply(p, x, is_train=True, key=KEY)[0].sum())(params)
    apply(params, x)
    assert [m.training for m in module.modules()] == [True, True, True, False]
    assert all(p.grad is None for p in module.parameters())
    assert_close(numpy(dict(module.state_dict())), numpy(dict(original.state_dict())), tol=0)

    for value in module.state_dict().values():
        value.add_(1)
    module[1].eps = 10.0
    for value in state.values():
        value.delete()
    assert_close(apply(params, x), numpy(original.eval()(tensor(x))))


def test_module_with_declared_shapes(from_module):
    apply, params, _ = from_module(nn.BatchNorm1d(3), infer=lambda x: x)
    _, state = apply(params, normal(4, 3), is_train=True)
    assert_close(state["running_mean"], 0.1 * normal(4, 3).mean(0))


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
        (lambda t: t.from_torch(torch.sin)("a"), "is a str.*use a keyword"),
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


class Closures(nn.Module):
    """It reaches itself through a lambda, and through a hook as a perceptual loss does."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.seen = nn.Linear(3, 2), nn.BatchNorm1d(2), {}
        self.layers = lambda x: self.norm(self.linear(x))
        self.linear.register_forward_hook(lambda _, __, y: self.seen.update(features=y))

    def forward(self, x):
        return self.layers(x) * self.seen["features"]


def test_lambdas_and_hooks_follow_the_copy(from_module, run):
    module, x = Closures(), normal(4, 3)
    apply, params, _ = from_module(module)
    params = jax.tree.map(lambda p: p + 0.5, params)
    actual = run(lambda p: value_and_grads(lambda p: apply(p, x, is_train=True)[0], p))(params)
    assert module.norm.num_batches_tracked == 0
    call = functools.partial(torch.func.functional_call, module, args=(tensor(x),))
    assert_close(actual, torch_value_and_grads(call, params), tol=1e-4)


def test_a_module_that_reaches_its_original_is_refused(from_module):
    outside = []

    class Leaky(nn.Linear):
        def forward(self, x):
            return x @ outside[0].weight

    outside.append(Leaky(3, 3))
    apply, params, _ = from_module(outside[0])
    with pytest.raises(ValueError, match="a weight of the original module"):
        apply(params, normal(2, 3))


def test_a_tensor_cached_in_the_trial_run_is_explained(from_torch):
    cache = {}
    op = from_torch(lambda x: x + cache.setdefault("ones", torch.ones_like(x)))
    with pytest.raises(TypeError, match="Pass `infer`"):
        op(normal(3))
