import jax
import pytest
import torch
from torch import nn

import refimpl
from tests.harness import assert_close, assert_matches_eager, first, to_jax_args


class Expand(nn.Module):
    def forward(self, phones, durations):
        return phones.repeat_interleave(durations, dim=0)


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = nn.ModuleDict({"expand": Expand()})

    def forward(self, phones, durations):
        return self.decoder["expand"](phones, durations)


KEY = "decoder.expand:repeat_interleave"
PHONES = torch.randn(3, 2)
ARGS = PHONES, torch.tensor([1, 2, 3])


def run(net, *args):
    outputs, effects = net.apply(net.params, net.buffers, *to_jax_args(args))
    effects.check()
    return outputs


def test_a_size_with_no_bound_names_its_key_and_line():
    with pytest.raises(refimpl.BoundError) as raised:
        refimpl.to_jax(Speech(), ARGS)
    assert f'bounds={{"{KEY}": ' in str(raised.value)
    assert "phones.repeat_interleave(durations, dim=0)" in str(raised.value)


@pytest.mark.parametrize("bounds", [6, {KEY: 6}])
def test_a_size_may_reach_its_bound_and_not_pass_it(bounds):
    net = refimpl.to_jax(Speech(), ARGS, bounds=bounds)
    assert_close(run(net, *ARGS), Speech()(*ARGS))
    with pytest.raises(refimpl.BoundError, match=f'bounds={{"{KEY}": 7}}'):
        run(net, PHONES, torch.tensor([2, 2, 3]))
    with pytest.raises(refimpl.BoundError, match=KEY):
        refimpl.compile(Speech(), bounds=bounds)(PHONES, torch.tensor([2, 2, 3]))


def test_a_key_that_matches_nothing_lists_the_keys():
    bounds = {KEY: 6, "encoder:nonzero": 4}
    with pytest.raises(refimpl.BoundError, match=f"(?s)encoder:nonzero.*{KEY}"):
        refimpl.to_jax(Speech(), ARGS, bounds=bounds)
    with pytest.raises(refimpl.BoundError, match=f"(?s)encoder:nonzero.*{KEY}"):
        refimpl.compile(Speech(), bounds=bounds)(*ARGS)


def test_a_mistyped_key_is_reported_with_the_size_that_it_missed():
    with pytest.raises(refimpl.BoundError, match=f"(?s){KEY}.*decoder:repeat"):
        refimpl.to_jax(Speech(), ARGS, bounds={"decoder:repeat": 6})


@pytest.mark.parametrize("bounds", [-1, 2.5, "8", {KEY: None}, True])
def test_a_bound_is_a_count(bounds):
    with pytest.raises(refimpl.BoundError, match="non-negative int"):
        refimpl.compile(Speech(), bounds=bounds)


@pytest.mark.parametrize(
    "options",
    [
        *({"bounds": bounds} for bounds in (2**31, {KEY: 10**30}, {3: 4})),
        *({"memory_limit": limit} for limit in (-1, 0, "8GB", None, True, float("nan"))),
    ],
    ids=str,
)
def test_an_impossible_option_is_refused_when_given(options):
    with pytest.raises(refimpl.BoundError, match=next(iter(options)).removesuffix("s")):
        refimpl.compile(Speech(), **options)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x.repeat_interleave(10**12, 0),
        lambda x, n: x.repeat(10**6, 10**6),
        lambda x, n: x.repeat_interleave(n, 0),
        lambda x, n: x.repeat_interleave(n // 1000, 0),
        lambda x, n: torch.arange(n[0].item()),
        lambda x, n: n.bincount(),
    ],
)
def test_an_impossible_size_is_refused_before_anything_is_compiled(function, caplog):
    with caplog.at_level("INFO", "refimpl"), pytest.raises(refimpl.BoundError):
        refimpl.compile(function)(PHONES, torch.full((3,), 10**12))
    assert "lowering to JAX" in caplog.text and "XLA" not in caplog.text


def test_a_refused_size_leaves_nothing_behind():
    fast = refimpl.compile(Speech(), memory_limit=4096)
    expected = fast(*ARGS)
    for count in (10**12, 1000):
        assert fast.compilations == 1
        with pytest.raises(refimpl.BoundError):
            fast(PHONES, torch.full((3,), count))
        torch.testing.assert_close(fast(*ARGS), expected)
    larger = PHONES, torch.full((3,), 20)
    torch.testing.assert_close(fast(*larger), Speech()(*larger))


def test_a_key_tightens_a_derived_bound_and_an_int_does_not():
    x = torch.randn(8, 2)
    args = x, first(3, of=8)
    assert run(refimpl.to_jax(lambda x, k: x[k], args, bounds=3), *args).data.shape == (8, 2)
    net = refimpl.to_jax(lambda x, k: x[k], args, bounds={"index": 3})
    assert run(net, *args).data.shape == (3, 2)
    with pytest.raises(refimpl.BoundError, match="its size is 4"):
        run(net, x, first(4, of=8))


def test_a_later_check_bounds_a_size():
    def model(phones, durations):
        frames = phones.repeat_interleave(durations, dim=0)
        torch._check(frames.shape[0] <= 6)
        return frames

    net = refimpl.to_jax(model, ARGS)
    assert run(net, *ARGS).data.shape == (6, 2)
    with pytest.raises(refimpl.CheckError):
        run(net, PHONES, torch.tensor([5, 5, 5]))


@pytest.mark.parametrize(
    ("function", "capacity"),
    [
        (lambda v, w: torch.cat([v, w, v]), 24),
        (lambda v, w: (v[:, None] * w).flatten(), 64),
        (lambda v, w: v[v.shape[0] // 2 :], 4),
        (lambda v, w: v[::3], 3),
        (lambda v, w: v[-2:], 2),
        (lambda v, w: v[v > 0].unique(), 8),
    ],
)
def test_derived_capacities_are_tight(function, capacity):
    def model(x, a, b):
        return function(x[a], x[b])

    calls = [(torch.randn(8), first(a, of=8), first(b, of=8)) for a, b in [(5, 3), (0, 1), (8, 8)]]
    assert run(refimpl.to_jax(model, calls[0]), *calls[0]).data.shape == (capacity,)
    assert_matches_eager(model, *calls)


@pytest.mark.parametrize("convert", [refimpl.to_jax, lambda f, args: refimpl.compile(f)(*args)])
def test_a_huge_capacity_is_refused_before_it_is_allocated(convert):
    def cube(x, keep):
        v = x[keep]
        return v[:, None, None] * v[:, None] * v

    with pytest.raises(refimpl.BoundError, match=r'(?s)mul needs.*GiB.*bounds={"index"'):
        convert(cube, (torch.ones(2**16), first(3, of=2**16)))


def test_the_memory_limit_is_adjustable():
    args = torch.ones(1024), first(3, of=1024)
    with pytest.raises(refimpl.BoundError, match="memory_limit"):
        refimpl.to_jax(lambda x, k: x[k], args, memory_limit=1000)


def test_the_program_is_the_same_size_at_any_capacity():
    def model(x, keep):
        v = x[keep]
        return torch.cat([v.flip(0), v.cumsum(0)]).T.reshape(-1).sort().values

    def equations(rows):
        args = torch.ones(rows, 2), first(1, of=rows)
        net = refimpl.to_jax(model, args)
        return str(jax.make_jaxpr(net.apply)({}, {}, *to_jax_args(args))).count(" = ")

    assert equations(2**16) == equations(2**20)
