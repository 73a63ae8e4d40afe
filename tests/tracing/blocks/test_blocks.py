import functools
import itertools
import warnings

import numpy as np
import pytest
import torch

from tests.tracing.blocks import experts
from tests.tracing.paths.helpers import paths_needed

X = torch.arange(1.0, 4.0)
EVERY_CHOICE = [(X, torch.tensor(on)) for on in itertools.product([True, False], repeat=3)]


def every_subset(count):
    subsets = [s for n in range(1, count + 1) for s in itertools.combinations(range(count), n)]
    return [(torch.randn(6, 3), torch.tensor(s)[torch.arange(6) % len(s)]) for s in subsets[::-1]]


@pytest.mark.parametrize("loop", experts.ONE_PATH)
def test_one_path_serves_every_subset_of_experts(loop):
    assert paths_needed(experts.Mixture(loop, 3), every_subset(3)) == 1


def test_one_path_serves_even_if_the_first_call_skips_the_first_experts():
    assert paths_needed(experts.Mixture(experts.if_any, 3), every_subset(3)[::-1][2:]) == 1


def test_a_loop_over_distinct_values_ends_where_the_experts_do():
    assert paths_needed(experts.Mixture(experts.over_unique, 3), every_subset(3)) == 1


def test_a_total_that_starts_as_none_takes_a_path_for_each_first_expert():
    assert paths_needed(experts.Mixture(experts.starting_from_none, 3), every_subset(3)) == 3


@pytest.mark.parametrize("loop", [experts.indexing_the_list, experts.filling_a_dict])
def test_python_that_sees_the_subset_takes_a_path_for_each(loop):
    assert paths_needed(experts.Mixture(loop, 2), every_subset(2)) == 3


def nested(x, on):
    for i in range(2):
        if on[i] and x[i] > 0:
            x = x * 2
            if on[2]:
                x = x + i
    return x


def writes_through_a_view(x, on):
    grid = x.repeat(2, 1)
    column = grid[:, 1]
    for i in range(3):
        if on[i]:
            grid[i % 2].mul_(i + 2)
            column += 1
    return grid, column


def selects_inside_and_after(x, on):
    y = x.clone()
    if on[0]:
        y[0] = x[on].max()
    return y[on] + x[on]


def writes_what_it_rebound(x, on):
    y = x + 1
    for i in range(3):
        if on[i]:
            y = y * 2
        y += 1
    return y


@pytest.mark.parametrize(
    "function", [nested, writes_through_a_view, selects_inside_and_after, writes_what_it_rebound]
)
def test_a_block_of_tensor_code_needs_no_path(function):
    assert paths_needed(function, EVERY_CHOICE) == 1


class Tally:
    count = 0


TALLY = 0


def counts_in_an_object(x, on):
    tally = Tally()
    for i in range(2):
        if on[i]:
            tally.count += 1
    return x * tally.count


def counts_in_a_global(x, on):
    def bump():
        global TALLY
        TALLY += 1

    start = TALLY
    for i in range(2):
        if on[i]:
            bump()
    return x * (TALLY - start)


def counts_in_a_closure(x, on):
    count = 0

    def bump():
        nonlocal count
        count += 1

    for i in range(2):
        if on[i]:
            bump()
    return x * count


def counts_in_an_array(x, on):
    tally = np.zeros(1)
    for i in range(2):
        if on[i]:
            tally += 1
    return x * tally.item()


def advances_an_iterator(x, on):
    scales = iter([2, 3, 4])
    for i in range(2):
        if on[i]:
            x = x * next(scales)
    return x


def appends_to_the_callers_list(x, on):
    def collect(found):
        for i in range(2):
            if on[i]:
                found.append(x * i)
        return len(found)

    found = [x]
    return collect(found), torch.cat(found)


def filters_a_comprehension(x, on):
    return [x * i for i in range(2) if on[i]]


def rebinds_then_writes_shared_memory(x, on):
    y = first = x + 1
    if on[0]:
        y = y * 2
    y += 1
    return first, y


def writes_memory_that_it_may_have_kept(x, on):
    y = first = x + 1
    if on[0]:
        y = y * 2
    first += 1
    return y


def changes_a_shape(x, on):
    if on[0]:
        x = x[:2]
    return x


def changes_a_rank_in_place(x, on):
    y = x + 1
    if on[0]:
        y.unsqueeze_(0)
    return y


def sets_a_flag(x, on):
    found = False
    for i in range(2):
        if on[i]:
            found = True
    return x + (found is True)


def fills_a_cache(x, on):
    doubled = functools.cache(lambda: x * 2)
    if on[0]:
        x = x + doubled()
    return doubled() + x


def catches_an_exception(x, on):
    try:
        if on[0]:
            x = x + 1
            x = x * [][0]
    except IndexError:
        x = x * 3
    return x


def breaks(x, on):
    for i in on.nonzero():
        x = x * (i + 2)
        if i > 0:
            break
    return x


def keeps_the_loop_variable(x, on):
    i = torch.tensor([7])
    for i in on.nonzero():  # noqa: B007
        x = x + 1
    return x, i


def numbers_the_hits(x, on):
    for place, i in enumerate(on.nonzero()):
        x = x + place * i
    return x


def looks_at_a_total(x, on):
    total = 0
    for i in range(2):
        if on[i]:
            total += x * isinstance(total, int) + i
    return [total]


def switches_gradients_off(x, on):
    with torch.enable_grad():
        if on[0]:
            torch.set_grad_enabled(False)
        return x * torch.is_grad_enabled()


@pytest.mark.parametrize(
    "function",
    [
        *(counts_in_an_object, counts_in_a_global, counts_in_a_closure, counts_in_an_array),
        *(advances_an_iterator, appends_to_the_callers_list, filters_a_comprehension),
        *(rebinds_then_writes_shared_memory, writes_memory_that_it_may_have_kept),
        *(changes_a_shape, changes_a_rank_in_place, sets_a_flag, fills_a_cache),
        *(catches_an_exception, breaks, keeps_the_loop_variable, numbers_the_hits),
        *(looks_at_a_total, switches_gradients_off),
    ],
)
def test_any_other_effect_of_a_block_is_eagers(function):
    paths_needed(function, EVERY_CHOICE)


def test_a_block_that_never_ran_is_not_traced():
    def warns(x):
        if x.isnan().any():
            warnings.warn("NaN", stacklevel=1)
        return x

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert paths_needed(warns, [(X,), (-X,)]) == 1
    assert "NaN" not in [str(each.message) for each in caught]
