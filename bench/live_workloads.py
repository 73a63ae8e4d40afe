"""The programs of the live-size benchmarks: each in PyTorch, and by hand in JAX.

`exact(params, x, other, counts)` is compiled anew for each count of live rows, which it is told.
Where a model returns rows, both versions write them back among zeros, as a layer would.
"""

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from torch import nn


def _linear(params, name, x):
    return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]


def _mlp(width, hidden):
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))


def _exact_mlp(params, name, x):
    return _linear(params, f"{name}.2", jax.nn.relu(_linear(params, f"{name}.0", x)))


class OnKeptRows(nn.Module):
    def forward(self, x, keep):
        out = torch.zeros_like(x)
        out[keep] = self.on_rows(x[keep])
        return out

    def exact(self, params, x, keep, counts):
        (index,) = jnp.nonzero(keep, size=counts[0])
        rows = self.exact_on_rows(params, x.at[index].get(mode="promise_in_bounds"))
        return jnp.zeros_like(x).at[index].set(rows, unique_indices=True, indices_are_sorted=True)

    def other_input(self, keep):
        return keep

    def counts(self, keep):
        return (int(keep.sum()),)


class MaskedMlp(OnKeptRows):
    def __init__(self, width=512, hidden=2048):
        super().__init__()
        self.width, self.mlp = width, _mlp(width, hidden)

    def on_rows(self, rows):
        return self.mlp(rows)

    def exact_on_rows(self, params, rows):
        return _exact_mlp(params, "mlp", rows)


class LinearBatchNormRelu(OnKeptRows):
    def __init__(self, width=1024):
        super().__init__()
        self.width, self.lift, self.norm = width, nn.Linear(width, width), nn.BatchNorm1d(width)

    def on_rows(self, rows):
        return self.norm(self.lift(rows)).relu()

    def exact_on_rows(self, params, rows):
        h = _linear(params, "lift", rows)
        h = (h - h.mean(0)) * jax.lax.rsqrt(h.var(0) + self.norm.eps)
        return jax.nn.relu(h * params["norm.weight"] + params["norm.bias"])


class Attention(OnKeptRows):
    def __init__(self, width=128, heads=1):
        super().__init__()
        self.width, self.heads = width, heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def on_rows(self, rows):
        q, k, v = self.qkv(rows).unflatten(1, (3, self.heads, -1)).permute(1, 2, 0, 3)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1))

    def exact_on_rows(self, params, rows):
        qkv = _linear(params, "qkv", rows).reshape(len(rows), 3, self.heads, -1)
        q, k, v = qkv.transpose(1, 2, 0, 3)
        mixed = jax.nn.softmax(q * q.shape[-1] ** -0.5 @ k.mT) @ v
        return _linear(params, "out", mixed.swapaxes(0, 1).reshape(rows.shape))


class MaskedLmLoss(nn.Module):
    def __init__(self, width=512, vocabulary=4096):
        super().__init__()
        self.width, self.head = width, nn.Linear(width, vocabulary)

    def forward(self, x, labels):
        masked = labels != -100
        return F.cross_entropy(self.head(x[masked]), labels[masked])

    def exact(self, params, x, labels, counts):
        (index,) = jnp.nonzero(labels != -100, size=counts[0])
        logits = _linear(params, "head", x.at[index].get(mode="promise_in_bounds"))
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[index, None], 1).mean()

    def other_input(self, keep):
        return torch.where(keep, torch.randint(self.head.out_features, keep.shape), -100)

    def counts(self, labels):
        return (int((labels != -100).sum()),)


class Experts(nn.Module):
    """Each live token goes to two of the experts. The others are routed to -1, which is none."""

    def __init__(self, width=256, hidden=1024, experts=8):
        super().__init__()
        self.width, self.gate = width, nn.Linear(width, 2)
        self.experts = nn.ModuleList(_mlp(width, hidden) for _ in range(experts))

    def forward(self, x, choice):
        weight, out = self.gate(x).softmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            token, rank = torch.where(choice == number)
            out.index_add_(0, token, expert(x[token]) * weight[token, rank, None])
        return out

    def exact(self, params, x, choice, counts):
        weight, out = jax.nn.softmax(_linear(params, "gate", x)), jnp.zeros_like(x)
        for number, count in enumerate(counts):
            token, rank = jnp.nonzero(choice == number, size=count)
            rows = x.at[token].get(mode="promise_in_bounds")
            rows = _exact_mlp(params, f"experts.{number}", rows) * weight[token, rank, None]
            out = out.at[token].add(rows)
        return out

    def other_input(self, keep):
        choice = torch.rand(len(keep), len(self.experts)).topk(2).indices
        return torch.where(keep[:, None], choice, -1)

    def counts(self, choice):
        return tuple(int((choice == number).sum()) for number in range(len(self.experts)))


WORKLOADS = {
    "masked MLP": MaskedMlp,
    "masked-LM head and loss": MaskedLmLoss,
    "Linear, BatchNorm1d, ReLU": LinearBatchNormRelu,
    "8 experts, top 2": Experts,
    "attention over kept tokens": Attention,
}


def _assign(x, y, m):
    x = x.clone()
    x[m] = y[m].sqrt() * 2 + 1
    return x


def _increment(x, y, m):
    x = x.clone()
    x[m] += 1
    return x


# Each cheap mask, and what an expert writes for it.
MASKS = {
    "x[m] = f(y[m])": (_assign, lambda x, y, m: jnp.where(m, jnp.sqrt(y) * 2 + 1, x)),
    "x[m] += 1": (_increment, lambda x, y, m: jnp.where(m, x + 1, x)),
    "(a[m] - b[m]).abs().mean()": (
        lambda a, b, m: (a[m] - b[m]).abs().mean(),
        lambda a, b, m: jnp.where(m, jnp.abs(a - b), 0).sum() / m.sum(),
    ),
}
