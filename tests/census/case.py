"""What a builder hands to the census."""

from dataclasses import dataclass, field

from torch import nn


@dataclass
class Case:
    model: nn.Module
    inputs: dict
    """The keyword arguments of a forward pass."""
    labels: dict = field(default_factory=dict)
    """Further keyword arguments, with which the model returns a loss."""
