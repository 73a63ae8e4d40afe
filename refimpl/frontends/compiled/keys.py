"""What tells one kind of call from another."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from refimpl._torch_compat import pytree
from refimpl.errors import TraceError
from refimpl.lowerings.precision import current_precision
from refimpl.tracing.inputs import has_attributes, kind_of_tensor, stride_order
from refimpl.tracing.sparse import refusals
from refimpl.tracing.state.heap import Heap
from refimpl.tracing.state.holders import plain_value

# A tensor's shape, an int's value in a tuple, or None for what can't change within a kind.
Shape = tuple[int, ...] | None

SETTINGS = (
    *("grad mode", "inference mode", "autocast", "CUDA autocast"),
    *("the matmul precision", "the default dtype"),
)


class Kind(NamedTuple):
    """All that a trace depends on, but for shapes. `layouts` count if the model can tell them."""

    leaves: tuple[Any, ...]
    structure: pytree.TreeSpec | None
    settings: tuple[Hashable, ...]
    identities: tuple[Any, ...] | None
    layouts: tuple[Hashable, ...]
    gradients: tuple[Hashable, ...]
    state: object


def described(leaf: Any, position: int, objects: list[int]) -> tuple[tuple[Any, ...], Shape]:
    """An argument's kind and shape. The position of an object joins `objects`, to be watched."""
    if isinstance(leaf, Tensor):
        if leaf.__dict__ and has_attributes(leaf):
            objects.append(position)
        kind = Tensor if type(leaf) is Tensor else kind_of_tensor(leaf)
        try:
            return (kind, leaf.ndim, leaf.dtype, leaf.device, leaf.requires_grad), leaf.shape
        except RuntimeError:
            raise TraceError("\n".join(refusals.nested("an argument is"))) from None
    if type(leaf) is int:
        return (int,), (leaf,)
    plain = plain_value(leaf)
    if plain is None:
        objects.append(position)
    return plain or (type(leaf), None), None


def of_gradient(x: Tensor | None, is_uncertain: bool) -> Hashable:
    """An uncertain one is of the same kind whether or not it is there."""
    if x is None or (is_uncertain and x.layout is torch.strided and not x.requires_grad):
        return None
    return x.layout, x.dtype, x.requires_grad


def settings() -> tuple[Hashable, ...]:
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        current_precision(),
        torch.get_default_dtype(),
    )


def identities(leaves: Sequence[object], state: Mapping[int, int]) -> tuple[object, ...] | None:
    """Which tensors among the arguments are an earlier one, or one of the `state`, if any is."""
    ids = [id(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    if len(set(ids)) == len(ids) and state.keys().isdisjoint(ids):
        return None
    return tuple([(ids.index(each), state.get(each)) for each in ids])


def sharing_containers(
    args: Any, kwargs: Any, met: list[object], leaves: Sequence[object], state: Heap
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


def layouts(leaves: Sequence[object]) -> tuple[Hashable, ...]:
    tensors = ((i, x) for i, x in enumerate(leaves) if isinstance(x, Tensor))
    return tuple([(position, stride_order(x)) for position, x in tensors if not x.is_contiguous()])
