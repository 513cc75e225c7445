"""What a batch's documents share: which of their tokens are equal, and whether this forward may compute them once.

Equal ids are not enough. The positions, token types, holes, images and replayed experts must be equal too.
"""

from typing import Any

import torch
from torch import nn

from seqshard.notices import say_once
from seqshard.parallel.documents import Documents
from seqshard.parallel.prefix_tree import PrefixTree, find_prefix_tree
from seqshard.patches.arguments import ROUTED_EXPERTS
from seqshard.patches.dropout import active_rate
from seqshard.patches.families.base import VisionFamily
from seqshard.patches.neftune import has_neftune
from seqshard.patches.state import patch_of
from seqshard.patches.structure import backbone_of, decoder_within, head_of
from seqshard.patches.vision.identity import block_numbers
from seqshard.patches.vision.media import Media


def shared_tokens(
    module: Any, arguments: dict[str, Any], documents: Documents, media: Media | None = None
) -> PrefixTree | None:
    """The batch's tree, if it has one that pays. Without `media`, placeholders are told apart only as text is.

    `inputs_embeds` are never shared, as each of their rows must get its own gradient.
    """
    patch = patch_of(module)
    if not patch.share_prefixes or "input_ids" not in arguments or not patch.family.is_causal(documents):
        return None
    marks = [documents.positions.view(torch.int32) if documents.positions.is_floating_point() else documents.positions]
    marks += [documents.real(arguments["token_type_ids"]).long()] if "token_type_ids" in arguments else []
    marks += [documents.is_hole] if len(documents.holes) else []
    marks += [documents.real(arguments[ROUTED_EXPERTS].marks)] if ROUTED_EXPERTS in arguments else []
    ids = documents.real(arguments["input_ids"]).long()
    marks += [] if media is None else [media.rows]
    marks += [block_numbers(documents.blocks, [ids, *marks])] if len(documents.blocks) else []
    return find_prefix_tree(documents.lengths, ids, marks)


def has_noise(root: nn.Module, with_media: bool) -> bool:
    """For a batch that has a tree, so it also tells the user what that noise costs."""
    if (rate := noise_of(root, with_media)) is not None:
        say_once(
            f"Documents that begin alike are computed in full while {rate} is on, as each draws its own noise. "
            "Set it to 0 to compute their common prefix once."
        )
    return rate is not None


def shares_prefixes(model: nn.Module) -> bool:
    """Whether a forward of this parallelized model, as it is now, would compute a common prefix once."""
    return patch_of(model).share_prefixes and noise_of(model) is None


def noise_of(root: Any, with_media: bool = False) -> str | None:
    """A dropout rate, router jitter or NEFTune noise that a call of this model or backbone would apply now."""
    family = patch_of(root).family
    if has_neftune(backbone := backbone_of(root, family)):
        return "neftune_noise_alpha"
    # Not all of the model, which may have parts that never run.
    encoders = family.encoder_modules(root) if with_media and isinstance(family, VisionFamily) else ()
    if rate := next(filter(None, map(active_rate, (decoder_within(backbone, family), *encoders))), None):
        return rate
    heads = () if backbone is root else (head_of(root), getattr(root, "value_head", None))
    return "the head's dropout" if any(isinstance(one, nn.Module) and active_rate(one) for one in heads) else None
