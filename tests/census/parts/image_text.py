"""Inputs for models that read images and text: each image's placeholders stand in the text."""

import torch
from torch.utils import _pytree as pytree

from tests.census.case import Case
from tests.census.parts import image_formats
from tests.census.parts.inputs import BATCH, accepted, next_tokens, target_text, text, text_around

# Those that have one number of placeholders for any image.
_QUERIES = {"mllama": 1, "instructblip": 4, "instructblipvideo": 4, "pi0": 16, "pi05": 16}


def case(model):
    config = model.config
    images = image_formats.images(config)
    inputs = _text(model, images)
    _mark_ends(inputs["input_ids"], config)
    if (token := getattr(config, "image_token_id", None)) is not None:
        is_image = (inputs["input_ids"] == token).long()
        inputs |= {"mm_token_type_ids": is_image, "token_type_ids": is_image}
    labels = next_tokens(inputs)
    if config.is_encoder_decoder:
        labels = target_text()
        inputs["decoder_input_ids"] = labels["labels"].clamp(min=0)
    inputs |= images | image_formats.beside_text(config, inputs)
    labels["actions"] = torch.randn_like(images["noise"]) if "noise" in images else None
    return Case(model, accepted(model.forward, inputs), accepted(model.forward, labels))


def _text(model, images):
    config = getattr(model.config, "vlm_config", model.config)
    token = getattr(config, "image_token_id", None) or getattr(config, "video_token_id", None)
    if token is None or not images:
        return text(12)
    return text_around(token, _placeholders(model, images))


def _mark_ends(ids, config):
    is_image = ids == (getattr(config, "image_token_id", None) or -1)
    for end, step in {"start": -1, "end": 1}.items():
        for kind in ("vision", "image"):
            if token := getattr(config, f"{kind}_{end}_token_id", None):
                ids[is_image.roll(step, 1) & ~is_image] = token


def _placeholders(model, images):
    """How many each row needs for its image, which the model's own encoder tells."""
    if queries := _QUERIES.get(model.config.model_type):
        return [queries] * BATCH
    owner = next(
        x for x in (model.base_model, *model.modules()) if hasattr(x, "get_image_features")
    )
    with torch.no_grad():
        features = owner.get_image_features(**accepted(owner.get_image_features, images))
    pieces = pytree.tree_leaves(features.get("pooler_output", features[0]))
    if model.config.model_type == "granite4_vision":  # A layer's number and its features, for each.
        pieces = features.deepstack_features[0][1]
    counts = [piece.numel() // piece.shape[-1] for piece in pieces]
    if len(counts) == BATCH:
        return counts
    if (grids := images.get("image_grid_thw")) is not None:
        return (grids.prod(1) * sum(counts) // grids.prod(1).sum()).tolist()
    return [sum(counts) // BATCH] * BATCH
