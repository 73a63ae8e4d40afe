"""The table: what it holds, what `keep` leaves whole, and that it ends."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import refimpl
from refimpl.decomps import registry, transcribes
from tests.tracing.checks import assert_same, assert_traces, aten, first, ops_of, program_of, rows


class Decomposing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.table, self.left = refimpl.decomposition_table(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in self.table:
            with self:
                result = self.table[op](*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        self.left.add(op)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_the_table_works_under_a_dispatch_mode(context):
    layer, x = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0), rows(8, 4)

    def function():
        return F.interpolate(layer(x).T.reshape(1, 2, 4, 4), scale_factor=2.0).split(1, dim=1)

    with context(), Decomposing() as mode:
        result = function()
    assert_same(result, function())
    assert all(torch.Tag.core in op.tags for op in mode.left - {aten.detach.default})


def made_up(argument):
    """Some value of the argument's type. The call may well be invalid: it only has to end."""
    values = {
        "Tensor": torch.empty(2, 2, device="meta"),
        "List[Tensor]": [torch.empty(2, 2, device="meta")] * 2,
        "List[int]": [2, 2],
        "int": 1,
        "number": 1,
        "float": 0.5,
        "bool": False,
        "str": "ij,jk",
    }
    return values.get(str(argument.type))


@pytest.mark.filterwarnings("ignore")
def test_every_entry_terminates():
    mode, finished = Decomposing(), 0
    for op, entry in mode.table.items():
        required = [a for a in op._schema.arguments if not a.has_default_value()]
        args = [made_up(a) for a in required if not a.kwarg_only]
        try:
            with mode, torch.device("meta"):
                entry(*args, **{a.name: made_up(a) for a in required if a.kwarg_only})
            finished += 1
        except RecursionError:
            pytest.fail(f"{op} recurses for ever")
        except Exception as error:
            assert "recursion" not in str(error), op
    assert finished > 500


def test_the_table_is_forward_only():
    assert not [op for op in refimpl.decomposition_table() if "backward" in op.name()]


@pytest.mark.parametrize(
    ("source", "op"),
    [
        ("v.split(2, dim=1)", aten.split.Tensor),
        ("a, b, c, d = v.unbind(1); a += 1; v", aten.unbind.int),
        ("v.view(-1, 2, 2) @ x[:2]", aten.matmul.default),
        ("F.linear(v[None], x)", aten.linear.default),
        ("F.layer_norm(v, (4,))", aten.layer_norm.default),
        ("torch.einsum('ij,kj', v, v)", aten.einsum.default),
        ("v.reshape(-1, 2).add_(1); v.T.reshape(-1), v", aten.reshape.default),
        (
            "F.scaled_dot_product_attention(v[None], x[None], x[None])",
            aten.scaled_dot_product_attention.default,
        ),
        ("v.roll(1, 0)", aten.roll.default),
    ],
)
def test_keep_leaves_an_op_whole(source, op):
    function = program_of(source)
    assert op not in ops_of(refimpl.trace(function, (rows(8, 4), first(3))))
    for keep in (op, op.overloadpacket):
        table = refimpl.decomposition_table(keep=[keep])
        assert op not in table
    assert op in ops_of(assert_traces(function, rows(8, 4), decompositions=table))


def test_an_empty_table_gives_the_functional_pre_dispatch_graph():
    norm = nn.BatchNorm1d(4)

    def function(x, keep):
        v = norm(F.linear(x[keep], x[:4]) @ x[:4])
        return F.dropout(v.reshape(-1, 2).contiguous(), 0.5), F.dropout(v, training=False)

    program = refimpl.trace(function, (rows(8, 4), first(3)), decompositions={})
    ops = set(ops_of(program))
    assert {aten.linear.default, aten.matmul.default, aten.view.default} <= ops
    assert aten._native_batch_norm_legit_functional.default in ops
    gone = {aten.dropout, aten.batch_norm, aten.reshape, aten.contiguous}
    assert not gone & {getattr(op, "overloadpacket", None) for op in ops}
    assert len(program.graph_signature.buffers_to_mutate) == 3


def test_contiguous_of_a_contiguous_tensor_is_nothing():
    assert not ops_of(refimpl.trace(torch.Tensor.contiguous, (rows(8, 4),), decompositions={}))


def test_a_table_gives_what_it_says():
    table = {aten.linear.default: lambda x, weight: (x[:, None] * weight).sum(-1)}
    program = assert_traces(program_of("F.linear(v, x) @ x"), rows(8, 4), decompositions=table)
    assert aten.matmul.default in ops_of(program)
    assert aten.linear.default not in ops_of(program)


@torch.library.custom_op("refimpl_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


def test_a_user_transcribes_a_custom_op(monkeypatch):
    def function(x, keep):
        return halve(x[keep])

    with pytest.raises(refimpl.TraceError, match=r"refimpl\.transcribes"):
        refimpl.trace(function, (rows(8, 4), first(3)))
    monkeypatch.setitem(registry.TRANSCRIPTIONS, halve._opoverload, None)
    transcribes(halve)(lambda x: x * 0.5)
    assert aten.mul.Tensor in ops_of(assert_traces(function, rows(8, 4)))
    kept = refimpl.decomposition_table(keep=[halve])
    assert halve._opoverload in ops_of(assert_traces(function, rows(8, 4), decompositions=kept))

    transcribes(halve)(lambda x: halve(x))
    with pytest.raises(refimpl.TraceError, match="never ends"):
        refimpl.trace(function, (rows(8, 4), first(3)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: transcribes(torch.roll), "expected an operator"),
        (lambda: transcribes(), "at least one operator"),
        (lambda: transcribes(halve)(3), "must be a function"),
        (lambda: transcribes(aten.mm.default)(lambda a: a), "too few arguments"),
        (lambda: refimpl.decomposition_table(keep=["unbind"]), "expected an operator"),
        (lambda: refimpl.decomposition_table(keep=aten.unbind), "takes a list"),
    ],
)
def test_bad_registrations(call, message):
    with pytest.raises(TypeError, match=message):
        call()
