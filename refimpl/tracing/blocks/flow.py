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


class Flow(Listing):
    def block_of_if(self, at: int) -> Block | None:
        """The block guarded by the test at `at`, if the other side of that test does nothing."""
        # From Python 3.13 a comparison takes its own truth, as do those of a tuple's items.
        compares = self.name(at) == "COMPARE_OP" and "bool(" in self.instructions[at].argrepr
        constant = self.name(at - 1) in ("LOAD_CONST", "LOAD_SMALL_INT")
        with_number = constant and isinstance(self.instructions[at - 1].argval, int | float)
        if self.name(at) == "TO_BOOL" or (compares and with_number):
            at += 1
        name = self.name(at)
        if not (name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE"))):
            return None
        stays, jumps = (self._landing(target) for target in self._successors(at))
        jumps_when = name.endswith("TRUE")
        sides = [(jumps, stays, jumps_when), (stays, jumps, not jumps_when)]
        for body, skip, runs_when in sides:
            if self._always_reaches(body, skip, at):
                return Block(runs_when, skip)
        for body, skip, runs_when in sides:
            returned = self._returned_at_once(skip)
            if returned is not None and self._always_reaches(body, None, at):
                return Block(runs_when, None, returned or None)
        return None

    def block_of_for(self, at: int) -> Block | None:
        """The body of the loop that iterates from `at`, if it never breaks or returns."""
        head = at + 1 if self.name(at) == "GET_ITER" else at
        if self.name(head) == "FOR_ITER" and self._always_reaches(head + 1, head, at, depth=1):
            return Block(True, head)
        return None

    def only_iterates_result(self, at: int) -> bool:
        """Whether the call at `at` gives its result to `for` loops and to nothing else."""
        at += 2 if self.name(at) == "PRECALL" else 1
        if self.name(at) != "STORE_FAST":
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

    def _landing(self, at: int) -> int:
        seen = set()
        while at not in seen and (self.name(at) in GOTOS or self.name(at) in _FILLERS):
            seen.add(at)
            (at,) = self._successors(at)
        return at

    def _returned_at_once(self, at: int) -> str | None:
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

    def _always_reaches(self, start: int, join: int | None, test: int, depth: int = 0) -> bool:
        """Whether each route from `start` gets to `join` or raises, and leaves the stack alone.

        A `while` loop rules a block out: run on a guess, it might never end.
        """
        pending, seen, arrives = [(start, depth)], set(), False
        while pending:
            at, depth = pending.pop()
            instruction = self.instructions[at]
            name = instruction.opname
            if at == join or (join is None and name in RETURNS):
                arrives = True
                if join is not None and depth != 0:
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
