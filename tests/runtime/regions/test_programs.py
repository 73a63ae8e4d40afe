"""The straight programs, with thresholds so low that each pass takes whatever it can."""

import pytest

from tests.harness import (
    SEEDS,
    assert_matches_eager,
    assert_trains_like_eager,
    load_program,
    programs,
)

SAMPLE = ("batch_norm_training_points", "masked_lm_loss", "moe_per_expert_where")


def example(name):
    program = load_program("straight", name)
    calls = [program.inputs(seed) for seed in SEEDS]
    return program.build(), calls, getattr(program, "BOUND", None)


@pytest.mark.sweep
@pytest.mark.parametrize("name", programs("straight"))
def test_values(name):
    model, calls, bound = example(name)
    assert_matches_eager(model, *calls, bounds=bound)


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[] if x in SAMPLE else pytest.mark.sweep) for x in programs("straight")],
)
def test_values_and_gradients(name):
    model, calls, bound = example(name)
    assert_trains_like_eager(model, *calls, bounds=bound)
