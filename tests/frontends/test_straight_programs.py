"""Every straight-line program runs, and trains, from one compilation."""

import copy

import jax
import jax.numpy as jnp
import pytest
import torch
from torch.utils import _pytree as pytree

import refimpl
from refimpl.kernels.testing import compile_for_tpu, program
from tests.harness import (
    SEEDS,
    assert_close,
    leaves,
    load_program,
    programs,
    to_jax_args,
    torch_gradients,
)
from tests.kernels.common import needs_tpu_compiler
from tests.tracing.control_flow_in_python import control_flow_in_python

NAMES = programs("straight")
QUICK_ON_PALLAS = {"batch_norm_training_points", "matmul_dynamic_inner", "reflect_rotations"}
QUICK_GRADIENTS = {
    "attention_over_kept_tokens",
    "batch_norm_training_points",
    "cond_with_selection_inside",
    "fill_with_tensor_value",
    "log_error_on_valid_pixels",
    "masked_lm_loss",
    "moe_per_expert_where",
    "radius_graph_message_passing",
    "scan_selected_channels",
    "while_loop_halving",
}
# These take and return integers alone, or make their floats from nothing.
NOT_DIFFERENTIABLE = {"image_grid_positions", "shifted_window_regions", "label_histogram"}
DIFFERENTIABLE = [name for name in NAMES if name not in NOT_DIFFERENTIABLE]


def quick_only(quick, names):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.sweep) for name in names]


def converted(name, **options):
    source = load_program("straight", name)
    bounds = getattr(source, "BOUND", None)
    return source, refimpl.to_jax(source.build(), source.inputs(0), bounds=bounds, **options)


def check_serialised(name, kernels):
    source, net = converted(name, kernels=kernels)
    state = net.params, net.buffers
    exported = jax.export.export(jax.jit(net.apply))(*state, *to_jax_args(source.inputs(0)))
    run = jax.jit(jax.export.deserialize(exported.serialize()).call)
    for seed in SEEDS:
        model, args = source.build(), source.inputs(seed)
        outputs, effects = run(*state, *to_jax_args(args))
        effects.check()
        with control_flow_in_python():
            expected = model(*args)
        if name == "label_histogram":
            # Eager's weighted bincount turns int64 when it is empty. A graph has one dtype.
            expected = expected[0], expected[1].float()
        assert_close(outputs, expected)
        buffers = dict(model.named_buffers())
        assert_close([effects.buffers[key] for key in buffers], list(buffers.values()))


@pytest.mark.parametrize("name", NAMES)
def test_one_serialised_program_serves_every_seed(name):
    check_serialised(name, "xla")


@pytest.mark.parametrize("name", quick_only(QUICK_ON_PALLAS, NAMES))
def test_so_it_does_on_the_pallas_kernels(name):
    check_serialised(name, "pallas")


def for_tpu(name):
    source, net = converted(name, kernels="pallas")
    return program(net.apply, net.params, net.buffers, *to_jax_args(source.inputs(0)))


@pytest.mark.sweep
@pytest.mark.parametrize("name", NAMES)
def test_every_program_lowers_for_a_tpu(name):
    assert jax.export.deserialize(bytearray(for_tpu(name).serialized)).platforms == ("tpu",)


@pytest.mark.sweep
@needs_tpu_compiler
def test_every_program_compiles_for_v5e():
    results = compile_for_tpu({name: for_tpu(name) for name in NAMES}, timeout=1800)
    assert {name: result.error for name, result in results.items() if result.error} == {}


def python_while_loop(condition, body, state):
    while condition(*state):
        state = body(*state)
    return state


def python_scan(step, state, xs):
    history = []
    for x in xs:
        state, y = step(state, x)
        history.append(y)
    return state, torch.stack(history)


def eager_gradients(model, args, monkeypatch):
    """In float64: in float32, eager's own rounding exceeds the tolerance at two rows."""
    model = copy.deepcopy(model).double()
    args = [x.double() if x.is_floating_point() else x for x in args]
    with monkeypatch.context() as patch:
        # torch's own backward skips a carry that starts out not requiring gradients.
        patch.setattr(torch, "while_loop", python_while_loop)
        patch.setattr("tests.programs.straight.scan_selected_channels.scan", python_scan)
        torch.set_default_dtype(torch.float64)
        try:
            outputs, gradients = torch_gradients(model, args, model.parameters())
        finally:
            torch.set_default_dtype(torch.float32)
    tracked = [torch.is_tensor(x) and x.requires_grad for x in pytree.tree_leaves(outputs)]
    return tracked, [None if each is None else each.float() for each in gradients]


def weighted_sum_in_jax(outputs, tracked):
    """`harness.weighted_sum`, for padded outputs."""
    total = 0.0
    chosen = [output for output, wanted in zip(leaves(outputs), tracked, strict=True) if wanted]
    for place, output in enumerate(chosen):
        output = output if isinstance(output, refimpl.Padded) else refimpl.Padded(output)
        rank = 0
        for size, position in zip(output.sizes, jnp.indices(output.shape), strict=True):
            rank = rank * size + position
        total += (output.data * jnp.cos(rank + place)).sum()
    return total


@pytest.mark.parametrize("name", quick_only(QUICK_GRADIENTS, DIFFERENTIABLE))
def test_jax_grad_matches_eager(name, monkeypatch):
    source, net = converted(name)
    model = source.build()
    tracked, _ = eager_gradients(model, source.inputs(0), monkeypatch)
    floats = [i for i, x in enumerate(source.inputs(0)) if x.is_floating_point()]

    def loss(varied, params, args):
        args = [varied.get(i, x) for i, x in enumerate(args)]
        outputs, effects = net.apply(params, net.buffers, *args)
        return weighted_sum_in_jax(outputs, tracked), effects

    gradient = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    for seed in SEEDS:
        args = to_jax_args(source.inputs(seed))
        (of_args, of_params), effects = gradient({i: args[i] for i in floats}, net.params, args)
        effects.check()
        found = [*of_args.values(), *(of_params[key] for key, _ in model.named_parameters())]
        _, expected = eager_gradients(model, source.inputs(seed), monkeypatch)
        pairs = zip(found, expected, strict=True)
        assert_close(found, [torch.zeros(x.shape) if y is None else y for x, y in pairs])


@pytest.mark.parametrize("name", quick_only(QUICK_GRADIENTS, DIFFERENTIABLE))
def test_backward_through_compile_matches_eager(name, monkeypatch):
    source = load_program("straight", name)
    model = source.build()
    fast = refimpl.compile(model, bounds=getattr(source, "BOUND", None))
    for seed in SEEDS:
        _, found = torch_gradients(fast, source.inputs(seed), model.parameters())
        _, expected = eager_gradients(model, source.inputs(seed), monkeypatch)
        torch.testing.assert_close(list(found), expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    assert fast.compilations == 1
