"""The methods of a parallelized model, which choose between the fused, the whole and the stock forward."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast, SequenceClassifierOutputWithPast

from seqshard.errors import BatchError
from seqshard.loss.aggregation import Sequences, aux_loss_fraction, item_count, loss_divisor, objective_divisor
from seqshard.loss.chunks import Projection
from seqshard.loss.fused import HeadSettings, summed_loss, token_statistics
from seqshard.loss.labels import has_target
from seqshard.loss.local_objective import LocalObjective
from seqshard.loss.objectives import checked
from seqshard.loss.router_aux import RouterStats
from seqshard.mixers.base import WORK_ARGUMENT
from seqshard.parallel.collectives import sum_over_ranks
from seqshard.parallel.documents import Documents
from seqshard.parallel.layout import Layout
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.sync import BatchSync, first_failure
from seqshard.patches.arguments import (
    CACHES,
    DECODER_ARGUMENTS,
    MODEL_ARGUMENTS,
    Request,
    as_asked,
    check_arguments,
    named_arguments,
    takes,
)
from seqshard.patches.attention import LAYOUT_ARGUMENT, AttentionConfig, attention_arguments
from seqshard.patches.batch import Shard, checksum_of, cut_shard, has_packed_rows, vision_arguments
from seqshard.patches.checks.modules import check_loss, head_of
from seqshard.patches.checks.survey import Survey
from seqshard.patches.device_map import select_devices, to_module
from seqshard.patches.families.base import VisionFamily
from seqshard.patches.head import head_settings, local_values, run_in_head, stock_head_output, value_head_of
from seqshard.patches.pipeline.micro_batches import call_through_stages
from seqshard.patches.rope import full_batch_frequencies
from seqshard.patches.routers import (
    ROUTER_FLAG,
    ROUTER_STATS_ARGUMENT,
    accumulation_steps,
    gather_router_logits,
    routing_arguments,
    start_router_stats,
)
from seqshard.patches.state import PATCH_ATTRIBUTE, is_patched, patch_of
from seqshard.patches.vision.sharded_encoder import SHARE_ARGUMENT, embed_with_features


def model_forward(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    patch = patch_of(model)
    if WORK_ARGUMENT in kwargs:
        with patch.turn:
            return kwargs[WORK_ARGUMENT]()
    if patch.runs_stock or _is_decoding(model, arguments := named_arguments(model, args, kwargs)):
        return _stock_call(model, "forward", *args, **kwargs)
    if patch.is_between_passes:
        return call_through_stages(model, model_forward, arguments)
    with patch.turn:
        output = fused_forward(model, arguments) if Request.of(arguments).fused else _with_logits(model, arguments)
    return as_asked(output, model, arguments)


def _with_logits(model: PreTrainedModel, arguments: dict[str, Any]) -> Any:
    backbone = patch_of(model).family.backbone(model)
    whole, balance_loss = whole_output(model, backbone, backbone, arguments, MODEL_ARGUMENTS)
    options = {name: arguments[name] for name in ("logits_to_keep",) if name in arguments}
    output = stock_head_output(model, whole.last_hidden_state, hidden_states=whole.hidden_states, **options)
    if balance_loss is not None:
        output = _with_fields(output, aux_loss=balance_loss, router_logits=whole.get("router_logits"))
    return output


def inner_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The backbone's and the decoder's. Some trainers call those directly, which is sharded and given back whole."""
    if LAYOUT_ARGUMENT in kwargs:
        return _shard_forward(module, **kwargs)
    if patch_of(module).runs_stock or _is_decoding(module, arguments := named_arguments(module, args, kwargs)):
        return _stock_call(module, "forward", *args, **kwargs)
    with patch_of(module).turn:
        whole, _ = whole_output(module, module, partial(_shard_forward, module), arguments, DECODER_ARGUMENTS)
    return as_asked(whole, module, arguments)


def _shard_forward(module: nn.Module, /, **inputs: Any) -> Any:
    family = patch_of(module).family
    if isinstance(family, VisionFamily) and takes(module, "pixel_values"):
        # A rollout's decoding steps and the later stages have no share: they pass the tower by on every rank.
        if (share := inputs.pop(SHARE_ARGUMENT, None)) is not None:
            inputs = embed_with_features(module, family, share, inputs)
        return family.decoder(module)(**inputs)
    with full_batch_frequencies(module, inputs[LAYOUT_ARGUMENT].documents.largest_position):
        return type(module).forward(module, **inputs)


