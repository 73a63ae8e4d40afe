"""The CTC loss. Eager reads the lengths on the host; here they mask one scan over the frames."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch import Tensor

from refimpl.decomps.checks import check
from refimpl.decomps.registry import shape_rule
from refimpl.lowerings.call import Call
from refimpl.lowerings.indexing import checked_index
from refimpl.lowerings.reductions import live_mean
from refimpl.lowerings.registry import lowers
from refimpl.padded import Extent, Padded, filled, resized, taken

aten = torch.ops.aten

NONE, MEAN, SUM = range(3)
# Stands for the logarithm of 0, whose gradient would be NaN.
_IMPOSSIBLE = -1e30

Lengths = Padded | Sequence[Extent]


@shape_rule(aten.ctc_loss)
def ctc_loss_shape(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> torch.Tensor:
    check(log_probs.ndim in (2, 3), "ctc_loss: expected frames, an optional batch, and classes")
    check(targets.ndim in (1, 2), "ctc_loss: the targets must be a vector or a matrix")
    check((blank >= 0) & (blank < log_probs.shape[-1]), "ctc_loss: blank is not a class")
    check(log_probs.numel() > 0, "ctc_loss: log_probs is empty")
    return log_probs.new_empty(log_probs.shape[1:-1] if reduction == NONE else ())


def _lengths(call: Call, given: Lengths, scores: Padded) -> jax.Array:
    given = given if isinstance(given, Padded) else Padded(jnp.array(given, int))
    count, batch = given.sizes[0] if given.ndim else 1, scores.sizes[1]
    call.check(count == batch, "there are {0} lengths for a batch of {1}", count, batch)
    call.check((given.data >= 0).all(), "a length is negative")
    return resized(given.data.reshape(-1), scores.shape[1:2])


def _labels(call: Call, targets: Padded, lengths: jax.Array, scores: Padded) -> Padded:
    """A row of labels for each example, whether they come as rows or end to end."""
    place = jnp.arange(targets.shape[-1])
    if targets.ndim == 1:
        needed, fits = lengths.sum(), lengths.sum() == targets.sizes[0]
        rows = taken(targets.data, 0, (jnp.cumsum(lengths) - lengths)[:, None] + place)
    else:
        needed = lengths.max()
        fits = (needed <= targets.sizes[1]) & (targets.sizes[0] == scores.sizes[1])
        rows = resized(targets.data, (len(lengths), len(place)))
    call.check(fits, "the lengths need {0} targets, and there are {1}", needed, targets.sizes[-1])
    return Padded(jnp.where(place < lengths[:, None], rows, 0).astype(jnp.int32))


def _log_likelihoods(
    scores: jax.Array, labels: jax.Array, frames: jax.Array, lengths: jax.Array, blank: int
) -> jax.Array:
    """Sums over alignments. The states are the labels, with a blank before and after each."""
    states = jnp.full((len(labels), 2 * labels.shape[1] + 1), blank).at[:, 1::2].set(labels)
    may_skip = states != jnp.roll(states, 2, 1)

    def earlier(paths: jax.Array, by: int) -> jax.Array:
        return lax.pad(paths, jnp.asarray(_IMPOSSIBLE, paths.dtype), [(0, 0, 0), (by, -by, 0)])

    def advance(paths: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        frame, emitted = step
        ways = [paths, earlier(paths, 1), jnp.where(may_skip, earlier(paths, 2), _IMPOSSIBLE)]
        longer = jnp.maximum(jax.nn.logsumexp(jnp.stack(ways), 0) + emitted, _IMPOSSIBLE)
        return jnp.where(frame < frames[:, None], longer, paths), None

    start = jnp.full(states.shape, _IMPOSSIBLE, scores.dtype).at[:, 0].set(0)
    emitted = jnp.take_along_axis(scores, states[None], -1, mode="clip")
    paths, _ = lax.scan(advance, start, (jnp.arange(len(scores)), emitted))
    from_end = 2 * lengths[:, None] - jnp.arange(states.shape[1])
    return jax.nn.logsumexp(jnp.where((from_end == 0) | (from_end == 1), paths, _IMPOSSIBLE), 1)


@lowers(aten.ctc_loss, padding="zero")
def ctc_loss(
    call: Call,
    log_probs: Padded,
    targets: Padded,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> jax.Array:
    scores = log_probs
    if scores.ndim == 2:
        scores = Padded(scores.data[:, None], (scores.sizes[0], 1, scores.sizes[1]))
    frames, lengths = (_lengths(call, each, scores) for each in (input_lengths, target_lengths))
    message = "an input length is {0}, but there are {1} frames"
    call.check(frames.max() <= scores.sizes[0], message, frames.max(), scores.sizes[0])
    labels = checked_index(call, _labels(call, targets, lengths, scores), scores.sizes[2])
    counted = (jnp.arange(scores.shape[0])[:, None] < frames)[..., None]
    data = jnp.where(counted, scores.data, 0)

    # Eager's gradient is that of logits under a softmax: it has the probabilities added.
    mass = filled(Padded(jnp.exp(data), scores.sizes), 0).data.sum((0, 2))
    losses = mass - lax.stop_gradient(mass) - _log_likelihoods(data, labels, frames, lengths, blank)
    losses = jnp.where(losses > -_IMPOSSIBLE / 2, 0 if zero_infinity else jnp.inf, losses)
    if reduction == NONE:
        return losses if log_probs.ndim == 3 else losses[0]
    if reduction == MEAN:
        return live_mean(Padded(losses / jnp.maximum(lengths, 1), scores.sizes[1:2]), (0,))[0]
    return filled(Padded(losses, scores.sizes[1:2]), 0).data.sum()
