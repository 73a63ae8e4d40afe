"""A draw of Python's or NumPy's is accepted where its value can't matter, and nowhere else."""

import math
import random

import numpy as np
import pytest
import torch

import refimpl
from tests.harness import assert_matches_eager


@pytest.mark.parametrize("rate", [0, 0.0, 1.0])
def test_a_layer_that_is_never_or_always_dropped(rate):
    def layers(x):
        for draw in (random.random, np.random.rand, lambda: random.uniform(0, 1)):
            chance = draw()
            if x.sum() > 0:
                x = x - 1
            if chance < rate or rate >= chance:
                continue
            x = x * 2
        return x

    assert_matches_eager(layers, (torch.ones(3),), (-torch.ones(3),))


USES = {
    "compared inside its range": lambda x, p, log: x + (p < 0.5),
    "compared with a tensor": lambda x, p, log: p < x,
    "arithmetic": lambda x, p, log: x + (1 - p),
    "an operand": lambda x, p, log: x * p,
    "an argument": lambda x, p, log: torch.full_like(x, p),
    "in a list": lambda x, p, log: x + torch.tensor([p]),
    "math": lambda x, p, log: x + math.sin(p),
    "numpy": lambda x, p, log: x + np.sin(p),
    "returned": lambda x, p, log: (x, p),
    "stored": lambda x, p, log: log.append(p) or x,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_any_other_use_is_refused_at_the_draw(use):
    log = []
    fast = refimpl.compile(lambda x: use(x, random.random(), log))
    with pytest.raises(refimpl.TraceError, match=r"same on every call\n.*random\.random"):
        fast(torch.ones(3))
    assert not log
