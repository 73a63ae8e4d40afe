"""Attention's plain formula, its blockwise form and splash attention, each against eager."""

import re
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from torch.nn.attention import SDPBackend, sdpa_kernel

from refimpl.kernels import attention
from refimpl.kernels._attention import attend, blockwise, cuda, tpu
from refimpl.kernels._attention.reference import Sequences, Settings
from tests.harness import sweep
from tests.kernels.common import EXTENT, SIMULATE, lowered_for_tpu, normal, spec

bf16 = partial(spec, dtype=jnp.bfloat16)

# Batch, heads, key heads, queries and keys. No block divides the long lengths.
SHORT, LONG, MANY_HEADS = (2, 4, 2, 7, 9), (2, 4, 2, 600, 530), (3, 16, 8, 513, 520)
DECODING, SPLASH = (2, 64, 32, 1, 1500), (2, 2, 1, 300, 290)


def operands(batch, heads, key_heads, queries, keys, width=8, value_width=4):
    """q, k, v and a cotangent."""
    shapes = [(heads, queries, width), (key_heads, keys, width), (key_heads, keys, value_width)]
    shapes.append((heads, queries, value_width))
    return [normal(batch, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def per_row(lengths, x):
    return np.broadcast_to(x.shape[2] if lengths is None else lengths, len(x))


def with_nan(x, lengths):
    dead = np.arange(x.shape[2])[:, None] >= per_row(lengths, x)[:, None, None, None]
    return np.where(dead, np.nan, x)


def eager(q, k, v, mask=None, queries=None, keys=None, causal=False, scale=None):
    """Each batch row at its exact size, extended with zeros."""
    rows = []
    for i, (m, n) in enumerate(zip(per_row(queries, q), per_row(keys, k), strict=True)):
        own = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])[i, :, :m, :n]
        with sdpa_kernel(SDPBackend.MATH):
            out = F.scaled_dot_product_attention(
                q[i, :, :m], k[i, :, :n], v[i, :, :n], own, 0, causal, scale=scale, enable_gqa=True
            )
        rows.append(F.pad(out, (0, 0, 0, q.shape[2] - m)))
    return torch.stack(rows)


def eager_pass(cotangent, *arrays, **options):
    tensors = [torch.tensor(x, requires_grad=x.dtype != bool) for x in arrays]
    out = eager(*tensors, **options)
    sources = [x for x in tensors if x.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, sources, torch.tensor(cotangent))]


def both_passes(function, cotangent, *arrays):
    out, pull_back = jax.vjp(function, *arrays)
    return [out, *(x for x in pull_back(cotangent) if x.dtype != jax.dtypes.float0)]


def assert_close(found, expected, tolerance=2e-5):
    for ours, theirs in zip(found, expected, strict=True):
        limit = tolerance * max(np.abs(theirs.numpy()).max(initial=0), 1)
        ours = np.asarray(ours, theirs.numpy().dtype)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=limit, equal_nan=False, strict=True)


def check(sizes, kernels, queries=None, keys=None, dtype=np.float32, tolerance=2e-5, **options):
    q, k, v, cotangent = (x.astype(dtype).astype(np.float32) for x in operands(*sizes))
    expected = eager_pass(cotangent, q, k, v, queries=queries, keys=keys, **options)

    @jax.jit
    def run(arrays, queries, keys):
        function = partial(attention, queries=queries, keys=keys, kernels=kernels, **options)
        return both_passes(function, *arrays)

    pairs = (cotangent, queries), (q, queries), (k, keys), (v, keys)
    found = run([with_nan(*pair).astype(dtype) for pair in pairs], queries, keys)
    assert {x.dtype for x in found} == {np.dtype(dtype)}
    assert_close(found, expected, tolerance)
    for x, (_, lengths) in zip(found, pairs, strict=True):
        assert not np.asarray(x)[np.isnan(with_nan(np.zeros(x.shape), lengths))].any()


