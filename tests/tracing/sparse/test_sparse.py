import copy
from functools import partial
from types import SimpleNamespace

import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refimpl
from tests.harness import (
    assert_close,
    assert_matches_eager,
    assert_trains_like_eager,
    sweep,
    weighted_sum,
)
from tests.tracing.checks import nodes_of

pytestmark = pytest.mark.filterwarnings("ignore:.*[Ss]parse")


def entries(count, height=5, width=4):
    """In no order, and with repeats."""
    indices = torch.stack([torch.randint(height, (count,)), torch.randint(width, (count,))])
    indices[:, -1:] = indices[:, :1]
    return indices, torch.randn(count)


def uncoalesced(count, height=5, width=4):
    return torch.sparse_coo_tensor(*entries(count, height, width), (height, width))


def coo(*sizes):
    return uncoalesced(*sizes).coalesce()


def csr(*sizes):
    return uncoalesced(*sizes).to_sparse_csr()


def assert_same(found, expected):
    """With the layout and the pattern, if they are sparse."""
    assert found.layout == expected.layout
    if found.is_sparse:
        assert found._nnz() == expected._nnz()
        found, expected = found.coalesce(), expected.coalesce()
    torch.testing.assert_close(found, expected)


def assert_trains_alike(fast, model, matrix, x):
    results = []
    for run in (fast, model):
        leaves = matrix.clone().requires_grad_(), x.clone().requires_grad_()
        output = run(*leaves)
        results.append([output, *torch.autograd.grad(weighted_sum(output), leaves)])
    for pair in zip(*results, strict=True):
        assert_same(*pair)


PRODUCTS = {
    "sparse.mm": torch.sparse.mm,
    "@": lambda a, x: a @ x,
    "mm": torch.mm,
    "method": lambda a, x: a.mm(mat2=x),
    "spmm": torch.spmm,
    "matmul": lambda a, x: torch.matmul(input=a, other=x),
    "batched": lambda a, x: a @ torch.stack([x, x * 2]),
    "mv": lambda a, x: torch.mv(a, x[:, 0]),
    "@ a vector": lambda a, x: a @ x[:, 0],
    "addmm": lambda a, x: torch.addmm(x[0], a, x, beta=0.5, alpha=2),
    "addmm without": lambda a, x: torch.addmm(x[:1], a, x, beta=0),
    "sparse.addmm": lambda a, x: torch.sparse.addmm(x[:1].repeat(a.size(0), 1), a, x),
    "dense @ sparse": lambda a, x: x.T @ a.t(),
    "batch @ sparse": lambda a, x: torch.stack([x.T, x.T]) @ a.transpose(0, 1),
    "transposed": lambda a, x: a.t() @ (a @ x),
    "sparse input": lambda a, x: F.linear(a, x.T, x[0]),
    "sparse weight": lambda a, x: F.linear(x.T, a),
}


@pytest.mark.sweep
@pytest.mark.parametrize("make", [uncoalesced, csr])
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_way_to_multiply_an_argument(name, make):
    fast = refimpl.compile(PRODUCTS[name])
    for count in (7, 3, 12, 0):
        assert_trains_alike(fast, PRODUCTS[name], make(count), torch.randn(4, 3))


@pytest.mark.parametrize("name", [*list(PRODUCTS)[:2], *map(sweep, list(PRODUCTS)[2:])])
def test_each_way_traces_to_dense_ops_on_the_entries(name):
    def model(indices, values, keep, x):
        matrix = torch.sparse_coo_tensor(indices[:, keep], values[keep], (5, 4))
        return PRODUCTS[name](matrix, x)

    args = (*entries(7), torch.arange(7) != 2, torch.randn(4, 3))
    args[1].requires_grad_()
    program = refimpl.trace(model, args)
    torch.testing.assert_close(program.module()(*args), model(*args))
    tensors = [x.meta["val"] for x in nodes_of(program) if torch.is_tensor(x.meta.get("val"))]
    assert {x.layout for x in tensors} == {torch.strided}
    assert not {str([*x.shape]) for x in tensors} & {"[5, 4]", "[4, 5]"}


