"""The first step of a forward: parse and check the batch on the host, and cut this rank's shard from it.

A trainer must count a step's targets before its first forward, and so parses each batch ahead (`count_batch`). The
batch then passes through user code and wrappers, and moves to the device. So the forward reuses that parse only if a
hash of all that it was made from is the same.
"""

from collections import Counter
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import xxhash
from torch import Tensor, nn
from transformers.utils.generic import is_flash_attention_requested

from seqshard.errors import BatchError
from seqshard.loss.labels import IGNORE_INDEX, compute_rolled_labels, count_targets, has_target, real_targets
from seqshard.loss.logit_summaries import LogitSummaries
from seqshard.loss.targets import SharedTargets, Targets, TreeRows
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.documents import Documents, find_documents
from seqshard.parallel.layout import Layout
from seqshard.parallel.prefix_tree import PrefixTree
from seqshard.parallel.sync import BatchSync
from seqshard.patches.arguments import LABELS, MARKERS, PER_TOKEN_INPUTS, ROUTED_EXPERTS, Request, check_copies, takes
from seqshard.patches.device_map import entry_device
from seqshard.patches.families.base import Family, VisionFamily
from seqshard.patches.prefixes import has_noise, noise_of, shared_tokens
from seqshard.patches.replay import Choices, Replay, as_routed_experts, check_replay, check_routed_experts
from seqshard.patches.routers import wants_aux_loss
from seqshard.patches.state import patch_of
from seqshard.patches.structure import backbone_of, decoder_within, encoder_host, output_vocabulary
from seqshard.patches.vision.encoder import KINDS_ARGUMENT, Work
from seqshard.patches.vision.identity import media_marks, row_sums, without_copies
from seqshard.patches.vision.media import (
    Media,
    check_takes_media,
    find_media,
    media_arguments,
    with_blocks,
    with_multimodal_positions,
)
from seqshard.patches.vision.sharded_encoder import EncoderShare

_IDS = ("input_ids", "token_type_ids")
_PARSED = (*_IDS, *LABELS, *MARKERS, KINDS_ARGUMENT)
_RIDERS = ("temperature", "cu_seqlens")
# The parses of the `CountedBatch`es that are still held, by what they were made from.
_PARSES: "WeakValueDictionary[tuple[Any, ...], _Parse]" = WeakValueDictionary()


class Vision(NamedTuple):
    family: VisionFamily
    host: Any
    """The module that holds the encoders."""

    @property
    def placeholders(self) -> list[int]:
        return list(self.family.placeholders(self.host.config).values())


@dataclass(frozen=True, eq=False)
class Shard:
    layout: Layout
    inputs: dict[str, Tensor]
    """The decoder's per-token arguments, each [1, local tokens, ...]."""
    targets: Targets | None = None
    """When the fused head is to run."""
    encoder_share: EncoderShare | None = None
    """Whenever there is a vision encoder, also for a batch of text alone."""
    choices: Choices | None = None
    """If the routers' choices are to be recorded or replayed."""
    temperature: float | Tensor = 1.0
    """Or [real tokens], on the host."""

    @classmethod
    def of_ids(cls, family: Family, ids: Tensor, layout: Layout, encoder_share: EncoderShare | None = None) -> "Shard":
        """For a caller that has laid out its own [batch, length] of `ids`, and wants no loss."""
        return cls(layout, family.shard_inputs({"input_ids": ids}, layout), None, encoder_share)


@dataclass(frozen=True, eq=False)
class _Parse:
    """Of a batch's tokens, markers and labels, which have passed their checks."""

    documents: Documents
    tree: PrefixTree | None
    """What the documents would share if all their images were equal, and dropout were off."""
    checksums: dict[str, int]
    """What the ranks that share a batch must agree on, by the names that the user knows."""


@dataclass(frozen=True, eq=False)
class CountedBatch:
    """While this is held, a forward of the same batch does not parse it again."""

    lengths: list[int]
    """Of its documents."""
    shared: list[int]
    """The length of each prefix that a document takes from another, and so does not compute."""
    head_rows: int
    """The targets, of which those that documents share count once. Without labels, the ids are the targets."""
    encoded: Counter[tuple[int, Work]]
    """How many of the items that are encoded have each kind and size."""
    blocks: Counter[int]
    """How many of the blocks that are computed have each length."""
    _parse: _Parse


