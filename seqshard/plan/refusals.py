"""The meshes and shardings that `seqshard train` would refuse for a recipe, and that a plan must so not choose."""

from dataclasses import replace

from seqshard.errors import RecipeError, UnsupportedModelError
from seqshard.patches.checks.tied_lora import check_unsharded
from seqshard.patches.experts import check_split
from seqshard.patches.families.base import registered_family
from seqshard.plan.choices import Choice
from seqshard.plan.meta_model import MetaModel, lone_mesh
from seqshard.plan.writing import chosen_keys, planned_settings
from seqshard.recipe.quantization import check_quantization
from seqshard.recipe.schema import make_recipe
from seqshard.trainer.optimizers.names import optimizer_refusal


def ep_refusal(meta_model: MetaModel, ep: int, ranks: int) -> str | None:
    """Whatever the sharding."""
    if ep == 1:
        return None
    if not meta_model.expert_count:
        return f"ep is {ep}, but {type(meta_model.model).__name__} has no fused, routed experts to split. Use ep=1."
    teachers = [meta_model.teacher.model] if meta_model.teacher else []
    try:
        for model in (meta_model.model, *meta_model.reward_models, *teachers):
            check_split(model, registered_family(model), replace(lone_mesh(ranks), ep_size=ep))
    except UnsupportedModelError as error:
        return str(error)
    if meta_model.recipe.train.mixed_precision == "fp16":
        return "Each rank would scale fp16 by its own experts. At ep > 1, set train.mixed_precision to bf16."
    optimizer = meta_model.optimizer
    if not optimizer.steps_split_experts and any(one.is_routed and one.is_trained for one in meta_model.weights):
        return (
            f"{optimizer.name} keeps state for a fused weight as a whole, and at ep > 1 a rank has only some of its "
            "experts. Choose another optimizer, such as adamw or muon, or ep=1."
        )
    return None


def refusal(meta_model: MetaModel, strategy: Choice) -> str | None:
    try:
        recipe = make_recipe(planned_settings(meta_model.recipe, chosen_keys(strategy)), (), "plan")
        check_quantization(recipe, meta_model.config)
        for name, config in meta_model.reward_configs.items():
            check_quantization(recipe, config, name)
        if meta_model.teacher_config is not None:
            check_quantization(recipe, meta_model.teacher_config, recipe.distill.teacher)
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
