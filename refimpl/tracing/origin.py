"""Where in the user's model a graph node came from."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.fx import Node

_FRAME = re.compile(r'File "(?P<file>.+)", line (?P<line>\d+), in .*\n\s*(?P<code>.*)')
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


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


def origin_of(node: Node) -> Origin:
    modules = list(node.meta.get("nn_module_stack", {}).values())
    module = modules[-1][0] if modules else ""
    op = str(getattr(node.target, "__name__", node.target)).split(".")[0]
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    for file, line, code in reversed(frames):
        if not file.startswith(_LIBRARIES):
            return Origin(module, op, file, int(line), code.strip())
    return Origin(module, op)
