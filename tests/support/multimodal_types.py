"""For each model type that takes media: a tiny config, and its real processor's classes, scaled down."""

from dataclasses import dataclass, field, replace

from tests.support.vision import PATCH, TOKEN

HIDDEN = 48
TILE = 4 * PATCH
"""The side of a tile that is pooled to 2 × 2 tokens."""
SMALL_TILE = 3 * PATCH
"""The side of a tile that keeps a token for each patch."""
SAMPLING_RATE = 16_000


@dataclass(frozen=True)
class Spec:
    parts: dict
    """What the published chat template writes for an "image", "video" or "audio" part."""
    ids: dict
    """The config's fields that hold the id of a special token, and those tokens."""
    text: dict
    vision: dict
    processor: tuple
    """Its class's name and its arguments, as for the next three."""
    image_processor: tuple
    video_processor: tuple | None = None
    feature_extractor: tuple | None = None
    config: dict = field(default_factory=dict)
    named_tokens: dict = field(default_factory=dict)
    """Special tokens that are attributes of the tokenizer."""
    other_tokens: tuple = ()
    beyond_vocabulary: str | None = None
    video_call: dict = field(default_factory=dict)
    """Arguments that a call with videos needs, such as a size where the processor would override the saved one."""


def _square(side):
    return {"height": side, "width": side}


def _text(model_type, **settings):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 40, "num_hidden_layers": 2, "head_dim": 12}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    ids = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 2}
    return {"model_type": model_type, **sizes, **heads, **ids, **settings}


