"""Scores `compile` and `to_jax` on OpInfo, and writes docs/ops.md. Fails below the targets."""

import logging
import os
import sys
from collections import Counter
from pathlib import Path

import jax
import jax.extend
import numpy as np
import torch
from torch.utils import _pytree as pytree

import refimpl
from refimpl.frontends.boundary import from_numpy
from refimpl.lowerings.dtypes import exact_dtype, jax_dtype
from tests import harness
from tests.lowerings.poison import poisoned_padding
from tests.lowerings.second_order import differentiable_positions, with_leaves
from tests.sweeps import runner
from tests.sweeps.invariants import comparable
from tests.sweeps.known_failures import passes_gate
from tests.sweeps.opinfo_cases import OPS, SAMPLES_PER_OP, mismatch, resized_cases, static_cases

BOUND = 512
# An op takes the first of these that any of its runs has.
STATUSES = ("wrong", "error", "refused", "raised", "pass")
QUICK_COMPILER = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
PAGE = Path(__file__).parents[2] / "docs" / "ops.md"


def summary(error):
    lines = [line.strip() for line in str(error).strip().splitlines()] or [""]
    text = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    return f"{type(error).__name__}: {text[:240]}"


def failure(error):
    """Only refimpl's own errors name the cause and the way out."""
    if isinstance(error, refimpl.CheckError):
        return "raised", summary(error)
    return "refused" if isinstance(error, refimpl.RefimplError) else "error", summary(error)


def compare(name, actual, expected, **tolerances):
    difference = mismatch(actual, expected, values=False) or mismatch(
        comparable(name, actual), comparable(name, expected), **tolerances
    )
    return ("wrong", difference) if difference else ("pass", "")


def judge(name, actual, case, run):
    """Where float32 rounding spoils eager's own result, its result in float64 may stand in."""
    status, detail = compare(name, actual, run.expected)
    if status == "pass":
        return status, detail
    try:
        precise = case.function(*(x.double() if x.is_floating_point() else x for x in run.args()))
    except RuntimeError:
        return status, detail
    pairs = zip(pytree.tree_leaves(precise), pytree.tree_leaves(run.expected), strict=True)
    rounded = [x.to(like.dtype) if torch.is_tensor(x) else x for x, like in pairs]
    return ("pass", "") if compare(name, actual, rounded)[0] == "pass" else (status, detail)


def static_outcomes(name, case):
    (run,) = case.runs
    try:
        actual = refimpl.compile(case.function)(*run.args())
    except Exception as error:
        yield failure(error)
    else:
        yield judge(name, actual, case, run)


def unbacked_outcomes(name, case):
    try:
        with poisoned_padding():
            net = refimpl.to_jax(case.function, case.runs[0].args(), bounds=BOUND)
            state = net.params, net.buffers
            compiled = jax.jit(net.apply).lower(*state, *_arrays(case.runs[0])).compile()
    except Exception as error:
        yield failure(error)
        return
    for run in case.runs:
        outputs, effects = compiled(*state, *_arrays(run))
        try:
            effects.check()
        except refimpl.RefimplError as error:
            status, detail = ("pass", "") if run.raises else failure(error)
        else:
            if run.raises:
                status, detail = "wrong", f"gave a result, where eager has {summary(run.expected)}"
            else:
                status, detail = judge(name, _tensors(outputs, run.expected), case, run)
        yield status, f"{run.label}: {detail}"


def _arrays(run):
    return jax.tree.map(jax.device_put, pytree.tree_map(harness.to_numpy, run.args()))


def _tensors(outputs, expected):
    """JAX's outputs as eager's leaves. With x64 mode off, a 64-bit result arrives in 32 bits."""
    outputs, tensors = iter(harness.leaves(outputs)), []
    for wanted in pytree.tree_leaves(expected):
        if wanted is None:
            tensors.append(None)
            continue
        array, dtype = harness.exact(next(outputs)), torch.as_tensor(wanted).dtype
        if array.dtype == jax_dtype(dtype):
            array = array.astype(exact_dtype(dtype))
        tensors.append(from_numpy(np.array(array), getattr(torch, array.dtype.name)))
    return [*tensors, *(torch.from_numpy(harness.exact(extra).copy()) for extra in outputs)]


def _gradients(name, function, args, floats, tracked=None):
    """The gradients of the results that eager tracks, and which those are."""
    args = with_leaves(args, floats)
    results = pytree.tree_leaves(comparable(name, function(*(x.clone() for x in args))))
    tracked = tracked or [torch.is_tensor(x) and x.requires_grad for x in results]
    loss = harness.weighted_sum([x for x, wanted in zip(results, tracked, strict=True) if wanted])
    sources = [x for x in args if x.requires_grad]
    return torch.autograd.grad(loss, sources, materialize_grads=True), tracked


