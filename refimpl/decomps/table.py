"""The table that takes a graph to core ATen.

An op is taken apart by the first of these that accepts the call: our transcription, a
decomposition of torch's that is listed here, the op's own composite kernel. torch's Python
decompositions of composite ops are never used, because many call the op that they stand for, and
so recurse for ever under a dispatch mode.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import torch

from refimpl._torch_compat import (
    DispatchKey,
    OpOverload,
    has_kernel_for,
    is_mutable,
    ops_with_kernel,
    upstream_decompositions,
)
from refimpl.decomps.grouped import transcribe_library_ops
from refimpl.decomps.inner_ops import INNER_OPS
from refimpl.decomps.registry import TRANSCRIPTIONS, Rule, overloads_of

aten = torch.ops.aten

# `detach` is absent, since dropping it changes gradients.
_BORROWED = """
    _chunk_cat _fused_rms_norm _prelu_kernel _safe_softmax _unsafe_index _unsafe_index_put
    _unsafe_masked_index _unsafe_masked_index_put_accumulate _weight_norm_interface addcdiv addcmul
    addr affine_grid_generator alias_copy all aminmax arange bernoulli binary_cross_entropy
    binary_cross_entropy_with_logits block_diag channel_shuffle clamp_max clamp_min
    count_nonzero deg2rad diag_embed diagonal_copy empty_like expand_copy eye fill floor_divide frac
    glu hann_window hardshrink heaviside im2col index_add index_copy index_fill isin isneginf
    isposinf lerp linalg_cross linspace logaddexp logaddexp2 logit logspace logsumexp masked_fill
    max_unpool2d max_unpool3d mish mse_loss multi_margin_loss multilabel_margin_loss_forward
    mvlgamma nan_to_num nansum new_empty new_full new_ones new_zeros nll_loss2d_forward
    nll_loss_forward norm ones ones_like pixel_shuffle pixel_unshuffle rad2deg renorm
    replication_pad1d roll rot90 rsub sgn silu smooth_l1_loss softplus softshrink
    special_entr split_with_sizes_copy squeeze_copy stack std std_mean sum t_copy take threshold
    trace transpose_copy tril triu unfold_copy unsqueeze_copy upsample_linear1d zero zeros
    zeros_like

    _prelu_kernel_backward diagonal_backward elu_backward gelu_backward glu_backward
    hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward logit_backward
    native_dropout_backward rrelu_with_noise_backward select_backward sigmoid_backward
    slice_backward softplus_backward tanh_backward threshold_backward
"""

# Their schemas don't show that they may update running statistics.
_UPDATE_STATISTICS = {
    aten._batch_norm_impl_index.default,
    aten.batch_norm.default,
    aten.instance_norm.default,
    aten.native_batch_norm.default,
}
# A graph can't hold these as they are called: see their transcriptions.
_ALWAYS = {
    aten._conj.default,
    aten._neg_view.default,
    aten._unsafe_view.default,
    aten.allclose.default,
    aten.equal.default,
    aten.is_nonzero.default,
    aten.view.default,
}


class Table(dict[OpOverload, Rule]):
    """A plain mapping from op to decomposition that also remembers what was kept by name."""

    kept: frozenset[OpOverload] = frozenset()


def decomposition_table(keep: Iterable[object] = ()) -> dict[OpOverload, Rule]:
    """The decompositions to core ATen, less the overloads and packets in `keep`.

    It is forward only: a backward op that a model calls by name stays whole.
    """
    table = with_backward_ops(keep)
    for op in [op for op in table if op.namespace == "aten" and "backward" in op.name()]:
        del table[op]
    return table


def with_backward_ops(keep: Iterable[object] = ()) -> Table:
    if not isinstance(keep, list | tuple | set | frozenset | dict) and callable(keep):
        raise TypeError(f"keep takes a list of operators: write keep=[{keep}]")
    kept = frozenset(overload for op in keep for overload in overloads_of(op))
    transcribe_library_ops()
    ops = (*_borrowed(), *_composites(), *TRANSCRIPTIONS)
    table = Table({op: Decomposition(op) for op in ops if op not in kept})
    table.kept = kept
    return table


@dataclass(frozen=True)
class Decomposition:
    """Returns NotImplemented, as torch's entries do, for a call that should stay whole."""

    op: OpOverload

    def __call__(self, *args: object, **kwargs: object) -> object:
        op = self.op
        for rule in (TRANSCRIPTIONS.get(op), _borrowed().get(op), getattr(op, "impl_aten", None)):
            if rule is not None and (result := rule(*args, **kwargs)) is not NotImplemented:
                return result
        return NotImplemented if torch.Tag.core in op.tags else op.decompose(*args, **kwargs)


@cache
def is_composite(op: OpOverload) -> bool:
    return op in _UPDATE_STATISTICS or has_kernel_for(
        op.name(), DispatchKey.CompositeImplicitAutograd
    )


def must_decompose(op: OpOverload, *, kept: bool) -> bool:
    """Whether `op` leaves the graph though no table asks: a functional graph can't hold it."""
    if op in _ALWAYS or op in _UPDATE_STATISTICS:
        return True
    if kept:
        return False
    may_alias = op.is_view or torch.Tag.maybe_aliasing_or_mutating in op.tags
    return op.namespace == "prims" or op in INNER_OPS or (may_alias and is_composite(op))


@cache
def _borrowed() -> dict[OpOverload, Rule]:
    ops = (op for name in _BORROWED.split() for op in overloads_of(getattr(aten, name)))
    return {
        op: upstream_decompositions[op]
        for op in ops
        if op in upstream_decompositions and _leaves_core(op) and not is_composite(op)
    }


def _composites() -> list[OpOverload]:
    """Found afresh, since a library may have been loaded since the last table."""
    return [op for name in ops_with_kernel("CompositeImplicitAutograd") if (op := _composite(name))]


@cache
def _composite(name: str) -> OpOverload | None:
    namespace, _, name = name.partition("::")
    packet, _, overload = name.partition(".")
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    return op if _leaves_core(op) else None


def _leaves_core(op: OpOverload) -> bool:
    return torch.Tag.core not in op.tags and not is_mutable(op)
