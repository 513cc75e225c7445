"""A rise in a step's host syncs or in a layer's kernel launches or all-to-alls fails.

Each test prints what it counted, which `-rP` also shows when it passes. If a rise is meant, or a count has fallen,
write the new number here.
"""

from collections import Counter
from contextlib import ExitStack

import pytest
import torch
import transformers
from packaging.version import Version
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import seqshard
from seqshard.mixers.attention.exchange import attend_across_shards
from seqshard.mixers.attention.options import Scoring
from seqshard.patches.experts import own_gradient_reduction
from seqshard.rollout import Counters, generate
from tests.cuda.common import MESHES, SHIPPED, small_recipe
from tests.parallel.common import layout_of
from tests.support.batches import collate, make_documents, to_device
from tests.support.cases import exhaustive_except
from tests.support.launchers import launcher
from tests.support.models import SLIDING, SPARSE, tiny
from tests.support.recipes import fine_tune, save_tiny
from tests.support.simulated_cuda import counted

# In a step of two micro-batches that also logs.
STEP_SYNCS = {
    ("qwen3-1.7b", "ddp"): 22,
    ("qwen3-1.7b", "fsdp2"): 22,
    ("qwen3-1.7b", "pp"): 39,
    ("qwen3-30b-a3b", "ddp"): 27,
    ("qwen2.5-vl-7b-sp2", "ddp"): 26,
    ("smollm2-135m-dpo", "ddp"): 33,
    ("smollm2-135m-grpo", "ddp"): 148,
}
# Forward and backward, in bf16 at sp=2.
LAYER_LAUNCHES = {
    "llama": 143,
    "qwen3": 191,
    "qwen3_moe": 239,
    "gpt_oss": 280,
    "qwen3_5_text": 362,
    "deepseek_v4": 889,
}
if Version(transformers.__version__) < Version("5.27"):  # the stock experts' own launches, as counted on 5.17
    LAYER_LAUNCHES |= {"qwen3_moe": 254, "gpt_oss": 295, "deepseek_v4": 917}
# Of a rollout's decoding step, in bf16.
DECODING_LAUNCHES = {"llama": 163, "gemma2": 221, "qwen3_5_text": 314}
# Of attention alone, on 8 heads: the documents, KV heads, window and exchange, and then launches and all-to-alls.
PLANS = {
    "local": (([30, 20, 20, 30], 2, None, "auto"), 3, 0),
    "halo": (([400], 2, 16, "auto"), 39, 4),
    "zigzag": (([400], 1, None, "auto"), 34, 4),
    "one document pooled": (([150, 30, 30, 30, 30], 8, None, "split by heads"), 79, 16),
    "ulysses": (([400], 8, None, "all_to_all"), 18, 8),
}


def assert_within(counters, budget):
    """Of the rank with the most."""
    counter = max(counters, key=Counter.total)
    total = counter.total()
    print(f"Counted {total}:", *(f"{count:5} {name}" for name, count in counter.most_common()), sep="\n")
    assert 0 < total <= budget


class ThirdStep(transformers.TrainerCallback):
    """Counts from the end of one step to the end of the next. The first two also set things up, as DDP's buckets."""

    def __init__(self):
        self._counting = ExitStack()

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2:
            self.counts = self._counting.enter_context(counted())
        else:
            self._counting.close()


def syncs_of_a_step(mesh, recipe, environment):
    step = ThirdStep()
    assert fine_tune(mesh, [recipe], environment, lambda trainer: trainer.add_callback(step)) is None
    return step.counts.syncs


@pytest.mark.slow
@pytest.mark.parametrize(("name", "way"), STEP_SYNCS)
def test_a_step_keeps_to_its_host_syncs(cuda_ranks, tmp_path, name, way):
    save_tiny(tmp_path, SHIPPED[name])
    recipe = small_recipe(tmp_path, name, way, "train.max_steps=3", "model.loss_backend=torch", "ep=1")
    syncs = cuda_ranks(**MESHES[way]).run(syncs_of_a_step, recipe, None if way == "pp" else launcher(way))
    assert_within(syncs, STEP_SYNCS[name, way])


def launches_of_a_step(mesh, model, batch):
    model = seqshard.parallelize(model.to(mesh.device, torch.bfloat16), mesh, loss_backend="torch")
    for _ in range(2):  # the first forward checks the head
        model.zero_grad()
        with counted() as counts:
            model(**to_device(batch, mesh.device)).loss.backward()
    return counts.launches


