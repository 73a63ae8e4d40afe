"""Ops that read a tensor's value as a scalar, or check it."""

import jax
import torch

from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import is_inexact
from refimpl.lowerings.registry import lowers
from refimpl.padded import Padded, live_count, resized

aten = torch.ops.aten


@lowers(aten._local_scalar_dense.default, padding="unread")
def item(call: Call, x: Padded) -> jax.Array:
    count = live_count(x)
    call.check(count == 1, "a tensor with {0} elements can't be converted to a scalar", count)
    value = jax.lax.stop_gradient(resized(x.data, (1,) * x.ndim).reshape(()))
    return value if x.dtype == bool else value.astype(float if is_inexact(x.dtype) else int)


@lowers(aten._assert_async.default, aten._assert_async.msg, padding="one")
def assert_all(call: Call, x: Padded, message: str = "an assertion failed") -> None:
    call.check(x.data.all(), message.replace("{", "{{").replace("}", "}}"))


@lowers(
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
    padding="carried",
)
def settled_by_tracing(call: Call, *args: object, **kwargs: object) -> None:
    """Dtypes can't change after tracing, and each range has assertions of its own."""
