"""Graph to graph: makes cost follow the live data, with masks, live-tile loops and size buckets."""

import textwrap
from collections.abc import Callable

from torch.fx import Graph

from refimpl.planning.attention_masks import has_long_mask, pass_formulas
from refimpl.planning.backward_passes import detach_totals
from refimpl.planning.machines import is_enabled
from refimpl.planning.masks import apply_masks
from refimpl.planning.nodes import copy_of
from refimpl.planning.placing import place_regions
from refimpl.planning.selections import Selections
from refimpl.planning.shards import split_loops
from refimpl.planning.survey import Survey
from refimpl.planning.symbols import run_time_sizes


def plan(graph: Graph, surveyed: Callable[[Graph], Survey], shards: int = 1) -> Graph:
    """A graph that gives the same results and makes the same checks. `graph` is left as it is."""
    follows_sizes = is_enabled() and any(map(run_time_sizes, graph.nodes))
    if not (follows_sizes or any(map(has_long_mask, graph.nodes))):
        return graph
    planned = copy_of(graph)
    pass_formulas(planned)
    if not follows_sizes:
        return planned
    detach_totals(planned)
    selections = Selections(planned)
    survey = surveyed(planned)
    apply_masks(planned, selections, survey)
    place_regions(planned, selections, survey)
    if shards > 1:
        split_loops(planned, shards)
    return planned


def printed(graph: Graph) -> str:
    lines = []
    for node in graph.nodes:
        lines.append(node.format_node() or "")
        if node.target == "loop":
            lines.append(textwrap.indent(printed(node.args[0].body), "    "))
    return "\n".join(lines)
