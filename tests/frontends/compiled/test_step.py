"""A whole training step as one program: the backward pass, clipping, the optimiser and its rate."""

import copy
import logging
import math
import pickle
from functools import partial

import jax
import numpy as np
import pytest
import torch
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import refimpl
from refimpl.frontends import boundary
from refimpl.frontends.compiled import calls
from refimpl.frontends.compiled.entry import CacheEntry
from refimpl.frontends.device import views
from refimpl.frontends.device.tensor import DeviceTensor
from tests.frontends.compiled.outcomes import mostly_swept
from tests.frontends.compiled.steps import (
    ROWS,
    WIDTH,
    Classifier,
    Experts,
    Pair,
    Small,
    assert_close,
    batch,
    routed,
    state_of,
    whole_step,
)

sweep = pytest.mark.sweep
SGD = partial(optim.SGD, lr=0.1)
MOMENTUM = partial(SGD, momentum=0.9)
ADAM = partial(optim.AdamW, lr=0.01)

CONFIGURED = {
    "sgd": partial(SGD, weight_decay=0.1),
    "dampened": partial(MOMENTUM, dampening=0.3, maximize=True),
    "nesterov": partial(MOMENTUM, nesterov=True),
    "adam": partial(optim.Adam, lr=0.01, weight_decay=0.1),
    "amsgrad": partial(optim.Adam, lr=0.01, amsgrad=True, maximize=True),
    "adamw": ADAM,
    "adagrad": partial(optim.Adagrad, lr_decay=0.1, weight_decay=0.1),
    "rmsprop": partial(optim.RMSprop, momentum=0.5, centered=True),
}
OTHERS = ("Adadelta", "Adafactor", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")
OPTIMISERS = {
    f"{name}-{way}": partial(make, **({} if way == "plain" else {way: True}))
    for name, make in (CONFIGURED | {name: getattr(optim, name) for name in OTHERS}).items()
    for way in ("plain", "foreach", "fused")
    if way != "fused" or name not in ("rmsprop", *OTHERS)
}


@pytest.fixture
def traces(caplog):
    caplog.set_level(logging.INFO, logger="refimpl")
    return lambda: caplog.messages.count("tracing ...")


@sweep
@pytest.mark.parametrize("name", OPTIMISERS)
def test_a_step_is_eagers(name):
    pair = Pair(OPTIMISERS[name]).train(7)
    # RAdam begins to adapt its rate at the sixth step, and ASGD to average at the second.
    assert pair.fast.compilations <= 2 + name.startswith(("RAdam", "ASGD"))
    assert pair.ours.model.unused.weight.grad is None


@sweep
def test_muon_steps_its_matrices():
    def make(parameters):
        return optim.Muon([p for p in parameters if p.ndim == 2])

    pair = Pair(make)
    for number in range(3):
        pair.fast(*batch(number)), pair.slow(*batch(number))
    # It orthogonalises in bfloat16.
    torch.testing.assert_close(*map(state_of, pair.runs), rtol=2e-2, atol=2e-4)


@sweep
def test_a_closure_and_hooks_run_as_in_eager():
    def make_step(run):
        model, optimiser, run.log = run.model, run.optimiser, []
        log = run.log
        optimiser.register_step_post_hook(lambda *_: log.append(model.last.weight.norm().detach()))

        def step(*batch):
            def closure():
                optimiser.zero_grad()
                (loss := model(*batch)).backward()
                return loss.detach()

            return optimiser.step(closure)

        return step

    pair = Pair(MOMENTUM, make_step).train()
    assert_close(pair.ours.log, pair.eager.log)


def clearing(run, set_to_none):
    model, optimiser = run.model, run.optimiser

    def step(*batch):
        optimiser.zero_grad(set_to_none)
        model(*batch).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.05)
        optimiser.step()

    return step


@pytest.mark.parametrize("set_to_none", mostly_swept([False, True], 1))
def test_gradients_that_outlive_the_call_are_eagers(set_to_none):
    pair = Pair(SGD, partial(clearing, set_to_none=set_to_none), Small()).train(2)
    gradient = pair.ours.model.last.weight.grad
    pair.train(2)
    assert (pair.ours.model.last.weight.grad is gradient) != set_to_none
    assert not gradient.requires_grad
    assert pair.fast.compilations <= 2


def accumulating(run):
    model, optimiser = run.model, run.optimiser

    def step(steps, *batch):
        (model(*batch) / 3).backward()
        if steps:
            optimiser.step()
            optimiser.zero_grad()

    return step


