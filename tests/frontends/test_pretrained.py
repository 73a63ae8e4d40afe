"""Unedited models from the Hugging Face hub, called as their documentation calls them."""

import torch
import transformers

import refimpl


def assert_same_output(found, expected):
    assert type(found) is type(expected)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(found[name], value, rtol=0, atol=1e-3)


def tokens(batch, length):
    generator = torch.Generator().manual_seed(length)
    ids = torch.randint(1000, 20000, (batch, length), generator=generator)
    mask = torch.ones_like(ids)
    mask[1:, length // 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask}


@torch.no_grad()
def test_resnet_50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    image = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    assert_same_output(refimpl.compile(model)(pixel_values=image), model(pixel_values=image))


def test_minilm_with_gradients_on():
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    fast, inputs = refimpl.compile(model), tokens(2, 12)
    assert_same_output(fast(**inputs), model(**inputs))

    model.embeddings.word_embeddings.weight.data[inputs["input_ids"][0, 3]] = 0
    inputs["attention_mask"].fill_(1)
    assert_same_output(fast(**inputs), model(**inputs))
    assert fast.compilations == 1


@torch.no_grad()
def test_distilgpt2_and_its_cache():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    inputs = tokens(1, 12)
    found, expected = refimpl.compile(model)(**inputs), model(**inputs)
    assert_same_output(found, expected)

    assert type(found.past_key_values) is transformers.DynamicCache
    following = [
        model(input_ids=torch.tensor([[13]]), past_key_values=output.past_key_values)
        for output in (found, expected)
    ]
    assert_same_output(*following)
