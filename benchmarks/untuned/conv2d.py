"""Convolution: two padded 3 x 3 layers, 16-32-16 channels, on eight 64 x 64 images."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import undertow as ut

WRT = (2, 3, 4, 5)


def inputs(rng: np.random.Generator) -> Any:
    args = list(rng.standard_normal((2, 8, 16, 64, 64), np.float32))
    for n, m in (16, 32), (32, 16):
        args += [np.float32(rng.normal(0, (9 * n) ** -0.5, (m, n, 3, 3)))]
        args += [np.float32(rng.normal(0, 0.1, m))]
    return tuple(args)


@ut.kernel
def convolve(image: Any, w: Any, b: Any, out: Any) -> None:
    batch, channels, height, width = image.shape
    for n, o, y, x in ut.parallel(batch, w.shape[0], height, width):
        total = b[o]
        for c in range(channels):
            for i in range(3):
                for j in range(3):
                    if 0 <= y + i - 1 < height and 0 <= x + j - 1 < width:
                        total += w[o, c, i, j] * image[n, c, y + i - 1, x + j - 1]
        out[n, o, y, x] = max(total, 0.0)


def in_undertow(image: Any, target: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
    for w, b in (w1, b1), (w2, b2):
        out = ut.empty((image.shape[0], w.shape[0], *image.shape[2:]), image.dtype)
        convolve(image, w, b, out)
        image = out
    return ut.mean(ut.sqrt((image - target) ** 2 + 0.01))


def in_jax(image: Any, target: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
    for w, b in (w1, b1), (w2, b2):
        image = jax.nn.relu(jax.lax.conv(image, w, (1, 1), "SAME") + b[:, None, None])
    return jnp.sqrt((image - target) ** 2 + 0.01).mean()


def in_torch(image: Any, target: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
    from torch.nn.functional import conv2d

    for w, b in (w1, b1), (w2, b2):
        image = conv2d(image, w, b, padding=1).relu()
    return ((image - target) ** 2 + 0.01).sqrt().mean()
