"""Inputs and losses for detection, segmentation and keypoints.

A loss that calls SciPy's matcher is computed outside the model, from its outputs.
"""

from functools import partial

import torch

from tests.census.case import Case
from tests.census.parts.inputs import BATCH, accepted, text, tokens

SIDE = 64
OBJECTS = (2, 1)


def _side(config):
    """The side that the config asks for, if that was shrunk."""
    for part in (config, *(getattr(config, x, None) for x in ("backbone_config", "vision_config"))):
        if isinstance(side := getattr(part, "image_size", None), int) and side <= SIDE:
            return side
    return SIDE


def _images(model):
    """The last image is padded on the right."""
    side = _side(model.config)
    mask = torch.ones(BATCH, side, side, dtype=torch.int64)
    mask[-1, :, side // 2 :] = 0
    return {"pixel_values": torch.randn(BATCH, 3, side, side), "pixel_mask": mask}


def _targets(side):
    return [
        {
            "class_labels": torch.randint(2, (count,)),
            "boxes": torch.rand(count, 4) / 4 + torch.tensor([0.4, 0.4, 0.1, 0.1]),
            "masks": torch.randint(2, (count, side, side)).float(),
        }
        for count in OBJECTS
    ]


def _set_loss(targets, model, outputs):
    """Calls the model's loss function as its `forward` would, without the auxiliary losses."""
    names = ("enc_topk_logits", "enc_topk_bboxes", "pred_masks")
    offered = {name: outputs.get(name) for name in names} | {
        "logits": outputs.logits,
        "pred_boxes": outputs.pred_boxes,
        "labels": targets,
        "device": outputs.logits.device,
        "config": model.config,
        "outputs_class": outputs.get("intermediate_logits"),
        "outputs_coord": outputs.get("intermediate_reference_points"),
        "predicted_corners": outputs.get("intermediate_predicted_corners"),
        "initial_reference_points": outputs.get("initial_reference_points"),
        "enc_outputs_class": outputs.get("enc_outputs_class"),
        "enc_outputs_coord": outputs.get("enc_outputs_coord_logits"),
    }
    return model.loss_function(**accepted(model.loss_function, offered))[0]


def _mask_loss(targets, model, outputs):
    offered = {
        "masks_queries_logits": outputs.masks_queries_logits,
        "class_queries_logits": outputs.class_queries_logits,
        "mask_labels": [target["masks"] for target in targets],
        "class_labels": [target["class_labels"] for target in targets],
        "calculate_contrastive_loss": False,
    }
    absent = ("auxiliary_logits", "auxiliary_predictions", "contrastive_queries_logits")
    offered |= dict.fromkeys((*absent, "text_queries"))
    return model.get_loss(model.get_loss_dict(**accepted(model.get_loss_dict, offered)))


def detection(model):
    inputs = accepted(model.forward, _images(model))
    if model.config.model_type.startswith("pp_"):  # These have no loss.
        return Case(model, inputs)
    return Case(model, inputs, loss=partial(_set_loss, _targets(_side(model.config))))


def zero_shot_detection(model):
    prompt = text()
    if "grounding" in model.config.model_type:
        # BERT's [CLS], full stop and [SEP], at which the model cuts the prompt into phrases.
        prompt["input_ids"][0, [0, 3, 6, 7]] = torch.tensor([101, 1012, 1012, 102])
        prompt["input_ids"][1, [0, 2, 4, 5]] = torch.tensor([101, 1012, 1012, 102])
        prompt["input_ids"] *= prompt["attention_mask"]
    classes = {name: torch.cat([x, x[:1]]) for name, x in text().items()}
    offered = _images(model) | prompt | {"classes_structure": torch.tensor([2, 1])}
    offered |= {f"classes_{name}": x for name, x in classes.items()}
    offered |= {f"tasks_{name}": x for name, x in prompt.items()}
    inputs = accepted(model.forward, offered)
    if "grounding" in model.config.model_type:
        return Case(model, inputs, loss=partial(_grounding_loss, _targets(SIDE), prompt))
    return Case(model, inputs)


def _grounding_loss(targets, prompt, model, outputs):
    from transformers.models.grounding_dino import modeling_grounding_dino as library

    logits = outputs.logits
    return model.loss_function(
        logits,
        targets,
        logits.device,
        outputs.pred_boxes,
        model.config,
        library.build_label_maps(logits, prompt["input_ids"]),
        library.build_text_mask(logits, prompt["attention_mask"]),
        encoder_logits=outputs.encoder_logits,
        encoder_pred_boxes=outputs.encoder_pred_boxes,
    )[0]


def semantic_segmentation(model):
    side = _side(model.config)
    labels = torch.randint(2, (BATCH, side, side))
    labels[-1, :, side // 2 :] = 255
    return Case(model, accepted(model.forward, _images(model)), {"labels": labels})


def instance_segmentation(model):
    offered = _images(model)
    offered["pixel_values_videos"] = offered["pixel_values"][None]
    offered["task_inputs"] = tokens(BATCH, getattr(model.config, "task_seq_len", 1))
    inputs = accepted(model.forward, offered)
    # The first has no loss, and the second doesn't return all that its loss takes.
    if model.config.model_type in ("videomt", "rf_detr"):
        return Case(model, inputs)
    loss = _mask_loss if hasattr(model, "get_loss_dict") else _set_loss
    return Case(model, inputs, loss=partial(loss, _targets(_side(model.config))))


def mask_generation(model):
    """Two objects in each image, each with a box and with points, of which one is padding."""
    side = model.config.prompt_encoder_config.image_size
    inputs = {
        "pixel_values": torch.randn(BATCH, 3, side, side),
        "input_points": torch.rand(BATCH, 2, 3, 2) * side,
        "input_labels": torch.tensor([[1, 0, 1], [1, -1, -10]]).repeat(BATCH, 1, 1),
        "input_boxes": torch.rand(BATCH, 2, 4).sort().values * side,
    }
    return Case(model, inputs)


def keypoint_detection(model):
    return Case(model, {"pixel_values": torch.rand(BATCH, 3, 32, 48)})


def keypoint_matching(model):
    """The second image of a pair is the first, moved and a little changed."""
    # Each pixel could be a keypoint, and attention between them takes the square of that.
    side = 24 if hasattr(model, "keypoint_detector") else SIDE
    first = torch.rand(BATCH, 3, side, side)
    second = first.roll(8, -1) + torch.rand_like(first) / 20
    return Case(model, {"pixel_values": torch.stack([first, second], 1)})
