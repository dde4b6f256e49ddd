"""Dataclasses as arguments and results of transforms, and integers inside containers."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut


@dataclass(frozen=True)
class Model:
    weights: object
    scale: object
    index: object
    steps: object


def model():
    return Model(np.array([1.0, 2.0, 3.0]), 0.5, np.array([2, 0, 2]), 2)


def loss(m):
    total = 0.0
    for _ in range(m.steps):
        total = total + m.scale * ut.sum(m.weights[m.index] ** 2)
    return total


@ut.kernel
def loss_kernel(m):
    total = 0.0
    for i in range(len(m.index)):
        total += m.steps * m.scale * m.weights[m.index[i]] ** 2
    return total


@pytest.mark.parametrize("f", [loss, loss_kernel])
@pytest.mark.parametrize("compile", [lambda f: f, ut.jit])
def test_the_gradient_of_a_dataclass_is_one_with_none_for_its_integers(f, compile):
    gradient = compile(ut.grad(f))
    for _ in range(2):
        found = gradient(model())
        assert type(found) is Model and found.index is None and found.steps is None
        assert_allclose(found.weights, [2, 0, 12])
        assert_allclose(found.scale, 38)


def test_the_other_transforms_take_a_dataclass():
    along = Model(np.ones(3), 1.0, None, None)
    assert_allclose(ut.jvp(loss, (model(),), (along,))[1], 14 + 38)
    assert_allclose(ut.vjp(loss, model())[1](2.0)[0].weights, [4, 0, 24])
    hessian = ut.hessian(loss)(model())
    assert_allclose(hessian.weights.weights, np.diag([2, 0, 4]))
    assert_allclose(hessian.scale.weights, [4, 0, 24])
    assert hessian.steps is None and hessian.weights.index is None
    ut.check_grads(loss, (model(),), order=2)


def test_a_dataclass_may_be_the_result():
    def f(x):
        return Model(x * x, ut.sum(x), None, None)

    value, pullback = ut.vjp(f, np.array([1.0, 2.0]))
    assert_array_equal(value.weights, [1, 4])
    assert_array_equal(pullback(Model(np.ones(2), 10.0, None, None))[0], [12, 14])
    ut.check_grads(f, (np.array([1.0, 2.0]),))


@ut.custom
def rounded(m):
    return Model(np.round(m.weights), None, None, None)


@ut.vjp_of(rounded)
def _(m, g):
    return (Model(3 * g.weights, None, None, None),)


@pytest.mark.parametrize("compile", [lambda f: f, ut.jit])
def test_a_custom_rule_covers_the_arrays_in_dataclasses(compile):
    gradient = compile(ut.grad(lambda m: ut.sum(rounded(m).weights * m.weights)))
    assert_allclose(gradient(model()).weights, [4, 8, 12])


def test_a_wrapped_function_may_return_a_dataclass():
    import undertow.torch

    found = undertow.torch.wrap(lambda x: Model(2 * x, 3 * x, None, None))(torch.ones(2))
    assert_array_equal([found.weights, found.scale], [[2, 2], [3, 3]])


@pytest.mark.parametrize("convert", [np.array, torch.tensor, lambda x: ut.asarray(np.array(x))])
def test_a_carried_integer_array_is_a_copy(convert):
    def f(state):
        state["counts"][0] = 7
        return ut.sum(state["x"] * state["counts"]) * state["on"]

    state = {"x": np.ones(2), "counts": convert([1, 2]), "on": True}
    found = ut.grad(f)(state)
    assert_array_equal(found["x"], [7, 2])
    assert found["counts"] is None and found["on"] is None
    assert_array_equal(state["counts"], [1, 2])


@pytest.mark.parametrize(
    ("args", "name"),
    [(([1.0, 2], 2), r"argument 1 \(`b`\)"), (([1, 2], (3,)), r"argument 0 \(`a\[0\]`\)")],
)
def test_an_integer_on_its_own_is_refused(args, name):
    with pytest.raises(TypeError, match=name):
        ut.grad(lambda a, b: a[0], argnums=(0, 1))(*args)
