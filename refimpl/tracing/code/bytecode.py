"""A function's bytecode: where each instruction goes on, and which variables it uses."""

import dis
from bisect import bisect_right
from functools import cached_property, lru_cache
from itertools import pairwise
from types import CodeType, FrameType

JUMPS = frozenset(dis.hasjrel) | frozenset(dis.hasjabs)
GOTOS = frozenset({"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"})
RETURNS = frozenset({"RETURN_VALUE", "RETURN_CONST"})
_RAISES = frozenset({"RAISE_VARARGS", "RERAISE"})


class Listing:
    """A code object's instructions, addressed by index."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.instructions: list[dis.Instruction] = []
        self._starts: list[int] = []
        for instruction in dis.get_instructions(code):
            if len(self._starts) == len(self.instructions):
                self._starts.append(instruction.offset)
            if instruction.opname != "EXTENDED_ARG":
                self.instructions.append(instruction)

    def index(self, offset: int) -> int:
        return bisect_right(self._starts, offset) - 1

    def name(self, at: int) -> str:
        return self.instructions[at].opname

    def line(self, at: int) -> int | None:
        positions = self.instructions[at].positions
        return positions.lineno if positions else None

    def leads_to_raise(self, at: int) -> bool:
        while len(following := self._successors(at)) == 1 and following[0] > at:
            at = following[0]
        return self.name(at) in _RAISES

    def falls_through(self, at: int) -> bool:
        return self._successors(at) == [at + 1]

    def reads(self, at: int) -> set[str]:
        return self._locals_of(at)[0]

    @cached_property
    def called_globals(self) -> dict[int, str]:
        """The instructions that load a global in order to call it, with its name."""
        return {
            at: load.argval
            for at, load in enumerate(self.instructions)
            if (
                (load.opname == "LOAD_GLOBAL" and load.arg is not None and load.arg & 1)
                or (load.opname == "LOAD_NAME" and self._beside_null(at))
            )
            and self.name(at + 1) != "LOAD_ATTR"
        }

    @cached_property
    def identity_tests(self) -> frozenset[int]:
        """Each `is` that may be between bools: a test for None or for a global sentinel is not."""
        return frozenset(
            at
            for at, (operand, test) in enumerate(pairwise(self.instructions), 1)
            if test.opname == "IS_OP" and operand.opname != "LOAD_GLOBAL"
            if (operand.opname, operand.argval) != ("LOAD_CONST", None)
        )

    def _beside_null(self, at: int) -> bool:
        return "PUSH_NULL" in (self.name(at - 1), self.name(at + 1))

    def _successors(self, at: int) -> list[int]:
        instruction = self.instructions[at]
        if instruction.opname in RETURNS or instruction.opname in _RAISES:
            return []
        if instruction.opcode not in JUMPS:
            return [at + 1]
        target = self.index(instruction.argval)
        return [target] if instruction.opname in GOTOS else [at + 1, target]

    def _locals_of(self, at: int) -> tuple[set[str], set[str]]:
        """The locals that an instruction reads, and those that it sets."""
        name, value = self.name(at), self.instructions[at].argval
        if "_FAST" not in name:
            return set(), set()
        names = value if isinstance(value, tuple) else (value,)
        if name == "STORE_FAST_LOAD_FAST":
            return {names[1]} - {names[0]}, {names[0]}
        # A comprehension only puts its variable's outer value aside, and `del` doesn't look at it.
        if name in ("LOAD_FAST_AND_CLEAR", "DELETE_FAST"):
            return set(), set()
        return (set(), set(names)) if name.startswith("STORE") else (set(names), set())


@lru_cache(maxsize=512)
def listing_of(code: CodeType) -> Listing:
    return Listing(code)


def position_of(frame: FrameType) -> tuple[Listing, int]:
    listing = listing_of(frame.f_code)
    return listing, listing.index(frame.f_lasti)
