"""Trains torch_geometric's GCN on graphs whose sizes vary, through one compilation.

`python -m bench.graph_network` prints the ratio to eager of a forward and backward pass.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch_geometric.nn import GCNConv

import refimpl
from bench.live_size import assert_agrees
from bench.timing import QUICK, median_seconds

NODES = (400,) if QUICK else (4000, 4250, 4500, 4750, 5000)
EDGES_OF_A_NODE = 10
FEATURES, HIDDEN, CLASSES = 128, 64, 16


class Gcn(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GCNConv(FEATURES, HIDDEN), GCNConv(HIDDEN, CLASSES)

    def forward(self, x, edges):
        return self.second(self.first(x, edges).relu(), edges)


def graph(nodes):
    edges = torch.randint(nodes, (2, EDGES_OF_A_NODE * nodes))
    return torch.randn(nodes, FEATURES), edges, torch.randint(CLASSES, (nodes,))


def gradients(model, graphs):
    losses = (F.cross_entropy(model(x, edges), labels) for x, edges, labels in graphs)
    return [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]


def compiled(model):
    return refimpl.compile(model, dynamic_shapes=({0: Dim("nodes")}, {1: Dim("edges")}))


def seconds():
    """The times of refimpl and of eager, for one graph of each size."""
    torch.manual_seed(0)
    model, graphs = Gcn(), list(map(graph, NODES))
    ours, eager = (partial(gradients, each, graphs) for each in (compiled(model), model))
    assert_agrees(ours(), eager())
    return median_seconds(ours, eager)


def track_gcn_training_over_eager():
    ours, eager = seconds()
    return ours / eager


track_gcn_training_over_eager.unit = "times eager"

if __name__ == "__main__":
    ours, eager = seconds()
    print(f"{ours / eager:.2f} of eager's {1000 * eager / len(NODES):.1f} ms for a graph")
