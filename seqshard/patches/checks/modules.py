"""Refuse, by name, any part of a model that is not known to be exact on a shard. Reads no weight."""

import sys
from collections.abc import Container, Iterable, Mapping
from inspect import currentframe, unwrap
from types import FunctionType
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.loss import loss_utils
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from seqshard.errors import UnsupportedModelError
from seqshard.patches.attention import AttentionConfig
from seqshard.patches.checks.authors import is_from, name_of
from seqshard.patches.device_map import forward_attribute
from seqshard.patches.families.base import FAMILIES, Family, VisionFamily, registered_family
from seqshard.patches.liger import MODEL_FORWARDS, TOKEN_WISE_MODULES
from seqshard.patches.pipeline.stage import StandIn
from seqshard.patches.routers import routed_layers
from seqshard.patches.state import is_overridden, is_patched
from seqshard.patches.structure import (
    decoder_within,
    encoder_host,
    head_features,
    head_of,
    idle_modules,
    is_classifier,
    is_packed,
    output_vocabulary,
    vision_family,
)

_REMEDY = "Train it without seqshard, or add the family: docs/design.md."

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
    "seqshard.patches.quantized",
    "torch.distributed.algorithms._checkpoint",
    "transformers.activations",
    "transformers.pytorch_utils",
)
_WITHIN_AN_IMAGE = tuple(f"torch.nn.modules.{name}" for name in ("activation", "conv", "normalization", "pooling"))
# These wrap or replace a forward to move its inputs, to record its outputs, or to run the same operation faster.
_FORWARD_WRAPPERS = ("accelerate", "contextlib", "kernels", "seqshard", "torch", "transformers", *TOKEN_WISE_MODULES)
# transformers names its classes by role. These mix tokens only through children, which are inspected too.
_TOKEN_WISE_ROLES = ("Block", "Decoder", "Embedding", "Layer", "Linear", "MLP", "Model", "Norm", "NormGated")
_EXPERT_ROLES = ("Experts", "MoE", "Moe")
# What a family knows about a decoder, and no module of it shows.
_UNSEEN = ("mask_chunk", "mask_window", "module_forward", "objection", "split_obstacle")
_EXPERT_PARALLEL_PACKAGES = ("deepspeed.moe", "deepspeed.module_inject.auto_ep")


def family_of(model: PreTrainedModel) -> Family:
    """The model's family, once the model is known to be exact under it."""
    model_type = model.config.model_type
    family = registered_family(model)
    decoder = family.decoder(model)
    if model_type not in FAMILIES and not _is_bare_decoder(decoder) and not model.config.is_encoder_decoder:
        raise _unregistered(model)  # transformers guessed its decoder wrong, so no module of that is to blame
    check_modules(model, family)
    if "_loss_function" in vars(model):
        check_loss(model)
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
    for member in _UNSEEN:
        if getattr(inner, member) not in (getattr(Family, member), getattr(type(family), member)):
            raise UnsupportedModelError(
                f"{type(model).__name__} holds a {type(decoder).__name__}, and its family lacks what {inner.__name__} "
                f"knows about that decoder. Register one that derives from both: docs/design.md."
            )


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
            "Override decoder in its family: docs/design.md."
        )
    is_stock_class = _forward_owner(model).__module__.startswith(_home(decoder))
    if not is_stock_class or not _is_as_written(model, type(model).forward, MODEL_FORWARDS):
        raise UnsupportedModelError(
            f"{type(model).__name__} has a forward of its own, which the fused head would pass over. "
            "Parallelize the stock class, and build your loss from output_log_probs=True."
        )
    _check_unsplit_layers(model)
    backbone = family.backbone(model)
    if is_patched(model) and not (is_patched(backbone) and is_patched(decoder)):
        raise _added_late(f"The {type(backbone).__name__}")
    check_backbone(backbone, family, next(name for name, module in model.named_modules() if module is backbone))
    if is_classifier(model):  # its head runs on a shard, too
        _check_token_wise(model.score.named_modules(prefix="score"), family, _home(decoder))
    elif (rows := head_features(model)[1]) is not None and rows < output_vocabulary(model.config):
        raise UnsupportedModelError(
            f"The head predicts {rows} tokens, but the config's vocabulary has {output_vocabulary(model.config)}, so a "
            "target could lie beyond it. Change the vocabulary with resize_token_embeddings."
        )


