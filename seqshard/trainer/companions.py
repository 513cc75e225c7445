"""What a recipe's method needs beside the trained model: a reference model, and rewards."""

from pathlib import Path
from typing import Any

from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    TrainingArguments,
    set_seed,
)

from seqshard.trainer.inputs import load_pretrained
from seqshard.trainer.methods.reward_functions import import_reward
from seqshard.trainer.models import is_reward_model, load_model
from seqshard.trainer.recipe import Recipe, RecipeError


class Companions:
    """Construction finds all that is quick to find, so that a wrong name fails before any model is loaded."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        try:
            self._functions = [import_reward(path) for path in recipe.rl.reward_functions or ()]
        except ValueError as error:
            raise RecipeError(f"rl.reward_functions: {error}") from None
        self._judges = [self._describe(name) for name in recipe.rl.reward_models or ()]
        self.models: list[PreTrainedModel] = []

    def _describe(self, name: str) -> tuple[str, PreTrainedConfig, Any]:
        if (Path(name) / "adapter_config.json").is_file():
            raise RecipeError(
                f"rl.reward_models {name!r} is an adapter. Train it with lora.merge, and name the merged model."
            )
        config = load_pretrained(AutoConfig, self._recipe, name)
        if not is_reward_model(config):
            raise RecipeError(
                f"rl.reward_models {name!r} is not a sequence classifier with one label, so its scores would be "
                "random. Train it with method: reward first."
            )
        return name, config, load_pretrained(AutoTokenizer, self._recipe, name)

    def load(self, auto_class: Any, config: PreTrainedConfig, args: TrainingArguments) -> dict[str, Any]:
        """The trainer's keyword arguments. `auto_class` and `config` are the trained model's."""
        recipe, options = self._recipe, dict[str, Any]()
        for name, own, _ in self._judges:
            self.models.append(load_model(AutoModelForSequenceClassification, recipe, own, args, name))
        if recipe.is_online:
            tokenizers = [tokenizer for _, _, tokenizer in self._judges]
            options["rewards"] = [*self._functions, *zip(self.models, tokenizers, strict=True)]
        if recipe.needs_reference_model:
            set_seed(recipe.train.seed)  # as for the trained model, in case the checkpoint lacks a weight
            options["reference_model"] = load_model(auto_class, recipe, config, args)
            self.models.append(options["reference_model"])
        return options
