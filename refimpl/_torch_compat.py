"""Every private torch API that refimpl uses, so that a new torch release has one file to break."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from importlib import import_module
from types import CellType, FunctionType
from typing import Any

import sympy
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
    from torch._C import DisableTorchFunction, DispatchKey, DispatchKeySet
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

_MARKS = ("_is_", "_dynamo", "_has_dynamo")
_OF_FAKES = {*FakeTensor.__annotations__, "_debug_trace"}
MODULE_TABLES = ("_parameters", "_buffers", "_modules")

# The ops that only some of the supported releases have.
HAS_CHOLESKY = hasattr(torch.ops.aten, "cholesky")
HAS_LANCZOS = hasattr(torch.ops.aten, "_upsample_lanczos2d_aa")
HAS_LINEAR_CROSS_ENTROPY = hasattr(torch.nn.functional, "linear_cross_entropy")


class DispatchMode(TorchDispatchMode):
    """A mode whose `__torch_dispatch__` torch leaves as it is, and so never imports Dynamo for."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


_FACTS = ("axioms", "divisible", "size_like", "var_to_range", "replacements")


class SizeFacts(ShapeEnv):
    """A shape environment that can learn, forget and look up a fact, with no guard."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.ranges_when_pinned: dict[sympy.Symbol, ValueRanges[Any]] = {}

    def static_value(self, expr: sympy.Basic) -> sympy.Basic | None:
        if expr.is_number or expr in (sympy.true, sympy.false):
            return expr
        quick = self._maybe_fast_eval_comparison(expr)
        return quick if quick is not None else self._maybe_evaluate_static(expr)

    def learn(self, fact: sympy.Basic, message: str) -> None:
        super().guard_or_defer_runtime_assert(fact, message)

    def pin(self) -> None:
        """Stops the present symbols from being replaced, which would rewrite every earlier node."""
        self.ranges_when_pinned = self.var_to_range | self.ranges_when_pinned

    def _set_replacement(self, a: sympy.Symbol, tgt: sympy.Expr, msg: str) -> None:
        if a not in self.ranges_when_pinned:
            super()._set_replacement(a, tgt, msg)

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """Drops what is learnt inside, except of the symbols that are made there."""
        before = {name: copy(getattr(self, name)) for name in _FACTS}
        asserts = {key: list(value) for key, value in self.deferred_runtime_asserts.items()}
        guards = list(self.guards)
        try:
            yield
        finally:
            outer = set(before["var_to_range"])
            for name in ("var_to_range", "replacements"):
                before[name] |= {s: v for s, v in getattr(self, name).items() if s not in outer}
            for name, value in before.items():
                setattr(self, name, value)
            self.deferred_runtime_asserts, self.guards = asserts, guards
            self._clear_caches()

    def _clear_caches(self) -> None:
        self._version_counter += 1
        # In torch 2.11 a SymNode caches nothing.
        if hasattr(self, "_replacements_version_counter"):
            self._replacements_version_counter += 1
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
    twin = FunctionType(function.__code__, names, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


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

# No kernel has this key, and it lies below the Python one. `plain.data = tensor` copies every key
# but that one, and calls no hook: with this key, ops on such a tensor raise rather than read it.
_NO_KERNEL = DispatchKeySet(torch._C._dispatch_key_parse("CustomRNGKeyId"))
_ABOVE_KERNELS = (
    _NO_KERNEL | DispatchKeySet(DispatchKey.Python) | DispatchKeySet(DispatchKey.ADInplaceOrView)
)
no_torch_function = torch._C._disabled_torch_function_impl


def on_storage() -> Any:
    """A context in which ops on a tensor subclass run torch's own kernels on its storage."""
    return torch._C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS)


def subclass_over(cls: Any, plain: torch.Tensor) -> Any:
    """An instance of `cls`, which has a `__torch_dispatch__`, over the storage of `plain`."""
    tensor = torch.Tensor._make_wrapper_subclass(
        cls, (), dtype=plain.dtype, _extra_dispatch_keys=_NO_KERNEL
    )
    with on_storage():
        tensor.set_(plain.untyped_storage(), plain.storage_offset(), plain.shape, plain.stride())
    return with_bits_of(plain, tensor)


