"""What a trace changes in torch and Python while it runs, and only for its own thread.

A few functions can't be reached by a mode. Each is swapped for one that does as before on any
other thread, and is put back when the trace ends.
"""

import builtins
import logging
import math
import queue
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import SymBool, nn

from refimpl._torch_compat import (
    below_autograd,
    fake_tensor_log,
    has_old_backward_hooks,
    patches,
    weights_of,
)
from refimpl.decomps import broadcasting
from refimpl.decomps.batched_nms import batched_nms
from refimpl.tracing.autograd import functions, hooks, transforms
from refimpl.tracing.calls import checkpoints, gradients, layers
from refimpl.tracing.function_mode import FunctionMode
from refimpl.tracing.numbers import arithmetic, methods
from refimpl.tracing.numbers.random_numbers import Undrawn, only_compared, range_of
from refimpl.tracing.origin import is_library
from refimpl.tracing.recording import control_flow
from refimpl.tracing.recording.fakes import is_symbolic
from refimpl.tracing.recording.recorder import Recorder
from refimpl.tracing.side_effects.objects import is_traced
from refimpl.tracing.sparse import refusals
from refimpl.tracing.state.heap import inside

_LOCK = threading.RLock()
_SHARED_DRAWS = ("random", "uniform", "randint", "choice", "shuffle", "sample")
_DRAWS = {
    random: (*_SHARED_DRAWS, "randrange", "choices", "gauss", "betavariate"),
    np.random: (*_SHARED_DRAWS, "rand", "randn", "normal", "beta", "binomial", "permutation"),
}


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    with ExitStack() as stack:
        undrawn = stack.enter_context(only_compared())
        for swap in _replacements(recorder, undrawn):
            stack.enter_context(patches.swapped(*swap))
        if function := patches.imported_function("torchvision.ops.boxes", "batched_nms"):
            stack.enter_context(patches.rerouted(function, partial(_batched_nms, recorder)))
        stack.enter_context(methods.as_pythons(recorder.sizes))
        stack.enter_context(patches.replaced(patches.FLOAT_IN_BATCH_NORM, layers.count_as_float))
        stack.enter_context(patches.applying_functions(partial(functions.apply, recorder)))
        stack.enter_context(_quiet(fake_tensor_log))
        stack.enter_context(_without_autocast_cache())
        stack.enter_context(torch.set_grad_enabled(recorder.grad))
        stack.enter_context(below_autograd())
        stack.enter_context(FunctionMode(recorder))
        stack.enter_context(recorder)
        yield


@contextmanager
def alone() -> Iterator[None]:
    """Traces take turns, since torch keeps some of a mode's state in globals."""
    with _LOCK, torch.inference_mode(False):
        yield


