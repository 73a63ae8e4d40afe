"""The StableHLO of what `compile` builds, lowered for a platform that needn't be here."""

import re
from collections import Counter
from typing import NamedTuple
from unittest import mock

import jax
import torch

import refimpl
from refimpl.frontends.compiled import executable
from tests.harness import weighted_sum

PLATFORMS = ("tpu", "cuda")


def jitted_calls(model, *args, options=None, **kwargs):
    """Runs a forward and a backward pass, and gives each one's jitted function and its arguments.

    This is the one place where these tests know how `compile` is built.
    """
    calls = {}

    def spy(name, jitted):
        def call(*operands):
            calls[name] = jitted, operands
            return jitted(*operands)

        call.jitted = jitted
        return call

    def jit(self, original=executable.Executable._jit):
        original(self)
        self.forward = spy("forward", self.forward)
        self._backward_passes = [
            spy("backward", getattr(each, "jitted", each)) for each in self._backward_passes
        ]

    with (
        mock.patch.object(executable.Executable, "_jit", jit),
        # It keeps the CPU's branch of each choice by platform.
        mock.patch.object(executable, "has_images_on_cpu", lambda module: False),
    ):
        loss = weighted_sum(refimpl.compile(model, **options or {})(*args, **kwargs))
        if torch.is_tensor(loss):
            loss.backward()
    return list(calls.values())


def lowered_texts(model, *args, platforms=PLATFORMS, **kwargs):
    """For each platform, the forward program's text, and then any backward one's."""
    with jax.enable_x64(True):
        traced = [
            jitted.trace(*operands) for jitted, operands in jitted_calls(model, *args, **kwargs)
        ]
        return {
            platform: [each.lower(lowering_platforms=(platform,)).as_text() for each in traced]
            for platform in platforms
        }


class Product(NamedTuple):
    op: str
    operands: tuple[str, str]
    result: str
    precision: str


_TYPE = r"tensor<(?:\d+x)*(\w+)>"
_PRODUCT = re.compile(
    rf"stablehlo\.(dot_general|convolution)(.*): \({_TYPE}, {_TYPE}\) -> {_TYPE}",
)
_WIDE = re.compile(r"tensor<((?:\d+x)*)(?:i64|ui64|f64)>")


def products(text):
    return [
        Product(op, (a, b), result, next(iter(re.findall("HIGHEST|HIGH", settings)), "DEFAULT"))
        for op, settings, a, b, result in _PRODUCT.findall(text)
    ]


def wide_ops(text):
    """Counts the ops on 64-bit values, by name and by the most elements that such a value has."""
    found = Counter()
    for line in text.splitlines():
        op = re.search(r"= \"?(?:stablehlo|chlo)\.(\w+)", line)
        # Attributes, such as a window's padding, are 64-bit in any program.
        shapes = _WIDE.findall(re.sub(r"<?\{.*\}>?", "", line))
        if op and shapes:
            found[op[1], max(torch.Size(map(int, x.split("x")[:-1])).numel() for x in shapes)] += 1
    return found
