"""Writes short seeded programs, and compares each call of `compile` with eager's.

The programs mix Python state, branches, run-time numbers, views and writes. Their values are small
whole numbers, which each dtype holds exactly, so any difference at all is a fault.
"""

import copy
import logging
import random
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from runpy import run_path

import torch

import refimpl
from refimpl.planning.machines import tuned
from tests.sweeps import runner

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64)
ROWS, WIDTH, CALLS = 6, 4, 4
# At the shipped settings, only this much work earns a loop over tiles.
TALL = 2**14
TINY_TILES = {"least_work": 0, "step": 0, "tiles": (4, 2), "overhead": 1}

TEMPLATE = """\
import torch


class Model(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("total", torch.zeros({width}, dtype=dtype))
        self.register_buffer("into", torch.eye({width}, 512, dtype=dtype).roll(1, 0))
        self.count, self.shift, self.log, self.options = 0, 1, [], {{"flip": False}}

    def forward(self, x, keep):
        a, b, n, parts = x.clone(), x + 1, 1, []
        v = a[0]
{body}
        return a, b, v.clone(), n, parts
"""

# `T` is a whole tensor, `K` a small constant, `N` a Python number and `C` a condition.
STATEMENTS = [
    "T = (T + T) % 5",
    "T = T * (N % 3) % 7",
    "T = T.flip(0) if self.options['flip'] else T + 0",
    "T = T",
    "T = torch.where(keep[:, None], T, T.roll(1, 0))",
    "T[keep] = (T[keep] @ self.into @ self.into.T + K) % 5",
    "T[keep] += 1",
    "T[:, K] = N % 4",
    "T.t()[K].neg_()",
    "T.view(-1)[K::3] = K",
    "T.remainder_(3)",
    "v = T[K]",
    "v = T[1:, K][:4]",
    "v = T.detach()[-1]",
    "v.add_(1).remainder_(5)",
    "v.copy_(self.total)",
    "self.total.copy_((self.total + v) % 5)",
    "T = (T + self.total) % 7",
    "n = N",
    "n = (n + N) % 5",
    "n = max(N, K) - min(N, 2)",
    "n = int(N * 0.5)",
    "self.count += 1",
    "self.log.append(K)",
    "parts.append(T[keep][:K] * 1)",
    "parts.append(v)",
]
NUMBERS = [
    "K",
    "n",
    "len(T[keep])",
    "int(T[K, 0])",
    "keep.sum().item()",
    "self.shift",
    "self.count",
]
CONDITIONS = [
    "keep[K]",
    "keep.any()",
    "N > 2",
    "N % 2 == 0",
    "T[K, 1] > 1",
    "keep[K].item() is True",
]


def source_of(seed):
    rng = random.Random(seed)
    choices = {"T": "ab", "K": "0123", "N": NUMBERS, "C": CONDITIONS}

    def filled(text):
        words, previous = [], ""
        for letter in text:
            is_slot = letter in choices and previous != "." and not _is_in_a_name(text, len(words))
            words.append(filled(rng.choice(choices[letter])) if is_slot else letter)
            previous = letter
        return "".join(words)

    def block(length, depth):
        for _ in range(length):
            if depth < 2 and rng.random() < 0.2:
                headers = rng.choice([["if C:"], ["if C:", "else:"], ["for _ in range(N % 3):"]])
                for header in headers:
                    yield filled(header)
                    yield from ("    " + line for line in block(rng.randint(1, 2), depth + 1))
            else:
                yield filled(rng.choice(STATEMENTS))

    body = "\n".join(" " * 8 + line for line in block(rng.randint(3, 6), 0))
    return TEMPLATE.format(width=WIDTH, body=body)


def _is_in_a_name(text, place):
    return text[place + 1 : place + 2].isalpha()


def state_of(model):
    return model.total, model.count, model.log


def check(name):
    """A refusal is allowed, but only one that leaves the model as it was."""
    seed = int(name)
    rng, dtype = random.Random(seed), DTYPES[seed % len(DTYPES)]
    rows = TALL if seed % 16 == 15 else ROWS
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / f"program_{seed}.py").write_text(source_of(seed))
        eager = run_path(str(file))["Model"](dtype)
        model = copy.deepcopy(eager)
        fast, generator = refimpl.compile(model), torch.Generator().manual_seed(seed)
        for call in range(CALLS):
            x = torch.randint(5, (rows, WIDTH), generator=generator).to(dtype)
            keep = torch.rand(rows, generator=generator) < rng.choice([0, 0.5, 0.5, 1])
            if rng.random() < 0.2:
                for each in (model, eager):
                    each.shift, each.options["flip"] = call, not each.options["flip"]
            with tuned(**TINY_TILES) if rows == ROWS and seed % 2 else nullcontext():
                if outcome := _difference(fast, model, eager, x, keep):
                    return {"status": outcome[0], "detail": f"call {call}: {outcome[1]}"}
    return {"status": "pass"}


def _difference(fast, model, eager, x, keep):
    try:
        found, refusal = fast(x, keep), None
    except refimpl.RefimplError as error:
        found, refusal = None, ("refused", str(error).splitlines()[0])
    except Exception as error:
        return "error", f"{type(error).__name__}: {error}"[:300]
    expected = None if refusal else eager(x, keep)
    try:
        pair = (found, state_of(model)), (expected, state_of(eager))
        torch.testing.assert_close(*pair, rtol=0, atol=0)
    except (AssertionError, TypeError) as error:
        return "wrong", " ".join(str(error).split())[:300]
    return refusal


def main(arguments=None):
    parser = runner.argument_parser(__doc__)
    parser.add_argument("--programs", type=int, default=2000, help="how many seeds, from 0")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one program, and stop")
    options = parser.parse_args(arguments)
    if options.show is not None:
        print(source_of(options.show))
        return 0
    logging.disable(logging.CRITICAL)
    seeds = list(map(str, range(options.programs)))
    results = runner.sweep(check, seeds, options, "build/sweeps/fuzzer.jsonl")
    for seed, result in results.items():
        if result["status"] != "pass":
            print(f"{result['status']:9}{seed}: {result['detail']}")
    counts = Counter(result["status"] for result in results.values())
    print(", ".join(f"{count} {status}" for status, count in counts.items()))
    return 0 if counts.keys() <= {"pass", "refused"} else 1


if __name__ == "__main__":
    sys.exit(main())
