import pytest
import torch

import refimpl
from tests import harness
from tests.lowerings.selections import assert_selection_trains, randn


def test_windows_over_a_selection_follow_eagers_memory():
    def windows(v):
        overlapping = (v.shape[0] * 3 - 1, 2), (1, 1)
        return (
            v.as_strided(*overlapping),
            v.T.as_strided(*overlapping),
            v.detach().as_strided_scatter(v[:, 0] * 2, (v.shape[0],), (3,), 1),
        )

    assert_selection_trains(windows, randn(4, 3), (4, 2, 1))


def test_a_view_is_read_through_its_own_strides_and_offset():
    def windows(x):
        return [view.as_strided((2, 2), (1, 2), 7) for view in (x, x.T, x[1:], x[:1])]

    harness.assert_matches_eager(windows, (randn(4, 4),))


def test_the_gradient_that_eager_gets_wrong_is_refused():
    def scattered(x, source):
        return x.as_strided_scatter(source, (2,), (2,))

    def written(x, source):
        (y := x.clone()).as_strided((2,), (2,)).copy_(source)
        return y

    x, source = torch.randn(4), torch.randn(2)
    harness.assert_trains_like_eager(lambda source: scattered(x, source), (source,))
    harness.assert_trains_like_eager(written, (x, source))
    with pytest.raises(refimpl.UnsupportedError, match=r"as_strided_scatter.*first operand"):
        refimpl.compile(scattered)(x.requires_grad_(), source).sum().backward()
