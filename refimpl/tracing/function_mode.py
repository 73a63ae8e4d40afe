"""The function mode: what the model does to tensors above the dispatcher."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from refimpl._torch_compat import (
    Args,
    HigherOrderOperator,
    Kwargs,
    OpOverload,
    OpOverloadPacket,
    redispatch_function,
)
from refimpl.decomps.registry import REPLACEMENTS
from refimpl.tracing.autograd import engine, functions, hooks
from refimpl.tracing.calls import encoder, gradients, indexing, literals
from refimpl.tracing.calls.size_arguments import with_symbolic_sizes
from refimpl.tracing.calls.sparse import SparseCalls
from refimpl.tracing.recording import control_flow, mutation
from refimpl.tracing.recording.recorder import Recorder

_LEAVE_THE_GRAPH = {
    Tensor.numpy: ".numpy()",
    Tensor.__array__: "conversion to a NumPy array",
    Tensor.__dlpack__: "DLPack",
    Tensor.apply_: "apply_",
    Tensor.map_: "map_",
}
_READ_STRIDES = (Tensor.is_contiguous, Tensor.stride)
_MAY_COPY = ("contiguous", "flatten", "ravel", "reshape", "reshape_as")
_LOGICAL = [
    getattr(Tensor, x) for op in ("and", "or", "xor") for x in (f"__{op}__", f"bitwise_{op}")
]


class FunctionMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._sparse = SparseCalls(recorder)
        self._entries: list[ExitStack] = []
        self._handlers: dict[object, Callable[..., object]] = {
            Tensor.__getitem__: indexing.getitem,
            Tensor.__setitem__: indexing.setitem,
            Tensor.__deepcopy__: lambda x, memo: x.detach().clone(),
            Tensor.data.__get__: partial(mutation.data_of, recorder),  # type: ignore[attr-defined]
            Tensor.data.__set__: partial(mutation.rebind, recorder),  # type: ignore[attr-defined]
            Tensor.grad_fn.__get__: partial(gradients.grad_fn, recorder),  # type: ignore[union-attr]
            Tensor.is_leaf.__get__: partial(gradients.is_leaf, recorder),  # type: ignore[attr-defined]
            Tensor.new_tensor: literals.new_tensor,
            Tensor.register_hook: partial(hooks.register_hook, recorder),
            Tensor.requires_grad.__get__: partial(gradients.requires_grad, recorder),  # type: ignore[attr-defined]
            Tensor.requires_grad.__set__: partial(gradients.switch, recorder),  # type: ignore[attr-defined]
            Tensor.requires_grad_: partial(gradients.switch, recorder),
            Tensor.retain_grad: partial(gradients.retain_grad, recorder),
            Tensor.tolist: _tolist,
            **{op: partial(literals.logical, op) for op in _LOGICAL},
            torch.as_tensor: literals.tensor,
            torch.tensor: literals.tensor,
        }
        # These run more of the model's code, so the mode stays on for them.
        self._differentiating: dict[object, Callable[..., object]] = {
            Tensor.backward: engine.tensor_backward,
            torch.autograd.backward: engine.backward,
            torch.autograd.grad: engine.grad,
        }
        recorder.custom_op = self._custom_op

    def _custom_op(self, *call: Any) -> object:
        with self:
            return functions.custom_op(self._recorder, *call)

    def __enter__(self) -> "FunctionMode":
        self._entries.append(ExitStack())
        if len(self._entries) == 1:
            # It is this mode's presence that turns the encoder from eager's route.
            self._entries[0].enter_context(encoder.zeroing_padding())
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._entries.pop().close()

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        recorder = self._recorder
        if isinstance(func, HigherOrderOperator):
            if func.name() == "custom_function_call":
                # An `autograd.Function` under `vmap`, which unwraps it and applies it again.
                return func(*args, **kwargs)
            with self:
                return control_flow.record(recorder, func, args, kwargs)
        if self._sparse.takes(func, args, kwargs):
            with self:
                return self._sparse.answer(func, args, kwargs)
        if func in _LEAVE_THE_GRAPH:
            raise recorder.refusal(
                f"{_LEAVE_THE_GRAPH[func]} needs a tensor's data, which a trace doesn't have",
                "Use torch ops here, or move this step outside the traced function.",
            )
        if func in self._differentiating:
            with self, recorder.calling(func.__name__):
                return self._differentiating[func](recorder, *args, **kwargs)
        name = getattr(func, "__name__", "_")
        unnamed = name.startswith("__") or isinstance(func, OpOverload | OpOverloadPacket)
        with recorder.calling("" if unnamed else name):
            if not unnamed:
                args, kwargs = with_symbolic_sizes(name, args, kwargs)
            handler = self._handlers.get(func) or REPLACEMENTS.get(func)
            if handler is not None and (result := handler(*args, **kwargs)) is not NotImplemented:
                return result
            if inspect.isfunction(func) and func.__module__ == "torch.nn.functional":
                # These call each other, and a mode is otherwise off until the outer one returns.
                with self:
                    return redispatch_function(func, types, args, kwargs)
            result = func(*args, **kwargs)
        recorder.read_strides |= func in _READ_STRIDES
        if name in _MAY_COPY and args and isinstance(args[0], Tensor):
            recorder.reshaped.update(recorder.aliases.slot(x).root for x in (args[0], result))
        return result


def _tolist(x: Tensor) -> object:
    return [_tolist(row) for row in x.unbind()] if x.ndim else x.item()
