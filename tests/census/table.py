"""Writes the results of the census into docs/transformers.md."""

import re
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

from tests.sweeps.lowering import score

TARGET = 0.97
OUT_OF_MEMORY = 12
PAGE = Path(__file__).parents[2] / "docs" / "transformers.md"
_LONGEST_CAUSE = 240
_OUTCOMES = {
    "refused": "an error",
    "wrong": "**silently wrong**",
    "timeout": "out of time",
    "crash": "a crash",
}


def write(results, page=PAGE, not_run=()):
    """Fills each `<!-- census: name -->` section of the page."""
    text = page.read_text()
    for section in (scores, failures, uncompared, matches):
        pattern = rf"(?s)(?<=<!-- census: {section.__name__} -->\n).*?(?=<!-- end -->)"
        before, after = re.split(pattern, text, maxsplit=1)
        caveat = _caveat(not_run) if not_run and section is scores else ""
        text = f"{before}{section(results)}{caveat}\n{after}"
    page.write_text(text)


def scores(results):
    matched, total, wrong = score(results)
    versions = ", ".join(
        f"{name} {version(name).partition('+')[0]}" for name in ("transformers", "torch", "jax")
    )
    rows = []
    for task, each in _by_task(results).items():
        passed, count, _ = score(each)
        untrained = sum(x["status"] == "pass" and not _trains(x) for x in each.values())
        rows.append((task, count, passed, untrained or "", len(each) - count or ""))
    heads = "Task", "Run in eager", "Match", "Of those, forward only", "Not compared"
    return (
        f"**{matched} of the {total} architectures that run in eager match it "
        f"({matched / max(total, 1):.1%}), and {wrong} are silently wrong**,\n"
        f"on a CPU, with {versions}.\n\n{_table(heads, rows)}"
    )


def _caveat(not_run):
    tasks = _by_task(dict.fromkeys(not_run))
    counts = ", ".join(f"{len(each)} in {task}" for task, each in tasks.items())
    return f"\n\n**{len(not_run)} more have not been run**, and count in none of these: {counts}."


def failures(results):
    rows = [
        (*_named(name), _outcome(result), _cause(result))
        for name, result in results.items()
        if result["status"] in _OUTCOMES
    ]
    return _table(("Task", "Architecture", "Outcome", "Cause"), rows) if rows else "None."


def uncompared(results):
    rows = []
    for name, result in results.items():
        if result["status"] == "skipped":
            rows.append((*_named(name), "both", _cause(result)))
        elif result["status"] == "pass" and not _trains(result):
            rows.append((*_named(name), "training", _cause(result["training"])))
    return _table(("Task", "Architecture", "Step", "Cause"), rows) if rows else "None."


def matches(results):
    rows = [
        (task, ", ".join(sorted(name for name, x in each.items() if x["status"] == "pass")))
        for task, each in _by_task(results).items()
    ]
    return _table(("Task", "`model_type`"), rows)


def _by_task(results):
    tasks = defaultdict(dict)
    for name, result in results.items():
        task, model_type = name.split("/")
        tasks[task][model_type] = result
    return tasks


def _named(name):
    task, model_type = name.split("/")
    return task, f"`{model_type}`"


def _trains(result):
    return result["training"]["status"] != "skipped"


def _outcome(result):
    is_too_large = result["status"] == "crash" and result["detail"].endswith(f" {OUT_OF_MEMORY}")
    return "out of memory" if is_too_large else _OUTCOMES[result["status"]]


def _cause(result):
    """On one line, with no folder, no address and no markup."""
    text = re.sub(r"(?<![\w.])/[\w./-]+/| at 0x\w+", "", result["detail"])
    text = re.split(r"(?<=[a-z)`])\. (?=[A-Z])", text)[0]
    text = text if len(text) <= _LONGEST_CAUSE else f"{text[:_LONGEST_CAUSE]}..."
    return re.sub(r"([|<*\[])", r"\\\1", text.replace("`", ""))


def _table(heads, rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])
