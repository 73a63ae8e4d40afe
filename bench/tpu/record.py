"""Records the kernels' exact compiled figures; with --check, fails if one has got worse."""

import sys
from pathlib import Path

from bench.exact import record_or_check
from bench.tpu.cases import CASES
from bench.tpu.tables import model_cases
from refimpl.kernels.testing import NO_COMPILER, skips_compiling

RECORD = Path(__file__).with_name("recorded.json")
# One case for each way through the kernels; all of them would take too long for CI.
WATCHED = (
    "4096^3",
    "8 x 8192 x 8192",
    "float32, 65536 of 3 x 3",
    "m of 8192 x 4096 x 4096",
    "bfloat16 [65536, 256] and backward",
    "bfloat16 NHWC [128, 56, 56, 64]",
)


def current_figures() -> dict[str, int]:
    costs = model_cases([CASES[name] for name in WATCHED], only=["kernel"])
    return {
        f"{entry.case}, {entry.chip}{f', {entry.live} live' if entry.live else ''}: {name}": value
        for entry, cost in costs.items()
        for name, value in (("bundles", cost.bundles), ("HBM bytes", cost.hbm_bytes))
    }


if __name__ == "__main__":
    if "--check" in sys.argv and skips_compiling():
        print(f"Skipped the figures in {RECORD}, as {NO_COMPILER}.")
    else:
        record_or_check(RECORD, current_figures, __doc__)
