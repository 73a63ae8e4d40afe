"""Inputs for models that hear or speak. The last recording or text of a batch is padded."""

import torch

from tests.census.case import Case
from tests.census.parts.inputs import (
    BATCH,
    accepted,
    next_tokens,
    padding_mask,
    target_text,
    text,
    text_around,
    tokens,
)
from tests.census.parts.shrinking import WIDTH

SAMPLES, FRAMES, BINS = 4000, 32, 16
_BINS_FIRST = ("whisper", "voxtral")


def _waveform():
    return {
        "input_values": torch.randn(BATCH, SAMPLES),
        "attention_mask": padding_mask(SAMPLES, 700),
    }


def _recordings(model):
    model_type = model.config.model_type
    if model_type == "audio-spectrogram-transformer":
        return {"input_values": torch.randn(BATCH, FRAMES, BINS)}
    if model_type == "qwen3_asr":  # It takes whole windows of 100 frames.
        return {
            "input_features": torch.randn(BATCH, BINS, 200),
            "attention_mask": padding_mask(200, 130),
        }
    if accepted(model.forward, {"input_values": None}):
        return _waveform()
    bins = WIDTH if model_type.startswith(("seamless", "wav2vec2", "granite", "pop2")) else BINS
    features = torch.randn(BATCH, FRAMES, bins)
    return {
        "input_features": features.mT.contiguous() if model_type in _BINS_FIRST else features,
        "attention_mask": padding_mask(FRAMES, 12),
    }


def classification(model):
    return Case(
        model, accepted(model.forward, _recordings(model)), {"labels": torch.tensor([0, 1])}
    )


def transcription(model):
    config = model.config
    if config.model_type in _TRANSCRIBERS:
        return _TRANSCRIBERS[config.model_type](model)
    audio = _recordings(model)
    if not config.is_encoder_decoder:
        return _with_placeholders(model, audio)
    labels = target_text()
    inputs = audio | {"decoder_input_ids": labels["labels"].clamp(min=0)}
    return Case(model, accepted(model.forward, inputs), labels)


def _with_placeholders(model, audio):
    """The text has one for each frame that the model's own encoder makes of the recordings."""
    mask = audio.pop("attention_mask")
    audio = accepted(model.forward, audio | {"input_features_mask": mask, "padding_mask": mask})
    if model.config.model_type.startswith("granite"):  # Its mask is of the encoder's output.
        del audio["input_features_mask"]
    if model.config.model_type.startswith(("vibevoice", "omniasr")):
        audio["input_values"] = audio["input_values"][:, None]
    owner = next(x for x in (model.base_model, model) if hasattr(x, "get_audio_features"))
    with torch.no_grad():
        features = owner.get_audio_features(**accepted(owner.get_audio_features, audio))
    count = features.pooler_output[..., 0].numel()
    inputs = text_around(model.config.audio_token_id, [count - count // 3, count // 3])
    return Case(model, inputs | audio, next_tokens(inputs))


def synthesis(model):
    return _SYNTHESISERS.get(model.config.model_type, _text_to_text)(model)


def _text_to_text(model):
    labels = target_text()
    return Case(model, text() | {"decoder_input_ids": labels["labels"].clamp(min=0)}, labels)


def _fastspeech(model):
    inputs = text()
    durations = torch.randint(1, 4, (BATCH, 8)) * inputs["attention_mask"]
    frames = torch.arange(durations.sum(1).max()) < durations.sum(1, keepdim=True)
    labels = {
        "spectrogram_labels": torch.randn(*frames.shape, BINS).where(frames[..., None], -100),
        "duration_labels": durations,
        "pitch_labels": torch.randn(BATCH, 8, 1),
        "energy_labels": torch.randn(BATCH, 8, 1),
    }
    return Case(model, inputs, labels)


def _speecht5(model):
    spectrogram = torch.randn(BATCH, 8, BINS)
    inputs = text() | {"speaker_embeddings": torch.randn(BATCH, WIDTH)}
    inputs["decoder_input_values"] = spectrogram[:, 1::2]
    return Case(model, inputs, {"labels": spectrogram.where(padding_mask(8)[..., None] == 1, -100)})


def _musicgen(model):
    books = model.config.decoder.num_codebooks
    codes = tokens(BATCH, 5, books)
    inputs = text() | {"decoder_input_ids": codes.mT.flatten(0, 1)}
    if model.config.model_type == "musicgen_melody":
        inputs["input_features"] = torch.rand(BATCH, 6, model.config.num_chroma)
    return Case(model, inputs, {"labels": codes})


def _dia(model):
    codes = tokens(BATCH, 5, model.config.decoder_config.num_channels)
    return Case(model, text() | {"decoder_input_ids": codes}, {"labels": codes.mT.flatten(0, 1)})


def _codes(model):
    """A frame is a text token, or none, and a token of each codebook."""
    streams = model.config.num_codebooks + (model.config.model_type != "csm")
    inputs = text() | {"input_ids": tokens(BATCH, 8, streams)}
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"][..., None] == 0, -100)
    return Case(model, inputs, {"labels": labels if streams == 2 else labels[..., 0]})


def _higgs(model):
    inputs = text_around(model.config.audio_token_id, [4, 2])
    codes = torch.randint(model.config.codebook_size, (BATCH, 4, model.config.num_codebooks))
    audio = {"audio_input_ids": codes, "audio_input_ids_mask": padding_mask(4).bool()}
    return Case(model, inputs | audio, next_tokens(inputs) | {"audio_labels": codes})


def _latents(model):
    size = model.config.latent_dim
    inputs = text_around(model.config.audio_latent_token_id, [5, 5])
    inputs["input_ids"][[0, 1], [1, 2]] = model.config.audio_bos_token_id
    inputs["audio_latents"] = torch.randn(BATCH, 5, size)
    labels = {"labels": inputs["audio_latents"], "labels_mask": padding_mask(5, 0)}
    return Case(model, inputs, labels | {"audio_latents": None})


def _realtime(model):
    inputs = text(4) | {"input_features": torch.randn(BATCH, BINS, FRAMES)}
    return Case(model, inputs, next_tokens(inputs))


_TRANSCRIBERS = {
    "dia": _dia,
    "kyutai_speech_to_text": _codes,
    "voxtral_realtime": _realtime,
}
_SYNTHESISERS = {
    "csm": _codes,
    "fastspeech2_conformer": _fastspeech,
    "fastspeech2_conformer_with_hifigan": _fastspeech,
    "gradium_phonon_tts": _latents,
    "higgs_audio_v2": _higgs,
    "musicgen": _musicgen,
    "musicgen_melody": _musicgen,
    "pocket_tts": _latents,
    "speecht5": _speecht5,
    "vibevoice": transcription,
    "vits": lambda model: Case(model, text()),
}
