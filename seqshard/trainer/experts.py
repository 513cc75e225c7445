"""A recipe's `moe` keys, applied to a model without a change to the config that is saved."""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import PreTrainedModel

from seqshard.patches.family import registered_family
from seqshard.patches.routing import ROUTER_FLAG
from seqshard.trainer.recipe import MoESection, RecipeError

Collator = Callable[[Any], dict[str, Any]]


def configure_experts(model: PreTrainedModel, keys: MoESection, collator: Collator) -> Collator:
    """Gives the collator to train with, whose batches say whether the balance loss is on."""
    family, model_type = registered_family(model), model.config.model_type
    given = keys.model_dump(exclude_unset=True, exclude_none=True)
    if given and not any(map(family.is_router, model.modules())):
        raise RecipeError(f"moe.{next(iter(given))} is set, but this {model_type} model has no experts. Remove it.")
    if keys.freeze_experts:
        _freeze_experts(model)
    if (coefficient := keys.balance_coefficient) is None:
        return collator
    model.router_aux_loss_coef = coefficient
    if family.balance_coefficient(model) != coefficient:
        raise RecipeError(f"moe.balance_coefficient is set, but a {model_type} model has no balance loss. Remove it.")
    return partial(_with_flag, collator, coefficient > 0)


def _freeze_experts(model: PreTrainedModel) -> None:
    routed = [module for name, module in model.named_modules() if name.endswith(".experts")]
    if not routed:
        raise RecipeError("moe.freeze_experts is set, but the model has no module named experts. Remove it.")
    for module in routed:
        module.requires_grad_(False)


def _with_flag(collator: Collator, balanced: bool, rows: Any) -> dict[str, Any]:
    return {**collator(rows), ROUTER_FLAG: balanced}
