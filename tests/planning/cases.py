"""Inputs and probes that the tests of the three passes share."""

import jax
import torch

import refimpl
from tests.harness import scattered, to_jax_args

LOOP, BUCKETS, MASK = "in a live-tile loop", "in size buckets", "as a mask"


def calls(rows=11, width=4, lives=(7, 0, 1, 11)):
    """`(x, w, keep)` for each number of live rows. 11 rows make the last tile overhang."""
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(n, width, generator=generator) for n in (rows, width))
    return [(x, w, scattered(live, of=rows)) for live in lives]


def ops_that_run(way, net):
    lines = [line for line in net.explain().splitlines() if line.startswith(way)]
    return {op.split()[0] for line in lines for op in line.removeprefix(way).split(",")}


def lowered_text(function, args, **options):
    net = refimpl.to_jax(function, args, **options)
    return jax.jit(net.apply).lower(net.params, net.buffers, *to_jax_args(args)).as_text()
