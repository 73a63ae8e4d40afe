"""`torch.func.grad`, `vjp` and `jvp` inside a model. `jacrev` and the rest are built on these."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import Args, Kwargs, patches, pytree
from refimpl.tracing.autograd.engine import fitted
from refimpl.tracing.recording.derivative_ops import derivatives, tracked
from refimpl.tracing.recording.graphs import carries_gradient
from refimpl.tracing.recording.recorder import Recorder

Argnums = int | tuple[int, ...] | None


def replacements(recorder: Recorder) -> list[patches.Swap]:
    return [
        (patches.FUNC_GRAD, partial(_grad_and_value, recorder)),
        (patches.FUNC_VJP, partial(_vjp, recorder)),
        (patches.FUNC_JVP, partial(_jvp, recorder)),
    ]


class _TransformedCall:
    """One call of `function`, with the arguments at `argnums` as its `sources`."""

    def __init__(
        self,
        recorder: Recorder,
        function: Callable[..., Any],
        args: Sequence[Any],
        argnums: Argnums,
        has_aux: bool,
        per_example: bool = True,
    ) -> None:
        recorder.sizes.guide.before_differentiating()
        self._recorder, args, places = recorder, list(args), _places(argnums, len(args))
        primals, spec = pytree.tree_flatten(tuple(args[place] for place in places))
        self.spec = spec.children()[0] if isinstance(argnums, int) else spec
        if not all(map(carries_gradient, primals)):
            raise RuntimeError("only floating-point and complex tensors can be differentiated by")
        if per_example:
            primals = _batched_like(primals, pytree.tree_leaves(args))
        self._has_history = torch.is_grad_enabled()
        self.sources = [tracked(x if self._has_history else x.detach()) for x in primals]
        for place, value in zip(places, spec.unflatten(self.sources), strict=True):
            args[place] = value
        with torch.enable_grad(), self._requiring_grad():
            result = function(*args)
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise RuntimeError("with has_aux=True, the function must return (output, aux)")
        self.output, *self.aux = self.returned(result if has_aux else (result,))
        outputs, self.output_spec = pytree.tree_flatten(result[0] if has_aux else result)
        if not (outputs and all(isinstance(x, Tensor) for x in outputs)):
            raise RuntimeError("a function that is differentiated must return tensors")
        # As they are now: the model may go on to write to them.
        with torch.enable_grad():
            self.outputs = [x.clone() for x in outputs]

    def returned(self, values: object) -> Any:
        return values if self._has_history else pytree.tree_map_only(Tensor, Tensor.detach, values)

    def derivatives(
        self, directions: Sequence[Tensor], forward: bool, create_graph: bool
    ) -> object:
        self._recorder.attach_hooks()
        pairs = zip(directions, self.sources if forward else self.outputs, strict=True)
        directions = [fitted(*pair) for pair in pairs]
        found = derivatives(self.outputs, self.sources, directions, forward, 0, create_graph)
        return (self.output_spec if forward else self.spec).unflatten(found)

    @contextmanager
    def _requiring_grad(self) -> Iterator[None]:
        leaves, aliases = self._recorder.graphs.requiring_grad, self._recorder.aliases
        own = {aliases.node(x): x for x in map(torch.func.debug_unwrap, self.sources)}
        leaves.update(own)
        try:
            yield
        finally:
            for node in own:
                del leaves[node]


def _places(argnums: Argnums, count: int) -> list[int]:
    given = range(count) if argnums is None else [argnums] if isinstance(argnums, int) else argnums
    places = [place % count for place in given if -count <= place < count]
    if not places or len(set(places)) != len(given):
        raise RuntimeError(f"argnums={argnums} must name distinct ones of {count} arguments")
    return places


def _batched_like(primals: list[Tensor], arguments: list[object]) -> list[Tensor]:
    """Under `vmap`, each example gets a copy of a shared weight, and so a gradient of its own."""
    tensors = (x for x in arguments if isinstance(x, Tensor))
    for x in [x for x in tensors if torch.func.debug_unwrap(x) is not x]:
        primals = [primal + x.new_zeros(primal.shape, dtype=primal.dtype) for primal in primals]
    return primals


def _grad_and_value(
    recorder: Recorder,
    original: object,
    function: Callable[..., object],
    argnums: Argnums,
    has_aux: bool,
    args: Args,
    kwargs: Kwargs,
) -> tuple[object, object]:
    run = _TransformedCall(recorder, partial(function, **kwargs), args, argnums, has_aux)
    if not isinstance(run.output, Tensor) or run.output.ndim:
        raise RuntimeError("grad takes a function that returns a scalar tensor: use vjp or jacrev")
    gradient = run.derivatives([torch.ones_like(run.output)], False, torch.is_grad_enabled())
    return gradient, (run.output, *run.aux) if has_aux else run.output


def _vjp(
    recorder: Recorder,
    original: object,
    function: Callable[..., object],
    *primals: object,
    argnums: Argnums = None,
    has_aux: bool = False,
) -> tuple[object, ...]:
    run = _TransformedCall(recorder, function, primals, argnums, has_aux)
    if not all(map(carries_gradient, run.outputs)):
        raise RuntimeError("vjp takes a function that returns floating-point or complex tensors")

    def pull(
        cotangents: object, retain_graph: bool = True, create_graph: bool | None = None
    ) -> object:
        vectors, spec = pytree.tree_flatten(cotangents)
        if spec != run.output_spec:
            raise RuntimeError("the cotangents must have the structure of the function's output")
        keeps = torch.is_grad_enabled() if create_graph is None else create_graph
        return run.derivatives(vectors, False, keeps)

    return run.output, pull, *run.aux


def _jvp(
    recorder: Recorder,
    original: object,
    function: Callable[..., object],
    primals: object,
    tangents: object,
    argnums: Argnums,
    *,
    strict: bool = False,
    has_aux: bool,
) -> tuple[object, ...]:
    if not isinstance(primals, tuple):
        raise RuntimeError("jvp takes its primals as a tuple")
    run = _TransformedCall(recorder, function, primals, argnums, has_aux, per_example=False)
    vectors = pytree.tree_leaves(tangents)
    if len(vectors) != len(run.sources):
        raise RuntimeError("the tangents must have the structure of the primals")
    return run.output, run.derivatives(vectors, True, torch.is_grad_enabled()), *run.aux
