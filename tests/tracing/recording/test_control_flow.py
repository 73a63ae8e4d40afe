"""One table of higher-order ops, with run-time sizes in their bodies, through four flows."""

import io

import pytest
import torch
import torch._higher_order_ops as higher_order_ops
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows

import refimpl
from refimpl.tracing.origin import origin_of
from tests.tracing.checks import assert_same, first, nodes_of, ops_of, rows
from tests.tracing.control_flow_in_python import control_flow_in_python

WEIGHT = torch.nn.Parameter(rows(4, 4))


def cond_selects_inside(x, keep):
    return torch.cond(keep.sum() > 2, lambda x: x[keep].amax(0), lambda x: x[~keep].sum(0), (x,))


def cond_on_a_size_with_two_shapes(x, keep):
    v = x[keep]
    return torch.cond(v.shape[0] > 3, lambda: {"y": v[1:] @ WEIGHT}, lambda: {"y": x * v.shape[0]})


def cond_in_cond(x, keep):
    def inner():
        return torch.cond(keep.all(), lambda: x[keep] * 2, lambda: x[keep] + torch.tensor([1.0]))

    return torch.cond(keep.any(), inner, lambda: x[:1].clone())


def map_selects_inside(x, keep):
    return map_rows(lambda row, k: (row[row > 0].sum(), x[k].sum(0) * row @ WEIGHT), x, keep)


def map_over_a_selection(x, keep):
    return map_rows(lambda row: row.cumsum(0), x[keep | first(1)])


def while_loop_counts(x, keep):
    def step(count, v):
        return count + 1, v + v[v > 0].sum() / 100

    return torch.while_loop(lambda count, v: count < keep.sum(), step, (torch.tensor(0), x[keep]))


def scan_over_a_selection(x, keep):
    def step(total, row):
        total = total + row[row > 0].sum()
        return total, total * row

    return scan(step, torch.zeros(()), x[keep | first(1)], reverse=True)


def associative_scan_pointwise(x, keep):
    return associative_scan(lambda a, b: a + b, x[keep | first(1)].T, 1, combine_mode="generic")


def associative_scan_of_matrices(x, keep):
    def combine(a, b):
        return a @ b * (x[keep].sum() * 0 + 1)

    return associative_scan(combine, x.view(8, 2, 2), 0, combine_mode="generic")


def switch_on_a_count(x, keep):
    branches = [lambda x: x.sum(0), lambda x: x[keep].sum(0), lambda x: x[keep].amax(0)]
    return higher_order_ops.switch(keep.sum(), branches, (x,))


CASES = {
    cond_selects_inside: "cond",
    cond_on_a_size_with_two_shapes: "cond",
    cond_in_cond: "cond",
    map_selects_inside: "map",
    map_over_a_selection: "map",
    while_loop_counts: "while_loop",
    scan_over_a_selection: "scan",
    associative_scan_pointwise: "associative_scan",
    associative_scan_of_matrices: "associative_scan",
}
if hasattr(higher_order_ops, "switch"):
    CASES[switch_on_a_count] = "switch"
INTERNAL = """
BaseHOP InvokeQuant aoti_call_delegate auto_functionalized_v2 call_torchbind
dynamo_bypassing_wrapper executorch_call_delegate flat_apply foreach_map _foreach_map
graphsafe_run_with_rng_state hints_wrapper inductor_compiled_code invoke_leaf_function
invoke_quant invoke_quant_packed invoke_subgraph out_dtype run_and_save_rng_state
run_const_graph run_with_rng_state strict_mode tag_activation_checkpoint with_effects
wrap_activation_checkpoint register_hook
"""
EXCLUDED = {
    "flex_attention": "its score function is compiled by Inductor, and has no ATen form",
    "flex_attention_backward": "a trace is forward only",
    "while_loop_stack_output": "only the backward of while_loop uses it",
    "flex_gemm": "its epilogue is compiled by Inductor, and has no ATen form",
    "print": "a graph has no side effects",
    "wrap_with_autocast": "it is inlined: see test_adopting.py",
    "wrap_with_set_grad_enabled": "it is inlined: see test_adopting.py",
    "auto_functionalized": "it is what a mutating custom op becomes: see test_aliases.py",
    "inline_asm_elementwise": "it holds GPU assembly",
    "local_map_hop": "it needs a distributed device mesh",
    **dict.fromkeys(INTERNAL.split(), "torch's compilers make it; a model doesn't call it"),
}


def decomposed(case, example):
    return refimpl.trace(case, example)


def pre_dispatch(case, example):
    return refimpl.trace(case, example, decompositions={})


def retraced(case, example):
    return refimpl.trace(pre_dispatch(case, example).module(), example)


def decomposed_by_torch(case, example):
    return pre_dispatch(case, example).run_decompositions()


def saved_and_loaded(case, example):
    file = io.BytesIO()
    torch.export.save(decomposed(case, example), file)
    return torch.export.load(file)


@pytest.mark.parametrize("flow", [decomposed, pre_dispatch, retraced, saved_and_loaded])
@pytest.mark.parametrize("case", CASES)
def test_matches_eager(case, flow):
    program = flow(case, (rows(8, 4), first(3)))
    assert any(isinstance(op, torch._ops.HigherOrderOperator) for op in ops_of(program))
    assert {origin_of(node).file for node in nodes_of(program)} >= {__file__}
    module = program.module()
    for live in (0, 1, 5, 8):
        with control_flow_in_python(), torch.no_grad():
            assert_same(module(rows(8, 4), first(live)), case(rows(8, 4), first(live)))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "case",
    [cond_on_a_size_with_two_shapes, cond_in_cond, while_loop_counts, associative_scan_of_matrices],
)
def test_torch_can_work_on_our_program(case):
    """torch's passes fail on the other loops: over a selection, or closing over their own `xs`."""
    test_matches_eager(case, decomposed_by_torch)


def test_every_public_higher_order_op_is_covered_or_excluded():
    assert set(higher_order_ops.__all__) - set(CASES.values()) - set(EXCLUDED) == set()


def test_map_with_inputs_that_need_gradients():
    def squares(x):
        return map_rows(lambda row: row[row > 0].square().sum(), x)

    x = rows(3, 4).requires_grad_()
    module = refimpl.trace(squares, (x,)).module()
    with torch.no_grad():
        assert_same(module(x), x.relu().square().sum(1))


def test_a_check_in_a_branch_holds_only_there():
    def peak_or_zero(x, keep):
        v = x[keep]
        return torch.cond(keep.any(), lambda: v.amax(), lambda: v.sum()), v.amin()

    module = refimpl.trace(peak_or_zero, (rows(8, 4), first(3))).module()
    checks = [n for n in module.graph.nodes if n.target is torch.ops.aten._assert_scalar.default]
    assert len(checks) == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, k: torch.cond(k.any(), lambda: x.add_(1), lambda: x + 1), "from outside"),
        (lambda x, k: torch.cond(k.any(), lambda: x[0], lambda: x), "ranks"),
        (lambda x, k: torch.cond(k.any(), lambda: (x, x), lambda: x), "structures"),
        (lambda x, k: map_rows(lambda row: row[row > 0], x), "one shape"),
        (lambda x, k: higher_order_ops.print("{x}", x=x), "print can't be traced"),
    ],
)
def test_bad_control_flow_is_refused(function, message):
    with pytest.raises(refimpl.TraceError, match=message):
        refimpl.trace(function, (rows(8, 4), first(3)))