def gradient_outcomes(name, case):
    fast = refimpl.compile(case.function)
    floats = differentiable_positions(case.function, case.runs[0].inputs)
    for run in (run for run in case.runs if run.label not in fatal(name)):
        try:
            expected, tracked = _gradients(name, case.function, run.args(), floats)
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            continue
        try:
            with poisoned_padding():
                actual, _ = _gradients(name, fast, run.args(), floats, tracked)
        except Exception as error:
            yield failure(error)
            continue
        difference = mismatch(actual, expected)
        if difference and not _matches_float64(name, case, run, floats, actual):
            yield "wrong", f"{run.label}: {difference}"
        else:
            yield "pass", ""


def _matches_float64(name, case, run, floats, actual):
    """As in the sweep of values, that may stand in where rounding spoils eager's float32."""
    args = [x.double() if x.is_floating_point() else x for x in run.args()]
    try:
        precise, _ = _gradients(name, case.function, args, floats)
    except RuntimeError:
        return False
    return not mismatch(actual, [x.to(y.dtype) for x, y in zip(precise, actual, strict=True)])


def fatal(name):
    """The runs on which eager's own backward pass ends the process."""
    names = "nn.functional.pdist", "native_batch_norm", "_native_batch_norm_legit"
    return ["live=0"] if name in names else []


def differentiable_cases(name):
    """With a selected dimension, if the op can have one."""
    return (resized_cases(name) or static_cases(name)) if OPS[name].supports_autograd else []


def worst(name, cases, outcomes_of):
    outcomes = [
        (status, f"{case.label}: {detail}")
        for case in cases
        if case.kind == "deterministic"
        for status, detail in outcomes_of(name, case)
    ]
    if _is_crowded():
        jax.clear_caches()
    if not outcomes:
        return {"status": "skipped"}
    status, detail = min(outcomes, key=lambda outcome: STATUSES.index(outcome[0]))
    return {"status": status, "detail": "" if status == "pass" else detail}


def _is_crowded():
    """Each compiled program maps memory, and a process may hold only so many mappings."""
    return len(jax.extend.backend.get_backend().live_executables()) > 400


CHECKS = {
    "static": lambda name: worst(name, static_cases(name), static_outcomes),
    "unbacked": lambda name: worst(name, resized_cases(name), unbacked_outcomes),
    "gradients": lambda name: worst(name, differentiable_cases(name), gradient_outcomes),
}
TITLES = (
    "Static shapes, through `compile`",
    "An unbacked dimension, through `to_jax`",
    "Gradients with an unbacked dimension, through `compile`",
)


def score(results):
    """How many ops pass, how many count, and how many are silently wrong."""
    counts = Counter(result["status"] for result in results.values())
    return counts["pass"], counts.total() - counts["skipped"], counts["wrong"]


def page(results):
    scores = [
        f"| {title} | {passed} of {total} ({passed / total:.1%}) | {wrong} |"
        for title, (passed, total, wrong) in zip(TITLES, map(score, results.values()), strict=True)
    ]
    states = {name: [each[name]["status"] for each in results.values()] for name in sorted(OPS)}
    rows = [
        f"| `{name}` | {' | '.join(each).replace('skipped', '-')} |"
        for name, each in states.items()
        if set(each) != {"skipped"}
    ]
    template = Path(__file__).with_name("ops_page.md").read_text()
    return template.format(
        scores="\n".join(scores),
        rows="\n".join(rows),
        samples=SAMPLES_PER_OP,
        bound=BOUND,
        torch=torch.__version__.partition("+")[0],
        jax=jax.__version__,
    )


def compile_quickly():
    logging.disable(logging.CRITICAL)
    # The programs are tiny and run once, so optimised machine code would be wasted.
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ.setdefault("XLA_FLAGS", QUICK_COMPILER)


def report(title, results):
    for name, result in results.items():
        if result["status"] not in runner.SETTLED:
            print(f"{result['status']:9}{name}: {result['detail']}")
    passed, total, wrong = score(results)
    print(f"{title}: {passed} of {total} ops pass, and {wrong} are silently wrong")
    return passed, total, wrong


def main(arguments=None):
    parser = runner.argument_parser(__doc__)
    parser.add_argument("--only", choices=CHECKS, help="one of the three sweeps")
    options = parser.parse_args(arguments)
    if options.results and not options.only:
        parser.error("--results holds one sweep: choose it with --only")
    compile_quickly()
    results, met = {}, True
    for kind in [options.only] if options.only else CHECKS:
        results[kind] = runner.sweep(CHECKS[kind], OPS, options, f"build/sweeps/{kind}.jsonl")
        report(kind, results[kind])
        met &= passes_gate(kind, results[kind])
    if [len(each) for each in results.values()] == [len(OPS)] * len(CHECKS):
        PAGE.write_text(page(results))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
