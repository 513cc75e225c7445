"""The mesh of ranks: pipeline (PP) × data (DP) × sequence (SP) parallelism.

Expert parallelism (EP) adds no ranks. It groups those of a stage in another way, for the routed experts alone.
"""

import logging
import math
import os
import socket
import sys
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from seqshard.parallel.devices import use_expandable_segments
from seqshard.parallel.timeouts import extend_heartbeat, run_timeout, share_timeout

logger = logging.getLogger("seqshard")


@dataclass
class Traffic:
    bytes: int = 0
    """What this rank has sent to the other ranks of its SP group so far, in all-to-alls."""
    expert_bytes: int = 0
    """And to those of its EP group."""


@dataclass(frozen=True, eq=False)
class Mesh:
    """This rank's place among all ranks. Made by `init_mesh`."""

    device_mesh: DeviceMesh
    device: torch.device
    sp_rank: int
    sp_size: int
    dp_rank: int
    dp_size: int
    pp_rank: int
    pp_size: int
    stage_group: dist.ProcessGroup | None = None
    """The ranks that hold this rank's layers, and average their gradients. None stands for all ranks."""
    sp_nodes: tuple[int, ...] = ()
    """A number for the node of each rank of this SP group. Without any, they share one."""
    ep_rank: int = 0
    ep_size: int = 1
    ep_group: dist.ProcessGroup | None = None
    """The `ep_size` neighbours that hold each routed expert once between them."""
    expert_group: dist.ProcessGroup | None = None
    """The ranks of this stage that hold the same experts as this one."""
    traffic: Traffic = field(default_factory=Traffic)

    @property
    def sp_group(self) -> dist.ProcessGroup:
        return self.device_mesh.get_group("sp")

    @property
    def pp_group(self) -> dist.ProcessGroup:
        return self.device_mesh.get_group("pp")

    @property
    def stage_size(self) -> int:
        return self.sp_size * self.dp_size

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    @property
    def world_size(self) -> int:
        return self.stage_size * self.pp_size

    def __str__(self) -> str:
        others = (f", {name}={size}" for name, size in (("pp", self.pp_size), ("ep", self.ep_size)) if size > 1)
        return f"sp={self.sp_size}" + "".join(others)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Mesh":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Process groups cannot be pickled, so the loading process joins a mesh of the same shape.
        return init_mesh, (self.sp_size, self.pp_size, self.ep_size)


def init_mesh(sp: int = 1, pp: int = 1, ep: int = 1) -> Mesh:
    """Join or start the default process group, and arrange its ranks with `sp` neighbours to a sequence.

    The first `1 / pp` of the ranks hold the first range of layers, and so on. Among those, each `ep` neighbours share
    out the routed experts.
    Every rank must make this call. It also works in one plain process.
    """
    for name, size in (("sp", sp), ("pp", pp), ("ep", ep)):
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {size!r}.")
    world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if world_size % (sp * pp):
        wanted = f"sp={sp}" if pp == 1 else f"sp={sp} times pp={pp}"
        raise ValueError(
            f"The world size is {world_size}, which {wanted} does not divide. "
            f"Launch a multiple of {sp * pp} ranks, or change {'sp' if pp == 1 else 'sp or pp'}."
        )
    if world_size // pp % ep:
        raise ValueError(
            f"ep={ep} does not divide the {world_size // pp} ranks that hold a layer (dp times sp). It adds no ranks "
            f"of its own, so launch a multiple of {math.lcm(sp, ep) * pp}, or change ep."
        )
    device, timeout = _select_device(), run_timeout(stages=pp)
    if device.type == "cuda":
        use_expandable_segments(device)
        extend_heartbeat(timeout)
    share_timeout(timeout)
    if not dist.is_initialized():
        backend = dist.get_default_backend_for_device(device)
        if "WORLD_SIZE" in os.environ:
            dist.init_process_group(backend, timeout=timeout)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            # transformers takes any process group for a launcher's, and would advise using one.
            logging.getLogger("transformers.training_args").addFilter(
                lambda record: "parallel_mode != " not in str(record.msg)
            )
    mesh = _arrange(dist.group.WORLD, device, sp, pp)
    return mesh if ep == 1 else _with_experts(mesh, ep)


