"""What a model family may state about itself, and the registry of families.

To add a family, put a file beside this one: every module of this folder is imported. Subclass `Family`, or
`VisionFamily` for a model that reads images, override what the model does differently, and name its model types in
`register`. `dense.py` and `qwen3_vl.py` are short examples, and docs/design.md shows how to check the result.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, TypeVar

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.vision_utils import get_vision_cu_seqlens, get_vision_position_ids

from seqshard.mixers.base import Mixer
from seqshard.parallel.documents import Documents
from seqshard.parallel.layout import Layout

FAMILIES: dict[str, type["Family"]] = {}
"""By `config.model_type`."""
TEXT, IMAGE, VIDEO = 0, 1, 2
"""The values of transformers' `mm_token_type_ids`."""

Mixers = tuple[type[Mixer], ...]
FamilyClass = TypeVar("FamilyClass", bound=type["Family"])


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
    """Names of weights that only choose experts. `from_pretrained` unfreezes them, so they are frozen again."""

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

    def shard_inputs(self, inputs: dict[str, Tensor], layout: Layout) -> dict[str, Tensor]:
        """The decoder's per-token inputs: [batch, length, ...] -> [1, local tokens, ...]."""
        shards = {name: layout.shard(values)[None] for name, values in inputs.items()}
        # Multimodal positions have their axes in front: [3, 1, local tokens].
        return {**shards, "position_ids": layout.local_positions.t().unsqueeze(-2)}


class VisionFamily(Family):
    """A text decoder with three-axis rotary positions, and a vision encoder whose features replace placeholder tokens.

    The encoder takes flat patches and their `grid_thw`, and treats each frame alone. An image is one frame.
    """

    multimodal_positions = True
    text_between_frames = False
    """Whether each frame of a video is its own run of placeholders, with a timestamp between the runs."""
    video_settings: tuple[str, ...] = ()
    """Further arguments of the forward that hold one number for each video, and that `get_rope_index` takes."""

    def backbone(self, model: PreTrainedModel) -> nn.Module:
        return model.base_model

    def encoder(self, model: PreTrainedModel) -> nn.Module:
        return model.base_model.visual

    def hole_position(self, arguments: dict[str, Any]) -> int | None:
        """`get_rope_index` passes over masked tokens, but the stock model calls it only for a batch with media."""
        return 0 if arguments.keys() & {"image_grid_thw", "video_grid_thw"} else None

    def token_kinds(self, config: PreTrainedConfig, ids: Tensor, starts: Tensor) -> Tensor:
        """`TEXT`, `IMAGE` or `VIDEO` for each of the real tokens. `starts` marks those that open a document."""
        return IMAGE * (ids == config.image_token_id) + VIDEO * (ids == config.video_token_id)

    def frame_cost(self, encoder_config: PreTrainedConfig, patches: int) -> float:
        """In proportion to the encoder's work on one frame."""
        return block_cost(patches, encoder_config.hidden_size, keys=patches)

    def encoder_tables(self, encoder_config: PreTrainedConfig, grid: Tensor) -> dict[str, Tensor]:
        """What the encoder would work out on its device, row by row of `grid`, by its keyword arguments' names."""
        return {
            "position_ids": get_vision_position_ids(grid, encoder_config.spatial_merge_size),
            "cu_seqlens": get_vision_cu_seqlens(grid),
        }

    def encoding(self, encoder: Any) -> AbstractContextManager[Any]:
        """Around the encoder's call, in which a row of `grid_thw` stands for a run of frames of one size."""
        return nullcontext()

    def features(self, encoder_output: Any) -> list[Tensor]:
        """Each [placeholders, hidden]. The first replaces the embeddings, and the others go to `decoder_inputs`."""
        return [encoder_output.pooler_output]

    def decoder_inputs(self, features: list[Tensor], places: Tensor, local_tokens: int) -> dict[str, Any]:
        """The decoder's arguments for those other features, whose rows belong to the local tokens at `places`."""
        return {}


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


def block_cost(patches: int, width: int, keys: float) -> float:
    """A transformer block's FLOPs over 4 × width: 12 square matrices, then attention to `keys` patches."""
    return patches * (6 * width + keys)


def attended_pairs(lengths: np.ndarray, most: int | None = None, block: int = 1) -> float:
    """Query-key pairs in these documents. A query sees one key for each `block` tokens so far, up to `most`."""
    keys = np.minimum(lengths // block, most or np.inf)
    return float((keys * (lengths + 1) - block * keys * (keys + 1) / 2).sum())
