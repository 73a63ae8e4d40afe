"""Checks an expression over a selection against eager: values, gradients and refusals."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

import refimpl

ROWS = 8
LIVE = (ROWS, 5, 2, 1, 0)
CHECKS = (torch.ops.aten._assert_scalar.default, torch.ops.aten._assert_async.msg)
NAMES = {"torch": torch, "F": F, "math": math, "aten": torch.ops.aten, "L": torch.linalg}


def over(expressions, *, quick):
    """Parametrises a test. The first `quick` expressions are in the default suite."""
    slow = [pytest.param(each, marks=pytest.mark.sweep) for each in expressions[quick:]]
    return pytest.mark.parametrize("expression", [*expressions[:quick], *slow])


def function_of(expression):
    """`v` is the selected rows of the 8 by 4 `x`, and `w` as many rows, chosen by another mask."""
    code = compile(expression, expression, "eval")

    def function(x, keep):
        names = {**NAMES, "x": x, "keep": keep, "v": x[keep]}
        if "w" in code.co_names:
            names["w"] = x[keep.flip(0)]
        names["n"] = names["v"].shape[0]
        return eval(code, names)

    return function


def inputs(live):
    generator = torch.Generator().manual_seed(live)
    x = torch.randn(ROWS, 4, generator=generator)
    return x, torch.randperm(ROWS, generator=generator) < live


def assert_matches_eager(expression, *, live=LIVE, gradients=True, decompositions=None):
    """Traces once. Where eager raises, a check in the graph must, before any kernel does."""
    function = function_of(expression)
    program = refimpl.trace(function, inputs(ROWS), decompositions=decompositions)
    graph = _Interpreter(program.module())
    for count in live:
        expected, actual = (_outcome(f, count, gradients) for f in (function, graph.run))
        if isinstance(expected, Exception):
            assert count != ROWS, f"eager refuses the whole input: {expected}"
            assert isinstance(actual, Exception), f"{count} rows pass, but eager says {expected}"
            assert graph.last in CHECKS, f"{count} rows reach {graph.last} unchecked: {expected}"
        elif isinstance(actual, Exception):
            raise AssertionError(f"{count} rows are refused, but eager takes them") from actual
        else:
            torch.testing.assert_close(
                actual,
                expected,
                rtol=1e-4,
                atol=1e-4,
                equal_nan=True,
                msg=lambda text, count=count: f"with {count} rows: {text}",
            )
    return program


class _Interpreter(torch.fx.Interpreter):
    """Remembers the last op that it began."""

    def run_node(self, node):
        self.last = node.target
        return super().run_node(node)


def _outcome(function, live, gradients):
    x, keep = inputs(live)
    with warnings.catch_warnings(action="ignore"):
        try:
            results = pytree.tree_leaves(function(x.requires_grad_(gradients), keep))
        except Exception as error:
            return error
    tracked = [y for y in results if torch.is_tensor(y) and y.requires_grad]
    # Unequal weights tell apart gradients that land on the wrong element.
    terms = [(y * torch.arange(y.numel()).reshape(y.shape).cos()).sum().real for y in tracked]
    loss = sum(terms, x.sum())
    # A result that isn't finite has no meaningful gradient, and some of eager's backward kernels
    # end the process on an empty batch.
    wanted = gradients and live > 0 and loss.isfinite()
    return {"results": results, "gradient": torch.autograd.grad(loss, x) if wanted else ()}
