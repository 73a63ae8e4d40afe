"""`scaled_dot_product_attention` reaches the kernel, or says why not, and gives eager's results."""

import io

import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import refimpl
from refimpl.planning.machines import tuned
from tests.harness import assert_close, assert_trains_like_eager, scattered, sweep, to_jax_args
from tests.lowered_text import lowered_texts

pytestmark = pytest.mark.usefixtures("eagers_formula")

attend = F.scaled_dot_product_attention
BLOCKS, ONE_BLOCK = "on the attention kernel, in blocks", "on the attention kernel, as one block"


def poisoned(x, keep, dim):
    """The kept entries, in a buffer whose padding is NaN."""
    kept = x.movedim(dim, 0)[keep].movedim(0, dim)
    return kept * (kept.detach() / kept.detach())


# Of `x`, which is [2, 4, n, 8], and a selection among its n tokens. `v` has the kept ones.
CALLS = {
    "causal": lambda x, v, keep: attend(v, v.cos(), v.sin(), is_causal=True),
    "padding mask": lambda x, v, keep: attend(x, x, x, keep.expand(2, 1, len(keep), -1)),
    "mask of a vector": lambda x, v, keep: attend(x[0, 0], x[0, 1], x[0, 2], keep),
    "masked rows": lambda x, v, keep: attend(x, x, x, keep[:, None] & keep),
    "bias": lambda x, v, keep: attend(v, x, x, v[0, :, :, :1] * x[1, :, None, :, 0], scale=0.2),
    "expanded bias": lambda x, v, keep: attend(
        x, v, v, v[:, :1, None, :, 0].expand(*x.shape[:3], -1)
    ),
    "grouped": lambda x, v, keep: attend(x, v[:, :2], v[:, 2:, :, :3], enable_gqa=True),
    "one key head": lambda x, v, keep: attend(v[0], x[0, :1], x[1, :1]),
    "three dimensions": lambda x, v, keep: attend(v[0], v[1], v[1], is_causal=True),
    "five dimensions": lambda x, v, keep: attend(
        *[v.unflatten(1, (2, 2))] * 3, v[:, None, :1, None, :, 0]
    ),
    "shared queries": lambda x, v, keep: attend(x[:1], x, x, keep),
    "shared keys": lambda x, v, keep: attend(x, v[:1], v[1:]),
    "one head of keys alone": lambda x, v, keep: attend(x, v[:, :1], v),
    "unequal groups": lambda x, v, keep: attend(x, v[:, :2], v, enable_gqa=True),
    "run-time width": lambda x, v, keep: attend(v.mT, v.mT.cos(), v.mT.sin()),
}


def on_kept(name):
    return lambda x, keep: CALLS[name](x, poisoned(x, keep, 2), keep)


def calls(length, *lives):
    return [(torch.randn(2, 4, length, 8), scattered(live, of=length)) for live in lives]


@pytest.mark.parametrize("name", ["grouped", *(sweep(x) for x in CALLS if x != "grouped")])
def test_short_sequences(name):
    assert_trains_like_eager(on_kept(name), *calls(6, 4, 0, 1, 6))
    assert ONE_BLOCK in refimpl.to_jax(on_kept(name), calls(6, 4)[0]).explain()


@pytest.mark.parametrize(
    "name", ["causal", *map(sweep, ["padding mask", "masked rows", "bias", "grouped"])]
)
def test_long_sequences(name):
    with tuned(enabled=False):
        assert_trains_like_eager(on_kept(name), *calls(520, 300, 0, 1, 520), tolerance=1e-3)
        assert BLOCKS in refimpl.to_jax(on_kept(name), calls(520, 4)[0]).explain()


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["causal", "masked rows"])
def test_on_splash_attention(name):
    assert_trains_like_eager(on_kept(name), *calls(6, 4, 0), kernels="pallas")
    report = refimpl.to_jax(on_kept(name), calls(6, 4)[0], kernels="pallas").explain()
    assert "on a Pallas kernel" in report


