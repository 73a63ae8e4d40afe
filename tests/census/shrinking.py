"""Makes a small config from a class's defaults, by the names that `transformers` gives to sizes."""

import dataclasses
import re

WIDTH, HEAD, VOCABULARY = 32, 16, 64

# The first pattern that matches a field's whole name gives its value.
_SIZES = {
    r"(\w+_)?vocab_size(_\w+)?|\w*group_vocab|num_hash_buckets": VOCABULARY,
    r"hidden_size(_global)?|d_model|n_embd|dim|emb_dim|(\w+put_)?embedding_(size|dim)": WIDTH,
    r"\w*embed_dim|word_embed_proj_dim|(pooler|output|attention|true|router)_hidden_size": WIDTH,
    r"\w*(intermediate|ffn|ffn_hidden|feed_forward)_(size|dim)\w*|d_ff|dff|dim_ff|[dn]_inner": 24,
    r"hidden_dim|entity_emb_size|intra_bottleneck_size|d_latents|projection_dim": WIDTH,
    r"image_size": 32,
    r"mamba_d_ssm": 2 * WIDTH,
    r"mamba_n_heads": 2 * WIDTH // HEAD,
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD // 2,
    r"\w*head_(dim|size)|d_kv|d_head|dim_head|kv_channels|mamba_d_head": HEAD,
    r"\w*_(low)?rank|hidden_size_per_layer_input|num_latents|prompt_length|num_mel_bins": 8,
    # An indexer's score is a sum of ReLUs, one for each head. With few heads, tokens tie at zero.
    r"index(er)?_n_heads": 24,
    r"indexer_kv_heads|\w*shared_experts|n_groups?|topk_group|\w*n_groups|num_expert_groups?": 1,
    r"\w*heads|n_head|num_query_groups|o_groups": 2,
    r"index_topk|indexer_budget": 8,
    r"\w*(experts_per_tok(en)?|top_?k(_experts|_blocks)?|num_selected_experts)|moe_k": 2,
    r"\w*experts|zero_expert_num": 4,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index|num_random_blocks": 1,
    r"\w*coder_sparse_step|num_sparse_\w*coder_layers|[lxr]_layers|num_self_attends_per_block": 1,
    r"num_nextn_predict_layers|num_mtp_layers|num_kv_shared_layers": 0,
    r"max_(\w*coder_)?position_embeddings|n_positions|max_seq_len|context_length": 64,
    r"\w*sliding_window(_size)?|\w*window_(size|len)|attention_window|local_attention": 4,
    r"\w*chunk_(size|length)|\w*state_size|\w*d_state|expert_capacity|context_size": 4,
    r"(\w+_)?block_size|local_radius|num_global_tokens|local_transformer_stride": 4,
    r"num_conv_pos_embeddings|num_conv_pos_embedding_groups|num_groups|groups_width": 4,
    r"hc_mult|hc_count|hc_sinkhorn_iters|altup_num_inputs|num_hash_functions|heads_per_ngram": 2,
    r"split_ngram_parts|indexer_compress_ratio|L_cycles|num_feedforward_networks": 2,
}
# A default of None stays, since the config derives the value or the model goes without the part.
_NEEDED = re.compile(
    r"\w*vocab_size|head_dim|num_key_value_heads|\w*experts(_per_tok)?|indexer_\w+"
)
_DEPTH = re.compile(r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers")
_TOKENS = {"pad": 0, "bos": 1, "eos": 2, "decoder_start": 1}
_CONVOLUTIONS = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (4, 2)}


def shrunk(config_class, layers=1, **overrides):
    """A small config, with a layer of each kind that the defaults list, and `layers` at least."""
    # A config may reject its own default parts.
    parts = {name: x for name, x in overrides.items() if dataclasses.is_dataclass(x)}
    return config_class(**_small_options(config_class(**parts), layers) | overrides)


def _small_options(default, layers):
    config_class, values = type(default), vars(default)
    # Some defaults are derived, so only the class says which are None.
    declared = {x.name: x.default for x in dataclasses.fields(config_class) if x.init}
    values = {name: values.get(config_class.attribute_map.get(name, name)) for name in declared}
    options = {}
    for name, value in values.items():
        size = next((x for pattern, x in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if name.endswith(("_token_id", "_token_index")) and value is not None:
            options[name] = _TOKENS.get(name.rpartition("_token")[0], VOCABULARY - 1)
        elif size is not None and type(value) is int and value > 0:
            if declared[name] is not None or "head" in name:
                options[name] = size
        elif size is not None and value is None and _NEEDED.fullmatch(name):
            options[name] = size
        elif dataclasses.is_dataclass(value):
            options[name] = shrunk(type(value))
    if "conv_stride" in values:
        options |= _CONVOLUTIONS
    return options | _shallow(values, layers)


def _shallow(values, layers):
    """Keeps the first layer of each kind in every list by layer."""
    depths = {k: v for k, v in values.items() if _DEPTH.fullmatch(k) and type(v) is int}
    if len(depths) != 1:
        return dict.fromkeys(depths, 1)
    ((name, depth),) = depths.items()
    by_layer = {k: v for k, v in values.items() if isinstance(v, list | tuple) and len(v) == depth}
    by_layer = {k: v for k, v in by_layer.items() if k not in _CONVOLUTIONS}
    firsts = {x.index(kind) for x in by_layer.values() for kind in x}
    kept = sorted(firsts if len(firsts) > 1 else range(min(depth, layers)))[:4]
    return {name: len(kept)} | {k: [v[i] for i in kept] for k, v in by_layer.items()}
