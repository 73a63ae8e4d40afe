"""What has a known range stays in 32 bits, and what hasn't stays exact."""

import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax import lax

import refimpl
from refimpl.planning.machines import tuned
from refimpl.runtime import narrowing
from tests.harness import scattered
from tests.lowered_text import lowered_texts, wide_ops

ROWS = 24


def wide_tensor_ops(function, *args, **options):
    """The 64-bit ops on a whole tensor, forward and backward, as opposed to sizes and statuses."""
    texts = lowered_texts(function, *args, platforms=["tpu"], **options)["tpu"]
    return {op for op in wide_ops("".join(texts)) if op[1] >= ROWS}


def inputs():
    return torch.randn(ROWS, ROWS, requires_grad=True), scattered(9, of=ROWS)


def evaluated(expression):
    return eval(f"lambda x, keep: {expression}", {"torch": torch, "F": F, "ROWS": ROWS})


QUICK = [
    "F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True)",
    "x[(keep.cumsum(0) - 1).masked_fill(~keep, 1)]",
    "x * torch.arange(0.5, ROWS / 10 + 0.45, 0.1) + torch.arange(ROWS, dtype=torch.float32)",
    "x[keep.nonzero()[:, 0] // 2] * keep.sum()",
]
OTHERS = [
    "x.triu(1) + x.tril(-2) + torch.eye(ROWS)",
    "x.gather(1, x.argsort(1)) * (x.topk(ROWS, 0).indices % 3)",
    "x * F.one_hot(x.argmax(1), ROWS)",
    "x * ((x > 0).sum(1) ** 2 + (x > 0).long().cumsum(0))",
    "x[keep].roll(3, 0).flip(1).repeat_interleave(2, 0)",
    "x[keep] * torch.arange(len(x[keep]))[:, None]",
    "x * (torch.arange(ROWS)[:, None] - torch.arange(ROWS)).abs().clamp(max=5)",
    "x * torch.linspace(0, 1, ROWS) * torch.where(x > 0, 0.5, 2.0)",
    "x * torch.zeros(ROWS, dtype=torch.long).scatter_add(0, x.argmax(1), keep.long())",
    "x * torch.bucketize(x, x[0].sort().values)",
    "x.cummax(0).values + x.cummax(1).indices",
    "F.max_pool2d(x[None], 3, 1, 1) + F.avg_pool2d(x[None], 3, 1, 1)",
    "F.adaptive_avg_pool1d(x[:, keep], ROWS)",
    "F.interpolate(x[None, None], scale_factor=1.5, mode='bilinear')",
    "F.grid_sample(x[None, None], x.view(1, ROWS, -1, 2), align_corners=False)",
    "F.pad(x[None], (2, 2), mode='reflect')",
    "F.cross_entropy(x, x.argmin(1))",
    "x * x.detach().histc(ROWS)",
    "torch.cond(keep[0], lambda k: k.cumsum(0), lambda k: k.long() * 2, (keep,)) * x",
]


@pytest.mark.parametrize(
    "expression", [*QUICK, *(pytest.param(each, marks=pytest.mark.sweep) for each in OTHERS)]
)
def test_what_has_a_known_range_stays_in_32_bits(expression):
    function, args = evaluated(expression), inputs()
    assert wide_tensor_ops(function, *args) == set()
    torch.testing.assert_close(refimpl.compile(function)(*args), function(*args))


def test_it_can_be_switched_off():
    with narrowing.switched_off():
        assert ("compare", ROWS**2) in wide_tensor_ops(evaluated("x.triu(1)"), *inputs())


def test_an_output_is_widened_at_the_end():
    function, args = evaluated("keep.cumsum(0) * 3"), inputs()
    assert wide_tensor_ops(function, *args) == {("convert", ROWS)}
    torch.testing.assert_close(refimpl.compile(function)(*args), function(*args))


def test_a_live_tile_loop_is_narrowed_too():
    function = evaluated("(x[keep] @ x) * (x[keep] > 0).cumsum(1)")
    args = inputs()
    with tuned(least_work=0, step=0, tiles=(4, 2)):
        assert wide_tensor_ops(function, *args) == set()
        fast = refimpl.compile(function)
        torch.testing.assert_close(fast(*args), function(*args))
    assert "live-tile loop" in fast.explain()


def test_sizes_from_inputs_and_items_have_the_range_of_their_buffers():
    def function(x, n):
        return (
            x * (torch.arange(len(x)) * len(x)),
            torch.zeros(n.item())[-4:] + x.sum(),
            (torch.arange(n.item()) % n.item()).float(),
        )

    args = torch.randn(ROWS), torch.tensor(ROWS)
    options = {"dynamic_shapes": ({0: torch.export.Dim.AUTO}, None), "bounds": 32}
    assert wide_tensor_ops(function, *args, options=options) == set()
    torch.testing.assert_close(refimpl.compile(function, **options)(*args), function(*args))


EDGES = torch.tensor([0, 3, -1, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**32 + 3, -(2**63)])


