"""Imports point one way, names and torch's private parts have one home, nothing global changes."""

import ast
import graphlib
import importlib
import subprocess
import sys
from collections import defaultdict
from functools import cache
from inspect import isroutine
from pathlib import Path

import pytest

import refimpl
from tests.private_uses import is_private, private_uses

ROOT = Path(refimpl.__file__).parent
LAYERS = [
    "demo",
    "frontends",
    "runtime",
    "planning",
    "lowerings",
    "effects",
    "padded",
    "kernels",
    "tracing",
    "decomps",
    "_torch_compat",
    "errors",
]
WITHOUT = dict.fromkeys(LAYERS[5:8], "torch") | dict.fromkeys(LAYERS[8:], "jax")


def imports(layer):
    for path in [*ROOT.glob(f"{layer}.py"), *ROOT.glob(f"{layer}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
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


@cache
def trees():
    """The syntax of each module, by its name. A package goes by the name of its `__init__`."""
    return {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): ast.parse(path.read_text())
        for path in sorted(ROOT.glob("**/*.py"))
    }


def import_graph(trees):
    """Imports inside a function or under `TYPE_CHECKING` count too."""
    graph = {module: set() for module in trees}
    for module, tree in trees.items():
        for node in ast.walk(tree):
            assert not getattr(node, "level", 0), f"{module} has a relative import"
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                name = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
                choices = (name, name.rpartition(".")[0])
                files = [x for each in choices for x in (each, f"{each}.__init__") if x in trees]
                graph[module].update(files[:1])
    return graph


def reject_rings(trees):
    """Among modules, and among the members of each package, where a folder counts as one."""
    modules, members = import_graph(trees), defaultdict(set)
    for module, imported in modules.items():
        for other in imported:
            ours, theirs = module.split("."), other.split(".")
            depth = 1 + list(map(str.__eq__, ours, theirs)).index(False)
            members[".".join(ours[:depth])].add(".".join(theirs[:depth]))
    for graph in (modules, members):
        graphlib.TopologicalSorter(graph).prepare()


def test_nothing_imports_in_a_ring():
    reject_rings(trees())


@pytest.mark.parametrize(
    "texts",
    [
        {"a.b": "import a.c", "a.c": "from a.b import x"},
        {"a.__init__": "from a import b", "a.b": "import a.c", "a.c": "def f(): from a import x"},
        {"a.b": "from a import c", "a.c": "if TYPE_CHECKING: from a.b import X"},
        {"a.b.x": "import a.c.x", "a.c.x": "", "a.c.y": "import a.b.y", "a.b.y": ""},
    ],
    ids=["plain", "in a function", "for types", "between folders"],
)
def test_a_ring_is_found(texts):
    with pytest.raises(graphlib.CycleError):
        reject_rings({module: ast.parse(text) for module, text in texts.items()})


def test_a_class_name_has_one_meaning():
    """Each kernel's folder has the same parts, such as its `Blocks`, so those count as one."""
    homes = defaultdict(set)
    for module, tree in trees().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                is_kernel = module.startswith("refimpl.kernels.")
                homes[node.name.lstrip("_")].add("refimpl.kernels" if is_kernel else module)
    assert "Padded" in homes
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_paths_import_nothing_from_blocks_even_indirectly():
    graph = import_graph(trees())
    reached = {module for module in graph if module.startswith("refimpl.tracing.paths.")}
    while more := set().union(*map(graph.get, reached)) - reached:
        reached |= more
    assert "refimpl.tracing.recording.recorder" in reached
    assert [module for module in reached if module.startswith("refimpl.tracing.blocks.")] == []


def test_torchs_private_parts_are_used_only_in_torch_compat():
    assert (
        private_uses({x: tree for x, tree in trees().items() if "._torch_compat." not in x}) == []
    )


@pytest.mark.parametrize(
    "line",
    [
        "torch._C._set_conj(x, True)",
        "torch._check(n > 0)",
        "x._version",
        "x._is_param = True",
        "self.fake_mode._foo()",
        "self._maybe_evaluate_static(n)",
        "getattr(op, '_opoverload', op)",
        "vars(module)['_parameters']",
        "attrgetter('node._expr')",
        "from unittest import mock",
        "setattr(nn.Module, name, call)",
        "swapped((torch.compiler, name), answer)",
        "table = [(torch, 'manual_seed', seed)]",
        "FakeTensor.tolist = tolist",
    ],
)
def test_a_private_use_is_found(line):
    header = "import torch; from torch import nn; from refimpl._torch_compat import FakeTensor"
    assert private_uses({"module": ast.parse(f"{header}\n{line}")})


def test_only_torch_compat_overrides_a_private_method_of_torchs():
    layers = ("frontends", "runtime", "lowerings", "tracing", "decomps")
    modules = [name.removesuffix(".__init__") for name in trees() if name.split(".")[1] in layers]
    classes = {
        value
        for name in modules
        for value in vars(importlib.import_module(name)).values()
        if isinstance(value, type) and value.__module__ == name
    }
    pairs = [
        (x, base) for x in classes for base in x.__mro__ if base.__module__.startswith("torch")
    ]
    assert pairs
    shared = [(x, name) for x, base in pairs for name in vars(x).keys() & vars(base).keys()]
    assert [(x, name) for x, name in shared if is_private(name) and isroutine(vars(x)[name])] == []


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
