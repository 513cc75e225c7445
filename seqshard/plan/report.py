"""What `seqshard plan` prints."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from seqshard.mixers.recurrent.mixer import GatedDeltaNet
from seqshard.mixers.recurrent.state_space import StateSpace
from seqshard.mixers.sparse.mixer import SparseAttention
from seqshard.patches.vision.encoder import AUDIO, IMAGE, NOUNS, VIDEO
from seqshard.plan.choices import EXPERT_LOAD, GB, Choice, Cluster, Groups
from seqshard.plan.encoding import Encoding
from seqshard.plan.meta_model import MetaModel
from seqshard.plan.rollouts import Rollout
from seqshard.plan.search import Answer, Plan
from seqshard.plan.step_time import FLOPS
from seqshard.plan.weights import elements, size
from seqshard.plan.writing import chosen_keys
from seqshard.recipe.model_config import spelled
from seqshard.recipe.quantization import shipped_format
from seqshard.trainer.export.weight_files import FILE_BYTES


def describe(answer: Answer, meta_model: MetaModel, cluster: Cluster, groups: Groups) -> str:
    found, missed, parts = answer.found, answer.missed, [_heading(meta_model, cluster)]
    if missed is not None:
        host = f", and {_amount(missed.memory.host)} on a host" if missed.memory.host else ""
        parts.append(
            f"Rows of {missed.length:,} tokens do not fit. With {_settings(missed.choice)}, a rank would need "
            f"{_amount(missed.memory.total)}{host}."
        )
    if found is None:
        verdict = (
            "No length fits. Use more or larger GPUs, more host memory (--host-memory), an adapter (--lora-rank), or "
            "fewer settings of your own."
        )
    elif answer.limit:
        verdict = f"Rows of {found.length:,} tokens fit, and {answer.limit}. The cheapest way:"
    elif answer.is_longest:
        verdict = f"The longest rows that fit have {found.length:,} tokens. The cheapest way:"
    else:
        verdict = f"Rows of {found.length:,} tokens fit. The cheapest way:"
    shown = found or missed
    assert shown is not None
    return "\n\n".join([*parts, f"{verdict}\n{_tables(shown, meta_model, cluster, groups)}"])


def as_data(answer: Answer, meta_model: MetaModel, cluster: Cluster) -> dict[str, Any]:
    """What `--json` prints. Sizes are in bytes."""
    plans = {"found": answer.found, "missed": answer.missed}
    return {
        "fits": answer.missed is None,
        "cluster": asdict(cluster),
        **{name: plan and _plan_data(plan, meta_model, cluster) for name, plan in plans.items()},
    }


def _plan_data(plan: Plan, meta_model: MetaModel, cluster: Cluster) -> dict[str, Any]:
    choice, batch = plan.choice, plan.batch
    sent = plan.traffic._asdict() | {"sp_with_all_to_all": plan.ulysses}
    return {
        "length": plan.length,
        "dp": choice.dp,
        "sharding": choice.sharding,
        "keys": chosen_keys(choice),
        "batch": {"documents": batch.rows, "length": batch.length, "computed_tokens": batch.computed},
        "media": plan.encoding and _media_data(plan.encoding, meta_model),
        "rollout": plan.rollout and plan.rollout._asdict(),
        "memory": plan.memory._asdict() | {"total": plan.memory.total},
        "sent": {name: {link: round(count) for link, count in own._asdict().items()} for name, own in sent.items()},
        "estimated_seconds": plan.time._asdict() | {"total": plan.time.total},
        "notes": list(_notes(plan, meta_model, cluster)),
    }


def _media_data(encoding: Encoding, meta_model: MetaModel) -> dict[str, Any]:
    return {
        "kind": NOUNS[encoding.medium.kind],
        "share": meta_model.media.share,
        "largest_tokens": min(encoding.medium.tokens, encoding.tokens),
        "encoded_tokens": encoding.tokens,
        "trained": encoding.is_trained,
        "activations": encoding.peak,
    }


def _amount(count: float) -> str:
    """Of bytes."""
    return f"{count / GB:,.1f} GB" if not 0 < abs(count) < GB / 10 else f"{count / 1e6:,.1f} MB"


def _heading(meta_model: MetaModel, cluster: Cluster) -> str:
    recipe, weights = meta_model.recipe, meta_model.weights
    lora = "" if recipe.lora.rank is None else f", LoRA of rank {recipe.lora.rank}"
    nodes = "one node" if cluster.nodes == 1 else f"{cluster.nodes} nodes"
    name = recipe.model.name if recipe.adapter is None else f"{recipe.adapter.name}, an adapter of {recipe.model.name}"
    packed = sum(one.elements * count for one, count in weights.items() if one.packed)
    types = f"in {recipe.model.dtype}"
    if packed:
        types = f"({_count(packed)} in {meta_model.packed_format}, the rest {types})"
    return (
        f"{name}: {meta_model.model.config.model_type}, {len(meta_model.layers)} layers, "
        f"{_count(elements(weights))} weights {types}, {_count(elements(weights, True))} trained\n"
        f"Method {recipe.method}{lora}, {recipe.train.optimizer_name}, on {cluster.gpus:,} × "
        f"{_amount(cluster.gpu_memory)} in {nodes}"
    )


def _settings(choice: Choice) -> str:
    memory_options = {
        "activation_checkpointing": choice.checkpointing,
        "tile_tokens": choice.tile_tokens,
        "offload_activations": choice.offload,
        "keep_attention": choice.keep_attention,
        "offload_optimizer": choice.offload_optimizer,
    }
    chosen = [name if value is True else f"{name}={value}" for name, value in memory_options.items() if value]
    sharding = choice.sharding + (f" with shard_size={choice.shard_size}" if choice.shard_size else "")
    mesh = f"dp={choice.dp} sp={choice.sp} pp={choice.pp}" + f" ep={choice.ep}" * (choice.ep > 1)
    return f"{mesh}, {sharding}, {', '.join(chosen) or 'no memory options'}"


def _tables(plan: Plan, meta_model: MetaModel, cluster: Cluster, groups: Groups) -> str:
    memory, choice, batch = plan.memory, plan.choice, plan.batch
    parts = ("weights", "gradients", "optimizer", "activations", "head")
    held = {name: getattr(memory, name) for name in parts} | {"less what is not held at once": -memory.not_at_once}
    held |= {"buffers": memory.buffers, "reserve": memory.reserve, "total": memory.in_training}
    stage = f", in stage {memory.stage}" if choice.pp > 1 else ""
    lines = [
        f"  {_settings(choice)}",
        f"  A step has {choice.dp * choice.micro_batches * batch.tokens:,} tokens: "
        f"replicas × micro-batches × rows = {choice.dp} × {choice.micro_batches} × {batch.rows}",
        *(f"  {line}" for line in _sharing(plan, meta_model, groups)),
        "",
        f"Memory of the fullest rank{stage}",
        *(f"  {name:<30}{_amount(count):>12}" for name, count in held.items()),
    ]
    lines[-1] += f" of {_amount(cluster.gpu_memory)}"
    if plan.rollout:
        sampling = _amount(memory.rollout + memory.gathered)
        lines.append(f"  {'total in a rollout':<30}{sampling:>12} of {_amount(cluster.gpu_memory)}")
    if memory.host:
        lines.append(f"  {'offloaded, in a node':<30}{_amount(memory.host):>12} of {_amount(cluster.host_memory)}")
    if memory.host_state:
        lines.append(f"  {'of that, with the optimizer':<30}{_amount(memory.host_state):>12}")
    lines += ["", *_traffic(plan, meta_model), "", *_time(plan, cluster)]
    return "\n".join([*lines, "", *(f"- {note}" for note in _notes(plan, meta_model, cluster))])


def _traffic(plan: Plan, meta_model: MetaModel) -> Iterator[str]:
    batch, traffic = plan.batch, plan.traffic
    varies = plan.choice.sp > 1 and meta_model.recipe.model.exchange == "auto"
    rows = {"sp: attention, features" if plan.encoding else "sp: attention": traffic.sp}
    rows |= {"    with all_to_all": plan.ulysses} if varies else {}
    rows |= {"dp: gradients, weights": traffic.dp, "pp: hidden states": traffic.pp}
    rows |= {"ep: routed tokens": traffic.ep} if plan.choice.ep > 1 else {}
    yield f"{'Sent by it in a step':<26}{'within its node':>18}{'to other nodes':>18}"
    yield from (f"  {name:<24}{_amount(sent.within):>18}{_amount(sent.between):>18}" for name, sent in rows.items())
    if varies:
        documents = "one document" if batch.rows == 1 else f"{batch.rows:,} documents"
        yield f"  That is for {documents} of {batch.length:,} tokens in a forward. One inside a shard sends nothing."


def _time(plan: Plan, cluster: Cluster) -> Iterator[str]:
    waits = ("sp", "ep", "dp", "pp and its bubble", "offloaded activations", "the offloaded optimizer")
    names = ("matmuls and attention", *(f"waiting for {name}" for name in waits))
    rates = [f"{FLOPS / 1e12:.0f} TFLOP/s"]
    rates += [f"{cluster.link_speed / GB:,g} GB/s within a node"] * (cluster.gpus_per_node > 1)
    rates += [f"{cluster.network_speed / GB:,g} GB/s between nodes"] * (cluster.nodes > 1)
    yield f"Time of a step, an estimate from nominal rates: {', '.join(rates)}"
    for name, seconds in (*zip(names, plan.time, strict=True), ("total", plan.time.total)):
        if seconds:
            yield f"  {name:<36}{_duration(seconds):>12}"


def _sharing(plan: Plan, meta_model: MetaModel, groups: Groups) -> Iterator[str]:
    batch = plan.batch
    if groups.size == 1:
        return
    if meta_model.why_unshared:
        yield f"Every token is computed, as {meta_model.why_unshared}."
    elif groups.response is None:
        yield "Every token is counted. To count a pair's prompt once, give the longest response as --response-length."
    elif batch.computed < batch.tokens:
        yield (
            f"A forward computes {batch.computed:,} of its {batch.tokens:,} tokens, as {groups.size} rows share a "
            f"prompt of {batch.prompt:,}. No response may have more than {groups.response:,}."
        )
    elif batch.length < plan.length:
        yield f"The fullest forward has rows of {batch.length:,} tokens, whose prompts are too short to be shared."


def _notes(plan: Plan, meta_model: MetaModel, cluster: Cluster) -> Iterator[str]:
    recipe, choice = meta_model.recipe, plan.choice
    if keys := meta_model.context_keys(plan.length):
        yield (
            f"The model's context is {meta_model.context_length:,} tokens, so documents of this length need "
            f"{spelled(keys)}. Rows that only pack shorter documents do not."
        )
    elif recipe.model.rope_scaling:
        yield "The model takes this length as it is, so training would refuse model.rope_scaling. Leave it out."
    if plan.traffic.sp.between:
        yield "An SP group spans nodes, so attention's exchanges cross the network."
    if choice.ep > 1:
        yield (
            f"With ep, a rank's load follows the routers. The memory has room for {EXPERT_LOAD:g} times an even share "
            "of the routed tokens, and the bytes and the time are for an even one."
        )
    if plan.traffic.ep.between:
        yield "An EP group spans nodes, so tokens cross the network to their experts."
    if choice.needs_deepspeed:
        yield "ZeRO needs the deepspeed extra. To do without it, pass --sharding fsdp2."
    if (shipped := shipped_format(meta_model.config)) not in (None, meta_model.packed_format):
        held = meta_model.packed_format or recipe.model.dtype
        yield f"The checkpoint is in {shipped}, but training holds its weights in {held}, and so they are counted."
    if meta_model.packed_format:
        yield "The time to dequantise the weights is not counted."
    if meta_model.packed_format or meta_model.optimizer.needs_bitsandbytes:
        yield "Training needs the bitsandbytes extra."
    if meta_model.takes_media:
        yield from _media_notes(plan, meta_model)
    if (teacher := meta_model.teacher) is not None:
        yield (
            f"The teacher's {_count(elements(teacher.weights))} weights, its forward and its logits are counted, but "
            "not its all-to-alls or its encoders' activations."
        )
    if plan.rollout:
        yield from _rollout_notes(plan, plan.rollout)
    if recipe.is_online:
        yield "The bytes sent and the time are those of the training step, without its rollout."
    if recipe.model.liger_layers or recipe.model.compile_layers:
        yield "The layers are counted as they are without Liger or compiling."
    if meta_model.runs(GatedDeltaNet) or meta_model.runs(StateSpace):
        yield "The recurrent layers are counted in plain torch, not with flash-linear-attention's kernels."
    if meta_model.runs(SparseAttention):
        yield "Sparse attention is counted at the rate of matmuls, though fetching each query's own keys is slower."
    if cluster.gpus > 1 and recipe.lora.rank is None:
        largest = max(one.nbytes() for one in meta_model.weights)
        file = min(max(FILE_BYTES, largest), size(meta_model.weights))
        yield f"To save the model, rank 0 needs {_amount(file + largest)} of host memory, for a file and a weight."
    yield "No figure has been checked on a GPU. The kernels' workspace and the reserve are estimates: docs/scaling.md."


def _rollout_notes(plan: Plan, rollout: Rollout) -> Iterator[str]:
    where = f"sharded over {plan.choice.sp} ranks" if rollout.shards_cache else "in full on each rank that decodes it"
    yield f"In a rollout, the longest prompt's KV cache takes {_amount(rollout.prompt_cache)}, {where}."
    if plan.memory.gathered:
        yield "The weights are gathered once for a rollout."
    elif plan.choice.is_fsdp or plan.choice.sharding == "zero3":
        yield "The weights are gathered for each token, which is slow: they do not fit, or rl.gather_weights is off."


def _media_notes(plan: Plan, meta_model: MetaModel) -> Iterator[str]:
    media, encoding = meta_model.media, plan.encoding
    if encoding is None:
        cause = ", as the data has no media" if media.is_searched and media.share else ""
        yield f"The rows are text{cause}. To plan for images, video or audio, pass --media-share, such as 0.5 or 1."
        return
    medium, part = encoding.medium, "prompt" if plan.batch.prompt else "row"
    filled = "full of" if media.share == 1 else f"{100 * media.share:g}%"
    largest = min(medium.tokens, encoding.tokens)
    what = {IMAGE: "images of", VIDEO: "video, in pieces of", AUDIO: "audio, in pieces of"}[medium.kind]
    yield (
        f"Each {part} is taken to be {filled} {what} up to {largest:,} tokens. The fullest rank encodes "
        f"{encoding.tokens:,} tokens, for which the {'trained' if encoding.is_trained else 'frozen'} encoder takes "
        f"up to {_amount(encoding.peak)} of the activations."
        + (" If media are less of it, pass --media-share, such as 0.25." if media.share == 1 else "")
    )
    if not media.is_searched and media.share == 1:
        yield "The data was not searched for media. If it is text alone, pass --media-share 0."
    if medium.is_guess:
        yield "That size is a guess from the config. To know it, a plan needs the processor and the vision extra."


def _duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if not 0 < seconds < 1 else f"{1000 * seconds:,.1f} ms"


def _count(weights: int) -> str:
    for unit, letter in ((10**9, "B"), (10**6, "M")):
        if weights >= unit:
            return f"{weights / unit:,.1f}{letter}"
    return f"{weights:,}"
