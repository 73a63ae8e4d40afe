"""Which figures count as worse. Lists of numbers stand in for asv."""

import math
import random

import pytest
from asv_runner.discovery import disc_benchmarks

from bench import compare
from bench.compare import ROUNDS, Figure, Runs
from bench.machine import series

FIGURE = Figure("work.track_ratio", (), "version")


def giving(values):
    values = iter(values)
    return lambda figures: {figure: next(values) for figure in figures}


def runs_of(base, head):
    return compare.compare([FIGURE], giving(base), giving(head))[FIGURE]


@pytest.mark.parametrize(
    ("base", "head", "worse"),
    [
        ([1.0] * 6, [1.1] * 6, True),
        ([1.0] * 6, [1.04] * 6, False),
        ([1.0] * 6, [0.5] * 6, False),
        ([1.0, 0.9, 1.2, 1.0, 0.8, 1.1], [1.5, 1.3, 1.6, 1.4, 1.5, 1.7], True),
        ([1.0, 0.9, 1.2, 1.0, 0.8, 1.4], [1.5, 1.3, 1.6, 1.4, 1.5, 1.7], False),
        ([1.0] * 6, [2.0, 2.1, 2.0, 2.0, 2.0, 1.0], False),
        ([0] * 6, [0] * 6, False),
        ([0] * 6, [1] * 6, True),
    ],
)
def test_a_figure_is_worse_if_it_rises_by_more_than_its_own_noise(base, head, worse):
    assert runs_of(base, head).worse == worse


def test_the_trees_take_turns_to_go_first_and_only_suspects_run_again():
    level, calls = FIGURE._replace(benchmark="work.track_level"), []

    def tree(name, value):
        def measure(figures):
            calls.append((name, len(figures)))
            return {
                figure: 1.0 if figure == level else value + len(calls) / 100 for figure in figures
            }

        return measure

    compare.compare([FIGURE, level], tree("base", 1.0), tree("head", 2.0), rounds=3)
    assert calls == [("base", 2), ("head", 2), ("head", 1), ("base", 1), ("base", 1), ("head", 1)]


def test_a_figure_that_repeats_exactly_is_run_only_twice():
    runs = runs_of([1.0] * ROUNDS, [2.0] * ROUNDS)
    assert runs == Runs([1.0] * 2, [2.0] * 2) and runs.worse


@pytest.mark.parametrize(
    ("base", "head", "heading"),
    [
        ([1.0], [None], "Failed"),
        ([None], [None], "Failed"),
        ([1.0] * 2, [2.0, None], "Failed"),
        ([None], [1.0], "Not compared"),
        ([math.nan], [1.0], "Not compared"),
        ([1.0], [math.nan], "Not compared"),
    ],
)
def test_a_missing_value_is_reported(base, head, heading):
    total, _, found, _, name = compare.report({FIGURE: runs_of(base, head)}).splitlines()
    assert total.startswith("0 of 1") and found.startswith(heading) and name.strip() == str(FIGURE)


@pytest.mark.parametrize(("slowdown", "least", "most"), [(1.0, 0, 0.0005), (1.5, 0.95, 1)])
def test_the_share_that_is_flagged_when_runs_scatter_by_7_percent(slowdown, least, most):
    generator, figures = random.Random(0), [FIGURE._replace(version=n) for n in range(10_000)]

    def noisy(scale):
        return giving(iter(lambda: scale * generator.lognormvariate(0, 0.07), None))

    runs = compare.compare(figures, noisy(1.0), noisy(slowdown))
    assert least <= sum(each.worse for each in runs.values()) / len(figures) <= most


def test_a_name_stays_in_its_indented_line():
    figure = FIGURE._replace(params=("<b>x</b>\n\n# [y](z)\r```",))
    *_, blank, line = compare.report({figure: Runs([1.0] * ROUNDS, [2.0] * ROUNDS)}).splitlines()
    assert not blank and line.startswith("    work.track_ratio(<b>x</b> # [y](z) ```): was 1")


def benchmark(name, unit="ratio"):
    return {"name": name, "unit": unit, "params": [["1", "2"]], "version": "version"}


def test_the_parts_cover_each_figure_once_and_keep_a_class_together():
    benchmarks = [benchmark(f"work.{owner}.track_{n}") for owner in "ABC" for n in range(2)]
    parts = [compare.chosen(benchmarks, "", part, 2) for part in range(2)]
    assert [len(part) for part in parts] == [8, 4]
    assert sorted(parts[0] + parts[1]) == compare.chosen(benchmarks, "", 0, 1)


@pytest.mark.parametrize("unit", ["unit", "times faster", "tokens a second"])
def test_a_figure_that_may_be_better_when_higher_is_refused(unit):
    with pytest.raises(ValueError, match=r"work\.track_speed.* must be costs"):
        compare.chosen([benchmark("work.track_speed", unit)], "", 0, 1)


def test_asv_imports_every_benchmark_and_each_is_a_cost():
    units = {each.name: each.unit for each in disc_benchmarks(str(compare.ROOT / "bench"))}
    assert "graph_network.track_gcn_training_over_eager" in units
    assert {name: unit for name, unit in units.items() if not compare.COSTS.fullmatch(unit)} == {}


def test_a_series_is_named_for_its_processors_alone():
    runner = {"cpu": "Intel(R) Xeon(R) @ 2.80GHz", "arch": "x86_64", "num_cpu": "4", "machine": "a"}
    assert series(**runner) == "x86-64-intel-r-xeon-r-2.80ghz-x4"
    assert series(**runner | {"machine": "b", "os": "Linux 7", "ram": "1"}) == series(**runner)
    assert series(**runner | {"cpu": "AMD EPYC 7763"}) != series(**runner)
