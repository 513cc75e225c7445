"""What Trainer asks of any sharding strategy, and the answers when the weights are replicated."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from seqshard.parallel.balance import distribute_by_cost
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.pipeline import from_all_stages
from seqshard.patches.device_map import is_mapped
from seqshard.patches.experts import average_expert_gradients, keep_out_of_ddp, split_weights
from seqshard.patches.lazy_weights import meta_like, read_weights
from seqshard.patches.structure import head_of, transformers_model
from seqshard.trainer.optimizers.owners import MasterWeights, OwnedSteps, check_on_experts, on_replicas
from seqshard.trainer.sharding.collect import Collector, Shard, Weights

MIXED_PRECISION_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
"""By accelerate's names for mixed precision."""
Batch = dict[str, Any]
Prepare = Callable[[Sequence[Batch]], Sequence[Batch]]


class Span(NamedTuple):
    """Elements `start` to `start + length` of a flattened weight lie at `offset` in this rank's flat storage."""

    name: str
    start: int
    offset: int
    length: int


@dataclass(frozen=True, eq=False)
class Slot:
    """A tensor that `optimizer` steps: a weight, a shard of one, or ZeRO's run of several."""

    optimizer: Optimizer
    tensor: Tensor
    spans: list[Span]
    is_saved_here: bool = True
    """Of the ranks that hold the same values, one saves them."""


