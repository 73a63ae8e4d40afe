"""Merging changes the number of compilations, and nothing else."""

import copy

import pytest
import torch

import refimpl
from refimpl.tracing import driving
from tests.frontends.compiled.outcomes import mostly_swept
from tests.harness import torch_gradients
from tests.tracing.blocks import experts, programs
from tests.tracing.blocks.programs import EVERY_CHOICE
from tests.tracing.paths.helpers import opened, paths_needed

# The first has tensors, numbers and a buffer among its block's results.
LOOPS = list(dict.fromkeys([experts.counting, *experts.ONE_PATH]))


def compilations(model, calls, outcome, monkeypatch):
    """With merging and without, each of which must give the other's `outcome` and eager's."""
    counts, outcomes, twin = [], [], copy.deepcopy(model)
    expected = [outcome(twin, twin, args) for args in calls]
    for merges in (True, False):
        monkeypatch.setattr(driving, "_MERGES_BLOCKS", merges)
        twin = copy.deepcopy(model)
        fast = refimpl.compile(twin)
        outcomes.append([outcome(fast, twin, args) for args in calls])
        counts.append(fast.compilations)
        torch.testing.assert_close(outcomes[-1], expected, equal_nan=True)
    torch.testing.assert_close(*outcomes, equal_nan=True)
    return counts


def values(run, model, args):
    return opened(run(*copy.deepcopy(args)))


def values_and_gradients(run, model, args):
    return torch_gradients(run, args, model.parameters())


@pytest.mark.parametrize("loop", experts.ONE_PATH)
def test_each_subset_is_a_path_with_merging_off(loop, monkeypatch):
    monkeypatch.setattr(driving, "_MERGES_BLOCKS", False)
    assert paths_needed(experts.Mixture(loop, 2), experts.every_subset(2)) > 1


@pytest.mark.parametrize("loop", mostly_swept(LOOPS, quick=1))
def test_merging_experts_only_saves_compilations(loop, monkeypatch):
    model, calls = experts.Mixture(loop, 2), experts.every_subset(2)
    merged, separate = compilations(model, calls, values_and_gradients, monkeypatch)
    assert merged == 1 < separate


@pytest.mark.parametrize("function", mostly_swept(programs.ONE_PATH, quick=1))
def test_merging_tensor_code_only_saves_compilations(function, monkeypatch):
    merged, separate = compilations(function, EVERY_CHOICE, values, monkeypatch)
    assert merged == 1 < separate


@pytest.mark.sweep
@pytest.mark.parametrize("function", programs.ANY_PATHS)
def test_merging_never_costs_a_compilation(function, monkeypatch):
    merged, separate = compilations(function, EVERY_CHOICE, values, monkeypatch)
    assert merged <= separate
