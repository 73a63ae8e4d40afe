"""Writes in place reach every tensor that shares the memory in eager, and no other."""

import random

import pytest
import torch

import refimpl
from tests.harness import assert_trains_like_eager, load_program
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
old = v.data; v.data = old.sign(); w = v * 2; v.data = old; w, v, old
old = x.data; x.data = old.sign(); x.add_(1); w = x * 2; x.data = old; w, x
old, row = x.data, x[0]; x.data = old * 2; x.add_(1); old, row
y = x * 2; x.data = y.view(4, 8).T; y[0] = 1; x[1] = 2; y, x
w = x.clone(); row = w[0]; w.data = v.T; v.add_(1); w[0] = 3; w, v, row
w = v.clone(); w.data = v.double(); w
x.data += 1; x.data = x.data.clamp_(max=1); x
y = x.clone(); z = y.data; y.data, x.data = x.data, y.data * 2; y.add_(1); y, z
y = x.repeat(2, 1); x.set_(y[8:]); y.add_(1); x
y = x[0].clone(); w = y.expand(v.shape[0] + 1, 4); w[0] = x[1]; w * 2, y
y = x[0].clone(); w = y.expand(3, 4); w.data[1, 1:] += 1; w.T[0, 0] = 5; w * 2, y
y = x[0].clone(); y.expand(v.shape[0], 4).add_(1); y
y = x[0].clone(); y.expand(v.shape[0], 4).copy_(v); y
y = x[0].clone(); y.expand(v.shape[0], 4)[:, 1].fill_(7); y
y = x[0].clone(); y.expand(v.shape[0], 4).masked_fill_(v > 0, 7); y
y = x[0].clone(); w = y.expand(8, 4); w[[0], [2]] = 7; w.index_fill_(1, keep[:1].long(), 3); y
y = x[0].clone(); y.unfold(0, 2, 1)[0, 1] = 7; y.as_strided((2, 2), (1, 1))[0] += 1; y
"""


@pytest.mark.filterwarnings("ignore:Use of .* on expanded tensors")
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


def test_arithmetic_on_windows_that_overlap_is_refused():
    function = program_of("y = x[0].clone(); y.unfold(0, 2, 1).add_(1); y")
    with pytest.raises(refimpl.CheckError, match="share one place in memory"):
        refimpl.compile(function)(rows(8, 4), first(3))


def test_data_that_is_put_back_is_not_written():
    module = load_program("reported", "swap_weight_data_and_restore")
    program = refimpl.trace(module.build(), module.inputs(0))
    assert {spec.kind.name for spec in program.graph_signature.output_specs} == {"USER_OUTPUT"}


@pytest.mark.parametrize("name", ["swap_weight_data_and_restore", "write_through_expanded"])
def test_programs_that_alias_train_like_eager(name):
    module = load_program("reported", name)
    assert_trains_like_eager(module.build(), *map(module.inputs, range(4)))


def test_data_assigned_under_a_branch_changes_only_there():
    def function(x, keep):
        y = x * 2
        row = y[0]
        if keep.any():
            y.data = x + 1
        y.add_(1)
        return y, row

    fast = refimpl.compile(function)
    for live in (3, 0):
        assert_same(fast(rows(8, 4), first(live)), function(rows(8, 4), first(live)))


def test_a_buffer_takes_no_gradient_with_its_data():
    def update(x, average):
        average.data = average * 0.5 + x
        return average * x

    found, expected = torch.ones(4), torch.ones(4)
    x = rows(4).requires_grad_()
    results = refimpl.compile(update)(x, found), update(x, expected)
    assert_same(*(torch.autograd.grad(y.sum(), x) for y in results))
    assert_same((found, found.requires_grad), (expected, expected.requires_grad))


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
