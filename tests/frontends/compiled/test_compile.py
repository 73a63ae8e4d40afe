"""A compiled model behaves like the module."""

import copy
import logging
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import refimpl
from tests.harness import assert_trains_like_eager, first, scattered

X, KEEP = torch.randn(8, 4, generator=torch.Generator().manual_seed(0)), scattered(5, of=8)
GAIN = 2.0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.unused = nn.Parameter(torch.ones(2))
        self.config = types.SimpleNamespace(shifts=[0.0])

    def forward(self, x, keep, power=1):
        return (self.norm(self.linear(x[keep])) ** power + self.config.shifts[0]) * GAIN


def step(model, **options):
    model(X, KEEP).square().sum().backward()
    torch.optim.Adam(model.parameters(), 0.1, **options).step()


def update_statistics(model):
    model.train()(X * 3, KEEP)
    model.eval()


@pytest.mark.parametrize(
    "change",
    [
        step,
        lambda model: step(model, fused=True),
        lambda model: model.linear.weight.data[1, 2].add_(1),
        lambda model: setattr(model.linear.weight, "data", torch.randn(4, 4).T),
        lambda model: setattr(model.linear, "weight", nn.Parameter(torch.randn(4, 4))),
        lambda model: setattr(model, "linear", nn.Linear(4, 4).eval()),
        lambda model: model.load_state_dict(Model().state_dict()),
        update_statistics,
    ],
)
def test_new_weights_take_effect_without_compiling_again(change):
    model = Model().eval()
    fast = refimpl.compile(model)
    with torch.no_grad():
        before = fast(X, KEEP)
    change(model)
    with torch.no_grad():
        assert_close(fast(X, KEEP), model(X, KEEP))
        assert not torch.allclose(before, model(X, KEEP))
    assert fast.compilations == 1


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model, patch: model.train(), "training"),
        (lambda model, patch: setattr(model.norm, "eps", 1.0), "norm.eps"),
        (lambda model, patch: model.config.shifts.insert(0, 1.0), "shifts"),
        (lambda model, patch: patch.setitem(globals(), "GAIN", 3.0), "GAIN"),
        (lambda model, patch: model.linear.register_forward_hook(lambda *io: -io[2]), "hooks"),
    ],
)
def test_a_changed_setting_takes_effect_and_is_explained(change, reason, monkeypatch):
    model = Model().eval()
    fast = refimpl.compile(model)
    with torch.no_grad():
        before = fast(X, KEEP)
        change(model, monkeypatch)
        assert_close(fast(X, KEEP), model(X, KEEP))
        assert not torch.allclose(before, model(X, KEEP))
    assert reason in fast.explain().split("reason")[1]


def test_it_stands_in_for_the_module():
    model = Model()
    fast = refimpl.compile(model)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert dict(fast.named_parameters()) == dict(model.named_parameters())
    assert fast.eval() is fast and not model.training and not model.norm.training
    assert fast.config is model.config
    fast.load_state_dict(Model().state_dict())
    with torch.no_grad():
        for _ in range(2):
            for mode in (True, False):
                assert_close(fast.train(mode)(X, KEEP), model(X, KEEP))
        assert fast.compilations == 2
        assert_close(fast.double()(X.double(), KEEP), model(X.double(), KEEP))
        twin = copy.deepcopy(fast)
        twin.linear.weight.zero_()
        assert_close(fast(X.double(), KEEP), model(X.double(), KEEP))
        assert not torch.allclose(twin(X.double(), KEEP), model(X.double(), KEEP))


def test_training_updates_gradients_and_statistics_as_eager_does():
    model = Model()
    twin = copy.deepcopy(model)
    fast = refimpl.compile(twin)
    for run in (model, fast):
        # Two forward passes before one backward, as a GAN does.
        (run(X, KEEP, power=3).sum() + run(X + 1, ~KEEP, power=3).sum()).backward()
    assert_close(twin.state_dict(), model.state_dict())
    assert_close(twin.linear.weight.grad, model.linear.weight.grad, rtol=1e-4, atol=1e-4)
    assert twin.unused.grad is None and not twin.norm.running_mean.requires_grad


