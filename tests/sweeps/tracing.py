"""Scores tracing on OpInfo samples whose first dimension is unbacked."""

import contextlib
import functools
import io
import logging
import sys
import traceback
from collections import Counter
from pathlib import Path

import torch

import refimpl
from tests.sweeps import runner
from tests.sweeps.known_failures import passes_gate
from tests.sweeps.opinfo_cases import OPS, mismatch, resized_cases

CORE_TARGET = 0.80

aten = torch.ops.aten
# Run-time checks compute nothing, and `detach` only tells a backend where gradients stop.
ANNOTATIONS = {
    aten._assert_async,
    aten._assert_scalar,
    aten._assert_tensor_metadata,
    aten.sym_constrain_range,
    aten.sym_constrain_range_for_size,
    aten.detach,
}
# An op takes the first of these that any of its runs has.
STATUSES = ("wrong", "untraced", "raised", "pass")


def trace_with_refimpl(function, args):
    return refimpl.trace(function, args)


def trace_with_stock_export(function, args):
    class Model(torch.nn.Module):
        def forward(self, *args):
            return function(*args)

    return torch.export.export(Model(), args).run_decompositions()


def check_op(trace, name):
    outcomes, non_core = [], set()
    for case in resized_cases(name):
        try:
            # Stock export prints its partial graph when it fails.
            with contextlib.redirect_stderr(io.StringIO()):
                program = trace(case.function, case.runs[0].args())
            module = program.module()
        except Exception as error:
            outcomes.append(("untraced", f"{case.label}: {_summary(error)}"))
            continue
        non_core |= non_core_ops(program)
        for run in case.runs:
            status, detail = _check_run(module, run, case.kind == "deterministic")
            outcomes.append((status, f"{case.label}, {run.label}: {detail}"))
    if not outcomes:
        return {"status": "skipped"}
    status, detail = min(outcomes, key=lambda outcome: STATUSES.index(outcome[0]))
    detail = "" if status == "pass" else detail
    return {"status": status, "detail": detail, "non_core": sorted(non_core)}


def non_core_ops(program):
    return {
        str(node.target)
        for module in program.graph_module.modules()
        for node in module.graph.nodes
        if hasattr(node.target, "overloadpacket")
        and torch.Tag.core not in node.target.tags
        and node.target.overloadpacket not in ANNOTATIONS
    }


def _check_run(module, run, values):
    try:
        actual = module(*run.args())
    except Exception as error:
        return ("pass", "") if run.raises else ("raised", _summary(error))
    if run.raises:
        return "wrong", f"gave a result, where eager raises {_summary(run.expected)}"
    difference = mismatch(actual, run.expected, values=values)
    return ("wrong", difference) if difference else ("pass", "")


def _summary(error):
    while error.__cause__ is not None:
        error = error.__cause__
    frames = [
        f"{Path(frame.filename).name}:{frame.lineno} {frame.name}"
        for frame in traceback.extract_tb(error.__traceback__)
        if any(part in frame.filename for part in ("decomp", "_refs", "_meta_reg", "_prims"))
    ]
    message = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {message} [{' < '.join(frames[:-4:-1])}]"


def report(title, results):
    """Prints the scores, and returns whether enough of the graphs are core ATen."""
    resizable = [result for result in results.values() if result["status"] != "skipped"]
    counts = Counter(result["status"] for result in resizable)
    core = sum(result["status"] == "pass" and not result["non_core"] for result in resizable)
    total = max(len(resizable), 1)
    print(
        f"{title}: of {len(resizable)} resizable ops, {counts['pass']} pass "
        f"({counts['pass'] / total:.1%}), {core} pass with core ATen alone ({core / total:.1%}), "
        f"and {counts['wrong']} are silently wrong"
    )
    return core >= CORE_TARGET * total


def main(arguments=None):
    parser = runner.argument_parser(__doc__)
    parser.add_argument("--stock", action="store_true", help="score torch.export instead")
    options = parser.parse_args(arguments)
    logging.disable(logging.CRITICAL)
    title = "torch.export" if options.stock else "refimpl.trace"
    trace = trace_with_stock_export if options.stock else trace_with_refimpl
    check = functools.partial(check_op, trace)
    results = runner.sweep(check, OPS, options, f"build/sweeps/{title}.jsonl")
    for name, result in results.items():
        if result["status"] not in runner.SETTLED:
            print(f"{result['status']:9}{name}: {result['detail']}")
    is_core = report(title, results)
    return 0 if options.stock or (passes_gate("tracing", results) and is_core) else 1


if __name__ == "__main__":
    sys.exit(main())
