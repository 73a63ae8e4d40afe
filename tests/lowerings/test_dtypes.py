import contextlib

import pytest
import torch

import refimpl
from tests.lowerings.selections import randn

ROWS = torch.tensor([2, 0, 2])
EXPRESSIONS = {
    "scalars": lambda x: (x + 2, x * 1.5, x * True, x / 2, x == 1),
    "0-d tensors": lambda x: (x * torch.tensor(2), x + torch.tensor(0.5, dtype=torch.float64)),
    "other dtypes": lambda x: (x * ROWS.to(torch.int8), torch.cat([x[0], ROWS]), x.bool()),
    "subtraction": lambda x: (2 - x, -x, x.abs()),
    "division": lambda x: (x // 2, x % 2, x.fmod(2), x.div(2, rounding_mode="trunc")),
    "powers": lambda x: (x**2, 2 ** x.abs(), x.sqrt(), x.exp2(), x.log2(), x.sigmoid()),
    "order": lambda x: (x.amax(0), x.min(1), x.maximum(x.T), x < 0.5, x.sort(stable=True)),
    "ranks": lambda x: (x.topk(2)[0], x.argmax(), x.clamp(0, 1.5), torch.bucketize(x, ROWS[1:])),
    "runs": lambda x: (x.cummax(0), x.unique(return_counts=True), x.sign()),
    "totals": lambda x: (x.sum(0), x.prod(1), x.cumsum(0), x.cumprod(1), x.any(0), x.all()),
    "moments": lambda x: (x.mean(0), x.var(1), x.norm(), x.logsumexp(0), x.logcumsumexp(0)),
    "product": lambda x: x @ x,
    "selection": lambda x: (x[x != 0], x.nonzero(), x.masked_fill(x == 1, 0), x.triu()),
    "sums at indices": lambda x: (x.index_add(0, ROWS, x), x.index_put((ROWS,), x, True)),
    "product at indices": lambda x: x[0].scatter_reduce(0, ROWS, x[1], "prod"),
    "maximum at indices": lambda x: x[0].scatter_reduce(0, ROWS, x[1], "amax", include_self=False),
    "bits": lambda x: (~x, x & x.T, x ^ True),
    "integers": lambda x: (x << 1, x >> 1, x.gcd(x.T), x.lcm(x.T)),
}


@pytest.mark.parametrize(
    "dtype",
    [
        torch.bool,
        torch.uint8,
        torch.bfloat16,
        *(
            pytest.param(dtype, marks=pytest.mark.sweep)
            for dtype in (torch.int16, torch.int64, torch.float16, torch.float64, torch.complex64)
        ),
    ],
    ids=str,
)
def test_whatever_eager_computes_has_its_dtype_and_value(dtype):
    x = 2 * randn(3, 3, dtype=torch.complex64 if dtype.is_complex else torch.float32)
    x = (x if dtype.is_complex or dtype.is_floating_point else x.long()).to(dtype)
    expected = {}
    for name, expression in EXPRESSIONS.items():
        with contextlib.suppress(RuntimeError, TypeError):
            expected[name] = expression(x)
    assert len(expected) > len(EXPRESSIONS) // 2
    found = refimpl.compile(lambda x: {name: EXPRESSIONS[name](x) for name in expected})(x)
    torch.testing.assert_close(found, expected, equal_nan=True)
