"""Every private torch API that refimpl uses, so that a new torch release has one file to break."""

from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from types import CellType, FunctionType
from typing import Any

import torch

from refimpl.errors import RefimplError

_OLDEST, _NEWEST = (2, 11), (2, 14)
_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))


def _unsupported(reason: object) -> RefimplError:
    return RefimplError(
        f"refimpl needs torch 2.11 to 2.14, and can't use the installed {torch.__version__}: "
        f"{reason}. Install one with: pip install 'torch>=2.11,<2.15'"
    )


if not _OLDEST <= _RELEASE <= _NEWEST:
    raise _unsupported("tracing rests on private parts of torch, which change with each release")

try:
    from torch import _refs as refs
    from torch._C import DisableTorchFunction, DispatchKey
    from torch._C import _AutoDispatchBelowADInplaceOrView as below_autograd
    from torch._C import _dispatch_get_registrations_for_dispatch_key as ops_with_kernel
    from torch._C import _dispatch_has_kernel as has_kernel
    from torch._C import _dispatch_has_kernel_for_dispatch_key as has_kernel_for
    from torch._C import _get_fp32_precision_getter as fp32_precision_of
    from torch._C import _is_alias_of as is_alias_of  # type: ignore[attr-defined]
    from torch._decomp import decomposition_table as upstream_decompositions
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.source import ConstantSource
    from torch._higher_order_ops import utils as higher_order_utils
    from torch._higher_order_ops.auto_functionalize import auto_functionalized
    from torch._library.custom_ops import CustomOpDef
    from torch._library.fake_impl import FakeImplCtx, set_ctx_getter
    from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
    from torch._subclasses.fake_tensor import (
        DataDependentOutputException,
        DynamicOutputShapeException,
        FakeTensor,
        FakeTensorMode,
        UnsupportedOperatorException,
    )
    from torch._subclasses.fake_tensor import log as fake_tensor_log
    from torch.export.dynamic_shapes import _check_dynamic_shapes as check_dynamic_shapes
    from torch.export.dynamic_shapes import _combine_args as combine_args
    from torch.export.dynamic_shapes import _DerivedDim as DerivedDim
    from torch.export.dynamic_shapes import _DimHint as DimHint
    from torch.export.dynamic_shapes import _IntWrapper as IntWrapper
    from torch.export.dynamic_shapes import _tree_map_with_path as map_dynamic_shapes
    from torch.fx.experimental.sym_node import SymNode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv
    from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size as constrain_size
    from torch.masked import _ops as masked_ops
    from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
    from torch.utils import _pytree as pytree
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
    from torch.utils._sympy import functions as sympy_functions
    from torch.utils._sympy.numbers import int_oo
    from torch.utils._sympy.value_ranges import ValueRanges

    # The package hides this module behind a function of the same name.
    associative_scans = import_module("torch._higher_order_ops.associative_scan")
except ImportError as error:
    raise _unsupported(error) from error

global_forward_hooks = (_global_forward_pre_hooks, _global_forward_hooks)

# The ops that only some of the supported releases have.
HAS_CHOLESKY = hasattr(torch.ops.aten, "cholesky")
HAS_LANCZOS = hasattr(torch.ops.aten, "_upsample_lanczos2d_aa")
HAS_LINEAR_CROSS_ENTROPY = hasattr(torch.nn.functional, "linear_cross_entropy")


def clear_size_caches(sizes: ShapeEnv) -> None:
    """Drops all that torch has worked out from the facts in `sizes`."""
    sizes._version_counter += 1
    if hasattr(sizes, "_replacements_version_counter"):  # In torch 2.11 a SymNode caches nothing.
        sizes._replacements_version_counter += 1
    for method in vars(ShapeEnv).values():
        if hasattr(method, "cache_clear"):
            method.cache_clear()


