"""Runs a check over many ops in one worker process, which is replaced if it crashes or overruns.

A check takes an op's name and returns a dict for JSON with at least a "status". Results are
appended to a file as they come, so an interrupted sweep can be resumed.
"""

import argparse
import fnmatch
import gc
import json
import multiprocessing
import signal
import time
import warnings
from pathlib import Path

import torch

SETTLED = ("pass", "skipped")


def argument_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("ops", nargs="*", help="names or glob patterns; every op by default")
    parser.add_argument("--results", type=Path, help="the file of results, a JSON object a line")
    parser.add_argument("--resume", action="store_true", help="only ops that have no result yet")
    parser.add_argument("--failed", action="store_true", help="only ops that failed last time")
    parser.add_argument("--limit", type=float, default=120, help="CPU seconds for each op")
    return parser


def sweep(check, names, options, default_results):
    """Checks the ops that `options` select, and returns the latest result of each matching op."""
    path = options.results or Path(default_results)
    path.parent.mkdir(parents=True, exist_ok=True)
    patterns = options.ops or ["*"]
    names = [name for name in names if any(fnmatch.fnmatchcase(name, p) for p in patterns)]
    if not names:
        raise SystemExit(f"no op matches {' '.join(patterns)}")
    previous = load(path)
    pending = [name for name in names if _is_due(previous.get(name), options)]
    while pending:
        pending = _run_worker(check, pending, path, options.limit)
    results = load(path)
    return {name: results[name] for name in names if name in results}


def load(path):
    """The latest result of each op in a file of results."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {result["op"]: result for result in map(json.loads, lines)}


def _is_due(result, options):
    if result is None:
        return options.resume or not options.failed
    return result["status"] not in SETTLED if options.failed else not options.resume


def _run_worker(check, names, path, limit):
    """Returns the names that are left when the worker ends."""
    context = multiprocessing.get_context("fork")
    finished = context.RawValue("i", 0)
    worker = context.Process(target=_work, args=(check, names, path, limit, finished), daemon=True)
    worker.start()
    worker.join()
    if finished.value < len(names):
        status = "timeout" if worker.exitcode == -signal.SIGPROF else "crash"
        detail = f"the worker ended with code {worker.exitcode}"
        _record(path, names[finished.value], {"status": status, "detail": detail})
    return names[finished.value + 1 :]


def _work(check, names, path, limit, finished):
    gc.freeze()  # The op database is large, and the collector would walk it again and again.
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in names:
        start = time.process_time()
        # Unhandled, this timer's signal ends the process, even inside native code.
        signal.setitimer(signal.ITIMER_PROF, limit)
        result = check(name)
        signal.setitimer(signal.ITIMER_PROF, 0)
        _record(path, name, {**result, "seconds": round(time.process_time() - start, 2)})
        finished.value += 1


def _record(path, name, result):
    with path.open("a") as file:
        print(json.dumps({"op": name, **result}), file=file)
