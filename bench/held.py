"""The bytes that a call holds for its backward pass, over those that eager saves at full size.

`python -m bench.held` prints the table.
"""

import gc

import jax
import torch
import transformers
from torch import nn
from torch.utils import _pytree as pytree

import refimpl
from bench.graph_network import Gcn, graph
from bench.live_workloads import Attention, Experts, LinearBatchNormRelu, MaskedLmLoss, MaskedMlp
from bench.timing import QUICK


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


SMALL = {
    "Llama": lambda: transformer("llama"),
    "GELU": lambda: mlp(nn.GELU),
    "cross-entropy": cross_entropy,
}
LARGER = {
    "convolutions": convolutions,
    "masked MLP": lambda: on_every_row(MaskedMlp(8, 32), 50),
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
WORKLOADS = SMALL | LARGER


def saved_by_eager(model, *args):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(*args)
    weights = {x.untyped_storage().data_ptr() for x in (*model.parameters(), *model.buffers())}
    return sum(storage.nbytes() for place, storage in storages.items() if place not in weights)


def held_by_compile(model, *args):
    """The arrays that go when the call's place in autograd's graph does."""
    fast = refimpl.compile(model)
    results = pytree.tree_leaves(fast(*args))
    gc.collect()
    before = _live_bytes()
    results = [x.detach() for x in results if torch.is_tensor(x)]
    gc.collect()
    return before - _live_bytes()


def _live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


def held_over_eager(name):
    torch.manual_seed(0)
    model, *args = WORKLOADS[name]()
    return held_by_compile(model, *args) / saved_by_eager(model, *args)


class Held:
    params, param_names, unit = ["GELU"] if QUICK else list(WORKLOADS), ["model"], "times eager"

    def track_bytes(self, name):
        return held_over_eager(name)


if __name__ == "__main__":
    print("| Model | Over eager |\n|---|---|")
    for name in WORKLOADS:
        print(f"| {name} | {held_over_eager(name):.2f} |", flush=True)
