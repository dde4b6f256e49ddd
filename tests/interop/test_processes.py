"""Living beside other libraries: imports, workers, pickles and the command line."""

import multiprocessing
import subprocess
import sys

import pytest

WORKERS = """
import sys
import numpy as np
import torch
import undertow as ut

@ut.kernel
def total(x):
    s = 0.0
    for i in ut.parallel(x.shape[0]):
        s += ut.sqrt(x[i])
    return s

class Data(torch.utils.data.Dataset):
    def __init__(self, kernel):
        self.kernel = kernel

    def __len__(self):
        return 4

    def __getitem__(self, k):
        return self.kernel(np.full(10**6, float(k * k)))

if __name__ == "__main__":
    data, method = Data(total), sys.argv[1]
    data[0]  # so that the threads are running
    loader = torch.utils.data.DataLoader(data, 4, num_workers=2, multiprocessing_context=method)
    print(*next(iter(loader)).div(10**6).round().int().tolist())
"""

PICKLER = """
import pathlib
import cloudpickle
import undertow as ut

@ut.func
def cube(x):
    return x * x * x

@ut.vjp_of(cube)
def _(x, g):
    return cube(x) * g * 3 / x + 1

@ut.custom
def double(x):
    return 2 * x

@ut.jvp_of(double)
def _(x, dx):
    return double(x), 5 * dx

def make(k):
    @ut.kernel
    def scaled(x):
        return k * cube(x)
    return lambda x: scaled(x) + double(x)

pathlib.Path("pickle").write_bytes(cloudpickle.dumps(ut.grad(make(2.0))))
"""


def run(folder, *args):
    done = subprocess.run([sys.executable, *args], cwd=folder, capture_output=True, text=True)
    return done.stdout.strip() if done.returncode == 0 else done.stderr


def test_no_framework_is_imported_until_it_is_used(tmp_path):
    code = "import sys, undertow as ut; ut.ops.relu(ut.ones(3)); print(*sys.modules)"
    modules = set(run(tmp_path, "-c", code).split())
    assert "undertow.ops" in modules
    assert not modules & {"torch", "jax", "mpi4py", "cuda", "scipy"}


@pytest.mark.parametrize(("extra", "module"), [("torch",) * 2, ("jax",) * 2, ("mpi", "mpi4py")])
def test_a_missing_extra_is_named(tmp_path, extra, module):
    code = f"import sys; sys.modules['{module}'] = None; import undertow.{extra}"
    assert f"[{extra}]" in run(tmp_path, "-c", code)


@pytest.mark.parametrize(
    "method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
)
def test_data_loader_workers(tmp_path, method):
    (tmp_path / "workers.py").write_text(WORKERS)
    assert run(tmp_path, "workers.py", method) == "0 1 2 3"


def test_a_closure_of_main_is_pickled_with_its_source(tmp_path):
    (script := tmp_path / "pickler.py").write_text(PICKLER)
    assert run(tmp_path, script) == ""
    script.unlink()
    code = "import pickle; print(pickle.load(open('pickle', 'rb'))(2.0))"
    assert run(tmp_path, "-c", code) == "30.0"


def test_info(tmp_path, monkeypatch):
    monkeypatch.setenv("UNDERTOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("UNDERTOW_THREADS", "3")
    facts = dict(
        line.split(None, 1) for line in run(tmp_path, "-m", "undertow", "info").split("\n")
    )
    assert facts["threads"] == "3"
    assert facts["cache"].startswith(f"{tmp_path}, 0.0 of")
    assert {"undertow", "llvmlite", "SIMD", "GPU"} <= facts.keys()
