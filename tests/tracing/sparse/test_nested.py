from types import SimpleNamespace

import pytest
import torch
from torch.nested import nested_tensor_from_jagged

import refimpl
from refimpl.tracing.sparse.refusals import VALUES_AND_OFFSETS

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
X = torch.arange(12.0).view(6, 2)
SHOWS_THE_FORM = r"(?s)nested tensor.*x\.values\(\) and x\.offsets\(\)"


def jagged(*lengths):
    return torch.nested.nested_tensor([torch.randn(n, 2) for n in lengths], layout=torch.jagged)


@pytest.mark.parametrize(
    "run",
    [
        lambda x: refimpl.compile(torch.sin)(x),
        lambda x: refimpl.compile(lambda given: given["x"].values())({"x": x}),
        lambda x: refimpl.compile(lambda given: given.x * 2)(SimpleNamespace(x=x)),
        lambda x: refimpl.compile(lambda: x.sum(1))(),
        lambda x: refimpl.trace(torch.sin, (x,)),
        lambda x: refimpl.to_jax(torch.sin, (x,)),
    ],
)
def test_one_that_is_given_is_refused(run):
    with pytest.raises(refimpl.TraceError, match=SHOWS_THE_FORM):
        run(jagged(2, 3))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged),
        lambda x: torch.nested.as_nested_tensor([x, x[:2]], layout=torch.jagged),
        lambda x: torch.nested.as_nested_tensor(x[None], layout=torch.jagged),
        lambda x: nested_tensor_from_jagged(x, torch.tensor([0, 2, 6])),
        lambda x: torch.nested.masked_select(x, x > 3),
        lambda x: torch.nested.narrow(x[None], 1, 0, torch.tensor([2]), layout=torch.jagged),
        lambda x: torch.nested.nested_tensor([x, x[:2]]),
        lambda x: torch.nested.as_nested_tensor([x, x[:2]]),
    ],
)
def test_one_that_the_model_makes_is_refused(make):
    with pytest.raises(refimpl.TraceError, match=SHOWS_THE_FORM) as refusal:
        refimpl.compile(make)(X)
    assert "test_nested.py" in str(refusal.value)
    assert make(X).is_nested


def test_the_form_that_the_refusal_shows_works():
    code = [line for line in VALUES_AND_OFFSETS.splitlines() if line.startswith("  ")]
    namespace = {"torch": torch}
    exec("\n".join(["def summed(values, offsets):", *code, "  return sums"]), namespace)
    fast = refimpl.compile(namespace["summed"])
    for lengths in [(2, 3), (4, 0, 5), (1, 1, 7, 2), (6, 2)]:
        x = jagged(*lengths)
        expected = torch.stack([part.sum(0) for part in x.unbind()])
        torch.testing.assert_close(fast(x.values(), x.offsets()), expected)
    assert fast.compilations <= 3
