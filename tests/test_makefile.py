"""What the Makefile runs on each kind of machine. Its tools are mocks that note their arguments."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TPU_V5E = "pci:v00001AE0d00000063sv00001AE0sd000000AFbcFFsc00i00"
GOOGLES_NETWORK_CARD = "pci:v00001AE0d00000042sv00001AE0sd00000058bc02sc00i00"
MOCK = """#!/bin/sh
echo "$JAX_PLATFORMS|${0##*/} $*" >> "$CALLS"
case "$*" in *libtpu==refused*) echo "pip's own complaint" >&2; exit 1;; esac
"""


@pytest.fixture
def make(tmp_path):
    for name in ("bin", "device"):
        (tmp_path / name).mkdir()
    for name in ("pip", "python", "pytest"):
        (tmp_path / "bin" / name).write_text(MOCK)
        (tmp_path / "bin" / name).chmod(0o755)

    def run(*arguments, device=GOOGLES_NETWORK_CARD):
        (tmp_path / "device/modalias").write_text(device)
        mocks = f"VENV={tmp_path}", f"PCI={tmp_path}", f"PYTHON={tmp_path}/bin/python"
        result = subprocess.run(
            ["make", "--silent", *mocks, *arguments],
            cwd=ROOT,
            env={"PATH": os.environ["PATH"], "CALLS": str(tmp_path / "calls")},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return result, (tmp_path / "calls").read_text().splitlines()

    return run


def test_without_the_compiler_set_up_says_one_line_and_the_demo_runs(make):
    result, calls = make("demo", "LIBTPU=libtpu==refused")
    (line,) = result.stdout.splitlines()
    assert result.returncode == 0 and "TPU compiler could not be installed" in line
    assert calls[-1] == "|python -m refimpl.demo"


def test_with_the_compiler_set_up_says_nothing_and_keeps_it_off_the_import_path(make, tmp_path):
    result, calls = make("setup")
    assert (result.returncode, result.stdout) == (0, "")
    assert f"--no-deps --target {tmp_path}/libtpu libtpu==" in calls[-1]


@pytest.mark.parametrize("arguments", [["tpu-compiler"], ["REFIMPL_REQUIRE_TPU_COMPILER=1"]])
def test_a_required_compiler_fails_with_pips_reason(make, arguments):
    result, _ = make(*arguments, "LIBTPU=libtpu==refused")
    assert result.returncode != 0 and "pip's own complaint" in result.stdout


def test_off_a_tpu_vm_nothing_asks_for_a_tpu(make):
    _, calls = make("test")
    assert [call for call in calls if ".[tpu]" in call or call.startswith("tpu")] == []
    assert calls[-1].startswith("cpu|pytest -n 2")


def test_on_a_tpu_vm_the_workers_keep_off_the_chip_and_one_process_has_it(make):
    _, calls = make("test", device=TPU_V5E)
    assert "|pip install --quiet -e .[tpu]" in calls
    suite, on_chip = calls[-2:]
    assert suite.startswith("cpu|pytest -n 2")
    command, path = on_chip.split()
    assert command == "tpu,cpu|pytest" and (ROOT / path).is_file()
