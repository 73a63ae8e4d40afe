"""Ordinary programs over selected rows. Most end in a loss."""

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from torch import nn

import refimpl


class Selected(nn.Module):
    """`shapes` are those of the inputs, from each of which a mask of its own selects."""

    shapes = ()

    def inputs(self, share):
        tensors = [torch.randn(shape) for shape in self.shapes]
        return tensors, [torch.randperm(len(x)) < round(share * len(x)) for x in tensors]

    def forward(self, *inputs_and_masks):
        count = len(self.shapes)
        inputs, masks = inputs_and_masks[:count], inputs_and_masks[count:]
        return self.work(*(x[keep] for x, keep in zip(inputs, masks, strict=True)))


def _mlp(width, hidden):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


class NearestPoint(Selected):
    shapes = (8192, 16), (8192, 16)

    def work(self, a, b):
        return torch.cdist(a, b).min(1).values.mean()


class BoxOverlaps(Selected):
    shapes = (8192, 4), (8192, 4)

    def work(self, a, b):
        (low, side), (other_low, other_side) = ((x[:, :2], x[:, 2:].exp()) for x in (a, b))
        high = torch.minimum((low + side)[:, None], other_low + other_side)
        shared = (high - torch.maximum(low[:, None], other_low)).clamp(min=0)
        shared = shared[..., 0] * shared[..., 1]
        areas = (side[:, 0] * side[:, 1])[:, None] + other_side[:, 0] * other_side[:, 1]
        return (shared / (areas - shared)).amax(1).mean()


class ConvNet(Selected):
    shapes = ((512, 3, 32, 32),)

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
        )

    def work(self, images):
        return self.layers(images).square().mean()


class SortedTotals(Selected):
    shapes = ((400_000, 4),)

    def work(self, rows):
        return rows[rows[:, 0].argsort()].cumsum(0).square().mean()


class PooledMlp(Selected):
    shapes = ((8192, 256),)

    def __init__(self):
        super().__init__()
        self.mlp = _mlp(256, 1024)

    def work(self, rows):
        return self.mlp(rows).amax(0).sum()


class SegmentMaxima(PooledMlp):
    def work(self, rows):
        segment = (rows[:, :1].detach() * 1000).long().remainder(64).expand_as(rows)
        peaks = rows.new_zeros(64, 256).scatter_reduce(0, segment, self.mlp(rows), "amax")
        return peaks.sum()


class GridSample(Selected):
    shapes = ((200_000, 2),)

    def __init__(self):
        super().__init__()
        self.image = nn.Parameter(torch.randn(1, 16, 64, 64))

    def work(self, points):
        return F.grid_sample(self.image, points[None, None], align_corners=False).square().mean()


class Refinement(PooledMlp):
    """`y[i] = mlp(x[i])`, where the integers `i` might repeat."""

    def forward(self, x, keep):
        chosen, y = torch.arange(len(x)).flip(0)[keep], x.clone()
        y[chosen] = self.mlp(x[chosen])
        return y


class NormalisedRows(Selected):
    shapes = ((8192, 1024),)

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(1024)

    def work(self, rows):
        return self.norm(rows)


@torch.library.custom_op("bench::sine_features", mutates_args=())
def sine_features(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return (x @ w).sin()


def _sine_features_backward(context, cotangent):
    x, w = context.saved_tensors
    slope = cotangent * (x @ w).cos()
    return slope @ w.T, x.T @ slope


sine_features.register_fake(lambda x, w: x.new_empty(x.shape[0], w.shape[1]))
sine_features.register_autograd(
    _sine_features_backward,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@refimpl.lowers(
    sine_features, padding="zero", dims="n_, __ -> n_", work=lambda op: op.x.numel() * op.w.shape[1]
)
def _(call, x, w):
    return jnp.sin(x.data @ w.data)


class OwnLowering(Selected):
    shapes = ((8192, 512),)

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(512, 1024) / 32)

    def work(self, rows):
        return sine_features(rows, self.weight).square().mean()


WORKLOADS = {
    "cdist and a minimum": NearestPoint,
    "pairwise box overlaps": BoxOverlaps,
    "conv net with a linear head": ConvNet,
    "argsort, gather and cumsum": SortedTotals,
    "MLP and amax": PooledMlp,
    'MLP and scatter_reduce("amax")': SegmentMaxima,
    "grid_sample": GridSample,
    "write by integer indices": Refinement,
    "norm whose rows are returned": NormalisedRows,
    "a user's lowering": OwnLowering,
}
