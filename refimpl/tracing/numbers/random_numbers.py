"""A random number of Python's or NumPy's, of which a trace knows only the range.

A graph can't draw it again on each call. It needn't, where no number in the range would change
anything, as in `random.random() < rate` at a rate of 0.
"""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from refimpl._torch_compat import Args, Kwargs, pytree

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow")
_READS = (
    *_ARITHMETIC,
    *(f"r{name}" for name in _ARITHMETIC),
    *("neg", "pos", "abs", "round", "trunc", "floor", "ceil"),
    *("bool", "int", "index", "float", "complex", "array"),
    *("eq", "ne", "hash", "repr", "format", "reduce_ex"),
)


def range_of(name: str, args: tuple[Any, ...]) -> tuple[float, float] | None:
    """The ends of what the function `name` draws, if that is a single uniform number."""
    if name in ("random", "rand", "uniform") and not args:
        return 0.0, 1.0
    if name == "uniform" and len(args) == 2 and all(type(x) in (int, float) for x in args):
        return (args[0], args[1]) if args[0] < args[1] else None
    return None


class Undrawn:
    """Lies strictly between `low` and `high`. It is no `float`, whose value C code could read."""

    def __init__(self, low: float, high: float, refusal: Callable[[], Exception]) -> None:
        self._low, self._high, self.refusal = low, high, refusal

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise self.refusal()

    def _is_below(self, other: float) -> bool:
        if type(other) not in (int, float) or not (other <= self._low or other >= self._high):
            self._refuse()
        return other >= self._high

    def _is_above(self, other: float) -> bool:
        return not self._is_below(other)

    __lt__ = __le__ = _is_below
    __gt__ = __ge__ = _is_above

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        leaves = pytree.tree_leaves((args, kwargs))
        next(leaf for leaf in leaves if type(leaf) is cls)._refuse()


for _name in _READS:
    setattr(Undrawn, f"__{_name}__", Undrawn._refuse)


@contextmanager
def only_compared() -> Iterator[Callable[..., Undrawn]]:
    """Gives a maker of such numbers, and refuses the uses that none of their methods hears of."""
    made: list[weakref.ref[Undrawn]] = []

    def make(low: float, high: float, refusal: Callable[[], Exception]) -> Undrawn:
        made.append(weakref.ref(number := Undrawn(low, high, refusal)))
        return number

    def latest_alive() -> Undrawn | None:
        return next((x for reference in reversed(made) if (x := reference()) is not None), None)

    try:
        yield make
    except Exception as error:
        # Code that tests the type of its argument names the one that it was given.
        if (number := latest_alive()) is not None and Undrawn.__name__ in str(error):
            raise number.refusal() from None
        raise
    if latest_alive() is not None:
        gc.collect()
    if (stored := latest_alive()) is not None:
        raise stored.refusal()
