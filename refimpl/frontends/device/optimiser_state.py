"""Moves an optimiser's state to where its parameters are."""

import traceback
import weakref
from collections.abc import Callable
from functools import partial

from jax.sharding import Sharding
from torch import Tensor
from torch.optim import Optimizer

from refimpl.frontends.device.memory import memory_of

Move = Callable[[Tensor, str, Sharding, bool], Tensor]

_followed: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def move_state(move: Move, optimiser: Optimizer, *_: object) -> None:
    """A count of steps stays on the host, where Python reads it."""
    moved = [
        (state, key, move(x, f"{memory.name}'s {key}", memory.sharding_for(x.shape), True))
        for parameter, state in optimiser.state.items()
        if isinstance(parameter, Tensor) and (memory := memory_of(parameter)) is not None
        for key, x in state.items()
        if type(x) is Tensor and key != "step" and (x.ndim or not parameter.ndim)
    ]
    for state, key, tensor in moved:
        state[key] = tensor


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
