"""Gives the model loops that can be merged, and reads the lists that its blocks appended to."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import SymInt, Tensor

from refimpl._torch_compat import patches
from refimpl.tracing.blocks import loops
from refimpl.tracing.blocks.flow import flow_at
from refimpl.tracing.blocks.lists import SomeOf, settle
from refimpl.tracing.blocks.merger import Merger
from refimpl.tracing.code.frames import users_frame
from refimpl.tracing.numbers.watched import eagers_type
from refimpl.tracing.origin import is_library
from refimpl.tracing.paths.stand_ins import StandIns
from refimpl.tracing.ragged.matrices import is_ragged

_Tensor: Any = Tensor
_SET_GRADIENT = {_Tensor.grad.__set__, _Tensor.grad.__delete__}
_CHANGE_THE_OBJECT = {Tensor.requires_grad_, _Tensor.requires_grad.__set__}
_LOCATE = {
    *(Tensor.as_strided, Tensor.as_strided_, torch.as_strided, Tensor.storage_offset),
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.is_set_to),
}
_BEYOND_VALUES = {*_CHANGE_THE_OBJECT, *_LOCATE, _Tensor.requires_grad.__get__}


class MergingStandIns(StandIns):
    chooser: Merger

    def __init__(self, merger: Merger) -> None:
        super().__init__(merger)
        self.builtins |= {"id": self._id, "range": self._range, "sum": _sum, "type": _type}

    @contextmanager
    def installed(self) -> Iterator[None]:
        with patches.swapped(patches.FAKE_TOLIST, self._tolist), super().installed():
            yield

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is Tensor.unbind and (rows := self._unbind(args[0])):
            return rows
        joins = func in (torch.cat, torch.stack) and kwargs.keys() <= {"dim"}
        if joins and type(args[0]) is SomeOf:
            return args[0].joined(func, *args[1:], **kwargs)
        settle([*args, *kwargs.values()])
        if func in _SET_GRADIENT:
            self.chooser.blocks.changing(args[0])
        # Torch's own Python uses these only to choose between routes with the same result.
        if func in _BEYOND_VALUES and not is_library(sys._getframe(2).f_code.co_filename):
            self._look_beyond_values(func, args)
        return super()._call(func, args, kwargs)

    def _look_beyond_values(self, func: Any, args: Any) -> None:
        blocks = self.chooser.blocks
        for tensor in (x for x in args if isinstance(x, Tensor) and not is_ragged(x)):
            if func in _CHANGE_THE_OBJECT:
                blocks.changing(tensor)
            elif func in _LOCATE:
                blocks.memory.located(tensor)
            elif tensor.requires_grad:
                blocks.twins.check_requires_grad(tensor)

    def _id(self, value: Any, /) -> int:
        self.chooser.blocks.twins.told_apart(value)
        return id(value)

    def _len(self, x: Any, /) -> Any:
        return self._noted(x.length()) if type(x) is SomeOf else super()._len(x)

    def _unbind(self, x: Tensor) -> loops.Loop | None:
        """The rows of `x`, if the model is iterating over it and their number isn't known."""
        frame, caller = users_frame(), sys._getframe(3)
        iterates = caller.f_code is Tensor.__iter__.__code__ and caller.f_back is frame
        if not (iterates and _is_unknown(x.shape[0])):
            return None
        return loops.Loop(self.chooser, frame, partial(loops.rows_of, self.chooser, x), x.unbind)

    def _tolist(self, original: Callable[[Tensor], Any], x: Tensor) -> Any:
        frame = users_frame()
        flow, at = flow_at(frame)
        is_direct = frame is sys._getframe(2) and flow.only_iterates_result(at)
        if not (is_direct and x.ndim == 1 and _is_unknown(x.shape[0])):
            return original(x)
        x = x.clone()  # A list doesn't follow later writes to the tensor.
        steps = partial(loops.numbers_of, self.chooser, x)
        return loops.Loop(self.chooser, frame, steps, partial(original, x))

    def _range(self, *args: Any) -> Any:
        frame = sys._getframe(1)
        if len(args) == 1 and isinstance(args[0], SymInt | Tensor):
            flow, at = flow_at(frame)
            count: Any = args[0].item() if isinstance(args[0], Tensor) else args[0]
            if _is_unknown(count) and flow.only_iterates_result(at):
                steps = partial(loops.counting, count, int)
                return loops.Loop(self.chooser, frame, steps, partial(range, count))
        return range(*args)


def _is_unknown(size: Any) -> bool:
    return isinstance(size, SymInt) and size.node.hint is None


def _sum(items: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_some = type(items) is SomeOf and not args and not kwargs
    return items.total() if is_some else sum(items, *args, **kwargs)


def _type(*args: Any, **kwargs: Any) -> type:
    kind = eagers_type(*args, **kwargs)
    return list if kind is SomeOf else kind
