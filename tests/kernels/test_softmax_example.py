"""The softmax example. Its guide, which the docs tests run, takes it through the four rungs."""

import ast
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import refimpl
from tests.kernels.common import assert_padded_close, normal, pad

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def test_results_and_gradients_ignore_padding():
    softmax = runpy.run_path(f"{EXAMPLES}/softmax_kernel.py")["softmax"]

    @jax.jit
    def run(x, dy, rows, columns):
        y, pull_back = jax.vjp(lambda x: softmax(x, rows, columns), x)
        return y, *pull_back(dy)

    shape = (40, 8192)
    for extents in [(0, 5), (5, 0), (1, 1), (33, 100), (99, 9999), (-1, 3)]:
        live = np.clip(extents, 0, shape)
        x, dy = torch.tensor(normal(*live), requires_grad=True), torch.tensor(normal(*live, seed=1))
        y = x.softmax(1)
        results = run(pad(x, shape, np.nan), pad(dy, shape, np.nan), *extents)
        for actual, expected in zip(results, (y, *torch.autograd.grad(y, x, dy)), strict=True):
            assert_padded_close(actual, expected, 1e-6)


def test_a_pytorch_model_trains_through_it(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    fast = refimpl.compile(runpy.run_path(f"{EXAMPLES}/softmax_model.py")["attend"])
    tokens, keep = torch.tensor(normal(8, 4), requires_grad=True), torch.arange(8) % 3 > 0
    kept = tokens[keep]
    results = fast(tokens, keep), (kept @ kept.T).softmax(1) @ kept
    actual, expected = ((y, *torch.autograd.grad(y.square().sum(), tokens)) for y in results)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["softmax_kernel.py", "softmax_model.py"])
def test_the_guide_shows_the_examples_own_code(name):
    guide, source = (ROOT / "docs/writing-a-kernel.md").read_text(), (EXAMPLES / name).read_text()
    functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    assert functions
    assert [f.name for f in functions if ast.get_source_segment(source, f) not in guide] == []
