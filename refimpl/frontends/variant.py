"""One trace of a compiled model, and how a call's tensors reach its placeholders."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from refimpl.errors import UnsupportedError
from refimpl.frontends.executable import Executable, Failed
from refimpl.frontends.growth import room_for
from refimpl.frontends.lowered import Lowered
from refimpl.frontends.tensors import extended, to_numpy
from refimpl.frontends.watch import Watch
from refimpl.frontends.weights import DeviceWeights
from refimpl.padded import Padded, is_static
from refimpl.runtime.bounds import Bounds
from refimpl.runtime.symbols import expr_of
from refimpl.tracing import Capture
from refimpl.tracing.arguments import unflatten

_UNLOCKED = nullcontext()


class Variant:
    """`watched` are the tensors that the model could reach. Each call gives its own, in order."""

    def __init__(
        self,
        capture: Capture,
        watched: Sequence[torch.Tensor],
        kernels: str,
        bounds: Bounds,
        recompiled: list[str],
    ) -> None:
        exported = capture.program
        self.lowered = lowered = Lowered(exported, kernels)
        self.executable = Executable(lowered, bounds, recompiled)
        # Calls that read state and then write it back take turns, or one's update would be lost.
        self._writes_state = not set(lowered.mutated) <= set(lowered.user_inputs)
        self._out_spec = exported.call_spec.out_spec
        self._traced_inputs = [lowered.placeholders[i].meta.get("val") for i in lowered.user_inputs]
        self._dynamic = [
            leaf
            for leaf, traced in enumerate(self._traced_inputs)
            if isinstance(traced, torch.Tensor | torch.SymInt)
            and not all(map(is_static, _sizes(traced)))
        ]
        places = {id(tensor): place for place, tensor in enumerate(watched)}
        state = [lowered.stored[spec.target] for spec in lowered.specs if spec.target is not None]
        self._state: list[Any] = [places.get(id(tensor), tensor) for tensor in state]

    def accepts(self, leaves: Sequence[Any]) -> bool:
        """Whether inputs of the traced ranks fit the static sizes and the declared dynamic ones."""
        values: dict[Any, Any] = {}
        ranges = self.lowered.exported.range_constraints
        for leaf, traced in zip(leaves, self._traced_inputs, strict=True):
            if isinstance(leaf, torch.Tensor) or type(leaf) is int:
                for expr, size in zip(map(expr_of, _sizes(traced)), _sizes(leaf), strict=True):
                    if values.setdefault(expr, size) != size:
                        return False
                    if expr in ranges and not ranges[expr].lower <= size <= ranges[expr].upper:
                        return False
        symbols = {expr: size for expr, size in values.items() if expr.is_Symbol}
        solved = ((expr.subs(symbols), size) for expr, size in values.items())
        return all(expr == size or expr.free_symbols for expr, size in solved)

    def attempt(
        self,
        leaves: Sequence[Any],
        watch: Watch,
        weights: DeviceWeights,
        seed: "Seed",
    ) -> Any:
        """The call's outputs, or a `Failed`."""
        state = [watch.tensors[place] if type(place) is int else place for place in self._state]
        inputs: list[Any] = [to_numpy(x) if isinstance(x, torch.Tensor) else None for x in leaves]
        for leaf in self._dynamic:
            array, traced = inputs[leaf], self._traced_inputs[leaf]
            inputs[leaf] = np.int64(leaves[leaf]) if array is None else _in_bucket(array, traced)
        operands = [*state, *leaves]
        for position in self.lowered.mutated:
            _reject_aliases(self.lowered, operands, position)
        with weights.lock if self._writes_state else _UNLOCKED:
            outputs = self.executable.attempt(
                operands,
                [*map(weights.array, state), *inputs],
                seed.drawn() if self.lowered.program.is_random else None,
            )
        if isinstance(outputs, Failed):
            return outputs
        return (
            outputs[0]
            if self._out_spec.is_leaf()
            else unflatten(outputs, self._out_spec, [*leaves, *watch.modules])
        )


class Seed:
    """Drawn from torch's generator once for a call, however many attempts the call takes."""

    _words: np.ndarray | None = None

    def drawn(self) -> np.ndarray:
        if self._words is None:
            self._words = torch.randint(2**32, (2,), device="cpu").numpy().astype(np.uint32)
        return self._words


def _sizes(leaf: Any) -> Sequence[Any]:
    return leaf.shape if isinstance(leaf, torch.Tensor) else [leaf]


def _in_bucket(array: Any, traced: torch.Tensor) -> Padded:
    dims = list(zip(array.shape, map(is_static, traced.shape), strict=True))
    shape = [size if static else room_for(size) for size, static in dims]
    sizes = [size if static else np.int64(size) for size, static in dims]
    return Padded(extended(array, shape), sizes)  # type: ignore[arg-type]


def _reject_aliases(lowered: Lowered, operands: Sequence[Any], mutated: int) -> None:
    """The graph takes its operands to be distinct, so a write to one can't show in another."""
    target = operands[mutated]
    memory = target.untyped_storage().data_ptr()
    for position, other in enumerate(operands):
        if (
            position != mutated
            and isinstance(other, torch.Tensor)
            and other.untyped_storage().data_ptr() == memory
            and lowered.placeholders[position].users
            and np.shares_memory(to_numpy(target), to_numpy(other))
        ):
            first, second = (lowered.placeholders[i].name for i in (mutated, position))
            raise UnsupportedError(
                f"the model writes to {first}, which shares memory with {second}: "
                "pass a clone of one of them"
            )
