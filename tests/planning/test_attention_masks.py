"""A mask that is made from vectors reaches the kernel as a formula, and gives eager's results."""

import jax
import pytest
import torch
import torch.nn.functional as F

import refimpl
from refimpl.kernels import _attention
from refimpl.kernels._attention import blocks
from refimpl.planning import attention_masks
from refimpl.planning.machines import tuned
from tests.harness import assert_trains_like_eager, scattered, sweep, to_jax_args
from tests.lowered_text import lowered_texts, wide_ops

pytestmark = pytest.mark.usefixtures("eagers_formula")

# Of the positions `i`, and of `ids`, which has a number from 0 to 3 for each of a batch's tokens.
FORMULAS = {
    "causal and padded": lambda i, ids: (i <= i[:, None]) & (ids > 0)[:, None, None],
    "a band": lambda i, ids: (i[:, None] - i).abs() <= 2,
    "packed": lambda i, ids: (ids[:, :, None] == ids[:, None])[:, None],
    "a prefix": lambda i, ids: (~(i > i[:, None]) | (ids[0] == 1))[None, None],
    "beyond 32 bits": lambda i, ids: (ids << 32)[:, None, None] <= (ids << 32)[:, None, :, None],
    "a gap beyond 32 bits": lambda i, ids: (i * 2**28 - (i * -(2**28))[:, None]).abs() > 2**30,
    "up to any end": lambda i, ids: i < (((ids - 1) << 32) + 3)[:, None, :, None],
    "a triangle": lambda i, ids: ones(2, 1, len(i), len(i)).tril() & (ids > 0)[:, None, None],
    "two triangles": lambda i, ids: ~ones(len(i), len(i)).triu(1).tril(2),
    "all": lambda i, ids: ones(len(i), len(i)),
    "cut to its length": lambda i, ids: (i <= i[:, None])[None, None][:, :, :, : len(i)],
    "viewed": lambda i, ids: (ids[..., None] <= ids[:, None]).view(2, 1, len(i), len(i)),
    "copied": lambda i, ids: (i <= i[:, None]).expand(2, -1, -1).contiguous(),
    "for each head": lambda i, ids: torch.logical_xor(ids[:, None], ids[:, :, None].flip(1)),
    "expanded": lambda i, ids: (ids[0] > 0).expand(2, 1, len(i), -1),
    "expanded rows": lambda i, ids: (ids > 0)[..., None].expand(-1, -1, len(i)).unsqueeze(1),
}
OTHERS = {
    "floats": lambda i, ids: (i - i[:, None]).abs() * -0.1,
    "two dtypes": lambda i, ids: i.int() <= i[:, None],
    "bytes that wrap": lambda i, ids: ids[0].byte() - ids[1].byte()[:, None] < 2,
    "a multiple": lambda i, ids: torch.sub(i, i[:, None], alpha=2) < 0,
    "one row of the batch": lambda i, ids: (ids[..., None] <= ids[:, None])[1:],
    "cut from a larger one": lambda i, ids: ones(len(i) + 1, len(i) + 1).tril()[1:, :-1],
    "viewed across rows": lambda i, ids: (ids.view(-1, 1) <= i).view(2, len(i), len(i)),
    "transposed": lambda i, ids: (i <= i[:, None]).mT,
}
MASKS = FORMULAS | OTHERS


def ones(*shape):
    return torch.ones(shape, dtype=torch.bool)


def under(name, **options):
    def function(x, ids):
        mask = MASKS[name](torch.arange(x.shape[2]), ids)
        return F.scaled_dot_product_attention(x, x.cos(), x.sin(), mask, **options)

    return function


def tokens(length):
    return torch.randn(2, 2, length, 8), torch.randint(4, (2, length))


def temporary_bytes(function, *args):
    net = refimpl.to_jax(function, args)

    def loss(params, *args):
        return jax.tree.leaves(net.apply(params, net.buffers, *args)[0])[0].sum()

    gradient = jax.jit(jax.grad(loss, (0, 1), allow_int=True))
    lowered = gradient.lower(net.params, *to_jax_args(args))
    return lowered.compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("name", ["packed", *(sweep(x) for x in MASKS if x != "packed")])
def test_a_short_sequence(name, monkeypatch):
    monkeypatch.setattr(attention_masks, "LONG", 6)
    args = tokens(6)
    torch.testing.assert_close(refimpl.compile(under(name))(*args), under(name)(*args))


