"""The model's handlers run where eager's would, and nowhere else."""

import contextlib

import pytest
import scipy.special
import torch

import refimpl
from tests.frontends.compiled.outcomes import assert_same_outcomes, mostly_swept
from tests.harness import assert_close, assert_matches_eager, first, load_program, to_jax_args

X = torch.arange(1.0, 13.0).view(4, 3).cos()
CALLS = [(X, first(live, 4)) for live in (3, 0, 4, 1, 0, 2)]


def catching(source, caught):
    namespace = {"torch": torch, "F": torch.nn.functional}
    body = f"  v = x[keep]\n  try:\n    return {source}\n  except {caught}:\n    return -x.sum()"
    exec(f"def function(x, keep):\n{body}", namespace)
    return namespace["function"]


HANDLED = [
    "v.max() | RuntimeError",
    "x[keep.sum()].sum() | IndexError",
    "x.sum() * (1 / len(v)) | ZeroDivisionError",
    "v.amax(0).sum() | IndexError",
    "v.argmin() * 1.0 | (ValueError, IndexError)",
    "v.max(0).values.sum() | Exception",
    "v[1].sum() | LookupError",
    "x[keep.sum()[None]].sum() | IndexError",
    "x.gather(0, keep.sum().view(1, 1)).sum() | RuntimeError",
    "F.embedding(keep.sum(), x).sum() | IndexError",
    "v.topk(2, 0).values.sum() | RuntimeError",
    "v.view(2, -1).sum() | RuntimeError",
    "(v @ torch.ones(3, 4) @ v).sum() | RuntimeError",
    "(7 // keep.sum()) * 1.0 | RuntimeError",
    "torch.linalg.inv(torch.diag(keep * 1.0)).sum() | torch.linalg.LinAlgError",
    "torch.linalg.cholesky(torch.diag(keep * 1.0)).sum() | torch.linalg.LinAlgError",
    "torch.distributions.Normal(0.0, keep.sum() * 1.0).log_prob(x).sum() | ValueError",
    "F.batch_norm(x[: 1 + keep.sum()], None, None, training=True).abs().sum() | ValueError",
    "x.sum() * int(v.mean()) | ValueError",
    "x.sum() * v[:, 0].item() | RuntimeError",
]


@pytest.mark.parametrize("case", mostly_swept(HANDLED, quick=3))
def test_a_handler_is_another_path(case):
    function = catching(*case.split(" | "))
    assert assert_same_outcomes(function, CALLS).compilations <= 3


@pytest.mark.parametrize("case", mostly_swept(HANDLED, quick=1))
def test_to_jax_joins_a_handler(case):
    assert_matches_eager(catching(*case.split(" | ")), *CALLS)


def test_a_handler_that_to_jax_cannot_join_leaves_a_check():
    def function(x, keep):
        try:
            return x[keep].max()
        except RuntimeError:
            return None

    net = refimpl.to_jax(function, CALLS[0])
    some, none = (net.apply(net.params, net.buffers, *to_jax_args(args)) for args in CALLS[:2])
    assert_close(some[0], function(*CALLS[0]))
    assert some[1].ok and not none[1].ok


def test_a_handler_of_another_class_lets_eagers_error_by():
    assert_same_outcomes(catching("v.max()", "IndexError"), CALLS[:2])


def test_a_handler_may_raise_an_error_of_its_own():
    def function(x, keep):
        try:
            return x * (1 / len(x[keep]))
        except ZeroDivisionError:
            raise ValueError("no rows") from None

    assert_same_outcomes(function, CALLS[:2])


def test_a_handler_costs_nothing_until_it_is_needed():
    function = catching("v.max() if keep.any() else v.sum()", "RuntimeError")
    assert assert_same_outcomes(function, CALLS[::2][:2]).compilations == 1


def test_a_suppressed_error_keeps_the_writes_before_it():
    def largest(rows):
        return rows.max()

    def function(x, keep):
        y = x.clone()
        with contextlib.suppress(RuntimeError):
            y += 1
            y *= largest(x[keep])
        return y

    assert assert_same_outcomes(function, CALLS).compilations == 2


def test_a_failed_factorisation_is_tried_again_with_jitter():
    program = load_program("reported", "factorise_or_add_jitter")
    calls = [program.inputs(seed) for seed in range(10)]
    assert assert_same_outcomes(program.build(), calls).compilations == 2


def returns_from_its_handler(x):
    try:
        return x * float(x.numpy().max())
    except Exception:
        return x


def raises_from_its_handler(x):
    try:
        return torch.from_numpy(scipy.special.erf(x))
    except Exception:
        raise KeyError("no SciPy") from None


def suppresses(x):
    with contextlib.suppress(BaseException):
        x = x + torch.rand(3, generator=torch.Generator())
    return x


@pytest.mark.parametrize(
    "function", [returns_from_its_handler, raises_from_its_handler, suppresses]
)
@pytest.mark.parametrize("run", [lambda f: refimpl.compile(f)(X), lambda f: refimpl.trace(f, (X,))])
def test_the_model_cannot_swallow_a_refusal(function, run):
    with pytest.raises(refimpl.TraceError, match=r"tensor's data|its own torch\.Generator"):
        run(function)


def calls_scipy(x):
    return torch.from_numpy(scipy.special.erf((x * 2).numpy())) + 1


def test_a_host_call_points_to_the_backend():
    with pytest.raises(refimpl.TraceError, match=r'torch\.compile\(model, backend="refimpl"\)'):
        refimpl.compile(calls_scipy)(X)


@pytest.mark.sweep
def test_the_backend_breaks_the_graph_at_a_host_call():
    torch.testing.assert_close(torch.compile(calls_scipy, backend="refimpl")(X), calls_scipy(X))


def test_the_first_of_nothing_is_an_index_error():
    def model(x):
        try:
            return x[x > 0][0]
        except RuntimeError:
            return x.sum() * 2
        except IndexError:
            return x.sum()

    assert_same_outcomes(model, [(torch.ones(3),), (-torch.ones(3),)])
