"""How much of the scores the blockwise form holds at once."""

from typing import NamedTuple

from refimpl.kernels._attention.reference import Sequences
from refimpl.kernels._chip import round_up

# Elements that a step works on. A CPU keeps this many in its caches. An accelerator needs far more
# to repay a step's launches, and the wait to learn whether the loop goes on.
_CPU_STEP = 2**20
_ACCELERATOR_STEP = 2**25
# Below this a product runs well under the processor's peak.
_SHORTEST_SIDE = 256
# A shorter sequence's scores are held whole.
LONG = 2 * _SHORTEST_SIDE
# XLA shares one head's product of this side between cores, but hardly several heads' shorter ones.
_SHARED_SIDE = 512
# Each strip adds to the gradients of all the keys, which only a tall one's products can hide.
_STRIP_HEIGHT = 4096


class Blocks(NamedTuple):
    batch: int
    key_heads: int
    queries: int
    keys: int


def is_one_block(x: Sequences) -> bool:
    """Whether the plain formula needs little memory, and a loop would have little to skip."""
    (batch, heads, queries, width), (_, key_heads, keys, _) = x.q.shape, x.k.shape
    # To copy out a block of keys costs more than a few queries' products do. But so it does to
    # clear their padding, and a loop clears only the live blocks'.
    reads_keys_in_place = x.keys is None and heads * queries <= key_heads * width
    return (
        max(queries, keys) < LONG
        or batch * key_heads * _elements(x, max(queries, keys)) <= _CPU_STEP
        or reads_keys_in_place
    )


def block_for_cpu(x: Sequences) -> Blocks:
    """A few heads at a time, so that the scores never leave the cache."""
    side = _SHARED_SIDE if _elements(x, _SHARED_SIDE) <= _CPU_STEP else _SHORTEST_SIDE
    batch, key_heads, queries, keys = block = _of_every_head(x, _CPU_STEP, side)
    fitting = _CPU_STEP // _elements(x, max(queries, keys))
    heads = _divisor(key_heads, at_most=fitting)
    return block._replace(batch=_divisor(batch, at_most=fitting // key_heads), key_heads=heads)


def block_for_any_device(x: Sequences) -> Blocks:
    """It cuts only the lengths, so XLA can still split the batch or the heads over devices."""
    return _of_every_head(x, _ACCELERATOR_STEP, _SHORTEST_SIDE)


def strip_for_splash(x: Sequences) -> Blocks:
    batch, key_heads, keys, _ = x.k.shape
    return Blocks(batch, key_heads, _evened(x.q.shape[2], _STRIP_HEIGHT), keys)


def _of_every_head(x: Sequences, step: int, side: int) -> Blocks:
    """`side` is doubled for as long as all the heads fit a step."""
    queries, (batch, key_heads, keys, _) = x.q.shape[2], x.k.shape
    while side < max(queries, keys) and batch * key_heads * _elements(x, 2 * side) <= step:
        side *= 2
    return Blocks(batch, key_heads, _evened(queries, side), _evened(keys, side))


def _elements(x: Sequences, side: int) -> int:
    """The scores, keys and values of one key head, in a block with no longer side than this."""
    (_, heads, queries, width), (_, key_heads, keys, value_width) = x.q.shape, x.v.shape
    return min(keys, side) * (heads // key_heads * min(queries, side) + width + value_width)


def _evened(length: int, side: int) -> int:
    """Two blocks of 304 cover 600 with less waste than two of 512."""
    count = -(-length // side)
    return min(round_up(-(-length // count), 16), length)


def _divisor(size: int, at_most: int) -> int:
    return next(each for each in range(max(min(size, at_most), 1), 0, -1) if size % each == 0)
