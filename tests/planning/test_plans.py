import pytest
import torch
import torch.nn.functional as F

import refimpl
from refimpl.planning import printed
from refimpl.planning.machines import tuned
from tests.harness import assert_matches_eager, assert_trains_like_eager, first, scattered
from tests.planning import test_masks, test_tiles
from tests.planning.cases import BUCKETS, LOOP, calls, ops_that_run
from tests.planning.in_torch import loops_of, plan_of, run

sweep = pytest.mark.sweep


def extremes(x, w, keep):
    # Rounding makes ties, in unequal numbers from tile to tile.
    h = x[keep] @ w
    h = h + (h.round().clamp(-1, 1) - h).detach()
    return h.amax(0), h.min(), *h.max(0), (h > 0).any(0)


def repeated_writes(x, w, keep):
    index, out = (torch.arange(len(x)) % 3 - 1)[keep], x.clone()
    out[index] = x[keep] @ w
    return out


def copied_rows(x, w, keep):
    return x.index_copy(0, torch.arange(len(x)).flip(0)[keep], x[keep] @ w)


def two_sizes(x, w, keep):
    distances = torch.cdist(x[keep] @ w, x[x[:, 0] > 0])
    return distances.min(1).values, distances.sum(0)


def sorted_rows(x, w, keep):
    rows = x[keep]
    return rows[rows[:, 0].argsort()].cumsum(0) * w[0]


def equal_counts(x, w, keep):
    return F.mse_loss(x[keep] @ w, x[keep.flip(0)], reduction="sum")


def early_reader(x, w, keep):
    h = x[keep] @ w
    doubled = h.sum(0) * 2
    return doubled, (h @ w).sin()


def write_to_one_row(x, w, keep):
    h = x[keep] @ w
    return h.scatter(1, torch.zeros(1, 1, dtype=torch.int64), 7.0)


def masks_from_planned_nodes(x, w, keep):
    later, out = keep.clone(), x.clone()
    later[keep] = (x[keep] @ w)[:, 0] > 0
    out[later] = x[later] @ w
    rest = keep.clone()
    rest[later] = False
    h = x[keep] @ w
    h[h[:, 0] > 0] = h[h[:, 0] > 0] @ w
    return out, x[rest], h


def a_mask_that_an_increment_also_read(x, w, keep):
    flags = x[:, 0] > 0
    total = flags.clone()
    total[keep] = total[keep] + (x[keep][:, 1] > 0)
    return total, x[keep][flags.clone()[keep]] @ w


NEW = [extremes, repeated_writes, two_sizes, sorted_rows]
MORE = [masks_from_planned_nodes, a_mask_that_an_increment_also_read]
MORE += [copied_rows, equal_counts, early_reader, write_to_one_row]
OLD = ["rows_and_totals", "repeated_targets", "flattened_rows", "two_stages", "joined_selections"]
OLD += ["index_from_a_product", "images", "selected_columns", "attention"]


def assert_plan_matches_eager(function, *cases):
    graph = plan_of(function, cases[0])
    for args in cases:
        expected = function(*args)
        expected = list(expected) if isinstance(expected, tuple) else [expected]
        torch.testing.assert_close(run(graph, args), expected, equal_nan=True)
    return graph


@pytest.mark.parametrize("function", [*NEW, *MORE, *(getattr(test_tiles, name) for name in OLD)])
def test_a_plan_with_loops_runs_in_torch(function):
    assert loops_of(assert_plan_matches_eager(function, *calls(lives=(7, 1, 11))))


@pytest.mark.parametrize("function", test_masks.CHEAP)
def test_a_plan_with_masks_runs_in_torch(function):
    graph = assert_plan_matches_eager(function, *map(test_masks.poisoned, (5, 2, 12)))
    assert not loops_of(graph)


