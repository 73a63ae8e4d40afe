"""The pretrained models that are timed, each with its keyword arguments."""

import torch
import transformers


def _resnet(batch):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model, {"pixel_values": torch.randn(batch, 3, 224, 224)}


def _text(kind, name, batch):
    ids = torch.randint(1000, 20000, (batch, 128))
    mask = torch.ones_like(ids)
    mask[1::2, 96:] = 0
    return kind.from_pretrained(name), {"input_ids": ids, "attention_mask": mask}


MODELS = {
    "resnet-50 x1": lambda: _resnet(1),
    "resnet-50 x8": lambda: _resnet(8),
    "MiniLM 8x128": lambda: _text(
        transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2", 8
    ),
    "distilgpt2 1x128": lambda: _text(
        transformers.AutoModelForCausalLM, "distilbert/distilgpt2", 1
    ),
}


def load(name):
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    return model.requires_grad_(False), inputs


def check(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
