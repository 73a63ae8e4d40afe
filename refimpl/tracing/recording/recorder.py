"""All that one trace has recorded: its graph, its tensors' memory and its weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from refimpl._torch_compat import DisableTorchFunction, DispatchMode, OpOverload
from refimpl.decomps.registry import Rule
from refimpl.errors import TraceError
from refimpl.tracing.origin import Origin, origin_in, running_source
from refimpl.tracing.recording.aliases import Aliases, Slot
from refimpl.tracing.recording.derivative_ops import tracked
from refimpl.tracing.recording.fakes import Fakes
from refimpl.tracing.recording.graphs import Graphs
from refimpl.tracing.recording.refusals import Refusals
from refimpl.tracing.recording.sizes import Sizes
from refimpl.tracing.recording.tape import Tape
from refimpl.tracing.recording.weights import Weights

_HOST_CALL = "needs a tensor's data"


class Recorder(DispatchMode):
    """As a context, it records the ops that are called inside. `ops.py` says how."""

    def __init__(
        self, table: Mapping[OpOverload, Rule], sizes: Sizes, weights: Weights, grad: bool
    ) -> None:
        super().__init__()
        self.table, self.sizes, self.weights, self.grad = table, sizes, weights, grad
        self.fakes, self.refusals = Fakes(sizes), Refusals()
        self.graphs = Graphs(sizes, self.fakes, self.refusals, self.source)
        self.aliases = Aliases(self.graphs, lambda tensor: weights.lift(tensor, self.graphs))
        self.outermost: FrameType | None = None
        self.called = ""
        self.depth = 0  # Of the decompositions that are running.
        self.reseeded = False
        self.oddly_laid_out: set[Slot] = set()
        # The memory on which eager would count a new version, and so fail an older backward pass.
        self.outdated: set[Slot] = set()
        # The sources and results of calls that copy or not, according to the strides.
        self.reshaped: set[Slot] = set()
        self.read_strides = False
        # The tensors that `from_numpy` and its like have made over memory that isn't torch's.
        self.borrowed: dict[Slot, Tensor] = {}
        # By id, the `requires_grad` that the model has last given an input or a weight.
        self.flags: dict[int, bool] = {}
        self.unfrozen: set[Node] = set()
        # By the id of its stand-in, the tensor that the caller gave.
        self.examples: dict[int, Tensor] = {}
        self.tape = Tape()
        # `custom_op(op, args, kwargs, result)` gives the result its registered backward pass.
        self.custom_op: Callable[..., object] = lambda op, args, kwargs, result: result
        # Whether the graph serves only calls with this one's `requires_grad` flags.
        self.knows_flags = False
        # What the graph has for a part of a sparse matrix: a stand-in, if its sizes vary.
        self.held: Callable[[object], object] = weights.as_weight
        self._source: dict[str, object] | None = None

    @property
    def layouts_show(self) -> bool:
        """Whether inputs with other strides might have given other values."""
        return self.read_strides or not self.reshaped.isdisjoint(self.aliases.written)

    def source(self) -> dict[str, Any]:
        """The metadata of a node made now."""
        if self._source is not None:
            return self._source
        meta = {"nn_module_stack": self.weights.stack(), "torch_fn": (self.called, self.called)}
        return meta | running_source(self.outermost) | self.sizes.guide.notes()

    def origin(self) -> Origin:
        return origin_in(self.source())

    def refusal(self, cause: str, way_out: str) -> TraceError:
        if _HOST_CALL in cause:
            way_out += ' torch.compile(model, backend="refimpl") can break the graph here.'
        return self.refusals.add(f"{cause}\n  {self.origin().source}\n{way_out}")

    @contextmanager
    def calling(self, name: str) -> Iterator[None]:
        """Names the nodes made inside after `name`, unless the user's call is further out."""
        outer = self.called
        self.called = outer or name
        try:
            yield
        finally:
            self.called = outer

    @contextmanager
    def as_if_at(self, source: dict[str, object] | None) -> Iterator[None]:
        """Gives the nodes made inside that metadata, or with None, that of their own lines."""
        outer, self._source = self._source, source
        try:
            yield
        finally:
            self._source = outer

    def attach_hooks(self, is_last: bool = False) -> dict[Node, Node]:
        """For each node that has hooks, the one whose gradient they are given."""
        here = [pair for pair in self.tape.hooks.items() if pair[0].graph is self.graphs.body.graph]
        return {node: attach(is_last) for node, attach in here}

    def nodes(self, values: Any) -> Any:
        """`values`, with the node of its present value for each tensor."""
        with self:
            return map_aggregate(values, lambda x: self._node(x) if isinstance(x, Tensor) else x)

    def _node(self, tensor: Tensor) -> Node:
        node = self.aliases.node(tensor)
        if self.grad and id(tensor) not in self.flags and self._is_new_leaf(tensor):
            node = self.make_leaf(tensor)
        return node if self.flags.get(id(tensor), True) else self.graphs.detached(node)

    def new_leaf(self, node: Node) -> Node:
        node = self.graphs.local(node)
        leaf = self.graphs.add(tracked, (node,), {}, self.fakes.like(node.meta["val"]))
        self.graphs.differentiable.add(leaf)
        return leaf

    def make_leaf(self, tensor: Tensor) -> Node:
        """For one of the model's own, which requires a gradient from now on."""
        leaf = self.aliases.slot(tensor).node = self.new_leaf(self.aliases.node(tensor))
        self.graphs.requiring_grad[leaf], self.flags[id(tensor)] = tensor, True
        return leaf

    def _is_new_leaf(self, tensor: Tensor) -> bool:
        """A factory, `Variable` and `Parameter` set the flag where no mode sees it."""
        with DisableTorchFunction():
            return tensor.requires_grad and not self.aliases.is_given(tensor)

    def values(self, nodes: Any) -> Any:
        """What the model gets for the results of a node."""
        if isinstance(nodes, list):
            return [self.values(node) for node in nodes]
        val = nodes.meta["val"]
        return self.aliases.tensor(nodes) if isinstance(val, Tensor) else val
