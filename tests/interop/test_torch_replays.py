"""A pure function is replayed from its second call, which no result may show."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import undertow as ut
import undertow.torch
from undertow.interop.purity import purity_test
from undertow.transforms.reverse import Reverse

RATE, STEPS, CALLS, TABLE = 0.5, 3, [], np.ones(4)


@ut.kernel
def bend(x, k):
    for i in ut.parallel(len(x)):
        x[i] = ut.sin(x[i]) * k[i] + RATE


@ut.kernel
def add_table(x):
    for i in ut.parallel(len(x)):
        x[i] += TABLE[i]


def ours(x, k, scale):
    total = ut.zeros_like(x)
    for _ in range(STEPS):
        bend(x, k)
        total[1:] += x[1:] * total[:-1] + x[1:]
    return {"x": x, "total": ut.sum(total) * scale, "signs": k > 0, "k": k}


def theirs(x, k, scale):
    total = torch.zeros_like(x)
    for _ in range(STEPS):
        x = x.sin() * k + RATE
        total = total + torch.cat([0 * x[:1], x[1:] * total[:-1] + x[1:]])
    return {"x": x, "total": total.sum() * scale, "signs": k > 0, "k": k}


def outcome(f, seed, scale=2.0, create_graph=False):
    both = torch.randn(4, 2, dtype=torch.float64, generator=torch.manual_seed(seed))
    results = f(*both.requires_grad_().T, scale)
    loss = results["total"] + (results["x"] * results["k"]).sum()
    first = torch.autograd.grad(loss, both, retain_graph=True, create_graph=create_graph)[0]
    if create_graph:
        return results, torch.autograd.grad(first.square().sum(), both)
    alone = torch.autograd.grad(results["total"], both, retain_graph=True)
    return results, first, alone, torch.autograd.grad(loss, both)


@pytest.mark.parametrize("prepare", [lambda f: f, ut.jit])
def test_results_and_derivatives(prepare, monkeypatch):
    f = ut.torch.wrap(prepare(ours))
    for seed in range(3):
        assert_close(outcome(f, seed), outcome(theirs, seed))
    assert_close(outcome(f, 3, create_graph=True), outcome(theirs, 3, create_graph=True))
    assert_close(outcome(f, 4, scale=-1.0), outcome(theirs, 4, scale=-1.0))
    monkeypatch.delattr(Reverse, "pull")
    x = torch.ones(4, dtype=torch.float64, requires_grad=True)
    found, expected = (
        torch.autograd.grad(sum(y.sum() for y in g(x, x, 2.0).values()), x) for g in (f, theirs)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("change", [{"RATE": 0.25}, {"STEPS": 2}])
def test_a_rebound_name_is_noticed(change, monkeypatch):
    f = ut.torch.wrap(ours)
    for _ in range(2):
        for seed in range(3):
            assert_close(outcome(f, seed), outcome(theirs, seed))
        monkeypatch.setitem(globals(), *next(iter(change.items())))


def test_what_needs_values_a_table_or_a_seed_gets_them_at_each_call():
    branch = ut.torch.wrap(lambda x: x if ut.sum(x) > 0 else -x)
    shift = ut.torch.wrap(lambda x: add_table(x) or x)
    drop = ut.torch.wrap(lambda x: ut.ops.dropout(x))
    with torch.no_grad():
        for k in 1.0, 2.0, -3.0, 4.0:
            TABLE[:] = k
            x = torch.full((4,), k, dtype=torch.float64)
            assert_close([branch(x), shift(x)], [x.abs(), 2 * x])
        assert len({tuple(drop(torch.ones(64)).tolist()) for _ in range(4)}) == 4


def test_captured_arrays_are_read_at_each_call_and_kept_for_the_backward_pass():
    weight, mask = np.arange(6.0), np.array([True, False, True, False])
    scale = ut.torch.wrap(ut.jit(lambda x: x * weight[1:5]))
    select = ut.torch.wrap(ut.jit(lambda x: ut.sum(x[mask])))
    x = torch.arange(4.0, dtype=torch.float64, requires_grad=True)
    for _ in range(4):
        y, right = scale(x), torch.tensor(weight[1:5])
        weight += 1
        mask[:] = ~mask
        assert_close([y, *torch.autograd.grad(y.sum(), x)], [x * right, right])
        with torch.no_grad():
            assert_close(select(x), x[mask].sum())
    assert all(scale._target.replays.values())


def test_unusual_tensors_and_cotangents_take_the_general_route():
    f, x = ut.torch.wrap(lambda x: x * x), torch.arange(3.0, requires_grad=True)
    compiled = torch.compile(lambda x: f(x).sum().backward(), backend="eager")
    for _ in range(3):
        x.grad = None
        compiled(x)
        assert_close([f(x), f(torch._neg_view(x)), x.grad], [x * x, x * x, 2 * x])
        rows = torch.autograd.grad(f(x), x, torch.eye(3), is_grads_batched=True)[0]
        assert_close(rows, torch.diag(2 * x))


def test_a_checkpoint_runs_the_same_way_twice():
    f, x = ut.torch.wrap(lambda x: x * x), torch.arange(3.0, requires_grad=True)
    for _ in range(2):
        y = checkpoint(f, x, use_reentrant=False)
        assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x)


def test_only_a_function_that_reaches_nothing_mutable_is_pure():
    count = 0

    def counts(x):
        nonlocal count
        count += 1

    def forgives(x):
        try:
            return x[9]
        except IndexError:
            return x

    def remembers(x, seen=[]):  # noqa: B006
        seen.append(x)

    def centres(x):
        return x - centres.mean

    centres.mean, draw = 1.0, np.frompyfunc(np.random.rand, 1, 1)
    impure = [
        *(centres, lambda x: x * draw(1)[0]),
        *(counts, forgives, remembers, print, lambda x: [CALLS.append(y) for y in x]),
        *(lambda x: x * TABLE, lambda x: x * np.random.rand(), lambda x: ours.calls),
        *(lambda x: counts(x), lambda x: (np if x else ut).sum(x), lambda x: ut.config(threads=1)),
    ]
    assert not [f for f in impure if purity_test(f)]
    assert all(map(purity_test, [ours, bend, lambda x: np.tanh(x.T @ x).astype(ut.f32) * np.pi]))
