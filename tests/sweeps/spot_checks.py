"""Checks gradients, or other dtypes, on a seeded sample of each OpInfo op's inputs."""

import functools
import random
import sys

import torch
from torch.utils import _pytree as pytree

import refimpl
from tests import harness
from tests.lowerings.poison import poisoned_padding
from tests.sweeps import lowering, runner
from tests.sweeps.invariants import comparable
from tests.sweeps.known_failures import passes_gate
from tests.sweeps.opinfo_cases import OPS, mismatch, resized_cases, static_cases

# Half-precision results may differ by a few roundings, as a decomposed op rounds at other places.
TOLERANCES = {
    torch.bool: 1e-4,
    torch.uint8: 1e-4,
    torch.int32: 1e-4,
    torch.int64: 1e-4,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
    torch.float64: 1e-6,
    torch.complex64: 1e-4,
}


def _as_function(op, sample):
    leaves, spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def of_tensors(*tensors):
        given = iter(tensors)
        filled = [next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(filled, spec)
        return op(*args, **kwargs)

    return of_tensors, [leaf.detach() for leaf in leaves if torch.is_tensor(leaf)]


def check_dtypes(seed, name):
    """One sample in each of two dtypes, through `compile`."""
    op, choice = OPS[name], random.Random(f"{seed} {name}")
    if not any(case.kind == "deterministic" for case in static_cases(name, 1)):
        return {"status": "skipped"}
    dtypes = [dtype for dtype in TOLERANCES if dtype in op.supported_dtypes("cpu")]
    for dtype in choice.sample(dtypes, min(2, len(dtypes))):
        sample = choice.choice(list(op.sample_inputs("cpu", dtype, set_seed=True)))
        of_tensors, tensors = _as_function(op, sample)
        try:
            expected = of_tensors(*map(torch.clone, tensors))
        except (RuntimeError, TypeError):
            continue
        try:
            actual = refimpl.compile(of_tensors)(*map(torch.clone, tensors))
            tolerance = TOLERANCES[dtype]
            status, detail = lowering.compare(
                name, actual, expected, rtol=tolerance, atol=tolerance
            )
        except Exception as error:
            status, detail = lowering.failure(error)
        if status != "pass":
            return {"status": status, "detail": f"{dtype}: {detail} {sample.summary()}"}
    return {"status": "pass"}


def _gradients(name, function, args, tracked=None):
    """The gradients of the results that eager tracks, and which those are."""
    args = [x.requires_grad_(x.is_floating_point()) for x in args]
    results = pytree.tree_leaves(comparable(name, function(*(x.clone() for x in args))))
    tracked = tracked or [torch.is_tensor(x) and x.requires_grad for x in results]
    loss = harness.weighted_sum([x for x, wanted in zip(results, tracked, strict=True) if wanted])
    sources = [x for x in args if x.requires_grad]
    return torch.autograd.grad(loss, sources, materialize_grads=True), tracked


def _gradient_outcomes(name, case):
    fast = refimpl.compile(case.function)
    for run in case.runs:
        try:
            expected, tracked = _gradients(name, case.function, run.args())
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            continue
        try:
            with poisoned_padding():
                actual, _ = _gradients(name, fast, run.args(), tracked)
        except Exception as error:
            yield lowering.failure(error)
            continue
        difference = mismatch(actual, expected)
        if difference and not _matches_float64(name, case, run, actual):
            yield "wrong", f"{run.label}: {difference}"
        else:
            yield "pass", ""


def _matches_float64(name, case, run, actual):
    """As in the sweep of values, that may stand in where rounding spoils eager's float32."""
    args = [x.double() if x.is_floating_point() else x for x in run.args()]
    try:
        precise, _ = _gradients(name, case.function, args)
    except RuntimeError:
        return False
    return not mismatch(actual, [x.to(y.dtype) for x, y in zip(precise, actual, strict=True)])


def check_gradients(seed, name):
    """One sample, with a selected dimension if it can have one, wherever eager has a gradient."""
    cases = (resized_cases(name) or static_cases(name)) if OPS[name].supports_autograd else []
    chosen = random.Random(f"{seed} {name}").sample(cases, min(1, len(cases)))
    return lowering.worst(name, chosen, _gradient_outcomes)


CHECKS = {"dtypes": check_dtypes, "gradients": check_gradients}


def main(arguments=None):
    parser = runner.argument_parser(__doc__)
    parser.add_argument("--check", choices=CHECKS, required=True)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    lowering.compile_quickly()
    check = functools.partial(CHECKS[options.check], options.seed)
    results = runner.sweep(check, OPS, options, f"build/sweeps/{options.check}.jsonl")
    lowering.report(options.check, results)
    return 0 if passes_gate(options.check, results) else 1


if __name__ == "__main__":
    sys.exit(main())
