"""The tasks whose models have several parts: vision, images with text, speech and time series."""

from collections.abc import Callable
from functools import partial

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

from tests.census.case import Case
from tests.census.parts import image_text, overrides, series, speech, vision
from tests.census.parts.shrinking import shrunk

MOST_WEIGHTS = 20_000_000

# Each task, with the auto mappings that list its models, and what makes a case of such a model.
TASKS = {
    "object-detection": {
        "OBJECT_DETECTION": vision.detection,
        "ZERO_SHOT_OBJECT_DETECTION": vision.zero_shot_detection,
    },
    "segmentation": {
        "SEMANTIC_SEGMENTATION": vision.semantic_segmentation,
        "INSTANCE_SEGMENTATION": vision.instance_segmentation,
        "UNIVERSAL_SEGMENTATION": vision.instance_segmentation,
        "MASK_GENERATION": vision.mask_generation,
    },
    "keypoints": {
        "KEYPOINT_DETECTION": vision.keypoint_detection,
        "KEYPOINT_MATCHING": vision.keypoint_matching,
    },
    "image-text-to-text": {"IMAGE_TEXT_TO_TEXT": image_text.case},
    "speech-to-text": {"SPEECH_SEQ_2_SEQ": speech.transcription},
    "audio-classification": {"AUDIO_CLASSIFICATION": speech.classification},
    "text-to-speech": {
        "TEXT_TO_SPECTROGRAM": speech.synthesis,
        "TEXT_TO_WAVEFORM": speech.synthesis,
    },
    "time-series": {
        "TIME_SERIES_PREDICTION": series.prediction,
        "TIME_SERIES_REGRESSION": series.regression,
    },
    "time-series-classification": {"TIME_SERIES_CLASSIFICATION": series.classification},
}


def cases() -> dict[tuple[str, str], Callable[[], Case]]:
    found = {}
    for task, mappings in TASKS.items():
        for mapping, make_case in mappings.items():
            names = getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES", {})
            for model_type, name in names.items():
                found[task, model_type] = partial(_build, model_type, name, make_case)
    # No auto mapping lists the forecasters that sample.
    for model_type, name in series.FORECASTERS.items():
        found["time-series", model_type] = partial(_build, model_type, name, series.forecast)
    return found


def _build(model_type: str, name: str, make_case: Callable[[hf.PreTrainedModel], Case]) -> Case:
    model_class = getattr(hf, name)
    if model_class.forward is torch.nn.Module.forward:
        raise NotImplementedError("it has `generate`, and no `forward`")
    config = shrunk(hf.AutoConfig.for_model(model_type), overrides.TABLE)
    with torch.device("meta"):
        weights = sum(x.numel() for x in model_class(config).parameters())
    if weights > MOST_WEIGHTS:
        raise MemoryError(f"the shrunken config still has {weights:,} weights")
    return make_case(model_class(config).eval())
