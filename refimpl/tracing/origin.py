"""Where in the user's model a graph node came from."""

import linecache
import re
import sys
import sysconfig
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import numpy
import sympy
import torch
from torch.fx import GraphModule, Node

_FRAME = re.compile(r'File "(?P<file>.+)", line (?P<line>\d+), in .*\n *(?P<code>.*)')
_LIBRARIES = (
    Path(__file__).parents[1],
    *(Path(each.__path__[0]) for each in (torch, numpy, sympy)),
)
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_INHERITED = ("stack_trace", "nn_module_stack", "torch_fn")


@dataclass(frozen=True)
class Origin:
    """The module path ("" at the root), the op that the user called, and the line that did."""

    module: str
    op: str
    file: str = ""
    line: int = 0
    code: str = ""

    @property
    def place(self) -> str:
        return f"{self.op} in {self.module}" if self.module else self.op

    @property
    def source(self) -> str:
        return f"{Path(self.file).name}:{self.line}  {self.code}" if self.file else "(no source)"


def as_traced(node: Node) -> Node:
    """The node that tracing recorded, for one that planning has made of it."""
    return node.meta.get("traced", node)


def checkpoints_of(node: Node) -> tuple[int, ...]:
    """The numbers of the checkpointed blocks that `node` is in, outermost first."""
    return tuple(node.meta.get("custom", {}).get("checkpoints", ()))


def noting_checkpoints(blocks: tuple[int, ...]) -> dict[str, object]:
    """Metadata under the one key whose contents `torch.export.save` stores as they are."""
    return {"custom": {"checkpoints": list(blocks)}} if blocks else {}


def origin_of(node: Node) -> Origin:
    node = as_traced(node)
    return origin_in(node.meta, str(getattr(node.target, "__name__", node.target)).split(".")[0])


def origin_in(meta: dict[str, Any], op: str = "") -> Origin:
    """Reads a node's metadata. `op` stands in where that names none."""
    modules = list(meta.get("nn_module_stack", {}).values())
    module = modules[-1][0] if modules else ""
    if "torch_fn" in meta:
        called = meta["torch_fn"][1].removeprefix("OpOverload.").removesuffix(".default")
        op = op if called.endswith("__") else called.split(".")[-1]
    frames = _FRAME.findall(meta.get("stack_trace") or "")
    # A model made only of torch's own layers has no line of the user's: the layer's will do.
    frames = [frame for frame in frames if not is_library(frame[0])] or frames
    if not frames:
        return Origin(module, op)
    file, line, code = frames[-1]
    if (
        frames[1:]
        and code.startswith("torch._check")
        and "-packages" in file
        and file != frames[-2][0]
    ):
        # A package's wrapper of `torch._check`: its caller's line says what is checked.
        file, line, code = frames[-2]
    return Origin(module, op, file, int(line), code.strip())


class Author(IntEnum):
    """Who wrote some code. A `PACKAGE`, such as transformers, is part of the model."""

    LIBRARY = 0
    PACKAGE = 1
    USER = 2


@cache
def author_of(file: str) -> Author:
    path = Path(file)
    if file.startswith("<frozen") or any(map(path.is_relative_to, _LIBRARIES)):
        return Author.LIBRARY
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return Author.PACKAGE
    return Author.LIBRARY if path.is_relative_to(_STANDARD_LIBRARY) else Author.USER


def author_of_module(module: ModuleType | None) -> Author:
    """A module with no file is the interpreter's own, or was made by hand or in a notebook."""
    names = getattr(module, "__dict__", {})
    if isinstance(file := names.get("__file__"), str) and Path(file).is_absolute():
        return author_of(file)
    package = str(names.get("__name__")).partition(".")[0]
    if package in sys.builtin_module_names or (package != "__main__" and "__path__" in names):
        return Author.LIBRARY
    parent = sys.modules.get(package)
    return Author.USER if parent in (None, module) else author_of_module(parent)


def is_library(file: str) -> bool:
    return author_of(file) is Author.LIBRARY


def running_source(outermost: FrameType | None) -> dict[str, object]:
    """Node metadata for the Python that is running now, in the frames below `outermost`."""
    users: list[FrameType] = []
    layers: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        code = frame.f_code
        if code.co_filename.startswith("<eval_with_key>"):
            if not users and (node := _running_node(frame)) and node.meta.get("stack_trace"):
                inherited = {key: node.meta[key] for key in _INHERITED if key in node.meta}
                return inherited | noting_checkpoints(checkpoints_of(node))
        elif not is_library(code.co_filename):
            users.append(frame)
        elif code.co_name == "forward":
            layers.append(frame)
        frame = frame.f_back
    return {"stack_trace": "".join(map(_format, reversed(users or layers)))}


def _format(frame: FrameType) -> str:
    file, line = frame.f_code.co_filename, frame.f_lineno
    code = linecache.getline(file, line).strip()
    return f'  File "{file}", line {line}, in {frame.f_code.co_name}\n    {code}\n'


def _running_node(frame: FrameType) -> Node | None:
    """The node that a graph's generated code is at: each line assigns to its node's name."""
    module = frame.f_locals.get("self")
    if not isinstance(module, GraphModule):
        return None
    name = linecache.getline(frame.f_code.co_filename, frame.f_lineno).partition("=")[0].strip()
    return next((node for node in module.graph.nodes if node.name == name), None)
