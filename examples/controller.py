"""A PyTorch network learns to swing pendulums upright: `python -m examples.controller`.

The network picks a torque, a kernel simulates what it does, and so on in turn. Autograd passes
through both.
"""

import torch
from tqdm import trange

import undertow as ut
import undertow.torch

DECISIONS, SUBSTEPS, DT, MOST_TORQUE = 25, 10, 0.01, 12.0


@ut.kernel
def swing(state, torque):
    """Advances the pendulums. A row of `state` is an angle from upright, and its rate."""
    for i in ut.parallel(state.shape[0]):
        for _ in range(SUBSTEPS):
            state[i, 1] += DT * (9.8 * ut.sin(state[i, 0]) - 0.1 * state[i, 1] + torque[i])
            state[i, 0] += DT * state[i, 1]


@ut.torch.wrap
def advance(state, torque):
    swing(state, torque)
    return state


class Controller(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(3, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1), torch.nn.Tanh()
        )

    def forward(self, state):
        """Returns the mean cost of a run from each state."""
        cost = 0
        for _ in range(DECISIONS):
            angle, rate = state.T
            senses = torch.stack([angle.sin(), angle.cos(), rate / 4], dim=1)
            state = advance(state, MOST_TORQUE * self.layers(senses)[:, 0])
            cost = cost + (1 - state[:, 0].cos()).mean() / DECISIONS
        return cost


def starts(count=64):
    return torch.stack([torch.linspace(-3, 3, count), torch.zeros(count)], dim=1)


def train(controller, states, steps=150):
    """Trains the controller, and returns the cost before each step."""
    optimiser, costs = torch.optim.Adam(controller.parameters(), lr=0.02), []
    for _ in trange(steps):
        cost = controller(states)
        optimiser.zero_grad()
        cost.backward()
        torch.nn.utils.clip_grad_norm_(controller.parameters(), 1.0)
        optimiser.step()
        costs.append(cost.item())
    return costs


if __name__ == "__main__":
    torch.manual_seed(0)
    costs = train(Controller(), starts())
    print(f"cost {costs[0]:.3f} -> {costs[-1]:.3f}")
