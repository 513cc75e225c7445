"""Model FLOPs: the matmuls that a forward and backward need, whatever is recomputed, padded or exchanged.

A prefix that is computed once counts once.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile
from math import prod
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedModel

from seqshard.notices import say_once
from seqshard.patches.attention import AttentionConfig
from seqshard.patches.batch import CountedBatch
from seqshard.patches.families.base import VisionFamily, attended_pairs
from seqshard.patches.pipeline.stage import full_structure
from seqshard.patches.state import patch_of
from seqshard.patches.structure import (
    EXPERT_SHARE,
    head_of,
    idle_modules,
    is_classifier,
    is_packed,
    layer_list,
    layers_of,
)
from seqshard.patches.vision.encoder import VisionEncoder, Work, host_within

# Matrices that are looked up or added, and the originals that PEFT's `modules_to_save` no longer runs.
_NOT_MULTIPLIED = ("bias", "lora_embedding", "original_module")


@dataclass
class BatchCounts:
    """What the FLOPs of some batches depend on."""

    lengths: Counter[int] = field(default_factory=Counter)
    """How many documents have each. A list would grow without end in a run that never logs."""
    shared: Counter[int] = field(default_factory=Counter)
    """The same of the prefixes that documents took from others."""
    head_rows: int = 0
    encoded: Counter[tuple[int, Work]] = field(default_factory=Counter)
    """How many of the items that encoders took have each kind and size."""
    blocks: Counter[int] = field(default_factory=Counter)
    """How many runs of tokens that attend both ways have each length."""

    def add(self, batch: CountedBatch) -> None:
        self.lengths.update(batch.lengths)
        self.shared.update(batch.shared)
        self.head_rows += batch.head_rows
        self.encoded += batch.encoded
        self.blocks += batch.blocks


def model_flops(model: PreTrainedModel, work: BatchCounts, shape: Callable[[Tensor], Sequence[int]]) -> float:
    """Of the layers that this rank holds, over all of `work`. `shape` gives a weight's, which may be sharded.

    The model must have run, because attention's sizes are noted as it does.
    """
    family = patch_of(model).family
    held = set(model.modules()) - idle_modules(model, family)
    # A prefix costs in its document what it would cost as a document.
    lengths, shared = (np.fromiter(some.elements(), dtype=np.float64) for some in (work.lengths, work.shared))
    tokens = float(lengths.sum() - shared.sum())
    with full_structure(model):
        decoder, head = family.decoder(model), head_of(model)
        count = _Count(held, shape, model.config.get_text_config())
        inputs_train = any(_trains(module) for module in _embeddings(decoder, model))
        for encoder in family.encoders(model.config) if isinstance(family, VisionFamily) and work.encoded else ():
            if own := Counter(size for kind, size in work.encoded.elements() if kind in encoder.kinds):
                count.add_encoder(encoder, model, own)
                inputs_train |= any(map(_trains, encoder.modules(model)))
        forward_only = _without_backward(decoder, inputs_train)
        forward_only.update(*(module.modules() for module in filter(family.takes_no_gradient, decoder.modules())))
        count.add_weights(decoder, tokens, forward_only)
        for module in filter(held.__contains__, decoder.modules()):
            forward = family.mixer_flops(module, lengths) - family.mixer_flops(module, shared)
            if isinstance(config := vars(module).get("config"), AttentionConfig) and config.last_call:
                (width, window), chunk = config.last_call, family.mask_chunk(module)
                forward += 2 * width * (_pairs(lengths, window, chunk) - _pairs(shared, window, chunk))
                if mode := family.block_attention(module):
                    forward += 2 * width * _block_pairs(work.blocks, window if mode == "whole" else None)
            count.total += forward * (1 if module in forward_only else 3)
        forward_only = set() if inputs_train or _trains(decoder) else set(head.modules())
        count.add_weights(head, tokens if is_classifier(model) else work.head_rows, forward_only)
    return count.total


@dataclass
class _Count:
    held: set[nn.Module]
    shape: Callable[[Tensor], Sequence[int]]
    config: Any
    total: float = 0

    def add_weights(self, module: nn.Module, rows: float, forward_only: set[nn.Module]) -> None:
        """A matrix costs one matmul forward, one for its input's gradient, and one for its own."""
        if isinstance(module, nn.Embedding):
            return
        for name, weight in module.named_parameters(recurse=False) if module in self.held else ():
            is_matrix_packed = name == "weight" and is_packed(module)
            shape: Any = (module.out_features, module.in_features) if is_matrix_packed else self.shape(weight)
            if len(shape) > 1 and _is_multiplied(name):
                self.total += 2 * rows * prod(shape) * (1 + (module not in forward_only) + weight.requires_grad)
        for name, child in module.named_children():
            if _is_multiplied(name):
                self.add_weights(child, rows * self._active_share(module) if name == "experts" else rows, forward_only)

    def _active_share(self, block: nn.Module) -> float:
        """Of the routed experts, for each token. LongCat's router also counts those that have no weights."""
        owners = *block.modules(), self.config

        def first(*names: str) -> Any:
            return next((value for name in names for one in owners if (value := _setting(one, name))), np.nan)

        active = first("top_k", "top_k_experts", "num_experts_per_tok")
        if np.isnan(share := active / first("n_routed_experts", "num_experts", "num_local_experts")):
            say_once(f"{type(block).__name__} has no top_k or no num_experts, so the logs have no FLOPs and no mfu.")
        return share

    def add_encoder(self, encoder: VisionEncoder, model: PreTrainedModel, encoded: Counter[Work]) -> None:
        """Its blocks and what comes before them work on patches, and the rest is taken to work on tokens."""
        tokens, patches, pairs = np.array(list(encoded.values())) @ np.array(list(encoded), dtype=np.float64)
        tower, *projectors = encoder.modules(model)
        parts, blocks = list(tower.children()), layer_list(tower)
        stem = [part for name, part in tower.named_children() if any(word in name for word in ("embed", "conv"))]
        self.held -= {module for part in encoder.unreached(host_within(model)) for module in part.modules()}
        forward_only = _without_backward(tower, any(map(_trains, stem))) | {*chain(*map(nn.Module.modules, stem))}
        repeats = {getattr(tower, name): count for name, count in encoder.stem_repeats.items()}
        for part in (*parts, *projectors):
            rows = patches if part in stem or blocks in part.modules() else tokens
            self.add_weights(part, rows * repeats.get(part, 1), forward_only)
        for block in filter(self.held.__contains__, blocks):
            self.total += 4 * encoder.width * pairs * (1 if block in forward_only else 3)


