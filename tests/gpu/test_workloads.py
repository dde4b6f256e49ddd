"""The benchmark's eight workloads: right on the device, and free of register spills."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import undertow as ut
from undertow.backends.cuda import Compiled

FOLDER = Path(__file__).parents[2] / "benchmarks" / "workloads"
NAMES = "pointwise softmax scatter_sum scatter_mul nbody wave springs raymarch".split()


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    cases, ours = (importlib.import_module(name) for name in ("cases", "peer_undertow"))

    def value_and_gradients(name, size, device, **changes):
        inputs = cases.CASES[name].inputs(size)
        a = {
            k: ut.asarray(v, device=device) if np.ndim(v) else changes.get(k, v)
            for k, v in inputs.items()
        }

        def loss(varied):
            out = ours.PROGRAMS[name](a | varied)
            return ours.weighted_sum(out.reshape(-1), a["weight"].reshape(-1))

        value, gradients = ut.value_and_grad(loss)({k: a[k] for k in cases.CASES[name].wrt})
        return [value, *gradients.values()]

    return value_and_gradients


@pytest.mark.parametrize("name", NAMES)
def test_against_the_cpu(run, name, gpu):
    for actual, expected in zip(run(name, "full", gpu), run(name, "full", "cpu"), strict=True):
        error = np.linalg.norm(np.asarray(actual) - np.asarray(expected))
        assert error <= 2e-3 * np.linalg.norm(np.asarray(expected))


@pytest.mark.parametrize("name", NAMES)
def test_no_spills_at_full_size(run, name, assembler, monkeypatch):
    seen = set()

    def only_record(compiled, args, threads):
        if compiled not in seen:
            seen.add(compiled)
            assembler.kernels.append((compiled._function, compiled._target, args))

    if name == "scatter_mul":  # its host code chooses kernels by what the first ones find
        monkeypatch.setattr(Compiled, "run", _also(only_record, Compiled.run))
    else:
        monkeypatch.setattr(Compiled, "run", only_record)
    run(name, "full", "cuda-sim", steps=3)
    assert assembler.kernels
    assert assembler.assemble_all() == 0


def _also(first, second):
    return lambda *args: (first(*args), second(*args))
