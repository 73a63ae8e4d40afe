"""Moves an optimiser's state to where its parameters are."""

import traceback
import weakref
from collections.abc import Callable, Container, Iterable
from functools import partial

import jax
from jax.sharding import Sharding
from torch import Tensor
from torch.optim import Optimizer

from refimpl.frontends.boundary import own_settings
from refimpl.frontends.device import views
from refimpl.frontends.device.memory import memory_of
from refimpl.frontends.device.values import DeviceValue

Move = Callable[[Tensor, str, Sharding, bool], Tensor]

_followed: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def move_state(move: Move, optimiser: Optimizer, *_: object) -> None:
    """A count of steps stays on the host, where Python reads it."""
    _move(move, optimiser, lambda p, key, x: key != "step" and bool(x.ndim or not p.ndim))


def move_written_state(move: Move, optimiser: Optimizer, written: Container[int]) -> bool:
    """Moves what a compiled call writes, given by id, counts too. Tells if there was any."""
    return _move(move, optimiser, lambda p, key, x: id(x) in written)


def _move(move: Move, optimiser: Optimizer, chosen: Callable[[Tensor, str, Tensor], bool]) -> bool:
    moved = [
        (state, key, move(x, f"{memory.name}'s {key}", memory.sharding_for(x.shape), True))
        for parameter, state in optimiser.state.items()
        if isinstance(parameter, Tensor) and (memory := memory_of(parameter)) is not None
        for key, x in state.items()
        if type(x) is Tensor and chosen(parameter, key, x)
    ]
    for state, key, tensor in moved:
        state[key] = tensor
    return bool(moved)


def adopt_results(
    results: Container[int], leaves: Iterable[Tensor], optimisers: Iterable[Optimizer]
) -> None:
    """Places those of a call's `results` that are gradients or state as their owners are."""
    owned = [(leaf, ".grad", leaf.grad) for leaf in leaves if leaf.grad is not None]
    for optimiser in optimisers:
        for owner, state in optimiser.state.items():
            parts = state.items() if isinstance(state, dict) else ()
            owned += [(owner, f"'s {key}", x) for key, x in parts if id(x) in results]
    for owner, suffix, x in owned:
        if id(x) in results and isinstance(owner, Tensor) and (theirs := memory_of(owner)):
            memory = memory_of(x)
            assert memory is not None
            memory.is_state, memory.name = True, theirs.name + suffix
            sharding = theirs.sharding_for(x.shape)
            if views.fills_storage(x) and not memory.sharding.is_equivalent_to(sharding, x.ndim):
                with own_settings():
                    views.write(x, DeviceValue(jax.device_put(views.read(x).array(), sharding)))


def follow_running_optimiser(move: Move) -> None:
    """State from `load_state_dict` is on the host, and the first that we see of it is a write.

    If an optimiser's `step` is making that write, its state moves as that step ends.
    """
    for frame, _ in traceback.walk_stack(None):
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if isinstance(owner, Optimizer):
            if owner not in _followed:
                _followed.add(owner)
                owner.register_step_post_hook(partial(move_state, move))
            return
