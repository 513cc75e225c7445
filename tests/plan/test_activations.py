"""The plan's peak of a step, from a config, against the tensors that real ranks make."""

from dataclasses import replace

import pytest
import torch

import seqshard
from seqshard.parallel import devices
from seqshard.plan.choices import Choice, Groups
from seqshard.plan.dry_run import DryRuns, set_checkpointing
from seqshard.plan.memory import step_memory
from seqshard.plan.meta_model import MetaModel
from seqshard.recipe.adapter import freeze_and_adapt
from seqshard.recipe.quantization import load_packed
from seqshard.recipe.schema import make_recipe
from tests.support.cases import exhaustive_except
from tests.support.memory_options import LiveActivations
from tests.support.models import auto_class, tiny_config

LINEAR, FULL = "linear_attention", "full_attention"
# More layers than kinds, so that the plan has to repeat some.
MODELS = {
    "dense": ("llama", {"num_hidden_layers": 4}),
    "moe": ("qwen3_moe", {"num_hidden_layers": 5, "use_sliding_window": False}),
    "hybrid": ("qwen3_5_text", {"num_hidden_layers": 5, "layer_types": [LINEAR, LINEAR, FULL, LINEAR, FULL]}),
}
ON_TREES = MODELS | {"sparse": ("deepseek_v4", {}), "soft cap": ("gemma2", {}), "sinks": ("gpt_oss", {})}
ONE_ROW = Groups(1)
CHECKPOINTED = Choice(checkpointing=True)
MEMORY_OPTIONS = {
    "plain": Choice(),
    "checkpointed": CHECKPOINTED,
    "kept": replace(CHECKPOINTED, keep_attention=True),
    "tiled": replace(CHECKPOINTED, tile_tokens=96),
    "offloaded": replace(CHECKPOINTED, offload=True),
    "all": replace(CHECKPOINTED, tile_tokens=96, offload=0.5, keep_attention=True),
}


def live_peak(mesh, config, recipe, length, choice, groups):
    dtype, autocasts = getattr(torch, recipe.model.dtype), recipe.train.mixed_precision == "bf16"
    model = auto_class(config.model_type).from_config(config, dtype=dtype)
    if recipe.model.quantization:
        options = {"device": mesh.device, "compute_dtype": torch.bfloat16 if autocasts else dtype, "on_host": True}
        model = load_packed(lambda: model, model, recipe, **options)
    wrapped = freeze_and_adapt(model.train(), recipe)
    memory_options = {"tile_tokens": choice.tile_tokens, "keep_attention": choice.keep_attention}
    seqshard.parallelize(wrapped.to(mesh.device), mesh, offload_activations=choice.offload, **memory_options)
    set_checkpointing(model, choice.checkpointing)
    ids = torch.arange(length, device=mesh.device) + torch.arange(groups.size, device=mesh.device)[:, None]
    ids %= config.vocab_size
    ids[:, : length - (groups.response or length)] = 7

    def step(ids):
        with torch.autocast(mesh.device.type, torch.bfloat16, enabled=autocasts):
            loss = wrapped(input_ids=ids, labels=ids).loss
        loss.backward()

    step(ids[:, :8])  # the gradients are counted apart
    devices._slots.clear()  # or the head's chunk would count only if no earlier test had a larger one
    with LiveActivations(smallest=0) as live:
        step(ids)
    return live.peak


def assert_planned(ranks, folder, config, length, choice, *keys, groups=ONE_ROW):
    config.save_pretrained(folder)
    settings = {"output_dir": "-", "model": {"name": str(folder)}, "data": {"train": "-"}}
    recipe = make_recipe(settings, ["train.mixed_precision=none", *keys], "test")

    planned = step_memory(DryRuns(MetaModel(recipe), torch.cuda.is_available(), groups), length, choice).peak
    measured = max(ranks(sp=choice.sp).run(live_peak, config, recipe, length, choice, groups))

    assert planned == pytest.approx(measured, rel=0.1)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("memory_options", MEMORY_OPTIONS)
