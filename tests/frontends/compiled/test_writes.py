"""A write to an input or a buffer reaches what eager's does, autograd included."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F
from torch.testing import assert_close

import refimpl
from tests.frontends.compiled.outcomes import mostly_swept

LAYOUTS = [
    lambda whole: whole[:2],
    lambda whole: whole[:2, :3].transpose(1, 2),
    lambda whole: whole[::2],
    lambda whole: whole[:2, :, :3],
    lambda whole: whole.permute(2, 0, 1)[:2],
]
WRITES = [
    "x.reshape(-1).add_(1)",
    "x.contiguous().mul_(2)",
    "x.flatten(1).neg_()",
    "x.flatten(0, 1)[0].zero_()",
    "x.transpose(1, 2).reshape(2, -1).add_(1)",
    "(x.flatten(), x.add_(1))[0] * 2",
    "(lambda y: y.reshape(-1).add_(1).sum() * y)(x * 2)",
    "x * x.is_contiguous()",
]


@pytest.mark.parametrize("dims", mostly_swept([None, ({1: Dim("rows", min=2)},)], quick=1))
@pytest.mark.parametrize("source", mostly_swept(WRITES, quick=1))
def test_a_reshape_of_an_input_is_a_view_only_where_its_strides_allow(source, dims):
    model = eval(f"lambda x: {source}")
    fast = refimpl.compile(model, dynamic_shapes=dims)
    for view in (*LAYOUTS, LAYOUTS[0]):
        ours, eagers = (torch.arange(36.0).view(4, 3, 3) for _ in range(2))
        assert_close(fast(view(ours)), model(view(eagers)))
        assert_close(ours, eagers)


def test_the_strides_of_an_input_that_is_only_read_cost_no_compilation():
    fast, whole = refimpl.compile(lambda x: x.reshape(-1) + 1), torch.randn(4, 3, 3)
    for view in LAYOUTS[:4]:
        assert_close(fast(view(whole)), view(whole).reshape(-1) + 1)
    assert fast.compilations == 1


@pytest.mark.parametrize("is_input", mostly_swept([False, True], quick=1))
@pytest.mark.parametrize(
    "source",
    [
        "b[1:].add_(1)",
        "b.data[1:].add_(1)",
        "F.batch_norm(torch.ones(2, 4), b, torch.ones(4), training=True)",
    ],
)
def test_a_write_fails_an_older_backward_pass_where_eagers_does(source, is_input):
    def outcome(wrap):
        b, weight = torch.full((4,), 2.0), torch.ones(4, requires_grad=True)
        model = eval(f"lambda {'b' * is_input}: {source}", {"b": b, "F": F, "torch": torch})
        loss = (weight * b).sum()
        wrap(model)(*[b] * is_input)
        try:
            return torch.autograd.grad(loss, weight)[0].tolist()
        except RuntimeError as error:
            return "modified by an inplace operation" in str(error)

    assert outcome(refimpl.compile) == pytest.approx(outcome(lambda model: model))


@pytest.mark.parametrize("source", ["x.zero_()", "x.copy_(torch.ones(4))", "x.data.zero_()"])
def test_overwriting_an_input_leaves_eagers_gradient(source):
    def gradient(wrap):
        leaf = torch.ones(4, requires_grad=True)
        x = leaf + 1
        wrap(eval(f"lambda x: {source}"))(x)
        return torch.autograd.grad(x.sum() + leaf.sum(), leaf)

    assert_close(gradient(refimpl.compile), gradient(lambda model: model))


def test_a_write_to_an_expanded_input_is_refused():
    row = torch.ones(3)
    with pytest.raises(refimpl.UnsupportedError, match="whose elements share memory"):
        refimpl.compile(lambda x: x[0].add_(1) * x)(row.expand(2, 3))
    assert_close(row, torch.ones(3))
