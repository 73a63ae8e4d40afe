"""A training step after `to_device`, beside the same step without it and beside eager CUDA.

`python -m bench.training` prints the first comparison, and the second if there is a GPU.
"""

import copy

import jax
import torch
import transformers
from torch import nn

import refimpl
from bench.main_job import MaskedNetwork, example
from bench.timing import QUICK, median_seconds, ratio


def llama(width, layers, vocabulary, batch, length):
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        vocab_size=vocabulary,
        use_cache=False,
    )
    ids = torch.randint(vocabulary, (batch, length))
    return transformers.LlamaForCausalLM(config), lambda run, ids: run(ids, labels=ids).loss, [ids]


def masked_network(layers, width, rows):
    def loss(run, x, keep):
        return run(x, keep).square().mean()

    return MaskedNetwork(layers, width), loss, example(rows, width)


def resnet(batch):
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return model.eval(), lambda run, x: run(x).logits, [torch.randn(batch, 3, 224, 224)]


ON_ANY_DEVICE = {
    "Llama": lambda: llama(64, 1, 64, 2, 8) if QUICK else llama(256, 4, 4096, 4, 128),
    "masked network": lambda: masked_network(1, 64, 64) if QUICK else masked_network(3, 1024, 2048),
}
ON_A_GPU = {
    "ResNet-50, batch 64": (lambda: resnet(64), False),
    "Llama, forward": (lambda: llama(2048, 8, 32000, 8, 1024), False),
    "Llama, training step": (lambda: llama(2048, 8, 32000, 8, 1024), True),
}


def stepper(model, run, loss_of, args):
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4)

    def step():
        loss = loss_of(run, *args)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return step


def steps(name):
    """After `to_device`, without it, and in eager. Their first losses must agree."""
    torch.manual_seed(0)
    eager, loss_of, args = ON_ANY_DEVICE[name]()
    moved, plain = refimpl.to_device(copy.deepcopy(eager)), copy.deepcopy(eager)
    found = [stepper(each, refimpl.compile(each), loss_of, args) for each in (moved, plain)]
    found.append(stepper(eager, eager, loss_of, args))
    for _ in range(2):
        *losses, expected = (step() for step in found)
        torch.testing.assert_close(losses, [expected] * 2, rtol=1e-3, atol=1e-4)
    return found


def bytes_moved(step):
    with refimpl.count_transfers() as moved:
        step()
    return moved.to_device + moved.to_host


class AfterToDevice:
    params, param_names, unit, timeout = list(ON_ANY_DEVICE), ["model"], "ratio", 600

    def track_step_over_one_without_it(self, name):
        # Several in a row, since each step's update runs as the next one starts.
        return ratio(*steps(name)[:2], calls=1 if QUICK else 4, rounds=7)


def over_eager_cuda(build, trains, device="cuda"):
    torch.manual_seed(0)
    eager, loss_of, args = build()
    eager.to(device, torch.bfloat16)
    args = [x.to(device, torch.bfloat16 if x.is_floating_point() else None) for x in args]
    twin = refimpl.to_device(copy.deepcopy(eager))

    def contender(model, run):
        if trains:
            return stepper(model, run, loss_of, args)
        return torch.no_grad()(lambda: loss_of(run, *args).float().abs().mean().item())

    contenders = contender(twin, refimpl.compile(twin)), contender(eager, eager)
    torch.testing.assert_close(*(run() for run in contenders), rtol=0.05, atol=0)
    return ratio(*contenders, calls=1 if QUICK else 5, rounds=7)


def main():
    print("| Model | Step, ms | Over one without it | Over eager | Bytes moved | Without it |")
    print("|---|---|---|---|---|---|")
    for name in ON_ANY_DEVICE:
        contenders = steps(name)
        moved, plain, eager = median_seconds(*contenders, calls=4, rounds=7)
        counts = " | ".join(f"{bytes_moved(step):,}" for step in contenders[:2])
        print(
            f"| {name} | {moved * 1e3:.0f} | {moved / plain:.2f} | {moved / eager:.2f} | {counts} |"
        )
    if not (torch.cuda.is_available() and jax.default_backend() == "gpu"):
        print("\nThere is no GPU that both torch and JAX can use, so none is measured.")
        return
    print(f"\n| bfloat16 on {torch.cuda.get_device_name()} | Over eager CUDA |\n|---|---|")
    for name, case in ON_A_GPU.items():
        print(f"| {name} | {over_eager_cuda(*case):.2f} |")


if __name__ == "__main__":
    main()
