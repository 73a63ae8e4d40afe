"""Imports point one way, and importing or running refimpl changes nothing global."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import refimpl

ROOT = Path(refimpl.__file__).parent
LAYERS = [
    "demo",
    "frontends",
    "runtime",
    "lowerings",
    "effects",
    "padded",
    "kernels",
    "tracing",
    "decomps",
    "_torch_compat",
    "errors",
]
WITHOUT = dict.fromkeys(LAYERS[4:7], "torch") | dict.fromkeys(LAYERS[7:], "jax")


def imports(layer):
    for path in [*ROOT.glob(f"{layer}.py"), *ROOT.glob(f"{layer}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ((path, [*node.module.split("."), alias.name]) for alias in node.names)


def test_every_module_has_a_layer():
    modules = {path.stem for path in ROOT.iterdir() if path.suffix == ".py" or path.is_dir()}
    assert modules - {"__init__", "__pycache__"} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_a_layer_imports_only_those_below_it(layer):
    for path, parts in imports(layer):
        assert parts[0] not in (WITHOUT.get(layer), "triton"), path
        if parts[0] == "refimpl":
            assert parts[1] in LAYERS[LAYERS.index(layer) :], path
        if parts[0] == "torch" and layer != "_torch_compat":
            assert not any(part.startswith("_") for part in parts), f"{path}: {parts}"


@pytest.mark.parametrize(
    "script",
    [
        """
        import refimpl, torch
        refimpl.trace(lambda x: x[x > 0], (torch.ones(2),))
        assert "jax" not in sys.modules
        """,
        """
        import refimpl, numpy
        refimpl.kernels.matmul(*[numpy.ones((8, 8), "float32")] * 2, m=3)
        assert "torch" not in sys.modules
        """,
        """
        import jax, torch
        flags = dict(jax.config.values)
        import refimpl
        x = torch.ones(2, requires_grad=True)
        refimpl.compile(lambda x: x[x > 0].sum())(x).backward()
        assert {name: jax.config.values[name] for name in flags} == flags
        assert torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))[0] == x.sin()[0]
        """,
    ],
    ids=["trace", "kernels", "compile"],
)
def test_in_a_fresh_process(script):
    subprocess.run([sys.executable, "-c", f"import sys\nif True:{script}"], check=True)