@pytest.mark.parametrize(
    ("make", "product"),
    [
        (uncoalesced, torch.sparse.mm),
        sweep(csr, torch.mm),
        sweep(coo, torch.mm),
        sweep(csr, torch.sparse.mm),
    ],
)
def test_the_entries_and_the_shape_vary_with_no_compilation(make, product):
    fast = refimpl.compile(product)
    for count, height, width in [(7, 5, 4), (11, 7, 9), (5, 9, 6), (14, 4, 8), (9, 12, 3)]:
        assert_trains_alike(fast, product, make(count, height, width), torch.randn(width, 3))
    assert fast.compilations <= 3


@pytest.mark.parametrize("product", [torch.sparse.mm, torch.mm])
@pytest.mark.parametrize("layout", [sweep(torch.sparse_coo), sweep(torch.sparse_csr)])
def test_the_gradient_reaches_values_that_the_caller_built_a_matrix_of(product, layout):
    pattern, x, fast = csr(7), torch.randn(4, 3), refimpl.compile(product)
    values = pattern.values().clone().requires_grad_()

    def build():
        if layout is torch.sparse_coo:
            return torch.sparse_coo_tensor(pattern.to_sparse().indices(), values, (5, 4)).coalesce()
        return torch.sparse_csr_tensor(
            pattern.crow_indices(), pattern.col_indices(), values, (5, 4)
        )

    found, expected = (
        torch.autograd.grad(weighted_sum(run(build(), x)), values) for run in (fast, product)
    )
    torch.testing.assert_close(found, expected)
    (executable,) = fast._cache.executables.values()
    assert not any("zeros" in x.name for x in executable.lowered.placeholders)


def from_coordinates(indices, values, keep):
    return torch.sparse_coo_tensor(indices[:, keep], values[keep], (5, 4))


def from_offsets(indices, values, keep):
    rows = indices[0].sort().values[keep]
    offsets = (rows < torch.arange(6)[:, None]).sum(1)
    columns = torch.arange(7)[keep] % 4
    return torch.sparse_csr_tensor(offsets, columns, values[keep].detach(), size=(5, 4))


def as_dense(indices, values, keep):
    return torch.zeros(5, 4).index_put(tuple(indices), values * keep, accumulate=True)


BUILT = [
    from_coordinates,
    sweep(lambda *a: from_coordinates(*a).coalesce()),
    sweep(from_offsets),
    sweep(lambda *a: from_coordinates(*a).to_sparse_csr()),
    sweep(lambda *a: from_coordinates(*a).t().coalesce().T),
    sweep(lambda *a: as_dense(*a).to_sparse()),
    sweep(lambda *a: as_dense(*a).to_sparse_csr()),
]


def calls():
    x, pair = torch.randn(4, 3), entries(7)
    return [(*pair, torch.arange(7) < live, x) for live in (7, 0, 1, 4)]


@pytest.mark.parametrize("product", [torch.sparse.mm, sweep(torch.mm)])
@pytest.mark.parametrize("build", BUILT)
def test_a_matrix_built_inside(build, product):
    def model(indices, values, keep, x):
        return product(build(indices, values, keep), x) + values.sum()

    assert_trains_like_eager(model, *calls())


@pytest.mark.sweep
@pytest.mark.parametrize("build", BUILT)
def test_a_matrix_built_inside_runs_under_to_jax(build):
    assert_matches_eager(lambda *args: build(*args[:3]) @ args[3], *calls())


@pytest.mark.sweep
def test_the_members_of_each_layout():
    def model(indices, values, keep, x):
        a = from_coordinates(indices, values, keep)
        b, c, d = a.coalesce(), a.to_sparse_csr(), a.to_sparse_csr().to_sparse_csc()
        of_coo = a._indices(), a._values(), b.indices(), b.values(), c.to_sparse().indices()
        return *of_coo, c.crow_indices(), c.col_indices(), d.ccol_indices(), d.row_indices()

    assert_matches_eager(model, *calls())


@pytest.mark.sweep
def test_a_size_that_is_left_out_comes_from_the_indices():
    def model(indices, values, keep, x):
        a = torch.sparse_coo_tensor(indices[:, keep], values[keep])
        return a @ x[: a.shape[1]]

    assert_trains_like_eager(model, *calls()[::2])


@pytest.mark.sweep
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_a_reduction_of_each_row(reduce):
    model = partial(torch.sparse.mm, reduce=reduce)
    assert_trains_alike(refimpl.compile(model), model, csr(6), torch.randn(4, 3))


