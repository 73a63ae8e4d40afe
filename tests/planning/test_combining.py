"""A user's op gives eager's result under each name that `combine` accepts."""

import jax
import jax.numpy as jnp
import pytest
import torch

import refimpl
from refimpl.lowerings.registry import LOWERINGS
from refimpl.padded import live_mask
from tests.harness import assert_matches_eager, assert_trains_like_eager
from tests.planning.cases import BUCKETS, LOOP, calls, ops_that_run


@pytest.fixture
def define():
    """Makes an op of a function in torch, which gives its gradient too, and lowers it."""
    library, ops = torch.library.Library("combining", "FRAGMENT"), []

    def define(name, schema, in_torch, in_jax, **facts):
        library.define(name + schema)
        library.impl(name, in_torch, "CompositeExplicitAutograd")
        ops.append(op := getattr(torch.ops.combining, name).default)

        def backward(context, gradient):
            return torch.autograd.functional.vjp(in_torch, context.inputs, gradient)[1]

        def keep_inputs(ctx, inputs, output):
            ctx.inputs = inputs

        torch.library.register_autograd(op, backward, setup_context=keep_inputs, lib=library)
        refimpl.lowers(op, **facts)(in_jax)
        return op

    yield define
    for op in ops:
        del LOWERINGS[op]


def variance(x):
    mean = x.data.sum(0) / x.sizes[0]
    return jnp.where(live_mask(x), (x.data - mean) ** 2, 0).sum(0) / x.sizes[0]


# For each name: the op in torch and in JAX, its padding, and where it runs.
REDUCTIONS = {
    "max": (lambda x: x.amax(0), lambda x: x.data.max(0), "lowest", LOOP),
    "min": (lambda x: x.amin(0), lambda x: x.data.min(0), "highest", LOOP),
    "prod": (lambda x: x.prod(0), lambda x: x.data.prod(0), "one", BUCKETS),
    "logsumexp": (
        lambda x: x.logsumexp(0),
        lambda x: jax.nn.logsumexp(x.data, 0),
        "lowest",
        BUCKETS,
    ),
    "norm": (lambda x: x.norm(1, 0), lambda x: abs(x.data).sum(0), "zero", BUCKETS),
    "variance": (lambda x: x.var(0, correction=0), variance, "zero", BUCKETS),
    "add": (lambda x: x.sum(0), lambda x: x.data.sum(0), "zero", BUCKETS),
    "write": (lambda x: x[-1].clone(), lambda x: x.data[x.sizes[0] - 1], "zero", BUCKETS),
}


@pytest.mark.parametrize("combine", REDUCTIONS)
def test_a_reduction_of_the_rows(define, combine):
    in_torch, in_jax, padding, way = REDUCTIONS[combine]
    facts = {"padding": padding, "dims": "nk -> k", "combine": combine}
    name = f"by_{combine}"
    op = define(name, "(Tensor x) -> Tensor", in_torch, lambda call, x: in_jax(x), **facts)

    def function(x, w, keep):
        return op(x[keep] @ w), op(x[keep].sin())

    inputs = calls(lives=(7, 1, 11))
    assert name in ops_that_run(way, refimpl.to_jax(function, inputs[0]))
    assert_trains_like_eager(function, *inputs)


def added(base, rows):
    return base + rows.sum(0)


def written(base, rows):
    return torch.cat([base[None], rows])[-1].clone()


def jax_added(call, base, rows):
    return jax.lax.add(base.data, rows.data.sum(0))


def jax_written(call, base, rows):
    return jnp.where(rows.sizes[0] > 0, rows.data[rows.sizes[0] - 1], base.data)


SCATTER = "(Tensor base, Tensor rows) -> Tensor"


@pytest.mark.parametrize(
    ("combine", "in_torch", "in_jax", "way"),
    [("add", added, jax_added, LOOP), ("write", written, jax_written, BUCKETS)],
)
def test_a_scatter_into_the_first_argument(define, combine, in_torch, in_jax, way):
    facts = {"padding": "zero", "dims": "k, nk -> k", "combine": combine}
    op = define(f"{combine}_into", SCATTER, in_torch, in_jax, **facts)

    def function(x, w, keep):
        return op(w[0], x[keep] @ w)

    assert f"{combine}_into" in ops_that_run(way, refimpl.to_jax(function, calls()[0]))
    assert_trains_like_eager(function, *calls())


def test_an_addition_in_half_precision_gets_its_own_dtypes(define):
    op = define(
        "add_half", SCATTER, added, jax_added, padding="zero", dims="k, nk -> k", combine="add"
    )

    def function(x, w, keep):
        return op(w[0].round().half(), (x[keep] @ w).round().half())

    assert_matches_eager(function, *calls())


def test_an_addition_that_broadcasts_its_first_argument(define):
    def in_jax(call, base, rows):
        return base.data + rows.data.sum(0)

    op = define(
        "add_wider", SCATTER, added, in_jax, padding="zero", dims="*, nk -> k", combine="add"
    )
    assert_matches_eager(lambda x, w, keep: op(w[0, :1], x[keep] @ w), *calls())


def test_an_addition_whose_first_argument_is_no_tensor(define):
    op = define(
        "add_scaled",
        "(float scale, Tensor base, Tensor rows) -> Tensor",
        lambda scale, base, rows: base + scale * rows.sum(0),
        lambda call, scale, base, rows: base.data + scale * rows.data.sum(0),
        padding="zero",
        dims="k, nk -> k",
        combine="add",
    )
    assert_matches_eager(lambda x, w, keep: op(2.0, w[0], x[keep] @ w), *calls())


def test_an_addition_with_a_second_result(define):
    op = define(
        "add_twice",
        "(Tensor base, Tensor rows) -> (Tensor, Tensor)",
        lambda base, rows: (added(base, rows), rows.sum(0)),
        lambda call, base, rows: (jax_added(call, base, rows), rows.data.sum(0)),
        padding="zero",
        dims="k, nk -> k",
        combine="add",
    )
    assert_matches_eager(lambda x, w, keep: op(w[0], x[keep] @ w), *calls())


def test_a_users_lowering_of_an_aten_op_is_not_taken_for_a_builtin(monkeypatch):
    op = torch.ops.aten.std_mean.correction
    monkeypatch.setitem(LOWERINGS, op, None)

    @refimpl.lowers(op, padding="zero", dims="nk -> k", combine="variance")
    def _(call, x, dim, correction):
        return jnp.sqrt(variance(x)), x.data.sum(0) / x.sizes[0]

    def function(x, w, keep):
        return torch.std_mean(x[keep], 0, correction=0)

    assert_matches_eager(function, *calls(lives=(7, 1, 11)))
