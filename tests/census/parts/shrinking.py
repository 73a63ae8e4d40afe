"""Shrinks a config and each of its parts, by what the names of their fields say.

Every width becomes the same number, so parts that had to agree still do. Of the layers, one of each
kind stays. A field that the config works out from the others is left for it to work out again.
"""

import copy
import dataclasses
import re
from typing import Any

import transformers as hf

WIDTH, HEADS, VOCAB = 32, 2, 96
HEAD = WIDTH // HEADS
FIRST_SPECIAL = 48

Fields = dict[str, Any]

# The first pattern that matches a whole name gives the most that the field may be. None keeps it.
LIMITS = {
    r".*(kernel|stride|dilation|sampl\w*_rate|_ratios?|_rates|factors?|_period|theta).*": None,
    r"max_.*_dim|keypoint_decoder_dim|patch_dim|.*ignore.*|_.*|block_configs": None,
    r".*vocab_size.*": VOCAB,
    r"codebook_size|num_embeddings|num_position_embeddings": 16,
    r"qk_(nope|rope)_head_dim|rotary_dim": HEAD // 2,
    r".*(head_dim|dim_head|head_size)|d_kv|d_rel|query_pre_attn_scalar": HEAD,
    # An indexer's score is a sum of ReLUs, one for each head. With few heads, tokens tie at zero.
    r"index(er)?_n_heads": 24,
    r".*heads(_per_stage|_per_layer)?": HEADS,
    r".*experts_per_tok|moe_k|moe_topk|top_k_experts": 2,
    r"(.*_)?(num|n)_(local_|routed_)?experts": 4,
    r"n_groups?|topk_group|n_shared_experts|num_conv_pos_embedding_groups|group_detr": 2,
    r"num_feat_extract_layers|num_conv_layers|num_encoder_blocks": None,
    r"(.*_)?(layers|depth)|.*num_layers|depths|stage_num(b_of_layers|_blocks)|n_attn_blocks": 1,
    r"c2f_num_blocks|num_res_blocks|.*num_add_layers|num_blocks": 1,
    r"num_(queries|detection_tokens|query_tokens)|.*_(num|n)_latents|two_stage_num_proposals": 4,
    r"num_conv_pos_embeddings|sliding_window(_size)?|index_topk|index_kpool|.*sinkhorn_iter.*": 4,
    r"train_num_points|chunk_size|attention_chunk_size|.*state_size": 8,
    r"num_(codebooks|quantizers|code_groups)": 2,
    r"num_mel_bins|.*(lora_rank|lowrank)|num_filters": 16,
    r"(.*_)?max_.*(positions|position_embeddings)|max_position_embeddings": 256,
    r".*(hidden|intermediate|embedding|feature|proj|output|input|latent)_sizes?(_.*)?": WIDTH,
    r".*(_dims?|_channels?|_units|_width|feedforward|_channel_list|_dim_per_stage)": WIDTH,
    r"d_model|d_ff|pos_emb_height|dim|width|flow_size": WIDTH,
}
SPECIAL_TOKEN = re.compile(r".*(_id|_ids|token_index)")
DERIVED = ("_out_features", "_out_indices", "dtype", "id2label", "label2id")
DEPTHS = ("num_hidden_layers", "num_layers", "depth")
LAYER_INDICES = re.compile(
    r".*(_indexes|_indices|_idxs|_layer_ids)|(cross_attention|moe|kv_source|rope_scaling)_layers"
)