def check_backbone(backbone: Any, family: Family, prefix: str = "") -> None:
    """Of all that a call of the backbone, or of the decoder, runs on a shard."""
    decoder, modules = decoder_within(backbone, family), dict(backbone.named_modules(prefix=prefix))
    attentions = [*filter(is_attention, decoder.modules()), *varlen_attentions(backbone, family)]
    check_settings(decoder, family, attentions)
    vision = vision_family(backbone, family)
    parts = vision.encoder_modules(backbone) if vision and encoder_host(backbone, family) is not None else ()
    encoder = {module for part in parts for module in part.modules()}
    # A mixer's own forward reads its convolution's weight, and never calls it.
    mixers = [module for module in decoder.modules() if family.mixer_forward(module)]
    convolutions = {child for mixer in mixers for child in mixer.modules() if type(child).forward is nn.Conv1d.forward}
    if is_patched(backbone):
        entries = {backbone, decoder, *mixers, *routed_layers(decoder, family)}
        _check_still_patched(modules, entries | set(filter(family.module_forward, decoder.modules())), set(attentions))
    uncalled = convolutions | idle_modules(decoder, family)
    held = {backbone, *decoder.modules(), *encoder} - uncalled
    _check_token_wise(((name, one) for name, one in modules.items() if one in held), family, _home(decoder), encoder)


def varlen_attentions(root: Any, family: Family) -> list[nn.Module]:
    """Those of the encoders that attend through seqshard's kernels. The others keep their stock function."""
    if not isinstance(family, VisionFamily) or encoder_host(root, family) is None:
        return []
    towers = (encoder.modules(root)[0] for encoder in family.encoders(root.config) if encoder.is_varlen)
    return [module for tower in towers for module in tower.modules() if is_attention(module)]


def _home(decoder: nn.Module) -> tuple[str, ...]:
    """The model's own file is trusted as transformers' files are: whoever registered the family vouched for it."""
    return "transformers.", _forward_owner(decoder).__module__


def _check_token_wise(
    modules: Iterable[tuple[str, nn.Module]], family: Family, home: tuple[str, ...], encoder: Container[nn.Module] = ()
) -> None:
    for name, module in modules:
        if _has_foreign_forward(module, family, home):
            raise UnsupportedModelError(
                f"{name or 'The decoder'} ({type(module).__name__}) has had its forward replaced by one that may mix "
                "tokens, so a shard could give wrong results. If it treats each token alone, wrap it in "
                "seqshard.token_wise. Otherwise undo the replacement."
            )
        if is_packed(module) and getattr(getattr(module, "state", None), "threshold", None):
            raise UnsupportedModelError(
                f"{name} ({type(module).__name__}) picks its outlier columns from all tokens of a matmul, so a token's "
                "result would depend on its shard and on other documents. Load the model with llm_int8_threshold=0, "
                "or in 4 bits."
            )
        if reason := _objection(module, family, home, module in encoder):
            raise UnsupportedModelError(f"{name} ({type(module).__name__}) {reason}. {_REMEDY}")


def _check_still_patched(
    modules: Mapping[str, nn.Module], entries: Container[nn.Module], attentions: Container[nn.Module]
) -> None:
    """A token mixer without our forward or our attention function runs on its shard alone, and raises nothing."""
    for name, module in modules.items():
        described = f"{name or 'the decoder'} ({type(module).__name__})"
        lacks_attention = module in attentions and not isinstance(module.config, AttentionConfig)
        if lacks_attention or (module in entries and not is_patched(module)):
            raise _added_late(described)
        if is_patched(module) and not is_overridden(vars(module).get(forward_attribute(module))):
            raise UnsupportedModelError(
                f"The forward of {described} was replaced after parallelize, so it would see only its own shard. "
                "Leave use_kernels off, and undo any other patch of that layer."
            )


def _added_late(described: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{described} was added after parallelize, so it would see only its own shard. "
        "Call unparallelize, then parallelize again."
    )


def check_settings(decoder: Any, family: Family, attentions: Iterable[nn.Module]) -> None:
    """What a config or one of transformers' registries may change without a trace on any module."""
    if objection := family.objection(decoder.config):
        raise UnsupportedModelError(objection)
    if getattr(decoder.config, "layerdrop", 0):
        raise UnsupportedModelError(
            "layerdrop would have the ranks skip different layers, and wait for each other. Set it to 0."
        )
    for module in attentions:
        _check_attention_function(module)


