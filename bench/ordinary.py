"""Does ordinary work follow the live data? `python -m bench.ordinary [WORD ...]` prints the table.

Each time is a ratio to the same model with no plan, and a capacity of just the live rows.
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import torch

import refimpl
from bench.live_size import DIRECTIONS, as_array, assert_agrees, waiting
from bench.ordinary_workloads import WORKLOADS
from bench.timing import QUICK, median_seconds
from refimpl.planning.machines import tuned

SHARES = (0.05,) if QUICK else (0.05, 0.25)
NAMES = list(WORKLOADS)[:1] if QUICK else list(WORKLOADS)


def _compiled(model, tensors, masks, trains, **options):
    """Gives the output's buffer, and the gradients of its sum for the weights and the inputs."""
    net = refimpl.to_jax(model, (*tensors, *masks), **options)

    def forward(params, arrays, masks):
        y = net.apply(params, net.buffers, *arrays, *masks)[0]
        return y.data if isinstance(y, refimpl.Padded) else y

    def both(params, arrays, masks):
        y, pull = jax.vjp(partial(forward, masks=masks), params, arrays)
        return y, pull(jnp.ones_like(y))

    return partial(jax.jit(both if trains else forward), net.params)


def _eager(model, tensors, masks, trains):
    tensors, weights = (
        [x.detach().requires_grad_() for x in tensors],
        dict(model.named_parameters()),
    )
    with torch.set_grad_enabled(trains):
        y = model(*tensors, *masks)
    if not trains:
        return y
    gradients = torch.autograd.grad(y.sum(), [*weights.values(), *tensors])
    return y.detach(), (dict(zip(weights, gradients, strict=False)), gradients[len(weights) :])


def seconds(name, direction):
    """For each share, the times of refimpl, of the exact-size program and of eager."""
    torch.manual_seed(0)
    model, trains, found = WORKLOADS[name](), direction != "forward", {}
    ours = _compiled(model, *model.inputs(0.05), trains)
    for share in SHARES:
        tensors, masks = model.inputs(share)
        arrays = [list(map(as_array, each)) for each in (tensors, masks)]
        with tuned(enabled=False):
            bounds = {"index": int(masks[0].sum())}
            exact = waiting(_compiled(model, tensors, masks, trains, bounds=bounds), *arrays)
            runs = [waiting(ours, *arrays), exact, partial(_eager, model, tensors, masks, trains)]
            expected = jax.tree.leaves(runs[2]())
            for run in runs[:2]:
                y, *gradients = jax.tree.leaves(run())
                assert_agrees([y[tuple(map(slice, expected[0].shape))], *gradients], expected)
        found[share] = median_seconds(*runs, rounds=9)
    return found


class OrdinaryWork:
    params = (NAMES, DIRECTIONS, SHARES)
    param_names = ("work", "direction", "live share")
    unit = "times the exact-size program"
    timeout = 1800

    def setup_cache(self):
        return {(name, way): seconds(name, way) for name in NAMES for way in DIRECTIONS}

    def track_ratio(self, measured, work, direction, share):
        ours, exact, _ = measured[work, direction][share]
        return ours / exact


def main():
    print("Each cell: refimpl to the exact size (its ms; eager to the exact size)\n")
    columns = [f"{direction}, {share:.0%}" for direction in DIRECTIONS for share in SHARES]
    print(f"| Work | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name in NAMES:
        if any(word in name for word in sys.argv[1:] or [""]):
            times = [each for way in DIRECTIONS for each in seconds(name, way).values()]
            cells = [f"{a / b:.2f} ({1000 * b:.1f}; {c / b:.2f})" for a, b, c in times]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
