"""Records the kernels' exact compiled figures; with --check, fails if one has got worse."""

import argparse
import json
import sys
from collections.abc import Mapping
from pathlib import Path

from bench.tpu.cases import CASES
from bench.tpu.tables import model_cases

RECORD = Path(__file__).with_name("recorded.json")
# One case for each way through the kernels; all of them would take too long for CI.
WATCHED = (
    "4096^3",
    "8 x 8192 x 8192",
    "float32, 65536 of 3 x 3",
    "m of 8192 x 4096 x 4096",
    "bfloat16 [65536, 256] and backward",
    "bfloat16 NHWC [128, 56, 56, 64]",
)


def current_figures() -> dict[str, int]:
    costs = model_cases([CASES[name] for name in WATCHED], only=["kernel"])
    return {
        f"{entry.case}, {entry.chip}{f', {entry.live} live' if entry.live else ''}: {name}": value
        for entry, cost in costs.items()
        for name, value in (("bundles", cost.bundles), ("HBM bytes", cost.hbm_bytes))
    }


def regressions(recorded: Mapping[str, int], current: Mapping[str, int]) -> list[str]:
    unmatched = [f"{name} is not in both sets" for name in recorded.keys() ^ current.keys()]
    return sorted(unmatched) + [
        f"{name} rose from {before:,} to {current[name]:,}"
        for name, before in recorded.items()
        if current.get(name, 0) > before
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help=f"compare with {RECORD.name}")
    check = parser.parse_args().check
    current = current_figures()
    if not check:
        RECORD.write_text(json.dumps(current, indent=2) + "\n")
        print(f"Recorded {len(current)} figures in {RECORD}")
    elif worse := regressions(json.loads(RECORD.read_text()), current):
        sys.exit("\n".join([*worse, "If that is intended, run: python -m bench.tpu.record"]))
    else:
        print(f"None of {len(current)} compiled TPU figures is worse than recorded.")


if __name__ == "__main__":
    main()