@pytest.mark.sweep
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("in_tiles", [False, True])
def test_a_run_time_number_of_batch_rows_or_heads(dim, in_tiles):
    def function(x, keep):
        v = poisoned(x, keep, dim)
        keys = x[:, :1] if dim else v
        return attend(v, keys, keys.cos(), v[..., :1] * x[0, 0, :, 0], is_causal=False)

    examples = [(torch.randn(8, 8, 3, 4), scattered(live, of=8)) for live in (5, 0, 8)]
    with tuned(least_work=0, step=0, tiles=(4, 2), enabled=in_tiles):
        assert_trains_like_eager(function, *examples)
        assert ("live-tile loop" in refimpl.to_jax(function, examples[0]).explain()) == in_tiles


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("causal", "way"), [(False, "in a live-tile loop"), (True, "in size buckets")]
)
def test_kept_queries_run_in_tiles_unless_their_positions_count(causal, way):
    def function(x, keep):
        return attend(x[:, :, keep], x, x.cos(), is_causal=causal).sum(2)

    with tuned(least_work=0, step=0, tiles=(4, 2), bucket_step=2):
        assert_trains_like_eager(function, *calls(12, 7, 0, 12))
        report = refimpl.to_jax(function, calls(12, 7)[0]).explain()
    assert any(way in line and "attention" in line for line in report.splitlines())


@pytest.mark.sweep
def test_blocks_in_a_bucket_have_second_derivatives():
    def penalty(function, x, keep):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(function(x, keep).square().sum(), x, create_graph=True)
        return slope, *torch.autograd.grad(slope.square().mean(), x)

    function, (args,) = on_kept("causal"), calls(520, 400)
    with tuned(octaves=1, buckets_per_octave=0.5):
        fast = refimpl.compile(function)
        found = penalty(fast, *args)
        assert BLOCKS in fast.explain() and "in size buckets" in fast.explain()
    torch.testing.assert_close(found, penalty(function, *args), rtol=1e-3, atol=1e-3)


@pytest.mark.sweep
def test_one_query_against_a_growing_cache():
    def step(q, cache):
        return attend(q, cache, cache.flip(-1), enable_gqa=True)

    fast = refimpl.compile(step, dynamic_shapes=(None, {2: Dim("length")}))
    for length in (1100, 1025, 2048):
        args = torch.randn(2, 16, 1, 64), torch.randn(2, 8, length, 64)
        torch.testing.assert_close(fast(*args), step(*args))
    assert fast.compilations == 1 and BLOCKS in fast.explain()


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_inputs_of_which_every_size_varies_run_in_blocks(dtype):
    def function(q, k):
        return attend(q, k, k.cos(), is_causal=True, enable_gqa=True)

    sizes = [(4, 2, 600, 8), (3, 1, 513, 5), (4, 2, 1000, 7)]
    examples = [
        tuple(torch.randn(2, each, length, width, dtype=dtype) for each in heads)
        for *heads, length, width in sizes
    ]
    with tuned(enabled=False):
        tolerance = 1e4 * torch.finfo(dtype).eps
        assert_trains_like_eager(function, *examples, tolerance=tolerance, dynamic_shapes=True)
        fast = refimpl.compile(function, dynamic_shapes=True)
        fast(*examples[0])
        assert BLOCKS in fast.explain()


@pytest.mark.sweep
def test_is_causal_may_come_from_a_run_time_length():
    def function(x, keep):
        kept = x[:, :, keep]
        return attend(kept, x, x, is_causal=kept.shape[2] > 1 and x.ndim == 4).sum(2)

    assert_trains_like_eager(function, *calls(6, 4, 1, 0))


@pytest.mark.sweep
def test_a_llama_runs_from_jax_at_any_length():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=16, intermediate_size=8, num_hidden_layers=2, vocab_size=16,
        num_attention_heads=2, use_cache=False,
    )  # fmt: skip
    model, ids = transformers.LlamaModel(config).eval(), torch.randint(16, (2, 8))
    net = refimpl.to_jax(model, (ids,), dynamic_shapes=({1: Dim("length", max=8)},))
    apply = jax.jit(net.apply)
    for length in (5, 1, 8):
        found, effects = apply(net.params, net.buffers, refimpl.Padded(ids.numpy(), (2, length)))
        effects.check()
        assert_close(found, [model(ids[:, :length]).last_hidden_state])


