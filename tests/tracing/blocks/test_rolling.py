# ruff: noqa: SIM108
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import refimpl
from refimpl.tracing import capture
from refimpl.tracing.driving import trace_path
from refimpl.tracing.paths.decisions import BranchProfile
from tests.harness import assert_matches_eager, assert_trains_like_eager, first
from tests.tracing.paths.helpers import paths_needed

X = torch.linspace(-2, 3, 300).view(100, 3).flip(0)
CALLS = [(X, first(live, of=100)) for live in (3, 1, 70)]
NOTHING = (X, first(0, of=100))


def writing_rows(x, keep):
    rows = x[keep]
    out = torch.zeros(len(rows), 2)
    for i in range(len(rows)):
        out[i, 0] = rows[i].sum() * i
        out[i, 1] = out[:, 0].sum() / 100
    return out


def recurrence(x, keep):
    start = state = x[0]
    earlier = x[1]
    for row in x[keep]:
        earlier, state = state, torch.tanh(state * row + start - earlier) / 2
    return state + earlier


def counting_in_a_tensor(x, keep):
    seen, out = torch.zeros((), dtype=torch.int64), x.new_zeros(100)
    for row in x[keep]:
        out[seen.item()] = row[0]
        seen += 1
    return out


def appending(x, keep):
    found, state = [x[0]], x[0]
    for i, row in enumerate(x[keep], 0):
        state = (state + row * i) / 2
        found.append(state)
    return torch.stack(found, 1), torch.cat(found), sum(found)


def comprehension(x, keep):
    found = [a * b.sum() for a, b in zip(x[keep], x, strict=False)]
    if len(found) > 0:
        out = torch.stack(found)
    else:
        out = x.new_empty(0, 3)
    return out


def branching_in_each_step(x, keep):
    out = x.new_zeros(3)
    for i, row in enumerate(x[keep]):
        if row.isnan().any():
            raise ValueError("NaN")
        if row[0] > 1:
            out = out + row
        else:
            out = out - i
        if row[1] > 2:
            out = out / 2
    return out


def from_the_second(x, keep):
    rows = x[keep].clone()
    for i in range(1, len(rows)):
        rows[i] += rows[i - 1] / 2
    return rows


def pairs(x, keep):
    rows, total = x[keep][:5], x.new_zeros(())
    for a in rows:
        for b in rows:
            total = total + (a - b).abs().sum()
    return total


def over_numbers(x, keep):
    out = x.new_zeros(8)
    for start, stop, _ in x[keep].abs().long().tolist():
        out[start : stop + 2] += 1
    return out


def totalling(x, keep):
    total = 0
    for row in x[keep]:
        total += row.square().sum()
    return total


def stacking_at_once(x, keep):
    return torch.stack([row.softmax(0) for row in x[keep]], dim=-1)


def summing_at_once(x, keep):
    return sum([row.softmax(0) for row in x[keep]])


ANY_COUNT = [
    *(writing_rows, recurrence, counting_in_a_tensor, appending, from_the_second, pairs),
    over_numbers,
]


def _is_rolled(function):
    profile = BranchProfile()
    path = trace_path(partial(capture, function, CALLS[0]), {}, CALLS[0], profile)
    names = [name for name, _ in path.capture.program.graph_module.named_modules()]
    return not profile.unrolled and any("step_graph" in name for name in names)


@pytest.mark.parametrize("function", ANY_COUNT)
def test_one_body_serves_every_count(function):
    assert _is_rolled(function)
    assert paths_needed(function, [*CALLS, NOTHING]) == 1


@pytest.mark.parametrize("function", [comprehension, totalling, stacking_at_once, summing_at_once])
def test_one_body_serves_every_count_but_none(function):
    assert _is_rolled(function)
    assert paths_needed(function, CALLS) == 1


def reading_its_list(x, keep):
    found = [x[0]]
    for row in x[keep]:
        found.append(found[-1] + row)
    return torch.stack(found)


def zipping_with_a_list(x, keep):
    return torch.stack([row * n for row, n in zip(x[keep], [1, 2, 3, 4], strict=False)])


def indexing_a_list(x, keep):
    rows, total = x[keep], x[0]
    for i in range(len(rows)):
        total = total + rows[i] * [1, 5, 7, 2][i]
    return total


def filtering(x, keep):
    return torch.stack([row for row in x[keep] if row[0] > 2.9])


def handing_its_list_on(x, keep):
    return (lambda found: torch.stack(found) * len(found))([row * 2 for row in x[keep]])


def writing_to_the_first_and_rebinding(x, keep):
    start = state = x[0].clone()
    for row in x[keep]:
        state += row
        state = state * 2
    return start, state


def keeping_a_view_of_what_it_writes(x, keep):
    buffer, last, total = x[:2].clone(), x[0], x[1]
    for row in x[keep]:
        buffer += row
        total = total + last
        last = buffer[0]
    return total


