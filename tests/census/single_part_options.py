"""What the shrinking by name can't know about a single-part architecture."""

import torch
import transformers as hf

from tests.census.shrinking import HEAD, WIDTH, shrunk

_FULL, _SLIDING = "full_attention", "sliding_attention"
_EVERY_OTHER = {"attn_layer_period": 2, "attn_layer_offset": 1}
_SPARSE = {"block_size": 2, "attention_type": "block_sparse"}
_TWO_STAGES = {"depths": [1, 1], "hidden_sizes": [16, 32]}
_PYRAMID = _TWO_STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2]}
_SHIFTED = {"depths": [2, 1], "num_heads": [1, 2], "embed_dim": 16}
_LAYOUT = {"coordinate_size": 4, "shape_size": 8}
_GEMMA4 = {"global_head_dim": 2 * HEAD}
_GROUPED = {"num_key_value_heads": 1}

_OPTIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "big_bird": _SPARSE,
    "bigbird_pegasus": _SPARSE,
    "blt": {"use_cache": False},
    "bit": _TWO_STAGES,
    "bros": {"hidden_size": 64},
    "cohere_compass_text": {
        "rope_parameters": {
            _FULL: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
        }
    },
    "convnext": _TWO_STAGES | {"num_stages": 2},
    "convnextv2": _TWO_STAGES | {"num_stages": 2},
    "cvt": {"embed_dim": [8, 8, 16], "num_heads": [1, 1, 2], "depth": [1, 2, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"first_k_dense_replace": 1},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}
    },
    "donut-swin": _SHIFTED,
    "data2vec-audio": {"mask_time_prob": 0.0},
    "dory": {"num_hidden_layers": 2, "n_input_layers": 1, "n_output_layers": 0},
    "dots1": {"first_k_dense_replace": 1},
    "dots3_note_text": {"head_dim": HEAD, "per_layer_config": {}},
    "efficientnet": {
        "width_coefficient": 1.0,
        "depth_coefficient": 1.0,
        "kernel_sizes": [3, 5],
        "in_channels": [32, 16],
        "out_channels": [16, 24],
        "strides": [1, 2],
        "num_block_repeats": [1, 2],
        "expand_ratios": [1, 2],
        "hidden_dim": 1280,
    },
    "esm": {"pad_token_id": 0, "mask_token_id": 5, "token_dropout": True},
    "focalnet": _TWO_STAGES | {"embed_dim": 16},
    "funnel": {"block_sizes": [1, 1]},
    "gemma4_text": _GEMMA4 | {"enable_moe_block": True, "moe_intermediate_size": 24},
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hgnet_v2": {
        "depths": [1, 1],
        "hidden_sizes": [16, 32],
        "stem_channels": [3, 8, 8],
        "stage_in_channels": [8, 16],
        "stage_mid_channels": [8, 8],
        "stage_out_channels": [16, 32],
        "stage_num_blocks": [1, 2],
        "stage_downsample": [False, True],
        "stage_downsample_strides": [2, 2],
        "stage_light_block": [False, True],
        "stage_kernel_size": [3, 5],
        "stage_numb_of_layers": [1, 1],
    },
    "hiera": {
        "depths": [1, 1, 1],
        "num_heads": [1, 2, 2],
        "embed_dim": 8,
        "num_query_pool": 2,
        "masked_unit_size": [4, 4],
        "masked_unit_attention": [True, True, False],
        "image_size": [32, 32],
    },
    "inkling2_loop_text": {
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "loop_num_passes": 2,
    },
    "jamba": _EVERY_OTHER,
    "kolibri1_1": _GROUPED
    | {
        "num_hidden_layers": 2,
        "layer_types": [_SLIDING, "indexed_attention"],
        "kv_source_layers": [0, 1],
        "mlp_only_layers": [0],
        "index_pool_size": 8,
        "index_compression": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "layoutlmv3": _LAYOUT | {"input_size": 32},
    "levit": {
        "image_size": 128,
        "hidden_sizes": [16, 32, 32],
        "num_attention_heads": [1, 2, 2],
        "depths": [1, 0, 0],
    },
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", _FULL]},
    "lfm2_moe": {"layer_types": ["conv", _FULL]},
    "lilt": {"hidden_size": 48},
    "longcat_flash": {"head_dim": HEAD // 2, "num_layers": 1},
    "longt5": {"encoder_attention_type": "transient-global"},
    "mamba2": {"num_heads": 2 * WIDTH // HEAD},
    "mimo_v2_flash": _GROUPED | {"head_dim": 24},
    "mobilenet_v1": {"depth_multiplier": 0.05, "image_size": 128},
    "mobilenet_v2": {"depth_multiplier": 0.1, "image_size": 128},
    "mobilevit": {
        "hidden_sizes": [8, 8, 8],
        "neck_hidden_sizes": [8] * 7,
        "image_size": 128,
        "expand_ratio": 1.0,
    },
    "mobilevitv2": {"width_multiplier": 0.125, "n_attn_blocks": [1, 1, 1], "image_size": 128},
    "nystromformer": {"num_landmarks": 16, "segment_means_seq_len": 16, "conv_kernel_size": 3},
    "perceiver": {"max_position_embeddings": 16},
    "poolformer": _TWO_STAGES | {"num_encoder_blocks": 2},
    "pp_lcnet": {
        "block_configs": [[[3, 16, 16, 1 + n % 2, n == 4]] for n in range(5)],
        "class_expand": 16,
    },
    "pvt": _PYRAMID | {"num_labels": 2, "sequence_reduction_ratios": [2, 1]},
    "pvt_v2": _PYRAMID,
    "qwen4_exp_text": {"ple_layer_ids": [1], "eos_token_id": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "attn_layers": ["local", "lsh"],
        "axial_pos_shape": [4, 4],
        "axial_pos_embds_dim": [8, 24],
        "num_buckets": 4,
        "max_position_embeddings": 16,
    },
    "regnet": _TWO_STAGES,
    "resnet": _TWO_STAGES,
    "rwkv": {"num_hidden_layers": 2},
    "segformer": _PYRAMID,
    "swiftformer": {"depths": [2, 1], "embed_dims": [8, 16], "downsamples": [True, True]},
    "swin": _SHIFTED,
    "swinv2": _SHIFTED,
    "textnet": {
        "stem_out_channels": 8,
        "hidden_sizes": [8, 8, 16],
        "conv_layer_kernel_sizes": [[[3, 3]], [[1, 3], [3, 1]]],
        "conv_layer_strides": [[2], [2, 1]],
        "image_size": [32, 32],
    },
    "xlstm": {"use_cache": False, "hidden_size": 128, "num_blocks": 1, "num_hidden_layers": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def options(model_type):
    if model_type.startswith("gemma4") and model_type.endswith("assistant"):
        text = hf.CONFIG_MAPPING[model_type.replace("assistant", "text")]
        unused = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        return {"text_config": shrunk(text, **_GEMMA4, **unused), "backbone_hidden_size": WIDTH}
    return dict(_OPTIONS.get(model_type, {}))


def arguments(model_type, config, inputs, labels):
    """The task's usual arguments, or those that this architecture needs instead."""
    batch, length = shape = inputs.get("input_ids", torch.empty(2, 16)).shape
    corners = torch.randint(500, (*shape, 2))
    boxes = torch.cat([corners, corners + torch.randint(500, (*shape, 2))], -1)
    match model_type:
        case "bros":
            inputs["bbox"] = boxes / 1000
        case "layoutlm" | "lilt":
            inputs["bbox"] = boxes
        case "layoutlmv3":
            inputs |= {"bbox": boxes, "pixel_values": torch.randn(batch, 3, 32, 32)}
        case "lxmert":
            inputs["visual_feats"] = torch.randn(batch, 3, config.visual_feat_dim)
            inputs["visual_pos"] = torch.rand(batch, 3, 4)
        case "doge":
            # It keeps the top few keys by a score of the token alone, so a repeated token ties.
            distinct = torch.rand(batch, config.vocab_size - 4).argsort()[:, :length] + 4
            inputs["input_ids"] = distinct * inputs["attention_mask"]
        case "omniasr_ctc":
            inputs["input_values"] = inputs["input_values"][:, None]
        case "granite_speech5_ctc":
            inputs["input_features"] = inputs["input_features"].repeat(1, 1, 4)
        case "imagegpt":
            inputs = {"input_ids": torch.randint(config.vocab_size, shape)}
        case "siglip2":
            inputs = {
                "pixel_values": torch.randn(batch, 4, 3 * config.vision_config.patch_size**2),
                "pixel_attention_mask": torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]]),
                "spatial_shapes": torch.tensor([[2, 2], [1, 3]]),
            }
        case "musicgen" | "musicgen_melody":
            books = config.num_codebooks
            inputs["input_ids"] = inputs["input_ids"].repeat_interleave(books, 0)
            labels = {"labels": torch.randint(1, config.vocab_size, (batch, length, books))}
        case "gemma4_assistant" | "gemma4_unified_assistant":
            heads = {_FULL: 2 * HEAD, _SLIDING: HEAD}
            states = {k: tuple(torch.randn(2, batch, 2, length, v)) for k, v in heads.items()}
            inputs = {"inputs_embeds": torch.randn(batch, 1, 2 * WIDTH), "shared_kv_states": states}
            inputs["position_ids"] = torch.full((batch, 1), length)
    return inputs, labels
