from functools import partial

import jax
import pytest
import torch
import torch.nn.functional as F

import refimpl
from tests.harness import first, sweep, to_jax_args
from tests.lowerings.layer_checks import Selected, randn

COUNT = 4000


def distance(a, b):
    """The Kolmogorov-Smirnov statistic of two samples."""
    a, b = (each.flatten().double().sort().values for each in (a, b))
    points = torch.cat([a, b])
    shares = [torch.searchsorted(each, points, right=True) / len(each) for each in (a, b)]
    return (shares[0] - shares[1]).abs().max()


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: (torch.rand_like(x), torch.randn_like(x), torch.randint(-3, x.numel(), x.shape)),
        sweep(lambda x: (x.bernoulli(), x.clone().bernoulli_(0.2), x.clone().exponential_(2))),
        sweep(
            lambda x: (x.clone().uniform_(2, 5), torch.normal(x, 2), torch.normal(1, 3, x.shape))
        ),
        sweep(lambda x: (x.clone().random_(7), x.to(torch.int8).random_(), x.long().random_())),
        sweep(lambda x: (torch.rand_like(x.bfloat16()), torch.randn_like(x.half()))),
        sweep(lambda x: (torch.poisson(x * 9), torch.binomial(torch.full_like(x, 9), x))),
        sweep(lambda x: (torch._standard_gamma(x), torch._sample_dirichlet(x + 0.5) * x.numel())),
        sweep(lambda x: (torch.multinomial(x, COUNT, True), torch.multinomial(x, COUNT - 1000))),
    ],
)
def test_draws_follow_eagers_distribution(draw):
    torch.manual_seed(0)
    model, args = Selected(draw, [[0]]), (torch.rand(2 * COUNT), first(COUNT, of=2 * COUNT))
    for found, expected in zip(refimpl.compile(model)(*args), model(*args), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert distance(found, expected) < 0.05


def test_randperm_permutes_the_live_indices():
    torch.manual_seed(0)
    shuffle = refimpl.compile(lambda keep: torch.randperm(keep.nonzero().shape[0]))
    for live in (0, 1, 3, 8):
        assert shuffle(first(live, of=8)).sort().values.tolist() == list(range(live))
    assert len({tuple(shuffle(first(3, of=8)).tolist()) for _ in range(60)}) == 6


@pytest.mark.parametrize("p", [0.25, sweep(1.0)])
def test_dropout_scales_what_it_keeps_forward_and_backward(p):
    torch.manual_seed(0)
    x = torch.ones(COUNT, requires_grad=True)
    y = refimpl.compile(Selected(partial(F.dropout, p=p), [[0]]))(x, first(3000, of=COUNT))
    y.sum().backward()
    torch.testing.assert_close(y.unique(), F.dropout(x, p).unique())
    assert (y == 0).float().mean().item() == pytest.approx(p, abs=0.03)
    torch.testing.assert_close(x.grad, F.pad(y, (0, 1000)))


def test_the_key_decides_the_draws_and_each_op_has_its_own():
    args = (randn(8),)
    net = refimpl.to_jax(lambda x: (torch.rand_like(x), torch.rand_like(x)), args)
    apply = partial(jax.jit(net.apply), net.params, net.buffers, *to_jax_args(args))
    (a, b), (again, _), (other, _) = (apply(prng_key=jax.random.key(i))[0] for i in (0, 0, 1))
    assert (a == again).all() and (a != b).all() and (a != other).all()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (torch.bernoulli, "probability"),
        (lambda x: torch.randint(x[x > 9].numel(), (2,)), "no integer"),
    ],
)
def test_parameters_that_eager_rejects(draw, message):
    x = torch.tensor([0.5, 1.5])
    with pytest.raises(RuntimeError):
        draw(x)
    with pytest.raises(refimpl.CheckError, match=message):
        refimpl.compile(draw)(x)
