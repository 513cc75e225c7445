"""Which modules a recipe's LoRA keys choose. PEFT passes over a name that matches nothing, and this does not."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from seqshard.errors import RecipeError
from seqshard.patches.families.base import registered_family
from seqshard.patches.structure import head_of, is_classifier, is_linear, module_trains
from seqshard.recipe.lora_settings import check_lora_arguments, lora_config
from seqshard.recipe.saved_adapter import contradiction
from seqshard.recipe.schema import Recipe
from seqshard.recipe.vocabulary import special_token_ids, token_layers

_ALL_LINEAR = ["all-linear"]
_CLIPPED = ".linear"
"""Gemma 4's encoder holds each linear layer in a module that clips its values, and which has the usual name."""


def new_config(model: PreTrainedModel, recipe: Recipe) -> Any:
    """Only what would train without LoRA gets adapters, so a frozen vision encoder or frozen experts have none."""
    keys, arguments, modules = recipe.lora, check_lora_arguments(recipe), dict(model.named_modules())
    assert keys.rank is not None
    trained = [name for name, module in modules.items() if module_trains(module)]
    saved = _matches(keys.modules_to_save or [], trained, "lora.modules_to_save")
    owners = []
    if endings := arguments.get("target_parameters"):
        weights = [name for name, weight in model.named_parameters() if weight.requires_grad]
        found = _matches(endings, weights, "lora.arguments.target_parameters", "weight")
        owners = [name.rpartition(".")[0] for name in found]
        if arguments.keys() & {"layers_to_transform", "exclude_modules"}:  # PEFT applies those only to modules
            kept = _chosen(owners, arguments)
            found = [name for name, owner in zip(found, owners, strict=True) if owner in kept]
        if found != _matches(endings, [name for name, _ in model.named_parameters()], "", "weight"):
            arguments["target_parameters"] = found
    if keys.target_modules in (None, _ALL_LINEAR):
        head, excluded = head_of(model), tuple(f"{name}." for name in (*saved, *owners))
        linear = [name for name in trained if is_linear(modules[name]) and modules[name] is not head]
        candidates = [name for name in linear if not f"{name}.".startswith(excluded) and _takes_adapter(model, name)]
    else:
        # nn.MultiheadAttention reads the weight of its out_proj, and never calls that module.
        called = [name for name in trained if not isinstance(modules[name.rpartition(".")[0]], nn.MultiheadAttention)]
        named = _matches(keys.target_modules or [], called, "lora.target_modules")
        candidates = [name + _CLIPPED * type(modules[name]).__name__.endswith("ClippableLinear") for name in named]
    _check_each_has_effect([*candidates, *owners], arguments)
    targets = _chosen(candidates, arguments)
    for ending in () if keys.target_modules == _ALL_LINEAR else keys.target_modules or ():
        if not _ending_in_target(ending, targets):
            raise RecipeError(f"lora.target_modules has {ending}, but lora.arguments leave out all such modules.")
    if (ids := special_token_ids(recipe)) and (rows := _token_rows(model, ids, targets, saved)):
        arguments["trainable_token_indices"] = rows
    _check_token_arguments(model, arguments, [*targets, *saved])
    return lora_config(
        task_type="SEQ_CLS" if is_classifier(model) else "CAUSAL_LM",
        r=keys.rank,
        lora_alpha=keys.alpha or 2 * keys.rank,
        lora_dropout=keys.dropout,
        target_modules=targets,
        modules_to_save=saved or None,
        **arguments,
    )


def keep_full_names(adapted: Any) -> None:
    """PEFT shortens a long list to the names' ends, and as it loads `down_proj` it takes the routed experts' too."""
    config, weights = adapted.active_peft_config, (name for name, _ in adapted.named_parameters())
    if {name.rpartition(".")[2] for name in weights} & set(config.target_modules or ()):
        config.target_modules = set(adapted.targeted_module_names)


def check_patterns_match(adapted: Any, config: Any) -> None:
    from peft.utils.other import get_pattern_key

    names = [*adapted.targeted_module_names, *adapted.targeted_parameter_names]
    for key in ("rank_pattern", "alpha_pattern"):
        patterns = list(getattr(config, key) or ())
        if unused := sorted(set(patterns) - {get_pattern_key(patterns, name) for name in names}):
            raise RecipeError(
                f"lora.arguments.{key} has {unused[0]}, which applies to no module with an adapter. The first "
                f"pattern that matches the end of a name counts, and those are like {names[0]}."
            )


def check_same_modules(adapted: Any, names: list[str], recipe: Recipe) -> None:
    """For a saved adapter, whose modules the recipe cannot change. `names` are the base model's."""
    keys, config, model = recipe.lora, adapted.active_peft_config, adapted.get_base_model()
    saved = [name for name in names if _ending_in_any(config.modules_to_save or (), name)]
    targets = list(adapted.targeted_module_names)
    for key, endings, own in (
        ("lora.target_modules", keys.target_modules, targets),
        ("lora.modules_to_save", keys.modules_to_save, saved),
    ):
        if endings == _ALL_LINEAR:
            layers = _layers_of(own)
            linear = {name for name, module in model.named_modules() if is_linear(module)}
            plain = (name for name in names if name not in own and name in linear)
            differs = any(_layers_of([name]) & layers and _takes_adapter(model, name) for name in plain)
        else:
            matches = [_ending_in_target(ending, own) for ending in endings or ()]
            differs = bool(endings) and not (all(matches) and set(own) <= {"score"}.union(*matches))
        if differs:
            raise RecipeError(contradiction(recipe.adapter, key, ", ".join(endings or ()), _last_names(own) or "none"))
    for name, layer in token_layers(model).items() if (ids := set(special_token_ids(recipe))) else ():
        tokens = layer.token_adapter.token_indices["default"] if hasattr(layer, "token_adapter") else ()
        if name not in saved and not ids <= set(tokens):
            raise RecipeError(
                f"model.special_tokens has a token whose row of {name} the adapter {recipe.adapter.name} does not "
                "train. Remove it, or merge the adapter into its base model and name the result."
            )