def test_python_arguments_are_told_apart():
    fast = refimpl.compile(lambda x, factor: x * factor)
    for factor in (1, 1.0, True, 2):
        assert_close(fast(torch.arange(3), factor), torch.arange(3) * factor)


def test_a_function_follows_and_trains_the_modules_that_it_closes_over():
    layer = nn.Linear(4, 2)
    fast = refimpl.compile(lambda x: layer(x).sum())
    fast(X).backward()
    assert_close(layer.weight.grad, X.sum(0).expand(2, 4))
    layer = nn.Linear(4, 2)
    assert_close(fast(X), layer(X).sum())


def test_autocast_takes_effect():
    model = nn.Linear(4, 4)
    fast = refimpl.compile(model)
    assert_close(fast(X), model(X))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(fast(X), model(X))


def test_dropout_follows_the_seed_and_its_rate():
    model = nn.Dropout(0.5)
    fast, x = refimpl.compile(model), torch.ones(512, requires_grad=True)
    torch.manual_seed(1)
    a, b = fast(x), fast(x)
    torch.manual_seed(1)
    assert torch.equal(fast(x), a) and not torch.equal(a, b)
    assert_close(torch.autograd.grad(a.sum(), x)[0], a)
    model.p = 0.75
    assert fast(x).max() == 4


def test_outputs_share_nothing():
    layer = nn.Linear(64, 64)
    fast = refimpl.compile(lambda x: (x.exp(), x.exp(), x.clone(), layer.weight.clone()))
    x = torch.zeros(64, 64, requires_grad=True)
    a, b, copied, weight = fast(x)
    kept = fast(x)[0]
    for output in (a, copied, weight):
        output.detach().fill_(7)
    fast(x + 1)
    assert (b == 1).all() and (kept == 1).all() and not x.any() and layer.weight.max() < 7


def test_a_later_write_to_an_input_leaves_the_gradient_alone():
    layer, x = nn.Linear(64, 64), torch.ones(64, 64)
    y = refimpl.compile(layer)(x)
    x.zero_()
    y.sum().backward()
    assert (layer.weight.grad == 64).all()


def test_an_unused_output_adds_no_nan():
    x = torch.zeros(3, requires_grad=True)
    doubled, root, constant = refimpl.compile(lambda x: (x * 2, x.sqrt(), x.detach() + 1))(x)
    assert root.requires_grad and not constant.requires_grad
    doubled.sum().backward()
    assert (x.grad == 2).all()


def test_detach_and_no_grad_are_honoured():
    def model(x, keep):
        with torch.no_grad():
            scale = x[keep].sum()
        return x[keep] * scale * x[keep].detach()

    assert_trains_like_eager(model, (X, KEEP))


def test_complex_gradients_follow_torchs_convention():
    z = torch.randn(3, dtype=torch.complex64, requires_grad=True)

    def model(z):
        return z * z * (1 + 2j)

    cotangent = torch.randn_like(z)
    found, expected = (
        torch.autograd.grad(f(z), z, cotangent) for f in (refimpl.compile(model), model)
    )
    assert_close(found, expected)


def test_a_backward_in_numpy_is_refused_by_name_when_it_is_needed():
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, gradient: torch.from_numpy(gradient.numpy()))

    x = torch.randn(4, requires_grad=True)
    y = refimpl.compile(lambda x: StraightThrough.apply(x) * 2)(x)
    assert_close(y, x.round() * 2)
    with pytest.raises(refimpl.UnsupportedError, match="StraightThrough"):
        y.sum().backward()


def test_inputs_are_mutated_and_aliases_refused():
    fast = refimpl.compile(lambda a, b: a.add_(1) + b)
    a = torch.zeros(3)
    assert fast(a, torch.ones(3)).tolist() == [2] * 3 and a.tolist() == [1] * 3
    with pytest.raises(refimpl.UnsupportedError, match="shares memory"):
        fast(a, a.view(3))
    assert a.tolist() == [1] * 3
    assert fast(a, a).tolist() == [4] * 3 and a.tolist() == [2] * 3