def test_explain_says_why_a_call_is_transcribed():
    def function(x):
        return attend(x, x, x, dropout_p=1.0)

    args = (torch.randn(2, 4, 6, 8),)
    assert_trains_like_eager(function, args)
    (line,) = [
        x for x in refimpl.to_jax(function, args).explain().splitlines() if "written out, as" in x
    ]
    assert "has no dropout" in line and line.endswith("scaled_dot_product_attention")


def test_explain_tells_the_calls_in_two_branches_apart():
    def function(x, y):
        return torch.cond(y.sum() > 0, lambda: attend(x, x, x).sum(), lambda: attend(y, y, y).sum())

    report = refimpl.to_jax(function, (torch.ones(2, 2048, 4), torch.ones(2, 5, 4))).explain()
    assert BLOCKS in report and ONE_BLOCK in report


@pytest.mark.parametrize("mask", [torch.ones(3, 3, dtype=torch.int64), torch.ones(2, 3) > 0])
def test_a_mask_that_eager_rejects_is_rejected(mask):
    args = torch.ones(1, 4), torch.ones(3, 4), torch.ones(3, 4), mask
    for function in (attend, refimpl.compile(attend)):
        with pytest.raises(RuntimeError):
            function(*args)


@pytest.mark.sweep
def test_autocast_keeps_the_kernel():
    layer, x = nn.MultiheadAttention(8, 2), torch.randn(5, 2, 8)
    fast = refimpl.compile(layer)
    with torch.autocast("cpu"):
        found, expected = (run(x, x, x, need_weights=False)[0] for run in (fast, layer))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)
    assert ONE_BLOCK in fast.explain()


@pytest.mark.sweep
def test_a_branch_takes_a_gradient_through_attention_outside_it():
    def function(x):
        x = x.detach().requires_grad_()
        y = attend(x, x, x).square().sum()
        return torch.cond(y > 0, lambda: torch.autograd.grad(y, x)[0], lambda: torch.zeros_like(x))

    x = torch.randn(3, 4, requires_grad=True)
    (expected,) = torch.autograd.grad(attend(x, x, x).square().sum(), x)
    torch.testing.assert_close(refimpl.compile(function)(x), expected)


@pytest.mark.parametrize("only_this", [False, True])
def test_a_trace_holds_only_atens_ops_and_can_be_saved(only_this):
    def function(x):
        return attend(x, x, x, is_causal=True) + attend(x, x[:1], x[:1], dropout_p=1.0)

    x, op = torch.randn(2, 2, 3, 4), torch.ops.aten.scaled_dot_product_attention.default
    table = {op: refimpl.decomposition_table()[op]} if only_this else None
    program, file = refimpl.trace(function, (x,), decompositions=table), io.BytesIO()
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
    torch.export.save(program, file)
    torch.testing.assert_close(torch.export.load(file).module()(x), function(x))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["padding mask", "shared keys", "unequal groups"])
def test_the_memory_is_linear(name):
    def temporary(length):
        args = torch.empty(2, 4, length, 8), torch.ones(length, dtype=torch.bool)
        net = refimpl.to_jax(lambda x, keep: CALLS[name](x, x, keep), args)
        gradient = jax.jit(jax.grad(lambda *args: net.apply({}, {}, *args)[0].sum()))
        return gradient.lower(*to_jax_args(args)).compile().memory_analysis().temp_size_in_bytes

    assert temporary(16384) <= 4 * temporary(4096)


@pytest.mark.sweep
@pytest.mark.parametrize("padded", [False, True])
def test_a_llama_with_grouped_heads_trains_in_blocks_and_is_lowered_to_splash(padded):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=32, intermediate_size=8, num_hidden_layers=1, vocab_size=16,
        num_attention_heads=4, num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    model, ids = transformers.LlamaModel(config), torch.randint(16, (2, 512))
    args = (ids, torch.arange(512) >= torch.tensor([[0], [300]]))[: 1 + padded]
    assert_trains_like_eager(model, args, tolerance=2e-3)
    forward, backward = lowered_texts(model, *args, platforms=["tpu"])["tpu"]
    assert "splash_mha_fwd" in forward and "splash_mha_fwd" not in backward
    assert "splash_mha_dq" in backward
