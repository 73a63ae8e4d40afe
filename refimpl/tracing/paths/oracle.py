"""Works out which side the call in hand takes, so that no wrong guess gets compiled."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.fx import Node, map_arg

from refimpl._torch_compat import pytree
from refimpl.tracing.recording.derivative_ops import tracked
from refimpl.tracing.recording.graphs import ancestors
from refimpl.tracing.recording.recorder import Recorder

# Of the large values whose users have all run, it keeps this many bytes for later answers.
_MOST_TO_KEEP = 2**28
_LARGE = 2**20


class Oracle:
    """Runs just the nodes that an answer needs. Being functional, they write nothing.

    Its answers only steer the trace: the compiled program checks each of them.
    """

    def __init__(self, recorder: Recorder, inputs: Mapping[Node, Any]) -> None:
        self._recorder = recorder
        self._inputs, self._values = inputs, dict[Node, Any]()
        self._sources: set[Node] = set()
        self._spent: dict[Node, int] = {}

    def forget(self) -> None:
        """A trace is full of cycles, which would keep the values until a full collection."""
        self._inputs, self._values, self._spent = {}, {}, {}

    def value(self, node: Node) -> Any:
        """None if there is no telling: inside a `map`, say, or after an op that eager rejects."""
        if node.graph is not self._recorder.graphs.root.graph:
            return None
        if node not in self._values:
            eagerly(self._evaluate, node)
        return self._values.get(node)

    def _evaluate(self, wanted: Node) -> None:
        values, weights, graphs = self._values, self._recorder.weights, self._recorder.graphs
        given = {node: weights.states[name].tensor for name, node in weights.placeholders.items()}
        given |= {**self._inputs, **graphs.literals}
        # What ran before the model differentiated by it has no history.
        if not (graphs.sources - self._sources).isdisjoint(values):
            values.clear()
            self._spent.clear()
        self._sources |= graphs.sources
        with torch.set_grad_enabled(bool(graphs.sources)), torch.random.fork_rng([]):
            try:
                needed = ancestors([wanted], short_of=values)
                for node in sorted(needed):
                    value = as_plain(given[node]) if node in given else self._run(node)
                    values[node] = tracked(value) if node in graphs.sources else value
                    needed.remove(node)
                    if not graphs.sources:
                        self._evict(node, needed)
            except (RuntimeError, IndexError, ValueError, ArithmeticError):
                return

    def _evict(self, node: Node, needed: set[Node]) -> None:
        """Or it would hold every activation of the model at once."""
        values, spent = self._values, self._spent
        for operand in node.all_input_nodes:
            size = sum(x.nbytes for x in pytree.tree_leaves(values[operand]) if torch.is_tensor(x))
            if size >= _LARGE and operand.op != "placeholder":
                spent[operand] = size
        for oldest in [x for x in spent if needed.isdisjoint(x.users)]:
            if sum(spent.values()) > _MOST_TO_KEEP:
                del spent[oldest], values[oldest]

    def _run(self, node: Node) -> object:
        if node.op == "get_attr":
            return self._recorder.graphs.root.children[str(node.target)]
        args: Any = map_arg(node.args, self._values.get)
        assert callable(node.target)
        return node.target(*args, **map_arg(node.kwargs, self._values.get))


def eagerly(function: Callable[..., object], *args: object) -> Any:
    """Calls `function` on a new thread, which has none of the trace's modes and dispatch keys."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def as_plain(value: object) -> object:
    """A tensor without its subclass, whose own ops might start a trace inside this one."""
    return value.as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else value
