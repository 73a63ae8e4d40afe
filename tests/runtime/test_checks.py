"""What eager would raise at run time is a CheckError with the user's line."""

import pytest
import torch
import torch.nn.functional as F

import refimpl
from tests.harness import assert_matches_eager, first

X = torch.randn(4, 3)


def checked(v):
    torch._check(v.shape[0] <= 2, lambda: "too {many} rows")
    return v


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda v: v[2], 3, 2),
        (lambda v: v[torch.tensor([0, -3])], 3, 2),
        (lambda v: v.max(), 1, 0),
        (lambda v: v.topk(2, 0).values, 2, 1),
        (lambda v: F.batch_norm(v, None, None, training=True), 2, 1),
        (lambda v: v + X[:3], 3, 2),
        (lambda v: X @ v, 3, 4),
        (lambda v: v.view(-1, 2), 2, 3),
        (lambda v: v[:, 0].item() * X, 1, 2),
        (lambda v: torch.ones(2, dtype=torch.int64) // v.shape[0], 1, 0),
        (lambda v: X * (1 / len(v)), 1, 0),
        (checked, 2, 3),
    ],
)
def test_a_call_fails_where_eager_does(function, good, bad):
    def model(x, keep):
        return function(x[keep])

    fast = refimpl.compile(model)
    torch.testing.assert_close(fast(X, first(good, of=4)), model(X, first(good, of=4)))
    with pytest.raises((RuntimeError, IndexError, ValueError, ZeroDivisionError)):
        model(X, first(bad, of=4))
    with pytest.raises(refimpl.CheckError, match=r"test_checks.py:\d+"):
        fast(X, first(bad, of=4))


def test_the_first_failure_is_the_one_reported():
    def model(x, index):
        first_row = x[index]
        return first_row + x[index * 2]

    with pytest.raises(refimpl.CheckError, match=r"(?s)index 7 .* size 4.*first_row = x\[index\]"):
        refimpl.compile(model)(X, torch.tensor([7]))


def test_users_text_stays_text():
    with pytest.raises(refimpl.CheckError, match=r"too \{many\} rows"):
        refimpl.compile(lambda x, keep: {"{0}": checked(x[keep])})(X, first(3, of=4))


def test_an_index_in_the_padding_is_not_checked():
    index = torch.tensor([99, 1, -99, 2])
    calls = [(X, index, keep) for keep in (index.abs() < 9, index == 0, index == 99)]
    assert_matches_eager(lambda x, index, keep: x[index[keep] - 1], *calls)


def test_a_failed_call_changes_nothing():
    norm = torch.nn.BatchNorm1d(3)

    def model(x, total, index):
        total += norm(x).sum()
        return x[index]

    total = torch.ones(())
    with pytest.raises(refimpl.CheckError):
        refimpl.compile(model)(X, total, torch.tensor([4]))
    assert total == 1 and norm.num_batches_tracked == 0 and not norm.running_mean.any()
