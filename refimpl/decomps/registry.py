"""The three ways to restate an op so that it asks no question about a run-time size.

`transcribes` rewrites an op as other ops, `shape_rule` describes the result of an op that stays in
the graph, and `replaces` stands in for a Python function whose checks run above the dispatcher.
Each may return `NotImplemented` to leave a call to PyTorch. Registering changes nothing in torch.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from refimpl._torch_compat import (
    CustomOpDef,
    OpOverload,
    OpOverloadPacket,
    arguments_of,
    is_mutable,
    overload_of,
    schema_of,
)

Rule = Callable[..., Any]
_F = TypeVar("_F", bound=Rule)

TRANSCRIPTIONS: dict[OpOverload, Rule] = {}
SHAPE_RULES: dict[OpOverload, Rule] = {}
SHAPE_RULES_BY_NAME: dict[str, Rule] = {}
REPLACEMENTS: dict[Rule, Rule] = {}


def overloads_of(op: object) -> list[OpOverload]:
    """The overloads that an overload, a packet or a `torch.library.custom_op` stands for."""
    if isinstance(op, OpOverload):
        return [op]
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    if isinstance(op, CustomOpDef):
        return [overload_of(op)]
    raise TypeError(
        "expected an operator such as torch.ops.aten.roll.default or a torch.library.custom_op, "
        f"got {op!r}"
    )


def transcribes(*ops: object) -> Callable[[_F], _F]:
    """Registers a function that computes `ops` from other ops, with the same signature.

    A packet stands for its overloads that write to no argument. A later registration wins.
    """
    return _registrar(TRANSCRIPTIONS, ops)


def shape_rule(*ops: object) -> Callable[[_F], _F]:
    """Registers a function that checks the arguments of `ops` and returns empty results.

    It runs on fake tensors. Of what it does, only its checks reach the graph.
    """
    return _registrar(SHAPE_RULES, ops)


def shape_rule_by_name(*names: str) -> Callable[[_F], _F]:
    """As `shape_rule`, for the ops of a library that may be imported later, or never."""

    def register(rule: _F) -> _F:
        SHAPE_RULES_BY_NAME.update(dict.fromkeys(names, rule))
        return rule

    return register


def replaces(*functions: Rule) -> Callable[[_F], _F]:
    """Registers a stand-in for functions that `__torch_function__` sees, such as `F.batch_norm`."""

    def register(replacement: _F) -> _F:
        REPLACEMENTS.update(dict.fromkeys(functions, replacement))
        return replacement

    return register


def _registrar(rules: dict[OpOverload, Rule], ops: tuple[object, ...]) -> Callable[[_F], _F]:
    if not ops:
        raise TypeError("name at least one operator, as in @transcribes(torch.ops.aten.roll)")
    overloads = []
    for op in ops:
        named = overloads_of(op)
        overloads += [each for each in named if not is_mutable(each)] or named

    def register(rule: _F) -> _F:
        if not callable(rule):
            raise TypeError(f"the rule for {overloads[0]} must be a function, got {rule!r}")
        _check_signature(rule, overloads)
        rules.update(dict.fromkeys(overloads, rule))
        return rule

    return register


def _check_signature(rule: Rule, overloads: list[OpOverload]) -> None:
    code = getattr(rule, "__code__", None)
    if code is None or code.co_flags & inspect.CO_VARARGS:
        return
    for op in overloads:
        needed = [a for a in arguments_of(op) if not (a.kwarg_only or a.has_default_value())]
        if code.co_argcount < len(needed):
            raise TypeError(f"{rule.__name__} takes too few arguments to stand for {schema_of(op)}")
