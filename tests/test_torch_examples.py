"""Runs the examples that use `transformers`. Each compares itself with eager as it goes."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(capsys, monkeypatch):
    def printed_by(name):
        monkeypatch.setattr(sys, "argv", [name])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return printed_by


def test_two_prompts_share_a_program_for_the_prompt_and_one_for_the_tokens(run):
    assert run("generate.py")[-1] == "eager's tokens, with 3 compilations"


def test_twenty_steps_of_training_take_two_compilations(run):
    *steps, summary = run("train_masked_lm.py")
    assert len(steps) == 20
    assert len({step.split()[0] for step in steps}) > 5
    assert summary == "eager's losses, with 2 compilations"


@pytest.mark.sweep
def test_detr_finds_the_person_and_every_threshold_shares_one_compilation(run):
    nothing, confident, doubtful, summary = run("detect_objects.py")
    assert "person" in confident
    counts = [int(line.split()[2]) for line in (nothing, confident, doubtful)]
    assert 0 == counts[0] < counts[1] < counts[2]
    assert summary == "eager's detections, with 1 compilation"


@pytest.mark.sweep
def test_detr_trains_with_its_matcher_outside_and_any_number_of_boxes(run):
    *steps, summary = run("train_detr.py")
    assert len({step.split()[0] for step in steps}) > 3
    assert summary == "eager's losses and weights, with 1 compilation"