@pytest.mark.parametrize(
    ("sizes", "kernels", "queries", "keys", "causal"),
    [
        (SHORT, "auto", [5, 7], [0, 4], True),
        sweep(SHORT, "auto", None, None, False),
        sweep(LONG, "auto", [590, 201], [200, 530], True),
        sweep(LONG, "auto", None, None, False),
        sweep(LONG, "xla", None, None, True),
        sweep(LONG, "auto", [0, 1], [1, 0], False),
        sweep(MANY_HEADS, "auto", 400, [0, 520, 177], False),
        sweep(DECODING, "auto", None, [1400, 3], False),
        (SPLASH, "pallas", [300, 100], [130, 0], True),
        sweep(SPLASH, "pallas", 129, 257, False),
        sweep(SPLASH, "pallas", None, None, False),
        sweep((1, 2, 2, 128, 256), "pallas", None, None, False),
        sweep((2, 2, 1, 1, 140), "pallas", None, [139, 3], False),
    ],
)
def test_values_and_gradients_are_eagers_whatever_the_padding_holds(
    sizes, kernels, queries, keys, causal
):
    check(sizes, kernels, queries, keys, causal=causal, scale=0.3 if causal else None)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("sizes", "kernels", "dtype"),
    [
        (SHORT, "auto", jnp.float16),
        (LONG, "auto", jnp.float16),
        (LONG, "auto", jnp.bfloat16),
        ((1, 1, 1, 2048, 1024), "pallas", jnp.bfloat16),
    ],
)
def test_half_types(sizes, kernels, dtype):
    check(sizes, kernels, sizes[3] - 2, 7 * sizes[4] // 8, dtype, 2 * float(jnp.finfo(dtype).eps))


def masks(batch, heads, _, queries, keys):
    rows, columns = np.arange(queries)[:, None], np.arange(keys)
    padded = columns >= np.array([keys * 2 // 3, keys])[:batch, None, None, None]
    band = (abs(rows - columns) < 40) & (rows % 7 > 0)
    return {
        "keys": padded,
        "band": band[None, None],
        "both": band | padded,
        "queries": (rows % 2 > 0)[None, None],
        "bias": np.where(band, normal(1, heads, queries, keys), -np.inf),
        "bias on keys": normal(batch, 1, 1, keys),
        "finfo.min": np.where(band, 0, np.finfo(np.float32).min)[None, None],
    }


@pytest.mark.parametrize(
    ("sizes", "kernels", "name"),
    [
        *(sweep(LONG, "auto", name) for name in masks(*SHORT)),
        *(sweep(SPLASH, "pallas", name) for name in ("keys", "band", "both", "queries", "bias")),
    ],
)
def test_a_mask_and_its_gradient(sizes, kernels, name):
    (q, k, v, cotangent), mask = operands(*sizes), masks(*sizes)[name]
    queries, keys = sizes[3] - 9, sizes[4] - 5
    lengths = [jnp.full((1, 1, 1, 1), each, np.int32) for each in (queries, keys)]

    def function(*arrays):
        x = Sequences(*arrays, *lengths)
        return attend(x, causal=False, scale=None, precision="highest", kernels=kernels)

    found = jax.jit(partial(both_passes, function))(cotangent, q, k, v, mask)
    assert_close(found, eager_pass(cotangent, q, k, v, mask, queries=queries, keys=keys))


@pytest.mark.sweep
@pytest.mark.parametrize("causal", [False, True])
def test_splash_takes_a_long_mask_in_strips_with_each_rows_lengths(causal, monkeypatch):
    monkeypatch.setattr("refimpl.kernels._attention.blocks._STRIP_HEIGHT", 128)
    sizes, queries, keys = (2, 2, 1, 301, 290), [301, 100], [285, 200]
    (q, k, v, cotangent), mask = operands(*sizes), masks(*sizes)["both"]
    lengths = [jnp.array(each, np.int32).reshape(2, 1, 1, 1) for each in (queries, keys)]

    def function(*arrays):
        x = Sequences(*arrays, *lengths)
        return attend(x, causal=causal, scale=None, precision="highest", kernels="pallas")

    poisoned = map(with_nan, (cotangent, q, k, v), (queries, queries, keys, keys))
    found = jax.jit(partial(both_passes, function))(*poisoned, mask)
    seen = mask & np.tri(301, 290, dtype=bool) if causal else mask
    assert_close(found, eager_pass(cotangent, q, k, v, seen, queries=queries, keys=keys))


@pytest.mark.parametrize("empty", [3, *map(sweep, (0, 1, 2, 4))])
def test_sizes_of_zero(empty):
    sizes = [0 if i == empty else size for i, size in enumerate((1, 2, 3, 4, 5))]
    batch, heads, queries, keys, width = sizes
    arrays = operands(batch, heads, heads, queries, keys, width)[:3]
    expected = F.scaled_dot_product_attention(*map(torch.tensor, arrays))
    if not width:  # Eager's scale is then infinite, but it has nothing to multiply.
        expected = torch.tensor(arrays[2]).mean(2, keepdim=True).expand_as(expected)
    assert_close([attention(*arrays, kernels="pallas")], [expected])


def test_lengths_are_clamped_in_any_form():
    q, k, v, _ = operands(*SHORT)
    expected = eager(*map(torch.tensor, (q, k, v)), keys=[9, 0], scale=0.5)
    for keys in ([2**40, -1], np.array([2**40, -3]), jnp.array([200, 0], np.uint8)):
        assert_close([attention(q, k, v, keys=keys, queries=99, scale=jnp.array(0.5))], [expected])


def test_padding_stays_out_of_the_gradient_of_a_traced_scale():
    q, k, v, _ = operands(*SHORT)
    ours = jax.grad(
        lambda scale: squares(with_nan(q, [5, 2]), k, v, 9, queries=[5, 2], scale=scale)
    )
    scale = torch.tensor(0.3, requires_grad=True)
    out = eager(scale * torch.tensor(q), *map(torch.tensor, (k, v)), None, [5, 2], None, True, 1.0)
    assert_close([jax.jit(ours)(0.3)], torch.autograd.grad(out.square().sum(), scale))


@pytest.mark.sweep
def test_dead_blocks_are_skipped():
    q, k, v, cotangent = map(jnp.asarray, operands(1, 1, 1, 64, 64))
    block, steps = blockwise.Blocks(1, 1, 16, 16), []

    def counted(*args, scores=blockwise.scores):
        jax.debug.callback(lambda: steps.append(1))
        return scores(*args)

    @jax.jit
    def run(mask, queries, keys):
        x, settings = Sequences(q, k, v, mask, queries, keys), Settings(True, 1.0, "highest", "xla")
        saved = blockwise.forward(x, settings, block)
        return blockwise.backward(x, *saved, cotangent, settings, block, of_mask=False)

    for first, queries, keys, blocks in [(0, 64, 64, 10), (0, 17, 64, 3), (33, 64, 48, 2)]:
        steps.clear()
        arrays = np.arange(64) >= first, np.int32(queries), np.int32(keys)
        with mock.patch.object(blockwise, "scores", counted):
            jax.block_until_ready(run(*(x.reshape(1, 1, 1, -1) for x in arrays)))
        jax.effects_barrier()
        assert len(steps) == 2 * blocks


def test_splash_neither_runs_nor_fetches_a_dead_block():
    q, settings = np.zeros((1, 1, 2048, 8), np.float32), Settings(True, 1.0, "high", "auto")
    x = Sequences(q, q, q, None, *(np.full((1, 1, 1, 1), each, np.int32) for each in (1025, 600)))
    tables = jax.jit(lambda x: tpu._Splash(x, settings, True).tables(512, 512))(x)
    assert tables.block_mask[0].tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 0, 0], [0] * 4]
    assert tables.data_next[0].tolist() == [[0] * 4, [0, 1, 1, 1], [0, 1, 1, 1], [0] * 4]


@pytest.mark.sweep
def test_splash_in_the_simulator_has_no_race_on_an_operand_or_a_result(capfd):
    q, k, v, cotangent = operands(1, 2, 1, 300, 290)
    lengths = [jnp.full((1, 1, 1, 1), each, np.int32) for each in (200, 130)]
    x = Sequences(with_nan(q, 200), with_nan(k, 130), with_nan(v, 130), None, *lengths)
    settings = Settings(True, 0.5, "highest", "pallas")
    options = {"settings": settings, "interpret": SIMULATE}
    out, softmax = jax.jit(partial(tpu.forward, **options))(x)
    found = jax.jit(partial(tpu.backward, **options))(x, out, softmax, with_nan(cotangent, 200))
    expected = eager_pass(cotangent, q, k, v, queries=200, keys=130, causal=True, scale=0.5)
    assert_close([out, *map(found.get, "qkv")], expected)
    # JAX 0.10 keeps splash's scratch matrices in results that it drops, and both cores write those.
    # Every array that is read has an axis of heads, and so three indices.
    raced = re.findall(r"(?:read|write) of .*?\[\((.*)\)\] from", capfd.readouterr().out)
    assert all(re.fullmatch(r"slice\([^)]*\), slice\([^)]*\)", place) for place in raced), raced


def squares(q, k, v, keys, **options):
    return jnp.square(attention(q, k, v, keys=keys, causal=True, **options)).sum()


def eager_squares(q, k, v, keys):
    return eager(q, k, v, keys=keys, causal=True).square().sum()


def eager_gradients(*arrays, keys):
    return torch.func.grad(eager_squares, (0, 1, 2))(*map(torch.tensor, arrays), keys)


gradients = jax.grad(squares, (0, 1, 2))


def test_memory_is_linear_in_the_length():
    def temporary(length):
        x = spec(1, 4, length, 16)
        compiled = jax.jit(gradients).lower(x, x, x, EXTENT).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary(16384) <= 4 * temporary(4096) < 4 * 4096**2 * 4


@pytest.mark.parametrize(
    "order", ["forward", sweep("forward over reverse"), sweep("reverse twice")]
)
def test_other_derivatives(order):
    arrays = tuple(operands(*LONG)[:3])
    tensors, ours = tuple(map(torch.tensor, arrays)), partial(squares, keys=400)
    theirs = partial(eager_squares, keys=400)
    if order == "forward":
        found = jax.jit(lambda x: jax.jvp(ours, x, x)[1:])(arrays)
        expected = torch.autograd.functional.jvp(theirs, tensors, tensors)[1:]
    else:
        first, expected = (
            jax.grad(ours, (0, 1, 2)),
            torch.autograd.functional.vhp(theirs, tensors, tensors)[1],
        )
        if order == "reverse twice":
            found = jax.jit(lambda x: jax.vjp(first, *x)[1](x))(arrays)
        else:
            found = jax.jit(lambda x: jax.jvp(first, x, x)[1])(arrays)
    assert_close(found, expected)


@pytest.mark.sweep
def test_the_backward_pass_can_be_transposed():
    q, k, v, cotangent = operands(*LONG)
    pull_back = jax.vjp(lambda q: attention(q, k, v), q)[1]
    found = jax.linear_transpose(pull_back, cotangent)((jnp.asarray(q),))
    q, k, v = map(torch.tensor, (q, k, v))
    assert_close(found, torch.autograd.functional.jvp(lambda q: eager(q, k, v), q, q)[1:])


@pytest.mark.parametrize(
    ("sizes", "kernels", "dtype"),
    [
        sweep(LONG, "auto", np.float64),
        sweep(LONG, "auto", np.float32),
        sweep(SPLASH, "pallas", np.float32),
    ],
)
def test_vmap_of_a_checkpointed_gradient_in_64_bit_mode(sizes, kernels, dtype):
    q, k, v, _ = (x.astype(dtype) for x in operands(*sizes))
    function = jax.grad(jax.checkpoint(partial(squares, kernels=kernels)), (0, 1, 2))
    with jax.enable_x64(True):
        mapped = jax.jit(jax.vmap(function, (0, None, None, 0)))
        found = mapped(np.stack([q, -q]), k, v, np.array([3, 280]))
    for i, (own, keys) in enumerate([(q, 3), (-q, 280)]):
        expected = eager_gradients(own, k, v, keys=keys)
        assert_close([x[i] for x in found], expected, 200 * np.finfo(dtype).eps)


def splash_kernels(function, *args):
    return set(
        re.findall(r'kernel_name = "splash_mha_(fwd|dq|dkv)', lowered_for_tpu(function, *args))
    )


ALL_OF_SPLASH = {"fwd", "dq", "dkv"}


@pytest.mark.sweep
def test_shard_map_with_shared_keys():
    mesh = Mesh(np.array(jax.devices()[:2]), ("data",))
    q, k, v, _ = operands(2, 4, 2, 600, 530)
    k, v, keys = k[:1], v[:1], np.array([100, 500])

    @partial(jax.shard_map, mesh=mesh, in_specs=(P("data"), P(), P(), P("data")), out_specs=P())
    def total(*args):
        return jax.lax.psum(squares(*args), "data")

    function = jax.grad(total, (0, 1, 2))
    d_q, *shared = eager_gradients(q, k.repeat(2, 0), v.repeat(2, 0), keys=keys)
    expected = [d_q, *(x.sum(0, keepdim=True) for x in shared)]
    assert_close(jax.jit(function)(q, k, v, keys), expected)
    assert splash_kernels(function, q, k, v, keys) == ALL_OF_SPLASH


@pytest.mark.sweep
@pytest.mark.parametrize("axes", [P("data"), P(None, "data")])
def test_xla_splits_the_batch_or_the_heads_with_no_gather(axes):
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:2]), ("data",)), axes)
    arrays = operands(*LONG)[:3]
    found = jax.jit(gradients)(*jax.device_put(arrays, sharding), 500)
    assert_close(found, eager_gradients(*arrays, keys=500))
    x = jax.ShapeDtypeStruct((4, 4, 4096, 8), np.float32, sharding=sharding)
    assert "all-gather" not in jax.jit(gradients).lower(x, x, x, EXTENT).compile().as_text()
    assert not splash_kernels(gradients, x, x, x, EXTENT)


