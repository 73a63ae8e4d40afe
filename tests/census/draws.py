"""Takes the random draws out of a model, since JAX's stream is not eager's."""

import math
import re
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import nn

_RATES = re.compile(r"drop(out|_?path|_prob|_rate|_connect)|layerdrop|pdrop|jitter|noise_scale")
_SWITCHES = ("apply_spec_augment",)


def turn_off(model):
    """Sets each rate of dropout, LayerDrop or jitter to zero, as a user would."""
    for module in model.modules():
        if "Dropout" in type(module).__name__ and hasattr(module, "p"):
            module.p = 0.0
        for owner in (module, getattr(module, "config", None)):
            for name, value in list(getattr(owner, "__dict__", {}).items()):
                if (isinstance(value, float) and _RATES.search(name)) or name in _SWITCHES:
                    setattr(owner, name, type(value)(0))


def _uniform(*size, dtype=None, **options):
    """Distinct numbers in (0, 1), from integer arithmetic that no backend rounds differently."""
    size = options.get("size", size[0] if size and isinstance(size[0], list | tuple) else size)
    places = torch.arange(math.prod(size)).view(size)
    return (((places + 1) * 40503 % 65521 + 0.5) / 65521).to(dtype or torch.float32)


def _normal(*size, **options):
    return (_uniform(*size, **options) * 2 - 1) * math.sqrt(3)


def _integers(*arguments, dtype=torch.int64, **options):
    *bounds, size = (*arguments, *(options[x] for x in ("low", "high", "size") if x in options))
    low, high = (0, *bounds)[-2:]
    return (_uniform(size) * (high - low)).to(dtype) + low


def _like(draw):
    return lambda x, dtype=None, **options: draw(x.shape, dtype=dtype or x.dtype)


def _dropout(x, *arguments, **options):
    return x


_STAND_INS = {
    (torch, "rand"): _uniform,
    (torch, "randn"): _normal,
    (torch, "rand_like"): _like(_uniform),
    (torch, "randn_like"): _like(_normal),
    (torch, "randint"): _integers,
    (torch, "randperm"): lambda n, **options: _uniform(n).argsort(),
    (torch, "bernoulli"): lambda p, **options: (_uniform(p.shape) < p).to(p.dtype),
    (nn.functional, "dropout"): _dropout,
}


@contextmanager
def fixed():
    """Each draw gives a pattern that depends on its shape alone. For draws that have no rate."""
    with ExitStack() as patches:
        for (owner, name), stand_in in _STAND_INS.items():
            patches.enter_context(mock.patch.object(owner, name, stand_in))
        yield
