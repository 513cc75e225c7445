"""What a rank holds of one long prompt's KV cache, and how often a rollout gathers FSDP2's weights."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import seqshard
from benchmarks.harness import llama, ranks
from benchmarks.harness.counters import MIB, Mark, SentBytes, stages_of
from benchmarks.harness.report import Report, Rows
from seqshard.rollout import generate

# In bf16, a logit is itself rounded by more.
LIMIT = 0.1 if ranks.ON_GPU else 1e-4


def held_and_peak(model: Any, sample: Any) -> tuple[int, int]:
    """Of the rank that has most: at the end of a decoding step, and at any time."""

    def work(mark: Mark) -> None:
        with model.lm_head.register_forward_pre_hook(seqshard.token_wise(lambda *_: mark())):
            sample()

    stages = stages_of(work)
    held, peak = max(stage.end for stage in stages), max(stage.peak for stage in stages)
    return max(ranks.gather(held)), max(ranks.gather(peak))


def sent_bytes(sample: Any) -> float:
    with SentBytes() as sent:
        sample()
    return max(ranks.gather(sent.bytes))


def run(settings: SimpleNamespace, report: Report) -> None:
    model = seqshard.parallelize(llama.make_model(settings), seqshard.init_mesh(sp=ranks.SIZE))
    prompt = llama.make_batch(settings.vocabulary, settings.prompt_tokens)["input_ids"][0].tolist()
    options = {"max_new_tokens": settings.new_tokens, "num_samples": settings.samples, "stop_tokens": ()}
    sample = partial(generate, model, [prompt], **options)
    first = [sample(shard_cache=shards, max_new_tokens=1, temperature=0)[0][0].log_probs[0] for shards in (True, False)]
    if not abs(first[0] - first[1]) <= LIMIT:
        report.fail(f"A sharded cache gives a log-prob of {first[0]}, and a full one {first[1]}.")

    tokens = settings.prompt_tokens + settings.samples * settings.new_tokens
    cache = 2 * settings.layers * settings.kv_heads * settings.head_size * ranks.DTYPE.itemsize * tokens
    rows: Rows = {}
    for shards in (True, False):
        held, peak = held_and_peak(model, partial(sample, shard_cache=shards))
        rows[f"shard_cache={shards}"] = {"share of the cache": held / cache, "MiB": held / MIB, "peak MiB": peak / MIB}
    report.table("A rank's KV cache", rows)
    report.target("a rank's share of the cache", rows["shard_cache=True"]["share of the cache"], "at most", 0.55)
    if ranks.SIZE == 1:
        return

    one_gather = sum(weight.nbytes for weight in model.parameters()) * (1 - 1 / ranks.SIZE)
    seqshard.parallelize(model, seqshard.init_mesh())
    everyone = init_device_mesh(ranks.DEVICE.type, (ranks.SIZE,))
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=everyone)
    rows = {}
    for gathers in (None, False):
        sent = sent_bytes(partial(generate, model, [prompt[:32]], gather_weights=gathers, **options))
        rows[f"gather_weights={gathers}"] = {"copies of the weights": sent / one_gather, "MiB sent": sent / MIB}
    report.table("FSDP2", rows)
    report.target(
        "the weights' gathers in a rollout", rows["gather_weights=None"]["copies of the weights"], "at most", 1.01
    )
