"""What docs/architecture.md says of the code is so."""

import importlib
import re
import sys
from operator import attrgetter
from pathlib import Path

import refimpl.runtime.program
from refimpl.planning import plan, printed

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/architecture.md").read_text()
WALK = PAGE.partition("## One call")[2].partition("\n## ")[0]


def linked(text):
    """The function or the class of each link into the package."""
    for name, path in re.findall(r"\[`([\w.]+)`\]\(\.\./(refimpl/\S+?)\.py\)", text):
        module = importlib.import_module(path.removesuffix("/__init__").replace("/", "."))
        assert re.search(rf"^(def|class) {name.split('.')[0]}\b", read(module), re.MULTILINE), name
        yield attrgetter(name)(module)


def read(module):
    return Path(module.__file__).read_text()


def test_the_files_and_functions_that_it_names_exist():
    assert len(list(linked(PAGE))) == PAGE.count("](../refimpl/")
    for name in re.findall(r"`([\w/]+(?:\.py|/))`", PAGE):
        assert (ROOT / name).exists() or any(ROOT.glob(f"refimpl/**/{name}")), name


def test_its_call_takes_the_steps_and_has_the_graphs_that_it_shows(monkeypatch):
    graphs, called = [], set()

    def noting(graph, *rest):
        graphs.extend([graph, plan(graph, *rest)])
        return graphs[-1]

    monkeypatch.setattr(refimpl.runtime.program, "plan", noting)
    script, *shown = re.findall(r"```\w+\n(.*?)```", WALK, re.DOTALL)
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code))
    try:
        exec(script, {})
    finally:
        sys.setprofile(None)
    functions = [x.__init__ if isinstance(x, type) else x for x in linked(WALK)]
    assert functions and [x for x in functions if x.__code__ not in called] == []
    for text, graph in zip(shown, graphs, strict=True):
        assert re.findall(r"aten\.\w+", text) == re.findall(r"aten\.\w+", printed(graph))
