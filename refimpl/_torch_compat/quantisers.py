"""The parts of `torch.ao.quantization` that a trace restates."""

import sys
from typing import Any

import torch
from torch import nn

learnable_fake_quantisers: tuple[Any, Any] = (
    torch._fake_quantize_learnable_per_tensor_affine,
    torch._fake_quantize_learnable_per_channel_affine,
)

# The module under `torch.ao.quantization`, the class in it if any, and the function.
_FUNCTIONS = {
    "fake_quantize": ("fake_quantize", "FakeQuantize", "forward"),
    "fused": ("fake_quantize", "FusedMovingAvgObsFakeQuantize", "forward"),
    "learnable": ("_learnable_fake_quantize", "_LearnableFakeQuantize", "forward"),
    "min_max": ("observer", "MinMaxObserver", "forward"),
    "moving": ("observer", "MovingAverageMinMaxObserver", "forward"),
    "channel_min_max": ("observer", "PerChannelMinMaxObserver", "forward"),
    "channel_moving": ("observer", "MovingAveragePerChannelMinMaxObserver", "forward"),
    "fixed": ("observer", "FixedQParamsObserver", "forward"),
    "histogram": ("observer", "HistogramObserver", "forward"),
    "parameters": ("observer", "UniformQuantizationObserverBase", "_calculate_qparams"),
    "is_valid": ("observer", None, "check_min_max_valid"),
}


def quantiser_places() -> dict[str, tuple[object, str]]:
    """Those of the modules that are loaded. No model can use the others, which may be gone."""
    return {
        key: (getattr(module, owner) if owner else module, function)
        for key, (name, owner, function) in _FUNCTIONS.items()
        if (module := sys.modules.get(f"torch.ao.quantization.{name}"))
    }


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
