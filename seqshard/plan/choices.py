"""What a plan is asked for, and what it chooses."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import lcm
from typing import Any

from seqshard.recipe.schema import Recipe
from seqshard.trainer.fields import GPUS_PER_NODE

# Of two that cost the same, the earlier wins.
SHARDINGS = ("ddp", "fsdp2", "hsdp", "zero1", "zero2", "zero3")
MOST_GPUS, MOST_TOKENS, LARGEST_GROUP = 1024, 2**24, 4096
GB = 10**9
LINK_SPEED, NETWORK_SPEED = "200GB/s", "25GB/s"
"""Round figures for an H100 with NVLink, and with a 200 Gbit/s port of its own."""
EXPERT_LOAD = 2.0
"""With ep, a rank has room for this many times an even share of the routed tokens, in every layer."""
_SLOWEST, _FASTEST = 10**6, 100_000 * GB
KEYS = {
    "sp": "sp",
    "pp": "pp",
    "ep": "ep",
    "sharding": "sharding",
    "shard_size": "shard_size",
    "checkpointing": "model.activation_checkpointing",
    "tile_tokens": "model.tile_tokens",
    "offload": "model.offload_activations",
    "keep_attention": "model.keep_attention",
    "offload_optimizer": "train.offload_optimizer",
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
    """What a node can spare for offloaded activations and optimizer state."""
    reserve: int
    """Of each GPU's memory, for all that is not a tensor."""
    link_speed: float
    """Bytes a second that one GPU sends to others of its node."""
    network_speed: float
    """And to those of other nodes."""

    @classmethod
    def of(
        cls,
        gpus: int,
        gpu_memory: str,
        gpus_per_node: int = GPUS_PER_NODE,
        host: str | None = None,
        reserve: str | None = None,
        link_speed: str = LINK_SPEED,
        network_speed: str = NETWORK_SPEED,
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
        speeds = read_speed("--link-speed", link_speed), read_speed("--network-speed", network_speed)
        return cls(gpus, per_node, memory, host_memory, spare, *speeds)

    @property
    def nodes(self) -> int:
        return self.gpus // self.gpus_per_node

    def group_nodes(self, size: int) -> tuple[int, ...]:
        """As `Mesh.sp_nodes`, of the group of `size` neighbours in which the fewest pairs of ranks share a node."""
        # The groups' places in their nodes repeat from here on.
        firsts = range(0, min(lcm(size, self.gpus_per_node), self.gpus), size)
        groups = ([rank // self.gpus_per_node for rank in range(first, first + size)] for first in firsts)
        worst = min(groups, key=lambda nodes: sum(ranks**2 for ranks in Counter(nodes).values()))
        return tuple(map(worst.index, worst))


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
    offload_optimizer: bool = False
    shard_size: int | None = None
    """With HSDP only."""
    ep: int = 1

    @property
    def stage_size(self) -> int:
        return self.dp * self.sp

    @property
    def strategy(self) -> "Choice":
        """Without the memory options: the mesh, the micro-batches, and where the state is."""
        return replace(self, checkpointing=False, tile_tokens=None, offload=False, keep_attention=False)

    @property
    def placement(self) -> "Choice":
        """All that the weights, their state and their traffic depend on, to which `dp` and `sp` are alike."""
        return replace(self.strategy, dp=self.stage_size, sp=1)

    @property
    def shards(self) -> int:
        """Into which FSDP2 or ZeRO cuts a weight."""
        return self.shard_size or self.stage_size

    @property
    def is_fsdp(self) -> bool:
        return self.sharding in ("fsdp2", "hsdp")

    @property
    def needs_deepspeed(self) -> bool:
        return self.sharding.startswith("zero")


@dataclass(frozen=True)
class Groups:
    """What one forward of a replica may hold. A group is the rows that begin with one prompt."""

    count: int
    size: int = 1
    response: int | None = None
    """The most tokens that follow the prompt in a row. None if nothing is known to be shared."""
    samples_per_forward: int | None = None
    """As in a recipe, where both limits are on the tokens that are computed."""
    tokens_per_forward: int | None = None

    @classmethod
    def of(cls, recipe: Recipe, group_size: int | None = None, response_length: int | None = None) -> "Groups":
        """From the recipe, and the command's options for what it does not say."""
        count, rl, method = recipe.train.batch_size, recipe.rl, recipe.method
        if group_size is not None and not 1 <= group_size <= LARGEST_GROUP:
            raise PlanError(f"--group-size is {group_size}. Give a number from 1 to {LARGEST_GROUP:,}.")
        if response_length is not None and response_length < 1:
            raise PlanError(f"--response-length is {response_length}. Give a number of at least 1.")
        if recipe.is_online:
            if group_size not in (None, rl.num_samples) or response_length not in (None, rl.max_new_tokens):
                raise PlanError(f"With {method}, rl.num_samples and rl.max_new_tokens make the groups. Set those.")
            if rl.samples_per_forward == 1:  # each response goes alone
                return cls(1)
            count = min(count, rl.samples_per_forward or count)
            return cls(count, rl.num_samples, rl.max_new_tokens, rl.samples_per_forward, rl.tokens_per_forward)
        if recipe.data_method != "sft":
            if group_size not in (None, 2):
                raise PlanError(f"--group-size is {group_size}, but with {method} a group is a pair. Leave it out.")
            return cls(count, 2, response_length)
        if group_size in (None, 1) and response_length is not None:
            raise PlanError("--response-length is for rows that share a prompt. Add a --group-size of 2 or more.")
        if group_size not in (None, 1) and response_length is None:
            raise PlanError("--group-size does not say how much of a row is shared. Add --response-length.")
        return cls(count, group_size or 1, response_length)

    def most_tokens(self, length: int) -> int:
        """That a forward may compute, if a row has up to `length`."""
        most = min(self.count * self.size, self.samples_per_forward or MOST_TOKENS) * length
        return min(most, max(self.tokens_per_forward or most, length))

    def unshared(self) -> "Groups":
        rows = min(self.count * self.size, self.samples_per_forward or MOST_TOKENS)
        return Groups(rows, tokens_per_forward=self.tokens_per_forward)


@dataclass(frozen=True)
class Question:
    recipe: Recipe
    cluster: Cluster
    pinned: Mapping[str, Any] = field(default_factory=dict)
    """The fields of the `Choice` that the user has made already."""
    group_size: int | None = None
    """The rows that begin with one prompt. By default the recipe's."""
    response_length: int | None = None
    """The most tokens that follow that prompt in a row. By default the recipe's, if it has a limit."""
    media_share: float | None = None
    """The most of a row's tokens that are images, video or audio. By default all, unless the data has none."""

    @property
    def groups(self) -> Groups:
        return Groups.of(self.recipe, self.group_size, self.response_length)

    def __post_init__(self) -> None:
        Groups.of(self.recipe, self.group_size, self.response_length)  # to raise
        if self.media_share is not None and not 0 <= self.media_share <= 1:
            raise PlanError(f"--media-share is {self.media_share:g}. Give a number from 0 to 1, such as 0.25.")
        sp, pp = self.pinned.get("sp", 1), self.pinned.get("pp", 1)
        if self.cluster.gpus % (sp * pp):
            wanted = f"sp={sp}" if pp == 1 else f"sp={sp} times pp={pp}"
            raise PlanError(f"{wanted} does not divide {self.cluster.gpus} GPUs. Change it, or --gpus.")
        if self.cluster.gpus % (shard_size := self.pinned.get("shard_size", 1)):
            raise PlanError(f"shard_size={shard_size} does not divide {self.cluster.gpus} GPUs. Change it, or --gpus.")
        if self.cluster.gpus % (pp * (ep := self.pinned.get("ep", 1))):
            wanted = f"ep={ep}" if pp == 1 else f"ep={ep} times pp={pp}"
            raise PlanError(f"{wanted} does not divide {self.cluster.gpus} GPUs. Change it, or --gpus.")
        if pp > 1 and self.recipe.train.mixed_precision == "fp16":
            raise PlanError("Each stage would scale fp16 on its own. At pp > 1, set train.mixed_precision to bf16.")


def read_size(option: str, text: str) -> int:
    """In bytes. A bare number is in GB."""
    if (size := _number(text, _BYTES)) is None:
        raise PlanError(f"{option} is {text!r}, which is no size. Write one such as 80GB, 80GiB or 80.")
    return int(size)


def read_speed(option: str, text: str) -> float:
    """In bytes a second. A bare number is in GB/s."""
    if re.search(r"bit|bps|[MGT]b", text):
        raise PlanError(f"{option} is {text!r}, which counts bits. Divide it by 8: 400 Gbit/s is 50GB/s.")
    if (speed := _number(text.strip().lower().removesuffix("/s"), _BYTES)) is None:
        raise PlanError(f"{option} is {text!r}, which is no speed. Write one such as 25GB/s or 25.")
    if not _SLOWEST <= speed <= _FASTEST:
        raise PlanError(f"{option} is {text!r}. Give what one GPU sends in a second, from 1MB/s to 100TB/s.")
    return speed


def read_length(text: str) -> int | None:
    """None asks for the longest."""
    if text.strip().lower() == "max":
        return None
    tokens = _number(text, _TOKENS)
    if tokens is None or tokens % 1 or not 2 <= tokens <= MOST_TOKENS:
        raise PlanError(f"--length is {text!r}. Give a whole number of tokens from 2 to 16M, such as 32K, or max.")
    return int(tokens)


def read_response_length(text: str) -> int:
    if (tokens := _number(text, _TOKENS)) is None or tokens % 1:
        raise PlanError(f"--response-length is {text!r}. Give a whole number of tokens, such as 512 or 4K.")
    return int(tokens)


def _number(text: str, units: dict[str, int]) -> float | None:
    """A comma may only set off thousands: 1,5 could be meant as 1.5."""
    found = re.fullmatch(
        r"([0-9]{1,15}|[0-9]{1,3}(?:[,_][0-9]{3}){1,4})(\.[0-9]{1,9})?\s*([a-z]*)", text.strip().lower()
    )
    if found is None or found[3] not in units:
        return None
    return float(found[1].replace(",", "") + (found[2] or "")) * units[found[3]]
