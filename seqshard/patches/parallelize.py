"""The entry points that change a model: `parallelize` and its inverse, and `compile_layers`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, TypeVar

from torch import nn
from torch.fx.experimental import _config as shape_config
from transformers import PreTrainedModel

from seqshard.errors import UnsupportedModelError
from seqshard.loss.backends.select import check_backend_name
from seqshard.mixers.attention.options import check_exchange_name, check_kernel_name
from seqshard.mixers.sparse.mixer import SparseAttention
from seqshard.parallel.mesh import Mesh
from seqshard.patches import forward
from seqshard.patches.accelerate_loop import serve_accelerate
from seqshard.patches.activations.memory_options import MemoryOptions
from seqshard.patches.activations.recompute import drop_host_memory
from seqshard.patches.activations.tiled_attention import set_head_groups
from seqshard.patches.activations.tiled_mlp import check_tiling, set_tiles
from seqshard.patches.attention import AttentionConfig
from seqshard.patches.checks.modules import check_wrapper, family_of, is_attention, varlen_attentions
from seqshard.patches.device_map import (
    check_placement,
    forward_attribute,
    restore_forward,
    select_devices,
    unselect_devices,
)
from seqshard.patches.experts import check_split, keep_out_of_ddp, set_dispatch, split_experts, split_refusal
from seqshard.patches.families.base import Family, VisionFamily, registered_family
from seqshard.patches.lazy_weights import read_weights
from seqshard.patches.liger import drop_liger_forward
from seqshard.patches.pipeline.split import LOADED_FOR, guard_saving, plan_split
from seqshard.patches.pipeline.stage import full_structure
from seqshard.patches.rope import length_dependent_rotaries, position_limit
from seqshard.patches.routers import layer_forward, routed_layers
from seqshard.patches.state import PATCH_ATTRIBUTE, Patch, is_patched, override, patch_of
from seqshard.patches.structure import (
    encoder_host,
    has_split_experts,
    head_of,
    idle_modules,
    layers_of,
    transformers_model,
)
from seqshard.patches.vision.encoder_attention import EncoderAttentionConfig
from seqshard.pretrained import check_zero3_load, restore_hub_kernels

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    mesh: Mesh,
    *,
    loss_backend: str = "auto",
    attention_kernel: str = "auto",
    exchange: str = "auto",
    share_prefixes: bool = True,
    layer_ranges: Sequence[Sequence[int]] | None = None,
    tile_tokens: int | None = None,
    offload_activations: bool | float = False,
    keep_attention: bool = False,
) -> Model:
    """Patch this instance in place so that each SP rank computes a shard of every batch, and return it.

    No weight is read or renamed. On a model that is already patched, this sets the mesh and all options anew.
    At pp > 1 the rank keeps only its stage's layers: those in `layer_ranges`, or else an even share of the weights.
    At ep > 1 it keeps only its share of the routed experts.

    Attention's exchange is planned for each batch, unless `exchange="all_to_all"` forces Ulysses on contiguous shards.

    With `share_prefixes`, documents of a batch that begin alike are computed once up to where they part. Inputs and
    outputs keep their shapes.

    Three exact options save memory or time. With `tile_tokens`, MLPs and norms run on that many tokens at a time and
    keep only their input, and attention runs a few heads at a time. Under activation checkpointing,
    `offload_activations` keeps the layers' inputs (or those of that share of the layers) on the host, and with
    `keep_attention` backward does not run attention again.
    """
    memory_options = MemoryOptions(tile_tokens, offload_activations, keep_attention)
    check_backend_name(loss_backend)
    check_kernel_name(attention_kernel)
    check_exchange_name(exchange)
    if not isinstance(share_prefixes, bool):
        raise TypeError(f"share_prefixes is {share_prefixes!r}. Pass True or False.")
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}. Pass the result of seqshard.init_mesh.")
    inner = _unwrap(model, mesh)
    had_kernels = _reset_hub_kernels(inner)
    family = patch_of(inner).family if is_patched(inner) else family_of(inner)
    # Whatever refuses the model does so before anything is put on it.
    split = plan_split(inner, family, mesh, layer_ranges)
    check_split(inner, family, mesh)
    _check_options(inner, family, memory_options, attention_kernel)
    patch = patch_of(inner) if is_patched(inner) else _patch(inner, family, mesh, had_kernels)
    patch.mesh, patch.loss_backend, patch.attention_kernel = mesh, loss_backend, attention_kernel
    patch.exchange, patch.share_prefixes = exchange, share_prefixes
    _set_memory_options(inner, memory_options)
    # Before the split, so that the stand-ins for other stages' modules know what is frozen.
    patch.frozen |= freeze_unreached(inner, outside_decoder=False)
    if split is not None:
        patch.stage = split.apply()
    split_experts(inner, mesh)
    if LOADED_FOR in vars(inner):  # load_stage has left the experts in their files
        read_weights(inner)
    _settle(model)
    serve_accelerate()
    return model


def unparallelize(model: Model) -> Model:
    """Make this instance the stock model again, and return it. A stock model is left as it is."""
    inner = transformers_model(model)
    if patch := patch_of(inner) if is_patched(inner) else None:
        if patch.stage is not None:
            raise patch.stage.refusal("unparallelize")
        if has_split_experts(inner):
            raise split_refusal(patch.mesh, "unparallelize")
        _set_memory_options(inner, MemoryOptions())
        # A weight that PEFT has wrapped since has another name, and stays frozen as PEFT wants.
        for name, weight in inner.named_parameters():
            if name in patch.frozen:
                weight.requires_grad_(True)
    for module in inner.modules():
        attributes = vars(module)
        if isinstance(attributes.get("config"), AttentionConfig):
            attributes["config"] = attributes["config"].shared_config
        if is_patched(module):
            restore_forward(module)
            for name in (PATCH_ATTRIBUTE, "generate", "accepts_loss_kwargs"):
                attributes.pop(name, None)
    unselect_devices(inner)
    if patch and patch.had_kernels:
        restore_hub_kernels(inner)
    return model


def refresh_patches(model: nn.Module) -> None:
    """Take in what has been done to a parallelized model since: a PEFT wrapper, or Liger's patch. Its options stay."""
    patch = patch_of(transformers_model(model))
    patch.frozen |= freeze_unreached(_unwrap(model, patch.mesh), outside_decoder=False)
    _settle(model)


