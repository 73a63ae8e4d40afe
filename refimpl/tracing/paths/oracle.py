"""Works out which side the call in hand takes, so that no wrong guess gets compiled."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.fx import Node, map_arg

from refimpl.tracing.recording.graphs import ancestors
from refimpl.tracing.recording.recorder import Recorder


class Oracle:
    """Runs just the nodes that an answer needs, each once. Being functional, they write nothing.

    Its answers only steer the trace: the compiled program checks each of them.
    """

    def __init__(self, recorder: Recorder, inputs: Mapping[Node, Any]) -> None:
        self._recorder = recorder
        self._values = dict(inputs)

    def value(self, node: Node) -> Any:
        """None if there is no telling: inside a `map`, say, or after an op that eager rejects."""
        if node.graph is not self._recorder.graphs.root.graph:
            return None
        if node not in self._values:
            eagerly(self._evaluate, node)
        return self._values.get(node)

    def _evaluate(self, wanted: Node) -> None:
        values, weights, graphs = self._values, self._recorder.weights, self._recorder.graphs
        values |= graphs.literals
        values |= {node: weights.states[name].tensor for name, node in weights.placeholders.items()}
        with torch.no_grad(), torch.random.fork_rng([]):
            try:
                for node in sorted(ancestors([wanted], short_of=values)):
                    values[node] = self._run(node)
            except (RuntimeError, IndexError, ValueError, ArithmeticError):
                return

    def _run(self, node: Node) -> Any:
        if node.op == "get_attr":
            return self._recorder.graphs.root.children[str(node.target)]
        args: Any = map_arg(node.args, self._read)
        assert callable(node.target)
        return node.target(*args, **map_arg(node.kwargs, self._read))

    def _read(self, node: Node) -> Any:
        return as_plain(self._values[node])


def eagerly(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` on a new thread, which has none of the trace's modes and dispatch keys."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def as_plain(value: Any) -> Any:
    """A tensor without its subclass, whose own ops might start a trace inside this one."""
    return value.as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else value
