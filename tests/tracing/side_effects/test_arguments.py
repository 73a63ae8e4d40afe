import copy

import pytest
import torch

import refimpl


class Memory:
    def __init__(self):
        self.total = None
        self.history = []
        self.notes = {"fresh": True}


def remember(x, memory):
    memory.total = x * 2 if memory.total is None else memory.total + x
    memory.notes.pop("fresh", None)
    return memory.total[x > 0], memory


def test_each_call_stores_into_its_own_object():
    fast = refimpl.compile(remember)
    for _ in range(2):
        memory, twin = Memory(), Memory()
        for x in torch.randn(3, 4):
            (found, returned), (expected, _) = fast(x, memory), remember(x, twin)
            assert returned is memory
            assert memory.notes == {}
            torch.testing.assert_close((found, memory.total), (expected, twin.total))
    assert fast.compilations == 2


def test_an_object_added_to_a_list_is_made_anew_and_carries_gradients():
    def log(x, memory):
        entry = Memory()
        entry.total = x.sin()
        memory.history.append(entry)

    fast, memories = refimpl.compile(log), [Memory(), Memory()]
    inputs = [torch.randn(4, requires_grad=True) for _ in memories]
    for x, memory in zip(inputs, memories, strict=True):
        assert fast(x, memory) is None
    for x, memory in zip(inputs, memories, strict=True):
        (entry,) = memory.history
        entry.total.sum().backward()
        torch.testing.assert_close(x.grad, x.cos())
    assert fast.compilations == 1


def test_a_failed_check_stores_nothing():
    def keep_largest(x, memory):
        memory.total = x
        memory.history.append(x[x > 0].max())

    memory = Memory()
    before = copy.deepcopy(vars(memory))
    with pytest.raises(refimpl.CheckError):
        refimpl.compile(keep_largest)(-torch.ones(3), memory)
    assert vars(memory) == before


def test_a_bare_graph_refuses_to_store():
    memory = Memory()
    with pytest.raises(refimpl.TraceError, match="stores a tensor in memory"):
        refimpl.trace(remember, (torch.randn(4), memory))
    assert memory.total is None


class Router(torch.nn.Linear):
    def forward(self, x):
        scores = super().forward(x)
        self.penalty = scores[scores > 0].square().sum()
        return scores


def test_a_tensor_set_on_a_module_is_stored_with_its_gradient():
    model = torch.nn.Sequential(Router(4, 4))
    twin, fast = copy.deepcopy(model), refimpl.compile(model)
    kept = []
    for step, x in enumerate(torch.randn(4, 3, 4)):
        if step == 3:
            model[0] = Router(4, 4)
            model[0].penalty = torch.zeros((), requires_grad=True)
            twin = copy.deepcopy(model)
        fast(x), twin(x)
        kept.append([each[0].penalty for each in (model, twin)])
        found, expected = (torch.autograd.grad(m[0].penalty, m[0].weight) for m in (model, twin))
        torch.testing.assert_close(found, expected)
    for found, expected in kept:
        torch.testing.assert_close(found, expected)
    assert fast.compilations == 1
