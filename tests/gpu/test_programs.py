"""Every test program through the GPU lowering, against its plain-Python meaning and the CPU."""

import os

import numpy as np
import pytest

import undertow as ut
from tests.fuzz.programs import program as random_program
from tests.fuzz.worker import attempt
from tests.programs import corpus, plain

SMALL, LARGE = 19, 20011
NAMES = corpus.names()
SIMULATED = range(0, len(NAMES), 1 if os.environ.get("UNDERTOW_TEST_ALL") else 2)


@pytest.fixture(params=range(len(NAMES)), ids=[name for _, name in NAMES])
def program(request):
    path, name = NAMES[request.param]
    return getattr(corpus.load(path, ut), name), getattr(corpus.load(path, plain), name)


def assert_close(actual, expected, tolerance):
    for got, wanted in zip(actual, expected, strict=True):
        scale = max(1.0, float(np.max(np.abs(wanted))))
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale)


def value_and_gradient(f, args, backend):
    with ut.config(backend=backend):
        value, gradients = ut.value_and_grad(f, argnums=tuple(range(len(args))))(*args)
    return [value, *gradients]


@pytest.mark.parametrize("program", SIMULATED, ids=lambda k: NAMES[k][1], indirect=True)
def test_simulated_and_assembled(program, assembler):
    f, reference = program
    args = reference.inputs(SMALL)
    expected = [
        float(reference(*[a.copy() for a in args])),
        *corpus.differences(reference, args),
    ]
    assert_close(value_and_gradient(f, args, "cuda-sim"), expected, 2e-6)
    assembler.assemble_all()


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 2e-3)])
def test_against_the_cpu(program, gpu, dtype, tolerance):
    f, reference = program
    size = LARGE if reference.scales and dtype is np.float64 else SMALL
    args = [a.astype(dtype) for a in reference.inputs(size)]
    assert_close(value_and_gradient(f, args, gpu), value_and_gradient(f, args, "cpu"), tolerance)


def test_second_order_against_the_cpu(program, gpu):
    f, reference = program
    args = tuple(reference.inputs(SMALL))
    direction = tuple(np.cos(a) for a in args)
    with ut.config(backend=gpu):
        actual = ut.hvp(f, args, direction)
    assert_close(actual, ut.hvp(f, args, direction), 1e-8)


@pytest.mark.parametrize("number", range(48))
def test_random_kernels(device, number):
    if device == "cuda-sim" and number >= 4:
        pytest.skip("`python -m tests.fuzz --backend cuda-sim` checks any number")
    outcome = attempt(random_program(6, number), device)
    assert outcome.verdict != "failed", outcome.detail
