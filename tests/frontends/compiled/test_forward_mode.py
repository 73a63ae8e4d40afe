"""A tangent passes through `no_grad`, where a compiled call's graph has a `detach`."""

import pytest
import torch
from torch import func
from torch.testing import assert_close

import refimpl


def scaled(x, y):
    with torch.no_grad():
        scale, best = y.sin(), x.argmax()
    return x * scale * best + x.detach() * x


def test_only_a_tangent_that_would_pass_through_no_grad_is_refused():
    fast, given = refimpl.compile(scaled), tuple(torch.randn(2, 3))
    assert_close(func.jacfwd(fast)(*given), func.jacfwd(scaled)(*given))
    with pytest.raises(refimpl.UnsupportedError, match=r"(?s)no_grad.*y.sin"):
        func.jacfwd(fast, 1)(*given)
    assert_close(func.jacrev(fast, 1)(*given), func.jacrev(scaled, 1)(*given))
