"""Stock Transformers architectures, built tiny from their configs and called with defaults."""

import functools
import pathlib
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal
from torch_adapter.helpers import (
    KEY,
    assert_matches_torch,
    jaxops_torch,
    numpy,
    seed_like,
    tensor,
    torch,
)

hf = pytest.importorskip("transformers")

pytestmark = [
    pytest.mark.heavy,
    # Python 3.15 warns about `kernels`, a compiled package that Transformers imports.
    pytest.mark.filterwarnings("ignore:.*multiple Py_tp_repr:DeprecationWarning"),
]

IDS = np.array([[3, 9, 4, 1, 7], [8, 2, 2, 6, 5]], np.int32)
SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
TOKENS = {"vocab_size": 12, "bos_token_id": 0, "eos_token_id": 0}


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=8, n_layer=2, n_head=2, **TOKENS))


def mistral():
    config = hf.MistralConfig(num_key_value_heads=1, sliding_window=3, **SIZES, **TOKENS)
    return hf.MistralForCausalLM(config)


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=12, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def bert():
    return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=12, **SIZES))


def wav2vec2():
    convolutions = {"conv_dim": (4, 4), "conv_stride": (2, 2), "conv_kernel": (4, 2)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    masks = {"mask_time_prob": 0.3, "mask_time_length": 2}
    config = hf.Wav2Vec2Config(vocab_size=12, **convolutions, **positions, **masks, **SIZES)
    return hf.Wav2Vec2ForCTC(config)


def resnet():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    return hf.ResNetForImageClassification(config)


LABELS, MASK = np.int32([1, 0]), np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
CALLS = {
    gpt2: {"input_ids": IDS, "labels": IDS},
    t5: {"input_ids": IDS, "attention_mask": MASK, "labels": IDS[:, :3]},
    bert: {"input_ids": IDS, "attention_mask": MASK, "labels": LABELS},
    wav2vec2: {"input_values": normal(2, 80), "labels": IDS[:, :2]},
    resnet: {"pixel_values": normal(2, 3, 16, 16), "labels": LABELS},
}


def tensors(keywords):
    return {k: tensor(v, torch.long if v.dtype.kind == "i" else None) for k, v in keywords.items()}


@pytest.mark.parametrize("is_train", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("make", CALLS)
def test_values_and_gradients(make, is_train):
    model = make().train(is_train)
    apply, params, _ = jaxops_torch.from_torch_module(model)

    def objective(params, inputs):
        if is_train:
            output, state = apply(params, **inputs, is_train=True, key=KEY)
        else:
            output, state = apply(params, **inputs), None
        return output.loss + jnp.sum(output.logits * normal(*output.logits.shape)), (output, state)

    grads, (ours, state) = jax.jit(jax.grad(objective, has_aux=True))(params, CALLS[make])
    seed_like(KEY)
    theirs = model(**tensors(CALLS[make]))
    (theirs.loss + (theirs.logits * tensor(normal(*theirs.logits.shape))).sum()).backward()
    assert (type(ours), list(ours.keys())) == (type(theirs), list(theirs.keys()))
    assert_close((ours.loss, ours["logits"], ours[1]), numpy((theirs.loss, *[theirs.logits] * 2)))
    expected = {k: 0 * p if p.grad is None else p.grad for k, p in model.named_parameters()}
    assert_close(grads, numpy(expected))
    if is_train:
        assert_close(state, numpy(dict(model.named_buffers())))


@pytest.mark.parametrize("make", [gpt2, mistral])
def test_a_decoders_cache_goes_in_and_out(make):
    model = make().eval()
    apply, params, _ = jaxops_torch.from_torch_module(model)

    def stepwise(call, params):
        cache = call(params, IDS[:, :3], cache=None).cache
        cache = call(params, IDS[:, 3:4], cache=cache).cache
        return call(params, IDS[:, 4:], cache=cache).logits

    def whole(params):
        return torch.func.functional_call(model, params, tensor(IDS).long()).logits[:, 4:]

    assert_matches_torch(
        functools.partial(stepwise, jax.jit(apply)), whole, params, wrap=lambda f: f
    )


def test_the_callers_empty_cache_stays_empty():
    model, empty = gpt2().eval(), hf.DynamicCache()
    apply, params, _ = jaxops_torch.from_torch_module(model)
    call = jax.jit(lambda ids: apply(params, ids, cache=empty).cache)
    expected = model(tensor(IDS).long()).cache.layers[1].keys
    for _ in range(2):
        assert_close(call(IDS).layers[1].keys, numpy(expected))
    assert empty.get_seq_length() == 0


def test_an_encoder_decoders_cache_goes_in_and_out():
    model = t5().eval()
    apply, params, _ = jaxops_torch.from_torch_module(model)
    first = jax.jit(apply)(params, IDS, decoder_input_ids=IDS[:, :2])
    second = apply(
        params,
        encoder_outputs=hf.modeling_outputs.BaseModelOutput(first.encoder_last_hidden_state),
        decoder_input_ids=IDS[:, 2:3],
        cache=first.cache,
    )
    expected = model(**tensors({"input_ids": IDS, "decoder_input_ids": IDS[:, :3]})).logits
    assert_close(second.logits, numpy(expected[:, 2:]))


@pytest.mark.parametrize("make", [gpt2, bert])
def test_per_example_gradients(make):
    model, calls = make().eval(), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    apply, params, _ = jaxops_torch.from_torch_module(model)
    labels = CALLS[make]["labels"]
    each = jax.grad(lambda p, ids, labels: apply(p, ids[None], labels=labels[None]).loss)
    step = jax.jit(jax.vmap(each, (None, 0, 0)))
    jax.block_until_ready(step(params, IDS, labels))
    calls.clear()
    grads = jax.block_until_ready(step(params, IDS, labels))
    assert len(calls) == 1
    for i in range(2):
        loss = model(**tensors({"input_ids": IDS[i : i + 1], "labels": labels[i : i + 1]})).loss
        expected = torch.autograd.grad(loss, list(model.parameters()))
        assert_close([grads[name][i] for name, _ in model.named_parameters()], numpy(expected))


def test_the_soft_prompt_example(default_promotion):
    pytest.importorskip("optax")
    example = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "examples/soft_prompt.py"))
    config = hf.GPT2Config(n_embd=32, n_layer=1, n_head=2, initializer_range=0.5, **TOKENS)
    model, target = hf.GPT2LMHeadModel(config).eval(), [3, 9, 4]
    prompt = example["optimise"](model, target, steps=100)
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    assert model.generate(inputs_embeds=tensor(prompt)[None], **options).tolist() == [target]
