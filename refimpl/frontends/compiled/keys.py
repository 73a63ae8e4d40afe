"""What tells one kind of call from another, and which part of that has changed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from refimpl._torch_compat import pytree
from refimpl.errors import TraceError
from refimpl.frontends.compiled.watch import differences
from refimpl.lowerings.precision import current_precision
from refimpl.tracing.inputs import has_attributes, kind_of_tensor, stride_order
from refimpl.tracing.state.heap import Heap
from refimpl.tracing.state.holders import plain_value

# Each leaf `described`, their structure, the `settings`, the `identities`, the `layouts` if the
# model can tell them, and the Python state.
Key = tuple[Any, ...]

_ASPECTS = "type", "shape", "dtype", "device", "requires_grad"
_SETTINGS = (
    *("grad mode", "inference mode", "autocast", "CUDA autocast"),
    *("the matmul precision", "the default dtype"),
)


def described(leaf: Any, roots: list[Any]) -> tuple[Any, ...]:
    """What a trace depends on of an argument. An object joins `roots`, to be watched."""
    if isinstance(leaf, Tensor):
        if leaf.__dict__ and has_attributes(leaf):
            roots.append(leaf)
        kind = Tensor if type(leaf) is Tensor else kind_of_tensor(leaf)
        try:
            return kind, leaf.shape, leaf.dtype, leaf.device, leaf.requires_grad
        except RuntimeError:
            raise TraceError("an argument is a nested tensor. Pass a dense tensor.") from None
    plain = plain_value(leaf)
    if plain is None:
        roots.append(leaf)
    return plain or (type(leaf), None)


def settings() -> tuple[Any, ...]:
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        current_precision(),
        torch.get_default_dtype(),
    )


def identities(leaves: Sequence[Any], state: Mapping[int, int]) -> tuple[Any, ...] | None:
    """Which tensors among the arguments are an earlier one, or one of the `state`, if any is."""
    ids = [id(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    if len(set(ids)) == len(ids) and state.keys().isdisjoint(ids):
        return None
    return tuple([(ids.index(each), state.get(each)) for each in ids])


def sharing_containers(
    args: Any, kwargs: Any, met: list[Any], leaves: Sequence[Any], state: Heap
) -> set[int | str]:
    """The arguments with a container that is also elsewhere, so that a copy can't stand for it.

    `met` has all that was passed on the way to their `leaves`.
    """
    if len(met) == len(leaves) + 3:  # The arguments, the keywords and the pair of those.
        return set()
    plain = set(map(id, leaves))
    containers = [x for x in met if id(x) not in plain and not isinstance(x, tuple)]
    counts = Counter(map(id, containers))
    shared = {id(x) for x in containers if counts[id(x)] > 1 or state.find(x)}
    return {
        key
        for key, argument in (*enumerate(args), *kwargs.items())
        if shared
        and not shared.isdisjoint(map(id, pytree.tree_leaves(argument, lambda x: id(x) in shared)))
    }


def layouts(leaves: Sequence[Any]) -> tuple[Any, ...]:
    tensors = ((i, x) for i, x in enumerate(leaves) if isinstance(x, Tensor))
    return tuple([(position, stride_order(x)) for position, x in tensors if not x.is_contiguous()])


def difference(old_key: Key, old_state: Any, key: Key, state: Any) -> str:
    old_leaves, old_structure, old_settings, old_same, old_layouts, _ = old_key
    leaves, structure, new_settings, same, new_layouts, _ = key
    if structure != old_structure or len(leaves) != len(old_leaves):
        return "the arguments have another structure"
    for position, (old, new) in enumerate(zip(old_leaves, leaves, strict=True)):
        if old != new:
            aspects = _ASPECTS if len(old) == len(new) == len(_ASPECTS) else ("type", "value")
            what, before, after = next(
                x for x in zip(aspects, old, new, strict=False) if x[1] != x[2]
            )
            return f"the {what} of input {position} changed from {before} to {after}"
    pairs = zip(_SETTINGS, old_settings, new_settings, strict=True)
    changed = [name for name, a, b in pairs if a != b]
    changed += ["which inputs are the same tensor"] * (same != old_same)
    changed += ["the strides of an input"] * (new_layouts != old_layouts)
    first, *others = changed + differences(old_state, state) or ["a dynamic size's range"]
    return f"{first} changed" + (f", and {len(others)} more" if others else "")
