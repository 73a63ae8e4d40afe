import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import refimpl
from tests.harness import SEEDS, assert_matches_eager, first, load_program, programs, to_jax_args
from tests.tracing.blocks import experts

X = torch.arange(1.0, 5.0)
QUICK = ("broadcast_one_or_many", "early_exit_when_empty")


@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.sweep)
        for name in programs("branching")
        if name != "squeeze_nonzero_indices"
    ],
)
def test_branching_programs_match_eager_from_one_function(name):
    program = load_program("branching", name)
    assert_matches_eager(program.build(), *map(program.inputs, SEEDS))


@pytest.mark.sweep
@pytest.mark.parametrize("loop", [experts.if_any, experts.over_hits, experts.concatenating])
def test_loops_over_experts_match_eager(loop):
    calls = [(torch.randn(4, 3), torch.tensor(c)) for c in ([0, 2, 2, 0], [1, 1, 1, 1])]
    assert_matches_eager(experts.Mixture(loop, 3), *calls)


def test_the_side_not_taken_leaks_no_nan_into_gradients():
    net = refimpl.to_jax(lambda x: x.sqrt() if x.min() > 0 else x * 2, (X,))
    gradient = jax.jit(jax.grad(lambda x: net.apply({}, {}, x)[0].sum()))
    np.testing.assert_allclose(gradient(-jnp.ones(4)), 2)
    np.testing.assert_allclose(gradient(jnp.ones(4)), 0.5)


class Updates(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("positives", torch.zeros(()))

    def forward(self, x):
        if x.sum() > 100:
            self.positives += 5
            raise OverflowError(f"{int(x.sum())} is too large")
        if x.sum() > 0:
            self.positives += 1
            return x * torch.tensor([1, 2, 3, 4]), 1
        return x.neg_()[:2] * torch.tensor([5, 6]), 2


def test_paths_may_differ_in_sizes_constants_and_writes_and_may_raise():
    assert_matches_eager(Updates(), (X.clone(),), (-X,))
    net = refimpl.to_jax(Updates(), (X,))
    for x, positives in ((X, 1), (-X, 0), (X * 100, 0)):
        (y, _), effects = net.apply(net.params, net.buffers, *to_jax_args((x,)))
        assert effects.buffers["positives"] == positives
        np.testing.assert_array_equal(effects.inputs["x"], x.abs())
    assert np.isnan(y.data[0])
    with pytest.raises(refimpl.CheckError, match=r"raises OverflowError: .* is too large"):
        effects.check()


def test_a_branch_on_a_dynamic_size_is_joined():
    assert_matches_eager(
        lambda x: x.sum() if len(x) > 2 else x.prod() + 1,
        (X,),
        (X[:2],),
        dynamic_shapes=({0: torch.export.Dim("n")},),
    )


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x, keep: x[keep].squeeze(), {}, r"1-d float32 tensor or a 0-d"),
        (lambda x, keep: x[keep].unbind(), {}, "one output structure"),
        (lambda x, keep: x * [2, 3][keep.sum()], {}, "may be anything"),
        (lambda x, keep: x * [2, 3, 5, 7, 11][len(x[keep])], {"max_paths": 4}, "more than 4"),
    ],
)
def test_what_cannot_be_joined_is_refused_up_front(function, options, message):
    with pytest.raises(refimpl.TraceError, match=message) as caught:
        refimpl.to_jax(function, (X, first(2, 4)), **options)
    assert "test_paths_joined.py" in str(caught.value)
