"""The rows of the kernel tables: each kernel beside what XLA does with the same arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, make_group_metadata

from refimpl.kernels import attention, batch_norm, grouped_matmul, matmul
from refimpl.kernels._attention import tpu as steered
from refimpl.kernels._attention.reference import Sequences, Settings
from refimpl.kernels._chip import target_chips
from refimpl.kernels._grouped_matmul import blocks as grouped
from refimpl.kernels._matmul.blocks import choose_blocks
from refimpl.kernels._matmul.reference import Live, Product
from refimpl.kernels._matmul.tpu import as_stored

Spec = jax.ShapeDtypeStruct
Scalars = Mapping[str, Mapping[int, Sequence[int]]]
SHARES = (0.05, 0.25, 1.0)


class Contender(NamedTuple):
    function: Callable[..., Any]  # Of the case's arrays, and then the live extent.
    # For a live extent, the integer operands of its kernels: see `model`.
    scalars: Callable[[int], Scalars] = lambda live: {}
    only: tuple[str, ...] = ()  # The kernels to model, if not the whole program.


@dataclass(frozen=True)
class Case:
    table: str
    name: str
    arrays: tuple[Spec, ...]
    contenders: dict[str, Contender]  # "kernel", "XLA", and perhaps more.
    capacity: int = 0  # Of the axis with a live extent, if there is one.
    bf16_flops: int = 0  # When full; 0 where the bfloat16 peak is not the limit.

    @property
    def lives(self) -> list[int]:
        return [round(share * self.capacity) for share in SHARES] if self.capacity else [0]


def _product(
    name: str, m: int, k: int, n: int, dtype: Any = jnp.bfloat16, live: str = "", **options: Any
) -> Case:
    transposes = options.get("transpose_a", False), options.get("transpose_b", False)
    a = Spec((k, m) if transposes[0] else (m, k), dtype)
    b = Spec((n, k) if transposes[1] else (k, n), dtype)
    sizes = {"m": m, "k": k, "n": n}
    out_dtype = np.dtype(np.int32 if dtype == jnp.int8 else dtype)

    def run(a: Any, b: Any, bias: Any, extent: Any, **more: Any) -> jax.Array:
        extents = {live: extent} if live else {}
        bias = bias if "activation" in options else None
        return matmul(a, b, bias=bias, **extents, **options, **more)

    def scalars(extent: int, zero_padding: bool) -> Scalars:
        extents = Live(*(extent if axis == live else None for axis in "mkn"))
        product = Product(
            (), m, k, n, *transposes, "highest", out_dtype, options.get("activation"), zero_padding
        )
        problem, _ = as_stored(a, b, extents, product)
        values = [extent if x in problem.dynamic else getattr(problem.product, x) for x in "mkn"]
        if live == "k" or not zero_padding:  # A dynamic grid's length is the first operand.
            block = getattr(choose_blocks(problem, target_chips()), problem.dynamic)
            return {"matmul": {0: [-(-extent // block)], 1: values}}
        return {"matmul": {0: values}}

    contenders = {
        "kernel": Contender(run, partial(scalars, zero_padding=True)),
        "XLA": Contender(partial(run, kernels="xla")),
    }
    if live == "m":
        contenders["kernel, padding unwritten"] = Contender(
            partial(run, zero_padding=False), partial(scalars, zero_padding=False)
        )
        contenders["ragged_dot"] = Contender(
            lambda a, b, _, rows: jax.lax.ragged_dot(a, b[None], rows[None]), _ragged_scalars
        )
    return Case(
        "live matmul" if live else "matmul",
        name,
        (a, b, Spec((n,), dtype)),
        contenders,
        sizes.get(live, 0),
        2 * m * k * n if dtype == jnp.bfloat16 and not live else 0,
    )


def _ragged_scalars(rows: int) -> Scalars:
    """What ragged_dot's first kernel tells its second: the 128-row tiles of the one group."""
    tiles = [-(-rows // 128)]
    second = {0: tiles, 1: [0, rows], 2: [0] * 64, 3: range(64), 4: tiles}
    return {"metadata": {0: [rows]}, "ragged-dot": second}


def _experts(m: int, k: int, n: int, groups: int) -> Case:
    """The live rows are shared out evenly, so that padded experts need no more than the buffer.

    Megablox lists its tiles with some small XLA ops. They are left out, for us as for it.
    """
    dtype, usual_blocks = np.dtype(jnp.bfloat16), (512, 1024, 1024)

    def sizes(live: Any) -> jax.Array:
        return jnp.diff(live * jnp.arange(groups + 1, dtype=np.int32) // groups)

    def tiles(live: int, height: int) -> Scalars:
        lists, count = make_group_metadata(
            group_sizes=sizes(live),
            m=m,
            tm=height,
            start_group=0,
            num_nonzero_groups=groups,
            visit_empty_groups=False,
        )
        return {"gmm": dict(enumerate([[int(count)], *(x.tolist() for x in lists), [0]]))}

    def scalars(live: int) -> Scalars:
        problem = grouped.GroupedProblem(m, k, n, groups, dtype, is_outer=False, is_exact=False)
        height, _ = grouped.clearing_block(n)
        first = min(live // height, m // height - 1)
        cleared = {"clear": {0: [m // height - first], 1: [first, live]}}
        return {**tiles(live, grouped.choose_blocks(problem, target_chips()).m), **cleared}

    contenders = {
        "kernel": Contender(
            lambda a, b, live: grouped_matmul(a, b, sizes(live), kernels="pallas"),
            scalars,
            only=("gmm", "clear"),
        ),
        "XLA": Contender(lambda a, b, _: (a.reshape(groups, -1, k) @ b).reshape(m, n)),
        "megablox": Contender(
            lambda a, b, live: gmm(a, b, sizes(live), dtype, usual_blocks),
            partial(tiles, height=usual_blocks[0]),
            only=("gmm",),
        ),
    }
    arrays = Spec((m, k), dtype), Spec((groups, k, n), dtype)
    return Case("grouped_matmul", f"{groups} experts, {m} x {k} x {n}", arrays, contenders, m)


def _attention(heads: int, length: int) -> Case:
    """Forward. The other two pad, and the queries come scaled, as splash wants them."""
    x = Spec((1, heads, length, 128), jnp.bfloat16)
    sizes = steered._block_sizes(Sequences(x, x, x, None, None, None))

    def stock() -> Any:
        mask = splash.MultiHeadMask([splash.FullMask((length, length))] * heads)
        return splash.make_splash_mha_single_device(mask, block_sizes=sizes)

    def as_scalars(tables: Any) -> Scalars:
        given = (each for each in tables[:3] if each is not None)
        return {"splash_mha_fwd": {i: each.ravel().tolist() for i, each in enumerate(given)}}

    @jax.jit
    def tables(live: Any) -> Any:
        zeros, lengths = jnp.zeros(x.shape, x.dtype), jnp.full((1, 1, 1, 1), live)
        operands = Sequences(zeros, zeros, zeros, None, lengths, lengths)
        call = steered._Splash(operands, Settings(False, 1.0, "highest", "auto"), False)
        return call.tables(sizes.block_q, sizes.block_kv)

    def padded(q: Any, k: Any, v: Any, _: Any) -> jax.Array:
        scores = jnp.matmul(q, k.mT, preferred_element_type=np.float32)
        return jax.nn.softmax(scores).astype(v.dtype) @ v

    contenders = {
        "kernel": Contender(
            lambda q, k, v, live: attention(q, k, v, queries=live, keys=live, scale=1.0),
            lambda live: as_scalars(tables(live)),
        ),
        "XLA": Contender(padded),
        "splash": Contender(
            lambda q, k, v, _: stock()(q[0], k[0], v[0])[None],
            lambda live: as_scalars(stock().fwd_mask_info),
        ),
    }
    return Case("attention", f"{heads} heads of {length} x 128", (x, x, x), contenders, length)


def _tiny(count: int, side: int) -> Case:
    def run(a: Any, b: Any, _: Any, **options: Any) -> jax.Array:
        return matmul(a, b, **options)

    contenders = {"kernel": Contender(run), "XLA": Contender(partial(run, kernels="xla"))}
    arrays = (Spec((count, side, side), jnp.float32),) * 2
    return Case("matmul", f"float32, {count} of {side} x {side}", arrays, contenders)


def _normalisation(name: str, shape: tuple[int, ...], dtype: Any, axis: int) -> list[Case]:
    others = [other for other in range(len(shape)) if other != axis % len(shape)]

    def plain(x: Any, scale: Any, bias: Any, _: Any) -> Any:
        """As one writes it for a full buffer. Our XLA path also masks, which would flatter us."""
        wide = x.astype(jnp.float32)
        mean, variance = wide.mean(others), wide.var(others)
        gain = scale * jax.lax.rsqrt(variance + 1e-5)
        shift, gain, bias = (jnp.expand_dims(term, others) for term in (mean, gain, bias))
        return ((wide - shift) * gain + bias).astype(x.dtype), mean, variance

    def kernel(x: Any, scale: Any, bias: Any, rows: Any) -> Any:
        return batch_norm(x, scale, bias, rows=rows, axis=axis)

    def step(forward: Callable[..., Any], dy: Any, x: Any, scale: Any, bias: Any, rows: Any) -> Any:
        y, pull_back = jax.vjp(lambda *args: forward(*args, rows)[0], x, scale, bias)
        return y, pull_back(dy)

    def scalars(rows: int) -> Scalars:
        return {"batch_norm": {0: [rows]}}

    x, vector = Spec(shape, dtype), Spec((shape[axis],), jnp.float32)
    name = f"{np.dtype(dtype).name} {name}{list(shape)}"
    forward = {"kernel": Contender(kernel, scalars), "XLA": Contender(plain)}
    both = {who: Contender(partial(step, c.function), c.scalars) for who, c in forward.items()}
    return [
        Case("batch_norm", name, (x, vector, vector), forward, shape[0]),
        Case("batch_norm", f"{name} and backward", (x, x, vector, vector), both, shape[0]),
    ]


CASES = {
    case.name: case
    for case in [
        *(_product(f"{side}^3", side, side, side) for side in (2048, 4096, 8192)),
        _product("4000 x 3000 x 5000", 4000, 3000, 5000),
        _product("4097^3", 4097, 4097, 4097),
        _product("8 x 8192 x 8192", 8, 8192, 8192),
        _product("8192 x 8192 x 64", 8192, 8192, 64),
        _product("8192 x 128 x 8192", 8192, 128, 8192),
        _product("4096^3, a transposed", 4096, 4096, 4096, transpose_a=True),
        _product("4096^3, b transposed", 4096, 4096, 4096, transpose_b=True),
        _product("4096^3, bias and gelu_tanh", 4096, 4096, 4096, activation="gelu_tanh"),
        _product("int8 4096^3", 4096, 4096, 4096, jnp.int8),
        _product("float32 2048^3", 2048, 2048, 2048, jnp.float32),
        _tiny(65536, 3),
        _tiny(8192, 16),
        _product("m of 8192 x 4096 x 4096", 8192, 4096, 4096, live="m"),
        _product("k of 4096 x 8192 x 4096", 4096, 8192, 4096, live="k", transpose_a=True),
        _experts(32768, 4096, 4096, groups=8),
        _experts(65536, 2048, 1536, groups=64),
        _attention(8, 8192),
        *_normalisation("", (65536, 256), jnp.float32, -1),
        *_normalisation("", (65536, 256), jnp.bfloat16, -1),
        *_normalisation("NHWC ", (128, 56, 56, 64), jnp.bfloat16, -1),
        *_normalisation("NCHW ", (32, 256, 56, 56), jnp.bfloat16, 1),
    ]
}