def _encoder(model_type, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return {"model_type": model_type, **sizes, "patch_size": PATCH, **settings}


def _grid_encoder(model_type, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2, "out_hidden_size": HIDDEN}
    return {"model_type": model_type, **sizes, "patch_size": PATCH, **settings}


def _siglip(side):
    return _encoder("siglip_vision_model", image_size=side, vision_use_head=False)


# Smaller than an image's tokens, which in Gemma see each other all the same.
_WINDOW = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
# A low base makes a wrong position show on each of the three axes.
_THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [2, 2, 2]}}
_LATENT_EXPERTS = {
    **{"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 12, "head_dim": 8, "v_head_dim": 10},
    **{"qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "first_k_dense_replace": 1, "moe_intermediate_size": 16},
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
}
_CLIP = _encoder("clip_vision_model", image_size=SMALL_TILE, num_hidden_layers=3)
_CLIP_CROP = {"size": {"shortest_edge": SMALL_TILE}, "crop_size": _square(SMALL_TILE)}
_CLIP_TOKENS = {"patch_size": PATCH, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
_PINPOINTS = {
    "image_grid_pinpoints": [
        [SMALL_TILE * rows, SMALL_TILE * columns] for rows, columns in ((1, 2), (2, 1), (2, 2), (3, 1))
    ]
}
_TILES = {"size": _square(TILE), "crop_to_patches": True, "max_patches": 4}
_SPLIT = {"size": {"longest_edge": 2 * TILE}, "max_image_size": {"longest_edge": TILE}}
_ANY_GRID = {"patch_size": PATCH, "size": {"shortest_edge": TOKEN**2, "longest_edge": 4096 * TOKEN**2}}
_ROWS_AND_COLUMNS = [(row, column) for row in range(1, 5) for column in range(1, 5)]

_GEMMA3 = Spec(
    parts={"image": "<start_of_image>"},
    ids={
        "boi_token_index": "<start_of_image>",
        "eoi_token_index": "<end_of_image>",
        "image_token_index": "<image_soft_token>",
    },
    named_tokens={"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
    text=_text("gemma3_text", **_WINDOW, query_pre_attn_scalar=5),
    vision=_siglip(6 * PATCH),
    config={"mm_tokens_per_image": 9},
    processor=("Gemma3Processor", {"image_seq_length": 9}),
    image_processor=("Gemma3ImageProcessor", {"size": _square(6 * PATCH)}),
)
PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": TOKEN,
    "pan_and_scan_max_num_crops": 3,
    "pan_and_scan_min_ratio_to_activate": 1.5,
}
"""Arguments of a call of Gemma 3's processor, whose own defaults override those that were saved."""

# Its processors take no fewer than 70 tokens for an image or a frame.
_GEMMA4_PATCHES = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}
_GEMMA4 = Spec(
    parts={"image": "<|image|>", "video": "<|video|>"},
    ids={
        **{"boi_token_id": "<|image>", "eoi_token_id": "<image|>", "image_token_id": "<|image|>"},
        **{"boa_token_id": "<|audio>", "eoa_token_index": "<audio|>", "audio_token_id": "<|audio|>"},
        "video_token_id": "<|video|>",
    },
    named_tokens={
        **{"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"},
        **{"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
    },
    text=_text(
        "gemma4_text",
        **_WINDOW,
        global_head_dim=16,
        hidden_size_per_layer_input=16,  # with far fewer, the stock model's own rounding error is beyond the limit
        use_bidirectional_attention="vision",
        final_logit_softcapping=3.0,
    ),
    vision=_encoder(
        "gemma4_vision",
        patch_size=2,
        pooling_kernel_size=2,
        num_key_value_heads=2,
        head_dim=8,
        position_embedding_size=160,
    ),
    processor=("Gemma4Processor", {"image_seq_length": 70}),
    image_processor=("Gemma4ImageProcessor", _GEMMA4_PATCHES),
    video_processor=("Gemma4VideoProcessor", {**_GEMMA4_PATCHES, "num_frames": 2}),
    feature_extractor=("Gemma4AudioFeatureExtractor", {}),
)
_LLAVA = Spec(
    parts={"image": "<image>\n"},
    ids={"image_token_index": "<image>"},
    text=_text("llama"),
    vision=_CLIP,
    config={"image_seq_length": 9},
    processor=("LlavaProcessor", _CLIP_TOKENS),
    image_processor=("CLIPImageProcessor", _CLIP_CROP),
)
_LLAVA_NEXT = replace(
    _LLAVA,
    text=_text("mistral", sliding_window=None),
    config=_PINPOINTS,
    processor=("LlavaNextProcessor", _CLIP_TOKENS),
    image_processor=("LlavaNextImageProcessor", _CLIP_CROP | _PINPOINTS),
)
_LLAVA_ONEVISION = Spec(
    parts={"image": "<image>", "video": "<video>"},
    ids={"image_token_index": "<image>", "video_token_index": "<video>"},
    text=_text("qwen2"),
    vision=_siglip(SMALL_TILE),
    config={**_PINPOINTS, "vision_aspect_ratio": "anyres_max_2"},
    processor=(
        "LlavaOnevisionProcessor",
        {"num_image_tokens": 9, "vision_feature_select_strategy": "full", "vision_aspect_ratio": "anyres_max_2"},
    ),
    image_processor=("LlavaOnevisionImageProcessor", {"size": _square(SMALL_TILE), **_PINPOINTS}),
    video_processor=("LlavaOnevisionVideoProcessor", {"size": _square(SMALL_TILE)}),
)
_INTERNVL = Spec(
    parts={"image": "<IMG_CONTEXT>\n", "video": "<video>\n"},
    ids={"image_token_id": "<IMG_CONTEXT>"},
    named_tokens={
        **{"start_image_token": "<img>", "end_image_token": "</img>"},
        **{"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"},
    },
    text=_text("qwen2"),
    vision=_encoder("internvl_vision", image_size=[TILE, TILE], patch_size=[PATCH, PATCH]),
    config={"image_seq_length": 4},
    processor=("InternVLProcessor", {"image_seq_length": 4}),
    image_processor=("GotOcr2ImageProcessor", _TILES),
    video_processor=("InternVLVideoProcessor", {"size": _square(TILE)}),
)
_AYA_VISION = Spec(
    parts={"image": "<image>"},
    ids={"image_token_index": "<|IMG_PATCH|>"},
    other_tokens=("<image>", "<|START_OF_IMG|>", "<|END_OF_IMG|>", "<|IMG_LINE_BREAK|>"),
    text=_text("cohere2", **_WINDOW, logit_scale=0.6),
    vision=_siglip(TILE),
    processor=("AyaVisionProcessor", {"patch_size": 2 * PATCH, "img_size": TILE}),
    image_processor=("GotOcr2ImageProcessor", _TILES),
)
_MISTRAL3 = Spec(
    parts={"image": "[IMG]"},
    ids={"image_token_index": "[IMG]"},
    other_tokens=("[IMG_BREAK]", "[IMG_END]"),
    text=_text("mistral", sliding_window=None),
    vision=_encoder("pixtral", image_size=8 * TOKEN, head_dim=8),
    processor=("PixtralProcessor", {"patch_size": PATCH, "spatial_merge_size": 2}),
    image_processor=("PixtralImageProcessor", {"size": {"longest_edge": 8 * TOKEN}, "patch_size": _square(PATCH)}),
)
_IDEFICS3 = Spec(
    parts={"image": "<image>"},
    ids={"image_token_id": "<image>"},
    other_tokens=(
        *("<fake_token_around_image>", "<end_of_utterance>", "<global-img>"),
        *(f"<row_{row}_col_{column}>" for row, column in _ROWS_AND_COLUMNS),
    ),
    text=_text("llama"),
    vision=_encoder("idefics3_vision", image_size=TILE),
    config={"pad_token_id": 2},
    processor=("Idefics3Processor", {"image_seq_len": 4}),
    image_processor=("Idefics3ImageProcessor", _SPLIT),
)
_SMOLVLM = replace(
    _IDEFICS3,
    parts={"image": "<image>", "video": "<video>"},
    vision=_encoder("smolvlm_vision", image_size=TILE),
    processor=("SmolVLMProcessor", {"image_seq_len": 4}),
    image_processor=("SmolVLMImageProcessor", _SPLIT),
    video_processor=("SmolVLMVideoProcessor", {**_SPLIT, "num_frames": 4, "fps": 1}),
)
_LFM2_VL = Spec(
    parts={"image": "<image>"},
    ids={"image_token_id": "<image>"},
    other_tokens=(
        *("<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"),
        *(f"<|img_row_{row}_col_{column}|>" for row, column in _ROWS_AND_COLUMNS),
    ),
    text=_text("lfm2", layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False),
    vision=_encoder("siglip2_vision_model", num_patches=16, vision_use_head=False),
    config={"projector_hidden_size": 24},
    processor=("Lfm2VlProcessor", {}),
    image_processor=(
        "Lfm2VlImageProcessor",
        {"encoder_patch_size": PATCH, "tile_size": TILE, "max_tiles": 4, "min_image_tokens": 2, "max_image_tokens": 6},
    ),
)
_LLAMA4 = Spec(
    parts={"image": "<|image|>"},
    ids={"boi_token_index": "<|image_start|>", "eoi_token_index": "<|image_end|>", "image_token_index": "<|patch|>"},
    other_tokens=("<|image|>", "<|tile_x_separator|>", "<|tile_y_separator|>"),
    text=_text(
        "llama4_text",
        intermediate_size_mlp=40,
        num_local_experts=4,
        interleave_moe_layer_step=2,
        no_rope_layer_interval=2,
        attention_chunk_size=7,
        floor_scale=5,
    ),
    vision=_encoder(
        "llama4_vision_model",
        image_size=TILE,
        intermediate_size=64,
        projector_input_dim=24,
        projector_output_dim=24,
        vision_output_dim=24,
    ),
    processor=("Llama4Processor", {"patch_size": PATCH}),
    image_processor=("Llama4ImageProcessor", {"size": _square(TILE), "max_patches": 4}),
)
_KIMI_K25 = Spec(
    parts={
        "image": "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>",
        "video": "<|kimi_k25_video_placeholder|>",
    },
    ids={
        **{"vision_start_token_id": "<|media_begin|>", "vision_end_token_id": "<|media_end|>"},
        **{"image_token_id": "<|media_pad|>", "video_token_id": "<|kimi_k25_video_placeholder|>"},
    },
    other_tokens=("<|media_content|>",),
    beyond_vocabulary="<|kimi_k25_video_placeholder|>",
    text=_text("deepseek_v3", **_LATENT_EXPERTS),
    vision=_encoder("kimi_k25_vision", pos_emb_height=5, pos_emb_width=5),
    config={"projection_hidden_size": 16},
    processor=("Kimi_K25Processor", {}),
    image_processor=("Kimi_K25ImageProcessor", {"patch_size": PATCH}),
    video_processor=("Kimi_K25VideoProcessor", {"patch_size": PATCH}),
)
_GLM46V = Spec(
    parts={
        "image": "<|begin_of_image|><|image|><|end_of_image|>",
        "video": "<|begin_of_video|><|video|><|end_of_video|>",
    },
    ids={
        **{"image_start_token_id": "<|begin_of_image|>", "image_end_token_id": "<|end_of_image|>"},
        **{"video_start_token_id": "<|begin_of_video|>", "video_end_token_id": "<|end_of_video|>"},
        **{"image_token_id": "<|image|>", "video_token_id": "<|video|>"},
    },
    text=_text("glm4v_text", **_THREE_AXES),
    vision=_grid_encoder("glm4v_vision", image_size=5 * PATCH),
    processor=("Glm46VProcessor", {}),
    image_processor=("Glm46VImageProcessor", _ANY_GRID),
    video_processor=("Glm46VVideoProcessor", _ANY_GRID),
)


def _omni(processor, vision_start, vision_end, audio_start, audio_end, image, video, audio, **rest):
    return Spec(
        parts={
            "image": vision_start + image + vision_end,
            "video": vision_start + video + vision_end,
            "audio": audio_start + audio + audio_end,
        },
        ids={
            **{"image_token_id": image, "video_token_id": video, "audio_token_id": audio},
            **{"vision_start_token_id": vision_start, "vision_end_token_id": vision_end},
            **{"audio_start_token_id": audio_start, "audio_end_token_id": audio_end},
        },
        named_tokens={
            **{"image_token": image, "video_token": video, "audio_token": audio},
            **{"vision_bos_token": vision_start, "vision_eos_token": vision_end},
            **{"audio_bos_token": audio_start, "audio_eos_token": audio_end},
        },
        processor=(processor, {}),
        image_processor=("Qwen2VLImageProcessor", _ANY_GRID),
        video_processor=("Qwen2VLVideoProcessor", _ANY_GRID),
        feature_extractor=("WhisperFeatureExtractor", {"feature_size": 16, "return_attention_mask": True}),
        video_call={"size": _ANY_GRID["size"]},
        **rest,
    )


_AUDIO = {
    **{"num_mel_bins": 16, "d_model": 16, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 24},
    "output_dim": HIDDEN,
}
_QWEN2_5_OMNI = _omni(
    "Qwen2_5OmniProcessor",
    *("<|vision_bos|>", "<|vision_eos|>", "<|audio_bos|>", "<|audio_eos|>", "<|IMAGE|>", "<|VIDEO|>", "<|AUDIO|>"),
    text=_text("qwen2_5_omni_text", **_THREE_AXES),
    vision=_grid_encoder("qwen2_5_omni_vision_encoder", window_size=2 * TOKEN, fullatt_block_indexes=[1]),
    config={"audio_config": {**_AUDIO, "n_window": 10}},
)
_QWEN3_OMNI = _omni(
    "Qwen3OmniMoeProcessor",
    *("<|vision_start|>", "<|vision_end|>", "<|audio_start|>", "<|audio_end|>"),
    *("<|image_pad|>", "<|video_pad|>", "<|audio_pad|>"),
    text=_text(
        "qwen3_omni_moe_text",
        **_THREE_AXES,
        num_hidden_layers=3,  # one layer after the last deepstack sum
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
    ),
    vision=_grid_encoder("qwen3_omni_moe_vision_encoder", num_position_embeddings=25, deepstack_visual_indexes=[0, 1]),
    # The processor counts tokens for windows of 100 frames.
    config={
        "position_id_per_seconds": 13,
        "audio_config": {**_AUDIO, "n_window_infer": 200, "downsample_hidden_size": 4},
    },
)

_QWEN = Spec(
    parts={kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")},
    ids={
        **{"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"},
        **{"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"},
    },
    text=_text("qwen3_vl_text", **_THREE_AXES, num_hidden_layers=3),
    vision=_grid_encoder("qwen3_vl_vision", num_position_embeddings=25, deepstack_visual_indexes=[0, 1]),
    processor=("Qwen3VLProcessor", {}),
    image_processor=("Qwen2VLImageProcessor", _ANY_GRID),
    video_processor=("Qwen3VLVideoProcessor", _ANY_GRID),
)
_QWEN_WINDOWS = {"window_size": 2 * TOKEN, "fullatt_block_indexes": [1]}
_EXAONE4_5 = replace(
    _QWEN,
    parts={kind: f"<vision><|{kind}_pad|></vision>" for kind in ("image", "video")},
    ids={"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"},
    other_tokens=("<vision>", "</vision>"),
    text=_text("exaone4", **_WINDOW),
    vision=_grid_encoder("exaone4_5_vision", **_QWEN_WINDOWS, num_key_value_heads=1),
    processor=("Exaone4_5_Processor", {}),
    video_processor=("Qwen2VLVideoProcessor", _ANY_GRID),
)
_HYPERCLOVAX = replace(
    _EXAONE4_5,
    parts={kind: f"<|{kind}_start|><|{kind}_pad|><|{kind}_end|>" for kind in ("image", "video")},
    other_tokens=("<|image_start|>", "<|image_end|>", "<|video_start|>", "<|video_end|>"),
    text=_text("hyperclovax", embedding_multiplier=1.3, logits_scaling=1.7, attention_multiplier=0.4),
    vision=_grid_encoder("qwen2_5_vl_vision", **_QWEN_WINDOWS),
    processor=("HyperCLOVAXVisionV2Processor", {}),
)
_SINGLE_FRAMES = {**_ANY_GRID, "temporal_patch_size": 1}
_LLAVA_ONEVISION1_5 = replace(
    _QWEN,
    text=_text("qwen3"),
    vision=_grid_encoder("llava_onevision1_5_vision"),
    processor=("Exaone4_5_Processor", {}),
    image_processor=("Qwen2VLImageProcessor", _SINGLE_FRAMES),
    video_processor=("Qwen2VLVideoProcessor", _SINGLE_FRAMES),
)
_LFM3_VL = replace(
    _QWEN,
    text=_text(
        "lfm3", num_hidden_layers=3, layer_types=["conv", "sliding_attention", "full_attention"], sliding_window=3
    ),
    vision=_encoder("lfm3_vl_vision", num_key_value_heads=1, layer_types=["conv", "full_attention"]),
    config={"projector_hidden_size": 24},
    processor=("Lfm3VlProcessor", {}),
)
_INDEXED = {
    **_LATENT_EXPERTS,
    **{"mlp_layer_types": ["dense", "sparse"], "index_head_dim": 8, "index_topk": 4},
    # With few heads, ReLU would leave keys tied at 0, among which the stock model chooses arbitrarily.
    "index_n_heads": 24,
}
_GLM5_TOKENS = {"patch_size": PATCH, "min_image_tokens": 1}
_GLM5_NEXT = replace(
    _GLM46V,
    text=_text(
        "glm5_next_text",
        **{**_INDEXED, "qk_rope_head_dim": 0, "head_dim": 0, "index_kpool": 2, "hc_mult": 2, "hc_sinkhorn_iters": 2},
        **{"layer_types": ["linear_attention", "indexed_attention"], "linear_head_dim": 8, "linear_num_heads": 2},
    ),
    vision=_grid_encoder("glm5_next_vision", image_size=5 * PATCH, projection_intermediate_size=24),
    processor=("Glm5NextProcessor", {}),
    image_processor=("Glm5NextImageProcessor", _GLM5_TOKENS),
    video_processor=("Glm5NextVideoProcessor", _GLM5_TOKENS),
)
_MINIMAX_M3_VL = Spec(
    parts={"image": "]<]image[>[", "video": "]<]video[>["},
    ids={"image_token_index": "]<]image[>[", "video_token_index": "]<]video[>["},
    other_tokens=("]<]start of image[>[", "]<]end of image[>["),
    text=_text(
        "minimax_m3_vl_text",
        **{"layer_types": ["full_attention", "indexed_attention"], "mlp_layer_types": ["dense", "sparse"]},
        **{"dense_intermediate_size": 16, "shared_intermediate_size": 16, "rotary_dim": 6},
        **{"num_local_experts": 4, "num_experts_per_tok": 2},
        **{"index_n_heads": 2, "index_head_dim": 8, "index_block_size": 3, "index_topk_blocks": 3},
    ),
    vision=_encoder("minimax_m3_vl_vision", hidden_size=24),
    config={"projector_hidden_size": 24},
    processor=("MiniMaxM3VLProcessor", {}),
    image_processor=("MiniMaxM3VLImageProcessor", _ANY_GRID),
    video_processor=("MiniMaxM3VLVideoProcessor", {"patch_size": PATCH, "min_pixels": TOKEN**2}),
)
_MUSE_GLIMMER = Spec(
    parts={"image": "<|patch|>", "video": "<|video|>"},
    ids={"image_token_id": "<|patch|>", "video_token_id": "<|video|>"},
    other_tokens=("<|image_start|>", "<|image_end|>", "<|vid_frame_separator|>", "<|vid_start|>", "<|vid_end|>"),
    text=_text("muse_glimmer_text", **_WINDOW, layer_rope_theta=[1e4, 0]),
    vision=_encoder(
        "muse_glimmer_vision", pos_emb_height=4, pos_emb_width=4, layer_types=["window_attention", "full_attention"]
    ),
    config={"out_hidden_size": 64, "projector_hidden_size": 24, "tie_word_embeddings": False},
    processor=("MuseGlimmerProcessor", {}),
    image_processor=("MuseGlimmerImageProcessor", {"patch_size": PATCH}),
    video_processor=("MuseGlimmerVideoProcessor", {"patch_size": PATCH}),
    video_call={"return_metadata": True},
)
_GEMMA4_UNIFIED = replace(
    _GEMMA4,
    text=_text("gemma4_unified_text", **_WINDOW, global_head_dim=16, use_bidirectional_attention="vision"),
    vision={
        "patch_size": 2,
        "pooling_kernel_size": 2,
        "mm_embed_dim": 16,
        "output_proj_dims": 16,
        "mm_posemb_size": 80,
    },
    processor=("Gemma4UnifiedProcessor", {"image_seq_length": 70}),
    image_processor=("Gemma4UnifiedImageProcessor", _GEMMA4_PATCHES),
    video_processor=("Gemma4UnifiedVideoProcessor", {**_GEMMA4_PATCHES, "num_frames": 2}),
    feature_extractor=("Gemma4UnifiedAudioFeatureExtractor", {}),
)
_LIGHTON_OCR = replace(
    _MISTRAL3,
    parts={"image": "<|image_pad|>"},
    ids={"image_token_id": "<|image_pad|>"},
    named_tokens={
        "image_token": "<|image_pad|>",
        "image_break_token": "<|vision_pad|>",
        "image_end_token": "<|vision_end|>",
    },
    other_tokens=(),
    text=_text("qwen3"),
    processor=("LightOnOcrProcessor", {"patch_size": PATCH}),
)
_LLAVA_NEXT_VIDEO = replace(
    _LLAVA_NEXT,
    parts={"image": "<image>\n", "video": "<video>\n"},
    ids={"image_token_index": "<image>", "video_token_index": "<video>"},
    # Its processor counts a quarter of a frame's patches, so their number must be even each way.
    vision={**_CLIP, "patch_size": 3},
    processor=("LlavaNextVideoProcessor", {**_CLIP_TOKENS, "patch_size": 3}),
    video_processor=("LlavaNextVideoVideoProcessor", _CLIP_CROP),
)
_QIANFAN_OCR = replace(
    _INTERNVL,
    parts={"image": "<image>\n"},
    named_tokens={"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"},
    text=_text("qwen3"),
    vision={**_INTERNVL.vision, "model_type": "qianfan_ocr_vision", "drop_path_rate": 0.0},
    processor=("QianfanOCRProcessor", {"image_seq_length": 4}),
    video_processor=None,
)
_COHERE2_VISION = replace(
    _AYA_VISION,
    parts={"image": "<|IMG_PATCH|>"},
    ids={"image_token_id": "<|IMG_PATCH|>"},
    named_tokens={
        **{"boi_token": "<|START_OF_IMG|>", "eoi_token": "<|END_OF_IMG|>"},
        **{"image_token": "<|IMG_PATCH|>", "img_line_break_token": "<|IMG_LINE_BREAK|>"},
    },
    other_tokens=(),
    config={"alignment_intermediate_size": 24},
    processor=("Cohere2VisionProcessor", {}),
    image_processor=("Cohere2VisionImageProcessor", {**_TILES, "patch_size": 2}),
)
_IDEFICS2 = Spec(
    parts={"image": "<image>"},
    ids={"image_token_id": "<image>"},
    other_tokens=("<fake_token_around_image>", "<end_of_utterance>"),
    text=_text("mistral", sliding_window=None),
    vision=_encoder("idefics2_vision", image_size=TILE),
    config={
        "perceiver_config": {
            **{"hidden_size": HIDDEN, "resampler_n_latents": 3, "resampler_depth": 1},
            **{"resampler_n_heads": 2, "num_key_value_heads": 1, "resampler_head_dim": 8},
        }
    },
    processor=("Idefics2Processor", {"image_seq_len": 3}),
    image_processor=(
        "Idefics2ImageProcessor",
        {"size": {"shortest_edge": TOKEN, "longest_edge": TILE}, "do_image_splitting": True},
    ),
)
_PADDED_SQUARE = {"size": _square(SMALL_TILE), "min_size": PATCH}
_DEEPSEEK_VL = Spec(
    parts={"image": "<image_placeholder>"},
    ids={"image_token_id": "<image_placeholder>"},
    named_tokens={"image_token": "<image_placeholder>"},
    text=_text("llama"),
    vision=_siglip(SMALL_TILE),
    processor=("DeepseekVLProcessor", {"num_image_tokens": 9}),
    image_processor=("DeepseekVLImageProcessor", _PADDED_SQUARE),
)
_SAM = {"output_channels": 4, "mlp_dim": 24, "window_size": 4}
_DEEPSEEK_VL_HYBRID = replace(
    _DEEPSEEK_VL,
    config={"high_res_vision_config": _encoder("sam_vision_model", **_SAM, image_size=24, global_attn_indexes=[0])},
    processor=("DeepseekVLHybridProcessor", {"num_image_tokens": 9}),
    image_processor=("DeepseekVLHybridImageProcessor", {**_PADDED_SQUARE, "high_res_size": _square(24)}),
)
_JANUS = replace(
    _DEEPSEEK_VL,
    named_tokens={"image_token": "<image_placeholder>", "boi_token": "<begin_of_image>", "eoi_token": "<end_of_image>"},
    vision=_encoder("janus_vision_model", image_size=SMALL_TILE, projection_dim=HIDDEN, num_image_tokens=9),
    config={
        "vq_config": {
            **{"num_embeddings": 8, "latent_channels": 4, "base_channels": 32, "channel_multiplier": [1]},
            **{"num_res_blocks": 1, "projection_dim": HIDDEN, "image_token_embed_dim": 8},
        }
    },
    processor=("JanusProcessor", {"num_image_tokens": 9}),
    image_processor=("JanusImageProcessor", _PADDED_SQUARE),
)
# Its processor always writes 256 tokens for a tile, which are 64 × 64 patches.
_GOT_OCR2 = Spec(
    parts={"image": "<img><imgpad></img>\n"},
    ids={"image_token_index": "<imgpad>"},
    other_tokens=("<img>", "</img>"),
    text=_text("qwen2"),
    vision=_encoder("got_ocr2_vision", **_SAM, image_size=64, patch_size=1, global_attn_indexes=[]),
    processor=("GotOcr2Processor", {}),
    image_processor=("GotOcr2ImageProcessor", {"size": _square(64)}),
)
# Its processor makes every image 980 pixels a side.
_ARIA = Spec(
    parts={"image": "<fim_prefix><|img|><fim_suffix>"},
    ids={"image_token_index": "<|img|>"},
    named_tokens={"image_token": "<|img|>"},
    other_tokens=("<fim_prefix>", "<fim_suffix>"),
    text=_text("aria_text", moe_num_experts=4, moe_num_shared_experts=1),
    vision=_encoder("idefics3_vision", image_size=980, patch_size=70, hidden_size=4),
    config={"projector_patch_to_query_dict": {196: 5}},
    processor=("AriaProcessor", {"size_conversion": {980: 5}}),
    image_processor=("AriaImageProcessor", {}),
)

SPECS = {
    "aria": _ARIA,
    "aya_vision": _AYA_VISION,
    "cohere2_vision": _COHERE2_VISION,
    "cosmos3_omni": _QWEN,
    "deepseek_vl": _DEEPSEEK_VL,
    "deepseek_vl_hybrid": _DEEPSEEK_VL_HYBRID,
    "exaone4_5": _EXAONE4_5,
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4_UNIFIED,
    "glm46v": _GLM46V,
    "glm5_next": _GLM5_NEXT,
    "glm_ocr": replace(_GLM46V, text=_text("glm_ocr_text", **_THREE_AXES), vision=_grid_encoder("glm_ocr_vision")),
    "glmga": replace(
        _GLM46V, image_processor=("GlmgaImageProcessor", _ANY_GRID), video_processor=("GlmgaVideoProcessor", _ANY_GRID)
    ),
    "got_ocr2": _GOT_OCR2,
    "hyperclovax_vision_v2": _HYPERCLOVAX,
    "idefics2": _IDEFICS2,
    "idefics3": _IDEFICS3,
    "internvl": _INTERNVL,
    "janus": _JANUS,
    "kimi_k25": _KIMI_K25,
    "lfm2_vl": _LFM2_VL,
    "lfm3_vl": _LFM3_VL,
    "lighton_ocr": _LIGHTON_OCR,
    "llama4": _LLAMA4,
    "llava": _LLAVA,
    "llava_next": _LLAVA_NEXT,
    "llava_next_video": _LLAVA_NEXT_VIDEO,
    "llava_onevision": _LLAVA_ONEVISION,
    "llava_onevision1_5": _LLAVA_ONEVISION1_5,
    "minimax_m3_vl": _MINIMAX_M3_VL,
    "mistral3": _MISTRAL3,
    "mistral_large4": replace(_MISTRAL3, text=_text("mistral_large4_text", **_INDEXED, kv_source_layers=[0, 1])),
    "muse_glimmer": _MUSE_GLIMMER,
    "qianfan_ocr": _QIANFAN_OCR,
    "qwen2_5_omni_thinker": _QWEN2_5_OMNI,
    "qwen3_omni_moe_thinker": _QWEN3_OMNI,
    "smolvlm": _SMOLVLM,
    "vipllava": replace(_LLAVA, config={"vision_feature_layers": [-2, 1]}),
}
