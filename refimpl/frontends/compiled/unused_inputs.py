"""Takes out of a program the inputs that it never uses, so that they can't cause a compilation."""

from collections.abc import Container

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind


def drop_unused_inputs(program: ExportedProgram, counters: Container[str]) -> list[int]:
    """Returns the positions of those that stay. A parameter always does."""
    graph, signature = program.graph, program.graph_signature
    written = {(x.kind is OutputKind.USER_INPUT_MUTATION, x.target) for x in signature.output_specs}
    kept = []
    pairs = zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    for position, (node, spec) in enumerate(pairs):
        if node.name in counters and not any(number.users for number in node.users):
            for number in list(node.users):
                graph.erase_node(number)
        is_written = (spec.target is None, spec.target or node.name) in written
        if node.users or is_written or spec.kind is InputKind.PARAMETER:
            kept.append(position)
        else:
            graph.erase_node(node)
    signature.input_specs[:] = [signature.input_specs[position] for position in kept]
    return kept
