"""A run-time number gives Python's own result, or raises Python's own error."""

import copy
import io
import json
import math
import numbers
import statistics

import numpy as np
import pytest
import torch

import refimpl
from tests.frontends.compiled.outcomes import assert_same_outcomes, mostly_swept
from tests.harness import assert_close, first, load_program, to_jax_args

FLOATS = [
    (torch.tensor(v, dtype=torch.float64),)
    for v in (1.0, 2.665, -2.5, 0.0, math.nan, math.inf, -math.inf, 1e300, 0.3)
]
COUNTS = [(first(live, 40),) for live in (10, 3, 0, 25, 15, 40)]
NAMES = {
    "math": math,
    "np": np,
    "json": json,
    "numbers": numbers,
    "copy": copy,
    "statistics": statistics,
    "torch": torch,
}


def of_float(source):
    return eval(f"lambda x: (lambda v: ({source}))(x.item())", dict(NAMES))


def of_count(source):
    """`n` is a size, which has a bound, and `k` is the same number with none."""
    return eval(f"lambda m: (lambda n, k: ({source}))(m[m].shape[0], m.sum().item())", dict(NAMES))


@pytest.mark.parametrize(
    "source",
    mostly_swept(
        [
            "v == v, v - v, v * 0, abs(v) >= 0, v > -math.inf, v * v >= 0",
            "(v + 0.1) + 0.2 - v, v * 0.1 * 3.0, (v + 1e16) - 1e16, v * 0.1 + 0.7",
            "v + 1 > v, v != v, v < math.nan, v + math.inf, v * -math.inf, v * v",
            "max(v, 0.5), max(0.5, v), min(v, 0.5), min(0.5, v), max(-math.inf, v)",
            "max(0.0, min(1.0, v)), min(math.inf, v), sum([v, v, 0.1])",
            "round(v, 2), round(v, 0), round(v * 10, -1)",
            "v // 0.1, v % 0.1, v % -2, divmod(v, 3)",
            "math.isnan(v), math.isinf(v), math.isfinite(v), +v, abs(v)",
            "isinstance(v, float), np.isscalar(v), type(v) is float, copy.deepcopy(v)",
        ],
        quick=2,
    ),
)
def test_float_arithmetic_is_pythons_on_one_path(source):
    assert assert_same_outcomes(of_float(source), FLOATS).compilations == 1


@pytest.mark.parametrize(
    "source",
    mostly_swept(
        [
            *("int(v)", "round(v)", "math.floor(v)", "math.ceil(v * 2)", "1 / v", "v / v"),
            *("2.0 % v", "v**2", "v**-1", "round(v**0.5, 9) if v != -2.5 else 0"),
            *("round(math.sqrt(v), 9)", "round(math.log(v), 9)", "round(math.exp(v), 9)"),
            *("round(math.sin(v), 9)", "round(math.pow(v, 0.5), 9)", "round(2.0**v, 9)"),
            *("v.is_integer()", "bool(v)", "(v > 0) is True", "math.isnan(v) is False", "v & 1"),
        ],
        quick=1,
    ),
)
def test_a_float_raises_pythons_errors(source):
    assert_same_outcomes(of_float(source), FLOATS)


@pytest.mark.parametrize(
    "source",
    mostly_swept(
        [
            "int(n - n * 0.9), round(k * 5, -1), (n - 3) & 5, n | 9, n ^ 6, ~n",
            "n << 2, n >> 1, -n >> 1, divmod(n - 7, 4), (n - 7) % -3, round(n, -1), round(n, 1)",
            "n * 0.1 * 3, n / 7 + 0.1 - 0.1, math.ceil(n * 0.1 * 3), n // 0.1, n // 2.0",
            "n < math.inf, n == math.nan, min(math.inf, n), n < 2**70, n * math.inf",
            "(n > 3) + (k > 12), (n > 3) ^ (k > 12), (n > 3) == (k > 12), -(n > 3), (n > 3) / 2",
            "isinstance(n, numbers.Integral), isinstance(n > 3, int), n.__class__ is int",
            "int(n * np.int64(2)), float(np.float64(0.5) * n)",
            "torch.ones(int(n - n * 0.9)).sum().item(), torch.ones(n & 5).sum().item()",
        ],
        quick=1,
    ),
)
def test_int_arithmetic_is_pythons_on_one_path(source):
    assert assert_same_outcomes(of_count(source), COUNTS).compilations == 1


@pytest.mark.parametrize(
    "source",
    mostly_swept(
        [
            *("(k + 5) ** 25 % 1000", "n // n", "n**-1", "k % n", "5 / k", "1 << (n - 5)"),
            *("n * 2**62 // 7", "k * 2**70", "2 ** (k * 2)", "1 << k * 2", "2 ** (n - 5)"),
            *("pow(n, 30, 7)", "n * 1j", "k.bit_count()", "k.real", "json.dumps([k, n])"),
            *("float(np.sqrt(k))", "np.array([n, k]).dtype.kind", "(np.arange(2) * n).tolist()"),
            *(
                "[1, 2][n > 3]",
                "round(math.log(n, 2), 9)",
                "copy.copy(k)",
                "statistics.mean([n, k, 1])",
                "'%d' % k",
            ),
        ],
        quick=2,
    ),
)
def test_an_int_never_wraps_and_raises_pythons_errors(source):
    assert_same_outcomes(of_count(source), COUNTS)


def test_sizes_from_two_floats_stay_two_sizes():
    def function(m):
        n = m[m].shape[0]
        ones = torch.ones(math.floor(n * 0.5))
        if m[5]:
            ones = torch.ones(math.floor(n * 0.9))
        return ones

    assert_same_outcomes(function, COUNTS[:2])


