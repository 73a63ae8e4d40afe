"""The tables that `explain()` prints."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params
from torch.fx import GraphModule, Node

from refimpl.decomps.attention import attention
from refimpl.decomps.inner_ops import noted
from refimpl.kernels._dispatch import supports
from refimpl.padded import is_static
from refimpl.planning.symbols import traced_values
from refimpl.runtime.frame import Walk
from refimpl.runtime.platforms import NodeScope
from refimpl.tracing.origin import as_traced, origin_of

_ON_PALLAS = "on a Pallas kernel"


def explain_program(module: GraphModule, walk: Walk, jaxpr: Any, devices: Iterable[Any]) -> str:
    sites = dict.fromkeys(
        (f'"{site.key}"', f"{site.capacity} ({site.source})", origin_of(site.node).source)
        for site in walk.sites
    )
    kernels = dict(_kernels_by_node(jaxpr))
    ways: dict[str, Counter[str]] = {}
    for node in walk.buffers:
        kernel = kernels.get(walk.lowered_as.get(node, node)) or _without_a_kernel(node)
        for way in filter(None, [kernel, *_how_it_runs(node, walk)]):
            ways.setdefault(way, Counter())[origin_of(node).op] += 1
    ops = [
        (way, ", ".join(op if count == 1 else f"{op} x{count}" for op, count in counts.items()))
        for way, counts in ways.items()
    ]
    operands = sum(_bytes(each) for each in jaxpr.in_avals)
    return "\n\n".join(
        [
            f"Device: {named(devices)}",
            _table(("bounds key", "capacity", "source line"), list(sites)) or "No run-time sizes.",
            *filter(None, [_table(("runs", "ops"), ops)]),
            f"Memory: {amount(operands)} of weights and inputs, and about "
            f"{amount(_peak(module, walk))} of intermediates before XLA fuses them.",
        ]
    )


def named(devices: Iterable[Any]) -> str:
    first, *others = ordered = sorted(devices, key=lambda device: device.id)
    count = f"{len(ordered)} x " * bool(others)
    ids = ", ".join(f"{device.platform}:{device.id}" for device in ordered[:8])
    return f"{count}{first.device_kind} ({ids}{', ...' * (len(ordered) > 8)})"


def explain_compiled(programs: Iterable[str], recompiled: Sequence[str]) -> str:
    parts = list(filter(None, programs))
    if len(parts) > 1:
        parts = [f"Trace {number}\n\n{text}" for number, text in enumerate(parts, 1)]
    reasons = [(str(number), why) for number, why in enumerate(recompiled, 2)]
    parts += filter(None, [_table(("compilation", "reason"), reasons)])
    return "\n\n".join(parts) or "Nothing is compiled yet: call the model first."


def _how_it_runs(node: Node, walk: Walk) -> list[str]:
    if node.target is noted:
        return []
    if node in walk.placements:
        return [walk.placements[node]]
    values = [value for each in (node, *node.all_input_nodes) for value in traced_values(each)]
    padded = any(not is_static(size) for value in values for size in getattr(value, "shape", ()))
    return ["at full capacity"] * padded


def _without_a_kernel(node: Node) -> str:
    if node.target is noted:
        return str(node.args[1])
    return "on the attention kernel, as one block" if node.target is attention else ""


def _kernels_by_node(jaxpr: Any, node: Node | None = None) -> Iterator[tuple[Node, str]]:
    """By the node itself, since each branch or loop body has its own names."""
    for equation in jaxpr.eqns:
        scopes = (entry.name for entry in reversed(equation.source_info.name_stack.stack))
        own = next((as_traced(x.node) for x in scopes if isinstance(x, NodeScope)), node)
        if own is not None and (kernel := _kernel_of(equation)):
            yield own, kernel
        for inner in jaxprs_in_params(equation.params):
            yield from _kernels_by_node(inner, own)


def _kernel_of(equation: JaxprEqn) -> str:
    match equation.primitive.name:
        case "pallas_call":
            return _ON_PALLAS
        case "refimpl_attention":
            is_forced = equation.params["settings"].kernels == "pallas"
            return _ON_PALLAS if is_forced else "on the attention kernel, in blocks"
        case "refimpl_grouped_matmul":
            dtype = equation.params["body"].out_avals[0].dtype
            if equation.params["product"].kernels == "xla":
                why = 'kernels="xla"'
                if not supports("grouped_matmul", dtype):
                    why = f"the grouped_matmul kernel takes no {dtype}"
                return f"in a loop over each group's tiles, as {why}"
            return "on the grouped_matmul kernel"
    return ""


def _peak(module: GraphModule, walk: Walk) -> int:
    """The most bytes that are live at once, if each op runs in order and makes its own buffer."""
    live = peak = 0
    sizes = {node: sum(map(_bytes, buffers)) for node, buffers in walk.buffers.items()}
    last_users = {operand: node for node in module.graph.nodes for operand in node.all_input_nodes}
    for node in module.graph.nodes:
        live += sizes.get(node, 0)
        peak = max(peak, live)
        live -= sum(sizes.get(x, 0) for x in node.all_input_nodes if last_users[x] is node)
    inner = [size for node, size in sizes.items() if node.graph is not module.graph]
    return peak + max(inner, default=0)


def _bytes(buffer: Any) -> int:
    is_key = jax.dtypes.issubdtype(buffer.dtype, jax.dtypes.prng_key)
    return 0 if is_key else math.prod(buffer.shape) * buffer.dtype.itemsize


def amount(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (heading, *rows))
    return "\n".join(lines) if rows else ""
