"""FSDP2 over all ranks or within groups of them (HSDP), by the settings of accelerate's plugin.

accelerate's own wrapping would round the loss and the summed gradients to bf16, replay checkpointed layers with
other dropout masks, and first cast the full model to fp32 on one host.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils.fsdp_utils import fsdp2_prepare_auto_wrap_policy
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from seqshard.data.digests import files_digest
from seqshard.errors import CheckpointError, UnsupportedModelError
from seqshard.parallel.balance import distribute_by_cost
from seqshard.parallel.mesh import Mesh, weight_mesh
from seqshard.parallel.sync import from_all_ranks, from_first_rank, raise_on_all_ranks
from seqshard.patches.activations.recompute import enable_checkpointing
from seqshard.patches.experts import average_expert_gradients, routed_experts, split_weights
from seqshard.patches.lazy_loading import WEIGHT_FILES
from seqshard.patches.lazy_weights import is_unread, read
from seqshard.patches.state import reshard
from seqshard.patches.structure import head_of, transformers_model
from seqshard.trainer.optimizers.owners import on_shards
from seqshard.trainer.sharding.base import MIXED_PRECISION_DTYPES, ShardingStrategy, Slot, Span
from seqshard.trainer.sharding.collect import Weights
from seqshard.trainer.sharding.packed import check_for_fsdp, share_4bit_layers


class FSDPStrategy(ShardingStrategy):
    """Each rank reads its own shard of a weight that all have loaded lazily.

    Of any other, only rank 0's values count, so the other ranks' models may be on the meta device. Split experts come
    from the first rank that holds them.
    """

    is_sharded = True

    def __init__(self, model: nn.Module, mesh: Mesh, accelerator: Any, shard_size: int) -> None:
        """Each `shard_size` neighbouring ranks share one copy of the weights."""
        super().__init__(model, mesh, accelerator)
        self._shard_size, self._copies = shard_size, mesh.world_size // shard_size
        if shard_size % mesh.ep_size:
            raise ValueError(
                f"HSDP keeps a copy of the weights on each {shard_size} ranks, which ep={mesh.ep_size} does not "
                "divide. Change either."
            )
        check_for_fsdp(model, MIXED_PRECISION_DTYPES.get(accelerator.mixed_precision))

    def __str__(self) -> str:
        return "FSDP2" if self._copies == 1 else f"HSDP ({self._copies} copies, each on {self._shard_size} ranks)"

    def take_in(self, model: nn.Module) -> None:
        """Not before it is sharded."""

    def check_can_train(self, optimizer: Optimizer | None) -> None:
        if optimizer is not None and not isinstance(self.model, FSDPModule):
            raise ValueError(
                "This optimizer holds the full weights, which FSDP2 replaces by shards. Pass "
                "optimizer_cls_and_kwargs, or make it in create_optimizer, from the model's parameters at that time."
            )

    def offload_optimizer(self) -> None:
        """The shards that it steps are the only weights, so those and their gradients go with it."""
        self.accelerator.state.fsdp_plugin.cpu_offload = CPUOffloadPolicy()

    def place(self) -> None:
        if not isinstance(self.model, FSDPModule):
            self._shard(self.accelerator.state.fsdp_plugin)
        reshard(self.model)

    def adopt(self, optimizer: Optimizer) -> Optimizer:
        self._check_on_experts(optimizer)
        return on_shards(optimizer, self.mesh.device)

    def _shard(self, plugin: Any) -> None:
        model = self.model
        compute_dtype = MIXED_PRECISION_DTYPES.get(self.accelerator.mixed_precision)
        self._find_split_weights()
        unread = self._unread_on_all_ranks()
        self._dtypes |= dict.fromkeys(share_4bit_layers(model, self.mesh.device), torch.uint8)
        values = {name: weight.detach() for name, weight in model.named_parameters()}
        offloads = isinstance(plugin.cpu_offload, CPUOffloadPolicy)
        pins = offloads and self.mesh.device.type != "cpu"
        _share_buffers(model, self.mesh.device)
        _share_generation_config(transformers_model(model))
        _empty_weights(model, trained_dtype=torch.float32 if compute_dtype else None)

        # Casting a unit's inputs would round what the stock model keeps in fp32: rotary tables, a video's times.
        precision = MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        options: dict[str, Any] = {
            "mesh": weight_mesh(dist.group.WORLD, self.mesh.device.type, self._shard_size),
            "offload_policy": CPUOffloadPolicy(pin_memory=pins) if offloads else OffloadPolicy(),
        }
        head = head_of(transformers_model(model))
        inside = self._shard_experts(
            {**options, "mp_policy": precision, "reshard_after_forward": plugin.reshard_after_forward}
        )
        for unit in (unit for unit in _units(model, plugin) if unit not in inside):
            policy = replace(precision, cast_forward_inputs=unit is head)
            # The head's backward comes next, and would gather its weight again at once.
            reshards = plugin.reshard_after_forward and unit is not head
            fully_shard(unit, mp_policy=policy, reshard_after_forward=reshards, **options)
        fully_shard(model, mp_policy=precision, reshard_after_forward=False, **options)
        self._fill(values, unread, torch.device("cpu") if offloads else self.mesh.device)
        if plugin.activation_checkpointing:
            enable_checkpointing(transformers_model(model))

    def _shard_experts(self, options: dict[str, Any]) -> set[nn.Module]:
        """Split experts are a unit of their own, on the ranks that hold the same ones. Gives all modules in those."""
        split, inside = set(split_weights(self.model).values()), set[nn.Module]()
        for experts in routed_experts(self.model) if split else ():
            for child in experts.children():  # a norm that all experts share
                if (weights := set(child.parameters())) and weights.isdisjoint(split):
                    fully_shard(child, **options)
            ranks = weight_mesh(dist.group.WORLD, self.mesh.device.type, self._shard_size, self.mesh.ep_size)
            own: dict[str, Any] = options | {"mesh": ranks}
            fully_shard(experts, **own)
            inside.update(experts.modules())
        return inside

    def _unread_on_all_ranks(self) -> set[str]:
        unread = {name for name, weight in self.model.named_parameters() if is_unread(weight)}
        sends_experts = dist.get_rank(self.mesh.expert_group) == 0
        lacks_experts = sends_experts and any(weight.is_meta for weight in split_weights(self.model).values())
        found = from_all_ranks((unread, lacks_experts))
        if empty := [rank for rank, (_, lacks) in enumerate(found) if lacks]:
            raise UnsupportedModelError(
                f"Rank {empty[0]}'s model is on the meta device, but at ep={self.mesh.ep_size} rank 0 has kept only "
                "its own experts. Load the model on every rank with seqshard.load_lazily, which reads only its shard."
            )
        if unread := set.intersection(*(names for names, _ in found)):
            _check_same_files(transformers_model(self.model))
        return unread

    @torch.no_grad()
    def _fill(self, values: dict[str, Tensor], unread: set[str], home: torch.device) -> None:
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        self.model.to_empty(device=home)
        for name, buffer in buffers.items():
            _set(self.model, name, buffer)
        weights: dict[str, Any] = dict(self.model.named_parameters())
        with raise_on_all_ranks(CheckpointError):
            for name in filter(unread.__contains__, weights):
                _take_shard(weights[name], values.pop(name))
        for name in filterfalse(unread.__contains__, weights):
            ranks = self.mesh.expert_group if self.is_split(weights[name]) else None
            _take_shard(weights[name], _broadcast(values.pop(name), self.mesh.device, ranks))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.place()
        yield
        self.place()

    def hold_frozen(self, model: nn.Module) -> None:
        if isinstance(model, FSDPModule):
            return
        plugin = copy(self.accelerator.state.fsdp_plugin)
        # The plugin names the trained model's layers, and this model may have others.
        plugin.transformer_cls_names_to_wrap, plugin.activation_checkpointing = None, False
        FSDPStrategy(model, self.mesh, self.accelerator, self._shard_size)._shard(plugin)
        model.register_forward_hook(reshard)

    @torch.no_grad()
    def clip_gradients(self, max_norm: float) -> Tensor:
        """By hand, because DTensor cannot sum offloaded shards' norms over a group that has only NCCL."""
        self.accelerator.unscale_gradients()
        average_expert_gradients(self.model)
        shards = [weight.grad.to_local() for weight in self.model.parameters() if isinstance(weight.grad, DTensor)]
        norms = torch._foreach_norm(shards, 2, dtype=torch.float64) if shards else [torch.zeros(())]
        square = torch.stack(norms).square().sum().to(self.mesh.device, torch.float64)
        dist.all_reduce(square)  # over all copies, so that they clip by the very same number
        norm = (square / self._copies).sqrt().float()
        if shards and max_norm < float("inf"):
            torch._foreach_mul_(shards, (max_norm / (norm + 1e-6)).clamp(max=1).to(shards[0].device))
        return norm

    def trained(self) -> dict[str, Tensor]:
        self.place()
        return super().trained()

    def slots(self, optimizer: Any) -> list[Slot]:
        trained, slots = self.trained(), []
        writers = distribute_by_cost([weight.numel() for weight in trained.values()], self._copies)
        for (name, weight), writer in zip(trained.items(), writers, strict=True):
            start, length = _flat_range(weight)
            span = Span(name, self.first_element(weight) + start, 0, length)
            slots.append(Slot(optimizer.optimizer, weight, [span], writer == dist.get_rank() // self._shard_size))
        return slots

    def collect(self, job: Callable[[Weights], None], with_base: bool = False) -> None:
        self.place()
        super().collect(job, with_base)

    def _held(self, weight: Tensor) -> tuple[int, Tensor]:
        if not isinstance(weight, DTensor):
            return super()._held(weight)
        return self.first_element(weight) + _flat_range(weight)[0], weight.to_local().detach()

    @contextmanager
    def _unsharded(self, tensor: Any, dtype: torch.dtype) -> Iterator[Tensor]:
        moved = tensor.to(self.mesh.device, dtype)
        yield moved.full_tensor() if isinstance(moved, DTensor) else moved


def _units(model: nn.Module, plugin: Any) -> list[nn.Module]:
    """The modules that are gathered by themselves, inner ones first. Tied weights stay with the root."""
    plugin.set_auto_wrap_policy(model)
    is_unit = fsdp2_prepare_auto_wrap_policy(plugin, model) or (lambda module: False)
    inner = transformers_model(model)
    ends = inner.get_input_embeddings(), head_of(inner)
    tied = set(ends[0].parameters()) & set(ends[1].parameters())
    # PEFT calls the model's forward directly, past any hook on it, and nothing calls a list of modules.
    never = {model, inner, *(module for end in ends for module in end.modules())}
    never |= {module for module in model.modules() if inner in module.children()}
    everywhere = _uses(model)
    units = [
        module
        for module in reversed(list(model.modules()))
        if module not in never
        and not isinstance(module, nn.ModuleList | nn.ModuleDict)
        and is_unit(module)
        and tied.isdisjoint(module.parameters())
        and all(everywhere[weight] == count for weight, count in _uses(module).items())
    ]
    return units if tied else [*ends, *units]


def _check_same_files(model: Any) -> None:
    with raise_on_all_ranks(CheckpointError):
        digest = files_digest(map(Path, vars(model).get(WEIGHT_FILES, ())))
    first, *others = from_all_ranks(digest)
    if differing := [rank for rank, theirs in enumerate(others, 1) if theirs != first]:
        raise CheckpointError(
            f"Ranks 0 and {differing[0]} have different files of {model.name_or_path}, and each reads its own shard of "
            "the weights. Give all machines the same files."
        )


def _uses(module: nn.Module) -> Counter[Tensor]:
    return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))