@sweep
def test_gradients_accumulate_over_calls():
    pair = Pair(MOMENTUM, accumulating)
    for number in range(9):
        pair.step(number % 3 == 2, *batch(number))
    assert pair.fast.compilations == 4


class Trainer:
    def __init__(self, run):
        self.weight, self.optimiser, self.calls = run.model.last.weight, run.optimiser, 0

    def step(self, x):
        (self.weight * x).square().sum().backward()
        self.calls += 1
        if self.calls % 3 == 0:
            self.optimiser.step()
            self.optimiser.zero_grad()


def test_a_branch_on_a_count_of_calls_runs_only_the_side_that_it_takes(monkeypatch):
    pair, runs, run = Pair(SGD, lambda run: Trainer(run).step), [], CacheEntry._run_on_host
    monkeypatch.setattr(CacheEntry, "_run_on_host", lambda *args: runs.append(1) or run(*args))
    for _ in range(7):
        pair.step(torch.randn(WIDTH))
    assert len(runs) == 7


@pytest.mark.parametrize("clear", mostly_swept([optim.SGD.zero_grad, None], 1))
def test_a_block_that_clears_gradients_clears_them_only_when_it_runs(clear):
    def make_step(run):
        weight, optimiser = run.model.last.weight, run.optimiser

        def step(x):
            (weight * x).sum().backward()
            if x.sum() > 0:
                if clear:
                    clear(optimiser)
                else:
                    del weight.grad

        return step

    pair = Pair(SGD, make_step)
    for sign in (1, -1, -1, 1):
        pair.step(torch.full((WIDTH,), sign * 0.5))


@sweep
def test_a_step_is_skipped_where_the_norm_is_not_finite():
    def make_step(run):
        model, optimiser = run.model, run.optimiser

        def step(scale, *batch):
            (model(*batch) * scale).backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                optimiser.step()
            optimiser.zero_grad()

        return step

    pair = Pair(ADAM, make_step)
    for number, scale in enumerate([math.inf, 1, 1, math.nan, 1]):
        pair.step(torch.tensor(float(scale)), *batch(number))


@sweep
def test_an_optimiser_alone_takes_the_gradients_of_an_eager_pass():
    pair = Pair(ADAM, lambda run: run.optimiser.step)
    for number in range(3):
        for run in pair.runs:
            run.model(*batch(number)).backward()
        pair.step()
    assert pair.fast.compilations == 2


@sweep
@pytest.mark.parametrize("place", [None, refimpl.to_device])
def test_groups_and_a_loaded_state(place):
    def make(parameters):
        first, *others = parameters
        return ADAM([{"params": [first], "lr": 0.1, "betas": (0.5, 0.9)}, {"params": others}])

    pair = Pair(make, place=place).train(2)
    saved = pickle.dumps(pair.eager.optimiser.state_dict())
    pair.train(2)
    for run in pair.runs:
        run.optimiser.load_state_dict(pickle.loads(saved))
    assert pair.train(2).fast.compilations == 2
    kinds = {type(x) for state in pair.ours.optimiser.state.values() for x in state.values()}
    assert kinds == {DeviceTensor if place else torch.Tensor}


@sweep
def test_the_model_and_its_optimiser_may_be_arguments(monkeypatch):
    def step(model, optimiser, *batch):
        optimiser.zero_grad()
        model(*batch).backward()
        optimiser.step()

    pair = Pair(MOMENTUM, lambda run: step)
    for number in range(5):
        if number == 3:
            monkeypatch.setattr(calls, "Watch", None)
        for run, call in zip(pair.runs, (pair.fast, step), strict=True):
            call(run.model, run.optimiser, *batch(number))
        pair.assert_same_state()


def scheduled(run, reads=False):
    inner, schedule = whole_step(run), run.schedule

    def step(*batch):
        loss = inner(*batch)
        schedule.step(*[loss] * (type(schedule) is lr_scheduler.ReduceLROnPlateau))
        return (loss, schedule.get_last_lr()) if reads else loss

    return step


def warming_up(step):
    return float(step) / 4 if step < 4 else 0.5 * (1 + math.cos(step / 9))


def in_sequence(optimiser):
    parts = lr_scheduler.LinearLR(optimiser), lr_scheduler.CosineAnnealingLR(optimiser, 20)
    return lr_scheduler.SequentialLR(optimiser, parts, [3])


SCHEDULES = {
    "one cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=12),
    "step": partial(lr_scheduler.StepLR, step_size=3),
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=20),
    "lambda": partial(lr_scheduler.LambdaLR, lr_lambda=warming_up),
}
PUT_OFF = {
    "milestones": partial(lr_scheduler.MultiStepLR, milestones=[3, 7]),
    "sequence": in_sequence,
    "numpy": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: float(np.cos(step / 9))),
    "plateau": partial(lr_scheduler.ReduceLROnPlateau, patience=1),
}


