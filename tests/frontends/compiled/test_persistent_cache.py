"""Lowered programs in JAX's persistent cache. A new `compile` stands for a new process."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import jax
import pytest
import torch
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from torch import nn
from torch.testing import assert_close

import refimpl
from refimpl.frontends.compiled import persistent_cache, persistent_key
from refimpl.frontends.lowered import Lowered
from refimpl.lowerings.registry import LOWERINGS
from tests.frontends.compiled.outcomes import mostly_swept
from tests.harness import assert_trains_like_eager, first, load_program, programs

X, KEEP = torch.linspace(-1, 1, 24).view(6, 4), first(4, of=6)
# `bincount` has no derivative, and `while_loop` drops that of a carry which starts without one.
WITHOUT_EAGER_GRADIENTS = {"label_histogram", "while_loop_halving"}


@contextmanager
def setting(name, value):
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


def counting_lowerings():
    return mock.patch.object(Lowered, "run", autospec=True, side_effect=Lowered.run)


@pytest.fixture(autouse=True)
def folder(tmp_path):
    with setting("jax_compilation_cache_dir", str(tmp_path)):
        yield tmp_path / "refimpl"
    reset_cache()


def lowerings(function, *calls, **options):
    """How often a new `compile` lowers, to give eager's results."""
    fast = refimpl.compile(function, **options)
    with counting_lowerings() as run, torch.no_grad():
        for args in calls:
            assert_close(fast(*args), function(*args))
    return run.call_count


def lowerings_to_train(function, *calls):
    with counting_lowerings() as run:
        assert_trains_like_eager(function, *calls)
    return run.call_count


def doubled(x):
    return 2 * x


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x, keep):
        return self.layers(x[keep])


def test_a_stored_program_trains_other_weights_on_other_rows():
    assert lowerings_to_train(Masked(), (X, KEEP)) == 1
    assert lowerings_to_train(Masked(), *((X, first(n, of=6)) for n in (0, 1, 6))) == 0


@pytest.mark.sweep
def test_results_keep_their_kinds():
    def mixed(x, keep):
        return x[keep], x[keep].shape[0], x.shape[1], 0.5, None, True

    def checked():
        with counting_lowerings() as run:
            assert repr(refimpl.compile(mixed)(X, KEEP)) == repr(mixed(X, KEEP))
        return run.call_count

    assert [checked(), checked()] == [1, 0]


def test_a_stored_check_fails_in_the_same_words():
    messages = []
    with counting_lowerings() as run:
        for _ in range(2):
            with pytest.raises(refimpl.CheckError) as caught:
                refimpl.compile(lambda x, i: x[i])(X, torch.tensor([6]))
            messages.append(str(caught.value))
    assert run.call_count == 1
    assert messages[0] == messages[1]


@pytest.mark.sweep
def test_each_path_is_stored():
    def branching(x):
        return x.sin() if x.sum() > 0 else x.cos().sum()

    assert lowerings(branching, (X + 1,), (X - 1,)) > 0
    assert lowerings(branching, (X + 1,), (X - 1,)) == 0


def test_each_capacity_is_stored_apart():
    def repeated(counts):
        return torch.repeat_interleave(counts)

    few, many = (torch.tensor([1, 2]),), (torch.tensor([30, 20]),)
    assert lowerings(repeated, few) == 1
    assert lowerings(repeated, many) == 1
    assert lowerings(repeated, few, many) == 0


@pytest.mark.sweep
def test_state_on_the_device_is_written_in_place():
    for expected in (1, 0):
        eager, fast = nn.BatchNorm1d(4), refimpl.compile(refimpl.to_device(nn.BatchNorm1d(4)))
        with counting_lowerings() as run, torch.no_grad():
            for _ in range(3):
                assert_close(fast(X), eager(X))
        assert_close(fast.state_dict(), eager.state_dict())
        assert run.call_count == expected


@pytest.mark.sweep
def test_a_stored_program_draws_by_the_seed_of_the_call():
    def drawn(seed):
        torch.manual_seed(seed)
        return refimpl.compile(lambda x: torch.rand_like(x))(X)

    one, other, again = drawn(0), drawn(1), drawn(0)
    assert torch.equal(one, again) and not torch.equal(one, other)


def test_a_backward_pass_that_was_never_stored_is_lowered():
    def two(x):
        return x.sin() * x.exp(), x.cos() / x.cosh()

    for output in (0, 1):
        x = X.clone().requires_grad_()
        found, expected = (run(x)[output].sum() for run in (refimpl.compile(two), two))
        assert_close(torch.autograd.grad(found, x), torch.autograd.grad(expected, x))


def test_a_backward_pass_never_reads_residuals_of_another_lowering(monkeypatch):
    x = X.clone().requires_grad_()
    outputs = [refimpl.compile(lambda x: x.sin())(x) for _ in range(2)]
    with monkeypatch.context() as patch:
        patch.setattr(persistent_cache, "outline", lambda jaxpr: "another")
        with pytest.raises(refimpl.RefimplError, match="compile the model again"):
            outputs[1].sum().backward()


