import pytest
import torch
from torch.nn.functional import grouped_mm

import refimpl
from tests.harness import assert_trains_like_eager, scattered
from tests.lowered_text import lowered_texts

SHAPES = {
    "rows": [(20, 4), (3, 4, 8)],
    "columns": [(3, 8, 4), (4, 20)],
    "inner": [(4, 20), (20, 8)],
}


def calls(form):
    """Even groups, an empty one in each place, and one that takes all."""
    ends = [[8, 12, 20], [0, 4, 20], [12, 12, 20], [20, 20, 20]]
    return [(*map(torch.randn, SHAPES[form]), torch.tensor(each).int()) for each in ends]


def product(a, b, offs):
    return grouped_mm(a, b, offs=offs)


@pytest.mark.parametrize("form", SHAPES)
def test_values_and_gradients_match_eager(form):
    assert_trains_like_eager(product, *calls(form))


@pytest.mark.parametrize("form", SHAPES)
def test_the_core_graph_matches_eager(form):
    graph = refimpl.trace(product, calls(form)[0]).module()
    assert "aten._grouped_mm" not in graph.code
    for args in calls(form):
        torch.testing.assert_close(graph(*args), product(*args))


def test_without_offsets_it_is_a_batched_product():
    assert_trains_like_eager(grouped_mm, (torch.randn(3, 8, 4), torch.randn(3, 4, 8)))


def test_selected_rows_reach_their_experts():
    def route(rows, weights, expert, keep):
        expert, order = expert[keep].sort(stable=True)
        ends = (expert <= torch.arange(len(weights))[:, None]).sum(1, dtype=torch.int32)
        return grouped_mm(rows[keep][order], weights, offs=ends)

    operands = torch.randn(70, 4), torch.randn(5, 4, 8), torch.randint(5, (70,))
    assert_trains_like_eager(route, *((*operands, scattered(n, of=70)) for n in (33, 1, 70)))


def test_a_nan_stays_in_its_group():
    rows, weights, ends = calls("rows")[0]
    rows[9], weights[2, 0, 0] = torch.nan, torch.inf
    assert_trains_like_eager(product, (rows, weights, ends))


def test_offsets_that_decrease_fail_a_check():
    rows, weights, _ = example = calls("rows")[0]
    fast, graph = refimpl.compile(product), refimpl.trace(product, example).module()
    for run, error in ((fast, refimpl.CheckError), (graph, RuntimeError)):
        for ends in ([12, 8, 20], [-4, 8, 20]):
            with pytest.raises(error, match="must not decrease"):
                run(rows, weights, torch.tensor(ends).int())
        beyond = rows, weights, torch.tensor([8, 30, 25]).int()
        torch.testing.assert_close(run(*beyond), product(*beyond))


@pytest.mark.sweep
def test_transposed_weights_in_tiles_of_every_size():
    """The tiles have 8 to 32 rows."""
    sizes = torch.tensor([[7, 16, 17, 32, 8], [0, 75, 0, 4, 1], [0, 0, 0, 0, 80]])
    rows, weights = torch.randn(80, 4), torch.randn(5, 8, 4)
    given = [(rows, weights, each.cumsum(0).int()) for each in sizes]
    assert_trains_like_eager(lambda a, b, offs: product(a, b.mT, offs), *given)
    assert_trains_like_eager(lambda a, b, offs: product(b, a.T, offs), *given)


@pytest.mark.parametrize(
    "form", ["rows", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("columns", "inner"))]
)
def test_both_passes_reach_the_kernel_on_a_tpu(form):
    a, b, offs = calls(form)[0]
    texts = lowered_texts(product, a.requires_grad_(), b.requires_grad_(), offs)
    assert all("tpu_custom_call" in text and "dot_general" not in text for text in texts["tpu"])
    assert not any("tpu_custom_call" in text for text in texts["cuda"])


@pytest.mark.sweep
@pytest.mark.parametrize("form", SHAPES)
def test_the_interpreted_kernel_matches_eager(form):
    assert_trains_like_eager(product, *calls(form), kernels="pallas")


@pytest.mark.sweep
def test_second_derivatives_forward_mode_and_vmap_match_eager():
    rows, weights, ends = calls("rows")[1]

    def loop(rows, weights, ends):
        """torch's own op has no forward mode."""
        return torch.cat(list(map(torch.mm, rows.tensor_split(ends[:-1].tolist()), weights)))

    def derivatives(function):
        w = weights.clone().requires_grad_()
        (slope,) = torch.autograd.grad(function(rows, w, ends).sin().sum(), w, create_graph=True)
        return (
            torch.autograd.grad(slope.square().sum(), w),
            torch.func.jvp(lambda w: function(rows, w, ends), (weights,), (weights.cos(),)),
            torch.func.vmap(lambda x: function(x, weights, ends))(torch.stack([rows, rows.cos()])),
        )

    actual = derivatives(refimpl.compile(product))
    torch.testing.assert_close(actual, derivatives(loop), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "kernels", "way"),
    [
        (torch.float32, "auto", "on the grouped_matmul kernel"),
        (torch.float16, "auto", "as the grouped_matmul kernel takes no float16"),
        (torch.float32, "xla", 'as kernels="xla"'),
        pytest.param(torch.bfloat16, "pallas", "on a Pallas kernel", marks=pytest.mark.sweep),
    ],
)
def test_explain_names_the_kernel_or_says_why_not(dtype, kernels, way):
    a, b, offs = calls("rows")[0]
    report = refimpl.to_jax(product, (a.to(dtype), b.to(dtype), offs), kernels=kernels).explain()
    assert any(way in line and line.endswith("grouped_mm") for line in report.splitlines())


@pytest.mark.sweep
def test_a_mixture_of_experts_reaches_the_kernel():
    from tests.frontends.test_models import mixtral, padded_text

    fast = refimpl.compile(mixtral()[0])
    with torch.no_grad():
        fast(**padded_text(12, 5))
    assert "on the grouped_matmul kernel" in fast.explain()
