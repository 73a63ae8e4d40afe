"""`nn.TransformerEncoder` with a padding mask, as eager runs it when it needs no gradient.

Eager then packs the sequences in a nested tensor, and unpacks the layers' result with zeros at the
padded positions. Under a trace the module takes its dense route, which computes values there.
"""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from refimpl._torch_compat import patches


def zeroing_padding() -> Any:
    """A context in which, on this thread, the stock encoder gives what its nested route would."""
    dense, thread = nn.TransformerEncoder.forward, threading.get_ident()

    def forward(
        self: nn.TransformerEncoder,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding = src_key_padding_mask
        if threading.get_ident() != thread or padding is None or not _may_pack(self, src, mask):
            return dense(self, src, mask, padding, is_causal)
        kept = padding.logical_not()
        dropped = torch.arange(kept.shape[1], device=kept.device) >= kept.sum(1, keepdim=True)
        packs = (dropped != kept).all() | (not getattr(self, "mask_check", True))
        as_given = dropped if padding.dtype == torch.bool else torch.where(dropped, -torch.inf, 0)
        padding = torch.where(packs, as_given.to(padding.dtype), padding)
        stand_in: Any = _Unpacking(self, dropped & packs)
        return dense(stand_in, src, mask, padding, is_causal)

    return patches.replaced(patches.ENCODER_FORWARD, forward)


def _may_pack(encoder: nn.TransformerEncoder, src: Tensor, mask: Tensor | None) -> bool:
    first = encoder.layers[0]
    return (
        getattr(encoder, "use_nested_tensor", False)
        and torch.backends.mha.get_fastpath_enabled()
        and not (first.training or torch.is_autocast_enabled())
        and (src.ndim == 3 and mask is None)
        and not (
            torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters()))
        )
    )


class _Unpacking:
    """An encoder whose last step first clears the `dropped` positions."""

    def __init__(self, encoder: nn.TransformerEncoder, dropped: Tensor) -> None:
        self._encoder, self._dropped = encoder, dropped

    def __getattr__(self, name: str) -> object:
        return getattr(self._encoder, name)

    def norm(self, output: Tensor) -> Tensor:
        output = output.masked_fill(self._dropped.unsqueeze(-1), 0)
        return output if self._encoder.norm is None else self._encoder.norm(output)
