"""What a trace notes for autograd, beside its graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
from torch import Tensor
from torch.fx import Node

# What the forward pass has told a backward pass about its sizes and numbers.
Answers = dict[sympy.Basic, Any]
Gradients = Sequence[Tensor | None]


class Backward(NamedTuple):
    """`run(gradients, values)` gives the gradients of some values' inputs. It is the user's code,
    and holds nothing of the trace's but tensors and numbers."""

    name: str
    run: Callable[[Sequence[Tensor], Sequence[Tensor]], Gradients]
    is_once_differentiable: bool = False

    def fitted(self, gradient: object, x: Tensor) -> Tensor:
        """Eager sums a gradient over the dimensions that its tensor was broadcast along."""
        if not isinstance(gradient, Tensor):
            raise TypeError(f"{self.name} returns a {type(gradient).__name__} as a gradient")
        gradient = gradient.real if gradient.is_complex() and not x.is_complex() else gradient
        return gradient.sum_to_size(x.shape).to(x.dtype)


class Deferred(NamedTuple):
    """A backward pass that is traced only once its gradients are there, which are those of `taps`.

    What it returns goes on from `inputs`. One that only observes has none, and its taps pass their
    gradients on themselves.
    """

    backward: Backward
    place: str
    taps: Sequence[Tensor]
    inputs: Sequence[Tensor]


@dataclass
class Traced:
    """`outline` tells what `backward` did at the time. `was_used` if a gradient has passed it."""

    backward: Backward
    values: Sequence[Tensor]
    inputs: Sequence[Tensor]
    outline: object
    answers: Answers
    was_used: bool = False


@dataclass
class Tape:
    # The tensors that keep their gradient though they are no leaves.
    retained: dict[Node, Tensor] = field(default_factory=dict)
    # Each puts a tensor's hooks in the graph, and gives the node whose gradient they get.
    hooks: dict[Node, Callable[[bool], Node]] = field(default_factory=dict)
    # The nodes whose saved tensors a `backward()` would have freed.
    freed: set[Node] = field(default_factory=set)
    # For each `custom_backward` node of a `Function`, what its body was traced from.
    traced: dict[Node, Traced] = field(default_factory=dict)
    # By the node of its first tap.
    deferred: dict[Node, Deferred] = field(default_factory=dict)
    # The names of the lists that those append to.
    logs: set[str] = field(default_factory=set)

    def in_backward_order(self) -> list[tuple[Node, Deferred]]:
        return sorted(self.deferred.items(), key=lambda pair: pair[0], reverse=True)
