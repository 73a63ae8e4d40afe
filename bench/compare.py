"""Fails if the working tree makes a benchmark's figure worse than at a base, by more than noise.

`asv continuous` sees one value of a `track_` benchmark, so it can't know its noise. Here asv runs
the two trees in turn, and a figure is worse if its best run is worse than the base's worst.
"""

import argparse
import itertools
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
# By chance, all 6 runs of one tree lie above all 6 of the other once in 924 times.
ROUNDS = 6
# The least gap between the two sets of runs. It keeps hundreds of figures from raising one alarm.
MARGIN = 0.05
# Every figure is a cost, so higher is worse. asv's site assumes that too.
COSTS = re.compile(r"seconds|bytes|ratio|round trips|times (?!faster).+")


class Figure(NamedTuple):
    """A benchmark with one choice of its parameters. Its `version` is a hash of its source."""

    benchmark: str
    params: tuple[str, ...]
    version: str

    def __str__(self) -> str:
        return f"{self.benchmark}({', '.join(self.params)})" if self.params else self.benchmark


# As in asv, a figure is None if it failed, and NaN if it was skipped.
Measure = Callable[[Collection[Figure]], dict[Figure, float | None]]


@dataclass
class Runs:
    base: list[float | None] = field(default_factory=list)
    head: list[float | None] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return None in self.head

    @property
    def comparable(self) -> bool:
        return all(x is not None and not math.isnan(x) for x in self.base + self.head)

    @property
    def worse(self) -> bool:
        return self.comparable and min(self.head) > (1 + MARGIN) * max(self.base)

    @property
    def exact(self) -> bool:
        """It has no noise, as a count of bytes or a modelled time has none."""
        return all(len(side) > 1 and len(set(side)) == 1 for side in (self.base, self.head))


def compare(
    figures: Collection[Figure], base: Measure, head: Measure, rounds: int = ROUNDS
) -> dict[Figure, Runs]:
    """More runs only narrow the gap, so a figure that isn't worse so far is not run again."""
    runs = {figure: Runs() for figure in figures}
    sides = [("base", base), ("head", head)]
    for _ in range(rounds):
        for side, measure in sides:
            for figure, value in measure(figures).items():
                getattr(runs[figure], side).append(value)
        sides.reverse()
        figures = [figure for figure in figures if runs[figure].worse and not runs[figure].exact]
    return runs


def report(runs: dict[Figure, Runs]) -> str:
    """Plain text, and Markdown too: names lie in indented blocks, where nothing is markup."""

    def span(values: list[float]) -> str:
        return f"{min(values):.3g} to {max(values):.3g}"

    sections = {
        "Worse by more than their noise": [
            f"{figure}: was {span(each.base)}, is {span(each.head)}"
            for figure, each in runs.items()
            if each.worse
        ],
        "Failed": [str(figure) for figure, each in runs.items() if each.failed],
        "Not compared, as they are new, edited, removed, skipped or broken at the base": [
            str(figure) for figure, each in runs.items() if not (each.comparable or each.failed)
        ],
    }
    fine = sum(each.comparable and not each.worse for each in runs.values())
    lines = [f"{fine} of {len(runs)} figures are no worse than at the base."]
    for heading, items in sections.items():
        if items:
            lines += ["", f"{heading}:", "", *("    " + " ".join(x.split()) for x in items)]
    return "\n".join(lines)


def figures_of(benchmark: dict) -> list[Figure]:
    """Those of an entry in asv's `benchmarks.json`, in the order of its results."""
    choices = itertools.product(*benchmark["params"])
    return [Figure(benchmark["name"], params, benchmark["version"]) for params in choices]


