"""Grids of many tiles, interpreted and simulated. Blocks are forced small, to keep arrays small."""

import dataclasses
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from refimpl.kernels import batch_norm, matmul
from refimpl.kernels._batch_norm import blocks as norm_blocks
from refimpl.kernels._batch_norm import tpu as norm
from refimpl.kernels._matmul.blocks import Blocks
from refimpl.kernels._matmul.reference import Live, Product
from refimpl.kernels._matmul.tiled import tiled_matmul
from refimpl.kernels.testing import targeting
from tests.kernels.common import SIMULATE, assert_padded_close, normal, pad

RACE = "RACE DETECTED"


def test_the_simulator_reports_a_race(capsys):
    def kernel(out_ref):
        out_ref[...] = jax.numpy.ones_like(out_ref)

    racy = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((8, 128), np.float32),
        grid=(2,),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        out_specs=pl.BlockSpec((8, 128), lambda _: (0, 0)),
        interpret=SIMULATE,
    )
    try:
        racy().block_until_ready()
        report = capsys.readouterr().out
    except jax.errors.JaxRuntimeError as error:  # Newer versions of JAX raise it.
        report = str(error)
        pltpu.reset_tpu_interpret_mode_state()
    assert RACE in report


PLAIN = ("mn", (), (), (), 1, True)
SUMMED_BATCH = ("nm", (2,), (2,), (1,), 1, True)
SHARED_STEPS = ("nm", (3,), (1,), (3,), 2, False)


@pytest.mark.parametrize(
    ("order", "a_batch", "b_batch", "batch", "together", "zero_padding", "interpret"),
    [
        (*PLAIN, True),
        (*SUMMED_BATCH, True),
        (*SHARED_STEPS, True),
        (*PLAIN, SIMULATE),
        pytest.param(*SUMMED_BATCH, SIMULATE, marks=pytest.mark.sweep),
        pytest.param(*SHARED_STEPS, SIMULATE, marks=pytest.mark.sweep),
    ],
)
def test_matmul_tiles(order, a_batch, b_batch, batch, together, zero_padding, interpret, capsys):
    m, k, n = 30, 140, 150
    product = Product(batch, m, k, n, False, False, "highest", np.dtype("f"), None, zero_padding)
    blocks = Blocks(16, 128, 128, chunk=8, order=order, batch=together)
    run = jax.jit(partial(tiled_matmul, product=product, blocks=blocks, interpret=interpret))
    extents = [(19, 135, 3), (m, k, n), (0, 5, 5), (8, 128, 128), (3, 0, 140), (17, 129, 129)]
    for rows, depth, columns in extents[: None if interpret is True else 1]:
        a, b = normal(*a_batch, rows, depth), normal(*b_batch, depth, columns)
        bias = normal(1, columns)
        padded = map(
            partial(pad, value=np.nan), (a, b, bias), ((*a_batch, m, k), (*b_batch, k, n), (1, n))
        )
        result = run(*padded, Live(rows, depth, columns))
        expected = (torch.tensor(a) @ torch.tensor(b)).sum_to_size(*batch, rows, columns)
        result = result if zero_padding else result[..., :rows, :columns]
        assert_padded_close(result, expected + torch.tensor(bias))
    assert RACE not in capsys.readouterr().out


