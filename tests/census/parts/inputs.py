"""What the inputs of every task are made from."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tests.census.parts.shrinking import FIRST_SPECIAL

BATCH = 2


def accepted(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Those of `offered` that `function` names."""
    names = inspect.signature(function).parameters
    return {name: value for name, value in offered.items() if name in names}


def tokens(*shape: int) -> Tensor:
    """None of them special."""
    return torch.randint(3, FIRST_SPECIAL, shape)


def padding_mask(length: int, padding: int = 2) -> Tensor:
    """The last row ends early."""
    mask = torch.ones(BATCH, length, dtype=torch.int64)
    mask[-1, length - padding :] = 0
    return mask


def text(length: int = 8) -> dict[str, Tensor]:
    return {"input_ids": tokens(BATCH, length), "attention_mask": padding_mask(length)}


def text_around(token: int, counts: list[int]) -> dict[str, Tensor]:
    """Text that holds `token` so many times in each row, from a different place."""
    inputs = text(max(counts) + 7)
    for row, count in enumerate(counts):
        inputs["input_ids"][row, 2 + row : 2 + row + count] = token
    return inputs


def next_tokens(inputs: dict[str, Any]) -> dict[str, Tensor]:
    """Labels that leave out padding and placeholders."""
    ids = inputs["input_ids"]
    ignored = (ids >= FIRST_SPECIAL) | (inputs["attention_mask"] == 0)
    return {"labels": ids.masked_fill(ignored, -100)}


def target_text(length: int = 5) -> dict[str, Tensor]:
    return {"labels": tokens(BATCH, length).masked_fill(padding_mask(length) == 0, -100)}
