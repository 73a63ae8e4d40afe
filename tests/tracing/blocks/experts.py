"""The ways in which people write a loop over experts that skips the empty ones."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn


class Mixture(nn.Module):
    def __init__(self, loop, count):
        super().__init__()
        self.loop, self.count = loop, count
        self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(count))
        self.weight = nn.Parameter(torch.randn(count, 3, 3))
        self.register_buffer("uses", torch.zeros(count))

    def forward(self, x, choice):
        return self.loop(self, x, choice)


def every_subset(count):
    subsets = [s for n in range(1, count + 1) for s in itertools.combinations(range(count), n)]
    return [(torch.randn(6, 3), torch.tensor(s)[torch.arange(6) % len(s)]) for s in subsets[::-1]]


def continue_if_empty(self, x, choice):
    out = torch.zeros_like(x)
    for e, expert in enumerate(self.experts):
        (index,) = torch.where(choice == e)
        if index.numel() == 0:
            continue
        out.index_add_(0, index, expert(x[index]))
    return out


def if_any(self, x, choice):
    out = torch.zeros_like(x)
    for e, expert in enumerate(self.experts):
        mask = choice == e
        if mask.any():
            out[mask] += expert(x[mask]) * x[choice == e]
    return out


def if_count_rebinding(self, x, choice):
    out = x
    for e, n in enumerate(torch.bincount(choice, minlength=self.count)[: self.count].unbind()):
        if int(n) > 0:
            rows = x[choice == e]
            out = out + self.experts[e](rows).mean(0) + rows.max()
    return out


def early_return(self, x, choice):
    def add(out, e):
        index = (choice == e).nonzero()[:, 0]
        if not len(index):
            return out
        return out.index_add(0, index, self.experts[e](x[index]))

    out = torch.zeros_like(x)
    for e in range(self.count):
        out = add(out, e)
    return out


def over_hits(self, x, choice):
    out = torch.zeros_like(x)
    with torch.no_grad():
        mask = F.one_hot(choice, self.count + 1).T
        hits = torch.greater(mask.sum(-1), 0).nonzero()
    for e in hits:
        e = e[0]
        if e == self.count:
            continue
        (index,) = torch.where(mask[e])
        out.index_add_(0, index, self.experts[e](x[index]) @ self.weight[e])
    return out


def over_listed_hits(self, x, choice):
    out = torch.zeros_like(x)
    hits = F.one_hot(choice, self.count).any(0).nonzero().flatten().tolist()
    for e in hits:
        out[choice == e] = self.get_submodule(f"experts.{e}")(x[choice == e])
    return out


def over_positions(self, x, choice):
    out = torch.zeros_like(x)
    hits = F.one_hot(choice, self.count).any(0).nonzero()[:, 0]
    for i in range(len(hits)):
        mask = choice == hits[i]
        out[mask] = x[mask] @ self.weight[hits[i]]
    return out


def counting(self, x, choice):
    out, used, rows, share = torch.zeros_like(x), 0, 0, 0.0
    for e, expert in enumerate(self.experts):
        index = (choice == e).nonzero()[:, 0]
        if len(index) > 0:
            out[index] = expert(x[index])
            used += 1
            rows += len(index) * e
            share += 0.5
            self.uses[e] += 1
    return out / used + share, rows, self.uses.clone()


def concatenating(self, x, choice):
    rows, start, parts = x[choice.argsort(stable=True)], 0, []
    for e, n in enumerate(F.one_hot(choice, self.count).sum(0).tolist()):
        end = start + n
        if n == 0:
            continue
        parts.append(self.experts[e](rows[start:end]))
        start = end
    return torch.cat(parts, dim=0) if len(parts) else rows.new_empty(0, 3)


def stacking(self, x, choice):
    means = []
    for e, expert in enumerate(self.experts):
        mask = choice == e
        if mask.any():
            means.append(expert(x[mask]).mean(0))
    return torch.stack(means), sum(means) / len(means)


def starting_from_zero(self, x, choice):
    total, loss = 0, 0.0
    for e, expert in enumerate(self.experts):
        mask = choice == e
        if mask.any():
            y = expert(x[mask])
            total = total + y.sum(0)
            loss += y.square().mean()
    return total, loss


def over_unique(self, x, choice):
    out = torch.zeros_like(x)
    for e in choice.unique():
        out[choice == e] = self.experts[e](x[choice == e])
    return out


def starting_from_none(self, x, choice):
    total = None
    for e, expert in enumerate(self.experts):
        mask = choice == e
        if mask.any():
            y = expert(x[mask]).sum(0)
            total = y if total is None else total + y
    return total


def indexing_the_list(self, x, choice):
    sums = []
    for e, expert in enumerate(self.experts):
        if (choice == e).any():
            sums.append(expert(x[choice == e]).sum(0))
    return sums[0] - sums[-1], sums


def filling_a_dict(self, x, choice):
    sums = {}
    for e, expert in enumerate(self.experts):
        if (choice == e).any():
            sums[f"expert {e}"] = expert(x[choice == e]).sum(0)
    return sums


ONE_PATH = [
    *(continue_if_empty, if_any, if_count_rebinding, early_return),
    *(over_hits, over_listed_hits, over_positions, counting, concatenating, stacking),
    starting_from_zero,
]
SEVERAL_PATHS = [over_unique, starting_from_none, indexing_the_list, filling_a_dict]
