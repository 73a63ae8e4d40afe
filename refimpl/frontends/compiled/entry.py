"""A cache entry: one traced path of a model, and the steps of an attempt to run it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from refimpl._torch_compat import address_of, forget_tensors, storage_address
from refimpl.errors import UnsupportedError
from refimpl.frontends import boundary, failures
from refimpl.frontends.compiled import autograd
from refimpl.frontends.compiled.calls import ModelCall, present
from refimpl.frontends.compiled.counter_guards import CounterGuards
from refimpl.frontends.compiled.executable import Constant, Executable, buffer_of, with_buffers
from refimpl.frontends.compiled.in_place import run_in_place
from refimpl.frontends.compiled.operands import Operands, Outcome
from refimpl.frontends.compiled.report import ForwardOutputs, JitResult, Seed
from refimpl.frontends.compiled.weights import PlainWeights
from refimpl.frontends.device import views
from refimpl.frontends.device.operations import value_of
from refimpl.frontends.device.optimiser_state import adopt_results, move_written_state
from refimpl.frontends.device.tensor import DeviceTensor, device_tensor, moved_copy
from refimpl.frontends.device.values import DeviceValue
from refimpl.padded import Padded
from refimpl.runtime.checks import Check
from refimpl.tracing.paths.decisions import Path
from refimpl.tracing.side_effects.replay import unflatten
from refimpl.tracing.state.usage import LookUpAgain

_UNLOCKED = nullcontext()
# The dtype and the device of a result, unless it is no tensor.
_Kind = tuple[torch.dtype, torch.device] | None


class Failed(NamedTuple):
    """An attempt that stopped at a check. It has had no effect."""

    check: Check
    observed: list[int]


class CacheEntry:
    """`state` has the place of each weight among a call's watched tensors, or else the weight.

    The graph takes those, and then the call's `inputs(held)`, but only the `kept` ones. The entry
    keeps no watched tensor, and the executable no tensor at all: JAX's caches outlive both.
    """

    def __init__(
        self,
        path: Path,
        executable: Executable,
        weights: PlainWeights,
        state: list[Any],
        kept: list[int],
        held: list[int],
    ) -> None:
        capture, program = path.capture, path.capture.program
        self.path = replace(path, capture=replace(capture, state={}, modules=()))
        self.score, self._weights = 0.0, weights
        self.executable, self.lowered = executable, (lowered := executable.lowered)
        # Calls that read state and then write it back take turns, or one's update would be lost.
        writes_state = capture.stores or not set(lowered.mutated) <= set(lowered.user_inputs)
        self.lock: AbstractContextManager[object] = (
            weights.lock if writes_state or capture.counters else _UNLOCKED
        )
        self._outdated, self._unfrozen = (
            [i for i, x in enumerate(lowered.placeholders) if x.name in names]
            for names in (capture.outdated, capture.unfrozen)
        )
        self._written = frozenset(lowered.mutated)
        has_branches = capture.counters and path.decisions
        self._counter_guards = (
            CounterGuards(program.graph, capture.counters) if has_branches else None
        )
        self._out_spec = program.call_spec.out_spec
        self._is_single = self._out_spec.is_leaf()
        self._state, self._kept, self._held = state, kept, held
        self._state_kept = sum(position < len(state) for position in kept)
        forget_tensors(program)
        lowered.stored.clear()
        self._kinds = [
            (x.dtype, boundary.HOST if x.is_cpu else x.device) if torch.is_tensor(x) else None
            for x in lowered.traced_results
        ]
        self._kinds += [None] * self.executable.reach.conditions

    def hand_over(self, call: ModelCall) -> Operands:
        watched, inputs = call.watch.tensors, call.inputs(self._held)
        if True in call.watch.uncertain:
            inputs, first = list(inputs), len(self._state)
            for position in self._kept[self._state_kept :]:
                inputs[position - first] = present(inputs[position - first])
        given = [watched[place] if type(place) is int else place for place in self._state]
        given += inputs
        is_whole = len(given) == len(self._kept)
        tensors = given if is_whole else [given[position] for position in self._kept]
        if self.lowered.mutated:
            self._reject_aliases(tensors)
        capacities = self.executable.input_capacities.of(tensors)
        operands = Operands(
            tensors, self._state_kept, capacities, self._weights, inputs, self._written
        )
        if operands.home and not self._written <= operands.values.keys():
            self._bring_state(operands, call)
        if not (is_whole or operands.home):
            operands.follow(given)
        reachable = self.executable.reach.operands if torch.is_grad_enabled() else ()
        wanted = [i for i in reachable if tensors[i].requires_grad or i in self._unfrozen]
        if wanted or operands.home:
            operands.assign_roles(
                tuple(wanted), self.lowered.mutated, self.executable.input_capacities.appends
            )
        return operands

    def run(self, operands: Operands, call: ModelCall, donates: bool) -> Outcome | Failed:
        if self._counter_guards and (
            wrong := self._counter_guards.wrong_decision(operands.tensors)
        ):
            return Failed(Check(wrong[0], "the call takes another path"), [wrong[1]])
        executable = self.executable
        seed = call.seed() if self.lowered.program.is_random else None
        executable.growth.operands, has_raised = operands.tensors, False
        try:
            if operands.home:
                take, ran = _on_device, self._run_on_device(operands, seed, donates)
            else:
                take, ran = _on_host, self._run_on_host(operands, seed)
            results, status, report, saved = ran
            if status is not None and (numbers := boundary.download(status).tolist())[0]:
                return Failed(report.checks[numbers[0] - 1], numbers[1:])
            values = self._taken(operands, results, take)
            for position in operands.donated:
                if append := executable.input_capacities.appends.get(position):
                    operands.values[position].become_part_of(views.held(values[append.slot]))
            return Outcome(values, results, report, saved or [])
        except BaseException as error:
            has_raised = True
            if isinstance(error, Exception):
                self._explain(error, operands)
            raise
        finally:
            executable.growth.end_attempt(keeps_capacities=not has_raised)

    def commit(self, operands: Operands, outcome: Outcome, call: ModelCall) -> object:
        """Writes the new state, records the call for autograd, and returns its outputs."""
        values, mutated = outcome.values, self.lowered.mutated
        # The model switches these on before it uses them. Its stores say how it leaves them.
        unfrozen = [operands.tensors[i].requires_grad_() for i in self._unfrozen]
        if operands.roles.wanted:
            autograd.record(self.executable, operands, outcome, call)
        for slot, position in enumerate(mutated):
            _write_back(operands.tensors[position], values[slot], position in self._outdated)
        for tensor in unfrozen:
            tensor.requires_grad_(False)
        if operands.has_spares:
            self._weights.spares.keep(outcome.results[: len(mutated)])
        if self._is_single:
            return values[len(mutated)]
        outputs, watch = values[len(mutated) : len(self.lowered.traced_results)], call.watch
        returned = unflatten(outputs, self._out_spec, watch.heap, operands.inputs)
        if operands.home and watch.leaves and self.path.capture.stores:
            made = {id(x) for x in outputs if type(x) is DeviceTensor}
            adopt_results(made, [found.value for found in watch.leaves], watch.optimisers)
        return returned

    def _bring_state(self, operands: Operands, call: ModelCall) -> None:
        """State from `load_state_dict`, or from an eager step, would cross twice in each call."""
        plain = {id(operands.tensors[i]) for i in self._written - operands.values.keys()}
        if sum(move_written_state(moved_copy, each, plain) for each in call.watch.optimisers):
            raise LookUpAgain

    def _taken(
        self,
        operands: Operands,
        results: list[Any],
        take: Callable[[JitResult, _Kind], object],
    ) -> list[Any]:
        """A device tensor's new value needs no tensor of its own, unless autograd is to see it."""
        mutated = () if operands.roles.wanted else self.lowered.mutated
        values = [
            value_of(result) if _takes_value(operands.tensors[position]) else take(result, kind)
            for position, result, kind in zip(mutated, results, self._kinds, strict=False)
        ]
        return values + list(map(take, results[len(values) :], self._kinds[len(values) :]))

    def _run_on_host(self, operands: Operands, seed: Seed) -> ForwardOutputs:
        forward, roles, arrays = self.executable.forward, operands.roles, operands.arrays
        if self._written and not roles.wanted and jax.default_backend() == "cpu":
            spares = self._weights.spares.take([arrays[i] for i in self.lowered.mutated])
            if spares:
                operands.has_spares = True
                return run_in_place(forward, roles, arrays, [], seed, spares)
        return forward(roles, arrays, [], seed)

    def _run_on_device(self, operands: Operands, seed: Seed, donates: bool) -> ForwardOutputs:
        """Donates the buffers that the call replaces, and gives their tensors the old values back.

        A program that runs out of memory loses what it was given, so its first run gets copies.
        """
        executable, roles, arrays = self.executable, operands.roles, list(operands.arrays)
        shapes = (
            roles,
            tuple(
                [capacity for dims in operands.capacities.values() for capacity in dims.values()]
            ),
        )
        home = operands.home
        assert home is not None
        has_run = shapes in executable.has_run
        given = {i for i in roles.donated if donates and has_run and operands.is_only_holder(i)}
        forward: Callable[..., ForwardOutputs] = executable.forward
        if self._written and not roles.wanted and failures.devices_of(home)[0].platform == "cpu":
            forward = partial(run_in_place, forward)
        with boundary.own_settings():
            donated = [buffer_of(arrays[i]) for i in roles.donated]
            donated = [
                x if i in given else jnp.copy(x)
                for i, x in zip(roles.donated, donated, strict=True)
            ]
            for position in roles.donated:
                arrays[position] = getattr(arrays[position], "sizes", None)
            results, status, report, saved = forward(roles, arrays, donated, seed)
            # jit drops the operands whose values go unread, and with them their devices.
            first = next((buffer_of(x) for x in results if type(x) is not Constant), None)
            if first is not None and first.sharding.device_set != home.device_set:
                results = jax.device_put(results, home)
            moved = {}
            for position in roles.donated:
                slot, value = executable.slots[position], operands.values[position]
                if (array := buffer_of(results[slot])).sharding != value.sharding:
                    array = moved[slot] = jax.device_put(array, value.sharding)
                if position in given:
                    value.settle(array)
                    operands.donated.append(position)
            results = with_buffers(results, moved)
        # A plain operand is read where it lies, and may be written to once the call returns.
        if not has_run or any(
            type(x) is not DeviceTensor and torch.is_tensor(x) for x in operands.tensors
        ):
            _wait_for(results)
            executable.has_run.add(shapes)
        executable.devices = home.device_set
        return results, status, report, saved

    def _explain(self, error: Exception, operands: Operands) -> None:
        """Raises an error in the model's terms, if the device's is one that we know."""
        named = list(self._named(operands))
        failures.reject_two_devices(
            (name, x.sharding) for name, x in named if getattr(x, "committed", False)
        )
        if failures.is_out_of_memory(error):
            raise failures.out_of_memory(error, [*named, *self.executable.buffers()]) from error

    def _named(self, operands: Operands) -> Iterator[tuple[str, jax.Array]]:
        for spec, array in zip(self.lowered.specs, operands.arrays, strict=True):
            if array is not None:
                yield spec.target or spec.arg.name, buffer_of(array)

    def _reject_aliases(self, tensors: Sequence[Any]) -> None:
        """The graph takes its operands to be distinct, so a write to one can't show in another."""
        placeholders, sharing = self.lowered.placeholders, defaultdict(list)
        for position, tensor in enumerate(tensors):
            if isinstance(tensor, Tensor):
                sharing[storage_address(tensor)].append(position)
        for mutated in self.lowered.mutated:
            target = tensors[mutated]
            steps = zip(target.shape, target.stride(), strict=True)
            if not target.is_contiguous() and any(n > 1 and not step for n, step in steps):
                raise UnsupportedError(
                    f"the model writes to {placeholders[mutated].name}, whose elements share "
                    "memory, as after expand: pass a clone of it"
                )
            for position in sharing[storage_address(target)]:
                if (
                    position != mutated
                    and placeholders[position].users
                    and np.shares_memory(_addresses(target), _addresses(tensors[position]))
                ):
                    first, second = (placeholders[i].name for i in (mutated, position))
                    raise UnsupportedError(
                        f"the model writes to {first}, which shares memory with {second}: "
                        "pass a clone of one of them"
                    )


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array with the tensor's layout in memory, which is never read."""
    size = tensor.element_size()
    first = boundary.bytes_at(address_of(tensor) or 1, size, owner=None).view(f"V{size}")
    return np.lib.stride_tricks.as_strided(first, tensor.shape, [n * size for n in tensor.stride()])


