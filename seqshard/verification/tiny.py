"""A tiny model of the same architecture, from a config alone.

Widths are found by the names that transformers' configs give them, and made small. Head counts stay.
"""

import math
import re
from copy import deepcopy
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from seqshard.patches.families.base import FAMILIES, Family, VisionFamily, registered_family
from seqshard.patches.structure import auto_class_of, is_remote, layer_list, switches_of
from seqshard.recipe.architecture import on_meta_device
from seqshard.verification.tiny_encoders import fit_encoders

Settings = dict[str, Any]

_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
_NOISE = 0.15
_VOCABULARY = 320
_FREE_WIDTH = 64
_ROPE_THRESHOLD = 16
_NARROW_HEAD = 4
_LEAST_INDEXER_HEADS = 16
_HIDDEN = ("hidden_size", "n_embd", "d_model", "embed_dim", "emb_dim")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads", "attention_heads")
_ENCODER_HEADS = (*_HEADS, "encoder_attention_heads")
_HEAD_WIDTH = re.compile(r"(?<!mamba_)head_dim$|^(rotary_dim|kv_channels|d_kv|d_head|dim_head|attention_head_size)$")
_DEPTH = re.compile(r"^(depth|num_hidden_layers|encoder_layers|num_layers)$")
_WIDTH = re.compile(r"(hidden|embed|embedding|model|proj|projection|output|out|width|^adapter_in(put)?)(_size|_dim)?$")
_LAYER_INDICES = ("attn_layer_indices", "full_attn_idxs", "hybrid_layer_ids", "moe_layers")
_NOT_BY_LAYER = ("time_step_limit", "mlp_multipliers", "ssm_multipliers")
# Mamba2's heads and their width, as each model names them.
_MAMBA_HEADS = {"mamba_n_heads": "mamba_d_head", "n_mamba_heads": "mamba_headdim", "num_heads": "head_dim"}
# An indexer's budget of tokens, and the tokens in each block that it chooses.
_BLOCK_BUDGETS = {"indexer_budget": "indexer_compress_ratio", "index_topk": "index_kpool"}
_TOKEN = re.compile(r"_token_(id|ids|index)$")
_EXPERT_COUNT, _EXPERTS = r"^(num|n|moe_num)_(local_|routed_)?experts$", 8
# The largest value of each setting. Windows, caps and thresholds must act within a document of a few dozen tokens.
_CEILINGS = {
    r"intermediate|ffn_(dim|hidden)|^(n_inner|dff|d_ff|dim_ff|d_inner|mlp_dim)$": 32,
    r"^(moe_hidden_size|share_expert_dim|base_channels)$": 32,
    r"^(projector_(input|output)_dim|vision_output_dim|downsample_hidden_size|moe_latent_size|router_hidden_size)$": 32,
    r"lora_rank$|^(hidden_size_per_layer_input|hc_lowrank|adapter_rank|block_multiple_of)$": 16,
    r"^(mamba_d_state|(ssm_)?state_size|(mamba_)?chunk_size|block_size)$": 8,
    r"^(mamba_head_dim|indexer_compress_ratio|index_kpool|index_block_size)$": 4,
    r"^ngram_vocab_size_base$": 50,
    r"^(split_ngram_parts|heads_per_ngram)$": 2,
    r"vocab_size(_per_layer_input)?$": _VOCABULARY,
    _EXPERT_COUNT: _EXPERTS,
    r"^(num_experts_per_tok|num_experts_per_token|top_k_experts|moe_topk|moe_top_k|moe_k|zero_expert_num)$": 2,
    r"^(n_group|num_expert_group)$": 2,
    r"^topk_group$": 1,
    r"^(sliding_window(_size)?|keep_window_size|attention_window_size)$": 5,
    r"^(attention_chunk_size|floor_scale|compress_rates|local_attention)$": 6,
    r"^index_topk(_blocks)?$": 3,
    r"^original_max_position_embeddings$": _ROPE_THRESHOLD,
    r"softcapping$": 3.0,
}


