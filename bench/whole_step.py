"""A whole training step as one compiled function, beside eager and `torch.compile`.

`python -m bench.whole_step [WORD ...]` prints the table.
"""

import copy
import statistics
import sys

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import refimpl
from bench.graph_network import Gcn, graph
from bench.live_workloads import MaskedLmLoss
from bench.timing import QUICK, median_seconds


def language_model(kind, **sizes):
    config = transformers.AutoConfig.for_model(
        kind, hidden_size=256, num_attention_heads=4, num_key_value_heads=4, vocab_size=4096,
        use_cache=False, **sizes,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    return model, lambda run, ids: run(ids, labels=ids).loss, [torch.randint(4096, (4, 128))]


def llama():
    return language_model("llama", num_hidden_layers=4, intermediate_size=704)


def mixtral():
    return language_model(
        "mixtral", num_hidden_layers=2, intermediate_size=704, num_local_experts=8
    )


def masked_lm_head():
    model, rows = (MaskedLmLoss(16, 32), 64) if QUICK else (MaskedLmLoss(512, 4096), 8192)
    labels = model.other_input(torch.randperm(rows) < 0.15 * rows)
    return model, lambda run, x, labels: run(x, labels), [torch.randn(rows, model.width), labels]


def gcn():
    def loss(run, x, edges, labels):
        return F.cross_entropy(run(x, edges), labels)

    return Gcn(), loss, graph(5000)


WORKLOADS = {"Llama": llama, "Mixtral": mixtral, "masked-LM head": masked_lm_head, "GCN": gcn}
NAMES = ["masked-LM head"] if QUICK else list(WORKLOADS)


def step_of(model, loss_of):
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(*args):
        loss = loss_of(model, *args)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return step


def seconds(name):
    """The times of refimpl, of `torch.compile` and of eager. Their first losses must agree."""
    torch.manual_seed(0)
    model, loss_of, args = WORKLOADS[name]()
    # torch.compile takes a C++ compiler and a minute.
    rival = (lambda step: step) if QUICK else torch.compile
    steps = [
        compiler(step_of(copy.deepcopy(model), loss_of))
        for compiler in (refimpl.compile, rival, lambda step: step)
    ]
    contenders = [lambda step=step: step(*args).item() for step in steps]
    for _ in range(4):
        *losses, expected = (run() for run in contenders)
        torch.testing.assert_close(losses, [expected] * 2, rtol=1e-3, atol=1e-4)
    return median_seconds(*contenders, calls=3)


def _ratios(times):
    ours, rival, eager = times
    return ours / eager, rival / eager


class WholeStep:
    params, param_names, timeout = (
        (NAMES, ["refimpl", "torch.compile"]),
        ["model", "compiler"],
        1800,
    )
    unit = "times eager"

    def setup_cache(self):
        return {name: _ratios(seconds(name)) for name in NAMES}

    def track_step(self, measured, name, compiler):
        return measured[name][self.params[1].index(compiler)]


def main():
    print("| Model | Eager, ms | refimpl | torch.compile |\n|---|---|---|---|")
    rows = []
    for name in NAMES:
        if any(word in name for word in sys.argv[1:] or [""]):
            times = seconds(name)
            rows.append(_ratios(times))
            print(
                "| {} | {:.1f} | {:.2f} | {:.2f} |".format(name, 1e3 * times[2], *rows[-1]),
                flush=True,
            )
    means = map(statistics.geometric_mean, zip(*rows, strict=True))
    print("| geometric mean | | {:.2f} | {:.2f} |".format(*means))


if __name__ == "__main__":
    main()
