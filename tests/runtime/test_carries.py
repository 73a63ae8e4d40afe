"""Loops whose carry changes size. Eager's `while_loop` refuses those, so Python's is the model."""

import io
import operator
from functools import partial

import jax
import numpy as np
import pytest
import torch

import refimpl
from tests.harness import assert_close, sweep, to_jax_args, torch_gradients

X = torch.rand(3, 2, generator=torch.Generator().manual_seed(0)) + 0.5


def python_loop(goes_on, step, carry):
    while goes_on(*carry):
        carry = step(*carry)
    return carry


def appends(x, steps, loop=torch.while_loop):
    def step(count, rows):
        # The gradient of the padding's logarithm isn't finite.
        return count + 1, torch.cat([rows, rows.log().mean(0, keepdim=True).exp() * x[:1]])

    return loop(lambda count, _: count < steps, step, (torch.tensor(0), x))[1]


def from_nothing(x, steps, loop=torch.while_loop):
    def step(keys, tokens):
        keys = torch.cat([keys, tokens[-1] * x[:1]])
        return keys, torch.cat([tokens, (keys.sum(1) * tokens).softmax(0)[-1:] + 1])

    return loop(lambda keys, _: keys.shape[0] < steps, step, (x[:0], x[0, :1]))


def at_two_rates(x, steps, loop=torch.while_loop):
    def step(count, slow, fast):
        return count + 1, torch.cat([slow, fast[-1:].sin()]), torch.cat([fast, slow[-2:].cos()])

    return loop(lambda count, *_: count < steps, step, (0, x, x * 2))[1:]


def a_step_behind(x, steps, loop=torch.while_loop):
    def step(count, last, now):
        return count + 1, now.clone(), torch.cat([now, last.mean(0, keepdim=True)])

    return loop(lambda count, *_: count < steps, step, (torch.tensor(0), x, x + 1))[1:]


def in_two_dimensions(x, steps, loop=torch.while_loop):
    def step(table):
        return (torch.nn.functional.pad(table, (0, 1, 1, 0), value=0.5).cumsum(1).sin(),)

    return loop(lambda table: table.shape[1] < steps, step, (x,))


def by_the_data(x, steps, loop=torch.while_loop):
    def step(count, values):
        return count + 1, torch.cat([values, x[x > 0.5 + count / 4] * values[-1]])

    return loop(lambda count, _: count < steps, step, (torch.tensor(0), x[x > 0.6]))[1]


def nested(x, steps, loop=torch.while_loop):
    def step(count, rows):
        return count + 1, appends(rows, count % 2, loop).tanh()

    return loop(lambda count, _: count < steps, step, (torch.tensor(0), x))[1]


def shrinks(x, steps, loop=torch.while_loop):
    def step(count, left):
        return count + 1, left[left < left.max()] * 1.5

    def goes_on(count, left):
        return (left.shape[0] > 0) & (count < steps)

    return loop(goes_on, step, (torch.tensor(0), x.flatten()))[1]


def selects_afresh(x, steps, loop=torch.while_loop):
    def step(count, chosen):
        return count + 1, x[x > 0.5 + count / 8] + chosen.sum()

    return loop(lambda count, _: count < steps, step, (torch.tensor(0), x[0]))[1]


OTHERS = [at_two_rates, a_step_behind, in_two_dimensions, by_the_data, nested, shrinks]


def apply(net, *args):
    outputs, effects = jax.jit(net.apply)({}, {}, *to_jax_args(args))
    effects.check()
    return outputs


@pytest.mark.parametrize("model", [appends, *map(sweep, [from_nothing, selects_afresh, *OTHERS])])
def test_compile_gives_the_values_and_gradients_of_a_python_loop(model):
    fast = refimpl.compile(model)
    for steps in (5, 0, 1, 9):
        args = X.double(), torch.tensor(steps)
        expected = torch_gradients(partial(model, loop=python_loop), args)
        torch.testing.assert_close(torch_gradients(fast, args), expected)
    assert fast.compilations <= 1 + (model in (at_two_rates, by_the_data))


@pytest.mark.sweep
@pytest.mark.parametrize("model", [from_nothing, appends, *OTHERS])
def test_to_jax_takes_the_capacity_from_bounds(model):
    net = refimpl.to_jax(model, (X, torch.tensor(2)), bounds={"while_loop": 24})
    for steps in map(torch.tensor, (0, 1, 7)):
        assert_close(apply(net, X, steps), model(X, steps, python_loop))


