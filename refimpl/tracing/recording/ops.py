"""The dispatch mode that turns the model's ops into a functional, decomposed graph in one pass.

It runs below autograd. Composite ops such as `reshape` and `matmul` are otherwise taken apart at
the autograd key, guards and all, before any mode sees them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from refimpl._torch_compat import (
    Args,
    DataDependentOutputException,
    DynamicOutputShapeException,
    HigherOrderOperator,
    Kwargs,
    OpOverload,
    UnsupportedOperatorException,
    is_alias_of,
    is_mutable,
    pytree,
    results_of,
    without_dispatch_modes,
)
from refimpl.decomps.broadcasting import stretched
from refimpl.decomps.checks import check
from refimpl.decomps.table import Decomposition, is_composite, must_decompose
from refimpl.errors import RefimplError
from refimpl.tracing.recording import control_flow, derivatives, mutation
from refimpl.tracing.recording.fakes import is_symbolic
from refimpl.tracing.recording.functional import by_name
from refimpl.tracing.recording.graphs import broadcasts
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.recording.views import View
from refimpl.tracing.sparse import refusals

aten = torch.ops.aten

_QUESTIONS = {
    torch.ops.prim.device.default,
    torch.ops.prim.layout.default,
    aten.dim.default,
    aten.is_contiguous.default,
    aten.is_contiguous.memory_format,
    aten.sym_is_contiguous.default,
    aten.is_non_overlapping_and_dense.default,
    aten.is_strides_like_format.default,
    aten.sym_numel.default,
    aten.sym_size.default,
    aten.sym_size.int,
    aten.sym_storage_offset.default,
    aten.sym_stride.default,
    aten.sym_stride.int,
    aten._assert_tensor_metadata.default,
}
_DETACHES = (aten.detach.default, aten.detach_.default)
_READS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_NO_SHAPE_RULE = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)
_DEEPEST_DECOMPOSITION = 40


class OpRecorder(Recorder):
    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if isinstance(func, HigherOrderOperator):
            # Called by a transcription. The function mode takes those that the model calls.
            with self:
                return control_flow.record(self, func, args, kwargs)
        if func in _QUESTIONS or func.namespace == "profiler":
            return func(*args, **kwargs)
        result = self._located(func, args, kwargs)
        # An op that the graph keeps for torch to run has its backward pass already.
        is_restated = func in self.table or func in getattr(self.table, "kept", ())
        if func.namespace in ("aten", "refimpl") or not is_restated:
            return result
        with self:
            return self.custom_op(func, args, kwargs, result)

    def _located(self, func: OpOverload, args: Args, kwargs: Kwargs) -> object:
        if self._source is not None:
            return self._record(func, args, kwargs)
        with self.calling(func.overloadpacket.__name__):
            self._source = self.source()
            try:
                return self._record(func, args, kwargs)
            except RuntimeError as error:
                if isinstance(error, RefimplError) or not _is_limit_of_tracing(error):
                    raise
                raise self.refusal(
                    f"{self.origin().place} can't be traced with run-time sizes ({error})",
                    "Restate it in other ops with refimpl.transcribes.",
                ) from error
            finally:
                self._source = None

    def _record(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if ragged := refusals.of_op(op, kwargs):
            raise self.refusal(*ragged)
        if op in derivatives.HANDLERS:
            return derivatives.HANDLERS[op](self, *args, **kwargs)
        if op is aten.lift_fresh.default:
            literal = self._literal(args[0])
            if literal is not args[0] and not args[0].untyped_storage().resizable():
                self.borrowed[self.aliases.slot(literal)] = args[0]
            return literal
        if op is aten._assert_scalar.default:
            return check(args[0] if isinstance(args[0], torch.SymBool) else bool(args[0]), args[1])
        if op in _DETACHES and self._is_incidental_detach(args[0]):
            return args[0]
        self.sizes.guide.check_operands(op, args, kwargs)
        if self.called.startswith("as_strided") and op.name().startswith("aten::as_strided"):
            args, kwargs = self._addressing_memory(op, args, kwargs)
        if is_mutable(op):
            with self:
                return mutation.record(self, op, args, kwargs)
        result = self._decompose(op, args, kwargs)
        whole = result is NotImplemented
        if whole:
            result = self._emit(op, args, kwargs)
        elif is_composite(op):
            return result
        with self:
            if op.is_view:
                return self._as_views(result, op, args, kwargs)
            return result if whole else self._unaliased(result, args)

    def _decompose(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        """Records `op` as other ops, or returns NotImplemented if it stays whole."""
        rule = self.table.get(op)
        autocast = is_composite(op) and _autocast_reaches_inside(op)
        kept = op in getattr(self.table, "kept", ())
        if rule is None and (autocast or must_decompose(op, kept=kept)):
            rule = Decomposition(op)
        if rule is None:
            return NotImplemented
        if self.depth > _DEEPEST_DECOMPOSITION:
            raise self.refusal(
                f"the decomposition of {op} never ends",
                "A transcription must call other ops than its own, or return NotImplemented.",
            )
        self.depth += 1
        try:
            if autocast:
                with torch.overrides.enable_reentrant_dispatch(), self:
                    return rule(*args, **kwargs)
            with self:
                return rule(*args, **kwargs)
        finally:
            self.depth -= 1

    def _emit(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            self._check_random(by_name(op, args, kwargs))
        if broadcasts(op) and is_symbolic(args):
            shapes = [x.shape for x in args if isinstance(x, Tensor)]
            shapes = [args[1]] if op is aten.expand.default else shapes
            with self:
                args = [stretched(x, shapes) if isinstance(x, Tensor) else x for x in args]
        args, kwargs = self.nodes((args, kwargs))
        graphs, parent = self.graphs, self.graphs.body.parent
        if op is aten._local_scalar_dense.default and parent and (x := graphs.hoisted(args[0])):
            # Python may be about to branch on it, as it can in the graph around.
            with graphs.inside(parent):
                return self._call(op, (x,), kwargs)
        return self._call(op, args, kwargs)

    def _call(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        if not _READS_DATA.isdisjoint(op.tags) and self._are_constant(op, args, kwargs):
            result = self.graphs.evaluate(op, args, kwargs)
            return pytree.tree_map_only(Tensor, self._literal, result)
        detach = self.grad and not torch.is_grad_enabled()
        result = self.values(self.graphs.call(op, args, kwargs, detach=detach))
        return tuple(result) if len(results_of(op)) > 1 else result

    def _addressing_memory(self, op: OpOverload, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """`as_strided` may read outside a view, so it is given the whole tensor behind it."""
        x, slot = args[0], self.aliases.slot(args[0])
        if slot.root in self.oddly_laid_out or not (
            self.fakes.is_our_fake(x) or x.storage_offset() == 0
        ):
            raise self.refusal(
                "as_strided addresses the memory of an input that is itself a view",
                "Pass a clone, or use unfold, diagonal or slicing instead.",
            )
        if op is not aten.as_strided.default or not slot.is_plain_view:
            return args, kwargs
        whole = self.aliases.assign(
            self.fakes.like(self.aliases.read(slot.root).meta["val"]), slot.root
        )
        given = by_name(op, args, kwargs)
        offset = given.get("storage_offset")
        return (whole, *args[1:3], x.storage_offset() if offset is None else offset), {}

    def _check_random(self, arguments: dict[str, object]) -> None:
        if arguments.get("generator") is not None:
            raise self.refusal(
                f"{self.origin().place} uses its own torch.Generator, which a graph can't hold",
                "Leave the generator out, or draw the numbers outside and pass them in.",
            )
        attends_without_dropout = "query" in arguments and not arguments.get("dropout_p")
        if self.reseeded and not attends_without_dropout:
            raise self.refusal(
                "the model seeds torch's generator, and a graph can't repeat that on each call",
                "Call torch.manual_seed outside the model.",
            )

    def _are_constant(self, op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
        leaves = pytree.tree_leaves((args, kwargs))
        if op is aten.index.Tensor and all(
            index is None or index.meta["val"].dtype != torch.bool for index in args[1]
        ):
            return False
        nodes = [leaf for leaf in leaves if isinstance(leaf, Node)]
        return all(map(self.graphs.is_constant, nodes)) and not is_symbolic(leaves)

    def _is_incidental_detach(self, x: Tensor) -> bool:
        """torch's Python bindings detach what a factory such as `zeros` has just made."""
        if self.called.startswith("detach") or not self.fakes.is_our_fake(x):
            return False
        return self.nodes(x) not in self.graphs.differentiable

    def _literal(self, value: Tensor) -> Tensor:
        """A tensor written out in the model. The graph copies it, so each call gets a fresh one."""
        if self.fakes.is_our_fake(value):
            return value
        with without_dispatch_modes():
            value = value.detach().clone()
            number = value.item() if value.ndim == 0 and not value.is_complex() else None
        if number is not None:
            options = {"dtype": value.dtype, "device": value.device}
            return self._emit(aten.scalar_tensor.default, (number,), options)
        return self.values(
            self.graphs.call(aten.clone.default, (self.graphs.add_literal(value),), {})
        )

    def _as_views(self, result: Any, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        def link(tensor: Tensor, index: int | None) -> Tensor:
            grad_enabled = torch.is_grad_enabled() or not self.grad
            grad_enabled &= self.flags.get(id(args[0]), True)
            view = View(op, tuple(args[1:]), kwargs, index, grad_enabled)
            return self.aliases.as_view(tensor, args[0], view)

        if is_composite(op) and not self._shares_memory(result, args[0]):
            return result
        if isinstance(result, Tensor):
            return link(result, None)
        return [link(tensor, index) for index, tensor in enumerate(result)]

    def _shares_memory(self, result: object, base: Tensor) -> bool:
        val = self.graphs.local(self.aliases.node(base)).meta["val"]
        return all(is_alias_of(x, val) for x in pytree.tree_leaves(result))

    def _unaliased(self, result: object, args: Args) -> object:
        """The op makes new tensors, so its decomposition may not hand back one of its inputs."""
        slot = self.aliases.slot
        taken = [slot(x).root for x in pytree.tree_leaves(args) if isinstance(x, Tensor)]

        def fresh(tensor: Tensor) -> Tensor:
            if slot(tensor).root in taken:
                return tensor.clone()
            taken.append(slot(tensor).root)
            return tensor

        return pytree.tree_map_only(Tensor, fresh, result)


def _autocast_reaches_inside(op: OpOverload) -> bool:
    """Autocast has no rule for `op` itself, so in eager it acts on the ops that `op` calls."""
    with torch.overrides.enable_reentrant_dispatch():
        devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    keys = (getattr(torch.DispatchKey, f"Autocast{device.upper()}") for device in devices)
    return any(not op.has_kernel_for_dispatch_key(key) for key in keys)


def _is_limit_of_tracing(error: RuntimeError) -> bool:
    signs = ("symbolic sizes", "SymInt", "fake impl", "Meta kernel", "meta tensor")
    return isinstance(error, _NO_SHAPE_RULE) or any(sign in str(error) for sign in signs)
