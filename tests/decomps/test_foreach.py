"""Each `_foreach` op gives eager's results, on tensors of run-time sizes too."""

import pytest
import torch

import refimpl
from refimpl._torch_compat import foreach_ops
from tests.frontends.compiled.outcomes import mostly_swept
from tests.harness import first
from tests.tracing.checks import assert_same

OPERANDS = {
    "add sub": ["2", "b, alpha=n", "[1, 2.5]"],
    "add mul div": ["b[1][0, 0]"],
    "mul div pow clamp_min clamp_max maximum minimum": ["0.5", "b", "[0.3, n]"],
    "addcmul addcdiv": ["b, b", "b, b, n", "b, b, [1, 2.5]", "b, b, torch.tensor([1, 2.5])"],
    "lerp": ["b, 1 / n", "b, b", "b, [0.1, 0.7]"],
    "norm powsum": ["1", "3, torch.float64"],
    "copy": ["b"],
    "mm": ["[x.T for x in b]"],
}


def operands_of(name):
    listed = [x for names, each in OPERANDS.items() if name in names.split() for x in each]
    return listed or [""]


QUICK = ["lerp_(a, b, 1 / n)", "addcdiv_(a, b, b, n)", "norm(a)", "pow(2, a)"]
CALLS = [f"{name}(a, {x})" for name in foreach_ops() for x in operands_of(name.rstrip("_"))]


@pytest.mark.parametrize("call", mostly_swept(list(dict.fromkeys(QUICK + CALLS)), quick=4))
def test_matches_eager(call):
    run = eval(f"lambda a, b, n: (torch._foreach_{call}, a)")

    def model(x, y, keep):
        return run([x[keep], x + 0], [y[keep], y], keep.sum().item())

    x, y = torch.rand(2, 4, 3, generator=torch.Generator().manual_seed(0))
    program = refimpl.trace(model, (x, y, first(2, of=4)))
    assert "foreach" not in program.graph_module.code
    for live in (1, 3):
        assert_same(program.module()(x, y, first(live, of=4)), model(x, y, first(live, of=4)))


def test_lists_of_different_lengths_are_an_error():
    with pytest.raises(RuntimeError, match="differ in length"):
        refimpl.trace(lambda x: torch._foreach_add([x, x], [x]), (torch.ones(2),))
