"""Counts the bytes that a call holds for its backward pass, beyond the weights."""

import gc

import jax
import torch
from torch.utils import _pytree as pytree

import refimpl
from refimpl.frontends.compiled.executable import buffer_of
from tests.harness import leaves, to_jax_args


def saved_by_eager(model, *args):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(*args)
    weights = {x.untyped_storage().data_ptr() for x in (*model.parameters(), *model.buffers())}
    return sum(storage.nbytes() for place, storage in storages.items() if place not in weights)


def held_by_compile(model, *args, **options):
    """The arrays that go when the call's place in autograd's graph does."""
    fast = refimpl.compile(model, **options)
    results = pytree.tree_leaves(fast(*args))
    gc.collect()
    before = _live_bytes()
    results = [x.detach() for x in results if torch.is_tensor(x)]
    gc.collect()
    return before - _live_bytes()


def held_by_jax(model, *args):
    net = refimpl.to_jax(model, args)
    x, *others = to_jax_args(args)

    def run(params, x):
        return buffer_of(leaves(net.apply(params, net.buffers, x, *others)[0])[0])

    residuals = jax.eval_shape(lambda *varied: jax.vjp(run, *varied)[1], net.params, x)
    weights = {weight.shape for weight in jax.tree.leaves(net.params)}
    return sum(
        x.size * x.dtype.itemsize
        for x in jax.tree.leaves(residuals)
        if x.shape and x.shape not in weights
    )


def _live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())
