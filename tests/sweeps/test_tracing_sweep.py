"""The sweep's own parts: it must tie the right dimensions, and notice a wrong program."""

import os

import pytest
import torch

import refimpl
from tests.sweeps import runner, tracing
from tests.sweeps.known_failures import passes_gate
from tests.sweeps.opinfo_cases import resized_cases

pytestmark = pytest.mark.sweep


def test_dimensions_that_must_agree_are_tied():
    (case,) = resized_cases("dot")
    assert case.label.endswith("masked [(0, 0), (1, 0)]")
    assert [int(run.inputs[0].sum()) for run in case.runs] == [5, 4, 1, 0]


def test_a_program_that_ignores_the_mask_is_wrong():
    def trace_for_all_rows(function, args):
        return refimpl.trace(lambda keep, *rest: function(torch.ones_like(keep), *rest), args)

    assert tracing.check_op(tracing.trace_with_refimpl, "dot")["status"] == "pass"
    assert tracing.check_op(trace_for_all_rows, "dot")["status"] == "wrong"


@pytest.mark.parametrize(
    ("name", "status", "passes"),
    [
        ("add", "pass", True),
        ("add", "refused", False),
        ("split", "refused", True),
        ("split", "pass", False),
        ("split", "wrong", False),
    ],
)
def test_the_gate_is_the_list_of_known_failures(name, status, passes):
    assert passes_gate("tracing", {name: {"status": status}}) == passes


def test_the_runner_outlives_a_crash_and_an_endless_check(tmp_path):
    def check(name):
        while name == "spins":
            pass
        return os._exit(1) if name == "dies" else {"status": "pass"}

    options = runner.argument_parser("").parse_args(["--limit", "0.5"])
    results = runner.sweep(check, ["dies", "spins", "works"], options, tmp_path / "results")
    assert [result["status"] for result in results.values()] == ["crash", "timeout", "pass"]
