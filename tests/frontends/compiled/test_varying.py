"""Sizes and numbers that change become run-time values, with nothing declared."""

import copy
import gc
import warnings
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import refimpl
from refimpl.frontends.compiled import cache
from refimpl.frontends.device import views

sweep = pytest.mark.sweep


def compilations(function, calls, **options):
    fast = refimpl.compile(function, **options)
    for args in calls:
        torch.testing.assert_close(fast(*args), function(*args))
    return fast.compilations


def rows(*lengths, width=3):
    return [(torch.randn(length, width),) for length in lengths]


def centred(x):
    return x - x.mean(0)


@pytest.mark.parametrize(("dynamic_shapes", "expected"), [(None, 2), (True, 1), (False, 4)])
def test_a_dimension_that_changes(dynamic_shapes, expected):
    calls = rows(5, 7, 12, 5, 9)
    assert compilations(centred, calls, dynamic_shapes=dynamic_shapes) == expected


def test_the_first_shape_keeps_its_static_program(monkeypatch):
    fast = refimpl.compile(centred)
    for (x,) in rows(5, 7):
        fast(x)
    monkeypatch.setattr("refimpl.frontends.compiled.operands.Padded", None)
    torch.testing.assert_close(fast(x := torch.randn(5, 3)), centred(x))


def test_a_varying_size_may_then_be_0_or_1():
    assert compilations(lambda x: (x.sum(0), x * 2), rows(5, 7, 0, 1)) == 2


def test_sizes_that_changed_together_may_part():
    calls = [(torch.randn(m), torch.randn(n)) for m, n in [(3, 4), (6, 7), (5, 9), (8, 2), (2, 3)]]
    assert compilations(lambda a, b: a[:, None] * b, calls) == 3


def test_sizes_on_both_sides_of_a_power_of_two_share_buffers():
    sizes = [(20, 30), (31, 29), (33, 30), (30, 34), (34, 33), (29, 31), (35, 28)]
    assert compilations(centred, [(torch.randn(size),) for size in sizes]) == 4


def test_a_branch_on_a_size_compiles_only_the_side_that_is_taken():
    def function(x):
        return x.sin() if x.shape[0] > 20 else x.cos()

    assert compilations(function, rows(3, 5, 40, 7, 50, 16)) == 3


@dataclass
class Boxed:
    parts: tuple


PLACES = {
    "an object": (lambda x: SimpleNamespace(x=x), lambda box: box.x),
    "a tuple in an object": (lambda x: Boxed((1, x)), lambda box: box.parts[1]),
    "a closure": (lambda x: lambda: x, lambda box: box()),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_tensor_inside_an_argument(place):
    put, get = PLACES[place]

    def function(box):
        return centred(get(box)) / len(get(box)), get(box)

    fast = refimpl.compile(function)
    for (x,) in rows(4, 6, 9, 2):
        found, expected = (each(put(x.requires_grad_())) for each in (fast, function))
        torch.testing.assert_close(found, expected)
        gradients = (torch.autograd.grad(y[0].square().sum(), x) for y in (found, expected))
        torch.testing.assert_close(*gradients)
    assert fast.compilations == 2


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0, 3))
        self.temperature = 1.0

    def forward(self, x):
        self.seen.mul_(0.5)
        self.seen = torch.cat([self.seen, x])
        return (self.seen @ x.T / self.temperature).softmax(0)


def test_a_buffer_that_grows_and_a_setting_that_changes():
    eager, fast = Memory(), refimpl.compile(Memory())
    for step, (x,) in enumerate(rows(*[2] * 7)):
        eager.temperature = fast.temperature = 1 + step / 4
        torch.testing.assert_close(fast(x), eager(x))
        torch.testing.assert_close(fast.seen, eager.seen)
    assert fast.compilations <= 3


