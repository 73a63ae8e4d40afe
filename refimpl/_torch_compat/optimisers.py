"""The private parts of `torch.optim` and of gradient clipping. It is imported by name."""

import sys
from collections.abc import Callable
from types import FrameType

import torch
from torch.optim import Optimizer

from refimpl._torch_compat.patches import Place

# These treat each parameter apart, in one function of lists: parameters, gradients, then state.
_PER_PARAMETER = (
    *("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD"),
    *("Muon", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
)
_MODULES = {
    module.__name__: (module, name)
    for name in map(str.lower, _PER_PARAMETER)
    for module in filter(None, (sys.modules.get(f"torch.optim.{x}{name}") for x in ("", "_")))
}
_CLIPPING = torch.nn.utils.clip_grad

UPDATES: list[Place] = list(_MODULES.values())
# Each gives a count of steps as a float, or under a compiler as the tensor that it is.
NUMBER_READERS: list[Place] = [(x, "_get_value") for x, _ in UPDATES if hasattr(x, "_get_value")]
ADD_QUOTIENTS: Place = torch, "_foreach_addcdiv_"
TOTAL_NORM: Place = _CLIPPING, "_get_total_norm"


def gathering(frame: FrameType) -> tuple[Optimizer, dict[str, object]] | None:
    """The optimiser and the group, if `frame` is making the lists for one of the `UPDATES`."""
    module, caller = frame.f_globals.get("__name__"), frame.f_back
    if module not in _MODULES or frame.f_code.co_name != "_init_group":
        return None
    # Once a process has used Dynamo, a wrapper of its own stands around each `_init_group`.
    while caller is not None and caller.f_globals.get("__name__") == "torch._dynamo.eval_frame":
        caller = caller.f_back
    if caller is None or caller.f_globals is not frame.f_globals:
        return None
    return frame.f_locals["self"], frame.f_locals["group"]


def clips_or_clears(frame: FrameType) -> bool:
    """Whether `frame` is torch's clipping, or one of its `zero_grad` methods."""
    module = frame.f_globals.get("__name__")
    owners = torch.nn.modules.module.__name__, "torch.optim.optimizer"
    return module == _CLIPPING.__name__ or (
        module in owners and frame.f_code.co_name == "zero_grad"
    )


def function_of(name: str) -> Callable[..., object]:
    """The Python binding of a private op, which unlike the op takes run-time floats."""
    return getattr(torch, name)
