import pytest
import torch
import torch.nn.functional as F

import refimpl
from tests.lowerings.selections import assert_selection_trains, randn


def test_every_write_to_a_repeated_index_gets_the_gradient():
    def writes(v):
        rows, target = torch.arange(v.shape[0]) // 2, v.sum(0).expand(3, -1)
        return (
            target.index_put((rows,), v),
            target.index_copy(0, rows, v),
            target.scatter(0, rows[:, None].expand_as(v), v),
        )

    assert_selection_trains(writes, randn(5, 2))


HALVES = [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.sweep)]
# More ones than either half dtype can count to.
SAME_ROW = torch.zeros(4096, dtype=torch.int64)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_scatters_add_up_in_float32(dtype):
    def totals(x, rows):
        zeros, index = x.new_zeros(2, 8), rows[:, None].expand_as(x)
        return (
            zeros.index_add(0, rows, x),
            zeros.index_put((rows,), x, accumulate=True),
            zeros.scatter_add(0, index, x),
            zeros.scatter_reduce(0, index, x, "mean", include_self=False),
            F.embedding_bag(rows, x, rows[:1], mode="sum"),
        )

    x = torch.ones(len(SAME_ROW), 8)
    expected = [total.to(dtype) for total in totals(x, SAME_ROW)]
    torch.testing.assert_close(refimpl.compile(totals)(x.to(dtype), SAME_ROW), expected)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_gradients_of_repeated_elements_add_up_in_float32(dtype):
    def copies(x, rows):
        return (
            x[0][rows],
            x[1].index_select(0, rows),
            x[2].gather(0, rows[:, None].expand(-1, 8)),
            F.embedding(rows, x[3]),
            x[4, 0].expand(len(rows), 8),
            x[5, 0] + rows[:, None],
            x[6, 0].repeat(len(rows), 1),
        )

    def gradient(function, x):
        outputs = function(x.requires_grad_(), SAME_ROW)
        return torch.autograd.grad(outputs, x, list(map(torch.ones_like, outputs)))[0]

    found = gradient(refimpl.compile(copies), torch.ones(7, 2, 8, dtype=dtype))
    torch.testing.assert_close(found, gradient(copies, torch.ones(7, 2, 8)).to(dtype))
