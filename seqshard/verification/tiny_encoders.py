"""Small images for a tiny model, and the settings that must follow the widths of its narrowed encoders."""

from collections.abc import Sequence
from typing import Any

from seqshard.patches.vision.encoder import VisionEncoder
from seqshard.patches.vision.generic import TileEncoder

Settings = dict[str, Any]

_PATCH = 2
_SIDE = 12
"""A tile's, in patches. A projector may pool them by 2, 3 or 4."""
_UNPOOLED_SIDE = 4
_TOKENS = 9
"""Of an image, where the config states them. That is more than a tiny model's window."""
_CEILINGS = {
    **{"mm_tokens_per_image": _TOKENS, "resampler_n_latents": _TOKENS, "resampler_head_dim": 8, "output_channels": 8},
    "pooling_kernel_size": 2,
    **dict.fromkeys(("projector_hidden_size", "mm_embed_dim", "output_proj_dims"), 32),
    **dict.fromkeys(("num_embeddings", "latent_channels", "image_token_embed_dim"), 32),
    **dict.fromkeys(("position_embedding_size", "mm_posemb_size"), 64),
}


def fit_encoders(settings: Settings, encoders: Sequence[VisionEncoder]) -> None:
    """Changes the full model's narrowed `settings` in place."""
    if not encoders or not (vision := settings.get("vision_config")):
        return
    parts = [one for key, one in settings.items() if key.endswith("_config") and key != "text_config" and one]
    for part in (settings, *(one for one in parts if isinstance(one, dict))):
        part |= {key: min(part[key], most) for key, most in _CEILINGS.items() if part.get(key)}
    if any(isinstance(encoder, TileEncoder) for encoder in encoders):
        _shrink_tiles(settings)
    if (audio := settings.get("audio_config")) and "n_window" in audio:  # so that a sound has several windows
        audio |= {"n_window_infer": 4 * audio["n_window"]} if "n_window_infer" in audio else {"n_window": 10}
    for key in {"vision_feature_layer", "vision_feature_layers"} & settings.keys():  # of the two blocks that are left
        taken = settings[key]
        settings[key] = _within_two(taken) if isinstance(taken, int) else list(map(_within_two, taken))
    # These are the widths of several patches or tokens side by side.
    if "pixel_shuffle_ratio" in vision:  # Llama 4
        vision["intermediate_size"] = int(vision["hidden_size"] / vision["pixel_shuffle_ratio"] ** 2)
    if "out_hidden_size" in settings and "merge_size" in vision:  # Muse Glimmer
        settings["out_hidden_size"] = vision["hidden_size"] * vision["merge_size"] ** 2
    if "merged_hidden_size" in settings:  # MiniMax-M3
        settings["merged_hidden_size"] = settings["text_config"]["hidden_size"] * vision["spatial_merge_size"] ** 2


def _shrink_tiles(settings: Settings) -> None:
    side = _SIDE
    if shapes := settings.get("image_grid_pinpoints"):  # an image is several tiles, with a token for each patch
        side, before = _UNPOOLED_SIDE, settings["vision_config"]["image_size"]
        settings["image_grid_pinpoints"] = [[size // before * side * _PATCH for size in shape] for shape in shapes]
    if "projector_patch_to_query_dict" in settings:
        settings["projector_patch_to_query_dict"] = {side**2: _TOKENS}
    for part in (settings[key] for key in ("vision_config", "high_res_vision_config") if key in settings):
        for key, size in (("image_size", side * _PATCH), ("patch_size", _PATCH), ("window_size", side // 2 - 1)):
            if part.get(key):
                part[key] = size if isinstance(part[key], int) else [size, size]


def _within_two(layer: int) -> int:
    return min(max(layer, -2), 2)