def options_of(model: nn.Module) -> dict[str, Any]:
    """What `parallelize` must be given again to leave this model's options as they are. For a stock model, nothing."""
    if not is_patched(inner := transformers_model(model)):
        return {}
    patch = patch_of(inner)
    return {
        "loss_backend": patch.loss_backend,
        "attention_kernel": patch.attention_kernel,
        "exchange": patch.exchange,
        "share_prefixes": patch.share_prefixes,
        **asdict(patch.memory_options),
    }


def compile_layers(model: Model, *, dynamic: bool | None = True, **options: Any) -> Model:
    """Compile the attention modules, MLPs and norms of the decoder's layers in place, and return the model.

    The layers share their graphs, which serve any length and any documents. `options` are those of `torch.compile`.
    """
    if options.get("fullgraph"):
        raise ValueError("Attention and its exchange run between two graphs, so fullgraph cannot hold. Leave it out.")
    inner = transformers_model(model)
    family = registered_family(inner)
    if not (layers := layers_of(family.decoder(inner))):
        raise UnsupportedModelError(
            f"{type(inner).__name__} has no GradientCheckpointingLayer, by which seqshard knows a decoder layer. "
            "Call compile(dynamic=True) on the modules that you want compiled."
        )
    # Not the layer itself: Dynamo gives up all of a checkpointed function that has a graph break in it.
    for layer in layers:
        for module in _parts(layer, family):
            module.compile(dynamic=dynamic, **options)
            module._compiled_call_impl = partial(_without_duck_sizes, module._compiled_call_impl)
    return model


def freeze_unreached(model: PreTrainedModel, *, outside_decoder: bool = True) -> set[str]:
    """Freeze the weights that no loss reaches, because DDP would wait for their gradients. Gives their names.

    Those are the ones that only choose experts or blocks, or that no medium's features depend on. With
    `outside_decoder` they are also the encoders of a model that trains on text only.
    """
    family = registered_family(model)
    unreached = {one for module in filter(family.takes_no_gradient, model.modules()) for one in module.parameters()}
    unreached |= {one for module in idle_modules(model, family) for one in module.parameters(recurse=False)}
    # Without a head, `parallelize` will refuse the model.
    if (head := head_of(model)) is not None:
        reached = {*family.decoder(model).parameters(), *head.parameters()}
        if isinstance(family, VisionFamily) and (host := encoder_host(model, family)) is not None:
            with full_structure(model):
                ends = [module for encoder in family.encoders(model.config) for module in encoder.unreached(host)]
            reached |= family.encoder_weights(model) - {one for module in ends for one in module.parameters()}
            # Beside the encoders that it runs, a backbone may hold others.
            unreached |= (family.encoder_weights(model) if host is model else set(host.parameters())) - reached
        elif outside_decoder:
            unreached |= set(model.parameters()) - reached
    names = set()
    for name, weight in model.named_parameters():
        if weight.requires_grad and (weight in unreached or name.rpartition(".")[2] in family.routing_biases):
            weight.requires_grad_(False)
            names.add(name)
    return names


def _unwrap(model: nn.Module, mesh: Mesh) -> PreTrainedModel:
    """The transformers model within any wrapper, without the forward that Liger may have given it."""
    check_wrapper(model)
    inner = transformers_model(model)
    check_placement(inner, mesh)
    if drop_liger_forward(inner) and is_patched(inner):
        override(inner, "forward", forward.model_forward)
    return inner


