"""A trace leaves nothing behind, and disturbs no other thread."""

import builtins
import contextlib
import math
import queue
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._decomp import decomposition_table, meta_table
from torch._ops import _len_torch_dispatch_stack_pre_dispatch

import refimpl
from refimpl import _torch_compat
from tests.tracing.checks import assert_same, first, program_of, rows


def global_state():
    holders = (builtins, math, nn.Module, torch.compiler, type(torch.autograd.Function))
    return (
        [{name: id(value) for name, value in vars(holder).items()} for holder in holders],
        (torch._check_with, torch.broadcast_shapes, torch._refs._broadcast_shapes),
        {op: dict(op.py_kernels) for op in refimpl.decomposition_table()},
        (dict(decomposition_table), dict(meta_table)),
        (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        _len_torch_dispatch_stack_pre_dispatch(),
        str(torch._C._dispatch_tls_local_include_set()),
        str(torch._C._dispatch_tls_local_exclude_set()),
        (torch.is_grad_enabled(), torch.is_autocast_cache_enabled()),
        torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize(
    "source",
    [
        "F.dropout(v.reshape(-1, 2) @ x[:2])",
        "torch.set_grad_enabled(False); 1 if v.shape[0] else 0",
        "torch.cond(keep.any(), lambda: 1 / 0, lambda: x)",
    ],
)
def test_nothing_is_left_behind(source):
    example = (rows(8, 4), first(3))
    refimpl.trace(program_of("v"), example)
    before = global_state()
    with contextlib.suppress(refimpl.TraceError, ZeroDivisionError):
        refimpl.trace(program_of(source), example)
    assert global_state() == before


def test_two_threads_trace_at_once():
    functions = [program_of(f"v.T.reshape(-1) * {scale}") for scale in range(4)]
    with ThreadPoolExecutor(2) as pool:
        programs = pool.map(lambda f: refimpl.trace(f, (rows(8, 4), first(3))), functions)
    for function, program in zip(functions, programs, strict=True):
        assert_same(program.module()(rows(8, 4), first(5)), function(rows(8, 4), first(5)))


def test_another_thread_runs_the_same_module_during_a_trace():
    layer, x, seen = nn.Linear(4, 2), rows(8, 4), queue.SimpleQueue()

    def eager():
        seen.put((layer(x), torch.compiler.is_compiling(), max(iter([1, 2]))))

    def traced(x):
        thread = threading.Thread(target=eager)
        thread.start()
        thread.join()
        return layer(x)

    refimpl.trace(traced, (x,))
    result = seen.get_nowait()
    assert_same(result, (layer(x), False, 2))
    assert result[0].grad_fn is not None


@pytest.mark.parametrize(
    ("holder", "name", "value"),
    [(torch, "__version__", type(torch.__version__)("2.4.0")), (torch._C, "DispatchKey", None)],
)
def test_an_unsupported_torch_gets_one_message(holder, name, value, monkeypatch):
    monkeypatch.setattr(holder, name, value) if value else monkeypatch.delattr(holder, name)
    with pytest.raises(refimpl.RefimplError, match=r"needs torch 2\.11 to 2\.14"):
        runpy.run_path(_torch_compat.names.__file__)
