import copy
import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import refimpl
from refimpl.kernels.testing import CHIPS, compile_for_tpu, program
from tests.harness import assert_close, assert_matches_eager, first, scattered, to_jax_args
from tests.kernels.common import needs_tpu_compiler


class Masked(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU())

    def forward(self, x, keep):
        return self.layers(x[keep])


def apply(net, *args, **kwargs):
    return jax.jit(net.apply)(net.params, net.buffers, *to_jax_args(args), **kwargs)


def masked_for_tpu(kernels, chip="v5e"):
    args = torch.randn(2048, 256), first(700, of=2048)
    net = refimpl.to_jax(Masked(256), args, kernels=kernels)
    return program(net.apply, net.params, net.buffers, *to_jax_args(args), chip=chip)


@pytest.mark.parametrize("kernels", ["auto", "pallas"])
def test_masked_network_lowers_for_a_tpu_with_both_kernels(kernels):
    lowered = masked_for_tpu(kernels).serialized
    assert b"tpu_custom_call" in lowered
    assert b"refimpl_matmul" in lowered and b"refimpl_batch_norm" in lowered


@needs_tpu_compiler
@pytest.mark.parametrize("kernels", ["auto", "pallas"])
def test_masked_network_compiles_for_tpus_with_both_kernels(kernels):
    results = compile_for_tpu({chip: masked_for_tpu(kernels, chip) for chip in CHIPS})
    for result in results.values():
        assert result.error is None
        assert any("matmul" in name for name in result.kernels)
        assert any("batch_norm" in name for name in result.kernels)


def test_float32_products_follow_torchs_precision(precision_flags):
    def lowered():
        net = refimpl.to_jax(torch.matmul, (torch.ones(8, 8),) * 2, kernels="xla")
        return jax.jit(net.apply).lower({}, {}, *(jnp.ones((8, 8)),) * 2).as_text()

    assert "HIGHEST" in lowered()
    torch.set_float32_matmul_precision("medium")
    assert "HIGHEST" not in lowered()


def test_state_has_torchs_names_and_is_a_copy():
    model = Masked()
    net = refimpl.to_jax(model, (torch.randn(8, 4), first(4, of=8)))
    assert list(net.params) == [name for name, _ in model.named_parameters()]
    assert list(net.buffers) == [name for name, _ in model.named_buffers()]
    model.layers[1].weight.data.zero_()
    assert net.params["layers.1.weight"].all()


def test_a_tied_weight_is_one_parameter_with_the_whole_gradient():
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    model[1].weight = model[0].weight
    x = torch.randn(2, 3)
    net = refimpl.to_jax(model, (x,))
    gradients = jax.grad(lambda params: net.apply(params, {}, x.numpy())[0].sum())(net.params)
    model(x).sum().backward()
    assert list(gradients) == ["0.weight"]
    assert_close(gradients, model[0].weight.grad)


def test_a_failed_check_keeps_the_state_and_spoils_the_outputs():
    class Counting(Masked):
        def forward(self, x, keep, calls):
            calls += 1
            return super().forward(x, keep), x.sum()

    x = torch.randn(8, 4)
    net = refimpl.to_jax(Counting(), (x, first(4, of=8), torch.zeros(())))
    (rows, total), effects = apply(net, x, first(1, of=8), torch.zeros(()))
    with pytest.raises(refimpl.CheckError, match=r"self.layers\(x\[keep\]\)"):
        effects.check()
    assert np.isnan(rows.unpad()).all() and np.isnan(total)
    assert effects.inputs["calls"] == 0
    jax.tree.map(np.testing.assert_array_equal, effects.buffers, net.buffers)
    assert apply(net, x, first(2, of=8), torch.zeros(()))[1].inputs["calls"] == 1


def test_outputs_keep_their_structure_and_names():
    def model(inputs, *, scale):
        return {"top": inputs["b"].max(0), "list": [inputs["a"] * scale, None]}

    inputs = {"b": torch.randn(3, 2), "a": torch.randn(2)}
    net = refimpl.to_jax(model, (inputs,), {"scale": 2})
    outputs, _ = apply(net, inputs)
    values, indices = outputs["top"]
    assert outputs["top"].values is values and outputs["list"][1] is None
    assert_close((values, indices, outputs["list"][0]), (*inputs["b"].max(0), inputs["a"] * 2))
    apply(net, inputs, scale=2)[1].check()
    with pytest.raises(refimpl.CheckError, match="constant 2"):
        apply(net, inputs, scale=3)[1].check()
    with pytest.raises(refimpl.RefimplError, match="scale was traced as 2"):
        net.apply({}, {}, to_jax_args(inputs), scale=3)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((jnp.ones((3, 2)),), r"x was traced with the shape \(2, 2\)"),
        ((jnp.ones((2, 2), int),), "x was traced as torch.float32"),
        (("text",), "x was traced as a tensor"),
        ((jnp.ones((2, 2)),) * 2, "aren't those that were traced"),
    ],
)
def test_other_arguments_are_refused(args, message):
    net = refimpl.to_jax(lambda x: x + 1, (torch.ones(2, 2),))
    with pytest.raises(refimpl.RefimplError, match=message):
        net.apply({}, {}, *args)


def test_missing_parameters_are_named():
    net = refimpl.to_jax(nn.Linear(2, 2), (torch.ones(2),))
    with pytest.raises(refimpl.RefimplError, match=r"missing \['bias'\]"):
        net.apply({"weight": net.params["weight"]}, {}, jnp.ones(2))


