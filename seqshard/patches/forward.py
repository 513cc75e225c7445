"""The methods of a parallelized model. A batch's way through them reads from top to bottom.

`_sharded_forward` has its three steps:

1. The layout (`batch`): find the batch's documents, and cut this rank's shard.
2. The decoder: run the stock one on that shard. Only its token mixers (`attention`) talk to other ranks.
3. The head (`head`): a loss, per-token outputs or logits, for the full sequence.

Decoding with a KV cache needs the full sequence on one rank, so it runs the stock model. That comes last.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from seqshard.errors import RolloutError
from seqshard.loss.router_aux import RouterStats
from seqshard.mixers.base import MIXING_ARGUMENT, Mixing
from seqshard.parallel.sync import BatchSync
from seqshard.patches.arguments import CACHES, ROUTED_EXPERTS, Request, as_asked, check_arguments, named_arguments
from seqshard.patches.attention import AttentionConfig, mixer_arguments
from seqshard.patches.batch import Shard, cut_shard, has_packed_rows, vision_arguments
from seqshard.patches.checks.guard import ModelGuard
from seqshard.patches.device_map import select_devices
from seqshard.patches.distillation import STUDENT_ARGUMENT, TEACHER_ARGUMENT, StudentHead, TeacherHead
from seqshard.patches.head import ClassifierHead, Decoded, FusedHead, Head, LogitsHead
from seqshard.patches.neftune import embedding_noise
from seqshard.patches.pipeline.micro_batches import call_through_stages
from seqshard.patches.rope import full_batch_frequencies
from seqshard.patches.routers import CHOICES_ARGUMENT, ROUTER_FLAG, ROUTER_STATS_ARGUMENT
from seqshard.patches.state import PATCH_ATTRIBUTE, is_patched, patch_of
from seqshard.patches.structure import has_split_experts, is_classifier, vision_family
from seqshard.patches.vision.media import check_takes_media
from seqshard.patches.vision.sharded_encoder import SHARE_ARGUMENT, embed_with_features

WORK_ARGUMENT = "seqshard_work"
"""A function to run in place of the model's forward, and so within its wrappers' hooks and autocast."""
BARRED = ContextVar("BARRED", default="")
"""Why the code of this thread or task must run no model, if it is beside a training step."""


def check_not_barred(*_: Any) -> None:
    """Also a forward pre-hook."""
    if cause := BARRED.get():
        raise RolloutError(cause)


def model_forward(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    """The forward of a language model or a sequence classifier."""
    patch = patch_of(model)
    if WORK_ARGUMENT in kwargs:  # a rollout, which calls `run_decoder` itself
        with patch.turn:
            return kwargs[WORK_ARGUMENT]()
    arguments, classifies = named_arguments(model, args, kwargs), is_classifier(model)
    if not classifies and (patch.runs_stock or _is_decoding(model, arguments)):
        return _stock_call(model, "forward", *args, **kwargs)
    if patch.is_between_passes:  # pipeline parallelism: each stage comes back here when its input has arrived
        return call_through_stages(model, model_forward, arguments)
    head = ClassifierHead if classifies else _language_head(arguments)
    return _sharded_forward(model, patch.family.backbone(model), arguments, head(model, arguments))


def _language_head(arguments: dict[str, Any]) -> type[Head]:
    if TEACHER_ARGUMENT in arguments:
        return TeacherHead
    if STUDENT_ARGUMENT in arguments:
        return StudentHead
    return FusedHead if Request.of(arguments).fused else LogitsHead


def _sharded_forward(root: nn.Module, backbone: nn.Module, arguments: dict[str, Any], head: Head) -> Any:
    """`root` is what the user has called: the model, or else the `backbone` itself."""
    patch, is_backbone = patch_of(root), root is backbone
    with patch.turn:
        # 1. The layout. The ranks meet at the end of this block, and if one has raised, they all do.
        # Replicas that share out the experts wait for each other, whatever the head covers.
        waits = patch.mesh.sp_size % patch.mesh.ep_size and not head.spans_replicas
        replicas = BatchSync(patch.mesh, all_replicas=True) if waits else nullcontext()
        with replicas, BatchSync(patch.mesh, all_replicas=head.spans_replicas) as sync:
            guard = ModelGuard(root, sync, is_backbone=is_backbone, shards_head=head.runs_on_shard)
            if head.is_fused:
                # First, because with sharded weights this check talks to ranks whose batches may be fine.
                guard.check_fused_head()
            head.check()
            check_takes_media(root, arguments, of_media := vision_arguments(root))
            check_arguments(arguments, head.known_arguments | of_media)
            shard = cut_shard(root, arguments, sync)
            head.prepare(shard, sync)
        router_stats = head.start(sync)

        with guard.running():
            # 2. The decoder.
            options = {name: arguments[name] for name in ("output_hidden_states",) if name in arguments}
            decoded = run_decoder(backbone, shard, router_stats, is_within_call=is_backbone, **options)
            # 3. The head: its work on this rank's shard, and then what covers all ranks.
            results = head.on_shard(decoded)
        guard.watch.follow(decoded, results)
        return as_asked(head.output(decoded), root, arguments)


def run_decoder(
    backbone: Any,
    shard: Shard,
    router_stats: RouterStats | None = None,
    *,
    is_within_call: bool = False,
    cached: Callable[..., Tensor] | None = None,
    **options: Any,
) -> Decoded:
    """Step 2, for a forward, a rollout and `plan` alike. `options` are further arguments of the stock decoder.

    It calls the backbone, so that its hooks and wrappers run, unless the caller `is_within_call` of it already.
    `cached` is a rollout's way to run a mixer.
    """
    patch, stage = patch_of(backbone), patch_of(backbone).stage
    options |= mixer_arguments(Mixing(shard.layout, cached), patch.family.mask_kinds) | patch.family.decoder_arguments()
    if patch.has_routers:
        # Our statistics stand in for transformers' own record of the routers.
        options |= {ROUTER_FLAG: False, ROUTER_STATS_ARGUMENT: router_stats}
    if shard.choices is not None:
        options[CHOICES_ARGUMENT] = shard.choices
    if shard.encoder_share is not None and (stage is None or stage.index == 0):
        options[SHARE_ARGUMENT] = shard.encoder_share
    inputs = shard.inputs if stage is None else stage.begin(shard.inputs, router_stats)

    call = partial(backbone_forward, backbone) if is_within_call else backbone
    with embedding_noise(backbone, shard.layout):
        output = call(**inputs, **options, return_dict=True)
    hidden = output.last_hidden_state.squeeze(0)
    if router_stats is None:
        return Decoded(hidden, output)
    hidden, aux_loss, expert_load = router_stats.close(hidden)
    return Decoded(hidden, output, aux_loss, expert_load, router_stats.take_logits())


def backbone_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The forward of the backbone, and of the decoder. In a text model those are one module."""
    patch = patch_of(module)
    if MIXING_ARGUMENT not in kwargs:  # not from `run_decoder`: some trainers call these modules directly
        if patch.runs_stock or _is_decoding(module, arguments := named_arguments(module, args, kwargs)):
            return _stock_call(module, "forward", *args, **kwargs)
        return _sharded_forward(module, module, arguments, Head(module, arguments))
    if (vision := vision_family(module, patch.family)) and "input_ids" in kwargs:
        kwargs["input_ids"] = vision.embedded_ids(module.config, kwargs["input_ids"])
    # A rollout's decoding steps and the later stages have no share: they skip the encoder on every rank.
    if (share := kwargs.pop(SHARE_ARGUMENT, None)) is not None:
        kwargs = embed_with_features(share, kwargs)
    if vision:
        return vision.decoder(module)(**kwargs)
    layout = kwargs[MIXING_ARGUMENT].layout
    if layout.documents.positions.is_floating_point():  # FSDP's mixed precision may have rounded them on their way
        kwargs |= patch.family.shard_inputs({}, layout)
    with full_batch_frequencies(module, layout.documents.largest_position):
        return type(module).forward(module, **kwargs)


