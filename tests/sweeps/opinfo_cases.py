"""Cases from PyTorch's OpInfo database, with what eager does on each. Knows no backend.

Which samples are taken depends on the database alone. An op's samples are grouped by form (the
ranks and dtypes of the tensors and the values of the other arguments), and forms are taken at even
steps from the first to the last.
"""

import itertools
import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils import _pytree as pytree

# The import would otherwise freeze torch's backend flags for every test in the process.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal import common_methods_invocations as database

SAMPLES_PER_OP = 3
MOST_TIED_DIMENSIONS = 4

OPS = {
    op.full_name: op
    for op in database.op_db
    # A jiterator op claims the CPU, but runs on CUDA alone.
    if torch.float32 in op.supported_dtypes("cpu") and not op.name.startswith("jiterator")
}
SPARSE = {"sparse.sampled_addmm", "sparse.mm.reduce", "to_sparse"}
UNINITIALISED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "resize_",
    "resize_as_",
}
# Eager trusts these ops' pivots and offsets, and corrupts memory if they point past a dimension.
RESIZED_ONLY_IN_BATCH = {
    "_segment_reduce.lengths",
    "_segment_reduce.offsets",
    "linalg.ldl_solve",
    "linalg.lu_solve",
    "lu_solve",
    "lu_unpack",
}
# The mean of these losses over no rows is uninitialised memory in eager.
UNDEFINED_WHEN_EMPTY = {"nn.functional.multi_margin_loss", "nn.functional.multilabel_margin_loss"}


@dataclass
class Run:
    """One set of inputs, and eager's result or the exception that it raised."""

    label: str
    inputs: tuple
    expected: object

    @property
    def raises(self):
        return isinstance(self.expected, Exception)

    def args(self):
        """Fresh copies, as some ops mutate their inputs."""
        return tuple(tensor.clone() for tensor in self.inputs)


@dataclass
class Case:
    """A function of tensors alone. Trace it on `runs[0]`, where eager succeeds."""

    label: str
    function: Callable
    runs: list[Run]
    kind: str  # "deterministic", "random" or "uninitialised"


def static_cases(name, count=SAMPLES_PER_OP):
    """The op's samples as they are, each with one run."""
    return _choose(name, count, _static_case)


def resized_cases(name, count=SAMPLES_PER_OP):
    """Samples whose first dimension is selected by a mask, which is the function's first argument.

    Each has runs at the live sizes n, n-1, 1 and 0. An op that can't be resized has no cases.
    """
    return _choose(name, count, _resized_case)