@pytest.mark.sweep
@pytest.mark.parametrize(("sizes", "is_ambient"), [(SHORT, False), (LONG, True)])
def test_a_mesh_with_explicit_axes(sizes, is_ambient):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)
    arrays = operands(*sizes)[:3]
    placed = jax.device_put(arrays, NamedSharding(mesh, P("data", "model")))
    with jax.set_mesh(mesh) if is_ambient else nullcontext():
        found = jax.jit(gradients)(*placed, 5)
    assert_close(found, eager_gradients(*arrays, keys=5))


@pytest.mark.sweep
def test_one_export_serves_three_platforms_with_its_gradient():
    arrays = operands(*LONG)[:3]
    exported = jax.export.export(jax.jit(squares), platforms=["cpu", "cuda", "tpu"])(
        *arrays, EXTENT
    )
    assert "splash_mha_fwd" in exported.mlir_module()
    loaded = jax.export.deserialize(exported.serialize(vjp_order=1))
    found = jax.grad(loaded.call, (0, 1, 2))(*arrays, np.int32(300))
    assert_close(found, eager_gradients(*arrays, keys=300))


@pytest.mark.parametrize(
    ("q", "k", "keys", "options", "on_splash"),
    [
        (bf16(2, 8, 2048, 128), bf16(2, 2, 2048, 128), EXTENT, {}, True),
        sweep(*[spec(2, 2, 1000, 64)] * 2, spec(2, dtype=np.int32), {"precision": "high"}, True),
        sweep(spec(1, 1, 1, 3), spec(1, 1, 5, 3), EXTENT, {"kernels": "pallas"}, True),
        sweep(*[bf16(2, 8, 2048, 128)] * 2, EXTENT, {"kernels": "xla"}, False),
        sweep(*[bf16(2, 8, 128, 128)] * 2, EXTENT, {}, False),
        sweep(bf16(2, 8, 1, 128), bf16(2, 8, 2048, 128), EXTENT, {}, False),
        sweep(*[spec(2, 8, 2048, 128, dtype=np.float16)] * 2, EXTENT, {}, False),
    ],
)
def test_what_is_lowered_for_a_tpu(q, k, keys, options, on_splash):
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        found = splash_kernels(partial(gradients, **options), q, k, k, keys)
    assert found == (ALL_OF_SPLASH if on_splash else set())


