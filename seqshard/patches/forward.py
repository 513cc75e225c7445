"""The methods of a parallelized model: shard, run the stock decoder, then the fused head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from seqshard.loss.balance import RouterTally
from seqshard.loss.chunks import Projection
from seqshard.loss.fused import HeadSettings, summed_loss, token_statistics
from seqshard.loss.normalisation import balance_share, global_mean, loss_divisor
from seqshard.parallel.layout import Layout
from seqshard.parallel.randomness import rank_randomness
from seqshard.parallel.roll_call import RollCall
from seqshard.patches.arguments import (
    CACHES,
    DECODER_ARGUMENTS,
    MODEL_ARGUMENTS,
    Request,
    check_arguments,
    named_arguments,
)
from seqshard.patches.attention import LAYOUT_ARGUMENT, attention_arguments
from seqshard.patches.batch import Shard, cut_shard, has_packed_rows, vision_arguments
from seqshard.patches.head import head_settings, run_in_head
from seqshard.patches.inspection import check_modules
from seqshard.patches.positions import whole_batch_frequencies
from seqshard.patches.routing import (
    ROUTER_FLAG,
    TALLY_ARGUMENT,
    accumulation_steps,
    gather_router_logits,
    routing_arguments,
    start_tally,
)
from seqshard.patches.state import patch_of
from seqshard.patches.stock_head import check_head, stock_head_output
from seqshard.patches.tower import SHARE_ARGUMENT, embed_with_features
from seqshard.patches.vision import VisionFamily


@dataclass
class FusedOutput(CausalLMOutputWithPast):
    """`log_probs` and `entropy` are [batch, length], and 0 where a position has no target."""

    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    aux_loss: Tensor | None = None
    """The balance loss, before its coefficient."""
    language_loss: Tensor | None = None
    """`loss` without the balance loss, where that was added."""
    expert_load: Tensor | None = None
    """[routed layers, experts]: the real tokens that each expert was given."""


def model_forward(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    patch = patch_of(model)
    if patch.runs_stock or _is_decoding(model, arguments := named_arguments(model, args, kwargs)):
        return _stock_call(model, "forward", *args, **kwargs)
    if Request.of(arguments).fused:
        return _as_asked(_fused_forward(model, arguments), model, arguments)

    backbone = patch.family.backbone(model)
    whole, balance_loss = _whole_output(backbone, backbone, arguments, MODEL_ARGUMENTS)
    options = {name: arguments[name] for name in ("logits_to_keep",) if name in arguments}
    output = stock_head_output(model, whole.last_hidden_state, hidden_states=whole.hidden_states, **options)
    if balance_loss is not None:
        output = _with_fields(output, aux_loss=balance_loss, router_logits=whole.get("router_logits"))
    return _as_asked(output, model, arguments)


def inner_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The backbone's and the decoder's. Some trainers call those directly, which is sharded and given back whole."""
    if LAYOUT_ARGUMENT in kwargs:
        return _shard_forward(module, **kwargs)
    if patch_of(module).runs_stock or _is_decoding(module, arguments := named_arguments(module, args, kwargs)):
        return _stock_call(module, "forward", *args, **kwargs)
    whole, _ = _whole_output(module, partial(_shard_forward, module), arguments, DECODER_ARGUMENTS)
    return _as_asked(whole, module, arguments)


def _shard_forward(module: nn.Module, /, **inputs: Any) -> Any:
    if (share := inputs.pop(SHARE_ARGUMENT, None)) is not None:
        family = patch_of(module).family
        assert isinstance(family, VisionFamily)
        return family.decoder(module)(**embed_with_features(module, family, share, inputs))
    with whole_batch_frequencies(module, inputs[LAYOUT_ARGUMENT].documents.largest_position):
        return type(module).forward(module, **inputs)