def _replacements(recorder: Recorder, undrawn: Callable[..., Undrawn]) -> list[patches.Swap]:
    weights = recorder.weights

    def call_module(
        original: Callable[..., object], module: nn.Module, /, *args: object, **kwargs: object
    ) -> object:
        weights.meet(module)
        weights.running.append(module)
        try:
            if not has_old_backward_hooks(module):
                return original(module, *args, **kwargs)
            return hooks.call_with_old_hooks(recorder, original, module, args, kwargs)
        finally:
            weights.running.pop()

    def build_module(
        original: Callable[..., object], module: nn.Module, /, *args: object, **kwargs: object
    ) -> None:
        weights.temporary[id(module)] = module
        original(module, *args, **kwargs)

    def get_attribute(original: Callable[..., object], module: nn.Module, name: str) -> object:
        if name in weights_of(module):
            weights.meet(module)
        return original(module, name)

    def set_attribute(
        original: Callable[..., object], module: nn.Module, name: str, value: object
    ) -> None:
        weights.note_assignment(module, name, recorder.origin())
        original(module, name, value)

    def check_with(
        original: Callable[..., object], error: type, condition: bool | SymBool, message: object
    ) -> None:
        if isinstance(condition, SymBool) and condition.node.shape_env is recorder.sizes:
            with recorder.calling("check"):
                condition = recorder.sizes.guide.expect(condition.node.expr, message or str)
        original(error, condition, message)

    def manual_seed(original: Callable[..., object], seed: int) -> torch.Generator:
        recorder.reseeded = True
        return torch.default_generator

    # The libraries whose next numbers follow from a seed that the model sets on every call.
    seeded: set[ModuleType] = set()

    def seed_in_python(
        library: ModuleType, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> None:
        original(*args, **kwargs)
        seeded.discard(library)
        seed = next(iter((*args, *kwargs.values())), None)
        if seed is not None and recorder.sizes.guide.always_runs():
            seeded.add(library)

    def draw_in_python(
        library: ModuleType,
        name: str,
        original: Callable[..., object],
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        if not recorder.sizes.guide.always_runs():
            seeded.discard(library)
        # Layers that drop out at random often draw in eval() too, and then ignore the number.
        in_eval = weights.running and not weights.running[-1].training
        if in_eval or library in seeded or not _called_by_model():
            return original(*args, **kwargs)
        refusal = partial(
            recorder.refusals.add,
            "a random number from Python or NumPy would be the same on every call\n"
            f"  {recorder.origin().source}\n"
            "Draw it with torch, or outside the model and pass it in as a tensor.",
        )
        if kwargs or not (ends := range_of(name, args)):
            raise refusal()
        return undrawn(*ends, refusal)

    def put_in_queue(
        original: Callable[..., object], channel: object, item: Any, *args: object, **kwargs: object
    ) -> object:
        if any(map(is_traced, inside([item], weights.heap))):
            raise recorder.refusal(
                "the model puts a tensor in a queue, and a graph can't repeat that on each call",
                "Append it to a list, or return it.",
            )
        return original(channel, item, *args, **kwargs)

    def gradient_node(original: Callable[..., object], x: object) -> object:
        if is_traced(x):
            raise gradients.without_nodes(recorder, "a multi-grad hook or a gradient edge")
        return original(x)

    def make_jagged(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        raise recorder.refusal(*refusals.nested("the model makes"))

    return [
        *((place, make_jagged) for place in patches.JAGGED_MAKERS),
        ((queue.Queue, "put"), put_in_queue),
        *(((x, name), partial(draw_in_python, x, name)) for x in _DRAWS for name in _DRAWS[x]),
        *(((x, "seed"), partial(seed_in_python, x)) for x in _DRAWS),
        (patches.GRADIENT_NODE, gradient_node),
        (patches.MANUAL_SEED, manual_seed),
        (patches.MODULE_CALL, call_module),
        (patches.MODULE_INIT, build_module),
        (patches.MODULE_GETATTR, get_attribute),
        (patches.MODULE_SETATTR, set_attribute),
        (patches.CHECK, check_with),
        *patches.corrections,
        *checkpoints.replacements(recorder),
        *transforms.replacements(recorder),
        (patches.MODULE_HOOKS, lambda original, *args: hooks.ModuleHooks(recorder, *args)),
        *((place, _broadcast_shapes) for place in patches.SHAPE_BROADCASTERS),
        # torch hands control flow to Dynamo, to find what a body closes over. We find it ourselves.
        *patches.control_flow_without_dynamo,
        (patches.ASSOCIATIVE_SCAN, control_flow.generic_associative_scan),
        (patches.INPUT_MASK, _input_mask),
        # Libraries skip their data-dependent shortcuts and checks when they see these.
        (patches.IS_COMPILING, lambda original: True),
        (patches.IS_EXPORTING, lambda original: True),
        (patches.BATCH_NORM, layers.batch_norm),
        (patches.VALIDATE_SAMPLE, layers.validate_sample),
        *(((builtins, name), methods.extreme) for name in ("max", "min")),
        *(((math, name), methods.function) for name in (*arithmetic.MATH, "pow")),
    ]


def _called_by_model() -> bool:
    """Whether the nearest caller beyond the swap is the model's code, and not torch's."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return not is_library(next(file for file in files if file not in (__file__, patches.__file__)))


def _batched_nms(recorder: Recorder, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    with recorder.calling("batched_nms"):
        return batched_nms(*args, **kwargs)


def _broadcast_shapes(original: Callable[..., object], *shapes: Any) -> object:
    if not is_symbolic(shapes):
        return original(*shapes)
    shape = broadcasting.broadcast_shapes(*(each for each in shapes if each is not None))
    return list(shape) if original.__name__.startswith("_") else shape


def _input_mask(
    original: Callable[..., object], x: Any, *args: object, mask: Any = None, **kwargs: object
) -> object:
    """`torch.masked` compares the two shapes before it broadcasts, even if their ranks differ."""
    if mask is not None and is_symbolic((x, mask)):
        mask = mask.expand(x.shape)
    return original(x, *args, mask=mask, **kwargs)


@contextmanager
def _quiet(log: logging.Logger) -> Iterator[None]:
    """torch logs a traceback for an error that it then raises."""
    thread = threading.get_ident()

    def from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(from_another_thread)
    try:
        yield
    finally:
        log.removeFilter(from_another_thread)


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """The cache would hand eager's casts of a weight to the trace, and our fakes to eager."""
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(enabled)