def shrink(config: PreTrainedConfig, ep: int = 1) -> PreTrainedConfig:
    """Narrow, with the same head counts, and with only as many of the first layers as show every kind.

    If `ep` divides the number of experts, it still does.
    """
    settings = config.to_dict()
    path = _text_path(config)
    text = _follow(settings, path)
    counts = [(part, key, part[key]) for part in _parts(text) for key in part if re.search(_EXPERT_COUNT, key)]
    _narrow(settings, text)
    for part, name, experts in counts:
        part[name] = _at_most(experts, math.lcm(_EXPERTS, ep))
    if issubclass(family := FAMILIES.get(config.model_type, Family), VisionFamily):
        fit_encoders(settings, family().encoders(config))
    if text.get("router_aux_loss_coef"):
        text["router_aux_loss_coef"] = 0.5  # or a wrong load-balancing loss would hide under the limit
    narrow = type(config).from_dict(deepcopy(settings))
    if "layers_block_type" in text:  # Nemotron-H states no other count
        text.setdefault("num_hidden_layers", len(text["layers_block_type"]))
    if (key := next((name for name in _LAYER_COUNTS if type(text.get(name)) is int), None)) is None:
        return narrow
    kinds = _layer_kinds(narrow, text, key)
    count = max([2, *(kinds.index(kind) + 1 for kind in kinds)])
    if not kinds or count >= len(kinds):
        return narrow
    _keep_first_layers(text, key, count)
    # Some models count a kind from their last layer, and so cannot be cut short.
    try:
        short = type(config).from_dict(deepcopy(settings))
        return short if _layer_kinds(short, text, key) == kinds[:count] else narrow
    except Exception:
        return narrow


def on_meta(config: PreTrainedConfig) -> PreTrainedModel:
    return on_meta_device(auto_class_of(config), config, **_build_options(config))


def decoder_on_meta(config: PreTrainedConfig) -> torch.nn.Module:
    model = on_meta(config)
    return registered_family(model).decoder(model)


def random_model(config: PreTrainedConfig) -> PreTrainedModel:
    """The same on every rank."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return randomise(auto_class_of(config).from_config(deepcopy(config), **_build_options(config)))


@torch.no_grad()
def randomise(model: Any, only: str = "") -> Any:
    """Weights that keep the states' size. With transformers' small ones, a leak would hide under the limits."""
    generator = torch.Generator().manual_seed(0)
    width = model.get_input_embeddings().weight.shape[1]
    for name, weight in model.named_parameters():
        if only not in name:
            continue
        noise = torch.randn(weight.shape, generator=generator).to(weight)
        owner, _, own_name = name.rpartition(".")
        if own_name in ("A_log", "dt_bias"):
            weight.copy_(_decay(model.get_submodule(owner), own_name, noise))
        elif weight.ndim < 2 or (weight == 1).all():
            weight += _NOISE * noise
            parent, _, role = owner.rpartition(".")
            if role == "q_norm" and getattr(model.get_submodule(parent), "scaling", None) == 1:
                weight *= len(weight) ** -0.5  # Gemma 4 leaves the scores' scale to it, and large ones magnify rounding
        elif weight.ndim == 3 and weight.shape[1] == 1:  # a depthwise convolution
            weight.copy_(noise * weight.shape[2] ** -0.5)
        else:
            weight.copy_(noise * width**-0.5)
    for name, buffer in model.named_buffers() if not only else ():
        if name.endswith(("e_score_correction_bias", ".expert_bias")):
            buffer.copy_(_NOISE * torch.randn(buffer.shape, generator=generator))
        if name.endswith(".tid2eid"):  # DeepSeek-V4's experts for each token id
            experts = model.get_submodule(name.removesuffix(".tid2eid")).num_experts
            buffer.copy_(torch.rand(len(buffer), experts, generator=generator).topk(buffer.shape[1]).indices)
    return model


def _decay(layer: Any, name: str, noise: torch.Tensor) -> torch.Tensor:
    """Some heads or channels must remember for long, or a state lost at a shard's edge would not show."""
    ramp = torch.linspace(-6, 1, noise.numel()).view_as(noise)
    heads = getattr(layer, "A_log", noise).numel()
    if getattr(layer, "dt_bias", noise).numel() <= heads:
        return ramp if name == "A_log" else 1 + _NOISE * noise
    # A gate for each channel. Under a lower bound, only its bias can bring the decay near 1.
    return _NOISE * noise if name == "A_log" else ramp.view(-1, heads).T.reshape_as(noise)


def _build_options(config: PreTrainedConfig) -> Settings:
    # Only eager attention applies every setting of a model, such as a soft cap. A remote config exists only
    # where its code was allowed to run.
    return {"attn_implementation": "eager", "dtype": torch.float32, "trust_remote_code": is_remote(config)}


def _text_path(config: PreTrainedConfig) -> list[str]:
    text = config.get_text_config()
    return [name for name, value in vars(config).items() if value is text][:1]


