import pytest
import torch

import refimpl
from tests.harness import assert_matches_eager, assert_trains_like_eager, first, scattered
from tests.planning.cases import MASK, lowered_text, ops_that_run


def assign(a, b, m):
    out = a.clone()
    out[m] = b[m].log() * a[0, 0]
    return out


def increment(a, b, m):
    a = a.clone()
    a[m] += 1
    a[torch.where(~m)] *= 2
    a[m[:, 0]] = a[0] * 3
    return a


def mean_error(a, b, m):
    return (a[m] - b[m].sqrt()).abs().mean()


def statistics(a, b, m):
    rows = a[m.any(1)]
    centred = (rows - rows.mean(0)).softmax(1) / rows.shape[0]
    return centred.sum(0), rows.amax(0), b[m].std(), b[m].prod(), a[m].logsumexp(0), a[m].norm()


CHEAP = [assign, increment, mean_error, statistics]


def poisoned(live):
    """The elements of `b` that the mask leaves out would make any gradient NaN."""
    generator = torch.Generator().manual_seed(live)
    m = scattered(live, of=12).view(4, 3)
    a, b = torch.randn(4, 3, generator=generator), torch.rand(4, 3, generator=generator) + 0.5
    return a, torch.where(m, b, torch.tensor([0.0, -1.0, torch.nan])), m


@pytest.mark.parametrize("function", CHEAP)
def test_cheap_masks_neither_gather_nor_scatter(function):
    text = lowered_text(function, poisoned(5))
    assert "gather" not in text and "scatter" not in text and "while" not in text


@pytest.mark.parametrize("function", CHEAP)
def test_unselected_elements_reach_no_value_or_gradient(function):
    assert_trains_like_eager(function, poisoned(5), poisoned(2), poisoned(12))


def test_a_mask_written_twice_is_one_mask():
    def function(a, b, m):
        out = a.clone()
        out[b > 0] = b[b > 0].log()
        return out

    assert "gather" not in lowered_text(function, poisoned(5))
    assert_trains_like_eager(function, poisoned(5))


def test_a_maximum_of_nothing_still_fails():
    assert_matches_eager(lambda a, b, m: (a[m].max(), b[m].mean()), poisoned(5), poisoned(0))


def test_selections_by_different_masks_pair_up_by_rank():
    def function(a, b, m):
        return (a[m] * a[m.flip(0)]).sum()

    assert_matches_eager(function, poisoned(5))


def test_a_bound_still_holds_and_explain_names_the_mask():
    net = refimpl.to_jax(mean_error, poisoned(2), bounds={"index": 3})
    assert {"abs", "mean"} <= ops_that_run(MASK, net)
    with pytest.raises(refimpl.BoundError, match="past the bound of 3"):
        net.apply({}, {}, *(x.numpy() for x in poisoned(5)))[1].check()


def test_a_deviation_is_as_exact_among_many_unselected_elements():
    x = 1000 + torch.tensor([0.25, 0.5, 0.75]).repeat(30_000)
    cases = [(x + 0.1 * (live == 1), first(live, of=len(x))) for live in (3, 1, 0)]
    assert_matches_eager(lambda x, m: (x[m].std(), *torch.var_mean(x[m])), *cases)


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_a_mask_of_bytes_selects_and_writes():
    def function(a, b, m):
        flags, out = m.to(torch.uint8) * 3, a.clone()
        out[flags] = a[flags] * 2
        return out, a[flags].cumsum(0)

    assert_matches_eager(function, poisoned(5), poisoned(0))
