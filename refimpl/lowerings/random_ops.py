"""Random ops, from the call's key. They follow eager's distributions, not its stream.

The ops that aren't here, such as `normal` and `multinomial`, are transcribed into these.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from refimpl.lowerings.call import Call
from refimpl.lowerings.dtypes import cast, computation_dtype, is_inexact
from refimpl.lowerings.facts import ELEMENTWISE, PASS
from refimpl.lowerings.registry import lowers
from refimpl.padded import Extent, Padded, Value, broadcast, filled, is_static

aten = torch.ops.aten

_DRAWS: dict[str, Any] = {"dims": ELEMENTWISE, "work": 8 * PASS}


def _key(call: Call, generator: torch.Generator | None = None, **placement: object) -> jax.Array:
    if generator is not None:
        call.refuse("a torch.Generator's state can't be followed, so leave generator= out")
    return call.key()


def _index_dtype() -> jnp.dtype:
    return jax.dtypes.canonicalize_dtype(int)


def _parameter(call: Call, value: Value, padding: float) -> jax.Array:
    """One value for each draw, in at least float32. It gets no gradient."""
    dtype = jnp.promote_types(computation_dtype(call.dtype), jnp.float32)
    if not isinstance(value, Padded):
        return cast(value, dtype)
    spread = filled(broadcast(value, call.shape, call.sizes), padding)
    return lax.stop_gradient(spread.data).astype(dtype)


@lowers(aten.rand.default, aten.rand.generator, padding="carried", **_DRAWS)
def rand(call: Call, size: Sequence[Extent], **options: Any) -> jax.Array:
    if jnp.issubdtype(call.dtype, jnp.complexfloating):
        parts = jax.random.uniform(
            _key(call, **options), (2, *call.shape), jnp.finfo(call.dtype).dtype
        )
        return lax.complex(*parts)
    return jax.random.uniform(_key(call, **options), call.shape, call.dtype)


@lowers(aten.randn.default, aten.randn.generator, padding="carried", **_DRAWS)
def randn(call: Call, size: Any, **options: Any) -> jax.Array:
    # Drawn in half precision, the values would be few and the tails short.
    return jax.random.normal(_key(call, **options), call.shape, computation_dtype(call.dtype))


@lowers(aten.normal.float_float, padding="carried", **_DRAWS)
def normal(
    call: Call, mean: Value, std: Any, size: Sequence[Extent] | None, **options: object
) -> jax.Array:
    call.check(std >= 0, "the standard deviation is negative")
    return mean + std * randn(call, size, **options)


def _integers(call: Call, low: Extent, high: Extent, **options: Any) -> jax.Array:
    dtype = _index_dtype()
    call.check(low < high, "there is no integer from {0} up to {1}", low, high)
    key = _key(call, **options)
    if is_static(low) and is_static(high) and -(2**31) <= low < high < 2**31:
        # The clip changes nothing, but shows the range.
        return jax.random.randint(key, call.shape, low, high, jnp.int32).clip(low, high - 1)
    if is_static(high) and high == jnp.iinfo(dtype).max + 1:
        # The limit itself doesn't fit the dtype, so the range is moved down by one.
        return jax.random.randint(key, call.shape, low - 1, high - 1, dtype) + 1
    return jax.random.randint(key, call.shape, cast(low, dtype), cast(high, dtype), dtype)


@lowers(aten.randint.default, aten.randint.generator, padding="carried", **_DRAWS)
def randint(call: Call, high: Extent, size: Sequence[Extent], **options: object) -> jax.Array:
    return _integers(call, 0, high, **options)


@lowers(aten.randint.low, aten.randint.low_generator, padding="carried", **_DRAWS)
def randint_between(
    call: Call, low: Extent, high: Extent, size: Sequence[Extent], **options: object
) -> jax.Array:
    assert low is not None
    return _integers(call, low, high, **options)


@lowers(aten.random, padding="carried", **_DRAWS)
def random(call: Call, x: Padded, *limits: Extent | None, **options: object) -> jax.Array:
    """With no upper limit, it draws from all the integers that the dtype holds exactly."""
    low, high = (0, 0, *limits)[-2:] if limits else (0, None)
    if high is None and is_inexact(call.dtype):
        high = 2 ** (jnp.finfo(call.dtype).nmant + 1) + 1
    elif high is None:
        high = 2 if call.dtype == jnp.bool_ else jnp.iinfo(call.dtype).max + 1
    assert low is not None
    return _integers(call, low, high, **options)


@lowers(aten.randperm.default, aten.randperm.generator, padding="carried")
def randperm(call: Call, n: Extent, **options: Any) -> jax.Array:
    shuffled = jax.random.permutation(_key(call, **options), call.shape[0])
    # The live indices are in a random order among themselves too. A stable sort brings them first.
    return shuffled if is_static(n) else lax.sort((shuffled >= n, shuffled))[1]


@lowers(aten.bernoulli.default, padding="carried", **_DRAWS)
def bernoulli(call: Call, p: Value, **options: Any) -> jax.Array:
    p = _parameter(call, p, padding=0)
    call.check(jnp.all((p >= 0) & (p <= 1)), "a probability is outside [0, 1]")
    return jax.random.bernoulli(_key(call, **options), p, call.shape)


@lowers(aten.bernoulli.p, aten.bernoulli.Tensor, padding="carried", **_DRAWS)
def bernoulli_like(call: Call, x: Padded, p: Value = 0.5, **options: object) -> jax.Array:
    return bernoulli(call, p, **options)


@lowers(aten.native_dropout.default, padding="carried", **_DRAWS)
def dropout(call: Call, x: Padded, p: Any, train: bool | None) -> tuple[jax.Array, jax.Array]:
    if train is False:
        return x.data, jnp.ones(x.shape, bool)
    dtype = computation_dtype(x.dtype)
    share = cast(1 - p, jnp.float32)
    kept = jax.random.bernoulli(call.key(), share, x.shape)
    # A product, not a selection: in eager a dropped NaN is still NaN.
    return x.data.astype(dtype) * jnp.where(kept, 1 / cast(1 - p, dtype), 0), kept


@lowers(aten.poisson.default, padding="carried", **_DRAWS)
def poisson(call: Call, rate: Padded, generator: torch.Generator | None = None) -> jax.Array:
    rates = _parameter(call, rate, padding=0)
    call.check(jnp.all(rates >= 0), "a rate is negative")
    return jax.random.poisson(_key(call, generator), jnp.where(rates >= 0, rates, 0))


@lowers(aten.binomial.default, padding="carried", **_DRAWS)
def binomial(
    call: Call, count: Padded, p: Padded, generator: torch.Generator | None = None
) -> jax.Array:
    counts, chances = (_parameter(call, each, padding=0) for each in (count, p))
    return jax.random.binomial(
        _key(call, generator), jnp.maximum(counts, 0), chances.clip(0, 1), dtype=counts.dtype
    )


@lowers(aten._standard_gamma.default, padding="one", **_DRAWS)
def gamma(call: Call, shape: Padded, generator: torch.Generator | None = None) -> jax.Array:
    """Like eager's, the draw is differentiable in its shape, and is never zero."""
    dtype = computation_dtype(call.dtype)
    draws = jax.random.gamma(_key(call, generator), shape.data.astype(dtype), dtype=dtype)
    return jnp.maximum(draws, jnp.finfo(call.dtype).tiny)


@lowers(aten._sample_dirichlet.default, padding="carried")
def dirichlet(
    call: Call, concentration: Padded, generator: torch.Generator | None = None
) -> jax.Array:
    shapes = _parameter(call, concentration, padding=1)
    logs = jax.random.loggamma(_key(call, generator), shapes, dtype=shapes.dtype)
    shares = jax.nn.softmax(filled(Padded(logs, call.sizes), -jnp.inf).data)
    limits = jnp.finfo(call.dtype)
    return shares.clip(limits.tiny, 1 - limits.epsneg)
