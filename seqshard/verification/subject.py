"""What is to be checked, and how each rank builds it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from seqshard.parallel.mesh import Mesh
from seqshard.patches.activations.recompute import enable_checkpointing
from seqshard.patches.families.base import VisionFamily, registered_family
from seqshard.patches.liger import apply_liger_layers
from seqshard.patches.parallelize import compile_layers, freeze_unreached, parallelize
from seqshard.patches.structure import auto_class_of, is_quantised, transformers_model
from seqshard.pretrained import from_pretrained
from seqshard.recipe.adapter import freeze_and_adapt, freeze_encoders
from seqshard.recipe.quantization import load_packed, pack, unpack
from seqshard.recipe.schema import ModelSection, Recipe
from seqshard.recipe.vocabulary import fit_vocabulary
from seqshard.verification.tiny import on_meta, random_model, randomise


@dataclass(frozen=True)
class Subject:
    config: PreTrainedConfig
    options: ModelSection
    length: int
    has_weights: bool = False
    recipe: Recipe | None = None
    packed: str | None = None
    """The bitsandbytes type in which the recipe's run holds its linear layers."""
    media: tuple[str, ...] | None = None
    """The kinds that the recipe's run trains on. By default, all that the model takes."""

    @property
    def smaller(self) -> str:
        """The remedy for too little memory."""
        return "Check its architecture with --tiny." if self.has_weights else "Lower sp."

    def stock_model(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        """In training mode, and the same on every rank."""
        model = self._loaded(device) if self.has_weights else self._random()
        if self.recipe is not None:
            fit_vocabulary(model, self.recipe)
        if dtype == torch.float64:
            if self.packed:  # bitsandbytes has no fp64, and these are the same values
                unpack(model, torch.float32)
            model.set_experts_implementation("eager")  # the grouped matmul has no fp64
        if self.has_weights:
            _checkpoint_encoders(model)
        if self.recipe is not None:
            model = self._trainable(model, self.recipe)
        # `to` would also cast a complex buffer, such as Llama 4's rotary table.
        return (model.double() if dtype == torch.float64 else model.float()).to(device).train()

    def _trainable(self, model: Any, recipe: Recipe) -> nn.Module:
        if recipe.lora.rank is None:
            freeze_encoders(model, () if recipe.vision.freeze_tower else self.media)
            return model
        weights = dict(model.named_parameters())
        unreached = [weights[name] for name in freeze_unreached(model)]
        # A reward adapter's head has no place in the language model that is checked.
        reads_adapter = self.has_weights and recipe.method != "reward"
        adapted = freeze_and_adapt(model, recipe, with_weights=reads_adapter, kinds=self.media)
        for weight in unreached:  # they get no adapter, and the stock model is to show that they need none
            weight.requires_grad_(True)
        # A new adapter's second matrix is 0, and so would be the first one's gradient.
        return randomise(adapted, only="lora_")

    def without_kernels(self) -> "Subject":
        """They have no fp64."""
        plain = {"loss_backend": "torch", "attention_kernel": "auto", "liger_layers": False, "compile_layers": False}
        return replace(self, options=self.options.model_copy(update=plain))

    def _random(self) -> Any:
        model = random_model(self.config)
        return pack(model, self.recipe, self.packed, torch.float32) if self.recipe and self.packed else model

    def _loaded(self, device: torch.device) -> Any:
        torch.manual_seed(0)  # for any weight that the checkpoint lacks
        options = {"config": self.config, "dtype": torch.float32, "attn_implementation": "eager"}
        load = partial(load_named, auto_class_of(self.config), self.options, **options)
        if not self.packed and not is_quantised(self.config):
            return load()
        return load_packed(load, on_meta(self.config), self.recipe, device=device, compute_dtype=torch.float32)

    def parallelized(self, model: nn.Module, mesh: Mesh) -> nn.Module:
        options, inner = self.options, transformers_model(model)
        settings = options.parallelize_options()
        if options.tile_tokens:  # a shard must hold several
            settings["tile_tokens"] = min(options.tile_tokens, self.length // mesh.sp_size // 2)
        parallelize(model, mesh, **settings)
        freeze_unreached(inner)  # as a recipe does, for the encoders of a model that trains on text only
        if options.activation_checkpointing:
            enable_checkpointing(inner)
        if options.liger_layers:
            apply_liger_layers(inner, mesh.device, None)
        if options.compile_layers:
            compile_layers(inner)
        return model


def _checkpoint_encoders(model: PreTrainedModel) -> None:
    """With eager attention, the 4,096 patches of one Gemma 3 image would keep some 30 GiB of scores for backward."""
    family = registered_family(model)
    for module in family.encoder_modules(model) if isinstance(family, VisionFamily) else ():
        if isinstance(module, PreTrainedModel) and module.supports_gradient_checkpointing:
            module.gradient_checkpointing_enable({"use_reentrant": False})


def load_named(auto_class: Any, model: ModelSection, **options: Any) -> Any:
    return from_pretrained(
        auto_class,
        model.name,
        revision=model.revision,
        trust_remote_code=model.trust_remote_code,
        how_to_trust="pass --trust-remote-code",
        expected="a hub name, a folder with a transformers model, or a recipe that ends in .yaml",
        **options,
    )


def without_noise(config: PreTrainedConfig) -> PreTrainedConfig:
    """Turns dropout and jitter off in place: each rank draws its own, so no two runs could be compared."""
    for name, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig):
            without_noise(value)
        elif isinstance(value, float) and name != "layerdrop" and ("drop" in name or "jitter" in name):
            setattr(config, name, 0.0)
    return config
