"""Times `grouped_matmul` on this machine, as fewer of its rows are live.

`python -m bench.experts` prints its time over that of padded experts, each of which has an equal
share of the buffer, and over that of eager's loop, which has only the live rows.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

from bench.timing import QUICK, median_seconds
from refimpl.kernels import grouped_matmul

ROWS, WIDTH, EXPERTS = (256, 64, 4) if QUICK else (8192, 512, 8)
SHARES = (0.25,) if QUICK else (0.05, 0.25, 1.0)
DIRECTIONS = ("forward", "gradient")


def padded(rows, matrices, sizes):
    products = rows.reshape(EXPERTS, -1, WIDTH) @ matrices
    return products.reshape(ROWS, WIDTH)


def in_jax(function, direction):
    def gradient(rows, matrices, sizes):
        y, pull_back = jax.vjp(lambda *operands: function(*operands, sizes), rows, matrices)
        return pull_back(y)

    return jax.jit(gradient if direction == "gradient" else lambda *args: [function(*args)])


def eager(direction, rows, matrices, sizes):
    with torch.set_grad_enabled(direction == "gradient"):
        y = torch.cat([x @ w for x, w in zip(rows.split(sizes), matrices, strict=True)])
    return torch.autograd.grad(y, (rows, matrices), y) if direction == "gradient" else [y]


def seconds(direction, share):
    """The times of the kernel, of padded experts and of eager. The rows are routed at random."""
    random, live = np.random.default_rng(0), round(share * ROWS)
    rows = random.standard_normal((ROWS, WIDTH), np.float32)
    matrices = random.standard_normal((EXPERTS, WIDTH, WIDTH), np.float32) / WIDTH**0.5
    sizes = random.multinomial(live, [1 / EXPERTS] * EXPERTS)
    arrays = [jnp.asarray(x) for x in (rows, matrices, sizes)]
    ours, theirs = (partial(in_jax(f, direction), *arrays) for f in (grouped_matmul, padded))
    tensors = (torch.tensor(x, requires_grad=True) for x in (rows[:live], matrices))
    loop = partial(eager, direction, *tensors, sizes.tolist())
    for actual, expected in zip(ours(), loop(), strict=True):
        np.testing.assert_allclose(actual[: len(expected)], expected, rtol=1e-3, atol=1e-2)
    waited = (lambda call=call: jax.block_until_ready(call()) for call in (ours, theirs))
    return median_seconds(*waited, loop)


class GroupedMatmul:
    params, param_names, unit = (DIRECTIONS, SHARES), ("direction", "share"), "times padded"

    def track_time_over_padded_experts(self, direction, share):
        ours, theirs, _ = seconds(direction, share)
        return ours / theirs


if __name__ == "__main__":
    print("| Pass | Live rows | ms | Over padded experts | Over eager |\n|---|---|---|---|---|")
    for direction in DIRECTIONS:
        for share in SHARES:
            ours, *others = seconds(direction, share)
            ratios = " | ".join(f"{ours / other:.2f}" for other in others)
            print(f"| {direction} | {share:.0%} | {1e3 * ours:.1f} | {ratios} |", flush=True)
