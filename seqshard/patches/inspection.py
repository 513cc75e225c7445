"""Refuse, by name, any part of a model that is not known to be exact on a shard. Reads no weight."""

from inspect import unwrap
from types import MethodType
from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from seqshard.errors import UnsupportedModelError
from seqshard.patches.family import FAMILIES, Family, registered_family
from seqshard.patches.liger import TOKEN_WISE_MODULES, check_not_called_by_liger
from seqshard.patches.placement import check_placement, forward_attribute
from seqshard.patches.routing import routed_layers
from seqshard.patches.stage import StandIn
from seqshard.patches.state import is_patched, patch_of
from seqshard.patches.vision import VisionFamily

_REMEDY = "Train it without seqshard, or add the family: docs/families.md."

# `nn.Module` stands for containers, which have no forward.
_TOKEN_WISE_CLASSES = (
    *(nn.Module, nn.Sequential, nn.Identity, nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout),
    StandIn,
    *(nn.GELU, nn.Mish, nn.ReLU, nn.Sigmoid, nn.SiLU, nn.Tanh),
)
_TOKEN_WISE_PACKAGES = (
    "bitsandbytes.nn",
    *TOKEN_WISE_MODULES,
    "peft.tuners.lora",
    "peft.tuners.trainable_tokens",
    "peft.utils.other",
    "torch.distributed.algorithms._checkpoint",
    "transformers.activations",
    "transformers.pytorch_utils",
)
# These set an instance's forward to move its inputs, or to run the same operation faster.
_FORWARD_WRAPPERS = ("accelerate.", "seqshard.", "torch.", *TOKEN_WISE_MODULES)
# transformers names its classes by role. These mix tokens only through children, which are inspected too.
_TOKEN_WISE_ROLES = ("Block", "Decoder", "Embedding", "Layer", "Linear", "MLP", "Model", "Norm", "NormGated")
_EXPERT_ROLES = ("Experts", "MoE", "Moe")
_EXPERT_PARALLEL_PACKAGES = ("deepspeed.moe", "deepspeed.module_inject.auto_ep")


def family_of(model: PreTrainedModel) -> Family:
    """The model's family, once the model is known to be exact under it."""
    model_type = model.config.model_type
    family = registered_family(model)
    decoder = family.decoder(model)
    if model_type not in FAMILIES and not _is_bare_decoder(decoder) and not model.config.is_encoder_decoder:
        raise _unregistered(model)  # transformers guessed its decoder wrong, so no module of that is to blame
    check_modules(model, family)
    # Modules alone do not show everything: a model may define its window only in a mask, for one.
    if model_type not in FAMILIES:
        raise _unregistered(model)
    _check_borrowed_decoder(decoder, model, family)
    return family


def _unregistered(model: Any) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{type(model).__name__} (model type {model.config.model_type!r}) belongs to no registered family, so it is "
        f"not known to be exact on a shard. {_REMEDY}"
    )


def _is_bare_decoder(decoder: nn.Module) -> bool:
    has_head = isinstance(decoder, PreTrainedModel) and decoder.get_output_embeddings() is not None
    return hasattr(decoder, "config") and not has_head


def _check_borrowed_decoder(decoder: Any, model: PreTrainedModel, family: Family) -> None:
    """A model such as LLaVA takes whichever decoder its config names."""
    if _forward_owner(decoder).__module__ == type(model).__module__:
        return
    model_type = decoder.config.model_type
    if (inner := FAMILIES.get(model_type) or FAMILIES.get(model_type.removesuffix("_text"))) is None:
        raise _unregistered(decoder)
    for member in ("mask_window", "objection", "split_obstacle"):  # what no module of the decoder shows
        if getattr(inner, member) not in (getattr(Family, member), getattr(type(family), member)):
            raise UnsupportedModelError(
                f"{type(model).__name__} holds a {type(decoder).__name__}, and its family lacks what {inner.__name__} "
                f"knows about that decoder. Register one that derives from both: docs/families.md."
            )


def is_classifier(model: PreTrainedModel) -> bool:
    """Whether the model's forward is transformers' own for scoring a sequence by its last token."""
    names = (cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("transformers."))
    return hasattr(model, "score") and any(name.endswith("ForSequenceClassification") for name in names)


