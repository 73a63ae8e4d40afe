"""Does cost follow the live data? Each time is a ratio to hand-written JAX, measured side by side.

`python -m bench.live_size` prints the tables, and draws docs/live-share.svg.
"""

import argparse
import copy
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch

import refimpl
from bench.live_workloads import MASKS, WORKLOADS, MaskedMlp
from bench.timing import QUICK, median_seconds
from refimpl.planning.machines import tuned

ROWS = 1024 if QUICK else 8192
ELEMENTS = 4_000_000
SHARES = (0.05, 0.25, 1.0)
DIRECTIONS = ("forward", "forward and backward")
WAYS = ("refimpl", "padded", "eager")
# asv starts a process for each figure, even to look one up, so a quick run reports few.
REPORTED = slice(1 if QUICK else None)
PLOT = Path(__file__).parents[1] / "docs" / "live-share.svg"


def as_array(tensor):
    return jnp.asarray(tensor.detach().numpy())


def waiting(function, *args):
    return lambda: jax.block_until_ready(function(*args))


def assert_agrees(found, expected):
    """By norm: a ReLU that rounding flips changes a few entries of a gradient by a lot."""
    pairs = list(zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True))
    scale = max(np.linalg.norm(theirs) for _, theirs in pairs)
    for ours, theirs in pairs:
        error = np.linalg.norm(np.asarray(ours) - np.asarray(theirs))
        np.testing.assert_array_less(error, 2e-3 * np.linalg.norm(theirs) + 1e-5 * scale)


def _with_backward(function):
    """Also gives the gradients of the parameters and of `x`."""

    def both(params, x, cotangent, *rest):
        y, pull = jax.vjp(lambda params, x: function(params, x, *rest), params, x)
        return y, pull(cotangent)

    return both


def _forward_only(function):
    return lambda params, x, cotangent, *rest: function(params, x, *rest)


class Race:
    """One model in one direction. refimpl and the padded program are compiled once."""

    def __init__(self, model, direction):
        self.model, self.trains = model, direction != "forward"
        self.wrap = _with_backward if self.trains else _forward_only
        self.x = torch.randn(ROWS, model.width)
        example = self._other_input(0.05)
        with torch.no_grad():
            self.cotangent = torch.randn_like(copy.deepcopy(model)(self.x, example))
        params = {name: as_array(weight) for name, weight in model.named_parameters()}
        self.args = params, as_array(self.x), as_array(self.cotangent)
        self.ours = self._compiled(example)
        with tuned(enabled=False):
            self.padded = self._compiled(example)
        self.exact = jax.jit(self.wrap(model.exact), static_argnums=4)
        self._padded_seconds = None

    def _other_input(self, share):
        return self.model.other_input(torch.randperm(ROWS) < round(share * ROWS))

    def _compiled(self, example):
        net = refimpl.to_jax(self.model, (self.x, example))
        run = self.wrap(lambda params, x, other: net.apply(params, net.buffers, x, other)[0])
        return jax.jit(run).lower(*self.args, as_array(example)).compile()

    def _eager(self, other):
        x, weights = self.x.detach().requires_grad_(), dict(self.model.named_parameters())
        with torch.set_grad_enabled(self.trains):
            y = self.model(x, other)
        if not self.trains:
            return y
        of_x, *of_weights = torch.autograd.grad(y, [x, *weights.values()], self.cotangent)
        return y.detach(), (dict(zip(weights, of_weights, strict=True)), of_x)

    def seconds(self, share):
        """The time of each of WAYS, and of the program that is compiled for the exact size."""
        other = self._other_input(share)
        args = *self.args, as_array(other)
        ours, padded = waiting(self.ours, *args), waiting(self.padded, *args)
        exact = waiting(self.exact, *args, self.model.counts(other))
        eager = partial(self._eager, other)
        expected = eager()
        assert_agrees(ours(), expected)
        assert_agrees(exact(), expected)
        # The padded program is slow, and its time doesn't depend on the share.
        if self._padded_seconds is None:
            assert_agrees(padded(), expected)
            (self._padded_seconds,) = median_seconds(padded, rounds=1)
        rounds = 15 if share < 0.1 else 7 if share < 0.5 else 3
        times = median_seconds(ours, eager, exact, rounds=rounds)
        found = dict(zip(("refimpl", "eager", "exact"), times, strict=True))
        return found | {"padded": self._padded_seconds}


def race_seconds(build, direction):
    torch.manual_seed(0)
    race = Race(build(), direction)
    return {share: race.seconds(share) for share in SHARES}


