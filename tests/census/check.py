"""Compares one architecture with eager: a forward pass in `eval()`, and a training step."""

import copy
import random
import traceback
from contextlib import nullcontext

import numpy as np
import torch

import refimpl
from tests.census import draws, weights
from tests.census.comparison import first_difference, named_leaves
from tests.harness import weighted_sum

_GRAVITY = ("pass", "refused", "wrong")


def check(build, eager_only=False):
    """A result for `tests.sweeps.runner`, with the outcome of each step under its name.

    "skipped" means that there is nothing to compare with: it can't be built, or fails in eager. An
    architecture that runs in eager but doesn't train there is judged by its forward pass.
    """
    _seed(0)
    try:
        case = build()
        weights.enliven(case.model)
        draws.turn_off(case.model)
    except Exception as error:
        return _failure("skipped", error, "can't be built: ")
    outcomes = {"forward": _compare(forward, case, eager_only)}
    if outcomes["forward"]["status"] == "skipped":
        return outcomes["forward"]
    outcomes["training"] = _compare(training, case, eager_only)
    judged = [(name, x) for name, x in outcomes.items() if x["status"] != "skipped"]
    name, worst = max(judged, key=lambda pair: _GRAVITY.index(pair[1]["status"]))
    detail = f"{name}: {worst['detail']}" if "detail" in worst else ""
    return {"status": worst["status"], "detail": detail, **outcomes}


def forward(model, case):
    with torch.no_grad():
        return [named_leaves(model.eval()(**copy.deepcopy(case.inputs)), "output")]


def training(model, case):
    """The outputs with the loss, the gradients, and the buffers afterwards."""
    outputs = model.train()(**copy.deepcopy(case.inputs | case.labels))
    leaves = named_leaves(outputs, "output")
    if case.loss:
        loss = leaves["the loss"] = case.loss(model, outputs)
    elif not case.labels:
        # Squashed, so that a logit that is masked with minus infinity leaves the loss finite.
        loss = weighted_sum([x.clamp(-1e4, 1e4) for x in leaves.values() if _is_tracked(x)])
    else:
        loss = outputs["loss"] if isinstance(outputs, dict) else outputs[0]
    loss.sum().backward()
    gradients = {f"the gradient of {name}": x.grad for name, x in model.named_parameters()}
    buffers = {f"the buffer {name}": x for name, x in model.named_buffers()}
    return [leaves, gradients, buffers]


def _is_tracked(value):
    return torch.is_tensor(value) and value.requires_grad and value.is_floating_point()


def _compare(step, case, eager_only):
    def run(prepare=None, seed=0):
        model = copy.deepcopy(case.model)
        model = (prepare and prepare(model)) or model
        _seed(seed)
        with context():
            return [_detached(group) for group in step(model, case)]

    try:
        for context in (nullcontext, draws.fixed):  # noqa: B007
            expected = run()
            if not (varies := _difference(run(seed=1), expected, expected)):
                break
        else:
            return {"status": "skipped", "detail": f"eager's results vary: {varies}"}
        nudged = run(weights.nudge)
    except Exception as error:
        return _failure("skipped", error, "eager raises ")
    for name, x in (pair for group in expected for pair in group.items()):
        if torch.is_tensor(x) and x.isnan().any():
            return {"status": "skipped", "detail": f"eager gives NaN in {name}"}
    if swamped := _difference(nudged, expected, nudged):
        return {"status": "skipped", "detail": f"rounding swamps eager's results: {swamped}"}
    notes = {"fixed_draws": True} if context is draws.fixed else {}
    try:
        found = nudged if eager_only else run(refimpl.compile)
    except Exception as error:
        return _failure("refused", error) | notes
    if difference := _difference(found, expected, nudged):
        # One input of a ReLU that rounds to the other side of zero changes every gradient below it.
        with torch.backends.mkldnn.flags(enabled=False):
            expected, nudged = run(), run(weights.nudge)
        if _difference(found, expected, nudged):
            return {"status": "wrong", "detail": difference} | notes
    return {"status": "pass"} | notes


def _detached(group):
    return {name: x.detach() if torch.is_tensor(x) else x for name, x in group.items()}


def _difference(found, expected, nudged):
    return next(filter(None, map(first_difference, found, expected, nudged)), None)


def _seed(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _failure(status, error, prefix=""):
    message = " ".join(str(error).split())
    return {
        "status": status,
        "detail": f"{prefix}{type(error).__name__}: {message[:600]}",
        "traceback": "".join(traceback.format_exception(error, limit=-8))[-5000:],
    }
