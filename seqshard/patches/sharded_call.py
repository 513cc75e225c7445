"""Run a stock decoder on this rank's shard, and put its outputs together again."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from seqshard.loss.balance import RouterTally
from seqshard.parallel.layout import Layout
from seqshard.parallel.roll_call import RollCall
from seqshard.patches.arguments import check_arguments
from seqshard.patches.attention import attention_arguments
from seqshard.patches.batch import Shard, cut_shard, vision_arguments
from seqshard.patches.routing import ROUTER_FLAG, TALLY_ARGUMENT, gather_router_logits, routing_arguments, start_tally
from seqshard.patches.state import patch_of
from seqshard.patches.survey import Survey
from seqshard.patches.tower import SHARE_ARGUMENT


def whole_output(
    root: nn.Module, module: nn.Module, call: Callable[..., Any], arguments: dict[str, Any], known: frozenset[str]
) -> tuple[Any, Tensor | None]:
    """The module's stock output, and this replica's balance loss if router logits were asked for.

    `root` is what the user has called: that module, or the model around it.
    """
    with RollCall(patch_of(module).mesh, all_replicas=False) as roll:
        survey = Survey(root, roll, is_backbone=root is module)
        check_arguments(arguments, known | vision_arguments(module) | routing_arguments(module))
        shard = cut_shard(module, arguments, roll)
    layout, tally = shard.layout, start_tally(roll, with_load=False, keeps_logits=True)
    with survey.running():
        local = run_on_shard(module, call, shard, arguments, tally)
    survey.watch.follow(local)
    hidden, balance_loss, router_logits = local.last_hidden_state.squeeze(0), None, None
    if tally is not None:
        router_logits = gather_router_logits(tally.take_logits(), layout)
        hidden, balance_loss, _ = tally.close(hidden)
    whole = type(local)(
        last_hidden_state=layout.gather(hidden), hidden_states=gather_layers(local.hidden_states, layout)
    )
    if router_logits is not None:
        whole["router_logits"] = router_logits
    return whole, balance_loss


def run_on_shard(
    module: Any, call: Callable[..., Any], shard: Shard, arguments: dict[str, Any], tally: RouterTally | None
) -> Any:
    patch = patch_of(module)
    options = attention_arguments(shard.layout)
    options |= {name: arguments[name] for name in ("output_hidden_states",) if name in arguments}
    options |= patch.family.mixer_arguments(module.config.get_text_config(), shard.layout)
    if patch.has_routers:
        # The tally stands in for transformers' own record of the routers.
        options |= {ROUTER_FLAG: False, TALLY_ARGUMENT: tally}
    stage = patch.stage
    if shard.tower_share is not None and (stage is None or stage.index == 0):
        options[SHARE_ARGUMENT] = shard.tower_share
    inputs = shard.inputs if stage is None else stage.begin(shard.inputs, tally)
    return call(**inputs, **options, return_dict=True)


def gather_layers(layers: tuple[Tensor | None, ...] | None, layout: Layout) -> tuple[Tensor | None, ...] | None:
    if layers is None:
        return None
    return tuple(None if states is None else layout.gather(states.squeeze(0)) for states in layers)
