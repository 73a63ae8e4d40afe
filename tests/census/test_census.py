"""The census's own harness, on plain modules: it must tell its outcomes apart."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.census import table
from tests.census.case import Case
from tests.census.check import check
from tests.census.comparison import first_difference
from tests.sweeps import runner


class Toy(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.body, self.unused, self.finish = nn.Linear(4, 4), nn.Linear(1, 1), finish
        self.gate, self.dropout = nn.Parameter(torch.zeros(4)), 0.5

    def forward(self, x):
        return self.finish(self, self.body(x))


def census_of(finish):
    return check(lambda: Case(Toy(finish), {"x": torch.randn(3, 4)}))


def fault(size):
    """Only a trace sees it."""
    return size if torch.compiler.is_compiling() else 0


def test_random_draws_are_no_mismatch():
    def finish(model, x):
        return nn.functional.dropout(x, model.dropout, model.training) + torch.randn_like(x)

    result = census_of(finish)
    assert result["forward"] == result["training"] == {"status": "pass", "fixed_draws": True}


def test_a_small_error_shows_behind_a_gate_that_starts_at_zero():
    assert census_of(lambda m, x: x + m.gate * x * fault(0.01))["forward"]["status"] == "wrong"


def test_a_wrong_gradient_shows_beside_right_values():
    result = census_of(lambda m, x: x + (x - x.detach()) * fault(1e-3))
    assert result["forward"]["status"] == "pass"
    assert result["status"] == "wrong"
    assert result["detail"].startswith("training: the gradient of body.weight is off")


def test_a_refusal_has_its_cause():
    result = census_of(lambda m, x: x + x.detach().numpy().sum())
    assert result["status"] == "refused"
    assert "TraceError" in result["detail"]


@pytest.mark.parametrize(
    ("finish", "cause"),
    [(lambda m, x: x.view(5), "eager raises RuntimeError"), (lambda m, x: x * torch.nan, "NaN")],
)
def test_nothing_is_compared_with_an_eager_run_that_fails(finish, cause):
    result = census_of(finish)
    assert result["status"] == "skipped"
    assert cause in result["detail"]


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (torch.zeros(2), None),
        (torch.ones(2).double(), torch.ones(2)),
        (torch.tensor([1, 2]), torch.tensor([1, 3])),
        (torch.tensor([torch.nan, 1]), torch.ones(2)),
        (torch.tensor([-3e38, 1.01]), torch.tensor([-3e38, 1])),
    ],
)
def test_these_differ(found, expected):
    assert first_difference({"x": found}, {"x": expected}, {"x": expected})


def test_rounding_excuses_only_so_much():
    expected, noisy = {"x": torch.ones(2)}, {"x": torch.full((2,), 2.0)}
    assert not first_difference({"x": torch.full((2,), 1.005)}, expected, noisy)
    assert first_difference({"x": torch.full((2,), 1.05)}, expected, noisy)


def test_the_page_gets_the_score_once_and_each_cause(tmp_path):
    page, passed = tmp_path / "page.md", {"status": "pass"}
    page.write_text(table.PAGE.read_text())
    results = {
        "text/good": passed | {"training": passed},
        "text/bad": {"status": "refused", "detail": "TraceError: a | b in /some/where/model.py"},
        "sound/huge": {"status": "crash", "detail": f"ended with code {table.OUT_OF_MEMORY}"},
        "sound/absent": {"status": "skipped", "detail": "can't be built: ImportError"},
    }
    table.write(results, page, not_run=["text/later"])
    text = page.read_text()
    assert "**1 more have not been run**" in text
    assert text.count("architectures that run in eager") == text.count("1 of the 3 ") == 1
    assert "| text | `bad` | an error | TraceError: a \\| b in model.py |" in text
    assert "| sound | `huge` | out of memory |" in text
    assert "| sound | `absent` | both | can't be built: ImportError |" in text


@pytest.mark.sweep
def test_the_limits_end_one_architecture_and_the_next_still_runs(tmp_path):
    script = f"""
import time, torch
from tests.census import __main__ as census

def spin():
    while True:
        pass

def grow():
    held = torch.ones(2**27)
    time.sleep(30)

census.all_cases = lambda: {{"a/spin": spin, "a/grow": grow, "a/none": None, "b/other": None}}
census.main(["a/*", "--limit=2", "--memory=0.2", "--results={tmp_path}/results"])
"""
    subprocess.run([sys.executable, "-c", script], cwd=table.PAGE.parents[1], check=True)
    spin, grow, none = runner.load(tmp_path / "results").values()
    assert (spin["status"], grow["status"], none["status"]) == ("timeout", "crash", "skipped")
    assert grow["detail"].endswith(str(table.OUT_OF_MEMORY))