def _check_attention_function(module: Any) -> None:
    """Ours takes the place of the function that the config names, and of its mask, so those must be the stock ones."""
    name = getattr(module.config, "shared_config", module.config)._attn_implementation
    file = unwrap(type(module).forward).__globals__
    functions = {
        "attention": file.get("ALL_ATTENTION_FUNCTIONS", {}).get(name, file.get("eager_attention_forward")),
        "mask": ALL_MASK_ATTENTION_FUNCTIONS.get(name),
    }
    for role, function in functions.items():
        if function is not None and not _is_stock(function, _package_of(module)):
            raise UnsupportedModelError(
                f"{type(module).__name__} uses a custom {role} function ({name_of(function)}, as {name!r}), but "
                "seqshard attends across shards with its own, and would never call it. Load the model with an "
                "attn_implementation that is transformers' own, or train it without seqshard."
            )


def check_loss(model: PreTrainedModel) -> None:
    """The fused head computes the stock cross-entropy, and never calls `loss_function`."""
    is_unset = getattr(model, "loss_type", None) is None and not hasattr(model, "_loss_function")
    # The property would warn, as it does for GPT-2, of a loss_type that nobody set.
    is_default = is_unset and type(model).loss_function is PreTrainedModel.loss_function
    function = loss_utils.LOSS_MAPPING["ForCausalLM"] if is_default else model.loss_function
    if not _is_stock(function) or function.__name__ != "ForCausalLMLoss":
        raise UnsupportedModelError(
            f"model.loss_function was replaced by {name_of(function)}, directly or through loss_type or LOSS_MAPPING, "
            "but the fused head builds no logits to give it. Undo that, and build your loss from output_log_probs=True."
        )


def _is_stock(function: Any, *packages: str) -> bool:
    """A partial of a stock function has other settings."""
    return isinstance(function, FunctionType) and is_from(function, ("contextlib", "torch", "transformers", *packages))


def check_wrapper(wrapper: Any) -> None:
    """`wrapper` is the model, or PEFT's around it."""
    if any(config.is_prompt_learning for config in getattr(wrapper, "peft_config", {}).values()):
        raise UnsupportedModelError(
            "PEFT's prompt learning drops position_ids and adds tokens to each row, so documents would merge "
            "and targets be miscounted. Use LoRA."
        )


def check_callers() -> None:
    """A model does not know what wraps it, nor a decoder its model, so only the stack shows these."""
    frame = currentframe() if "peft" in sys.modules or MODEL_FORWARDS in sys.modules else None
    while frame := frame and frame.f_back:
        file = frame.f_globals.get("__name__", "")
        if file == "peft.peft_model":
            check_wrapper(frame.f_locals.get("self"))
        elif file.startswith(MODEL_FORWARDS):
            raise UnsupportedModelError(
                "Liger has replaced the forward of this parallelized model, so each rank would run the head on the "
                "full sequence, and predict across documents. Call parallelize again, or apply Liger with "
                "fused_linear_cross_entropy=False."
            )


def _check_unsplit_layers(model: PreTrainedModel) -> None:
    """Only the mesh may split the experts, and nothing the heads."""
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
            "This model uses another library's expert parallelism, whose gradients would not be averaged as the "
            "mesh's are. Load it without ep_size, enable_expert_parallel or DeepSpeed's expert_parallel, and pass ep "
            "to seqshard.init_mesh."
        )
    if (settings.get("tp_size") or 1) > 1:
        raise UnsupportedModelError(
            "This model uses tensor parallelism, whose ranks must all have the same tokens, but each SP rank has "
            "its own. Load it without tp_size or tp_plan, and shard its weights with FSDP2 or ZeRO-3."
        )


def _has_foreign_forward(module: nn.Module, family: Family, home: tuple[str, ...]) -> bool:
    """On the instance, or on its class."""
    forwards = type(module).forward, vars(module).get(forward_attribute(module))
    is_vouched_for = _forward_owner(module).__name__ in family.token_wise
    return not is_vouched_for and not all(_is_as_written(module, forward, *home) for forward in forwards)


def _is_as_written(module: nn.Module, forward: Any, *others: str) -> bool:
    return is_from(forward, (_package_of(module), *_FORWARD_WRAPPERS, *others))


def _package_of(module: nn.Module) -> str:
    return _forward_owner(module).__module__.partition(".")[0]


def _objection(module: nn.Module, family: Family, home: tuple[str, ...], in_encoder: bool) -> str | None:
    owner = _forward_owner(module)
    # A rank's encoder gets entire frames, so it may mix their patches, as long as it keeps the frames apart.
    if in_encoder and owner.__module__.startswith((*home, *_WITHIN_AN_IMAGE)):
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
