"""Modules: their modes, parameters and state."""

import copy
import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_fails, assert_same_function, normal, value_and_grads
from torch_adapter.helpers import (
    KEY,
    Wrapped,
    assert_matches_module,
    jaxops_torch,
    nn,
    numpy,
    tensor,
    torch,
    torch_value_and_grads,
)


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
        return torch.sparse.mm(self.swap, self.total[:, None])[:, 0]

    total = nn.Buffer(torch.ones(2), persistent=False)
    swap = nn.Buffer(torch.eye(2).flip(0).to_sparse())
    apply, params, state = from_module(Wrapped(fn, total=total, swap=swap))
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


@dataclasses.dataclass(frozen=True, slots=True)
class Holder:
    fn: object


@pytest.mark.parametrize(
    ("hold", "find"),
    [
        (Holder, lambda held: held.fn),
        (lambda fn: [Wrapped(fn)], lambda held: held[0].fn),
        (lambda fn: {fn: 1}, lambda held: next(iter(held))),
        (lambda fn: frozenset([fn]), lambda held: next(iter(held))),
        (lambda fn: types.MethodType(lambda _: fn(), 1), lambda held: held),
        (lambda fn: lambda fn=fn: fn(), lambda held: held),
    ],
)
def test_a_lambda_sees_the_copys_mode_wherever_it_is_held(hold, find):
    module = Wrapped(lambda m, x: x * find(m.held)(), w=nn.Parameter(torch.ones(())))
    module.held = hold(lambda: 10 if module.training else 2)
    apply, params, _ = jaxops_torch.from_torch_module(module)
    assert apply(params, np.float32(1)) == 2
    assert module.training


def test_a_module_that_reaches_its_original_is_refused(from_module):
    outside = []

    class Leaky(nn.Linear):
        def forward(self, x):
            return x @ outside[0].weight

    outside.append(Leaky(3, 3))
    apply, params, _ = from_module(outside[0])
    with pytest.raises(ValueError, match="a weight of the original module"):
        apply(params, normal(2, 3))


@pytest.mark.parametrize("was_training", [True, False])
@pytest.mark.parametrize("is_train", [True, False])
def test_submodules_keep_their_modes_in_the_modules_own(was_training, is_train):
    parts = [Wrapped(lambda m, x: 2 * x + m.training) for _ in range(2)]
    module = nn.Sequential(*parts).train(was_training)
    module[0].train(not was_training)
    apply, params, _ = jaxops_torch.from_torch_module(module)
    if is_train != was_training:
        module.train(is_train)
    assert_close(apply(params, 0.0, is_train=is_train), module(0.0))


def test_a_frozen_batch_norm_stays_frozen():
    module = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2), nn.BatchNorm1d(2))
    module[0].eval()
    apply, params, _ = jaxops_torch.from_torch_module(module)
    expected = module(tensor(normal(4, 2))), dict(module.named_buffers())
    assert_close(apply(params, normal(4, 2), is_train=True), numpy(expected))


def test_a_change_of_mode_that_writes_to_a_weight_is_refused():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += 1
            return super().train(mode)

    module, x = Merging(3, 2), normal(3)
    apply, params, _ = jaxops_torch.from_torch_module(module)
    assert_fails(apply, params, x, match=r"train\(False\) writes to `weight`", raises=ValueError)
    assert_close(apply(params, x, is_train=True)[0], numpy(module(tensor(x))))


def test_the_older_weight_norm():
    with pytest.warns(FutureWarning):
        module = nn.utils.weight_norm(nn.Linear(4, 2))
    assert_matches_module(jaxops_torch.from_torch_module, module, normal(3, 4))


def test_a_closures_plain_variables_stay_its_owners():
    scale = 1
    apply, params, _ = jaxops_torch.from_torch_module(Wrapped(lambda m, x: x * scale))
    assert apply(params, 1.0) == 1
    scale = 2
    assert (apply(params, 1.0), scale) == (2, 2)
