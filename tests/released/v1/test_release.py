"""A program written against release 274085f, and the files of format version 1 that it stored."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import refimpl
from refimpl import BoundError, CheckError, Padded, RefimplError, TraceError, UnsupportedError

HERE = Path(__file__).parent
stored = torch.load(HERE / "expected.pt")
layers = nn.Sequential(nn.Linear(4, 3), nn.Tanh())
layers.load_state_dict(stored["weights"])
x, keep = stored["x"], torch.arange(8) < 3
rows = layers(x[keep]).detach()


def model(x, keep):
    return layers(x[keep])


def close(array, tensor):
    np.testing.assert_allclose(array, tensor.detach(), atol=1e-5)


def test_its_stored_files_open():
    exported = jax.export.deserialize(bytearray((HERE / "program.jax").read_bytes()))
    (padded, best), effects = exported.call(x.numpy(), keep.numpy())
    effects.check()
    close(Padded.unpad(padded), 2 * rows)
    close(best.indices, rows.argmax(0))
    with pytest.raises(CheckError):
        exported.call(x.numpy(), np.zeros(8, bool))[1].check()

    compiled = torch.load(HERE / "module.pt", weights_only=False)
    assert_close(compiled(x), layers(x))

    assert refimpl.trace  # Registers the ops that a saved program may name.
    program = torch.export.load(HERE / "program.pt2")
    assert_close(program.module()(x, keep), 2 * rows)
    net = refimpl.to_jax(program)
    close(net.apply(net.params, net.buffers, x.numpy(), keep.numpy())[0].unpad(), 2 * rows)


def test_what_release_3aadd96_pickled_opens():
    compiled = torch.load(HERE / "pickled_by_3aadd96.pt", weights_only=False)
    for count in (8, 5):
        assert_close(compiled["module"](x[:count]), layers(x[:count]))
    assert_close(compiled["function"](x, x > 0), x[x > 0])


def test_compile_and_its_options():
    sizes = ({0: torch.export.Dim("rows")},) * 2
    options = {"bounds": 16, "kernels": "xla", "memory_limit": 2**30, "max_paths": 4}
    fast = refimpl.compile(model, dynamic_shapes=sizes, **options)
    result = fast(x, keep)
    assert type(result) is torch.Tensor and result.is_cpu
    assert_close([result, fast(x[:5], keep[:5])], [rows, rows])
    assert fast.compilations == 1 and isinstance(fast.explain(), str)
    module = refimpl.compile(layers)
    assert module.state_dict().keys() == layers.state_dict().keys() and module[0] is layers[0]
    backend = torch.compile(model, backend="refimpl", fullgraph=True, options={"kernels": "xla"})
    assert_close(backend(x, keep), rows)


def test_to_jax_and_its_effects():
    net = refimpl.to_jax(model, (x,), {"keep": keep}, bounds={"index": 4}, kernels="pallas")
    out, effects = jax.jit(net.apply)(net.params, net.buffers, x.numpy(), keep=keep.numpy())
    assert effects.ok and effects.buffers == effects.inputs == effects.params == {}
    assert out.data.shape == (4, 3) and out.sizes == (3, 3) and isinstance(net.explain(), str)
    close(out.unpad(), rows)
    with pytest.raises(BoundError):
        net.apply(net.params, net.buffers, x.numpy(), keep=np.ones(8, bool))[1].check()
    noisy = refimpl.to_jax(nn.Dropout(), (x,))
    assert noisy.apply({}, {}, x.numpy(), prng_key=jax.random.key(0))[0].shape == x.shape


def test_trace_and_its_tables():
    for table in (None, {}, refimpl.decomposition_table(keep=[torch.ops.aten.linear.default])):
        program = refimpl.trace(model, (x, keep), None, dynamic_shapes=None, decompositions=table)
        assert_close(program.module()(x, keep), rows)
    assert all(issubclass(each, RefimplError) for each in (TraceError, UnsupportedError))


def test_custom_transcriptions_and_lowerings():
    @torch.library.custom_op("released::total", mutates_args=())
    def total(x: torch.Tensor) -> torch.Tensor:
        return x.sum(0)

    @torch.library.custom_op("released::halved", mutates_args=())
    def halved(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    total.register_fake(lambda x: x.new_empty(x.shape[1:]))
    refimpl.transcribes(halved)(lambda x: x / 2)

    @refimpl.lowers(total, padding="zero")
    def lower(call, x):
        call.check(x.sizes[0] > 0, "it needs a row, and has {0}", x.sizes[0])
        assert call.options.kernels == "auto" and call.options.precision == "highest"
        return x.data.sum(0).astype(call.dtype).reshape(call.shape)

    assert_close(
        refimpl.compile(lambda x, keep: total(halved(x[keep])))(x, keep), x[keep].sum(0) / 2
    )


def test_the_kernels_and_their_options():
    a = jnp.asarray(x.numpy())
    product = refimpl.kernels.matmul(
        a, a, m=3, k=4, n=8, bias=jnp.ones(8), activation="relu", transpose_a=False,
        transpose_b=True, precision="highest", out_dtype=jnp.float32, zero_padding=True,
        kernels="pallas",
    )  # fmt: skip
    close(product[:3], (x[:3] @ x.T + 1).relu())
    y, mean, variance = refimpl.kernels.batch_norm(a, None, None, rows=5, axis=-1, eps=1e-5)
    close(y[:5], nn.functional.batch_norm(x[:5], None, None, training=True))
    close(
        refimpl.kernels.batch_norm(a, None, None, mean=mean, variance=variance)[0][:5],
        torch.tensor(y[:5].tolist()),
    )
