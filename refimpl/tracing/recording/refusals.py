"""The errors that end a trace even if the model catches them."""

from collections.abc import Callable

import sympy
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from refimpl.errors import TraceError
from refimpl.tracing.origin import is_library


class UndecidedError(TraceError, GuardOnDataDependentSymNode):
    """Python needs an answer that only the data has. Some of torch catches the second base."""

    def __init__(self, condition: sympy.Basic, message: str) -> None:
        GuardOnDataDependentSymNode.__init__(self, condition, message)


class Refusals:
    """`undecided` is the last question that the trace had no answer to."""

    def __init__(self) -> None:
        self._made: list[TraceError] = []
        self.undecided: UndecidedError | None = None

    def add(self, message: str) -> TraceError:
        self._made.append(TraceError(message))
        return self._made[-1]

    def add_undecided(self, condition: sympy.Basic, message: str) -> UndecidedError:
        self.undecided = UndecidedError(condition, message)
        self._made.append(self.undecided)
        return self.undecided

    def despite_handlers(self, call: Callable[[], object]) -> object:
        """Calls the model, and raises any refusal that it swallowed."""
        try:
            return call()
        finally:
            made, self._made = self._made, []
            for refusal in made:
                # The model went on in a handler that eager would never have entered.
                catcher = refusal.__traceback__
                if catcher is not None and not is_library(catcher.tb_frame.f_code.co_filename):
                    raise refusal from None
