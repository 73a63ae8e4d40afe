"""`torch.utils.checkpoint`: a block runs plainly, and its nodes say that they belong to it.

The graph stays flat, since a block may make sizes, branch in Python and write to buffers.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import check_backward_validity

from refimpl._torch_compat import DispatchMode, patches
from refimpl.tracing.recording.recorder import Recorder


def replacements(recorder: Recorder) -> list[patches.Swap]:
    numbers = itertools.count()

    @contextmanager
    def block() -> Iterator[None]:
        guide = recorder.sizes.guide
        outer = guide.checkpoints
        guide.checkpoints = (*outer, next(numbers))
        try:
            yield
        finally:
            guide.checkpoints = outer

    def reentrant(
        original: Callable[..., object],
        function: Callable[..., object],
        keeps_rng: bool,
        *args: object,
    ) -> object:
        is_tracked = torch.is_grad_enabled()
        if recorder.knows_flags:
            # In this mode only an argument can ask for a gradient, and a weight can't.
            check_backward_validity(args)
            is_tracked &= any(x.requires_grad for x in args if isinstance(x, Tensor))
        with block() if is_tracked else torch.no_grad():
            return function(*args)

    def around(
        original: Callable[..., object],
        function: object,
        keeps_rng: bool,
        contexts: Any,
        /,
        *_: object,
        **__: object,
    ) -> Iterator[None]:
        context, _again = contexts()
        if not torch.is_grad_enabled():
            yield
            return
        # A selective policy is a mode that caches results, which here would be fakes.
        with block(), nullcontext() if isinstance(context, DispatchMode) else context:
            yield

    return [(patches.REENTRANT_CHECKPOINT, reentrant), (patches.AROUND_CHECKPOINT, around)]
