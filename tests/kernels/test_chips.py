"""The kernels on each chip that Pallas knows, and on one that it doesn't: lowered, never run."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import refimpl
from refimpl.kernels import batch_norm, grouped_matmul, matmul
from refimpl.kernels.testing import DEVICE_KINDS, compile_for_tpu, program, targeting
from tests.kernels.common import EXTENT, lowered_for_tpu, needs_tpu_compiler, spec

bf16 = partial(spec, dtype=jnp.bfloat16)
EVERY_CHIP = [
    pytest.param(chip, marks=() if chip == "v4" else pytest.mark.sweep) for chip in DEVICE_KINDS
]


def layers(x, weight, experts, rows, kernels="auto"):
    x = matmul(x, weight, m=rows, zero_padding=False, kernels=kernels)
    x, _, _ = batch_norm(x, None, None, rows=rows, kernels=kernels)
    return grouped_matmul(x, experts, jnp.full(len(experts), rows // 4), kernels=kernels)


def operands(dtype=jnp.float32):
    shapes = (8192, 1024), (1024, 2048), (4, 2048, 1024)
    return *(spec(*shape, dtype=dtype) for shape in shapes), EXTENT


def kernels_in(text):
    return set(re.findall(r'kernel_name = "refimpl_(\w+)"', text))


def vmem_asked(text):
    sizes = re.findall(r"scoped_memory_configs[^]]*?size\\22: ?(\d+)", text)
    return max(map(int, sizes))


def first_axis(function, *args):
    """The length and the semantics of the first axis of the TPU kernel's grid."""

    def calls(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "pallas_call" and not equation.params["interpret"]:
                yield equation.params
            for inner in jaxprs_in_params(equation.params):
                yield from calls(inner)

    (call,) = calls(jax.make_jaxpr(function)(*args).jaxpr)
    return call["grid_mapping"].grid[0], call["compiler_params"].dimension_semantics[0]


def test_every_chip_that_pallas_knows_has_a_name():
    for version in pltpu.ChipVersion:
        with targeting(version.value):
            assert pltpu.get_tpu_info().chip_version == version


@pytest.mark.parametrize("chip", EVERY_CHIP)
def test_the_kernels_lower_and_fit_in_vmem(chip):
    with targeting(chip):
        text = lowered_for_tpu(layers, *operands())
        assert vmem_asked(text) <= pltpu.get_tpu_info().vmem_capacity_bytes
    assert kernels_in(text) == {"matmul", "batch_norm", "grouped_matmul_clear"}


@pytest.mark.parametrize("chip", EVERY_CHIP)
def test_auto_takes_only_the_dtypes_that_the_chip_multiplies(chip):
    def takes(dtype):
        multiply = partial(matmul, kernels="auto")
        x = spec(512, 512, dtype=dtype)
        with targeting(chip):
            return bool(kernels_in(lowered_for_tpu(lambda x, m: multiply(x, x, m=m), x, EXTENT)))

    assert takes(jnp.int8) == (chip in ("v5e", "v5p", "v6e"))
    assert takes(jnp.bfloat16) == (chip not in ("v2", "v3"))


@pytest.mark.parametrize("chip", ["v4", pytest.param("v5p", marks=pytest.mark.sweep)])
@pytest.mark.parametrize(
    ("live", "zero_padding"), [("m", False), ("m", True), ("n", False), ("mkn", False)]
)
def test_matmul_gives_both_cores_work(chip, live, zero_padding):
    def multiply(a, b, extent):
        return matmul(a, b, **dict.fromkeys(live, extent), zero_padding=zero_padding)

    with targeting(chip):
        steps, semantics = first_axis(multiply, bf16(8192, 1024), bf16(1024, 1024), EXTENT)
    assert semantics == "parallel"
    assert steps % 2 == 0


def test_an_export_that_names_no_chip_has_a_parallel_axis_first():
    def multiply(a, b, rows):
        return matmul(a, b, m=rows, zero_padding=False)

    assert first_axis(multiply, bf16(8192, 512), bf16(512, 512), EXTENT)[1] == "parallel"


@pytest.mark.parametrize(("chip", "steps"), [("v5p", 2), ("v5e", 1)])
def test_batch_norm_gives_each_core_some_channels(chip, steps):
    with targeting(chip):
        found = first_axis(lambda x: batch_norm(x, None, None), bf16(4096, 256))
    assert found == (steps, "parallel")


def test_an_unknown_chip_gets_a_warning_and_no_large_blocks():
    training = jax.value_and_grad(lambda *args: layers(*args).sum())
    device = AbstractDevice("TPU v99", num_cores=1, platform="tpu")
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        for function in (layers, training):
            with pytest.warns(UserWarning, match="TPU v99"):
                assert "tpu_custom_call" not in lowered_for_tpu(function, *operands())
        with pytest.warns(UserWarning, match="TPU v99"):
            text = lowered_for_tpu(partial(layers, kernels="pallas"), *operands())
    assert vmem_asked(text) <= 16 * 2**20


@pytest.mark.sweep
def test_a_program_gets_the_blocks_of_its_chip():
    def asked(chip):
        made = program(lambda x: batch_norm(x, None, None), spec(65536, 256), chip=chip)
        return vmem_asked(jax.export.deserialize(bytearray(made.serialized)).mlir_module())

    assert asked("v4") <= 16 * 2**20 < asked("v5e")


def test_a_chip_that_is_not_covered_is_named():
    with pytest.raises(ValueError, match=r"chip must be one of.*v99"):
        program(jnp.sin, spec(8), chip="v99")
    with pytest.raises(ValueError, match=r"the compiler takes.*'v2'"):
        compile_for_tpu({"sin": program(jnp.sin, spec(8), chip="v2")})
    with pytest.raises(ValueError, match=r"the time model covers.*'v4'"):
        refimpl.kernels.testing.model(refimpl.kernels.testing.Compiled(), "v4")


@needs_tpu_compiler
@pytest.mark.sweep
def test_the_kernels_compile_for_each_chip():
    programs = {
        (chip, dtype): program(layers, *operands(dtype), chip=chip)
        for chip in ("v4", "v5e", "v5p", "v6e", "7x")
        for dtype in (jnp.float32, jnp.bfloat16)
    }
    compiled = compile_for_tpu(programs)
    assert {key: result.error for key, result in compiled.items() if result.error} == {}
    for result in compiled.values():
        assert {"refimpl_matmul", "refimpl_batch_norm", "gmm"} <= set(result.kernels)
