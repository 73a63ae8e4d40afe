import math

import torch

from tests.harness import assert_trains_like_eager, first


def test_only_live_elements_share_the_gradient_of_an_extreme():
    def extremes(x, keep):
        # The first runs as a mask, and the second on a padded buffer.
        selections = x[keep], x[keep].flip(0)
        return [(v.amax(0), v.max(), (-v).amin(0, keepdim=True), (-v).min()) for v in selections]

    ties = torch.tensor([[1.0, -math.inf], [1.0, -math.inf], [0.0, 2.0], [5.0, math.nan]])
    calls = [(x, first(live, of=4)) for x in (ties, ties - math.inf) for live in (1, 2, 3, 4)]
    assert_trains_like_eager(extremes, *calls)
