"""Tensors that are one Python object on one side of a block, and two on the other."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

from torch import Tensor
from torch.fx import Node

from refimpl._torch_compat import FakeTensor, attributes_of
from refimpl.decomps.checks import known
from refimpl.decomps.strides import is_dense
from refimpl.tracing.code.frames import Line
from refimpl.tracing.numbers.identity import Identities
from refimpl.tracing.recording.graphs import ancestors
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.sparse.matrices import is_ragged


class MaybeAliases:
    """After `if c: y = f(x)`, the model gets a new tensor as `y`, where eager has one of two.

    Its value is right. All else that can tell it from them gives the block up.
    """

    def __init__(
        self, recorder: Recorder, identities: Identities, refuse: Callable[[Line, str], NoReturn]
    ) -> None:
        self._recorder, self._identities, self._refuse = recorder, identities, refuse
        self._tensors: dict[int, tuple[Tensor, Line]] = {}
        self.may_lack_gradient: dict[Node, Line] = {}

    def add(self, merged: Tensor, sides: list[Tensor], line: Line) -> None:
        for tensor in sides:
            is_plain = type(tensor) in (Tensor, FakeTensor) and not attributes_of(tensor)
            is_lazy = tensor.is_conj() or tensor.is_neg()
            if not is_plain or is_lazy or self._recorder.aliases.slot(tensor).overlaps:
                self._refuse(line, "it passes on a tensor that is more than its values")
        self._tensors |= {id(tensor): (tensor, line) for tensor in (merged, *sides)}
        self._identities.watch(merged, partial(self.told_apart, merged))

    def told_apart(self, tensor: object) -> None:
        """Called when the model uses what only the object has: its identity, or its place."""
        if id(tensor) in self._tensors:
            self._refuse(
                self._tensors[id(tensor)][1], "the model tells its two sides' tensors apart"
            )

    def check_attributes(self) -> None:
        for tensor, _ in self._tensors.values():
            if attributes_of(tensor):
                self.told_apart(tensor)

    def check_requires_grad(self, tensor: Tensor) -> None:
        """Called when the model is told that `tensor` does, which holds if either side does."""
        for node in ancestors([self._recorder.nodes(tensor)]) & self.may_lack_gradient.keys():
            self._refuse(self.may_lack_gradient[node], "the model asks if its result requires grad")


def layout_of(value: object) -> tuple[object, ...] | None:
    """Two tensors with one layout give the same shapes, types and views in every later op."""
    if not isinstance(value, Tensor) or is_ragged(value):
        return None
    strides = None
    if not is_dense(value, range(value.ndim)):
        steps = zip(value.shape, value.stride(), strict=True)
        strides = str([stride for size, stride in steps if not known(size == 1)])
    return value.dtype, value.device, str(value.shape), strides
