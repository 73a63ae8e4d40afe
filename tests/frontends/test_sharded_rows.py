"""Loops over rows that are sharded over a mesh, in programs that XLA partitions."""

import copy
import re
from contextlib import nullcontext
from functools import partial

import jax
import pytest
import torch
import torch.nn.functional as F
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn

import refimpl
from refimpl.frontends.compiled.entry import CacheEntry
from refimpl.planning.machines import tuned
from tests.harness import assert_close, first, scattered, to_jax_args, weighted_sum

sweep = pytest.mark.sweep

ROWS, WIDTH = 24, 5
BATCH = {0: torch.export.Dim("batch")}
WHOLE_X = {"f32[24,5]", "f32[4,6,5]", "f32[5,24]"}
COLLECTIVE = (
    r"\b(?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


@pytest.fixture(autouse=True)
def tiny_programs_loop():
    buckets = {"bucket_step": 12, "bucket_budget": 0, "mixing_share": 1}
    with tuned(least_work=0, step=0, tiles=(4,), **buckets):
        yield


@pytest.fixture
def programs(monkeypatch):
    """Gets the HLO of the forward pass, at the first call to a compiled model."""
    found, run = [], CacheEntry.run

    def noting(entry, operands, call, donates):
        with jax.enable_x64(True):
            lowered = entry.executable.forward.lower(operands.roles, operands.arrays, [], None)
        found.append(lowered.compile().as_text())
        monkeypatch.setattr(CacheEntry, "run", run)
        return run(entry, operands, call, donates)

    monkeypatch.setattr(CacheEntry, "run", noting)
    return found


def cases(name, values):
    """`make test` runs the first of them."""
    marked = [pytest.param(x, marks=sweep if i else ()) for i, x in enumerate(values)]
    return pytest.mark.parametrize(name, marked)


def mesh_of(axis_type=AxisType.Auto, **sizes):
    sizes = sizes or {"data": 4}
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes))


def masks():
    """Rows on every shard, on the first two, on the last alone; none; and all."""
    some = scattered(13, of=ROWS), first(7, of=ROWS), ~first(ROWS - 2, of=ROWS)
    return *some, first(0, of=ROWS), first(ROWS, of=ROWS)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, WIDTH))

    def forward(self, *args):
        return self.function(self.mlp, *args)


def written(mlp, x, keep):
    out = torch.zeros_like(x)
    out[keep] = mlp(x[keep])
    return out


def masked_lm(mlp, x, keep):
    labels = torch.where(keep, torch.arange(ROWS) % WIDTH, -100).view(4, -1)
    masked = labels != -100
    return F.cross_entropy(mlp(x.view(4, -1, WIDTH)[masked]), labels[masked])


def experts(mlp, x, keep):
    choice = torch.where(keep[:, None], (x[:, :2] > 0).long(), -1)
    weight, out = x.nan_to_num()[:, 2:4].softmax(-1), torch.zeros_like(x)
    for number in range(2):
        token, rank = torch.where(choice == number)
        out.index_add_(0, token, mlp(x[token] + number) * weight[token, rank, None])
    return out


def by_position(mlp, x, keep):
    (token,) = torch.where(keep)
    return mlp(x[token] + token[:, None] / len(token)).sum(0)


def into_groups(mlp, x, keep):
    return torch.ones(3, WIDTH).index_add(0, (torch.arange(ROWS) % 3)[keep], mlp(x[keep]))


def along_columns(mlp, x, keep):
    out = torch.ones(WIDTH, ROWS)
    out[:, keep] = mlp(x.T[:, keep].T).T
    return out


def to_other_rows(mlp, x, keep):
    out = torch.ones_like(x)
    out[keep.flip(0)] = mlp(x[keep])
    return out


