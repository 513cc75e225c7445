"""What a plan is asked for, and what it chooses."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from seqshard.recipe.schema import Recipe
from seqshard.trainer.fields import GPUS_PER_NODE

# Of two that cost the same, the earlier wins.
SHARDINGS = ("ddp", "fsdp2", "zero1", "zero2", "zero3")
MOST_GPUS, MOST_TOKENS = 1024, 2**24
GB = 10**9
KEYS = {
    "sp": "sp",
    "pp": "pp",
    "checkpointing": "model.activation_checkpointing",
    "tile_tokens": "model.tile_tokens",
    "offload": "model.offload_activations",
    "keep_attention": "model.keep_attention",
    "micro_batches": "train.accumulation_steps",
}
"""The recipe's key for each field of a `Choice` that has one."""

_BYTES = {"": GB, "mb": 10**6, "gb": GB, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40, "g": GB, "t": 10**12}
_TOKENS = {"": 1, "k": 2**10, "m": 2**20}


class PlanError(ValueError):
    """No plan can be made as asked. The message is one line."""


@dataclass(frozen=True)
class Cluster:
    gpus: int
    gpus_per_node: int
    gpu_memory: int
    host_memory: int
    """What a node can spare for offloaded activations."""
    reserve: int
    """Of each GPU's memory, for all that is not a tensor."""

    @classmethod
    def of(
        cls,
        gpus: int,
        gpu_memory: str,
        gpus_per_node: int = GPUS_PER_NODE,
        host: str | None = None,
        reserve: str | None = None,
    ) -> "Cluster":
        """From the command's options."""
        if not 1 <= gpus <= MOST_GPUS:
            raise PlanError(f"--gpus is {gpus}. Give a number from 1 to {MOST_GPUS:,}.")
        if gpus_per_node < 1:
            raise PlanError(f"--gpus-per-node is {gpus_per_node}. Give a number of at least 1.")
        if gpus % (per_node := min(gpus, gpus_per_node)):
            raise PlanError(f"{gpus} GPUs do not fill nodes of {per_node}. Change --gpus or --gpus-per-node.")
        memory = read_size("--gpu-memory", gpu_memory)
        spare = 2 * GB + memory // 20 if reserve is None else read_size("--reserve", reserve)
        if spare >= memory:
            raise PlanError(
                f"--gpu-memory is {gpu_memory}, which leaves nothing beside the reserve of {spare / GB:.1f} GB. Give "
                "the memory of one GPU, as in 80GB, or lower --reserve."
            )
        host_memory = per_node * memory if host is None else read_size("--host-memory", host)
        return cls(gpus, per_node, memory, host_memory, spare)

    @property
    def nodes(self) -> int:
        return self.gpus // self.gpus_per_node


@dataclass(frozen=True)
class Choice:
    """All that a plan decides."""

    dp: int = 1
    sp: int = 1
    pp: int = 1
    sharding: str = "ddp"
    checkpointing: bool = False
    tile_tokens: int | None = None
    offload: bool | float = False
    keep_attention: bool = False
    micro_batches: int = 1

    @property
    def stage_size(self) -> int:
        return self.dp * self.sp

    @property
    def needs_deepspeed(self) -> bool:
        return self.sharding.startswith("zero")


@dataclass(frozen=True)
class Question:
    recipe: Recipe
    cluster: Cluster
    pinned: Mapping[str, Any] = field(default_factory=dict)
    """The fields of the `Choice` that the user has made already."""

    def __post_init__(self) -> None:
        sharding, sp, pp = self.pinned.get("sharding", "ddp"), self.pinned.get("sp", 1), self.pinned.get("pp", 1)
        if sharding not in SHARDINGS:
            raise PlanError(f"--sharding is {sharding!r}. Choose one of {', '.join(SHARDINGS)}.")
        if self.cluster.gpus % (sp * pp):
            wanted = f"sp={sp}" if pp == 1 else f"sp={sp} times pp={pp}"
            raise PlanError(f"{wanted} does not divide {self.cluster.gpus} GPUs. Change it, or --gpus.")
        if pp > 1 and sharding != "ddp":
            raise PlanError(f"{sharding} shards each weight over all ranks, which pp={pp} rules out. Leave one out.")
        if pp > 1 and self.recipe.train.mixed_precision == "fp16":
            raise PlanError("Each stage would scale fp16 on its own. At pp > 1, set train.mixed_precision to bf16.")


def rows_of(recipe: Recipe) -> int:
    """How many rows of the full length one forward of a replica may have."""
    batch = recipe.train.batch_size
    if recipe.is_online:
        return min(recipe.rl.samples_per_forward or batch * recipe.rl.num_samples, batch * recipe.rl.num_samples)
    return batch if recipe.method == "sft" else 2 * batch


def read_size(option: str, text: str) -> int:
    """In bytes. A bare number is in GB."""
    if (size := _number(text, _BYTES)) is None:
        raise PlanError(f"{option} is {text!r}, which is no size. Write one such as 80GB, 80GiB or 80.")
    return int(size)


def read_length(text: str) -> int | None:
    """None asks for the longest."""
    if text.strip().lower() == "max":
        return None
    tokens = _number(text, _TOKENS)
    if tokens is None or tokens % 1 or not 2 <= tokens <= MOST_TOKENS:
        raise PlanError(f"--length is {text!r}. Give a whole number of tokens from 2 to 16M, such as 32K, or max.")
    return int(tokens)


def _number(text: str, units: dict[str, int]) -> float | None:
    """A comma may only set off thousands: 1,5 could be meant as 1.5."""
    found = re.fullmatch(
        r"([0-9]{1,15}|[0-9]{1,3}(?:[,_][0-9]{3}){1,4})(\.[0-9]{1,9})?\s*([a-z]*)", text.strip().lower()
    )
    if found is None or found[3] not in units:
        return None
    return float(found[1].replace(",", "") + (found[2] or "")) * units[found[3]]
