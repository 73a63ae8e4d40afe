"""Keeps a record of figures that repeat exactly, and fails when one gets worse."""

import argparse
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path


def regressions(recorded: Mapping[str, int], current: Mapping[str, int]) -> list[str]:
    unmatched = [f"{name} is not in both sets" for name in recorded.keys() ^ current.keys()]
    return sorted(unmatched) + [
        f"{name} rose from {before:,} to {current[name]:,}"
        for name, before in recorded.items()
        if current.get(name, 0) > before
    ]


def record_or_check(record: Path, measure: Callable[[], dict[str, int]], description: str) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--check", action="store_true", help=f"compare with {record.name}")
    check = parser.parse_args().check
    current = measure()
    if not check:
        record.write_text(json.dumps(current, indent=2) + "\n")
        print(f"Recorded {len(current)} figures in {record}")
    elif worse := regressions(json.loads(record.read_text()), current):
        sys.exit("\n".join([*worse, "If that is intended, run this again without --check."]))
    else:
        print(f"None of {len(current)} figures is worse than in {record}.")