@pytest.mark.parametrize("sp", [1, 2])
@pytest.mark.parametrize("length", [512, 1024, 1536])
@pytest.mark.parametrize("model", MODELS)
def test_the_planned_peak_is_within_a_tenth_of_the_real_one(ranks, tmp_path, model, length, sp, memory_options):
    model_type, sizes = MODELS[model]
    assert_planned(
        ranks, tmp_path, tiny_config(model_type, **sizes), length, replace(MEMORY_OPTIONS[memory_options], sp=sp)
    )


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("memory_options", exhaustive_except(MEMORY_OPTIONS, "checkpointed", "all"))
@pytest.mark.parametrize("sp", [1, 2])
@pytest.mark.parametrize("model", exhaustive_except(ON_TREES, "dense", "hybrid"))
def test_so_is_that_of_a_group_that_shares_its_prompt(ranks, tmp_path, model, sp, memory_options):
    (model_type, sizes), choice = ON_TREES[model], replace(MEMORY_OPTIONS[memory_options], sp=sp)
    if model == "sparse":
        choice = replace(choice, keep_attention=False)
    assert_planned(ranks, tmp_path, tiny_config(model_type, **sizes), 768, choice, groups=Groups(1, 6, response=100))


WIDE = {"hidden_size": 192, "intermediate_size": 512, "head_dim": 32, "num_hidden_layers": 6}
EXHAUSTIVE = pytest.mark.exhaustive


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "sizes", "sp", "keys"),
    [
        pytest.param("llama", {"vocab_size": 9000, "tie_word_embeddings": True}, 1, [], id="the head is the peak"),
        pytest.param("llama", {"num_attention_heads": 3, "num_key_value_heads": 1}, 2, [], id="uneven heads"),
        pytest.param("gemma2", {}, 2, [], id="no fused kernel"),
        pytest.param("gpt_oss", {}, 1, [], id="sinks", marks=EXHAUSTIVE),
        pytest.param("llama", {"attention_dropout": 0.1}, 1, [], id="dropout", marks=EXHAUSTIVE),
        pytest.param("llama", WIDE, 1, ["train.mixed_precision=bf16"], id="autocast", marks=EXHAUSTIVE),
        pytest.param("llama", WIDE, 2, ["model.dtype=bfloat16"], id="bf16", marks=EXHAUSTIVE),
        pytest.param("llama", WIDE, 2, ["lora.rank=8"], id="lora", marks=[EXHAUSTIVE, pytest.mark.extras]),
        pytest.param("llama", {"num_attention_heads": 2, "num_key_value_heads": 1}, 4, [], id="few", marks=EXHAUSTIVE),
        pytest.param("deepseek_v3", {}, 2, [], id="deepseek_v3", marks=EXHAUSTIVE),
        pytest.param("deepseek_v4", {}, 2, [], id="deepseek_v4", marks=EXHAUSTIVE),
        pytest.param("qwen3_next", {}, 3, [], id="qwen3_next", marks=EXHAUSTIVE),
    ],
)
def test_other_shapes_and_precisions_are_planned_as_well(ranks, tmp_path, model_type, sizes, sp, keys):
    assert_planned(ranks, tmp_path, tiny_config(model_type, **sizes), 1024, replace(CHECKPOINTED, sp=sp), *keys)


QLORA = ["lora.rank=8", "model.quantization=nf4", "model.dtype=bfloat16", "train.mixed_precision=bf16"]
ADAPTED = {
    "nf4": QLORA,
    "nf4 in fp32": QLORA[:2],
    "int8": [*QLORA, "model.quantization=int8"],
    "dora": ["lora.rank=8", "lora.arguments.use_dora=true"],
    "nf4 and dora": [*QLORA, "lora.arguments.use_dora=true"],
    "frozen ends": ["model.freeze=[embed_tokens, layers.0, layers.1, layers.4, layers.5]"],
}


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.parametrize("memory_options", exhaustive_except(["plain", "checkpointed", "tiled"], "plain"))
@pytest.mark.parametrize("case", exhaustive_except(ADAPTED, "nf4 in fp32", "frozen ends"))
def test_so_are_quantised_and_frozen_weights_and_dora(ranks, tmp_path, case, memory_options):
    assert_planned(ranks, tmp_path, tiny_config("llama", **WIDE), 512, MEMORY_OPTIONS[memory_options], *ADAPTED[case])