LOCAL = {
    "written": written,
    "masked_lm": masked_lm,
    "experts": experts,
    "mean": lambda mlp, x, keep: mlp(x[keep]).mean(),
    "amax": lambda mlp, x, keep: mlp(x[keep]).amax(0),
    "argmin": lambda mlp, x, keep: tuple(mlp(x[keep]).min(0)),
    "by_position": by_position,
    "into_groups": into_groups,
    "along_columns": along_columns,
    "returned": lambda mlp, x, keep: mlp(x[keep]),
    "flattened": lambda mlp, x, keep: mlp(x[keep]).flatten().sin(),
}
OTHERS = {
    "to_other_rows": to_other_rows,
    "by_indices": lambda mlp, x, keep: mlp(x[(keep.nonzero()[:, 0] + 0).flip(0)]).amin(0),
    "uneven_mask": lambda mlp, x, keep: mlp(x[1:][keep[1:]]).mean(0),
    "two_sizes": lambda mlp, x, keep: (mlp(x[keep]) @ x[keep & (x[:, 0] > 0)].T).tanh().sum(1),
    "in_a_branch": lambda mlp, x, keep: torch.cond(
        keep.sum() > 2, lambda: written(mlp, x, keep), lambda: torch.ones_like(x)
    ),
}
WITH_BUCKETS = {
    "after_a_mixer": lambda mlp, x, keep: mlp(x[keep].cumsum(0)),
    "selected_twice": lambda mlp, x, keep: mlp(x[keep][x[keep][:, 0] > 0]).sum(0),
    "batch_norm": lambda mlp, x, keep: F.batch_norm(mlp(x[keep]), None, None, training=True),
}
ALL = LOCAL | OTHERS | WITH_BUCKETS


def poisoned(keep):
    return torch.randn(ROWS, WIDTH).masked_fill(~keep[:, None], torch.nan), keep


def trained(model, run, x, *rest):
    x = x.detach().requires_grad_()
    outputs = run(x, *rest)
    return outputs, torch.autograd.grad(weighted_sum(outputs), [x, *model.parameters()])


def assert_trains_like_eager(model, calls, rows=None, weights=None, tolerance=1e-4, **options):
    rows = rows or NamedSharding(mesh_of(), P("data"))
    twin = refimpl.to_device(copy.deepcopy(model), weights or NamedSharding(rows.mesh, P()))
    fast = refimpl.compile(twin, **options)
    for args in calls:
        sharded = refimpl.to_device(args, rows)
        try:
            expected = trained(model, model, *args)
        except (IndexError, RuntimeError):
            with pytest.raises(refimpl.CheckError):
                trained(twin, fast, *sharded)
            continue
        found = trained(twin, fast, *sharded)
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def step_of(net):
    def loss(params, x, *rest):
        outputs, effects = net.apply(params, net.buffers, x, *rest)
        return (jax.tree.leaves(outputs)[0] ** 2).sum(), (outputs, effects)

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))


def placed(net, args, mesh, rows=P("data")):  # noqa: B008
    params = jax.device_put(net.params, NamedSharding(mesh, P()))
    return params, *jax.device_put(to_jax_args(args), NamedSharding(mesh, rows))


def assert_step_is_eagers(model, found, x, *rest):
    (of_params, of_x), (outputs, effects) = found
    effects.check()
    x = x.detach().requires_grad_()
    expected = model(x, *rest)
    gradients = torch.autograd.grad(expected.square().sum(), [x, *model.parameters()])
    of_params = [of_params[name] for name, _ in model.named_parameters()]
    assert_close([outputs, of_x, *of_params], [expected, *gradients])


def collectives_in_loops(hlo):
    computations = dict(re.findall(r"^(?:ENTRY )?(%[\w.-]+) \(.*?\{\n(.*?)^\}", hlo, re.M | re.S))
    reached = set(re.findall(r"(?:body|condition)=(%[\w.-]+)", hlo))
    assert reached
    while (
        more := {
            name for each in reached for name in re.findall(r"%[\w.-]+", computations[each])
        }.intersection(computations)
        - reached
    ):
        reached |= more
    return [found for name in reached for found in re.findall(COLLECTIVE, computations[name])]


def exchanged_shapes(hlo):
    results = re.findall(rf"= (.*?) {COLLECTIVE}", hlo)
    return {shape for each in results for shape in re.findall(r"\w+\[[\d,]*\]", each)}


@cases("name", ALL)
def test_compile_trains_like_eager(name):
    assert_trains_like_eager(Model(ALL[name]), map(poisoned, masks()))


@cases("name", LOCAL | OTHERS)
def test_no_loop_holds_a_collective(name):
    args = poisoned(masks()[0])
    # A bucket is a loop of one step in the HLO, and XLA may partition it as it likes.
    with tuned(bucket_step=ROWS):
        net = refimpl.to_jax(Model(ALL[name]), args)
        hlo = step_of(net).lower(*placed(net, args, mesh_of())).compile().as_text()
    assert "in a live-tile loop" in net.explain() and "in size buckets" not in net.explain()
    assert collectives_in_loops(hlo) == []
    if name in LOCAL.keys() - {"returned", "flattened"}:
        assert not exchanged_shapes(hlo) & WHOLE_X


