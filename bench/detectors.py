"""torchvision's detectors on an 800 x 800 image, beside eager and `torch.compile`.

`python -m bench.detectors [WORD ...]` prints the table. It needs torchvision: `make bench-vision`.
"""

import importlib.util
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import nn

import refimpl
from bench.timing import median_seconds

SIDE = 800
# The model, and the share of its scores that pass the threshold.
WORKLOADS = {
    "RetinaNet": ("retinanet_resnet50_fpn", 0.001),
    "RetinaNet, every score passes": ("retinanet_resnet50_fpn", 1.0),
    "Faster R-CNN": ("fasterrcnn_resnet50_fpn", 0.05),
}
COMPILERS = {"refimpl": refimpl.compile, "torch.compile": torch.compile, "eager": lambda x: x}


@torch.no_grad()
def detector(name):
    """Random weights that keep the activations' scale, and a threshold that suits them."""
    from torchvision.models import get_model

    torch.manual_seed(0)
    builder, share = WORKLOADS[name]
    model, images = get_model(builder, weights_backbone=None).eval(), [torch.rand(3, SIDE, SIDE)]
    for weight in (x for x in model.parameters() if x.ndim > 1):
        nn.init.kaiming_normal_(weight, a=1.0)
    scores = []
    if hasattr(model, "roi_heads"):
        owner, head, activation = model.roi_heads, model.roi_heads.box_predictor.cls_score, _softmax
    else:
        owner, head, activation = model, model.head.classification_head, torch.sigmoid
    with head.register_forward_hook(lambda _, __, logits: scores.append(activation(logits))):
        model(images)
    owner.score_thresh = scores[0].flatten()[::7].quantile(1 - share).item() * (share < 1)
    return model, images


def _softmax(logits):
    return logits.softmax(-1)


@torch.no_grad()
def seconds(name):
    """The times of the `COMPILERS`, whose best detections must agree."""
    model, images = detector(name)
    contenders = [partial(compiler(model), images) for compiler in COMPILERS.values()]
    *found, expected = (run()[0]["scores"][:10] for run in contenders)
    assert len(expected) == 10
    torch.testing.assert_close(found, [expected] * 2, rtol=1e-3, atol=1e-4)
    return median_seconds(*contenders, rounds=5)


@torch.no_grad()
def _peak_bytes(name, compiler):
    model, images = detector(name)
    run = COMPILERS[compiler](model)
    for _ in range(2):
        run(images)
    Path("/proc/self/clear_refs").write_text("5")  # Linux starts its high-water mark again.
    run(images)
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(name, compiler):
    """Those of a whole process, weights and libraries included, during a call after the first."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_peak_bytes, name, compiler).result()


class Detectors:
    params, param_names = (list(WORKLOADS),), ("model",)
    unit, timeout = "times eager", 3600

    def setup(self, name):
        if importlib.util.find_spec("torchvision") is None:
            raise NotImplementedError("it needs torchvision: run `make bench-vision`")

    def track_time(self, name):
        ours, _, eager = seconds(name)
        return ours / eager

    def track_peak_memory(self, name):
        return peak_bytes(name, "refimpl") / peak_bytes(name, "eager")


def main():
    print("| Model | Eager, s | refimpl | torch.compile | Eager's peak, MiB | refimpl's peak |")
    print("|---|---|---|---|---|---|")
    for name in WORKLOADS:
        if any(word in name for word in sys.argv[1:] or [""]):
            ours, rival, eager = seconds(name)
            own_peak, peak = (peak_bytes(name, each) for each in ("refimpl", "eager"))
            times = f"{eager:.2f} | {ours / eager:.2f} | {rival / eager:.2f}"
            print(f"| {name} | {times} | {peak / 2**20:.0f} | {own_peak / peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
