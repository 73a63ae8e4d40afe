"""Makes a small config from a class's defaults, by the names that `transformers` gives to sizes."""

import dataclasses
import re

WIDTH, HEAD, VOCABULARY = 32, 16, 64

# The first pattern that matches a field's whole name gives its value. A default of None stays,
# since the config then derives the value, or the model goes without that part.
_SIZES = {
    r"(\w+_)?vocab_size(_\w+)?": VOCABULARY,
    r"hidden_size|d_model|n_embd|dim|emb_dim|(input_|output_)?embedding_(size|dim)": WIDTH,
    r"embed_dim|word_embed_proj_dim|(pooler|output|attention|true)_hidden_size": WIDTH,
    r"\w*(intermediate|ffn|ffn_hidden|feed_forward)_(size|dim)\w*|d_ff|dff|dim_ff|[dn]_inner": 24,
    r"hidden_dim|lru_width|entity_emb_size|intra_bottleneck_size": WIDTH,
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD // 2,
    r"\w*head_(dim|size)|d_kv|d_head|dim_head|kv_channels|mamba_d_head": HEAD,
    r"\w*_rank": 8,
    r"\w*heads|n_head|num_query_groups": 2,
    r"\w*(experts_per_tok(en)?|top_?k(_experts)?|num_selected_experts)": 2,
    r"\w*shared_experts|n_groups?|topk_group|\w*n_groups|num_expert_groups?": 1,
    r"\w*experts|zero_expert_num": 4,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"num_nextn_predict_layers|num_mtp_layers|num_kv_shared_layers": 0,
    r"max_position_embeddings|n_positions|max_seq_len|context_length": 64,
    r"\w*sliding_window(_size)?|\w*window_size|attention_window|local_attention": 4,
    r"\w*chunk_size|\w*state_size|\w*d_state|expert_capacity": 4,
    r"hidden_size_per_layer_input": 8,
}
_DEPTH = re.compile(r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers")
_TOKENS = {"pad": 0, "bos": 1, "eos": 2, "decoder_start": 1}


def shrunk(config_class, **overrides):
    """A config with small sizes, and with a layer of each kind that the defaults have."""
    return config_class(**small_options(config_class) | overrides)


def small_options(config_class):
    default = config_class()
    # Some defaults are derived, so only the class says which are None.
    declared = {x.name: x.default for x in dataclasses.fields(config_class) if x.init}
    options = {}
    for name in declared:
        value = getattr(default, name, None)
        if name.endswith(("_token_id", "_token_index")) and value is not None:
            options[name] = _TOKENS.get(name.rpartition("_token")[0], VOCABULARY - 1)
        elif type(value) is int and value > 0 and (size := _size_of(name)) is not None:
            if declared[name] is not None or "head" in name:
                options[name] = size
        elif name in config_class.sub_configs and dataclasses.is_dataclass(value):
            options[name] = shrunk(type(value))
    return options | _shallow(default, declared)


def _size_of(name):
    return next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)


def _shallow(default, declared):
    """Keeps the first layer of each kind, and two layers at least, in every list by layer."""
    values = {name: getattr(default, name, None) for name in declared}
    depths = {k: v for k, v in values.items() if _DEPTH.fullmatch(k) and type(v) is int}
    if len(depths) != 1:
        return dict.fromkeys(depths, 1)
    ((name, depth),) = depths.items()
    by_layer = {k: v for k, v in values.items() if isinstance(v, list | tuple) and len(v) == depth}
    by_layer = {k: v for k, v in by_layer.items() if not k.startswith("conv_")}
    firsts = {x.index(kind) for x in by_layer.values() for kind in x}
    kept = sorted(firsts if len(firsts) > 1 else range(min(depth, 2)))[:4]
    return {name: len(kept)} | {k: [v[i] for i in kept] for k, v in by_layer.items()}
