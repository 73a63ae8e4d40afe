"""Whatever a model writes to Python objects is written on every call, or is refused."""

import collections
import contextvars
import copy
import dataclasses
import functools
import itertools
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import refimpl
from tests.harness import first, sweep
from tests.programs.reported import hook_collects_features

X = torch.arange(1.0, 5.0)
STATS = types.SimpleNamespace(last=None)
CALLS = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object = 0


class Stateful(nn.Module):
    """Runs `step(self, x)` as its forward."""

    def __init__(self, step):
        super().__init__()
        self.step, self.count, self.scale, self.table = step, 0, 1.0, None
        self.log, self.recent = [], collections.deque(maxlen=2)
        self.deep, self.array = [[[[[[[{"slot": Slotted()}]]]]]]], np.zeros(1)

    def forward(self, x):
        return self.step(self, x)

    def state(self):
        slot = self.deep[0][0][0][0][0][0][0]["slot"]
        plain = [self.count, self.scale, self.table, self.log, list(self.recent), slot.value]
        return [*plain, self.array]


def counts(self, x):
    self.count += 1
    return x * self.count


def decays(self, x):
    self.scale *= 0.9
    return x * self.scale


def warms_up(self, x):
    self.count += 1
    return x if self.count < 3 else -x


def counts_deep_in_a_slot(self, x):
    slot = self.deep[0][0][0][0][0][0][0]["slot"]
    slot.value += 2
    return x + slot.value


def counts_rows(self, x):
    self.count += len(x[x > 2])
    return x / (self.count + 1)


def logs(self, x):
    self.log.append(x[x > 2])
    self.recent.append(x.sum().item())
    return x


def reads_its_log(self, x):
    self.log.append(1)
    return x * len(self.log)


def joins_its_log(self, x):
    self.log.append(x * 2)
    return torch.cat(self.log)


def refills_a_list(self, x):
    self.log = []
    self.log.append(x[x > 2])
    return torch.cat(self.log)


def fills_a_cache(self, x):
    if self.table is None:
        self.table = x.cos()
    return x * self.table


def needs_the_count_itself(self, x):
    self.count += 1
    return x + len(str(self.count**4))


def counts_in_an_array(self, x):
    self.array += 1
    return x


@pytest.mark.parametrize(
    ("step", "compilations"),
    [
        (counts, 1),
        (logs, 1),
        (fills_a_cache, 2),
        (reads_its_log, 5),
        *(sweep(step, 1) for step in (decays, counts_deep_in_a_slot, counts_rows)),
        *(sweep(step, 1) for step in (refills_a_list, counts_in_an_array)),
        sweep(warms_up, 2),
        sweep(needs_the_count_itself, 3),
        sweep(joins_its_log, 5),
    ],
)
def test_each_call_leaves_eagers_state(step, compilations):
    model, twin = Stateful(step), Stateful(step)
    fast = refimpl.compile(model)
    for shift in (0, -9, 1, 3, -1):
        assert_close(fast(X + shift), twin(X + shift))
        assert_close(model.state(), twin.state())
    assert fast.compilations <= compilations, fast.explain()


@pytest.mark.parametrize("step", [counts, logs, sweep(refills_a_list)])
def test_a_counter_or_a_log_is_no_reason_to_trace_again(step, capsys):
    fast = refimpl.compile(Stateful(lambda self, x: print("traced") or step(self, x)))
    for shift in range(3):
        fast(X + shift)
    assert "traced" in capsys.readouterr().out
    for shift in range(-4, 0):
        fast(X + shift)
    assert not capsys.readouterr().out


def test_a_counter_that_the_caller_resets_is_followed():
    model = Stateful(counts)
    fast = refimpl.compile(model)
    fast(X)
    model.count = 10
    assert_close(fast(X), X * 11)
    assert fast.compilations == 1


def test_a_number_that_is_set_once_in_a_while_is_followed():
    def scales_by_the_longest(self, x):
        if len(x) > self.count:
            self.count = len(x)
        return x / self.count

    fast, eager = refimpl.compile(Stateful(scales_by_the_longest)), Stateful(scales_by_the_longest)
    for n in (4, 8, 4):
        assert_close(fast(torch.ones(n)), eager(torch.ones(n)))


def test_variables_outside_the_model_are_written(monkeypatch):
    monkeypatch.setattr(STATS, "last", None)
    monkeypatch.setitem(globals(), "CALLS", 0)
    n, latest = 0, contextvars.ContextVar("latest")

    class Kept:
        doubled = None

    def model(x):
        nonlocal n
        global CALLS
        n, CALLS, STATS.last, Kept.doubled = n + 1, CALLS + 2, x.sum(), x * 2
        latest.set(-x)
        return x * n

    fast = refimpl.compile(model)
    for call, x in enumerate((X, X + 1, X + 2), 1):
        assert_close(fast(x), x * call)
        found = n, CALLS, STATS.last, Kept.doubled, latest.get()
        assert_close(found, (call, 2 * call, x.sum(), x * 2, -x))
    assert fast.compilations == 1


