"""The private attributes of a module, and of an exported program."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

MODULE_TABLES = ("_parameters", "_buffers", "_modules")
# What a call of a module runs around its `forward`, and all that such a call looks at.
FORWARD_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
CALL_TABLES = (
    *FORWARD_TABLES,
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_is_full_backward_hook",
    "_compiled_call_impl",
)
# In the names of the attributes that a recurrent layer sets anew before each call.
FLAT_WEIGHTS = "._flat_weight"


def new_call_tables() -> dict[str, object]:
    blank = nn.Module()
    return {name: getattr(blank, name) for name in CALL_TABLES}


def weights_of(module: nn.Module) -> dict[str, Tensor | None]:
    """Its own parameters and buffers, even those that are None or tied."""
    return vars(module).get("_parameters", {}) | vars(module).get("_buffers", {})


def is_buffer(module: nn.Module, name: str | None) -> bool:
    return name in module._buffers


def is_persistent_buffer(module: nn.Module, name: str | None) -> bool:
    return is_buffer(module, name) and name not in module._non_persistent_buffers_set


def drop_forward_pre_hooks(module: nn.Module) -> None:
    module._forward_pre_hooks.clear()


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    module._apply(convert)


def names_set_by_hooks(module: nn.Module) -> list[object]:
    """The weights that `weight_norm`, `spectral_norm` and `prune` compute before each call."""
    hooks = vars(module).get("_forward_pre_hooks", {}).values()
    return [getattr(hook, "name", getattr(hook, "_tensor_name", None)) for hook in hooks]


def forget_tensors(program: torch.export.ExportedProgram) -> None:
    """Leaves the graph and its signature, for a caller that brings the weights itself."""
    program.state_dict.clear()
    program.constants.clear()
    program._example_inputs = None