def test_a_mask_from_int64_lengths_compares_in_32_bits():
    def function(lengths):
        positions = torch.arange(ROWS)
        return positions < lengths[:, None], positions == lengths[:, None]

    assert wide_tensor_ops(function, EDGES) == set()
    torch.testing.assert_close(refimpl.compile(function)(EDGES), function(EDGES))


def test_what_may_pass_32_bits_stays_exact():
    def function(x, keep):
        count, last = keep.cumsum(0), torch.arange(len(x)) + (2**31 - len(x))
        return (
            (count * 2**30, (count << 31) >> 2, last + 1, last.sum(), (count + 50_000) ** 2),
            (-last - 2, x.int().long() * 2, x.int().long().abs(), x.clamp(min=0), x % 2**32),
            (x + count, x.cumsum(0), x[count % 9], last[:, None] >= x, last[:, None] == x),
            (torch.where(keep, x, count), torch.cat([count, x]), x & -2, count // x.clamp(max=-1)),
        )

    args = EDGES, scattered(7, of=len(EDGES))
    torch.testing.assert_close(refimpl.compile(function)(*args), function(*args))


@pytest.mark.parametrize("index", [2**32 + 1, -(2**40), 5])
def test_an_index_out_of_bounds_is_reported_in_full(index):
    with pytest.raises(refimpl.CheckError, match=f"index {index} is out of bounds"):
        refimpl.compile(lambda x, i: x[i])(torch.ones(5), torch.tensor([0, index, -1]))


@pytest.mark.parametrize(
    "limits", [(-1, 1, 0.1), (0, 300, 2), (2.0**40, 2.0**41, 2.0**36), (0.5, 9000, 0.125)]
)
def test_float_ranges_match_eager(limits):
    def function():
        return [torch.arange(*limits, dtype=each) for each in (torch.float32, torch.float64)]

    torch.testing.assert_close(refimpl.compile(function)(), function(), rtol=2e-7, atol=1e-7)


def _places(x):
    return jnp.abs(x) % len(x)


# Functions of two vectors that between them use the rules.
STEPS = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum, lax.div, lax.rem),
    *(jnp.floor_divide, jnp.remainder, jnp.bitwise_and, jnp.bitwise_or, jnp.bitwise_xor),
    lambda a, b: jnp.where(a < b, -a, ~b),
    lambda a, b: lax.clamp(a, b, a[::-1]),
    lambda a, b: jnp.abs(a) * jnp.sign(b),
    lambda a, b: a**2 + b**3,
    lambda a, b: (a << (b & 15)) + (b >> (a & 31)),
    lambda a, b: a.cumsum() - b.sum(),
    lambda a, b: lax.cummax(a) + b.min() + a.argmax(),
    lambda a, b: jnp.sort(a) + jnp.argsort(b) + lax.top_k(a, len(a))[0],
    lambda a, b: a.at[_places(b)].add(b),
    lambda a, b: a.at[_places(b)].max(b).at[1].set(b[0]),
    lambda a, b: a.at[0].apply(lambda x: x * 2**20),
    lambda a, b: jnp.take(a, b % 9),
    lambda a, b: jnp.concatenate([a[2:], jnp.pad(b[:1], (1, 0), constant_values=-7)]),
    lambda a, b: lax.dynamic_update_slice(a, b[:2], (b[0],)),
    lambda a, b: a.astype(jnp.int8).astype(int) + b.astype(jnp.uint32),
    lambda a, b: lax.cond(a[0] < b[0], lambda: a, lambda: b * 3),
    lambda a, b: lax.scan(lambda total, x: (total * x, x + b[0] + total), a[0], a)[1],
    lambda a, b: lax.while_loop(lambda x: x[0] < 3, lambda x: (x[0] + 1, x[1] * b), (0, a))[1],
]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.sweep) for n in range(1, 30))]
)
def test_random_integer_programs_keep_their_values(seed):
    """Ranges lie around the ends of int32, and the inputs reach the ends of their ranges."""
    chance = random.Random(seed)
    ends = [0, 1, -1, 5, -9, 46_341, -(2**15), 2**30, 2**31 - 1, -(2**31), 2**31]
    limits = [sorted(chance.sample(ends, 2)) for _ in range(6)]
    plan = [(step, chance.random(), chance.random()) for step in chance.sample(STEPS, len(STEPS))]

    def program(*rows):
        values = [row.clip(*each) for row, each in zip(rows, limits, strict=True)]
        for step, *picks in plan:
            values.append(step(*(values[int(pick**3 * len(values))] for pick in picks)))
        return values

    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(program)(*np.zeros((6, 6), np.int64))
        plain, narrowed = jax.jit(program), jax.jit(partial(narrowing.evaluate, jaxpr))
        for _ in range(20):
            rows = np.array([[chance.choice(ends) for _ in range(6)] for _ in range(6)])
            for found, expected in zip(narrowed(*rows), plain(*rows), strict=True):
                np.testing.assert_array_equal(found, expected, strict=True)
