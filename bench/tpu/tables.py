"""Prints the modelled kernel tables: `python -m bench.tpu.tables [part of a case's name ...]`."""

import argparse
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from bench.tpu.cases import CASES, Case
from refimpl.kernels.testing import CHIPS, RATES, Cost, compile_for_tpu, model, program, targeting


class Entry(NamedTuple):
    case: str
    contender: str
    chip: str
    live: int


def model_cases(
    cases: Iterable[Case], chips: Sequence[str] = CHIPS, only: Collection[str] | None = None
) -> dict[Entry, Cost]:
    """Compiles each contender, or `only` some, once for each chip, and models each live extent."""
    programs, steering = {}, {}
    for case, chip in itertools.product(cases, chips):
        for who, contender in case.contenders.items():
            if only is None or who in only:
                with targeting(chip):
                    arguments = (*case.arrays, jax.ShapeDtypeStruct((), np.int32))
                    programs[case.name, who, chip] = program(
                        contender.function, *arguments, chip=chip
                    )
                    for live in case.lives:
                        entry = Entry(case.name, who, chip, live)
                        steering[entry] = contender.scalars(live), contender.only
    compiled = compile_for_tpu(programs, schedules=True, timeout=60 * len(programs))
    return {
        entry: model(compiled[entry[:3]], entry.chip, scalars, only=parts)
        for entry, (scalars, parts) in steering.items()
    }


def render(seconds: Mapping[Entry, float], costs: Mapping[Entry, Cost] | None = None) -> str:
    """Markdown, a table for each kind of case. With `costs` it also shows the HBM traffic."""
    tables: dict[str, list[dict[str, str]]] = {}
    for name, chip, live in dict.fromkeys((e.case, e.chip, e.live) for e in seconds):
        case = CASES[name]
        entries = {who: Entry(name, who, chip, live) for who in case.contenders}
        row = {case.table: name, "Chip": chip}
        if case.capacity:
            row["Live"] = f"{live / case.capacity:.0%}"
        row |= {f"{who}, us": f"{seconds[entry] * 1e6:.1f}" for who, entry in entries.items()}
        kernel = seconds[entries["kernel"]]
        row["kernel / XLA"] = f"{kernel / seconds[entries['XLA']]:.2f}"
        if case.bf16_flops and chip in RATES:
            row["Of MXU limit"] = f"{case.bf16_flops / RATES[chip].bf16_flops / kernel:.0%}"
        if costs:
            pair = (costs[entries[who]].hbm_bytes for who in ("kernel", "XLA"))
            row["HBM MB, kernel / XLA"] = " / ".join(f"{size / 1e6:.0f}" for size in pair)
            row["Copied MB"] = f"{costs[entries['kernel']].copied_bytes / 1e6:.0f}"
        tables.setdefault(case.table, []).append(row)
    return "\n\n".join(map(_markdown, tables.values()))


def _markdown(rows: list[dict[str, str]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def selected_cases(description: str | None) -> list[Case]:
    """Those named on the command line, or all."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help="keep the cases whose names hold any of these")
    parts = parser.parse_args().parts or [""]
    cases = [case for name, case in CASES.items() if any(part in name for part in parts)]
    if not cases:
        parser.error(f"no case matches; the cases are: {'; '.join(CASES)}")
    return cases


if __name__ == "__main__":
    costs = model_cases(selected_cases(__doc__))
    print("Modelled from compiled schedules, not measured.\n")
    print(render({entry: cost.seconds for entry, cost in costs.items()}, costs))
