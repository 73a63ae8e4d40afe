"""Each function of torch's that a trace replaces, by its holder and its name, and the ways to."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch._functorch import eager_transforms
from torch.fx.experimental.sym_node import SymNode
from torch.utils import checkpoint

from refimpl._torch_compat.names import (
    RELEASE,
    FakeTensor,
    associative_scans,
    higher_order_utils,
    jagged_tensors,
    masked_ops,
    refs,
)
from refimpl._torch_compat.ops import Args

Place = tuple[Any, str]
# The replacement takes the original as its first argument.
Swap = tuple[Place, Callable[..., Any]]

AROUND_CHECKPOINT: Place = checkpoint, "_checkpoint_without_reentrant_generator"
ASSOCIATIVE_SCAN: Place = associative_scans, "generic_associative_scan"
BATCH_NORM: Place = torch, "batch_norm"
CHECK: Place = torch, "_check_with"
ENCODER_FORWARD: Place = nn.TransformerEncoder, "forward"
FAKE_TOLIST: Place = FakeTensor, "tolist"
FLOAT_IN_BATCH_NORM: Place = nn.modules.batchnorm, "float"
FUNC_GRAD: Place = eager_transforms, "grad_and_value_impl"
FUNC_JVP: Place = eager_transforms, "_jvp_with_argnums"
FUNC_VJP: Place = eager_transforms, "_vjp_with_argnums"
GRADIENT_NODE: Place = torch.autograd.graph, "_get_grad_fn_or_grad_acc"
INPUT_MASK: Place = masked_ops, "_input_mask"
IS_COMPILING: Place = torch.compiler, "is_compiling"
IS_EXPORTING: Place = torch.compiler, "is_exporting"
IS_INFERENCE_MODE: Place = torch, "is_inference_mode_enabled"
MANUAL_SEED: Place = torch, "manual_seed"
MODULE_CALL: Place = nn.Module, "_call_impl"
MODULE_GETATTR: Place = nn.Module, "__getattr__"
MODULE_HOOKS: Place = nn.modules.module, "BackwardHook"
MODULE_INIT: Place = nn.Module, "__init__"
MODULE_SETATTR: Place = nn.Module, "__setattr__"
REENTRANT_CHECKPOINT: Place = checkpoint.CheckpointFunction, "apply"
VALIDATE_SAMPLE: Place = torch.distributions.Distribution, "_validate_sample"

# Where torch broadcasts two shapes. Before 2.13, `binary_cross_entropy` takes only plain ints.
SHAPE_BROADCASTERS: list[Place] = [(torch, "broadcast_shapes"), (refs, "_broadcast_shapes")]
if hasattr(torch.nn.functional, "_infer_size"):
    SHAPE_BROADCASTERS.append((torch.nn.functional, "_infer_size"))

# Each function of `torch.nested` looks one of these up when it makes a jagged tensor.
JAGGED_MAKERS: list[Place] = [
    (jagged_tensors, name)
    for name in vars(jagged_tensors)
    if name.startswith(("jagged_from_", "nested_view_from_"))
]

_ABSENT, _NO_BACKEND = object(), object()


@contextmanager
def replaced(place: Place, value: object) -> Iterator[None]:
    """Sets an attribute, for every thread. Its holder may have only inherited it, or lack it."""
    holder, name = place
    own = vars(holder).get(name, _ABSENT)
    setattr(holder, name, value)
    try:
        yield
    finally:
        if own is _ABSENT:
            delattr(holder, name)
        else:
            setattr(holder, name, own)


@contextmanager
def swapped(place: Place, replacement: Callable[..., object]) -> Iterator[None]:
    """On this thread, the function at `place` calls `replacement(original, ...)`."""
    original, thread = getattr(*place), threading.get_ident()
    active = True

    @functools.wraps(original)
    def switch(*args: object, **kwargs: object) -> object:
        if active and threading.get_ident() == thread:
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    try:
        with replaced(place, switch):
            yield
    finally:
        # A module imported meanwhile may have kept a reference to the switch.
        active = False


def _relay(*args: object, _switch: Any, **kwargs: object) -> object:
    return _switch(*args, **kwargs)


@contextmanager
def rerouted(function: FunctionType, replacement: Callable[..., object]) -> Iterator[None]:
    """On this thread, `function` calls `replacement`, under whatever name it was imported.

    It gets other code for the while, so it must have no closure.
    """
    code, keywords, thread = function.__code__, function.__kwdefaults__, threading.get_ident()
    original = FunctionType(code, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = keywords

    def switch(*args: object, **kwargs: object) -> object:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    function.__kwdefaults__ = {**(keywords or {}), "_switch": switch}
    function.__code__ = _relay.__code__
    try:
        yield
    finally:
        function.__code__ = code
        function.__kwdefaults__ = keywords


def imported_function(module: str, name: str) -> FunctionType | None:
    """An optional library's function, without its decorators, if the program has imported it."""
    function = inspect.unwrap(getattr(sys.modules.get(module), name, None))  # type: ignore[arg-type]
    is_plain = isinstance(function, FunctionType) and function.__closure__ is None
    return function if is_plain and function.__module__ == module else None


@contextmanager
def without_backward_hooks(module: nn.Module) -> Iterator[None]:
    with (
        replaced((module, "_get_backward_hooks"), lambda: ([], [])),
        replaced((module, "_get_backward_pre_hooks"), list),
    ):
        yield


def applying_functions(apply: Callable[..., object]) -> Any:
    """On this thread, a `Function` is applied by `apply(original, function, *args)`.

    It takes the place of the base class's, since `Function.apply` is often bound at import.
    """
    base, thread = torch.autograd.function._SingleLevelFunction, threading.get_ident()

    def switch(function: Any, /, *args: object, **kwargs: object) -> object:
        original = super(base, function).apply
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return apply(original, function, *args, **kwargs)

    return replaced((base, "apply"), classmethod(switch))


def _call_directly(
    original: Callable[..., object], function: Callable[..., object], args: Args, kwargs: Any = None
) -> object:
    return function(*args, **(kwargs or {}))


def _compile_unless_control_flow(
    original: Callable[..., object], *args: object, **kwargs: object
) -> object:
    return args[0] if kwargs.get("backend") is _NO_BACKEND else original(*args, **kwargs)


control_flow_without_dynamo: list[Swap] = (
    [((higher_order_utils, "_hop_compile_and_call"), _call_directly)]
    if hasattr(higher_order_utils, "_hop_compile_and_call")
    else [
        ((higher_order_utils, "setup_compilation_env"), lambda original: nullcontext(_NO_BACKEND)),
        ((torch, "compile"), _compile_unless_control_flow),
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
if RELEASE < (2, 12):
    corrections += [((SymNode, "sym_ite"), _choose_without_guessing)]
if RELEASE < (2, 13):
    corrections += [((SymNode, name), _with_bools_as_ints) for name in ("add", "sub", "mul")]
