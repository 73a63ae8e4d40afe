"""The straight programs, with thresholds so low that each pass takes whatever it can."""

import pytest

from tests.frontends import test_straight_programs as straight

SAMPLE = {"batch_norm_training_points", "masked_lm_loss", "moe_per_expert_where"}


@pytest.mark.parametrize(
    "name", straight.quick_only({"batch_norm_training_points"}, straight.NAMES)
)
def test_values_and_buffers(name):
    straight.check_serialised(name, "xla")


@pytest.mark.parametrize("name", straight.quick_only(SAMPLE, straight.DIFFERENTIABLE))
def test_gradients(name, monkeypatch):
    straight.test_jax_grad_matches_eager(name, monkeypatch)