@pytest.mark.parametrize(
    ("sizes", "rows"),
    [({"data": 4}, "data"), ({"a": 2, "b": 2}, ("b", "a")), ({"a": 2, "b": 2}, "b")],
)
@sweep
def test_compile_keeps_rows_on_their_devices(sizes, rows, programs):
    rows = NamedSharding(mesh_of(**sizes), P(rows))
    assert_trains_like_eager(Model(written), [poisoned(masks()[0])], rows)
    (hlo,) = programs
    assert collectives_in_loops(hlo) == [] and not exchanged_shapes(hlo) & WHOLE_X


@pytest.mark.parametrize("scope", [jax.set_mesh, lambda mesh: nullcontext()], ids=["set", "unset"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@sweep
def test_to_jax_has_eagers_gradients(axis_type, scope):
    model, mesh = Model(masked_lm), mesh_of(axis_type)
    calls = [poisoned(keep) for keep in masks() if keep.any()]
    net = refimpl.to_jax(model, calls[0])
    with scope(mesh):
        step = step_of(net).lower(*placed(net, calls[0], mesh)).compile()
        found = [step(*placed(net, args, mesh)) for args in calls]
    for each, args in zip(found, calls, strict=True):
        assert_step_is_eagers(model, each, *args)
    assert collectives_in_loops(step.as_text()) == []
    assert not exchanged_shapes(step.as_text()) & WHOLE_X


@pytest.mark.parametrize("rows", [P(), P("model"), P(("data", "model"))], ids=str)
@sweep
def test_a_wrong_guess_of_auto_axes_changes_no_result(rows):
    model, args = Model(written), poisoned(masks()[0])
    net = refimpl.to_jax(model, args)
    found = step_of(net)(*placed(net, args, mesh_of(data=2, model=2), rows))
    assert_step_is_eagers(model, found, *args)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@sweep
def test_tensor_parallel_weights_stay_in_parts(axis_type):
    model, args = Model(written), poisoned(masks()[0])
    net, mesh = refimpl.to_jax(model, args), mesh_of(axis_type, data=2, model=2)
    params, *arrays = placed(net, args, mesh)
    for name, spec in {"mlp.0.weight": P("model"), "mlp.2.weight": P(None, "model")}.items():
        params[name] = jax.device_put(params[name], NamedSharding(mesh, spec))
    step = step_of(net).lower(params, *arrays).compile()
    assert_step_is_eagers(model, step(params, *arrays), *args)
    assert not exchanged_shapes(step.as_text()) & {"f32[8,5]", "f32[5,8]"}


@sweep
def test_fully_sharded_weights():
    rows = NamedSharding(mesh_of(), P("data"))

    def weights(name, x):
        return rows if len(x) == 8 else NamedSharding(rows.mesh, P())

    assert_trains_like_eager(Model(written), map(poisoned, masks()), rows, weights)


@pytest.mark.parametrize("sizes", [{"data": 4}, {"data": 2, "model": 2}], ids=str)
@sweep
def test_half_precision(sizes):
    calls = [(x.bfloat16(), keep) for x, keep in map(poisoned, masks())]
    rows = NamedSharding(mesh_of(**sizes), P("data"))
    assert_trains_like_eager(Model(written).bfloat16(), calls, rows, tolerance=5e-2)


@pytest.mark.parametrize("reduce", [lambda y: y.amax(0), torch.min, lambda y: tuple(y.max(0))])
@sweep
def test_ties_between_shards(reduce):
    # Eager's product may round equal rows differently, so these numbers need no rounding.
    x = torch.randint(-8, 8, (2, WIDTH)).float()[(torch.arange(ROWS) % 5 == 0).long()]
    model = Model(lambda mlp, x, keep: reduce(mlp[2](mlp[0](x[keep]))))
    for weight in model.parameters():
        weight.data = (weight.data * 16).round() / 16
    assert_trains_like_eager(model, [(x, keep) for keep in masks()])


@sweep
def test_each_shard_drops_out_other_elements_and_the_same_ones_backward():
    def dropped(x, keep):
        out = torch.zeros_like(x)
        out[keep] = F.dropout(x[keep] @ torch.eye(64))
        return out

    rows = NamedSharding(mesh_of(), P("data"))
    x, keep = refimpl.to_device((torch.ones(ROWS, 64), first(ROWS, of=ROWS)), rows)
    out = refimpl.compile(dropped)(x.requires_grad_(), keep)
    out.sum().backward()
    assert len({tuple(row) for row in out.tolist()}) == ROWS
    assert out.tolist() == x.grad.tolist()


@sweep
def test_a_bound_below_the_size_of_a_shard():
    model, bounds = Model(lambda mlp, x, keep: mlp(x[keep])), {"index": 5}
    calls = map(poisoned, [first(5, of=ROWS), scattered(4, of=ROWS)])
    with tuned(tiles=(2,)):
        assert_trains_like_eager(model, calls, bounds=bounds)
        args = poisoned(scattered(6, of=ROWS))
        net = refimpl.to_jax(model, args, bounds=bounds)
        params, *arrays = placed(net, args, mesh_of())
        with pytest.raises(refimpl.BoundError, match="its size is 6, which is past the bound of 5"):
            net.apply(params, {}, *arrays)[1].check()


def test_the_error_is_that_of_one_device():
    def looked_up(table, early, late, keep):
        return (table[early[keep]] @ table.T @ table * table[late[keep]]).sum()

    early, late = torch.zeros(2, ROWS, dtype=torch.long)
    early[1], early[14], early[20], late[2] = 60, 70, 80, 90
    args, errors = (torch.ones(4, WIDTH), early, late, torch.arange(ROWS) != 1), []
    for given in args, refimpl.to_device(args, NamedSharding(mesh_of(), P("data"))):
        with pytest.raises(refimpl.CheckError, match="index 70 is out of bounds") as caught:
            refimpl.compile(looked_up)(*given)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


@sweep
def test_a_dynamic_batch():
    calls = [(x[:n], keep[:n]) for n in (24, 20) for x, keep in map(poisoned, masks())]
    assert_trains_like_eager(Model(written), calls, dynamic_shapes=((BATCH, BATCH),))


@cases("end", [lambda y: y, lambda y: y.mean(0), lambda y: tuple(y.max(0))])
def test_the_rows_of_a_dynamic_batch_stay_on_their_devices(end, programs):
    calls = [(torch.randn(n, WIDTH),) for n in (28, 20, 36, 4)]
    model = Model(lambda mlp, x: end(mlp(x)))
    assert_trains_like_eager(model, calls, dynamic_shapes=((BATCH,),))
    assert collectives_in_loops(programs[0]) == []
    assert not [x for x in exchanged_shapes(programs[0]) if re.match(r"f32\[(\d\d|4,\d+),5", x)]


def with_self_loops(mlp, x, keep):
    nodes = torch.arange(x.shape[0])
    source, target = torch.cat([nodes[keep], nodes]), torch.cat([nodes.flip(0)[keep], nodes])
    messages = mlp(x[source]) + x.mean(0)
    return torch.zeros_like(x).index_add(0, target, messages), messages, messages.amax(0)


def test_rows_that_are_a_sum_of_sizes(programs):
    calls = [(torch.randn(n, WIDTH), keep[:n]) for n in (24, 20) for keep in masks()]
    assert_trains_like_eager(Model(with_self_loops), calls, dynamic_shapes=((BATCH, BATCH),))
    assert collectives_in_loops(programs[0]) == []


ACROSS_THE_BATCH = {
    "selected": lambda mlp, x, keep: mlp(x[:, keep]).sum(1),
    "transposed": lambda mlp, x, keep: mlp(x.transpose(0, 1)[keep]).sum(0),
    "multiplied": lambda mlp, x, keep: (mlp(x[:, 0]) @ torch.eye(ROWS, WIDTH)[keep].T).sum(1),
}


@cases("name", ACROSS_THE_BATCH)
def test_rows_along_another_dimension_leave_the_batch_in_parts(name):
    model, args = Model(ACROSS_THE_BATCH[name]), (torch.randn(12, ROWS, WIDTH), masks()[0])
    net = refimpl.to_jax(model, args)
    assert "in a live-tile loop" in net.explain()
    arrays = placed(net, args, mesh_of())
    step = step_of(net).lower(*arrays).compile()
    assert_step_is_eagers(model, step(*arrays), *args)
    whole_batch = r"f32.*[\[,](12|4,3)[,\]]"
    assert not [x for x in exchanged_shapes(step.as_text()) if re.match(whole_batch, x)]


@sweep
def test_rows_that_a_transposition_moved_are_split():
    model = Model(lambda mlp, x, keep: mlp((x.T * 2)[:, keep].T[:, :WIDTH]).sum(0))
    args = torch.randn(ROWS, 8), masks()[0]
    net = refimpl.to_jax(model, args)
    hlo = step_of(net).lower(*placed(net, args, mesh_of())).compile().as_text()
    assert collectives_in_loops(hlo) == []


@sweep
def test_a_dynamic_length_leaves_the_batch_in_parts(programs):
    calls = [(torch.randn(12, n, WIDTH),) for n in (28, 19)]
    length = {1: torch.export.Dim("length")}
    assert_trains_like_eager(Model(lambda mlp, x: mlp(x)), calls, dynamic_shapes=((length,),))
    assert " while(" in programs[0] and not exchanged_shapes(programs[0])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@sweep
def test_export(axis_type):
    model, args = Model(written), poisoned(masks()[0])
    net = refimpl.to_jax(model, args)
    arrays = placed(net, args, mesh_of(axis_type))
    exported = jax.export.deserialize(jax.export.export(step_of(net))(*arrays).serialize())
    assert "manual_computation" in exported.mlir_module()
    assert_step_is_eagers(model, exported.call(*arrays), *args)


def grad_with_outputs(f):
    def loss(*args):
        outputs = f(*args)
        return (outputs**2).sum(), outputs

    return jax.grad(loss, (0, 1), has_aux=True)


NESTINGS = {
    "grad_of_vmap_of_jit": lambda vmap, f: grad_with_outputs(vmap(jax.jit(f))),
    "vmap_of_grad_of_jit": lambda vmap, f: vmap(grad_with_outputs(jax.jit(f))),
    "vmap_of_jit_of_grad": lambda vmap, f: vmap(jax.jit(grad_with_outputs(f))),
    "in_one_jit": lambda vmap, f: jax.jit(grad_with_outputs(vmap(f))),
    "checkpoint": lambda vmap, f: jax.jit(vmap(grad_with_outputs(jax.checkpoint(f)))),
}


@cases("spmd_axis_name", ["data", None, "model"])
@cases("nesting", NESTINGS)
def test_vmap(nesting, spmd_axis_name):
    model, calls = Model(written), list(map(poisoned, masks()[:4]))
    net, stacked = (
        refimpl.to_jax(model, calls[0]),
        tuple(map(torch.stack, zip(*calls, strict=True))),
    )
    vmap = partial(jax.vmap, in_axes=(None, 0, 0), spmd_axis_name=spmd_axis_name)
    step = NESTINGS[nesting](vmap, lambda params, *args: net.apply(params, {}, *args)[0])
    mesh = mesh_of(data=2, model=2) if spmd_axis_name == "model" else mesh_of()
    (of_params, of_x), outputs = step(*placed(net, stacked, mesh, P(spmd_axis_name or "data")))
    x = stacked[0].requires_grad_()
    expected = torch.stack(list(map(model, x, stacked[1])))
    gradients = torch.autograd.grad(expected.square().sum(), [x, *model.parameters()])
    of_params = [
        of_params[name].reshape(-1, *x.shape).sum(0) for name, x in model.named_parameters()
    ]
    assert_close([outputs, of_x, *of_params], [expected, *gradients])


@sweep
def test_vmap_of_a_pullback_that_was_traced_outside_it():
    model, (x, keep) = Model(written), poisoned(masks()[0])
    net, cotangents = refimpl.to_jax(model, (x, keep)), torch.randn(4, ROWS, WIDTH)
    params, array, mask = placed(net, (x, keep), mesh_of())
    _, pullback = jax.vjp(lambda x: net.apply(params, {}, x, mask)[0], array)
    found = jax.vmap(pullback, spmd_axis_name="data")(placed(net, (cotangents,), mesh_of())[1])
    out = model(x.requires_grad_(), keep)
    assert_close(found, torch.autograd.grad(out, x, cotangents, is_grads_batched=True))


@sweep
def test_a_sharded_input_whose_values_go_unread():
    keep, table = masks()[0], torch.randn(ROWS, WIDTH)
    model = Model(lambda mlp, x, keep: torch.ones_like(x).index_put((keep,), mlp(table[keep])))
    net = refimpl.to_jax(model, (table, keep))
    x = jax.device_put(table.numpy(), NamedSharding(mesh_of(), P("data")))
    assert_close(jax.jit(net.apply)(net.params, {}, x, keep.numpy())[0], model(table, keep))


def test_indices_stay_in_32_bits():
    args = poisoned(masks()[0])
    net = refimpl.to_jax(Model(experts), args)
    params, *arrays = placed(net, args, mesh_of())
    with jax.enable_x64(True):
        text = jax.jit(net.apply).lower(params, {}, *arrays).as_text()
    assert "manual_computation" in text and not re.search(r"tensor<(4|12)x(2x)?i64>(?!,|\})", text)


@cases("dtype", [torch.bfloat16, torch.float32])
def test_the_forward_pass_saves_no_copy_of_a_weight(dtype, monkeypatch):
    saved, commit = [], CacheEntry.commit

    def noting(entry, operands, outcome, call):
        saved.extend(x.size for x in outcome.saved if x.dtype.kind not in "iu")
        return commit(entry, operands, outcome, call)

    monkeypatch.setattr(CacheEntry, "commit", noting)
    mesh, (x, keep) = mesh_of(), poisoned(masks()[0])
    model = refimpl.to_device(Model(written).to(dtype), NamedSharding(mesh, P()))
    refimpl.compile(model)(*refimpl.to_device((x.to(dtype), keep), NamedSharding(mesh, P("data"))))
    assert set(saved) == {x.numel()}


@sweep
def test_weights_on_another_mesh_of_the_same_devices():
    weights = NamedSharding(mesh_of(model=4), P())
    assert_trains_like_eager(Model(written), [poisoned(masks()[0])], weights=weights)


def test_a_second_derivative_through_checkpoint():
    model, (x, keep) = Model(by_position), poisoned(masks()[0])
    net = refimpl.to_jax(model, (x, keep))
    params, array, mask = placed(net, (x, keep), mesh_of())
    slope = jax.grad(jax.checkpoint(lambda x: net.apply(params, {}, x, mask)[0].sum()))
    found = jax.jit(jax.grad(lambda x: (slope(x) ** 2).sum()))(array)
    (first_order,) = torch.autograd.grad(
        model(x.requires_grad_(), keep).sum(), x, create_graph=True
    )
    assert_close(found, torch.autograd.grad(first_order.square().sum(), x))


@sweep
def test_a_first_auto_axis_of_one_device_splits_nothing():
    args = poisoned(masks()[0])
    net = refimpl.to_jax(Model(written), args)
    lowered = step_of(net).lower(*placed(net, args, mesh_of(data=1, model=4), P()))
    assert "manual_computation" not in lowered.as_text()


@pytest.mark.parametrize("scope", [jax.set_mesh, lambda mesh: nullcontext()], ids=["set", "unset"])
@sweep
def test_a_key_and_a_size_reach_the_shards_on_explicit_axes(scope):
    def dropped(x, keep):
        return F.dropout(x[keep] @ x.new_ones(1, 64) * keep.sum().item())

    args, mesh = (torch.ones(ROWS, 1), masks()[0]), mesh_of(AxisType.Explicit)
    net = refimpl.to_jax(dropped, args)
    params, *arrays = placed(net, args, mesh)
    with scope(mesh):
        out, _ = jax.jit(net.apply)(params, {}, *arrays, prng_key=jax.random.key(0))
    rows = {tuple(row) for row in out.unpad().tolist()}
    assert len(rows) == 13 and set(sum(rows, ())) == {0, 26}


@sweep
def test_joined_paths():
    model = Model(lambda mlp, x, keep: written(mlp, x, keep) if keep.any() else x.nan_to_num() * 0)
    args = poisoned(masks()[0])
    net = refimpl.to_jax(model, args)
    assert_step_is_eagers(model, step_of(net)(*placed(net, args, mesh_of())), *args)


def test_an_extreme_between_devices_keeps_a_nan():
    def extremes(mlp, x, keep):
        groups = (torch.arange(ROWS) % 2)[:, None].expand_as(x)
        peaks = torch.zeros(2, WIDTH).scatter_reduce(0, groups, x, "amax")
        return mlp(x[keep]).amax(0), x.min(), peaks

    model, args = Model(extremes), (torch.randn(ROWS, WIDTH), first(20, of=ROWS))
    args[0][8, 1] = torch.nan
    mesh = mesh_of()
    twin = refimpl.to_device(copy.deepcopy(model), NamedSharding(mesh, P()))
    with torch.no_grad():
        found = refimpl.compile(twin)(*refimpl.to_device(args, NamedSharding(mesh, P("data"))))
        torch.testing.assert_close(found, model(*args), equal_nan=True)
