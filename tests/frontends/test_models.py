"""Unedited `transformers` models, from small random configs, against eager."""

import copy

import pytest
import torch
import transformers as hf
from torch.utils import _pytree as pytree

import refimpl
from tests.harness import first, scattered, weighted_sum

WIDTH, VOCAB, LENGTH = 16, 40, 12
LAYER = {
    "hidden_size": WIDTH,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = LAYER | {"vocab_size": VOCAB, "initializer_range": 0.2}
DECODER = TEXT | {"num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = LAYER | {"image_size": 8, "patch_size": 4}
IMAGE = VOCAB - 1


def tokens(batch=2, length=LENGTH):
    return torch.randint(3, VOCAB - 4, (batch, length))


def padded_text(*lengths):
    mask = torch.stack([first(length, of=LENGTH) for length in lengths]).long()
    return {"input_ids": tokens(len(lengths)), "attention_mask": mask}


def routed_text():
    """One token throughout reaches few experts, and random ones reach most."""
    return [
        padded_text(12, 12),
        padded_text(12, 12) | {"input_ids": torch.full((2, LENGTH), 7)},
        padded_text(5, 9),
    ]


def parts(value):
    """`value`, with each object, such as a cache, taken apart into its class and attributes."""

    def open_up(leaf):
        if isinstance(leaf, torch.Tensor | type) or not hasattr(leaf, "__dict__"):
            return leaf
        return type(leaf), parts(vars(leaf))

    return pytree.tree_map(open_up, value)


def assert_same(found, expected):
    (found, found_spec), (expected, spec) = (
        pytree.tree_flatten(parts(x)) for x in (found, expected)
    )
    assert found_spec == spec
    for a, b in zip(found, expected, strict=True):
        if isinstance(b, torch.Tensor):
            torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-4)
        else:
            assert a == b


def assert_runs_like_eager(model, calls, compilations=1, backward=False):
    fast = refimpl.compile(copy.deepcopy(model))
    for call in calls:
        with torch.set_grad_enabled(backward):
            found, expected = fast(**call), model(**call)
        assert_same(found, expected)
        if backward:
            assert_same(gradients(fast, found), gradients(model, expected))
    assert fast.compilations <= compilations, fast.explain()


def gradients(model, outputs):
    return torch.autograd.grad(
        weighted_sum(outputs), list(model.parameters()), materialize_grads=True
    )


def mixtral(**options):
    config = hf.MixtralConfig(**DECODER, num_local_experts=8, **options)
    return hf.MixtralForCausalLM(config).eval(), routed_text()


def mixtral_eager_experts():
    return mixtral(experts_implementation="eager")


def with_images(*counts, per_image=4, token=IMAGE):
    call = padded_text(*[LENGTH] * len(counts))
    for row, count in zip(call["input_ids"], counts, strict=True):
        start = int(torch.randint(LENGTH - count * per_image, ()))
        row[start : start + count * per_image] = token
    return call | {"pixel_values": torch.randn(sum(counts), 3, 8, 8)}


def llava():
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(**DECODER),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    )
    calls = [with_images(1, 1), with_images(2, 0), with_images(0, 2)]
    return hf.LlavaForConditionalGeneration(config).eval(), calls


def with_global_attention(*counts):
    mask = torch.stack([scattered(count, of=LENGTH) for count in counts]).long()
    return padded_text(LENGTH, 10) | {"global_attention_mask": mask}


def longformer():
    config = hf.LongformerConfig(**TEXT, attention_window=4, max_position_embeddings=32)
    calls = [with_global_attention(*counts) for counts in [(2, 3), (1, 1), (5, 0), (0, 0)]]
    return hf.LongformerModel(config).eval(), calls, 2


def vits():
    config = hf.VitsConfig(
        **TEXT,
        ffn_dim=16,
        flow_size=8,
        spectrogram_bins=8,
        upsample_initial_channel=8,
        upsample_rates=[2],
        upsample_kernel_sizes=[4],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1, 3]],
        depth_separable_num_layers=1,
        duration_predictor_num_flows=2,
        prior_encoder_num_flows=1,
        prior_encoder_num_wavenet_layers=1,
        posterior_encoder_num_wavenet_layers=1,
        noise_scale=0.0,
        noise_scale_duration=0.0,
    )
    calls = [padded_text(12, 7), padded_text(3, 5), padded_text(1, 1), padded_text(9, 10)]
    return hf.VitsModel(config).eval(), calls, 2


