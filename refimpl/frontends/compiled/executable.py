"""One traced path as jitted programs, forward and backward. It sees arrays, and never a tensor."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, starmap, zip_longest
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Sharding
from jax.stages import Traced
from torch import Tensor
from torch.fx import Node

from refimpl.frontends.boundary import constrained, default_device, own_settings
from refimpl.frontends.compiled.derived import PureForward
from refimpl.frontends.compiled.growth import Growth
from refimpl.frontends.compiled.input_capacities import InputCapacities
from refimpl.frontends.compiled.lookups import Lookups, probe_for
from refimpl.frontends.compiled.persistent_cache import (
    Grow,
    PersistentCache,
    reject_if_lowered_otherwise,
)
from refimpl.frontends.compiled.reach import GradientReach
from refimpl.frontends.compiled.report import (
    Constant,
    ForwardOutputs,
    JitOperand,
    JitResult,
    Report,
    Seed,
)
from refimpl.frontends.compiled.residual_layout import ResidualLayout
from refimpl.frontends.compiled.residuals import Linear, linearised, pull_back
from refimpl.frontends.compiled.taps import Taps
from refimpl.frontends.compiled.xla_options import BLOCK_BYTES, cpu_options
from refimpl.frontends.explain import explain_program
from refimpl.frontends.lowered import Lowered, logger
from refimpl.lowerings.call import Layout
from refimpl.padded import GraphValue, Padded, padded_dims, resized
from refimpl.runtime.bounds import Bounds, bounds_key
from refimpl.runtime.channels_last import has_images_on_cpu, with_lazy_transposes
from refimpl.runtime.checks import Check
from refimpl.runtime.derivatives import with_taps
from refimpl.runtime.frame import RowAxes
from refimpl.runtime.program import all_nodes
from refimpl.tracing.origin import origin_of
from refimpl.tracing.paths.decisions import decision_checked_by


class Roles(NamedTuple):
    """Positions of operands: those that get a gradient, that the backward pass may read, and that
    are donated. The donated ones come back as they were if a check fails.

    `row_axes` are the mesh axes that split the inputs' first dimension. With `is_elsewhere` they
    are not on JAX's default platform. A program that `is_pure` is yet to be transformed."""

    wanted: tuple[int, ...] = ()
    weights: tuple[int, ...] = ()
    donated: tuple[int, ...] = ()
    row_axes: RowAxes = ()
    is_elsewhere: bool = False
    is_pure: bool = False


