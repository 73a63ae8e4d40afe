"""Records the exact figures of programs on the CPU; with --check, fails if one has got worse."""

from pathlib import Path

import torch

import refimpl
from bench import live_size
from bench.exact import record_or_check

RECORD = Path(__file__).with_name("recorded.json")


def _growing_size():
    fast = refimpl.compile(lambda x, repeats: x.repeat_interleave(repeats))
    return fast, [(torch.ones(4), torch.full((4,), count)) for count in range(1, 200, 7)]


def _dynamic_batch():
    fast = refimpl.compile(torch.nn.Linear(4, 4), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    return fast, [(torch.ones(batch, 4),) for batch in range(2, 65)]


def _skipped_experts():
    def experts(x, choice):
        out = torch.zeros_like(x)
        for expert in range(64):
            (token,) = torch.where(choice == expert)
            if token.numel() == 0:
                continue
            out.index_add_(0, token, x[token] * expert)
        return out

    generator = torch.Generator().manual_seed(0)
    choices = torch.randint(64, (6, 32), generator=generator)
    return refimpl.compile(experts), [(torch.ones(32, 2), choice) for choice in choices]


CALL_SEQUENCES = {
    "a size that grows 200-fold": _growing_size,
    "batches of 2 to 64": _dynamic_batch,
    "64 experts, skipped when empty": _skipped_experts,
}


def _compilations(build):
    fast, calls = build()
    with torch.no_grad():
        for args in calls:
            fast(*args)
    return fast.compilations


def current_figures():
    return {
        f"forward MLP, {rows} rows: temporary bytes": live_size.temporary_bytes(rows)
        for rows in live_size.TemporaryMemory.params[0]
    } | {f"{name}: compilations": _compilations(build) for name, build in CALL_SEQUENCES.items()}


if __name__ == "__main__":
    record_or_check(RECORD, current_figures, __doc__)
