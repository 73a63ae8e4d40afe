"""All the paths of a model as one JAX function: find the path that the data takes, then run it.

Finding comes first, with no gradient. Trying a path for its results instead would send a zero
cotangent through ops that ran on the wrong inputs, and zero times their NaN is NaN.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node

from refimpl.errors import TraceError
from refimpl.frontends.lowered import Lowered
from refimpl.padded import GraphValue
from refimpl.runtime.bounds import Bounds
from refimpl.runtime.checks import Check, first_failure, literal
from refimpl.runtime.control_flow import joined
from refimpl.runtime.frame import RowAxes, Walk
from refimpl.runtime.program import JaxProgram, WalkResult, all_nodes
from refimpl.tracing.path_tree import Tree
from refimpl.tracing.paths.decisions import Path, decision_checked_by


class SameStructure:
    """Refuses a path whose outputs can't share a `lax.cond` with those of the first."""

    _first: Path | None = None

    def __call__(self, path: Path) -> None:
        if path.raises is not None:
            return
        first = self._first = self._first or path
        if (ours := _structure(path)) != (theirs := _structure(first)):
            line = next(q.line for q, a in path.answers.items() if first.answers.get(q) != a)
            raise TraceError(
                f"the model returns {theirs[1]} or {ours[1]}, depending on the data at this line\n"
                f"  {line}\nA JAX function has one output structure. Return the same containers, "
                "ranks and dtypes from both sides, or use refimpl.compile."
            )


def _outputs(path: Path) -> list[Any]:
    program = path.capture.program
    results: Any = program.graph.output_node().args[0]
    outputs = results[len(results) - program.call_spec.out_spec.num_leaves :]
    return [x.meta["val"] if isinstance(x, Node) else x for x in outputs]


def _structure(path: Path) -> tuple[object, str]:
    def kind(x: object) -> str:
        if isinstance(x, torch.Tensor):
            return f"a {x.ndim}-d {str(x.dtype).removeprefix('torch.')} tensor"
        is_number = isinstance(x, int | float | torch.SymInt | torch.SymFloat | torch.SymBool)
        return f"a Python {type(x).__name__.removeprefix('Sym').lower()}" if is_number else repr(x)

    spec = path.capture.program.call_spec.out_spec
    kinds = ", ".join(map(kind, _outputs(path)))
    return spec, kinds if spec.is_leaf() else f"a {spec.type.__name__} of ({kinds})"


def _reject_resized_state(path: Path) -> None:
    """Each path would have a buffer of its own, as only those that resize it know its shape."""
    for state in path.capture.state.values():
        own = getattr(state.owner, state.attribute or "", None)
        if isinstance(own, torch.Tensor) and own.shape != state.tensor.shape:
            raise TraceError(
                f"{state.name} gets its shape when its module first runs, and the model branches "
                "on its data. Call the model eagerly until that module has run, and then trace it."
            )


