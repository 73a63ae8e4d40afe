"""The gradients that leave a backward pass on its way: for deferred passes, and as its status."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from refimpl.errors import TraceError, UnsupportedError
from refimpl.frontends import boundary
from refimpl.runtime import backward_status
from refimpl.runtime.checks import Check, located
from refimpl.runtime.derivatives import Tap
from refimpl.runtime.program import all_nodes
from refimpl.tracing.recording.backward_op import custom_backward
from refimpl.tracing.recording.derivative_ops import tap
from refimpl.tracing.recording.edges import Edges
from refimpl.tracing.recording.tape import Deferred, Gradients

# Gives the gradient of the tap with that number, in the shape of that tensor.
Read = Callable[[int, Tensor], Tensor]


class Taps:
    """`tags` are those of the results that are taps, and last perhaps the status carrier's."""

    def __init__(self, module: GraphModule) -> None:
        results: Any = module.graph.output_node().args[0]
        nodes = list(dict.fromkeys(x for x in results if isinstance(x, Node) and x.target is tap))
        self.count, self.tags = len(nodes), list(map(Tap, nodes))
        if any(node.target is custom_backward for node in all_nodes(module)):
            self.tags.append(Tap(None))
        # For each result that is a tap, which one it is, and the results whose gradients reach it.
        self.numbers = {i: nodes.index(x) for i, x in enumerate(results) if x in nodes}
        edges = Edges()
        reached = [
            edges.reached_from([x]) if nodes and isinstance(x, Node) else () for x in results
        ]
        self.fed_by = {
            i: {place for place, each in enumerate(reached) if results[i] in each}
            for i in self.numbers
        }

    def reject(self, what: str) -> None:
        """For what differentiates the program as a whole, and so would leave those passes out."""
        for node in (each.node for each in self.tags if each.node is not None):
            way_out = "Take a plain first gradient, or make that backward pass one path of ops."
            raise UnsupportedError(
                located(node, f"{what} can't pass through {node.args[2]}", way_out)
            )


def reject_failure(encoded: jax.Array, checks: Sequence[Check]) -> None:
    number, *observed = boundary.download(backward_status.decode(encoded)).tolist()
    if number:
        raise checks[number - 1].failure.exception(observed)


class DeferredPasses:
    """Those of one call, in the order in which they run. `outputs` are its tracked results."""

    def __init__(self, taps: Taps, outputs: Sequence[int], run: Callable[..., Gradients]) -> None:
        self._taps, self._outputs, self._run = taps, outputs, run
        self._passes: list[tuple[Deferred, list[int], list[int | None]]] = []

    def __call__(self, deferred: Deferred) -> None:
        """Its tensors are results of the call, which are kept by their places."""
        taps = [x.output_nr for x in deferred.taps]
        inputs = [None if x.grad_fn is None else x.output_nr for x in deferred.inputs]
        plain = deferred._replace(
            taps=[x.detach() for x in deferred.taps], inputs=[x.detach() for x in deferred.inputs]
        )
        self._passes.append((plain, taps, inputs))

    def around(
        self,
        pull: Callable[[Mapping[int, Tensor]], tuple[Gradients, Read]],
        cotangents: Mapping[int, Tensor],
    ) -> Gradients:
        """`pull` gives the call's gradients, and a way to read a tap's."""
        cotangents = dict(cotangents)
        found, read = pull(cotangents)
        for (backward, place, values, inputs), taps, slots in self._passes:
            positions, given = (
                [self._outputs[i] for i in taps],
                {self._outputs[i] for i in cotangents},
            )
            if all(given.isdisjoint(self._taps.fed_by[i]) for i in positions):
                continue
            gradients = [
                read(self._taps.numbers[i], x) for i, x in zip(positions, values, strict=True)
            ]
            try:
                with torch.no_grad():
                    results = self._run(backward.run, gradients, values)
            except TraceError as error:
                raise UnsupportedError(
                    f"a gradient is asked of {backward.name}, whose backward pass can't be traced\n"
                    f"  {place}\n{error}"
                ) from error
            added = {
                slot: backward.fitted(gradient, x)
                for slot, x, gradient in zip(slots, inputs, results, strict=False)
                if slot is not None and gradient is not None
            }
            if added:
                found, read = pull(cotangents := cotangents | added)
        return found


def run_backward(
    run: Callable[..., Gradients], gradients: Sequence[Tensor], values: Sequence[Tensor]
) -> Gradients:
    """What is compiled for each deferred pass."""
    return run([x.clone() for x in gradients], values)
