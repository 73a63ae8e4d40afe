"""Traces a backward pass that is written in Python, as the body of a `custom_backward` node."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import SymBool, Tensor
from torch.fx import GraphModule
from torch.fx.experimental.sym_node import SymNode

from refimpl.tracing.autograd.effects import Untouched
from refimpl.tracing.recording import control_flow
from refimpl.tracing.recording.backward_op import BACKWARD, Operands, custom_backward
from refimpl.tracing.recording.control_flow import Subgraph
from refimpl.tracing.recording.one_path import OnePath
from refimpl.tracing.recording.opaque import opaque_backward
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.side_effects.changes import short_name

Gradients = Sequence[Tensor | None]


class Backward(NamedTuple):
    """`run(gradients, values)` gives the inputs' gradients. It `reaches` the user's objects."""

    name: str
    run: Callable[[Sequence[Tensor], Sequence[Tensor]], Gradients]
    reaches: Sequence[object] = ()


class Untraceable(Exception):
    """Says why, as the end of a sentence about the backward pass."""


def with_backward(
    recorder: Recorder, values: Sequence[Tensor], inputs: Sequence[Tensor], backward: Backward
) -> list[Tensor]:
    """`values`, whose gradients go to `inputs` by `backward`, or are refused if asked for."""
    try:
        return Body(recorder, values, inputs, backward).attached(values)
    except Untraceable as error:
        return refused(recorder, values, inputs, f"{backward.name}, {error}")


def refused(
    recorder: Recorder, values: Sequence[Tensor], inputs: Sequence[Tensor], what: str
) -> list[Tensor]:
    return [opaque_backward(x.detach(), inputs, what) for x in values]


class Body:
    """It takes only their shapes from `values`."""

    def __init__(
        self,
        recorder: Recorder,
        values: Sequence[Tensor],
        inputs: Sequence[Tensor],
        backward: Backward,
    ) -> None:
        self._recorder, self._name = recorder, backward.name
        self._inputs: list[Tensor] = []

        def run(*given: Tensor) -> list[Tensor]:
            # Eager's are its own to write to.
            gradients = [x.clone() for x in given[: len(values)]]
            found = backward.run(gradients, given[len(values) :])
            pairs = [pair for pair in zip(inputs, found, strict=True) if pair[1] is not None]
            self._inputs = [x for x, _ in pairs]
            return [as_gradient_of(x, gradient, backward.name) for x, gradient in pairs]

        with _tracing_backward(recorder, backward):
            self.subgraph = Subgraph(recorder, run, [*values, *values], ())

    def reads(self, place: int) -> bool:
        """Whether it uses the gradient of one of the values."""
        return bool(self.subgraph.body.graph.find_nodes(op="placeholder")[place].users)

    def attached(self, given: Sequence[Tensor | None]) -> list[Any]:
        """The node's results for these values. One that it doesn't read may be None."""
        recorder, graphs, graph = self._recorder, self._recorder.graphs, self.subgraph.body.graph
        for node, x in zip(graph.find_nodes(op="placeholder"), [*given, *given], strict=False):
            if x is None:
                graph.erase_node(node)
        saved = list(self.subgraph.body.lifted)
        values = [graphs.detached(x) for x in recorder.nodes(list(given)) if x is not None]
        inputs = [graphs.local(x) for x in recorder.nodes(self._inputs)]
        vals = tuple(recorder.fakes.like(x.meta["val"]) for x in values)
        body = self.subgraph.install(BACKWARD, saved)
        arguments = body, self._name, len(values), len(inputs), *values, *inputs, *saved
        with recorder.calling(self._name):
            results = iter(recorder.values(graphs.add(custom_backward, arguments, {}, vals)))
        return [None if x is None else next(results) for x in given]


def as_gradient_of(x: Tensor, gradient: object, name: str) -> Tensor:
    """Eager sums a gradient over the dimensions that its tensor was broadcast along."""
    if not isinstance(gradient, Tensor):
        raise TypeError(f"{name} returns a {type(gradient).__name__} as a tensor's gradient")
    gradient = gradient.real if gradient.is_complex() and not x.is_complex() else gradient
    return gradient.sum_to_size(x.shape).to(x.dtype)


@contextmanager
def _tracing_backward(recorder: Recorder, backward: Backward) -> Iterator[None]:
    """With gradients on, so that the body has derivatives of its own."""
    guide, undecided = recorder.sizes.guide, recorder.refusals.undecided
    state = Untouched(recorder.weights.heap, backward.reaches)
    recorder.sizes.guide = _InBackward(recorder)
    try:
        with (
            recorder.as_if_at(None),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            yield
    except Exception as error:
        cause = recorder.refusals.undecided if undecided is None else None
        reason = "\n".join(str(cause or error).splitlines()[:2])
        raise Untraceable(f"whose backward pass can't be traced: {reason}") from error
    finally:
        recorder.sizes.guide, recorder.refusals.undecided = guide, undecided
        changes = state.restore()
    if changes:
        raise Untraceable(f"whose backward pass changes {short_name(changes[0])}")


class _InBackward(OnePath):
    """A body has one path. A question about the forward pass's sizes is put to that pass."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._guide, self._body = recorder.sizes.guide, recorder.graphs.body

    def decide(self, sym_node: SymNode) -> bool | int | float:
        with self.graphs.inside(self._body):
            if self.graphs.can_name(sym_node.expr):
                return self._guide.answer(sym_node)
        return super().decide(sym_node)

    def assume(self, condition: SymBool, message: str) -> bool:
        with self.graphs.inside(self._body):
            if self.graphs.can_name(condition.node.expr):
                return self._guide.assume(condition, message)
        return super().assume(condition, message)


def _traced_again(recorder: Recorder, body: GraphModule, name: str, *flat: Any) -> list[Tensor]:
    """For a program that holds such a node already."""
    values, inputs, saved = Operands.of(body, name, *flat)
    backward = Backward(name, lambda gradients, results: body(*gradients, *results, *saved))
    return with_backward(recorder, values, inputs, backward) if inputs else list(values)


control_flow.HANDLERS[custom_backward.name()] = _traced_again
