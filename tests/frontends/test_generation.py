"""`generate()` through a compiled `forward` gives eager's tokens, from a few compilations."""

import pytest
import torch
import transformers as hf

import refimpl
from tests.frontends.test_models import DECODER, VOCAB, WIDTH, tokens

pytestmark = pytest.mark.filterwarnings("error:.*refimpl.compile")
sweep = pytest.mark.sweep

SEARCHES = {"greedy": {}, "sampled": {"do_sample": True}, "beam": {"num_beams": 3}}
CACHES = {"default": {}, "static": {"cache_implementation": "static"}}


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))


def sliding_window():
    return hf.MistralForCausalLM(hf.MistralConfig(**DECODER, sliding_window=16))


def t5():
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(
        vocab_size=VOCAB, **sizes, decoder_start_token_id=0, initializer_factor=4.0
    )
    return hf.T5ForConditionalGeneration(config)


def prompt(length, batch=1):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, :2] = 0
    return {"input_ids": tokens(batch, length), "attention_mask": mask}


def generated(model, prompts, new_tokens, **options):
    torch.manual_seed(1)
    options |= {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    return [model.generate(**each, **options) for each in prompts]


def checked(model, prompts, new_tokens=40, on_device=False, **options):
    expected = generated(model.eval(), prompts, new_tokens, **options)
    if on_device:
        refimpl.to_device(model)
    fast = refimpl.compile(model)
    torch.testing.assert_close(generated(fast, prompts, new_tokens, **options), expected)
    assert fast.compilations > 0
    return fast


def test_the_default_cache_takes_no_compilation_for_each_token():
    torch.manual_seed(0)
    assert checked(llama(), [prompt(5)], new_tokens=12).compilations == 3


@sweep
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(("build", "most"), [(llama, 7), (sliding_window, 8), (t5, 10)])
def test_three_prompts(build, most, search, cache):
    """A window that fills stops growing with its mask, and an encoder has three of its own."""
    torch.manual_seed(0)
    prompts = [prompt(length, batch=1 + (search == "sampled")) for length in (5, 12, 30)]
    assert checked(build(), prompts, **SEARCHES[search], **CACHES[cache]).compilations <= most


@sweep
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("build", [llama, sliding_window, t5])
def test_on_the_device_a_token_moves_no_cache(build, cache):
    torch.manual_seed(0)
    prompts = [prompt(5), prompt(9)]
    fast = checked(build(), prompts, on_device=True, **CACHES[cache])
    totals = []
    for new_tokens in (20, 40):
        with refimpl.count_transfers() as moved:
            generated(fast, prompts[1:], new_tokens, **CACHES[cache])
        totals.append(moved.to_device + moved.to_host)
    masks = 2 * 50 * (cache == "static")
    assert (totals[1] - totals[0]) / 20 < 2 * 4 * VOCAB + masks


@sweep
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (hf.AutoModelForCausalLM, "distilbert/distilgpt2"),
        (hf.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        (hf.AutoModelForSeq2SeqLM, "google-t5/t5-small"),
        (hf.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny"),
    ],
)
def test_pretrained_models(kind, name, search):
    torch.manual_seed(0)
    if "whisper" in name:
        prompts = [{"input_features": torch.randn(1, 80, 3000) / 4, "language": "en"}]
    else:
        text = "translate English to German: The house is wonderful, and the garden is"
        prompts = [dict(hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt"))]
    model = kind.from_pretrained(name, dtype=torch.float32)
    assert checked(model, prompts, new_tokens=12, **SEARCHES[search]).compilations <= 4
