"""DPO's reference log-probs, computed once for each pair.

A pair is known by a hash of all that the model is given of it, and the reference by a checksum of its weights. Every
rank holds every pair's two sums, as the next epoch takes a pair to any replica. So all ranks also know which forwards
are needed, and run the same ones.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress, groupby
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from seqshard.data.digests import digest_of
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.documents import find_documents
from seqshard.parallel.sync import from_all_ranks
from seqshard.patches.batch import vision_arguments, vision_of
from seqshard.patches.state import reshard
from seqshard.patches.structure import transformers_model
from seqshard.patches.vision.encoder import KINDS_ARGUMENT
from seqshard.patches.vision.identity import digest_of_item
from seqshard.patches.vision.media import find_media
from seqshard.trainer.dataloader import empty_batch
from seqshard.trainer.methods.frozen import FrozenModel, StartingAdapter
from seqshard.trainer.methods.shared import IS_REJECTED, response_numbers
from seqshard.trainer.sharding.base import Batch, ShardingStrategy

MOST_PAIRS = 2**20
"""About 130 MB on each rank's host. A stream may never repeat, and one that does begins with the same pairs."""
_KEY_BYTES = 16

Forwards = Callable[[Sequence[Batch]], Sequence[Tensor | None]]
"""Runs the reference on each batch. Gives its [responses] of summed log-probs, or None on a stage before the last."""


