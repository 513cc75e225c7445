"""What a choice costs, to rank it among others. The rates are round figures for an H100 node, and measure nothing."""

from seqshard.plan.blueprint import Blueprint, elements
from seqshard.plan.dry_run import Trace
from seqshard.plan.settings import GB, Choice, Question, rows_of
from seqshard.plan.state import compute_itemsize
from seqshard.plan.traffic import Sent, dp_bytes, pp_bytes, sp_bytes

FLOPS = 400e12
WITHIN_NODE, BETWEEN_NODES, TO_HOST = 200 * GB, 25 * GB, 25 * GB
"""Bytes a second, for each GPU."""
ZERO_HANDICAP = 1.05
"""ZeRO needs an extra, so it must win by more than such rates can tell."""


def seconds_for_a_token(blueprint: Blueprint, question: Question, length: int, choice: Choice, trace: Trace) -> float:
    """GPU time, with nothing overlapped. `trace` is any at this length and `sp` that has no tiles."""
    cluster, recipe, count = question.cluster, question.recipe, choice.micro_batches
    # Stages get more micro-batches unasked, and must not win by spreading a step's exchanges over those.
    spread = recipe.train.accumulation_steps
    attends_again = choice.checkpointing and not choice.keep_attention
    runs_of_products = 2 + (recipe.lora.rank is None) + choice.checkpointing + bool(choice.tile_tokens)
    slowest = 0.0
    for stage in blueprint.stages(choice.pp):
        forwards = [trace.forward[blueprint.kinds[layer]] for layer in stage.layers]
        flops = runs_of_products * sum(one.product_flops for one in forwards)
        flops += (3 + attends_again) * sum(one.attention_flops for one in forwards)
        if stage.layers.stop == len(blueprint.layers):
            flops += 2 * trace.tokens * (2 * elements(blueprint.head) + elements(blueprint.head, trained=True))
        seconds = flops / FLOPS
        seconds += (2 + attends_again) * _seconds(sp_bytes(blueprint, stage, trace, [trace.forward], cluster, choice))
        seconds += _seconds(dp_bytes(blueprint, stage, cluster, choice, spread)) / spread
        seconds += _seconds(pp_bytes(blueprint, stage, trace, cluster, choice, spread)) / spread
        moved = len(forwards) * trace.tokens * blueprint.decoder.config.hidden_size * compute_itemsize(blueprint)
        moved += choice.keep_attention * sum(one.attention_bytes for one in forwards)
        slowest = max(slowest, seconds + 2 * moved * choice.offload / TO_HOST)
    slowest *= ZERO_HANDICAP if choice.needs_deepspeed else 1
    return slowest * (count + choice.pp - 1) / count * choice.sp * choice.pp / (length * rows_of(recipe))


def _seconds(sent: Sent) -> float:
    return sent.within / WITHIN_NODE + sent.between / BETWEEN_NODES