def is_saved_classifier(config: PreTrainedConfig) -> bool:
    """Whether the checkpoint that this config came from has a classifier's head."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def head_of(model: PreTrainedModel) -> nn.Module:
    return model.score if is_classifier(model) else model.get_output_embeddings()


def output_vocabulary(config: PreTrainedConfig) -> int:
    """The tokens that can be a target. Apertus 1.5 predicts fewer than it reads."""
    text = config.get_text_config()
    return getattr(text, "output_vocab_size", None) or text.vocab_size


def is_quantised(config: PreTrainedConfig) -> bool:
    return any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))


def is_remote(instance: object) -> bool:
    """Whether its class came with a model, and not with transformers."""
    return type(instance).__module__.startswith("transformers_modules.")


def auto_class_of(config: PreTrainedConfig) -> Any:
    """The one that loads a whole checkpoint, with its tower if it has one."""
    sees = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return AutoModelForImageTextToText if sees else AutoModelForCausalLM


def switches_of(layer: nn.Module) -> tuple[Any, ...]:
    """Each module's class, and the settings that may choose its path. Layers that run alike have equal ones."""
    return tuple(
        (name, type(module), *(pair for pair in vars(module).items() if isinstance(pair[1], bool | str | None)))
        for name, module in layer.named_modules()
    )


def weights_without_gradient(model: PreTrainedModel, family: Family) -> dict[str, nn.Parameter]:
    """Those that a forward uses, but that the stock loss never reaches."""
    whole = {weight for module in filter(family.takes_no_gradient, model.modules()) for weight in module.parameters()}
    return {
        name: weight
        for name, weight in model.named_parameters()
        if weight in whole or name.rpartition(".")[2] in family.routing_biases
    }


def freeze_unreached(model: PreTrainedModel) -> None:
    """Freeze what no loss reaches, such as a tower that text passes by. DDP would wait for its gradient."""
    family = registered_family(model)
    unreached = set(weights_without_gradient(model, family).values())
    # Without a head, `parallelize` will refuse the model.
    if not isinstance(family, VisionFamily) and (head := head_of(model)) is not None:
        unreached |= set(model.parameters()) - {*family.decoder(model).parameters(), *head.parameters()}
    for weight in unreached:
        weight.requires_grad_(False)


def check_modules(model: PreTrainedModel, family: Family) -> None:
    decoder = family.decoder(model)
    if head_of(model) is None or decoder is model or model.config.is_encoder_decoder:
        raise UnsupportedModelError(
            f"{type(model).__name__} is not a decoder with a language-model head, nor a sequence classifier. Load the "
            "model with AutoModelForCausalLM, AutoModelForImageTextToText or AutoModelForSequenceClassification."
        )
    if not hasattr(decoder, "config"):
        raise UnsupportedModelError(
            f"The decoder of {type(model).__name__} was taken to be a {type(decoder).__name__}, which has no config. "
            "Override decoder in its family: docs/families.md."
        )
    # The model's own file is trusted as transformers' files are: whoever registered the family vouched for it.
    home = ("transformers.", _forward_owner(decoder).__module__)
    if not _forward_owner(model).__module__.startswith(home):
        raise UnsupportedModelError(
            f"{type(model).__name__} has a forward of its own, which the fused head would pass over. "
            "Parallelize the stock class, and build your loss from output_log_probs=True."
        )
    if "_loss_function" in vars(model):
        raise UnsupportedModelError(
            "model.loss_function was replaced, but the fused head builds no logits to give it. "
            "Build your loss from output_log_probs=True."
        )

    if objection := family.objection(decoder.config):
        raise UnsupportedModelError(objection)
    if getattr(decoder.config, "layerdrop", 0):
        raise UnsupportedModelError(
            "layerdrop would have the ranks skip different layers, and wait for each other. Set it to 0."
        )

    _check_whole_layers(model)
    if is_patched(model):
        check_placement(model, patch_of(model).mesh)
    backbone = family.backbone(model)
    tower = set(family.tower(model).modules()) if isinstance(family, VisionFamily) else set()
    # A mixer's own forward reads its convolution's weight, and never calls it.
    mixers = [module for module in decoder.modules() if family.mixer_forward(module)]
    convolutions = {child for mixer in mixers for child in mixer.modules() if type(child).forward is nn.Conv1d.forward}
    prefix = next(name for name, module in model.named_modules() if module is backbone)
    for name, module in backbone.named_modules(prefix=prefix):
        if module not in convolutions and (reason := _objection(module, family, home, module in tower)):
            raise UnsupportedModelError(f"{name} ({type(module).__name__}) {reason}. {_REMEDY}")
    if is_patched(model) and not all(map(is_patched, (*mixers, *routed_layers(decoder, family)))):
        raise UnsupportedModelError(
            "A recurrent or routed layer was added after parallelize, so it would see only its own shard. "
            "Call unparallelize, then parallelize again."
        )
    rows = getattr(head_of(model), "out_features", None)
    if not is_classifier(model) and rows is not None and rows < output_vocabulary(model.config):
        raise UnsupportedModelError(
            f"The head predicts {rows} tokens, but the config's vocabulary has {output_vocabulary(model.config)}, so a "
            "target could lie beyond it. Change the vocabulary with resize_token_embeddings."
        )


