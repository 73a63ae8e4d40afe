"""Selections, sorts and scatters that are large enough to take a CPU's own formulation."""

import jax
import numpy as np
import pytest
import torch

import refimpl
from tests.harness import assert_matches_eager, assert_trains_like_eager, scattered, to_jax_args


def test_nonzero_walks_over_empty_full_and_partial_words():
    masks = [scattered(live, of=130) for live in (0, 1, 60, 130)]
    masks += [torch.arange(130) == place for place in (0, 31, 32, 129)]
    assert_matches_eager(torch.nonzero, *([mask] for mask in masks))
    assert_matches_eager(torch.nonzero, [masks[2]], [masks[1]], bounds={"nonzero": 60})


def test_nonzero_under_vmap_has_no_loop():
    masks = torch.stack([scattered(live, of=70) for live in (3, 50)])
    net = refimpl.to_jax(torch.nonzero, (masks[0],))
    each = jax.jit(jax.vmap(lambda mask: net.apply({}, {}, mask)[0].data))
    (batch,) = to_jax_args([masks])
    assert "while" not in each.lower(batch).as_text()
    np.testing.assert_array_equal(each(batch)[1, :50], masks[1].nonzero())


def keys(dtype):
    """With ties, each end of the range, and for floats both zeros and NaNs of both signs."""
    if dtype == torch.bool:
        return torch.rand(600) < 0.5
    if dtype.is_floating_point:
        special = torch.tensor([0.0, -0.0, torch.nan, -torch.nan, torch.inf, -torch.inf])
        close = 1 + torch.arange(100, dtype=torch.float64) * 2**-40
        values = torch.cat([special, close, -close, torch.randn(94)]).to(dtype)
    else:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        spread = torch.cat([torch.randint(low, high, (200,)), torch.randint(2**32, (98,))])
        values = torch.cat([torch.tensor([low, high]), spread]).to(dtype)
    return values.repeat(2)[torch.randperm(600)]


def orders(x, keep):
    return (
        x[keep].argsort(stable=True),
        x[keep].argsort(stable=True, descending=True),
        x.view(20, 30).argsort(dim=0, stable=True),
    )


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.float64, torch.int64]
    + [
        pytest.param(dtype, marks=pytest.mark.sweep)
        for dtype in (
            torch.bfloat16,
            torch.float16,
            torch.int32,
            torch.int8,
            torch.uint8,
            torch.bool,
        )
    ],
)
def test_packed_keys_sort_as_eager_does(dtype):
    args = keys(dtype), scattered(400, of=600)
    torch.testing.assert_close(refimpl.compile(orders)(*args), orders(*args))


def test_keys_are_packed_even_without_64_bit_mode():
    args = keys(torch.float32), scattered(400, of=600)
    assert_matches_eager(orders, args)
    net = refimpl.to_jax(lambda x: x.sort().values[:9].sum(), (x := torch.randn(600),))
    gradient = jax.jit(jax.grad(lambda x: net.apply({}, {}, x)[0]))
    assert "xi64>" in gradient.lower(x.numpy()).as_text()
    np.testing.assert_array_equal(gradient(x.numpy()), x.argsort().argsort() < 9)


def positions_of_extremes(x, keep):
    kept = x[:, keep]
    return kept.argmax(1), kept.argmin(), kept.T.min(0), x.max(-1, keepdim=True)


def test_a_long_row_has_its_first_extreme_or_its_first_nan():
    x = torch.randint(-3, 4, (5, 100)).float()
    x[1], x[2], x[3] = -torch.inf, torch.inf, torch.tensor([-0.0, 0.0]).repeat(50)
    masks = [scattered(live, of=100) for live in (70, 1, 100)]
    spoilt = x.index_fill(1, torch.tensor([40, 99]), torch.nan)
    assert_matches_eager(positions_of_extremes, *((y, keep) for y in (x, spoilt) for keep in masks))
    assert_trains_like_eager(positions_of_extremes, (x[[0, 4]], masks[0]))


