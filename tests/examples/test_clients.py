import pytest
import torch
from torch_geometric.nn import GATConv, GCNConv

from examples import controller, data_parallel, graph_network


@pytest.mark.parametrize("layer", [GCNConv, GATConv])
def test_a_graph_network_follows_the_same_loss_curve(layer):
    ours = graph_network.train(layer, graph_network.Sum(), steps=40)
    torch.testing.assert_close(ours, graph_network.train(layer, "sum", steps=40), atol=1e-4, rtol=0)
    assert ours[-1] < ours[0] / 5


def test_the_controller_learns():
    torch.manual_seed(0)
    costs = controller.train(controller.Controller(), controller.starts())
    assert costs[-1] < costs[0] / 3


def test_the_simulation_has_the_gradient_of_differences():
    state, torque = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(3, 2), 3])
    assert torch.autograd.gradcheck(controller.advance, (state, torque))


def test_two_processes_learn_what_one_does():
    torch.manual_seed(0)
    alone = controller.Controller()
    controller.train(alone, controller.starts(), steps=3)
    apart = data_parallel.train_apart(steps=3)
    torch.testing.assert_close(apart.state_dict(), alone.state_dict(), atol=1e-3, rtol=0)