def _takes_adapter(model: PreTrainedModel, name: str) -> bool:
    """Whether all-linear means this linear layer too."""
    family, parts = registered_family(model), name.split(".")
    *_, owner, _ = around = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1)]
    # Mamba's stock kernels read these weights without calling their modules, so PEFT refuses or loses an adapter.
    is_fused = parts[-1] in ("out_proj", "dt_proj") and hasattr(owner, "A_log") and hasattr(owner, "D")
    is_fused |= parts[-1] == "correction_coefs"  # as Gemma 3n's AltUp does in training
    # Zamba's layers share these weights. Each would get an adapter of its own, and a merge would add them all up.
    is_shared = not {"shared_transformer", "shared_transf"}.isdisjoint(parts)
    return not (is_fused or is_shared) and not any(
        family.is_router(one) or family.takes_no_gradient(one) for one in around
    )


def _chosen(names: list[str], arguments: dict[str, Any]) -> list[str]:
    """By PEFT's own rules, which it would not apply to full names."""
    from peft.tuners.tuners_utils import check_target_module_exists

    rules = {key: arguments.get(key) for key in ("exclude_modules", "layers_to_transform", "layers_pattern")}
    probe = lora_config(target_modules=[name.rpartition(".")[2] for name in names], **rules)
    return [name for name in names if check_target_module_exists(probe, name)]


def _check_each_has_effect(names: list[str], arguments: dict[str, Any]) -> None:
    def refusal(key: str, value: Any) -> RecipeError:
        example = f" Those are like {names[len(names) // 2]}." if names else ""
        return RecipeError(f"lora.arguments.{key} has {value}, which matches no module that LoRA would adapt.{example}")

    excluded, layers = arguments.get("exclude_modules"), arguments.get("layers_to_transform")
    for one in [excluded] if isinstance(excluded, str) else [[ending] for ending in excluded or ()]:
        if _chosen(names, {"exclude_modules": one}) == names:
            as_pattern = f"{one} (a regular expression for full names; for an end of a name, write [{one}])"
            raise refusal("exclude_modules", as_pattern if isinstance(one, str) else one[0])
    for layer in [layers] if isinstance(layers, int) else layers or ():
        rules = {"layers_to_transform": layer, "layers_pattern": arguments.get("layers_pattern")}
        if not any("." in name for name in _chosen(names, rules)):
            raise refusal("layers_to_transform", layer)


def _check_token_arguments(model: PreTrainedModel, arguments: dict[str, Any], adapted: list[str]) -> None:
    layers, size = token_layers(model), model.config.get_text_config().vocab_size
    ids = arguments.get("trainable_token_indices") or []
    for ending, some in ids.items() if isinstance(ids, dict) else [(next(iter(layers)), ids)] if ids else ():
        _matches([ending], [name for name in layers if module_trains(layers[name])], "trainable_token_indices")
        if len(set(some)) < len(some) or not all(0 <= one < size for one in some):
            raise RecipeError(f"lora.arguments.trainable_token_indices should be different ids below {size:,}.")
    if arguments.get("ensure_weight_tying") and not (_is_tied(layers) and (ids or layers.keys() & adapted)):
        raise RecipeError(
            "lora.arguments.ensure_weight_tying is for embeddings that are tied to the head, and that the adapter "
            "changes. This run has none, so remove it."
        )


def _token_rows(model: PreTrainedModel, ids: list[int], targets: list[str], saved: list[str]) -> dict[str, list[int]]:
    """PEFT gives a tied head the embeddings' rows by itself."""
    layers = token_layers(model)
    names = [name for name in layers if name not in saved]
    if clashing := [name for name in names if name in targets]:
        raise RecipeError(
            f"The rows of model.special_tokens train in {clashing[0]}, which PEFT cannot also give a LoRA. Take it "
            "out of lora.target_modules, or move it to lora.modules_to_save."
        )
    if _is_tied(layers) and len(names) == 1:
        raise RecipeError(
            f"{' and '.join(layers)} are one weight, and lora.modules_to_save has only one of them. For "
            "model.special_tokens, name both or neither."
        )
    return dict.fromkeys(names[:1] if _is_tied(layers) else names, ids)


def _is_tied(layers: dict[str, Any]) -> bool:
    return len({id(layer.weight) for layer in layers.values()}) < len(layers)


def _layers_of(names: Iterable[str]) -> set[str]:
    return {found[0] for name in names if (found := re.match(r".*?\.\d+\.", name))}


def _ending_in(ending: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{ending}")]


def _ending_in_target(ending: str, names: list[str]) -> list[str]:
    return _ending_in(ending, names) + _ending_in(ending + _CLIPPED, names)


def _ending_in_any(endings: Iterable[str], name: str) -> bool:
    return any(_ending_in(ending, [name]) for ending in endings)


def _last_names(names: Iterable[str]) -> str:
    return ", ".join(sorted({last for name in names if (last := name.rpartition(".")[2]).isidentifier()}))


def _matches(endings: list[str], names: list[str], key: str, kind: str = "module") -> list[str]:
    found = {ending: _ending_in(ending, names) for ending in endings}
    if absent := [ending for ending, matches in found.items() if not matches]:
        raise RecipeError(
            f"{key} has {absent[0]}, but no trained {kind} has that name. There are: {_last_names(names)}."
        )
    return [name for matches in found.values() for name in matches]