def by_expanded_indices(x, base, index, keep):
    rows = x[:, keep]
    index = index[:, keep, None].expand_as(rows)
    scatters = [base.scatter_reduce(1, index, rows, way) for way in ("amax", "mean", "prod")]
    narrow = index[..., :2]
    return (
        base.scatter_add(1, index, rows),
        base.gather(1, index),
        base.scatter(1, (index * 0)[:, :1, :1].expand(-1, -1, 3), x[:, :1]),
        base.scatter_add(1, index[:, :, :1].expand(-1, -1, 2), rows[..., :2]),
        base.gather(1, narrow),
        base[0].scatter_add(-2, index[0, :, :1].repeat(1, 3), rows[0]),
        *scatters,
    )


def test_an_expanded_index_moves_whole_rows():
    x, base, index = torch.randn(2, 7, 3), torch.randn(2, 4, 3), torch.randint(4, (2, 7))
    calls = [(x, base, index, scattered(live, of=7)) for live in (5, 0, 7)]
    assert_trains_like_eager(by_expanded_indices, *calls)
    assert_matches_eager(by_expanded_indices, calls[0], (x, base, index + 3, calls[2][3]))

    def add(x, base, index):
        return base.scatter_add(0, index[:, None].expand_as(x), x)

    args = x[0], base[0], index[0]
    lowered = jax.jit(refimpl.to_jax(add, args).apply).lower({}, {}, *to_jax_args(args))
    assert "update_window_dims = [1]" in lowered.as_text()


def distances(a, b, keep):
    return torch.cdist(a[:, keep], b), torch.cdist(b[:20], a[0, keep])


def test_cdist_subtracts_few_points_and_multiplies_many():
    a, b = torch.randn(2, 40, 5), torch.randn(30, 5)
    assert_trains_like_eager(distances, *((a, b, scattered(live, of=40)) for live in (33, 4, 0)))
    far = a[0] + 1000
    found = refimpl.compile(lambda x, keep: torch.cdist(x[keep], x[keep]))(far, scattered(25, 40))
    torch.testing.assert_close(found, torch.cdist(*[far[scattered(25, 40)]] * 2))
    lowered = jax.jit(refimpl.to_jax(torch.cdist, (a[0], b)).apply).lower(
        {}, {}, a[0].numpy(), b.numpy()
    )
    assert "40x30x5" not in lowered.as_text()


def with_a_nan(*shape):
    """Large enough for XLA to hand a reduction to a library whose maximum skips NaNs."""
    x = torch.randn(shape)
    x.view(-1)[77] = torch.nan
    return x


def test_a_large_extreme_keeps_a_nan():
    def extremes(x, keep):
        norms = x[keep].norm(torch.inf, dim=1), x.norm(-torch.inf)
        return x.amax(0), x[keep].amin(1), x.max(), x[keep].min(), *norms

    x = with_a_nan(128, 64)
    x[3, :2] = torch.tensor([torch.inf, -torch.inf])
    assert_matches_eager(extremes, (x, torch.arange(128) < 100), (x, torch.arange(128) > 2))


def test_a_large_max_pool_keeps_a_nan():
    def pools(x, keep):
        return torch.max_pool2d(x[keep], 2), torch.max_pool2d(x, 32)

    assert_matches_eager(pools, (with_a_nan(4, 2, 32, 32), torch.arange(4) < 3))


def test_a_maximum_that_is_summed_keeps_a_nan():
    def sums(x, y):
        return torch.maximum(x, y).sum(1), torch.minimum(x, y + 1).sum(0)

    assert_matches_eager(sums, (with_a_nan(128, 128), torch.randn(128, 128)))


@pytest.mark.parametrize("is_64_bit", [False, True])
def test_a_formulation_has_the_64_bit_mode_in_which_it_was_traced(is_64_bit):
    def positions(x):
        return x.argmax() + x.argsort(stable=True) + (x > 0).nonzero().sum()

    net = refimpl.to_jax(positions, (x := torch.randn(300),))

    def run(x):
        with jax.enable_x64(is_64_bit):
            return net.apply({}, {}, x)[0].astype("int32")

    with jax.enable_x64(not is_64_bit):
        np.testing.assert_array_equal(jax.jit(run)(x.numpy()), positions(x))
