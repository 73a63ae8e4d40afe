import math
import sys

import pytest
import torch

from tests.harness import scattered
from tests.tracing.paths.helpers import paths_needed

X = torch.arange(8.0).view(4, 2)
SIZES = [(X, scattered(live, 4)) for live in (2, 1, 3, 4)]
SYMBOLIC = [
    lambda x, keep: torch.ones(len(x[keep]), int(keep.sum())),
    lambda x, keep: x / float(len(x[keep])) + math.log(len(x[keep])),
    lambda x, keep: x * float(x[keep].sum()) + int(x[keep].mean()) + int(keep[0]),
    lambda x, keep: x + isinstance(len(x[keep]), int) + (type(int(keep.sum())) is int),
]


def sums_rows(x, keep):
    total = torch.zeros(2)
    for row in x[keep]:
        total = total * 2 + row
    return total


def counts_up(x, keep):
    for i in range(keep.sum()):
        x = x + x[i]
    return x


def logs(x, keep):
    print(f"{keep.sum()} rows of {x[keep].shape}, mean {x[keep].mean().item():.2f}")
    return x


@pytest.mark.parametrize("function", [*SYMBOLIC, sums_rows, counts_up, logs])
def test_a_number_stays_symbolic_where_it_can(function):
    assert paths_needed(function, SIZES) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, keep: x * [2, 3, 5, 7, 11][len(x[keep])],
        lambda x, keep: x * [2, 3, 5, 7, 11][keep.sum()],
        lambda x, keep: x * {1: 5, 3: 7}.get(int(keep.sum()), 0),
        lambda x, keep: x * {"n1": 5, "n3": 7}.get(f"n{keep.sum()}", 0),
        lambda x, keep: x * len(str(4 * len(x[keep]))),
        lambda x, keep: x * math.erf(keep.sum() / 3),
        lambda x, keep: x * len(x[keep]).bit_count(),
        lambda x, keep: [row * 2 for row in x[keep]],
        lambda x, keep: x[keep].unbind(),
        lambda x, keep: x[keep, 0].tolist(),
    ],
)
def test_a_value_that_python_needs_is_a_path(function):
    assert paths_needed(function, SIZES * 2) == len(SIZES)


def test_splitting_takes_a_path_for_each_number_of_pieces():
    assert paths_needed(lambda x, keep: x[keep].split(2), SIZES) == 2


@pytest.mark.parametrize(
    "test",
    [
        lambda z: z > 0.1,
        lambda z: not z <= 0.1,
        lambda z: z != z,
        lambda z: z == float("inf"),
        lambda z: z < math.inf,
        lambda z: math.isnan(z),
        lambda z: z,
    ],
)
def test_a_float_takes_eagers_side(test):
    calls = [(torch.tensor(z),) for z in (0.5, 0.0, 0.1, math.nan, math.inf, -1.0)]
    assert paths_needed(lambda x: [x] if test(x.item()) else (x, x), calls) == 2


def test_a_later_check_says_nothing_of_an_earlier_branch():
    def function(x, keep):
        rows = x[keep]
        return rows + x if rows.sum() > 27 else rows.sum()

    assert paths_needed(function, SIZES[::-1]) == 2


def test_a_trace_leaves_python_as_it_was():
    before = sys.gettrace(), dict(vars(torch.SymInt)), math.log
    paths_needed(SYMBOLIC[0], SIZES[:1])
    assert (sys.gettrace(), dict(vars(torch.SymInt)), math.log) == before
    assert not {"len", "int"} & globals().keys()
