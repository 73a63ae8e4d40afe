"""A training step of a model with a sparse embedding table, over eager's. It should not grow with
the table. `python -m bench.sparse_gradients` prints the ratios."""

import copy

import torch
from torch import nn

import refimpl
from bench.timing import QUICK, ratio

WIDTH, BATCH, FIELDS = 64, 512, 8


class Recommender(nn.Module):
    def __init__(self, rows, lookup):
        super().__init__()
        kind = nn.EmbeddingBag if lookup == "bag" else nn.Embedding
        self.table, self.lookup = kind(rows, WIDTH, sparse=True), lookup
        self.head = nn.Sequential(nn.Linear(WIDTH, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, ids):
        rows = self.table(ids[ids % 4 == 0] if self.lookup == "selected" else ids)
        return self.head(rows).square().mean()


def _step(model, ids):
    optimisers = (
        torch.optim.SparseAdam(model.table.parameters()),
        torch.optim.Adam(model.head.parameters()),
    )

    def step():
        model(ids).backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()

    return step


class SparseGradients:
    params = ([10**4] if QUICK else [10**4, 10**6], ["embedding", "bag", "selected"])
    param_names = ("rows", "lookup")
    timeout = 300

    def track_step_over_eager(self, rows, lookup):
        torch.manual_seed(0)
        model, ids = Recommender(rows, lookup), torch.randint(rows, (BATCH, FIELDS))
        fast = refimpl.compile(copy.deepcopy(model))
        return ratio(_step(fast, ids), _step(model, ids), calls=5)

    track_step_over_eager.unit = "ratio"


def main():
    sizes, lookups = SparseGradients.params
    print("| Lookup |", *(f"{rows:,} rows |" for rows in sizes))
    print("|---" * (1 + len(sizes)) + "|")
    for lookup in lookups:
        ratios = (SparseGradients().track_step_over_eager(rows, lookup) for rows in sizes)
        print(f"| {lookup} |", *(f"{each:.2f} |" for each in ratios), flush=True)


if __name__ == "__main__":
    main()
