"""Calls the softmax kernel from a PyTorch model: `python examples/softmax_model.py`."""

import torch
from softmax_kernel import softmax

import refimpl


@torch.library.custom_op("example::row_softmax", mutates_args=())
def row_softmax(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(1)


@row_softmax.register_fake
def row_softmax_shape(x):
    return torch.empty_like(x)


@refimpl.lowers(row_softmax, padding="unread")
def lower_row_softmax(call, x):
    return softmax(x.data, *x.sizes)


def attend(tokens, keep):
    kept = tokens[keep]
    return row_softmax(kept @ kept.T) @ kept


if __name__ == "__main__":
    fast = refimpl.compile(attend)
    tokens = torch.randn(16, 8)
    for live in (0, 1, 5, 16):
        keep = torch.arange(16) < live
        torch.testing.assert_close(fast(tokens, keep), attend(tokens, keep))
        print(f"{live:2} live tokens: matches eager")
