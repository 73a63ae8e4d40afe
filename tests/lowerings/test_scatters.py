import torch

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