def training_accelerator() -> torch.device | None:
    """The kind of device that ranks run on, or None for the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes"):
        return None
    backend = dist.Backend.default_device_backend_map.get(accelerator.type, "gloo")
    # An accelerator without collectives of its own (MPS), or a gloo group that the user started, means CPU.
    return None if backend == "gloo" or (dist.is_initialized() and dist.get_backend() == "gloo") else accelerator


def check_accelerate() -> None:
    """Refuse an `Accelerator` that does not see all ranks, or that splits a sequence or a layer by itself."""
    module = sys.modules.get("accelerate.state")
    state = module.AcceleratorState._shared_state if module else {}
    if (seen := state.get("num_processes", dist.get_world_size())) != dist.get_world_size():
        raise ValueError(
            f"The mesh has {dist.get_world_size()} ranks, but accelerate sees {seen}, so gradients would not be "
            "averaged. On a CPU, set ACCELERATE_USE_CPU=1."
        )
    other = state.get("parallelism_config")
    if other and (other.sp_enabled or other.cp_enabled or other.tp_enabled):
        raise ValueError(
            "accelerate's own sequence, context or tensor parallelism is on as well. "
            "Remove it from parallelism_config; the mesh alone sets sp."
        )


def _select_device() -> torch.device:
    if (accelerator := training_accelerator()) is None:
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        # Schedulers that show each rank only its own device still number the local ranks.
        local_rank = int(os.environ["LOCAL_RANK"])
        torch.accelerator.set_device_index(index := local_rank % torch.accelerator.device_count())
        if index != local_rank:
            _set_local_rank(index)
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def _set_local_rank(index: int) -> None:
    """accelerate's DDP and barriers, DeepSpeed and transformers' loading all take the local rank for a device index."""
    from accelerate.state import AcceleratorState, PartialState

    os.environ["LOCAL_RANK"] = str(index)
    for state in (PartialState._shared_state, AcceleratorState._shared_state):
        if state:  # TrainingArguments or an Accelerator has read the variable already
            state["local_process_index"] = index
    # The first local rank never comes here. With an index of 0, this one too would go first in `main_process_first`.
    PartialState.is_local_main_process = False


@cache
def _arrange(world: dist.ProcessGroup, device: torch.device, sp: int, pp: int) -> Mesh:
    """Cached, because every new mesh opens communicators that live as long as `world`."""
    dp = world.size() // (sp * pp)
    device_mesh = init_device_mesh(device.type, (pp, dp, sp), mesh_dim_names=("pp", "dp", "sp"))
    stage_group = dist.new_subgroups(dp * sp)[0] if pp > 1 else None
    return Mesh(
        device_mesh=device_mesh,
        device=device,
        sp_rank=device_mesh.get_local_rank("sp"),
        sp_size=sp,
        dp_rank=device_mesh.get_local_rank("dp"),
        dp_size=dp,
        pp_rank=device_mesh.get_local_rank("pp"),
        pp_size=pp,
        stage_group=stage_group,
        expert_group=stage_group,
        sp_nodes=_find_nodes(sp) if sp > 1 else (),
    )


@cache
def _with_experts(mesh: Mesh, ep: int) -> Mesh:
    ep_group, expert_group = _expert_groups(dist.group.WORLD, mesh.stage_size, ep)
    rank = dist.get_rank(ep_group)
    return replace(mesh, ep_rank=rank, ep_size=ep, ep_group=ep_group, expert_group=expert_group, traffic=Traffic())


@cache
def _expert_groups(world: dist.ProcessGroup, stage_size: int, ep: int) -> tuple[Any, Any]:
    """This rank's EP group, and the ranks of its stage that hold the same experts."""
    holders = torch.arange(world.size(), device="cpu").view(-1, stage_size // ep, ep).transpose(1, 2).flatten(0, 1)
    return dist.new_subgroups(ep)[0], dist.new_subgroups_by_enumeration(holders.tolist())[0]


@cache
def weight_mesh(world: dist.ProcessGroup, device_type: str, shard_size: int, ep: int = 1) -> DeviceMesh:
    """FSDP2's. Its last dimension has the `shard_size` neighbours that share one copy of the weights.

    With `ep` it is that of the routed experts, and has only the ranks that hold the same ones.
    """
    if shard_size == world.size():
        return DeviceMesh.from_group(world if ep == 1 else _expert_groups(world, shard_size, ep)[1], device_type)
    if ep > 1:
        sizes = world.size() // shard_size, shard_size // ep, ep
        return init_device_mesh(device_type, sizes, mesh_dim_names=("replicate", "shard", "ep"))["replicate", "shard"]
    shape = world.size() // shard_size, shard_size
    return init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard"))


def machine_of_each_rank() -> list[Any]:
    """Equal for the ranks of one machine. Every rank must make this call."""
    machines: list[Any] = [None] * dist.get_world_size()
    # Containers may share a host name, and GROUP_RANK numbers the launchers.
    dist.all_gather_object(machines, (socket.gethostname(), os.environ.get("GROUP_RANK")))
    return machines


def _find_nodes(sp: int) -> tuple[int, ...]:
    """Of this rank's SP group. Warns if any group spans several."""
    machines = machine_of_each_rank()
    spans = {first: len(set(machines[first : first + sp])) for first in range(0, len(machines), sp)}
    if dist.get_rank() == 0 and (first := next((first for first in spans if spans[first] > 1), None)) is not None:
        logger.warning(
            "seqshard: The SP group of ranks %d to %d spans %d machines, so a document that is cut between them is "
            "exchanged over the network in each layer. The result is the same, but may be slower. If memory allows, "
            "choose an sp that divides a machine's ranks (%d).",
            *(first, first + sp - 1, spans[first], machines.count(machines[first])),
        )
    own = machines[dist.get_rank() // sp * sp :][:sp]
    return tuple(map(own.index, own))
