"""`jax.grad` of `jax.grad` through `to_jax`, with NaN in padding, against `create_graph`."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils import _pytree as pytree

import refimpl
from tests import harness
from tests.lowerings.poison import poisoned_padding


def _as_loss(function, tracked):
    """It is curved, so that the first backward pass depends on the results."""

    def loss(*args):
        results = pytree.tree_leaves(function(*(x.clone() for x in args)))
        chosen = [x for x, wanted in zip(results, tracked, strict=True) if wanted]
        parts = [x.real + 2 * x.imag if x.is_complex() else x for x in chosen]
        return sum((x + place + 1).atan().sum() for place, x in enumerate(parts))

    return loss


def _weights(x):
    return np.cos(np.arange(np.prod(x.shape), dtype=np.float32)).reshape(x.shape)


def with_leaves(args, positions):
    return [x.clone().requires_grad_(i in positions) for i, x in enumerate(args)]


def differentiable_positions(function, args):
    """The floats, but for those that eager won't let require a gradient, as running statistics."""

    def is_accepted(positions):
        try:
            function(*(x.clone() for x in with_leaves(args, positions)))
        except RuntimeError:
            return False
        return True

    floats = [i for i, x in enumerate(args) if x.is_floating_point()]
    return floats if is_accepted(floats) else [i for i in floats if is_accepted([i])]


def _in_eager(loss, args, floats):
    args = with_leaves(args, floats)
    sources = [x for x in args if x.requires_grad]
    firsts = torch.autograd.grad(loss(*args), sources, create_graph=True, materialize_grads=True)
    total = sum((x * torch.from_numpy(_weights(x))).sum() for x in firsts)
    seconds = torch.autograd.grad(total, sources, materialize_grads=True)
    return [x.detach() for x in (*firsts, *seconds)]


def _in_jax(net, floats):
    def loss(sources, args):
        given = dict(enumerate(args)) | dict(zip(floats, sources, strict=True))
        return net.apply(net.params, net.buffers, *given.values())[0]

    def total(sources, args):
        firsts = jax.grad(loss)(sources, args)
        return sum(jnp.sum(x * _weights(x)) for x in firsts), firsts

    def both(args):
        seconds, firsts = jax.grad(total, has_aux=True)([args[i] for i in floats], args)
        return [*firsts, *seconds]

    return jax.jit(both)


def differences(function, calls, bounds=None, tolerance=1e-3):
    """Each call's position and how it differs, or None, if eager's derivatives there are finite."""
    floats, ours = differentiable_positions(function, calls[0]), None
    results = pytree.tree_leaves(function(*(x.clone() for x in with_leaves(calls[0], floats))))
    loss = _as_loss(function, [torch.is_tensor(x) and x.requires_grad for x in results])
    for position, args in enumerate(calls):
        try:
            expected = _in_eager(loss, args, floats)
        except (RuntimeError, TypeError, ValueError, IndexError):
            continue
        if not all(x.isfinite().all() for x in expected):
            continue
        with poisoned_padding():
            ours = ours or _in_jax(refimpl.to_jax(loss, args, bounds=bounds), floats)
            found = ours(harness.to_jax_args(args))
        errors = [
            (place, np.abs(x - y.numpy()).max() / max(1, y.abs().max().item()))
            for place, (x, y) in enumerate(zip(found, expected, strict=True))
            if y.numel()
        ]
        wrong = [
            f"order {1 + place // len(floats)}, source {place % len(floats)}: off by {error:.2g}"
            for place, error in errors
            if not error <= tolerance
        ]
        yield position, "; ".join(wrong) or None
