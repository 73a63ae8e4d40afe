"""Trains a small DETR beside eager: `python examples/train_detr.py`.

Given `labels`, DETR pairs its predictions with them by SciPy's matcher, which no graph can hold.
So the compiled model is called without them, and its own loss function runs on the outputs, in
eager. The gradient flows back into the compiled call, which never sees how many boxes there are.
"""

import copy

import torch
from torch import nn
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

import refimpl

SIDE, COLOURS = 32, 3


def small_detr():
    backbone = ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = DetrConfig(
        backbone_config=backbone,
        d_model=32,
        num_queries=6,
        num_labels=COLOURS,
        init_std=0.1,
        # Dropout works too, but its random numbers wouldn't be eager's.
        dropout=0.0,
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
    )
    return DetrForObjectDetection(config).train()


def picture():
    """Up to three squares on noise. A square's class is its colour."""
    count = int(torch.randint(4, ()))
    corners, colours = torch.randint(SIDE - 8, (count, 2)), torch.randint(COLOURS, (count,))
    pixels = torch.randn(COLOURS, SIDE, SIDE) / 10
    for (x, y), colour in zip(corners, colours, strict=True):
        pixels[colour, y : y + 8, x : x + 8] = 1
    boxes = torch.cat([corners + 4, torch.full_like(corners, 8)], 1) / SIDE
    return pixels, {"class_labels": colours, "boxes": boxes}


def loss_outside(model, pixels, labels):
    """What `model(pixels, labels=labels).loss` computes."""
    found = model(pixels)
    loss, *_ = model.loss_function(
        found.logits, labels, found.logits.device, found.pred_boxes, model.config
    )
    return loss


def step(model, optimiser, loss):
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    optimiser.zero_grad()
    return loss.item()


def main():
    torch.manual_seed(0)
    eager = small_detr()
    fast = refimpl.compile(copy.deepcopy(eager))
    optimiser, eager_optimiser = (torch.optim.SGD(x.parameters(), lr=0.03) for x in (fast, eager))
    for _ in range(12):
        pixels, labels = zip(*(picture() for _ in range(4)), strict=True)
        pixels = torch.stack(pixels)
        loss = step(fast, optimiser, loss_outside(fast, pixels, labels))
        eager_loss = step(eager, eager_optimiser, eager(pixels, labels=labels).loss)
        boxes = sum(len(x["boxes"]) for x in labels)
        print(f"{boxes:2} boxes: loss {loss:.5f}, eager {eager_loss:.5f}")
        torch.testing.assert_close(loss, eager_loss, rtol=0, atol=1e-3)
    torch.testing.assert_close(fast.state_dict(), eager.state_dict(), rtol=0, atol=1e-4)
    print(f"eager's losses and weights, with {fast.compilations} compilation")


if __name__ == "__main__":
    main()
