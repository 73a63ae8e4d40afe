"""Traces a backward pass that is written in Python, as the body of a `custom_backward` node."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import SymBool, Tensor
from torch.fx import GraphModule, map_arg
from torch.fx.experimental.sym_node import SymNode

from refimpl.tracing.autograd.deferring import deferred
from refimpl.tracing.autograd.effects import Untouched
from refimpl.tracing.recording import control_flow
from refimpl.tracing.recording.backward_op import BACKWARD, BackwardOperands, custom_backward
from refimpl.tracing.recording.control_flow import Subgraph
from refimpl.tracing.recording.one_path import OnePath, equals
from refimpl.tracing.recording.opaque import marked
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.recording.tape import Answers, Backward, Traced
from refimpl.tracing.side_effects.changes import short_name
from refimpl.tracing.state.holders import MISSING


class Untraceable(Exception):
    """Says why, as the end of a sentence about the backward pass."""

    only_observes = False


def with_backward(
    recorder: Recorder, values: Sequence[Tensor], inputs: Sequence[Tensor], backward: Backward
) -> list[Tensor]:
    """`values`, whose gradients go to `inputs` by `backward`."""
    try:
        body = BackwardBody(recorder, values, inputs, backward)
    except Untraceable as error:
        return deferred(recorder, values, inputs, backward, str(error), error.only_observes)
    outline, results = body.outline(), body.attached(values)
    now = [list(map(recorder.aliases.tensor, recorder.nodes(list(x)))) for x in (values, inputs)]
    node = recorder.nodes(results[0]).args[0]
    recorder.tape.traced[node] = Traced(backward, now[0], now[1], outline, body.answers)
    return results


class BackwardBody:
    """It takes only their shapes from `values`."""

    def __init__(
        self,
        recorder: Recorder,
        values: Sequence[Tensor],
        inputs: Sequence[Tensor],
        backward: Backward,
        answers: Answers | None = None,
    ) -> None:
        self.answers = {} if answers is None else answers
        self._recorder, self._name = recorder, backward.name
        self._inputs: list[Tensor] = []
        self.only_observes = False

        def run(*given: Tensor) -> list[Tensor]:
            recorder.graphs.body.hoisted = {}
            # Eager's are its own to write to.
            gradients = [x.clone() for x in given[: len(values)]]
            before = recorder.nodes(gradients)
            found = backward.run(gradients, given[len(values) :])
            self.only_observes = all(
                x is value and gradient is own and recorder.nodes(own) is node
                for x, value, gradient, own, node in zip(
                    inputs, values, found, gradients, before, strict=False
                )
            )
            if backward.is_once_differentiable:
                what = f"the gradient of {backward.name}, which is once_differentiable"
                what += "\n\nTake that decorator off, if its backward pass has a derivative."
                found = marked(recorder, list(found), gradients, what)
            pairs = [pair for pair in zip(inputs, found, strict=True) if pair[1] is not None]
            self._inputs = [x for x, _ in pairs]
            return [backward.fitted(gradient, x) for x, gradient in pairs]

        try:
            with _tracing_backward(recorder, backward, self.answers):
                self.subgraph = Subgraph(recorder, run, [*values, *values], ())
        except Untraceable as error:
            error.only_observes = self.only_observes
            raise

    def outline(self) -> object:
        """Equal for two traces of one backward pass, if they found the same state."""
        body = self.subgraph.body
        places = {node: place for place, node in enumerate(body.graph.nodes)}
        steps = [
            (node.op == "call_function" and node.target, repr(map_arg(node.args, places.get)))
            for node in places
        ]
        # Each trace makes its own literals, and spells its numbers anew.
        graphs = self._recorder.graphs
        read = [
            x for x in body.lifted if torch.is_tensor(x.meta["val"]) and x not in graphs.literals
        ]
        return steps, read, len(self._inputs)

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


@contextmanager
def _tracing_backward(recorder: Recorder, backward: Backward, answers: Answers) -> Iterator[None]:
    """With gradients on, so that the body has derivatives of its own."""
    guide, undecided = recorder.sizes.guide, recorder.refusals.undecided
    state, known = Untouched(recorder.weights.heap, [backward.run]), set(answers)
    recorder.sizes.guide = _InBackward(recorder, answers)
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
        reason = "\n".join(filter(None, str(cause or error).splitlines()[:2]))
        raise Untraceable(f"whose backward pass can't be traced: {reason}") from error
    finally:
        recorder.sizes.guide, recorder.refusals.undecided = guide, undecided
        changes = state.restore()
        for expr in [
            x for x in answers if x not in known and all(s.is_integer for s in x.free_symbols)
        ]:
            recorder.sizes.learn(equals(expr, answers[expr]), "a backward pass asked")
    if changes:
        lists = (
            x.reading.of for x in changes if x.old is MISSING and type(x.reading.of.value) is list
        )
        recorder.tape.logs.update(x.name for x in lists if recorder.weights.heap.find(x.value) is x)
        raise Untraceable(f"whose backward pass changes {short_name(changes[0])}")


class _InBackward(OnePath):
    """A body has one path. A question about the forward pass's values is put to that pass.

    Its `answers` hold beyond the body.
    """

    def __init__(self, recorder: Recorder, answers: Answers) -> None:
        super().__init__(recorder)
        self._guide, self._body = recorder.sizes.guide, recorder.graphs.body
        self._earlier = set(recorder.sizes.var_to_range)
        self._answers = answers

    def decide(self, sym_node: SymNode) -> bool | int | float:
        if not self._is_for_forward(sym_node):
            return super().decide(sym_node)
        return self._noted(sym_node, lambda: self._guide.answer(sym_node))

    def assume(self, condition: SymBool, message: str) -> bool:
        is_open = self.sizes.static_value(condition.node.expr) is None
        if not (is_open and self._is_for_forward(condition.node)):
            return super().assume(condition, message)
        return self._noted(condition.node, lambda: self._guide.assume(condition, message))

    def _is_for_forward(self, sym_node: SymNode) -> bool:
        """Where the backward pass can be deferred, its many ways needn't be the model's paths."""
        with self.graphs.inside(self._body):
            if not self.graphs.can_name(sym_node.expr):
                return False
        is_cheap = sym_node.pytype is bool and sym_node.expr.free_symbols <= self._earlier
        is_worth = is_cheap or not self.recorder.knows_flags
        return sym_node.hint is not None or (is_worth and self._guide.serves_backward())

    def _noted(self, sym_node: SymNode, ask: Callable[[], object]) -> Any:
        if (expr := sym_node.expr) not in self._answers:
            with self.graphs.inside(self._body):
                self._answers[expr] = ask()
        return self._answers[expr]


def _traced_again(recorder: Recorder, body: GraphModule, name: str, *flat: Any) -> list[Tensor]:
    """For a program that holds such a node already."""
    values, inputs, saved = BackwardOperands.of(body, name, *flat)
    backward = Backward(name, lambda gradients, results: body(*gradients, *results, *saved))
    return with_backward(recorder, values, inputs, backward) if inputs else list(values)


control_flow.HANDLERS[custom_backward.name()] = _traced_again
