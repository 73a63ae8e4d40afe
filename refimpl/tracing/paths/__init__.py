"""Traces a model whose Python branches on its data, one path at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from refimpl.tracing.capturing import Capture
from refimpl.tracing.paths.chooser import Chooser, NeedsPlainValues, Symbols
from refimpl.tracing.paths.decisions import Answer, Lessons, Path, Question, Retrace


def trace_path(
    capture: Callable[..., Capture],
    forced: Mapping[Question, Answer],
    inputs: Sequence[Any] | None,
    lessons: Lessons,
) -> Path:
    """Calls `capture(shape_env=...)` for the path with the `forced` answers that `inputs` take."""
    symbols = Symbols.ALL
    while True:
        chooser = Chooser(forced, inputs, lessons, symbols)
        try:
            captured = capture(shape_env=chooser)
        except NeedsPlainValues:
            symbols = Symbols(symbols - 1)
        except Retrace:
            continue
        else:
            decisions, raised = tuple(chooser.decisions), chooser.raised
            traceback = raised.__traceback__ if raised else None
            return Path(captured, decisions, raised, chooser.quotes_data, traceback, lessons)