def test_integers_never_lose_their_high_bits():
    large = torch.tensor([2**40 + 5])
    with pytest.raises(refimpl.UnsupportedError, match="jax_enable_x64"):
        refimpl.to_jax(lambda x: x + large, (torch.tensor([1]),))
    with jax.enable_x64(True):
        net = refimpl.to_jax(lambda x: x + large, (torch.tensor([1]),))
        assert apply(net, torch.tensor([1]))[0].item() == 2**40 + 6


def test_dynamic_shapes_take_any_array_or_a_padded_one():
    model = Masked().eval()
    rows = Dim("rows", max=16)
    example = torch.randn(5, 4), first(3, of=5)
    net = refimpl.to_jax(model, example, dynamic_shapes=({0: rows}, {0: rows}))
    for size in (0, 1, 9):
        x, keep = torch.randn(size, 4), torch.rand(size) < 0.7
        outputs, effects = apply(net, x, keep)
        effects.check()
        assert_close(outputs, model(x, keep))
    x = refimpl.Padded(jnp.asarray(x).at[6:].set(jnp.nan), (6, 4))
    outputs, effects = apply(net, x, refimpl.Padded(jnp.ones(9, bool), (6,)))
    effects.check()
    assert_close(outputs, model(torch.tensor(np.asarray(x.unpad())), first(6, of=6)))
    for bad, message in [((17, 17), "declared range"), ((3, 4), "its size is 4, and must be 3")]:
        with pytest.raises(refimpl.CheckError, match=message):
            apply(net, torch.ones(bad[0], 4), first(2, of=bad[1]))[1].check()


def test_random_ops_draw_from_the_key():
    net = refimpl.to_jax(nn.Dropout(0.5), (torch.ones(256),))
    a, b, c = (apply(net, torch.ones(256), prng_key=jax.random.key(n))[0] for n in (0, 0, 1))
    assert (a == b).all() and (a != c).any() and set(a.tolist()) == {0, 2}
    with pytest.raises(refimpl.RefimplError, match="prng_key"):
        apply(net, torch.ones(256))


def test_a_program_saved_by_stock_export_loads(tmp_path):
    model, x = Masked().eval(), torch.randn(8, 4)
    model.layers[1] = nn.LayerNorm(4)
    torch.export.save(torch.export.export(model, (x, first(3, of=8))), tmp_path / "model.pt2")
    net = refimpl.to_jax(torch.export.load(tmp_path / "model.pt2"))
    assert list(net.params) == [name for name, _ in model.named_parameters()]
    for live in (0, 1, 8):
        assert_close(apply(net, x, scattered(live, of=8))[0], model(x, scattered(live, of=8)))


def test_running_statistics_follow_eager_over_several_steps():
    model = Masked()
    net = refimpl.to_jax(copy.deepcopy(model), (torch.randn(8, 4), first(4, of=8)))
    buffers = net.buffers
    for live in (2, 8, 5):
        args = torch.randn(8, 4) + 100, scattered(live, of=8)
        model(*args)
        buffers = net.apply(net.params, buffers, *to_jax_args(args))[1].buffers
    assert_close([buffers[name] for name in net.buffers], list(model.buffers()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8, torch.complex64])
def test_other_dtypes(dtype):
    x = torch.arange(12).view(4, 3).to(dtype)
    calls = [(x, scattered(live, of=4)) for live in (2, 0, 4)]
    assert_matches_eager(lambda x, keep: (x[keep] * 2, x[keep].sum(0), x[keep] / 2.0), *calls)


def test_explain_names_sizes_kernels_and_memory():
    text = refimpl.to_jax(Masked(), (torch.randn(8, 4), first(4, of=8)), kernels="pallas").explain()
    assert '"index"' in text and "8 (derived)" in text and "self.layers(x[keep])" in text
    (on_kernels,) = (line for line in text.splitlines() if line.startswith("on a Pallas kernel"))
    assert "linear" in on_kernels and "batch_norm" in on_kernels and "relu" not in on_kernels
    assert "at full capacity" in text and "Memory:" in text
    on_xla = refimpl.to_jax(Masked(), (torch.randn(8, 4), first(4, of=8)), kernels="xla")
    assert "Pallas" not in on_xla.explain()


def test_a_size_made_from_a_float_is_rounded_as_python_rounds_it():
    def model(x, keep):
        count = len(x[keep])
        return x[: math.ceil(count * 0.6)], x[: int(count / 41)], x[: int(count * 0.7)]

    x = torch.arange(100.0)
    assert_matches_eager(model, *((x, first(live, of=100)) for live in range(101)))


def test_a_large_output_is_spoilt_by_a_failure_too():
    x = torch.ones(2**18)
    net = refimpl.to_jax(lambda x, index: x * x[index], (x, torch.tensor([0])))
    assert (apply(net, x, torch.tensor([0]))[0] == 1).all()
    assert np.isnan(apply(net, x, torch.tensor([2**18]))[0]).all()
    gradient = jax.grad(lambda x: net.apply({}, {}, x, jnp.array([2**18]))[0].sum())
    assert np.isnan(gradient(jnp.asarray(x))).all()


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor


def test_a_dataclass_may_be_returned_but_not_hide_an_input():
    x = torch.ones(2)
    assert_close(apply(refimpl.to_jax(lambda x: Pair(x, -x), (x,)), x)[0].right, -x)
    with pytest.raises(refimpl.TraceError, match="register_dataclass"):
        refimpl.to_jax(lambda pair: pair.left, (Pair(x, x),))
    with pytest.raises(refimpl.TraceError, match="ndarray"):
        refimpl.to_jax(torch.from_numpy, (x.numpy(),))
