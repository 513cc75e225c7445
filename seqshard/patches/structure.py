"""Find the parts of a stock model: its decoder, its layers and its head. Reads no weight, and changes nothing."""

from collections import Counter
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from seqshard.errors import UnsupportedModelError
from seqshard.patches.arguments import takes
from seqshard.patches.families.base import Family, VisionFamily
from seqshard.patches.vision.encoder import host_within

EXPERT_SHARE = "_seqshard_expert_share"
_FROZEN = "_seqshard_frozen"


def transformers_model(model: nn.Module) -> PreTrainedModel:
    """The model itself, or the one inside a wrapper such as PEFT's."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
    raise UnsupportedModelError(
        f"{type(model).__name__} is not a transformers model, and holds none. Load the model with AutoModelForCausalLM."
    )


def vision_family(backbone: nn.Module, family: Family) -> VisionFamily | None:
    """`family`, if this backbone holds a vision encoder. The text decoder of a vision-language model holds none."""
    return family if isinstance(family, VisionFamily) and takes(backbone, "pixel_values") else None


def encoder_host(root: nn.Module, family: Family) -> Any:
    """The module with the encoders that a call of `root` runs, or None. It is the backbone, or else the model.

    A script may have deleted an encoder to save memory. The model then trains on text only.
    """
    if (vision := vision_family(host := host_within(root), family)) is None:
        return None
    return host if all(encoder.is_in(host) for encoder in vision.encoders(host.config)) else None


def base_of(module: Any) -> Any:
    """The module itself, or the one within PEFT's wrappers."""
    return module.get_base_layer() if hasattr(type(module), "get_base_layer") else module


def has_split_experts(root: nn.Module) -> bool:
    return any(EXPERT_SHARE in vars(module) for module in root.modules())


def has_sharded_weights(root: nn.Module) -> bool:
    """Whether FSDP2, ZeRO-3 or expert parallelism makes its call a collective of all replicas."""
    return any(isinstance(module, FSDPModule) or EXPERT_SHARE in vars(module) for module in root.modules()) or any(
        hasattr(weight, "ds_id") for weight in root.parameters()
    )


def backbone_of(root: Any, family: Family) -> Any:
    """`root` is a model with a head, or else a backbone or a decoder itself."""
    has_head = is_classifier(root) or (isinstance(root, PreTrainedModel) and root.get_output_embeddings() is not None)
    return family.backbone(root) if has_head else root


def decoder_within(backbone: Any, family: Family) -> Any:
    """`backbone` may also be the decoder itself."""
    return family.decoder(backbone) if vision_family(backbone, family) else backbone


def layer_list(stack: nn.Module) -> nn.ModuleList:
    """Where a decoder or a vision encoder keeps its layers: the list that holds the most modules, or an empty one.

    Its own `layers` come first, because Phi-4's decoder also holds a larger audio encoder.
    """
    if isinstance(own := getattr(stack, "layers", None), nn.ModuleList):
        return own
    lists = (module for module in stack.modules() if isinstance(module, nn.ModuleList))
    return max(lists, key=lambda layers: len(list(layers.modules())), default=nn.ModuleList())


def layers_of(stack: nn.Module) -> list[Any]:
    """The layers in that list that transformers can checkpoint, without any wrapper and without other stages' own."""
    return [module for module in layer_list(stack).modules() if isinstance(module, GradientCheckpointingLayer)]


def idle_modules(root: nn.Module, family: Family) -> set[nn.Module]:
    """Those that the family calls `idle`, with all that they hold."""
    idle = set[nn.Module]()
    for name, module in root.named_modules() if family.idle else ():
        if {name.rpartition(".")[2], *(cls.__name__ for cls in type(module).__mro__)}.intersection(family.idle):
            idle.update(module.modules())
    return idle


def switches_of(layer: nn.Module) -> tuple[Any, ...]:
    """Each module's class, and the settings that may choose its path. Layers that run alike have equal ones."""
    return tuple(
        (name, type(module), *(pair for pair in vars(module).items() if isinstance(pair[1], bool | str | None)))
        for name, module in layer.named_modules()
    )


def is_classifier(model: PreTrainedModel) -> bool:
    """Whether the model's forward is transformers' own for scoring a sequence by its last token."""
    names = (cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("transformers."))
    return hasattr(model, "score") and any(name.endswith("ForSequenceClassification") for name in names)


def head_of(model: PreTrainedModel) -> nn.Module:
    return model.score if is_classifier(model) else model.get_output_embeddings()


def head_features(model: PreTrainedModel) -> tuple[int, int | None]:
    """The head's width, and its rows if it states them."""
    head: Any = head_of(model)
    head = getattr(head, "original_module", head)  # within PEFT's wrappers
    if type(head).forward is nn.Linear.forward:
        # The copy that `ensure_weight_tying` makes, and that a merge leaves, states the two the wrong way round.
        shape = getattr(head.weight, "ds_shape", head.weight.shape)
        return shape[-1], shape[0]
    return getattr(head, "in_features", model.config.get_text_config().hidden_size), getattr(head, "out_features", None)


def output_vocabulary(config: PreTrainedConfig) -> int:
    """The tokens that can be a target. Apertus 1.5 predicts fewer than it reads."""
    text = config.get_text_config()
    return getattr(text, "output_vocab_size", None) or text.vocab_size


def is_saved_classifier(config: PreTrainedConfig) -> bool:
    """Whether the checkpoint that this config came from has a classifier's head."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def is_quantised(config: PreTrainedConfig) -> bool:
    return any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))


def is_packed(module: nn.Module) -> bool:
    """Whether it is a linear layer whose weight bitsandbytes holds in 4 or 8 bits."""
    classes = type(module).__mro__
    return nn.Linear in classes and any(cls.__module__.startswith("bitsandbytes.") for cls in classes)


def can_be_packed(module: nn.Module) -> bool:
    """transformers quantises no subclass."""
    return type(module) in (nn.Linear, Conv1D) or is_packed(module)


def is_linear(module: nn.Module) -> bool:
    """Other subclasses of `nn.Linear` compute something else, such as a router's choices."""
    return can_be_packed(module) or type(module).__name__ == "FalconLinear"


def layers_with_tied_weights(root: nn.Module) -> set[nn.Module]:
    """The linear layers within it whose weight another of them has too, as in Zamba's shared blocks."""
    layers: list[Any] = list(filter(is_linear, root.modules()))
    users = Counter(layer.weight for layer in layers)
    return {layer for layer in layers if users[layer.weight] > 1}


def freeze(module: nn.Module) -> None:
    """A packed weight never takes a gradient, so only a mark can say that its layer is to get no adapter."""
    module.requires_grad_(False)
    for layer in filter(is_packed, module.modules()):
        vars(layer)[_FROZEN] = True


def module_trains(module: nn.Module) -> bool:
    """Whether any of it would train without LoRA and quantisation."""
    return any(weight.requires_grad for weight in module.parameters()) or any(
        is_packed(layer) and _FROZEN not in vars(layer) for layer in module.modules()
    )


def is_remote(instance: object) -> bool:
    """Whether its class came with a model, and not with transformers."""
    return type(instance).__module__.startswith("transformers_modules.")


def auto_class_of(config: PreTrainedConfig) -> Any:
    """The one that loads all of a checkpoint, with its vision encoder if it has one."""
    sees = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return AutoModelForImageTextToText if sees else AutoModelForCausalLM
