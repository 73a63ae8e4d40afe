"""The census of `transformers`: `python -m tests.census [task/model_type ...]`.

Each architecture is built from a shrunken config, and compared with eager through `compile`. Once
the file of results has them all, the table in docs/transformers.md is written from it.
"""

import os

# Set before transformers loads. Some default configs name a backbone on the hub.
os.environ["HF_HUB_OFFLINE"] = "1"

import gc
import sys
import threading
import time
from pathlib import Path

import jax
import psutil

from tests.census import check, multipart, single_part, table
from tests.sweeps import lowering, runner

RESULTS = "build/sweeps/census.jsonl"


def all_cases():
    cases = single_part.cases() | multipart.cases()
    return {"/".join(key): build for key, build in cases.items()}


def within_memory(limit, function, *arguments):
    """Ends the process if the call grows it by `limit` bytes. An rlimit counts reserved space."""
    process, finished = psutil.Process(), threading.Event()
    most = process.memory_info().rss + limit

    def watch():
        while not finished.wait(0.2):
            if process.memory_info().rss > most:
                os._exit(table.OUT_OF_MEMORY)

    threading.Thread(target=watch, daemon=True).start()
    try:
        return function(*arguments)
    finally:
        finished.set()


def main(arguments=None):
    parser = runner.argument_parser(__doc__)
    parser.add_argument("--memory", type=float, default=3, help="GiB for each architecture")
    parser.add_argument("--eager", action="store_true", help="only try the configs, in eager")
    parser.add_argument("--verbose", action="store_true", help="print the tracebacks")
    parser.add_argument("--page", action="store_true", help="only write the results so far")
    options = parser.parse_args(arguments)
    lowering.compile_quickly()
    gc.set_threshold(50_000)  # A trace makes many objects, and few of them are garbage.
    cases, cleared = all_cases(), time.monotonic()

    if options.page:
        known = runner.load(options.results or Path(RESULTS))
        results = {name: known[name] for name in cases if name in known}
        table.write(results, not_run=[name for name in cases if name not in known])
        return 0

    def check_one(name):
        nonlocal cleared
        # Each program holds memory maps, of which a process may have only so many.
        if time.monotonic() > cleared + 120:
            jax.clear_caches()
            gc.collect()
            cleared = time.monotonic()
        return within_memory(options.memory * 2**30, check.check, cases[name], options.eager)

    default = RESULTS.replace("census", "census-eager") if options.eager else RESULTS
    results = runner.sweep(check_one, list(cases), options, default)
    for name, result in results.items():
        steps = {step: result[step] for step in ("forward", "training") if step in result}
        for step, outcome in (steps or {"": result}).items():
            if outcome["status"] != "pass":
                print(f"{outcome['status']:8}{name} {step}: {outcome['detail']}")
                if options.verbose:
                    print(outcome.get("traceback", ""))
    matched, total, wrong = lowering.score(results)
    print(f"{matched} of {total} architectures match eager, and {wrong} are silently wrong")
    if len(results) == len(cases) and not options.eager:
        table.write(results)
    return 0 if matched >= table.TARGET * total and not wrong else 1


if __name__ == "__main__":
    sys.exit(main())