def _wait_for(results: Sequence[JitResult]) -> None:
    """A program's results are all ready at once, and so are its errors."""
    for result in results:
        if not isinstance(result, Constant):
            buffer_of(result).block_until_ready()
            return


def _on_host(result: JitResult, kind: _Kind) -> object:
    if isinstance(result, Constant):
        return result.value
    if kind is None:
        return boundary.download(buffer_of(result)).item()
    if isinstance(result, Padded):
        return boundary.to_torch(result.data, boundary.live_sizes(result), *kind)
    return boundary.to_torch(result, None, *kind)


def _on_device(result: JitResult, kind: _Kind) -> object:
    if isinstance(result, Constant) or kind is None or kind[1] is not boundary.HOST:
        return _on_host(result, kind)
    return device_tensor(value_of(result), kind[0], is_state=False)


def _takes_value(target: Tensor) -> bool:
    return type(target) is DeviceTensor and target.is_leaf and views.fills_storage(target)


def _takes_history(target: Tensor, value: Tensor, outdates: bool) -> bool:
    gains_history = value.requires_grad and not target.requires_grad
    return gains_history or (not target.is_leaf and (outdates or value.requires_grad))


def _write_back(target: Tensor, value: Tensor | DeviceValue, outdates: bool) -> None:
    if isinstance(value, DeviceValue):
        views.write(target, value)
    elif _takes_history(target, value, outdates):
        target.copy_(value)
        return
    elif type(target) is DeviceTensor:
        views.write(target, views.held(value) if views.fills_storage(target) else views.read(value))
    else:
        target.data.copy_(value.detach())
    if outdates:
        torch.autograd.graph.increment_version(target)
