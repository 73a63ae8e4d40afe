"""Random chains of ops over selections, with NaN in all padding, forward and backward."""

import random

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

from refimpl.lowerings.dtypes import is_inexact
from refimpl.padded import Padded, live_mask, padded_dims
from refimpl.runtime.frame import Frame
from tests.harness import assert_trains_like_eager, scattered

# Each takes a selection of rows of width 4, another one, and a 4 x 4 weight, and gives such rows.
STEPS = [
    lambda v, u, w: v.tanh() * w[0] + w[1, 1],
    lambda v, u, w: (v.square() + 1).log() / (u.square().sum() + 1),
    lambda v, u, w: F.linear(v, w, w[0]),
    lambda v, u, w: (v @ u.T).sin() @ u + v,
    lambda v, u, w: (w[:2, :2] @ v.reshape(-1, 2, 2)).flatten(1),
    lambda v, u, w: v - v.mean(0),
    lambda v, u, w: v / (v.square().sum(0) + 1).sqrt(),
    lambda v, u, w: v * torch.cat([v, w]).amax(0),
    lambda v, u, w: v * torch.cat([u, w]).var(0),
    lambda v, u, w: v * u.cos().prod(0),
    lambda v, u, w: v.softmax(0) + v.log_softmax(1),
    lambda v, u, w: v.cumsum(0),
    lambda v, u, w: v.flip(0) + v.roll(1, 0),
    lambda v, u, w: (v + torch.arange(v.shape[0])[:, None] / 7).sort(0).values,
    lambda v, u, w: torch.cat([u, v, w[:1]]),
    lambda v, u, w: v.T.reshape(-1, 4),
    lambda v, u, w: (v[:, None] * u[:2]).reshape(-1, 4),
    lambda v, u, w: v[1::2],
    lambda v, u, w: v[-3:],
    lambda v, u, w: v[v[:, 0] > 0.123],
    lambda v, u, w: v.repeat(2, 1),
    lambda v, u, w: F.pad(v, (0, 0, 1, 2), value=0.5),
    lambda v, u, w: F.layer_norm(v + w[2], (4,), w[0], w[1]),
    lambda v, u, w: F.conv1d(torch.cat([v, w[:1]]).T, w[..., None].expand(4, 4, 3), padding=1).T,
    lambda v, u, w: F.scaled_dot_product_attention(v[None], *[torch.cat([u, w])[None]] * 2)[0],
    lambda v, u, w: v + w.index_add(0, torch.arange(u.shape[0]) % 4, u).sum(0),
    lambda v, u, w: v * w[torch.arange(v.shape[0]) % 4],
    lambda v, u, w: torch.where(v > 0.123, v, w[3]),
]


@jax.custom_vjp
def poisoned(data, live):
    return jnp.where(live, data, jnp.nan)


poisoned.defvjp(
    lambda data, live: (poisoned(data, live), live),
    lambda live, cotangent: (poisoned(cotangent, live), None),
)


@pytest.fixture
def poisonings(monkeypatch):
    """Puts NaN in the padding of every operand that the runtime reads, and of its cotangent."""
    read, count = Frame.read, []

    def read_poisoned(frame, node):
        value = read(frame, node)
        if isinstance(value, Padded) and padded_dims(value) and is_inexact(value.dtype):
            count.append(node)
            return Padded(poisoned(value.data, live_mask(value)), value.sizes)
        return value

    monkeypatch.setattr(Frame, "read", read_poisoned)
    return count


def chain(seed):
    """Seven consecutive seeds use every step once."""
    steps = random.Random(seed // 7).sample(STEPS, len(STEPS))[seed % 7 * 4 :][:4]

    def model(x, w, keep, other):
        v, u = x[keep], x[other].cos()
        for step in steps:
            v = step(v, u, w)
        return v, v.sum()

    return model


SEEDS = [*range(7), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(7, 49))]


@pytest.mark.parametrize("seed", SEEDS)
def test_padding_reaches_no_value_and_no_gradient(seed, poisonings):
    x, w = torch.randn(6, 4, dtype=torch.float64), torch.randn(4, 4, dtype=torch.float64)
    sizes = [(4, 3), (0, 2), (1, 1), (6, 6), (3, 0)]
    calls = [(x, w, scattered(a, of=6), scattered(b, of=6)) for a, b in sizes]
    assert_trains_like_eager(chain(seed), *calls, tolerance=1e-5)
    assert poisonings
