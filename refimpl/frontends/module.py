"""The module that `compile` returns: the user's own in everything but the call.

A stand-in is an instance of a subclass of the model's class, over the model's own `__dict__`. So it
has the model's state and methods, and in those methods `self(x)` is the compiled call.

Pickles name this module and `CompiledModule`, so both stay where they are.
"""

import copy
import inspect
import sys
from abc import ABCMeta
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from operator import attrgetter
from types import MethodType
from typing import Any, Protocol, SupportsIndex

import torch
from torch import nn
from torch.jit import ScriptModule

from refimpl._torch_compat import CALL_TABLES, FORWARD_TABLES, new_call_tables
from refimpl.frontends.methods import Methods, self_of
from refimpl.tracing.state.holders import StandIn

# What a stand-in doesn't share. The prefix keeps clear of the names that models use.
_SLOTS = ("_refimpl_model", "_refimpl_forward", "_refimpl_programs", *CALL_TABLES)
_call_tables = attrgetter(*CALL_TABLES)
# The stand-in whose `forward` is being reached through `__call__`.
_CALLED: ContextVar[Any] = ContextVar("called", default=None)


class CompiledModel(Protocol):
    """What a stand-in needs of a `CompiledFunction`, whose module imports this one."""

    @property
    def compilations(self) -> int: ...

    def __call__(self, /, *args: object, **kwargs: object) -> object: ...

    def explain(self) -> str: ...

    def like(self, model: Callable[..., object]) -> "CompiledModel": ...


def stand_in_for(
    model: nn.Module, compiled: CompiledModel, methods: Methods | None = None
) -> "CompiledModule":
    return _attach(object.__new__(_class_for(model)), model, compiled, methods or Methods())


class _Programs:
    """`whole` holds the model's hooks and its own `__call__`, which a call of `forward` skips."""

    def __init__(self, model: nn.Module, whole: CompiledModel, methods: Methods) -> None:
        self.whole, self.methods = whole, methods
        self._parts: dict[int, CompiledModule] = {}
        self._model = model
        self._bare: tuple[Callable[..., object], CompiledModel] | None = None

    def of_forward(self) -> tuple[Callable[..., object], CompiledModel]:
        """The eager function and the compiled one."""
        model = self._model
        has_hooks = any(getattr(model, name) for name in FORWARD_TABLES)
        if not has_hooks and model.__class__.__call__ is nn.Module.__call__:
            return model, self.whole
        if self._bare is None or self._bare[0] != model.forward:
            self._bare = model.forward, self.whole.like(model.forward)
        return self._bare

    def handed_on(self, found: Any) -> object:
        """An attribute of the model. A part that may do a method's work comes as its stand-in."""
        if isinstance(found, MethodType) and self._is_part(found.__self__):
            return MethodType(found.__func__, self._stand_in(found.__self__))
        if self._is_part(found) and self.methods.hands_on_to(found):
            return self._stand_in(found)
        return found

    def taken_back(self, value: Any) -> object:
        """The model stays eager if a method stores a part that it was handed."""
        is_part = (
            isinstance(value, CompiledModule) and self._parts.get(id(value._refimpl_model)) is value
        )
        return value._refimpl_model if is_part else value

    def _is_part(self, value: object) -> bool:
        is_plain = isinstance(value, nn.Module) and not isinstance(value, StandIn | ScriptModule)
        return is_plain and value is not self._model and not torch.compiler.is_exporting()

    def _stand_in(self, part: Any) -> "CompiledModule":
        if id(part) not in self._parts:
            present = set(map(id, self._model.modules()))
            self._parts = {key: x for key, x in self._parts.items() if key in present}
            self._parts[id(part)] = stand_in_for(part, self.whole.like(part), self.methods)
        return self._parts[id(part)]

    def _used(self) -> list[CompiledModel]:
        own = [self.whole, self._bare[1]] if self._bare else [self.whole]
        parts = [x for part in self._parts.values() for x in part._refimpl_programs._used()]
        return [each for each in own + parts if each.compilations]

    def compilations(self) -> int:
        return sum(each.compilations for each in self._used())

    def explain(self) -> str:
        return "\n\n".join(each.explain() for each in self._used() or [self.whole])


