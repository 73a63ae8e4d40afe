"""Embedding tables with `sparse=True`."""

import copy
from functools import partial

import jax
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import refimpl
from tests import harness
from tests.frontends.compiled.outcomes import mostly_swept
from tests.harness import scattered

ROWS = 50


class Net(nn.Module):
    def __init__(self, use, table=nn.Embedding, width=4, rows=ROWS, **options):
        super().__init__()
        self.table = table(rows, width, sparse=True, **options)
        self.head, self.use = nn.Linear(width, width), use

    def forward(self, ids, keep):
        return self.use(self, ids, keep)


def static(net, ids, keep):
    return net.head(net.table(ids.view(2, -1).int()))


def selected(net, ids, keep):
    return net.head(net.table(ids[keep])).tanh()


def summed(net, ids, keep):
    return selected(net, ids, keep).square().sum()


def twice(net, ids, keep):
    return net.table(ids[keep]).sum(0) * net.table(ids[0])


def with_zero_gradient(net, ids, keep):
    return net.table(ids) * keep[:, None]


def one_result_unused(net, ids, keep):
    return net.table(ids[:2]), net.table(ids[2:]), net.table.weight.detach().sum()


def tied(net, ids, keep):
    return net.table(ids[keep]) @ net.table.weight.T


def in_a_block(net, ids, keep):
    total = net.head.bias.sum()
    if keep.any():
        total = total + net.table(ids[keep]).sum()
    return total


def used_in_a_block(net, ids, keep):
    total, rows = net.table(ids[:2]).sum(), net.table(ids[2:])
    if keep.any():
        total = total + net.head(rows).sum()
    return total