@torch.compiler.disable
def cut_shard(root: Any, arguments: dict[str, Any], sync: BatchSync, *, may_share: bool = True) -> Shard:
    """This rank's shard for a call of a model, a backbone or a decoder.

    Whatever could fail on this rank alone fails here, within `sync`, which also gets the shard's counts.
    """
    patch, on_host = patch_of(root), _on_host(arguments)
    backbone, vision = backbone_of(root, patch.family), vision_of(root)
    parse, media = _read_batch(backbone, vision, on_host, sync, remember=False)
    documents = with_multimodal_positions(parse.documents, media, *vision) if media and vision else parse.documents
    visit = patch.stage.visit if patch.stage else None
    tree = None
    if may_share and (visit is None or visit.layout.tree is not None):
        tree, media = _share(root, on_host, parse, documents, media, sync)
    if patch.stage is None or visit is not None:  # the stages have yet to agree on their dropout
        sync.compare("share_prefixes or dropout", tree.saved if tree else 0)
    sync.compare("exchange", patch.exchange == "auto")
    device = entry_device(decoder_within(backbone, patch.family)) or _tokens(arguments).device
    # A pass through the stages has cut its batches already, though a subclass's loss may have changed one since.
    if visit is not None and _are_same(visit.layout.documents, documents) and _are_same(visit.layout.tree, tree):
        layout = visit.layout.to(device)
    else:
        layout = Layout.cut(documents, patch.mesh, device, tree, patch.freedom)
    encoder_share = EncoderShare.plan(*vision, media, layout, sync) if media and vision else None

    full = {name: arguments[name].to(device) for name in PER_TOKEN_INPUTS if name in arguments}
    if "token_type_ids" in full and not takes(decoder_within(backbone, patch.family), "token_type_ids"):
        del full["token_type_ids"]
    inputs = patch.family.shard_inputs(full, layout)
    inputs |= {name: inputs[name].long() for name in _IDS if name in inputs}

    targets = None
    temperature: float | Tensor = 1.0
    if Request.of(arguments).fused:
        temperature = _temperature(on_host, documents, sync)
        targets = _cut_targets(arguments if tree is None else on_host, layout, patch.loss_backend, temperature)
        sync.targets = targets.count
        if isinstance(patch.scores, LogitSummaries):
            patch.scores.targets = targets
    sync.local_tokens = layout.local_count
    if (copies := layout.local_copies) is not None:
        sync.local_tokens, sync.local_copies = int(copies.sum()), send_ahead(copies, device)
    replay = Replay(backbone, on_host[ROUTED_EXPERTS], layout) if ROUTED_EXPERTS in on_host else None
    return Shard(layout, inputs, targets, encoder_share, replay, temperature)


def count_batch(root: Any, arguments: dict[str, Any], sync: BatchSync) -> CountedBatch:
    """Checks a batch as `cut_shard` will, and cuts nothing. Summed over an SP group, the counts in `sync` are its."""
    backbone, arguments = backbone_of(root, patch_of(root).family), _on_host(arguments)
    check_takes_media(root, arguments, vision_arguments(root))
    parse, media = _read_batch(backbone, vision := vision_of(root), arguments, sync, remember=True)
    documents, has_labels = parse.documents, any(name in arguments for name in LABELS)
    if parse.tree is not None and media and vision:
        documents = with_multimodal_positions(documents, media, *vision)
    tree, media = _share(root, arguments, parse, documents, media, sync)
    targets = rows = 0
    if has_labels or "input_ids" in arguments:
        real = _real_targets(arguments, documents)
        targets = count_targets(real)
        rows = targets if tree is None else len(TreeRows.of(tree.nodes, tree.sources, real).ids)
    if sync.mesh.sp_rank == 0:
        sync.local_tokens, sync.targets = len(documents.slots) - len(documents.holes), targets if has_labels else 0
    encoded = Counter((item.kind, item.work) for item in (media.encoded if media else ()))
    starts, lengths = documents.blocks[:, 0], documents.blocks.diff()[:, 0].tolist()
    blocks = Counter(dict(zip((tree.nodes[starts] if tree else starts).tolist(), lengths, strict=True)).values())
    return CountedBatch(documents.lengths, tree.shared if tree else [], rows, encoded, blocks, parse)


