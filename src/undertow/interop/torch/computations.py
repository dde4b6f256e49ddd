"""What a node of PyTorch's graph computes: a call, or a derivative of one."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from undertow.interop import residuals
from undertow.interop.derivatives import Derivative, derivative_specs
from undertow.interop.functions import Call
from undertow.interop.specs import ArraySpec
from undertow.interop.torch.targets import Target
from undertow.interop.torch.tensors import spec_of
from undertow.transforms.arguments import name_of


class Computation(NamedTuple):
    """A call, with `derivatives` applied to it in order.

    The call itself takes its arguments and then the tensors that it captured, and returns its
    results and then a residual. A derivative takes the same inputs, then the residual, and then
    its tangents or cotangents.
    """

    target: Target
    call: Call
    derivatives: tuple[Derivative, ...] = ()
    active: tuple[int, ...] = ()  # These inputs will be asked for their gradients.
    captured: tuple[int, ...] = ()  # `NumberingHook` gave the captured inputs these numbers.
    grad_enabled: bool = False  # This is the caller's grad mode.
    saves_results: bool = False  # The residual holds the results, to check a second run against.
    forbids_randomness: bool = False  # The call is under `vmap(randomness="error")`.

    @property
    def name(self) -> str:
        return name_of(self.target.f)

    def differentiated(self, derivative: Derivative) -> "Computation":
        derivatives = (*self.derivatives, derivative)
        return Computation(self.target, self.call, derivatives, (), self.captured)

    def output_specs(self, inputs: Sequence[ArraySpec]) -> list[ArraySpec]:
        """Returns the specs of all that it returns, and sets the structure of the call's result."""
        count = len(inputs) - len(self.captured)
        if self.derivatives:
            count -= 1 + sum(derivative.added_arguments for derivative in self.derivatives)

        def primal_specs() -> list[ArraySpec]:
            self.call.structure, specs = self.target.output_specs(
                self.call.template, list(inputs[:count]), self.grad_enabled
            )
            return specs

        specs = derivative_specs(self.derivatives, inputs, primal_specs)
        if self.derivatives:
            return specs
        return [*specs, residuals.spec(specs if self.saves_results else ())]


def specs_of(tensors: Sequence[Tensor]) -> list[ArraySpec]:
    return [spec_of(tensor) for tensor in tensors]
