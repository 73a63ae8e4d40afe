"""Finds the compiled path that a call takes, and traces it if no call has taken it before."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from refimpl.errors import CheckError
from refimpl.frontends.executable import Failed
from refimpl.frontends.lowered import logger
from refimpl.frontends.variant import Variant
from refimpl.tracing.paths.decisions import (
    Answer,
    Answers,
    Lessons,
    Path,
    Question,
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


@dataclass
class _Search:
    """What the failed attempts of one call have shown."""

    tried: list[Route] = field(default_factory=list)
    known: dict[Question, Answer] = field(default_factory=dict)
    doubtful: set[Question] = field(default_factory=set)

    def note(self, route: Route, index: int, observed: int) -> Question:
        self.tried.append(route)
        *passed, wrong = route.path.decisions[: index + 1]
        self.doubtful |= {d.question for d in passed if d.in_block and d.question not in self.known}
        self.doubtful.discard(wrong.question)
        self.known |= route.path.answers_up_to(index, observed)
        return wrong.question

    def allows(self, route: Route) -> bool:
        return route not in self.tried and not route.path.is_ruled_out_by(self.known, self.doubtful)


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
        route, search = self._likeliest, None
        outputs = attempt(route.variant)
        while isinstance(outputs, Failed):
            index = decision_checked_by(outputs.node)
            if index is None:
                raise outputs.exception()
            search = search or _Search()
            question = search.note(route, index, outputs.observed[0])
            with self._lock:
                allowed = filter(search.allows, self.routes)
                best = max(allowed, key=lambda r: (r.path.raises is None, r.score), default=None)
                route = best or self._new(search, question, trace)
            outputs = attempt(route.variant)
        if route.path.raises is not None:
            raise self._exception(route, trace)
        if len(self.routes) > 1:
            self._credit(route)
        return outputs

    def _new(self, search: _Search, question: Question, trace: Callable[[Answers], Route]) -> Route:
        route = trace(search.known)
        if any(route.path.answers == each.path.answers for each in search.tried):
            raise CheckError(
                "this line takes no one side: its condition changes from one step of a `map` "
                "or loop op to the next, or with the rounding of a float\n"
                f"  {question.line}\nWrite it with torch.where or torch.cond."
            )
        self._add(route)
        self._recompiled.append(f"another path is taken at {question.line}")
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
