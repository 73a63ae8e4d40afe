"""Every straight program traces once, to core ATen, and matches eager on each seed."""

import importlib
import pkgutil

import pytest
import torch

import refimpl
from refimpl.tracing.origin import origin_of
from tests.programs import straight
from tests.tracing.checks import assert_same, aten, nodes_of
from tests.tracing.control_flow_in_python import control_flow_in_python

NAMES = [module.name for module in pkgutil.iter_modules(straight.__path__)]
# No core op makes these sizes, checks or stops a gradient.
BEYOND_CORE = {
    aten._assert_async.msg,
    aten._assert_scalar.default,
    aten._unique2.default,
    aten.bincount.default,
    aten.detach.default,
    aten.repeat_interleave.Tensor,
}


def assert_matches_on_every_seed(source, program):
    traced, eager = program.module(), source.build()
    for seed in range(10):
        with control_flow_in_python():
            expected = eager(*source.inputs(seed))
        assert_same(traced(*source.inputs(seed)), expected)
    assert_same(traced.state_dict(), eager.state_dict())


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", NAMES)
def test_core_graph(name):
    source = importlib.import_module(f"{straight.__name__}.{name}")
    program = refimpl.trace(source.build(), source.inputs(0))
    assert_matches_on_every_seed(source, program)
    for node in nodes_of(program):
        assert origin_of(node).file == source.__file__
        if isinstance(node.target, torch._ops.OpOverload):
            assert torch.Tag.core in node.target.tags or node.target in BEYOND_CORE


@pytest.mark.sweep
@pytest.mark.parametrize("name", NAMES)
def test_pre_dispatch_graph_saved_and_loaded(name, tmp_path):
    source = importlib.import_module(f"{straight.__name__}.{name}")
    program = refimpl.trace(source.build(), source.inputs(0), decompositions={})
    torch.export.save(program, tmp_path / "program.pt2")
    assert_matches_on_every_seed(source, torch.export.load(tmp_path / "program.pt2"))


@pytest.mark.sweep
@pytest.mark.parametrize("name", NAMES)
def test_core_graph_saved_loaded_and_adopted(name, tmp_path):
    source = importlib.import_module(f"{straight.__name__}.{name}")
    torch.export.save(refimpl.trace(source.build(), source.inputs(0)), tmp_path / "program.pt2")
    loaded = torch.export.load(tmp_path / "program.pt2")
    assert_matches_on_every_seed(source, refimpl.tracing.adopt(loaded))
