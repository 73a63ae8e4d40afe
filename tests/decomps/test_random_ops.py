"""A random op can't match eager's draws, so these compare the two distributions."""

import torch

import refimpl
from tests.decomps.expressions import function_of, inputs, over

EXPRESSIONS = [
    "v.new_empty(n, 2000).uniform_(-1, 3)",
    "v.new_empty(n, 2000).normal_(1, 2)",
    "v.new_empty(n, 2000).log_normal_(0, 0.5)",
    "v.new_empty(n, 2000).exponential_(2)",
    "v.new_empty(n, 2000).geometric_(0.3)",
    "v.new_empty(n, 2000).cauchy_(1, 2)",
    "v.new_empty(n, 2000).bernoulli_(0.2)",
    "torch.normal(v.repeat(1, 500), 0.5) + torch.randint_like(v.repeat(1, 500), 3)",
    "torch.multinomial(v[:, :3].abs(), 2000, replacement=True)",
    "torch.multinomial(v.abs().repeat(2000, 1), 2)[:, 1]",
    "F.rrelu(v.repeat(1, 500), training=True)",
    "F.dropout(v.repeat(1, 500), 0.3)",
    "F.dropout1d(v.repeat(1, 500)[..., None], 0.3)",
    "F.alpha_dropout(v.repeat(1, 500), 0.3, training=True)",
]


@over(EXPRESSIONS, quick=4)
def test_draws_follow_eagers_distribution(expression):
    function = function_of(expression)
    module = refimpl.trace(function, inputs(8)).module()
    assert module(*inputs(0)).shape == function(*inputs(0)).shape
    with torch.random.fork_rng():
        torch.manual_seed(0)
        actual, expected = module(*inputs(5)), function(*inputs(5))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    # The Kolmogorov-Smirnov distance, which for 10,000 draws passes 0.03 once in 4,000 times.
    points = torch.cat([actual, expected]).flatten().float() + 1e-4
    below = [torch.searchsorted(x.flatten().float().sort()[0], points) for x in (actual, expected)]
    assert (below[0] - below[1]).abs().max() / actual.numel() < 0.03
