"""`cond`, `while_loop`, `map` and the scans: each body is recorded as a graph of its own.

A body is plain Python that runs once. What it reaches through a closure becomes an extra operand.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import SymBool, SymInt, Tensor
from torch.fx import GraphModule, Node

from refimpl._torch_compat import (
    Args,
    HigherOrderOperator,
    Kwargs,
    pytree,
)
from refimpl.decomps.checks import check, known
from refimpl.tracing.recording.aliases import Slot
from refimpl.tracing.recording.carries import CarriedSizes, check_kind
from refimpl.tracing.recording.fakes import FakeValue
from refimpl.tracing.recording.graphs import Body, carries_gradient, finish
from refimpl.tracing.recording.recorder import Recorder

higher_order = torch.ops.higher_order


def record(recorder: Recorder, op: HigherOrderOperator, args: Args, kwargs: Kwargs) -> object:
    if op.name() not in HANDLERS:
        raise recorder.refusal(
            f"the higher-order op {op.name()} can't be traced",
            "Use plain torch ops, or cond, while_loop, map, scan or associative_scan.",
        )
    # A body that does write to an operand is refused where it does.
    kwargs = {name: value for name, value in kwargs.items() if name != "mutated_arg_indices"}
    return HANDLERS[op.name()](recorder, *args, **kwargs)


class Subgraph:
    """Records `function(*inputs, *closed_over)`. Only the layout of the `inputs` is used."""

    def __init__(
        self,
        recorder: Recorder,
        function: Callable[..., object],
        inputs: Sequence[object],
        closed_over: Sequence[Any],
        carried: int = 0,
    ) -> None:
        self._recorder, graphs = recorder, recorder.graphs
        self.body = Body(graphs.body)
        with graphs.inside(self.body), recorder.sizes.forgetting():
            arguments = [self._input(like) for like in inputs]
            self.results, self.spec = pytree.tree_flatten(function(*arguments, *closed_over))
            if len(self.results) < carried:
                raise RuntimeError(f"a loop carries {carried} values, but its body returns fewer")
            for before, after in zip(arguments[:carried], self.results, strict=False):
                _check_carry(before, after)
            nodes: list[Any] = []
            for result in self.results:
                nodes.append(self._output(result, nodes))
            self.body.graph.output(tuple(nodes))
            recorder.attach_hooks(is_last=True)
        finish(self.body.graph)

    def _input(self, like: object) -> object:
        recorder = self._recorder
        val = _fresh(recorder, like)
        node = self.body.placeholder("arg", val)
        recorder.sizes.pending_fresh_unbacked_symbols.clear()
        recorder.graphs.introduce(node)
        if not isinstance(val, Tensor):
            return val
        if carries_gradient(val):
            recorder.graphs.differentiable.add(node)
        return recorder.aliases.assign(val, Slot(node, None))

    def _output(self, result: object, earlier: list[object]) -> object:
        """torch wants results that share no memory, and the same strides from every body."""
        if isinstance(result, Tensor):
            slot = self._recorder.aliases.slot(result)
            shared = slot.root.body is not self.body or slot.base or slot.node in earlier
            result = result.clone() if shared else result
            result = self._recorder.aliases.node(result.contiguous())
        return self._recorder.graphs.operand(result)

    def install(self, name: str, operands: list[Node]) -> Node:
        """Adds this body to the outer graph, taking `operands` after its inputs."""
        graphs, body = self._recorder.graphs, self.body
        with graphs.inside(body):
            placeholders = [graphs.local(operand) for operand in operands]
        for placeholder in placeholders:
            last = max(body.graph.find_nodes(op="placeholder"))
            if last is not placeholder:
                last.append(placeholder)
        name = f"{name}_graph_{len(graphs.body.children)}"
        graphs.body.children[name] = GraphModule(body.children, body.graph)
        return graphs.body.graph.get_attr(name)


def _install(**subgraphs: Subgraph) -> tuple[list[Node], tuple[Node, ...]]:
    operands = list(dict.fromkeys(n for each in subgraphs.values() for n in each.body.lifted))
    return [each.install(name, operands) for name, each in subgraphs.items()], tuple(operands)


def _fresh(recorder: Recorder, like: object, shape: Sequence[int | SymInt] | None = None) -> Any:
    if not isinstance(like, Tensor):
        return None if like is None else recorder.sizes.create_unbacked_symint()
    shape = like.shape if shape is None else shape
    return recorder.fakes.run(torch.empty, shape, dtype=like.dtype, device=like.device)


def _check_carry(before: Any, after: Any) -> None:
    check_kind(before, after)
    if isinstance(before, Tensor):
        message = f"a scan's carry must keep its shape {[*before.shape]}"
        for old, new in zip(before.shape, after.shape, strict=True):
            check(old == new, message)


def _results(
    recorder: Recorder, op: Any, args: Args, vals: Sequence[FakeValue], spec: pytree.TreeSpec
) -> object:
    with recorder.calling(op.name()):
        results = recorder.values(recorder.graphs.add(op, recorder.nodes(args), {}, tuple(vals)))
    return pytree.tree_unflatten(results, spec)


def _is_visible(recorder: Recorder, size: int | SymInt) -> bool:
    return not isinstance(size, SymInt) or recorder.graphs.can_name(size.node.expr)


def cond(
    recorder: Recorder,
    pred: Tensor | bool | SymBool,
    if_true: Callable[..., object],
    if_false: Callable[..., object],
    operands: Any,
) -> object:
    if isinstance(pred, bool | int):
        return (if_true if pred else if_false)(*operands)
    true, false = (Subgraph(recorder, branch, (), operands) for branch in (if_true, if_false))
    if true.spec != false.spec:
        raise recorder.refusal(
            "the branches of cond return different structures", "Return the same from both."
        )
    vals = [_either(recorder, *pair) for pair in zip(true.results, false.results, strict=True)]
    bodies, lifted = _install(true=true, false=false)
    return _results(recorder, higher_order.cond, (pred, *bodies, lifted), vals, true.spec)


def switch(
    recorder: Recorder, index: object, branches: Sequence[Callable[..., object]], operands: Any
) -> object:
    """A chain of `cond`s. torch has clamped the index already."""

    def from_branch(number: int) -> object:
        if number == len(branches) - 1:
            return branches[number](*operands)
        this = partial(branches[number], *operands)
        return cond(recorder, index == number, this, partial(from_branch, number + 1), ())

    return from_branch(0)


def _either(recorder: Recorder, a: object, b: object) -> Any:
    """A value that stands for both `a` and `b`, with a new size wherever they may differ."""
    if isinstance(a, Tensor) and isinstance(b, Tensor) and (a.ndim, a.dtype) == (b.ndim, b.dtype):
        shape = [_either(recorder, *sizes) for sizes in zip(a.shape, b.shape, strict=True)]
        return _fresh(recorder, a, shape)
    if a is None and b is None:
        return None
    if not (isinstance(a, int | SymInt) and isinstance(b, int | SymInt)):
        raise recorder.refusal(
            "the branches of cond return values of different types, ranks or dtypes",
            "Return tensors of one rank and dtype from both.",
        )
    if known(a == b) and _is_visible(recorder, a):
        return a
    return recorder.sizes.either(a, b)


def while_loop(
    recorder: Recorder,
    goes_on: Callable[..., object],
    step: Callable[..., object],
    carry: Any,
    extra: Any,
) -> object:
    carry = tuple(x.contiguous() if isinstance(x, Tensor) else x for x in carry)
    sizes = CarriedSizes(carry)

    def at_any_step() -> list[Any]:
        shapes = sizes.shapes(recorder.sizes)
        return [_fresh(recorder, *pair) for pair in zip(carry, shapes, strict=True)]

    def noted_step(*operands: object) -> object:
        results = step(*operands)
        sizes.note_step(operands[: len(carry)], pytree.tree_leaves(results))
        return results

    while not sizes.is_settled:
        body = Subgraph(recorder, noted_step, at_any_step(), extra)
    test = Subgraph(recorder, goes_on, at_any_step(), extra)
    # The test returns its one value bare.
    output = test.body.graph.output_node()
    output.args = (output.args[0][0],)  # type: ignore[index]
    bodies, lifted = _install(while_loop_cond=test, while_loop_body=body)
    vals = at_any_step()
    return _results(recorder, higher_order.while_loop, (*bodies, carry, lifted), vals, body.spec)


def _rows(recorder: Recorder, xs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """`xs` laid out as the body expects, and a stand-in for one row of each."""
    for x in xs:
        check(x.shape[0] == xs[0].shape[0], "the inputs of a loop must have one length")
    return [x.contiguous() for x in xs], [_fresh(recorder, x, x.shape[1:]) for x in xs]


def _stacked(recorder: Recorder, rows: Sequence[Any], count: int | SymInt) -> list[Tensor]:
    for row in rows:
        if not isinstance(row, Tensor) or not all(_is_visible(recorder, n) for n in row.shape):
            raise recorder.refusal(
                "each step of a loop must return tensors of one shape, to be stacked",
                "Reduce or pad the selection inside the body.",
            )
    return [_fresh(recorder, row, (count, *row.shape)) for row in rows]


def map_rows(recorder: Recorder, step: Callable[..., object], xs: Any, extra: Any) -> object:
    xs, rows = _rows(recorder, xs)
    body = Subgraph(recorder, step, rows, extra)
    vals = _stacked(recorder, body.results, xs[0].shape[0])
    bodies, lifted = _install(body=body)
    return _results(recorder, higher_order.map_impl, (*bodies, xs, list(lifted)), vals, body.spec)


def scan(
    recorder: Recorder, step: Callable[..., object], init: Any, xs: Any, additional_inputs: Any
) -> Any:
    init, (xs, rows) = [x.contiguous() for x in init], _rows(recorder, xs)
    body = Subgraph(recorder, step, [*init, *rows], additional_inputs, carried=len(init))
    vals = [_fresh(recorder, x) for x in init]
    vals += _stacked(recorder, body.results[len(init) :], xs[0].shape[0])
    bodies, lifted = _install(scan_combine=body)
    return _results(recorder, higher_order.scan, (*bodies, init, xs, lifted), vals, body.spec)


def associative_scan(
    recorder: Recorder, combine: Callable[..., object], xs: Any, additional_inputs: Any
) -> object:
    xs, rows = _rows(recorder, xs)
    body = Subgraph(recorder, combine, rows * 2, additional_inputs, carried=len(xs))
    if len({x.ndim for x in xs}) > 1 or not all(map(_is_pointwise, body.body.graph.nodes)):
        return _scan_in_order(recorder, combine, xs, additional_inputs)
    bodies, lifted = _install(scan_combine=body)
    vals = [_fresh(recorder, x) for x in xs]
    return _results(recorder, higher_order.associative_scan, (*bodies, xs, lifted), vals, body.spec)


def _is_pointwise(node: Node) -> bool:
    """torch runs the body of an `associative_scan` node on many rows at once, as it stands."""
    tags = getattr(node.target, "tags", ())
    return node.op != "call_function" or torch.Tag.pointwise in tags


def _scan_in_order(
    recorder: Recorder, combine: Callable[..., object], xs: Any, extra: Any
) -> object:
    def step(*carried: Tensor) -> list[Tensor]:
        *totals, is_first = carried[: len(xs) + 1]
        rows = carried[len(xs) + 1 :]
        combined = pytree.tree_leaves(combine(*totals, *rows, *extra))
        totals = [torch.where(is_first, *pair) for pair in zip(rows, combined, strict=True)]
        return [*totals, torch.zeros_like(is_first), *totals]

    init = [*(x[0].clone() for x in xs), xs[0].new_ones((), dtype=torch.bool)]
    return scan(recorder, step, init, xs, ())[len(init) :]


def generic_associative_scan(
    original: Callable[..., object], combine: Any, xs: object, additional_inputs: object
) -> object:
    """Stands in for torch's recursion on the length, which would have to know that length."""
    one_row = inspect.getclosurevars(combine.keywords["combine_fn"]).nonlocals["func"]  # Unvmapped.
    combine = partial(combine, combine_fn=one_row)
    return pytree.tree_leaves(higher_order.associative_scan(combine, xs, additional_inputs))


def _with_grad(
    recorder: Recorder, enabled: bool, body: Callable[..., object], *args: object
) -> object:
    with torch.set_grad_enabled(enabled):
        return body(*args)


def _with_autocast(
    recorder: Recorder,
    device: str,
    dtype: torch.dtype | None,
    enabled: bool,
    cache: object,
    body: Callable[..., object],
    *args: object,
) -> object:
    with torch.autocast(device, dtype, enabled, cache_enabled=False):
        return body(*args)


HANDLERS: dict[str, Callable[..., object]] = {
    "associative_scan": associative_scan,
    "cond": cond,
    "map_impl": map_rows,
    "scan": scan,
    "switch": switch,
    "while_loop": while_loop,
    "wrap_with_autocast": _with_autocast,
    "wrap_with_set_grad_enabled": _with_grad,
}
