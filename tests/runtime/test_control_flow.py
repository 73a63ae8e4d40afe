import pytest
import torch
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan

import refimpl
from tests.harness import assert_matches_eager, scattered, torch_gradients

# Seeded, since the repeated sine below is chaotic for about one draw in 25.
X = torch.rand(6, 3, generator=torch.Generator().manual_seed(0)) + 0.5


def scanned(v):
    return scan(lambda state, row: (state * row.log(), state / row), v.sum(0), v)


def scanned_in_python(v):
    states = [v.sum(0)]
    for row in v:
        states.append(states[-1] * row.log())
    return states[-1], torch.stack(states[:-1]) / v


def looped(v):
    def body(count, state):
        return count + 1, (state * v.sum(0)).sin()

    limit = v.shape[0] * 7
    return torch.while_loop(lambda count, _: count < limit, body, (torch.tensor(0), v.mean(0)))[1]


def looped_in_python(v):
    state = v.mean(0)
    for _ in range(len(v) * 7):
        state = (state * v.sum(0)).sin()
    return state


@pytest.mark.parametrize(
    ("function", "in_python"),
    [
        (scanned, scanned_in_python),
        (looped, looped_in_python),
        (lambda v: map_rows(lambda row: row.log() * v.sum(0), v), lambda v: v.log() * v.sum(0)),
        (
            lambda v: associative_scan(torch.mul, v, 0, combine_mode="generic"),
            lambda v: v.cumprod(0),
        ),
        (
            lambda v: torch.cond(v.shape[0] > 1, lambda: (v[1:] - v[0]).exp(), lambda: v.log()),
            lambda v: (v[1:] - v[0]).exp() if len(v) > 1 else v.log(),
        ),
    ],
    ids=["scan", "while_loop", "map", "associative_scan", "cond"],
)
def test_a_body_runs_over_the_live_rows_alone(function, in_python):
    fast = refimpl.compile(lambda x, keep: function(x[keep]))
    for live in (3, 1, 6):
        args = X.double(), scattered(live, of=6)
        expected = torch_gradients(lambda x, keep: in_python(x[keep]), args)
        torch.testing.assert_close(torch_gradients(fast, args), expected)
    assert fast.compilations == 1


def test_a_check_in_a_branch_counts_only_when_it_runs():
    def model(x, index, wanted):
        return torch.cond(wanted, lambda: x[index], lambda: x[:1].clone())

    fast = refimpl.compile(model)
    torch.testing.assert_close(fast(X, torch.tensor([9]), torch.tensor(False)), X[:1])
    with pytest.raises(refimpl.CheckError, match="index 9"):
        fast(X, torch.tensor([9]), torch.tensor(True))


def test_a_failed_check_ends_a_loop():
    def model(x):
        start = (torch.tensor([0]),)
        return torch.while_loop(lambda i: (x[i] > 0).all(), lambda i: (i + 1,), start)

    with pytest.raises(refimpl.CheckError, match="index 6"):
        refimpl.compile(model)(X)
    assert_matches_eager(model, (X * torch.tensor([1, 1, 1, -1, 1, 1])[:, None],))
