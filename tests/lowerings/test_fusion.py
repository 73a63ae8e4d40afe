import re

import jax
import torch

import refimpl
from tests.harness import assert_trains_like_eager, to_jax_args


def test_a_maximum_finds_its_element_however_xla_fuses_it():
    def model(a, b, c):
        return (a[:, None] * b + c).tanh().mul(3).add(b).amax(1)

    assert_trains_like_eager(model, tuple(torch.randn(3, 200)))


def test_a_table_of_rotations_is_computed_once():
    def rotate(q, k, angles):
        return q * angles.cos(), k * angles.cos()

    args = torch.randn(4, 16, 8), torch.randn(2, 16, 8), torch.randn(16, 8)
    net = refimpl.to_jax(rotate, args)
    compiled = jax.jit(net.apply).lower({}, {}, *to_jax_args(args)).compile()
    assert len(re.findall(r" cosine\(", compiled.as_text())) == 1
    assert_trains_like_eager(rotate, args)
