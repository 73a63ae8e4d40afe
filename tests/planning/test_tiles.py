import re

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import refimpl
from refimpl.planning.machines import tuned
from tests.harness import assert_matches_eager, assert_trains_like_eager, first, to_jax_args
from tests.planning.cases import BUCKETS, LOOP, calls, lowered_text, ops_that_run

sweep = pytest.mark.sweep


def rows_and_totals(x, w, keep):
    h = (x[keep] @ w).tanh()
    return h / h.shape[0] + torch.arange(h.shape[0])[:, None], h.mean(0), h.T @ h


def repeated_targets(x, w, keep):
    token, _ = torch.where(torch.stack([keep, keep], 1))
    out = x.clone()
    out[token] += x[token] @ w
    return out.index_add(0, token, (x[token] @ w).sin(), alpha=2)


def flattened_rows(x, w, keep):
    halves = (x[keep] @ w).reshape(-1, 2)
    return (halves @ w[:2]).reshape(-1, 8).cumsum(1)


def two_stages(x, w, keep):
    h = x[keep] @ w
    return ((h - h.mean(0)) @ w).relu().cumsum(0)


def joined_selections(x, w, keep):
    return torch.cat([x[keep], x[keep & (x[:, 0] > 0)]]) @ w


def inside_a_branch(x, w, keep):
    def total(x, w, keep):
        return (x[keep] @ w).sum(0)

    return torch.cond(keep.sum() > 1, total, lambda x, w, keep: w[0].clone(), (x, w, keep))


def index_from_a_product(x, w, keep):
    h = x[keep] @ w
    return (w[h.argmax(1)] @ w) * h.gather(1, h.argmin(1, keepdim=True))


def images(x, w, keep):
    maps = F.conv2d(x[keep].view(-1, 1, 2, 2), w.view(4, 1, 2, 2), padding=1)
    features = F.layer_norm(F.max_pool2d(maps, 2).flatten(1) @ w, [4], w[0], w[1])
    return features.topk(2).values


def selected_columns(x, w, keep):
    out = x.T.clone()
    out[:, keep] = w @ out[:, keep]
    return out


@pytest.mark.parametrize(
    "function",
    [
        rows_and_totals,
        repeated_targets,
        *(
            pytest.param(function, marks=sweep)
            for function in (
                flattened_rows,
                two_stages,
                joined_selections,
                inside_a_branch,
                index_from_a_product,
                selected_columns,
                images,
            )
        ),
    ],
)
def test_values_and_gradients_match_eager(function):
    assert "matmul" in ops_that_run(LOOP, refimpl.to_jax(function, calls()[0]))
    assert_trains_like_eager(function, *calls())


def test_no_product_is_left_at_full_capacity():
    def function(x, w, keep):
        logits = x[keep] @ w.repeat(1, 5)
        labels = (x[keep][:, 0] > 0).long()
        return F.cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean()

    text = lowered_text(function, calls(rows=13)[0])
    assert "4x20xf32" in text and "13x20x" not in text


def test_indices_from_a_mask_are_checked_only_if_the_mask_is_too_long():
    def function(x, w, keep):
        (index,) = torch.where(keep)
        return torch.zeros_like(x).index_add(0, index, x[index] @ w)

    x, w, keep = calls(lives=[11])[0]
    assert "0x7FC00000" not in lowered_text(function, (x, w, keep)), "a NaN marks a failed check"
    assert_matches_eager(function, (x[:9], w, keep), (x[:9], w, first(9, of=11)))


def test_small_buffers_stay_out_of_loops():
    with tuned(least_work=2**25):
        assert not ops_that_run(LOOP, refimpl.to_jax(rows_and_totals, calls()[0]))


def test_the_memory_limit_counts_tiles():
    def function(x, w, keep):
        return (x[keep] @ w.repeat(1, 64)).sum(1)

    assert_matches_eager(function, *calls(rows=64, lives=[9]), memory_limit=64 * 256)


def test_the_first_failure_in_program_order_wins():
    def function(x, w, keep, early, late):
        h = x[keep] @ w
        picked = h.gather(1, early[keep][:, None])
        return (picked + w[late[keep]]).sum()

    x, w, keep = calls(lives=[11])[0]
    early, late = torch.zeros(2, 11, dtype=torch.int64)
    early[10], late[0] = 77, 88
    args = x, w, keep, early, late
    net = refimpl.to_jax(function, args)
    assert "gather" in ops_that_run(LOOP, net)
    with pytest.raises(refimpl.CheckError, match="index 77"):
        net.apply({}, {}, *to_jax_args(args))[1].check()


def test_each_tile_draws_its_own_numbers_and_backward_sees_the_same():
    def function(x, keep):
        return F.dropout(x[keep], 0.5)

    args = torch.ones(8, 64), first(8, of=8)
    net = refimpl.to_jax(function, args)
    assert ops_that_run(LOOP, net)
    x, keep = to_jax_args(args)
    y, pull = jax.vjp(lambda x: net.apply({}, {}, x, keep, prng_key=jax.random.key(0))[0].data, x)
    assert len(np.unique(y, axis=0)) == 8
    np.testing.assert_array_equal(pull(x)[0], y)


def attention(x, w, keep):
    h = x[keep] @ w
    out = torch.zeros_like(x)
    out[keep] = (h @ h.T / 16).softmax(-1) @ h
    return out


def test_what_mixes_rows_runs_in_buckets():
    assert {"matmul", "softmax"} <= ops_that_run(BUCKETS, refimpl.to_jax(attention, calls()[0]))
    assert_trains_like_eager(attention, *calls(lives=(7, 0, 3, 4, 11)))


def test_the_program_does_not_grow_with_the_capacity():
    small, large = (lowered_text(two_stages, calls(rows)[0]).count("= ") for rows in (64, 64_000))
    assert small == large


def test_a_gradients_convolutions_in_a_loop_have_their_channels_last():
    def function(x, w, keep):
        images, filters = x[keep].repeat(1, 24).view(-1, 16, 3, 2), w.repeat(3, 4).view(3, 16, 2, 2)
        return F.conv2d(images, filters, stride=2, padding=1).sum(0)

    net = refimpl.to_jax(function, calls()[0])
    gradient = jax.grad(lambda *args: net.apply({}, {}, *args)[0].sum(), argnums=(0, 1))
    text = jax.jit(gradient).lower(*to_jax_args(calls()[0])).as_text()
    assert set(re.findall(r"dim_numbers = (.*?), window", text)) == {
        "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"
    }
    assert_trains_like_eager(function, *calls(lives=(7, 0)))
