"""What a lowering may ask of the runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, NoReturn, Protocol

import jax
import jax.numpy as jnp

from refimpl.lowerings.precision import FULL_PRECISION, Flags, precision_on
from refimpl.padded import Extent, Value

# What a lowering returns: a buffer or a number, a `Padded` if it makes a size, or several of them.
Result = Value | None | Sequence["Result"]


@dataclass(frozen=True)
class Options:
    """`kernels` is the user's choice, and `flags` is what `current_precision()` gave."""

    kernels: Literal["auto", "pallas", "xla"] = "auto"
    flags: Flags = FULL_PRECISION

    @property
    def precision(self) -> str:
        """Of a float32 matrix product, by the names of `torch.set_float32_matmul_precision`."""
        return precision_on("tpu", "matmul", self.flags)


class Layout(NamedTuple):
    """A result's dtype, the shape of its buffer, and its live extents."""

    dtype: jnp.dtype
    shape: tuple[int, ...]
    sizes: tuple[Extent, ...]


class Call(Protocol):
    """One use of an op. `dtype`, `shape` and `sizes` describe its first result.

    A lowering returns buffers, which the runtime casts to the result's dtype and cuts or extends
    to its shape. An op that makes a new size has no `shape` or `sizes` yet: it asks for a
    `capacity` and returns a `Padded`.
    """

    @property
    def options(self) -> Options: ...

    @property
    def dtype(self) -> jnp.dtype: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def sizes(self) -> tuple[Extent, ...]: ...

    def result(self, index: int) -> Layout:
        """The layout of one of several results."""

    def is_part_of(self, *functions: str) -> bool:
        """Whether the user's line called one of these, and its transcription used this op."""

    def indexes_by_mask(self) -> bool:
        """Whether the graph has a mask among this op's indices, so that none of them repeats."""

    def indexes_in_range(self) -> bool:
        """Whether planning has shown that this op's indices need no check."""

    def is_expanded(self, argument: str, dim: int) -> bool:
        """Whether the graph shows that a tensor argument only repeats itself along `dim`."""

    def is_transposed(self, argument: str) -> bool:
        """Whether eager stores a tensor argument's matrices by columns, as it does `weight.mT`."""

    def summed(
        self, steps: Sequence[Callable[[jax.Array], jax.Array]], counts: jax.Array, onto: jax.Array
    ) -> jax.Array:
        """`onto + step(0) + ... + step(count - 1)` for each step and its run-time count."""

    def widened_from(self) -> jnp.dtype | None:
        """The half dtype from which this op's own transcription has just widened its operands."""

    def storage(self) -> tuple[list[Extent], Extent]:
        """The first operand's strides and storage offset in eager's memory."""

    def capacity(self, size: Extent, at_most: int | None) -> int:
        """The capacity of a size that this op makes: `at_most`, or a bound with its check."""

    def check(self, ok: jax.Array | bool, message: str, *observed: Extent) -> None:
        """Fails the call, as eager would, unless `ok`. `message` formats two integers at most."""

    def refuse(self, reason: str, way_out: str = "") -> NoReturn:
        """Raises an UnsupportedError at the user's line."""

    def key(self) -> jax.Array:
        """A PRNG key that no other call gets."""
