import pytest
import torch

from tests.harness import assert_matches_eager, first


@pytest.mark.parametrize("function", [lambda x, keep: x[keep].max(), lambda x, keep: None])
def test_comparing_nothing_is_a_failure(function):
    with pytest.raises(AssertionError, match="nothing was compared"):
        assert_matches_eager(function, (torch.ones(2), first(0, of=2)))