@pytest.mark.sweep
@pytest.mark.parametrize("model", [shrinks, selects_afresh])
def test_a_carry_that_its_operands_limit_needs_no_bound(model):
    net = refimpl.to_jax(model, (X, torch.tensor(2)))
    for steps in map(torch.tensor, (0, 2, 7)):
        assert_close(apply(net, X, steps), model(X, steps, python_loop))
    assert "6 (derived)" in net.explain()


def test_a_carry_with_no_bound_is_refused():
    with pytest.raises(refimpl.BoundError, match=r'(?s)while_loop.*test_carries.*{"while_loop": '):
        refimpl.to_jax(appends, (X, torch.tensor(2)))


@pytest.mark.parametrize("bounds", [{"while_loop": 6}, sweep(6)])
def test_the_bound_is_of_the_largest_size(bounds):
    net = refimpl.to_jax(from_nothing, (X, torch.tensor(2)), bounds=bounds)
    assert_close(apply(net, X, torch.tensor(5)), from_nothing(X, 5, python_loop))
    with pytest.raises(refimpl.BoundError, match="size is 7, which is past the bound of 6"):
        apply(net, X, torch.tensor(10**9))


@pytest.mark.sweep
def test_a_carry_that_starts_past_its_bound_is_an_error():
    net = refimpl.to_jax(appends, (X, torch.tensor(2)), bounds=2)
    with pytest.raises(refimpl.BoundError, match="size is 3"):
        apply(net, X, torch.tensor(0))


@pytest.mark.sweep
def test_a_check_after_the_loop_does_not_bound_the_way_there():
    def swells(x, loop=torch.while_loop):
        def step(count, v):
            return count + 1, torch.cat([v, v])[: (4 - count).item() * 3]

        return loop(lambda count, _: count < 4, step, (torch.tensor(0), x))[1] + x

    torch.testing.assert_close(refimpl.compile(swells)(X), swells(X, python_loop))


@pytest.mark.sweep
def test_sizes_that_grow_together_grow_their_capacity_once():
    fast = refimpl.compile(from_nothing)
    for steps, compilations in [(20, 1), (3, 1), (50, 2), (31, 2)]:
        steps = torch.tensor(steps)
        torch.testing.assert_close(fast(X, steps), from_nothing(X, steps, python_loop))
        assert fast.compilations == compilations


@pytest.mark.sweep
def test_a_carry_may_start_at_a_size_that_varies():
    fast, steps = refimpl.compile(appends), torch.tensor(4)
    for rows in (3, 5, 2, 9):
        x = torch.rand(rows, 2) + 0.5
        torch.testing.assert_close(fast(x, steps), appends(x, steps, python_loop))
    assert fast.compilations == 2


@pytest.mark.sweep
def test_jax_differentiates_and_maps_the_loop():
    net = refimpl.to_jax(lambda x, n: appends(x, n).sum(), (X, torch.tensor(2)), bounds=12)
    gradient = jax.grad(lambda x, steps: net.apply({}, {}, x, steps)[0])
    found = jax.vmap(gradient, (None, 0))(X.numpy(), np.array([0, 4, 9]))
    for steps, each in zip((0, 4, 9), found, strict=True):
        x = X.clone().requires_grad_()
        appends(x, steps, python_loop).sum().backward()
        assert_close(each, x.grad)


@pytest.mark.sweep
@pytest.mark.parametrize("model", [from_nothing, a_step_behind])
def test_the_traced_program_runs_in_torch_and_is_saved(model):
    file, steps = io.BytesIO(), torch.tensor(4)
    program = refimpl.trace(model, (X, torch.tensor(2)))
    torch.testing.assert_close(program.module()(X, steps), model(X, steps, python_loop))
    torch.export.save(program, file)
    net = refimpl.to_jax(torch.export.load(file), bounds=8)
    assert_close(apply(net, X, steps), model(X, steps, python_loop))


@pytest.mark.parametrize("join", [operator.and_, operator.or_, operator.xor])
def test_a_comparison_of_sizes_joins_a_tensor_with_no_branch(join):
    def model(x):
        is_long = x[x > 0].shape[0] > 2
        return join(x > 1, is_long), join(is_long, x > 1)

    module = refimpl.trace(model, (X,)).module()
    for x in (X, -X):
        torch.testing.assert_close(module(x), model(x))


@pytest.mark.parametrize("step", [lambda x: (x.double(),), lambda x: (x[None],)])
def test_a_carry_keeps_its_dtype_and_rank(step):
    with pytest.raises(RuntimeError, match="must keep its dtype"):
        refimpl.trace(lambda x: torch.while_loop(lambda x: x.sum() < 9, step, (x,)), (X,))