def _without_override_check(function: Any) -> Any:
    """A copy of a function of `torch.nn.functional` that runs its body though a mode is on."""
    if not isinstance(function, FunctionType):
        return function
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = function.__globals__ | dict.fromkeys(checks, lambda *operands: False)
    # `max_pool2d` and its like only choose between two closed-over functions, which do the check.
    cells = (_without_override_check(cell.cell_contents) for cell in function.__closure__ or ())
    closure = tuple(map(CellType, cells))
    copy = FunctionType(function.__code__, names, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _redispatch_by_copy(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    return _without_override_check(function)(*args, **kwargs)


redispatch_function = getattr(torch.overrides, "redispatch_function", _redispatch_by_copy)

# Where torch broadcasts two shapes. Before 2.13, `binary_cross_entropy` takes only plain ints.
shape_broadcasters = [(torch, "broadcast_shapes"), (refs, "_broadcast_shapes")]
if hasattr(torch.nn.functional, "_infer_size"):
    shape_broadcasters.append((torch.nn.functional, "_infer_size"))

# A swap is a holder, a name and a replacement, which takes the original as its first argument.
Swap = tuple[Any, str, Callable[..., Any]]
_NO_BACKEND = object()


def _call_directly(original: Any, function: Any, args: Any, kwargs: Any = None) -> Any:
    return function(*args, **(kwargs or {}))


def _compile_unless_control_flow(original: Any, *args: Any, **kwargs: Any) -> Any:
    return args[0] if kwargs.get("backend") is _NO_BACKEND else original(*args, **kwargs)


control_flow_without_dynamo: list[Swap] = (
    [(higher_order_utils, "_hop_compile_and_call", _call_directly)]
    if hasattr(higher_order_utils, "_hop_compile_and_call")
    else [
        (higher_order_utils, "setup_compilation_env", lambda original: nullcontext(_NO_BACKEND)),
        (torch, "compile", _compile_unless_control_flow),
    ]
)


def _choose_without_guessing(original: Any, condition: SymNode, *sides: SymNode) -> SymNode:
    """torch 2.11 takes a condition with no hint for false, and hints at that side's value."""
    chosen = original(condition, *sides)
    if condition.hint is None and chosen.expr.free_symbols:
        chosen._hint = None
    return chosen


def _with_bools_as_ints(original: Any, *operands: SymNode) -> SymNode:
    """Before torch 2.13, `size - True` hands sympy a truth value, which it can't subtract."""
    return original(
        *(x.wrap_int(int(x.constant)) if type(x.constant) is bool else x for x in operands)
    )


corrections: list[Swap] = []
if _RELEASE < (2, 12):
    corrections += [(SymNode, "sym_ite", _choose_without_guessing)]
if _RELEASE < (2, 13):
    corrections += [(SymNode, name, _with_bools_as_ints) for name in ("add", "sub", "mul")]

__all__ = [
    "HAS_CHOLESKY",
    "HAS_LANCZOS",
    "HAS_LINEAR_CROSS_ENTROPY",
    "ConstantSource",
    "CustomOpDef",
    "DataDependentOutputException",
    "DerivedDim",
    "DimHint",
    "DisableTorchFunction",
    "DispatchKey",
    "DynamicOutputShapeException",
    "FakeImplCtx",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "IntWrapper",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "UnsupportedOperatorException",
    "ValueRanges",
    "associative_scans",
    "auto_functionalized",
    "below_autograd",
    "check_dynamic_shapes",
    "clear_size_caches",
    "combine_args",
    "constrain_size",
    "control_flow_without_dynamo",
    "corrections",
    "enable_python_dispatcher",
    "fake_tensor_log",
    "fp32_precision_of",
    "global_forward_hooks",
    "has_kernel",
    "has_kernel_for",
    "int_oo",
    "is_alias_of",
    "map_dynamic_shapes",
    "masked_ops",
    "ops_with_kernel",
    "pytree",
    "redispatch_function",
    "refs",
    "set_ctx_getter",
    "shape_broadcasters",
    "sympy_functions",
    "upstream_decompositions",
    "without_dispatch_modes",
]
