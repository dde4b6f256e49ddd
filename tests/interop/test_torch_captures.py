"""A wrapped function that captures a tensor is compared with the same model in plain PyTorch."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import undertow as ut
import undertow.torch
from tests.interop.subjects import swirl, swirled, swirled_until_small, twin


def used_in_a_loop(x, w):
    for _ in range(3):
        swirl(x, w)
    return x


def rewritten_between_uses(x, w):
    k = w + 1
    swirl(x, k)
    k.mul_(0.5)
    return swirled(x, k)


def copied_into_a_buffer(x, w):
    k = torch.ones_like(w)
    k[1:] = w[1:]
    return swirled(x, k)


def nested_gradient(x, w):
    return ut.grad(lambda x: ut.sum(x * x * w * w))(x)


def theirs(x, k):
    return twin(torch, x, k)


USES = {
    "kernel argument": (swirled, theirs),
    "loop": (used_in_a_loop, lambda x, w: theirs(theirs(theirs(x, w), w), w)),
    "arithmetic": (lambda x, w: w * x + ut.sin(w) * x, lambda x, w: w * x + w.sin() * x),
    "asarray": (lambda x, w: ut.asarray(w)[::-1] * x, lambda x, w: w.flip(0) * x),
    "element": (lambda x, w: x * w[1] * w[2], lambda x, w: x * w[1] * w[2]),
    "derived": (lambda x, w: swirled(x, w.exp()), lambda x, w: theirs(x, w.exp())),
    "rewritten": (rewritten_between_uses, lambda x, w: theirs(theirs(x, w + 1), (w + 1) / 2)),
    "buffer": (copied_into_a_buffer, lambda x, w: theirs(x, torch.cat([w[:1] * 0 + 1, w[1:]]))),
    "operator": (lambda x, w: x * ut.ops.softmax(w), lambda x, w: x * w.softmax(0)),
    "detached": (lambda x, w: x * w.detach() * w, lambda x, w: x * w.detach() * w),
    "returned": (lambda x, w: w, lambda x, w: w * 1),
    "inner gradient": (nested_gradient, lambda x, w: 2 * x * w * w),
}


class Layer(torch.nn.Module):
    def __init__(self, body, wrap=lambda f: f):
        super().__init__()
        self.w = torch.nn.Parameter(torch.tensor([0.5, 0.9, 1.3], dtype=torch.float64))
        self.apply_body = wrap(lambda x: body(x, self.w))

    def forward(self, x):
        return self.apply_body(x)


X = torch.tensor([0.2, 0.7, 1.1], dtype=torch.float64)


def as_function(layer):
    return lambda w, x=X: functional_call(layer, {"w": w}, x)


def backward(layer, x=X):
    return torch.autograd.grad((layer(x) ** 2).sum(), layer.w)


def double_backward(layer):
    x = X.clone().requires_grad_()
    first = torch.autograd.grad((layer(x) ** 2 * x).sum(), (x, layer.w), create_graph=True)
    return first, torch.autograd.grad((first[0] * first[1]).sum(), (x, layer.w))


def forward_mode(layer):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(layer.w.detach(), X)
        return tuple(forward_ad.unpack_dual(as_function(layer)(dual)))


def under_a_dispatch_mode(layer):
    with FlopCounterMode(display=False):
        loss = (layer(X) ** 2).sum()
    return torch.autograd.grad(loss, layer.w)


def compiled(layer, **options):
    torch.compiler.reset()
    return torch.compile(layer, backend="aot_eager", **options)


MODES = {
    "backward": backward,
    "double backward": double_backward,
    "forward mode": forward_mode,
    "func.grad": lambda layer: grad(lambda w: (as_function(layer)(w) ** 2).sum())(X + 1),
    "func.jvp": lambda layer: jvp(as_function(layer), (X + 1,), (X,)),
    "vmap over inputs": lambda layer: torch.autograd.grad(
        vmap(layer)(torch.stack([X, 2 * X])).sum(), layer.w
    ),
    "vmap over weights": lambda layer: vmap(as_function(layer))(torch.stack([X, 2 * X])),
    "dispatch mode": under_a_dispatch_mode,
    "compile": lambda layer: backward(compiled(layer)),
}
RARER_MODES = {
    "hessian": lambda layer: hessian(lambda w: as_function(layer)(w).sum())(X + 1),
    "per-sample gradients": lambda layer: vmap(
        grad(lambda w, x: as_function(layer)(w, x).sum()), (None, 0)
    )(X + 1, torch.stack([X, 2 * X])),
    "empty batch": lambda layer: torch.autograd.grad(vmap(layer)(X.expand(0, 3)).sum(), layer.w),
    "checkpoint": lambda layer: torch.autograd.grad(
        checkpoint(layer, X, use_reentrant=False).sum(), layer.w
    ),
}


def compare(mode, use):
    wrapped, plain = USES[use]
    assert_close(mode(Layer(wrapped, ut.torch.wrap)), mode(Layer(plain)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("use", USES)
def test_a_captured_parameter_gets_its_derivative(use, mode):
    compare(MODES[mode], use)


@pytest.mark.parametrize("mode", RARER_MODES)
def test_a_captured_parameter_under_nested_transforms(mode):
    compare(RARER_MODES[mode], "derived")


def test_a_parameter_updated_after_the_call_keeps_its_old_value_in_the_gradient():
    layer, expected = Layer(swirled, ut.torch.wrap), backward(Layer(theirs))
    loss = (layer(X) ** 2).sum()
    with torch.no_grad():
        layer.w.zero_()
    assert_close(torch.autograd.grad(loss, layer.w), expected)


def test_a_decorated_method_reads_its_own_parameters():
    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(X + 1)

        @ut.torch.wrap
        def forward(self, x):
            return x * self.w

    layer = Scale()
    for f in (layer, compiled(lambda x: layer(x))):
        assert_close(torch.autograd.grad(f(X).sum(), layer.w)[0], X)


@pytest.mark.parametrize("out", [None, lambda x: x], ids=["traced", "declared"])
def test_a_compiled_transform_sees_the_parameter_that_it_substitutes(out):
    layer = Layer(swirled, lambda f: ut.torch.wrap(f, out))
    for mode in ("func.grad", "vmap over weights"):
        assert_close(compiled(MODES[mode])(layer), MODES[mode](Layer(theirs)))


def test_a_compiled_function_sees_a_constant_that_it_substitutes():
    layer = Layer(swirled, ut.torch.wrap)
    with torch.no_grad():
        assert_close(compiled(as_function(layer))(X + 1), theirs(X, X + 1))


def test_a_compiled_function_that_is_not_traced_refuses_a_captured_parameter():
    with pytest.raises(ut.DifferentiationError, match="as an argument"):
        compiled(Layer(swirled, lambda f: ut.torch.wrap(f, lambda x: x)))(X)


def test_a_whole_graph_refuses_a_captured_parameter():
    with pytest.raises(Exception, match="as an argument"):
        compiled(Layer(swirled, ut.torch.wrap), fullgraph=True)(X)


def test_host_code_that_needs_a_value_is_right_or_refused():
    layer = Layer(lambda x, w: swirled_until_small(x, w / 2), ut.torch.wrap)
    assert torch.autograd.gradcheck(as_function(layer), layer.w)
    with pytest.raises(ut.DifferentiationError, match="as an argument"):
        grad(lambda w: as_function(layer)(w).sum())(X)


def test_a_kernel_cannot_write_a_captured_parameter():
    with pytest.raises(ValueError, match="read-only"):
        Layer(lambda x, w: swirled(w, x), ut.torch.wrap)(X)


def test_a_second_run_that_differs_in_one_element_is_refused():
    source = np.zeros(1000)
    x = torch.ones(1000, dtype=torch.float64, requires_grad=True)
    loss = ut.torch.wrap(lambda x: x * x * source)(x).sum()
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    source[123] = 1
    with pytest.raises(ut.DifferentiationError, match="different result"):
        torch.autograd.grad(slope.sum(), x)


@pytest.mark.parametrize("use", USES)
def test_a_parameter_that_is_unfrozen_later_gets_its_gradient(use):
    wrapped, plain = USES[use]
    layer = Layer(wrapped, ut.torch.wrap).requires_grad_(False)
    layer(X)
    layer.requires_grad_(True)
    for _ in range(2):
        assert_close(backward(layer), backward(Layer(plain)))


def test_second_derivatives_in_one_of_several_captured_tensors():
    def loss(wrap, library):
        return lambda a, b, c: wrap(lambda x: x * library.sin(a) * b * library.exp(c))(X).sum()

    for k in range(3):
        inputs = [(X + n).requires_grad_() for n in range(3)]
        found = []
        for f in (loss(ut.torch.wrap, ut), loss(lambda f: f, torch)):
            (slope,) = torch.autograd.grad(f(*inputs), inputs[k], create_graph=True)
            found.append(torch.autograd.grad(slope.sum(), inputs, materialize_grads=True))
        assert_close(*found)


@ut.custom
def product(x, w):
    return np.asarray(x) * np.asarray(w)


@ut.vjp_of(product)
def _(x, w, g):
    return g * w, g * x


def test_a_captured_parameter_may_be_passed_to_a_custom_function():
    assert_close(backward(Layer(product, ut.torch.wrap)), backward(Layer(torch.mul)))
