"""Gives a new model weights under which every layer shows in the result.

As initialised, a router ties all its experts, a gate or a layer scale shuts its branch, a bias adds
nothing, and attention is so flat that a wrong position would pass.
"""

import torch
from torch import nn


@torch.no_grad()
def enliven(model):
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if weight.is_floating_point() and weight.numel():
                weight.copy_(_livelier(weight.nan_to_num(0, 0, 0), _usual_size(module, weight)))


def _usual_size(module, weight):
    """The spread that keeps the size of what passes through."""
    if isinstance(module, nn.Embedding) or weight.squeeze().dim() < 2:
        return 0.3
    # The axes of a stack of experts come in either order.
    fan_in = weight[0].numel() if hasattr(module, "kernel_size") else max(weight.shape[-2:])
    return fan_in**-0.5


def _livelier(weight, size):
    noise = torch.randn_like(weight)
    if weight.square().mean().sqrt() < size / 2:
        return noise * size
    return weight * (1 + noise / 10) if weight.min() == weight.max() else weight


@torch.no_grad()
def nudge(model):
    """Moves each weight by about its last bit, to show how much of a result is rounding."""
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.mul_(1 + torch.randn_like(weight) * torch.finfo(weight.dtype).eps)
