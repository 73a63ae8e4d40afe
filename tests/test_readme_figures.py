"""The README's figures are those in the tables of the pages that it cites."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def section(page, heading):
    """Its text, up to the next heading."""
    text = (ROOT / page).read_text()
    (found,) = re.findall(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", text, re.MULTILINE | re.DOTALL)
    return found


def table(heading, page="performance"):
    """The rows of a section's first table, with the header first."""
    lines = re.search(r"(^\|.*\n)+", section(f"docs/{page}.md", heading), re.MULTILINE)[0]
    header, _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")] for line in lines.splitlines()
    )
    return [header, *rows]


def cell(rows, heading, *labels):
    (row,) = (row for row in rows if tuple(row[: len(labels)]) == labels)
    return row[rows[0].index(heading)]


def column(rows, heading):
    return [row[rows[0].index(heading)] for row in rows[1:]]


def span(cells):
    """The least and the greatest of the cells that hold a number."""
    numbers = sorted((x.rstrip("%") for x in cells if x[:1].isdigit()), key=float)
    return f"{numbers[0]} to {numbers[-1]}"


def share(text):
    return re.search(r"\((.*%)\)", text)[1]


def claims():
    live, eager = table("Live-size cost"), table("Beside eager")
    mlp, mean = ("masked MLP", "5%"), "geometric mean"
    yield f"With 5% of its rows live, a masked MLP takes {cell(live, 'refimpl', *mlp)} of the time"
    yield f"padded program takes {float(cell(live, 'padded', *mlp)):.0f} times as long"
    yield f"{cell(eager, 'forward, 100%', mean)} of eager PyTorch's time with every row live"
    yield f"{cell(eager, 'forward, 5%', mean)} with 5% live"

    step, static = table("A whole training step"), table("Static models")
    yield f"training step takes {span(column(step, 'refimpl'))} of eager's time"
    yield f"against {span(column(step, 'torch.compile'))} with `torch.compile`"
    yield f"distilgpt2 take {span(column(static, 'To eager'))} of eager's"
    yield f"generation {cell(table('Generation'), 'To eager', 'default')}"

    traced, run = table("What traces", "tracing-coverage"), table("Supported ops", "ops")
    unbacked = "An unbacked dimension, through `to_jax`"
    yield f"{share(cell(traced, 'Pass', '`refimpl.trace`'))} [trace]"
    yield f"{share(cell(traced, 'Pass', '`torch.export`'))} with `torch.export`"
    yield f"{share(cell(run, 'Ops that pass', unbacked))} [run on JAX]"

    columns = list(zip(*table("matmul"), strict=True))
    v5e, v6e = (span(each) for each in columns if each[0] == "Of MXU limit")
    yield f"{v5e}% of the MXU limit on a v5e, and {v6e}% on a v6e"


def readme():
    return " ".join(section("README.md", "Figures").split())


def test_the_readme_says_what_the_tables_do():
    assert [claim for claim in claims() if not re.search(whole(claim), readme())] == []


def test_the_readme_has_no_other_figure():
    rest = re.sub("|".join(map(whole, claims())), "", readme())
    assert re.findall(r"(?<![\w-])\d[\d.,%]*", rest) == []


def whole(claim):
    """Matches it, but not as a part of a longer number."""
    return rf"(?<![\d.]){re.escape(claim)}(?!\d)"
