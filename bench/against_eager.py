"""Every live-size workload through `refimpl.compile`, as a ratio to eager PyTorch.

`python -m bench.against_eager [WORD ...]` prints the table.
"""

import statistics
import sys
from functools import partial

import torch

import refimpl
from bench import live_workloads, ordinary_workloads
from bench.live_size import DIRECTIONS, ROWS, assert_agrees
from bench.timing import QUICK, median_seconds

WORKLOADS = live_workloads.WORKLOADS | ordinary_workloads.WORKLOADS
SHARES = (0.05,) if QUICK else (0.05, 1.0)
NAMES = list(WORKLOADS)[:1] if QUICK else list(WORKLOADS)


def _inputs(model, share):
    if isinstance(model, ordinary_workloads.Selected):
        return model.inputs(share)
    keep = torch.randperm(ROWS) < round(share * ROWS)
    return [torch.randn(ROWS, model.width)], [model.other_input(keep)]


def _run(model, tensors, others, cotangent):
    with torch.set_grad_enabled(cotangent is not None):
        y = model(*tensors, *others)
    if cotangent is None:
        return y
    return y.detach(), torch.autograd.grad(y, [*model.parameters(), *tensors], cotangent)


def runs(model, compiled, direction, share):
    """A call of the compiled model and one of the eager model, which agree."""
    tensors, others = _inputs(model, share)
    cotangent = None
    if direction != "forward":
        cotangent = torch.randn_like(_run(model, tensors, others, None))
        tensors = [x.requires_grad_() for x in tensors]
    ours, eager = (partial(_run, each, tensors, others, cotangent) for each in (compiled, model))
    assert_agrees(ours(), eager())
    return ours, eager


def seconds(name):
    """For each direction and share, the times of refimpl and of eager."""
    torch.manual_seed(0)
    model = WORKLOADS[name]()
    both = partial(runs, model, refimpl.compile(model))
    return {
        (direction, share): median_seconds(*both(direction, share), rounds=15 if share < 1 else 3)
        for direction in DIRECTIONS
        for share in SHARES
    }


def _mean_ratio(measured, column):
    return statistics.geometric_mean(row[column][0] / row[column][1] for row in measured)


class AgainstEager:
    params = (DIRECTIONS, SHARES)
    param_names = ("direction", "live share")
    unit = "times eager"
    timeout = 1800

    def setup_cache(self):
        return list(map(seconds, NAMES))

    def track_geometric_mean(self, measured, direction, share):
        return _mean_ratio(measured, (direction, share))


def main():
    columns = [(direction, share) for direction in DIRECTIONS for share in SHARES]
    print(f"| Work | {' | '.join(f'{direction}, {share:.0%}' for direction, share in columns)} |")
    print(f"{'|---' * (len(columns) + 1)}|")
    measured = []
    for name in NAMES:
        if any(word in name for word in sys.argv[1:] or [""]):
            measured.append(seconds(name))
            cells = [
                f"{ours / eager:.2f} ({1000 * eager:.1f})" for ours, eager in measured[-1].values()
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    means = [f"{_mean_ratio(measured, column):.2f}" for column in columns]
    print(f"| geometric mean | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
