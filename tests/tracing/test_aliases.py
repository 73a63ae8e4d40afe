"""Writes in place reach every tensor that shares the memory in eager, and no other."""

import random

import pytest
import torch

import refimpl
from tests.tracing.checks import assert_same, assert_traces, first, program_of, rows

WRITES = """
v.add_(1); v
w = v.T; v.mul_(2); w
v[:, 1:3] = 0; v[1:, 0] += 5; v
v[0] = x[0]; v[-1, 1:] = 7; v
v[v > 0] = 1; v[:, [0, 2]] = x[0, :2]; v
v[: v.shape[0] // 2] = x[None, :1]; v[..., None][:, 0] = v.shape[0]; v
x[keep] = v * 2; x[~keep, 1] = 3; x[keep.sum() - 1] = 9; x
x[: keep.sum()] = v + 1; x[None, keep, 2:] = v[None, None, :, :2]; x
a, b = v.chunk(2, dim=1); a.copy_(b); b.zero_(); v, a
a, b, c, d = v.unbind(1); b += a; v
v.diagonal().fill_(1); v.T.diagonal(1).mul_(2); v
v.unfold(1, 2, 2)[..., 0] = 4; v
v.view(-1, 2, 2).permute(2, 0, 1)[1].neg_(); v
w = v.detach(); w += 1; v.data.mul_(2); v, w
w = x[0].expand(v.shape[0], 4); x[0] += 1; w
v.clone().bernoulli_().shape, v.bernoulli_(1.0)
y = x.clone(); y[2:, 1].as_strided((2, 2), (1, 3)).zero_(); y, y[5].as_strided((3,), (2,), 1)
v.view(torch.int32).zero_(); v
torch.view_as_complex(v.view(-1, 2, 2)).mul_(1j); v
z = torch.complex(v, v); z.imag.add_(1); z.conj().add_(2j); z
w = v.clone(); w.unsqueeze_(0); w.transpose_(0, 2); w += 1; w
w = v[:]; w.t_(); w[0] = 1; v, w
y = torch.empty(0); torch.add(v, 1, out=y); torch.mul(v, 2, out=v); y, v
a, i = torch.empty(8), torch.empty(8, dtype=torch.long); torch.max(x, 1, out=(a, i)); a, i
y = v.double(); v += y; v
y = v.T.clone(); y += x.T[:, :1]; y.T.view(-1).add_(1); y
w = v.roll(0, 1); w += 1; v
w = F.dropout(v, training=False); w += 1; v.float().add_(1); v.to(torch.int32).add_(1); v
m = v > 0; m &= v < 1; m |= v < -1; k = m.long(); k <<= 2; k //= 3; k
a = v.nonzero().shape[0]; v.clamp_(min=0); a, v.nonzero().shape[0]
t = v.sum().long(); a = t.item(); t += 1; a, t.item()
torch._foreach_mul_([v, x], 2); v
y = v.T.reshape(-1).sum(); v.add_(1); y, v
y = x[:, :2].contiguous(); y += 1; y
"""


@pytest.mark.parametrize("source", WRITES.strip().splitlines())
def test_writes_match_eager(source):
    assert_traces(program_of(source), rows(8, 4))


@pytest.mark.parametrize(
    "source",
    [
        "w = v.t().contiguous(); w.add_(1); v",
        "w = v.t().reshape(-1); v.add_(1); w",
        "w = v[:, :2].flatten(); w.zero_(); v",
    ],
)
def test_an_alias_that_exists_only_at_size_one_is_checked(source):
    assert_traces(program_of(source), rows(8, 4), assumes_not=[1])


def test_a_write_through_a_copy_that_nobody_can_see_assumes_nothing():
    assert_traces(program_of("w = v.t().contiguous(); w.add_(1); w"), rows(8, 4))


VIEWS = ["{}.mT", "{}[1:]", "{}[..., ::2]", "{}[None].squeeze(0)", "{}.detach()", "{}.clone()"]
STEPS = ["{0}.add_(1)", "{0}.mul_({1}.sum())", "{0}[:1] = 3", "{0}.clamp_(max=2)"]


@pytest.mark.parametrize("seed", range(12))
def test_random_views_and_writes(seed):
    choose = random.Random(seed).choice
    names, lines = ["x", "v"], []
    for index in range(5):
        lines.append(f"t{index} = {choose(VIEWS).format(choose(names))}")
        names.append(f"t{index}")
        lines.append(choose(STEPS).format(choose(names), choose(names)))
    assert_traces(program_of("; ".join([*lines, ", ".join(names)])), rows(4, 3))


def test_a_mutated_literal_is_fresh_on_every_call():
    def count(x):
        total = torch.tensor([1.0, 2.0])
        total += x
        return total

    for table in (None, {}):
        module = refimpl.trace(count, (torch.ones(2),), decompositions=table).module()
        for _ in range(2):
            assert_same(module(torch.ones(2)), torch.tensor([2.0, 3.0]))


def test_literals_propagate_to_python():
    def tile(x):
        counts = torch.tensor([1, 2])
        counts[0] += 2
        if torch.arange(3).sum() > 2:
            return x.repeat(counts.tolist()), x[:2].repeat_interleave(counts, dim=0)

    program = refimpl.trace(tile, (rows(8, 4),))
    assert not program.range_constraints
    assert_same(program.module()(rows(8, 4)), tile(rows(8, 4)))


def test_a_custom_op_that_mutates():
    @torch.library.custom_op("refimpl_tests::double_", mutates_args=["x"])
    def double_(x: torch.Tensor) -> None:
        x.mul_(2)

    def program(x, keep):
        v = x[keep]
        double_(v[:, :2])
        return v

    module = refimpl.trace(program, (rows(8, 4), first(3))).module()
    assert_same(module(rows(8, 4), first(5)), program(rows(8, 4), first(5)))
