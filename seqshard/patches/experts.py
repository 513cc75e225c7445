"""Expert parallelism on a stock model: a rank keeps its share of each layer's routed experts, and serves all tokens.

transformers keeps a layer's experts in one module, which takes states, choices and weights, and whose weights have the
experts on their first axis. Cut down to a range of them, that module runs as it is, with whichever kernel it had.

Any other weight within it stays replicated, LoRA's too. A rank's gradient of those covers the work of its own experts,
so the average over all ranks is right, as for any dense weight.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from seqshard.errors import BatchError, UnsupportedModelError
from seqshard.parallel.dispatch import on_own_experts, pairs_by_tile, through_experts
from seqshard.parallel.mesh import Mesh
from seqshard.patches.activations.tiled_mlp import (
    TiledForward,
    Tiling,
    run_in_tiles,
    set_forwards,
    sharding_hooks_off,
    with_gathered_weights,
)
from seqshard.patches.families.base import Family, registered_family
from seqshard.patches.lazy_weights import LazyWeight
from seqshard.patches.pipeline.stage import full_structure
from seqshard.patches.state import override, patch_of, shadowed
from seqshard.patches.structure import EXPERT_SHARE, base_of, has_split_experts, layers_of, transformers_model

_UNPACKED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(eq=False)
class ExpertShare:
    """On a module of experts that has been cut down."""

    mesh: Mesh
    names: tuple[str, ...]
    """Within the module, of the weights that were cut."""
    ep_rank: int
    """Whose experts were kept. A pickled mesh becomes that of the rank which loads it."""
    is_serving: bool = False
    """Whether its input is what has arrived from the ranks, because a wrapper around it has dispatched the tokens."""

    def own(self, full: Tensor) -> Tensor:
        return full.chunk(self.mesh.ep_size)[self.mesh.ep_rank]


def routed_experts(model: nn.Module) -> list[Any]:
    """The decoder's modules of experts, without PEFT's wrappers."""
    decoder = registered_family(inner := transformers_model(model)).decoder(inner)
    return [one for one in decoder.modules() if type(one).__name__.endswith("Experts") and "num_experts" in vars(one)]


def expert_weights(model: nn.Module) -> dict[str, Tensor]:
    """Those that `ep` splits by their first axis, whether it has done so or not."""
    weights = {one.get_parameter(name) for one in routed_experts(model) for name in _names_by_expert(one)}
    return {name: weight for name, weight in model.named_parameters() if weight in weights}


def split_weights(model: nn.Module) -> dict[str, Tensor]:
    """Those of which this rank holds only its experts' rows."""
    return {
        f"{prefix}.{name}": module.get_parameter(name)
        for prefix, module in model.named_modules()
        if EXPERT_SHARE in vars(module)
        for name in _share(module).names
    }


def check_split(model: PreTrainedModel, family: Family, mesh: Mesh) -> None:
    """Raises unless `split_experts` can serve this mesh. A model without experts may be a reward model."""
    if split := next(filter(has_split_experts, routed_experts(model)), None):
        if (_share(split).mesh.ep_size, _share(split).mesh.ep_rank) != (mesh.ep_size, mesh.ep_rank):
            raise split_refusal(_share(split).mesh, "Another ep")
        return
    if mesh.ep_size == 1:
        return
    with full_structure(model):  # so that all stages judge alike
        modules, layers = routed_experts(model), layers_of(family.decoder(model))
        for layer in layers:
            if any(map(family.is_router, layer.modules())) and set(modules).isdisjoint(layer.modules()):
                raise UnsupportedModelError(
                    f"A {type(layer).__name__} does not keep its experts in one module with fused weights, so ep "
                    "cannot split them. Use transformers' own class of the model, or ep=1."
                )
    for experts in modules:
        _check_experts(experts, mesh)


def split_experts(model: PreTrainedModel, mesh: Mesh) -> None:
    """Drop the other ranks' experts. Each weight stays the same object, in case an optimizer has it."""
    for experts in routed_experts(model) if mesh.ep_size > 1 else ():
        if EXPERT_SHARE in vars(experts):
            _share(experts).mesh = mesh
            continue
        share = vars(experts)[EXPERT_SHARE] = ExpertShare(mesh, _names_by_expert(experts), mesh.ep_rank)
        experts.num_experts //= mesh.ep_size
        for weight in map(experts.get_parameter, share.names):
            weight.grad, weight.data = None, share.own(weight.data).clone(memory_format=torch.contiguous_format)
        for wrapper in _adapters_on(experts, model):
            override(wrapper, "get_delta_factors", _own_delta_factors)
            override(wrapper, "get_delta_weight", _own_delta_weight)


