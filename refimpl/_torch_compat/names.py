"""Checks the release of torch, and imports its private names."""

# ruff: noqa: F401
from importlib import import_module

import torch

from refimpl.errors import RefimplError

_OLDEST, _NEWEST = (2, 11), (2, 14)
RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))


def _unsupported(reason: object) -> RefimplError:
    return RefimplError(
        f"refimpl needs torch 2.11 to 2.14, and can't use the installed {torch.__version__}: "
        f"{reason}. Install one with: pip install 'torch>=2.11,<2.15'"
    )


if not _OLDEST <= RELEASE <= _NEWEST:
    raise _unsupported("tracing rests on private parts of torch, which change with each release")

try:
    from torch import _check as check_that
    from torch import _check_index as check_index
    from torch import _lazy_clone as lazy_clone
    from torch import _pad_packed_sequence as torchs_pad_packed_sequence
    from torch import _refs as refs
    from torch._C import DisableTorchFunction, DispatchKey, DispatchKeySet
    from torch._C import _AutoDispatchBelowADInplaceOrView as below_autograd
    from torch._C import _data_address as storage_address  # type: ignore[attr-defined]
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
    from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size as constrain_size
    from torch.masked import _ops as masked_ops
    from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
    from torch.utils import _pytree as pytree
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
    from torch.utils._sympy.interp import _run_sympy_handler as apply_outermost
    from torch.utils._sympy.numbers import int_oo
    from torch.utils._sympy.reference import PythonReferenceAnalysis
    from torch.utils._sympy.value_ranges import ValueRanges

    # The package hides this module behind a function of the same name.
    associative_scans = import_module("torch._higher_order_ops.associative_scan")
    jagged_tensors = import_module("torch.nested._internal.nested_tensor")
except ImportError as error:
    raise _unsupported(error) from error

SymNumber = torch.SymInt | torch.SymFloat | torch.SymBool

global_forward_hooks = (_global_forward_pre_hooks, _global_forward_hooks)

# The ops that only some of the supported releases have.
HAS_CHOLESKY = hasattr(torch.ops.aten, "cholesky")
HAS_LANCZOS = hasattr(torch.ops.aten, "_upsample_lanczos2d_aa")
HAS_LINEAR_CROSS_ENTROPY = hasattr(torch.nn.functional, "linear_cross_entropy")

# `map` and the scans validate with `if any(... for ...): raise`, in these functions of this folder.
CONTROL_FLOW_FOLDER, CONTROL_FLOW_VALIDATORS = "_higher_order_ops", ("_validate_input", "map")
