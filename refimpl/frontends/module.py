"""The module that `compile` returns: the user's own in everything but the call.

Pickles name this module and class, so both stay where they are.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from refimpl._torch_compat import STATE_TABLES


class CompiledModule(nn.Module):
    """Shares the model's own tables of parameters and children, so that no name gains a prefix."""

    _original: nn.Module
    _compiled: Any

    def __init__(self, model: nn.Module, compiled: Any) -> None:
        own = vars(self)
        own.update(vars(nn.Module()), _original=model, _compiled=compiled)
        own.update({name: vars(model)[name] for name in STATE_TABLES})
        del own["training"]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    @property
    def compilations(self) -> int:
        return self._compiled.compilations

    def explain(self) -> str:
        return self._compiled.explain()

    def train(self, mode: bool = True) -> "CompiledModule":
        self._original.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> "CompiledModule":
        self._original.apply(fn)
        return self

    def __getitem__(self, index: Any) -> Any:
        return self._original[index]  # type: ignore[index]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.load_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling look attributes up before there is an original to ask.
        if name.startswith("__") or "_original" not in vars(self):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and name not in STATE_TABLES:
            vars(self)[name] = value
        else:
            setattr(self._original, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._original, name)

    def __repr__(self) -> str:
        return f"refimpl.compile({self._original!r})"