def test_a_number_in_a_modules_slot():
    class Scaled(nn.Module):
        __slots__ = ("scale",)

        def forward(self, x):
            return x * self.scale

    fast, x = refimpl.compile(model := Scaled()), torch.ones(2)
    for model.scale in (2, 3, 4):
        torch.testing.assert_close(fast(x), model(x))
    assert fast.compilations == 2


def test_a_learning_rate_and_a_step_number():
    def update(weight, gradient, settings, step):
        return weight - settings["lr"] * gradient / (1 - 0.9**step)

    calls = [(*torch.randn(2, 4), {"lr": 0.1 / (1 + i // 2)}, i + 1) for i in range(12)]
    assert compilations(update, calls) <= 3


def test_a_size_and_a_number_that_first_change_in_one_call():
    calls = [(torch.randn(length, 3), step) for step, length in enumerate([9, 12, 5, 7])]
    assert compilations(lambda x, step: centred(x) / (1 + step), calls) == 2


def test_a_number_that_never_changes_alone():
    def warmed(x, progress):
        return x / (1 + progress.epoch)

    calls = [(torch.randn(4), SimpleNamespace(epoch=i, label=f"epoch {i}")) for i in range(6)]
    assert compilations(warmed, calls) == 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x.sum(n % 2),
        lambda x, n: x * {1: 2.0, 2: 3.0, 3: 5.0}[n],
        lambda x, n: torch.stack([x[i] for i in range(n)]),
        lambda x, n: x[:n].topk(n, 1).values,
        lambda x, n: x * int(f"{n}{len(x)}"),
        lambda x, n: x + len(x).bit_length(),
        lambda x, n: torch.linalg.qr(x).R.abs(),
        lambda x, n: F.one_hot(torch.arange(n), len(x)),
    ],
)
def test_what_the_model_needs_the_value_of_stays_a_constant(function):
    calls = [(torch.randn(length, 3), n) for length, n in [(4, 1), (5, 2), (6, 3), (4, 2)]]
    assert compilations(function, calls) <= len(calls)


@torch.library.custom_op("varying::reversed_rows", mutates_args=())
def reversed_rows(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


reversed_rows.register_fake(torch.empty_like)
refimpl.lowers(reversed_rows, padding="refused")(lambda call, x: x.data[::-1])


def test_only_the_dimension_that_an_op_refuses_is_given_up():
    calls = [(torch.randn(size),) for size in [(2, 3), (4, 5), (6, 5), (9, 5), (7, 4)]]
    assert compilations(lambda x: x * reversed_rows(x[0]), calls) == 3


def test_a_default_bound_does_not_limit_a_number_that_changes():
    assert compilations(torch.arange, [(3,), (5,), (40,)], bounds=8) <= 3


def test_an_error_is_eagers_and_sizes_go_on_varying():
    fast = refimpl.compile(lambda a, b: a + b)
    for length in (3, 4):
        fast(torch.ones(length), torch.ones(length))
    with pytest.raises(RuntimeError, match=r"5.*6|6.*5"):
        fast(torch.ones(5), torch.ones(6))
    torch.testing.assert_close(fast(torch.ones(9), torch.ones(9)), torch.full((9,), 2.0))
    assert fast.compilations == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda n: np.ones(3, np.float32) * n,
        lambda n: n - np.ones(3, np.float32),
        lambda n: np.maximum(np.ones(3, np.float32), n),
        lambda n: np.array(np.float32(0.1) * n),
    ],
)
def test_a_size_leaves_the_dtype_of_a_numpy_operand(function):
    compilations(lambda x: x * torch.from_numpy(function(len(x))).expand(3), rows(2, 3))


def test_a_size_stays_a_run_time_value_beside_a_64_bit_numpy_scalar():
    def function(x):
        return x * (np.float64(0.5) * len(x)) + (np.int64(0) < len(x))

    assert compilations(function, rows(2, 3, 4, 5)) == 2


@pytest.mark.parametrize("earlier", [[], [2, 3]])
def test_an_integer_tensor_has_no_negative_power(earlier):
    fast, x = refimpl.compile(lambda x, n: x**n), torch.arange(4)
    for n in earlier:
        torch.testing.assert_close(fast(x, n), x**n)
    with pytest.raises(RuntimeError, match="negative"):
        fast(x, -1)


def summed_if_they_fit(a, b):
    try:
        return a + b
    except RuntimeError:
        return a


def test_sizes_that_fit_do_not_take_the_handler_of_sizes_that_did_not():
    calls = [(torch.randn(m), torch.randn(n)) for m, n in [(2, 2), (3, 4), (5, 5), (6, 3)]]
    assert compilations(summed_if_they_fit, calls) == 3


def test_an_error_after_a_branch_is_not_raised_for_sizes_that_fit():
    fast = refimpl.compile(lambda a, b: a + b if a.sum() > 0 else a - b)
    fast(torch.ones(2), torch.ones(2))
    with pytest.raises(RuntimeError, match=r"\(a.size\(0\)\) must match"):
        fast(torch.ones(3), torch.ones(4))
    torch.testing.assert_close(fast(torch.ones(5), torch.ones(5)), torch.full((5,), 2.0))


def test_what_the_model_never_reads_causes_no_compilation():
    def function(batch, extra):
        return batch["x"] * extra.scale

    def call(i):
        batch = {"x": torch.randn(3), "ids": torch.ones(20 * i), "name": f"file {i}", "epoch": i}
        return batch, SimpleNamespace(scale=2, time=i / 3, mask=torch.ones(i, 40 * i))

    assert compilations(function, map(call, range(1, 6))) == 1


def test_an_attribute_that_was_long_unread_is_seen_through_getstate():
    class Noted(nn.Module):
        def forward(self, x, reads):
            return x * len(self.__getstate__()["notes"]) if reads else x

    fast = refimpl.compile(model := Noted())
    for step in range(8):
        model.notes, args = [None] * step, (torch.ones(2), step > 5)
        torch.testing.assert_close(fast(*args), model(*args))


def test_one_warning_names_what_keeps_changing():
    fast = refimpl.compile(lambda input_ids: input_ids * {input_ids.shape[1]: 2}.popitem()[1])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in range(2, 14):
            fast(torch.ones(1, length))
    (warning,) = caught
    assert "because input_ids.shape[1] keeps changing" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ([torch.ones(2)], [torch.ones(2)] * 2, "len(parts) changed from 1 to 2"),
        ([torch.ones(2)], [torch.ones(2).double()], "parts[0].dtype changed from torch.float32"),
        ([torch.ones(2)], [torch.ones(3)], "parts[0].shape[0] changed from 2 to 3"),
    ],
)
def test_explain_gives_reasons_in_the_users_names(first, second, reason):
    fast = refimpl.compile(lambda parts: sum(parts) * 2)
    fast(first), fast(second)
    assert reason in fast.explain()


