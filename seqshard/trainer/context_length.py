"""The context length that a config with rotary positions (RoPE) states, and how to make it a longer one."""

from typing import Any

from transformers import PreTrainedConfig

Settings = dict[str, Any]
# Gemma 3's and DeepSeek-V4's names for the RoPE of the layers that see only a window, however long the document is.
_WINDOWED = ("sliding_attention", "main")
# Gemma 4's own type divides its frequencies by the factor, as linear does.
_SAME_AS = {"proportional": "linear"}


def long_range_ropes(rope_parameters: Settings | None) -> dict[str, Settings]:
    """The parameters of each kind of layer that sees the whole context, by their path in the text config."""
    if not rope_parameters:
        return {}
    if "rope_type" in rope_parameters:
        return {"rope_parameters": rope_parameters}
    return {
        f"rope_parameters.{kind}": rope
        for kind, rope in rope_parameters.items()
        if isinstance(rope, dict) and kind not in _WINDOWED
    }


def _ropes(text: PreTrainedConfig) -> dict[str, Settings]:
    return long_range_ropes(getattr(text, "rope_parameters", None))


def context_length(config: PreTrainedConfig) -> int | None:
    """A dynamic config keeps its original `max_position_embeddings`, and so do the YaRN ones that Qwen advises."""
    text = config.get_text_config()
    if (stated := getattr(text, "max_position_embeddings", None)) is None:
        return None
    originals = [(rope, _original_length(rope, stated)) for rope in _ropes(text).values()]
    return max([stated, *(round(length * (rope.get("factor") or 1)) for rope, length in originals if length)])


def _original_length(rope: Settings, stated: int) -> int | None:
    """The length that the factor multiplies, if the config has it."""
    return {"yarn": rope.get("original_max_position_embeddings"), "dynamic": stated}.get(rope["rope_type"])


def scalings(config: PreTrainedConfig) -> set[str]:
    """The types by which the config already scales its positions."""
    kinds = {rope["rope_type"] for rope in _ropes(config.get_text_config()).values()}
    return {_SAME_AS.get(kind, kind) for kind in kinds - {"default"}}


def has_rope(config: PreTrainedConfig) -> bool:
    return bool(_ropes(config.get_text_config()))


def scaled(config: PreTrainedConfig, kind: str, length: int) -> Settings:
    """The text config's values, by their paths, that stretch its context to `length` tokens.

    A config that is already scaled, which must be by the same `kind`, gets a larger factor.
    """
    text = config.get_text_config()
    stated = text.max_position_embeddings
    # Dynamic scaling sets in beyond max_position_embeddings, so raising that would turn it off.
    changes: Settings = {} if kind == "dynamic" else {"max_position_embeddings": length}
    for path, rope in _ropes(text).items():
        own: Settings = {}
        if is_new := rope["rope_type"] == "default":
            own = {name: kind for name in ("rope_type", "type") if name in rope}
        if kind == "yarn":
            original = stated if is_new else rope["original_max_position_embeddings"]
            own |= {"factor": length / original, "original_max_position_embeddings": original}
        else:
            own["factor"] = length / stated * (1 if is_new or kind == "dynamic" else rope.get("factor", 1))
        changes |= {f"{path}.{name}": value for name, value in own.items()}
    return changes


def raise_limit(config: PreTrainedConfig, length: int) -> None:
    """In place, and with no change to what the model computes. Not for dynamic scaling, which reads the limit."""
    text = config.get_text_config()
    for rope in _ropes(text).values():
        if rope["rope_type"] in ("yarn", "longrope") and rope.get("factor") is None:  # it would follow the limit
            rope["factor"] = text.max_position_embeddings / rope["original_max_position_embeddings"]
    text.max_position_embeddings = length
