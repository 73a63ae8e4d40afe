"""Runs a layer on buffers whose padding is NaN, forward and backward, and compares with eager."""

import copy

import jax
import jax.numpy as jnp
import pytest
import torch

import refimpl
from refimpl.padded import Padded, live_mask
from tests.harness import first, torch_gradients


@torch.library.custom_op("refimpl_layer_checks::poisoned", mutates_args=())
def poisoned(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


poisoned.register_fake(lambda x: x.new_empty(x.shape))
poisoned.register_autograd(lambda ctx, gradient: gradient)


@jax.custom_vjp
def _poison(data, live):
    return jnp.where(live, data, jnp.nan)


_poison.defvjp(
    lambda data, live: (_poison(data, live), live),
    lambda live, cotangent: (jnp.where(live, cotangent, jnp.nan), None),
)


@refimpl.lowers(poisoned, padding="carried")
def _lower_poisoned(call, x: Padded):
    return _poison(x.data, live_mask(x))


class Selected(torch.nn.Module):
    """Applies `layer` to what masks keep of its operands. `dims[i]` are the masked dims of each."""

    def __init__(self, layer, dims):
        super().__init__()
        self.layer, self.dims = layer, dims

    def forward(self, *arguments):
        operands, masks = list(arguments[: len(self.dims)]), iter(arguments[len(self.dims) :])
        for position, dims in enumerate(self.dims):
            for dim in dims:
                operands[position] = operands[position][(*[slice(None)] * dim, next(masks))]
        results = self.layer(*map(_poison_floats, operands))
        return torch.utils._pytree.tree_map(_poison_floats, results)


def _poison_floats(x):
    return poisoned(x) if x.is_floating_point() else x


def assert_layer_matches(layer, operands, dims, lives, tolerance=1e-4, **options):
    """Values, gradients, buffers and errors are eager's for each tuple of live sizes in `lives`."""
    eager = Selected(layer, dims)
    twin = copy.deepcopy(eager)
    fast = refimpl.compile(twin, **options)
    capacities = [x.shape[dim] for x, masked in zip(operands, dims, strict=True) for dim in masked]
    compared = 0
    for live in lives:
        args = [*operands, *map(first, live if isinstance(live, tuple) else [live], capacities)]
        before = copy.deepcopy(eager.state_dict())
        try:
            expected = torch_gradients(eager, args, eager.parameters())
        except (RuntimeError, ValueError):
            # Eager counts a batch that it goes on to reject, where a failed check changes nothing.
            eager.load_state_dict(before)
            with pytest.raises(refimpl.CheckError):
                torch_gradients(fast, args, twin.parameters())
            continue
        torch.testing.assert_close(
            (torch_gradients(fast, args, twin.parameters()), list(twin.buffers())),
            (expected, list(eager.buffers())),
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
        )
        compared += 1
    assert compared, "eager refused every size"


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)
