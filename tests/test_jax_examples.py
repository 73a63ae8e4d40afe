import contextlib
import io
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from refimpl import demo
from tests.harness import first
from tests.kernels.common import needs_tpu_compiler

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def demo_output():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        demo.main()
    return output.getvalue()


def test_the_demo_matches_eager_from_one_compilation(demo_output):
    assert demo_output.count("compilations: 1\n") == 2
    assert demo_output.count("error against eager") == 11


def test_the_demo_names_its_device_and_trains_there(demo_output):
    assert "Running on cpu (cpu:0)" in demo_output
    beyond_the_batch = re.findall(r"moved its batch and (\d+) bytes", demo_output)
    assert len(beyond_the_batch) == 6 and max(map(int, beyond_the_batch)) < 1024


@needs_tpu_compiler
def test_the_demo_compiles_for_both_chips(demo_output):
    assert demo_output.count("compiled for: v5e, v6e") == 2


def test_optax_trains_the_pytorch_model():
    before, after = runpy.run_path(str(EXAMPLES / "train_with_optax.py"))["main"]()
    assert after < before / 3


def test_a_whole_decoding_loop_gives_eagers_tokens():
    lengths = runpy.run_path(str(EXAMPLES / "decode_in_jax.py"))["main"]()
    assert len(set(lengths)) > 1


def test_an_exported_program_runs_where_torch_cannot_be_imported(tmp_path):
    model = runpy.run_path(str(EXAMPLES / "export_program.py"))["main"](tmp_path / "program")
    (tmp_path / "torch.py").write_text("raise ImportError('there is no torch here')")
    command = [sys.executable, EXAMPLES / "run_exported.py", tmp_path / "program"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    *results, failure = map(json.loads, printed.splitlines())
    for live, result in zip((8, 1), results, strict=True):
        scores, best = model(torch.arange(32.0).view(8, 4), first(live, of=8))
        assert result["scores"] == pytest.approx(scores.tolist(), rel=1e-5)
        assert result["best"] == best.indices
    assert "scores.max(0)" in failure["error"]