class CompiledModule(StandIn, nn.Module):
    """The first base of each stand-in's class. The model's class is the second."""

    _refimpl_model: nn.Module
    _refimpl_forward: Callable[..., object] | None
    _refimpl_programs: _Programs

    def __new__(cls, /, *args: object, **kwargs: object) -> Any:
        """A method that builds another of its own kind, as `from_pretrained` does, gets a model."""
        if cls is CompiledModule:
            return object.__new__(_Unpickled)
        return cls.__bases__[1](*args, **kwargs)

    def __init_subclass__(cls) -> None:
        """The model's own might register the subclass, or ask for arguments."""

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        token = _CALLED.set(self)
        try:
            if any(_call_tables(self)):
                return nn.Module.__call__(self, *args, **kwargs)
            # Global hooks then run once, around the model.
            return self.forward(*args, **kwargs)
        finally:
            _CALLED.reset(token)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries key tables on it, and `parametrize` changes it."""
        return self._refimpl_model.__class__

    @property
    def compilations(self) -> int:
        if _is_asked_by_model(self, "compilations"):
            return _of_model(self, "compilations")
        return self._refimpl_programs.compilations()

    @property
    def explain(self) -> Any:
        if _is_asked_by_model(self, "explain"):
            return _of_model(self, "explain")

        def explain(*args: object, **kwargs: object) -> Any:
            if (args or kwargs) and hasattr(self._refimpl_model, "explain"):
                return _of_model(self, "explain")(*args, **kwargs)
            return self._refimpl_programs.explain(*args, **kwargs)

        return explain

    def __getattr__(self, name: str) -> Any:
        if name in _SLOTS:
            raise AttributeError(name)
        return self._refimpl_programs.handed_on(getattr(self._refimpl_model, name))

    def __setattr__(self, name: str, value: object) -> None:
        # Frameworks set a `forward` that wraps the last one, and the model mustn't call that.
        if name == "forward" or name in _SLOTS:
            object.__setattr__(self, name, value)
            return
        setattr(self._refimpl_model, name, self._refimpl_programs.taken_back(value))
        if name == "__class__":
            _set_class(self, _class_for(self._refimpl_model))

    def __delattr__(self, name: str) -> None:
        if name == "forward" and self._refimpl_forward is not None:
            self._refimpl_forward = None
        else:
            delattr(self._refimpl_model, name)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript reads source, so a method that scripts `self` needs the model."""
        return self._refimpl_model if self._refimpl_programs.methods.are_running() else self

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return stand_in_for, (self._refimpl_model, self._refimpl_programs.whole), _own_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_original" in state:
            # The first release kept everything in a `__dict__` of its own.
            _set_class(self, _class_for(state["_original"]))
            _attach(self, state["_original"], state["_compiled"], Methods())
        for name in state.keys() & set(_SLOTS):
            setattr(self, name, state[name])

    def __copy__(self) -> "CompiledModule":
        model = copy.copy(self._refimpl_model)
        twin = stand_in_for(model, self._refimpl_programs.whole.like(model))
        twin.__setstate__(_own_state(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModule":
        model = copy.deepcopy(self._refimpl_model, memo)
        # The model may lead back here.
        if id(self) not in memo:
            memo[id(self)] = stand_in_for(model, self._refimpl_programs.whole.like(model))
            memo[id(self)].__setstate__(copy.deepcopy(_own_state(self), memo))
        return memo[id(self)]


class _Unpickled(CompiledModule):
    """Has a stand-in's layout, so that it can take a stand-in's class once its model is known."""

    __slots__ = _SLOTS


class _Forward:
    """A function on the class, and a method that can be replaced on the stand-in alone."""

    def __init__(self, model: nn.Module) -> None:
        def forward(self: CompiledModule, /, *args: object, **kwargs: object) -> object:
            programs = self._refimpl_programs
            is_whole = _CALLED.get() is self
            eager, compiled = (
                (self._refimpl_model, programs.whole) if is_whole else programs.of_forward()
            )
            if torch.compiler.is_exporting():
                return eager(*args, **kwargs)
            return programs.methods.call(self, compiled, eager, args, kwargs)

        # Not `functools.wraps`: accelerate follows `__wrapped__` to the end, and keeps that.
        forward.__doc__ = model.forward.__doc__
        forward.__qualname__ = f"{model.__class__.__qualname__}.forward"
        with suppress(ValueError):
            forward.__signature__ = _with_self(inspect.signature(model.forward))  # type: ignore[attr-defined]
        self._function = forward

    def __get__(self, stand_in: CompiledModule | None, owner: type | None = None) -> object:
        if stand_in is None:
            return self._function
        replacement = stand_in._refimpl_forward
        return MethodType(self._function, stand_in) if replacement is None else replacement

    def __set__(self, stand_in: CompiledModule, value: Callable[..., object]) -> None:
        stand_in._refimpl_forward = value


def _with_self(bound: inspect.Signature) -> inspect.Signature:
    parameters = list(bound.parameters.values())
    kind = min([inspect.Parameter.POSITIONAL_OR_KEYWORD, *(each.kind for each in parameters)])
    name = "self_" if "self" in bound.parameters else "self"
    return bound.replace(parameters=[inspect.Parameter(name, kind), *parameters])


def _apply_to_model(self: CompiledModule, fn: Callable[[nn.Module], None]) -> CompiledModule:
    """Initialisers often ask whether `type(module) is nn.Linear`."""
    self._refimpl_model.apply(fn)
    return self


def _class_for(model: nn.Module) -> type[CompiledModule]:
    base = model.__class__
    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__slots__": _SLOTS, "forward": _Forward(model)}
    if base.apply is nn.Module.apply:
        members["apply"] = _apply_to_model
    # This goes round the model's metaclass, which might register the subclass.
    plain: Any = ABCMeta if isinstance(base, ABCMeta) else type
    return plain.__new__(type(base), base.__name__, (CompiledModule, base), members)


_set_class = vars(object)["__class__"].__set__


def _attach(
    stand_in: CompiledModule, model: nn.Module, compiled: CompiledModel, methods: Methods
) -> CompiledModule:
    object.__setattr__(stand_in, "__dict__", vars(model))
    stand_in._refimpl_model, stand_in._refimpl_forward = model, None
    stand_in._refimpl_programs = _Programs(model, compiled, methods)
    methods.add(stand_in)
    stand_in.__setstate__(new_call_tables())
    return stand_in


def _own_state(stand_in: CompiledModule) -> dict[str, object]:
    state = {name: getattr(stand_in, name) for name in CALL_TABLES}
    forward = stand_in._refimpl_forward
    # A method is pickled by its name, which would find the same one again.
    is_restored = forward == MethodType(type(stand_in).forward, stand_in)
    return state | {"_refimpl_forward": None if is_restored else forward}


def _is_asked_by_model(stand_in: CompiledModule, name: str) -> bool:
    """Whether a name that we share with the model is being looked up by one of its methods."""
    return hasattr(stand_in._refimpl_model, name) and self_of(sys._getframe(2)) is stand_in


def _of_model(stand_in: CompiledModule, name: str) -> Any:
    model = stand_in._refimpl_model
    found = getattr(model, name)
    is_method = isinstance(found, MethodType) and found.__self__ is model
    return MethodType(found.__func__, stand_in) if is_method else found