@pytest.mark.sweep
@pytest.mark.parametrize("live", ["m", "mn"])
def test_two_cores_share_the_columns_of_live_rows(live, capsys):
    product = Product((), 40, 8, 384, False, False, "highest", np.dtype("f"), None, False)
    blocks = Blocks(16, 8, 128, chunk=8, order="nm", is_shared=True)
    rows, columns = 19, 130 if "n" in live else 384
    a, b = normal(rows, 8), normal(8, columns)
    cores = set()

    def record(token, point, core):
        cores.add(int(core))
        return token

    simulate = dataclasses.replace(SIMULATE, grid_point_recorder=record)
    run = jax.jit(partial(tiled_matmul, product=product, blocks=blocks, interpret=simulate))
    extents = Live(rows, None, columns if "n" in live else None)
    result = run(pad(a, (40, 8), np.nan), pad(b, (8, 384), np.nan), None, extents)
    assert_padded_close(result[:rows, :columns], torch.tensor(a) @ torch.tensor(b))
    assert cores == {0, 1}
    assert RACE not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("shape", "axis", "interpret"),
    [
        ((60, 250), 1, True),
        ((250, 3, 14), 2, True),
        ((3, 2, 20, 128), 1, True),
        ((20, 250), 1, SIMULATE),
    ],
    ids=["rows on sublanes", "rows on lanes", "rows major", "simulate"],
)
def test_batch_norm_tiles(shape, axis, interpret, monkeypatch, capsys):
    # Room to keep a few 4 KiB tiles, but not all.
    monkeypatch.setattr(norm_blocks, "vmem_capacity", lambda: 150 * 2**10)
    monkeypatch.setattr(norm_blocks, "TILE_BYTES", 4096)
    tiling = norm_blocks.choose_tiling(shape, np.dtype("f"), axis, inputs=2)
    assert interpret is SIMULATE or 0 < tiling.kept < tiling.tiles

    @jax.jit
    def run(x, dy, scale, rows):
        y, statistics = norm.forward(x, scale, scale, None, rows, axis, 1e-5, interpret)
        zeros = jax.tree.map(jax.numpy.zeros_like, statistics)
        return y, norm.backward(x, dy, scale, statistics, zeros, rows, axis, 1e-5, interpret)[0]

    scale = normal(shape[axis])
    for rows in [shape[0] - 1, shape[0] // 3, shape[0]][: None if interpret is True else 1]:
        # A trend, so that the tiles' means differ.
        trend = np.linspace(0, 9, rows, dtype=np.float32).reshape(-1, *[1] * (len(shape) - 1))
        x = torch.tensor(normal(rows, *shape[1:]) + trend, requires_grad=True)
        dy, weight = torch.tensor(normal(*x.shape, seed=1)), torch.tensor(scale)
        y = torch.nn.functional.batch_norm(x.movedim(axis, 1), None, None, weight, weight, True)
        y = y.movedim(1, axis)
        results = run(pad(x, shape, np.nan), pad(dy, shape, np.nan), scale, rows)
        for actual, expected in zip(results, (y, *torch.autograd.grad(y, x, dy)), strict=True):
            assert_padded_close(actual, expected)
    assert RACE not in capsys.readouterr().out


@pytest.mark.sweep
def test_two_cores_share_batch_norms_channels(capsys):
    x = normal(11, 256)
    with targeting("v5p"):
        tiling = norm_blocks.choose_tiling((16, 256), np.dtype("f"), 1, inputs=1)
    assert tiling.block == (16, 128)
    with mock.patch.object(norm, "choose_tiling", return_value=tiling):
        ones = np.ones(256, "f")
        y, _ = norm.forward(pad(x, (16, 256), np.nan), ones, 0 * ones, None, 11, 1, 1e-5, SIMULATE)
    expected = torch.nn.functional.batch_norm(torch.tensor(x), None, None, training=True)
    assert_padded_close(y, expected)
    assert RACE not in capsys.readouterr().out


@pytest.mark.sweep
def test_the_entry_points_can_be_simulated(capsys):
    a = normal(5, 3, 3)
    with pltpu.force_tpu_interpret_mode(SIMULATE):
        product = matmul(pad(a[..., :2], a.shape, np.nan), a, k=2)
        y, _, _ = batch_norm(product, None, None, axis=1, rows=4)
    expected = torch.tensor(a[:4, :, :2]) @ torch.tensor(a[:4, :2])
    assert_padded_close(y, torch.nn.functional.batch_norm(expected, None, None, training=True))
    assert RACE not in capsys.readouterr().out
