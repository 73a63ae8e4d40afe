"""Finds the compiled path that a call takes, and traces it if no call has taken it before."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from refimpl.errors import CheckError
from refimpl.frontends.executable import Failed
from refimpl.frontends.lowered import logger
from refimpl.frontends.variant import Variant
from refimpl.tracing.paths.decisions import (
    Answers,
    Lessons,
    Path,
    decision_checked_by,
)
from refimpl.tracing.paths.tree import too_many_paths

# A path's score is its share of the recent calls, with a memory of about a hundred.
_FADING = 0.99


@dataclass(eq=False)
class Route:
    path: Path
    variant: Variant
    score: float = 0

    def agrees_with(self, known: Answers) -> bool:
        return all(known.get(q, answer) == answer for q, answer in self.path.answers.items())


class Paths:
    """The paths traced for one kind of call. A failed path check says which to try next."""

    def __init__(
        self, first: Route, lessons: Lessons, max_paths: int, recompiled: list[str]
    ) -> None:
        self.routes = [first]
        self._lessons, self._max_paths, self._recompiled = lessons, max_paths, recompiled
        self._likeliest = first
        self._lock = threading.Lock()

    def accepts(self, leaves: Sequence[Any]) -> bool:
        """Sizes are fixed only before the first decision, so all the paths take the same inputs."""
        return self.routes[0].variant.accepts(leaves)

    def call(self, attempt: Callable[[Variant], Any], trace: Callable[[Answers], Route]) -> Any:
        """Each attempt settles at least one more decision, so few of the paths are ever tried."""
        route, tried = self._likeliest, []
        outputs = attempt(route.variant)
        while isinstance(outputs, Failed):
            index = decision_checked_by(outputs.node)
            if index is None:
                raise outputs.exception()
            tried.append(route)
            known = route.path.answers_up_to(index, outputs.observed[0])
            route = self._next(known, tried, trace)
            outputs = attempt(route.variant)
        if route.path.raises is not None:
            raise self._exception(route, trace)
        if len(self.routes) > 1:
            self._credit(route)
        return outputs

    def _next(self, known: Answers, tried: list[Route], trace: Callable[[Answers], Route]) -> Route:
        with self._lock:
            fits = [each for each in self.routes if each not in tried and each.agrees_with(known)]
            if fits:
                return max(fits, key=lambda each: (each.path.raises is None, each.score))
            route = trace(known)
            if any(route.path.is_same_as(each.path) for each in tried):
                raise CheckError(
                    "this line takes no one side: its condition changes from one step of a `map` "
                    "or loop op to the next, or with the rounding of a float\n"
                    f"  {list(known)[-1].line}\nWrite it with torch.where or torch.cond."
                )
            self._add(route)
            self._recompiled.append(f"another path is taken at {list(known)[-1].line}")
            logger.info("compiling again: %s", self._recompiled[-1])
            return route

    def _add(self, route: Route) -> None:
        """Paths that raise have a quota of their own, so bad inputs never crowd good ones out."""
        raises = route.path.raises is not None
        alike = [each for each in self.routes if (each.path.raises is not None) == raises]
        if len(alike) >= self._max_paths:
            if not raises:
                answers = (each.path.answers for each in (*alike, route))
                raise too_many_paths(answers, self._max_paths, self._lessons)
            self.routes = [each for each in self.routes if each is not alike[0]]
        self.routes = [*self.routes, route]

    def _exception(self, route: Route, trace: Callable[[Answers], Route]) -> Exception:
        path = trace(route.path.answers).path if route.path.quotes_data else route.path
        error = path.raises or route.path.raises
        assert error is not None
        return error.with_traceback(path.traceback)

    def _credit(self, route: Route) -> None:
        for each in self.routes:
            each.score *= _FADING
        route.score += 1
        if route.score > self._likeliest.score:
            self._likeliest = route
