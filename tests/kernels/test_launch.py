"""`launch` gives each platform its back end. Each stand-in here is told by its op."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

from refimpl.kernels._dispatch import launch
from tests.kernels.common import spec

OPS = {"sine": "kernel", "cosine": "interpreted", "tanh": "cuda", "exponential": "reference"}


def kernel(x, interpret):
    return jnp.cos(x) if interpret else jnp.sin(x)


def back_ends(function, *platforms):
    text = jax.jit(function).trace(spec(4)).lower(lowering_platforms=platforms).as_text()
    return {name for op, name in OPS.items() if f"stablehlo.{op} " in text}


@pytest.mark.parametrize(
    ("kernels", "expected"),
    [
        ("auto", ["kernel", "cuda", "reference"]),
        ("pallas", ["kernel", "interpreted", "interpreted"]),
        ("xla", ["reference"] * 3),
    ],
)
def test_each_platform_gets_its_back_end(kernels, expected):
    function = partial(launch, kernel, jnp.exp, kernels, cuda=jnp.tanh)
    for platform, name in zip(("tpu", "cuda", "cpu"), expected, strict=True):
        assert back_ends(function, platform) == {name}
        assert back_ends(jax.vmap(function), platform) == {name}
    assert back_ends(function, "tpu", "cuda", "cpu") == set(expected)


def test_an_exported_program_has_no_cuda_back_end():
    function = jax.jit(partial(launch, kernel, jnp.exp, "auto", cuda=jnp.tanh))
    text = jax.export.export(function, platforms=["tpu", "cuda"])(spec(4)).mlir_module()
    assert {name for op, name in OPS.items() if f"stablehlo.{op} " in text} == {
        "kernel",
        "reference",
    }


def test_auto_traces_a_back_end_only_for_its_platform():
    def absent(x, interpret=False):
        raise AssertionError("traced")

    assert back_ends(partial(launch, absent, jnp.exp, "auto", cuda=absent), "cpu") == {"reference"}
    assert back_ends(partial(launch, absent, jnp.exp, "auto"), "cuda") == {"reference"}


def test_the_gradients_rules_are_for_the_back_ends_alone():
    rules = lambda kernels, x: (x, x), lambda kernels, x, g: (g * jnp.cos(x),)
    function = partial(launch, kernel, jnp.exp, "auto", cuda=jnp.tanh, gradient=rules)
    gradient = jax.grad(lambda x: function(x).sum())
    assert back_ends(gradient, "tpu") == back_ends(gradient, "cuda") == {"interpreted"}
    assert back_ends(gradient, "cpu") == {"reference"}