@pytest.mark.parametrize("name", mostly_swept([*SCHEDULES, *PUT_OFF], 1))
def test_a_scheduler_inside_costs_no_compilation(name, traces, monkeypatch):
    pair = Pair(MOMENTUM, scheduled, Small(), schedule=(SCHEDULES | PUT_OFF)[name]).train(7)
    if name != "plateau":
        monkeypatch.setattr(calls, "Watch", None)
    assert pair.train(3).fast.compilations == 2 + (name == "plateau")
    assert traces() <= 3 + (name == "plateau")


@sweep
@pytest.mark.parametrize("make", [OPTIMISERS["adamw-fused"], OPTIMISERS["nesterov-foreach"]])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_scheduler_outside_costs_no_compilation(name, make):
    pair = Pair(make, model=Small(), schedule=SCHEDULES[name])
    for number in range(10):
        pair.step(*batch(number))
        for run in pair.runs:
            run.schedule.step()
    assert pair.fast.compilations == 2


@sweep
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_scheduler_that_is_read_is_traced(name, monkeypatch):
    pair = Pair(ADAM, partial(scheduled, reads=True), schedule=SCHEDULES[name]).train(7)
    monkeypatch.setattr(calls, "Watch", None)
    assert pair.train(3).fast.compilations <= 3


AFTER_THE_SCHEDULER = {
    "returns the rate": lambda group, seen: group["lr"],
    "computes with it": lambda group, seen: torch.ones(2) * group.get("lr"),
    "asks its type": lambda group, seen: isinstance(group["lr"], float),
    "keeps it": lambda group, seen: seen.update(rate=group["lr"]),
    "overwrites it": lambda group, seen: group.update(lr=0.25),
    "changes what the schedule reads": lambda group, seen: seen.update(gain=seen["gain"] / 2),
}


@pytest.mark.parametrize("name", mostly_swept(list(AFTER_THE_SCHEDULER), 1))
def test_what_follows_a_scheduler_sees_its_step(name):
    def make_step(run):
        optimiser, seen, then = run.optimiser, {"gain": 1.0}, AFTER_THE_SCHEDULER[name]
        schedule = lr_scheduler.LambdaLR(optimiser, lambda step: seen["gain"] / (1 + step))
        run.seen, group = seen, optimiser.param_groups[0]

        def step():
            optimiser.step()
            schedule.step()
            return then(group, seen)

        return step

    pair = Pair(SGD, make_step)
    for _ in range(3):
        pair.step()
        assert_close(pair.ours.seen, pair.eager.seen)


@sweep
def test_a_scheduler_in_a_block_steps_only_when_that_runs():
    def make_step(run):
        schedule, optimiser = run.schedule, run.optimiser

        def step(x):
            optimiser.step()
            if x.sum() > 0:
                schedule.step()

        return step

    pair = Pair(SGD, make_step, schedule=SCHEDULES["cosine"])
    for sign in (1, -1, 1, 1, -1):
        pair.step(torch.full((2,), float(sign)))


@sweep
def test_a_rate_that_is_a_tensor_is_scheduled_in_place():
    def make(parameters):
        return optim.Adam(parameters, lr=torch.tensor(0.01))

    assert Pair(make, scheduled, schedule=SCHEDULES["step"]).train(7).fast.compilations <= 3


def test_a_step_leaves_nothing_to_differentiate():
    model = nn.Linear(3, 3)

    def update(x):
        with torch.no_grad():
            model.weight.mul_(0.5).add_(x)
        model.bias.data.add_(x)

    fast = refimpl.compile(update)
    fast(torch.ones(3))
    (executable,) = fast._cache.executables.values()
    assert not executable.latest.given[0].wanted
    assert torch.ops.aten.where.self not in {
        x.target for x in executable.lowered.exported.graph.nodes
    }


@pytest.mark.parametrize("place", mostly_swept([refimpl.to_device, None], 1))
def test_a_failed_check_loses_nothing(place):
    def make_step(run):
        inner = clearing(run, set_to_none=False)

        def step(x, keep, labels, place):
            inner(x, keep, labels)
            run.schedule.step()
            return x[place]

        return step

    pair = Pair(MOMENTUM, make_step, Small(), schedule=SCHEDULES["cosine"], place=place)
    for number in range(4):
        with pytest.raises(refimpl.CheckError):
            pair.fast(*batch(number), torch.tensor([ROWS]))
        pair.assert_same_state()
        pair.step(*batch(number), torch.tensor([0]))


