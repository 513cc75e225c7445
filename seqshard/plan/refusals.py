"""The meshes and shardings that `seqshard train` would refuse for a recipe, and that a plan must so not choose."""

from seqshard.errors import RecipeError, UnsupportedModelError
from seqshard.patches.checks.tied_lora import check_unsharded
from seqshard.plan.choices import Choice
from seqshard.plan.meta_model import MetaModel
from seqshard.plan.writing import chosen_keys, planned_settings
from seqshard.recipe.quantization import check_quantization
from seqshard.recipe.schema import make_recipe
from seqshard.trainer.optimizers.names import optimizer_refusal


def refusal(meta_model: MetaModel, strategy: Choice) -> str | None:
    try:
        recipe = make_recipe(planned_settings(meta_model.recipe, chosen_keys(strategy)), (), "plan")
        check_quantization(recipe, meta_model.config)
        for name, config in meta_model.reward_configs.items():
            check_quantization(recipe, config, name)
        if strategy.sharding != "ddp" or strategy.pp > 1:
            check_unsharded(meta_model.model)
    except (RecipeError, UnsupportedModelError) as error:
        return str(error)
    if strategy.pp > 1 and recipe.model.liger_layers:
        return "Liger looks for all layers, and a stage has only its own. Turn model.liger_layers off, or set pp to 1."
    return optimizer_refusal(
        recipe.train.optimizer_name,
        ranks=strategy.stage_size * strategy.pp,
        pp=strategy.pp,
        is_fsdp=strategy.is_fsdp,
        is_zero=strategy.needs_deepspeed,
    )