def mask_seconds(name):
    """As `Race.seconds`, with half the elements selected. "exact" is the `jnp.where` version."""
    function, by_hand = MASKS[name]
    torch.manual_seed(0)
    tensors = torch.rand(ELEMENTS), torch.rand(ELEMENTS), torch.rand(ELEMENTS) < 0.5
    arrays = list(map(as_array, tensors))

    def compiled():
        net = refimpl.to_jax(function, tensors)
        return jax.jit(lambda *args: net.apply({}, {}, *args)[0]).lower(*arrays).compile()

    runs = {"refimpl": compiled(), "exact": jax.jit(by_hand)}
    with tuned(enabled=False):
        runs["padded"] = compiled()
    runs = {way: waiting(run, *arrays) for way, run in runs.items()}
    runs["eager"] = partial(function, *tensors)
    for run in runs.values():
        assert_agrees(run(), runs["eager"]())
    # The slow two would evict the others' inputs from the cache.
    fast = median_seconds(runs["refimpl"], runs["exact"], calls=3, rounds=21)
    slow = median_seconds(runs["padded"], runs["eager"], rounds=3)
    return dict(zip(("refimpl", "exact", "padded", "eager"), fast + slow, strict=True))


def temporary_bytes(rows, passes=True):
    """What XLA reserves beside the inputs and outputs of the forward MLP, 1024 -> 4096 -> 1024."""
    with tuned(enabled=passes):
        args = torch.empty(rows, 1024), torch.ones(rows, dtype=torch.bool)
        net = refimpl.to_jax(MaskedMlp(1024, 4096), args)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.numpy().dtype) for x in args]
        compiled = jax.jit(net.apply).lower(net.params, net.buffers, *shapes).compile()
    return compiled.memory_analysis().temp_size_in_bytes


class LiveShare:
    params = (list(WORKLOADS), DIRECTIONS, SHARES[REPORTED], WAYS[REPORTED])
    param_names = ("work", "direction", "live share", "way")
    unit = "times the exact-size program"
    timeout = 1800

    def setup_cache(self):
        return {
            (work, direction): race_seconds(build, direction)
            for work, build in WORKLOADS.items()
            for direction in DIRECTIONS
        }

    def track_ratio(self, measured, work, direction, share, way):
        seconds = measured[work, direction][share]
        return seconds[way] / seconds["exact"]


class CheapMasks:
    params = (list(MASKS), WAYS[REPORTED])
    param_names = ("work", "way")
    unit = "times the jnp.where version"

    def setup_cache(self):
        return {name: mask_seconds(name) for name in MASKS}

    def track_ratio(self, measured, work, way):
        return measured[work][way] / measured[work]["exact"]


class TemporaryMemory:
    params = ((8192, 81920), ("refimpl", "padded"))
    param_names = ("rows", "way")
    unit = "bytes"

    def track_forward_mlp(self, rows, way):
        return temporary_bytes(rows, passes=way == "refimpl")


def _print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def _print_heading(*cells):
    print()
    _print_row(*cells)
    print("|---" * len(cells) + "|")


def _ratios(seconds):
    return [f"{seconds[way] / seconds['exact']:.2f}" for way in WAYS]


def _plot(seconds):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    names = {"padded": "padded", "eager": "eager PyTorch", "exact": "exact-size jit"}
    for way in ("padded", "eager", "exact", "refimpl"):
        times = [1000 * each[way] for each in seconds.values()]
        style = "o-" if way == "refimpl" else ".--"
        axes.plot([100 * share for share in seconds], times, style, label=names.get(way, way))
    axes.set(xlabel=f"live share of {ROWS:,} rows (%)", ylabel="time (ms)", xlim=0, ylim=0)
    axes.set_title("Masked MLP, forward")
    axes.legend(frameon=False, loc="lower right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "refimpl"}):
        figure.savefig(PLOT, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wide", action="store_true", help="only the MLP, at 1024 -> 4096 -> 1024")
    wide = parser.parse_args().wide
    workloads = {"masked MLP, wide": partial(MaskedMlp, 1024, 4096)} if wide else WORKLOADS
    for direction in DIRECTIONS:
        _print_heading(direction.capitalize(), "Live", "Exact size, ms", *WAYS)
        for work, build in workloads.items():
            measured = race_seconds(build, direction)
            for share, seconds in measured.items():
                _print_row(
                    work, f"{share:.0%}", f"{1000 * seconds['exact']:.1f}", *_ratios(seconds)
                )
            if build is MaskedMlp and direction == "forward" and not QUICK:
                _plot(measured)
    if wide:
        return
    _print_heading("Cheap mask", "`jnp.where`, ms", *WAYS)
    for name in MASKS:
        seconds = mask_seconds(name)
        _print_row(f"`{name}`", f"{1000 * seconds['exact']:.1f}", *_ratios(seconds))
    _print_heading("Rows", "refimpl, MiB", "padded, MiB")
    for rows in TemporaryMemory.params[0]:
        amounts = (temporary_bytes(rows, passes) / 2**20 for passes in (True, False))
        _print_row(f"{rows:,}", *(f"{amount:.1f}" for amount in amounts))


if __name__ == "__main__":
    main()