def mismatch(actual, expected, *, values=True, rtol=1e-4, atol=1e-4):
    """How `actual` differs from eager's result, or None. Shapes and dtypes always count."""
    actual, expected = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    if len(actual) != len(expected):
        return f"{len(actual)} results, where eager has {len(expected)}"
    for position, (ours, eager) in enumerate(zip(actual, expected, strict=True)):
        if ours is None or eager is None:
            if ours is not eager:
                return f"result {position} is None on one side only"
            continue
        ours, eager = torch.as_tensor(ours), torch.as_tensor(eager)
        if (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
            return f"result {position} is {_describe(ours)}, where eager has {_describe(eager)}"
        if values:
            try:
                torch.testing.assert_close(ours, eager, rtol=rtol, atol=atol, equal_nan=True)
            except AssertionError as error:
                return f"result {position}: {' '.join(str(error).split())}"
    return None


class _Call:
    """A sample as a function of its tensors."""

    def __init__(self, op, sample):
        self.op = op
        arguments = ((sample.input, *sample.args), sample.kwargs)
        self.leaves, self.spec = pytree.tree_flatten(arguments)
        self.tensors = tuple(leaf.detach() for leaf in self.leaves if torch.is_tensor(leaf))

    def __call__(self, *tensors):
        remaining = iter(tensors)
        leaves = [next(remaining) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        # The database seeds the generator around some ops, which is no part of what they do.
        with mock.patch.object(database, "wrapper_set_seed", operator.call):
            return self.op(*args, **kwargs)

    def text(self, describe):
        leaves = [describe(leaf) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        words = [*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())]
        return ", ".join(words).replace("'", "")


def _choose(name, count, make_case):
    if name in SPARSE:
        return []
    op = OPS[name]
    forms = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sample in op.sample_inputs("cpu", torch.float32, set_seed=True):
            call = _Call(op, sample)
            if all(tensor.layout == torch.strided for tensor in call.tensors):
                forms.setdefault(call.text(lambda t: (t.ndim, t.dtype)), []).append(call)
        # The largest sample of a form says most; some are empty.
        groups = [sorted(calls, key=_elements, reverse=True) for calls in forms.values()]
        cases = []
        for position in _spread(len(groups), count):
            made = (make_case(name, call) for call in groups[position])
            cases.extend(itertools.islice(filter(None, made), 1))
            if len(cases) == count:
                break
    return cases


def _spread(length, count):
    """Every position below `length`: `count` evenly spaced ones, then their neighbours."""
    anchors = [step * (length - 1) // max(count - 1, 1) for step in range(count)]
    return sorted(range(length), key=lambda i: min(abs(i - anchor) for anchor in anchors))


def _static_case(name, call):
    run = _run("static", call, call.tensors)
    if run.raises:
        return None
    return Case(call.text(_describe), call.__call__, [run], _kind(name, call))


def _resized_case(name, call):
    if not call.tensors or call.tensors[0].ndim == 0 or len(call.tensors[0]) < 2:
        return None
    n = len(call.tensors[0])
    tied = _whole_batch(call, n) if name in RESIZED_ONLY_IN_BATCH else _tied_dimensions(call, n)
    if tied is None:
        return None

    def function(keep, *tensors):
        return call(*_select(tensors, tied, keep))

    sizes = sorted({n, n - 1, 1, 1 if name in UNDEFINED_WHEN_EMPTY else 0}, reverse=True)
    runs = [_run(f"live={live}", function, (_mask(live, n), *call.tensors)) for live in sizes]
    if runs[0].raises:
        return None
    return Case(f"{call.text(_describe)}; masked {tied}", function, runs, _kind(name, call))


def _tied_dimensions(call, n):
    """The fewest (tensor, dimension) pairs that must shrink together for eager to succeed."""
    others = [
        (position, dim)
        for position, tensor in enumerate(call.tensors)
        for dim, size in enumerate(tensor.shape)
        if size == n and (position, dim) != (0, 0)
    ]
    others.sort(key=lambda pair: pair[1])
    # A size of 1 broadcasts, so it can't show what must agree: two rows are also tried as three.
    probes = [_mask(n - 1, n)] + ([torch.tensor([0, 1, 0])] if n == 2 else [])
    for count in range(MOST_TIED_DIMENSIONS):
        for chosen in itertools.combinations(others, count):
            tied = [(0, 0), *chosen]
            if not any(_run("", call, _select(call.tensors, tied, p)).raises for p in probes):
                return tied
    return None


def _whole_batch(call, n):
    if all(tensor.ndim >= 2 and len(tensor) == n for tensor in call.tensors):
        return [(position, 0) for position in range(len(call.tensors))]
    return None


def _select(tensors, tied, rows):
    tensors = list(tensors)
    for position, dim in tied:
        tensors[position] = tensors[position][(slice(None),) * dim + (rows,)]
    return tensors


def _mask(live, n):
    """Drops rows from the front, so that a backend can't pass by taking a prefix."""
    return torch.arange(n) >= n - live


def _run(label, function, inputs):
    run = Run(label, tuple(inputs), None)
    try:
        run.expected = function(*run.args())
    except Exception as error:
        run.expected = error
    return run


def _kind(name, call):
    if name in UNINITIALISED:
        return "uninitialised"
    before = torch.get_rng_state()
    _run("", call, call.tensors)
    return "deterministic" if torch.equal(before, torch.get_rng_state()) else "random"


def _elements(call):
    return sum(tensor.numel() for tensor in call.tensors)


def _describe(tensor):
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
