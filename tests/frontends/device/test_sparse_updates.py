"""Optimisers step a device table by the rows of its sparse gradient."""

import copy

import pytest
import torch
from torch.testing import assert_close

import refimpl
from tests.frontends.compiled.outcomes import mostly_swept
from tests.frontends.compiled.test_lookups import Net, inputs, selected


@pytest.mark.parametrize(
    "kind", mostly_swept([torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad], 1)
)
def test_a_step_moves_less_than_the_table(kind):
    model = Net(selected, rows=10_000)
    fast = refimpl.compile(refimpl.to_device(copy.deepcopy(model)))
    for each in (model, fast):
        optimiser = kind(each.table.parameters(), lr=0.1)
        for live in (3, 0, 5):
            with refimpl.count_transfers() as moved:
                optimiser.zero_grad()
                each(*inputs(live)).sum().backward()
                optimiser.step()
    assert 0 < moved.to_host + moved.to_device < model.table.weight.nbytes / 20
    assert_close(fast.table.weight, model.table.weight)
