"""Which back end runs each of the three passes. `on_cpu` means one CPU, and not a mesh of them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import jax

from refimpl.kernels._attention import blockwise, cuda, strips, tpu
from refimpl.kernels._attention.blocks import Blocks, block_for_any_device, block_for_cpu
from refimpl.kernels._attention.reference import Sequences, Settings, Softmax
from refimpl.kernels._dispatch import launch

_Result = TypeVar("_Result")


def forward(x: Sequences, settings: Settings, on_cpu: bool) -> tuple[jax.Array, Softmax]:
    in_xla = partial(blockwise.forward, block=_block(x, on_cpu))
    return _launch(strips.forward, cuda.forward, in_xla, settings, x)


def backward(
    x: Sequences,
    saved: tuple[jax.Array, Softmax],
    d_out: jax.Array,
    settings: Settings,
    names: Sequence[str],
    on_cpu: bool,
) -> list[jax.Array]:
    in_xla = partial(blockwise.backward, block=_block(x, on_cpu), of_mask="mask" in names)
    found = _launch(strips.backward, cuda.backward, in_xla, settings, x, *saved, d_out)
    return [found[name] for name in names]


def tangent(
    x: Sequences,
    saved: tuple[jax.Array, Softmax],
    changes: dict[str, jax.Array],
    settings: Settings,
    on_cpu: bool,
) -> jax.Array:
    """No kernel has a forward mode, but XLA's loops do."""

    def function(at: dict[str, jax.Array]) -> jax.Array:
        return blockwise.forward(x._replace(**at), settings, _block(x, on_cpu))[0]

    return jax.jvp(function, ({name: getattr(x, name) for name in changes},), (changes,))[1]


def _block(x: Sequences, on_cpu: bool) -> Blocks:
    return block_for_cpu(x) if on_cpu else block_for_any_device(x)


def _launch(
    splash: Callable[..., _Result],
    cudnn: Callable[..., _Result],
    in_xla: Callable[..., _Result],
    settings: Settings,
    x: Sequences,
    *more: object,
) -> _Result:
    splash, cudnn, in_xla = (partial(f, settings=settings) for f in (splash, cudnn, in_xla))

    def on_tpu(*args: object, interpret: bool) -> _Result:
        suits = tpu.takes(x) and (settings.kernels == "pallas" or tpu.pays(x))
        return splash(*args, interpret=interpret) if suits else in_xla(*args)

    on_cuda = cudnn if cuda.takes(x, settings) else None
    return launch(on_tpu, in_xla, settings.kernels, x, *more, cuda=on_cuda)