class ReferenceCache:
    def __init__(self, reference: FrozenModel | StartingAdapter, sharding: ShardingStrategy) -> None:
        self._reference, self._sharding = reference, sharding
        self._sums: dict[bytes, complex] = {}
        """The chosen and the rejected one, in a third of a tuple's memory."""
        self._weights = ""
        """The checksum of the reference that gave them."""

    def __call__(self, batches: Sequence[Batch], forwards: Forwards) -> list[Tensor]:
        """As `forwards`, which gets only the pairs that are new. Every rank must make this call."""
        mesh, model = self._sharding.mesh, transformers_model(self._sharding.model)
        pairs = [_Pairs(batch, model) for batch in batches]
        are_new = [some.to_run([key not in self._sums for key in some.keys]) for some in pairs]
        own = send_ahead(torch.tensor([self._checksum(), *map(any, are_new)]), mesh.device)
        dist.all_gather(list(everyone := own.new_empty(mesh.world_size, len(own))), own)
        checksums, *needs = everyone.T.tolist()
        is_run = list(map(any, needs))
        if (weights := digest_of(checksums)) != self._weights:
            self._sums, self._weights = {}, weights
            are_new, is_run = [[True] * len(some.keys) for some in pairs], [True] * len(pairs)

        found: dict[bytes, complex] = {}
        if wanted := list(compress(zip(pairs, are_new, strict=True), is_run)):
            for (some, new), sums in zip(wanted, forwards([some.only(new) for some, new in wanted]), strict=True):
                if sums is not None and mesh.sp_rank == 0:
                    both = (complex(*two) for two in sums.view(-1, 2).tolist())
                    found.update(zip(compress(some.keys, new), both, strict=True))
            found = dict(chain.from_iterable(theirs.items() for theirs in from_all_ranks(found)))
            self._sums.update(list(found.items())[: MOST_PAIRS - len(self._sums)])
        values = ([found[key] if key in found else self._sums[key] for key in some.keys] for some in pairs)
        return [torch.from_numpy(np.array(some, np.complex128).view(np.float64)) for some in values]

    def _checksum(self) -> int:
        """Of this rank's part of the reference. Version counters would miss a write to `weight.data`, as TRL's is."""
        model: Any = self._reference.model
        turned_off = set()
        if isinstance(self._reference, FrozenModel):
            self._reference.place()
        else:
            self._reference.settle()
            turned_off = set(model.peft_config)
        reshard(model)
        weights = (weight for name, weight in model.named_parameters() if turned_off.isdisjoint(name.split(".")))
        sums = [_word_sum(part) for one in (*weights, *model.buffers()) for part in _stored(one)]
        listed = [torch.stack(list(run)).tolist() for _, run in groupby(sums, lambda one: one.device)]
        settings = getattr(model, "active_adapter", None), self._sharding.accelerator.mixed_precision
        return int(digest_of(listed, settings), 16) % 2**63

    def state_dict(self) -> dict[str, Tensor]:
        """For a checkpoint: computed again beside other pairs, the sums would round otherwise."""
        if not self._sums:
            return {}
        return {
            "pairs": torch.frombuffer(bytearray(b"".join(self._sums)), dtype=torch.uint8).view(-1, _KEY_BYTES),
            "sums": torch.view_as_real(torch.tensor(list(self._sums.values()), dtype=torch.complex128)),
            "reference": torch.tensor(list(bytes.fromhex(self._weights)), dtype=torch.uint8),
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """On another mesh the checksum differs, and so the sums are computed again."""
        keys = (row.tobytes() for row in state["pairs"].numpy())
        self._sums = dict(zip(keys, (complex(*two) for two in state["sums"].tolist()), strict=True))
        self._weights = state["reference"].numpy().tobytes().hex()


class _Pairs:
    """A collated batch, cut into its pairs."""

    def __init__(self, batch: Batch, model: Any) -> None:
        self._batch, shape, vision = batch, batch["input_ids"].shape, vision_of(model)
        media = vision_arguments(model) - {KINDS_ARGUMENT, "token_type_ids"}
        tensors = {
            name: one.detach().cpu() for name, one in batch.items() if isinstance(one, Tensor) and name not in media
        }
        numbers = response_numbers(tensors) // 2
        lengths = torch.bincount(numbers).tolist()
        self._tokens = {name: one[0].split(lengths) for name, one in tensors.items() if one.shape[:2] == shape}
        self._others = {
            name: tensors.get(name, one) for name, one in batch.items() if name not in {*self._tokens, *media}
        }
        """What a subclass has added for all pairs."""
        shown: list[dict[str, bytes]] = [{} for _ in lengths]
        if vision and media & batch.keys():
            documents = find_documents(shape, position_ids=tensors["position_ids"])
            found = find_media(vision.family, model.config, batch | tensors, documents)
            pair_of = numbers.flatten()[documents.starts].tolist()
            for item in found.items:
                own = shown[pair_of[found.homes[item.origin]]]
                own[f"item {len(own)}"] = digest_of_item(item)
        self._has_media = any(shown)
        self.keys = [
            _key(self._others | own | {name: some[pair] for name, some in self._tokens.items()})
            for pair, own in enumerate(shown)
        ]

    def to_run(self, is_new: list[bool]) -> list[bool]:
        """Only the processor could take a batch's media apart."""
        return [any(is_new)] * len(is_new) if self._has_media else is_new

    def only(self, is_kept: list[bool]) -> Batch:
        if all(is_kept):
            return self._batch
        if not any(is_kept):
            return empty_batch()
        return self._others | {
            name: torch.cat(list(compress(some, is_kept)))[None] for name, some in self._tokens.items()
        }


def _key(pair: Batch) -> bytes:
    if IS_REJECTED in pair and (pair["position_ids"] == 0).sum() == 2:
        del pair[IS_REJECTED]  # it is there for another pair of the batch
    digest = xxhash.xxh3_128()
    for name, value in sorted(pair.items()):
        is_tensor = isinstance(value, Tensor)
        digest.update(repr((name, value.shape, value.dtype) if is_tensor else (name, value)).encode())
        digest.update(value.contiguous().flatten().view(torch.uint8).numpy().data if is_tensor else b"")
    return digest.digest()


def _stored(tensor: Any) -> Iterator[Tensor]:
    """The plain tensors that hold this rank's part of it."""
    if hasattr(tensor, "ds_tensor"):  # ZeRO-3 pads the last parts with whatever the memory held
        yield tensor.ds_tensor[: max(tensor.ds_numel - dist.get_rank() * len(tensor.ds_tensor), 0)]
    elif hasattr(tensor, "__tensor_flatten__"):  # FSDP2's shards, and torchao's weights
        for name in tensor.__tensor_flatten__()[0]:
            yield from _stored(getattr(tensor, name))
    elif isinstance(tensor, Tensor) and not tensor.is_meta:
        yield tensor


def _word_sum(tensor: Tensor) -> Tensor:
    """Of its bits, as the widest integers that fit. In their own width, doubling 512 values would not change it."""
    raw = tensor.detach().contiguous().flatten().view(torch.uint8)
    width = math.gcd(8, len(raw), int(raw.storage_offset()))
    return raw.view(getattr(torch, f"int{8 * width}")).sum(dtype=torch.int64)
