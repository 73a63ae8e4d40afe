import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax
from torch import nn

import refimpl
from refimpl.runtime.channels_last import with_lazy_transposes
from tests.harness import to_jax_args


def random_step(rng, x):
    dim = rng.randrange(x.ndim)
    size, shape = x.shape[dim], list(x.shape)
    window = [min(2, size) if each == dim else 1 for each in range(x.ndim)]
    steps = [
        lambda: x.transpose(rng.sample(range(x.ndim), x.ndim)),
        lambda: x.transpose(rng.sample(range(x.ndim), x.ndim)),
        lambda: jax.nn.relu(x) - np.arange(x.size, dtype=x.dtype).reshape(shape),
        lambda: x - x.max(dim, keepdims=True),
        lambda: x.sum(dim) if x.ndim > 2 else x[None],
        lambda: x.reshape(*shape[:dim], -1, *shape[dim + 2 :]),
        lambda: x.reshape(*shape[:dim], 2 - size % 2, -1, *shape[dim + 1 :]),
        lambda: x.reshape(shape[::-1]),
        lambda: jnp.concatenate([x, -x], dim),
        lambda: lax.slice_in_dim(x, size // 3, size, 2, dim),
        lambda: jnp.pad(x, [(each - 1, 0) for each in window]),
        lambda: lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID"),
        lambda: x.cumsum(dim),
    ]
    return rng.choice(steps)()


def random_chains(seed, x):
    rng, results = random.Random(seed), []
    for _ in range(12):
        y = x.transpose(0, 2, 3, 1)
        for _ in range(5):
            y = random_step(rng, y)
        results.append(y)
    return results


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.sweep) for n in range(1, 20))]
)
def test_replaying_changes_no_value(seed):
    x = np.random.default_rng(seed).integers(-9, 9, (2, 4, 3, 6)).astype(np.float32)
    found, expected = (
        jax.jit(function, static_argnums=0)(seed, x)
        for function in (with_lazy_transposes(random_chains), random_chains)
    )
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def test_images_are_transposed_only_on_the_way_in_and_out():
    layers = [nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2, 1)]
    model = nn.Sequential(
        *layers, nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 1)
    ).eval()
    x = torch.randn(7, 4, 8, 9)
    net = refimpl.to_jax(model, (x,))
    run = with_lazy_transposes(lambda _, x: net.apply(net.params, net.buffers, x)[0])
    text = jax.jit(run, static_argnums=0).lower(None, to_jax_args(x)).as_text()
    # XLA folds the transpose of a broadcast into it.
    broadcasts = re.findall(r"(%\d+) = stablehlo.broadcast_in_dim", text)
    images = re.findall(r"stablehlo.transpose (%\w+),.*\(tensor<7x", text)
    assert len(set(images) - set(broadcasts)) == 2, text
    with torch.no_grad():
        torch.testing.assert_close(refimpl.compile(model)(x), model(x), rtol=1e-4, atol=1e-5)