class Executable:
    """`forward(roles, arrays, donated, seed)` gives results, status, report and residuals.

    `backward(report, shardings, residuals, weights, cotangents)` gives the gradients. XLA's
    programs for both last as long as this does.
    """

    def __init__(
        self, lowered: Lowered, bounds: Bounds, recompiling: Callable[[str], None]
    ) -> None:
        self.lowered = lowered
        # A key of `bounds` that this path doesn't use may be meant for another.
        checks = map(decision_checked_by, all_nodes(lowered.program.module))
        self._is_only_path = all(index is None for index in checks)
        self.reach = GradientReach(lowered.exported.graph_module, len(lowered.mutated))
        self.lookups = Lookups(lowered)
        self._layouts: dict[tuple[int, ...], ResidualLayout] = {}
        self.taps = Taps(lowered.exported.graph_module)
        self.input_capacities = InputCapacities(lowered.exported.graph)
        # For each operand that may be donated, the result that takes over its buffer.
        self.slots = {position: x.slot for position, x in self.input_capacities.appends.items()}
        self.slots |= {position: slot for slot, position in enumerate(lowered.mutated)}
        self.growth = Growth(lowered.exported.graph_module, {})
        self._bounds = replace(bounds, grow=self.growth.capacity, spare=self.input_capacities.spare)
        self._recompiling = recompiling
        self._stored = PersistentCache(lowered, self._bounds)
        self.devices: set[jax.Device] | None = None
        self.latest: Report | None = None
        self._shown: dict[str, Hashable] = {}
        self._outgrown = ""
        self._pure_forwards: dict[Report, PureForward] = {}
        self._backward_passes = [
            jax.jit(
                partial(self._backward),
                static_argnums=(0, 1),
                compiler_options=cpu_options(in_blocks) if jax.default_backend() == "cpu" else None,
            )
            for in_blocks in (False, True)
        ]
        self._jit()

    def backward(self, report: Report, *operands: Any) -> list[jax.Array]:
        return self._backward_passes[report.fits_blocks](report, *operands)

    def grow(self, check: Check, observed: Sequence[int]) -> None:
        self.growth.outgrown(check, observed[0])
        self._outgrown = f"{bounds_key(check.node)} needs {observed[0]}, and had {observed[1]}"
        self._jit()

    def layout(self, wanted: tuple[int, ...]) -> ResidualLayout:
        if wanted not in self._layouts:
            self._layouts[wanted] = ResidualLayout.of(
                self.lowered, self.reach, self.lookups, wanted
            )
        return self._layouts[wanted]

    def pure(self, roles: Roles, arrays: Sequence[JitOperand], seed: Seed) -> PureForward:
        traced = self.forward.trace(roles, arrays, [], seed)
        if (report := traced.out_info[2]) not in self._pure_forwards:
            self._pure_forwards[report] = self._as_pure_forward(traced)
        return self._pure_forwards[report]

    def pure_forward_of(self, report: Report) -> PureForward:
        """The forward pass of that compilation. With its capacities it draws the same numbers."""
        if report not in self._pure_forwards:
            own, arrays, donated, seed = report.given
            roles = Roles(row_axes=own.row_axes, is_pure=True)
            lowering = self._lowering(roles, lambda site, node, dim: report.capacities[site])
            with own_settings():
                traced = jax.jit(lowering).trace(_with_donated(own, arrays, donated), [], seed)
            self._pure_forwards[report] = self._as_pure_forward(traced)
        return self._pure_forwards[report]

    def explain(self) -> str:
        """Describes the latest compilation, or gives "" before the first."""
        if self.latest is None:
            return ""
        traced = self._traced(self.latest)
        walk, devices = traced.out_info[2].walk, self.devices or [default_device()]
        return explain_program(self.lowered.program.module, walk, traced.jaxpr, devices)

    def buffers(self) -> Iterator[tuple[str, Layout]]:
        """What each op of the latest compilation makes, if XLA doesn't fuse it away."""
        if self.latest is not None:
            walk = self.latest.walk or self._traced(self.latest).out_info[2].walk
            for node, layouts in walk.buffers.items():
                origin = origin_of(node)
                yield from ((f"{origin.place}, {origin.source}", layout) for layout in layouts)

    def _as_pure_forward(self, traced: Traced) -> PureForward:
        is_tensor = [isinstance(x, Tensor) for x in self.lowered.traced_results]
        is_tensor += [False] * self.reach.conditions
        return PureForward(traced, is_tensor, has_images_on_cpu(self.lowered.program.module))

    def _jit(self) -> None:
        # A new partial each time, as JAX keys its cache on the function.
        self.forward = jax.jit(partial(self._forward), static_argnums=0, donate_argnums=2)
        # The shapes with which `forward` has run to its end.
        self.has_run: set[Hashable] = set()

    def _forward(self, roles: Roles, *operands: Any) -> ForwardOutputs:
        lowering, capacities = partial(self._lowering, roles), {}
        # JAX's caches keep `grow`, which therefore mustn't keep the executable.
        capacity = self.growth.capacity

        def grow(site: str, node: Node, dim: int | None) -> int:
            capacities[site] = capacity(site, node, dim)
            return capacities[site]

        if roles.is_elsewhere or roles.is_pure:
            outputs = lowering(grow)(*operands)
        else:
            outputs = self._stored.forward(lowering, grow, roles, *operands)
        self._note_compilation(roles, _with_donated(roles, *operands[:2]))
        self.latest = outputs[2]
        self.latest.given = roles, *jax.tree.map(_abstract, operands)
        self.latest.capacities = capacities
        logger.info("handing the program to XLA to compile")
        return outputs

    def _backward(
        self, report: Report, shardings: tuple[Sharding | None, ...], *operands: Any
    ) -> list[jax.Array]:
        """Each gradient is split over the devices as its tensor is."""
        roles, arrays, donated, _ = report.given
        given = dict(enumerate(arrays)) | dict(zip(roles.donated, donated, strict=True))
        layout = self.layout(roles.wanted)

        def run(
            saved: Sequence[jax.Array],
            weights: Sequence[jax.Array],
            cotangents: dict[int, jax.Array],
        ) -> list[jax.Array]:
            residuals, indices, _ = layout.parts(saved)
            varied = [buffer_of(given[i]) for i in layout.dense]
            varied += map(probe_for, layout.lookups, indices[::2])
            layouts = [(x.shape, x.dtype) for x in varied]
            linear, of_taps = self._linear(report)(residuals, weights)
            return pull_back(linear, [*layouts, *of_taps.value], cotangents)

        gradients = self._stored.backward(run, report, *operands)
        return list(starmap(constrained, zip_longest(gradients, shardings)))

    def _linear(self, report: Report) -> Linear:
        if report.linear is None:
            assert report.record is not None
            traced = self._traced(report)
            reject_if_lowered_otherwise(report.record, traced.jaxpr.jaxpr)
            report.linear = traced.out_info[2].linear
        return report.linear

    def _traced(self, report: Report) -> Traced:
        """A forward pass with its own equations. A stored one has none, and is lowered again."""
        with jax.enable_x64(True):
            if report.record is None:
                return self.forward.trace(*report.given)
            roles, *shapes = report.given
            lowering = self._lowering(roles, lambda site, node, dim: report.capacities[site])
            return jax.jit(lowering).trace(*shapes)

    def _lowering(self, roles: Roles, grow: Grow) -> Callable[..., ForwardOutputs]:
        run: Callable[..., ForwardOutputs] = partial(self._run, replace(self._bounds, grow=grow))
        if has_images_on_cpu(self.lowered.program.module) and not roles.is_pure:
            run = with_lazy_transposes(run)
        return partial(run, roles)

    def _run(
        self,
        bounds: Bounds,
        roles: Roles,
        arrays: list[Any],
        donated: list[jax.Array],
        seed: jax.Array | None,
    ) -> ForwardOutputs:
        key = None if seed is None else jax.random.wrap_key_data(seed, impl="threefry2x32")
        arrays, walks = _with_donated(roles, arrays, donated), []
        is_last_on_cpu = not (roles.wanted or roles.is_pure) and jax.default_backend() == "cpu"
        dense, lookups, lost, *_ = layout = self.layout(roles.wanted)

        def run(operands: list[Any], *varied: jax.Array | None) -> Any:
            operands = with_buffers(operands, dict(zip(dense, varied, strict=False)))
            with self.lookups.probed(lookups, varied[len(dense) :]) as lowered:
                outcome = lowered.run(operands, key, bounds, roles.row_axes, is_last_on_cpu)
            walks.append(outcome.walk)
            results = list(map(_returnable, outcome.results))
            buffers = [buffer_of(results[i]) for i in self.reach.results_of(roles.wanted)]
            return buffers, (results, outcome.status if outcome.walk.checks else None)

        def with_derivative(weights: dict[int, jax.Array]) -> Any:
            operands = with_buffers(arrays, weights)
            varied = [buffer_of(operands[i]) for i in dense]
            if lookups:
                # Only a walk can tell the capacity of the indices.
                _, (results, _) = jax.eval_shape(
                    lambda: run(operands, *varied, *[None] * len(lookups))
                )
                probes = map(probe_for, lookups, results[-len(lookups) :])
                # Adding the negative zero changes no number.
                varied += [jnp.full(x.shape, -0.0, x.dtype) for x in probes]
            function, zeros = with_taps(partial(run, operands), varied, self.taps.tags)
            _, linear, rest = jax.linearize(function, *varied, *zeros, has_aux=True)
            return rest, (linear, Constant(tuple((x.shape, x.dtype) for x in zeros)))

        linear, saved = None, None
        if roles.wanted:
            weights = {i: arrays[i] for i in roles.weights}
            (results, status), linear, saved = linearised(with_derivative, weights)
            count = len(results) - len(lookups)
            for x in results[count:]:
                saved += [jnp.copy(buffer_of(x)), jnp.array(getattr(x, "sizes", x.shape), int)]
            saved += [jnp.copy(buffer_of([*arrays, seed][i])) for i in lost]
            results = results[:count]
        else:
            results, status = run(arrays)[1]
        for position, old in zip(roles.donated, donated, strict=True):
            slot = self.slots[position]
            new = resized(buffer_of(results[slot]), old.shape)
            new = new if status is None else jnp.where(status[0] == 0, new, old)
            results = with_buffers(results, {slot: new})
        walk = walks[-1]
        if self._is_only_path:
            self._bounds.reject_unused_keys({site.key for site in walk.sites})
        report = Report(walk.checks, linear.reads if linear else (), walk, linear)
        report.copies = layout.copies(list(map(buffer_of, arrays)), saved or ())
        buffers = chain(jax.tree.leaves(arrays), *walk.buffers.values())
        sizes = (math.prod(x.shape) * x.dtype.itemsize for x in buffers)
        report.fits_blocks = max(sizes, default=0) <= BLOCK_BYTES
        return results, status, report, saved

    def _note_compilation(self, roles: Roles, arrays: Sequence[JitOperand]) -> None:
        names = [node.name for node in self.lowered.placeholders]
        now = {
            self._outgrown: True,
            "a torch.func transform or forward mode has begun or ended": roles.is_pure,
            "gradients are asked of other tensors": roles.wanted,
            "the tensors that it writes to have moved": roles.donated,
            **{
                f"{names[i]} has a buffer of another shape": jnp.shape(buffer_of(arrays[i]))
                for i in self.lowered.user_inputs
                if self.lowered.is_tensor(i)
            },
        }
        if self._shown:
            changed = [why for why, value in now.items() if self._shown.get(why) != value]
            self._recompiling(changed[0] if changed else "JAX's devices or settings changed")
        self._shown = now


def buffer_of(x: JitOperand | JitResult | jax.ShapeDtypeStruct) -> Any:
    return x.data if isinstance(x, Padded) else x


def with_buffers(values: Sequence[JitOperand | JitResult], buffers: Mapping[int, Any]) -> list[Any]:
    changed = list(values)
    for place, data in buffers.items():
        old = values[place]
        changed[place] = Padded(data, old.sizes) if isinstance(old, Padded) else data
    return changed


def _with_donated(roles: Roles, arrays: Sequence[Any], donated: Sequence[jax.Array]) -> list[Any]:
    """In the place of a donated operand are its sizes, if they vary."""
    joined = list(arrays)
    for position, data in zip(roles.donated, donated, strict=True):
        joined[position] = data if arrays[position] is None else Padded(data, arrays[position])
    return joined


def _returnable(result: GraphValue) -> JitResult:
    if isinstance(result, Padded):
        return result if padded_dims(result) else result.data
    return result if isinstance(result, jax.Array) else Constant(result)


def _abstract(array: jax.Array) -> jax.ShapeDtypeStruct:
    mesh = jax.typeof(array).sharding.mesh
    sharding = None if mesh.empty else jax.typeof(array).sharding
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
