import torch

from tests import harness
from tests.lowerings.selections import assert_selection_trains, randn


def test_whole_results_are_whole():
    def floors(n):
        multiples, exponents = 41 * n, n - 30
        results = (
            multiples / 41,
            multiples / multiples[1],
            multiples.div(41, rounding_mode="trunc"),
            n[:, None].expand(-1, 41).mean(1),
            exponents.exp2().log2(),
            (10 ** n[:10]).log10(),
        )
        return [x.floor() for x in results]

    harness.assert_matches_eager(floors, (torch.arange(60.0),))


def test_their_gradients_are_the_usual_ones():
    def functions(v):
        powers = torch.where(v > 0, v - v.detach() + 8, -v)
        return v / v.sum(0), powers.log2(), powers.log10(), v.exp2(), v.relu() ** torch.arange(3)

    assert_selection_trains(functions, randn(4, 3))
