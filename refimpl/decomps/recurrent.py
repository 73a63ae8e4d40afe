"""Recurrent layers and packed sequences. A `scan` over time never asks how many steps there are."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import SymInt, Tensor

from refimpl._torch_compat import OpOverloadPacket, torchs_pad_packed_sequence
from refimpl.decomps.checks import check
from refimpl.decomps.registry import replaces, transcribes

aten = torch.ops.aten

State = Sequence[Tensor]
Cell = Callable[[Tensor, Tensor, State], State]

# A short static sequence is unrolled, which leaves core ops only.
_MOST_STEPS_TO_UNROLL = 8


def _lstm_cell(from_input: Tensor, from_state: Tensor, state: State) -> State:
    admit, keep, proposal, emit = (from_input + from_state).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + admit.sigmoid() * proposal.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def _gru_cell(from_input: Tensor, from_state: Tensor, state: State) -> State:
    by_input, by_state = from_input.chunk(3, -1), from_state.chunk(3, -1)
    reset, keep = ((by_input[gate] + by_state[gate]).sigmoid() for gate in (0, 1))
    proposal = (by_input[2] + reset * by_state[2]).tanh()
    return [proposal + keep * (state[0] - proposal)]


_CELLS: dict[OpOverloadPacket, Cell] = {
    aten.lstm: _lstm_cell,
    aten.gru: _gru_cell,
    aten.rnn_tanh: lambda from_input, from_state, state: [(from_input + from_state).tanh()],
    aten.rnn_relu: lambda from_input, from_state, state: [(from_input + from_state).relu()],
}


class _Stack(NamedTuple):
    """The arguments that every recurrent op ends with, in their order."""

    weights: Sequence[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    train: bool
    bidirectional: bool


def _sweep(
    cell: Cell, x: Tensor, live: Tensor, state: State, weights: Sequence[Tensor], has_biases: bool
) -> tuple[Tensor, State]:
    """One direction of one layer. A sequence keeps its state over the steps that aren't `live`."""
    input_weight, state_weight, *rest = weights
    input_bias, state_bias, *projection = rest if has_biases else (None, None, *rest)

    def step(*carried: Tensor) -> list[Tensor]:
        *old, from_input, is_live = carried
        hidden, *others = cell(from_input, F.linear(old[0], state_weight, state_bias), old)
        hidden = F.linear(hidden, projection[0]) if projection else hidden  # type: ignore[arg-type]
        pairs = zip((hidden, *others), old, strict=True)
        new = [torch.where(is_live, now.to(before.dtype), before) for now, before in pairs]
        return [*new, new[0]]

    sequences = [F.linear(x, input_weight, input_bias), live.unsqueeze(-1)]
    if isinstance(x.shape[0], SymInt) or x.shape[0] > _MOST_STEPS_TO_UNROLL:
        *state, outputs = torch.ops.higher_order.scan(step, list(state), sequences, ())
        return outputs, state
    rows = []
    for items in zip(*sequences, strict=True):
        *state, row = step(*state, *items)
        rows.append(row)
    return torch.stack(rows), state


def _run(cell: Cell, x: Tensor, live: Tensor, first: Any, stack: _Stack) -> tuple[Tensor, ...]:
    """`x` is time by batch by features. Returns the outputs, then each part of the last state."""
    check(x.shape[0] > 0, "a recurrent layer needs a sequence of at least one step")
    first = [first] if isinstance(first, Tensor) else first
    directions = 1 + stack.bidirectional
    each = len(stack.weights) // (stack.layers * directions)
    last = []
    for layer in range(stack.layers):
        x = F.dropout(x, stack.dropout, stack.train) if layer else x
        sides = []
        for backward in range(directions):
            index = layer * directions + backward
            in_order = partial(torch.flip, dims=[0]) if backward else torch.Tensor.contiguous
            weights = stack.weights[index * each : (index + 1) * each]
            state = [part[index] for part in first]
            y, state = _sweep(cell, in_order(x), in_order(live), state, weights, stack.has_biases)  # type: ignore[assignment]
            sides.append(in_order(y))
            last.append(state)
        x = torch.cat(sides, -1)
    return x, *map(torch.stack, zip(*last, strict=True))