def fastspeech2_conformer():
    config = hf.FastSpeech2ConformerConfig(
        hidden_size=WIDTH,
        vocab_size=VOCAB,
        num_mel_bins=8,
        encoder_layers=1,
        decoder_layers=1,
        encoder_linear_units=16,
        decoder_linear_units=16,
        speech_decoder_postnet_layers=2,
        speech_decoder_postnet_units=8,
        **{f"{name}_predictor_layers": 1 for name in ("duration", "energy", "pitch")},
        **{f"{name}_predictor_channels": 8 for name in ("duration", "energy", "pitch")},
    )
    model = hf.FastSpeech2ConformerModel(config).eval()
    calls = [padded_text(12, 7), padded_text(3, 5), padded_text(9, 10)]
    return model, calls, 2


def moe(name, **options):
    config = getattr(hf, f"{name}Config")(**DECODER | options)
    return getattr(hf, f"{name}ForCausalLM")(config).eval(), routed_text()


def qwen2_moe():
    sizes = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    return moe("Qwen2Moe", num_experts=8, num_experts_per_tok=2, **sizes)


def qwen3_moe():
    return moe("Qwen3Moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=16)


def olmoe_eager_experts():
    return moe("Olmoe", num_experts=8, num_experts_per_tok=2, experts_implementation="eager")


def mixtral_with_router_loss():
    model, calls = mixtral(output_router_logits=True)
    return model.train(), [call | {"labels": call["input_ids"]} for call in calls]


def gpt_oss():
    return moe("GptOss", num_local_experts=4, num_experts_per_tok=2, head_dim=8, sliding_window=4)


def deepseek_v3():
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    heads = {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
    ranks = {"kv_lora_rank": 8, "q_lora_rank": 8, "num_key_value_heads": 2}
    sizes = {"moe_intermediate_size": 16, "first_k_dense_replace": 0}
    return moe("DeepseekV3", **experts, **heads, **ranks, **sizes)


def granite_moe():
    return moe("GraniteMoe", num_local_experts=4)


def jetmoe():
    return moe("JetMoe", num_local_experts=4, kv_channels=8)


def phimoe():
    return moe("Phimoe", num_local_experts=4)


def text_pairs(*lengths):
    return [padded_text(*each) | {"labels": tokens(length=5)} for each in lengths]


T5 = {"vocab_size": VOCAB, "d_model": WIDTH, "d_kv": 8, "d_ff": 16, "num_heads": 2}
T5 |= {"num_layers": 1, "num_decoder_layers": 1, "decoder_start_token_id": 0}
BART = {"vocab_size": VOCAB, "d_model": WIDTH} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}


def t5():
    return hf.T5ForConditionalGeneration(hf.T5Config(**T5)).eval(), text_pairs((12, 12), (4, 9))


def switch_transformers():
    sparse = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    config = hf.SwitchTransformersConfig(**T5, **sparse, num_experts=4, expert_capacity=4)
    model = hf.SwitchTransformersForConditionalGeneration(config).eval()
    return model, text_pairs((12, 12), (4, 9), (7, 1))


def nllb_moe():
    sparse = {"encoder_sparse_step": 1, "decoder_sparse_step": 1}
    config = hf.NllbMoeConfig(**BART, **sparse, num_experts=4, expert_capacity=4)
    model = hf.NllbMoeForConditionalGeneration(config).eval()
    return model, text_pairs((12, 12), (4, 9), (7, 1))


def led():
    model = hf.LEDForConditionalGeneration(hf.LEDConfig(**BART, attention_window=4)).eval()
    calls = [with_global_attention(*counts) for counts in [(2, 3), (1, 1), (5, 0)]]
    return model, [call | {"labels": tokens(length=5)} for call in calls]


def bigbird():
    config = hf.BigBirdConfig(**TEXT, block_size=2, num_random_blocks=1, sep_token_id=2)
    calls = [
        {"input_ids": tokens(1, 20), "attention_mask": first(length, of=20)[None].long()}
        for length in (20, 11)
    ]
    return hf.BigBirdModel(config).eval(), calls


def bert_with_labels():
    calls = [padded_text(12, 7), padded_text(3, 5)]
    for call, count in zip(calls, (1, 6), strict=True):
        call["labels"] = tokens().masked_fill(~scattered(count, of=LENGTH), -100)
    return hf.BertForMaskedLM(hf.BertConfig(**TEXT)).eval(), calls


def whisper():
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1)
    sizes = {"num_mel_bins": 8, "max_source_positions": 8, "decoder_start_token_id": 1}
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**BART, **ids, **sizes)).eval()
    return model, [{"input_features": torch.randn(2, 8, 16), "labels": tokens()} for _ in range(2)]