def _share(
    root: Any, arguments: dict[str, Any], parse: _Parse, documents: Documents, media: Media | None, sync: BatchSync
) -> tuple[PrefixTree | None, Media | None]:
    """The tree of this forward, if it has one, and the media of the tokens that it computes."""
    if (tree := parse.tree) is not None and has_noise(root, with_media=bool(media and media.items)):
        sync.has_noise, tree = True, None
    if media is None:
        return tree, None
    if media.items:
        distinct = without_copies(media, reads_pixels=tree is not None)
        if tree is not None:
            tree = shared_tokens(root, arguments, documents, distinct)
        if distinct is not media and (tree is not None or noise_of(root, with_media=True) is None):
            media = distinct
    return tree, media if tree is None else replace(media, rows=media.rows[tree.sources])


def _cut_targets(arguments: dict[str, Any], layout: Layout, backend: str, temperature: float | Tensor) -> Targets:
    if layout.tree is not None:
        assert layout.sources is not None
        tree = layout.nodes, layout.sources, _real_targets(arguments, layout.documents)
        rows = TreeRows.of_kinds(*tree, temperature) if isinstance(temperature, Tensor) else TreeRows.of(*tree)
        return SharedTargets.cut(rows, layout)
    ids, labels, shift_labels = map(arguments.get, ("input_ids", "labels", "shift_labels"))
    targets = compute_rolled_labels(ids, labels, backend, layout=layout, shift_labels=shift_labels)
    count = count_targets(targets)
    tokens = layout.local_range if layout.sources is None else layout.sources[layout.local_range]
    return Targets(layout, targets, count, count, tokens)


def _temperature(arguments: dict[str, Any], documents: Documents, sync: BatchSync) -> float | Tensor:
    """One for all tokens, or [real tokens], with 1 where there is no target."""
    given, shape = arguments.get("temperature", 1.0), documents.shape
    if isinstance(given, Tensor) and given.requires_grad:
        raise BatchError("temperature requires a gradient, but the fused head gives it none. Detach it.")
    if isinstance(given, Real) or (isinstance(given, Tensor) and given.numel() == 1):
        if given != 1:
            sync.compare("temperature", hash(float(given)))
        return float(given)
    if not isinstance(given, Tensor) or given.shape not in (shape, (1, shape[1]), (shape[0], 1), shape[:1]):
        found = f"has shape {list(given.shape)}" if isinstance(given, Tensor) else "is neither a number nor a tensor"
        raise BatchError(
            f"temperature {found}, but the batch is {list(shape)}. Pass a number, or a tensor with one value for each "
            "row or for each token."
        )
    values = documents.real((given[:, None] if given.ndim == 1 else given).expand(shape))
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    labels = arguments.get("labels", arguments.get("input_ids"))
    values = values.masked_fill(~has_target(documents, labels, arguments.get("shift_labels")), 1)
    if len(bad := (~(values.isfinite() & (values > 0))).nonzero()):
        row, place = divmod(int(documents.slots[bad[0]]), shape[1])
        raise BatchError(
            f"temperature is {float(values[bad[0]])} at row {row}, position {place}, which has a target. Pass finite "
            "numbers above 0, and 1 for a greedy sample."
        )
    sync.compare("temperature", checksum_of([values], 0))
    return values


def _real_targets(arguments: dict[str, Any], documents: Documents) -> Tensor:
    return real_targets(documents, arguments.get("labels", arguments.get("input_ids")), arguments.get("shift_labels"))


def vision_arguments(root: nn.Module) -> frozenset[str]:
    """The arguments for images, video and audio that `cut_shard` honours for this module."""
    vision = vision_of(root)
    return frozenset() if vision is None else media_arguments(vision.family, vision.host.config)


def vision_of(root: nn.Module) -> Vision | None:
    """None if a call of this parallelized module runs no encoder."""
    host = encoder_host(root, family := patch_of(root).family)
    return Vision(family, host) if host is not None and isinstance(family, VisionFamily) else None


