"""Train a small denoiser whose last layer is a SciPy sparse solve, all in one jitted step.

A few convolutions make a first guess at the clean picture, and say how strongly each pixel should
be tied to its neighbours. The solve then smooths the guess along those ties, but not across edges.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
import scipy.sparse.linalg
import skimage
from PIL import Image, ImageOps
from tqdm import trange

import jaxops

NOISE = 0.1
CHANNELS = (3, 24, 24, 3 + 2)  # The last layer gives a correction, and ties down and to the right.
LAYOUT = ("NHWC", "HWIO", "NHWC")
BATCH, PATCH = 4, 32
LARGEST_SIDE = 640


@jaxops.custom_op(signature="(h,w,c),(h,w,2)->(h,w,c)", host_dtype=np.float64)
def smooth(image, ties, *, ctx):
    """The `u` that minimises `|u - image|² + Σ tie * (u - neighbour's u)²`."""
    _, width, colours = image.shape
    ties[-1, :, 0] = ties[:, -1, 1] = 0  # The arrays are ours to change.
    down, right = ties[..., 0].ravel(), ties[..., 1].ravel()
    diagonal = 1 + down + right + np.roll(down, width) + np.roll(right, 1)
    bands = [diagonal, -down[:-width], -down[:-width], -right[:-1], -right[:-1]]
    matrix = scipy.sparse.diags_array(bands, offsets=[0, width, -width, 1, -1], format="csc")
    ctx.lu = scipy.sparse.linalg.splu(matrix, "MMD_AT_PLUS_A")  # Backward reuses the factors.
    return ctx.lu.solve(image.reshape(-1, colours)).reshape(image.shape)


@smooth.def_backward
def _(grad, output, ctx):
    adjoint = ctx.lu.solve(grad.reshape(-1, grad.shape[-1])).reshape(grad.shape)
    ties = np.zeros((*grad.shape[:2], 2))
    ties[:-1, :, 0] = -(np.diff(adjoint, axis=0) * np.diff(output, axis=0)).sum(-1)
    ties[:, :-1, 1] = -(np.diff(adjoint, axis=1) * np.diff(output, axis=1)).sum(-1)
    return adjoint, ties


def denoise(layers, noisy):
    x = (noisy - 0.5) * 4
    for i, (kernel, bias) in enumerate(layers):
        x = jaxops.pad(jaxops.relu(x) if i else x, {1: 1, 2: 1}, "reflect")
        x = jaxops.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=LAYOUT)
        x = jaxops.add(x, bias)
    return smooth(noisy + x[..., :3] / 8, jaxops.softplus(x[..., 3:]))


def new_layer(inputs, outputs, rng):
    scale = 0 if outputs == CHANNELS[-1] else (9 * inputs) ** -0.5  # So it starts as a plain blur.
    return jnp.asarray(rng.normal(0, scale, (3, 3, inputs, outputs))), jnp.zeros(outputs)


def train(photographs, steps, rng):
    layers = [new_layer(*sizes, rng) for sizes in itertools.pairwise(CHANNELS)]
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))

    @jax.jit
    def step(layers, state, noisy, clean):
        def loss(layers):
            return jaxops.abs_criterion(denoise(layers, noisy), clean)

        value, gradients = jax.value_and_grad(loss)(layers)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(layers, updates), state, value

    state = optimizer.init(layers)
    for _ in (progress := trange(steps, desc="training")):
        clean = np.stack([random_patch(photographs, rng) for _ in range(BATCH)])
        layers, state, loss = step(layers, state, add_noise(clean, rng), clean)
        progress.set_postfix(loss=f"{loss:.4f}", refresh=False)
    return layers


def random_patch(photographs, rng):
    photograph = photographs[rng.integers(len(photographs))]
    top, left = rng.integers(np.array(photograph.shape[:2]) - PATCH)
    patch = photograph[top : top + PATCH, left : left + PATCH, rng.permutation(3)]
    return np.rot90(patch, rng.integers(4))


def add_noise(clean, rng):
    return clean + NOISE * rng.standard_normal(clean.shape, np.float32)


def read_picture(path):
    try:
        picture = ImageOps.exif_transpose(Image.open(path))
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{error}. Give a PNG or JPEG file.") from None
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    picture = picture.convert("RGB")
    picture.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    if min(picture.size) < 2:
        raise argparse.ArgumentTypeError("the picture must be at least 2 pixels each way.")
    return np.asarray(picture)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--image", type=read_picture, help=f"a picture to test on, shrunk to {LARGEST_SIDE} pixels"
    )
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--output", default="denoised.png")
    options = parser.parse_args()

    rng, data = np.random.default_rng(0), skimage.data
    photographs = [data.astronaut(), data.coffee(), data.rocket(), data.immunohistochemistry()]
    layers = train([skimage.img_as_float32(p) for p in photographs], options.steps, rng)

    # The settings above were chosen on other photographs than this, so it is a fair test.
    unseen = data.hubble_deep_field()[:320, :480]
    clean = skimage.img_as_float32(unseen if options.image is None else options.image)
    noisy = add_noise(clean, rng)

    def psnr(picture):
        return -10 * np.log10(np.mean((picture.clip(0, 1) - clean) ** 2))

    blurs = [skimage.filters.gaussian(noisy, s, channel_axis=-1) for s in np.arange(0.3, 3, 0.05)]
    pictures = {
        "noisy": noisy,
        "best Gaussian blur": max(blurs, key=psnr),
        "trained": np.asarray(jax.jit(denoise)(layers, noisy[None])[0]),
    }
    for name, picture in pictures.items():
        print(f"{name:>18}: {psnr(picture):.2f} dB")
    side_by_side = np.hstack(list(pictures.values())).clip(0, 1)
    Image.fromarray(skimage.img_as_ubyte(side_by_side)).save(options.output)
    print(f"wrote {options.output}: {', '.join(pictures)}")


if __name__ == "__main__":
    main()