def test_large_integers_and_doubles_are_exact():
    x = torch.tensor([2**40 + 5, -3, 2**62])
    found = refimpl.compile(lambda x: (x[x > 0] + 1, x.max().item(), x.double() / 3))(x)
    assert_close(found, (x[x > 0] + 1, 2**62, x.double() / 3), rtol=1e-15, atol=0)


@pytest.mark.parametrize(
    "x",
    [
        torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        torch.randn(1, 3, 1, 5).expand(2, 3, 4, 5),
        torch.randn(5, 4, 3, 4).permute(3, 2, 1, 0)[::2],
        torch.randn(0, 3, 4, 5),
    ],
)
def test_any_layout_gives_the_same_result(x):
    def model(x):
        return x[x.sum((1, 2, 3)) > -99].reshape(-1, 5) * 2

    assert_close(refimpl.compile(model)(x), model(x))


def test_an_unbounded_size_grows_geometrically():
    fast = refimpl.compile(lambda x, counts: x.repeat_interleave(counts))
    x = torch.randn(2)
    for counts in torch.randint(0, 2000, (1000, 2)).sort(0).values:
        assert torch.equal(fast(x, counts), x.repeat_interleave(counts))
    assert fast.compilations <= 9
    assert "repeat_interleave needs" in fast.explain()


def test_the_first_capacity_is_what_the_first_call_needs():
    fast = refimpl.compile(lambda n: (torch.arange(n.item()), torch.ones(n.item() * n.item())))
    assert fast(torch.tensor(100))[1].shape == (10000,)
    assert fast.compilations == 1


def test_dynamic_shapes_share_compilations():
    model = nn.Sequential(nn.Linear(4, 4), nn.Softmax(0))
    fast = refimpl.compile(model, dynamic_shapes=({0: Dim("batch")},))
    for batch in (5, 0, 1, *range(2, 64, 3)):
        x = torch.randn(batch, 4, requires_grad=True)
        found, expected = fast(x), model(x)
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, expected)))
    assert fast.compilations == 3


def test_threads_may_share_it():
    model = Model().eval()
    fast = refimpl.compile(model)
    masks = [first(live % 9, of=8) for live in range(32)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda keep: fast(X, keep), masks))
    assert_close(found, [model(X, keep) for keep in masks])
    assert fast.compilations == 1


def test_the_logger_reports_each_stage(caplog):
    with caplog.at_level(logging.INFO, "refimpl"):
        refimpl.compile(torch.sin)(X)
    for stage in ("tracing took", "lowering to JAX took", "XLA"):
        assert stage in caplog.text


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="'triton'"):
        refimpl.compile(torch.sin, kernels="triton")
    with pytest.raises(TypeError, match="not int"):
        refimpl.compile(3)


def test_seen_inputs_never_run_the_models_python_again(capsys):
    def model(x):
        print("called")
        return x[x > 0]

    fast = refimpl.compile(model)
    for x in (X, -X, X):
        assert_close(fast(x), x[x > 0])
    assert capsys.readouterr().out.count("called") == fast.compilations == 1


def test_it_decorates_a_method():
    class Scaled(nn.Linear):
        @refimpl.compile
        def forward(self, x):
            return nn.functional.linear(x, self.weight) * 2

    for layer in (Scaled(4, 2), Scaled(4, 2)):
        assert_close(layer(X), X @ layer.weight.T * 2)


def test_threads_lose_no_update_of_a_buffer():
    model = nn.BatchNorm1d(4)
    fast = refimpl.compile(model)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fast, [X] * 100))
    assert model.num_batches_tracked == 100


def test_dynamic_shapes_of_no_known_form_is_refused_when_given():
    with pytest.raises(TypeError, match="dynamic_shapes is a dict or a tuple"):
        refimpl.compile(torch.sin, dynamic_shapes="batch")