@pytest.mark.sweep
@pytest.mark.parametrize("product", [torch.sparse.mm, torch.mm])
def test_an_infinity_spreads_only_through_stored_entries(product):
    a, x = torch.eye(3).to_sparse().requires_grad_(), torch.tensor([[1.0], [torch.inf], [2.0]])
    torch.testing.assert_close(refimpl.compile(product)(a, x), product(a, x))


@pytest.mark.sweep
@pytest.mark.parametrize("make", [coo, csr])
def test_addmm_ignores_what_a_beta_of_zero_multiplies(make):
    args, model = (torch.full((5, 3), torch.nan), make(4), torch.randn(4, 3)), torch.addmm
    torch.testing.assert_close(refimpl.compile(model)(*args, beta=0), model(*args, beta=0))


@pytest.mark.sweep
def test_autocast():
    a, x = torch.eye(4).to_sparse() * 3, torch.randn(4, 3)
    with torch.autocast("cpu"):
        torch.testing.assert_close(refimpl.compile(torch.mm)(a, x), a.mm(x))


class Propagate(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.register_buffer("unused", csr(3))
        if how == "buffer":
            self.register_buffer("adjacency", csr(7))
        else:
            self.adjacency = nn.Parameter(coo(7)) if how == "parameter" else uncoalesced(7)

    def forward(self, x):
        return torch.sparse.mm(self.adjacency, self.linear(x))


@pytest.mark.parametrize("how", ["buffer", sweep("parameter"), sweep("attribute")])
def test_a_module_that_holds_one_trains(how):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(Propagate(how))
    fast, x = refimpl.compile(models[0]), torch.randn(4, 3)
    for run, model in zip((fast, models[1]), models, strict=True):
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimiser.zero_grad()
            weighted_sum(run(x)).backward()
            optimiser.step()
    for pair in zip(*(model.parameters() for model in models), strict=True):
        assert_same(*pair)
    # A step of the optimiser adds entries to a sparse parameter.
    assert fast.compilations <= (3 if how == "parameter" else 1)


def test_a_held_matrix_is_followed_when_it_is_written_or_replaced():
    graph, x = SimpleNamespace(adjacency=None), torch.randn(4, 3)
    fast = refimpl.compile(lambda graph, x: graph.adjacency @ x)
    for count in (5, 9, 3, 12):
        graph.adjacency = uncoalesced(count)
        for write in (lambda a: a, lambda a: a._values().mul_(2), lambda a: a.add_(coo(2))):
            write(graph.adjacency)
            torch.testing.assert_close(fast(graph, x), graph.adjacency @ x)
    assert fast.compilations == 2


@pytest.mark.parametrize("how", ["parameter", "buffer", "attribute"])
def test_a_module_that_holds_one_is_traced(how):
    model, x = Propagate(how), torch.randn(4, 3)
    torch.testing.assert_close(refimpl.trace(model, (x,)).module()(x), model(x))


@pytest.mark.sweep
def test_to_jax_has_a_sparse_parameters_values_among_its_own():
    model, x = Propagate("parameter"), torch.randn(4, 3)
    net = refimpl.to_jax(model, (x,))
    found = jax.grad(lambda params: net.apply(params, net.buffers, x.numpy())[0].sum())(net.params)
    model(x).sum().backward()
    assert_close(found["adjacency.values"], model.adjacency.grad.coalesce().values())


@pytest.mark.sweep
def test_a_matrix_is_returned_and_stored():
    def model(store, a, indices, values):
        store.last = torch.sparse_coo_tensor(indices, values * 2, (5, 4)).coalesce()
        return store.last.to_sparse_csr(), a

    (indices, values), a = entries(6), coo(3)
    ours, theirs = SimpleNamespace(), SimpleNamespace()
    found = refimpl.compile(model)(ours, a, indices, values.requires_grad_())
    assert_same(found[0], model(theirs, a, indices, values)[0])
    assert found[1] is a
    gradients = (torch.autograd.grad(weighted_sum(x.last.values()), values) for x in (ours, theirs))
    torch.testing.assert_close(*gradients)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"verify": True}, {"dynamic_shapes": True}])