def buffers_of(run):
    state = (x for each in run.optimiser.state.values() for x in each.values())
    return [views.held(x).array() for x in (*run.model.last.parameters(), *state)]


@pytest.mark.parametrize("is_split", mostly_swept([True, False], 1))
def test_on_the_device_a_step_is_in_place(is_split, monkeypatch):
    mesh = jax.make_mesh((8,), ("data",))
    by_rows, everywhere = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())

    def where(name, x):
        return None if not is_split else by_rows if x.shape[:1] == (WIDTH,) else everywhere

    make, model = (OPTIMISERS["adamw-fused"], Small()) if is_split else (ADAM, Classifier())
    place = partial(refimpl.to_device, where=where)
    pair = Pair(make, model=model, schedule=SCHEDULES["cosine"], place=place)
    for number in range(2):
        pair.fast(*batch(number)), pair.slow(*batch(number))
        for weight, state in pair.ours.optimiser.state.items():
            theirs = views.held(weight).sharding
            assert views.held(state["exp_avg"]).sharding.is_equivalent_to(theirs, weight.ndim)
    old, waits, download = buffers_of(pair.ours), [], boundary.download
    monkeypatch.setattr(boundary, "download", lambda *args: waits.append(1) or download(*args))
    with refimpl.count_transfers() as moved:
        loss = pair.fast(*batch(2))
    assert len(waits) == 1
    assert moved.to_device + moved.to_host <= sum(x.nbytes for x in batch(2)) + 64
    assert all(x.is_deleted() for x in old)
    assert_close(loss, pair.slow(*batch(2)))
    pair.assert_same_state()
    assert pair.fast.compilations == 2


@sweep
def test_a_batch_and_gradients_that_are_kept_are_split_too():
    by_rows = NamedSharding(jax.make_mesh((8,), ("data",)), P("data"))
    everywhere = NamedSharding(by_rows.mesh, P())

    def where(name, x):
        return by_rows if x.shape == (WIDTH, WIDTH) else everywhere

    pair = Pair(ADAM, accumulating, place=partial(refimpl.to_device, where=where))
    for number in range(5):
        pair.fast(number % 2 == 1, *refimpl.to_device(batch(number), by_rows))
        pair.slow(number % 2 == 1, *batch(number))
    weight = pair.ours.model.last.weight
    assert views.held(weight.grad).sharding.is_equivalent_to(views.held(weight).sharding, 2)
    pair.assert_same_state()


def test_plain_weights_are_written_through_buffers_that_are_used_again():
    weight = nn.Parameter(torch.zeros(256, 256))
    seen, optimiser = weight.detach().numpy(), optim.SGD([weight], lr=0.5)
    fast, addresses = refimpl.compile(optimiser.step), []
    for _ in range(3):
        weight.grad = torch.ones_like(weight)
        fast()
        ((spare,),) = fast._cache._weights.spares._kept.values()
        addresses.append(spare.unsafe_buffer_pointer())
    assert len(set(addresses)) == 1
    assert (seen == -1.5).all()
    assert fast.compilations == 1
    assert fast.explain()
    assert fast.compilations == 1


HITS = [(0, 1, 2), (0,), (1, 2), (2,), (0, 2), (1,), (0, 1, 2)]


SELECTING = ["dampened-foreach", "sgd-plain", "nesterov-fused", "amsgrad-plain", "adamw-fused"]
SELECTING += ["adagrad-foreach", "rmsprop-plain", *(f"{name}-plain" for name in OTHERS)]


@pytest.mark.parametrize("name", mostly_swept(SELECTING, 1))
def test_a_skipped_expert_is_not_stepped(name):
    # Its first use wraps a method of every optimiser.
    torch.compile(torch.neg, backend="eager")
    pair = Pair(OPTIMISERS[name], model=Experts())
    for hit in HITS[:5]:
        pair.step(*routed(hit))
    assert pair.fast.compilations <= 2 or name.startswith("ASGD")


@sweep
def test_an_expert_gets_its_state_when_it_is_first_hit():
    pair = Pair(ADAM, model=Experts())
    for hit in [(1,), (1,), (0, 1), (0,), (2,), (0, 2), (1,)]:
        pair.step(*routed(hit))


@sweep
@pytest.mark.parametrize("place", [None, refimpl.to_device])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_skipped_experts_gradient_is_none_after_the_call(set_to_none, place, traces):
    pair = Pair(ADAM, partial(clearing, set_to_none=set_to_none), Experts(), place=place)
    for hit in HITS:
        pair.step(*routed(hit))
    assert pair.fast.compilations == 2
    assert traces() <= 6


