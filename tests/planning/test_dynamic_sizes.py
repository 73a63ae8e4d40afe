"""Sizes from `dynamic_shapes` are live sizes too, alone and added to others."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import refimpl
from refimpl.planning.machines import tuned
from tests.harness import assert_trains_like_eager
from tests.planning.cases import BUCKETS, LOOP

ROWS = ({0: Dim("rows")},)
GRAPH = ({0: Dim("nodes")}, {1: Dim("edges")})


def explained(function, args, dynamic_shapes):
    fast = refimpl.compile(function, dynamic_shapes=dynamic_shapes)
    fast(*args)
    return fast.explain()


def line_of(way, report):
    return next((line for line in report.splitlines() if line.startswith(way)), "")


def mlp():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3))


def test_a_dynamic_dimension_runs_in_a_loop_whose_products_are_saved():
    assert "linear x2" in line_of(LOOP, explained(mlp(), [torch.randn(19, 3)], ROWS))
    calls = [(torch.randn(rows, 3),) for rows in (19, 17, 32)]
    assert_trains_like_eager(mlp(), *calls, dynamic_shapes=ROWS)


def test_a_small_dynamic_dimension_stays_in_its_buffer():
    assert not line_of(LOOP, explained(mlp(), [torch.randn(9, 3)], ROWS))


def test_what_mixes_a_dynamic_dimension_runs_in_buckets():
    def attend(x):
        return (x @ x.T).softmax(1) @ x

    with tuned(bucket_budget=320):
        assert "softmax" in line_of(BUCKETS, explained(attend, [torch.randn(19, 3)], ROWS))
        calls = [(torch.randn(rows, 3),) for rows in (17, 24, 32)]
        assert_trains_like_eager(attend, *calls, dynamic_shapes=ROWS)


def with_self_loops(x, edges):
    edges = torch.cat([edges[:, edges[0] != edges[1]], torch.arange(len(x)).repeat(2, 1)], 1)
    sent = x[edges[0]]
    degrees = x.new_zeros(len(x)).index_add(0, edges[1], x.new_ones(edges.shape[1]))
    messages = sent / degrees[edges[1], None] * len(x)
    return torch.zeros_like(x).scatter_add(0, edges[1, :, None].expand_as(messages), messages)


def graph(nodes, edges):
    return torch.randn(nodes, 4), torch.randint(nodes, (2, edges))


def test_a_sum_of_sizes_has_a_loop_whose_gather_stands_before_a_barrier():
    in_loops = line_of(LOOP, explained(with_self_loops, graph(9, 20), GRAPH))
    assert "scatter_add" in in_loops and "index x3" in in_loops
    graphs = graph(9, 20), graph(16, 32), graph(2, 17)
    assert_trains_like_eager(with_self_loops, *graphs, dynamic_shapes=GRAPH)


def test_a_scatter_whose_error_the_model_catches_ends_a_loop():
    def guarded(x, keep, targets):
        try:
            return torch.zeros(4, 3).index_add(0, targets[keep], x[keep].tanh())
        except (IndexError, RuntimeError):
            return x[:4] * 2

    x, keep = torch.randn(12, 3), torch.arange(12) % 3 > 0
    assert "index_add" in line_of(LOOP, explained(guarded, (x, keep, keep.long()), None))
    assert_trains_like_eager(guarded, (x, keep, keep.long()), (x, keep, torch.arange(12)))


@pytest.mark.sweep
def test_torch_geometrics_gcn_trains_from_one_compilation():
    from torch_geometric.nn import GCNConv

    assert_trains_like_eager(GCNConv(4, 3), graph(9, 20), graph(14, 31), dynamic_shapes=GRAPH)


def test_explain_counts_the_buffer_that_a_loop_fills():
    def lifted(x, w, keep):
        return x[keep] @ w

    args = torch.empty(1024, 2), torch.empty(2, 256), torch.ones(1024, dtype=torch.bool)
    assert "about 1 MiB" in refimpl.to_jax(lifted, args).explain()