def writing_to_its_entries(x, keep):
    rows = x[keep]
    found = [row for row in rows]  # noqa: C416
    rows += 1
    return torch.stack(found)


def starting_as_what_it_writes(x, keep):
    start = buffer = x[0].clone()
    for row in x[keep]:
        buffer += row
        start = start + 1
    return start * 1


def appending_its_total(x, keep):
    total, found = 0, []
    for row in x[keep]:
        total += row
        found.append(total)
    return torch.stack(found)


def appending_other_shapes(x, keep):
    return torch.cat([row[row > 2.9] for row in x[keep]])


def reading_its_variable_afterwards(x, keep):
    for i in range(len(x[keep])):
        x = x + i
    return x * i


@pytest.mark.parametrize(
    "function",
    [
        *(reading_its_list, zipping_with_a_list, indexing_a_list, filtering, handing_its_list_on),
        *(writing_to_the_first_and_rebinding, keeping_a_view_of_what_it_writes),
        *(starting_as_what_it_writes, appending_its_total),
        *(writing_to_its_entries, appending_other_shapes, reading_its_variable_afterwards),
    ],
)
def test_a_loop_whose_steps_python_tells_apart_is_eagers(function):
    assert not _is_rolled(function)
    paths_needed(function, [(X[:4], first(live, of=4)) for live in (3, 1, 4)])


def test_a_rolled_loop_trains():
    def both(x, keep):
        return recurrence(x, keep), appending(x, keep)[0], writing_rows(x, keep)

    assert_trains_like_eager(both, *CALLS[:2], NOTHING)


def pasting(masks, boxes, keep):
    def paste(mask, box):
        width = max(int(box[1] - box[0] + 1), 1)
        line = F.interpolate(mask[None, None], size=width, mode="linear")[0, 0]
        image = torch.zeros(40)
        left, right = max(box[0], 0), min(box[1] + 1, 40)
        image[left:right] = line[left - box[0] : right - box[0]]
        return image

    boxes = (boxes.clamp(0, 40)[keep] * 1.2 - 4).long()
    return torch.stack([paste(m, b) for m, b in zip(masks[keep], boxes, strict=False)])


def test_sizes_that_each_step_takes_from_clipped_values_need_no_bound():
    boxes = torch.tensor([[5.0, 6.0], [-3.0, 50.0], [10.0, 30.0], [20.0, 45.0]])
    calls = [(torch.randn(4, 7), boxes, first(live, of=4)) for live in (1, 4)]
    assert_matches_eager(pasting, *calls)
    fast = refimpl.compile(pasting)
    for call in calls:
        torch.testing.assert_close(fast(*call), pasting(*call))
    assert fast.compilations == 1


@pytest.mark.sweep
def test_a_branch_in_a_step_is_joined_once_taken_and_raises_the_models_own_error():
    fast = refimpl.compile(branching_in_each_step)
    for call in (*CALLS, NOTHING, *CALLS):
        torch.testing.assert_close(fast(*call), branching_in_each_step(*call))
    assert fast.compilations == 2
    x = X.clone()
    x[1, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        fast(x, CALLS[0][1])


def test_a_block_that_no_step_runs_is_not_traced(capsys):
    def guarded(x, keep):
        total = x[0]
        for row in x[keep]:
            if row.isnan().any():
                print("NaN")
            total = total + row
        return total

    assert paths_needed(guarded, CALLS) == 1
    assert not capsys.readouterr().out


def with_a_floor(x, w, rows):
    total = x.new_zeros(())
    for row in rows:
        total = total + max(row.square().sum().sqrt(), 1e-3)
    return total


def never_using_a_weight(x, w, rows):
    total = x.sum()
    for row in rows:
        if row[0] > 100:
            total = total + (row * w).sum()
        if row[0] > 0:
            total = total * 2
    return total


def taking_the_first(x, w, rows):
    found = [row.sqrt() for row in rows]
    return found[0]


@pytest.mark.parametrize("function", [with_a_floor, never_using_a_weight, taking_the_first])
def test_what_no_step_uses_gets_no_gradient(function):
    x, keep = torch.tensor([[1.0, 1.0], [0.0, 0.0], [4.0, 4.0]]), first(3, of=3)
    assert_trains_like_eager(lambda x, w, keep: function(x, w, x[keep]), (x, torch.ones(2), keep))


def test_a_buffer_that_steps_update_gains_no_history():
    weight, average = torch.ones(3, requires_grad=True), torch.ones(3)

    def averaging(x, keep):
        total = x.new_zeros(())
        for row in x[keep]:
            total = total + (row * weight / average.clone()).sum()
            with torch.no_grad():
                average.lerp_(row * weight, 0.1)
        return total

    refimpl.compile(averaging)(*CALLS[0]).backward()
    assert not average.requires_grad
