import copy
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import refimpl
from refimpl.frontends.compiled.entry import CacheEntry
from refimpl.tracing.paths.chooser import Chooser
from tests.harness import (
    SEEDS,
    assert_trains_like_eager,
    first,
    load_program,
    programs,
    scattered,
    weighted_sum,
)
from tests.tracing.blocks import experts

X = torch.arange(1.0, 5.0)
EXPRESSIONS = (Path(__file__).parents[2] / "programs/expressions.txt").read_text().splitlines()
MOST_COMPILATIONS = {
    "broadcast_one_or_many": 2,
    "early_exit_when_empty": 2,
    "greedy_nms_loop": 5,
    "inplace_through_contiguous": 2,
    "squeeze_nonzero_indices": 2,
}


def slow(names, *quick):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.sweep) for x in names]


def counting(monkeypatch, owner, method):
    calls, original = [], getattr(owner, method)

    def counted(*args, **kwargs):
        calls.append(1)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, method, counted)
    return calls


@pytest.mark.parametrize(
    "name", slow(programs("branching"), *set(programs("branching")) - {"greedy_nms_loop"})
)
def test_branching_programs_match_eager_and_are_traced_once(name, monkeypatch):
    program = load_program("branching", name)
    model = program.build()
    fast = refimpl.compile(model)
    traces = counting(monkeypatch, Chooser, "__init__")
    with torch.no_grad():
        for seed in SEEDS:
            assert_close(fast(*program.inputs(seed)), model(*program.inputs(seed)))
        traces.clear()
        for seed in reversed(SEEDS):
            assert_close(fast(*program.inputs(seed)), model(*program.inputs(seed)))
    assert not traces
    assert fast.compilations <= MOST_COMPILATIONS.get(name, 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("expression", slow(EXPRESSIONS, "v.squeeze()", "v + x"))
def test_expressions_match_eager_at_every_size(expression):
    names = {"torch": torch, "F": F, "math": math}
    exec(f"def function(x, keep):\n    v = x[keep]\n    return {expression}", names)
    function, x = names["function"], torch.randn(8, 4)
    fast = refimpl.compile(function)
    for live in (5, 0, 1, 2, 3, 4, 6, 7, 8):
        keep = scattered(live, 8)
        try:
            expected = function(x, keep)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            with pytest.raises((RuntimeError, IndexError, ValueError, ZeroDivisionError)):
                fast(x, keep)
        else:
            assert_close(fast(x, keep), expected, equal_nan=True, rtol=1e-3, atol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("loop", [*experts.ONE_PATH, experts.over_unique])
def test_64_experts_need_few_compilations(loop):
    model = experts.Mixture(loop, 64)
    fast = refimpl.compile(copy.deepcopy(model))
    with torch.no_grad():
        for hit in range(1, 33):
            args = torch.randn(32, 3), torch.randint(64, (hit,))[torch.arange(32) % hit]
            assert_close(fast(*args), model(*args), rtol=1e-4, atol=1e-4)
    assert fast.compilations <= (4 if loop is experts.over_unique else 1)


@pytest.mark.parametrize("loop", slow(experts.ONE_PATH, experts.if_count_rebinding))
def test_skipped_experts_get_eagers_gradients(loop):
    model = experts.Mixture(loop, 3)
    twin = copy.deepcopy(model)
    fast = refimpl.compile(twin)
    for choice in ([0, 2, 2, 0], [1, 1, 1, 1]):
        x = torch.randn(4, 3)
        for each in (model, fast):
            each.zero_grad()
            weighted_sum(each(x, torch.tensor(choice))).backward()
        for ours, eagers in zip(twin.parameters(), model.parameters(), strict=True):
            assert_close(ours.grad, eagers.grad)


def test_a_block_may_give_a_detached_tensor_a_gradient():
    def function(x):
        y = (x * 2).detach()
        if x.sum() > 0:
            y += x.sin()
        return y * x

    assert_trains_like_eager(function, (X,))


def by_sign(x):
    return x.log() if x.sum() > 0 else x * 2


def test_a_failed_path_leaves_no_effect():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return by_sign(x.add_(1))

    model = Counts()
    fast = refimpl.compile(model)
    for x in (X, -X, X):
        given = x.clone()
        assert_close(fast(given), by_sign(x + 1))
        assert_close(given, x + 1)
    assert model.calls == 3
    assert "another path is taken at test_paths.py" in fast.explain()


def test_a_path_raises_the_models_own_exception(monkeypatch):
    program = load_program("branching", "raise_on_count_mismatch")
    fast = refimpl.compile(program.build(), max_paths=2)
    x = torch.randn(6, 3)
    traces = counting(monkeypatch, Chooser, "__init__")
    for gaps in (3, 4, 3):
        with pytest.raises(ValueError, match=f"^{gaps} gaps but 2 estimates$"):
            fast(x, first(gaps, 6), x, first(2, 6))
    assert len(traces) == 2
    assert_close(fast(x, first(2, 6), x, first(2, 6)), x)


def test_an_exception_quotes_the_tensor_of_its_own_call():
    @refimpl.compile
    def positive(x):
        assert (x > 0).all(), f"got {x}"
        return x

    for x in (-X, X - 2):
        with pytest.raises(AssertionError) as caught:
            positive(x)
        assert f"got {x}" in str(caught.value)


def test_past_max_paths_the_error_names_the_line_and_old_paths_still_work():
    def pick(x, n):
        x = by_sign(x)
        return x * [2, 3, 5][n]

    fast = refimpl.compile(pick, max_paths=2)
    for n in (0, 1):
        fast(X, torch.tensor(n))
    with pytest.raises(refimpl.TraceError, match=r"(?s)more than 2 paths.*\[2, 3, 5\].*max_paths"):
        fast(X, torch.tensor(2))
    assert_close(fast(X, torch.tensor(1)), pick(X, 1))


@pytest.mark.parametrize("max_paths", [0, 1.5, None])
def test_max_paths_must_be_a_positive_int(max_paths):
    with pytest.raises(ValueError, match="max_paths"):
        refimpl.compile(by_sign, max_paths=max_paths)


def test_a_call_tries_the_likeliest_path_and_then_goes_straight_to_its_own(monkeypatch):
    fast = refimpl.compile(lambda x, n: x * [2, 3, 5, 7][n])
    for n in (0, 1, 2, 3, 3, 3):
        fast(X, torch.tensor(n))
    attempts = counting(monkeypatch, CacheEntry, "run")
    for n, expected in ((3, 1), (2, 2), (0, 2)):
        attempts.clear()
        fast(X, torch.tensor(n))
        assert len(attempts) == expected


def test_a_random_branch_repeats_with_its_seed():
    fast = refimpl.compile(lambda x: x + 1 if torch.rand(()) < 0.5 else x - 1)
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append([fast(X)[0].item() for _ in range(12)])
    assert runs[0] == runs[1]
    assert set(runs[0]) == {0, 2}


def test_a_branch_on_a_dynamic_size_shares_its_paths():
    def function(x):
        return x[len(x) - 1] if len(x) % 2 else x.sum()

    fast = refimpl.compile(function, dynamic_shapes=({0: torch.export.Dim("n")},))
    for length in range(1, 7):
        assert_close(fast(torch.arange(length)), function(torch.arange(length)))
    assert fast.compilations == 2


def test_threads_that_meet_a_new_path_compile_it_once():
    fast = refimpl.compile(by_sign)
    inputs = [X, -X] * 4
    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(fast, inputs)), list(map(by_sign, inputs)))
    assert fast.compilations == 2


def joins_another_dtype(x, mask):
    parts = [torch.tensor([2**24 + 1])]
    if mask[0]:
        parts.append(x[0] * 2)
    return torch.cat(parts)


def writes_to_what_it_loops_over(x, mask):
    index = mask.nonzero()
    for e in index:
        e += 1
    return index


def reads_a_list_in_three_ways(x, mask):
    rows = []
    for i in range(3):
        if mask[i]:
            rows += [x[i] * 2]
    rows.extend([x[3]])
    return torch.stack(rows), len(rows), rows[0]


@pytest.mark.parametrize(
    "function", [joins_another_dtype, writes_to_what_it_loops_over, reads_a_list_in_three_ways]
)
def test_merged_blocks_leave_lists_and_loop_variables_as_eager_does(function):
    fast, x = refimpl.compile(function), torch.arange(8.0).view(4, 2)
    for mask in torch.tensor([[1, 0, 1], [0, 0, 0], [1, 1, 1]]).bool():
        torch.testing.assert_close(fast(x, mask), function(x, mask))
