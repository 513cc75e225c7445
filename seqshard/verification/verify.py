"""`seqshard.verify`: read the model's config, refuse what can be refused at once, and start the ranks."""

import math
import os
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import ADAPTER_CONFIG_NAME

from seqshard.errors import DataError, UnsupportedModelError
from seqshard.patches.checks.modules import family_of
from seqshard.patches.experts import check_split, routed_experts
from seqshard.recipe.media import run_media
from seqshard.recipe.model_config import configured
from seqshard.recipe.quantization import (
    check_bitsandbytes,
    check_quantization,
    packed_format,
    shipped_format,
    unread_format,
    without_quantization,
)
from seqshard.recipe.saved_adapter import resolve_adapter
from seqshard.recipe.schema import ModelSection, Recipe, is_recipe, load_recipe, make_recipe
from seqshard.verification.cases import LEAST_SHARD
from seqshard.verification.compare import StockError, as_stock_error, lack_of_memory
from seqshard.verification.ranks import Ranks
from seqshard.verification.subject import Subject, load_named, without_noise
from seqshard.verification.tiny import on_meta, shrink
from seqshard.verification.verdict import Verdict

_SHORTEST = 48


def verify(
    model: str | os.PathLike[str] | PreTrainedConfig,
    sp: int | None = None,
    *,
    ep: int | None = None,
    tiny: bool = False,
    length: int | None = None,
    trust_remote_code: bool = False,
) -> Verdict:
    """Compare a model's loss and gradients on new ranks with the stock model's in one process.

    `model` is a hub name, a folder, a recipe or a config. With `tiny`, or for a config, no weight is read: the
    architecture is shrunk, and gets random weights. `length` is the packed batch's. `sp` is the recipe's, or 2.
    `ep` is the recipe's, or for an MoE model as many of the `sp` ranks as can share out its experts.
    """
    recipe = load_recipe(Path(model), []) if isinstance(model, str | os.PathLike) and is_recipe(model) else None
    has_data = recipe is not None
    if recipe is None and isinstance(model, str | os.PathLike) and Path(model, ADAPTER_CONFIG_NAME).is_file():
        keys = {"name": os.fspath(model), "trust_remote_code": trust_remote_code}
        recipe = make_recipe({"sp": 2, "output_dir": "-", "model": keys, "data": {"train": "-"}}, (), "verify")
    recipe = recipe and resolve_adapter(recipe)
    sp = (recipe.sp if recipe else 2) if sp is None else sp
    ep = recipe.ep if ep is None and recipe and has_data else ep
    for name, size in (("sp", sp), ("ep", 1 if ep is None else ep)):
        if type(size) is not int or size < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {size!r}.")
    shortest = max(LEAST_SHARD * sp, 2 * LEAST_SHARD)
    length = max(shortest, _SHORTEST) if length is None else length
    if type(length) is not int or length < shortest:
        raise ValueError(f"length must be a whole number of at least {shortest} at sp={sp}, not {length!r}.")
    config, options = _read(model, recipe, trust_remote_code)
    has_weights, packed = not tiny and not isinstance(model, PreTrainedConfig), packed_format(recipe, config)
    if has_weights or packed:
        check_bitsandbytes(recipe, config)
    if recipe and (has_weights or packed):
        check_quantization(recipe, config)
    media = _media_of(recipe, config) if recipe and has_data else None
    subject = Subject(config, options, length, has_weights, recipe, packed, media)
    if ep is None and (counts := expert_counts(config)):
        return _with_ep_if_possible(subject, sp, math.gcd(sp, *counts))
    return _on_new_ranks(subject, sp, ep or 1)


def _on_new_ranks(subject: Subject, sp: int, ep: int) -> Verdict:
    with Ranks(sp, ep) as ranks:
        return check(subject, ranks)


def _with_ep_if_possible(subject: Subject, sp: int, ep: int) -> Verdict:
    """Nobody has asked for `ep`, so its refusal is not the model's."""
    verdict, remark = _on_new_ranks(subject, sp, ep), ""
    if ep == 1:
        remark = " To check expert parallelism too, pass --ep."
    elif verdict.status == "refused":
        verdict, remark = _on_new_ranks(subject, sp, 1), f" But ep={ep} is refused. {verdict.reason}"
    return replace(verdict, reason=verdict.reason + remark) if verdict else verdict


def expert_counts(config: PreTrainedConfig) -> set[int]:
    """Of its layers with routed experts. A model that cannot be built, or is refused, has none: `check` says why."""
    try:
        with as_stock_error("It cannot be built"):
            meta_model = on_meta(config)
        family_of(meta_model)
    except (StockError, UnsupportedModelError):
        return set()
    return {experts.num_experts for experts in routed_experts(meta_model)}


def _read(
    model: str | os.PathLike[str] | PreTrainedConfig, recipe: Recipe | None, trust_remote_code: bool
) -> tuple[PreTrainedConfig, ModelSection]:
    if isinstance(model, PreTrainedConfig):
        return model, ModelSection(name=model.model_type)
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model is a {type(model).__name__}. Pass a name, a folder, a recipe or model.config.")
    options = recipe.model if recipe else ModelSection(name=os.fspath(model))
    options = options.model_copy(update={"trust_remote_code": options.trust_remote_code or trust_remote_code})
    config = load_named(AutoConfig, options)
    return configured(config, recipe) if recipe else config, options


def _media_of(recipe: Recipe, config: PreTrainedConfig) -> tuple[str, ...] | None:
    """Where the data is not at hand, the run may train on any kind, so all are checked."""
    try:
        return run_media(recipe, config).kinds
    except DataError:
        return None


def check(subject: Subject, ranks: Ranks) -> Verdict:
    """A refusal comes from the full-size architecture, and before any weight is fetched."""
    config = without_noise(deepcopy(subject.config))
    title = f"{subject.options.name} at sp={ranks.sp}" + f", ep={ranks.ep}" * (ranks.ep > 1)
    try:
        with as_stock_error("The stock model cannot be built from this config"):
            meta_model = on_meta(config)
        check_split(meta_model, family_of(meta_model), ranks.outline)
        if ranks.ep > 1 and not routed_experts(meta_model):
            raise UnsupportedModelError(
                f"ep is {ranks.ep}, but this model has no routed experts to split. Leave ep out."
            )
        if not subject.has_weights:
            with as_stock_error("This architecture cannot be shrunk, so check it with its weights"):
                meta_model = on_meta(config := without_quantization(shrink(config, ranks.ep)))
        elif unread := unread_format(config):
            raise StockError(f"It is {unread}. Check its architecture with --tiny.")
        parameters = sum(weight.numel() for weight in meta_model.parameters())
        if lack := lack_of_memory(parameters, torch.float32, ranks.count, ranks.device):
            raise StockError(f"{lack} {subject.smaller}")
    except UnsupportedModelError as error:
        return Verdict("refused", str(error), subject=title)
    except StockError as error:
        return Verdict("not checkable", str(error), subject=title)
    weights = "weights of its own" if subject.has_weights else "random weights"
    if subject.packed:
        weights += f" (linear layers in {subject.packed})"
    elif shipped := shipped_format(config):
        weights += f" (dequantised from {shipped})"
    title += f": {type(meta_model).__name__} with {parameters:,} {weights}, in fp32 on the {ranks.device.upper()}"
    return replace(ranks.compare(replace(subject, config=config)), subject=title)
