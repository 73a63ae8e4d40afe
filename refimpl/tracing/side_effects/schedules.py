"""Leaves a learning-rate scheduler out of the trace, and steps it as each call ends.

Its Python branches on the count of steps, and each way would be a compilation of the whole
program. If the model goes on to look at what it computes, it is traced like any other code.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from refimpl._torch_compat import patches, pytree
from refimpl.tracing.origin import is_library
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.side_effects.objects import Packer, Parts
from refimpl.tracing.state.heap import Change, inside
from refimpl.tracing.state.holders import same
from refimpl.tracing.state.usage import StateUsage

_SCHEDULED = ("lr", "momentum", "betas")
_USES = (
    *("bool", "float", "int", "index", "hash", "repr", "format", "iter", "len", "getitem"),
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "round"),
    *(side + op for side in ("", "r") for op in ("add", "sub", "mul", "truediv", "pow")),
)


def _not_yet(on_use: Callable[..., None]) -> type:
    """A class for the numbers that a step which was put off will give."""

    def get_attribute(number: object, name: str) -> object:
        # A walk of the model's state asks each object for its class.
        if name != "__class__" or not is_library(sys._getframe(1).f_code.co_filename):
            on_use()
        return type(number)

    methods = {f"__{name}__": on_use for name in _USES}
    return type("NotYet", (), {**methods, "__getattribute__": get_attribute})


class Schedules:
    """`abandon` ends the trace. `steps` are those that were put off, each with its arguments."""

    def __init__(self, recorder: Recorder, usage: StateUsage, abandon: Callable[[], None]) -> None:
        self._graphs, self._heap = recorder.graphs, recorder.weights.heap
        self._usage, self._abandon = usage, abandon
        self._closed = {id(x.value): x for x in self._heap.objects if usage.is_put_off(x)}
        self.steps: list[tuple[LRScheduler, tuple[Any, ...], dict[str, Any]]] = []
        self._hidden: list[tuple[dict[str, object], str, object]] = []
        self._changes: list[Change] = []
        self._not_yet = _not_yet(self._give_up)

    @contextmanager
    def put_off(self) -> Iterator[None]:
        """Around the model."""
        try:
            with ExitStack() as stack:
                for kind in {type(found.value) for found in self._closed.values()}:
                    for method in ("__getattribute__", "__setattr__"):
                        stack.enter_context(patches.swapped((kind, method), self._use))
                yield
        except Exception:
            if self.steps:
                self._give_up()
            raise
        finally:
            is_intact = all(type(group.get(key)) is self._not_yet for group, key, _ in self._hidden)
            for group, key, value in self._hidden:
                group[key] = value
        if self.steps and not (is_intact and _are_same(self._heap.changes(), self._changes)):
            self._give_up()

    def after(self, packed: object, packer: Packer) -> Parts:
        """Stands for `packed`, and then takes the steps."""
        return Parts([packed, [list(map(packer.pack, step)) for step in self.steps]], _take_steps)

    def reject_if_returned(self, outputs: Any) -> None:
        if self.steps and any(type(x) is self._not_yet for x in inside([outputs], self._heap)):
            self._give_up()

    def _use(self, original: Any, scheduler: LRScheduler, name: str, /, *value: Any) -> object:
        if id(scheduler) not in self._closed or name == "__class__":
            return original(scheduler, name, *value)
        if name != "step" or value:
            self._give_up()
        return partial(self._step, scheduler, original(scheduler, "optimizer").param_groups)

    def _step(
        self, scheduler: LRScheduler, groups: Any, /, *args: object, **kwargs: object
    ) -> None:
        is_written_in_place = any(isinstance(group["lr"], Tensor) for group in groups)
        if is_written_in_place or self._graphs.body is not self._graphs.root:
            self._give_up()
        if not self.steps:
            self._changes = self._heap.changes()
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), (args, kwargs))
        self.steps.append((scheduler, args, kwargs))
        for group in groups:
            for key in (key for key in _SCHEDULED if key in group):
                if type(group[key]) is not self._not_yet:
                    self._hidden.append((group, key, group[key]))
                # A new one each time, which shows a merged block that it has changed something.
                group[key] = self._not_yet()

    def _give_up(self, *_: object) -> None:
        self._usage.fix(found.name for found in self._closed.values())
        self._abandon()


def _are_same(ours: list[Change], theirs: list[Change]) -> bool:
    return len(ours) == len(theirs) and all(
        a.reading is b.reading and same(a.key, b.key) and same(a.new, b.new)
        for a, b in zip(ours, theirs, strict=True)
    )


def _take_steps(values: Any) -> object:
    outputs, steps = values
    for scheduler, args, kwargs in steps:
        scheduler.step(*args, **kwargs)
    return outputs
