"""Gives the model loops that can be merged, and reads the lists that its blocks appended to."""

import builtins
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from types import FrameType
from typing import Any

import sympy
import torch
from torch import SymFloat, SymInt, Tensor

from refimpl._torch_compat import Args, FakeTensor, Kwargs, patches
from refimpl.decomps.checks import known
from refimpl.tracing.blocks import loops
from refimpl.tracing.blocks.flow import flow_at
from refimpl.tracing.blocks.lists import SomeOf, settle
from refimpl.tracing.blocks.merger import Merger
from refimpl.tracing.blocks.min_max import Extreme, are_scalars, without_extremes
from refimpl.tracing.blocks.ranges import range_of
from refimpl.tracing.calls.gradients import may_get_gradient
from refimpl.tracing.code.frames import Line, unwatched, users_frame
from refimpl.tracing.numbers.guide import eagers_type
from refimpl.tracing.numbers.methods import extreme_for_the_model
from refimpl.tracing.origin import is_library
from refimpl.tracing.paths.stand_ins import StandIns
from refimpl.tracing.sparse.matrices import is_ragged

_Tensor: Any = Tensor
_SET_GRADIENT = {_Tensor.grad.__set__, _Tensor.grad.__delete__}
_CHANGE_THE_OBJECT = {Tensor.requires_grad_, _Tensor.requires_grad.__set__}
_JOINS = (torch.cat, torch.stack)
_LOCATE = {
    *(Tensor.as_strided, Tensor.as_strided_, torch.as_strided, Tensor.storage_offset),
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.is_set_to),
}
_BEYOND_VALUES = {*_CHANGE_THE_OBJECT, *_LOCATE, _Tensor.requires_grad.__get__}