def set_dispatch(root: Any) -> None:
    """Puts the exchange around each module of split experts and its wrappers, over any forward that they have now."""
    patch = patch_of(root)
    modules = [module for module in root.modules() if EXPERT_SHARE in vars(base_of(module))]
    for module in modules:
        if (held := _share(base_of(module)).ep_rank) != patch.mesh.ep_rank:
            raise UnsupportedModelError(
                f"This copy of the model holds the experts of ep rank {held}, but is on ep rank {patch.mesh.ep_rank}. "
                "Call the Trainer's save_model on every rank, and load the saved model."
            )
        if base_of(module) is not module and _adapts_split(module) and "get_delta_weight" not in vars(module):
            raise UnsupportedModelError(
                "An adapter was put on experts that were split already, so PEFT saw only this rank's. At ep > 1, "
                "apply PEFT before parallelize."
            )
    _check_sharded_by_trainer(root, patch.mesh)
    set_forwards(root, _Dispatched, dict.fromkeys(modules, patch.memory_options.tile_tokens or 0))


def keep_out_of_ddp(model: nn.Module) -> None:
    """DDP would overwrite the experts with the first rank's, and average the gradients of different ones."""
    others = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    vars(model)["_ddp_params_and_buffers_to_ignore"] = sorted({*others, *split_weights(model)})


@contextmanager
def own_gradient_reduction(model: nn.Module) -> Iterator[None]:
    """Allows a backward through split experts, for a caller that ends each step with `average_expert_gradients`."""
    with shadowed(patch_of(transformers_model(model)), "reduces_experts", True):
        yield


def check_backward(root: nn.Module) -> None:
    patch = patch_of(root)
    if torch.is_grad_enabled() and not patch.reduces_experts and any(one.requires_grad for one in root.parameters()):
        raise BatchError(
            f"At ep={patch.mesh.ep_size} the ranks hold different experts, whose gradients cannot be averaged and "
            "clipped like the others, so training goes through seqshard.Trainer. To score a batch, call the model on "
            "every rank under torch.no_grad()."
        )


@torch.no_grad()
def average_expert_gradients(model: nn.Module) -> None:
    """Once in a step. A dense gradient is the mean over all ranks, and an expert's already sums those of `ep` ranks."""
    mesh = patch_of(transformers_model(model)).mesh
    for gradient in (weight.grad for weight in split_weights(model).values() if weight.grad is not None):
        if isinstance(gradient, DTensor):  # FSDP2 has taken the mean over the ranks that hold it
            gradient.to_local().div_(mesh.ep_size)
        elif mesh.stage_size == mesh.ep_size:
            gradient.div_(mesh.ep_size)
        else:
            dist.all_reduce(gradient.div_(mesh.stage_size), group=mesh.expert_group)


def split_refusal(mesh: Mesh, what: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{what} needs the full model, but at ep={mesh.ep_size} this rank holds only its own experts. Call the "
        "Trainer's save_model on every rank, and load the saved model."
    )


