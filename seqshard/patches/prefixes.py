"""What a batch's documents share: which of their tokens are equal, and whether this forward may compute them once.

Equal ids are not enough. The positions, token types, holes and images must be equal too.
"""

from typing import Any

from torch import nn

from seqshard.notices import say_once
from seqshard.parallel.documents import Documents
from seqshard.parallel.prefix_tree import PrefixTree, find_prefix_tree
from seqshard.patches.dropout import active_rate
from seqshard.patches.neftune import has_neftune
from seqshard.patches.state import patch_of
from seqshard.patches.structure import backbone_of, head_of
from seqshard.patches.vision.grid import Media
from seqshard.patches.vision.identity import frame_numbers


def shared_tokens(
    module: Any, arguments: dict[str, Any], documents: Documents, media: Media | None = None
) -> PrefixTree | None:
    """The batch's tree, if it has one that pays. Without `media`, placeholders are told apart only as text is.

    `inputs_embeds` are never shared, as each of their rows must get its own gradient.
    """
    patch = patch_of(module)
    if not patch.share_prefixes or "input_ids" not in arguments or not patch.family.is_causal(documents):
        return None
    marks = [documents.positions]
    marks += [documents.real(arguments["token_type_ids"]).long()] if "token_type_ids" in arguments else []
    marks += [documents.is_hole] if len(documents.holes) else []
    ids = documents.real(arguments["input_ids"]).long()
    marks += [] if media is None else [frame_numbers(media, [ids, *marks])]
    return find_prefix_tree(documents.lengths, ids, marks)


def has_noise(root: nn.Module) -> bool:
    """For a batch that has a tree, so it also tells the user what that noise costs."""
    if (rate := noise_of(root)) is not None:
        say_once(
            f"Documents that begin alike are computed in full while {rate} is on, as each draws its own noise. "
            "Set it to 0 to compute their common prefix once."
        )
    return rate is not None


def shares_prefixes(model: nn.Module) -> bool:
    """Whether a forward of this parallelized model, as it is now, would compute a common prefix once."""
    return patch_of(model).share_prefixes and noise_of(model) is None


def noise_of(root: Any) -> str | None:
    """A dropout rate, router jitter or NEFTune noise that a call of this model or backbone would apply now."""
    if has_neftune(backbone := backbone_of(root, patch_of(root).family)):
        return "neftune_noise_alpha"
    if backbone is root:
        return active_rate(root)
    # Not all of the model, whose vision encoder may never run.
    heads = (one for one in (head_of(root), getattr(root, "value_head", None)) if isinstance(one, nn.Module))
    return active_rate(backbone) or ("the head's dropout" if any(map(active_rate, heads)) else None)
