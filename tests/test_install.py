"""Installed in an empty environment, outside the checkout, the package runs its demo."""

import os
import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.sweep
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    venv.create("empty", with_pip=True)
    python = os.path.abspath("empty/bin/python")
    # A constraint installs nothing: it only picks the release, if the package asks for torch.
    Path("constraints.txt").write_text(f"torch=={version('torch').partition('+')[0]}")
    install = [python, "-m", "pip", "install", "--constraint", "constraints.txt", requirement]
    subprocess.run(install, check=True)
    assert any(tmp_path.glob("empty/lib/*/site-packages/refimpl/py.typed"))
    printed = subprocess.check_output([python, "-m", "refimpl.demo"], text=True)
    assert printed.count("compilations: 1\n") == 2
