"""torchvision's ops on the boxes that a mask selects, over eager's time. It needs torchvision."""

import importlib
import itertools

import torch

import refimpl
from bench.timing import QUICK, ratio

CLASSES, SIDE = 90, 64 if QUICK else 800


def _ops():
    try:
        return importlib.import_module("torchvision.ops")
    except ImportError:
        raise NotImplementedError("torchvision is not installed") from None  # asv skips it.


def _boxes(count):
    corner = torch.rand(count, 2) * SIDE * 0.7
    return torch.cat([corner, corner + torch.rand(count, 2) * SIDE / 5], 1)


def _over_eager(function, *args):
    """With the backward pass, if an argument requires a gradient."""
    sources = [x for x in args if x.requires_grad]

    def step(run):
        result = run(*args)
        return torch.autograd.grad(result, sources, result.detach()) if sources else result

    fast = refimpl.compile(function)
    return ratio(lambda: step(fast), lambda: step(function), rounds=5)


class _NeedsTorchvision:
    timeout, unit = 300, "ratio"

    def setup(self, *params):
        self.ops = _ops()
        torch.manual_seed(0)


class Suppression(_NeedsTorchvision):
    params = (["nms", "batched_nms"], [1000] if QUICK else [100, 1000, 5000])
    param_names = ("op", "live")

    def track_over_eager(self, op, live):
        def detect(boxes, scores, classes, keep):
            by_class = [classes[keep]] if op == "batched_nms" else []
            return getattr(self.ops, op)(boxes[keep], scores[keep], *by_class, 0.5)

        capacity = 100_000
        classes, keep = torch.randint(CLASSES, [capacity]), torch.randperm(capacity) < live
        return _over_eager(detect, _boxes(capacity), torch.rand(capacity), classes, keep)


class Pooling(_NeedsTorchvision):
    params = (
        ["roi_align", "roi_align_adaptive", "roi_pool", "ps_roi_align", "ps_roi_pool"],
        [100] if QUICK else [100, 1000],
        [False, True],
    )
    param_names = ("op", "live", "backward")

    def track_over_eager(self, op, live, backward):
        pool = getattr(self.ops, op.removesuffix("_adaptive"))
        options = {"sampling_ratio": 2} if op.endswith("align") else {}
        x = torch.randn(1, 490 if op.startswith("ps") else 256, SIDE // 4, SIDE // 4)
        args = x.requires_grad_(backward), _boxes(1000), torch.randperm(1000) < live
        return _over_eager(lambda x, boxes, keep: pool(x, [boxes[keep]], 7, 0.25, **options), *args)


class DeformableConvolution(_NeedsTorchvision):
    params, param_names = ([False, True],), ("backward",)

    def track_over_eager(self, backward):
        def convolve(x, offset, weight, mask):
            return self.ops.deform_conv2d(x, offset, weight, padding=1, mask=mask)

        x, offset, mask = (torch.randn(2, n, SIDE // 16, SIDE // 16) for n in (128, 18, 9))
        args = x, offset, torch.randn(128, 128, 3, 3), mask
        return _over_eager(convolve, *(each.requires_grad_(backward) for each in args))


def main():
    for suite in (Suppression(), Pooling(), DeformableConvolution()):
        for params in itertools.product(*suite.params):
            suite.setup()
            print(
                f"{type(suite).__name__} {params}: {suite.track_over_eager(*params):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