def count_a_call():
    global CALLS
    CALLS += 1
    return CALLS


def test_a_global_that_only_running_reveals_is_written(monkeypatch):
    def model(x):
        from tests.frontends.compiled.test_stores import count_a_call

        return x * count_a_call()

    monkeypatch.setitem(globals(), "CALLS", 0)
    fast = refimpl.compile(model)
    assert_close([fast(X), fast(X), CALLS], [X, X * 2, 2])


def test_list_and_dict_arguments_are_written():
    def model(x, log, options):
        log.append("ran")
        return x * options.pop("scale") + options["shift"]

    fast, log = refimpl.compile(model), []
    for _ in range(3):
        options = {"scale": 2, "shift": X}
        assert_close(fast(X + 1, log, options=options), (X + 1) * 2 + X)
        assert list(options) == ["shift"] and options["shift"] is X
    assert log == ["ran"] * 3
    assert fast.compilations == 1


def test_a_hook_that_is_a_bound_method_gets_each_output():
    class Tap:
        def note(self, module, args, output):
            self.hidden = output

    layer, tap = nn.Linear(4, 2), Tap()
    layer.register_forward_hook(tap.note)
    fast = refimpl.compile(layer)
    for x in (X, X + 1):
        output = fast(x)
        assert tap.hidden is output
        assert_close(output, layer(x))


def test_features_of_run_time_size_are_collected_with_their_gradients():
    model = hook_collects_features.build()
    twin, fast = hook_collects_features.build(), refimpl.compile(model)
    for seed in range(5):
        inputs = hook_collects_features.inputs(seed)
        assert_close(fast(*inputs), twin(*inputs))
        assert_close(model.seen, twin.seen)
        found, expected = (
            torch.autograd.grad(each.seen["hidden"].sum(), each.body[0].weight)
            for each in (model, twin)
        )
        assert_close(found, expected)
    assert fast.compilations == 1


@pytest.mark.parametrize("run", [refimpl.compile, lambda f: refimpl.trace(f, (X,)).module()])
def test_a_cached_table_holds_no_fake_tensor(run):
    table = functools.lru_cache(lambda n: torch.arange(float(n)).cos())

    def model(x):
        return x * table(len(x))

    found = run(model)(X)
    assert type(table(4)) is torch.Tensor
    assert_close(found, model(X))


def test_a_cache_of_random_numbers_is_refused():
    table = functools.cache(lambda: torch.randn(4))
    with pytest.raises(refimpl.TraceError, match="caches random numbers"):
        refimpl.compile(lambda x: x * table())(X)
    assert type(table()) is torch.Tensor


def forever():
    while True:
        yield random.Random().random()


def started(iterator, steps):
    for _ in range(steps):
        next(iterator)
    return iterator


@pytest.mark.parametrize(
    "make",
    [
        lambda: random.Random(0).random,
        lambda: np.random.default_rng(0).random,
        lambda: np.random.RandomState(0).rand,
        lambda: functools.partial(next, itertools.count()),
        lambda: functools.partial(next, started(itertools.cycle([1, 2, 3]), 4)),
        lambda: functools.partial(next, map(float, range(9))),
        lambda: functools.partial(next, started(forever(), 1)),
    ],
)
def test_a_generator_is_refused(make):
    draw = make()
    with pytest.raises(refimpl.TraceError, match="same value on every call"):
        refimpl.compile(lambda x: x * draw())(X)


def test_a_layer_made_on_first_use_is_refused_until_it_is_there():
    def builds(self, x):
        if self.table is None:
            self.table = nn.Linear(4, 2)
        return self.table(x)

    model = Stateful(builds)
    fast = refimpl.compile(model)
    with pytest.raises(refimpl.TraceError, match="call it once first"):
        fast(X)
    assert model.table is None and not list(model.parameters())
    expected = model(X)
    assert_close(fast(X), expected)


def test_a_failed_call_writes_nothing():
    def keeps_the_largest(self, x):
        self.count += 1
        self.log.append(x[x > 0].max())

    model = Stateful(keeps_the_largest)
    fast = refimpl.compile(model)
    with pytest.raises(RuntimeError):
        fast(-X)
    assert (model.count, model.log) == (0, [])
    fast(X)
    assert (model.count, model.log) == (1, [X.max()])


def test_threads_lose_no_count():
    model = Stateful(counts)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(refimpl.compile(model), [torch.ones(())] * 40))
    assert sorted(found) == list(range(1, 41))


@pytest.mark.sweep
def test_a_metric_accumulates():
    torchmetrics = pytest.importorskip("torchmetrics")
    metric = torchmetrics.MeanSquaredError()
    twin = copy.deepcopy(metric)
    fast = refimpl.compile(lambda x, y, keep: metric(x[keep], y[keep]))
    for live in (2, 4, 1, 3):
        x, y, keep = torch.randn(4), torch.randn(4), first(live, of=4)
        assert_close(fast(x, y, keep), twin(x[keep], y[keep]))
        assert_close(metric.compute(), twin.compute())
    assert metric.update_count == 4
    assert fast.compilations == 1, fast.explain()
