"""vmap, vectorised Jacobians, and the masks that dropout draws under PyTorch's transforms."""

import numpy as np
import pytest
import torch
from torch.autograd.functional import hessian, jacobian
from torch.func import grad, vmap
from torch.testing import assert_close

import undertow as ut
import undertow.torch
from tests.interop import subjects

ours = ut.torch.wrap(subjects.swirled)
X = torch.linspace(0.1, 1, 4, dtype=torch.float64)
ONES = torch.ones(3, 128)
ONE = torch.nn.Parameter(torch.ones(()))

DROPOUTS = {
    "operator": ut.ops.dropout,
    "wrapped": ut.torch.wrap(ut.ops.dropout),
    "nested": ut.torch.wrap(lambda x: x * ut.ops.dropout(torch.ones(128))),
    "capturing": ut.torch.wrap(lambda x: ut.ops.dropout(x * ONE)),
}
each_dropout = pytest.mark.parametrize("drop", DROPOUTS.values(), ids=DROPOUTS)


def distinct(masks):
    return len(masks.flatten(0, -2).unique(dim=0))


@each_dropout
@pytest.mark.parametrize(("randomness", "count"), [("same", 1), ("different", 3)])
def test_vmap_honours_randomness(drop, randomness, count):
    assert distinct(vmap(drop, randomness=randomness)(ONES)) == count
    assert distinct(vmap(lambda _: drop(ONES[0]), randomness=randomness)(ONES)) == count


@each_dropout
def test_vmap_forbids_randomness_by_default(drop):
    for f in (drop, lambda _: drop(ONES[0])):
        with pytest.raises(RuntimeError, match="randomness"):
            vmap(f)(ONES)


def test_a_seeded_dropout_is_not_random_to_vmap():
    assert distinct(vmap(lambda x: ut.ops.dropout(x, seed=1))(ONES)) == 1
    assert distinct(vmap(lambda x, n: ut.ops.dropout(x, seed=n))(ONES, torch.arange(3))) == 3


@each_dropout
def test_each_nested_vmap_has_its_own_randomness(drop):
    masks = vmap(vmap(drop, randomness="same"), randomness="different")(ONES.expand(2, 3, 128))
    assert [distinct(masks), distinct(masks[0]), distinct(masks[1])] == [2, 1, 1]


@each_dropout
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_each_item_is_differentiated_with_its_own_mask(drop, randomness):
    gradient = grad(lambda x: ((y := drop(x)).sum(), y), has_aux=True)
    assert_close(*vmap(gradient, randomness=randomness)(ONES))


@each_dropout
def test_a_second_run_repeats_the_mask(drop):
    assert_close(*torch.func.jvp(drop, (ONES[0],), (ONES[1],)))


@each_dropout
def test_a_compiled_dropout_draws_a_mask_for_each_call(drop):
    torch.compiler.reset()
    twice = torch.compile(lambda x: torch.stack([drop(x), drop(x)]), backend="aot_eager")
    x = torch.ones(128, requires_grad=True)
    first, second = twice(x), twice(x)
    assert distinct(torch.cat([first, second])) == 4
    assert_close(torch.autograd.grad(first.sum(), x)[0], first.sum(0))


@pytest.mark.parametrize(("randomness", "count"), [("same", 1), ("different", 3)])
def test_a_compiled_vmap_honours_randomness(randomness, count):
    torch.compiler.reset()
    f = torch.compile(
        vmap(DROPOUTS["wrapped"], randomness=randomness), backend="aot_eager", fullgraph=True
    )
    assert distinct(torch.cat([f(ONES), f(ONES)])) == 2 * count


def test_the_launches_do_not_grow_with_the_batch():
    gradient, counts = vmap(grad(lambda k, x: ours(x, k).sum()), (None, 1)), []
    for size in 2, 40:
        xs = torch.rand(4, size, dtype=torch.float64)
        with ut.profile() as profile:
            found = gradient(X, xs)
        counts.append(sum(row.launches for row in profile.rows))
    assert counts[0] == counts[1]
    assert_close(found, vmap(grad(lambda k, x: subjects.twin(torch, x, k).sum()), (None, 1))(X, xs))


GAIN, TABLE = 2.0, np.ones(4)


@ut.kernel
def gained(x):
    return GAIN * x


@ut.kernel
def weighted(x):
    return TABLE * x


def test_a_trace_is_not_reused_once_what_it_captured_has_changed(monkeypatch):
    xs, functions = X.expand(2, 4), [vmap(ut.torch.wrap(f)) for f in (gained, weighted)]
    for gain in 2.0, 2.0, 3.0:
        monkeypatch.setitem(globals(), "GAIN", gain)
        TABLE[:] = gain
        assert_close([f(xs) for f in functions], [gain * xs] * 2)


def test_a_host_branch_takes_the_items_in_turn():
    absolute = ut.torch.wrap(lambda x: x if ut.sum(x) > 0 else -x)
    assert_close(vmap(absolute)(torch.stack([X, -X])), X.expand(2, 4))


def test_an_empty_batch_has_shapes_and_gradients():
    none, k = torch.zeros(4, 0, dtype=torch.float64), X.clone().requires_grad_()
    y = vmap(ours, (1, None))(none, k)
    assert (y.shape, y.dtype) == ((0, 4), torch.float64)
    assert_close(torch.autograd.grad(y.sum(), k)[0], torch.zeros_like(k))
    assert vmap(grad(lambda x: ours(x, x).sum()), 1)(none).shape == (0, 4)
    assert vmap(vmap(lambda x: ours(x, x)))(X.expand(2, 0, 4)).shape == (2, 0, 4)
    assert torch.func.jacrev(lambda x: ours(x, x))(X[:0]).shape == (0, 0)
    assert vmap(ut.ops.dropout, randomness="different")(none.T).shape == (0, 4)


def test_an_empty_batch_of_scatters_has_the_size_that_the_index_gives():
    none, index = torch.zeros(0, 4), torch.tensor([0, 2, 2, 1])
    values, positions = vmap(lambda x: ut.ops.scatter_max(x, index))(none)
    assert (values.shape, positions.shape, positions.dtype) == ((0, 3), (0, 3), torch.int64)


FUNCTIONS = {
    "wrapped": (lambda x: ours(x, x.flip(0)), lambda x: subjects.twin(torch, x, x.flip(0))),
    "operator": (ut.ops.softmax, lambda x: x.softmax(0)),
    "linear operator": (
        lambda x: ut.ops.scatter_sum(x * x, torch.tensor([0, 1, 0, 1])),
        lambda x: (x * x).view(2, 2).sum(0),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorised_jacobians_and_hessians(name, strategy):
    f, plain = FUNCTIONS[name]
    assert_close(jacobian(f, X, vectorize=True, strategy=strategy), jacobian(plain, X))
    found = hessian(lambda x: f(x)[0], X, vectorize=True, outer_jacobian_strategy=strategy)
    assert_close(found, hessian(lambda x: plain(x)[0], X))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_vectorised_jacobian_is_differentiable(name):
    def second(f):
        return jacobian(lambda x: jacobian(f, x, True, vectorize=True), X, vectorize=True)

    assert_close(*map(second, FUNCTIONS[name]))


@pytest.mark.filterwarnings("ignore")
def test_torchscript_does_not_freeze_a_result():
    traced = torch.jit.trace(lambda x: ours(x, x), X)
    assert_close(traced(2 * X), subjects.twin(torch, 2 * X, 2 * X))
