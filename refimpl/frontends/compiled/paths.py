"""Chooses which of a model's compiled paths a call tries, from what its failed checks showed."""

from dataclasses import dataclass, field
from functools import cache

from refimpl.errors import CheckError
from refimpl.frontends.compiled.entry import CacheEntry, Failed
from refimpl.frontends.compiled.guards import Guards
from refimpl.frontends.compiled.variation import Dims
from refimpl.runtime.scalars import OVERFLOW
from refimpl.tracing.code.frames import Line
from refimpl.tracing.origin import origin_of
from refimpl.tracing.path_tree import too_many_paths
from refimpl.tracing.paths.decisions import (
    Answer,
    BranchProfile,
    Path,
    Question,
    decision_checked_by,
    line_doubted_by,
    python_error_of,
)

# A path's score is its share of the recent calls, with a memory of about a hundred.
_FADING = 0.99


@dataclass
class Search:
    """Each failed attempt settles at least one more decision, so few paths are ever tried."""

    tried: list[CacheEntry] = field(default_factory=list)
    known: dict[Question, Answer] = field(default_factory=dict)
    doubtful: set[Question] = field(default_factory=set)
    question: Question = field(init=False)
    error: Exception | None = None

    def note(self, entry: CacheEntry, failed: Failed) -> None:
        """Raises the failure, unless it only shows that the call takes another path."""
        index = decision_checked_by(failed.check.node)
        if index is None:
            return self._note_error(entry, failed)
        self.error = None
        self.tried.append(entry)
        *passed, wrong = entry.path.decisions[: index + 1]
        self.doubtful |= {d.question for d in passed if d.in_block and d.question not in self.known}
        self.doubtful.discard(wrong.question)
        self.known |= entry.path.answers_up_to(index, failed.observed[0])
        self.question = wrong.question

    def _note_error(self, entry: CacheEntry, failed: Failed) -> None:
        """An error that the model catches, or an int that outgrows JAX's, is a path from now on."""
        self.error = failed.check.failure.exception(failed.observed)
        if kind := python_error_of(failed.check.node):
            self.error = _check_error_that_is(kind)(*self.error.args)  # type: ignore[arg-type]
        line, profile = line_doubted_by(failed.check.node), entry.path.profile
        if failed.check.what == OVERFLOW:
            origin = origin_of(failed.check.node)
            line, profile.overflows = Line(origin.file, origin.line), True
        elif line is None or failed.check.error is not CheckError:
            raise self.error
        else:
            profile.failing.add(line)
        self.tried.append(entry)
        self.question = Question(line, 0, wants_value=False)

    def allows(self, entry: CacheEntry) -> bool:
        return entry not in self.tried and not entry.path.is_ruled_out_by(self.known, self.doubtful)

    def reject_if_tried(self, path: Path) -> None:
        if any(
            (path.answers, path.speculated) == (x.path.answers, x.path.speculated)
            for x in self.tried
        ):
            raise self.error or CheckError(
                "this line takes no one side: its condition changes from one step of a `map` "
                "or loop op to the next, or with the rounding of a float\n"
                f"  {self.question.line}\nWrite it with torch.where or torch.cond."
            )


@cache
def _check_error_that_is(kind: type[Exception]) -> type[Exception]:
    """The caller's `except ZeroDivisionError` then works as it does around the eager model."""
    return type(
        CheckError.__name__,
        (CheckError, kind),
        {"__module__": CheckError.__module__, "__reduce__": lambda self: (kind, self.args)},
    )


class Paths:
    """The paths that have been traced for the calls that pass `guards`, each with these `dims`."""

    def __init__(self, first: CacheEntry, guards: Guards, dims: Dims) -> None:
        self.entries, self.likeliest = [first], first
        self.guards, self.dims, self.used = guards, dims, 0
        self._has_joined = first.path.profile.joins

    def best_for(self, search: Search) -> CacheEntry | None:
        allowed = filter(search.allows, self.entries)
        return max(allowed, key=lambda each: (each.path.raises is None, each.score), default=None)

    def add(self, entry: CacheEntry, max_paths: int, profile: BranchProfile) -> None:
        """Paths that raise have a quota of their own, so bad inputs never crowd good ones out."""
        raises = entry.path.raises is not None
        alike = [each for each in self.entries if (each.path.raises is not None) == raises]
        if len(alike) >= max_paths:
            if not raises:
                answers = (each.path.answers for each in (*alike, entry))
                raise too_many_paths(answers, max_paths, profile)
            self.entries = [each for each in self.entries if each is not alike[0]]
        self.entries = [*self.entries, entry]
        speculates_less = entry.path.speculated < self.likeliest.path.speculated
        if not raises and (speculates_less or (profile.joins and not self._has_joined)):
            # It serves what the earlier ones do, and they cost an attempt when they fail.
            self._has_joined, self.likeliest = profile.joins, entry
            entry.score = max(each.score for each in self.entries) + 1

    def credit(self, entry: CacheEntry) -> None:
        if len(self.entries) > 1:
            for each in self.entries:
                each.score *= _FADING
            entry.score += 1
            if entry.score > self.likeliest.score:
                self.likeliest = entry
