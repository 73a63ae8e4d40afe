"""What Python asks about the data: an error that says where and why, or a run-time check."""

import re

import pytest
import torch

import refimpl
from tests.tracing.checks import assert_same, first, program_of, rows


def branches_on_a_size(x, keep):
    found = keep.nonzero()
    return x if found.shape[0] > 2 else -x


def branches_on_a_tensor(x, keep):
    return x if keep.any() else -x


def branches_on_a_float(x, keep):
    return x if x.sum().item() > 0.5 else -x


def loops_over_a_selection(x, keep):
    return sum(row for row in x[keep])


def hides_the_error(x, keep):
    try:
        return x if keep.any() else -x
    except RuntimeError:
        return x * 0


@pytest.mark.parametrize(
    ("function", "condition"),
    [
        (branches_on_a_size, "branches on nonzero(...).size(0) > 2"),
        (branches_on_a_tensor, "branches on any(...)"),
        (branches_on_a_float, "branches on sum(...) > 0.5"),
        (loops_over_a_selection, "needs the value of index(...).size(0)"),
        (hides_the_error, "branches on any(...)"),
    ],
)
def test_a_python_branch_on_data_is_explained(function, condition, capfd):
    with pytest.raises(refimpl.TraceError) as raised:
        refimpl.trace(function, (rows(8, 4), first(3)))
    message = str(raised.value)
    assert condition in message
    assert re.search(r"test_sizes\.py:\d+  return", message)
    assert "refimpl.compile" in message and "torch.cond" in message
    assert not re.search(r"\b(u|zuf)\d", message)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("v.numpy()", r"\.numpy\(\)"),
        ("torch.rand(3, generator=torch.Generator())", "its own torch.Generator"),
        ("torch.manual_seed(0); torch.rand(3)", "seeds torch's generator"),
        ("iter([x])", "of type list_iterator"),
        ("x.unsqueeze_(0)", "shape of an input"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(source, message):
    with pytest.raises(refimpl.TraceError, match=message):
        refimpl.trace(program_of(source), (rows(8, 4), first(3)))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("torch._check(v.shape[0] > 2, lambda: 'too few')", "too few"),
        ("torch._check(v.shape[0] > 2)", r"expected index\(\.\.\.\)\.size\(0\) > 2"),
        ("assert v.shape[0] > 2", r"size\(0\) > 2"),
        ("assert keep.sum() > 2", "expected"),
        ("assert keep[2]", "expected"),
        ("assert v[:3].shape == (3, 4)", "== 3"),
        ("torch._assert_async(keep[2], 'too few')", "too few"),
    ],
)
def test_an_assertion_becomes_a_check(statement, message):
    module = refimpl.trace(program_of(f"{statement}; v.sum()"), (rows(8, 4), first(3))).module()
    assert_same(module(rows(8, 4), first(5)), rows(8, 4)[:5].sum())
    with pytest.raises(RuntimeError, match=message):
        module(rows(8, 4), first(2))


def test_an_assertion_that_shapes_differ_is_no_check_that_a_size_is_equal():
    with pytest.raises(refimpl.TraceError, match="branches on"):
        refimpl.trace(program_of("assert v.shape != (3, 5); v.sum()"), (rows(8, 4), first(3)))


def test_a_bool_counts_as_a_number_beside_a_size():
    function = program_of("n = v.shape[0]; x * (n + True), x * (True - n), x * (n * False)")
    module = refimpl.trace(function, (rows(8, 4), first(3))).module()
    assert_same(module(rows(8, 4), first(5)), function(rows(8, 4), first(5)))


def test_a_choice_between_numbers_follows_the_data():
    function = program_of("x * torch.sym_ite(v.shape[0] > 2, 5, 7)")
    module = refimpl.trace(function, (rows(8, 4), first(3))).module()
    for live in (2, 3):
        assert_same(module(rows(8, 4), first(live)), function(rows(8, 4), first(live)))
    with pytest.raises(refimpl.TraceError, match="needs the value"):
        source = "x[: len(range(torch.sym_ite(v.shape[0] > 2, 5, 7)))]"
        refimpl.trace(program_of(source), (rows(8, 4), first(3)))


def test_a_checked_condition_decides_later_branches():
    def function(x, keep):
        v = x[keep]
        torch._check(v.shape[0] >= 2)
        return v.squeeze() if v.shape[0] > 1 else -v

    module = refimpl.trace(function, (rows(8, 4), first(3))).module()
    assert_same(module(rows(8, 4), first(2)), rows(8, 4)[:2])