def _empty_weights(model: nn.Module, trained_dtype: torch.dtype | None) -> None:
    """Move the weights to the meta device, and keep them tied. `fully_shard` would move them unsharded to the GPU."""
    empty = {
        weight: nn.Parameter(
            torch.empty_like(weight, device="meta", dtype=trained_dtype if weight.requires_grad else None),
            weight.requires_grad,
        )
        for weight in model.parameters()
    }
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        _set(model, name, empty[weight])


def _share_buffers(model: nn.Module, device: torch.device) -> None:
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        _set(model, name, _broadcast(buffer, device))


def _share_generation_config(model: Any) -> None:
    """A model that was built from its config lacks the saved one, and so some of its stop tokens."""
    if model.can_generate():
        model.generation_config = from_first_rank(model.generation_config)


def _broadcast(tensor: Tensor, device: torch.device, ranks: dist.ProcessGroup | None = None) -> Tensor:
    is_first = dist.get_rank(ranks) == 0
    shared = (
        read(tensor, device).contiguous() if is_first else torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    )
    dist.broadcast(shared, group=ranks, group_src=0)
    return shared


def _take_shard(weight: Any, full: Tensor) -> None:
    if (local := weight.to_local()).numel():
        first = _flat_range(weight)[0] // local[0].numel()
        local.copy_(full[first : first + len(local)])


def _set(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def _flat_range(weight: Any) -> tuple[int, int]:
    """The start and length of this rank's rows in the flattened weight. The last ranks may have none."""
    rows = -(-len(weight) // weight.device_mesh.shape[-1])
    start = min(rows * weight.device_mesh.get_coordinate()[-1], len(weight)) * (weight.numel() // len(weight))
    return start, weight.to_local().numel()
