"""Views, slices, splits and broadcasts of a selection, at every live size."""

import pytest
import torch

import refimpl
from tests.tracing.checks import assert_traces, aten, first, ops_of, program_of, rows

EVERY_SIZE = """
v.reshape(-1), v.reshape(-1, 2), v.view(-1, 2, 2), v.T.reshape(-1), v[:, :2].reshape(-1)
v.view(-1, 8)
v.reshape(2, -1)
v.view(v.shape[0], -1)
x[:, None].repeat(1, min(v.shape[0], 1), 1).view(-1), (x[:, None] + v[:1]).reshape(-1)
v.T.flatten(), v.ravel(), v.unflatten(1, (2, -1)), v.view_as(v), v.T.reshape_as(v)
v.unflatten(0, (2, -1))
v.T.contiguous().view(-1), v.view(-1, 2, 1, 2).contiguous(memory_format=torch.channels_last)
v[:, None].squeeze(1), v.squeeze(1), v.view(torch.int32), v.movedim(0, 1), v.mT
v[1:], v[:-1], v[2:5], v[-3:], v[::2], v[1:-1:3], v[5:2], v[:20], v[-20:-2]
v[2], v[-3]
v[v.shape[0] - 1], v[: v.shape[0] // 2], v[v.shape[0] - 3 :], v[..., None, v.shape[0] - 2, 1:]
x[: keep.sum()], x[keep.sum() - 4 :], x[keep.sum() - 4 : 5 - keep.sum()], x[:, : keep.sum()]
n = keep.sum(); torch.zeros(2, n, 4), x.new_ones((2, n)), v.view(1, n, 4), x[:1].expand(size=(n, 4))
n = keep.sum(); F.pad(x, (1, n)), x.repeat(1, n), x.split([n, 8 - n]), x.clamp(max=n), x.roll(n, 0)
x[[0, v.shape[0] - 1]], x[keep.sum() - 1, [0, 2]]
i, j = zip(*x.argsort(1)[:, :2]); y = x.clone(); y[i, j] = 0.0; y, x[i, j], x[:, list(j)]
i = x.argmax(1); y = x * v.sum(); y[[i[0], i[1]]] = v.sum(); y, x[[i[0], i[1]]], x[list(i) * 4]
v.narrow(0, 1, 2), v.narrow(0, -2, 1)
x.narrow(0, keep.sum() - 3, 2)
v.split([1, v.shape[0] - 1]), v.split(3, dim=1), v.chunk(3, dim=1), v.unbind(1)
v.tensor_split(3), v.tensor_split([1, 4]), v.hsplit(2), x.tensor_split(keep.sum()[None])
v.unfold(0, 3, 2), v.unfold(1, 2, 1)
v.diagonal(), v.diagonal(-2), v.diagonal(1)
x[0].expand(v.shape[0], -1), v.expand(2, -1, -1), x[:1].expand_as(v), v[:, :1].expand(-1, 3)
torch.broadcast_tensors(v[:, None], v[None]), torch.broadcast_shapes(v.shape, (3, 1, 1))[1]
torch.meshgrid(v[:, 0], x[0], indexing="ij"), torch.meshgrid(v[:, 0], x[0], indexing="xy")
v - v[:1], v[-1:] * v, v[:1].expand_as(v), F.cosine_similarity(v, v[:1])
v[:1] + x
torch.masked.sum(v, 1, mask=x[0] > 0)
v + x[keep.flip(0)], x[x > 0] * x[x > 0]
torch.complex(v, v).conj() * 2, torch.complex(v, v).conj().imag
n = v.shape[0]; max(n, 2), min([n, 3]), n / 2, n % 3 == 1, math.sqrt(n), math.ceil(n / 3)
n = v.shape[0]; x * math.log(n, 3), x / math.exp(n)
n = v.shape[0]; torch.tensor([n, 2.5]), x.new_tensor(n), torch.tensor([x[0, 0], x[1, 1]])
n = v.shape[0]; x[: math.floor(n * 0.6)], x * (n + 1) ** -0.5, abs(n - 4)
"""


@pytest.mark.parametrize("source", EVERY_SIZE.strip().splitlines())
def test_matches_eager_at_every_size(source):
    assert_traces(program_of(source), rows(8, 4))


@pytest.mark.parametrize(
    ("source", "sizes"),
    [
        ("v.squeeze()", [1]),
        ("v.squeeze(0)", [1]),
        ("v[:, :1].squeeze((0, 1))", [1]),
        ("v + x", [1]),
        ("v.expand(8, 4)", [1]),
        ("v * x[~keep]", [1, 7]),
        ("v.chunk(2)", [1]),
        ("v.chunk(3)", [1, 2, 4]),
    ],
)
def test_an_assumption_is_checked(source, sizes):
    assert_traces(program_of(source), rows(8, 4), assumes_not=sizes)


def test_reshape_copies_only_where_it_must():
    example = (rows(8, 4), first(3))
    assert aten.clone.default not in ops_of(refimpl.trace(program_of("v.reshape(-1)"), example))
    assert aten.clone.default in ops_of(refimpl.trace(program_of("v.T.reshape(-1)"), example))


def test_expand_gives_a_run_time_size_stride_zero():
    program = refimpl.trace(program_of("x[:1].expand(v.shape[0], 4)"), (rows(8, 4), first(3)))
    assert program.graph.output_node().args[0][0].meta["val"].stride() == (0, 1)


@pytest.mark.parametrize(
    "source", ["x.reshape(5, -1)", "x.view(-1, -1)", "x.expand(8, 3)", "v.squeeze(2)", "v + x.T"]
)
def test_what_eager_always_refuses_is_refused(source):
    for run in (lambda f, args: f(*args), refimpl.trace):
        with pytest.raises((RuntimeError, IndexError)):
            run(program_of(source), (rows(8, 4), torch.ones(8, dtype=torch.bool)))