def input_vocabulary(module: Any) -> int:
    return module.config.get_text_config().vocab_size


def has_packed_rows(module: nn.Module, arguments: dict[str, Any]) -> bool:
    """For a call that wants a cache, whose mask may also cover the cached tokens, or be ready-made.

    If it has none, it goes to the stock forward, so this is where its ids are checked.
    """
    tokens, mask = _tokens(arguments), arguments.get("attention_mask")
    is_ready_made = mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2)
    if mask is not None and not is_ready_made:
        arguments = {**arguments, "attention_mask": mask[:, mask.shape[1] - tokens.shape[1] :]}
    packed = not is_ready_made and _documents_of(module, {**arguments, "use_cache": True}).packed
    if not packed and "input_ids" in arguments:
        ids, slots = tokens.cpu().flatten().long(), torch.arange(tokens.numel())  # it also embeds the padding
        ids = ids.masked_fill(torch.isin(ids, torch.tensor(_placeholders(vision_of(module)), dtype=torch.long)), 0)
        _check_vocabulary("input_ids", ids, slots, tokens.shape, input_vocabulary(module))
    return packed


def checksum_of(marks: list[Tensor], checksum: int) -> int:
    for values in marks:
        checksum = xxhash.xxh3_64_intdigest(values.contiguous().numpy().data, checksum) % 2**32
    return checksum


def _on_host(arguments: dict[str, Any]) -> dict[str, Any]:
    """Each read from a device waits for it, so each tensor that is parsed is read once."""
    if ROUTED_EXPERTS in arguments:
        experts = as_routed_experts(arguments[ROUTED_EXPERTS], _tokens(arguments).shape[:2])
        arguments = {**arguments, ROUTED_EXPERTS: experts}
    if isinstance(ids := arguments.get("input_ids"), Tensor):
        # The wait for the ids, which are queued after them, covers these too.
        riders = {name: value for name in _RIDERS if isinstance(value := arguments.get(name), Tensor)}
        arguments = arguments | {
            name: value.to("cpu", non_blocking=value.device == ids.device) for name, value in riders.items()
        }
    return arguments | {name: value.cpu() for name in _PARSED if isinstance(value := arguments.get(name), Tensor)}


def _read_batch(
    module: Any, vision: Vision | None, arguments: dict[str, Any], sync: BatchSync, *, remember: bool
) -> tuple[_Parse, Media | None]:
    """The full batch, checked on the host. There is `Media` whenever there is a vision encoder."""
    family, is_shared = patch_of(module).family, sync.mesh.sp_size * sync.mesh.pp_size > 1
    tokens = _tokens(arguments)
    check_copies(arguments)
    family.check_inputs(module.config.get_text_config(), arguments)
    key = _parse_key(module, vision, arguments, tokens, is_shared) if remember or _PARSES else None
    if key is None or (parse := _PARSES.get(key)) is None:
        parse = _parse(module, vision, arguments, tokens, is_shared)
        if remember and key is not None:
            # Only the positions can be a view of the batch, which may yet be changed in place.
            documents = replace(parse.documents, positions=parse.documents.positions.clone())
            parse = _PARSES[key] = replace(parse, documents=documents)

    # Embeddings and pixels are too large to hash, so they are looked at each time.
    checksums = dict(parse.checksums)
    if ROUTED_EXPERTS in arguments:
        check_replay(module)
        check_routed_experts(module, arguments[ROUTED_EXPERTS], parse.documents)
        checksums[ROUTED_EXPERTS] = checksum_of([parse.documents.real(arguments[ROUTED_EXPERTS].marks)], 0)
    media = find_media(vision.family, vision.host.config, arguments, parse.documents) if vision else None
    if "inputs_embeds" in arguments and is_shared and sync.mesh.pp_size == 1:  # a later stage reads only their shape
        checksums["inputs_embeds"] = checksum_of([parse.documents.real(row_sums(tokens))], 0)
    if media is not None and is_shared:
        checksums["images or videos"] = checksum_of(media_marks(media), checksums.get("images or videos", 0))
    for name, checksum in checksums.items():
        sync.compare(name, checksum)
    sync.with_aux_loss = wants_aux_loss(module, arguments)
    return parse, media


