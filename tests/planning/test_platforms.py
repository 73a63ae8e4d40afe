"""Each platform gets tiles and buckets of its own."""

import dataclasses
import re

import jax
import pytest
import torch
from jax.sharding import AbstractDevice, AbstractMesh
from torch import nn

import refimpl
from refimpl.planning import machines
from refimpl.planning.machines import tuned
from refimpl.runtime.tile_sum import StepPlan
from tests.harness import assert_matches_eager, assert_trains_like_eager, scattered, to_jax_args
from tests.planning.in_torch import loops_of, plan_of

A_TPU = AbstractMesh((1,), ("x",), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))


@pytest.fixture(autouse=True)
def tiny_programs_loop():
    """Replaces the folder's fixture: these tests are about the real figures."""


class OnKept(nn.Sequential):
    def forward(self, x, keep):
        return super().forward(x[keep]).square().mean()


def large(*between):
    model = OnKept(nn.Linear(1024, 1024), *between, nn.ReLU(), nn.Linear(1024, 1024))
    return model, (torch.empty(8192, 1024), torch.ones(8192, dtype=torch.bool))


def training_for(platform, model, args):
    net = refimpl.to_jax(model, args)
    step = jax.grad(lambda params, x, keep: net.apply(params, net.buffers, x, keep)[0], (0, 1))
    traced = jax.jit(step).trace(net.params, *to_jax_args(args))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def product_heights(text):
    return {int(rows) for rows in re.findall(r"-> tensor<(\d\d+)x1024xf32>", text)} - {1024}


def test_a_tpu_gets_two_buckets_even_from_a_cpu():
    text = training_for("tpu", *large(nn.BatchNorm1d(1024)))
    assert 0 < text.count("@tpu_custom_call") <= 24
    assert product_heights(text) == {2048, 8192}


def test_a_tpu_gets_one_large_tile_and_a_cpu_its_small_ones():
    heights = {on: product_heights(training_for(on, *large())) - {8192} for on in ("tpu", "cpu")}
    assert heights == {"tpu": {2048}, "cpu": {512, 448, 256, 128}}


def tile_sizes_of(function, args):
    return [loop.schedule.tile_sizes for loop in loops_of(plan_of(function, args))]


def product_of_kept(x, w, keep):
    return (x[keep] @ w).sum()


def test_the_ambient_mesh_names_the_platform_to_plan_for():
    args = torch.empty(8192, 1024), torch.empty(1024, 1024), torch.ones(8192, dtype=torch.bool)
    with jax.sharding.use_abstract_mesh(A_TPU):
        assert tile_sizes_of(product_of_kept, args) == [(2048,)]
    with tuned(platform="gpu"):
        assert min(tile_sizes_of(product_of_kept, args)[0]) >= 1024


def test_a_tpu_needs_no_loop_where_its_kernel_skips_most_of_the_work():
    args = torch.empty(2048, 1024), torch.empty(1024, 1024), torch.ones(2048, dtype=torch.bool)
    assert tile_sizes_of(product_of_kept, args)
    with tuned(platform="tpu"):
        assert not tile_sizes_of(product_of_kept, args)


def test_a_tpus_tile_never_costs_a_cpu_its_memory_limit():
    def wide(x, w, keep):
        return (x[keep] @ w).tanh().sum()

    args = torch.randn(4096, 8), torch.randn(8, 2048), scattered(5, of=4096)
    assert_matches_eager(wide, args, memory_limit=2**23, tolerance=1e-3)


def loops_and_buckets(x, w, keep):
    h = (x[keep] @ w).tanh()
    return h, h.amax(0), (x[~keep] @ w).softmax(0)


CALLS = [(torch.randn(24, 3), torch.randn(3, 3), scattered(live, of=24)) for live in (13, 1, 0, 24)]
TINY = {"step": 0, "least_work": 0, "overhead": 1, "bucket_step": 2, "bucket_budget": 0}


@pytest.mark.parametrize("platform", ["tpu", pytest.param("gpu", marks=pytest.mark.sweep)])
def test_another_platforms_plan_gives_the_same_gradients(platform):
    with tuned(platform=platform, tiles=(8,), **TINY):
        assert_trains_like_eager(loops_and_buckets, CALLS[0], CALLS[1], CALLS[3])


def test_the_tpus_share_of_a_cpus_program_gives_the_same_results(monkeypatch):
    for platform, tiles in (("cpu", (4, 2)), ("tpu", (7,))):
        small = dataclasses.replace(machines._MACHINES[platform], tiles=tiles)
        monkeypatch.setitem(machines._MACHINES, platform, small)
    with tuned(**TINY):
        loop = loops_of(plan_of(loops_and_buckets, CALLS[0]))[0]
        assert (loop.schedule.tile_sizes, loop.on_tpu.tile_sizes) == ((4, 2), (7,))
        assert_matches_eager(loops_and_buckets, *CALLS)
        # A CPU now takes the TPU's counts, and keeps the TPU's steps.
        choose = jax.lax.platform_dependent

        def as_on_a_tpu(*args, **ways):
            is_count = getattr(args[0], "shape", None) == () and "tpu" in ways
            return ways["tpu"](*args) if is_count else choose(*args, **ways)

        monkeypatch.setattr(jax.lax, "platform_dependent", as_on_a_tpu)
        monkeypatch.setattr(StepPlan, "elsewhere", StepPlan.on_tpu)
        assert_matches_eager(loops_and_buckets, *CALLS)
