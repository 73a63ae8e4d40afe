"""Records an op that writes to its arguments as a functional op, and stores its results."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.node import map_arg

from refimpl._torch_compat import (
    Args,
    FakeTensor,
    Kwargs,
    Op,
    OpOverload,
    arguments_of,
    auto_functionalized,
    pytree,
    results_of,
)
from refimpl.decomps.checks import check, known
from refimpl.decomps.table import Decomposition
from refimpl.tracing.recording.functional import by_name, functional_variant, writes
from refimpl.tracing.recording.graphs import carries_gradient
from refimpl.tracing.recording.opaque import marked
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.recording.views import Footprint

aten = torch.ops.aten

# Eager lets these write to an expanded tensor. Beside each: how many arguments say where.
_FILLS: dict[Op, int] = {
    aten.fill_.Scalar: 0,
    aten.zero_: 0,
    aten.masked_fill_: 1,
    aten.index_put_: 1,
    aten.index_fill_: 2,
}


def record(recorder: Recorder, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    if op is aten.resize_.default or op is aten.resize_as_.default:
        return _resize(recorder, args[0], args[1] if op is aten.resize_.default else args[1].shape)
    if op is aten.set_.source_Tensor and not _is_tracked(recorder):
        return rebind(recorder, *args)
    if op is aten.set_.source_Tensor:
        view = aten.alias(args[1])
        recorder.aliases.slot(view).is_rebound = recorder.aliases.is_given(args[0])
        return _reshape_in_place(recorder, args[0], view)
    if op is aten.copy_.default:
        # `aten.copy` would do, but torch can't differentiate it.
        target, source = args[:2]
        value = source.to(target.device, target.dtype).expand(target.shape).clone()
        _store_in_place(recorder, target, value, _footprint(recorder, op, args, kwargs))
        return target
    variant = functional_variant(op)
    if variant is None or op in recorder.table:
        return _without_variant(recorder, op, args, kwargs)
    if torch.Tag.inplace_view in op.tags:
        return _reshape_in_place(recorder, args[0], variant(*args, **kwargs))

    given = by_name(op, args, kwargs)
    written = [argument for argument in arguments_of(op) if writes(argument)]
    outs = [argument.name for argument in written if argument.is_out]
    options = {name: value for name, value in kwargs.items() if name not in outs}
    accepted = {argument.name for argument in arguments_of(variant)}
    if outs and "device" in accepted:
        options = {"dtype": given[outs[0]].dtype, "device": given[outs[0]].device} | options
    # The two schemas may differ in their defaults, as `bernoulli_`'s and `bernoulli`'s do.
    omitted = [a for a in arguments_of(op)[len(args) :] if not a.kwarg_only]
    needed = [a for a in arguments_of(variant)[len(args) :] if not a.has_default_value()]
    results = variant(*args, *(a.default_value for a in omitted[: len(needed)]), **options)
    results = list(results) if len(results_of(variant)) > 1 else [results]

    # A variant returns the op's own results first, then the arguments updated on the side.
    returned = [a for a in written if a.is_out or op.overloadpacket.__name__.endswith("_")]
    returned = returned if outs else returned[:1]
    aside = [argument for argument in written if argument not in returned]
    own, updates = results[: len(results) - len(aside)], results[len(results) - len(aside) :]
    footprint = _footprint(recorder, op, args, kwargs)
    for argument, value in zip(returned, own, strict=False):
        targets, values = pytree.tree_leaves(given[argument.name]), pytree.tree_leaves(value)
        for target, new in zip(targets, values, strict=True):
            _store_result(recorder, target, new, footprint, resizes=argument.is_out)
    with torch.no_grad():
        for argument, value in zip(aside, updates, strict=True):
            store(recorder, given[argument.name], value)
    own = [given[argument.name] for argument in returned] or own
    return None if not results_of(op) else own[0] if len(own) == 1 else tuple(own)


def store(
    recorder: Recorder, target: Tensor, value: Tensor, footprint: Footprint | None = None
) -> None:
    slot = recorder.aliases.slot(target)
    _check_is_local(recorder, target)
    if footprint is None and slot.overlaps:
        footprint = Footprint(value.new_ones(value.shape, dtype=torch.bool), may_repeat=False)
    recorder.aliases.write(slot, value, tracked=_is_tracked(recorder), footprint=footprint)


def _store_in_place(
    recorder: Recorder, target: Tensor, value: Tensor, footprint: Footprint | None = None
) -> None:
    store(recorder, target, value, footprint)
    slot = recorder.aliases.slot(target)
    # Autograd also misses a write that is part of another op, as batch norm's to its statistics.
    if not (slot.hides_writes or recorder.depth):
        recorder.outdated.add(slot.root)


def data_of(recorder: Recorder, x: Tensor) -> Tensor:
    data = x.data
    recorder.aliases.slot(data).is_data = True
    return data


def rebind(recorder: Recorder, target: Tensor, source: Tensor) -> Tensor:
    """`target.data = source`."""
    aliases = recorder.aliases
    _check_is_local(recorder, target)
    history = aliases.node(target)
    same_shape = target.ndim == source.ndim and all(
        known(a == b) for a, b in zip(target.shape, source.shape, strict=True)
    )
    if aliases.is_given(target) and not (same_shape and target.dtype == source.dtype):
        raise recorder.refusal(
            "assigning to .data changes the shape or dtype of an input or a weight",
            "Make the change before the trace, or use a new tensor.",
        )
    if not (same_shape and carries_gradient(source)):
        with torch.enable_grad():
            name = "a tensor whose .data changed shape"
            history = aliases.node(marked(recorder, source.detach(), target, name))
    aliases.rebind(target, source, history)
    return target


def _is_tracked(recorder: Recorder) -> bool:
    return torch.is_grad_enabled() or not recorder.grad


def _footprint(recorder: Recorder, op: OpOverload, args: Args, kwargs: Kwargs) -> Footprint | None:
    """The elements that `op` sets, if it may write to a tensor whose elements share memory."""
    leading = _FILLS.get(op, _FILLS.get(op.overloadpacket))
    if leading is None and op not in (aten.copy_.default, aten.fill_.Tensor):
        return None
    target = args[0]
    if not (overlaps := recorder.aliases.slot(target).overlaps):
        return None
    if leading is None and any(view.op is aten.expand.default for view in overlaps):
        return None
    elements = target.new_full(target.shape, not leading, dtype=torch.bool)
    if leading:
        fill = getattr(aten, op.overloadpacket.__name__.removesuffix("_"))
        elements = fill(elements, *args[1 : 1 + leading], elements.new_ones(()))
    return Footprint(elements, may_repeat=not by_name(op, args, kwargs).get("accumulate"))


def _check_is_local(recorder: Recorder, target: Tensor) -> None:
    if recorder.aliases.slot(target).root.body is not recorder.graphs.body:
        raise recorder.refusal(
            f"{recorder.origin().place} writes, inside a branch or loop, to a tensor from outside",
            "Write to a clone, and return it from the body.",
        )


def _store_result(
    recorder: Recorder, target: Tensor, value: Tensor, footprint: Footprint | None, *, resizes: bool
) -> None:
    if not torch.can_cast(value.dtype, target.dtype):
        raise RuntimeError(f"a result of type {value.dtype} can't be written to {target.dtype}")
    value = value.to(target.dtype)
    sizes = list(zip(target.shape, value.shape, strict=False))
    if resizes and not (target.ndim == value.ndim and all(known(a == b) for a, b in sizes)):
        _reshape_in_place(recorder, target, value)
        return
    message = f"a result of shape {list(value.shape)} can't be written to {list(target.shape)}"
    for fits in (target.ndim == value.ndim, *(a == b for a, b in sizes)):
        check(fits, message)
    _store_in_place(recorder, target, value, footprint)


def _reshape_in_place(recorder: Recorder, target: Tensor, view: Tensor) -> Tensor:
    slot = recorder.aliases.slot(target)
    given = slot.base is None and slot.body is not None and slot.node.op == "placeholder"
    if given or not isinstance(target, FakeTensor):
        if view.shape != target.shape or view.stride() != target.stride():
            raise recorder.refusal(
                f"{recorder.origin().place} changes the shape of an input or a weight in place",
                "Make a new tensor of that shape, with an op that has no trailing underscore.",
            )
        recorder.aliases.assign(target, recorder.aliases.slot(view))
    else:
        recorder.aliases.become(target, view)
    return target


def _resize(recorder: Recorder, target: Tensor, shape: Sequence[int]) -> Tensor:
    count = math.prod(shape)
    flat = target.reshape(-1)
    if not known(count <= flat.numel()):
        flat = torch.cat([flat, flat.new_zeros(count)])
    return _reshape_in_place(recorder, target, flat.narrow(0, 0, count).view(shape))


def _without_variant(recorder: Recorder, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    result = recorder.table.get(op, Decomposition(op))(*args, **kwargs)
    if result is not NotImplemented:
        return result
    if op.namespace == "aten":
        raise recorder.refusal(
            f"{op} writes to its arguments and has no functional form",
            "Restate it in other ops with refimpl.transcribes.",
        )
    given = by_name(op, args, kwargs)
    targets = [given.get(argument.name) for argument in arguments_of(op) if writes(argument)]
    nodes = map_arg(recorder.nodes(given), recorder.graphs.local)
    own = recorder.fakes.run(op, **map_arg(nodes, lambda node: node.meta["val"]))
    val = (
        *(own if isinstance(own, tuple) else [own]),
        *pytree.tree_map_only(Tensor, recorder.fakes.like, targets),
    )
    results = recorder.values(recorder.graphs.add(auto_functionalized, (op,), nodes, val))
    own = results[: -len(targets)]
    updates = pytree.tree_leaves(results[-len(targets) :])
    for target, value in zip(pytree.tree_leaves(targets), updates, strict=True):
        if target is not None:
            _store_in_place(recorder, target, value)
    return own[0] if len(own) == 1 else tuple(own)
