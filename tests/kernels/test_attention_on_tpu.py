"""Each way of steering splash attention, lowered for a TPU, then compiled and modelled."""

from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import pytest

from bench.tpu.cases import CASES, _attention
from bench.tpu.tables import Entry, model_cases
from refimpl.kernels._attention import attend
from refimpl.kernels._attention.reference import Sequences
from refimpl.kernels.testing import CHIPS, compile_for_tpu, program
from tests.kernels.common import EXTENT, needs_tpu_compiler, spec
from tests.kernels.test_time_model import needs_schedules

pytestmark = pytest.mark.sweep

bf16, flags = partial(spec, dtype=jnp.bfloat16), partial(spec, dtype=jnp.bool_)
LENGTH, LENGTHS = (spec(rows, 1, 1, 1, dtype=jnp.int32) for rows in (1, 2))
# q, k and v, a mask, and the live lengths.
PROGRAMS = {
    "largest blocks": (bf16(2, 4, 2048, 128), bf16(2, 2, 2048, 128), None, LENGTH),
    "a length for each row": (spec(2, 2, 1000, 64), spec(2, 2, 700, 64), None, LENGTHS),
    "widest heads": (spec(1, 2, 1024, 256), spec(1, 2, 1024, 256), None, None),
    "a mask on the keys": (bf16(2, 2, 1024, 80), bf16(2, 2, 1024, 80), flags(2, 1, 1, 1024), None),
    "a mask": (bf16(1, 2, 1024, 64), bf16(1, 2, 1024, 64), flags(1, 1, 1024, 1024), LENGTH),
}


def both_passes(q, k, mask, lengths):
    def function(q, k, v):
        x = Sequences(q, k, v, mask, lengths, lengths)
        return attend(x, causal=True, scale=None, precision="highest", kernels="auto")

    out, pull_back = jax.vjp(function, q, k, k)
    return out, pull_back(out)


@cache
def lowered(name):
    return program(both_passes, *PROGRAMS[name])


@pytest.fixture(scope="module")
def compiled():
    return compile_for_tpu(
        {(name, chip): replace(lowered(name), chip=chip) for name in PROGRAMS for chip in CHIPS}
    )


@pytest.mark.parametrize("name", PROGRAMS)
def test_lowers_without_the_compiler(name):
    text = jax.export.deserialize(bytearray(lowered(name).serialized)).mlir_module()
    for kernel in ("fwd", "dq", "dkv"):
        assert text.count(f'kernel_name = "splash_mha_{kernel}') == 1


@needs_tpu_compiler
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_compiles(compiled, name, chip):
    assert compiled[name, chip].error is None
    assert "splash_mha_dkv" in compiled[name, chip].text


def test_the_case_lowers_and_gives_its_kernels_operands():
    case = _attention(2, 2048)
    for who, contender in case.contenders.items():
        made = program(contender.function, *case.arrays, EXTENT, chip="v5e")
        assert (b"tpu_custom_call" in made.serialized) == (who != "XLA")
    tables = case.contenders["kernel"].scalars(512)["splash_mha_fwd"]
    assert tables == {0: [0, 0, 0, 0], 1: [1, 0, 0, 0]}


@needs_tpu_compiler
@needs_schedules
def test_it_is_level_with_splash_when_full_and_follows_the_live_lengths():
    case = CASES["8 heads of 8192 x 128"]
    costs = model_cases([case], ["v5e"])

    def seconds(who, share):
        return costs[Entry(case.name, who, "v5e", round(share * case.capacity))].seconds

    assert seconds("kernel", 1) <= 1.1 * seconds("splash", 1)
    assert seconds("kernel", 0.25) <= seconds("XLA", 0.25) / 8
