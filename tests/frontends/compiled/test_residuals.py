"""A call holds at most 1.25 times what eager saves for its backward pass at full size."""

import jax
import numpy as np
import pytest
import torch
import transformers
from torch import nn

import refimpl
from bench.graph_network import Gcn, graph
from bench.live_workloads import Attention, Experts, LinearBatchNormRelu, MaskedLmLoss, MaskedMlp
from refimpl.runtime.recomputing import worth_saving
from tests.held import held_by_compile, saved_by_eager


def transformer(kind, length=32, layers=1, **more):
    config = transformers.AutoConfig.for_model(
        kind, hidden_size=32, intermediate_size=88, num_hidden_layers=layers, vocab_size=64,
        num_attention_heads=2, num_key_value_heads=2, use_cache=False, **more,
    )  # fmt: skip
    return transformers.AutoModel.from_config(config).train(), torch.randint(64, (2, length))


def convolutions():
    def stage(*channels):
        return nn.Conv2d(*channels, 3, padding=1), nn.BatchNorm2d(channels[1]), nn.ReLU()

    return nn.Sequential(*stage(3, 8), nn.MaxPool2d(2), *stage(8, 8)), torch.randn(4, 3, 16, 16)


def mlp(activation):
    layers = nn.Linear(8, 64), activation(), nn.Dropout(0.1), nn.Linear(64, 8)
    return nn.Sequential(*layers), torch.randn(40, 8)


def on_every_row(model, rows):
    x = torch.randn(rows, model.width, requires_grad=True)
    return model, x, model.other_input(torch.ones(rows, dtype=torch.bool))


def cross_entropy():
    return nn.CrossEntropyLoss(), torch.randn(40, 50, requires_grad=True), torch.randint(50, (40,))


QUICK = {
    "Llama": lambda: transformer("llama"),
    "GELU": lambda: mlp(nn.GELU),
    "convolutions": convolutions,
    "cross-entropy": cross_entropy,
    "masked MLP": lambda: on_every_row(MaskedMlp(8, 32), 50),
}
WIDER = {
    "long Llama": lambda: transformer("llama", length=512),
    "deep Llama": lambda: transformer("llama", layers=5),
    "BERT": lambda: transformer("bert"),
    "Mixtral": lambda: transformer("mixtral", num_local_experts=4),
    "ReLU": lambda: mlp(nn.ReLU),
    "tanh": lambda: mlp(nn.Tanh),
    "GCN": lambda: (Gcn(), *graph(500)[:2]),
    "LSTM": lambda: (nn.LSTM(16, 32), torch.randn(20, 8, 16)),
    "masked MLP in tiles": lambda: on_every_row(MaskedMlp(128, 512), 1024),
    "masked-LM head": lambda: on_every_row(MaskedLmLoss(128, 1024), 1024),
    "wide masked-LM head": lambda: on_every_row(MaskedLmLoss(512, 1024), 256),
    "masked batch norm": lambda: on_every_row(LinearBatchNormRelu(128), 2048),
    "masked attention": lambda: on_every_row(Attention(32), 1024),
    "experts": lambda: on_every_row(Experts(128, 512, 4), 1024),
}


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(x, marks=pytest.mark.sweep) for x in WIDER)]
)
def test_a_call_holds_little_more_than_eager_saves(name):
    model, *args = (QUICK | WIDER)[name]()
    assert 0 < held_by_compile(model, *args) <= 1.25 * saved_by_eager(model, *args)


def test_an_input_may_be_overwritten_before_the_backward_pass():
    x, weight = torch.randn(64, 64), torch.randn(64, requires_grad=True)
    (expected,) = torch.autograd.grad((x.sin() * weight).exp().sum(), weight)
    loss = refimpl.compile(lambda x, weight: (x.sin() * weight).exp().sum())(x, weight)
    x.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, weight)[0], expected)


def test_what_is_compared_is_not_rounded_a_second_time():
    def saved(residual):
        jaxpr = jax.make_jaxpr(lambda a, b: residual(a[:, None] * b))(*np.ones((2, 9), "f")).jaxpr
        return [x.aval.str_short() for x in worth_saving(jaxpr, jaxpr.outvars, [])]

    assert all(size.count("9") == 1 for size in saved(lambda x: x - x.max(0)))
    assert saved(lambda x: x == x.max(0)) == ["bool[9,9]"]
