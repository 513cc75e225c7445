"""A frozen copy of a trained LoRA adapter, beside it in the same layers. It shares the base, and is sharded with it.

PEFT's `add_adapter` would save the copy with the adapter, start it from base weights that a rank may not hold, and miss
a tied head on another stage. So each layer's tables, which are by adapter name, get one more entry.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from seqshard.data.digests import array_digest, digest_of
from seqshard.parallel.sync import from_all_ranks
from seqshard.patches.state import is_patched, patch_of, reshard, shadowed
from seqshard.trainer.sharding.base import MIXED_PRECISION_DTYPES, ShardingStrategy

_PREFIX = "reference_copy_of_"
_ZERO_AT_FIRST = {"lora_B", "lora_embedding_A"}


def trained_digest(model: Any, sharding: ShardingStrategy) -> str | None:
    """Of the active adapters' matrices, on any mesh. None if they add nothing yet. Every rank must make this call."""
    own, is_first = {}, dist.get_rank(sharding.mesh.stage_group) == 0  # the others may hold no values
    for name, weight in _active_weights(model).items():
        if ".lora_" in name and "magnitude" not in name:
            with _full(weight, sharding) as full:
                if is_first:
                    values = full.detach().to("cpu", torch.float32).numpy()
                    own[name] = array_digest(values), not _ZERO_AT_FIRST.isdisjoint(name.split(".")) and values.any()
    found = {name: entry for theirs in from_all_ranks(own) for name, entry in theirs.items()}
    digests = {name: digest for name, (digest, _) in found.items()}
    return digest_of(digests) if any(adds for _, adds in found.values()) else None


@torch.no_grad()
def copy_adapter(model: Any, sharding: ShardingStrategy) -> None:
    """In place of any earlier copy. Every rank must make this call."""
    # With this, deepcopy shares the model's patch and configs, and keeps what is tied so.
    shared = [patch_of(module) for module in model.modules() if is_patched(module)]
    memo: dict[int, Any] = {id(one): one for one in (*shared, model.config, model.config.get_text_config())}
    for weight in _active_weights(model).values():
        # FSDP2 rounds what it holds, and takes no more weights once it has sharded a model.
        dtype = MIXED_PRECISION_DTYPES.get(sharding.accelerator.mixed_precision) if type(weight) is DTensor else None
        with _full(weight, sharding) as full:
            memo[id(weight)] = nn.Parameter(full.to(dtype or weight.dtype, copy=True), requires_grad=False)
    for layer in _layers(model):
        for table in [*vars(layer).values(), *layer.children()]:
            for name in model.active_adapters:
                if isinstance(table, set) and name in table:
                    table.add(_PREFIX + name)
                elif hasattr(table, "keys") and name in table:
                    table[_PREFIX + name] = deepcopy(table[name], memo)
    for name, module in model.named_modules():
        if _PREFIX in name and isinstance(module, nn.Dropout):
            module.p = 0.0  # it never trains, and a rate anywhere in the model keeps a forward from sharing prefixes
    model.register_state_dict_post_hook(_leave_out_copy)


@contextmanager
def copy_active(model: Any) -> Iterator[None]:
    """PEFT's `set_adapter` would also freeze the adapter meanwhile, which FSDP2 would remember."""
    with ExitStack() as stack:
        for layer in _layers(model):
            stack.enter_context(shadowed(layer, "_active_adapter", [_PREFIX + name for name in layer.active_adapters]))
        yield


def is_copy(weight_name: str) -> bool:
    return f".{_PREFIX}" in weight_name


def _layers(model: nn.Module) -> list[Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    return [module for module in model.modules() if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)]


def _active_weights(model: Any) -> dict[str, Tensor]:
    reshard(model)
    active = set(model.active_adapters)
    return {name: weight for name, weight in model.named_parameters() if not active.isdisjoint(name.split("."))}


def _full(weight: Tensor, sharding: ShardingStrategy) -> Any:
    is_sharded = isinstance(weight, DTensor) or hasattr(weight, "ds_id")
    return sharding._unsharded(weight, weight.dtype) if is_sharded else nullcontext(weight)


def _leave_out_copy(model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    for name in [name for name in state if is_copy(name)]:
        del state[name]
