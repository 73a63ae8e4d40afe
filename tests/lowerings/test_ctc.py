import torch
import torch.nn.functional as F

from tests.lowerings.selections import assert_both_reject, assert_selection_trains, randn

TARGETS = torch.tensor([[1, 1, 2], [3, 2, 0], [0, 0, 0]])
LENGTHS = torch.tensor([3, 2, 0])


def test_ctc_over_selected_frames_trains():
    def losses(v):
        scores, frames = v.log_softmax(-1), v.shape[0] - torch.tensor([0, 1, 0])
        options = {"zero_infinity": True}
        return (
            F.ctc_loss(scores, TARGETS, frames, LENGTHS, reduction="none", **options),
            F.ctc_loss(v, torch.tensor([1, 1, 2, 3, 2]), frames, LENGTHS, **options),
        )

    assert_selection_trains(losses, randn(6, 3, 4), (6, 3, 2))


def test_an_input_length_past_the_frames_fails():
    frames = torch.tensor([6, 7, 6])
    assert_both_reject(F.ctc_loss, randn(6, 3, 4), TARGETS, frames, LENGTHS, match="frames")
