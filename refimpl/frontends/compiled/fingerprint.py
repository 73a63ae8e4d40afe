"""Tells when two traces gave the same program, whatever they named its nodes and its sizes."""

import hashlib
import re
from collections.abc import Iterator
from inspect import isroutine

import torch
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from refimpl.planning.symbols import SYMBOLIC, expr_of, symbols_of, traced_values
from refimpl.runtime.program import all_nodes

_SYMBOL = re.compile(r"\b(?:zuf|zf|u|s)\d+\b")


def fingerprint(program: ExportedProgram) -> str:
    """Of all that an executable takes from its program: it is given the tensors by each call."""
    nodes = list(all_nodes(program.graph_module))
    places = {node: f"%{place}" for place, node in enumerate(nodes)}
    names: dict[str, str] = {}

    def renamed(text: str) -> str:
        return _SYMBOL.sub(lambda symbol: names.setdefault(symbol[0], f"#{len(names)}"), text)

    def lines() -> Iterator[object]:
        yield [name for name, _ in program.graph_module.named_modules()]
        for node in nodes:
            notes = [x for x in node.meta.items() if x[0] not in ("val", "unbacked_bindings")]
            yield node.op, _target(node), map_arg((node.args, node.kwargs), places.get), notes
            yield renamed(str(list(_layouts(node))))
        used = {symbol for node in nodes for symbol in symbols_of(node)}
        ranges = [x for x in program.range_constraints.items() if x[0].free_symbols <= used]
        yield sorted(renamed(str(each)) for each in ranges)
        signature = program.graph_signature
        yield [(x.kind, x.target) for x in (*signature.input_specs, *signature.output_specs)]

    return hashlib.sha256("\n".join(map(repr, lines())).encode()).hexdigest()


def _target(node: Node) -> str:
    """A function prints with its address, which is another in each process."""
    target = node.target
    return f"{target.__module__}.{target.__qualname__}" if isroutine(target) else str(target)


def _layouts(node: Node) -> Iterator[object]:
    for x in traced_values(node):
        if isinstance(x, torch.Tensor):
            yield x.dtype, x.device, [n if type(n) is int else expr_of(n) for n in x.shape]
            yield x.stride() if node.op == "placeholder" else None
        else:
            yield expr_of(x) if isinstance(x, SYMBOLIC) else x