def with_layers(model_type, count):
    """The last is of the kind whose launches are counted."""
    kinds = {
        "gpt_oss": {"layer_types": [SLIDING] * count},
        "qwen3": {"layer_types": ["full_attention"] * count},
        "qwen3_moe": {"mlp_only_layers": []},
        "qwen3_5_text": {"layer_types": ["full_attention"] + ["linear_attention"] * (count - 1)},
        "deepseek_v4": {"layer_types": [SPARSE] * count, "mlp_layer_types": ["moe"] * count},
    }
    return tiny(model_type, num_hidden_layers=count, **kinds.get(model_type, {}))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", exhaustive_except(LAYER_LAUNCHES, *LAYER_LAUNCHES.keys() - {"deepseek_v4"}))
def test_a_layer_keeps_to_its_kernel_launches(cuda_ranks, model_type):
    batch = collate(make_documents([5, 150, 3]))[0]
    steps = [cuda_ranks(sp=2).run(launches_of_a_step, with_layers(model_type, count), batch) for count in (2, 3)]
    assert_within([more - fewer for fewer, more in zip(*steps, strict=True)], LAYER_LAUNCHES[model_type])


def syncs_with_experts(mesh, model, batch, **options):
    model = seqshard.parallelize(model.to(mesh.device, torch.bfloat16), mesh, loss_backend="torch", **options)
    for _ in range(2):
        with counted() as counts, own_gradient_reduction(model):
            model(**to_device(batch, mesh.device)).loss.backward()
    return counts.syncs


@pytest.mark.slow
def test_tiles_of_split_experts_add_one_host_sync_however_many_they_are(cuda_ranks):
    batch, model = collate(make_documents([5, 150, 3]))[0], with_layers("qwen3_moe", 1)
    unsplit, split = (cuda_ranks(sp=2, ep=ep).run(syncs_with_experts, model, batch, tile_tokens=16) for ep in (1, 2))
    assert_within([ours - plain for plain, ours in zip(unsplit, split, strict=True)], 2)


def counts_of_rollouts(mesh, model, is_sharded, **options):
    """Of 3 and of 7 tokens for each sample, which take turns in too few slots."""
    model, counts = seqshard.parallelize(model.to(mesh.device, torch.bfloat16), mesh), []
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cuda", (mesh.world_size,)))
    options |= {"num_samples": 3, "max_batch_size": 2, "stop_tokens": (), "top_p": 0.9, "suppress_tokens": [1]}
    for tokens in (1, 3, 7):  # the first sets FSDP2 up
        with counted() as own:
            generate(model, [[3, 4, 5], [6, 7]], max_new_tokens=tokens, counters=(counters := Counters()), **options)
        counts.append((own, counters.decode_steps))
    (fewer, fewer_steps), (more, more_steps) = counts[1:]
    return more.syncs - fewer.syncs, more.launches - fewer.launches, more_steps - fewer_steps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "sp", "is_sharded"),
    [("llama", 1, False), ("llama", 2, True), ("gemma2", 2, False), ("qwen3_5_text", 2, False)],
)
def test_a_decoding_step_has_one_host_sync_and_keeps_to_its_launches(cuda_ranks, model_type, sp, is_sharded):
    by_rank = cuda_ranks(sp=sp).run(counts_of_rollouts, tiny(model_type), is_sharded, gather_weights=False)
    syncs, launches, (steps, *_) = zip(*by_rank, strict=True)
    assert_within(syncs, steps)
    assert_within(launches, steps * DECODING_LAUNCHES[model_type])


def counts_of_attention(mesh, lengths, kv_heads, window, exchange):
    """With the plan, which a forward's first layer makes."""
    layout = layout_of(lengths, mesh, "none" if exchange == "all_to_all" else "zigzag")
    states = [
        torch.zeros(layout.local_count, heads, 8, device=mesh.device, dtype=torch.bfloat16, requires_grad=True)
        for heads in (8, kv_heads, kv_heads)
    ]
    with counted() as counts:
        output = attend_across_shards(*states, layout, Scoring(1.0, window, exchange=exchange))
        torch.autograd.grad(output, states, output)
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("plan", PLANS)
def test_each_plan_of_the_exchange_keeps_to_its_launches_and_all_to_alls_and_has_no_host_sync(cuda_ranks, plan):
    case, launches, all_to_alls = PLANS[plan]
    by_rank = cuda_ranks(sp=2).run(counts_of_attention, *case)
    assert [(counts.collectives.total(), counts.syncs) for counts in by_rank] == [(all_to_alls, {})] * 2
    assert_within([counts.launches for counts in by_rank], launches)
