"""`torch.autograd.grad` and `backward()` inside a model, each as one `derivatives` node."""

from collections.abc import Sequence
from operator import or_
from typing import Any

import torch
from torch import SymBool, Tensor
from torch.fx import Node

from refimpl._torch_compat import gradient_hooks_of
from refimpl.decomps.checks import check
from refimpl.tracing.autograd.outdated import defer_outdated
from refimpl.tracing.calls import leaves
from refimpl.tracing.calls.gradients import is_trained, leaf_node
from refimpl.tracing.recording.derivative_ops import derivatives, tap
from refimpl.tracing.recording.edges import read_when_skipped
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.recording.tape import Deferred

Truth = bool | SymBool
Tensors = Tensor | Sequence[Tensor]


def grad(
    recorder: Recorder,
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Tensor | None, ...]:
    recorder.sizes.guide.before_differentiating()
    batch, inputs = int(is_grads_batched), _listed(inputs)
    outputs, vectors = _with_vectors(recorder, outputs, grad_outputs, batch)
    results: list[Tensor | None] = []
    for place, (x, (found, reached)) in enumerate(
        zip(inputs, _pull(recorder, outputs, vectors, inputs, batch, create_graph), strict=True)
    ):
        if not (materialize_grads or reached or allow_unused):
            raise RuntimeError(
                f"the differentiated tensor at index {place} is not used in the graph. "
                "Set allow_unused=True if that is meant."
            )
        results.append(_hooked(recorder, x, found) if materialize_grads or reached else None)
    return tuple(results)