def _over_padded(cell: Cell, x: Tensor, first: object, *rest: Any) -> tuple[Tensor, ...]:
    *stack, batch_first = rest
    x = x.transpose(0, 1) if batch_first else x
    y, *last = _run(cell, x, x.new_ones(x.shape[:2], dtype=torch.bool), first, _Stack(*stack))
    return y.transpose(0, 1) if batch_first else y, *last


def _over_packed(
    cell: Cell, data: Tensor, counts: Tensor, first: Any, *rest: Any
) -> tuple[Tensor, ...]:
    sequences = (first if isinstance(first, Tensor) else first[0]).shape[1]
    live, rows = _packed_layout(counts, sequences)
    y, *last = _run(cell, data[torch.where(live, rows, 0)], live, first, _Stack(*rest))
    # The steps past each sequence's end all land in one spare row.
    packed = y.new_zeros(data.shape[0] + 1, y.shape[-1])
    packed = packed.index_put([torch.where(live, rows, data.shape[0])], y)
    return packed.narrow(0, 0, data.shape[0]), *last


for _op, _cell in _CELLS.items():
    transcribes(_op.input)(partial(_over_padded, _cell))
    transcribes(_op.data)(partial(_over_packed, _cell))


def _packed_layout(counts: Tensor, sequences: Any) -> tuple[Tensor, Tensor]:
    """For each step and sequence: whether it is there, and at which row of the packed data."""
    within = torch.arange(sequences, device=counts.device)
    return within < counts[:, None], (counts.cumsum(0) - counts)[:, None] + within


def sequences_in(batch_sizes: Tensor) -> Any:
    """`batch_sizes[0]` of a sequence packed in this trace, as a size; otherwise None."""
    return getattr(batch_sizes, "refimpl_sequences", None)


@transcribes(aten._pack_padded_sequence.default)
def pack_padded_sequence(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Selects by a mask, where torch reads the lengths on the host."""
    x = x.transpose(0, 1) if batch_first else x
    check(x.numel() > 0, "an empty tensor can't be packed")
    check(lengths.ndim == 1 and lengths.shape[0] == x.shape[1], "give one length for each sequence")
    in_range = ((lengths > 0) & (lengths <= x.shape[0])).all()
    aten._assert_async(in_range, "each length must be at least 1, and fit the padded tensor")
    in_order = (lengths[:-1] >= lengths[1:]).all()
    aten._assert_async(in_order, "lengths must be in decreasing order, or enforce_sorted False")
    live = torch.arange(x.shape[0], device=x.device)[:, None] < lengths
    counts = live.sum(1)
    batch_sizes = counts[counts > 0]
    batch_sizes.refimpl_sequences = x.shape[1]  # type: ignore[attr-defined]
    return x[live], batch_sizes


@transcribes(aten._pad_packed_sequence.default)
def pad_packed_sequence(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: Any
) -> tuple[Tensor, Tensor]:
    sequences = sequences_in(batch_sizes)
    live, rows = _packed_layout(
        batch_sizes, batch_sizes[0].item() if sequences is None else sequences
    )
    padding = data.new_full((1, *data.shape[1:]), padding_value)
    padded = torch.cat([padding, data])[torch.where(live, rows + 1, 0)]
    if total_length > 0:
        more = total_length - padded.shape[0]
        check(more >= 0, "total_length is less than the longest sequence")
        padded = torch.cat([padded, padded.new_full((more, *padded.shape[1:]), padding_value)])
    return padded.transpose(0, 1) if batch_first else padded, live.sum(0)


@replaces(torchs_pad_packed_sequence)
def _pad_to_run_time_length(*args: Any) -> tuple[Tensor, Tensor]:
    """The op's schema has a plain `int` for the length, so its parser would ask for the value."""
    return pad_packed_sequence(*args)