def check_still_patched(root: nn.Module, modules: dict[str, nn.Module] | None = None) -> None:
    """A recurrent layer that has lost its forward runs on its shard alone, and raises nothing."""
    check_not_called_by_liger()
    modules = modules or dict(root.named_modules())
    check_placement(root, patch_of(root).mesh, modules)  # a device_map may come after parallelize
    for name, module in modules.items():
        is_layer = is_patched(module) and not isinstance(module, PreTrainedModel)
        if is_layer and isinstance(vars(module).get(forward_attribute(module)), MethodType | None):
            raise UnsupportedModelError(
                f"The forward of {name} ({type(module).__name__}) was replaced after parallelize, so it would see "
                "only its own shard. Leave use_kernels off, and undo any other patch of that layer."
            )


def _check_whole_layers(model: PreTrainedModel) -> None:
    """Every rank must hold all experts and all heads, if only while their layer runs."""
    settings = getattr(model.config, "distributed_config", None)
    settings = settings if isinstance(settings, dict) else getattr(settings, "__dict__", {})
    if (
        settings.get("enable_expert_parallel")
        or (settings.get("ep_size") or 1) > 1
        or any(
            getattr(module, "_is_expert_parallel", False)
            or type(module).__module__.startswith(_EXPERT_PARALLEL_PACKAGES)
            for module in model.modules()
        )
    ):
        raise UnsupportedModelError(
            "This model uses expert parallelism, which seqshard does not support: ranks would hold different "
            "experts, and their gradients could not be averaged over all ranks. Load it without ep_size, "
            "enable_expert_parallel or DeepSpeed's expert_parallel, and shard its weights with FSDP2 or ZeRO-3."
        )
    if (settings.get("tp_size") or 1) > 1:
        raise UnsupportedModelError(
            "This model uses tensor parallelism, whose ranks must all have the same tokens, but each SP rank has "
            "its own. Load it without tp_size or tp_plan, and shard its weights with FSDP2 or ZeRO-3."
        )


def _objection(module: nn.Module, family: Family, home: tuple[str, ...], in_tower: bool) -> str | None:
    owner = _forward_owner(module)
    replacement = vars(module).get(forward_attribute(module))
    is_own = getattr(replacement, "__func__", None) is type(module).forward
    if replacement and not is_own and owner.__name__ not in family.token_wise:
        function = getattr(replacement, "func", replacement)  # of a partial
        if not getattr(function, "__module__", "").startswith((*home, *_FORWARD_WRAPPERS)):
            return "has had its forward replaced by one that may mix tokens, so a shard could give wrong results"
    # A rank's tower gets whole frames, so it may mix their patches, as long as it keeps the frames apart.
    if in_tower and (owner in (nn.Conv2d, nn.Conv3d) or owner.__module__.startswith(home)):
        return None
    if family.mixer_forward(module) and owner.__module__.startswith(home):
        return None
    if is_attention(module):
        if not getattr(module, "is_causal", True) or getattr(module.config, "is_causal", None) is False:
            return "is not causal self-attention, the only kind that seqshard can split"
        return None
    if any("ALora" in type(variant).__name__ for variant in getattr(module, "lora_variant", {}).values()):
        return "has an activated LoRA, which counts tokens from the end of a row that a shard does not hold"
    if (
        owner in _TOKEN_WISE_CLASSES
        or owner.__name__ in family.token_wise
        or owner.__module__.startswith(_TOKEN_WISE_PACKAGES)
        or family.is_router(module)
        or (family.router is not None and owner.__module__.startswith(home) and owner.__name__.endswith(_EXPERT_ROLES))
        or (owner.__module__.startswith(home) and owner.__name__.endswith(_TOKEN_WISE_ROLES))
    ):
        return None
    return "may mix tokens, and seqshard has no exchange for it, so a shard could give wrong results"


def is_attention(module: nn.Module) -> bool:
    """Whether the module looks up its attention function by its config, where seqshard can step in."""
    code = getattr(unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names and "config" in vars(module)


def _forward_owner(module: nn.Module) -> type:
    """The class that wrote the forward. FSDP2 swaps in a subclass, and transformers gives that a wrapper."""
    forward = unwrap(type(module).forward)
    return next(cls for cls in type(module).__mro__[::-1] if unwrap(vars(cls).get("forward", cls)) is forward)
