"""Greedy generation with distilgpt2, as a ratio to eager: `python -m bench.generation`."""

import copy
from functools import partial

import torch
from transformers import AutoModelForCausalLM

import refimpl
from bench.timing import QUICK, median_seconds

WAYS = ("default cache", "static cache", "default cache, after to_device")[: 1 if QUICK else None]
PROMPT, NEW_TOKENS = 12, 2 if QUICK else 40


def contenders(way):
    """Calls that generate with the compiled model and with the eager one, and that agree."""
    eager = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    ours = copy.deepcopy(eager)
    if "to_device" in way:
        refimpl.to_device(ours)
    ours = refimpl.compile(ours)
    ids = torch.randint(20000, (1, PROMPT), generator=torch.Generator().manual_seed(0))
    options = {
        "attention_mask": torch.ones_like(ids),
        "min_new_tokens": NEW_TOKENS,
        "max_new_tokens": NEW_TOKENS,
        "do_sample": False,
        "pad_token_id": eager.config.eos_token_id,
    }
    cache = {"cache_implementation": "static"} if "static" in way else {}
    calls = partial(ours.generate, ids, **options, **cache), partial(eager.generate, ids, **options)
    torch.testing.assert_close(calls[0](), calls[1]())
    return calls


class Generation:
    params = (WAYS,)
    param_names = ("way",)
    unit = "times eager"
    timeout = 600

    def track_time_ratio(self, way):
        ours, eager = median_seconds(*contenders(way), rounds=7)
        return ours / eager


if __name__ == "__main__":
    print("| distilgpt2 | To eager | Eager's ms for a token |\n|---|---|---|")
    for way in WAYS:
        ours, eager = median_seconds(*contenders(way), rounds=7)
        print(f"| {way} | {ours / eager:.2f} | {1000 * eager / NEW_TOKENS:.1f} |", flush=True)
