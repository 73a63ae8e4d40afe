"""`python -m refimpl.demo`: unedited models on the Pallas kernels, and one that trains."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn

import refimpl
from refimpl.frontends.boundary import default_device
from refimpl.frontends.explain import named
from refimpl.kernels.testing import CHIPS, compile_for_tpu, program

ROWS = 512
LIVE_ROWS = (0, 1, 2, 37, 256, ROWS)
TOLERANCE = 1e-3


class Reflect(nn.Module):
    reflect: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("reflect", torch.diag(torch.tensor([1.0, -1.0, 1.0])))

    def forward(self, rotations: Tensor, keep: Tensor) -> Tensor:
        return self.reflect @ rotations[keep] @ self.reflect


class MaskedNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(128, 256), nn.BatchNorm1d(256), nn.ReLU())

    def forward(self, x: Tensor, keep: Tensor) -> Tensor:
        return self.layers(x[keep])


class Regression(MaskedNetwork):
    def forward(self, x: Tensor, keep: Tensor) -> Tensor:
        return (super().forward(x, keep) - 1).square().mean()


def compare(run: Callable[..., Any], model: nn.Module, x: Tensor, keep: Tensor) -> str:
    """The largest error against eager. Stops the demo if the two disagree."""
    output, effects = run(x.numpy(), keep.numpy())
    try:
        expected = copy.deepcopy(model)(x, keep).detach().numpy()
    except ValueError:
        if effects.ok:
            raise SystemExit("eager rejects these inputs, and no check failed") from None
        return "rejected, as eager rejects it"
    effects.check()
    np.testing.assert_allclose(output.unpad(), expected, rtol=0, atol=TOLERANCE)
    return f"error against eager {np.abs(output.unpad() - expected).max(initial=0):.1e}"


def tpu_report(apply: Callable[..., object], *args: object) -> str:
    try:
        results = compile_for_tpu({chip: program(apply, *args, chip=chip) for chip in CHIPS})
    except FileNotFoundError as missing:
        return f"no chip, though it lowers for a TPU; {missing}"
    for chip, result in results.items():
        if result.error:
            raise SystemExit(f"compiling for {chip} failed: {result.error}")
    kernels = sorted({name for result in results.values() for name in result.kernels})
    return f"{', '.join(results)} (not run there), with the kernels {', '.join(kernels)}"


def show(title: str, model: nn.Module, x: Tensor) -> None:
    print(title)
    masks = [torch.randperm(ROWS) < live for live in LIVE_ROWS]
    net = refimpl.to_jax(model, (x, masks[-1]), kernels="pallas")
    compilations = 0

    @jax.jit
    def run(*args: object) -> Any:
        nonlocal compilations
        compilations += 1
        return net.apply(net.params, net.buffers, *args)

    for live, keep in zip(LIVE_ROWS, masks, strict=True):
        print(f"  {live:3} of {ROWS} rows live: {compare(run, model, x, keep)}")
    print(f"  compilations: {compilations}")
    args = net.params, net.buffers, x.numpy(), masks[0].numpy()
    print(f"  compiled for: {tpu_report(net.apply, *args)}\n")


def train(title: str, eager: nn.Module, x: Tensor) -> None:
    print(title)
    model = refimpl.to_device(copy.deepcopy(eager))
    fast = refimpl.compile(model)
    optimisers = [torch.optim.AdamW(each.parameters(), eps=1e-4) for each in (fast, eager)]

    def step(run: nn.Module, optimiser: torch.optim.Optimizer, keep: Tensor) -> float:
        loss = run(x, keep)
        loss.backward()
        nn.utils.clip_grad_norm_(run.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    for live in LIVE_ROWS[3:] * 2:
        keep = torch.randperm(ROWS) < live
        with refimpl.count_transfers() as moved:
            loss = step(fast, optimisers[0], keep)
        expected = step(eager, optimisers[1], keep)
        np.testing.assert_allclose(loss, expected, rtol=0, atol=TOLERANCE)
        beyond = moved.to_device + moved.to_host - x.nbytes - keep.nbytes
        print(
            f"  {live:3} of {ROWS} rows live: loss {loss:.4f}, eager {expected:.4f}; "
            f"moved its batch and {beyond} bytes"
        )
    weights = sum(weight.nbytes for weight in model.parameters())
    print(f"  {4 * weights:,} bytes of weights, gradients and optimiser state stayed on the device")


def main() -> None:
    torch.manual_seed(0)
    device = named([default_device()])
    print(f"Running on {device}. Off a TPU, the Pallas kernels are interpreted.\n")
    show("reflect @ R[keep] @ reflect", Reflect(), torch.randn(ROWS, 3, 3))
    show("Linear -> BatchNorm1d -> ReLU over x[keep]", MaskedNetwork(), torch.randn(ROWS, 128))
    train("Training that network with AdamW, after to_device", Regression(), torch.randn(ROWS, 128))


if __name__ == "__main__":
    main()