def generate(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    return _stock_call(model, "generate", *args, **kwargs)


def _stock_call(module: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    with patch_of(module).as_stock():
        return getattr(type(module), method)(module, *args, **kwargs)


def _is_decoding(module: nn.Module, arguments: dict[str, Any]) -> bool:
    """A hand-written decoding loop needs a whole cache, so each rank runs it as the stock model."""
    wants_cache = arguments.get("use_cache") or any(name in arguments for name in CACHES)
    trains = module.training and torch.is_grad_enabled()
    if not wants_cache or trains or Request.of(arguments).fused:
        return False
    return not has_packed_rows(module, arguments)


def _as_asked(output: Any, module: Any, arguments: dict[str, Any]) -> Any:
    return output if arguments.get("return_dict", module.config.return_dict) else output.to_tuple()


def _with_fields(output: Any, **values: Any) -> Any:
    """A stock output class may lack some of these, and then the stock model does not give them either."""
    return replace(output, **{name: value for name, value in values.items() if hasattr(output, name)})


def _fused_forward(model: PreTrainedModel, arguments: dict[str, Any]) -> FusedOutput:
    patch, request, head = patch_of(model), Request.of(arguments), model.get_output_embeddings()
    backbone = patch.family.backbone(model)
    with RollCall(patch.mesh, all_replicas=request.loss) as roll:
        # First, because with sharded weights the check talks to ranks whose batches may be fine.
        structure = (type(head), len(head._forward_hooks), sum(1 for _ in model.modules()))
        if patch.checked != structure:
            check_modules(model, patch.family)
            check_head(model, _compute_device(model))
            patch.checked = structure
        check_arguments(arguments, MODEL_ARGUMENTS | vision_arguments(backbone) | routing_arguments(backbone))
        temperature = float(arguments.get("temperature", 1))
        settings = head_settings(model, _compute_device(model), temperature, request.entropy)
        num_items = float(arguments["num_items_in_batch"]) if "num_items_in_batch" in arguments else None
        steps = accumulation_steps(arguments)
        shard = cut_shard(backbone, arguments, roll)
    divisor = loss_divisor(roll.targets, num_items)
    layout, targets = shard.layout, shard.targets
    assert targets is not None

    fields: dict[str, Any] = {}
    with rank_randomness(patch.mesh):
        tally = start_tally(layout, roll, with_load=request.loss and patch.has_routers)
        local = _run_on_shard(backbone, backbone, shard, arguments, tally)
        hidden = local.last_hidden_state.squeeze(0)
        if tally is not None:
            hidden, fields["aux_loss"], fields["expert_load"] = tally.close(
                hidden, patch.mesh, all_replicas=request.loss
            )
        if request.per_token:
            per_token = run_in_head(head, hidden, partial(_stacked_statistics, targets, settings))
            local_sum = -per_token[:, 0].sum()
            whole = layout.gather(per_token)
            fields["log_probs"] = whole[..., 0].contiguous() if request.log_probs else None
            fields["entropy"] = whole[..., 1].contiguous() if request.entropy else None
        else:
            local_sum = run_in_head(head, hidden, lambda projection: summed_loss(projection, targets, settings))
    if request.loss:
        fields["loss"] = global_mean(local_sum, divisor, patch.mesh)
        if roll.balanced:
            weight = patch.family.balance_coefficient(model) * balance_share(roll.targets, num_items, steps)
            fields["language_loss"], fields["loss"] = fields["loss"], fields["loss"] + weight * fields["aux_loss"]
    return FusedOutput(**fields, hidden_states=_gather_layers(local.hidden_states, layout))


def _stacked_statistics(targets: Tensor, settings: HeadSettings, projection: Projection) -> Tensor:
    """[local tokens, 1 or 2]: log-probs and perhaps entropy, as the one tensor that a head's hooks expect."""
    return torch.stack([part for part in token_statistics(projection, targets, settings) if part is not None], 1)


def _compute_device(model: PreTrainedModel) -> torch.device:
    """Where the model computes. FSDP2 may keep its shards on the host between calls."""
    weight = next(model.get_output_embeddings().parameters(), None)
    return weight.device if type(weight) is nn.Parameter else patch_of(model).mesh.device


def _whole_output(
    module: nn.Module, call: Callable[..., Any], arguments: dict[str, Any], known: frozenset[str]
) -> tuple[Any, Tensor | None]:
    """The module's stock output, and this replica's balance loss if router logits were asked for."""
    with RollCall(patch_of(module).mesh, all_replicas=False) as roll:
        check_arguments(arguments, known | vision_arguments(module) | routing_arguments(module))
        shard = cut_shard(module, arguments, roll)
    layout, tally = shard.layout, start_tally(shard.layout, roll, with_load=False, keeps_logits=True)
    with rank_randomness(layout.mesh):
        local = _run_on_shard(module, call, shard, arguments, tally)
    hidden, balance_loss, router_logits = local.last_hidden_state.squeeze(0), None, None
    if tally is not None:
        router_logits = gather_router_logits(tally.take_logits(), layout)
        hidden, balance_loss, _ = tally.close(hidden, layout.mesh, all_replicas=False)
    whole = type(local)(
        last_hidden_state=layout.gather(hidden), hidden_states=_gather_layers(local.hidden_states, layout)
    )
    if router_logits is not None:
        whole["router_logits"] = router_logits
    return whole, balance_loss


def _run_on_shard(
    module: Any, call: Callable[..., Any], shard: Shard, arguments: dict[str, Any], tally: RouterTally | None
) -> Any:
    options = {name: arguments[name] for name in ("output_hidden_states",) if name in arguments}
    options |= patch_of(module).family.mixer_arguments(module.config.get_text_config(), shard.layout)
    if patch_of(module).has_routers:
        # The tally stands in for transformers' own record of the routers.
        options |= {ROUTER_FLAG: False, TALLY_ARGUMENT: tally}
    if shard.tower_share is not None:
        options[SHARE_ARGUMENT] = shard.tower_share
    return call(**shard.inputs, **attention_arguments(shard.layout), **options, return_dict=True)


def _gather_layers(layers: tuple[Tensor | None, ...] | None, layout: Layout) -> tuple[Tensor | None, ...] | None:
    if layers is None:
        return None
    return tuple(None if states is None else layout.gather(states.squeeze(0)) for states in layers)
