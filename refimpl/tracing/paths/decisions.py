"""A path is the answers that one trace gave to Python's questions about run-time values."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import TracebackType
from typing import NamedTuple

from torch.fx import Node

from refimpl.tracing.capturing import Capture
from refimpl.tracing.code.frames import Line

Answer = bool | int


class Question(NamedTuple):
    """`history` is a hash of all that the trace chose before, so it names one node of a tree."""

    line: Line
    history: int
    wants_value: bool


Answers = Mapping[Question, Answer]


@dataclass(frozen=True)
class Decision:
    """`others` are the answers that the sizes don't rule out, or None if they are too many.

    The check of a decision `in_block` also passes whenever that block is skipped.
    """

    question: Question
    answer: Answer
    others: tuple[Answer, ...] | None
    in_block: bool
    is_assumption: bool = False


@dataclass(frozen=True)
class Path:
    """A program that holds where its decisions do. If the model `raises`, it has no outputs.

    An exception that `quotes_data` has a tensor of the traced call in its message. `speculated` are
    the lines whose checks say that every step of a loop goes one way.
    """

    capture: Capture
    decisions: tuple[Decision, ...]
    raises: Exception | None
    quotes_data: bool
    traceback: TracebackType | None
    profile: "BranchProfile"
    speculated: frozenset[Line]

    @cached_property
    def answers(self) -> dict[Question, Answer]:
        return {decision.question: decision.answer for decision in self.decisions}

    def answers_up_to(self, index: int, value: int) -> dict[Question, Answer]:
        """What is known once decision `index` has proved wrong. `value` is what its check saw."""
        wrong = self.decisions[index]
        right = value if wrong.question.wants_value else not wrong.answer
        return {d.question: d.answer for d in self.decisions[:index]} | {wrong.question: right}

    def is_ruled_out_by(self, known: Answers, doubtful: Container[Question]) -> bool:
        return any(q not in doubtful and known.get(q, a) != a for q, a in self.answers.items())


def decision_checked_by(node: Node) -> int | None:
    """Which of its path's decisions a node checks, if it is such a check."""
    return node.meta.get("custom", {}).get("path")


def line_doubted_by(node: Node) -> Line | None:
    """The line that needs another path if a check of this node fails, rather than an error."""
    return node.meta.get("doubt")


def python_error_of(node: Node) -> type[Exception] | None:
    """What Python's own arithmetic raises where this check fails."""
    return node.meta.get("raises")


@dataclass
class BranchProfile:
    """What earlier traces of a model found out about its lines.

    The blocks of a `trusted` line are traced even where the call skips them, and those of a
    `refused` one never are. A `warming` line's can be merged once one has run, as in
    `total = y if total is None else total + y`. `ends` has the first step at which a loop raised.
    A loop is traced once for all its steps, unless it is `unrolled`.

    `sides` has those that paths took at each line. Once they multiply, the model `joins`: both
    sides of an `if` are traced into one path, and a block may change a size.

    The checks of a `failing` line are branches, since one has failed and Python goes on from
    there. So is the range of each int, once the model `overflows`. The bools of a `compared` line
    are plain ones, since the model applies `is` to them or passes them to C. Unless it
    `joins_handlers`, a failed check is an error even where the model would catch it. One that
    `differentiates` has its gradients followed even in a call under `no_grad`. If it
    `serves_backward`, a path may be taken for a question that only a backward pass asks.
    """

    trusted: set[Line] = field(default_factory=set)
    refused: dict[Line, str] = field(default_factory=dict)
    warming: set[Line] = field(default_factory=set)
    ends: dict[Line, int] = field(default_factory=dict)
    unrolled: dict[Line, str] = field(default_factory=dict)
    sides: dict[Line, set[bool]] = field(default_factory=dict)
    repeated: set[Line] = field(default_factory=set)
    joins: bool = False
    failing: set[Line] = field(default_factory=set)
    overflows: bool = False
    differentiates: bool = False
    met_backward: bool = False
    serves_backward: bool = True
    met_handler: bool = False
    joins_handlers: bool = True
    compared: set[Line] = field(default_factory=set)

    @property
    def limits(self) -> tuple[object, ...]:
        lines = self.refused, self.warming, self.compared, self.unrolled
        return *map(set, lines), dict(self.ends), self.joins

    def start_joining(self) -> None:
        if not self.joins:
            self.joins = True
            self.refused.clear()
            self.warming.clear()

    @property
    def paths_multiply(self) -> bool:
        """Whether three lines have gone both ways, or one that a call meets several times."""
        both = {line for line, sides in self.sides.items() if len(sides) == 2}
        return len(both) >= 3 or not both.isdisjoint(self.repeated)


class Retrace(BaseException):
    """Abandons a trace that has changed the profile. The model's `except Exception` lets it by."""
