"""A written recipe trains with no accelerate config, and its ranks hold and send what was planned."""

import json
from operator import attrgetter
from pathlib import Path
from random import Random
from string import ascii_letters

import pytest
import torch

from seqshard.plan.choices import KEYS, Choice, Cluster, Question
from seqshard.plan.search import Planner
from seqshard.recipe.schema import load_recipe
from tests.plan.real_runs import held_and_sent
from tests.support.launchers import EXTRAS
from tests.support.recipes import save_tiny

LENGTH = 256
SIZES = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 4}
CHECKPOINTED = "model.activation_checkpointing=true"
OFFLOADED = "train.offload_optimizer=true"
QLORA = "--lora-rank 8 model.quantization=nf4"
EIGHT_BITS = "train.arguments.optim=adamw_8bit"
EXHAUSTIVE = pytest.mark.exhaustive


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", f"--sp 2 --sharding ddp {CHECKPOINTED} model.keep_attention=false"),
        pytest.param("llama", "--sp 2 --sharding fsdp2", marks=EXHAUSTIVE),
        ("llama", "--sp 2 --sharding fsdp2 train.optimizer=muon"),
        pytest.param("llama", f"--sp 2 --sharding ddp {OFFLOADED} model.dtype=float32", marks=EXHAUSTIVE),
        pytest.param("llama", f"--sp 2 --sharding fsdp2 {OFFLOADED}", marks=EXHAUSTIVE),
        ("llama", "--gpus 4 --gpus-per-node 2 --sp 2 --sharding hsdp train.accumulation_steps=2"),
        pytest.param("llama", f"--sp 2 --sharding fsdp2 {QLORA}", marks=EXTRAS),
        *(
            pytest.param("llama", f"--sp 2 {options}", marks=[EXHAUSTIVE, *EXTRAS])
            for options in (
                f"--sharding ddp {QLORA}",
                f"--sharding ddp {QLORA} lora.arguments.use_dora=true",
                f"--sharding zero2 {QLORA}",
                "--sharding fsdp2 --lora-rank 8 model.quantization=int8",
                "--sharding ddp --lora-rank 8 model.special_tokens=<new>",
                f"--sharding ddp {EIGHT_BITS}",
                f"--sharding fsdp2 {EIGHT_BITS}",
                "--sharding ddp train.optimizer=muon model.dtype=float32",
                "--sharding hsdp --gpus 4 shard_size=2 train.optimizer=muon",
                "--sharding ddp train.arguments.optim=adafactor model.dtype=float32",
                "--sharding fsdp2 train.arguments.optim=adafactor",
                "--sharding ddp train.optimizer=sgd train.arguments.optim_args=momentum=0.9 model.freeze=*.mlp",
            )
        ),
        pytest.param("llama", f"--gpus 1 --sharding fsdp2 {OFFLOADED}", marks=EXHAUSTIVE),
        pytest.param("llama", "--pp 2", marks=EXHAUSTIVE),
        pytest.param("llama", "--sp 1 --pp 1 --sharding ddp model.dtype=float32", marks=EXHAUSTIVE),
        pytest.param("llama", f"--sp 2 --sharding ddp --lora-rank 32 {CHECKPOINTED}", marks=EXHAUSTIVE),
        pytest.param("mixtral", "--sp 2 --ep 1 --sharding fsdp2 train.accumulation_steps=2", marks=EXHAUSTIVE),
        ("mixtral", "--gpus 4 --sp 2 --ep 2 --sharding fsdp2"),
        *(
            pytest.param("mixtral", f"--gpus 4 {options}", marks=EXHAUSTIVE)
            for options in (
                "--sp 2 --ep 2 --pp 1 --sharding ddp",
                "--gpus 2 --sp 1 --ep 2 --sharding ddp train.optimizer=muon",
                f"--sp 1 --ep 2 --pp 1 --sharding ddp {OFFLOADED}",
                "--sp 1 --ep 2 --sharding fsdp2 train.optimizer=muon",
                "--sp 2 --ep 2 --sharding hsdp --gpus-per-node 2 train.accumulation_steps=2",
                "--sp 2 --ep 2 --pp 2 train.accumulation_steps=1 model.dtype=float32",
                "--sp 2 --ep 2 --sharding fsdp2 --lora-rank 8 lora.arguments.target_parameters=[experts.down_proj]",
            )
        ),
        pytest.param("llama", "--sp 2 --sharding zero1", marks=[EXHAUSTIVE, *EXTRAS]),
        pytest.param("llama", "--sp 2 --sharding zero2 train.accumulation_steps=2", marks=[EXHAUSTIVE, *EXTRAS]),
        # The first forward probes the head, so ZeRO-3 has learned the order of the modules only by the fourth step.
        pytest.param("llama", "--sp 2 --sharding zero3 train.max_steps=4", marks=[EXHAUSTIVE, *EXTRAS]),
    ],
)
def test_ranks_hold_and_send_what_was_planned(ranks, plan, tmp_path, model_type, options):
    save_tiny(tmp_path, model_type, **SIZES)
    # With its end, all rows are full. They must not begin alike, or a step would compute them once.
    text = "".join(Random(0).choices(ascii_letters, k=32 * LENGTH - 1))
    Path("text.jsonl").write_text(json.dumps({"text": text}))
    places = f"'data.train={tmp_path}/text.jsonl' 'output_dir={tmp_path}/out' data.overlong=split train.max_steps=2"
    result = plan(f"'{tmp_path}/model' --length {LENGTH} --gpus 2 --json --write new.yaml {places} {options}")
    assert result.exit_code == 0, result.stderr
    recipe, gpus = load_recipe(Path("new.yaml")), json.loads(result.stdout)["cluster"]["gpus"]
    choice = Choice(gpus // (recipe.sp * recipe.pp), **{name: attrgetter(key)(recipe) for name, key in KEYS.items()})
    pool, sharding = ranks(dp=choice.dp, sp=choice.sp, pp=choice.pp, ep=choice.ep), choice.sharding
    results = pool.run(held_and_sent, recipe)

    planner = Planner(Question(recipe, Cluster.of(gpus, "80GB")), torch.cuda.is_available())
    planned = planner.plan(LENGTH, choice)
    # DeepSpeed has used up the gradients before a callback can see them.
    parts = ["weights", "optimizer"] if sharding.startswith("zero") else ["weights", "gradients", "optimizer"]
    if choice.offload_optimizer:
        moved = parts if sharding == "fsdp2" else ["optimizer"]
        parts = [part for part in parts if part not in moved]
        on_host = sum(held[part] for held, _ in results for part in moved)
        # Pinned memory is rounded up, and one gradient at a time joins the master weights.
        assert on_host <= planned.memory.host_state <= 1.25 * on_host
        assert not any(getattr(planned.memory, part) for part in moved)
    for part in parts:
        assert getattr(planned.memory, part) == pytest.approx(max(held[part] for held, _ in results), rel=0.02)
    for axis in ("sp", "dp", "pp"):
        sent = getattr(planned.traffic, axis)
        senders = [results[planner.runs.trace(LENGTH, choice).sp_rank]] if axis == "sp" else results
        # The ranks also exchange a few counts and sums.
        assert sum(sent) == pytest.approx(max(sent.get(axis, 0) for _, sent in senders), rel=0.03, abs=1000), axis
    assert any((tmp_path / "out").glob("*.safetensors"))
