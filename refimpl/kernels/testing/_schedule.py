"""Replays a compiled VLIW schedule, to count exactly what it would issue.

Every loop, `pl.when` and DMA of a kernel or an XLA fusion is steered by the scalar unit. So running
the scalar instructions alone tells how often each bundle issues and how many bytes cross HBM,
with no knowledge of the kernel. The dump's format is undocumented: libtpu is pinned.
"""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

GRANULE_BYTES = 32
BRANCH_DELAY = 4
_WORD = 2**32


@dataclass
class Iteration:
    """What is issued from one backward branch to the next."""

    bundles: int = 0
    mxu_cycles: int = 0
    read: int = 0
    written: int = 0
    awaited: int = 0
    ends_step: bool = True  # Of the grid, as opposed to a loop inside a step.


@dataclass
class _Instruction:
    target: str
    op: str
    guard: str | None
    operands: list[str]
    text: str


@dataclass
class _Bundle:
    mxu_cycles: int
    scalar: list[_Instruction] = field(default_factory=list)


def _signed(word: int) -> int:
    return word - _WORD if word >= _WORD // 2 else word


def _on_signed(function: Callable[..., int]) -> Callable[..., int]:
    return lambda *words: function(*map(_signed, words))


_PURE: dict[str, Callable[..., int]] = {
    "smov": int,
    "sadd": operator.add,
    "scalar_lea": lambda *parts: sum(parts),
    "ssub": operator.sub,
    "smul": operator.mul,
    "smulhi": lambda x, y: x * y // _WORD,
    "sand": operator.and_,
    "sor": operator.or_,
    "sxor": operator.xor,
    "sshll": lambda x, y: x << min(y, 32),
    "sshrl": operator.rshift,
    "sshra": lambda x, y: _signed(x) >> y,
    "smin": min,
    "smax": max,
    "scalar_select": lambda p, x, y: x if p else y,
    "pmov": int,
    "por": operator.or_,
    "pneg": operator.not_,
    "pnand": lambda p, q: not (p and q),
}
_EFFECTS = ("sst", "sdivrem", "srem", "dma")
_OPERAND = re.compile(r"!?%[sp]\d+_[sp]\d+|#allocation\w+|\$0x[0-9a-f]+|(?<![\w$:%])-?\d+\b(?!\.)")


def _parse(text: str) -> tuple[list[_Bundle], dict[str, int]]:
    """The bundles, and the bundle at which each region starts."""
    bundles: list[_Bundle] = []
    regions: dict[str, int] = {}
    spaces = dict(re.findall(r"(%\w+) = int_to_ptr\.(\w+)", text))
    for line in re.split(r"^ *(?:0|0x[0-9a-f]+) +(?:[A-Z]{2})?:", text, flags=re.MULTILINE)[1:]:
        for region in re.findall(r"Start(?:/End empty)? region (\d+)", line):
            regions[region] = len(bundles)
        line = re.sub(r"sdivrem(\.u32[^;]*/\* kRem)", r"srem\1", line)
        line = re.sub(r"/\*.*?\*/", "", line, flags=re.DOTALL)
        # Most instructions stream a packed register. These two kinds carry half as many rows.
        matmuls = re.findall(r"= vmatmul\S*", line)
        bundle = _Bundle(sum(2 if re.search("f32|lmr", matmul) else 4 for matmul in matmuls))
        for target, op, rest in re.findall(r"(%\w+) = ([\w.]+)([^;\n]*)", line):
            if op.startswith(("sphi", "int_to_ptr")):  # They only rename a register.
                continue
            if target[1] in "sp" or op.startswith(("sbr", *_EFFECTS)):
                guard = re.match(r" *(?:\[[^]]*\] *)?\((!?%p\w+)\)", rest)
                operands = _OPERAND.findall(rest[guard.end() if guard else 0 :])
                if op == "dma.general":  # A strided DMA, whose direction only its pointers tell.
                    source, destination = spaces.get(operands[0]), spaces.get(operands[2])
                    source = source or ("vmem" if destination == "hbm" else "hbm")
                    destination = destination or ("vmem" if source == "hbm" else "hbm")
                    op = f"dma.{source}_to_{destination}"
                bundle.scalar.append(_Instruction(target, op, guard and guard[1], operands, rest))
        bundles.append(bundle)
    return bundles, regions


