"""`refimpl.to_jax`: a model as a pure JAX function, with one compilation for every input."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from refimpl._torch_compat import Kwargs
from refimpl.effects import Effects
from refimpl.frontends.boundary import default_device, to_narrowed
from refimpl.frontends.explain import explain_program
from refimpl.frontends.lowered import Lowered, check_kernels, stage
from refimpl.frontends.pure.arguments import (
    Arguments,
    checked_names,
    checked_tensor,
    reject_hidden_arrays,
)
from refimpl.frontends.pure.paths_joined import JoinedPaths, SameStructure
from refimpl.frontends.pure.results import kept_or_updated, to_jax_tree, to_output
from refimpl.frontends.pure.sharding import agreed, partitioned_by_xla
from refimpl.frontends.row_axes import row_axes_of
from refimpl.padded import expect_padded
from refimpl.runtime.bounds import DEFAULT_MEMORY_LIMIT, Bounds
from refimpl.runtime.frame import RowAxes, Walk
from refimpl.runtime.program import lowering_table
from refimpl.tracing import adopt, capture
from refimpl.tracing.dynamic_shapes import DynamicShapes
from refimpl.tracing.path_tree import DEFAULT_MAX_PATHS, all_paths, check_max_paths


def to_jax(
    model: Callable[..., object] | ExportedProgram,
    args: tuple[object, ...] = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    bounds: int | Mapping[str, int] | None = None,
    dynamic_shapes: DynamicShapes = None,
    kernels: str = "auto",
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
    max_paths: int = DEFAULT_MAX_PATHS,
) -> "Net":
    """Traces a module or a function on example inputs, or takes an ExportedProgram.

    Whatever can be refused is refused here, before anything is compiled or allocated. The keyword
    arguments are those of `refimpl.compile`, but a size with no bound is an error.
    """
    check_kernels(kernels)
    check_max_paths(max_paths)
    checked_bounds = Bounds(bounds, memory_limit)
    with stage("tracing"):
        if isinstance(model, ExportedProgram):
            lowered = Lowered(adopt(model, lowering_table()), kernels)
        else:
            reject_hidden_arrays(args, kwargs)
            options: Kwargs = {"dynamic_shapes": dynamic_shapes, "decompositions": lowering_table()}
            trace = partial(capture, model, args, kwargs, **options)
            tree = all_paths(trace, max_paths, SameStructure())
            is_straight = not tree.forks and tree.path.raises is None
            lowered = (
                Lowered(tree.path.capture.program, kernels)
                if is_straight
                else JoinedPaths(tree, kernels)
            )
    return Net(lowered, checked_bounds)


class Net:
    """`params` and `buffers` are copies of the model's, by PyTorch's names, with tied ones once."""

    def __init__(self, lowered: Lowered, bounds: Bounds) -> None:
        self._lowered, self._bounds = lowered, bounds
        self._arguments = Arguments(lowered)
        self.params: dict[str, jax.Array] = {}
        self.buffers: dict[str, jax.Array] = {}
        self._constants: dict[str, torch.Tensor] = {}
        self._state_names: list[str] = []
        self._collect_state()
        self._names = list(self.params), list(self.buffers)
        self._run = jax.jit(self._traced, static_argnums=0)
        examples = self._arguments.examples()
        self._jaxpr = self._run.trace(
            (), self.params, self.buffers, examples, self._example_key()
        ).jaxpr
        self._first_walk = self._walk
        bounds.reject_unused_keys({site.key for site in self._walk.sites})

    def apply(
        self,
        params: Mapping[str, jax.Array],
        buffers: Mapping[str, jax.Array],
        /,
        *args: Any,
        prng_key: jax.Array | None = None,
        **kwargs: Any,
    ) -> tuple[Any, Effects]:
        """Runs the model. An output of run-time size is a `Padded`. Then check the effects."""
        checked_names("params", params, self._names[0])
        checked_names("buffers", buffers, self._names[1])
        inputs = self._arguments.flattened(args, kwargs)
        run = partial(self._run, row_axes_of(inputs))
        return partitioned_by_xla(run, dict(params), dict(buffers), inputs, prng_key)

    def explain(self) -> str:
        """The run-time sizes with their capacities and keys, how the ops run, and the memory."""
        module = self._lowered.program.module
        return explain_program(module, self._first_walk, self._jaxpr, [default_device()])

    def _collect_state(self) -> None:
        stored = self._lowered.stored
        first_names: dict[Any, Any] = {}
        for position, spec in enumerate(self._lowered.specs):
            if spec.kind == InputKind.USER_INPUT:
                continue
            tensor = stored[spec.target]
            # A loaded program's tied weights are distinct objects over the same memory.
            identity = tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype
            name = first_names.setdefault(identity, spec.target)
            self._state_names.append(name)
            if name != spec.target:
                continue
            if spec.kind == InputKind.PARAMETER:
                self.params[name] = to_narrowed(name, tensor)
            elif spec.kind == InputKind.BUFFER or position in self._lowered.mutated:
                self.buffers[name] = to_narrowed(name, tensor)
            else:
                self._constants[name] = tensor.detach().clone()

    def _example_key(self) -> jax.ShapeDtypeStruct | None:
        return jax.eval_shape(jax.random.key, 0) if self._lowered.program.is_random else None

    def _traced(
        self,
        row_axes: RowAxes,
        params: dict[str, jax.Array],
        buffers: dict[str, jax.Array],
        inputs: list[Any],
        key: jax.Array | None,
    ) -> tuple[object, Effects]:
        lowered = self._lowered
        state = (
            {name: to_narrowed(name, x) for name, x in self._constants.items()} | params | buffers
        )
        operands = [
            checked_tensor(name, state[name], node.meta["val"])
            for name, node in zip(self._state_names, lowered.placeholders, strict=False)
        ]
        outcome = lowered.run([*operands, *inputs], key, self._bounds, row_axes)
        self._walk: Walk = outcome.walk
        status = agreed(outcome.status) if outcome.walk.checks else outcome.status
        ok = status[0] == 0 if outcome.walk.checks else None

        effects = Effects(
            dict(buffers), {}, {}, status, tuple(check.failure for check in outcome.walk.checks)
        )
        for position, new in zip(
            lowered.mutated, map(expect_padded, outcome.results), strict=False
        ):
            if position in lowered.user_inputs:
                leaf = position - len(operands)
                effects.inputs[self._arguments.names[leaf]] = kept_or_updated(ok, inputs[leaf], new)
            else:
                name = self._state_names[position]
                updated: Any = effects.buffers if name in buffers else effects.params
                updated[name] = kept_or_updated(ok, operands[position], new)
        outputs = [to_output(ok, result) for result in outcome.results[len(lowered.mutated) :]]
        return to_jax_tree(lowered.exported.call_spec.out_spec, outputs), effects
