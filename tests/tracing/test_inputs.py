"""Arguments, results and `dynamic_shapes`."""

import io
from collections import namedtuple

import pytest
import torch
from torch.export import Dim

import refimpl
from tests.tracing.checks import assert_same, first, rows

Pair = namedtuple("Pair", "left right")


def test_pytrees_and_constants():
    def function(batch, scale, *rest, mode="sum", keep=None):
        v = batch["x"][keep] * scale + rest[0].left
        return {"best": v.max(1), mode: (v.shape[0], None, 3, "text")}

    args, kwargs = ({"x": rows(8, 4)}, 2.0, Pair(rows(4), None)), {"keep": first(3), "mode": "m"}
    module = refimpl.trace(function, args, kwargs).module()
    kwargs["keep"] = first(6)
    actual, expected = module(*args, **kwargs), function(*args, **kwargs)
    assert_same(actual["best"], expected["best"])
    assert actual["m"] == expected["m"]


class Cache:
    def __init__(self, *layers):
        self.layers, self.dtype, self.kind = list(layers), torch.float32, Cache


def test_a_plain_object_is_rebuilt_on_each_call():
    def function(x, keep, given):
        return Cache(Cache(x[keep]), x + 1), x[keep].shape, given

    given = Cache()
    module = refimpl.trace(
        lambda x, keep: function(x, keep, given), (rows(8, 4), first(3))
    ).module()
    (one, *_), (two, shape, same) = module(rows(8, 4), first(1)), module(rows(8, 4), first(5))
    assert_same((one.layers[0].layers, two.layers[0].layers), ([rows(8, 4)[:1]], [rows(8, 4)[:5]]))
    assert (type(two), two.dtype, two.kind, shape) == (Cache, torch.float32, Cache, (5, 4))
    assert same is given


def test_arguments_may_have_any_name():
    program = refimpl.trace(lambda self, torch, input: self + torch * input, (rows(2),) * 3)
    assert_same(program.module()(rows(2), rows(2), rows(2)), rows(2) + rows(2) ** 2)


def test_one_example_for_two_arguments():
    x = rows(8, 4)
    assert_same(refimpl.trace(torch.sub, (x, x)).module()(x, 2 * x), -x)


@pytest.mark.parametrize("second", [lambda x: x, lambda x: x[2:], lambda x: x.T])
def test_inputs_that_alias_and_are_mutated_are_refused(second):
    x = rows(8, 4)
    with pytest.raises(refimpl.TraceError, match="a and b share memory"):
        refimpl.trace(lambda a, b: a.add_(1).sum() + b.sum(), (x, second(x)))
    assert_same(x, rows(8, 4))


@pytest.mark.parametrize(
    "example",
    [rows(4, 8).T, rows(1, 4).expand(8, 4), rows(16, 4)[::2], rows(8, 4).requires_grad_()],
)
def test_an_odd_example_gives_a_graph_for_plain_inputs_too(example):
    def function(x):
        return x.reshape(-1)[3:], x.T.flatten()

    module = refimpl.trace(function, (example,)).module()
    for x in (example, rows(8, 4)):
        assert_same(module(x), function(x))


@pytest.mark.parametrize("example", [rows(4, 8).T, rows(9, 4)[1:]])
def test_as_strided_of_an_input_that_is_a_view_is_refused(example):
    with pytest.raises(refimpl.TraceError, match="as_strided"):
        refimpl.trace(lambda x: x[1:].as_strided((2, 2), (1, 2), 7), (example,))


def selected_product(x, keep):
    return (x[keep] @ x.T).softmax(-1).reshape(-1), x.T.reshape(-1) * x.shape[0]


@pytest.mark.parametrize("example", [0, 1, 5])
@pytest.mark.parametrize("dim", [Dim("n", max=9), Dim.AUTO, Dim.DYNAMIC])
def test_a_dynamic_dimension_may_be_zero_or_one(example, dim):
    inputs = (rows(example, 4), first(1, of=example))
    program = refimpl.trace(selected_product, inputs, dynamic_shapes=({0: dim}, {0: dim}))
    module = program.module()
    for size in (0, 1, 2, 9):
        inputs = (rows(size, 4), first(3, of=size))
        assert_same(module(*inputs), selected_product(*inputs))


def test_derived_dimensions_and_dynamic_ints_survive_saving():
    def function(pairs, x, shift):
        return pairs.view(-1, 2).sum(1) + x + shift

    n = Dim("n", max=9)
    shapes = {"pairs": [2 * n], "x": [n], "shift": Dim.DYNAMIC}
    file = io.BytesIO()
    torch.export.save(refimpl.trace(function, (rows(6), rows(3), 4), dynamic_shapes=shapes), file)
    assert_same(
        torch.export.load(file).module()(rows(10), rows(5), 7), function(rows(10), rows(5), 7)
    )


def test_a_branch_on_a_dynamic_dimension_is_checked():
    shapes = ({0: Dim.AUTO},)
    program = refimpl.trace(
        lambda x: x if x.shape[0] > 4 else -x, (rows(8),), dynamic_shapes=shapes
    )
    assert_same(program.module()(rows(5)), rows(5))
    with pytest.raises((RuntimeError, AssertionError)):
        program.module()(rows(2))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (({0: Dim("n")},), r"leaves x.size\(0\) free"),
        (({0: Dim("n", max=4)},), "outside the range"),
        ({"y": None}, "doesn't fit the arguments"),
    ],
)
def test_bad_dynamic_shapes(shapes, message):
    with pytest.raises(refimpl.TraceError, match=message):
        refimpl.trace(lambda x: x.view(2, 4), (rows(8),), dynamic_shapes=shapes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: refimpl.trace("model", ()), "nn.Module or a function"),
        (lambda: refimpl.trace(torch.sin, rows(2)), "args must be a tuple"),
        (lambda: refimpl.trace(torch.sin, (rows(2),), [1]), "kwargs must be a dict"),
        (lambda: refimpl.trace(torch.sin, (rows(2),), decompositions=[1]), "decompositions must"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(TypeError, match=message):
        call()