class ShardingStrategy:
    """DDP, or one process. `optimizer` arguments are what accelerate's `prepare` returned."""

    is_sharded = False
    evaluation_batches = 1
    """How many `evaluate` should be given at once."""
    steps_in_fp32 = False
    """Whether replicated 16-bit weights get fp32 master weights. FSDP2 and ZeRO keep their own."""
    _offloads_optimizer = _is_placed = False

    def __init__(self, model: nn.Module, mesh: Mesh, accelerator: Any) -> None:
        self.model, self.mesh, self.accelerator = model, mesh, accelerator
        self.take_in(model)
        # Mixed precision changes these, and the saved model has them again.
        self._dtypes = {name: tensor.dtype for name, tensor in model.state_dict().items()}
        self._find_split_weights()

    def _find_split_weights(self) -> None:
        """By their places, because sharding replaces the weights. An adapter's copy of experts may come later."""
        places = (name.rpartition(".") for name in split_weights(self.model))
        self._split = [(self.model.get_submodule(module)._parameters, name) for module, _, name in places]

    def __str__(self) -> str:
        return "replicated weights" + " but for the experts" * (self.mesh.ep_size > 1)

    @property
    def is_spread(self) -> bool:
        """Whether no rank has all of them."""
        return self.is_sharded or self.mesh.pp_size > 1 or self.mesh.ep_size > 1

    @property
    def is_on_each_rank(self) -> bool:
        """Whether each rank has a full model, though perhaps not its fp32 master weights."""
        return not self.is_spread

    @property
    def saves_together(self) -> bool:
        """Whether `collect` gives more than `own_weights` can."""
        return not self.is_on_each_rank

    @property
    def compute_dtype(self) -> torch.dtype:
        """That of the matmuls: mixed precision's, or else the largest weight's."""
        if dtype := MIXED_PRECISION_DTYPES.get(self.accelerator.mixed_precision):
            return dtype
        return max(self.model.parameters(), key=lambda weight: math.prod(self.shape(weight))).dtype

    def take_in(self, model: nn.Module) -> None:
        """Read the weights that `load_lazily` has left in their files, once `parallelize` has dropped other ranks'."""
        read_weights(model, self.mesh.device)
        if self.mesh.ep_size > 1:  # the full model may not have fitted
            model.to(self.mesh.device)

    def save_as(self, dtype: torch.dtype) -> None:
        self._dtypes = {name: dtype if own.is_floating_point else own for name, own in self._dtypes.items()}

    def check_can_train(self, optimizer: Optimizer | None) -> None:
        """Before Trainer drops what an earlier `train` left. `optimizer` is one that the script has given it."""

    def offload_optimizer(self) -> None:
        """Before `place`: keep what the optimizer steps, and its state, on the host."""
        self._offloads_optimizer = True

    def place(self) -> None:
        """Make the model ready for accelerate's `prepare`. It may be called again."""
        if self.mesh.ep_size == 1 or self._is_placed:
            return
        self._is_placed, experts = True, split_weights(self.model).values()
        self._find_split_weights()
        keep_out_of_ddp(self.model)
        self._share(experts, self.mesh.expert_group)
        if set(self.trained().values()) <= set(experts):  # DDP refuses a model with nothing for it to average
            self.hold_frozen(self.model)
            self.accelerator.prepare_model(self.model, evaluation_mode=True)

    def adopt(self, optimizer: Optimizer) -> Optimizer:
        """Gives the one for accelerate's `prepare`, which may wrap it. It may be called again, with that."""
        self._check_on_experts(optimizer)
        experts = split_weights(self.model).values()
        for weight in experts:  # Adagrad makes its state at once, perhaps before the split
            for name, value in optimizer.state.get(weight, {}).items():
                if isinstance(value, Tensor) and list(value.shape) == self.shape(weight):
                    optimizer.state[weight][name] = value.chunk(self.mesh.ep_size)[self.mesh.ep_rank].clone()
        return on_replicas(optimizer, self.mesh, self.steps_in_fp32, self._offloads_optimizer, experts)

    def _check_on_experts(self, optimizer: Optimizer) -> None:
        trains = any(weight.requires_grad for weight in split_weights(self.model).values())
        if self.mesh.ep_size > 1 and any(from_all_stages(trains, self.mesh)):
            check_on_experts(optimizer, self.mesh.device)

    def start_step(self) -> None:
        """Before a step's batches are drawn."""

    def train(self, batch: Batch, step: Callable[[Batch], Tensor], batch_count: int, prepare: Prepare) -> Tensor:
        """One of a step's `batch_count` micro-batches, whose forward and backward `step` runs. Gives the loss.

        In a pipeline `step` may call the model only once, so `prepare` first adds what it needs of other forwards.
        """
        return step(batch)

    def evaluate(self, batches: Sequence[Batch], compute: Callable[[Batch], Any], prepare: Prepare) -> list[Any]:
        """As `train`, without a backward. Gives each batch's result, or None on a stage before the last."""
        return list(map(compute, batches))

    def run_forwards(self, model: nn.Module, batches: Sequence[Batch], compute: Callable[[Batch], Any]) -> list[Any]:
        """As `evaluate`, for a `compute` that calls any `model` once."""
        return list(map(compute, batches))

    def evaluating(self) -> AbstractContextManager[Any]:
        """Within this the model can run, also before any training."""
        return self.accelerator.autocast()

    def hold_frozen(self, model: nn.Module) -> None:
        """Make another model, which is never trained, ready to run: sharded and rounded as this one is."""
        if is_mapped(model) and self.mesh.world_size == 1:
            return
        # As DDP does for the trained one. Weights that a checkpoint lacks may have been drawn by each rank.
        experts = split_weights(model.to(self.mesh.device)).values()
        split = set(experts)
        self._share((weight for weight in model.parameters() if weight not in split), self.mesh.stage_group)
        self._share(experts, self.mesh.expert_group)

    def _share(self, weights: Iterable[Tensor], ranks: dist.ProcessGroup | None) -> None:
        for weight in weights if dist.get_world_size(ranks) > 1 else ():  # gloo would copy it all the same
            dist.broadcast(weight.detach(), group=ranks, group_src=0)

    def clip_gradients(self, max_norm: float) -> Tensor | float:
        """Once in a step, after its last backward. Gives the norm of the full gradient, before clipping."""
        mesh, weights = self.mesh, list(self.model.parameters())
        if mesh.pp_size == mesh.ep_size == 1:
            return self.accelerator.clip_grad_norm_(weights, max_norm)
        average_expert_gradients(self.model)
        experts = set(split_weights(self.model).values())
        square = self._square_norm(weight for weight in weights if weight in experts)
        if mesh.ep_size > 1:
            dist.all_reduce(square, group=mesh.ep_group)
        square += self._square_norm(weight for weight in weights if weight not in experts)
        if mesh.pp_size > 1:
            dist.all_reduce(square, group=mesh.pp_group)
        norm = square.sqrt().float()
        if max_norm < torch.inf:
            nn.utils.clip_grads_with_norm_(weights, max_norm, norm)
        return norm

    def _square_norm(self, weights: Iterable[Tensor]) -> Tensor:
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        norm = nn.utils.get_total_norm(gradients) if gradients else torch.zeros((), device=self.mesh.device)
        return norm.to(self.mesh.device).double().square()

    def trained(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def shape(self, weight: Tensor) -> list[int]:
        """The full one, whatever part of the weight this rank holds."""
        return [len(weight) * self.mesh.ep_size, *weight.shape[1:]] if self.is_split(weight) else list(weight.shape)

    def is_split(self, weight: Tensor) -> bool:
        """Whether it has only this rank's experts."""
        return any(weights[name] is weight for weights, name in self._split)

    @property
    def split_elements(self) -> int:
        """Of this rank's experts."""
        return sum(weight.numel() for weights, name in self._split if (weight := weights[name]) is not None)

    def first_element(self, weight: Tensor) -> int:
        """Where it begins in the flattened full weight."""
        return self.mesh.ep_rank * weight.numel() if self.is_split(weight) else 0

    def shapes(self) -> dict[str, list[int]]:
        """Of the full model's trained weights. Every rank must make this call."""
        own = {name: self.shape(weight) for name, weight in self.trained().items()}
        return {name: shape for shapes in from_all_stages(own, self.mesh) for name, shape in shapes.items()}

    def slots(self, optimizer: Any) -> list[Slot]:
        trained, slots = self.trained(), []
        for are_split, ranks in ((False, self.mesh.stage_group), (True, self.mesh.expert_group)):
            held = {name: weight for name, weight in trained.items() if self.is_split(weight) == are_split}
            writers = distribute_by_cost([weight.numel() for weight in held.values()], dist.get_world_size(ranks))
            for (name, weight), writer in zip(held.items(), writers, strict=True):
                span = Span(name, self.first_element(weight), 0, weight.numel())
                slots.append(Slot(optimizer.optimizer, weight, [span], writer == dist.get_rank(ranks)))
        return slots

    def stepper(self, optimizer: Any) -> Optimizer:
        """The innermost optimizer, whose class decides what its state means."""
        return optimizer.optimizer.inner if isinstance(optimizer.optimizer, OwnedSteps) else optimizer.optimizer

    def slots_changed(self, optimizer: Any) -> None:
        """Bring what the model computes with up to date, after values were written into the slots."""
        if isinstance(optimizer.optimizer, MasterWeights):
            optimizer.optimizer.publish()

    def loss_scale(self) -> dict[str, Any]:
        return {} if self.accelerator.scaler is None else self.accelerator.scaler.state_dict()

    def set_loss_scale(self, state: dict[str, Any]) -> None:
        if self.accelerator.scaler is not None and state.keys() == self.loss_scale().keys():
            self.accelerator.scaler.load_state_dict(state)

    def collect(self, job: Callable[[Weights], None], with_base: bool = False) -> None:
        """Every rank must make this call. Rank 0 runs `job` on the weights to save, and if that fails, all raise.

        `with_base` adds the frozen weights under an adapter.
        """
        state = self.model.state_dict(keep_vars=True) if with_base else worth_saving(self.model)
        if with_base:  # a hook may keep some out of the state dict
            state |= {
                name: one for name, one in self.model.named_parameters(remove_duplicate=False) if name not in state
            }
        Collector(self._shards(state), self.mesh.device).run(job)

    def own_weights(self, model: nn.Module) -> Weights:
        """With no collective, for weights that are on each rank. A script may have replaced the trained `model`."""
        return Weights.of(worth_saving(model))

    def _shards(self, state: dict[str, Tensor]) -> dict[str, Shard]:
        shards, first_names = {}, self._names_elsewhere()
        for name, tensor in state.items():
            full = meta_like(tensor, self.shape(tensor), self._dtypes.get(name))
            shards[name] = Shard(first_names.setdefault(tensor, name), full, *self._held(tensor))
        return shards

    def _names_elsewhere(self) -> dict[Tensor, str]:
        """For the weights that are tied to one of another rank's."""
        return {}

    def _held(self, weight: Tensor) -> tuple[int, Tensor]:
        """This rank's values, and where they begin in the flattened full weight."""
        return self.first_element(weight), weight

    @contextmanager
    def _unsharded(self, tensor: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
        yield tensor


def worth_saving(model: Any) -> dict[str, Tensor]:
    """With adapters, the frozen weights are left out. PEFT may still want the embeddings and the head."""
    state = model.state_dict(keep_vars=True)
    if not (adapters := set(getattr(model, "peft_config", ()))):
        return state
    inner = transformers_model(model)
    ends = {id(weight) for end in (inner.get_input_embeddings(), head_of(inner)) for weight in end.parameters()}
    return {
        name: tensor
        for name, tensor in state.items()
        if tensor.requires_grad or id(tensor) in ends or adapters & set(name.split(".")) or name.endswith("bias")
    }
