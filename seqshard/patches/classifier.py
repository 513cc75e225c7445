"""The forward of a sequence classifier, such as a reward model: one row of logits for each document."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutputWithPast

from seqshard.errors import BatchError
from seqshard.parallel.documents import Documents
from seqshard.parallel.roll_call import RollCall
from seqshard.patches.arguments import DECODER_ARGUMENTS, as_asked, check_arguments, named_arguments
from seqshard.patches.batch import cut_shard, vision_arguments
from seqshard.patches.inspection import head_of
from seqshard.patches.placement import to_module
from seqshard.patches.sharded_call import gather_layers, run_on_shard
from seqshard.patches.stage_pass import call_through_stages
from seqshard.patches.state import patch_of
from seqshard.patches.survey import Survey


def classifier_forward(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    patch, arguments = patch_of(model), named_arguments(model, args, kwargs)
    if patch.is_between_passes:
        return call_through_stages(model, classifier_forward, arguments)
    backbone = patch.family.backbone(model)
    with RollCall(patch.mesh, all_replicas=False) as roll:
        if "labels" in arguments:
            raise BatchError(
                "A parallelized classifier takes no labels. Build the loss from its logits, which have a row for "
                "each document, or train it on pairs with seqshard.RewardTrainer."
            )
        survey = Survey(model, roll, shards_head=True)
        check_arguments(arguments, DECODER_ARGUMENTS | vision_arguments(backbone))
        shard = cut_shard(backbone, arguments, roll)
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
