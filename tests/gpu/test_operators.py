"""Each operator and its gradient on device arrays, against the same call on the host."""

import numpy as np
import pytest

import undertow as ut

RNG = np.random.default_rng(0)
SOURCE = RNG.uniform(0.5, 1.5, (70, 37)) * RNG.choice([-1, 1], (70, 37))
INDEX = RNG.integers(9, size=70)
SORTED = np.sort(INDEX)
POINTERS = np.searchsorted(SORTED, np.arange(11))
SCATTERS = "sum mul mean min max std softmax log_softmax logsumexp".split()
REDUCTIONS = "sum mean min max".split()

# A name, the index that follows the array, and further options.
CALLS = [
    *[(f"scatter_{name}", INDEX, {"dim": 0}) for name in SCATTERS],
    *[(f"segment_{name}_coo", SORTED, {}) for name in REDUCTIONS],
    *[(f"segment_{name}_csr", POINTERS, {}) for name in REDUCTIONS],
    ("gather_coo", SORTED, {}),
    ("gather_csr", np.arange(71) * 3 // 2, {}),
    ("softmax", None, {}),
    ("softmax", None, {"axis": 0, "gain": 2.0}),
    ("softmax", None, {"axis": None, "kind": "max_val"}),
    ("softmax_derivative", None, {}),
    ("log_softmax", None, {}),
    ("relu", None, {"leak": 0.1}),
    ("relu_derivative", None, {"leak": 0.1}),
    ("angle", None, {}),
    ("dropout", None, {"p": 0.3, "seed": 5}),
]
# These only choose among the others.
ALIASES = {"scatter", "scatter_add", "segment_coo", "segment_csr"}
ALIASES |= {"segment_add_coo", "segment_add_csr"}


def test_every_operator_is_called():
    assert {name for name, _, _ in CALLS} | ALIASES == set(ut.ops.__all__)


def results(name, index, options, device):
    extra = [] if index is None else [ut.asarray(index, device=device)]

    def call(x):
        result = getattr(ut.ops, name)(x, *extra, **options)
        return result[0] if isinstance(result, tuple) else result

    source = SOURCE[:, :2] if name == "angle" else SOURCE
    value, pullback = ut.vjp(call, ut.asarray(source, ut.f32, device))
    weights = np.cos(np.arange(value.size)).reshape(value.shape)
    return value, pullback(ut.asarray(weights, ut.f32, device))[0]


@pytest.mark.parametrize("call", CALLS, ids=[name for name, _, _ in CALLS])
def test_against_the_host_and_assembled(call, device, assembler):
    for actual, expected in zip(results(*call, device), results(*call, "cpu"), strict=True):
        assert actual.device == f"{device}:0"
        np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-4, atol=1e-5)
    if device == "cuda-sim":
        assembler.assemble_all()
