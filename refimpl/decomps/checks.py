"""What a transcription may say about a size that only the data knows."""

from collections.abc import Callable

import torch
from torch import SymBool, SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from refimpl._torch_compat import check_that

Condition = bool | SymBool


def known(condition: Condition) -> bool:
    """Whether `condition` holds for every input. Never guards, and records nothing."""
    return statically_known_true(condition)


def check(condition: Condition, message: str) -> None:
    """Eager raises unless `condition` holds: raises now if it can't, else checks at run time."""
    check_that(condition, lambda: message)


def assume(condition: Condition, message: str) -> bool:
    """Picks a side where eager accepts both but one graph can't serve both, as in a `squeeze`.

    Phrase `condition` as the usual case. The graph checks the chosen side at run time. Handle
    False too: it comes back when the sizes rule the usual case out, or on another path.
    """
    if isinstance(condition, bool):
        return condition
    choose = getattr(condition.node.shape_env, "assume", None)
    if choose is not None:
        return choose(condition, message)
    if known(torch.sym_not(condition)):
        return False
    check(condition, message)
    return True


def may_alias(copy: Tensor, source: Tensor, aliases: Callable[[], bool]) -> None:
    """Eager returns a view of `source` where `aliases()` holds, and `copy` elsewhere.

    No result depends on which until one of the two is written to, so only then is it asked.
    """
    sizes = [size for size in (*source.shape, *source.stride()) if isinstance(size, SymInt)]
    if sizes and hasattr(sizes[0].node.shape_env, "may_alias"):
        sizes[0].node.shape_env.may_alias(copy, source, aliases)