@pytest.mark.sweep
def test_a_stored_program_is_explained():
    texts = []
    for _ in range(2):
        (fast := refimpl.compile(Masked()))(X, KEEP)
        texts.append(fast.explain())
    assert texts[0] == texts[1]


def test_a_constant_of_the_graph_is_in_the_key():
    def scaled(factor):
        return lambda x: factor * x

    assert [lowerings(scaled(factor), (X,)) for factor in (2.0, 2.001, 2.0)] == [1, 1, 0]


@pytest.mark.parametrize("option", [{"kernels": "xla"}, {"bounds": 5}, {"memory_limit": 2**20}])
def test_an_option_is_in_the_key(option):
    assert [lowerings(doubled, (X,), **options) for options in ({}, option, {})] == [1, 1, 0]


@pytest.mark.parametrize(
    "change",
    [
        lambda: mock.patch.object(persistent_key, "_SOURCE", "edited"),
        lambda: mock.patch.object(jax, "__version__", "99.0"),
        lambda: jax.default_matmul_precision("bfloat16"),
    ],
    ids=["source", "version", "flag"],
)
def test_the_surroundings_are_in_the_key(change):
    assert lowerings(doubled, (X,)) == 1
    with change():
        assert lowerings(doubled, (X,)) == 1


def test_torchs_precision_is_in_the_key(precision_flags):
    assert lowerings(doubled, (X,)) == 1
    torch.set_float32_matmul_precision("medium")
    assert lowerings(doubled, (X,)) == 1


def test_a_users_lowering_is_never_read_from_the_cache():
    def sine(x):
        return x.sin()

    assert lowerings(sine, (X,)) == 1
    with mock.patch.dict(LOWERINGS):
        factor = 0
        refimpl.lowers(torch.ops.aten.sin, padding="pointwise")(lambda call, x: factor * x.data)
        for factor in (2, 3):
            assert_close(refimpl.compile(sine)(X), factor * X)
    assert lowerings(sine, (X,)) == 0


@pytest.mark.parametrize(
    "damage",
    mostly_swept([lambda x: x[:-1] + bytes([x[-1] ^ 1]), lambda x: x[:-1], lambda x: b""], 1),
    ids=["flipped", "cut", "empty"],
)
def test_a_damaged_entry_is_lowered_again_and_replaced(folder, damage):
    assert lowerings_to_train(doubled, (X,)) == 1
    for path in list(folder.iterdir()):
        whole = path.read_bytes()
        path.write_bytes(damage(whole))
        assert lowerings_to_train(doubled, (X,)) == 1
    assert lowerings_to_train(doubled, (X,)) == 0


@pytest.mark.sweep
def test_an_entry_under_another_name_is_not_trusted(folder):
    lowerings(lambda x: x.sin(), (X,))
    other = max(folder.iterdir(), key=lambda path: path.stat().st_size).read_bytes()
    lowerings(doubled, (X,))
    for path in folder.iterdir():
        if path.stat().st_size > len(other) / 2:
            path.write_bytes(other)
    assert lowerings(doubled, (X,)) == 1


def test_a_folder_that_cannot_be_written_stores_nothing(folder):
    folder.touch()
    assert [lowerings(doubled, (X,)) for _ in range(2)] == [1, 1]


def test_nothing_is_stored_with_the_cache_off(folder):
    with setting("jax_enable_compilation_cache", False):
        lowerings(doubled, (X,))
    assert not folder.exists()


@pytest.mark.sweep
def test_the_oldest_entries_are_evicted(folder):
    lowerings(doubled, (X,))
    budget = sum(path.stat().st_size for path in folder.iterdir()) * 3 // 2
    with setting("jax_compilation_cache_max_size", budget):
        assert [lowerings(doubled, (x,)) for x in (X[1:], X[1:], X)] == [1, 0, 1]
    assert sum(path.stat().st_size for path in folder.iterdir()) <= budget


@pytest.mark.sweep
def test_a_sharded_call_is_lowered_each_time():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "rows")
    x = refimpl.to_device(X, jax.sharding.NamedSharding(mesh, jax.P("rows")))
    assert lowerings(doubled, (X,)) == 1
    assert [lowerings(doubled, (x,)) for _ in range(2)] == [1, 1]


def print_what_is_lowered(kind, names):
    for name in names:
        program = load_program(kind, name)
        count = lowerings if name in WITHOUT_EAGER_GRADIENTS else lowerings_to_train
        if count(program.build(), program.inputs(3)):
            print(name)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["straight", "branching"])
def test_a_second_process_lowers_nothing(kind, tmp_path):
    def lowered(hash_seed):
        settings = {
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "PYTHONHASHSEED": hash_seed,
        }
        command = [sys.executable, "-m", __name__, kind, *programs(kind)]
        options = {"env": os.environ | settings, "cwd": Path(__file__).parents[3], "text": True}
        return subprocess.check_output(command, **options).split()

    assert lowered("1") == programs(kind)
    assert lowered("2") == []


if __name__ == "__main__":
    print_what_is_lowered(sys.argv[1], sys.argv[2:])