def subclass_view(cls: Any, view: torch.Tensor) -> Any:
    """The same for a view that was taken of such an instance `on_storage`, and so has its keys."""
    return torch.Tensor._make_subclass(cls, view)


def with_bits_of(model: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, lazily conjugated or negated if `model` is."""
    if model.is_conj() or model.is_neg():
        torch._C._set_conj(tensor, model.is_conj())
        torch._C._set_neg(tensor, model.is_neg())
    return tensor


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """`isinstance(tensor, nn.Parameter)` then holds, whatever its class."""
    tensor._is_param = True


def copy_gradient_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(source, name)) is not None:
            setattr(target, name, hooks)


def convert_tensors(module: torch.nn.Module, convert: Callable[[Any], Any]) -> None:
    module._apply(convert)


def names_set_by_hooks(module: torch.nn.Module) -> list[Any]:
    """The weights that `weight_norm`, `spectral_norm` and `prune` compute before each call."""
    hooks = vars(module).get("_forward_pre_hooks", {}).values()
    return [getattr(hook, "name", getattr(hook, "_tensor_name", None)) for hook in hooks]


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Those that a model has set: not a fake's own, nor the marks of torch and transformers."""
    is_fake = isinstance(tensor, FakeTensor)
    return {
        name: value
        for name, value in vars(tensor).items()
        if not (name.startswith(_MARKS) or (is_fake and (name in _OF_FAKES or "_memo" in name)))
    }


def forget_tensors(program: torch.export.ExportedProgram) -> None:
    """Leaves the graph and its signature, for a caller that brings the weights itself."""
    program.state_dict.clear()
    program.constants.clear()
    program._example_inputs = None


def address_of(tensor: torch.Tensor) -> int:
    """`data_ptr()` without its side effects, such as giving a lazy clone memory of its own."""
    return storage_address(tensor) + int(tensor.storage_offset()) * tensor.element_size()


def version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def tensors_sharing(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata) - 1


def run_composite(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Eager's own kernel, where `op.decompose` would prefer a restatement in Python."""
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def arguments_of(op: OpOverload) -> list[Any]:
    return op._schema.arguments


def is_mutable(op: OpOverload) -> bool:
    return op._schema.is_mutable


def results_of(op: OpOverload) -> list[Any]:
    return op._schema.returns


lazy_clone = torch._lazy_clone
storage_address = torch._C._data_address  # type: ignore[attr-defined]

__all__ = [
    "HAS_CHOLESKY",
    "HAS_LANCZOS",
    "HAS_LINEAR_CROSS_ENTROPY",
    "MODULE_TABLES",
    "ConstantSource",
    "CustomOpDef",
    "DataDependentOutputException",
    "DerivedDim",
    "DimHint",
    "DisableTorchFunction",
    "DispatchKey",
    "DispatchMode",
    "DynamicOutputShapeException",
    "FakeImplCtx",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "IntWrapper",
    "OpOverload",
    "OpOverloadPacket",
    "SizeFacts",
    "TorchDispatchMode",
    "UnsupportedOperatorException",
    "ValueRanges",
    "address_of",
    "arguments_of",
    "associative_scans",
    "attributes_of",
    "auto_functionalized",
    "below_autograd",
    "check_dynamic_shapes",
    "combine_args",
    "constrain_size",
    "control_flow_without_dynamo",
    "convert_tensors",
    "copy_gradient_hooks",
    "corrections",
    "enable_python_dispatcher",
    "fake_tensor_log",
    "forget_tensors",
    "fp32_precision_of",
    "global_forward_hooks",
    "has_kernel",
    "has_kernel_for",
    "int_oo",
    "is_alias_of",
    "is_mutable",
    "lazy_clone",
    "map_dynamic_shapes",
    "mark_as_parameter",
    "masked_ops",
    "names_set_by_hooks",
    "no_torch_function",
    "on_storage",
    "ops_with_kernel",
    "pytree",
    "redispatch_function",
    "refs",
    "results_of",
    "run_composite",
    "set_ctx_getter",
    "shape_broadcasters",
    "storage_address",
    "subclass_over",
    "subclass_view",
    "sympy_functions",
    "tensors_sharing",
    "upstream_decompositions",
    "version_of",
    "with_bits_of",
    "without_dispatch_modes",
]
