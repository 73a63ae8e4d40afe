"""What a platform can't run is refused when it is lowered for that platform, and nowhere else."""

import jax
import pytest
import torch
from jax._src.interpreters import mlir

import refimpl
from refimpl.runtime.platforms import NO_RULE
from tests.harness import assert_trains_like_eager, to_jax_args
from tests.lowered_text import lowered_texts


def eigenvalues(x):
    return torch.linalg.eig(x).eigenvalues.abs().sum()


def eigenvalues_in_a_branch(x):
    return torch.cond(x.sum() > 0, eigenvalues, lambda x: x.sum(), (x,))


def spectrum(x):
    return torch.fft.fft(x.double()).abs()


def determinant(x):
    return torch.linalg.det(x.double())


def integer_product(x):
    return (x * 9).long() @ (x * 9).long()


def integer_convolution(x):
    return torch.conv1d((x[None] * 9).int(), (x[:1, :, None].repeat(1, 1, 2) * 9).int())


@pytest.mark.parametrize(
    ("function", "platform", "cause", "line"),
    [
        (eigenvalues, "tpu", "eig.* on a TPU: JAX has no eig", "torch.linalg.eig"),
        (spectrum, "tpu", "on a TPU: XLA has no complex128", "torch.fft.fft"),
        *(
            pytest.param(*case, marks=pytest.mark.sweep)
            for case in [
                (determinant, "tpu", "det.* XLA has no float64 lu", "torch.linalg.det"),
                (integer_product, "tpu", "matmul.* XLA has no int64", r"\(x \* 9\)"),
                (integer_convolution, "cuda", "conv1d.* a CUDA GPU", "torch.conv1d"),
            ]
        ),
    ],
)
def test_compile_refuses_at_the_users_line(function, platform, cause, line):
    x = torch.randn(4, 4)
    where = rf"{cause}.*\n  test_platforms.py:\d+  return {line}"
    with pytest.raises(refimpl.UnsupportedError, match=where):
        lowered_texts(function, x, platforms=[platform])
    assert lowered_texts(function, x, platforms=["cuda" if platform == "tpu" else "tpu"])
    assert_trains_like_eager(function, (x,))


@pytest.mark.parametrize("function", [eigenvalues, eigenvalues_in_a_branch])
@pytest.mark.parametrize("platforms", [["tpu"], ["cpu", "tpu"]])
def test_an_export_is_refused_under_transformations_too(function, platforms):
    x = torch.randn(3, 3)
    net = refimpl.to_jax(function, (x,))
    gradients = jax.jit(jax.vmap(jax.grad(lambda x: net.apply({}, {}, x)[0])))
    with pytest.raises(refimpl.UnsupportedError, match=r"test_platforms.py:\d+  .*linalg.eig"):
        jax.export.export(gradients, platforms=platforms)(to_jax_args(x[None]))


def test_a_result_that_nothing_reads_is_not_refused():
    def function(x):
        spectrum(x)
        return x + 1

    (text,) = lowered_texts(function, torch.ones(3))["tpu"]
    assert "complex" not in text


@pytest.mark.parametrize("platform", NO_RULE)
def test_the_table_lists_what_jax_has_no_rule_for(platform):
    rules = mlir._platform_specific_lowerings
    missing = rules["cpu"].keys() - rules[platform].keys() - mlir._lowerings.keys()
    assert {primitive.name for primitive in missing} == set(NO_RULE[platform])
