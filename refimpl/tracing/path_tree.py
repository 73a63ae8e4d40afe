"""Every path through a model, found up front by giving each decision its other answers."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from refimpl.errors import TraceError
from refimpl.tracing.capturing import Capture
from refimpl.tracing.code.frames import Line
from refimpl.tracing.driving import trace_path
from refimpl.tracing.paths.decisions import Answer, Answers, BranchProfile, Path, Question

DEFAULT_MAX_PATHS = 128

# Each broadcast of two run-time sizes triples the paths, though one of the three is all but sure.
_MOST_ASSUMPTIONS_TO_DOUBT = 3


@dataclass(eq=False)
class Tree:
    """A path, and where to go on if its decision of some index should have had some answer."""

    path: Path
    forks: dict[tuple[int, Answer], "Tree"] = field(default_factory=dict)

    def __iter__(self) -> Iterator["Tree"]:
        yield self
        for fork in self.forks.values():
            yield from fork


def check_max_paths(max_paths: int) -> None:
    if type(max_paths) is not int or max_paths < 1:
        raise ValueError(f"max_paths is a positive int, not {max_paths!r}")


def all_paths(
    capture: Callable[..., Capture], max_paths: int, admit: Callable[[Path], None]
) -> Tree:
    """`admit` sees each path as it is found, and may refuse it before the rest are traced."""
    profile = BranchProfile()
    while True:
        try:
            if (tree := _explore(capture, max_paths, admit, profile)) is not None:
                return tree
        except TraceError:
            # Neither a backward pass nor a handler may cost the model its usual path.
            if profile.met_backward:
                profile = BranchProfile(
                    joins_handlers=profile.joins_handlers, serves_backward=False
                )
            elif profile.met_handler and profile.joins_handlers:
                profile = BranchProfile(
                    joins_handlers=False, serves_backward=profile.serves_backward
                )
            else:
                raise


def _explore(
    capture: Callable[..., Capture],
    limit: int,
    admit: Callable[[Path], None],
    profile: BranchProfile,
) -> Tree | None:
    """None if a later path changed which lines are branches, and so the earlier ones' questions."""
    root = Tree(trace_path(capture, {}, None, profile))
    learnt = profile.limits
    doubts = sum(d.is_assumption for d in root.path.decisions) <= _MOST_ASSUMPTIONS_TO_DOUBT
    promised: list[Answers] = [root.path.answers]
    unexplored: deque[tuple[Tree, int, Answer]] = deque()
    tree, settled = root, 0
    while True:
        admit(tree.path)
        for index, decision in list(enumerate(tree.path.decisions))[settled:]:
            if decision.others is None:
                raise TraceError(
                    "Python needs the value of a run-time number that may be anything\n"
                    f"  {decision.question.line}\n"
                    "Keep it in a tensor, bound it with torch._check, or use refimpl.compile."
                )
            for other in decision.others if doubts or not decision.is_assumption else ():
                unexplored.append((tree, index, other))
                promised.append(tree.path.answers_up_to(index, other))
        if len(promised) > limit:
            raise too_many_paths(promised, limit, profile)
        if not unexplored:
            return root
        parent, index, other = unexplored.popleft()
        forced = parent.path.answers_up_to(index, other)
        tree, settled = Tree(trace_path(capture, forced, None, profile)), index + 1
        parent.forks[index, other] = tree
        if profile.limits != learnt:
            return None


def too_many_paths(paths: Iterable[Answers], limit: int, profile: BranchProfile) -> TraceError:
    """Blames the line at which the tree of decisions forks most often."""
    given: dict[Question, set[Answer]] = {}
    for path in paths:
        for question, answer in path.items():
            given.setdefault(question, set()).add(answer)
    forks: Counter[Line] = Counter()
    for question, answers in given.items():
        forks[question.line] += len(answers) - 1
    ((line, _),) = forks.most_common(1)
    reason = profile.refused.get(line)
    return TraceError(
        f"the model has more than {limit} paths through its Python. This line multiplies them:\n"
        f"  {line}\n"
        + (f"One graph can't both run and skip its block, since {reason}.\n" if reason else "")
        + "Write it with torch.where, torch.cond or a mask, or raise max_paths."
    )