def generate(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    return _stock_call(model, "generate", *args, **kwargs)


def _stock_call(module: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    if not patch_of(module).runs_stock:
        _adopt_copies(module)
        select_devices(module)
    with patch_of(module).as_stock():
        return getattr(type(module), method)(module, *args, **kwargs)


def _adopt_copies(root: nn.Module) -> None:
    """PEFT's `modules_to_save` copies a layer with its patch, and that copy would not know of a stock call."""
    for module in root.modules():
        if is_patched(module):
            vars(module)[PATCH_ATTRIBUTE] = patch_of(root)
        if isinstance(config := vars(module).get("config"), AttentionConfig):
            config.patch = patch_of(root)


def _is_decoding(module: nn.Module, arguments: dict[str, Any]) -> bool:
    """A hand-written decoding loop needs a whole cache, so each rank runs it as the stock model."""
    wants_cache = arguments.get("use_cache") or any(name in arguments for name in CACHES)
    trains = module.training and torch.is_grad_enabled()
    if not wants_cache or trains or Request.of(arguments).fused:
        return False
    return not has_packed_rows(module, arguments)


def _with_fields(output: Any, **values: Any) -> Any:
    """A stock output class may lack some of these, and then the stock model does not give them either."""
    return replace(output, **{name: value for name, value in values.items() if hasattr(output, name)})


# Run a stock decoder on this rank's shard, and put its outputs together again.


def whole_output(
    root: nn.Module, module: nn.Module, call: Callable[..., Any], arguments: dict[str, Any], known: frozenset[str]
) -> tuple[Any, Tensor | None]:
    """The module's stock output, and this replica's balance loss if router logits were asked for.

    `root` is what the user has called: that module, or the model around it.
    """
    with BatchSync(patch_of(module).mesh, all_replicas=False) as sync:
        survey = Survey(root, sync, is_backbone=root is module)
        check_arguments(arguments, known | vision_arguments(module) | routing_arguments(module))
        shard = cut_shard(module, arguments, sync)
    layout, router_stats = shard.layout, start_router_stats(sync, with_load=False, keeps_logits=True)
    with survey.running():
        local = run_on_shard(module, call, shard, arguments, router_stats)
    survey.watch.follow(local)
    hidden, balance_loss, router_logits = local.last_hidden_state.squeeze(0), None, None
    if router_stats is not None:
        router_logits = gather_router_logits(router_stats.take_logits(), layout)
        hidden, balance_loss, _ = router_stats.close(hidden)
    whole = type(local)(
        last_hidden_state=layout.gather(hidden), hidden_states=gather_layers(local.hidden_states, layout)
    )
    if router_logits is not None:
        whole["router_logits"] = router_logits
    return whole, balance_loss


def run_on_shard(
    module: Any, call: Callable[..., Any], shard: Shard, arguments: dict[str, Any], router_stats: RouterStats | None
) -> Any:
    patch = patch_of(module)
    options = attention_arguments(shard.layout)
    options |= {name: arguments[name] for name in ("output_hidden_states",) if name in arguments}
    options |= patch.family.mixer_arguments(module.config.get_text_config(), shard.layout)
    if patch.has_routers:
        # The tally stands in for transformers' own record of the routers.
        options |= {ROUTER_FLAG: False, ROUTER_STATS_ARGUMENT: router_stats}
    stage = patch.stage
    if shard.encoder_share is not None and (stage is None or stage.index == 0):
        options[SHARE_ARGUMENT] = shard.encoder_share
    inputs = shard.inputs if stage is None else stage.begin(shard.inputs, router_stats)
    return call(**inputs, **options, return_dict=True)


def gather_layers(layers: tuple[Tensor | None, ...] | None, layout: Layout) -> tuple[Tensor | None, ...] | None:
    if layers is None:
        return None
    return tuple(None if states is None else layout.gather(states.squeeze(0)) for states in layers)


# A forward with a loss or per-token outputs: shard, run the stock decoder, then the fused head.


@dataclass
class FusedOutput(CausalLMOutputWithPast):
    """`log_probs` and `entropy` are [batch, length], and 0 where a position has no target."""

    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    aux_loss: Tensor | None = None
    """The balance loss, before its coefficient."""
    language_loss: Tensor | None = None
    """A mixture of experts' `loss` without the balance loss."""
    expert_load: Tensor | None = None
    """[routed layers, experts]: the real tokens that each expert was given."""
    router_logits: None = None
    """Like `logits`, never gathered here."""
    metrics: dict[str, Tensor] | None = None
    """An objective's sums over the targets of all replicas."""
    token_values: Tensor | None = None
    """The value head's [batch, length]. An output is a dict too, and DDP and FSDP2 call its `values()`."""


def fused_forward(model: PreTrainedModel, arguments: dict[str, Any]) -> FusedOutput:
    patch, request, head = patch_of(model), Request.of(arguments), model.get_output_embeddings()
    backbone = patch.family.backbone(model)
    with BatchSync(patch.mesh, all_replicas=request.loss) as sync:
        # First, because with sharded weights the check talks to ranks whose batches may be fine.
        device, survey = _compute_device(model), Survey(model, sync, shards_head=True)
        survey.check_fused_head(device)
        if request.loss and "objective" not in arguments:
            check_loss(model)
        check_arguments(arguments, MODEL_ARGUMENTS | vision_arguments(backbone) | routing_arguments(backbone))
        value_head = value_head_of(model) if request.values else None
        shard = cut_shard(backbone, arguments, sync)
        assert shard.targets is not None
        layout, targets = shard.layout, to_module(shard.targets, head)
        local_objective = cut_objective(arguments, replace(shard, targets=targets), sync)
        objective = None if local_objective is None else local_objective.objective
        temperature = float(arguments.get("temperature", 1))
        with_entropy = request.entropy or (objective is not None and objective.with_entropy)
        settings = head_settings(model, device, temperature, with_entropy)
        # Until the ranks have met, `sync` holds this rank's own count.
        settings = replace(settings, scores=patch.scores, target_count=sync.targets)
        num_items = float(arguments["num_items_in_batch"]) if "num_items_in_batch" in arguments else None
        steps = accumulation_steps(
            arguments, loss_is_sum=objective is not None and objective.aggregation == "token-sum"
        )
        sync.scaling = zlib.crc32(repr((num_items, steps)).encode())
        sync.checksum = zlib.crc32(repr(request).encode(), sync.checksum)
    items = item_count(objective, sync.targets, sync.sequences)
    divisor = loss_divisor(items, num_items) if objective is None else objective_divisor(objective, items, num_items)

    fields: dict[str, Any] = {}
    with survey.running():
        router_stats = start_router_stats(sync, with_load=request.loss and patch.has_routers)
        local = run_on_shard(backbone, backbone, shard, arguments, router_stats)
        hidden = to_module(local.last_hidden_state.squeeze(0), head)
        if router_stats is not None:
            hidden, fields["aux_loss"], fields["expert_load"] = router_stats.close(hidden)
        if value_head is not None:
            # FSDP2 hangs its hooks on the outputs, and a view loses those if it is changed in place.
            fields["token_values"] = layout.gather(local_values(value_head, hidden)).clone()
        if request.per_token:
            per_token = run_in_head(head, hidden, partial(_stacked_statistics, targets, settings))
            if local_objective is None:
                local_sum = -per_token[:, 0].sum()
            else:
                local_sum = local_objective.sum_of(per_token[:, 0], per_token[:, 1] if with_entropy else None)
            whole = layout.gather(per_token)
            fields["log_probs"] = whole[..., 0].clone() if request.log_probs else None
            fields["entropy"] = whole[..., 1].clone() if request.entropy else None
        elif local_objective is None:
            local_sum = run_in_head(head, hidden, lambda projection: summed_loss(projection, targets, settings))
        else:
            local_sum = run_in_head(head, hidden, partial(local_objective.fused_sum, settings))
    survey.watch.follow(local, fields, local_sum)
    if request.loss:
        if local_objective is None:
            total = sum_over_ranks(local_sum, patch.mesh)
        else:
            total, fields["metrics"] = global_sums(local_objective, local_sum, sync.targets, patch.mesh)
        # A mean of the ranks' means would overweight those with few targets.
        fields["loss"] = total / divisor
        fields["language_loss"] = fields["loss"] if patch.has_routers else None
        if sync.with_aux_loss:
            weight = patch.family.balance_coefficient(model) * aux_loss_fraction(items, num_items, steps)
            fields["loss"] = fields["loss"] + weight * fields["aux_loss"]
    return FusedOutput(**fields, hidden_states=gather_layers(local.hidden_states, layout))


def _stacked_statistics(targets: Tensor, settings: HeadSettings, projection: Projection) -> Tensor:
    """[local tokens, 1 or 2]: log-probs and perhaps entropy, as the one tensor that a head's hooks expect."""
    return torch.stack([part for part in token_statistics(projection, targets, settings) if part is not None], 1)


def _compute_device(model: PreTrainedModel) -> torch.device:
    """Where the model computes. FSDP2 may keep its shards on the host between calls."""
    weight = next(model.get_output_embeddings().parameters(), None)
    return weight.device if type(weight) is nn.Parameter else patch_of(model).mesh.device


# A forward's `objective`: checked and cut within the batch sync, and summed over the ranks after the head.


def cut_objective(arguments: dict[str, Any], shard: Shard, sync: BatchSync) -> LocalObjective | None:
    if "objective" not in arguments:
        return None
    layout, documents, mesh = shard.layout, shard.layout.documents, shard.layout.mesh
    objective = checked(arguments["objective"], documents.shape)
    # Each SP rank has the whole batch, so a sequence's length takes no collective.
    sequences = Sequences(
        documents.starts.cumsum(0) - 1, has_target(documents, arguments.get("labels"), arguments.get("shift_labels"))
    )
    tensors = {name: sequences.at_targets(name, documents.real(values)) for name, values in objective.tensors.items()}
    sync.sequences = sequences.count if mesh.sp_rank == 0 else 0
    sync.objective = 1 + zlib.crc32(repr(objective.settings()).encode())
    marks = [torch.tensor(len(tensors)), *(tensors[name] for name in sorted(tensors))]
    sync.checksum = checksum_of(marks, sync.checksum)
    assert shard.targets is not None
    sp_group = mesh.sp_group if mesh.sp_size > 1 else None
    return LocalObjective(objective, tensors, sequences, layout.local_range, shard.targets, sp_group)


def global_sums(local: LocalObjective, local_sum: Tensor, targets: int, mesh: Mesh) -> tuple[Tensor, dict[str, Tensor]]:
    """The summed loss and the metrics of all ranks. The same collective tells if the function failed on one."""
    metrics = local.close()
    failed = metrics.new_full((1,), local.error is not None)
    sums = sum_over_ranks(torch.cat([local_sum.double()[None], failed, metrics]), mesh)
    failure = first_failure(local.error, mesh.stage_group) if mesh.stage_size > 1 and sums[1] else None
    if local.error is not None:
        raise local.error
    if failure is not None:
        raise BatchError("The objective failed on rank {}: {}".format(*failure))
    named = dict(zip(local.objective.metrics, sums.detach()[2:], strict=True))
    return sums[0].to(local_sum.dtype), {"targets": metrics.new_full((), targets), **named}


# The forward of a sequence classifier, such as a reward model: one row of logits for each document.


def classifier_forward(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    patch, arguments = patch_of(model), named_arguments(model, args, kwargs)
    if patch.is_between_passes:
        return call_through_stages(model, classifier_forward, arguments)
    backbone = patch.family.backbone(model)
    with BatchSync(patch.mesh, all_replicas=False) as sync:
        if "labels" in arguments:
            raise BatchError(
                "A parallelized classifier takes no labels. Build the loss from its logits, which have a row for "
                "each document, or train it on pairs with seqshard.RewardTrainer."
            )
        survey = Survey(model, sync, shards_head=True)
        check_arguments(arguments, DECODER_ARGUMENTS | vision_arguments(backbone))
        shard = cut_shard(backbone, arguments, sync)
    layout = shard.layout
    with patch.turn, survey.running():
        local = run_on_shard(backbone, backbone, shard, arguments, None)
        head = head_of(model)
        scores = layout.gather(head(to_module(local.last_hidden_state.squeeze(0), head)))
    survey.watch.follow(local, scores)
    pooled = _pooled_slots(layout.documents, arguments.get("input_ids"), model.config.get_text_config().pad_token_id)
    output = SequenceClassifierOutputWithPast(
        logits=scores.flatten(0, 1)[pooled.to(scores.device)], hidden_states=gather_layers(local.hidden_states, layout)
    )
    return as_asked(output, model, arguments)


def _pooled_slots(documents: Documents, ids: Tensor | None, pad_id: int | None) -> Tensor:
    """As in the stock model: each document's last token that is not the pad token, or else its first."""
    places = torch.arange(len(documents.slots))
    eligible = places if ids is None or pad_id is None else places * (documents.real(ids) != pad_id)
    last = places[documents.starts].scatter_reduce(0, documents.starts.cumsum(0) - 1, eligible, "amax")
    return documents.slots[last]