class JoinedPaths(Lowered):
    """Takes the state that any of the paths reads, and returns what any of them writes."""

    def __init__(self, tree: Tree, kernels: str) -> None:
        self._trees = list(tree)
        for each in self._trees:
            _reject_resized_state(each.path)
        self._returning = [each for each in self._trees if each.path.raises is None]
        self._raising = [each for each in self._trees if each.path.raises is not None]
        if not self._returning:
            assert tree.path.raises is not None
            raise tree.path.raises
        super().__init__(self._returning[0].path.capture.program, kernels)
        self._lowered = {each: Lowered(each.path.capture.program, kernels) for each in self._trees}
        self.program.is_random = any(each.program.is_random for each in self._lowered.values())
        self._finders = {each: _up_to_last_decision(self._lowered[each]) for each in self._trees}
        self._unite_operands()

    def run(
        self,
        operands: Sequence[Any],
        key: jax.Array | None,
        bounds: Bounds,
        row_axes: RowAxes = (),
        is_last_on_cpu: bool = False,
    ) -> WalkResult:
        walk = Walk(self.program.options, bounds)

        def run(tree: Tree, program: JaxProgram, operands: Sequence[GraphValue]) -> WalkResult:
            own = [operands[i] for i in self._positions[tree]]
            return program(own, key, bounds, row_axes, is_last_on_cpu)

        def noted(outcome: WalkResult) -> jax.Array:
            """The status, renumbered among the checks of all the paths."""
            offset, status = len(walk.checks), outcome.status
            walk.checks += outcome.walk.checks
            walk.sites += outcome.walk.sites
            walk.buffers |= outcome.walk.buffers
            walk.placements |= outcome.walk.placements
            walk.lowered_as |= outcome.walk.lowered_as
            return status.at[0].add(jnp.where(status[0] == 0, 0, offset))

        def results_of(tree: Tree) -> tuple[list[Any], jax.Array]:
            lowered = self._lowered[tree]
            outcome = run(tree, lowered.program, operands)
            written = [self._positions[tree][position] for position in lowered.mutated]
            state = dict(enumerate(operands)) | dict(zip(written, outcome.results, strict=False))
            outputs = outcome.results[len(written) :]
            varying = [None if fixed else x for x, fixed in zip(outputs, self._fixed, strict=True)]
            return [*(state[position] for position in self.mutated), *varying], noted(outcome)

        def failure_of(tree: Tree) -> jax.Array:
            status = noted(run(tree, self._lowered[tree].program, frozen))
            walk.checks.append(_raised(tree.path))
            return first_failure([status, jnp.zeros_like(status).at[0].set(len(walk.checks))])

        frozen = lax.stop_gradient(list(operands))
        index = self._find(self._trees[0], lambda tree: run(tree, self._finders[tree], frozen))
        # `switch` clamps its index, so a raising path gets some path's results, which then go NaN.
        results, status = joined([partial(results_of, tree) for tree in self._returning], index)
        failures = [partial(failure_of, tree) for tree in self._raising]
        status = lax.switch(index - len(self._returning) + 1, [lambda: status, *failures])
        for place, fixed in enumerate(self._fixed):
            if fixed:
                results[len(self.mutated) + place] = _outputs(self._returning[0].path)[place]
        return WalkResult(results, status, walk)

    def _find(self, tree: Tree, run: Callable[[Tree], WalkResult]) -> jax.Array:
        """The path that the data takes, numbered with the returning ones first."""
        own = jnp.int32([*self._returning, *self._raising].index(tree))
        if not tree.forks:
            return own
        outcome = run(tree)
        decisions = [None, *(decision_checked_by(check.node) for check in outcome.walk.checks)]
        wrong = jnp.asarray([-1 if each is None else each for each in decisions])[outcome.status[0]]
        taken = [
            (wrong == index) & (isinstance(answer, bool) | (outcome.status[1] == answer))
            for index, answer in tree.forks
        ]
        forks = [partial(self._find, fork, run) for fork in tree.forks.values()]
        return lax.switch(jnp.argmax(jnp.asarray([*taken, True])), [*forks, lambda: own])

    def _unite_operands(self) -> None:
        inputs = [(self.specs[i], self.placeholders[i]) for i in self.user_inputs]
        self.specs, self.placeholders, self.stored = [], [], {}
        places: dict[tuple[object, int], int] = {}
        self._positions: dict[Tree, list[int]] = {}
        for tree, lowered in self._lowered.items():
            self._positions[tree] = []
            for spec, node in zip(lowered.specs, lowered.placeholders, strict=True):
                if spec.kind == InputKind.USER_INPUT:
                    continue
                tensor = lowered.stored[spec.target]
                if (spec.target, id(tensor)) not in places:
                    places[spec.target, id(tensor)] = len(self.specs)
                    # Two paths may each give a constant of their own the same name.
                    name = (
                        f"{spec.target}_{len(places)}"
                        if spec.target in self.stored
                        else spec.target
                    )
                    self.specs.append(replace(spec, target=name))
                    self.placeholders.append(node)
                    self.stored[name] = tensor
                self._positions[tree].append(places[spec.target, id(tensor)])
        self.user_inputs = [len(places) + leaf for leaf in range(len(inputs))]
        self.specs += [spec for spec, _ in inputs]
        self.placeholders += [node for _, node in inputs]
        for positions in self._positions.values():
            positions += self.user_inputs
        self.mutated = sorted(
            {
                self._positions[tree][i]
                for tree in self._returning
                for i in self._lowered[tree].mutated
            }
        )
        columns = zip(*(_outputs(tree.path) for tree in self._returning), strict=True)
        self._fixed = [
            all(isinstance(x, int | float | str | None) for x in column) and len(set(column)) == 1
            for column in columns
        ]


def _up_to_last_decision(lowered: Lowered) -> JaxProgram:
    module = lowered.program.module
    nodes = list(module.graph.nodes)

    def decides(node: Node) -> bool:
        bodies = (
            getattr(module, str(x.target)) for x in node.all_input_nodes if x.op == "get_attr"
        )
        inside = [node, *(inner for body in bodies for inner in all_nodes(body))]
        return any(decision_checked_by(each) is not None for each in inside)

    end = max(at for at, node in enumerate(nodes) if node.op == "placeholder" or decides(node))
    graph, copies = Graph(), dict[Node, Node]()
    for node in nodes[: end + 1]:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(())
    shortened = copy(lowered.program)
    shortened.module = GraphModule(module, graph)
    return shortened


def _raised(path: Path) -> Check:
    nodes = all_nodes(path.capture.program.graph_module)
    last = len(path.decisions) - 1
    node = next(node for node in nodes if decision_checked_by(node) == last)
    return Check(node, literal(f"the model raises {type(path.raises).__name__}: {path.raises}"))
