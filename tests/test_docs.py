"""Every Python block in the README and the docs runs. A page's blocks share one namespace."""

import re
import runpy
from pathlib import Path

import pytest

from tests.kernels.common import needs_tpu_compiler
from tests.kernels.test_time_model import needs_schedules

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def sections(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def scripts(page):
    """The blocks that need no TPU compiler, and then the whole page if that is more."""
    whole = blocks(page)
    plain = [block for block in whole if not re.search(r"compile_for_tpu|compiled\[", block)]
    if plain:
        yield pytest.param(plain, id=page.name)
    if plain != whole:
        marks = needs_tpu_compiler, needs_schedules
        yield pytest.param(whole, id=f"{page.name} with the TPU compiler", marks=marks)


@pytest.mark.parametrize("code", [script for page in PAGES for script in scripts(page)])
def test_the_code_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    script = tmp_path / "page.py"
    script.write_text("\n".join(code))
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        assert not section or section in sections(target), path


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_files_that_the_pages_name_exist():
    folders = ("refimpl", "tests", "bench", "examples")
    files = "".join(f"/{x.relative_to(ROOT)}\n" for y in folders for x in ROOT.glob(f"{y}/**/*.py"))
    for page in PAGES:
        names = re.findall(r"`(\w[\w/]*(?:\.py|/))`", page.read_text())
        assert [name for name in names if f"/{name}" not in files] == [], page.name