def _parse_key(
    module: Any, vision: Vision | None, arguments: dict[str, Any], tokens: Tensor, is_shared: bool
) -> tuple[Any, ...] | None:
    """All that `_parse` depends on. None for a batch with a marker that is no tensor of integers, which is rare."""
    patch, given = patch_of(module), {name: arguments[name] for name in _PARSED if name in arguments}
    if not all(isinstance(value, Tensor) and not value.is_floating_point() for value in given.values()):
        return None
    if ROUTED_EXPERTS in arguments:
        given[ROUTED_EXPERTS] = arguments[ROUTED_EXPERTS].marks
    return (
        (type(module), type(patch.family), is_shared, patch.position_limit, patch.share_prefixes),
        (input_vocabulary(module), output_vocabulary(module.config), Request.of(arguments).fused),
        (tokens.shape[:2], patch.family.hole_position(arguments), _splits_at_jumps(module, arguments)),
        vision and (vision.family.block_argument(vision.host.config), *vision.placeholders),
        *(
            (name, value.shape, value.dtype, xxhash.xxh3_128_digest(value.contiguous().numpy().data))
            for name, value in given.items()
        ),
    )


def _parse(module: Any, vision: Vision | None, arguments: dict[str, Any], tokens: Tensor, is_shared: bool) -> _Parse:
    """Whatever this comes to depend on must be in `_parse_key`."""
    for name in ("token_type_ids", KINDS_ARGUMENT, *LABELS):
        if name in arguments:
            _check_ids(name, arguments[name], tokens)
    documents = _documents_of(module, arguments)
    _check_positions(documents, patch_of(module).position_limit)
    _check_holes(documents, module, arguments)
    if vision:
        documents = with_blocks(documents, vision.family, vision.host.config, arguments)
    if "token_type_ids" in arguments and not takes(module, "token_type_ids") and arguments["token_type_ids"].any():
        raise BatchError(f"{type(module).__name__} has no token types. Leave token_type_ids out.")
    ids = {name: documents.real(arguments[name]).long() for name in (*_IDS, *LABELS) if name in arguments}
    size = input_vocabulary(module)
    for name in filter(ids.__contains__, _IDS):
        embedded = ids[name]
        for token in (token for token in _placeholders(vision) if token >= size):  # it needs no embedding
            embedded = embedded.masked_fill(embedded == token, 0)
        _check_vocabulary(name, embedded, documents.slots, documents.shape, size)
    _check_labels(arguments, ids, documents, module)
    marks = {
        "shape": [torch.tensor(documents.shape)],
        "attention_mask": [documents.slots, documents.holes],
        **{name: [values] for name, values in ids.items()},
        "documents or position_ids": [documents.starts, documents.positions],
        **({"images or videos": [documents.blocks]} if len(documents.blocks) else {}),
    }
    checksums = {name: checksum_of(some, 0) for name, some in marks.items() if is_shared}
    return _Parse(documents, shared_tokens(module, arguments, documents), checksums)


def _placeholders(vision: Vision | None) -> list[int]:
    return vision.placeholders if vision else []


def _documents_of(module: nn.Module, arguments: dict[str, Any]) -> Documents:
    tokens, family = _tokens(arguments), patch_of(module).family
    return find_documents(
        (len(tokens), tokens.shape[1]),
        *map(arguments.get, MARKERS),
        multimodal=family.multimodal_positions,
        hole_position=family.hole_position(arguments),
        splits_at_jumps=_splits_at_jumps(module, arguments),
    )


def _splits_at_jumps(module: Any, arguments: dict[str, Any]) -> bool:
    """The stock model does so only in the mask that it builds without a KV cache. FlashAttention takes no such mask."""
    family = patch_of(module).family
    decoder = decoder_within(module, family)
    if is_flash_attention_requested(decoder.config):
        return False
    is_checkpointed = getattr(decoder, "gradient_checkpointing", False) and decoder.training and torch.is_grad_enabled()
    if arguments.get("use_cache", getattr(decoder.config, "use_cache", False)) and not is_checkpointed:
        return False
    return family.splits_at_jumps or getattr(arguments.get("position_ids"), "ndim", 2) == 3


