"""A written recipe means what was planned, and the printed command starts it on the planned ranks."""

import json
import shlex
from operator import attrgetter
from pathlib import Path
from random import Random

import pytest
from torch.distributed.run import parse_args
from transformers import TrainingArguments

from seqshard.plan.choices import KEYS, Cluster
from seqshard.plan.writing import how_to_launch
from seqshard.recipe.architecture import read_architecture
from seqshard.recipe.schema import load_recipe, recipe_keys
from seqshard.recipe.training_args import check_arguments
from tests.support.cases import exhaustive_except
from tests.support.recipes import save_tiny

BASE = "output_dir: out\nmodel: {name: model}\ndata: {train: a.jsonl, max_length: 64}\n"
# A case takes one entry of each list. Many values are texts that YAML would read as something else.
KEY_GROUPS = [
    ["", "method=dpo", "method=reward", "method=grpo rl.reward_functions=a:b rl.max_new_tokens=8 rl.num_samples=2"],
    ["", "model.dtype=bfloat16", "train.mixed_precision=none", "train.mixed_precision=fp16"],
    ["", "output_dir=007", "output_dir=no", "output_dir=~", "'output_dir=größe: #1'", "output_dir=2026-01-31"],
    ["", "data.train=[a,b]", "'data.train=[{path: 1e3, weight: 1e-3, columns: {on: text}}, {path: b, weight: 2}]'"],
    ["", "train.optimizer=muon", "train.arguments.optim=adafactor", "train.arguments.optim=adamw_8bit"],
    [
        "",
        "train.arguments.run_name=010 train.learning_rate=1e-7 train.save_steps=0",
        "train.arguments.lr_scheduler_type=cosine_with_min_lr train.arguments.lr_scheduler_kwargs.min_lr=1e-9",
        "data.eval_fraction=0.1 train.eval_steps=2 train.early_stopping=1",
    ],
    [
        "",
        "lora.rank=4 model.quantization=nf4",
        "lora.rank=4 model.quantization=int8 lora.arguments.use_dora=true",
        "lora.rank=4 lora.arguments.rank_pattern.q_proj=2 lora.arguments.use_rslora=on",
        "model.freeze=*.mlp",
        "'model.special_tokens=[<a b>, null]'",
    ],
    ["", "model.config.rms_norm_eps=1e-7", "model.liger_layers=true", "train.accumulation_steps=3"],
]
OWN_CHOICES = ["", "sp: 2", "pp: 2\nlayer_ranges: 0:1,1:2", "sharding: zero2", "sharding: hsdp\nshard_size: 4"]
GIVEN_CHOICES = ["", "--sp 2", "--sharding fsdp2", "sharding=hsdp", "--pp 1", "train.offload_optimizer=true"]


def found(result):
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["found"]


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.parametrize("seed", exhaustive_except(range(80), *range(4)))
def test_a_written_recipe_passes_the_checks_of_train_and_means_the_plan(plan, tmp_path, seed):
    random = Random(seed)
    keys, given, own = " ".join(map(random.choice, KEY_GROUPS)), *map(random.choice, (GIVEN_CHOICES, OWN_CHOICES))
    gpus, speed = random.choice([2, 4, 8]), random.choice(["1MB/s", "25"])
    cluster = f"--gpus {gpus} --gpus-per-node {random.choice([2, 8])} --network-speed {speed} --json"
    if "use_dora" in keys and ("fsdp2" in given or "hsdp" in given):
        given = "--sharding ddp"
    if "grpo" in keys and own.startswith("pp"):
        own = ""
    save_tiny(tmp_path, "llama", max_position_embeddings=128)
    Path("own.yaml").write_text(BASE + own)

    planned = found(plan(f"own.yaml {keys} {given} {cluster} --length {random.choice([48, 256])} --write new.yaml"))
    written, source = load_recipe(Path("new.yaml")), load_recipe(Path("own.yaml"), shlex.split(keys))
    written.check_world_size(gpus)
    check_arguments(written, gpus)
    read_architecture(written)

    assert {key: attrgetter(key)(written) for key in KEYS.values()} == planned["keys"]
    assert found(plan(f"new.yaml --as-written {cluster}")) == planned
    assert written.train.mixed_precision == source.train.mixed_precision.replace("auto", "bf16")
    chosen = {*KEYS.values(), "layer_ranges", "data.max_length", "model.rope_scaling", "train.mixed_precision"}
    for key in set(recipe_keys()) - chosen:
        assert attrgetter(key)(written) == attrgetter(key)(source), key
    assert written.train.minutes_between_saves == source.train.minutes_between_saves


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "arguments", "expected"),
    [
        ("sharding: zero3", "", {"sharding": "ddp"}),
        ("sharding: zero3", "--as-written", {"sharding": "zero3"}),
        ("sharding: zero3", "--as-written --sharding ZeRO1", {"sharding": "zero1"}),
        ("sharding: zero3", "--pp 2", {"sharding": "ddp", "pp": 2}),
        ("sharding: hsdp", "--as-written", {"sharding": "hsdp", "shard_size": 2}),
        ("sharding: hsdp", "shard_size=4", {"sharding": "hsdp", "shard_size": 4}),
        ("sharding: hsdp\nshard_size: 2", "sharding=fsdp2", {"sharding": "fsdp2", "shard_size": None}),
        ("pp: 2\nlayer_ranges: 0:1,1:2", "sharding=fsdp2", {"sharding": "fsdp2", "pp": 1}),
    ],
)
def test_a_recipes_sharding_is_kept_as_its_other_choices_are(plan, tmp_path, own, arguments, expected):
    save_tiny(tmp_path, "llama")
    Path("own.yaml").write_text(BASE + own)
    options = "--gpus 4 --gpus-per-node 2 --sp 1 --reserve 0 --gpu-memory 0.5"  # which has no room for ZeRO's buckets
    options = options if expected["sharding"] == "ddp" else options.removesuffix(" --gpu-memory 0.5")
    keys = found(plan(f"own.yaml {arguments} {options} lora.rank=1 --json"))["keys"]

    assert {key: keys[key] for key in expected} == expected


@pytest.mark.slow
def test_arguments_for_checkpointing_keep_it_on(plan, tmp_path):
    save_tiny(tmp_path, "llama")
    Path("own.yaml").write_text(BASE.replace("name: model", "name: model, activation_checkpointing: true"))
    name = next(name for name in dir(TrainingArguments) if name.endswith("_checkpointing_kwargs"))
    keys = found(plan(f"own.yaml train.arguments.{name}.use_reentrant=true --gpus 1 --json"))["keys"]

    assert keys["model.activation_checkpointing"] and not keys["model.keep_attention"]


def test_torchrun_reads_the_command_for_several_nodes():
    command = how_to_launch(Path("-my plan.yaml"), Cluster.of(12, "80GB", 4)).splitlines()[-1]
    program, *arguments = shlex.split(command.replace("$NODE_RANK", "2").replace("$MAIN_HOST", "first"))
    read = parse_args(arguments)

    assert (program, read.nnodes, read.nproc_per_node, read.node_rank) == ("torchrun", "3", "4", 2)
    assert read.master_addr == "first" and read.module
    assert [read.training_script, *read.training_script_args] == ["seqshard", "train", "./-my plan.yaml"]