def _follow(settings: Settings, path: list[str]) -> Settings:
    return settings[path[0]] if path else settings


def _layer_kinds(config: PreTrainedConfig, text: Settings, key: str) -> list[Any]:
    """Two layers are of one kind if they have the same modules, shapes and switches, and the same settings."""
    if len(layers := layer_list(decoder_on_meta(config))) != text[key]:
        return []
    lists = _by_layer(text, key)
    if sources := lists.get("kv_source_layers"):
        lists["kv_source_layers"] = [source == index for index, source in enumerate(sources)]
    first_users = {weight: layer for layer in reversed(layers) for weight in layer.parameters()}
    return [
        (
            switches_of(layer),
            [(weight.shape, first_users[weight] is layer) for weight in layer.parameters()],
            [bool(one[index]) if isinstance(one[index], float) else one[index] for one in lists.values()],
        )
        for index, layer in enumerate(layers)
    ]


def _by_layer(text: Settings, key: str) -> Settings:
    """The lists that have an entry for each layer."""
    lists = {name: value for name, value in text.items() if isinstance(value, list) and len(value) == text[key]}
    return {name: value for name, value in lists.items() if name not in (*_LAYER_INDICES, *_NOT_BY_LAYER)}


def _keep_first_layers(text: Settings, key: str, count: int) -> None:
    text |= {name: value[:count] for name, value in _by_layer(text, key).items()}
    if text.get("per_layer_config"):
        text["per_layer_config"] = {at: own for at, own in text["per_layer_config"].items() if int(at) < count}
    text |= {name: [at for at in text[name] if at < count] for name in _LAYER_INDICES if text.get(name)}
    text[key] = count


def _narrow(settings: Settings, text: Settings) -> None:
    """Changes the top config's `settings` in place. `text` is its decoder's part, or itself."""
    if "linear_head_dim" in text:  # a checkpoint's older spelling, which would override it
        text.pop("linear_attn_config", None)
    widths = _narrow_part(text)
    _fit_mamba(text)
    _fit_indexer(text)
    if text.get("ple_embed_dim"):
        text["ple_embed_dim"] = _NARROW_HEAD * (text["ngram_size"] - 1) * text["heads_per_ngram"]
    others = [part for part in _parts(settings) if part is not text]
    for part in others:
        # Qwen2-VL's vision encoder calls its own width embed_dim.
        outputs = {"out_hidden_size", "text_hidden_size", *(["hidden_size"] if "embed_dim" in part else [])} & {*part}
        part |= dict.fromkeys(outputs)
        widths = (_narrow_part(part, _ENCODER_HEADS) if _first(part, _ENCODER_HEADS) else {}) | widths
        part |= dict.fromkeys(outputs, _first(text, _HIDDEN))
        _lower(part)
        _shorten_encoder(part)
    for part in others:  # a projector between two parts names the width of each
        _replace_widths(part, widths)
    _renumber_tokens(settings, text.get("vocab_size", _VOCABULARY))


def _fit_mamba(text: Settings) -> None:
    """Mamba2's heads must fill a multiple of the hidden size, unless the model states their total."""
    expand = text.get("mamba_expand") or text.get("expand")
    if "attention_hidden_size" in text:  # Zamba2 attends to the states beside the embeddings
        text["attention_hidden_size"] = 2 * text["hidden_size"]
    for heads, width in _MAMBA_HEADS.items():
        if expand and heads in text and width in text:
            if text.get("mamba_d_ssm"):
                text["mamba_d_ssm"] = _NARROW_HEAD * text[heads]
            total = text.get("mamba_d_ssm") or int(expand * text["hidden_size"])
            text[heads] = math.gcd(text[heads], total)
            text[width] = total // text[heads]


def _fit_indexer(text: Settings) -> None:
    text |= {budget: 2 * text[rate] for budget, rate in _BLOCK_BUDGETS.items() if text.get(rate)}
    if text.get("indexer_n_heads"):
        # A block scores 0 if no head's ReLU lets it through, and no order among equal scores is the right one.
        text["indexer_n_heads"] = max(text["indexer_n_heads"], _LEAST_INDEXER_HEADS)


def _parts(settings: Settings) -> list[Settings]:
    inner = (value for key, value in settings.items() if key.endswith("_config") and isinstance(value, dict))
    return [settings, *(part for value in inner for part in _parts(value))]


def _first(part: Settings, names: tuple[str, ...]) -> Any:
    return next((part[name] for name in names if type(part.get(name)) is int), None)


