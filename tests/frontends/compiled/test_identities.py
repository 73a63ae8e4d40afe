"""What is one object, or one piece of memory, in eager is one in and after a compiled call."""

import collections
import copy
import functools
import queue

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import refimpl
from tests.frontends.compiled.outcomes import mostly_swept
from tests.harness import weighted_sum


class Keeper(nn.Linear):
    def __init__(self, source):
        super().__init__(3, 3)
        self.register_buffer("total", torch.zeros(3))
        self.kept, self.log, self.seen = None, [], set()
        self.counts, self.table = collections.Counter(), {}
        scope = {"torch": torch}
        exec("def run(self, x):\n " + source.replace("\n", "\n "), scope)
        self.run = scope["run"]

    def forward(self, x):
        return self.run(self, x)

    @functools.cached_property
    def transposed(self):
        return self.weight.detach().T


def history(model, wrap):
    """Trains, and fills the same input again for each call."""
    run, optimiser = wrap(model), torch.optim.SGD(model.parameters(), lr=0.1)
    x, outputs = torch.empty(4, 3), []
    for seed in range(3):
        x.normal_(generator=torch.Generator().manual_seed(seed))
        outputs.append(y := run(x))
        optimiser.zero_grad()
        weighted_sum(y).backward()
        optimiser.step()
    return outputs, model.state_dict(), model.log, model.table, dict(model.counts)


VIEWS = [
    "if self.kept is None: self.kept = self.weight.t()\nreturn x @ self.kept",
    "self.total += x[0]; self.log.append(self.total.data[1:]); return x * self.bias",
    "y = x[x[:, 0] < 1] * 2; self.log.append([y[:, 0], y.T]); return x * self.bias",
    "return x @ self.transposed @ self.weight",
    "y = x * self.bias + sum(self.log); self.log[:] = [x.detach()]; return y",
    "self.log.append(x.T.flatten()); self.log.append(x.view(-1)); return x * self.bias",
    "self.log.append(x[: (x[:, 0] > 0).sum()].unbind(1)[1]); return x * self.bias",
]


@pytest.mark.parametrize("source", mostly_swept(VIEWS, quick=3))
def test_a_stored_view_follows_its_base(source):
    def observed(wrap):
        torch.manual_seed(0)
        found = history(model := Keeper(source), wrap)
        for entry in model.log:
            entry[0].detach().add_(1)
        return found

    assert_close(observed(refimpl.compile), observed(lambda model: model))


@pytest.mark.parametrize("source", mostly_swept(VIEWS[:4], quick=0))
@pytest.mark.parametrize(
    "wrap",
    [
        functools.partial(refimpl.compile, verify=True),
        lambda model: refimpl.compile(refimpl.to_device(model)),
    ],
)
def test_so_it_does_when_verified_and_on_the_device(source, wrap):
    model = Keeper(source)
    assert_close(history(copy.deepcopy(model), wrap), history(model, lambda model: model))


KEYS = [
    "self.table[x[0].argmax().item()] = x.sum()",
    "self.counts.update(x.argmax(1).tolist())",
    "n = len(x[x > 0]); self.seen.add((n, 'n')); self.table.setdefault((n, 1), x[0] * n)",
    "self.table[x[x > 0].shape] = x.sum()",
    "self.log.append({x[0].argmax().item(): x.sum()})",
]


@pytest.mark.parametrize("source", mostly_swept(KEYS, quick=1))
def test_a_run_time_number_is_a_plain_one_as_a_key(source):
    model = Keeper(f"{source}\nreturn x * self.bias")
    twin = copy.deepcopy(model)
    assert_close(history(twin, refimpl.compile), history(model, lambda model: model))
    assert twin.seen == model.seen


def test_a_container_that_is_given_twice_is_one_container():
    def model(first, second):
        first["x"] = first["x"] * 2
        return second["x"] + (first is second)

    fast = refimpl.compile(model)
    for pick in (0, 1), (0, 0), (1, 0):
        ours, eagers = ([{"x": torch.ones(2)} for _ in range(2)] for _ in range(2))
        assert_close(fast(*(ours[i] for i in pick)), model(*(eagers[i] for i in pick)))


def test_so_is_one_that_is_also_the_models():
    model = Keeper("self.log.append(self.total + 1); return torch.stack(x)")
    twin = copy.deepcopy(model)
    assert_close(refimpl.compile(twin)(twin.log), model(model.log))


def test_a_result_keeps_the_attributes_that_the_model_gave_it():
    model = Keeper("y = x * 2; y.scale, y.tag = x.sum(), 'doubled'; return y")
    found, expected = (run(torch.ones(3)) for run in (refimpl.compile(model), model))
    assert (found.scale, found.tag) == (expected.scale, expected.tag)


def test_an_error_carries_this_calls_values():
    def model(x):
        if x.sum() > 0:
            raise ValueError("positive", x * 2, len(x[x > 1]))

    fast = refimpl.compile(model)
    for x in torch.ones(3), torch.arange(3.0):
        with pytest.raises(ValueError, match="positive") as ours:
            fast(x)
        with pytest.raises(ValueError, match="positive") as eagers:
            model(x)
        assert_close(ours.value.args[1:], eagers.value.args[1:])


@pytest.mark.parametrize(
    ("source", "kept", "cause"),
    [
        ("torch.as_tensor(self.kept[1:]).add_(x)", np.zeros(4), "NumPy array model.kept"),
        ("self.kept.put_nowait([x * 2])", queue.Queue(), "puts a tensor in a queue"),
    ],
)
def test_a_write_that_a_call_cant_repeat_is_refused(source, kept, cause):
    model = Keeper(source)
    model.kept = kept
    with pytest.raises(refimpl.TraceError, match=cause):
        refimpl.compile(model)(torch.ones(3))
    assert not kept.any() if isinstance(kept, np.ndarray) else kept.empty()
