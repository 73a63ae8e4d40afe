"""Times functions side by side, so that the machine's moods cancel out of their ratios."""

import os
import statistics
import time

QUICK = os.environ.get("REFIMPL_BENCH_QUICK") == "1"
# Torch's threads spin for some milliseconds after an op, and would slow whatever is timed next.
_SETTLING = 0.03


def _settle(function):
    start = time.perf_counter()
    while time.perf_counter() - start < _SETTLING:
        function()


def median_seconds(*functions, calls=1, rounds=11):
    """The time of one call of each function. They take turns, after a call each to warm up."""
    times = [[] for _ in functions]
    for function in functions:
        function()
    for _ in range(1 if QUICK else rounds):
        for function, own in zip(functions, times, strict=True):
            if not QUICK and (not own or own[-1] < 2 * _SETTLING):
                _settle(function)
            start = time.perf_counter()
            for _ in range(calls):
                function()
            own.append((time.perf_counter() - start) / calls)
    return [statistics.median(own) for own in times]


def ratio(function, baseline, **options):
    ours, theirs = median_seconds(function, baseline, **options)
    return ours / theirs
