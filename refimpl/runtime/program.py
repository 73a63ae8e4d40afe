"""A traced graph as a JAX function of its placeholders."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import torch
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from refimpl._torch_compat import OpOverload
from refimpl.decomps.registry import Rule
from refimpl.decomps.table import with_backward_ops
from refimpl.errors import UnsupportedError
from refimpl.lowerings.call import Options
from refimpl.lowerings.registry import LOWERINGS, bind_names
from refimpl.padded import Extent, GraphValue, Padded, is_static, same_size
from refimpl.planning import plan
from refimpl.planning.nodes import is_random
from refimpl.planning.symbols import expr_of
from refimpl.runtime import (  # noqa: F401 (registers the graph ops)
    backward_status,
    control_flow,
    gradient_ops,
    narrowing,
    plan_ops,
    scalars,
)
from refimpl.runtime.bounds import Bounds
from refimpl.runtime.checkpoints import with_checkpoints
from refimpl.runtime.checks import Check
from refimpl.runtime.derivatives import Tap, mark
from refimpl.runtime.expressions import Interval
from refimpl.runtime.frame import GRAPH_OPS, Frame, RowAxes, Walk
from refimpl.runtime.jaxprs import through_jaxpr
from refimpl.runtime.layer_loops import with_layers_in_loops
from refimpl.runtime.platforms import with_refusals
from refimpl.runtime.repeated_layers import SharingLayers
from refimpl.runtime.survey import SurveyFrame
from refimpl.tracing.origin import origin_of
from refimpl.tracing.recording.backward_op import BACKWARD

_Walked = tuple[list[GraphValue], jax.Array]


def lowering_table() -> dict[OpOverload, Rule]:
    """The decompositions to trace with: everything but the ops that have a lowering."""
    bind_names()
    return with_backward_ops(keep=list(LOWERINGS))


def all_nodes(module: GraphModule) -> Iterator[Node]:
    for inner in module.modules():
        if isinstance(inner, GraphModule):
            yield from inner.graph.nodes


def planned(frame: Frame, module: GraphModule, operands: Sequence[GraphValue]) -> Graph:
    return plan(
        module.graph,
        lambda graph: SurveyFrame.of(frame, module, graph, operands),
        frame.walk.shards,
    )


@dataclass
class WalkResult:
    """The results, whatever their padding holds; the status; and what the walk found out."""

    results: list[GraphValue]
    status: jax.Array
    walk: Walk


class JaxProgram:
    def __init__(self, exported: ExportedProgram, options: Options) -> None:
        self.module = module = exported.graph_module
        bind_names()  # The model may have imported a library while it was traced.
        _reject_missing_ops(module)
        self.options = options
        # As in torch.export, a least size of 2 or less lets 0 and 1 through as well.
        self._ranges = {
            expr: (int(limits.lower) if limits.lower > 2 else 0, int(min(limits.upper, 2**31 - 1)))
            for expr, limits in exported.range_constraints.items()
            if limits.is_int
        }
        self.is_random = any(map(is_random, all_nodes(module)))

    def __call__(
        self,
        operands: Sequence[GraphValue],
        key: jax.Array | None,
        bounds: Bounds,
        row_axes: RowAxes = (),
        is_last_on_cpu: bool = False,
    ) -> WalkResult:
        """With `is_last_on_cpu`, the program will run on a CPU, and won't be differentiated."""
        frame = Frame(Walk(self.options, bounds, planned, row_axes, SharingLayers()), key)

        def walk() -> _Walked:
            frame.walk.status_carrier = mark(backward_status.carrier(), Tap(None))
            self._check_inputs(frame, operands)
            return frame.run_whole(self.module, operands)

        results, status = _suited_to_hardware(walk, is_last_on_cpu)
        return WalkResult(results, status, frame.walk)

    def _check_inputs(self, frame: Frame, operands: Sequence[GraphValue]) -> None:
        """Binds the dynamic dimensions, and checks what tracing took as given of each input."""
        for node, operand in zip(
            self.module.graph.find_nodes(op="placeholder"), operands, strict=True
        ):
            traced = node.meta.get("val")

            def require(
                ok: jax.Array | bool, what: str, *observed: Extent, node: Node = node
            ) -> None:
                way_out = "Pass inputs like the traced ones, or allow for these in dynamic_shapes."
                frame.checks.add(ok, Check(node, what, way_out), *observed)

            if isinstance(traced, int | float) and isinstance(operand, jax.Array):
                require(operand == traced, f"it was traced as the constant {traced}")
            if not isinstance(operand, Padded):
                continue
            for size, actual, capacity in zip(
                traced.shape, operand.sizes, operand.shape, strict=True
            ):
                expr = expr_of(size)
                if not is_static(actual):
                    what = "a live extent of {0} doesn't fit a buffer of {1}"
                    require((actual >= 0) & (actual <= capacity), what, actual, capacity)
                if not frame.sizes.knows(expr):
                    # The clip changes only a size that has failed, and shows narrowing its range.
                    known = actual if is_static(actual) else jnp.clip(actual, 0, capacity)
                    frame.sizes.bind(expr, known, Interval(0, capacity))
                    if expr in self._ranges:
                        low, high = self._ranges[expr]
                        what = f"its size is {{0}}, outside the declared range of {low} to {high}"
                        require((actual >= low) & (actual <= high), what, actual)
                else:
                    expected = frame.sizes.value(expr)
                    if not same_size(actual, expected):
                        require(
                            actual == expected, "its size is {0}, and must be {1}", actual, expected
                        )
                if (spare := frame.walk.bounds.spare.get(expr)) is not None:
                    frame.sizes.limit(expr, Interval(0, capacity - spare))


def _suited_to_hardware(function: Callable[[], _Walked], is_last_on_cpu: bool) -> _Walked:
    """`function()`, by way of a jaxpr that is narrowed, and refuses what a platform can't run."""

    def evaluate(traced: ClosedJaxpr) -> list[jax.Array]:
        live, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
        live = with_checkpoints(live)
        live = with_refusals(with_layers_in_loops(live) if is_last_on_cpu else live)
        return narrowing.evaluate(ClosedJaxpr(live, traced.consts))

    return through_jaxpr(function, evaluate)


def _reject_missing_ops(module: GraphModule) -> None:
    known = {*LOWERINGS, *GRAPH_OPS, *scalars.SCALAR_OPS, *scalars.SIZE_READERS}
    known |= {torch.ops.aten._assert_scalar.default, operator.getitem}
    missing: dict[str, dict[str, None]] = {}
    # A backward pass is refused only once a gradient is asked for.
    forward = (x for name, x in module.named_modules() if BACKWARD not in name)
    for node in (
        node for each in forward if isinstance(each, GraphModule) for node in each.graph.nodes
    ):
        if node.op == "call_function" and node.target not in known:
            origin = origin_of(node)
            missing.setdefault(str(node.target), {})[f"  {origin.source}"] = None
    if missing:
        listing = "\n".join(f"{op}\n" + "\n".join(list(lines)[:3]) for op, lines in missing.items())
        raise UnsupportedError(
            f"{len(missing)} op{'s have' if len(missing) > 1 else ' has'} no lowering:\n{listing}\n"
            "Write each in other torch ops with @refimpl.transcribes, "
            "or in JAX with @refimpl.lowers."
        )
