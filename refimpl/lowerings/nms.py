"""Non-maximum suppression, a tile of boxes at a time, in order of score.

A tile is compared with the boxes kept so far, and then with itself. So the work is eager's, the
live boxes times the kept ones, and no buffer is larger than the boxes' or than a tile squared.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from refimpl.decomps.batched_nms import nms_by_class
from refimpl.kernels._dispatch import vary_together
from refimpl.kernels._slices import sliced, updated
from refimpl.lowerings.call import Call
from refimpl.lowerings.facts import Facts
from refimpl.lowerings.registry import lowers, lowers_by_name
from refimpl.lowerings.rounding import quotient, rounded
from refimpl.lowerings.selection import true_positions
from refimpl.lowerings.sorting import Pair, sort_keys, stable_order
from refimpl.padded import Extent, Padded, is_static, resized, taken

_TILE = 128
# A sort runs on the shortest of a few lengths that holds the live boxes. Each is compiled.
_SHORTEST_SORT, _SORT_STEP = 1024, 8


class _KeptBoxes(NamedTuple):
    """`kept` has a column for each of the `total` boxes kept so far, and `places` its place."""

    start: jax.Array
    total: jax.Array
    kept: jax.Array
    places: jax.Array


@lowers_by_name("torchvision::nms", "unread", Facts())
def nms(call: Call, boxes: Padded, scores: Padded, iou_threshold: float) -> Padded:
    capacity, live = min(len(boxes.data), len(scores.data)), scores.sizes[0]
    if not capacity:
        return Padded(jnp.zeros(call.capacity(0, 0), jnp.int32))
    order = _order(sort_keys(scores, descending=True)[:capacity], live, descending=True)
    places, count = _survivors(boxes.data, order, live, iou_threshold)
    return Padded(taken(order, 0, places[: call.capacity(count, capacity)]), (count,))


@lowers(nms_by_class, padding="unread")
def by_class(
    call: Call, boxes: Padded, scores: Padded, classes: Padded, iou_threshold: float
) -> Padded:
    """Each class makes a run in the order, so a tile meets only the kept boxes of its own."""
    capacity, live = min(len(x.data) for x in (boxes, scores, classes)), scores.sizes[0]
    if not capacity:
        return Padded(jnp.zeros(call.capacity(0, 0), jnp.int32))
    by_score = _order(sort_keys(scores, descending=True)[:capacity], live, descending=True)
    keys = sort_keys(Padded(taken(classes.data, 0, by_score), (live,)))
    ranks = _order(keys, live, descending=False)
    order, runs = taken(by_score, 0, ranks), taken(keys, 0, ranks)
    places, count = _survivors(boxes.data, order, live, iou_threshold, runs)
    kept = sort_keys(Padded(taken(ranks, 0, places[:capacity]), (count,)))
    kept = taken(kept, 0, _order(kept, count, descending=False)[: call.capacity(count, capacity)])
    return Padded(taken(by_score, 0, kept), (count,))


def _order(keys: jax.Array, live: Extent, descending: bool) -> jax.Array:
    lengths = [len(keys)]
    while not is_static(live) and lengths[-1] >= _SHORTEST_SORT * _SORT_STEP // 2:
        lengths.append(lengths[-1] // _SORT_STEP)

    def of_first(length: int, keys: jax.Array) -> jax.Array:
        return resized(stable_order(keys[:length], 0, descending), keys.shape)

    fitting = (live <= np.array(lengths[1:], np.int32)).sum()
    return lax.switch(fitting, [partial(of_first, length) for length in lengths], keys)


def _survivors(
    boxes: jax.Array,
    order: jax.Array,
    live: Extent,
    threshold: float,
    classes: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The places in `order` of the boxes that are kept, and their number. `classes` is sorted."""
    boxes, tile = lax.stop_gradient(boxes), min(_TILE, len(order))
    capacity = -(-len(order) // tile) * tile
    order, lane = resized(order, [capacity]), jnp.arange(tile, dtype=jnp.int32)
    overlaps = partial(_overlaps, _rounded_down(threshold, boxes.dtype))

    def share_class(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.bool_(True) if classes is None else taken(classes, 0, a) == taken(classes, 0, b)

    def advance(at: _KeptBoxes) -> _KeptBoxes:
        x1, y1, x2, y2 = taken(boxes, 0, sliced(order, at.start, tile)).T
        own, places = jnp.stack([x1, y1, x2, y2, (x2 - x1) * (y2 - y1)]), at.start + lane

        def has_rivals(state: Pair) -> jax.Array:
            return (state[0] > 0) & share_class(taken(at.places, 0, state[0] - 1), at.start)

        def against_kept(state: Pair) -> Pair:
            end, free = state
            first = jnp.maximum(end - tile, 0)
            hits = overlaps(sliced(at.kept, first, tile, 1), own) & (first + lane < end)[:, None]
            hits &= share_class(sliced(at.places, first, tile)[:, None], places)
            return first, free & ~hits.any(0)

        start = at.total, (places < live) & share_class(places, places)
        _, free = lax.while_loop(has_rivals, against_kept, start)
        hits = overlaps(own, own) & (lane[:, None] < lane) & share_class(places[:, None], places)
        keep = _settled(lambda keep: free & ~(hits & keep[:, None]).any(0), free)
        chosen = true_positions(keep, tile)
        return _KeptBoxes(
            at.start + tile,
            at.total + keep.sum(dtype=jnp.int32),
            updated(at.kept, taken(own, 1, chosen), at.total, axis=1),
            updated(at.places, at.start + chosen, at.total),
        )

    zero = jnp.int32(0)
    empty = _KeptBoxes(
        zero, zero, jnp.zeros((5, capacity), boxes.dtype), jnp.zeros(capacity, jnp.int32)
    )
    empty = vary_together((empty, boxes, order, classes))[0]
    done = lax.while_loop(lambda at: at.start < live, advance, empty)
    return done.places, done.total


def _overlaps(threshold: np.ndarray, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Each has four coordinates and an area. Every step rounds as eager's does."""
    a, b = rows[:, :, None], columns[:, None, :]
    sides = (jnp.minimum(a[2 + i], b[2 + i]) - jnp.maximum(a[i], b[i]) for i in range(2))
    width, height = (jnp.where(side > 0, side, 0) for side in sides)
    shared = rounded(width * height)
    return quotient(shared, rounded(a[4]) + rounded(b[4]) - shared) > threshold


def _rounded_down(threshold: float, dtype: jnp.dtype) -> np.ndarray:
    """Eager compares in float64. A float32 is above a number if it is above that number's floor."""
    with np.errstate(over="ignore"):
        nearest = np.asarray(threshold, dtype)
    return (
        np.nextafter(nearest, np.asarray(-np.inf, dtype)) if float(nearest) > threshold else nearest
    )


def _settled(step: Callable[[jax.Array], jax.Array], keep: jax.Array) -> jax.Array:
    """A box depends only on those before it, so each round settles at least one more."""
    _, keep = lax.while_loop(
        lambda pair: (pair[0] != pair[1]).any(),
        lambda pair: (pair[1], step(pair[1])),
        (~keep, keep),
    )
    return keep