def _replace_widths(part: Settings, widths: dict[int, int]) -> None:
    named = {key: size for key, size in part.items() if type(size) is int and (key in _HIDDEN or _WIDTH.search(key))}
    part |= {key: widths[size] for key, size in named.items() if size in widths}


def _narrow_part(part: Settings, head_counts: tuple[str, ...] = _HEADS) -> dict[int, int]:
    """Gives the part's old width with its new one."""
    hidden, heads = _first(part, _HIDDEN), _first(part, head_counts) or 1
    if hidden is None:
        return {}
    named = {key: size for key, size in part.items() if _HEAD_WIDTH.search(key) and type(size) is int and size}
    # Then the heads' width follows from the hidden size, or the model may count on their being in proportion.
    is_shared_out = heads > 1 and part.get("head_dim") in (None, hidden / heads) and "v_head_dim" not in named
    sizes = [*named.values(), *([hidden // heads] if is_shared_out else [])]
    divisor = _head_divisor(sizes, part.get("head_dim") or hidden // heads, part)
    widths = {hidden: hidden // divisor if is_shared_out else min(hidden, math.lcm(heads, _FREE_WIDTH))}
    _replace_widths(part, widths)
    for settings in (part, *(part.get("per_layer_config") or {}).values()):
        settings |= {key: size // divisor for key, size in settings.items() if key in named and size}
        _lower(settings)
    for rope in _ropes(part):
        _lower(rope)
        _narrow_frequencies(rope, divisor)
        if rope.get("rope_type") == "dynamic":  # its threshold
            part["max_position_embeddings"] = _ROPE_THRESHOLD
    return widths


def _head_divisor(sizes: list[int], rotary_width: int, part: Settings) -> int:
    """One for all the heads' widths, so that sums of them still add up. What is rotated must stay even."""
    shares = {settings.get("partial_rotary_factor") or 1 for settings in (part, *_ropes(part))}
    least = 6 if any("mrope_section" in rope for rope in _ropes(part)) else 2
    for divisor in range(64, 1, -1):
        rotated = [int(rotary_width // divisor * share) for share in shares]
        fits = all(size % (4 * divisor) == 0 and size >= 8 * divisor for size in sizes)
        if fits and all(size % 2 == 0 and size >= least for size in rotated):
            return divisor
    return 1


def _ropes(part: Settings) -> list[Settings]:
    """There may be one for each kind of layer."""
    rope = part.get("rope_parameters") or {}
    return [rope, *(inner for inner in rope.values() if isinstance(inner, dict))]


def _narrow_frequencies(rope: Settings, divisor: int) -> None:
    for key in ("short_factor", "long_factor"):
        if rope.get(key):
            rope[key] = rope[key][::divisor][: len(rope[key]) // divisor]
    if sections := rope.get("mrope_section"):
        share, rest = divmod(sum(sections) // divisor, len(sections))
        # Some models want the picture's two axes equal. They are the last sections, or in ERNIE the first.
        rope["mrope_section"] = [share] * len(sections)
        rope["mrope_section"][-1 if sections[0] == sections[1] != sections[-1] else 0] += rest


def _lower(settings: Settings) -> None:
    for key, value in settings.items():
        for pattern, ceiling in _CEILINGS.items():
            if re.search(pattern, key):
                settings[key] = _at_most(value, ceiling)


def _at_most(value: Any, ceiling: float) -> Any:
    if isinstance(value, dict):
        return {key: _at_most(inner, ceiling) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_at_most(inner, ceiling) for inner in value]
    return min(value, ceiling) if type(value) in (int, float) else value


def _shorten_encoder(part: Settings) -> None:
    """Two blocks: one of each kind, where some are marked."""
    for key, depth in part.items():
        if _DEPTH.match(key) and type(depth) is int and depth > 2:
            lists = [name for name, value in part.items() if isinstance(value, list) and value]
            _keep_first_layers(part, key, 2)
            part |= {name: [1] for name in lists if name.endswith("_indexes")}


def _renumber_tokens(settings: Settings, vocabulary: int) -> None:
    """Special tokens beyond the new vocabulary move to its end, and stay distinct."""
    moved: dict[int, int] = {}

    def renumbered(token: Any) -> Any:
        if isinstance(token, list | tuple):
            return [renumbered(one) for one in token]
        if type(token) is not int or token < vocabulary // 2:
            return token
        return moved.setdefault(token, vocabulary - 1 - len(moved))

    for part in _parts(settings):
        part |= {key: renumbered(token) for key, token in part.items() if _TOKEN.search(key)}