def shrunk(config: hf.PreTrainedConfig, table: dict[str, Fields]) -> hf.PreTrainedConfig:
    """A small `config`. `table` has the last word on the config or part of each model type.

    A part's field there is a dict of further fields, in which "model_type" swaps it for another.
    """
    tokens: dict[int, int] = {}

    def shrink(config: hf.PreTrainedConfig, further: Fields) -> hf.PreTrainedConfig:
        changes = table.get(config.model_type, {}) | further
        if (model_type := changes.pop("model_type", config.model_type)) != config.model_type:
            return shrink(hf.AutoConfig.for_model(model_type), changes)
        held = vars(config)
        names = [field.name for field in dataclasses.fields(config)]
        given = {name: held[name] for name in names if name in held and name not in DERIVED}
        fields = {name: _limited(name, value, tokens) for name, value in given.items()}
        fields |= _layers(config, given, changes) | _rotary(config, fields) | _image(given)
        for name in config.sub_configs:
            part, change = getattr(config, name, None), changes.pop(name, {})
            if part is None and change:
                part = hf.AutoConfig.for_model(change["model_type"])
            fields[name] = None if part is None or change is None else shrink(part, change)
        return type(config)(**fields | copy.deepcopy(changes))

    return shrink(config, {})


def _limited(name: str, value: Any, tokens: dict[int, int]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_limited(name, each, tokens) for each in value)
    if type(value) is not int:
        return value
    if SPECIAL_TOKEN.fullmatch(name):
        return value if value < 3 else tokens.setdefault(value, FIRST_SPECIAL + len(tokens))
    limit = next((most for pattern, most in LIMITS.items() if re.fullmatch(pattern, name)), None)
    return value if limit is None else min(value, limit)


def _layers(config: hf.PreTrainedConfig, given: Fields, changes: Fields) -> Fields:
    """The first layer of each kind, where a layer's kind is its entry in each list of them."""
    name = next((name for name in DEPTHS if type(given.get(name)) is int), None)
    if name is None:
        indices = getattr(config, "_out_indices", None)
        return {"out_indices": indices} if indices else {}
    depth = given[name]
    lists = {key: value for key, value in given.items() if isinstance(value, list | tuple)}
    indices = {key: value for key, value in lists.items() if LAYER_INDICES.fullmatch(key)}
    entries = {k: v for k, v in lists.items() if len(v) == depth > 4 and k not in indices}
    dense = given.get("first_k_dense_replace") or 0
    kinds: dict[tuple[object, ...], int] = {}
    for layer in range(depth):
        kind = [str(each[layer]) for each in entries.values()]
        kind += [str(layer in each) for each in indices.values()]
        kinds.setdefault((*kind, layer < dense), layer)
    kept = list(kinds.values())
    kept += kept[-1:] * (changes.get(name, 0) - len(kept))
    fields: Fields = {name: len(kept)}
    fields |= {k: [_limited(k, v[layer], {}) for layer in kept] for k, v in entries.items()}
    fields |= {k: [i for i, layer in enumerate(kept) if layer in v] for k, v in indices.items()}
    if dense:
        fields["first_k_dense_replace"] = sum(layer < dense for layer in kept)
    if getattr(config, "_out_indices", None):
        fields["out_indices"] = list(range(1, len(kept) + 1))
    return fields


def _rotary(config: hf.PreTrainedConfig, fields: Fields) -> Fields:
    """Sections for time, height and width that fill a small head. Defaults are in the models."""
    rope = fields.get("rope_parameters")
    if not config.model_type.endswith("_text") or "rope_type" not in (rope or {}):
        return {}
    half = int(fields.get("qk_rope_head_dim", HEAD * rope.get("partial_rotary_factor", 1))) // 2
    third = round(half / 3)
    return {"rope_parameters": rope | {"mrope_section": [third, third, half - 2 * third]}}


def _image(given: Fields) -> Fields:
    """Four patches of four pixels a side."""
    patch = given.get("patch_size")
    if isinstance(patch, list | tuple) and len(patch) == 2:
        return {"patch_size": [4, 4], "image_size": [16, 16]}
    if type(patch) is not int or patch <= 4:
        return {}
    sides = {name: given[name] for name in ("image_size", "pretrain_image_size") if name in given}
    return {"patch_size": 4} | {k: 16 if type(v) is int else [16, 16] for k, v in sides.items()}
