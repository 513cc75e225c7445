"""Each rank reads from the model's files only what it will hold, and trains as if it had been given all."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

import seqshard
from seqshard.pretrained import import_bitsandbytes
from seqshard.recipe.run import FineTuning
from tests.support.adapters import assert_same_steps, new_adapter, prepare, recipe_of, stock
from tests.support.cases import exhaustive_except
from tests.support.experts import tiny_moe
from tests.support.launchers import EXTRAS, OFFLOAD, launched, launcher, scale_down
from tests.support.methods import steps_of
from tests.support.models import tiny, with_lora
from tests.support.reads import counted_reads
from tests.support.stages import saved_state, staged_trainer, steps_in_one_process
from tests.support.training import assert_same_run
from tests.trainer.sharding.test_hsdp import hsdp

pytestmark = pytest.mark.slow

_load = AutoModelForCausalLM.from_pretrained


def environment_of(name):
    if name == "offloaded":
        return launcher("fsdp2", *OFFLOAD["fsdp2"])
    return hsdp() if name == "hsdp" else {} if name == "stages" else launcher(name)


def held_bytes(*models):
    """Of what came from the files."""
    state = {one: name for model in models for name, one in model.state_dict(keep_vars=True).items()}
    local = (one.to_local() if isinstance(one, DTensor) else one for one, name in state.items() if "lora_" not in name)
    return sum(one.nbytes for one in local)


def load_and_train(mesh, environment, folder, by_stage):
    is_noted = by_stage and mesh.pp_size * mesh.ep_size > 1
    with launched(environment), counted_reads() as reads:
        if by_stage:
            model = seqshard.load_stage(_load, folder / "start", mesh=mesh)
        else:
            model = seqshard.load_lazily(_load, folder / "start")
        trainer = staged_trainer(mesh, model, folder / "out", trainer={"mesh": None} if is_noted else None)
        trainer.train()
        counts = reads.bytes, held_bytes(model)
        trainer.save_model()
    return steps_of(trainer.state.log_history), counts


@pytest.mark.parametrize(
    "case",
    exhaustive_except(
        [
            *((name, ep, False) for name in ("ddp", "fsdp2", "hsdp", "offloaded", "stages") for ep in (1, 2)),
            *((name, ep, True) for name in ("ddp", "stages") for ep in (1, 2)),
            ("fsdp2", 4, False),
        ],
        *(("fsdp2", 2, False), ("hsdp", 1, False), ("ddp", 2, False), ("stages", 2, True)),
    ),
    ids=str,
)
def test_a_scripts_ranks_read_just_what_they_hold(ranks, tmp_path, case):
    name, ep, by_stage = case
    (model := tiny_moe(tie_word_embeddings=True)).save_pretrained(tmp_path / "start", max_shard_size="50KB")
    pool = ranks(2, 1, 2, ep=ep) if name == "stages" else ranks(2, 2, ep=ep)
    results = pool.run(load_and_train, environment_of(name), tmp_path, by_stage)
    saved = saved_state(tmp_path / "out", model)
    assert_same_run([(history, saved) for history, _ in results], model, steps_in_one_process(model, 2 * pool.dp))
    for _, (read, held) in results:
        assert read == held and (held < held_bytes(model) or (name, ep) == ("ddp", 1))


def adapt_and_train(mesh, environment, folder):
    from peft import PeftModel

    with launched(environment), counted_reads() as reads:
        model = PeftModel.from_pretrained(seqshard.load_lazily(_load, folder / "start"), folder, is_trainable=True)
        trainer = staged_trainer(mesh, model, folder / "out")
        trainer.train()
        assert reads.bytes == held_bytes(model) or dist.get_rank() == 0  # which also samples the frozen weights
        trainer.save_model()
    return steps_of(trainer.state.log_history)


@pytest.mark.parametrize("name", exhaustive_except(["ddp", "fsdp2"], "fsdp2"))
def test_a_saved_adapter_on_the_experts_trains_on(ranks, tmp_path, name):
    (base := tiny_moe()).save_pretrained(tmp_path / "start")
    model = with_lora(base, target_modules=["q_proj"], target_parameters=["experts.gate_up_proj"])
    model.save_pretrained(tmp_path)
    histories = ranks(2, 2, ep=2).run(adapt_and_train, launcher(name), tmp_path)
    saved = saved_state(tmp_path / "out", model)
    assert_same_run([(history, saved) for history in histories], model, steps_in_one_process(model, 4))


def run_recipe(mesh, recipe, environment):
    with launched(environment), counted_reads() as reads:
        job = FineTuning(recipe, mesh)
        scale_down(job.trainer)
        job.trainer.train()
        counts = reads.bytes, held_bytes(job.model, *job.trainer.checkpointer.frozen_models)
        job.trainer.save_model()
        job._output.release()
    return steps_of(job.trainer.state.log_history), counts


@pytest.mark.parametrize(
    "case",
    exhaustive_except(
        [(name, ep, kind) for name, ep in (("ddp", 2), ("fsdp2", 1), ("fsdp2", 2)) for kind in ("sft", "dpo", "lora")],
        *(("fsdp2", 2, "dpo"), ("ddp", 2, "lora")),
    ),
    ids=str,
)
def test_a_recipes_ranks_read_just_what_they_hold_of_each_model(ranks, tmp_path, case):
    name, ep, kind = case
    prepare(tmp_path, model_type="qwen3_moe", num_hidden_layers=2, output_router_logits=False, router_aux_loss_coef=0.0)
    method, start = "dpo" if kind == "dpo" else "sft", stock(tmp_path / "model")
    keys = ["lora.rank=4", "lora.target_modules=q_proj"] * (kind == "lora")
    results = ranks(2, ep=ep).run(run_recipe, recipe_of(tmp_path, f"ep={ep}", *keys, method=method), launcher(name))
    whole = held_bytes(start) * (2 if kind == "dpo" else 1)
    for _, (read, held) in results:
        # A checkpoint notes the first values of each frozen weight, which takes a row.
        assert held <= read <= held * (1 if kind == "sft" else 1.2) < whole * 1.2
    start = new_adapter(start, target_modules=["q_proj"]) if keys else start
    assert_same_steps(results[0][0], start, tmp_path / "out", method)


@pytest.mark.parametrize("name", [pytest.param("zero3", marks=EXTRAS)])
def test_under_zero3_one_rank_reads_each_weight_once(ranks, tmp_path, name):
    prepare(tmp_path, model_type="qwen3_moe", num_hidden_layers=2, output_router_logits=False, router_aux_loss_coef=0.0)
    (history, (first, _)), (_, (second, _)) = ranks(2).run(run_recipe, recipe_of(tmp_path), launcher(name))
    assert (first, second) == (held_bytes(stock(tmp_path / "model")), 0)
    assert_same_steps(history, stock(tmp_path / "model"), tmp_path / "out")


def refusal(mesh, environment, folder, fault):
    is_second = dist.get_rank() == 1
    with launched(environment), pytest.raises(ValueError) as error:
        model = seqshard.load_lazily(_load, folder / ("second" if is_second else "first"), use_kernels=False)
        trainer = staged_trainer(mesh, model.to("meta") if is_second and fault == "meta" else model, folder / "out")
        if is_second and fault == "removed":
            (folder / "second/model.safetensors").unlink()
        if is_second and fault == "touched":
            os.utime(folder / "second/model.safetensors", (0, 0))
        trainer.train()
    return str(error.value)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("meta", "Rank 1's model is on the meta device, but at ep=2"),
        ("differing", "Ranks 0 and 1 have different files"),
        ("touched", "second/model.safetensors was changed or removed"),
        ("removed", "Leave the files as they are during a run"),
    ],
)
def test_a_rank_that_cannot_read_its_shard_stops_all(ranks, tmp_path, fault, message):
    (model := tiny_moe()).save_pretrained(tmp_path / "first")
    model.lm_head.weight.data += fault == "differing"
    model.save_pretrained(tmp_path / "second")
    assert all(message in one for one in ranks(2, ep=2).run(refusal, launcher("fsdp2"), tmp_path, fault))


def train_from_first_rank(mesh, environment, folder):
    with launched(environment):
        model = seqshard.load_lazily(_load, folder / "start")
        model.model.norm.weight.data[:] = 2 + dist.get_rank()
        if dist.get_rank() == 0:
            model.lm_head.weight.data.mul_(2)
        trainer = staged_trainer(mesh, model, folder / "out")
        trainer.train()
        trainer.save_model()
    return steps_of(trainer.state.log_history)


def test_of_a_weight_that_a_script_has_changed_the_first_ranks_values_count(ranks, tmp_path):
    (model := tiny()).save_pretrained(tmp_path / "start")
    histories = ranks(2).run(train_from_first_rank, launcher("fsdp2"), tmp_path)
    with torch.no_grad():
        model.model.norm.weight.fill_(2), model.lm_head.weight.mul_(2)
    saved = saved_state(tmp_path / "out", model)
    assert_same_run([(history, saved) for history in histories], model, steps_in_one_process(model, 2))


def train_quantised_stage(mesh, folder):
    from peft import LoraConfig, get_peft_model
    from transformers import BitsAndBytesConfig

    import_bitsandbytes()
    model = seqshard.load_stage(_load, folder, mesh=mesh, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    layers = [not layer.mlp.up_proj.weight.is_meta for layer in model.model.layers]
    staged_trainer(mesh, get_peft_model(model, LoraConfig(target_modules=["q_proj"])), folder / "out").train()
    return layers


@pytest.mark.extras
def test_a_stage_may_still_be_quantised_as_it_loads(ranks, tmp_path):
    tiny().save_pretrained(tmp_path)
    assert ranks(pp=2).run(train_quantised_stage, tmp_path) == [[True, False], [False, True]]
