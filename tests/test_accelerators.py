"""Whole programs and models, as `compile` builds them, lowered for a TPU and for CUDA."""

from itertools import chain

import pytest
import torch
import transformers as hf

import refimpl
from tests.frontends.test_models import DECODER, LENGTH, TEXT, mixtral, padded_text
from tests.harness import load_program, programs
from tests.lowered_text import lowered_texts, products, wide_ops

QUICK = {"attention_over_kept_tokens", "batch_norm_training_points", "bert"}
# The backward pass keeps snapshots of the state, whose status is int64.
COUNT_IN_A_LOOP = {"while_loop_halving"}
# These write a product into a float32 tensor, which eager rejects as well.
NOT_UNDER_AUTOCAST = {
    "masked_row_update",
    "radius_graph_message_passing",
    "reflect_rotations",
    "unpad_and_repad",
}


def quick_or_sweep(name, *values):
    return pytest.param(*values, marks=() if name in QUICK else pytest.mark.sweep)


def assert_no_host_calls(texts):
    for text in chain(*texts.values()):
        assert "callback" not in text
        assert "lapack" not in text


def takes_int64(text):
    """As an input, a buffer or a constant tensor, none of which has a known range."""
    return "i64>" in text.split("@main(")[1].split(") ->")[0]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        quick_or_sweep(name, kind, name)
        for kind in ("straight", "branching")
        for name in programs(kind)
    ],
)
def test_programs_lower_and_use_64_bits_only_for_their_inputs_and_outputs(kind, name):
    source = load_program(kind, name)
    args = [x.requires_grad_() * 1 if x.is_floating_point() else x for x in source.inputs(0)]
    texts = lowered_texts(source.build(), *args, options={"bounds": getattr(source, "BOUND", None)})
    assert_no_host_calls(texts)
    if not takes_int64(texts["tpu"][0]) and name not in COUNT_IN_A_LOOP:
        # Scalars, and the three fields of a status, are left to JAX's loops and to `.item()`.
        wide = wide_ops("".join(texts["tpu"]))
        assert {op for op, size in wide if size > 3} <= {"convert"}


@pytest.mark.sweep
@pytest.mark.parametrize("name", programs("straight"))
def test_under_autocast_a_product_has_operands_of_one_type(name):
    source = load_program("straight", name)
    args = [x.requires_grad_() * 1 if x.is_floating_point() else x for x in source.inputs(0)]
    options = {"bounds": getattr(source, "BOUND", None)}
    with torch.autocast("cpu"):
        if name in NOT_UNDER_AUTOCAST:
            for run in (source.build(), refimpl.compile(source.build(), **options)):
                with pytest.raises(RuntimeError, match=r"(?i)bfloat16"):
                    run(*args)
            return
        texts = lowered_texts(source.build(), *args, options=options)
    assert {x.operands for x in products("".join(chain(*texts.values())))} <= {("bf16", "bf16")}


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return hf.ResNetModel(config), {"pixel_values": torch.randn(2, 3, 32, 32).bfloat16()}


MODELS = {
    "bert": lambda: (hf.BertForMaskedLM(hf.BertConfig(**TEXT)).eval(), padded_text(12, 5)),
    "llama": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), padded_text(12, 5)),
    "mixtral": lambda: (mixtral()[0], padded_text(12, 5)),
    "resnet": resnet,
}


@pytest.mark.parametrize("name", [quick_or_sweep(name, name) for name in MODELS])
def test_bfloat16_models_have_no_wide_product_and_no_wide_mask(name):
    model, call = MODELS[name]()
    texts = lowered_texts(model.bfloat16(), **call)
    assert_no_host_calls(texts)
    for forward, backward in texts.values():
        for text in (forward, backward):
            assert {(x.operands, x.precision) for x in products(text)} == {
                (("bf16", "bf16"), "DEFAULT")
            }
        # int64 inputs and buffers are cut, checked and narrowed. Nothing computes on them.
        wide = {op for op in wide_ops(forward + backward) if op[1] >= LENGTH}
        moves = {"slice", "dynamic_slice", "gather", "reshape", "broadcast_in_dim", "concatenate"}
        assert {op for op, _ in wide} <= moves | {"clamp", "convert", "compare"}
        assert all(size <= 2 * LENGTH for op, size in wide if op not in ("slice", "gather"))
