"""Dense contraction: a 128-256-256-10 perceptron on 4,096 samples, with cross-entropy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import undertow as ut

WRT = (2, 3, 4, 5, 6, 7)


def inputs(rng: np.random.Generator) -> Any:
    args = [rng.standard_normal((4096, 128), np.float32), rng.integers(0, 10, 4096)]
    for n, m in (128, 256), (256, 256), (256, 10):
        args += [np.float32(rng.normal(0, n**-0.5, (n, m))), np.float32(rng.normal(0, 0.1, m))]
    return tuple(args)


@ut.kernel
def dense(x: Any, w: Any, b: Any, activate: ut.Const[bool], out: Any) -> None:
    for i, j in ut.parallel(x.shape[0], w.shape[1]):
        total = b[j]
        for k in range(x.shape[1]):
            total += x[i, k] * w[k, j]
        out[i, j] = total * ut.sigmoid(total) if activate else total


@ut.kernel
def cross_entropy(logits: Any, labels: Any) -> Any:
    loss = 0.0
    for i in ut.parallel(logits.shape[0]):
        peak = max(logits[i])
        total = 0.0
        for j in range(logits.shape[1]):
            total += ut.exp(logits[i, j] - peak)
        loss += peak + ut.log(total) - logits[i, labels[i]]
    return loss / logits.shape[0]


def in_undertow(x: Any, labels: Any, w1: Any, b1: Any, w2: Any, b2: Any, w3: Any, b3: Any) -> Any:
    for w, b, activate in (w1, b1, True), (w2, b2, True), (w3, b3, False):
        out = ut.empty((x.shape[0], w.shape[1]), x.dtype)
        dense(x, w, b, activate, out)
        x = out
    return cross_entropy(x, labels)


def in_jax(x: Any, labels: Any, w1: Any, b1: Any, w2: Any, b2: Any, w3: Any, b3: Any) -> Any:
    logits = jax.nn.silu(jax.nn.silu(x @ w1 + b1) @ w2 + b2) @ w3 + b3
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


def in_torch(x: Any, labels: Any, w1: Any, b1: Any, w2: Any, b2: Any, w3: Any, b3: Any) -> Any:
    from torch.nn.functional import cross_entropy, silu

    return cross_entropy(b3.addmm(silu(b2.addmm(silu(b1.addmm(x, w1)), w2)), w3), labels)