def test_the_programs_used_longest_ago_are_dropped(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_PROGRAMS", 3)
    fast = refimpl.compile(centred, dynamic_shapes=False)
    for (x,) in rows(2, 3, 4, 2):
        fast(x)
    programs = list(map(weakref.ref, fast._cache.executables.values()))
    for (x,) in rows(5, 2):
        torch.testing.assert_close(fast(x), centred(x))
    gc.collect()
    assert fast.compilations == 4
    assert [each() is None for each in programs] == [False, True, False]


def scaled(x, labels=None, *, parts=(), **options):
    return centred(x) * options.get("scale", 1)


@pytest.mark.parametrize(
    "spec",
    [
        {"x": {0: Dim("rows")}},
        ({0: Dim("rows")},),
        {"x": {0: Dim("rows")}, "labels": {0: Dim("rows")}, "scale": None},
    ],
)
def test_dynamic_shapes_may_leave_arguments_out(spec):
    fast = refimpl.compile(scaled, dynamic_shapes=spec)
    for (x,) in rows(4, 6):
        found = fast(x, parts=[torch.ones(2), {"a": 1}], scale=torch.tensor(2.0))
        torch.testing.assert_close(found, centred(x) * 2)
    assert fast.compilations == 1


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"x": {2: Dim("rows")}}, r"dimension 2 of x, whose shape is \(4, 3\)"),
        ({"y": {0: Dim("rows")}}, "y"),
        ({"x": {"0": Dim("rows")}}, "dimension '0' of x"),
        ({0: {0: Dim("rows")}}, "the key 0, which is no argument's name"),
    ],
)
def test_dynamic_shapes_must_name_dimensions_that_exist(spec, message):
    with pytest.raises(refimpl.TraceError, match=message):
        refimpl.compile(centred, dynamic_shapes=spec)(torch.ones(4, 3))