@pytest.fixture
def with_a_gpu(monkeypatch):
    monkeypatch.setattr(cuda, "_has_a_recent_gpu", lambda: True)
    versions = SimpleNamespace(cudnn_get_version=lambda: 91000)
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.cuda_versions", versions)


def cudnn_calls(q, k):
    traced = jax.jit(lambda *args: gradients(*args)).trace(q, k, k, EXTENT)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    return set(re.findall(r"__cudnn\$(\w+)", text)), "PADDING_CAUSAL" in text


@pytest.mark.sweep
def test_cudnn_gets_the_lengths_and_only_what_it_takes(with_a_gpu):
    q, k = bf16(2, 8, 1024, 64), bf16(2, 2, 1024, 64)
    assert cudnn_calls(q, k) == ({"fmhaSoftmax", "fmhaSoftmaxBackward"}, True)
    exported = jax.export.export(jax.jit(squares), platforms=["cuda"])(q, k, k, EXTENT)
    assert "cudnn$" not in exported.mlir_module()
    for x in (spec(2, 8, 1024, 64), bf16(2, 8, 1024, 60), bf16(2, 8, 1024, 256)):
        assert cudnn_calls(x, x) == (set(), False)


@pytest.mark.sweep
def test_without_a_gpu_a_program_for_cuda_needs_no_cudnn():
    assert cudnn_calls(*[bf16(2, 4, 1024, 64)] * 2) == (set(), False)


