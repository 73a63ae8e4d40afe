"""The census's text, image-classification and CTC architectures, from the auto mappings."""

import inspect
import re
from contextlib import suppress
from functools import partial

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

from tests.census import single_part_options as special
from tests.census.case import Case
from tests.census.shrinking import VOCABULARY, shrunk
from tests.harness import first

BATCH, LENGTH, SAMPLES = 2, 16, 100
# These take text too, but a run without their pictures or sound would leave out their own code.
_MULTI_PART = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SPEECH_SEQ_2_SEQ")


def tokens(length=LENGTH):
    return torch.randint(4, VOCABULARY - 8, (BATCH, length))


def _mask(length, short):
    return torch.stack([first(length, of=length), first(short, of=length)]).long()


def _text():
    mask = _mask(LENGTH, 9)
    return {"input_ids": tokens() * mask, "attention_mask": mask}


def _causal(config):
    text = _text()
    return text, {"labels": text["input_ids"].masked_fill(text["attention_mask"] == 0, -100)}


def _masked(config):
    return _text(), {"labels": tokens().masked_fill(torch.arange(LENGTH) % 3 > 0, -100)}


def _pair(config):
    labels = tokens(6).masked_fill(_mask(6, 4) == 0, -100)
    return _text() | {"decoder_input_ids": tokens(6)}, {"labels": labels}


def _classes():
    return {"labels": torch.arange(BATCH) % 2}


def _sequence(config):
    return _text(), _classes()


def _each_token(config):
    return _text(), {"labels": tokens() % 2}


def _span(config):
    return _text(), {"start_positions": torch.tensor([1, 4]), "end_positions": torch.tensor([3, 5])}


def _encoded(config):
    return _text(), {}


def _pictures(config):
    size = getattr(getattr(config, "vision_config", config), "image_size", None) or 32
    size = (size, size) if isinstance(size, int) else size
    return {"pixel_values": torch.randn(BATCH, 3, *size)}, _classes()


def _sound(config):
    labels = {"labels": tokens(4).masked_fill(_mask(4, 2) == 0, -100)}
    mask = {"attention_mask": _mask(SAMPLES, 80)}
    if hasattr(getattr(config, "audio_config", config), "conv_stride"):
        return {"input_values": torch.randn(BATCH, SAMPLES)} | mask, labels
    encoder = getattr(config, "encoder_config", config)
    names = ("feature_projection_input_dim", "num_mel_bins", "input_dim")
    width = next(getattr(encoder, name) for name in names if hasattr(encoder, name))
    return {"input_features": torch.randn(BATCH, SAMPLES, width)} | mask, labels


# An architecture is counted once, with the first head that it has here.
_HEADS = [
    ("ctc", "CTC", _sound),
    ("seq2seq-lm", "SEQ_TO_SEQ_CAUSAL_LM", _pair),
    ("masked-lm", "MASKED_LM", _masked),
    ("causal-lm", "CAUSAL_LM", _causal),
    ("image-classification", "IMAGE_CLASSIFICATION", _pictures),
    ("other-text", "SEQUENCE_CLASSIFICATION", _sequence),
    ("other-text", "TOKEN_CLASSIFICATION", _each_token),
    ("other-text", "QUESTION_ANSWERING", _span),
    ("other-text", "TEXT_ENCODING", _encoded),
]


def cases():
    found = {}
    seen = {model_type for head in _MULTI_PART for model_type in _mapping(head)}
    seen |= {"audioflamingo3", "musicflamingo"}
    for task, head, make_inputs in _HEADS:
        for model_type, names in _mapping(head).items():
            if model_type not in seen:
                seen.add(model_type)
                name = names if isinstance(names, str) else names[0]
                found[task, model_type] = partial(_build, model_type, name, make_inputs)
    return found


def _mapping(head):
    return getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")


def _kinds(model_class, config):
    with torch.device("meta"):
        modules = model_class(config).named_modules()
    return {(re.sub(r"\.\d+", "", name), type(module)) for name, module in modules}


def _build(model_type, class_name, make_inputs):
    model_class = getattr(hf, class_name)
    config_class = model_class.config_class
    options = special.options(model_type)
    if make_inputs is _causal and hasattr(config_class, "is_decoder"):
        options["is_decoder"] = True
    config = shrunk(config_class, layers=2, **options)
    # A second layer doubles the cost, so it stays only if it is of another kind.
    with suppress(Exception):
        shallower = shrunk(config_class, layers=1, **options)
        if _kinds(model_class, shallower) == _kinds(model_class, config):
            config = shallower
    model = model_class(config)
    inputs, labels = special.arguments(model_type, config, *make_inputs(config))
    accepted = inspect.signature(model.forward).parameters
    if "attention_mask" not in accepted:
        mask = inputs.pop("attention_mask", None)
        inputs |= {"padding_mask": mask} if "padding_mask" in accepted else {}
    return Case(model, inputs, labels if labels.keys() <= accepted.keys() else {})
