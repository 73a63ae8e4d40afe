"""Each kernel beside its XLA reference: timed on this machine, and modelled for TPUs."""

import itertools
import os
from functools import partial

import jax
import numpy as np

from bench.tpu.cases import CASES, SHARES
from bench.tpu.tables import Entry, model_cases
from refimpl.kernels import batch_norm, matmul
from refimpl.kernels.testing import CHIPS, NO_COMPILER, RATES, skips_compiling

QUICK = os.environ.get("REFIMPL_BENCH_QUICK") == "1"
ROWS, WIDTH = (256, 128) if QUICK else (2048, 512)
MODELLED_CHIPS = CHIPS[:1] if QUICK else CHIPS


class _Timed:
    """Off a TPU "pallas" is interpreted: its time shows regressions, and nothing about TPUs."""

    params = (["pallas", "xla"], ["forward", "gradient"])
    param_names = ("kernels", "direction")

    def setup(self, kernels, direction):
        generator = np.random.default_rng(0)
        x, weight = (generator.standard_normal((n, WIDTH), np.float32) for n in (ROWS, WIDTH))
        self.args = jax.device_put((x, weight / WIDTH**0.5, ROWS // 4))

        def build(kernels):
            forward = partial(self.forward, kernels=kernels)
            gradient = jax.grad(lambda *args: jax.numpy.sin(forward(*args)).sum())
            return jax.jit(forward if direction == "forward" else gradient)

        self.function = build(kernels)
        np.testing.assert_allclose(self.function(*self.args), build("xla")(*self.args), atol=1e-3)

    def time_quarter_live(self, kernels, direction):
        self.function(*self.args).block_until_ready()


class Matmul(_Timed):
    def forward(self, x, weight, rows, kernels):
        return matmul(x, weight, m=rows, kernels=kernels)


class BatchNorm(_Timed):
    def forward(self, x, weight, rows, kernels):
        return batch_norm(x, weight[0], weight[1], rows=rows, kernels=kernels)[0]


def _names(table):
    names = [name for name, case in CASES.items() if case.table == table]
    return names[:1] if QUICK else names


def _over(**axes):
    """Gives an asv benchmark its parameters."""

    def decorate(benchmark):
        benchmark.param_names, benchmark.params = list(axes), [*map(list, axes.values())]
        return benchmark

    return decorate


class Modelled:
    """Ratios from compiled schedules, for both contenders in one run. Nothing runs on a TPU."""

    unit = "ratio"
    timeout = 3600

    def setup(self, costs, *params):
        if not costs:
            raise NotImplementedError(NO_COMPILER)  # asv's way to skip, which setup_cache lacks.

    def setup_cache(self):
        if skips_compiling():
            return {}
        tables = ("matmul", "live matmul", "grouped_matmul", "attention", "batch_norm")
        names = itertools.chain.from_iterable(map(_names, tables))
        return model_cases([CASES[name] for name in names], MODELLED_CHIPS)

    @_over(case=_names("matmul"), chip=MODELLED_CHIPS)
    def track_matmul_time_over_xla(self, costs, case, chip):
        return _ratio(costs, "seconds", case, chip, 1.0)

    @_over(case=[name for name in _names("matmul") if CASES[name].bf16_flops], chip=MODELLED_CHIPS)
    def track_matmul_time_over_mxu_limit(self, costs, case, chip):
        limit = CASES[case].bf16_flops / RATES[chip].bf16_flops
        return costs[Entry(case, "kernel", chip, 0)].seconds / limit

    @_over(case=_names("live matmul"), chip=MODELLED_CHIPS, share=SHARES)
    def track_live_matmul_time_over_padded_xla(self, costs, case, chip, share):
        return _ratio(costs, "seconds", case, chip, share)

    @_over(chip=MODELLED_CHIPS, share=SHARES, kernel=["kernel", "kernel, padding unwritten"])
    def track_live_matmul_time_over_ragged_dot(self, costs, chip, share, kernel):
        return _ratio(costs, "seconds", _names("live matmul")[0], chip, share, kernel, "ragged_dot")

    @_over(case=_names("grouped_matmul"), chip=MODELLED_CHIPS, share=SHARES)
    def track_grouped_matmul_time_over_padded_experts(self, costs, case, chip, share):
        return _ratio(costs, "seconds", case, chip, share)

    @_over(case=_names("grouped_matmul"), chip=MODELLED_CHIPS, share=SHARES)
    def track_grouped_matmul_time_over_megablox(self, costs, case, chip, share):
        return _ratio(costs, "seconds", case, chip, share, theirs="megablox")

    @_over(case=_names("attention"), chip=MODELLED_CHIPS, share=SHARES, theirs=["XLA", "splash"])
    def track_attention_time_over_padded(self, costs, case, chip, share, theirs):
        return _ratio(costs, "seconds", case, chip, share, theirs=theirs)

    @_over(case=_names("batch_norm"), chip=MODELLED_CHIPS, share=SHARES)
    def track_batch_norm_time_over_xla(self, costs, case, chip, share):
        return _ratio(costs, "seconds", case, chip, share)

    @_over(case=_names("batch_norm"), chip=MODELLED_CHIPS, share=SHARES)
    def track_batch_norm_traffic_over_xla(self, costs, case, chip, share):
        return _ratio(costs, "hbm_bytes", case, chip, share)


def _ratio(costs, figure, case, chip, share, ours="kernel", theirs="XLA"):
    live = round(share * CASES[case].capacity)
    ours, theirs = (getattr(costs[Entry(case, who, chip, live)], figure) for who in (ours, theirs))
    return ours / theirs
