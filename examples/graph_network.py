"""PyTorch Geometric's GCN and GAT, aggregating with `ut.ops`: `python -m examples.graph_network`.

Each learns the factions of the karate club twice, with undertow's sums and with PyTorch's.
"""

import torch
from torch_geometric.datasets import KarateClub
from torch_geometric.nn import Aggregation, GATConv, GCNConv

import undertow as ut


class Sum(Aggregation):
    def forward(self, x, index=None, ptr=None, dim_size=None, dim=-2):
        return ut.ops.scatter_sum(x, index, dim=dim, dim_size=dim_size)


def train(layer, aggregation, steps=100):
    """Trains the network, and returns the loss before each step."""
    torch.manual_seed(0)
    club = KarateClub()[0]
    first, second = layer(34, 8, aggr=aggregation), layer(8, 4, aggr=aggregation)
    optimiser = torch.optim.Adam([*first.parameters(), *second.parameters()], lr=0.02)
    losses = []
    for _ in range(steps):
        scores = second(first(club.x, club.edge_index).tanh(), club.edge_index)
        loss = torch.nn.functional.cross_entropy(scores[club.train_mask], club.y[club.train_mask])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses)


if __name__ == "__main__":
    for layer in (GCNConv, GATConv):
        ours, theirs = train(layer, Sum()), train(layer, "sum")
        gap = (ours - theirs).abs().max()
        print(f"{layer.__name__}: loss {ours[0]:.3f} -> {ours[-1]:.4f}, within {gap:.0e} of PyG's")
