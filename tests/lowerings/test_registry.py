"""Users' own ops, through the public decorators."""

import jax.numpy as jnp
import pytest
import torch

import refimpl
from tests.harness import assert_matches_eager, scattered

CALLS = [(torch.randn(6, 3) - 5, scattered(live, of=6)) for live in (3, 1, 6)]


def custom_op(name, function):
    op = torch.library.custom_op(
        f"test::{name}", function, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(function)
    return op


def test_one_error_lists_every_missing_op_with_its_line():
    one, other = custom_op("one", torch.sin), custom_op("other", torch.cos)

    def model(x):
        y = one(x)
        return other(y)

    with pytest.raises(refimpl.UnsupportedError) as raised:
        refimpl.compile(model)(torch.ones(2))
    for part in ("test.one", "y = one(x)", "test.other", "return other(y)", "refimpl.lowers"):
        assert part in str(raised.value)


def test_a_lowering_gets_the_padding_that_it_names():
    peak = custom_op("peak", lambda x: x.amax(0))
    refimpl.lowers(peak, padding="lowest")(lambda call, x: x.data.max(0))
    assert_matches_eager(lambda x, keep: peak(x[keep]), *CALLS)


def test_a_lowering_for_static_sizes_refuses_others():
    reverse = custom_op("reverse", lambda x: x.flip(0))
    refimpl.lowers(reverse, padding="refused")(lambda call, x: jnp.flip(x.data, 0))
    assert_matches_eager(lambda x, keep: reverse(x), CALLS[0])
    with pytest.raises(refimpl.UnsupportedError, match="static sizes only"):
        refimpl.to_jax(lambda x, keep: reverse(x[keep]), CALLS[0])


def test_a_transcription_needs_no_lowering():
    centre = custom_op("centre", lambda x: x - x.mean(0))
    refimpl.transcribes(centre)(lambda x: x - x.sum(0) / x.shape[0])
    assert_matches_eager(lambda x, keep: centre(x[keep]), *CALLS)


def test_a_result_of_the_wrong_shape_is_an_error():
    short = custom_op("short", torch.sin)
    refimpl.lowers(short, padding="pointwise")(lambda call, x: x.data[0])
    with pytest.raises(refimpl.UnsupportedError, match="gave the shape"):
        refimpl.to_jax(lambda x, keep: short(x), CALLS[0])


def test_bad_registrations_are_named():
    with pytest.raises(ValueError, match="'none'"):
        refimpl.lowers(torch.ops.aten.sin, padding="none")
    with pytest.raises(TypeError, match="custom_op"):
        refimpl.lowers(torch.sin, padding="pointwise")
