"""Every way through the kernels, lowered for a TPU and then compiled by the real TPU compiler."""

import re
from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from refimpl.kernels import batch_norm, grouped_matmul, matmul
from refimpl.kernels._chip import stored_order
from refimpl.kernels._matmul.reference import ACTIVATIONS
from refimpl.kernels.testing import CHIPS, compile_for_tpu, program
from tests.kernels.common import EXTENT, needs_tpu_compiler, spec

bf16, int8 = partial(spec, dtype=jnp.bfloat16), partial(spec, dtype=jnp.int8)


def with_gradient(function):
    def run(a, b, extent):
        result, pull_back = jax.vjp(lambda a, b: function(a, b, extent), a, b)
        return result, pull_back(result)

    return run


def live(a, b, extent, **options):
    return matmul(a, b, m=extent, k=extent, n=extent, **options)


def normalise(x, scale, rows, **options):
    return batch_norm(x, scale, scale, rows=rows, **options)


def experts(rows, matrices, extent, **options):
    sizes = jnp.full(len(matrices), extent)
    return grouped_matmul(rows, matrices, sizes, kernels="pallas", **options)


def under_ambient_settings(a, b, extent):
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        return normalise(live(a, b, extent), None, extent)


PROGRAMS = {
    "matmul unaligned": (with_gradient(live), bf16(300, 130), bf16(130, 70)),
    "matmul broadcast": (with_gradient(live), bf16(3, 8, 128), bf16(128, 128)),
    "matmul degenerate": (live, bf16(2, 100), bf16(100, 1)),
    "matmul int8": (live, int8(40, 70), int8(70, 200)),
    "matmul high": (partial(live, precision="high"), spec(8, 128), spec(128, 128)),
    "matmul activations": (
        lambda a, b, m: [matmul(a, b, m=m, bias=b[0], activation=name) for name in ACTIVATIONS],
        spec(8, 8),
        spec(8, 128),
    ),
    "matmul_tiny": (with_gradient(live), spec(1000, 3, 3), spec(3, 3)),
    "matmul_tiny int8": (live, int8(200, 5, 3), int8(200, 3, 2)),
    "grouped_matmul_clear unaligned": (with_gradient(experts), bf16(300, 130), bf16(3, 130, 70)),
    "grouped_matmul_clear transposed": (
        partial(experts, transpose_matrices=True),
        spec(8, 3),
        spec(2, 5, 3),
    ),
    "batch_norm rows": (with_gradient(normalise), spec(300, 100), spec(100)),
    "batch_norm images": (with_gradient(partial(normalise, axis=1)), bf16(5, 3, 7, 7), spec(3)),
    "batch_norm inference": (
        lambda x, scale, rows: normalise(x, scale, rows, mean=scale, variance=scale),
        bf16(64, 7, 16),
        spec(16),
    ),
    "batch_norm ambient": (under_ambient_settings, bf16(16, 128), bf16(128, 128)),
}
SHAPES = [(4000, 3000), (8192, 64), (4096, 3, 3), (128, 56, 56, 64), (32, 256, 56, 56), (16, 50, 2)]


def sharded(chip):
    mesh = AbstractMesh((4,), ("data",))
    x = jax.ShapeDtypeStruct((32, 128), jnp.float32, sharding=NamedSharding(mesh, P("data")))

    @partial(jax.shard_map, mesh=mesh, in_specs=(P("data"), P(), P()), out_specs=P("data"))
    def layer(x, weight, rows):
        return normalise(matmul(x, weight, m=rows, kernels="auto"), None, rows, kernels="auto")[0]

    return program(layer, x, spec(128, 128), EXTENT, chip=chip)


@cache
def lowered(name):
    return program(*PROGRAMS[name], EXTENT)


@pytest.fixture(scope="module")
def compiled():
    programs = {
        (name, chip): replace(lowered(name), chip=chip) for name in PROGRAMS for chip in CHIPS
    }
    programs["slice"] = sharded("v5e")
    programs["layouts"] = program(lambda *arrays: 0, *(bf16(*shape) for shape in SHAPES))
    return compile_for_tpu(programs)


@pytest.mark.parametrize("name", PROGRAMS)
def test_lowers_without_the_compiler(name):
    assert f"refimpl_{name.split()[0]}".encode() in lowered(name).serialized
    assert b"tpu_custom_call" in lowered(name).serialized


def test_lowers_for_a_slice():
    exported = jax.export.deserialize(bytearray(sharded("v5e").serialized))
    assert exported.nr_devices == 4
    assert "refimpl_matmul" in exported.mlir_module()
    assert "refimpl_batch_norm" in exported.mlir_module()


@needs_tpu_compiler
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_compiles(compiled, name, chip):
    assert compiled[name, chip].error is None
    assert f"refimpl_{name.split()[0]}" in compiled[name, chip].kernels


@needs_tpu_compiler
def test_compiles_for_a_slice(compiled):
    assert compiled["slice"].kernels == ["refimpl_matmul", "refimpl_batch_norm"]
    assert "num_partitions=4" in compiled["slice"].text


@needs_tpu_compiler
def test_stored_order_is_the_compilers(compiled):
    header = compiled["layouts"].text.partition("\n")[0]
    layouts = re.findall(r"bf16\[[\d,]+\]\{([\d,]+):", header)
    minor_first = [",".join(map(str, stored_order(s, jnp.bfloat16)[::-1])) for s in SHAPES]
    assert layouts == minor_first


@pytest.mark.parametrize(("precision", "full"), [("highest", True), ("medium", False)])
def test_float32_precision_reaches_the_kernel(precision, full):
    multiply = partial(matmul, precision=precision)
    assert ("HIGHEST" in str(jax.make_jaxpr(multiply)(spec(8, 64), spec(64, 128)))) == full
