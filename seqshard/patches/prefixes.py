"""What a batch's documents share: which of their tokens are equal, and whether this forward may compute them once.

Equal ids are not enough. The positions, token types, holes and images must be equal too.
"""

from typing import Any

from torch import nn

from seqshard.notices import say_once
from seqshard.parallel.documents import Documents
from seqshard.parallel.prefix_tree import PrefixTree, find_prefix_tree
from seqshard.patches.dropout import active_rate
from seqshard.patches.state import patch_of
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


def has_noise(module: nn.Module) -> bool:
    """Whether dropout or router jitter is on. Each document draws its own, so equal tokens then differ."""
    if (rate := active_rate(module)) is not None:
        say_once(
            f"Documents that begin alike are computed in full while {rate} is on, as each draws its own noise. "
            "Set it to 0 to compute their common prefix once."
        )
    return rate is not None


def shares_prefixes(module: nn.Module) -> bool:
    """Whether a forward of this parallelized module, as it is now, would compute a common prefix once."""
    return patch_of(module).share_prefixes and not has_noise(module)