@pytest.mark.sweep
def test_what_surrounds_cudnn_is_right_with_xla_in_its_place(monkeypatch):
    def in_xla(*args, implementation, real=jax.nn.dot_product_attention, **options):
        return real(*args, implementation="xla", **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", in_xla)
    q, k, v, cotangent = operands(2, 4, 2, 9, 9, value_width=8)
    settings = Settings(True, 0.3, "highest", "auto")
    forward, backward = (
        jax.jit(partial(f, settings=settings)) for f in (cuda.forward, cuda.backward)
    )
    for queries, keys in (([0, 7], [4, 0]), ([9, 5], [3, 8])):
        lengths = (jnp.array(each).reshape(2, 1, 1, 1) for each in (queries, keys))
        x = Sequences(with_nan(q, queries), with_nan(k, keys), with_nan(v, keys), None, *lengths)
        saved = forward(x)
        found = backward(x, *saved, with_nan(cotangent, queries))
        expected = eager_pass(
            cotangent, q, k, v, queries=queries, keys=keys, causal=True, scale=0.3
        )
        assert_close([saved[0], *map(found.get, "qkv")], expected)


X = np.zeros((2, 4, 5, 8), np.float32)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"q": X[0]}, ValueError, "batch, heads, length, width"),
        ({"v": X[:, :, :3]}, ValueError, "length in k and v"),
        ({"q": X[..., :3]}, ValueError, "width in q and k"),
        ({"q": X[:, :3]}, ValueError, "divide"),
        ({"q": X.astype(np.float16)}, TypeError, "one dtype"),
        (dict.fromkeys("qkv", X.astype(np.int32)), TypeError, "int32"),
        (dict.fromkeys("qkv", X.astype(np.float16)) | {"kernels": "pallas"}, TypeError, "auto"),
        ({"keys": [1, 2, 3]}, ValueError, "each of 2 batch rows"),
        ({"keys": np.ones((2, 1), int)}, ValueError, "each of 2 batch rows"),
        ({"queries": 2.0}, TypeError, "queries must be integers"),
        ({"queries": np.ones(2)}, TypeError, "queries must be integers"),
        ({"keys": jnp.ones(2, bool)}, TypeError, "keys must be integers, but their dtype is bool"),
        ({"scale": np.array(1j)}, TypeError, "real scalar"),
        ({"causal": X}, TypeError, "causal"),
        ({"scale": "1"}, TypeError, "scale"),
        ({"precision": "low"}, ValueError, "precision"),
        ({"kernels": "triton"}, ValueError, "kernels"),
    ],
)
def test_bad_input_is_named(change, error, words):
    with pytest.raises(error, match=words):
        attention(**dict.fromkeys("qkv", X) | change)