def _are_same(first: Documents | PrefixTree | None, second: Documents | PrefixTree | None) -> bool:
    if first is None or second is None:
        return first is second
    pairs = ((getattr(first, field.name), getattr(second, field.name)) for field in fields(first))
    return all(torch.equal(one, other) if isinstance(one, Tensor) else one == other for one, other in pairs)


def _tokens(arguments: dict[str, Any]) -> Tensor:
    if ("input_ids" in arguments) == ("inputs_embeds" in arguments):
        raise BatchError("Pass exactly one of input_ids and inputs_embeds.")
    name, axes = ("input_ids", 2) if "input_ids" in arguments else ("inputs_embeds", 3)
    tokens = arguments[name]
    if not isinstance(tokens, Tensor) or tokens.ndim != axes:
        raise BatchError(f"{name} must be a tensor of {axes} axes, the first two being batch and length.")
    if name == "input_ids":
        _check_ids(name, tokens, tokens)
    return tokens


def _check_ids(name: str, ids: Any, tokens: Tensor) -> None:
    if not isinstance(ids, Tensor) or ids.shape != tokens.shape[:2]:
        found = f"has shape {list(ids.shape)}" if isinstance(ids, Tensor) else "is not a tensor"
        raise BatchError(f"{name} {found}, but the batch is {list(tokens.shape[:2])}. Pass one for each token.")
    # `torch.tensor([[]])` is a float tensor, and a fine empty batch.
    if ids.is_floating_point() and ids.numel():
        raise BatchError(f"{name} is {ids.dtype}. Pass token ids as integers.")


def _check_labels(arguments: dict[str, Any], ids: dict[str, Tensor], documents: Documents, module: Any) -> None:
    """Only those that become targets. Without labels, the ids are."""
    given = [name for name in ("shift_labels", "labels") if name in ids]
    name, size = next(iter(given), "input_ids"), output_vocabulary(module.config)
    # The ids have been checked against the embeddings, so only a narrower head needs another look.
    if not given and not (name in ids and size < input_vocabulary(module) and Request.of(arguments).fused):
        return
    if given and not (_outside(ids[name], size) & (ids[name] != IGNORE_INDEX)).any():
        return  # whichever of them are targets
    labels = arguments.get("labels", arguments.get("input_ids"))
    counts = has_target(documents, labels, arguments.get("shift_labels")).roll(int(name != "shift_labels"))
    _check_vocabulary(name, ids[name] * counts, documents.slots, documents.shape, size)


def _check_vocabulary(name: str, ids: Tensor, slots: Tensor, shape: tuple[int, ...], size: int) -> None:
    """`ids` are on the host, from these `slots` of the flattened batch."""
    if len(outside := _outside(ids, size).nonzero()):
        row, place = divmod(int(slots[outside[0]]), shape[1])
        raise BatchError(
            f"{name} holds {int(ids[outside[0]])} at row {row}, position {place}, which is outside the model's "
            f"vocabulary of {size}. Check that the tokenizer is the model's, or call resize_token_embeddings."
        )


def _outside(ids: Tensor, size: int) -> Tensor:
    return (ids < 0) | (ids >= size)


def _check_positions(documents: Documents, limit: int | None) -> None:
    if limit is not None and (documents.positions >= limit).any():
        raise BatchError(
            f"A document reaches position {int(documents.positions.max())}, but the model has learned only "
            f"{limit} positions. Shorten the document."
        )


def _check_holes(documents: Documents, module: Any, arguments: dict[str, Any]) -> None:
    if not len(documents.holes):
        return
    patch = patch_of(module)
    row, column = divmod(int(documents.slots[documents.holes[0]]), documents.shape[1])
    if not patch.family.takes_holes():
        raise BatchError(
            f"attention_mask has a 0 within a document, at row {row}, position {column}, and seqshard cannot mask "
            f"tokens in the mixers of a {module.config.model_type} model. Remove the masked tokens from the row, and "
            "pad only at its ends."
        )
    lowest = patch.family.hole_position(arguments) or 0
    if patch.position_limit is not None and documents.positions.min() < lowest:
        raise BatchError(
            "position_ids is negative where attention_mask has a 0 within a document, and the model has learned no "
            "such position. Put 0 there."
        )
