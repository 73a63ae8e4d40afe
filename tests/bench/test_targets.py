"""The Makefile's benchmark targets, with real git and asv, on a tiny project and a local remote."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COPIED = "Makefile asv.conf.json .gitignore .ci/save-results bench/compare.py bench/machine.py"
BENCHMARKS = """
from refimpl import COSTS

def track_cost(name):
    return COSTS[name]

track_cost.params, track_cost.unit = ["plain", "it's (odd|$HOME)"], "ratio"
"""


class Clone:
    def __init__(self, remote, name):
        self.path = remote.with_name(name)
        subprocess.run(["git", "clone", "--quiet", remote, self.path], check=True)
        (self.path / ".venv").mkdir()
        self.git("config", "user.name", "A")
        self.git("config", "user.email", "a@example.invalid")

    def run(self, *command):
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.path / ".venv")}
        options = {"capture_output": True, "text": True, "check": False}
        return subprocess.run(command, cwd=self.path, env=environment, **options)

    def git(self, *arguments):
        result = self.run("git", *arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def make(self, *arguments):
        (self.path / ".venv/installed").touch()
        return self.run("make", "--silent", f"BIN={Path(sys.executable).parent}", *arguments)

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def commit(self, *costs):
        """A benchmark fails if it has no cost."""
        named = dict(zip(["plain", "it's (odd|$HOME)"], costs, strict=False))
        self.write("refimpl/__init__.py", f"COSTS = {named}")
        self.git("add", ".")
        self.git("commit", "--allow-empty", "-m", "Change the costs")
        self.git("push", "origin", "HEAD:main")

    def published(self):
        """For each series on the site, the values at each commit."""
        graphs = self.path.glob(".asv/html/graphs/branch-*/machine-*/*/work.track_cost.json")
        return {
            path.parts[-3].removeprefix("machine-"): [y for _, y in json.loads(path.read_text())]
            for path in graphs
        }


@pytest.fixture
def remote(tmp_path):
    path = tmp_path / "remote"
    subprocess.run(["git", "init", "--quiet", "--bare", "--initial-branch=main", path], check=True)
    return path


@pytest.fixture
def project(remote):
    clone = Clone(remote, "first")
    for name in ("pyproject.toml", "requirements-dev.txt", "bench/__init__.py"):
        clone.write(name, "")
    clone.write("bench/work.py", BENCHMARKS)
    (clone.path / ".ci").mkdir()
    for name in COPIED.split():
        shutil.copy(ROOT / name, clone.path / name)
    clone.commit(1, 2)
    return clone


def history(clone, *arguments):
    return clone.make("bench-history", f"ASV_PYTHONPATH={clone.path}", *arguments)


def test_a_failure_fails_the_target_after_the_other_results_are_saved_and_published(project):
    project.commit(3)
    assert history(project).returncode != 0
    ((series, values),) = project.published().items()
    assert values == [[3, None]] and series.endswith(f"-x{os.cpu_count()}")
    saved = project.git("ls-tree", "-r", "--name-only", "origin/bench-results")
    assert f"{series}/{project.git('rev-parse', 'HEAD')[:8]}-" in saved
    assert project.git("status", "--porcelain") == ""


@pytest.mark.sweep
def test_the_report_lists_the_benchmarks_anew(project):
    project.commit(3, 4)
    assert history(project).returncode == 0
    published = project.published()
    (project.path / ".asv/results/benchmarks.json").write_text('{"version": 2}')
    assert project.make("bench-report", f"ASV_PYTHONPATH={project.path}").returncode == 0
    assert published and project.published() == published


@pytest.mark.sweep
def test_fresh_runners_add_to_the_series_of_their_processor(project, remote):
    for cost, machine in enumerate(["xeon", "epyc", "xeon"], 1):
        runner = Clone(remote, f"runner{cost}")
        runner.commit(cost, cost)
        assert history(runner, f"MACHINE={machine}").returncode == 0
    assert runner.published() == {"xeon": [[1, 1], [3, 3]], "epyc": [[2, 2]]}
    assert runner.git("rev-list", "--count", "origin/bench-results") == "3\n"


def test_a_run_that_another_overtakes_keeps_the_results_of_both(project, remote):
    other = Clone(remote, "other")
    for clone in (project, other):
        clone.write(f".asv/results/{clone.path.name} $(false).json", "{}")
    project.git("push", "origin", "HEAD:refs/heads/only/ends/in/refs/heads/bench-results")
    hook = "#!/bin/sh\nrm $0; unset GIT_DIR GIT_WORK_TREE; ../other/.ci/save-results"
    project.write(".git/hooks/pre-push", hook)
    (project.path / ".git/hooks/pre-push").chmod(0o755)
    assert project.run(".ci/save-results").returncode == 0
    saved = project.git("ls-tree", "--name-only", "origin/bench-results").splitlines()
    assert saved == ["first $(false).json", "other $(false).json"]
    assert saved == sorted(os.listdir(project.path / ".asv/results"))


@pytest.mark.sweep
def test_no_site_is_made_without_the_history(project, remote):
    shutil.rmtree(remote)
    assert history(project).returncode != 0 and not (project.path / ".asv/html").exists()


@pytest.mark.sweep
def test_a_rise_is_flagged_and_a_fall_is_not(project):
    project.commit(0.5, 3)
    result = project.make("bench-compare", "ARGS=--rounds 2")
    assert result.returncode != 0
    assert result.stdout.splitlines()[::2] == [
        "1 of 2 figures are no worse than at the base.",
        "Worse by more than their noise:",
        """    work.track_cost("it's (odd|$HOME)"): was 2 to 2, is 3 to 3""",
    ]
    assert project.make("bench-compare", "ARGS=-b plain").returncode == 0


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("benchmarks", "costs", "passes", "text"),
    [
        (BENCHMARKS, [1], False, "Failed:"),
        (BENCHMARKS, [], False, "0 of 2"),
        (BENCHMARKS.replace("[name]", "[name] * 9"), [1, 2], True, "Not compared"),
        (BENCHMARKS.replace("track_cost", "track_new"), [1, 2], True, "Not compared"),
        (
            BENCHMARKS.replace('"plain", ', ""),
            [1, 2],
            True,
            "base:\n\n    work.track_cost('plain')",
        ),
        ("import absent", [1, 2], False, "could not import the benchmarks"),
    ],
    ids=["one fails", "all fail", "edited", "new", "removed", "not importable"],
)
def test_a_comparison_says_what_it_could_not_compare(project, benchmarks, costs, passes, text):
    project.write("bench/work.py", benchmarks)
    project.commit(*costs)
    result = project.make("bench-compare")
    assert (result.returncode == 0) == passes and text in result.stdout + result.stderr


@pytest.mark.parametrize("name", ["bench-compare.yml", "ci.yml"])
def test_a_workflow_that_runs_a_pull_requests_code_can_write_nothing(name):
    text = (ROOT / ".github/workflows" / name).read_text()
    assert "permissions:\n  contents: read\n\n" in text and text.count("permissions:") == 1
    assert "pull_request_target" not in text and "secrets." not in text
