"""What the rules for shrinking get wrong or can't know, by model type."""

from tests.census.parts.shrinking import HEAD, VOCAB, WIDTH


def _each(model_types, **fields):
    return dict.fromkeys(model_types.split(), fields)


def _merged(*tables):
    merged = {}
    for table in tables:
        for model_type, fields in table.items():
            merged[model_type] = merged.get(model_type, {}) | fields
    return merged


_STAGES = [1, 2, 3, 4]
_FOUR_LAYERS = {"num_hidden_layers": 4, "out_indices": _STAGES}
_BLOCKS = [[[3, 16, 16, 2, squeezed]] for squeezed in (False, False, True, True)]
_DB_HEAD = {"kernel_list": [3, 2, 2], "scale_factor_list": [1, 2, 4, 8]}
_INTRACLASS = {"reduce_channel": [1, 1, 0], "return_channel": [1, 1, 0]} | {
    f"{name}_{size}ratio": [kernel, [1, 1], [k // 2 for k in kernel]]
    for size, k in {"long": 7, "mid": 5, "short": 3}.items()
    for name, kernel in {
        "vertical_long_to_small_conv": [k, 1],
        "horizontal_small_to_long_conv": [1, k],
        "symmetric_conv_long": [k, k],
    }.items()
}

_VISION = _merged(
    _each("beit data2vec-vision", add_fpn=True, **_FOUR_LAYERS),
    _each("d_fine deimv2 rt_detr rt_detr_v2 deformable_detr", decoder_layers=2),
    _each("deformable_detr", backbone_config={"out_indices": [3, 4]}, num_feature_levels=3),
    _each("deformable_detr", two_stage=True, with_box_refine=True),
    _each("detr", encoder_attention_heads=8, d_model=128),
    _each("dpt", num_hidden_layers=4, backbone_out_indices=[0, 1, 2, 3]),
    _each("efficientloftr", num_attention_heads=8, num_key_value_heads=8),
    _each("efficientloftr", out_features=[16, 16, 16, WIDTH], coarse_matching_border_removal=1),
    _each("eomt eomt_dinov3 videomt", num_hidden_layers=2),
    _each("grounding-dino mm-grounding-dino", text_config={"vocab_size": 1030}, max_text_len=16),
    _each("grounding-dino mm-grounding-dino", decoder_layers=2),
    _each("lightglue", num_hidden_layers=2),
    _each("lw_detr", projector_scale_factors=[2.0, 0.5]),
    _each("lw_detr rf_detr", auxiliary_loss=False),
    _each("lw_detr_vit", num_windows=4),
    _each("mask2former oneformer", decoder_layers=3),
    _each("maskformer", decoder_config={"d_model": WIDTH}),
    _each("mobilenet_v2", depth_multiplier=0.1),
    _each("mobilevitv2", width_multiplier=0.125),
    _each("omdet-turbo", backbone_config={"model_type": "swin", "out_indices": [2, 3, 4]}),
    _each("omdet-turbo", image_size=64, encoder_in_channels=[8, 16, 32]),
    _each("omdet-turbo", encoder_hidden_dim=WIDTH),
    _each("omdet-turbo", apply_layernorm_after_vision_backbone=False),
    _each("pp_doclayout_v2", class_thresholds=[0.5, 0.5], class_order=[1, 0]),
    _each("pp_doclayout_v2", reading_order_config={"coordinate_size": 4, "shape_size": 8}),
    _each("pp_lcnet_v3", block_configs=[[[3, 16, 16, 1, False]], *_BLOCKS], conv_symmetric_num=1),
    _each("pp_lcnet_v4", block_configs=[[[3, 16, 16, 1, True]], *_BLOCKS[1:]]),
    _each("pp_lcnet_v4", stem_channels=[3, 8, 16]),
    _each(
        "pp_ocrv5_server_det pp_ocrv6_medium_det", intraclass_block_config=_INTRACLASS, **_DB_HEAD
    ),
    _each("pp_ocrv5_mobile_det pp_ocrv6_small_det", layer_list_out_channels=[16] * 4),
    _each("pp_ocrv6_medium_det pp_ocrv6_small_det", backbone_config={"out_indices": _STAGES}),
    _each("rf_detr_dinov2", num_windows=2, num_hidden_layers=2),
    _each(
        "sam2 sam2_video edgetam_video", prompt_encoder_config={"image_size": 64, "patch_size": 16}
    ),
    _each(
        "sam2_hiera_det_model",
        image_size=[64, 64],
        hidden_size=4,
        embed_dim_per_stage=[4, 8, 16, 32],
        blocks_per_stage=[1, 1, 2, 1],
        global_attention_blocks=[3],
        window_size_per_stage=[4, 4, 4, 2],
    ),
    _each("sam2_vision_model", backbone_feature_sizes=[[16, 16], [8, 8], [4, 4]]),
    _each("sam2_vision_model", backbone_channel_list=[32, 16, 8, 4]),
    _each("sam3_tracker_video", image_size=16),
    _each("sam3_vision_model", backbone_feature_sizes=[[16, 16], [8, 8], [4, 4]]),
    _each("sam3_vit_model", window_size=2),
    _each("sam_vision_model sam_hq_vision_model", window_size=3, num_pos_feats=HEAD),
    _each("sapiens2_head", upsample_out_channels=[8], upsample_kernel_sizes=[4]),
    _each("sapiens2_head", conv_out_channels=[8], conv_kernel_sizes=[1]),
    _each("segformer", num_attention_heads=[1, 2, 2, 2]),
    _each("superglue", gnn_layers_types=["self", "cross"]),
    _each("superpoint", nms_radius=2, border_removal_distance=2),
    _each("swin", embed_dim=4, num_heads=[1, 1, 2, 2], window_size=2, image_size=64),
    # A backbone from timm needs that package, and each of these models takes any other.
    _each("timm_backbone", model_type="resnet", out_indices=_STAGES),
    _each("tipsv2_vision_model", **_FOUR_LAYERS),
    _each("yolos", image_size=[64, 64], patch_size=16),
)

_SERIES = _merged(
    _each("autoformer informer time_series_transformer", prediction_length=8, context_length=12),
    _each("autoformer informer time_series_transformer", num_time_features=2),
    _each("autoformer", label_length=4, moving_average=5),
    _each("patchtst patchtsmixer", num_input_channels=2, patch_length=8, patch_stride=8),
    _each("patchtst patchtsmixer", num_targets=2),
    _each("timesfm timesfm2_5", context_length=32, patch_length=8, horizon_length=8),
    _each("timesfm2_5", output_quantile_len=8),
)

_PINPOINTS = [[16, 16], [16, 32], [32, 16]]
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
# The names by which a tokeniser of text knows the codes of a tokeniser of images.
_CHAMELEON_CODES = {f"IMGIMG{'AB'[i // 10]}{'ABCDEFGHIJ'[i % 10]}Z": 64 + i for i in range(16)}
_EMU_CODES = {f"<|visual token {i:06}|>": 64 + i for i in range(16)}

_IMAGE_TEXT = _merged(
    _each("apertus1p5", image_token_offset=64, audio_token_offset=80),
    _each("aria", projector_patch_to_query_dict={16: 4}),
    _each("blip-2 instructblip instructblipvideo", image_token_index=VOCAB - 1),
    _each("chameleon", vocabulary_map={"<image>": 63} | _CHAMELEON_CODES),
    _each("chameleon_vqgan emu3_vqgan apertus1p5_vision_tokenizer", channel_multiplier=[1, 1]),
    _each("chameleon_vqgan", resolution=16),
    _each("cohere_compass_text", rope_parameters={"full_attention": _SECTIONS}),
    _each("deepseek_ocr2_text", num_hidden_layers=2, mlp_layer_types=["dense", "sparse"]),
    _each("deepseek_ocr2_text", num_experts_per_tok=2),
    _each("diffusion_gemma", canvas_length=5),
    _each("diffusion_gemma_text", num_experts=4, top_k_experts=2, moe_intermediate_size=WIDTH),
    _each("dots3_note_text dots3_note_vision_encoder", per_layer_config={}),
    _each("emu3", vocabulary_map={"<image>": 63, "<|extra_200|>": 62} | _EMU_CODES),
    _each("gemma3 shieldgemma2 t5gemma2_encoder", mm_tokens_per_image=4),
    _each("gemma4", vision_config={"model_type": "gemma4_vision"}),
    _each("gemma4_unified", vision_config={"model_type": "gemma4_unified_vision"}),
    _each("gemma4_unified_vision", pooling_kernel_size=1),
    _each("gemma4_vision", pooling_kernel_size=2),
    _each("granite4_vision", image_grid_pinpoints=_PINPOINTS),
    _each("granite4_vision", downsample_rate="1/2", deepstack_layer_map=[[-1, 0]]),
    _each("granite4_vision", spatial_target_layers=[0] * 4),
    _each("granite4_vision", vision_config={"hidden_size": 64}),
    _each("granite_docling", vision_config={"scale_factor": 2}),
    _each("hunyuan_vl_text", head_dim=HEAD, rope_parameters=_SECTIONS | {"mrope_section": [2] * 4}),
    _each("hunyuan_vl_vision hy_v4_vl_vision", max_image_size=32, min_image_size=8),
    _each("inkling_vision", n_layers=2),
    _each("instructblipvideo", video_token_index=VOCAB - 1),
    _each("janus_vqgan", channel_multiplier=[1, 1]),
    _each("kosmos-2 kosmos-2.5", latent_query_num=4),
    _each("llama4_vision_model", intermediate_size=4 * WIDTH),
    _each("llava_next llava_next_video llava_onevision", image_grid_pinpoints=_PINPOINTS),
    _each("minicpm_ocr minicpmv4_6 minicpmv4_7 nemotron_h_omni", image_token_id=VOCAB - 1),
    _each("mllama_vision_model", max_num_tiles=2, supported_aspect_ratios=[[1, 1], [1, 2], [2, 1]]),
    _each("mllama_vision_model", vision_output_dim=2 * WIDTH),
    _each("molmo2 molmo3", adapter_config={"vision_feature_layer": [0]}),
    _each("muse_glimmer muse_spark", out_hidden_size=4 * WIDTH),
    _each("muse_spark_audio", num_hidden_layers=4),
    _each("qwen2_5_omni_thinker qwen3_omni_moe_thinker", vision_start_token_id=VOCAB - 1),
    _each("qwen4_exp_text", indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=HEAD),
    _each("qwen4_exp_text", indexer_budget=4, indexer_compress_ratio=2),
    _each("radio", max_img_size=32),
    _each("step3p5", sliding_window=4),
    _each("vipllava", vision_feature_layer=[-2, -1]),
)

_SPEECH = _merged(
    _each("audio-spectrogram-transformer", max_length=32, frequency_stride=4, time_stride=4),
    _each(
        "cohere_asr_v2", alignment_head_config={"word_timestamp_layer": 0, "word_boundary_layer": 0}
    ),
    _each("fastspeech2_conformer_hifigan", upsample_rates=[2], upsample_kernel_sizes=[4]),
    _each("fastspeech2_conformer_hifigan", model_in_dim=16),
    _each("fun_asr_nano", adaptor_config={"intermediate_size": WIDTH // 4}),
    _each("fun_asr_nano_encoder", num_stacked_frames=1),
    _each("gradium_phonon_tts", flow_head_config={"flow_type": "lsd"}),
    _each("mimi", upsample_groups=WIDTH),
    _each("mimi encodec", upsampling_ratios=[4, 2], num_filters=4),
    _each("moonshine_streaming", num_key_value_heads=2),
    _each("speech_to_text", input_feat_per_channel=16),
    _each(
        "vibevoice_acoustic_tokenizer vibevoice_acoustic_tokenizer_encoder",
        downsampling_ratios=[10, 20],
        depths=[1, 1, 1],
        num_filters=4,
    ),
    _each("vits", vocab_size=VOCAB),
    _each("vits", upsample_rates=[2], upsample_kernel_sizes=[4], spectrogram_bins=8),
    _each("vits", prior_encoder_num_flows=1, duration_predictor_num_flows=2),
    _each("vits fastspeech2_conformer_hifigan", resblock_kernel_sizes=[3]),
    _each("vits fastspeech2_conformer_hifigan", resblock_dilation_sizes=[[1, 3]]),
    _each("voxtral", audio_token_id=VOCAB - 1),
    _each("voxtral_encoder", intermediate_size=4 * WIDTH),
    _each("whisper voxtral_encoder", max_source_positions=16),
)

TABLE = _merged(_VISION, _IMAGE_TEXT, _SPEECH, _SERIES)