class _Dispatched(TiledForward):
    """Only the work between the two exchanges is tiled, so each rank enters those once, however many rows it has.

    `rows` is `tile_tokens`, or 0.
    """

    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        experts = base_of(self.module)
        if (share := _share(experts)).is_serving:
            return self.__wrapped__(*args, **kwargs)
        states, *routing = given = [*args, *kwargs.values()]
        if len(given) != 3 or not all(isinstance(one, Tensor) for one in given):
            raise UnsupportedModelError(
                f"A {type(experts).__name__} was given more or less than states, chosen experts and their weights, so "
                "ep cannot send it its tokens. Use ep=1."
            )
        chosen, weights = (one.flatten(0, -2) for one in sorted(routing, key=Tensor.is_floating_point))
        results = through_experts(states.flatten(0, -2), chosen, weights, self._serve, experts.num_experts, share.mesh)
        # No view, on which a change in place would lose FSDP2's hook.
        return results if states.ndim == 2 else results.view(states.shape).clone()

    def _serve(self, rows: Tensor, numbers: Tensor, weights: Tensor, pairs: int) -> Tensor:
        # A tile has as many pairs as one of `tile_tokens` tokens has without ep.
        tile_rows = max(self.rows * numbers.shape[1] * len(rows) // max(pairs, 1), 1)
        # Backward runs the tiles again, in the same order.
        counts = cycle(pairs_by_tile(numbers, tile_rows) if self.rows and len(rows) > tile_rows else [pairs])

        def run(rows: Tensor, numbers: Tensor, weights: Tensor) -> Tensor:
            return on_own_experts(self._experts, rows, numbers, weights, next(counts))

        if self.rows:
            return run_in_tiles(Tiling(self.module, run, 0, tile_rows), rows, numbers, weights)

        def run_gathered(*inputs: Tensor) -> Tensor:
            with sharding_hooks_off(self.module):
                return run(*inputs)

        # PEFT reads a weight before it calls the experts, whose own hook would gather that too late.
        return with_gathered_weights(self.module, run_gathered, rows, numbers, weights)

    def _experts(self, states: Tensor, numbers: Tensor, weights: Tensor) -> Tensor:
        with shadowed(_share(base_of(self.module)), "is_serving", True):
            return self.__wrapped__(states, numbers, weights).reshape(states.shape)


def _share(experts: nn.Module) -> ExpertShare:
    return vars(experts)[EXPERT_SHARE]


def _names_by_expert(experts: Any) -> tuple[str, ...]:
    """A vector is a norm's, which all experts share. DBRX's matrices have each expert's rows one after another."""
    if EXPERT_SHARE in vars(experts):
        return _share(experts).names
    weights = experts.named_parameters()
    return tuple(name for name, weight in weights if weight.ndim > 1 and len(weight) % experts.num_experts == 0)


def _check_experts(experts: Any, mesh: Mesh) -> None:
    weights, count = list(experts.parameters()), experts.num_experts
    if any(isinstance(weight, DTensor) or hasattr(weight, "ds_id") for weight in weights):
        raise UnsupportedModelError(
            "The experts are sharded already, by FSDP2 or ZeRO-3, so ep cannot split them. Pass the model unsharded, "
            "and let seqshard.Trainer shard it with FSDP2."
        )
    is_plain = all(
        type(weight) in (nn.Parameter, LazyWeight) and weight.dtype in _UNPACKED_DTYPES for weight in weights
    )
    if not is_plain or isinstance(experts, nn.ModuleList):
        raise UnsupportedModelError(
            f"The weights of a {type(experts).__name__} are quantised, and ep splits only fused floating-point ones. "
            "Load the model without quantisation, or use ep=1."
        )
    if count % mesh.ep_size:
        fitting = [size for size in range(1, count + 1) if count % size == 0 and mesh.stage_size % size == 0]
        raise UnsupportedModelError(
            f"ep={mesh.ep_size} does not divide the model's {count} experts. Choose an ep among {fitting}."
        )


def _check_sharded_by_trainer(root: nn.Module, mesh: Mesh) -> None:
    """A script's own `fully_shard`, or ZeRO-3, would gather a mixture of the ranks' experts."""
    has_units = any(isinstance(module, FSDPModule) for module in root.modules())
    for experts in (module for module in root.modules() if EXPERT_SHARE in vars(module)):
        weight = experts.get_parameter(_share(experts).names[0])
        is_misplaced = isinstance(weight, DTensor) and weight.device_mesh.size() * mesh.ep_size != mesh.stage_size
        if is_misplaced or hasattr(weight, "ds_id") or (has_units and not isinstance(experts, FSDPModule)):
            raise UnsupportedModelError(
                f"The model was sharded over all ranks, but at ep={mesh.ep_size} they hold different experts. Let "
                "seqshard.Trainer shard it with FSDP2, or use ep=1."
            )


def _adapters_on(experts: nn.Module, model: nn.Module) -> list[nn.Module]:
    holders = set(experts.modules())
    return [one for one in model.modules() if base_of(one) in holders and one not in holders and _adapts_split(one)]


def _adapts_split(wrapper: Any) -> bool:
    return wrapper.parameter_name in _share(base_of(wrapper)).names


def _own_delta_factors(wrapper: Any, adapter: str) -> tuple[Tensor, Tensor, float]:
    left, right, scaling = type(wrapper).get_delta_factors(wrapper, adapter)
    share = _share(base_of(wrapper))
    return share.own(left), share.own(right), scaling


def _own_delta_weight(wrapper: Any, adapter: str, *args: Any, **kwargs: Any) -> Tensor:
    if wrapper.num_experts == 1:  # PEFT takes a bias with a row for each expert as one matrix
        return _share(base_of(wrapper)).own(type(wrapper).get_delta_weight(wrapper, adapter, *args, **kwargs))
    left, right, scaling = _own_delta_factors(wrapper, adapter)
    return torch.bmm(left, right) * scaling