def test_a_saved_program_keeps_the_order_of_float_arithmetic():
    function, file = of_count("torch.ones(math.floor(n - n * 0.9))"), io.BytesIO()
    torch.export.save(refimpl.trace(function, COUNTS[0]), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for args in COUNTS:
        torch.testing.assert_close(loaded(*args), function(*args))


def test_an_int_that_wraps_in_jax_fails_a_check():
    function = of_count("torch.tensor(k * 10**8 % 7)")
    net = refimpl.to_jax(function, COUNTS[0])
    outputs, effects = net.apply(net.params, net.buffers, *to_jax_args(COUNTS[0]))
    effects.check()
    assert_close(outputs, function(*COUNTS[0]))
    with pytest.raises(refimpl.CheckError, match="outgrows"):
        net.apply(net.params, net.buffers, *to_jax_args(COUNTS[-1]))[1].check()


def is_false(m):
    return 1 if m.any().item() is False else 2


def is_true_elsewhere(m):
    flags = {"some": m[m].shape[0] > 3}
    return (lambda given: given["some"] is not True)(flags)


def matches_a_bool(m):
    match m.any().item():
        case True:
            return 1
        case False:
            return 2


def matches_a_class(m):
    match m.sum().item():
        case 0:
            return -1
        case int(count):
            return count * 2


def asks_a_tensors_type(m):
    return type(m) is torch.Tensor


def keeps_text(m):
    keys = []
    keys.append(f"{m[m].shape[0]}")
    return keys[0] == "3"


def keeps_text_in_a_helper(m):
    keys = {}

    def remember(key):
        keys[key] = True

    remember(f"n{m.sum()}")
    return "n3" in keys


def looks_text_up_in_a_statement(m):
    total = torch.zeros(())
    total.add_({"3": 5}.get(str(m.sum().item()), 1))
    return total


def writes_text(m):
    buffer = io.StringIO()
    buffer.write(f"{m.sum().item()}")
    return buffer.getvalue() == "3"


def catches_a_type_error(m):
    try:
        return json.dumps(m.sum().item())
    except TypeError:
        return "not a number"


NEED_A_VALUE = [
    *(is_false, keeps_text, is_true_elsewhere, matches_a_bool),
    *(keeps_text_in_a_helper, looks_text_up_in_a_statement, writes_text, catches_a_type_error),
]


@pytest.mark.parametrize(
    "function", mostly_swept([asks_a_tensors_type, *NEED_A_VALUE, matches_a_class], quick=3)
)
def test_identity_types_and_text_are_eagers(function):
    assert_same_outcomes(function, COUNTS[:3])


@pytest.mark.parametrize("function", NEED_A_VALUE)
def test_trace_refuses_what_needs_a_value(function):
    with pytest.raises(refimpl.TraceError, match="only the data knows"):
        refimpl.trace(function, COUNTS[0])


def test_the_text_of_a_tensor_is_refused_if_it_is_kept():
    with pytest.raises(refimpl.TraceError, match="text of a tensor"):
        refimpl.compile(lambda m: "True" in str(m))(*COUNTS[0])


def test_text_that_a_helper_only_prints_takes_no_path():
    def report(message):
        print("model:", message)

    def function(m):
        message = f"{m.sum()} rows"
        report(message)
        return m.sum()

    assert assert_same_outcomes(function, COUNTS).compilations == 1


@pytest.mark.parametrize(
    "name", ["batch_norm_plain_average", "likelihood_of_kept_normal", "type_test_on_count"]
)
def test_one_graph_serves_a_reported_program(name):
    program = load_program("reported", name)
    eager, fast = program.build(), refimpl.compile(program.build())
    traced = refimpl.trace(program.build(), program.inputs(0)).module()
    for seed in range(10):
        expected = eager(*program.inputs(seed))
        torch.testing.assert_close(fast(*program.inputs(seed)), expected)
        torch.testing.assert_close(traced(*program.inputs(seed)), expected)
    assert fast.compilations == 1


@pytest.mark.parametrize(
    "source",
    mostly_swept(
        [
            "Categorical(logits=v).entropy()",
            "Categorical(logits=v).log_prob(v.argmax(1))",
            "Bernoulli(logits=v).log_prob((v > 0).float())",
            "Independent(Normal(v, 1.0), 1).log_prob(v * 2)",
            "kl_divergence(Normal(v, v.exp()), Normal(0.0, 1.0))",
            "Beta(v.exp(), 2.0).log_prob(v.sigmoid())",
            "Gamma(v.exp(), 2.0).log_prob(v.exp())",
            "Dirichlet(v.exp()).log_prob(v.softmax(1))",
            "Uniform(v - 1, v + 1).log_prob(v)",
            "LogNormal(v, 1.0).log_prob(v.exp())",
            "MultivariateNormal(v, scale_tril=torch.eye(3)).log_prob(v * 2)",
        ],
        quick=1,
    ),
)
def test_trace_accepts_distributions(source, monkeypatch):
    # The first use of Dynamo turns validation off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    function = eval(
        f"lambda x, m: (lambda v: {source})(x[m])",
        vars(torch.distributions) | NAMES | {"__name__": __name__},
    )
    x = torch.linspace(-1, 1, 18).view(6, 3)
    traced = refimpl.trace(function, (x, first(3, 6))).module()
    for live in (1, 2, 6):
        torch.testing.assert_close(traced(x, first(live, 6)), function(x, first(live, 6)))
    with pytest.raises(RuntimeError, match="invalid"):
        traced(x * math.nan, first(2, 6))
