"""The eight workloads on a GPU, beside Warp, Taichi, PyTorch, torch.compile and JAX.

Each figure is the median wall time of value plus gradient, from inputs on the device to results on
the device, waited for. All processes first compile side by side, and are then timed one at a time.
`--rehearse` tries this script without a GPU, on the simulator and the peers' CPU code.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import undertow as ut
from benchmarks.subjects import cases, enlarged, ours

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
COPIES = {"nbody": 4, "wave": 8, "springs": 64}  # that fill a GPU; 16 of any other workload


def in_undertow(name, inputs, device):
    device = "cuda-sim" if device == "cpu" else device
    a = {k: ut.asarray(v, device=device) if np.ndim(v) else v for k, v in inputs.items()}
    program, wrt = ours.PROGRAMS[name], cases.CASES[name].wrt
    varied = {k: a[k] for k in wrt}

    @ut.jit
    @ut.value_and_grad
    def loss(varied):
        return ours.weighted_sum(program(a | varied).reshape(-1), a["weight"].reshape(-1))

    def run():
        _, gradients = loss(varied)
        ut.synchronize()
        return [gradients[k] for k in wrt]

    return run, np.asarray


def in_warp(name, inputs, device, captured=False):
    import peer_warp
    import warp as wp

    (a, model), tape = peer_warp.load(name, inputs, device), wp.Tape()

    def differentiate():
        tape.reset()
        with tape:
            out = model(True)
        tape.backward(grads={out: a["weight"]})

    if captured:
        differentiate()  # This loads the kernels, and leaves gradients for the graph to clear.
        with wp.ScopedCapture() as capture:
            differentiate()
        differentiate = functools.partial(wp.capture_launch, capture.graph)

    def run():
        differentiate()
        wp.synchronize()
        return [a[k].grad for k in cases.CASES[name].wrt]

    return run, lambda gradient: gradient.numpy()


@functools.cache
def taichi_on(device):
    import taichi as ti

    ti.init(arch=getattr(ti, device), enable_fallback=False)
    return ti


def in_taichi(name, inputs, device):
    import peer_taichi

    ti = taichi_on(device)
    a, _, differentiate = peer_taichi.load(name, inputs)

    def run():
        differentiate()
        ti.sync()
        return [a[k].grad for k in cases.CASES[name].wrt]

    return run, lambda gradient: gradient.to_numpy()


def in_torch(name, inputs, device, compiled=False):
    import peer_torch
    import torch

    def nbody(a, wrap):  # in one piece: the blocks of rows that suit a CPU starve a GPU
        @wrap
        def model(pos, mass):
            d = pos[:, None, :] - pos[:, :, None]
            inverse = torch.rsqrt(d[0] * d[0] + d[1] * d[1] + d[2] * d[2] + cases.SOFTENING)
            return (d * (mass * inverse**3)).sum(dim=2).T

        return lambda: model(a["pos"].T.contiguous(), a["mass"])

    a = {
        k: torch.tensor(v, dtype=torch.int64 if v.dtype.kind == "i" else None).to(device)
        for k, v in inputs.items()
        if np.ndim(v)
    }
    varied = [a[k].requires_grad_() for k in cases.CASES[name].wrt]
    build = nbody if name == "nbody" else getattr(peer_torch, name)
    with torch.device(device):
        model = build(inputs | a, torch.compile if compiled else peer_torch.eager)

    def run():
        if name == "raymarch":  # it makes tensors as it goes
            with torch.device(device):
                out = model()
        else:
            out = model()
        gradients = torch.autograd.grad(torch.dot(out.flatten(), a["weight"].flatten()), varied)
        getattr(torch, device).synchronize()
        return gradients

    return run, lambda gradient: gradient.cpu().numpy()


def in_jax(name, inputs, device):
    import jax
    import peer_jax

    def nbody(a):  # in one piece, as above
        d = [x[None, :] - x[:, None] for x in a["pos"].T]
        s = a["mass"] * jax.lax.rsqrt(sum(e * e for e in d) + cases.SOFTENING) ** 3
        return jax.numpy.stack([(s * e).sum(axis=1) for e in d], axis=1)

    special = {"nbody": nbody, "scatter_mul": peer_jax.scatter_mul_by_logs}
    model, wrt = special.get(name) or getattr(peer_jax, name), cases.CASES[name].wrt
    data = {k: jax.device_put(v, jax.devices(device)[0]) for k, v in inputs.items() if np.ndim(v)}
    varied = {k: data.pop(k) for k in wrt}
    loss = jax.jit(jax.value_and_grad(lambda p, d: (model(inputs | p | d) * d["weight"]).sum()))

    def run():
        _, gradients = jax.block_until_ready(loss(varied, data))
        return [gradients[k] for k in wrt]

    return run, np.asarray


LIBRARIES = {
    "undertow": in_undertow,
    "Warp": in_warp,
    "Warp-graph": functools.partial(in_warp, captured=True),
    "Taichi": in_taichi,
    "PyTorch": in_torch,
    "torch.compile": functools.partial(in_torch, compiled=True),
    "JAX": in_jax,
}


def median_seconds(run, budget=0.3):
    times, end = [], time.perf_counter() + budget
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(library, jobs, compiled, timing):
    """For each (size, name): its time, and a sample of its gradients."""
    ready = {}
    for size, name in jobs:
        inputs = cases.CASES[name].inputs("small" if size == "small" else "full")
        if size == "large":
            inputs = enlarged(name, inputs, COPIES.get(name, 16))
        try:
            run, to_numpy = LIBRARIES[library](name, inputs, "cpu" if size == "small" else "cuda")
            ready[size, name] = run, np.concatenate([to_numpy(g).ravel()[:99999] for g in run()])
        except Exception as error:
            print(f"{library} failed on {name}, {size}: {str(error)[:300]!r}", flush=True)
    compiled.wait()
    with timing:
        return {job: (median_seconds(run), sample) for job, (run, sample) in ready.items()}


def compare(libraries, sizes, names, processes):
    context = multiprocessing.get_context("spawn")
    # torch.compile would make sizes dynamic on seeing a second one.
    shares = [
        [(size, name) for name in names[k::processes]] for size in sizes for k in range(processes)
    ]
    tasks = [(library, share) for library in libraries for share in shares if share]
    with context.Manager() as manager, ProcessPoolExecutor(len(tasks), context) as pool:
        gates = manager.Barrier(len(tasks)), manager.Lock()
        futures = [(task[0], pool.submit(measure, *task, *gates)) for task in tasks]
        found = {(library, *job): x for library, f in futures for job, x in f.result().items()}
    for size in sizes:
        print(f"\n| {size}, ms | {' | '.join(libraries)} | fastest peer / undertow | difference |")
        print("|---" * (len(libraries) + 3) + "|")
        ratios = [report(name, [found.get((x, size, name)) for x in libraries]) for name in names]
        print(f"geometric mean: {np.exp(np.mean(np.log(ratios))):.2f}")


def report(name, results):
    ours, *peers = results
    peers = [peer for peer in peers if peer] if ours else []
    ratio = min((seconds / ours[0] for seconds, _ in peers), default=np.nan)
    gaps = [np.linalg.norm(sample - ours[1]) / np.linalg.norm(sample) for _, sample in peers]
    times = " | ".join(f"{1e3 * result[0]:.3f}" if result else "-" for result in results)
    print(f"| {name} | {times} | {ratio:.2f} | {max(gaps, default=np.nan):.0e} |")
    return ratio


def bandwidth():
    """Bytes that must move, over the time of launches that follow one another without a wait."""

    def rate(arrays, launch):
        def twenty():
            for _ in range(20):
                launch()
            ut.synchronize()

        twenty()
        return 20 * arrays * x.size * 4 / median_seconds(twenty) / 1e9

    rng = np.random.default_rng(0)
    x, y, out = (ut.asarray(rng.standard_normal(1 << 26, np.float32), device="cuda") for _ in "xyz")
    rows = {n: [a.reshape(-1, n) for a in (x, out)] for n in (64, 256, 1024, 4096)}
    limit = rate(2, lambda: out.__setitem__(..., x))
    rates = {
        "the driver's copy": limit,
        "pointwise": rate(3, lambda: ours.pointwise_kernel(x, y, out)),
    }
    for n, pair in rows.items():
        rates[f"softmax, rows of {n}"] = rate(2, lambda pair=pair: ours.softmax_kernel(*pair))
    print("\n| forward, 256 MiB an array | GB/s | of the copy |\n|---|---|---|")
    for label, value in rates.items():
        print(f"| {label} | {value:.0f} | {value / limit:.0%} |")
    few = [a[:32] for a in (x, y, out)]
    ours.pointwise_kernel(*few)
    cost = median_seconds(lambda: [ours.pointwise_kernel(*few) for _ in range(100)]) * 1e4
    print(f"\na launch takes the host {cost:.1f} us")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases.CASES, default=list(cases.CASES))
    parser.add_argument(
        "--peers", nargs="*", choices=list(LIBRARIES)[1:], default=list(LIBRARIES)[1:]
    )
    parser.add_argument("--sizes", nargs="+", choices=["full", "large"], default=["full"])
    parser.add_argument("--processes", type=int, default=1, help="for each library and size")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if options.rehearse:
        compare(["undertow", *options.peers], ["small"], options.cases, options.processes)
        return
    try:
        ut.empty(1, device="cuda")
    except RuntimeError as error:
        print(f"skipped: {error}")
        return
    compare(["undertow", *options.peers], options.sizes, options.cases, options.processes)
    bandwidth()


if __name__ == "__main__":
    main()
