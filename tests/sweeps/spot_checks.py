"""Checks second derivatives, or other dtypes, on a seeded sample of each OpInfo op's inputs."""

import functools
import random
import sys

import torch
from torch.utils import _pytree as pytree

import refimpl
from tests.lowerings import second_order
from tests.sweeps import lowering, runner
from tests.sweeps.invariants import comparable
from tests.sweeps.known_failures import passes_gate
from tests.sweeps.opinfo_cases import OPS, static_cases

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


def _second_order_outcomes(name, case):
    def function(*args):
        return comparable(name, case.function(*args))

    runs = [run for run in case.runs if not run.raises and run.label not in lowering.fatal(name)]
    differences = second_order.differences(function, [run.args() for run in runs], lowering.BOUND)
    try:
        for position, difference in differences:
            yield ("wrong", f"{runs[position].label}: {difference}") if difference else ("pass", "")
    except Exception as error:
        yield lowering.failure(error)


def check_second_order(seed, name):
    """One sample, through `to_jax`, wherever eager has a second derivative."""
    cases = lowering.differentiable_cases(name) if OPS[name].supports_gradgrad else []
    chosen = random.Random(f"{seed} {name}").sample(cases, min(1, len(cases)))
    return lowering.worst(name, chosen, _second_order_outcomes)


CHECKS = {"dtypes": check_dtypes, "second_order": check_second_order}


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
