"""Says why a call was traced or compiled again, in the user's own names."""

import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from refimpl.frontends.compiled.calls import ModelCall
from refimpl.frontends.compiled.keys import SETTINGS
from refimpl.frontends.compiled.variation import Place
from refimpl.frontends.compiled.watch import by_name
from refimpl.frontends.lowered import logger
from refimpl.tracing.inputs import kind_of_tensor
from refimpl.tracing.origin import is_library
from refimpl.tracing.state.holders import PLAIN, plain_value

_VALUES_BEFORE_A_WARNING = 8
_LONGEST_VALUE = 40


class _Fact(NamedTuple):
    """One that `varies` is a run-time value, which has no say in the trace unless it is tested."""

    key: Any
    text: str = ""
    varies: bool = False


class RecompileReasons:
    """`recompiled` has one for each compilation after the first."""

    def __init__(self) -> None:
        self.recompiled: list[str] = []
        self._last: dict[str, _Fact] | None = None
        self._values: dict[str, set[int]] = defaultdict(set)
        # No method, since JAX's caches would keep all else alive through it.
        self.compiling_again = partial(_note, self.recompiled)
        self._has_warned = False

    def drop_last(self) -> None:
        """The last program didn't get as far as XLA."""
        del self.recompiled[-1:]

    def for_trace(self, call: ModelCall, varying: Container[Place]) -> str:
        """How a call differs from the last that was traced."""
        now = dict(_facts(call, varying))
        last, self._last = self._last or now, now
        changed = [x for x in now if x in last and last[x].key != now[x].key]
        causes = [x for x in changed if not (last[x].varies and now[x].varies)]
        causes = causes or [x for x in now | last if (x in now) != (x in last)]
        tested = [] if causes else changed
        causes += tested
        if not causes:
            return "a value that varies must be a constant after all"
        for name in causes:
            if name in now and (name in tested or not now[name].varies):
                self._values[name].add(hash(now[name].key))
        name = max(causes, key=lambda name: len(self._values.get(name, ())))
        times = len(self._values.get(name, ()))
        before, after = (facts.get(name, _Fact(None)).text for facts in (last, now))
        reason = f"{name} changed" + f" from {before} to {after}" * bool(before and after)
        if times >= _VALUES_BEFORE_A_WARNING and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"refimpl.compile has traced the model {times} times because {name} "
                f"keeps changing, and each may be a compilation (the last time, {reason}). It "
                "can't be a run-time value, or the model's Python needs the value itself. Keep it "
                "to a few values, as by padding, or keep it out of the model's reach.",
                stacklevel=_callers_level(),
            )
        return reason + f", and {len(causes) - 1} more" * (len(causes) > 1)


def _note(reasons: list[str], reason: str) -> None:
    reasons.append(reason)
    logger.info("compiling again: %s", reason)


def _callers_level() -> int:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, file in enumerate(files, 1) if not is_library(file)), 1)


def _facts(call: ModelCall, varying: Container[Place]) -> Iterator[tuple[str, _Fact]]:
    kind = call.kind
    for name, x in call.containers():
        yield f"len({name})", _Fact(len(x), str(len(x)))
        yield (
            f"{name}.keys()",
            _Fact(tuple(map(plain_value, x)) if isinstance(x, dict) else type(x)),
        )
    for position, (name, x) in enumerate(call.named()):
        if position < len(call.leaves):
            yield f"type({name})", _shown(kind_of_tensor(x) if isinstance(x, Tensor) else type(x))
        if isinstance(x, Tensor) and position >= len(call.leaves) and call.shapes[position] is None:
            continue
        if isinstance(x, Tensor):
            for dim, size in enumerate(x.shape):
                yield f"{name}.shape[{dim}]", _Fact(size, str(size), (position, dim) in varying)
            for aspect in ("ndim", "dtype", "device", "requires_grad"):
                yield f"{name}.{aspect}", _shown(getattr(x, aspect))
        elif isinstance(x, PLAIN):
            is_counted = position in call.counted or (position, 0) in varying
            yield name, _shown(x)._replace(varies=is_counted)
    for name, setting in zip(SETTINGS, kind.settings, strict=True):
        yield name, _Fact(setting)
    for found, gradient in zip(call.watch.leaves, kind.gradients, strict=True):
        yield f"{found.name}.grad", _Fact(gradient, "a tensor" if gradient else "None")
    yield "the strides of an input", _Fact(kind.layouts)
    yield from (
        (name, _Fact(tuple(values))) for name, values in by_name(call.watch.all_values()).items()
    )
    # A tensor's place in the state moves with all that comes before it.
    same = [(first, place is None) for first, place in kind.identities or ()]
    yield "which inputs are the same tensor", _Fact(tuple(same))


def _shown(value: object) -> _Fact:
    text = value.__name__ if isinstance(value, type) else repr(value)
    return _Fact(plain_value(value) or value, text if len(text) <= _LONGEST_VALUE else "")
