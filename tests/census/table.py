"""Writes the results of the census into docs/transformers.md."""

import re
from pathlib import Path

TARGET = 0.97
OUT_OF_MEMORY = 12
PAGE = Path(__file__).parents[2] / "docs" / "transformers.md"
_GENERATED = re.compile(r"(?<=<!-- census -->\n).*(?=<!-- end of census -->)", re.DOTALL)


def write(results):
    lines = [f"| `{name}` | {x['status']} | {x['detail']} |\n" for name, x in results.items()]
    PAGE.write_text(_GENERATED.sub(lambda _: "".join(lines), PAGE.read_text()))