class Tree:
    """A copy of the repository, whose own benchmarks run on its own package."""

    def __init__(self, path: Path, machine: str) -> None:
        self.path, self.machine = path, machine
        self.benchmarks, _ = self._asv_run(["just-discover"])

    def measure(self, figures: Collection[Figure]) -> dict[Figure, float | None]:
        found: dict[Figure, float | None] = dict.fromkeys(figures, math.nan)
        here = {
            name: [x for x in figures_of(b) if x in found] for name, b in self.benchmarks.items()
        }
        here = {name: own for name, own in here.items() if own}
        if here:
            patterns = ("|".join(f"^{re.escape(str(x))}$" for x in own) for own in here.values())
            _, results = self._asv_run(list(patterns))
            for name, own in here.items():
                values = zip(
                    figures_of(self.benchmarks[name]), results.get(name) or (), strict=False
                )
                found |= dict.fromkeys(own) | {x: value for x, value in values if x in own}
        return found

    def _asv_run(self, patterns: list[str]) -> tuple[dict[str, dict], dict[str, list | None]]:
        """The benchmarks and their results, by name. A failure shows as a gap in them."""
        with tempfile.TemporaryDirectory() as name:
            folder, config = Path(name), Path(name, "asv.conf.json")
            places = {"repo": ROOT, "benchmark_dir": self.path / "bench", "results_dir": "results"}
            settings = json.loads((ROOT / config.name).read_text()) | places
            config.write_text(json.dumps(settings, default=str))
            command = [sys.executable, "-m", "asv", "run", f"--config={config}", "--show-stderr"]
            command += [f"--machine={self.machine}", "--set-commit-hash=HEAD"]
            subprocess.run(
                command + [f"--bench={pattern}" for pattern in patterns],
                env=os.environ | {"ASV_PYTHONPATH": str(self.path)},
                stdout=sys.stderr,
                check=False,
            )
            benchmarks, results = {}, {}
            for path in folder.glob("results/benchmarks.json"):
                benchmarks = json.loads(path.read_text())
                del benchmarks["version"]
            for path in folder.glob("results/*/*-*.json"):
                saved = json.loads(path.read_text())
                column = saved["result_columns"].index("result")
                results = {name: row[column] for name, row in saved["results"].items()}
            return benchmarks, results


def chosen(benchmarks: Collection[dict], pattern: str, part: int, parts: int) -> list[Figure]:
    """A class stays in one part, since its benchmarks share their set-up."""
    if unknown := [b["name"] for b in benchmarks if not COSTS.fullmatch(b["unit"])]:
        raise ValueError(
            f"{unknown} must be costs, for which higher is worse. Report refimpl's time or bytes "
            f"over its rival's, with a `unit` that matches {COSTS.pattern!r}."
        )
    figures = [x for b in benchmarks for x in figures_of(b) if re.search(pattern, str(x))]
    if not figures:
        raise ValueError(f"no benchmark matches {pattern!r}")
    classes = sorted({x.benchmark.rpartition(".")[0] for x in figures})[part::parts]
    return [x for x in figures if x.benchmark.rpartition(".")[0] in classes]


def removed(base: Tree, head: Tree, pattern: str) -> list[Figure]:
    """A renamed benchmark is new, and can't be flagged. This shows what it was."""
    kept = {str(x) for b in head.benchmarks.values() for x in figures_of(b)}
    figures = (x for b in base.benchmarks.values() for x in figures_of(b))
    return [x for x in figures if str(x) not in kept and re.search(pattern, str(x))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machine", required=True, help="a name that `asv machine` has stored")
    parser.add_argument("--base", default="HEAD~1", help="a commit; by default %(default)s")
    parser.add_argument("-b", "--bench", default="", help="a regular expression for the figures")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="by default %(default)s")
    parser.add_argument("--parts", type=int, default=1, help="how many runners share the work")
    parser.add_argument("--part", type=int, default=0, help="which of them this is, from 0")
    options = parser.parse_args()
    if options.rounds < 2 or options.part not in range(options.parts):
        parser.error("noise takes 2 rounds or more to measure, and --part must be under --parts")

    with tempfile.TemporaryDirectory() as folder:
        command = ["git", "archive", "--end-of-options", options.base]
        archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=False)
        if archive.returncode:
            parser.error(f"--base {options.base!r} is not a commit of this clone")
        subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
        base, head = (Tree(path, options.machine) for path in (Path(folder), ROOT))
        if not head.benchmarks:
            sys.exit("asv could not import the benchmarks: its error is above.")
        try:
            figures = chosen(head.benchmarks.values(), options.bench, options.part, options.parts)
        except (ValueError, re.error) as error:
            parser.error(str(error))
        runs = compare(figures, base.measure, head.measure, options.rounds)
        if options.part == 0:
            runs |= {x: Runs(head=[math.nan]) for x in removed(base, head, options.bench)}
    print(report(runs))
    sys.exit(any(each.worse or each.failed for each in runs.values()))


if __name__ == "__main__":
    main()