def generate(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    if has_split_experts(model):  # a rank that has finished must go on serving its experts
        kwargs["synced_gpus"] = True
    return _stock_call(model, "generate", *args, **kwargs)


def as_stock(module: nn.Module) -> AbstractContextManager[None]:
    """Within this, a call runs on this rank alone."""
    check_not_barred()
    if not patch_of(module).runs_stock:
        _adopt_copies(module)
        select_devices(module)
    return patch_of(module).as_stock()


def _stock_call(module: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    with as_stock(module):
        return getattr(type(module), method)(module, *args, **kwargs)


def _adopt_copies(root: nn.Module) -> None:
    """PEFT's `modules_to_save` copies a layer with its patch, and that copy would not know of a stock call."""
    for module in root.modules():
        if is_patched(module):
            vars(module)[PATCH_ATTRIBUTE] = patch_of(root)
        if isinstance(config := vars(module).get("config"), AttentionConfig):
            config.patch = patch_of(root)


def _is_decoding(module: nn.Module, arguments: dict[str, Any]) -> bool:
    """A hand-written decoding loop needs the full KV cache, so each rank runs it as the stock model."""
    wants_cache = arguments.get("use_cache") or any(name in arguments for name in CACHES)
    trains = module.training and torch.is_grad_enabled()
    if not wants_cache or trains or Request.of(arguments).fused or ROUTED_EXPERTS in arguments:
        return False
    return not has_packed_rows(module, arguments)
