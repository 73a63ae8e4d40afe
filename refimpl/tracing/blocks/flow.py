"""What a function's bytecode says about a branch: which block it skips, and what outlives it."""

import dis
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import CodeType, FrameType

from refimpl.tracing.code.bytecode import GOTOS, JUMPS, RETURNS, Listing

_FILLERS = frozenset({"NOP", "NOT_TAKEN"})
_COLLECTS = frozenset({"LIST_APPEND", "SET_ADD", "MAP_ADD", "LIST_EXTEND"})
_READS_EVERY_LOCAL = frozenset({"locals", "vars", "eval", "exec"})


@dataclass(frozen=True)
class Block:
    """Code that runs if a condition equals `runs_when`, where otherwise nothing runs.

    Both sides meet at instruction `join`. In an early return they meet by returning instead:
    `join` is None, and the skipping side returns the local `returns` (or None).
    """

    runs_when: bool
    join: int | None
    returns: str | None = None


@dataclass(frozen=True)
class Fork:
    """An `if` with work on both sides. `first` is traced first, and the other starts at `other`.

    Where they meet by returning, the first ends at a `return` of a local, before that line runs.
    """

    first: Block
    other: int


class Flow(Listing):
    def block_of_if(self, at: int) -> Block | None:
        """The block guarded by the test at `at`, if the other side of that test does nothing."""
        at, sides = self._sides(at)
        for body, skip, runs_when in sides:
            if self._always_reaches(body, skip, at):
                return Block(runs_when, skip)
        for body, skip, runs_when in sides:
            returned = self.returned_at_once(skip)
            if returned is not None and self._always_reaches(body, None, at):
                return Block(runs_when, None, returned or None)
        return None

    def fork_of_if(self, at: int) -> Fork | None:
        """The two sides of the test at `at`, if they meet again and one starts a line."""
        at, sides = self._sides(at)
        common = set.intersection(*(self._reached(body) for body, _, _ in sides)) if sides else ()
        targets = {self._landing(self._successors(i)[-1]) for i in self._jumps}.intersection(common)
        # A join that comes before the test is the head of a loop around it.
        for join in [*sorted(targets, key=lambda i: (i < at, abs(i - at))), None]:
            if all(self._always_reaches(body, join, at) for body, _, _ in sides):
                for body, other, runs_when in sides:
                    can_stop = join is not None or self._only_returns_locals(body)
                    if can_stop and self._starts_line(other):
                        return Fork(Block(runs_when, join), other)
                break
        return None

    def side_that_goes_on(self, at: int) -> bool | None:
        """The answer to the test at `at`, if the other one leads straight to a `raise`."""
        _, sides = self._sides(at)
        return next((when for _, other, when in sides if self.leads_to_raise(other)), None)

    def block_of_comprehension(self, at: int) -> Block | None:
        """The body of the list comprehension whose `FOR_ITER` is at `at`."""
        end = self._successors(at)[-1]
        collects = [i for i in range(at, end) if self.name(i) in _COLLECTS | {"YIELD_VALUE"}]
        is_last = bool(collects) and self._landing(collects[-1] + 1) == at
        if is_last and self.name(collects[-1]) == "LIST_APPEND":
            return Block(True, at) if self._always_reaches(at + 1, collects[-1], at, 1, 1) else None
        return None

    def only_appends_to(self, local: str, head: int) -> bool:
        """Whether the loop at `head` uses a local for nothing but its `append`."""
        body = range(head, self._successors(head)[-1])
        reads = [at for at in body if local in self.reads(at)]
        is_private = local not in self.live_locals(None)
        return is_private and all(self.instructions[at + 1].argval == "append" for at in reads)

    def block_of_for(self, at: int) -> Block | None:
        """The body of the loop that iterates from `at`, if it never breaks or returns."""
        head = at + 1 if self.name(at) == "GET_ITER" else at
        if self.name(head) == "FOR_ITER" and self._always_reaches(head + 1, head, at, depth=1):
            return Block(True, head)
        return None

    def only_iterates_result(self, at: int, once: bool = False) -> bool:
        """Whether the call at `at` gives its result to `for` loops and to nothing else.

        It may do so through `enumerate`. A result that can be used only `once` gets no name.
        """
        at += 2 if self.name(at) == "PRECALL" else 1
        if self._calls_enumerate(at):
            return self.only_iterates_result(at, once=True)
        if once or self.name(at) != "STORE_FAST":
            return self.name(at) == "GET_ITER"
        local = self.instructions[at].argval
        reads = [i for i in range(len(self.instructions)) if local in self._locals_of(i)[0]]
        return all(self.name(read + 1) == "GET_ITER" for read in reads)

    def adds_to(self, at: int, local: str) -> bool:
        """Whether `at` starts the statement `local += ...` or `local = local + ...`."""
        loaded = self.instructions[at].argval
        first, *others = loaded if isinstance(loaded, tuple) else (loaded,)
        depth = 1 + len(others)
        while first == local and local not in others and self._successors(at) == [at + 1]:
            at += 1
            step = self.instructions[at]
            if depth == 1 and not step.opname.startswith(("LOAD_FAST", "LOAD_G", "LOAD_DEREF")):
                return False
            depth += dis.stack_effect(step.opcode, step.arg)
            if depth <= 1:
                is_sum = step.opname == "BINARY_OP" and step.argrepr in ("+", "+=")
                return is_sum and local in self._locals_of(at + 1)[1]
        return False

    def is_in_loop(self, at: int) -> bool:
        return any(
            self.name(head) == "FOR_ITER" and at < self._successors(head)[-1]
            for head in range(at + 2)
        )

    def set_by(self, at: int, block: Block) -> set[str]:
        """The variables that the block entered from `at` may rebind."""
        pending, seen = self._successors(at), {at, block.join}
        names: set[str] = set()
        while pending:
            if (at := pending.pop()) not in seen:
                seen.add(at)
                pending += self._successors(at)
                is_cell = self.name(at) == "STORE_DEREF"
                names |= {self.instructions[at].argval} if is_cell else self._locals_of(at)[1]
        return names

    def live_locals(self, at: int | None) -> set[str]:
        """The locals that may be read from `at` on (None: after a return) before being set."""
        shared = {*self.code.co_cellvars, *self.code.co_freevars}
        if at is None:
            return shared
        if _READS_EVERY_LOCAL.intersection(self.code.co_names):
            return shared.union(self.code.co_varnames)
        return shared.union(self._liveness[at], *(self._liveness[i] for i in self._handlers))

    def _sides(self, at: int) -> tuple[int, list[tuple[int, int, bool]]]:
        """The test's jump, and for each answer: where it goes on, where the other does, and it."""
        # From Python 3.13 a comparison takes its own truth, as do those of a tuple's items.
        compares = self.name(at) == "COMPARE_OP" and "bool(" in self.instructions[at].argrepr
        constant = self.name(at - 1) in ("LOAD_CONST", "LOAD_SMALL_INT")
        with_number = constant and isinstance(self.instructions[at - 1].argval, int | float)
        if self.name(at) == "TO_BOOL" or (compares and with_number):
            at += 1
        name = self.name(at)
        if not (name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE"))):
            return at, []
        stays, jumps = (self._landing(target) for target in self._successors(at))
        jumps_when = name.endswith("TRUE")
        return at, [(jumps, stays, jumps_when), (stays, jumps, not jumps_when)]

    def _calls_enumerate(self, at: int) -> bool:
        """Whether `at` calls that builtin, whose name starts the call's source, with one value."""
        call = self.instructions[at]
        if call.opname not in ("PRECALL", "CALL") or call.arg != 1 or call.positions is None:
            return False
        loads = (i for i, name in self.called_globals.items() if name == "enumerate")
        starts = (self.instructions[i].positions or () for i in loads)
        return call.positions[::2] in (start[::2] for start in starts)

    def _reached(self, start: int) -> set[int]:
        pending, seen = [start], set()
        while pending:
            if (at := pending.pop()) not in seen:
                seen.add(at)
                pending += self._successors(at)
        return seen

    def _starts_line(self, at: int) -> bool:
        return at == min(i for i in range(at + 1) if self.line(i) == self.line(at))

    def _only_returns_locals(self, start: int) -> bool:
        returns = (at for at in self._reached(start) if self.name(at) in RETURNS)
        starts = (at - (self.name(at) == "RETURN_VALUE") for at in returns)
        return all(self.returned_at_once(at) and self._starts_line(at) for at in starts)

    @cached_property
    def _jumps(self) -> list[int]:
        return [at for at, each in enumerate(self.instructions) if each.opcode in JUMPS]

    def _landing(self, at: int) -> int:
        seen = set()
        while at not in seen and (self.name(at) in GOTOS or self.name(at) in _FILLERS):
            seen.add(at)
            (at,) = self._successors(at)
        return at

    def returned_at_once(self, at: int) -> str | None:
        """The local that `at` returns, "" for `return None`, and None for any other code."""
        first = self.instructions[at]
        if first.opname != "RETURN_CONST" and (
            first.opname not in ("LOAD_CONST", "LOAD_FAST", "LOAD_FAST_BORROW")
            or self.name(at + 1) != "RETURN_VALUE"
        ):
            return None
        if "FAST" in first.opname:
            return first.argval
        return "" if first.argval is None else None

    def _always_reaches(
        self, start: int, join: int | None, test: int, depth: int = 0, left: int = 0
    ) -> bool:
        """Whether each route from `start` gets to `join` or raises, with `left` more on the stack.

        A `while` loop rules a block out: run on a guess, it might never end.
        """
        pending, seen, arrives = [(start, depth)], set(), False
        while pending:
            at, depth = pending.pop()
            instruction = self.instructions[at]
            name = instruction.opname
            if at == join or (join is None and name in RETURNS):
                arrives = True
                if join is not None and depth != left:
                    return False
            elif at not in seen:
                seen.add(at)
                collects_outside = name in _COLLECTS and instruction.argval >= depth
                leaves = at == test or name in RETURNS or name == "YIELD_VALUE"
                if leaves or collects_outside or depth < 0:
                    return False
                following = self._successors(at)
                for target in following:
                    if target <= at and target != join and self.name(target) != "FOR_ITER":
                        return False
                    jump = instruction.opcode in JUMPS and target == following[-1]
                    effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)
                    pending.append((target, depth + effect))
        return arrives

    @cached_property
    def _liveness(self) -> list[set[str]]:
        live: list[set[str]] = [set() for _ in self.instructions]
        settled = False
        while not settled:
            settled = True
            for at in reversed(range(len(live))):
                reads, sets = self._locals_of(at)
                now = reads.union(*(live[after] - sets for after in self._successors(at)))
                settled &= now == live[at]
                live[at] = now
        return live

    @cached_property
    def _handlers(self) -> list[int]:
        """Where `except` and `finally` clauses start. The cleanup of a `with` is not one."""
        entries = (at for at in range(len(self.instructions)) if self.name(at) == "PUSH_EXC_INFO")
        return [at for at in entries if self.name(at + 1) != "WITH_EXCEPT_START"]


@lru_cache(maxsize=512)
def _flow_of(code: CodeType) -> Flow:
    return Flow(code)


def flow_at(frame: FrameType) -> tuple[Flow, int]:
    flow = _flow_of(frame.f_code)
    return flow, flow.index(frame.f_lasti)