def backward(
    recorder: Recorder,
    tensors: Tensors,
    grad_tensors: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    recorder.sizes.guide.before_differentiating()
    graphs = recorder.graphs
    if graphs.body is not graphs.root:
        raise recorder.refusal(
            "backward() sets gradients, which a branch, a loop or a backward pass can't",
            "Use torch.autograd.grad here, and return its results.",
        )
    outputs, vectors = _with_vectors(recorder, tensors, grad_tensors, batch=0)
    passed = graphs.edges.reached_from(recorder.nodes(outputs))
    kept = {**graphs.requiring_grad, **recorder.tape.retained}
    if inputs:
        asked = {leaf_node(recorder, x): x for x in _listed(inputs)}
        passed = set(graphs.edges.between(recorder.nodes(outputs), asked))
        kept = recorder.tape.retained | asked
    inputs = [x for node, x in kept.items() if node in passed]
    for x in inputs:
        _reject_history(recorder, x)
    found = _pull(recorder, outputs, vectors, inputs, 0, create_graph) if inputs else []
    if not (create_graph if retain_graph is None else retain_graph):
        recorder.tape.freed |= passed
    with torch.set_grad_enabled(create_graph):
        for x, (gradient, reached) in zip(inputs, found, strict=True):
            if reached is not False:
                leaves.accumulate(recorder, x, _hooked(recorder, x, gradient), reached)
                for hook in gradient_hooks_of(x)[1]:
                    if reached:
                        hook(x)


def tensor_backward(
    recorder: Recorder, x: Tensor, gradient: Tensor | None = None, **options: Any
) -> None:
    backward(recorder, x, gradient, **options)


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _with_vectors(
    recorder: Recorder, outputs: Tensors, given: Any, batch: int
) -> tuple[list[Tensor], list[Tensor]]:
    outputs, vectors = _listed(outputs), []
    given = [None] * len(outputs) if given is None else _listed(given)
    if len(given) != len(outputs):
        raise RuntimeError(f"got {len(outputs)} tensors and {len(given)} gradients")
    for place, (x, vector) in enumerate(zip(outputs, given, strict=True)):
        if vector is None:
            check(x.numel() == 1, "grad can be implicitly created only for scalar outputs")
            check(not x.is_complex(), "grad can be implicitly created only for real outputs")
        if not is_trained(recorder, x):
            raise RuntimeError(f"element {place} of the tensors does not require grad")
        vectors.append(torch.ones_like(x) if vector is None else fitted(vector, x, batch))
    return outputs, vectors


def fitted(vector: Tensor, like: Tensor, batch: int = 0) -> Tensor:
    shape = vector.shape[batch:]
    message = "a tensor and the vector that is given for it must have one shape"
    check(len(shape) == like.ndim, message)
    for ours, theirs in zip(shape, like.shape, strict=True):
        check(ours == theirs, message)
    return vector.to(like.dtype)


def _pull(
    recorder: Recorder,
    outputs: list[Tensor],
    vectors: list[Tensor],
    inputs: list[Tensor],
    batch: int,
    create_graph: bool,
) -> list[tuple[Tensor, Truth]]:
    """Each input's gradient, which is zero unless a gradient reaches it, and whether one does."""
    if not all(is_trained(recorder, x) for x in inputs):
        raise RuntimeError("one of the differentiated tensors does not require grad")
    nodes = [leaf_node(recorder, x) for x in inputs]
    defer_outdated(recorder, recorder.nodes(outputs))
    for node, unhooked in recorder.attach_hooks().items():
        # Eager's `grad` reads a tensor's gradient before its hooks, if it has to go on past them.
        goes_on = node in nodes and len(recorder.graphs.reached_from([node]) & {*nodes}) > 1
        if goes_on and node not in recorder.tape.retained:
            nodes = [unhooked if x is node else x for x in nodes]
    sources = [recorder.aliases.tensor(node) for node in nodes]
    passes = _deferred_between(recorder, outputs, nodes)
    sources += [x for each in passes for x in each.taps]
    if passes and batch:
        raise recorder.refusal(
            f"is_grads_batched can't pass through {passes[0].backward.name}", "Loop over the rows."
        )

    def pull() -> dict[int, Tensor]:
        found = derivatives(outputs, sources, vectors, False, batch, create_graph)
        return dict(zip(map(id, sources), found, strict=True))

    found = pull()
    for backward, _, taps, own in passes:
        with torch.set_grad_enabled(create_graph):
            given = backward.run([found[id(x)].clone() for x in taps], taps)
            pairs = [(x, g) for x, g in zip(own, given, strict=False) if g is not None]
            vectors = vectors + [backward.fitted(gradient, x) for x, gradient in pairs]
        outputs = outputs + [x for x, _ in pairs]
        found = pull() if pairs else found
    reached = _reached(recorder, recorder.nodes(outputs))
    return [
        (found[id(x)], reached.get(node, False)) for x, node in zip(sources, nodes, strict=False)
    ]


def _deferred_between(
    recorder: Recorder, outputs: list[Tensor], sources: list[Node]
) -> list[Deferred]:
    if not recorder.tape.deferred:
        return []
    span = set(recorder.graphs.edges.between(recorder.nodes(outputs), set(sources)))
    passes = (each for _, each in recorder.tape.in_backward_order())
    return [each for each in passes if not span.isdisjoint(recorder.nodes(list(each.taps)))]


def _reached(recorder: Recorder, outputs: list[Node]) -> dict[Node, Truth]:
    """A gradient reaches what only a merged block reads just if that block has run."""
    graphs = recorder.graphs
    reached: dict[Node, Truth] = dict.fromkeys(outputs, True)
    if graphs.body is not graphs.root:
        return dict.fromkeys(graphs.reached_from(outputs), True)
    for node in sorted(graphs.edges.reached_from(outputs), reverse=True):
        always = read_when_skipped(node, graphs.body.children)
        # What a deferred pass gives a gradient is among the outputs.
        operands = node.all_input_nodes[:1] if node.target is tap else graphs.edges(node)
        for operand in operands if node in reached else ():
            way, earlier = reached[node], reached.get(operand, False)
            if always is not None and operand not in always:
                ran = node.all_input_nodes[0].meta["val"]
                way = ran if way is True else way & ran
            is_settled = way is True or earlier is False or earlier is way
            reached[operand] = way if is_settled else earlier is True or or_(earlier, way)
    return reached


def _reject_history(recorder: Recorder, x: Tensor) -> None:
    given = recorder.examples.get(id(x), x)
    if recorder.aliases.is_given(x) and given.grad_fn is not None:
        raise recorder.refusal(
            "backward() reaches a tensor that was computed outside the model, and can't go on",
            "Compute that tensor inside too, or detach it.",
        )


def _hooked(recorder: Recorder, x: Tensor, gradient: Tensor) -> Tensor:
    """After the hooks that the caller has put on a weight or an input."""
    for hook in gradient_hooks_of(recorder.examples.get(id(x), x))[0]:
        gradient = gradient if (changed := hook(gradient)) is None else changed
    return gradient