@sweep
@pytest.mark.parametrize("place", [None, refimpl.to_device])
def test_experts_gradients_accumulate_on_one_path(place):
    pair = Pair(SGD, accumulating, Experts(), place=place)
    for number, hit in enumerate(HITS[1:] + HITS[:0:-1]):
        pair.step(number % 3 == 2, *routed(hit))
    assert pair.fast.compilations <= 3


@sweep
def test_the_gradients_of_an_eager_pass_over_experts_need_few_programs():
    pair = Pair(ADAM, lambda run: run.optimiser.step, Experts())
    for hit in HITS + HITS:
        for run in pair.runs:
            run.optimiser.zero_grad()
            run.model(*routed(hit)).backward()
        pair.step()
    assert pair.fast.compilations <= 3


@sweep
@pytest.mark.parametrize("order", [1, math.inf, -math.inf])
def test_the_models_own_code_is_told_which_gradients_are_none(order):
    def make_step(run):
        model = run.model

        def step(*batch):
            model.zero_grad()
            model(*batch).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, order)
            return norm, [p.grad is None for p in model.experts[1].parameters()]

        return step

    pair = Pair(SGD, make_step, Experts())
    for hit in HITS[:4]:
        pair.step(*routed(hit))


@sweep
@pytest.mark.parametrize("name", ["adamw-plain", "adamw-fused"])
def test_a_loss_scaler_skips_a_step_that_overflows(name, traces):
    def make_step(run):
        model, optimiser = run.model, run.optimiser
        scaler = run.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)

        def step(gain, *batch):
            scaler.scale(model(*batch) * gain).backward()
            scaler.unscale_(optimiser)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimiser)
            scaler.update()
            optimiser.zero_grad()

        return step

    pair = Pair(OPTIMISERS[name], make_step)
    for number, gain in enumerate([1, 1, 1, math.inf, 1, 1, math.inf, 1, 1, 1]):
        before = traces()
        pair.step(torch.tensor(float(gain)), *batch(number))
        assert traces() == before or number < 5
        assert pair.ours.scaler.state_dict() == pair.eager.scaler.state_dict()
    assert pair.fast.compilations <= 3


@sweep
def test_autocast_inside_a_step():
    def make_step(run):
        model, optimiser = run.model, run.optimiser

        def step(*batch):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(*batch)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()

        return step

    pair = Pair(MOMENTUM, make_step)
    for number in range(3):
        pair.fast(*batch(number)), pair.slow(*batch(number))
    torch.testing.assert_close(*map(state_of, pair.runs), rtol=2e-2, atol=5e-3)


@sweep
@pytest.mark.parametrize("place", [None, refimpl.to_device])
@pytest.mark.parametrize("is_torchs", [False, True])
def test_an_average_of_the_weights_is_kept_inside(is_torchs, place):
    def make_step(run):
        inner, model = whole_step(run), run.model
        average = run.average = swa_utils.AveragedModel(
            model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8)
        )

        def step(*batch):
            inner(*batch)
            if is_torchs:
                return average.update_parameters(model)
            with torch.no_grad():
                for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                    mean.lerp_(weight, 0.2)

        return step

    pair = Pair(MOMENTUM, make_step, place=place).train(4)
    assert_close(*(run.average.state_dict() for run in pair.runs))
    assert pair.fast.compilations == 2


@sweep
def test_verify_rehearses_a_step_and_takes_it_once():
    pair = Pair(ADAM, scheduled, schedule=SCHEDULES["cosine"])
    pair.fast = refimpl.compile(scheduled(pair.ours), verify=True)
    pair.train()


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_sparse_gradient_is_refused(is_inside, kind):
    table, rows = kind(5, 2, sparse=True), torch.tensor([[1, 3]])
    optimiser, before = optim.SparseAdam(table.parameters()), copy.deepcopy(table.state_dict())

    def step(rows):
        if is_inside:
            table(rows).sum().backward()
        optimiser.step()

    if not is_inside:
        table(rows).sum().backward()
    with pytest.raises(refimpl.RefimplError, match=r"(?s)sparse.*test_step\.py.*outside"):
        refimpl.compile(step)(rows)
    assert_close(table.state_dict(), before)


def test_a_gradient_of_another_shape_is_an_error():
    weight = Classifier().last.weight
    with pytest.raises(RuntimeError, match="shape"):
        refimpl.compile(lambda x: setattr(weight, "grad", x))(torch.ones(3))
    assert weight.grad is None
