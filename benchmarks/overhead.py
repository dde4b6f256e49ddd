"""What a launch, a recorded launch and a warm start cost, beside their peers in the same run.

python -m benchmarks.overhead
"""

import compileall
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import jax
import numpy as np
import torch

import undertow as ut
import undertow.torch

CHAIN = 200

FIRST_GRADIENT = """
import numpy as np
import undertow as ut

@ut.kernel
def pointwise(x, y, out):
    for i in ut.parallel(x.shape[0]):
        t = ut.tanh(x[i] * y[i])
        u = t + ut.exp(-x[i] * x[i]) * ut.sin(3.0 * y[i])
        out[i] = ut.sqrt(1.0 + u * u) if x[i] > 0.0 else 0.5 * u * t

def loss(x, y):
    out = ut.empty_like(x)
    pointwise(x, y, out)
    return ut.sum(out)

ut.value_and_grad(loss, argnums=(0, 1))(np.ones(1000, np.float32), np.ones(1000, np.float32))
"""


@ut.kernel
def increment(x):
    for i in ut.parallel(x.shape[0]):
        x[i] += 1.0


@ut.kernel
def square(x):
    for i in ut.parallel(x.shape[0]):
        x[i] *= x[i]


def least(ours, theirs, number, repeat):
    """The least seconds for one call of each. They take turns, so both meet the same noise."""
    times = [[timeit.timeit(f, number=number) for f in (ours, theirs)] for _ in range(repeat)]
    return np.min(times, axis=0) / number


def launch(x):
    theirs, add = jax.numpy.zeros(16), jax.jit(lambda x: x + 1)
    return 1e6 * least(lambda: increment(x), lambda: add(theirs).block_until_ready(), 200, 200)


def recorded(ours, theirs, prepare=lambda f: f):
    """Forward and backward through a chain of operations on 16 floats, for each operation."""

    def chain(step, x):
        for _ in range(CHAIN):
            x = step(x)
        return x.sum()

    gradient, start = prepare(ut.grad(lambda x: chain(ours, x))), np.ones(16, np.float32)
    return (1e6 / CHAIN) * least(
        lambda: gradient(start),
        lambda: chain(theirs, torch.ones(16, requires_grad=True)).backward(),
        number=1,
        repeat=100,
    )


def in_place(kernel):
    return lambda x: kernel(x) or x


class Square(torch.autograd.Function):
    """The least glue that would do for one kernel and its derivative."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


class Model:
    """A method may do anything with `self`, so `wrap` runs its Python at each call."""

    def step(self, x):
        square(x)
        return x


def wrapped(step):
    f, x, g = ut.torch.wrap(step), torch.ones(16, requires_grad=True), torch.ones(16)
    return 1e6 * least(lambda: f(x).backward(g), lambda: Square.apply(x).backward(g), 50, 50)


def warm_start():
    """Whole processes, with the package byte-compiled as an installer leaves it."""
    compileall.compile_dir(Path(ut.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "first_gradient.py")).write_text(FIRST_GRADIENT)
        environment = os.environ | {"UNDERTOW_CACHE_DIR": folder}

        def run(*args):
            return lambda: subprocess.run([sys.executable, *args], env=environment, check=True)

        start = time.perf_counter()
        run(script)()
        print(
            f"With an empty cache, the first gradient took {time.perf_counter() - start:.2f} s.\n"
        )
        return 1e3 * least(run(script), run("-c", "import numpy"), 1, 15)


def main():
    rows = {
        "launch, NumPy array (us) | `jax.jit`": launch(np.zeros(16, np.float32)),
        "launch, `ut.Array` (us) | `jax.jit`": launch(ut.zeros(16, ut.f32)),
        "recorded linear kernel (us) | `x + 1`": recorded(in_place(increment), lambda x: x + 1.0),
        "recorded in-place square (us) | `x * x`": recorded(in_place(square), lambda x: x * x),
        "recorded `x * x` on the host (us) | `x * x`": recorded(lambda x: x * x, lambda x: x * x),
        "the same under `ut.jit` (us) | `x * x`": recorded(
            lambda x: x * x, lambda x: x * x, ut.jit
        ),
        "`torch.wrap`, replayed (us) | `autograd.Function`": wrapped(in_place(square)),
        "`torch.wrap`, run each time (us) | `autograd.Function`": wrapped(Model().step),
        "process to a first gradient, warm cache (ms) | `import numpy`": warm_start(),
    }
    print("| measure | peer | undertow | peer's | ratio |\n|---|---|---|---|---|")
    for name, (ours, theirs) in rows.items():
        print(f"| {name} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