@pytest.mark.parametrize("make", [uncoalesced, csr])
def test_the_options_of_compile(make, options):
    def model(a, x):
        return torch.sparse.mm(a, x)

    fast = refimpl.compile(model, **options)
    for count in (7, 4):
        assert_trains_alike(fast, model, make(count), torch.randn(4, 3))


@pytest.mark.sweep
def test_beside_a_model_on_the_device():
    model = Propagate("attribute")
    a, x, linear = model.adjacency.requires_grad_(), torch.randn(4, 3), model.linear
    expected = torch.autograd.grad(weighted_sum(model(x)), [a, linear.weight])
    refimpl.to_device(linear)
    found = torch.autograd.grad(weighted_sum(refimpl.compile(model)(x)), [a, linear.weight])
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


@pytest.mark.sweep
def test_in_a_branch_and_in_a_loop():
    def model(a, x):
        if x.sum() > 0:
            a = a.t()
        if x[0, 0] > 0:
            x = a @ x
        return torch.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, a @ x), (0, x))[1]

    a, x, fast = coo(6, 4, 4), torch.rand(4, 3), refimpl.compile(model)
    torch.testing.assert_close(fast(a, x), a.t() @ (a.t() @ (a.t() @ x)))
    torch.testing.assert_close(fast(a, -x), a @ (a @ -x))


@pytest.mark.sweep
@pytest.mark.parametrize("make", [coo, csr])
@pytest.mark.parametrize(
    ("layer", "options"), [("GCNConv", {}), ("GCNConv", {"cached": True}), ("SAGEConv", {})]
)
def test_a_layer_of_torch_geometric(make, layer, options):
    model = getattr(pytest.importorskip("torch_geometric.nn"), layer)(3, 2, **options)
    twin = copy.deepcopy(model)
    fast = refimpl.compile(twin)
    for count in (7, 11, 5, 9, 10):
        a, x = make(count, 5, 5).abs(), torch.randn(5, 3)
        found, expected = fast(x, a), model(x, a)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(
            torch.autograd.grad(weighted_sum(found), list(twin.parameters())),
            torch.autograd.grad(weighted_sum(expected), list(model.parameters())),
        )
    assert fast.compilations <= 4


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (lambda a, x: a + a, "add"),
        (lambda a, x: a.to_dense(), "to_dense"),
        (lambda a, x: a[0], "getitem"),
        (lambda a, x: torch.cat([a, a]), "cat"),
        (lambda a, x: torch.sparse.softmax(a, 1), "sparse.softmax"),
        (lambda a, x: torch.sparse.mm(a, a.t()), "sparse.mm"),
        (lambda a, x: torch.sparse.mm(a.to_sparse_csr(), x, "amax"), "sparse.mm"),
        (lambda a, x: x.to_sparse_bsr((1, 1)), "to_sparse_bsr"),
        (lambda a, x: x[None].to_sparse(), "to_sparse"),
        (lambda a, x: torch.zeros(2, 2, layout=torch.sparse_coo), "zeros"),
    ],
)
def test_another_op_is_refused_by_name(model, name):
    with pytest.raises(refimpl.TraceError, match=f"(?s)^{name} can't be.*test_sparse.py.*indices"):
        refimpl.compile(model)(coo(4), torch.randn(4, 3))


def test_a_sparse_tensor_that_is_no_matrix_is_refused():
    with pytest.raises(refimpl.TraceError, match="matmul can't be"):
        refimpl.compile(torch.matmul)(torch.ones(2, 2, 2).to_sparse(), torch.ones(2, 2))


def test_trace_says_how_to_pass_a_matrix():
    with pytest.raises(refimpl.TraceError, match="Pass its indices and values"):
        refimpl.trace(torch.mm, (coo(3), torch.ones(4, 2)))


@pytest.mark.parametrize(
    "model",
    [
        lambda a, x: a @ x[1:],
        lambda a, x: a @ x.double(),
        lambda a, x: a.values(),
        lambda a, x: torch.sparse_coo_tensor(a._indices(), a._values()[1:], a.shape) @ x,
        sweep(lambda a, x: torch.sparse_coo_tensor(a._indices() + 4, a._values(), a.shape) @ x),
    ],
)
def test_what_eager_rejects_is_an_error(model):
    args = uncoalesced(4), torch.randn(4, 3)
    for run in (model, refimpl.compile(model)):
        with pytest.raises(RuntimeError):
            run(*args)
