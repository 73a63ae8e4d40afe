"""One model through each way of running it, with eager's values and gradients."""

import copy
import io

import jax
import torch
from torch import nn

import refimpl
from tests.harness import (
    assert_close,
    assert_trains_like_eager,
    leaves,
    scattered,
    to_jax_args,
    torch_gradients,
)

ROWS = 8


class Net(nn.Module):
    """`body(self, x, keep)`, with two layers to use."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.body = nn.Linear(4, 4), nn.Linear(4, 3), body

    def forward(self, x, keep):
        return self.body(self, x, keep)


def call(live, rows=ROWS):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(live))
    return x, scattered(live, rows)


def compiled(model, lives=(5, 0, 1, 8)):
    assert_trains_like_eager(model, *map(call, lives))


def saved_and_loaded(model, lives=(5, 0)):
    x, keep = call(3)
    file = io.BytesIO()
    torch.export.save(refimpl.trace(model, (x.requires_grad_(), keep)), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    module = program.module()
    for args in map(call, lives):
        names = [name for name, _ in model.named_parameters()]
        found = torch_gradients(module, args, map(module.get_parameter, names))
        expected = torch_gradients(model, args, model.parameters())
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    in_jax(model, lives[:1], program)


def in_jax(model, lives=(5, 0), program=None):
    x, keep = call(3)
    net = refimpl.to_jax(program) if program else refimpl.to_jax(model, (x.requires_grad_(), keep))

    def loss(params, x, keep):
        outputs, effects = net.apply(params, net.buffers, x, keep)
        buffers = (getattr(y, "data", y) for y in leaves(outputs))
        return sum(jax.numpy.sin(y).sum() for y in buffers), (outputs, effects)

    run = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    for x, keep in map(call, lives):
        (of_params, of_x), (outputs, effects) = run(net.params, *to_jax_args((x, keep)))
        effects.check()
        twin = copy.deepcopy(model)
        expected = twin(x.requires_grad_(), keep)
        assert_close(outputs, expected)
        total = sum(y.sin().sum() for y in torch.utils._pytree.tree_leaves(expected))
        sources = [x, *map(twin.get_parameter, of_params)]
        gradients = torch.autograd.grad(total, sources, materialize_grads=True)
        assert_close([of_x, *of_params.values()], gradients)


def cases(namespace):
    """The functions of a class, by name."""
    return [name for name in vars(namespace) if not name.startswith("_")]