CONVOLUTIONS = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (4, 2)}
CONVOLUTIONS |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}


def sound(*lengths):
    mask = torch.stack([first(length, of=50) for length in lengths]).long()
    return {"input_values": torch.randn(len(lengths), 50), "attention_mask": mask}


def wav2vec2_with_masking():
    calls = [
        sound(50, length) | {"mask_time_indices": scattered(count, of=24).view(2, 12)}
        for length, count in [(50, 3), (30, 0), (20, 9)]
    ]
    return hf.Wav2Vec2Model(hf.Wav2Vec2Config(**TEXT, **CONVOLUTIONS)).eval(), calls


def wav2vec2_ctc():
    calls = [
        sound(50, length) | {"labels": tokens(length=4).masked_fill(~first(count, of=4), -100)}
        for length, count in [(50, 4), (30, 1), (40, 3)]
    ]
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**TEXT, **CONVOLUTIONS)).eval(), calls


def speecht5():
    sizes = {name: size for name, size in BART.items() if name != "d_model"}
    config = hf.SpeechT5Config(**sizes, **CONVOLUTIONS, hidden_size=WIDTH)
    calls = [sound(50, length) | {"labels": tokens(length=5)} for length in (50, 30)]
    return hf.SpeechT5ForSpeechToText(config).eval(), calls


def speecht5_with_speech_labels():
    """It builds its loss as it runs, and takes it over the frames that aren't padding."""
    sizes = {name: size for name, size in BART.items() if name != "d_model"}
    sizes |= {"speech_decoder_prenet_units": 8, "speech_decoder_postnet_units": 8}
    config = hf.SpeechT5Config(
        **sizes, hidden_size=WIDTH, num_mel_bins=8, speech_decoder_prenet_dropout=0.0
    )
    calls = [padded_text(12, 7), padded_text(12, 9)]
    for call, frames in zip(calls, (4, 6), strict=True):
        call["labels"] = torch.randn(2, 8, 8)
        call["labels"][1, frames:] = -100
    return hf.SpeechT5ForTextToSpeech(config).eval(), calls


def paligemma():
    config = hf.PaliGemmaConfig(
        vision_config=hf.SiglipVisionConfig(**VISION),
        text_config=hf.GemmaConfig(**DECODER, head_dim=8),
        image_token_index=IMAGE,
        projection_dim=WIDTH,
        hidden_size=WIDTH,
    )
    suffix = {"token_type_ids": (~first(9, of=LENGTH)).long().expand(2, -1)}
    calls = [with_images(1, 1) | suffix, with_images(2, 0) | suffix]
    return hf.PaliGemmaForConditionalGeneration(config).eval(), calls


def gemma3():
    """It builds its attention mask with `vmap`."""
    config = hf.Gemma3Config(
        vision_config=VISION,
        text_config=DECODER | {"head_dim": 8, "sliding_window": 4},
        image_token_index=IMAGE,
        mm_tokens_per_image=4,
    )
    calls = [with_images(1, 1), with_images(2, 0)]
    calls = [call | {"token_type_ids": (call["input_ids"] == IMAGE).long()} for call in calls]
    return hf.Gemma3ForConditionalGeneration(config).eval(), calls