def _setting(owner: Any, name: str) -> Any:
    """Split experts count only this rank's, while their weights' shapes here are the full ones."""
    share = vars(owner).get(EXPERT_SHARE) if name == "num_experts" else None
    return owner.num_experts * share.mesh.ep_size if share else getattr(owner, name, None)


def _pairs(lengths: np.ndarray, window: int | None, chunk: int | None) -> float:
    if chunk is None:
        return attended_pairs(lengths, window)
    return float((lengths // chunk).sum()) * chunk * (chunk + 1) / 2 + attended_pairs(lengths % chunk)


def _block_pairs(blocks: Counter[int], lifted_window: int | None) -> float:
    """Beyond the causal ones: each query's later keys, and the earlier ones that a window would have hidden."""
    lengths = np.fromiter(blocks.elements(), dtype=np.float64)
    return 2 * attended_pairs(lengths) - lengths.sum() - attended_pairs(lengths, lifted_window)


def _is_multiplied(name: str) -> bool:
    return not any(word in name for word in _NOT_MULTIPLIED)


def _trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _embeddings(decoder: nn.Module, model: PreTrainedModel) -> Iterator[nn.Module]:
    yield model.get_input_embeddings()  # with any adapter around it
    yield from (module for module in decoder.modules() if isinstance(module, nn.Embedding))


def _without_backward(stack: nn.Module, inputs_train: bool) -> set[nn.Module]:
    """The modules of the layers below the first that is trained."""
    if inputs_train:
        return set()
    if not _trains(stack):
        return set(stack.modules())
    frozen = takewhile(lambda layer: not _trains(layer), layers_of(stack))
    return {module for layer in frozen for module in layer.modules()}
