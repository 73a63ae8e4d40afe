"""Products over a run-time size, and proof that our transcriptions are the ones used."""

import pytest

import refimpl
from refimpl.decomps import broadcasting, registry
from tests.programs.straight import reflect_rotations
from tests.tracing.checks import assert_traces, aten, first, ops_of, program_of, rows

PRODUCTS = """
v @ x.T, v.T @ v, x @ v.T, v @ x[0], v[:, 0] @ v, v[:, 0] @ v[:, 1], v[:, 0].dot(v[:, 1])
m = v.view(-1, 2, 2); m @ m, m @ x[:2], x[:, :2] @ m, m[:, None] @ x.view(8, 2, 2), m @ x[0, :2]
v.T @ x
F.linear(v, x, x[:, 0]), F.linear(v[None], x, x[:, 0]), F.linear(v[:, None], x), F.linear(v, x[0])
F.linear(x.view(2, 4, 4), v, v[:, 0]), F.linear(x.view(2, 4, 4), x, x[:, 0])
m = v.view(-1, 2, 2); torch.baddbmm(x[0, :2], m, m, beta=2, alpha=3), torch.mv(v, x[0])
torch.einsum("ki,kj->ij", v, v), torch.einsum("ia,ab,jb->ij", v, x[:4], v)
torch.einsum("ij,ij->i", v, v), torch.einsum("i,j", v[:, 0], v[:, 1]), torch.einsum("ba", v)
torch.einsum("ii->i", v @ v.T), torch.einsum("ii", v @ v.T), torch.einsum("ij->", v)
m = v.view(-1, 2, 2); torch.einsum("...ij,...jk->...ik", m[:, None], x.view(8, 2, 2))
torch.einsum("ij,ij->j", v, x[:1]), torch.einsum("ij,jk->ik", v[:, :1], x)
torch.einsum("ab,bc,cd,d->a", x, x.T, x, x[0]), torch.einsum(",ij->ji", x[0, 0], v)
torch.tensordot(v, v, ([0], [0])), torch.tensordot(v, x, ([-1], [1])), torch.tensordot(v, x, 0)
"""


@pytest.mark.parametrize("source", PRODUCTS.strip().splitlines())
def test_matches_eager_at_every_size(source):
    assert_traces(program_of(source), rows(8, 4))


def test_only_a_static_batch_is_folded():
    def products(source):
        ops = ops_of(refimpl.trace(program_of(source), (rows(8, 4), first(3))))
        return [op for op in ops if op in (aten.mm.default, aten.bmm.default)]

    assert products("x.view(8, 2, 2) @ x[:2]") == [aten.mm.default]
    assert products("v.view(-1, 2, 2) @ x[:2]") == [aten.bmm.default]


def test_reflect_is_traced_by_our_transcriptions(monkeypatch):
    used = set()

    def spy(rule):
        return lambda *args, **kwargs: used.add(rule.__name__) or rule(*args, **kwargs)

    for rules, op in (
        (registry.TRANSCRIPTIONS, aten.reshape.default),
        (registry.TRANSCRIPTIONS, aten.matmul.default),
        (registry.SHAPE_RULES, aten.expand.default),
    ):
        monkeypatch.setitem(rules, op, spy(rules[op]))
    monkeypatch.setattr(
        refimpl.decomps.matmul, "broadcast_shapes", spy(broadcasting.broadcast_shapes)
    )
    refimpl.trace(reflect_rotations.build(), reflect_rotations.inputs(0))
    assert used == {"reshape", "matmul", "expand", "broadcast_shapes"}