def _reset_hub_kernels(inner: PreTrainedModel) -> bool:
    """from_pretrained turns the Hub's kernels on, and then each train() or eval() sets the layers' forwards anew."""
    had_kernels = not is_patched(inner) and hasattr(inner, "reset_kernels") and inner.use_kernels
    if had_kernels:
        inner.reset_kernels()
    return had_kernels


def _settle(model: nn.Module) -> None:
    """The next forward checks every module again, and tiles any new ones."""
    patch = patch_of(inner := transformers_model(model))
    patch.checked.clear()
    select_devices(inner)
    if is_split := has_split_experts(inner):
        set_tiles(inner)
        set_dispatch(inner)
        keep_out_of_ddp(model)
    if is_split or patch.stage is not None:
        guard_saving(model)


@dataclass(frozen=True)
class _StockTrainerGuard:
    """Stands as `accepts_loss_kwargs`, which transformers' Trainer tests before its first step and ours does not."""

    patch: Patch

    def __bool__(self) -> bool:
        if self.patch.mesh.world_size > 1:
            raise ValueError(
                "transformers' Trainer would multiply a parallelized model's loss by the world size, and give the "
                "ranks of an SP group different batches. Use seqshard.Trainer, or call unparallelize first."
            )
        return True


def _patch(inner: PreTrainedModel, family: Family, mesh: Mesh, had_kernels: bool) -> Patch:
    check_zero3_load(inner)
    decoder = family.decoder(inner)
    # Callers may enter at any of these. In a text model the backbone is the decoder.
    entries: dict[nn.Module, Callable[..., Any]] = {
        inner: forward.model_forward,
        family.backbone(inner): forward.backbone_forward,
        decoder: forward.backbone_forward,
    }
    layers = routed_layers(decoder, family)
    entries |= dict.fromkeys(layers, layer_forward)
    entries |= {module: function for module in decoder.modules() if (function := family.mixer_forward(module))}
    entries |= {module: function for module in decoder.modules() if (function := family.module_forward(module))}
    for module in entries:
        if getattr(getattr(module, forward_attribute(module)), "__func__", None) is not type(module).forward:
            raise UnsupportedModelError(
                f"The forward of this {type(module).__name__} has been replaced, and seqshard would pass over "
                "the replacement. Call parallelize before accelerate's prepare or any other patch."
            )
    patch = Patch(mesh, family, position_limit(decoder), length_dependent_rotaries(decoder), bool(layers), had_kernels)

    for module in filter(is_attention, decoder.modules()):
        vars(module)["config"] = AttentionConfig(module.config, patch)
    for module in varlen_attentions(inner, family):
        vars(module)["config"] = EncoderAttentionConfig(module.config, patch)
    for module, function in entries.items():
        vars(module)[PATCH_ATTRIBUTE] = patch
        override(module, "forward", function, attribute=forward_attribute(module))
    vars(inner)["accepts_loss_kwargs"] = _StockTrainerGuard(patch)
    if hasattr(type(inner), "generate"):
        override(inner, "generate", forward.generate)
    return patch


def _check_options(
    inner: PreTrainedModel, family: Family, memory_options: MemoryOptions, attention_kernel: str
) -> None:
    decoder = family.decoder(inner)
    if memory_options.tile_tokens is not None:
        check_tiling(decoder, family)
    if not memory_options.keep_attention and attention_kernel == "auto":
        return
    option = "keep_attention" if attention_kernel == "auto" else "attention_kernel"
    with full_structure(inner):  # so that all stages judge alike
        attentions = list(filter(is_attention, decoder.modules()))
    if not attentions:
        raise UnsupportedModelError(f"{type(inner).__name__} has no softmax attention. Leave {option} out.")
    if attention_kernel == "auto" and any(issubclass(mixer, SparseAttention) for mixer in family.mixers):
        return
    if own := next(filter(family.mixer_forward, attentions), None):
        reason = "has a forward of seqshard's own" if attention_kernel == "auto" else "has a kernel of its own"
        raise UnsupportedModelError(f"{type(own).__name__} {reason}. Leave {option} out.")


def _set_memory_options(inner: PreTrainedModel, memory_options: MemoryOptions) -> None:
    patch = patch_of(inner)
    if memory_options != patch.memory_options:
        drop_host_memory(patch)
    patch.memory_options = memory_options
    set_tiles(inner)
    set_head_groups(inner)


def _without_duck_sizes(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo would tie sizes that are equal by chance, such as a shard's length and start, and then recompile."""
    with shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        return compiled(*args, **kwargs)


def _parts(parent: nn.Module, family: Family) -> Iterator[nn.Module]:
    """A router gets a new hook in each forward, and the experts' and other mixers' shapes follow the data."""
    for module in parent.children():
        if family.is_router(module) or type(module).__name__.endswith("Experts") or family.mixer_forward(module):
            continue
        if isinstance(module, nn.ModuleList | nn.ModuleDict) or any(map(family.is_router, module.modules())):
            yield from _parts(module, family)
        else:
            yield module
