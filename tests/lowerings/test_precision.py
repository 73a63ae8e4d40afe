"""PyTorch's flags decide the precision of float32 products, and half operands stay half."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from torch import backends, nn

import refimpl
from refimpl.planning.machines import tuned
from tests.harness import first, sweep, to_jax_args, torch_gradients
from tests.lowered_text import PLATFORMS, lowered_texts, products


def precisions(model, *args):
    """Of the forward and the backward products, on a TPU and then on CUDA."""
    net = refimpl.to_jax(model, args, kernels="xla")

    def loss(params, *args):
        return jax.tree.leaves(net.apply(params, net.buffers, *args)[0])[0].sum()

    traced = jax.jit(jax.value_and_grad(loss, (0, 1))).trace(net.params, *to_jax_args(args))
    texts = (traced.lower(lowering_platforms=(each,)).as_text() for each in PLATFORMS)
    return " ".join("+".join(sorted({x.precision for x in products(text)})) for text in texts)


FULL, TF32 = "HIGHEST HIGHEST", "HIGH HIGH"


@pytest.mark.parametrize(
    ("setting", "matmul", "conv", "rnn"),
    [
        ("", FULL, TF32, TF32),
        sweep("torch.set_float32_matmul_precision('high')", TF32, TF32, TF32),
        sweep("torch.set_float32_matmul_precision('medium')", "DEFAULT DEFAULT", TF32, TF32),
        sweep("backends.cuda.matmul.allow_tf32 = True", TF32, TF32, TF32),
        ("backends.cudnn.allow_tf32 = False", FULL, FULL, FULL),
        ("backends.fp32_precision = 'tf32'", TF32, TF32, TF32),
        sweep("backends.cuda.matmul.fp32_precision = 'tf32'", TF32, TF32, TF32),
        sweep("backends.cudnn.conv.fp32_precision = 'ieee'", FULL, FULL, TF32),
        sweep("backends.cudnn.rnn.fp32_precision = 'ieee'", FULL, TF32, FULL),
        ("backends.mkldnn.matmul.fp32_precision = 'bf16'", "DEFAULT HIGHEST", TF32, TF32),
        sweep("backends.mkldnn.conv.fp32_precision = 'bf16'", FULL, "DEFAULT DEFAULT", TF32),
    ],
)
def test_each_family_follows_its_own_flags(precision_flags, setting, matmul, conv, rnn):
    exec(setting)
    assert precisions(nn.Linear(4, 4), torch.ones(3, 4)) == matmul
    assert precisions(nn.Conv1d(2, 3, 2), torch.ones(1, 2, 9)) == conv
    assert precisions(nn.RNN(4, 4), torch.ones(9, 1, 4)) == rnn


def test_a_new_flag_compiles_again(precision_flags):
    x, fast = torch.randn(4, 4), refimpl.compile(torch.matmul)
    expected = x @ x
    fast(x, x)
    backends.cuda.matmul.fp32_precision = "tf32"
    torch.testing.assert_close(fast(x, x), expected)
    assert fast.compilations == 2


def test_float64_ignores_the_flags(precision_flags):
    backends.fp32_precision = "tf32"
    x = torch.ones(1, 2, 5, dtype=torch.float64)
    (text,) = lowered_texts(lambda x: F.conv1d(x, x) @ x[:, :1], x)["cuda"]
    assert {each.precision for each in products(text)} == {"HIGHEST"}


attend = F.scaled_dot_product_attention
HEADS, ENDS = (2, 4, 6, 8), torch.tensor([3, 8], dtype=torch.int32)
# Each is a function, and the shapes of its operands.
PRODUCTS = {
    "attention": (lambda q, k, v: attend(q, k, v, is_causal=True), HEADS, HEADS, HEADS),
    "convolution": (F.conv2d, (2, 3, 6, 6), (4, 3, 3, 3), (4,)),
    "linear": (F.linear, (2, 5, 8), (4, 8), (4,)),
    "shared heads": (lambda q, k: attend(q, k, k, enable_gqa=True), HEADS, (2, 2, 5, 8)),
    "masked attention": (lambda q, mask: attend(q, q, q, mask, scale=0.2), HEADS, (6, 6)),
    "attention over a selection": (
        lambda x: attend(x, *[x[:, :, x[0, 0, :, 0] > 0]] * 2),
        HEADS,
    ),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, stride=2), (2, 3, 4, 4), (3, 2, 3, 3)),
    "depthwise": (lambda x, w: F.conv1d(x, w, groups=4), (2, 4, 9), (4, 1, 3)),
    "pointwise": (F.conv2d, (2, 3, 4, 4), (4, 3, 1, 1)),
    "few pixels": (F.conv2d, (1, 3, 4, 4), (8, 3, 3, 3)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, alpha=2), (3, 5), (3, 4), (4, 5)),
    "baddbmm": (torch.baddbmm, (2, 3, 5), (2, 3, 4), (2, 4, 5)),
    "broadcast": (torch.matmul, (2, 1, 3, 4), (3, 4, 5)),
    "einsum": (lambda a, b: torch.einsum("bik,jbk->ij", a, b), (2, 3, 4), (5, 2, 4)),
    "grouped": (lambda a, b: F.grouped_mm(a, b, offs=ENDS), (8, 8), (2, 8, 8)),
    "recurrent": (
        lambda x, h, w, u: torch.gru(x, h, [w, u], False, 1, 0.0, False, False, False)[0],
        (9, 2, 4),
        (1, 2, 4),
        (12, 4),
        (12, 4),
    ),
}
QUICK = {"attention", "convolution", "linear"}
CASES = [
    (name, dtype) if name in QUICK and dtype == torch.bfloat16 else sweep(name, dtype)
    for name in PRODUCTS
    for dtype in (torch.bfloat16, torch.float16)
]


def operands(name, dtype):
    return [(torch.randn(shape) / 2).to(dtype).requires_grad_() for shape in PRODUCTS[name][1:]]


def assert_stays_half(texts, dtype):
    half = {torch.bfloat16: "bf16", torch.float16: "f16"}[dtype]
    for platform, (forward, backward) in texts.items():
        assert products(forward)
        assert products(backward)
        for each in products(forward + backward):
            assert each.operands == (half, half)
            # cuDNN adds up in float32 by itself.
            assert each.result == (
                half if (platform, each.op) == ("cuda", "convolution") else "f32"
            )
            assert each.precision == ("HIGH" if (platform, half) == ("tpu", "f16") else "DEFAULT")


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_half_operands_reach_the_matrix_unit_as_they_are(name, dtype):
    texts = lowered_texts(PRODUCTS[name][0], *operands(name, dtype), options={"kernels": "xla"})
    assert_stays_half(texts, dtype)


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_half_products_train_like_eager(name, dtype):
    function, args = PRODUCTS[name][0], [x.detach() for x in operands(name, dtype)]
    found, expected = (torch_gradients(f, args) for f in (refimpl.compile(function), function))
    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def test_so_they_do_in_a_live_tile_loop_under_autocast():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4))
    args = torch.randn(16, 8), first(5, of=16)
    with tuned(least_work=0, step=0, tiles=(4, 2)), torch.autocast("cpu"):
        texts = lowered_texts(lambda x, keep: model(x[keep]), *args, options={"kernels": "xla"})
    assert all("stablehlo.while" in text for text in texts["tpu"])
    assert_stays_half(texts, torch.bfloat16)


def test_a_product_that_the_user_widens_stays_float32():
    x = torch.ones(4, 4, dtype=torch.float16, requires_grad=True)
    texts = lowered_texts(lambda x: x.float() @ x.float(), x)["cuda"]
    assert {each.operands for each in products("".join(texts))} == {("f32", "f32")}


def test_attention_keeps_scores_that_float16_could_not_hold():
    x = torch.randn(1, 2, 5, 8).half() * 200
    assert (x @ x.mT).isinf().any()
    torch.testing.assert_close(refimpl.compile(attend)(x, x, x), attend(x, x, x))


@pytest.mark.parametrize("name", ["convolution", sweep("attention")])
def test_half_products_have_second_derivatives_under_vmap(name):
    function, args = PRODUCTS[name][0], [x.detach() for x in operands(name, torch.bfloat16)]
    net = refimpl.to_jax(function, tuple(args), kernels="xla")
    x, *rest = to_jax_args(args)

    def loss(x):
        return jnp.square(net.apply({}, {}, x, *rest)[0].astype(jnp.float32)).sum()

    found = jax.jit(jax.vmap(lambda v: jax.jvp(jax.grad(loss), (x,), (v,))[1]))(jnp.stack([x, -x]))
    wide = [each.float() for each in args]
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        _, expected = torch.autograd.functional.hvp(
            lambda x: function(x, *wide[1:]).square().sum(), wide[0], wide[0]
        )
    found = torch.tensor(found.astype(jnp.float32).tolist())
    limit = 2e-2 * float(expected.abs().max())
    torch.testing.assert_close(found, torch.stack([expected, -expected]), rtol=0, atol=limit)
