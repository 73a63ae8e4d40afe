"""Works out the shape of each result, by our rules first and by torch's otherwise."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor

from refimpl._torch_compat import (
    Args,
    DisableTorchFunction,
    FakeImplCtx,
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    SymNumber,
    enable_python_dispatcher,
    has_symbolic_layout,
    set_ctx_getter,
    without_dispatch_modes,
)
from refimpl.decomps import broadcasting
from refimpl.decomps.registry import SHAPE_RULES, SHAPE_RULES_BY_NAME, TRANSCRIPTIONS, Rule
from refimpl.tracing.recording.sizes import Sizes

SYMBOLIC = (SymInt, SymFloat, SymBool)
# A node's `meta["val"]`: what stands for its results.
FakeValue = Tensor | SymNumber | int | float | None | Sequence["FakeValue"]


def is_symbolic(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(is_symbolic, value))
    if isinstance(value, FakeTensor):
        return has_symbolic_layout(value)
    return isinstance(value, SYMBOLIC)


class Fakes(FakeTensorMode):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__(shape_env=sizes, allow_non_fake_inputs=True, export=True)
        self._running: list[tuple[Rule, OpOverload]] = []

    def run(self, op: Any, *args: object, **kwargs: object) -> Any:
        """Runs `op` on fakes, unseen by the recorder."""
        with without_dispatch_modes(), DisableTorchFunction(), self, enable_python_dispatcher():
            return op(*args, **kwargs)

    def like(self, tensor: Tensor) -> Tensor:
        """Another fake of this layout, which remembers no `nonzero` or `item` of the first."""
        if isinstance(tensor, FakeTensor):
            return self.run(torch.ops.aten.detach.default, tensor)
        size, stride = tensor.shape, tensor.stride()
        return self.run(torch.empty_strided, size, stride, dtype=tensor.dtype, device=tensor.device)

    def dispatch(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Args = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default or not isinstance(func, OpOverload):
            return super().dispatch(func, types, args, kwargs)
        symbolic = is_symbolic(args) or is_symbolic(tuple(kwargs.values()))
        rules = [SHAPE_RULES.get(func) or SHAPE_RULES_BY_NAME.get(func.name())]
        if symbolic or func.namespace != "aten" or torch.Tag.dynamic_output_shape in func.tags:
            rules.append(TRANSCRIPTIONS.get(func))
        for rule in rules:
            # A rule that reaches its own op again gets torch's answer.
            if rule is not None and (rule, func) not in self._running[-1:]:
                result = self._apply(rule, func, args, kwargs)
                if result is not NotImplemented:
                    return result
        if symbolic and torch.Tag.pointwise in func.tags:
            broadcasting.broadcast_shapes(*(x.shape for x in args if isinstance(x, Tensor)))
        # An entry in torch's cache costs more than the op, if its strides are symbolic.
        self.cache_enabled = not symbolic
        return super().dispatch(func, types, args, kwargs)

    def _apply(
        self, rule: Rule, op: OpOverload, args: Args, kwargs: Mapping[str, object]
    ) -> FakeValue:
        self._running.append((rule, op))
        try:
            with self, set_ctx_getter(lambda: FakeImplCtx(self, op)):
                return rule(*args, **kwargs)
        finally:
            self._running.pop()
