import copy

import pytest
import torch
from torch import nn

import refimpl


@pytest.mark.parametrize("is_whole_step", [False, True])
def test_training_on_large_buffers_prints_nothing(is_whole_step, capfd):
    model = nn.Sequential(nn.Linear(32, 1024), nn.Tanh(), nn.Linear(1024, 32))
    eager, x = copy.deepcopy(model), torch.randn(5000, 32)

    def step_of(model):
        optimiser = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            model(x).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()

        return step

    fast = refimpl.compile(step_of(model)) if is_whole_step else step_of(refimpl.compile(model))
    for step in (fast, step_of(eager)) * 2:
        step(x)
    torch.testing.assert_close(list(model.parameters()), list(eager.parameters()))
    assert not is_whole_step or fast.compilations == 1
    assert capfd.readouterr().err == ""
