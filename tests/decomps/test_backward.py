"""ATen's backward ops, called by name on a selection: values and their own gradients."""

import pytest
import torch

import refimpl
from tests import harness
from tests.decomps import expressions
from tests.decomps.expressions import function_of, inputs, over
from tests.lowerings.poison import poisoned_padding

IMAGES = "(i := (v[:, :2, None, None] * x[:5] + x[3:]).sin())"
# Eager's batch norm and flash attention end the process on an empty batch.
NEVER_EMPTY = "(u := torch.cat([v, x[:2]]))"
NORMALISED = "*(s := aten.native_layer_norm(v, [4], x[0], x[1], 1e-5)[1:])"

DIFFERENTIABLE = [
    "aten.threshold_backward(w, v, 0), aten.gelu_backward(w, v), aten.tanh_backward(w, v)",
    "aten._softmax_backward_data(w, v, 0, v.dtype), aten._log_softmax_backward_data(w, v,"
    " 1, v.dtype)",
    f"aten.convolution_backward(F.conv2d({IMAGES}, k := x.view(4, 2, 2, 2), None, 2, 1).cos(), i,"
    " k, [4], [2, 2], [1, 1], [1, 1], False, [0, 0], 1, [True] * 3)",
    "aten.convolution_backward(F.conv_transpose1d(u := v.T[None], k := x.view(4, 2, 4), None, 2, 1,"
    " 1, 2).cos(), u, k, None, [2], [1], [1], True, [1], 2, [True, False, False])",
    f"aten.avg_pool2d_backward(F.avg_pool2d({IMAGES}, 3, 2, 1).cos(), i, [3, 3], [2, 2], [1, 1],"
    " False, True, None), aten._adaptive_avg_pool2d_backward(i[..., :3, :3], i)",
    "aten.reflection_pad1d_backward(F.pad(v.T, [1, 2]), w.T, [2, 1]),"
    " aten.replication_pad1d_backward(F.pad(v.T, [1, 2]), w.T, [2, 1])",
    f"aten.upsample_bilinear2d_backward({IMAGES}, [5, 4], [n, 2, 3, 7], False),"
    " aten.upsample_nearest1d_backward(v.T[None], [n], [1, 4, 3])",
    "aten.unfold_backward(v, [2 * n + 2], 0, 4, 2)",
    "aten.gelu_backward(w, v, approximate='tanh'), aten.sigmoid_backward(w, v)",
    "aten.elu_backward(w, 2, 3, 0.5, False, v), aten.leaky_relu_backward(w, v, 0.1, False)",
    "aten.hardtanh_backward(w, v, -1, 1), aten.softplus_backward(w, v, 2, 1)",
    "aten.hardshrink_backward(w, v, 0.5), aten.softshrink_backward(w, v, 0.5)",
    "aten.hardswish_backward(w, 3 * v), aten.native_dropout_backward(w, v > 0, 2.0)",
    "aten.glu_backward(w[:, :2], v, 1), aten._prelu_kernel_backward(w, v, x[:1])",
    "aten.log_sigmoid_backward(w, v, aten.log_sigmoid_forward(v)[1])",
    "[aten.mse_loss_backward(g, v, w.data, r) for r, g in enumerate([w, x[0, 0], x[0, 1]])]",
    "aten.huber_loss_backward(x[0, 0], v, w, 1, 0.5), aten.smooth_l1_loss_backward(w, v, w,"
    " 0, 2.0)",
    "aten.soft_margin_loss_backward(x[0, 0], v, w.data.sign(), 1)",
    "aten.binary_cross_entropy_backward(x[0, 0], v.sigmoid(), w.data.sigmoid(), x.data[0])",
    "[aten.nll_loss_backward(g, v, w.argmax(1), None, r, 7, (v * 0 + 1).data[:, 0].sum())"
    " for r, g in enumerate([w[:, 0], x[0, 0], x[0, 1]])]",
    f"aten.nll_loss2d_backward(x[0, 0], {IMAGES}, i.argmax(1), x.data[0, :2], 2, 1, x.data[1, 1])",
    "aten.embedding_dense_backward(w, v.argmax(1), 5, 1, False)",
    "aten.slice_backward(w[:, :2], [n, 5], 1, 1, 5, 2), aten.select_backward(w, [3, n, 4], 0, 1)",
    "aten.slice_backward(w, [n + 2, 4], 0, 1, -1, 1), aten.diagonal_backward(w[:, 0], [n,"
    " n], 0, 0, 1)",
    "aten.index_select_backward(w, [4, 4], 0, v.argmax(1))",
    "aten.gather_backward(w, x, 0, (v > 0).long(), False)",
    f"aten.native_layer_norm_backward(w, v, [4], {NORMALISED}, x[0], x[1], [True] * 3)",
    f"aten.native_batch_norm_backward({NEVER_EMPTY}.cos(), u, x[0], None, None, u.data.mean(0),"
    " (u.data.var(0, False) + 0.1).rsqrt(), True, 0.1, [True, True, False])",
    f"aten.native_batch_norm_backward({NEVER_EMPTY}.cos(), u, x[0], x.data[1], x.data[2].abs(),"
    " None, None, False, 0.1, [True] * 3)",
    f"aten.max_pool2d_with_indices_backward((p := F.max_pool2d({IMAGES}, 3, 1, 1, 1, False,"
    " True))[0],"
    " i, [3, 3], [1, 1], [1, 1], [1, 1], False, p[1])",
    "aten.adaptive_max_pool2d_backward((p := F.adaptive_max_pool2d(v[None], 3, True))[0],"
    " v[None], p[1])",
]
# Eager has no derivative of these.
ONCE = [
    f"torch.nn.grad.conv2d_weight({IMAGES}, [2, 2, 3, 3], i.cos(), padding=1),"
    " torch.nn.grad.conv2d_input(i.shape, x[:4].view(2, 2, 2, 2), i[..., 1:, 1:])",
    f"aten.grid_sampler_2d_backward({IMAGES}[..., :1, :2], i, w.view(n, 1, 2, 2).tanh(), 0, 0,"
    " False, [True, True])",
    "aten._cdist_backward(v @ x.T, v, x + 1, 3.0, torch.cdist(v, x + 1, 3.0))",
    f"aten._pdist_backward((d := F.pdist({NEVER_EMPTY} + torch.arange(n + 2)[:, None])).cos(),"
    " u + torch.arange(n + 2)[:, None], 2.0, d)",
    f"aten._weight_norm_interface_backward({NEVER_EMPTY}.cos(), u, u[:, :1].sin(),"
    " u.norm(dim=1, keepdim=True), 0)",
    "aten.multi_margin_loss_backward(v[:, 0].contiguous(), v, w.argmax(1), 1, 1.0, None, 0)",
    "aten.silu_backward(w, v), aten.mish_backward(w, v), aten.hardsigmoid_backward(w, 3 * v)",
    "aten.logit_backward(w, v.sigmoid(), 0.3), aten.embedding_backward(w, v.argmax(1), 5,"
    " -1, True, False)",
    f"aten.native_group_norm_backward({IMAGES}.cos(), i,"
    " *aten.native_group_norm(i, None, None, n, 2, 20, 1, 1e-5)[1:], x[0, :2], n, 2, 20, 1,"
    " [True] * 3)",
    "aten._scaled_dot_product_flash_attention_for_cpu_backward("
    f"(q := {NEVER_EMPTY}[None, None] * x[:2, None]).cos(), q, (k := x[None, None]), k.sin(),"
    " *(o := aten._scaled_dot_product_flash_attention_for_cpu("
    "q, k, k.sin(), 0.0, True)), 0.0, True), o",
]


