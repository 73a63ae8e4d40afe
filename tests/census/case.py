"""What a builder hands to the census."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn


@dataclass
class Case:
    model: nn.Module
    inputs: dict
    """The keyword arguments of a forward pass."""
    labels: dict = field(default_factory=dict)
    """Further keyword arguments, with which the model returns a loss."""
    loss: Callable | None = None
    """Makes the loss from the model and its outputs, for one that can't be part of the call."""
