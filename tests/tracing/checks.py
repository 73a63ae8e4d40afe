"""Compares a traced program with eager PyTorch."""

import math

import pytest
import torch

import refimpl

aten = torch.ops.aten


def first(live, of=8):
    return torch.arange(of) < live


def rows(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def nodes_of(program):
    modules = program.graph_module.modules()
    return [node for module in modules for node in module.graph.nodes if node.op == "call_function"]


def ops_of(program):
    return [node.target for node in nodes_of(program)]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-4, atol=1e-5)


def assert_traces(function, x, *, assumes_not=(), **options):
    """Traces `function(x, keep)` once, then matches eager at every live size, errors included.

    At the sizes in `assumes_not`, eager succeeds and the graph must say what it assumed.
    """
    count = len(x)
    program = refimpl.trace(function, (x, first(count, count)), **options)
    module = program.module()
    for live in range(count + 1):
        ours, theirs, keep = x.clone(), x.clone(), first(live, count)
        try:
            expected = function(theirs, keep)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            with pytest.raises((RuntimeError, IndexError, ZeroDivisionError)):
                module(ours, keep)
            continue
        if live in assumes_not:
            with pytest.raises(RuntimeError, match="the trace assumed"):
                module(ours, keep)
        else:
            assert_same((module(ours, keep), ours), (expected, theirs))
    return program


def program_of(source):
    """A function of `x` and `keep` from statements over `v = x[keep]`; the last is its result."""
    *statements, result = source.split("; ")
    body = "".join(f"    {line}\n" for line in ("v = x[keep]", *statements, f"return {result}"))
    namespace = {"torch": torch, "F": torch.nn.functional, "math": math}
    exec(f"def program(x, keep):\n{body}", namespace)
    return namespace["program"]