class _ScalarUnit:
    """Registers and SMEM. A value that comes from the vector unit is unknown: None."""

    def __init__(self, operands: Mapping[int, Sequence[int]]) -> None:
        self.operands = operands
        self.registers: dict[str, int | None] = {}
        self.smem: dict[int, int | None] = {}
        self.divisions: dict[str, list[int]] = {}  # Results that wait to be popped.
        self.addresses: dict[str | int, int] = {}

    def address(self, name: str | int) -> int:
        return self.addresses.setdefault(name, (len(self.addresses) + 1) << 14)

    def value(self, operand: str) -> int | None:
        if operand[0] == "!":
            inner = self.value(operand[1:])
            return None if inner is None else not inner
        if operand[0] == "%":
            return self.registers.get(operand.rpartition("_")[2])
        if operand[0] == "#":
            return self.address(operand)
        return int(operand.lstrip("$"), 0) % _WORD

    def known(self, operand: str, instruction: _Instruction) -> int:
        if (value := self.value(operand)) is None:
            raise ValueError(f"{instruction.op}{instruction.text} needs a run-time scalar's value")
        return value

    def result(self, instruction: _Instruction) -> int | None:
        name, *modifiers = instruction.op.split(".")
        if name == "inlined_call_operand":
            index = int(re.findall(r"\], index: (\d+)", instruction.text)[0])
            if "<no memory space>" in instruction.text:
                return self.operands[index][0] if index in self.operands else None
            self.smem.update(enumerate(self.operands.get(index, ()), self.address(index)))
            return self.address(index)
        if name == "spop" and modifiers == ["drf"]:
            waiting = self.divisions.get(re.findall(r"%\d+", instruction.text)[-1])
            return waiting.pop(0) if waiting else None
        if name == "smov" and len(instruction.operands) == 3:
            predicate, otherwise, chosen = map(self.value, instruction.operands)
            return None if predicate is None else chosen if predicate else otherwise
        values = [value for value in map(self.value, instruction.operands) if value is not None]
        if len(values) < len(instruction.operands):
            return None
        if name == "sld":
            return self.smem.get(sum(values))
        function = getattr(operator, modifiers[0]) if name == "scmp" else _PURE.get(name)
        if function is None or "f32" in modifiers or not values:
            return None
        signed = "s32" in modifiers and name in ("scmp", "smin", "smax")
        return int((_on_signed(function) if signed else function)(*values)) % _WORD

    def effect(self, instruction: _Instruction, iteration: Iteration) -> None:
        op, operands = instruction.op, instruction.operands
        if op == "sst":
            *address, stored = operands
            self.smem[sum(self.known(part, instruction) for part in address)] = self.value(stored)
        elif op.startswith(("sdivrem", "srem")):
            dividend, divisor = map(self.value, operands)
            results = list(divmod(dividend, divisor)) if dividend is not None and divisor else []
            self.divisions[instruction.target] = results[op.startswith("srem") :]
        elif op.endswith("_to_smem"):
            source, target = (
                self.known(operands[0], instruction),
                self.known(operands[2], instruction),
            )
            for index, values in self.operands.items():
                if self.address(index) in (source, source >> 4):  # Some DMAs scale addresses.
                    self.smem.update(enumerate(values, target))
        elif op == "dma.done.wait":
            iteration.awaited += self.known(operands[-1], instruction) * GRANULE_BYTES
        elif "hbm" in op:
            size = self.known(operands[1], instruction) * GRANULE_BYTES
            iteration.read += size * op.startswith("dma.hbm_to")
            iteration.written += size * op.endswith("to_hbm")


def replay(text: str, operands: Mapping[int, Sequence[int]]) -> list[Iteration]:
    """Runs a `final_bundles` dump. `operands` holds the integers that steer it, by position."""
    bundles, regions = _parse(text)
    unit = _ScalarUnit(operands)
    iterations = [Iteration()]
    loop_starts: list[int] = []
    position, jump = 0, None
    while position < len(bundles):
        bundle, iteration = bundles[position], iterations[-1]
        iteration.bundles += 1
        iteration.mxu_cycles += bundle.mxu_cycles
        results = {}
        for instruction in bundle.scalar:
            if instruction.guard and unit.value(instruction.guard) == 0:
                continue
            if instruction.op.startswith("sbr"):
                if instruction.guard:
                    unit.known(instruction.guard, instruction)
                region = re.findall(r"\$region(\d+)", instruction.text)[0]
                jump = (position + BRANCH_DELAY, regions[region])
            elif instruction.op.startswith(_EFFECTS):
                unit.effect(instruction, iteration)
            else:
                results[instruction.target.rpartition("_")[2]] = unit.result(instruction)
        unit.registers.update(results)  # A bundle's instructions all read before any writes.
        if jump and jump[0] == position:
            if jump[1] <= position:
                loop_starts.append(jump[1])
                iterations.append(Iteration())
            position, jump = jump[1], None
        else:
            position += 1
    outermost = min(loop_starts, default=0)
    for iteration, start in zip(iterations, loop_starts, strict=False):
        iteration.ends_step = start == outermost
    return iterations
