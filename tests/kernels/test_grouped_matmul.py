"""grouped_matmul beside eager PyTorch, with NaN wherever nothing may be read."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.megablox.gmm import make_group_metadata
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from refimpl.kernels import grouped_matmul
from refimpl.kernels._chip import target_chips
from refimpl.kernels._grouped_matmul import tpu
from refimpl.kernels._grouped_matmul.blocks import (
    MOST_ROWS,
    GroupedBlocks,
    GroupedProblem,
    choose_blocks,
    clearing_block,
)
from tests.harness import sweep
from tests.kernels.common import SIMULATE, assert_padded_close, lowered_for_tpu, normal, pad, spec

SIZES = spec(3, dtype=jnp.int32)


def eager(rows, matrices, sizes):
    return torch.cat([x @ y for x, y in zip(rows.split(list(sizes)), matrices, strict=True)])


def with_gradients(function, rows, matrices, sizes, dy):
    y, pull_back = jax.vjp(lambda *operands: function(*operands, sizes), rows, matrices)
    return y, *pull_back(dy)


def check(shape, every_sizes, dtype=jnp.float32, tolerance=1e-4, **options):
    m, k, n = shape
    stored = (lambda x: x.mT) if options.get("transpose_matrices") else lambda x: x
    run = jax.jit(partial(with_gradients, partial(grouped_matmul, **options)))
    for sizes in map(np.array, every_sizes):
        shapes = (sizes.sum(), k), (len(sizes), k, n), (sizes.sum(), n)
        rows, matrices, dy = (np.float32(normal(*x).astype(dtype)) for x in shapes)
        operands = [torch.tensor(x, requires_grad=True) for x in (rows, matrices)]
        y = eager(*operands, sizes)
        d_rows, d_matrices = torch.autograd.grad(y, operands, torch.tensor(dy))
        matrices[sizes == 0] = np.nan
        given = pad(rows, (m, k), np.nan), stored(matrices), pad(dy, (m, n), np.nan)
        rows, matrices, dy = (x.astype(dtype) for x in given)
        results = run(rows, matrices, sizes, dy)
        for actual, expected in zip(results, (y, d_rows, stored(d_matrices)), strict=True):
            assert actual.dtype == dtype
            assert_padded_close(actual, expected, tolerance)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(tpu, "choose_blocks", lambda *_: GroupedBlocks(128, 128, 128))


@pytest.mark.parametrize(
    ("kernels", "transposed"),
    [("pallas", False), ("xla", True), sweep("pallas", True), sweep("xla", False)],
)
def test_values_and_gradients_over_many_tiles(kernels, transposed, small_blocks):
    sizes = [[100, 0, 60, 1], [0, 0, 0, 0], [0, 300, 0, 0], [128, 128, 44, 0], [0, 0, 0, 1]]
    sizes += [[33, 64, 96, 107], [128, 0, 0, 0]]
    check((300, 130, 140), sizes, kernels=kernels, transpose_matrices=transposed)


@pytest.mark.sweep
@pytest.mark.parametrize("kernels", ["pallas", "xla"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 3, 2), (256, 128, 1), (1100, 5, 300)], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-4), (jnp.bfloat16, 1e-2)])
def test_any_shape(shape, dtype, tolerance, kernels):
    m = shape[0]
    sizes = [[m // 3, 0, m // 2], [0, 0, m], [0, 0, 0]]
    check(shape, sizes, dtype, tolerance, kernels=kernels)


@pytest.mark.sweep
def test_simulated_on_two_cores(small_blocks, capsys):
    with pltpu.force_tpu_interpret_mode(SIMULATE):
        check((384, 130, 250), [[100, 0, 40], [0, 0, 0]], kernels="pallas")
    assert "RACE DETECTED" not in capsys.readouterr().out


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-4), (np.float16, 2e-3)])
def test_auto_gives_other_dtypes_to_xla(dtype, tolerance):
    with jax.enable_x64(True):
        check((8, 3, 2), [[2, 0, 3]], dtype, tolerance)
        operands = spec(8, 3, dtype=dtype), spec(3, 3, 2, dtype=dtype), SIZES
        assert "tpu_custom_call" not in lowered_for_tpu(grouped_matmul, *operands)


def test_sizes_are_clamped_into_the_buffer():
    rows, matrices = normal(8, 3), normal(3, 3, 2)
    expected = eager(torch.tensor(rows), torch.tensor(matrices), [0, 3, 5])
    for sizes in ([-4, 3, 99], np.array([-(2**32) + 1, 3, 2**32]), np.uint8([0, 3, 255])):
        assert_padded_close(grouped_matmul(rows, matrices, sizes), expected)
    for sizes in ([-1, 3, 2**63], [-(2**70), 3, 2**70], [0, jnp.int32(3), np.int64(2**32)]):
        assert_padded_close(grouped_matmul(rows, matrices, sizes), expected)
    with jax.enable_x64(True):
        sizes = jnp.array([-(2**32) + 1, 3, 2**32])
        assert_padded_close(grouped_matmul(rows, matrices, sizes), expected)


@pytest.mark.parametrize("shape", [(0, 3, 2, 2), (4, 0, 2, 2), (4, 3, 0, 2), (4, 3, 2, 0)], ids=str)
def test_empty_operands_give_zeros(shape):
    m, k, n, groups = shape
    result = grouped_matmul(normal(m, k), normal(groups, k, n), [1] * groups, kernels="pallas")
    np.testing.assert_array_equal(result, np.zeros((m, n), np.float32), strict=True)


def test_an_empty_result_varies_as_the_rows_do():
    def layers(rows):
        def layer(_, x):
            return grouped_matmul(x, normal(3, 4, 4), [0, 0, 0])

        return jax.lax.fori_loop(0, 2, layer, rows)

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    split = jax.shard_map(layers, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    assert jax.eval_shape(split, spec(0, 4)).shape == (0, 4)


@pytest.mark.parametrize("rows", [5063 * 128, sweep(MOST_ROWS)])
def test_megablox_finds_the_last_tiles_of_many_rows(rows):
    problem = GroupedProblem(rows, 1024, 1024, 8, np.dtype(np.float32), False, True)
    height = choose_blocks(problem, target_chips()).m
    tiles = -(-rows // height)
    rows = tiles * height
    plan = partial(make_group_metadata, m=rows, tm=height, start_group=0, num_nonzero_groups=8)
    # Each of the last seven tiles is shared by two groups.
    sizes = np.diff([0, *(np.arange(tiles - 7, tiles) * height + 1), rows]).astype(np.int32)
    (_, _, visited), _ = jax.jit(plan)(group_sizes=sizes)
    np.testing.assert_array_equal(visited, sorted([*range(tiles), *range(tiles - 7, tiles)]))


def test_more_rows_than_megablox_can_count_take_the_loop():
    operands = spec(MOST_ROWS + 1, 4), spec(3, 4, 2), SIZES
    assert "tpu_custom_call" not in lowered_for_tpu(grouped_matmul, *operands)


@pytest.mark.parametrize("columns", [5, 2176, 50257, 200001])
def test_a_block_of_dead_rows_is_small_however_many_the_columns(columns):
    assert np.prod(clearing_block(columns)) <= 2**18


@pytest.mark.sweep
def test_dead_rows_are_cleared_in_a_block_that_overhangs():
    check((8, 1, 2**14 + 5), [[2, 0, 3]], tolerance=1e-3, kernels="pallas")


def test_it_lowers_with_implicit_promotion_forbidden():
    gradient = jax.value_and_grad(lambda *args: grouped_matmul(*args).sum(), (0, 1))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert "tpu_custom_call" in lowered_for_tpu(gradient, spec(8, 4), spec(3, 4, 2), SIZES)


@pytest.mark.parametrize("kernels", ["auto", sweep("pallas")])
def test_vmap_of_forward_over_reverse_in_64_bit_mode(kernels):
    sizes, matrices, change = np.array([[2, 0, 3], [1, 6, 1]]), normal(3, 4, 2), normal(3, 4, 2) + 1
    examples = [normal(each.sum(), 4) for each in sizes]

    def curvature(rows, sizes):
        def loss(matrices):
            return jnp.sin(grouped_matmul(rows, matrices, sizes, kernels=kernels)).sum()

        return jax.jvp(jax.grad(jax.checkpoint(loss)), (matrices,), (change,))[1]

    with jax.enable_x64(True):
        batch = np.stack([pad(x, (8, 4), np.nan) for x in examples], 1)
        results = jax.jit(jax.vmap(curvature, (1, 0)))(batch, sizes)
    for actual, rows, each in zip(results, examples, sizes, strict=True):
        _, expected = torch.autograd.functional.hvp(
            lambda w, rows=rows, each=each: eager(torch.tensor(rows), w, each).sin().sum(),
            *map(torch.tensor, (matrices, change)),
        )
        assert_padded_close(actual, expected)


@pytest.mark.parametrize("kernels", ["auto", sweep("pallas")])
def test_shard_map_sums_the_replicated_matrices_gradient(kernels):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))
    sizes, matrices = np.array([[2, 0, 3], [1, 6, 1]])[: mesh.size], normal(3, 4, 2)
    shards = [normal(each.sum(), 4) for each in sizes]

    @partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P())
    def loss(matrices, rows, sizes):
        y = grouped_matmul(rows, matrices, sizes[0], kernels=kernels)
        return jax.lax.psum(jnp.sin(y).sum(), "data")

    weights = torch.tensor(matrices, requires_grad=True)
    for shard, each in zip(shards, sizes, strict=True):
        eager(torch.tensor(shard), weights, each).sin().sum().backward()
    args = matrices, np.concatenate([pad(x, (8, 4), np.nan) for x in shards]), sizes
    assert_padded_close(jax.jit(jax.grad(loss))(*args), weights.grad)
    assert "refimpl_grouped_matmul" in lowered_for_tpu(jax.grad(loss), *args)


@pytest.mark.sweep
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_partitioned_program_takes_the_loop(axis_type):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,))
    rows, matrices, sizes = normal(8, 4), normal(3, 4, 2), np.array([2, 0, 3])
    live = torch.tensor(rows[:5], requires_grad=True)
    eager(live, torch.tensor(matrices), sizes).sin().sum().backward()
    gradient = jax.grad(lambda *args: jnp.sin(grouped_matmul(*args)).sum())
    args = jax.device_put(rows, NamedSharding(mesh, P("data"))), matrices, sizes
    assert_padded_close(jax.jit(gradient)(*args), live.grad)
    assert "tpu_custom_call" not in lowered_for_tpu(gradient, *args)


def test_examples_and_experts_may_be_split_along_an_explicit_axis():
    mesh = jax.make_mesh((2, 2), ("data", "experts"), (AxisType.Explicit,) * 2)
    examples, matrices, sizes = normal(2, 8, 4), normal(2, 4, 2), np.array([3, 5])
    expected = [eager(rows, torch.tensor(matrices), sizes) for rows in torch.tensor(examples)]
    examples = jax.device_put(examples, NamedSharding(mesh, P("data")))
    experts = jax.device_put((matrices, sizes), NamedSharding(mesh, P("experts")))
    found = jax.jit(jax.vmap(grouped_matmul, (0, None, None)))(examples, *experts)
    assert_padded_close(found, torch.stack(expected))


@pytest.mark.sweep
def test_one_export_serves_every_platform():
    args = normal(8, 4), normal(3, 4, 2), np.int32([2, 0, 3])
    exported = jax.export.export(jax.jit(grouped_matmul), platforms=["tpu", "cuda", "cpu"])(*args)
    assert "tpu_custom_call" in exported.mlir_module()
    expected = eager(torch.tensor(args[0][:5]), torch.tensor(args[1]), args[2])
    assert_padded_close(jax.export.deserialize(exported.serialize()).call(*args), expected)


@pytest.mark.parametrize(
    ("dtype", "precision", "is_exact"),
    [(jnp.float32, "high", True), (jnp.float32, "medium", False), (jnp.bfloat16, "highest", False)],
)
def test_precision_reaches_the_kernel_whatever_the_ambient_one(dtype, precision, is_exact):
    run = partial(tpu.grouped_on_tpu, form=tpu.Form.PLAIN, precision=precision, interpret=False)
    with jax.default_matmul_precision("default" if is_exact else "highest"):
        jaxpr = jax.make_jaxpr(run)(spec(8, 4, dtype=dtype), spec(3, 4, 2, dtype=dtype), SIZES)
    assert ("HIGHEST" in str(jaxpr)) == is_exact


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rows": normal(2, 8, 4)}, ValueError, r"rows of shape \[m, k\]"),
        ({"matrices": normal(4, 2)}, ValueError, r"\[groups, k, n\]"),
        ({"transpose_matrices": True}, ValueError, r"\[groups, n, k\].*\(8, 4\) and \(3, 4, 2\)"),
        ({"group_sizes": [4, 4]}, ValueError, r"group_sizes of shape \(3,\)"),
        ({"group_sizes": [1.0, 2, 3]}, TypeError, "must be integers"),
        ({"group_sizes": jnp.ones(3, bool)}, TypeError, "must be integers"),
        ({"rows": np.ones((8, 4), "i"), "matrices": np.ones((3, 4, 2), "i")}, TypeError, "float"),
        ({"rows": np.ones((8, 4), "float16"), "kernels": "pallas"}, TypeError, "one dtype"),
        ({"precision": "low"}, ValueError, "precision must be"),
        ({"kernels": "triton"}, ValueError, "kernels must be"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    good = {"rows": normal(8, 4), "matrices": normal(3, 4, 2), "group_sizes": [1, 2, 3]}
    with pytest.raises(error, match=message):
        grouped_matmul(**good | changes)
