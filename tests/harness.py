"""Compares refimpl with eager PyTorch."""

import copy
import importlib
import pkgutil

import jax
import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import refimpl
from refimpl.frontends.boundary import to_numpy

SEEDS = range(10)


def sweep(*values, **options):
    """A case that only `make sweep` runs."""
    return pytest.param(*values, marks=pytest.mark.sweep, **options)


def programs(kind):
    """The names of the programs in tests/programs/<kind>."""
    package = importlib.import_module(f"tests.programs.{kind}")
    return [module.name for module in pkgutil.iter_modules(package.__path__)]


def load_program(kind, name):
    return importlib.import_module(f"tests.programs.{kind}.{name}")


def first(live, of):
    return torch.arange(of) < live


def scattered(live, of):
    return torch.randperm(of, generator=torch.Generator().manual_seed(live)) < live


def to_jax_args(args):
    return pytree.tree_map_only(torch.Tensor, lambda x: jax.numpy.asarray(to_numpy(x)), args)


def leaves(outputs):
    return jax.tree.leaves(outputs, is_leaf=lambda x: isinstance(x, refimpl.Padded))


def exact(output):
    if not isinstance(output, refimpl.Padded):
        return np.asarray(output)
    live = tuple(slice(int(size)) for size in output.sizes)
    padding = np.array(output.data)
    padding[live] = 0
    assert not padding.any(), "an output's padding must be zero"
    return np.asarray(output.data)[live]


def assert_close(outputs, expected, tolerance=1e-4):
    """`outputs` are JAX's, and `expected` eager's."""
    expected = [x for x in pytree.tree_leaves(expected) if x is not None]
    for output, wanted in zip(leaves(outputs), expected, strict=True):
        wanted = to_numpy(wanted) if isinstance(wanted, torch.Tensor) else np.asarray(wanted)
        output = exact(output)
        assert output.shape == wanted.shape
        assert output.dtype in (wanted.dtype, jax.dtypes.canonicalize_dtype(wanted.dtype))
        np.testing.assert_allclose(
            output.astype(complex), wanted.astype(complex), rtol=tolerance, atol=tolerance / 10
        )


def assert_matches_eager(function, *calls, tolerance=1e-4, **options):
    """Runs each tuple of arguments in `calls` through one compilation of `to_jax`.

    Where eager raises, `effects.check()` must raise too. Some call must give a value to compare.
    """
    net, compared = refimpl.to_jax(function, calls[0], **options), 0
    for args in calls:
        outputs, effects = net.apply(net.params, net.buffers, *to_jax_args(args))
        try:
            expected = copy.deepcopy(function)(*copy.deepcopy(args))
        except (RuntimeError, IndexError, ValueError) as error:
            assert not effects.ok, f"eager raised {error!r}, and no check failed"
            continue
        effects.check()
        assert_close(outputs, expected, tolerance)
        compared += len(leaves(outputs))
    assert compared, "nothing was compared: on every call eager raised, or returned nothing"


def weighted_sum(outputs):
    """A loss that gives each element of each differentiable output a weight of its own."""
    tracked = [x for x in pytree.tree_leaves(outputs) if torch.is_tensor(x) and x.requires_grad]
    return sum(
        (x * torch.arange(place, place + x.numel()).cos().view(x.shape)).sum().real
        for place, x in enumerate(tracked)
    )


def torch_gradients(function, args, parameters=()):
    """The outputs, and the gradients of `weighted_sum` for the float arguments and `parameters`."""
    args = [x.clone().requires_grad_() if x.is_floating_point() else x.clone() for x in args]
    sources = [x for x in (*args, *parameters) if x.requires_grad]
    outputs = function(*args)
    loss = weighted_sum(outputs)
    if not torch.is_tensor(loss):
        return outputs, []
    return outputs, torch.autograd.grad(loss, sources, allow_unused=True)


def assert_trains_like_eager(function, *calls, tolerance=1e-4, **options):
    """Compares the values and the gradients of `compile` with eager's, on each of `calls`."""
    twin = copy.deepcopy(function)
    fast = refimpl.compile(twin, **options)
    for args in calls:
        found, expected = (
            torch_gradients(run, args, getattr(owner, "parameters", tuple)())
            for run, owner in ((fast, twin), (function, function))
        )
        torch.testing.assert_close(
            found, expected, rtol=tolerance, atol=tolerance / 10, equal_nan=True
        )