@pytest.mark.sweep
@pytest.mark.parametrize(("kernels", "strip"), [("auto", 256), ("pallas", 256), ("pallas", 1024)])
@pytest.mark.parametrize("name", ["causal and padded", "a band", "beyond 32 bits"])
def test_in_blocks_and_on_splash(name, kernels, strip, monkeypatch):
    monkeypatch.setattr(blocks, "_STRIP_HEIGHT", strip)
    jax.clear_caches()
    x, ids = tokens(520)
    cotangent, fast = torch.randn_like(x), refimpl.compile(under(name), kernels=kernels)
    found, expected = (
        (out := run(x.requires_grad_(), ids), *torch.autograd.grad(out, x, cotangent))
        for run in (fast, under(name))
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    ["causal and padded", "a band", "packed", "expanded", "a triangle", "all", "cut to its length"],
)
def test_over_kept_tokens_in_buckets(name):
    def function(x, ids, keep):
        return under(name)(x[:, :, keep], ids[:, keep]).sum(2)

    examples = [(*tokens(12), scattered(live, of=12)) for live in (7, 0, 1, 12)]
    with tuned(least_work=0, step=0, tiles=(4, 2), bucket_step=2):
        assert_trains_like_eager(function, *examples)


@pytest.mark.sweep
def test_kept_queries_take_their_part_of_a_formula_into_tiles():
    def function(x, ids, keep):
        mask = (ids[0, keep, None] <= ids[1]) & (ids[0] > 0)
        return F.scaled_dot_product_attention(x[:, :, keep], x, x.cos(), mask).sum(2)

    examples = [(*tokens(512), scattered(live, of=512)) for live in (300, 0, 1)]
    with tuned(least_work=0, step=0, tiles=(64, 16)):
        assert_trains_like_eager(function, *examples, tolerance=1e-3)
        report = refimpl.to_jax(function, examples[0]).explain()
    assert any("live-tile loop" in x and "attention" in x for x in report.splitlines())


@pytest.mark.sweep
def test_a_mask_that_is_also_returned_or_has_a_huge_formula():
    def function(x, i):
        small = huge = i <= i[:, None]
        for _ in range(40):
            huge = huge & huge
        return small, *(F.scaled_dot_product_attention(x, x, x, mask) for mask in (small, huge))

    args = torch.randn(512, 4), torch.arange(512)
    torch.testing.assert_close(refimpl.compile(function)(*args), function(*args))


@pytest.mark.sweep
@pytest.mark.parametrize("name", FORMULAS)
def test_the_memory_is_linear(name):
    short, long = (temporary_bytes(under(name), *tokens(length)) for length in (4096, 16384))
    assert long <= 4 * short


@pytest.mark.sweep
@pytest.mark.parametrize(("kind", "padded"), [("Llama", False), ("Mistral", True), ("Bert", True)])
def test_the_memory_of_a_transformer_is_linear(kind, padded):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{kind}Config")(
        hidden_size=16, intermediate_size=8, num_hidden_layers=2, vocab_size=16, use_cache=False,
        num_attention_heads=2, num_key_value_heads=2, max_position_embeddings=16384,
    )  # fmt: skip
    model = getattr(transformers, f"{kind}Model")(config).eval()
    short, long = (
        temporary_bytes(model, *[torch.randint(2, (2, length)) for _ in range(1 + padded)])
        for length in (4096, 16384)
    )
    assert long <= 4 * short


@pytest.fixture
def in_blocks(monkeypatch):
    """A short sequence gets a formula, and the kernel's own primitive."""
    monkeypatch.setattr(attention_masks, "LONG", 6)
    monkeypatch.setattr(_attention, "is_one_block", lambda x: False)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("in_blocks")
@pytest.mark.parametrize("name", ["a band", "causal and padded", "up to any end"])
def test_a_tpu_compares_positions_in_32_bits(name):
    x, ids = tokens(7)
    texts = lowered_texts(under(name), x.requires_grad_(), ids, platforms=["tpu"])["tpu"]
    assert not [op for op in wide_ops("".join(texts)) if op[1] >= 7 * 7]


@pytest.mark.usefixtures("in_blocks")
@pytest.mark.parametrize("name", ["a gap beyond 32 bits", "up to any end", "beyond 32 bits"])
def test_a_formula_is_exact_in_any_width(name):
    assert_trains_like_eager(under(name), tokens(7))


@pytest.mark.sweep
def test_a_tpu_gets_splash_and_only_a_strip_of_the_mask():
    x, ids = tokens(8192)
    function = under("causal and padded")
    forward, backward = lowered_texts(function, x.requires_grad_(), ids, platforms=["tpu"])["tpu"]
    for text in (forward, backward):
        assert "splash_mha" in text and "4096x8192" in text and "8192x8192" not in text