def assert_runs_like_eager(expression, gradients):
    function = function_of(expression)
    fast, compared = refimpl.compile(function), 0
    run = harness.torch_gradients if gradients else lambda function, args: function(*args)
    for live in (8, 5, 1, 0):
        try:
            function(*inputs(live))
        except (RuntimeError, IndexError):
            with pytest.raises((RuntimeError, IndexError)):
                fast(*inputs(live))
            continue
        # Some of eager's second derivatives end the process on an empty batch.
        run = run if live else lambda function, args: function(*args)
        with poisoned_padding():
            found = run(fast, inputs(live))
        expected = run(function, inputs(live))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
        compared += 1
    assert compared >= 2 and fast.compilations <= 1 + gradients


@over(DIFFERENTIABLE, quick=1)
def test_values_and_gradients(expression):
    assert_runs_like_eager(expression, gradients=True)


@over(ONCE, quick=0)
def test_values(expression):
    assert_runs_like_eager(expression, gradients=False)


@over(DIFFERENTIABLE + ONCE, quick=1)
def test_trace_keeps_them_whole(expression):
    program = expressions.assert_matches_eager(expression, live=(8, 5, 1), gradients=False)
    assert any("backward" in str(node.target) for node in program.graph.nodes)


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        y = torch.conv1d(x, weight, padding=1)
        ctx.save_for_backward(x, weight, y)
        return y.relu()

    @staticmethod
    def backward(ctx, grad):
        x, weight, y = ctx.saved_tensors
        grad = torch.ops.aten.threshold_backward(grad, y, 0.5)
        return (
            torch.nn.grad.conv1d_input(x.shape, weight, grad, padding=1),
            torch.nn.grad.conv1d_weight(x, weight.shape, grad, padding=1),
        )


@pytest.mark.sweep
def test_in_a_hand_written_backward_pass():
    x, weight = torch.randn(8, 2, 5), torch.randn(3, 2, 3)
    calls = [(x, weight, harness.scattered(live, of=8)) for live in (5, 8, 1, 0)]
    with poisoned_padding():
        harness.assert_trains_like_eager(lambda x, w, keep: Convolution.apply(x[keep], w), *calls)