@pytest.mark.parametrize("function", [*NEW, *(pytest.param(each, marks=sweep) for each in MORE)])
def test_values_and_gradients_match_eager(function):
    assert_trains_like_eager(function, *calls(lives=(7, 1, 11)))


@pytest.mark.parametrize("function", [extremes, pytest.param(two_sizes, marks=sweep)])
def test_no_rows_give_eagers_result_or_error(function):
    assert_matches_eager(function, *calls(lives=(7, 0)))


def test_an_overwritten_row_gets_its_gradient_even_if_infinite():
    def function(x, index, keep):
        out = x.new_zeros(2, 4)
        out[index[keep]] = x[keep] * 2
        return out

    x = torch.ones(6, 4).index_fill(0, torch.tensor(0), -torch.inf)
    assert_trains_like_eager(function, (x, torch.arange(6) % 2, first(5, of=6)))


def test_a_second_size_loops_inside_the_first():
    (outer, *_) = (x for x in loops_of(plan_of(two_sizes, calls()[0])) if loops_of(x.body))
    assert loops_of(outer.body)[0].rows != outer.rows


def test_a_plan_prints_its_bodies():
    text = printed(plan_of(extremes, calls()[0]))
    assert "in tiles of [4, 2]: amax, min, argmax, sum>" in text
    assert any(line.startswith("    ") and "aten.matmul" in line for line in text.splitlines())


def test_planning_leaves_the_traced_graph_alone():
    program = refimpl.trace(repeated_writes, calls()[0])
    before = str(program.graph)
    assert ops_that_run(LOOP, refimpl.to_jax(program))
    assert str(program.graph) == before


@pytest.mark.parametrize("count", [0, 3])
def test_a_later_branch_may_fix_the_number_of_rows(count):
    def function(x, w, keep):
        h = x[keep] @ w
        return h.sin() if h.shape[0] == count else h.cos()

    fast = refimpl.compile(function)
    for args in calls(lives=(count, 7)):
        torch.testing.assert_close(fast(*args), function(*args))


def test_nothing_is_checked_before_the_branch_that_guards_it():
    def function(x, w, keep, index):
        h = x[keep] @ w
        if h.sum() > 1e9:
            return (h @ w).sum() + w[index].sum()
        return (h @ w).sum()

    fast, (x, w, keep) = refimpl.compile(function), calls()[0]
    for args in (
        (x.abs() * 1e9, w.abs(), keep, torch.tensor([1])),
        (x, w, keep, torch.tensor([9])),
    ):
        torch.testing.assert_close(fast(*args), function(*args))


def test_an_unselected_element_fails_no_check():
    def function(a, b, keep):
        return (a[keep] // b[keep]).sum()

    a, b = torch.arange(6), torch.tensor([1, 2, 3, 0, 0, 0])
    assert_matches_eager(function, (a, b, first(3, of=6)), (a, b, first(4, of=6)))


def test_a_conv_net_with_a_head_takes_few_images_at_a_time():
    def function(x, filters, head, keep):
        return F.conv2d(x[keep], filters).relu().mean((2, 3)) @ head

    args = torch.ones(512, 3, 32, 32), torch.ones(32, 3, 3, 3), torch.ones(32, 9), first(3, of=512)
    with tuned(least_work=2**25, step=2**20, tiles=(512, 448, 256, 128)):
        assert max(loops_of(plan_of(function, args))[0].schedule.tile_sizes) <= 4


def test_what_mixes_rows_with_no_product_runs_in_buckets():
    assert {"argsort", "cumsum"} <= ops_that_run(BUCKETS, refimpl.to_jax(sorted_rows, calls()[0]))


def test_explain_says_why_a_costly_op_is_at_full_capacity():
    def function(x, keep):
        return x[keep].unique()

    with tuned(least_work=100):
        report = refimpl.to_jax(function, (torch.randn(64), scattered(5, of=64))).explain()
    (line,) = (x for x in report.splitlines() if x.startswith("at full capacity, as it makes a"))
    assert "unique" in line
