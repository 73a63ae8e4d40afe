# ruff: noqa: SIM108
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import refimpl
from tests.harness import assert_matches_eager
from tests.tracing.paths.helpers import paths_needed

ROWS = torch.arange(1.0, 10).view(3, 3)
EVERY_SIGN = [(ROWS * torch.tensor(s)[:, None],) for s in itertools.product((1, -1), repeat=3)]


def rebinding(x):
    total = x[0] * 0
    for row in x:
        if row.sum() > 0:
            y = row.sqrt()
        else:
            y = row * row
        total = total + y
    return total


def appending_and_continuing(x):
    found = []
    for row in x:
        if row.sum() < 0:
            found.append(row.new_zeros(3))
            continue
        found.append(row.log())
    return [*found]


def with_other_sizes(x):
    found = []
    for row in x:
        if row.sum() > 0:
            kept = row[row > 2]
        else:
            kept = row.new_ones(1)
        found.append(kept)
    return torch.cat(found)


def filling_in_for_nothing(x):
    found = []
    for row in x:
        kept = row[row > 0]
        if kept.numel() == 0:
            kept = row.new_zeros(1)
        found.append(kept.amax())
    return torch.stack(found)


def writing_on_both_sides(x):
    out = x.clone()
    for i in range(3):
        if x[i, 0] > 0:
            out[i] += 1
        else:
            out[0] *= 2
            out[i] -= out[0]
    return out


def one_side_changes_what_the_other_reads(x):
    y = x[0]
    for row in x:
        z = y
        if row[0] > 0:
            z = z * 2
            y = z + row
        else:
            z = z * 3
            y = z - row
    return y


def picking_a_view(x):
    found = []
    for row in x:
        if row[0] > 0:
            part = row[:2]
        else:
            part = x[0, 1:]
        found.append(part * 2)
    return found


def storing(x):
    found, box = {}, SimpleNamespace()
    for i, row in enumerate(x):
        if row[0] > 0:
            found[i], box.last = row + 1, row * 2
        else:
            found[i], box.last = row - 1, row * 3
    return found, box.last


def counting(x):
    count = 0
    for row in x:
        if row[0] > 0:
            count += 1
        else:
            count += 10
    return x * count


def three_ways(x):
    found = []
    for row in x:
        if row[0] > 2:
            y = row + 1
        elif row[0] > 0:
            y = row + 2
        else:
            y = row + 3
        found.append(y)
    return found


def _largest(row):
    kept = row[row > 0]
    if kept.numel() == 0:
        return row.sum() * 0
    largest = kept.amax()
    return largest


def returning_early(x):
    return [_largest(row) for row in x]


def dividing_by_a_count(x):
    return [row.sum() / max(1, (row > 0).sum()) for row in x]


def slicing_between_extremes(x):
    return [torch.arange(9)[max(row[0].long(), 0) : min(6, row[2].long() + 9)] for row in x]


JOINED = [
    *(rebinding, appending_and_continuing, with_other_sizes, filling_in_for_nothing),
    *(writing_on_both_sides, one_side_changes_what_the_other_reads, storing, counting),
    picking_a_view,
    *(three_ways, returning_early, dividing_by_a_count, slicing_between_extremes),
]


@pytest.mark.parametrize("function", JOINED)
def test_a_branch_that_multiplies_paths_is_joined(function):
    assert paths_needed(function, EVERY_SIGN) <= 2


def with_other_types(x):
    found = []
    for row in x:
        if row[0] > 0:
            y = row
        else:
            y = None
        found.append(y)
    return found


def appending_more_on_one_side(x):
    found = []
    for row in x:
        if row[0] > 0:
            found += [row + 1, row + 2]
        else:
            found.append(row + 3)
    return found


def writing_through_the_result(x):
    x = x.clone()
    for row in x:
        if row[0] > 0:
            y = row
        else:
            y = row + 1
        y += 5
    return x


def advancing_an_iterator(x):
    numbers, found = iter(range(9)), []
    for row in x:
        if row[0] > 0:
            y = row + next(numbers)
        else:
            y = row - 1
        found.append(y)
    return found


def asking_what_an_extreme_is(x):
    extremes = [max(row[0], 0) for row in x]
    return [
        torch.tensor([isinstance(y, int), type(y) is int, torch.is_tensor(y)]) for y in extremes
    ]


def dividing_bytes(x):
    return [torch.full((2,), 50).byte() / max(1, row[0].long() * 300) for row in x]


def returning_an_extreme(x):
    return [min(row[0], 0.5) for row in x]


def computing_with_an_extreme(x):
    return [x.new_full((2,), 1 / max(row[0], 3)) + row[:2].long() * max(row[1], 1) for row in x]


@pytest.mark.parametrize(
    "function",
    [
        *(with_other_types, appending_more_on_one_side, writing_through_the_result),
        *(advancing_an_iterator, asking_what_an_extreme_is, returning_an_extreme),
        *(computing_with_an_extreme, dividing_bytes),
    ],
)
def test_sides_that_python_tells_apart_are_eagers(function):
    assert paths_needed(function, EVERY_SIGN) == len(EVERY_SIGN)


def test_to_jax_joins_what_would_be_too_many_paths():
    assert_matches_eager(rebinding, *EVERY_SIGN[:3], max_paths=4)


class Matching(nn.Module):
    def __init__(self):
        super().__init__()
        self.background, self.head = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, anchors, targets):
        losses = []
        for target in targets:
            if target["boxes"].numel() == 0:
                errors = self.background(anchors)
            else:
                nearest = torch.cdist(anchors, target["boxes"]).min(1).indices
                errors = self.head(anchors) - target["boxes"][nearest] * target["weights"][nearest]
            losses.append(errors.square().mean())
        return sum(losses)


def test_a_list_of_targets_of_any_sizes_trains_from_three_compilations():
    model, anchors = Matching(), torch.randn(5, 2)
    fast = refimpl.compile(model)
    for counts in [(2, 3, 4), (1, 3, 5), (0, 0, 0), (4, 0, 1), (2, 2, 2), (0, 7, 0)]:
        targets = [{"boxes": torch.randn(n, 2), "weights": torch.rand(n, 1)} for n in counts]
        losses = fast(anchors, targets), model(anchors, targets)
        mine, eagers = (
            torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
            for loss in losses
        )
        assert [x is None for x in mine] == [x is None for x in eagers]
        torch.testing.assert_close(*losses)
        torch.testing.assert_close(mine, eagers)
    assert fast.compilations <= 3


@pytest.mark.parametrize("first", [(2, 3), (3, 3)])
def test_a_list_is_seen_to_be_ragged_though_the_model_sets_itself_up_meanwhile(first):
    class Lazy(torch.nn.Module):
        scale = None

        def forward(self, targets):
            if self.scale is None:
                self.scale = 2.0
            return [self.scale * boxes.sum(0) for boxes in targets]

    fast = refimpl.compile(Lazy())
    for counts in [first, (4, 2), (5, 6), (0, 3)]:
        targets = [torch.randn(count, 4) for count in counts]
        torch.testing.assert_close(fast(targets), Lazy()(targets))
    assert fast.compilations == 2