@pytest.mark.parametrize("spec", [{0: Dim.AUTO}, Dim("step")])
def test_dynamic_shapes_that_does_not_suit_an_int(spec):
    with pytest.raises(refimpl.TraceError, match="doesn't fit the arguments"):
        refimpl.compile(lambda x, step: x * step, dynamic_shapes={"step": spec})(torch.ones(3), 2)


def test_a_dimension_that_is_declared_static_stays_so():
    assert compilations(centred, rows(4, 5, 6), dynamic_shapes=({0: Dim.STATIC},)) == 3


def appended(past, x):
    past = torch.cat([past, x], 1)
    return past, (past * x).sum(1)


def test_on_the_device_a_tensor_grows_in_its_own_buffer():
    fast, entries = refimpl.compile(appended), torch.randn(8, 4, 1, 300)
    past, buffers = refimpl.to_device(torch.zeros(4, 2, 300)), []
    for x in entries:
        with refimpl.count_transfers() as moved:
            past, _ = fast(past, x)
        assert moved.to_device + moved.to_host < x.nbytes + 100
        buffers.append(views.held(past).array().unsafe_buffer_pointer())
    assert len(set(buffers[3:])) == 1

    # What is still held keeps its values, and may grow in another way.
    longer, other = fast(past, entries[0])[0], fast(past, entries[1])[0]
    longest = fast(longer, entries[2])[0]
    expected = torch.cat([torch.zeros(4, 2, 300), *entries], 1)
    for found, added in [(past, []), (longer, [0]), (other, [1]), (longest, [0, 2])]:
        torch.testing.assert_close(found, torch.cat([expected, *entries[added]], 1))


@sweep
def test_a_llama_on_batches_of_many_lengths():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    eager = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=50,
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=4,
        )
    )
    fast = refimpl.compile(copy.deepcopy(eager))
    for length in torch.randint(17, 257, (40,)).tolist():
        ids = torch.randint(1, 50, (2, length))
        mask = (torch.arange(length) < torch.tensor([[length], [length // 2]])).long()
        for model in (fast, eager):
            model.zero_grad()
            model(input_ids=ids, attention_mask=mask, labels=ids).loss.backward()
        torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (fast, eager)))
    assert fast.compilations <= 5


def test_a_conv_net_on_images_of_many_sizes():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)
    images = [(torch.randn(1, 3, *sides),) for sides in torch.randint(33, 65, (30, 2)).tolist()]
    assert compilations(nn.Sequential(*layers), images) <= 5


@sweep
def test_a_gcn_on_batch_objects():
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GCNConv, global_mean_pool

    def graph(nodes):
        return Data(torch.randn(nodes, 8), torch.randint(nodes, (2, 4 * nodes + nodes % 3)))

    def pooled(batch):
        return global_mean_pool(layer(batch.x, batch.edge_index), batch.batch)

    torch.manual_seed(0)
    layer, sizes = GCNConv(8, 4), torch.randint(12, 21, (30, 8)).tolist()
    batches = [(Batch.from_data_list(list(map(graph, each))),) for each in sizes]
    assert compilations(pooled, batches) <= 4
