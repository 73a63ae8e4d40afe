"""Greedy text from distilgpt2, compiled: `python examples/generate.py`.

The cache grows with each token, and one program serves all its lengths.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import refimpl

NAME = "distilbert/distilgpt2"
PROMPTS = ["The best way to learn a language is", "On the first day of spring, the"]


def main():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME)
    prompts = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
    options = {
        "do_sample": False,
        "max_new_tokens": 12,
        "pad_token_id": tokenizer.eos_token_id,
    }
    fast = refimpl.compile(model)
    for prompt in prompts:
        tokens = fast.generate(**prompt, **options)
        torch.testing.assert_close(tokens, model.generate(**prompt, **options))
        print(repr(tokenizer.decode(tokens[0])))
    print(f"eager's tokens, with {fast.compilations} compilations")


if __name__ == "__main__":
    main()
