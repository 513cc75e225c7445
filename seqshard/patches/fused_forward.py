"""A forward with a loss or per-token outputs: shard, run the stock decoder, then the fused head."""

import zlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from seqshard.loss.chunks import Projection
from seqshard.loss.fused import HeadSettings, summed_loss, token_statistics
from seqshard.loss.normalisation import balance_share, loss_divisor
from seqshard.loss.sequences import item_count, objective_divisor
from seqshard.parallel.collectives import sum_over_ranks
from seqshard.parallel.roll_call import RollCall
from seqshard.patches.arguments import MODEL_ARGUMENTS, Request, check_arguments
from seqshard.patches.batch import cut_shard, vision_arguments
from seqshard.patches.head import head_settings, local_values, run_in_head, value_head_of
from seqshard.patches.inspection import check_loss
from seqshard.patches.objective import cut_objective, global_sums
from seqshard.patches.placement import to_module
from seqshard.patches.routing import accumulation_steps, routing_arguments, start_tally
from seqshard.patches.sharded_call import gather_layers, run_on_shard
from seqshard.patches.state import patch_of
from seqshard.patches.survey import Survey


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
    with RollCall(patch.mesh, all_replicas=request.loss) as roll:
        # First, because with sharded weights the check talks to ranks whose batches may be fine.
        device, survey = _compute_device(model), Survey(model, roll, shards_head=True)
        survey.check_fused_head(device)
        if request.loss and "objective" not in arguments:
            check_loss(model)
        check_arguments(arguments, MODEL_ARGUMENTS | vision_arguments(backbone) | routing_arguments(backbone))
        value_head = value_head_of(model) if request.values else None
        shard = cut_shard(backbone, arguments, roll)
        assert shard.targets is not None
        layout, targets = shard.layout, to_module(shard.targets, head)
        local_objective = cut_objective(arguments, replace(shard, targets=targets), roll)
        objective = None if local_objective is None else local_objective.objective
        temperature = float(arguments.get("temperature", 1))
        with_entropy = request.entropy or (objective is not None and objective.with_entropy)
        settings = head_settings(model, device, temperature, with_entropy)
        # Until the ranks have met, `roll` holds this rank's own count.
        settings = replace(settings, scores=patch.scores, target_count=roll.targets)
        num_items = float(arguments["num_items_in_batch"]) if "num_items_in_batch" in arguments else None
        steps = accumulation_steps(
            arguments, loss_is_sum=objective is not None and objective.aggregation == "token-sum"
        )
        roll.scaling = zlib.crc32(repr((num_items, steps)).encode())
        roll.checksum = zlib.crc32(repr(request).encode(), roll.checksum)
    items = item_count(objective, roll.targets, roll.sequences)
    divisor = loss_divisor(items, num_items) if objective is None else objective_divisor(objective, items, num_items)

    fields: dict[str, Any] = {}
    with survey.running():
        tally = start_tally(roll, with_load=request.loss and patch.has_routers)
        local = run_on_shard(backbone, backbone, shard, arguments, tally)
        hidden = to_module(local.last_hidden_state.squeeze(0), head)
        if tally is not None:
            hidden, fields["aux_loss"], fields["expert_load"] = tally.close(hidden)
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
            total, fields["metrics"] = global_sums(local_objective, local_sum, roll.targets, patch.mesh)
        # A mean of the ranks' means would overweight those with few targets.
        fields["loss"] = total / divisor
        fields["language_loss"] = fields["loss"] if patch.has_routers else None
        if roll.balanced:
            weight = patch.family.balance_coefficient(model) * balance_share(items, num_items, steps)
            fields["loss"] = fields["loss"] + weight * fields["aux_loss"]
    return FusedOutput(**fields, hidden_states=gather_layers(local.hidden_states, layout))


def _stacked_statistics(targets: Tensor, settings: HeadSettings, projection: Projection) -> Tensor:
    """[local tokens, 1 or 2]: log-probs and perhaps entropy, as the one tensor that a head's hooks expect."""
    return torch.stack([part for part in token_statistics(projection, targets, settings) if part is not None], 1)


def _compute_device(model: PreTrainedModel) -> torch.device:
    """Where the model computes. FSDP2 may keep its shards on the host between calls."""
    weight = next(model.get_output_embeddings().parameters(), None)
    return weight.device if type(weight) is nn.Parameter else patch_of(model).mesh.device
