"""Runs the nodes that only a plan holds. `planning/nodes.py` lists them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from torch.fx import Node

from refimpl.lowerings.reductions import extreme
from refimpl.padded import Extent, Padded, filled, live_mask, resized
from refimpl.runtime.checks import Check
from refimpl.runtime.frame import GRAPH_OPS, Frame
from refimpl.runtime.shards import loop


def extreme_where(
    frame: Frame,
    node: Node,
    name: str,
    x: Padded,
    chosen: Padded,
    count: Extent,
    dims: Sequence[int],
) -> jax.Array:
    frame.checks.add(count > 0, Check(node, "it can't reduce a dimension of size 0"))
    data = resized(x.data, [max(capacity, dim in dims) for dim, capacity in enumerate(x.shape)])
    counted = resized(filled(chosen, False).data, [max(capacity, 1) for capacity in chosen.shape])
    return extreme(name, data, counted & live_mask(Padded(data, x.sizes)), tuple(dims))


@jax.custom_jvp
def _winners_only(x: jax.Array, wins: jax.Array) -> jax.Array:
    return jnp.where(wins, x, jnp.zeros((), x.dtype))


_winners_only.defjvp(lambda primals, tangents: (_winners_only(*primals), tangents[0]))

GRAPH_OPS.update(
    size=lambda frame, node, size: frame.sizes.value(size),
    extreme_where=extreme_where,
    winners_only=lambda frame, node, x, wins: _winners_only(x.data, wins.data),
    loop=loop,
)