def bags(net, ids, keep):
    return net.table(ids[keep], torch.stack([keep.sum() * 0, keep.sum() // 2]))


def square_bags(net, ids, keep):
    return net.table(ids.view(2, -1))


def weighted_bags(net, ids, keep):
    return net.table(ids.view(2, -1), per_sample_weights=net.head.bias.expand(2, 4))


def inputs(live, of=8):
    ids = torch.randint(12, (of,), generator=torch.Generator().manual_seed(live))
    return ids, scattered(live, of)


def gradients(model, given):
    """Sparse ones are compared by their indices too."""
    outputs = model(*given)
    first = outputs[0] if isinstance(outputs, tuple) else outputs
    found = torch.autograd.grad(
        harness.weighted_sum(first), list(model.parameters()), allow_unused=True
    )
    return outputs, [x.coalesce() if x is not None and x.is_sparse else x for x in found]


bag = partial(Net, table=nn.EmbeddingBag)
MODELS = {
    "selected": partial(Net, selected, padding_idx=3),
    "weighted_bags": partial(bag, weighted_bags, mode="sum", padding_idx=3 - ROWS),
    "one_result_unused": partial(Net, one_result_unused),
    **{x.__name__: partial(Net, x) for x in (tied, static, twice, with_zero_gradient)},
    **{x.__name__: partial(Net, x) for x in (in_a_block, used_in_a_block)},
    "max_norm": partial(Net, selected, max_norm=1.0),
    "sums": partial(bag, bags, mode="sum"),
    "means": partial(bag, bags, mode="mean", padding_idx=3),
    "square_bags": partial(bag, square_bags, mode="mean"),
}


@pytest.mark.parametrize("name", mostly_swept(list(MODELS), 3))
def test_gradients_have_eagers_layout_and_rows(name):
    model = MODELS[name]()
    fast = refimpl.compile(copy.deepcopy(model))
    for live in (5, 0, 1, 8):
        assert_close(gradients(fast, inputs(live)), gradients(model, inputs(live)))


@pytest.mark.sweep
@pytest.mark.parametrize("use", [selected, summed])
def test_in_a_loop_over_live_rows(use):
    model = Net(use, width=128, padding_idx=3).double()
    fast = refimpl.compile(copy.deepcopy(model))
    for live in (300, 0, 2048):
        assert_close(gradients(fast, inputs(live, 2048)), gradients(model, inputs(live, 2048)))
    assert "tile" in fast.explain()


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_with_a_number_of_indices_that_varies(dtype):
    model = Net(lambda net, ids, keep: net.table(ids)).to(dtype)
    fast = refimpl.compile(copy.deepcopy(model), dynamic_shapes=True)
    for count in (5, 1, 0, 12):
        assert_close(gradients(fast, inputs(1, count)), gradients(model, inputs(1, count)))
    assert fast.compilations == 1


def penalised(model, given):
    loss = model(*given).sum()
    (slope,) = torch.autograd.grad(loss, model.head.weight, create_graph=True)
    return loss + slope.square().sum()


LOSSES = [
    lambda model, given: model(*given).sum(),
    penalised,
    lambda model, given: torch.func.vmap(lambda x: x * model(*given))(torch.ones(2)).sum(),
]


@pytest.mark.parametrize("place", mostly_swept([lambda x: x, lambda x: refimpl.to_device(x)], 1))
@pytest.mark.parametrize("loss", mostly_swept(LOSSES, 1))
@pytest.mark.parametrize(
    "kind", mostly_swept([torch.optim.SparseAdam, torch.optim.SGD, torch.optim.Adagrad], 1)
)
def test_training_with_accumulation(kind, loss, place):
    model = Net(selected)
    fast = refimpl.compile(place(copy.deepcopy(model)))
    for each in (model, fast):
        optimiser = kind(each.table.parameters(), lr=0.1)
        for live in (3, 5, 2):
            optimiser.zero_grad(set_to_none=live == 5)
            loss(each, inputs(live)).backward()
            loss(each, inputs(live + 1)).backward()
            optimiser.step()
    assert_close(fast.table.weight, model.table.weight)


def test_a_step_neither_moves_nor_copies_the_table():
    model = Net(selected, rows=100_003)
    fast, optimiser = refimpl.compile(model), torch.optim.SGD(model.parameters(), 0.1)
    address = model.table.weight.data_ptr()
    for live in (3, 5):
        loss = fast(*inputs(live)).sum()
        with refimpl.count_transfers() as moved:
            loss.backward()
        optimiser.step()
        assert moved.to_host + moved.to_device < 1000
    assert model.table.weight.data_ptr() == address


@pytest.mark.sweep
def test_scaling_by_frequency_raises_as_in_eager():
    model = Net(static, scale_grad_by_freq=True)
    for each in (model, refimpl.compile(model)):
        loss = each(*inputs(3)).sum()
        with pytest.raises(RuntimeError, match="scale_grad_by_freq"):
            loss.backward()


@pytest.mark.sweep
def test_under_to_jax_the_gradient_is_dense():
    model, given = bag(bags, mode="mean", padding_idx=3), inputs(5)
    net = refimpl.to_jax(model, given)
    found = jax.grad(lambda w: net.apply(w, {}, *harness.to_jax_args(given))[0].sum())(net.params)
    model(*given).sum().backward()
    harness.assert_close(found["table.weight"], model.table.weight.grad.to_dense())


@pytest.mark.sweep
def test_a_sparse_gradient_is_differentiated_again():
    model, found = Net(summed), []
    for each in (model, refimpl.compile(copy.deepcopy(model))):
        (slope,) = torch.autograd.grad(each(*inputs(4)), each.table.weight, create_graph=True)
        second = torch.autograd.grad(slope.to_dense().square().sum(), list(each.parameters()))
        found.append([(x.is_sparse, x.to_dense()) for x in (slope, *second)])
    assert_close(*found)


@pytest.mark.sweep
def test_under_torch_func():
    model, given = Net(summed), inputs(4)
    expected, found = (
        torch.func.grad(partial(torch.func.functional_call, each, args=given))(model.state_dict())
        for each in (model, refimpl.compile(model))
    )
    assert_close(found["table.weight"].coalesce(), expected["table.weight"].coalesce())
