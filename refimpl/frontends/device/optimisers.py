"""Takes the optimisers' ops over lists of tensors one tensor at a time.

Each parameter's steps then wait together, and XLA fuses them as those ops would have.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from refimpl._torch_compat import OpOverload, arguments_of, is_mutable
from refimpl.decomps.optimisers import RESTATED
from refimpl.decomps.registry import TRANSCRIPTIONS


def restated(op: OpOverload) -> Callable[..., object] | None:
    name = op.overloadpacket.__name__
    if not name.startswith("_foreach_") or any(x.is_out for x in arguments_of(op)):
        return RESTATED.get(name)
    each = TRANSCRIPTIONS.get(op)
    return partial(_in_place, each) if each and is_mutable(op) else each


def _in_place(each: Callable[..., None], *args: Any, **kwargs: object) -> None:
    each(*args, **kwargs)
    # The kernels of these ops count the write themselves, below autograd.
    torch.autograd.graph.increment_version(args[0])
