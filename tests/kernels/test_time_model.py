"""The time model and its tools, and the kernels' exact compiled figures."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

from bench.exact import regressions
from bench.tpu import measure
from bench.tpu.cases import CASES, _experts, _product
from bench.tpu.tables import Entry, model_cases
from refimpl.kernels import batch_norm, matmul
from refimpl.kernels.testing import (
    LIBTPU,
    LIBTPU_VERSION,
    Compiled,
    Program,
    compile_for_tpu,
    model,
    program,
)
from tests.kernels.common import EXTENT, needs_tpu_compiler, spec

X = spec(8192, 128)
X_BYTES = 8192 * 128 * 4
needs_schedules = pytest.mark.skipif(
    LIBTPU.exists() and not any(LIBTPU.parents[1].glob(f"libtpu-{LIBTPU_VERSION}.*")),
    reason="the schedule dumps are undocumented, and differ in other versions of libtpu",
)


def double(x, block=(512, 128)):
    def kernel(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    blocks = pl.BlockSpec(block, lambda i: (i, 0))
    grid = (len(x) // block[0],)
    return pl.pallas_call(kernel, x, grid=grid, in_specs=[blocks], out_specs=blocks)(x)


@pytest.fixture(scope="module")
def compiled():
    narrow = spec(1000, 40, dtype=jnp.bfloat16), spec(40, 10, dtype=jnp.bfloat16)
    programs = {
        "double": program(double, X),
        "too large": program(lambda x: double(x, (8, 2**20)), spec(16, 2**20)),
        "garbage": Program(b"no program"),
        "batch_norm": program(lambda x, rows: batch_norm(x, None, None, rows=rows), X, EXTENT),
        "column-major": program(matmul, *narrow),
    }
    return compile_for_tpu(programs, schedules=True)


@needs_tpu_compiler
@needs_schedules
def test_a_known_kernel_is_counted_exactly(compiled):
    cost = model(compiled["double"], "v5e")
    assert cost.hbm_bytes == 2 * X_BYTES
    assert cost.bundles >= 8192 // 8  # A bundle stores one register.
    assert cost.seconds == pytest.approx(2 * X_BYTES / 820e9)


@needs_tpu_compiler
def test_a_failure_is_reported_and_spares_the_other_programs(compiled):
    assert "vmem" in compiled["too large"].error.lower()
    assert compiled["garbage"].error
    assert compiled["column-major"].error is None


@needs_tpu_compiler
@needs_schedules
def test_batch_norm_reads_the_live_rows_once(compiled):
    def traffic(rows):
        return model(compiled["batch_norm"], "v5e", {"batch_norm": {0: [rows]}}).hbm_bytes

    assert traffic(8192) == pytest.approx(2 * X_BYTES, rel=0.01)
    assert traffic(2048) == pytest.approx(1.25 * X_BYTES, rel=0.01)
    with pytest.raises(ValueError, match="run-time scalar"):
        model(compiled["batch_norm"], "v5e")


@needs_tpu_compiler
@needs_schedules
def test_unaligned_column_major_operands_are_not_copied(compiled):
    cost = model(compiled["column-major"], "v5e", {"matmul": {0: [10, 40, 1000]}})
    assert cost.copied_bytes < 100


@needs_tpu_compiler
@needs_schedules
@pytest.mark.sweep
def test_experts_are_level_with_megablox_when_full_and_follow_the_live_rows():
    case = CASES["8 experts, 32768 x 4096 x 4096"]
    costs = model_cases([case], ["v5e"])

    def seconds(who, share):
        return costs[Entry(case.name, who, "v5e", round(share * case.capacity))].seconds

    assert seconds("kernel", 1) <= 1.1 * seconds("megablox", 1)
    assert seconds("kernel", 0.25) <= seconds("XLA", 0.25) / 3


@pytest.mark.sweep
def test_the_experts_cases_lower_and_give_their_kernels_operands():
    case = _experts(2048, 1024, 1024, groups=4)
    for contender in case.contenders.values():
        made = program(contender.function, *case.arrays, EXTENT, chip="v5e")
        assert (b"tpu_custom_call" in made.serialized) == bool(contender.only)
        assert set(contender.scalars(512)) == set(contender.only)
    count, ends, *_ = case.contenders["megablox"].scalars(512)["gmm"].values()
    assert (count, ends) == ([4], [0, 128, 256, 384, 512])


def test_the_model_can_count_some_ops_alone():
    text = "\nENTRY {\n  %while.1 = f32[8]{0} while(%x)\n  %gmm.1 = f32[8]{0} custom-call(%x)\n}"
    compiled = Compiled(text, schedules={"gmm.1": "  0   : { }\n  0x1   : { }\n"})
    assert model(compiled, "v5e", only=["gmm"]).bundles == 2
    with pytest.raises(ValueError, match="straight-line"):
        model(compiled, "v5e")
    with pytest.raises(ValueError, match="no op's name holds 'clear'"):
        model(compiled, "v5e", only=["gmm", "clear"])


def test_the_former_imports_still_work():
    from bench.tpu import model as in_bench
    from refimpl.kernels import _offline

    assert (_offline.compile_for_tpu, _offline.program) == (compile_for_tpu, program)
    assert in_bench.model is model


def test_only_a_worse_or_missing_figure_is_a_regression():
    assert regressions({"a": 5, "b": 5}, {"a": 5, "b": 4}) == []
    assert regressions({"a": 5}, {"a": 6}) == ["a rose from 5 to 6"]
    assert regressions({"a": 5}, {}) == ["a is not in both sets"]


@pytest.mark.skipif(jax.default_backend() == "tpu", reason="there is a TPU")
def test_measuring_without_a_tpu_says_so(monkeypatch):
    monkeypatch.setattr("sys.argv", ["measure"])
    with pytest.raises(SystemExit, match="no TPU"):
        measure.main()


def test_measuring_covers_each_contender_and_live_extent():
    case = _product("small", 8, 40, 128, live="k")
    entries = {(entry.contender, entry.live) for entry in measure.measure_case(case, "here")}
    assert entries == {(who, live) for who in ("kernel", "XLA") for live in (2, 10, 40)}