class MergingStandIns(StandIns):
    chooser: Merger

    def __init__(self, merger: Merger) -> None:
        super().__init__(merger)
        self.builtins |= {"id": self._id, "range": self._range, "sum": self._sum, "type": _type}
        self.builtins |= {"zip": self._zip, "enumerate": self._enumerate}
        self.builtins |= {name: partial(self._extreme, name) for name in ("max", "min")}

    @contextmanager
    def installed(self) -> Iterator[None]:
        with patches.swapped(patches.FAKE_TOLIST, self._tolist), super().installed():
            yield

    def _call(self, func: Any, args: Args, kwargs: Kwargs) -> object:
        if awaited := self.chooser.awaited:
            args = awaited.arrived(args[0] if func in _JOINS and args else None), *args[1:]
        if self.chooser.extremes:
            args, kwargs = without_extremes(func, args, kwargs)
        if func is Tensor.unbind and (rows := self._unbind(args[0])):
            return rows
        joins = func in _JOINS and kwargs.keys() <= {"dim"}
        if joins and type(args[0]) is SomeOf:
            return args[0].joined(func, *args[1:], **kwargs)
        settle([*args, *kwargs.values()])
        if func in _SET_GRADIENT:
            self.chooser.blocks.changing(args[0])
        # Torch's own Python uses these only to choose between routes with the same result.
        if func in _BEYOND_VALUES and not is_library(sys._getframe(2).f_code.co_filename):
            self._look_beyond_values(func, args)
        result = super()._call(func, args, kwargs)
        if func is Tensor.item and self.chooser.blocks.open_loop:
            self._bound(result, args[0])
        return result

    def _bound(self, number: object, source: Tensor) -> None:
        """A size that each step makes anew can't be measured, so its capacity must fit any step."""
        if isinstance(number, SymInt | SymFloat):
            low, high = range_of(self.chooser.recorder.nodes(source), self.chooser.graphs)
            for relation, end in ((sympy.Ge, low), (sympy.Le, high)):
                if math.isfinite(end):
                    self.chooser.speculate(
                        relation(number.node.expr, int(end)), "it is out of range"
                    )

    def _look_beyond_values(self, func: Callable[..., object], args: Args) -> None:
        blocks = self.chooser.blocks
        for tensor in (x for x in args if isinstance(x, Tensor) and not is_ragged(x)):
            if func in _CHANGE_THE_OBJECT:
                blocks.changing(tensor)
            elif func in _LOCATE:
                blocks.memory.located(tensor)
            elif tensor.requires_grad:
                blocks.maybe_aliases.check_requires_grad(tensor)

    def _id(self, value: object, /) -> int:
        self.chooser.blocks.maybe_aliases.told_apart(value)
        return id(value)

    def _len(self, x: object, /) -> object:
        return self._noted(x.length()) if type(x) is SomeOf else super()._len(x)

    def _unbind(self, x: Tensor) -> loops.LoopStandIn | None:
        """The rows of `x`, if the model is iterating over it and their number isn't known."""
        frame, caller = users_frame(), sys._getframe(3)
        iterates = caller.f_code is Tensor.__iter__.__code__ and caller.f_back is frame
        if not (iterates and _is_run_time(x.shape[0])):
            return None
        return loops.LoopStandIn(
            self.chooser, frame, partial(loops.rows_of, self.chooser, x), x.unbind
        )

    def _tolist(self, original: Callable[[Tensor], Any], x: Tensor) -> object:
        frame = users_frame()
        flow, at = flow_at(frame)
        is_direct = frame is sys._getframe(2) and flow.only_iterates_result(at)
        if not (is_direct and x.ndim and _is_run_time(x.shape[0])):
            return original(x)
        x = x.clone()  # A list doesn't follow later writes to the tensor.
        steps = partial(loops.numbers_of, self.chooser, x)
        return loops.LoopStandIn(self.chooser, frame, steps, partial(original, x))

    def _range(self, *args: Any) -> Any:
        frame = sys._getframe(1)
        is_from_int = len(args) == 1 or (len(args) == 2 and type(args[0]) is int)
        if is_from_int and isinstance(args[-1], SymInt | Tensor) and _is_only_iterated(frame):
            start = args[0] if len(args) == 2 else 0
            stop: Any = args[-1].item() if isinstance(args[-1], Tensor) else args[-1]
            if _is_run_time(stop):
                steps = partial(loops.counting, stop - start, lambda step: start + step)
                return loops.LoopStandIn(self.chooser, frame, steps, partial(range, start, stop))
        return range(*args)

    def _zip(self, *tensors: Any, **options: object) -> object:
        frame, plainly = sys._getframe(1), partial(zip, *tensors, **options)
        if not (_have_run_time_rows(tensors) and _is_only_iterated(frame, once=True)):
            return plainly()
        counts = [x.shape[0] for x in tensors]
        may_raise = options.get("strict") and len(set(map(str, counts))) > 1
        if may_raise or options.keys() - {"strict"}:
            return plainly()
        count = reduce(lambda a, b: a if known(a == b) else torch.sym_min(a, b), counts)
        steps = partial(loops.counting, count, lambda step: tuple(x[step] for x in tensors))
        return loops.LoopStandIn(self.chooser, frame, steps, plainly)

    def _enumerate(self, iterable: Any, start: Any = 0) -> Any:
        frame, plainly = sys._getframe(1), partial(enumerate, iterable, start)
        if type(start) is not int or not _is_only_iterated(frame, once=True):
            return plainly()
        if isinstance(iterable, loops.LoopStandIn):
            rows = iterable.steps()
        elif _have_run_time_rows([iterable]):
            rows = loops.counting(iterable.shape[0], iterable.__getitem__)
        else:
            return plainly()
        steps = partial(loops.counting, rows.count, lambda step: (start + step, rows.item(step)))
        return plainly() if rows.taken else loops.LoopStandIn(self.chooser, frame, steps, plainly)

    def _extreme(self, name: str, *args: object, **kwargs: object) -> object:
        """`max` or `min` of two numbers, of which one at least is a tensor."""
        plainly, line = getattr(builtins, name), Line.of(sys._getframe(1))
        if kwargs or not are_scalars(args):
            return extreme_for_the_model(plainly, *args, **kwargs)
        merger = self.chooser
        # The side that loses gets no gradient, where a `where` would give it zeros or NaN.
        if any(may_get_gradient(merger.recorder, x) for x in args):
            return plainly(*args)
        if not merger.may_join(line):
            result = plainly(*args)
            merger.took(line, result is args[0])
            return result
        with unwatched():
            merger.extremes.append(line)
            extreme = Extreme(line, name == "max", *args)
        merger.identities.watch(extreme, partial(merger.blocks.refuse, line, "`is` is applied"))
        return extreme

    def _sum(self, items: Any, /, *args: object, **kwargs: object) -> object:
        if awaited := self.chooser.awaited:
            with unwatched():
                items = awaited.arrived(items)
        is_some = type(items) is SomeOf and not args and not kwargs
        return items.total() if is_some else sum(items, *args, **kwargs)


def _is_run_time(size: object) -> bool:
    return isinstance(size, SymInt) and not size.node.expr.is_number


def _have_run_time_rows(values: Sequence[Any]) -> bool:
    are_tensors = all(type(x) is FakeTensor and x.ndim for x in values)
    return are_tensors and any(_is_run_time(x.shape[0]) for x in values)


def _is_only_iterated(frame: FrameType, once: bool = False) -> bool:
    flow, at = flow_at(frame)
    return flow.only_iterates_result(at, once)


def _type(*args: Any, **kwargs: object) -> type:
    kind = eagers_type(*args, **kwargs)
    if kind is Extreme:
        return eagers_type(args[0].settled())
    return list if kind is SomeOf else kind
