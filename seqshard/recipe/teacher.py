"""What a recipe's teacher is, from its config and tokenizer. No weight is read."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from seqshard.errors import RecipeError
from seqshard.patches.structure import is_saved_classifier
from seqshard.recipe.architecture import load_pretrained
from seqshard.recipe.quantization import check_quantization
from seqshard.recipe.schema import Recipe
from seqshard.trainer.context_length import context_length, has_rope
from seqshard.trainer.methods.teacher import token_difference


def teacher_config(recipe: Recipe) -> PreTrainedConfig:
    name = str(recipe.distill.teacher)
    if (Path(name) / "adapter_config.json").is_file():
        raise RecipeError(
            f"distill.teacher {name!r} is an adapter. Train it with lora.merge, and name the merged model."
        )
    config = load_pretrained(AutoConfig, recipe, name)
    if is_saved_classifier(config):
        raise RecipeError(f"distill.teacher {name!r} is a classifier, which predicts no tokens. Name a language model.")
    check_quantization(recipe, config, name)
    return config


def teacher_tokenizer(recipe: Recipe, teacher: PreTrainedConfig, student: PreTrainedConfig) -> Any:
    """Raises unless its ids mean what the student's do."""
    tokenizer, name = load_pretrained(AutoTokenizer, recipe, recipe.distill.teacher), recipe.distill.teacher
    if difference := token_difference(teacher, tokenizer, student, load_pretrained(AutoTokenizer, recipe)):
        also = ", and add no token to it with model.special_tokens" * bool(recipe.model.special_tokens)
        raise RecipeError(
            f"distill.teacher {name!r} is compared with the student id by id, but {difference}. Name a teacher with "
            f"the student's tokenizer{also}."
        )
    return tokenizer


def check_context(recipe: Recipe, teacher: PreTrainedConfig, student: PreTrainedConfig) -> None:
    """Rotary positions would take any length without a word. The samples are checked against the student's context."""
    longest = min(recipe.data.max_length, context_length(student) or recipe.data.max_length)
    if has_rope(teacher) and (limit := context_length(teacher) or longest) < longest:
        raise RecipeError(
            f"A sample may have {longest:,} tokens, but the context of distill.teacher {recipe.distill.teacher!r} is "
            f"{limit:,}. Set data.max_length to {limit} or less, or extend the context in the teacher's config.json."
        )
