"""A user's lowering joins a loop by the facts that it states."""

import jax.numpy as jnp
import pytest
import torch

import refimpl
from refimpl.lowerings.registry import LOWERINGS
from tests.harness import assert_matches_eager
from tests.planning.cases import BUCKETS, LOOP, calls, ops_that_run


@torch.library.custom_op("facts::project", mutates_args=())
def project(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    if (x > 100).any():
        raise RuntimeError("too large")
    return (x @ w).sin()


@torch.library.custom_op("facts::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x.T @ x


project.register_fake(lambda x, w: x @ w)
gram.register_fake(lambda x: x.T @ x)


def lower_project(**facts):
    @refimpl.lowers(project, padding="zero", **facts)
    def _(call, x, w):
        call.check((x.data <= 100).all(), "too large")
        return jnp.sin(x.data @ w.data)


@pytest.fixture(autouse=True)
def forget_lowerings():
    yield
    for op in (torch.ops.facts.project.default, torch.ops.facts.gram.default):
        LOWERINGS.pop(op, None)


def projected(x, w, keep):
    return project(x[keep], w)


def test_an_op_that_keeps_rows_apart_joins_a_loop_and_still_checks():
    lower_project(dims="n_, __ -> n_", work=lambda op: op.x.numel() * op.w.shape[1])
    x, w, keep = calls(lives=[11])[0]
    assert "project" in ops_that_run(LOOP, refimpl.to_jax(projected, (x, w, keep)))
    assert_matches_eager(projected, *calls(), (x.index_fill(0, torch.tensor(9), 200), w, keep))


def test_an_op_that_states_nothing_gets_all_its_rows_at_once():
    lower_project()
    assert "project" in ops_that_run(BUCKETS, refimpl.to_jax(projected, calls()[0]))
    assert_matches_eager(projected, *calls())


def test_an_op_that_combines_ends_a_loop():
    def function(x, w, keep):
        return gram(x[keep] @ w)

    refimpl.lowers(gram, padding="zero", dims="n_ -> __", combine="sum")(
        lambda call, x: x.data.T @ x.data
    )
    assert "gram" in ops_that_run(LOOP, refimpl.to_jax(function, calls()[0]))
    assert_matches_eager(function, *calls())


@pytest.mark.parametrize(
    "facts",
    [{"dims": "nk"}, {"dims": "...n... -> n"}, {"dims": 3}, {"work": -1}, {"combine": "median"}],
)
def test_a_bad_fact_is_refused_when_it_is_given(facts):
    with pytest.raises(ValueError, match=next(iter(facts))):
        lower_project(**facts)


def test_dims_of_the_wrong_rank_name_the_op():
    lower_project(dims="nab, __ -> n_")
    with pytest.raises(refimpl.UnsupportedError, match=r"dims of project.*'nab' can't describe 2"):
        refimpl.to_jax(projected, calls()[0])
