"""What a model family may state about itself, and the registry of families.

To add a family, put a file beside this one: every module of this folder is imported. Subclass `Family`, or
`ImageTextFamily` for a model that reads images, override what the model does differently, and name its model types in
`register`. `dense.py` and `tiled.py` are short examples, and docs/design.md shows how to check the result.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedModel

from seqshard.errors import UnsupportedModelError
from seqshard.mixers.base import Mixer
from seqshard.parallel.documents import Documents
from seqshard.parallel.layout import Layout
from seqshard.patches.vision.encoder import VisionEncoder, host_within

FAMILIES: dict[str, type["Family"]] = {}
"""By `config.model_type`."""

Mixers = tuple[type[Mixer], ...]
FamilyClass = TypeVar("FamilyClass", bound=type["Family"])


class RouterSizes(NamedTuple):
    top_k: int
    experts: int
    empty: int = 0
    """Further choices after the experts, which compute nothing."""

    @property
    def choices(self) -> int:
        return self.experts + self.empty


class Family:
    """The defaults describe Llama: a decoder whose only token mixer is causal attention, through transformers'
    attention interface, and whose head's output is the logits.

    A `config` is the decoder's, unless a member says otherwise.
    """

    # The modules.

    token_wise: tuple[str, ...] = ()
    """Names of further module classes that work on each token alone."""
    idle: tuple[str, ...] = ()
    """Attribute or class names of the decoder's modules that text never runs. They are frozen, and not checked."""

    def decoder(self, model: PreTrainedModel) -> nn.Module:
        """The module that turns token ids into the hidden states that the head reads."""
        return model.get_decoder()

    def objection(self, config: Any) -> str | None:
        """Why a decoder with this `config` would not be exact, and the remedy, if it would not."""
        return None

    # The logits.

    def logit_scale(self, model: PreTrainedModel) -> float:
        """The factor that the model applies to its head's output."""
        return 1.0

    def logit_softcap(self, model: PreTrainedModel) -> float | None:
        """The `cap` of `cap * tanh(logits / cap)`, applied after the scale."""
        return None

    # Attention and positions.

    splits_at_jumps = True
    """Whether the stock model starts a document where `position_ids` with a single axis jump forward."""

    def mask_window(self, attention: Any) -> int | None:
        """This module's sliding window, if the model puts it in a mask and does not tell the attention function."""
        return None

    def mask_chunk(self, attention: Any) -> int | None:
        """The size of this module's chunks, if a token attends only within its own. A document's start opens one."""
        return None

    def layers_share_keys(self, config: Any) -> bool:
        """Whether a layer uses an earlier one's keys and values."""
        return False

    def hole_position(self, arguments: dict[str, Any]) -> int | None:
        """The position of a masked token within a document, if the stock model numbers the others without it."""
        return None

    def takes_holes(self) -> bool:
        """Whether its mixers treat `layout.local_holes` as the stock ones treat masked tokens. Attention does."""
        return type(self).mixer_forward is Family.mixer_forward

    def mixer_flops(self, module: nn.Module, lengths: np.ndarray) -> float:
        """For MFU: the forward FLOPs on documents of these lengths of a token mixer other than attention, without
        those of its weights."""
        return 0

    # A mixture of experts.

    router: str | None = None
    """How the class name of the router ends.

    A router treats each token alone, and returns its logits, the chosen experts' weights, and those experts.
    """
    routing_biases: tuple[str, ...] = ()
    """Names of buffers or weights that only choose experts, and that `bias_update_rate` updates.

    `from_pretrained` unfreezes such weights, so they are frozen again.
    """

    def balance_coefficient(self, model: PreTrainedModel) -> float:
        """The load-balancing loss's weight in the stock loss. Text models copy it from their config when built."""
        if hasattr(model, "router_aux_loss_coef"):
            return model.router_aux_loss_coef
        return model.config.get_text_config().router_aux_loss_coef

    # Pipeline parallelism.

    before_layers: tuple[str, ...] = ()
    """The decoder's children with weights, embeddings aside, that run before its layers and so on the first stage."""

    def streams(self, config: Any) -> tuple[int, ...]:
        """The shape of one token's state between two layers."""
        return (config.hidden_size,)

    # Internal: the rest may change in any release. Most of it is for the families in this folder that bring a token
    # mixer of their own, as qwen3_5.py does.

    multimodal_positions = False
    """Whether `position_ids` may have three axes for each token."""
    mask_kinds: tuple[str, ...] = ()
    """The layer types, if the decoder is to get a mask for each. A mask takes the `Mixing` where no keyword goes."""
    mixers: Mixers = ()
    """The kinds that the forwards of `mixer_forward` run. If they mix tokens in another way, a rollout is refused."""

    def __init_subclass__(cls) -> None:
        """A hybrid runs the mixers of all its bases."""
        cls.mixers = tuple(dict.fromkeys(kind for base in cls.__mro__ for kind in vars(base).get("mixers", ())))

    def mixer_forward(self, module: nn.Module) -> Callable[..., Any] | None:
        """The forward to give this module, if it mixes tokens other than through the attention interface.

        It finds a `Mixing` in its keyword arguments, or else returns `stock_mixer_forward`.
        """
        return None

    def is_recurrent(self, module: nn.Module) -> bool:
        """Whether this module runs a mixer whose state decoding overwrites."""
        return any(mixer.is_recurrent for mixer in self.mixers) and self.mixer_forward(module) is not None

    def module_forward(self, module: nn.Module) -> Callable[..., Any] | None:
        """The forward to give any other module whose stock one does not suit a shard. It also serves stock calls."""
        return None

    def is_never_packed(self, name: str) -> bool:
        """Whether the model reads this linear layer's weight outside its forward, which a quantised one would break."""
        return False

    def decoder_arguments(self) -> dict[str, Any]:
        """Further keyword arguments of the decoder on a shard."""
        return {}

    def is_causal(self, documents: Documents) -> bool:
        """Whether in this batch no token depends on a later one. Only then can documents share a prefix."""
        return True

    def block_attention(self, attention: Any) -> Literal["in window", "whole"] | None:
        """Whether this module's queries also attend to the later tokens of their block, of `Documents.blocks`.

        With "in window", the module's window still hides the block's earlier tokens. With "whole", it does not.
        """
        return None

    def takes_no_gradient(self, module: nn.Module) -> bool:
        """Whether the stock loss never reaches this module's weights. It is frozen, or DDP would wait for them."""
        return False

    def check_inputs(self, config: Any, arguments: dict[str, Any]) -> None:
        """Raise a `BatchError` for a forward's arguments that this family cannot honour."""

    def first_stage_layers(self, config: Any) -> int:
        """How many layers read something that only the first stage has, from the full model's `config`."""
        return 0

    def layer_output(self, state: Tensor) -> Any:
        """What the decoder expects of a layer that gives this state, if that is a tuple."""
        return state

    def may_start_stage(self, config: Any, layer: int) -> bool:
        """Whether the layers from this one on need nothing of the earlier ones but the state."""
        return True

    def split_obstacle(self, config: Any) -> str | None:
        """Why the layers cannot be split into stages, if they cannot."""
        return None

    def backbone(self, model: PreTrainedModel) -> nn.Module:
        """The module that takes the batch: the decoder, or one around it that also holds a vision encoder."""
        return self.decoder(model)

    def is_router(self, module: nn.Module) -> bool:
        return self.router is not None and type(module).__name__.endswith(self.router)

    def routing(self, layer: Any, result: Any) -> Any:
        """What this layer's router has returned, as its logits, the chosen experts' weights, and those experts."""
        return result

    def router_sizes(self, config: Any) -> RouterSizes:
        def first(*names: str) -> int:
            if not (size := next(filter(None, (getattr(config, name, None) for name in names)), None)):
                raise UnsupportedModelError(f"The model's config has no {names[0]}. Give its family `router_sizes`.")
            return int(np.max(size))  # HunYuan has one for each layer

        top_k = first("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
        return RouterSizes(top_k, first("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"))

    replay_obstacle: str | None = None
    """Why the router's choice is not that of one `topk` over all experts, if it is not."""

    def choosers(self, layer: Any) -> list[tuple[nn.Module, str]]:
        """The modules and methods in which that `topk` may be called."""
        return [(router, "forward") for router in layer.modules() if self.is_router(router)]

    def shard_inputs(self, inputs: dict[str, Tensor], layout: Layout) -> dict[str, Tensor]:
        """The decoder's per-token inputs: [batch, length, ...] -> [1, local tokens, ...]."""
        shards = {name: layout.shard(values)[None] for name, values in inputs.items()}
        # Multimodal positions have their axes in front: [3, 1, local tokens].
        return {**shards, "position_ids": layout.local_positions.t().unsqueeze(-2)}


class VisionFamily(Family):
    """A decoder, and encoders whose features replace placeholder tokens. A `config` here is the full model's."""

    encoder_classes: tuple[type[VisionEncoder], ...] = ()

    def encoders(self, config: Any) -> tuple[VisionEncoder, ...]:
        """No two take the same kind of medium. With none, the model trains on text only."""
        return tuple(encoder(config) for encoder in self.encoder_classes)

    def backbone(self, model: PreTrainedModel) -> nn.Module:
        return self.decoder(model) if (host := host_within(model)) is model else host

    def encoder_modules(self, model: PreTrainedModel) -> list[nn.Module]:
        """All encoders and their projectors."""
        return list(dict.fromkeys(part for encoder in self.encoders(model.config) for part in encoder.modules(model)))

    def encoder_weights(self, model: PreTrainedModel) -> set[nn.Parameter]:
        """Those of `encoder_modules`, and any beside them, such as LLaVA-NeXT's embedding of a newline."""
        own = host_within(model).parameters(recurse=False) if self.encoders(model.config) else ()
        return {*own, *(weight for module in self.encoder_modules(model) for weight in module.parameters())}

    def placeholders(self, config: Any) -> dict[int, int]:
        """The token id for each kind of medium."""
        return {kind: encoder.placeholder(kind) for encoder in self.encoders(config) for kind in encoder.kinds}

    def token_kinds(self, config: Any, ids: Tensor, starts: Tensor) -> Tensor:
        """`TEXT` or a medium's kind for each of the real tokens. `starts` marks those that open a document."""
        return sum((kind * (ids == token) for kind, token in self.placeholders(config).items()), 0 * ids.long())

    def embedded_ids(self, config: Any, ids: Tensor) -> Tensor:
        """As the stock model looks them up. A placeholder need not have an embedding."""
        size = config.get_text_config().vocab_size
        return ids.masked_fill(ids >= size, 0) if max(self.placeholders(config).values(), default=0) >= size else ids

    def inputs_from_ids(self, host: Any, ids: Tensor) -> dict[str, Any]:
        """What the decoder takes from the token ids when it has them, and so must be given beside embeddings."""
        return {}

    def block_argument(self, config: Any) -> str | None:
        """The forward's argument that marks the tokens of `Documents.blocks`, if an image's attend to each other."""
        return None


def register(*model_types: str) -> Callable[[FamilyClass], FamilyClass]:
    """Make the decorated `Family` the one for these values of `config.model_type`."""
    if not model_types or not all(isinstance(model_type, str) for model_type in model_types):
        raise TypeError('register takes model types, as in @register("my_model").')

    def decorate(family: FamilyClass) -> FamilyClass:
        FAMILIES.update(dict.fromkeys(model_types, family))
        return family

    return decorate


def registered_family(model: PreTrainedModel) -> Family:
    """The plain one for an unknown model, which `parallelize` refuses."""
    return FAMILIES.get(model.config.model_type, Family)()


def attended_pairs(lengths: np.ndarray, most: int | None = None, block: int = 1) -> float:
    """Query-key pairs in these documents. A query sees one key for each `block` tokens so far, up to `most`."""
    keys = np.minimum(lengths // block, most or np.inf)
    return float((keys * (lengths + 1) - block * keys * (keys + 1) / 2).sum())
