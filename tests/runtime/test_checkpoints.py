"""`torch.utils.checkpoint` gives eager's gradients, and holds only each block's operands."""

import copy
import io

import jax
import jax.numpy as jnp
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

import refimpl
from bench.held import held_by_compile
from refimpl.frontends.compiled.executable import buffer_of
from refimpl.frontends.compiled.xla_options import cpu_options
from refimpl.planning.machines import tuned
from refimpl.runtime import repeated_layers
from tests.harness import assert_trains_like_eager, first, leaves, to_jax_args

MODES = pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.sweep)])
ROWS, WIDTH = 96, 8


def mlp():
    wide = 8 * WIDTH
    layers = nn.Linear(WIDTH, wide), nn.GELU(), nn.Linear(wide, WIDTH)
    return nn.Sequential(nn.LayerNorm(WIDTH), *layers)


def normalised():
    wide = 8 * WIDTH
    norm = nn.BatchNorm1d(wide, track_running_stats=False)
    return nn.Sequential(nn.Linear(WIDTH, wide), norm, nn.Tanh(), nn.Linear(wide, WIDTH))


class Blocks(nn.Module):
    """With `reentrant=None`, no block is checkpointed."""

    def __init__(self, reentrant, block=mlp, count=4):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant, self.blocks = reentrant, nn.Sequential(*(block() for _ in range(count)))

    def forward(self, x, keep=None):
        x = x if keep is None else x[keep]
        for block in self.blocks:
            if self.reentrant is None:
                x = x + block(x)
            else:
                x = x + checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def inputs(is_masked):
    x = torch.randn(ROWS, WIDTH, requires_grad=True)
    return (x, first(ROWS - 9, ROWS)) if is_masked else (x,)


def held_by_jax(model, *args):
    net = refimpl.to_jax(model, args)
    x, *others = to_jax_args(args)

    def run(params, x):
        return buffer_of(leaves(net.apply(params, net.buffers, x, *others)[0])[0])

    residuals = jax.eval_shape(lambda *varied: jax.vjp(run, *varied)[1], net.params, x)
    weights = {weight.shape for weight in jax.tree.leaves(net.params)}
    return sum(
        x.size * x.dtype.itemsize
        for x in jax.tree.leaves(residuals)
        if x.shape and x.shape not in weights
    )