def idefics3():
    """A picture of zeros is padding, and the model drops it."""
    config = hf.Idefics3Config(
        vision_config=VISION,
        text_config=hf.LlamaConfig(**DECODER),
        image_token_id=IMAGE,
        pad_token_id=0,
    )
    calls = []
    for counts in [(2, 1), (1, 0), (2, 2)]:
        real = torch.stack([first(count, of=2) for count in counts])
        pixels = torch.randn(2, 2, 3, 8, 8) * real[..., None, None, None]
        calls.append(with_images(*counts, per_image=1) | {"pixel_values": pixels})
    return hf.Idefics3ForConditionalGeneration(config).eval(), calls


def qwen2_vl():
    """The grid says how the patches make up a picture, and so how to number the positions."""
    vision = {"depth": 1, "embed_dim": WIDTH, "hidden_size": WIDTH, "num_heads": 2}
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    config = hf.Qwen2VLConfig(
        vision_config=vision | {"patch_size": 2, "temporal_patch_size": 1},
        text_config=DECODER | {"rope_parameters": rope},
        image_token_id=IMAGE,
        video_token_id=IMAGE - 1,
        vision_start_token_id=IMAGE - 2,
    )
    calls = []
    for grid in [(1, 4, 4), (1, 2, 8), (1, 8, 2)]:
        call = with_images(1) | {"pixel_values": torch.randn(16, 12)}
        call["mm_token_type_ids"] = (call["input_ids"] == IMAGE).int()
        calls.append(call | {"image_grid_thw": torch.tensor([grid])})
    return hf.Qwen2VLForConditionalGeneration(config).eval(), calls, 3


def llava_next():
    """A picture's size says how much of its tiles is padding."""
    config = hf.LlavaNextConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(**DECODER),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
        image_grid_pinpoints=[[8, 8]],
    )
    calls = [
        with_images(1, per_image=10)
        | {"pixel_values": torch.randn(1, 2, 3, 8, 8), "image_sizes": torch.tensor([size])}
        for size in [(8, 8), (16, 16)]
    ]
    return hf.LlavaNextForConditionalGeneration(config).eval(), calls, 2


@pytest.mark.parametrize(
    "build", [mixtral, mixtral_eager_experts, llava, longformer, vits, fastspeech2_conformer]
)
def test_model_matches_eager(build):
    assert_runs_like_eager(*build())


@pytest.mark.sweep
@pytest.mark.parametrize("build", [mixtral, llava, t5])
def test_generate_compiles_for_the_prompt_and_once_more(build):
    model, (call, *_) = build()
    call.pop("labels", None)
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "cache_implementation": "static"}
    expected = model.generate(**call, **options)
    model.forward = refimpl.compile(model.forward)
    for _ in range(2):
        assert_same(model.generate(**call, **options), expected)
    assert model.forward.compilations == 2


@pytest.mark.sweep
def test_too_many_image_tokens_fail_at_the_models_own_check():
    model, (call, *_) = llava()
    call["input_ids"][0] = IMAGE
    with torch.no_grad(), pytest.raises(refimpl.CheckError, match=r"modeling_llava\.py:\d+"):
        refimpl.compile(model)(**call)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "build",
    [
        *(qwen2_moe, qwen3_moe, gpt_oss, deepseek_v3, granite_moe, jetmoe, phimoe),
        *(switch_transformers, nllb_moe, t5, led, bigbird),
        *(whisper, wav2vec2_with_masking, wav2vec2_ctc, speecht5, speecht5_with_speech_labels),
        *(paligemma, gemma3, idefics3, qwen2_vl, llava_next),
    ],
)
def test_other_model_matches_eager(build):
    assert_runs_like_eager(*build())


@pytest.mark.sweep
@pytest.mark.parametrize(
    "build", [mixtral_with_router_loss, olmoe_eager_experts, llava, bert_with_labels]
)
def test_gradients_match_eager(build):
    assert_runs_like_eager(*build(), backward=True)
