"""A soft prompt for a pretrained language model, optimised with Optax.

The model is PyTorch's, and stays frozen. JAX learns a few input vectors after which it says a given
sentence. The first run downloads distilgpt2, about 350 MB.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers

from jaxops.torch import from_torch_module

MODEL = "distilbert/distilgpt2"
SENTENCE = " Gradients flow from PyTorch into JAX."
PROMPT_LENGTH = 8


def optimise(model, target, steps):
    """The vectors after which `model` continues with the token ids `target`."""
    # Frozen parameters are constants of `apply`, so `params` is empty and no call copies them.
    apply, params, _ = from_torch_module(model.requires_grad_(False))
    embeddings = model.get_input_embeddings().weight.numpy()
    labels = jnp.array([[-100] * PROMPT_LENGTH + target])  # The loss skips -100.
    optimiser = optax.adam(0.3 * embeddings.std())

    def loss(prompt):
        inputs = jnp.concatenate([prompt, embeddings[target]])
        return apply(params, inputs_embeds=inputs[None], labels=labels).loss

    @jax.jit
    def step(prompt, state):
        value, gradient = jax.value_and_grad(loss)(prompt)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(prompt, updates), state, value

    prompt = jnp.asarray(np.random.default_rng(0).choice(embeddings, PROMPT_LENGTH))
    state = optimiser.init(prompt)
    for count in range(steps):
        prompt, state, value = step(prompt, state)
        if count % 10 == 0:
            print(f"step {count:3d}  loss {value:.4f}")
    return prompt


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    target = tokenizer.encode(SENTENCE)
    prompt = optimise(model, target, steps)

    said = model.generate(
        inputs_embeds=torch.tensor(np.asarray(prompt))[None],
        max_new_tokens=len(target),
        do_sample=False,
        pad_token_id=tokenizer.eos_token_id,
    )
    print(f"After the prompt, the model says:{tokenizer.decode(said[0])}")


if __name__ == "__main__":
    main()