def gradients(run, model, x, *others):
    """By `backward()`, since the reentrant mode refuses `autograd.grad`."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    run(x, *others).sin().sum().backward()
    return x.grad, {name: each.grad for name, each in model.named_parameters()}


def assert_same_gradients(model, *calls):
    twin = copy.deepcopy(model)
    fast = refimpl.compile(twin)
    for args in calls:
        found, expected = gradients(fast, twin, *args), gradients(model, model, *args)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("held", [held_by_compile, held_by_jax])
@pytest.mark.parametrize(
    ("reentrant", "is_masked"),
    [(True, False)]
    + [
        pytest.param(*x, marks=pytest.mark.sweep)
        for x in [(False, False), (False, True), (True, True)]
    ],
)
def test_four_blocks_hold_under_a_quarter(held, reentrant, is_masked):
    args = inputs(is_masked)
    assert held(Blocks(reentrant), *args) < held(Blocks(None), *args) / 4


@MODES
def test_gradients_are_eagers_at_every_size(reentrant):
    x = torch.randn(ROWS, WIDTH)
    calls = [(x, first(live, ROWS)) for live in (5, 0, 1, ROWS)]
    assert_same_gradients(Blocks(reentrant, count=2), *calls)


def test_a_live_tile_loop_saves_no_products():
    args = inputs(True)
    with tuned(step=1, least_work=1, tiles=(16, 8)):
        assert "live-tile" in refimpl.to_jax(Blocks(False, count=1), args).explain()
        one, four = (held_by_jax(Blocks(False, count=count), *args) for count in (1, 4))
        assert one == four < held_by_jax(Blocks(None), *args)


@pytest.mark.sweep
@pytest.mark.parametrize("block", [mlp, normalised])
def test_gradients_through_loops_and_buckets(block):
    x = torch.randn(ROWS, WIDTH)
    with tuned(step=1, least_work=1, tiles=(16, 8), bucket_step=8):
        assert_same_gradients(Blocks(False, block), *((x, first(n, ROWS)) for n in (21, 2, ROWS)))


@pytest.mark.sweep
def test_layers_that_share_a_function_are_each_a_block(monkeypatch):
    monkeypatch.setattr(repeated_layers, "LEAST_SAVED", 0)
    model, (x,) = Blocks(False, count=6), inputs(False)
    net = refimpl.to_jax(model, (x,))
    assert "repeated_layer" in str(jax.make_jaxpr(net.apply)(net.params, {}, *to_jax_args([x])))
    assert held_by_jax(model, x) <= 6 * x.nbytes
    assert_same_gradients(model, (x,))


class Nested(Blocks):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


class Segments(Blocks):
    def forward(self, x):
        return checkpoint_sequential(self.blocks, 3, x, use_reentrant=self.reentrant)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@MODES
def test_nested_blocks_hold_the_outer_ones_operand(reentrant):
    model, (x,) = Nested(reentrant, count=2), inputs(False)
    assert held_by_jax(model, x) <= x.nbytes
    assert_same_gradients(model, (x,))


@pytest.mark.sweep
def test_checkpoint_sequential_holds_only_its_last_segment():
    model, (x,) = Segments(False, count=3), inputs(False)
    assert held_by_jax(model, x) <= held_by_jax(model.blocks[-1], x) + 2 * x.nbytes


@MODES
def test_dropout_draws_the_same_mask_again(reentrant):
    def block(x):
        return nn.functional.dropout(x.exp(), 0.5).square()

    x = torch.randn(200, requires_grad=True)
    y = refimpl.compile(lambda x: checkpoint(block, x, use_reentrant=reentrant))(x)
    y.sum().backward()
    assert 50 < (y == 0).sum() < 150
    torch.testing.assert_close(x.grad, 2 * y)


def test_a_block_may_make_a_size_branch_and_check():
    def block(x, index):
        positive = x[x > 0].exp()
        return positive * x[index] if positive.sum() > 5 else positive.sin()

    def model(x, index):
        return checkpoint(block, x, index=index, use_reentrant=False)

    x, index = torch.tensor([1.0, -2, 3]), torch.tensor(1)
    assert_trains_like_eager(model, (x, index), (-x / 4, index), (-x.abs(), index))
    with pytest.raises(refimpl.CheckError, match="out of bounds"):
        refimpl.compile(model)(x.requires_grad_(), torch.tensor(3))


def test_a_buffer_is_written_once():
    norm, x = nn.BatchNorm1d(3), torch.randn(5, 3, requires_grad=True)
    plain = copy.deepcopy(norm)
    refimpl.compile(lambda x: checkpoint(norm, x, use_reentrant=False))(x).sin().sum().backward()
    plain(x)
    torch.testing.assert_close(norm.state_dict(), plain.state_dict())


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_the_reentrant_mode_gives_no_gradient_unless_an_argument_has_one():
    layer, x = nn.Linear(2, 2), torch.randn(3, 2)

    def model(x):
        return checkpoint(layer, x, use_reentrant=True)

    fast = refimpl.compile(model)
    for given in (x, x.clone().requires_grad_()):
        assert fast(given).requires_grad == model(given).requires_grad


def test_a_selective_policy_keeps_the_gradient():
    def contexts():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

    def model(x):
        return checkpoint(lambda x: (x @ x).sin(), x, use_reentrant=False, context_fn=contexts)

    assert_trains_like_eager(model, (torch.randn(3, 3),))


def test_a_saved_program_keeps_its_blocks():
    (x,), file = inputs(False), io.BytesIO()
    torch.export.save(refimpl.trace(Blocks(False, count=2), (x,)), file)
    assert held_by_jax(torch.export.load(io.BytesIO(file.getvalue())), x) <= 2 * x.nbytes


def test_a_second_derivative_in_jax():
    x = torch.randn(4)
    net = refimpl.to_jax(lambda x: checkpoint(torch.sin, x, use_reentrant=False).sum(), (x,))
    curvature = jax.hessian(lambda x: net.apply({}, {}, x)[0])(jnp.asarray(x))
    torch.testing.assert_close(torch.tensor(curvature.tolist()), -x.sin().diag())


@pytest.mark.sweep
@MODES
def test_gradient_checkpointing_of_transformers(reentrant):
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 9}
    plain = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=4, **sizes))
    model, ids = copy.deepcopy(plain), torch.randint(9, (4, 16))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert held_by_compile(model, ids) < held_by_compile(plain, ids) / 4
    for run in (refimpl.compile(model), plain):
        run(ids).last_hidden_state.sin().sum().backward()
    found, expected = ([x.grad for x in each.parameters()] for each in (model, plain))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_on_a_cpu_one_block_at_a_time_is_computed_again():
    def temporaries(model):
        net = refimpl.to_jax(model, (x := torch.randn(512, WIDTH),))
        gradient = jax.jit(jax.grad(lambda params, x: net.apply(params, {}, x)[0].sum()))
        compiled = gradient.lower(net.params, x.numpy()).compile(cpu_options())
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(Blocks(False)) < temporaries(Blocks(None)) / 2
