"""Functions of `(x, on)` whose blocks run where `on` says. Each has one way to go wrong."""

import functools
import itertools
from types import SimpleNamespace

import numpy as np
import torch

X = torch.arange(1.0, 4.0)
EVERY_CHOICE = [(X, torch.tensor(on)) for on in itertools.product([True, False], repeat=3)]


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


def writes_what_it_appended(x, on):
    rows, y = [x * 1], x * 3
    if on[0]:
        y = y * 2
        rows.append(y)
    y += 10
    return torch.stack(rows)


def appends_one_tensor_twice(x, on):
    rows = [x * 1]
    if on[0]:
        y = x * 2
        rows += [y, y[:]]
    rows[-1] += 10
    return torch.stack(rows)


def appends_a_total(x, on):
    total, rows = 0, [x]
    for i in range(2):
        if on[i]:
            total += x * 2
            rows.append(total)
    return torch.stack(rows)


def adds_a_wider_type_to_a_total(x, on):
    total = 0
    for i in range(2):
        if on[i]:
            total += x * 2
    total += x.double()
    return total


def returns_what_it_also_rebound(x, on):
    last = x * 1

    def step(y):
        nonlocal last
        if not on[0]:
            return y
        last = y * 2
        return last

    y = step(x * 3)
    y += 1
    return last


def keeps_shared_memory_in_an_object(x, on):
    y = first = x + 1
    if on[0]:
        y = y * 2
    y += 1
    return SimpleNamespace(first=first)


def appends_a_wider_type(x, on):
    parts = [torch.tensor([2**24 + 1])]
    if on[0]:
        parts.append(x * 2)
    return torch.cat(parts)


def appends_another_memory_format(x, on):
    image = x.repeat(4).view(1, 3, 2, 2)
    parts = [image.contiguous(memory_format=torch.channels_last)]
    if on[0]:
        parts.append(image * 2)
    y = torch.cat(parts)
    y.reshape(-1).add_(1)
    return y


def changes_the_strides(x, on):
    y = x.outer(x + 1)
    if on[0]:
        y = y.t()
    y.reshape(-1).add_(1)
    return y


def appends_a_transpose(x, on):
    rows = [x.outer(x)]
    if on[0]:
        rows.append(x.outer(x + 1).t())
    rows[-1].reshape(-1).add_(1)
    return rows[-1]


def rebinds_an_expanded_tensor(x, on):
    y = (x + 1).expand(2, 3)
    if on[0]:
        y = (x * 2).expand(2, 3)
    y[0].zero_()
    return y + 1


def moves_the_offset(x, on):
    y = x[:1]
    if on[0]:
        y = x[1:2]
    return y.as_strided((2,), (1,)) * 1


def sets_an_attribute(x, on):
    y = x * 1
    y.scale = 1
    if on[0]:
        y.scale = 2
    return y * y.scale


def changes_what_an_attribute_holds(x, on):
    y = x * 1
    y.scales = {"first": 1}
    if on[0]:
        y.scales["first"] = 2
    return y * y.scales["first"]


def rebinds_a_tensor_with_an_attribute(x, on):
    y = x * 1
    y.scale = 3
    if on[0]:
        y = y * 2
    return y * getattr(y, "scale", 1)


def sets_an_attribute_afterwards(x, on):
    y = first = x * 1
    if on[0]:
        y = y * 2
    y.scale = 3
    return y * getattr(first, "scale", 1)


def reads_only_the_rank_that_it_changed(x, on):
    y = x + 1
    if on[0]:
        y.unsqueeze_(0)
    return x * y.ndim


def changes_a_rank_afterwards(x, on):
    y = first = x + 1
    if on[0]:
        y = y * 2
    y.unsqueeze_(0)
    return first


def sets_the_data_afterwards(x, on):
    y = first = x + 1
    if on[0]:
        y = y * 2
    y.data = x * 5
    return first


def compares_identities(x, on):
    y = x
    if on[0]:
        y = y * 2
    return y + (y is x)


def compares_ids(x, on):
    y = x
    if on[0]:
        y = y * 2
    return y + (id(y) == id(x))


def sets_requires_grad(x, on):
    y = x * 1
    if on[0]:
        y.requires_grad_()
    return x * y.requires_grad


WEIGHT = torch.ones(3, requires_grad=True)


def asks_for_requires_grad(x, on):
    y = x * 1
    if on[0]:
        y = y * WEIGHT
    return x * (y + 1).requires_grad


def flips_the_sign_of_zero(x, on):
    zero = 0.0
    if on[0]:
        zero = -0.0
    return x / zero


def writes_to_the_rows_of_nonzero(x, on):
    index = on.nonzero()
    for row in index:
        row += 1
    return index


def writes_to_the_last_row_of_nonzero(x, on):
    index, row = on.nonzero(), torch.zeros(1, dtype=torch.int64)
    for row in index:  # noqa: B007
        x = x + 1
    row += 5
    return index


def writes_under_the_last_row_of_nonzero(x, on):
    index, row = on.nonzero(), torch.zeros(1, dtype=torch.int64)
    for row in index:  # noqa: B007
        x = x + 1
    index += 5
    return row


def stacks_and_indexes_a_list(x, on):
    rows = []
    for i in range(3):
        if on[i]:
            rows += [x * i]
    rows.extend([x])
    return torch.stack(rows), len(rows), rows[0]


def adds_two_lists(x, on):
    first, second = [x], [x]
    if on[0]:
        first.append(x * 2)
        second.append(x * 3)
    return torch.stack(first + second)


def extends_another_list(x, on):
    rows = [x]
    if on[0]:
        rows.append(x * 2)
    everything = alias = [x]
    everything += rows
    return torch.stack(alias)


def keeps_the_list_in_an_object(x, on):
    rows = [x * 1]
    if on[0]:
        rows.append(x * 2)
    return SimpleNamespace(rows=rows)


ONE_PATH = [nested, writes_through_a_view, selects_inside_and_after, writes_what_it_rebound]
ANY_PATHS = [
    *(counts_in_an_object, counts_in_a_global, counts_in_a_closure, counts_in_an_array),
    *(advances_an_iterator, appends_to_the_callers_list, filters_a_comprehension),
    *(rebinds_then_writes_shared_memory, writes_memory_that_it_may_have_kept, changes_a_shape),
    *(changes_a_rank_in_place, sets_a_flag, fills_a_cache, catches_an_exception, breaks),
    *(keeps_the_loop_variable, numbers_the_hits, looks_at_a_total, switches_gradients_off),
    *(writes_what_it_appended, appends_one_tensor_twice, appends_a_total),
    *(adds_a_wider_type_to_a_total, returns_what_it_also_rebound),
    *(keeps_shared_memory_in_an_object, appends_a_wider_type, appends_another_memory_format),
    *(changes_the_strides, appends_a_transpose, rebinds_an_expanded_tensor, moves_the_offset),
    *(sets_an_attribute, changes_what_an_attribute_holds, rebinds_a_tensor_with_an_attribute),
    *(sets_an_attribute_afterwards, reads_only_the_rank_that_it_changed),
    *(changes_a_rank_afterwards, sets_the_data_afterwards, compares_identities, compares_ids),
    *(sets_requires_grad, asks_for_requires_grad, flips_the_sign_of_zero),
    *(writes_to_the_rows_of_nonzero, writes_to_the_last_row_of_nonzero),
    *(writes_under_the_last_row_of_nonzero, stacks_and_indexes_a_list, adds_two_lists),
    *(extends_another_list, keeps_the_list_in_an_object),
]
