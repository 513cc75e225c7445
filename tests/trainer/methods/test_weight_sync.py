"""Trainers and a recipe with a `VLLMEngine`, on real ranks, against the loopback server in the test's process."""

import copy
import json
from unittest.mock import patch

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

import seqshard
from seqshard.errors import RecipeError
from seqshard.rollout import VLLMEngine, vllm_nccl
from seqshard.trainer.methods.weight_sync import push_weights
from tests.support.cases import exhaustive_except
from tests.support.chats import byte_tokenizer
from tests.support.commands import ROOT
from tests.support.launchers import assert_sharded, launched, launcher
from tests.support.methods import QUESTIONS, policy, prompts, steps_of
from tests.support.models import with_lora
from tests.support.multimodal import multimodal_model
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.support.training import make_trainer
from tests.support.vllm_server import FakeNccl, serving

pytestmark = pytest.mark.slow
RARE = pytest.mark.exhaustive
EXTRAS = [RARE, pytest.mark.extras]
FLAGS = {"nccl": True, "max_lora_rank": 8, "mixed_moe_lora": True}
MISMATCH = "sampler_mismatch"
IDS = torch.tensor([[5, 9, 77, 130, 12, 40, 41, 250]])
LINEAR = {"target_modules": ["q_proj", "v_proj", "o_proj"]}
EXPERTS = {**LINEAR, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
# The checkpoint has no language_model, and a saved config has its patterns sorted.
PATTERNS = {
    "alpha_pattern": {"language_model.layers.0.self_attn.q_proj": 40, "v_proj": 3, "1.self_attn.v_proj": 30},
    "rank_pattern": {"o_proj": 2},
}
OTHER_CONFIG = {"rms_norm_eps": 10.0}
TIED = {"tie_word_embeddings": True}


def mean_id(completion_ids):
    return [sum(ids) / len(ids) / 100 for ids in completion_ids]


def train(mesh, environment, model, folder, engine, kind="GRPOTrainer", options=None, resume=None, **arguments):
    """Gives the logs or the error's message. Evaluating at the end sends the last weights."""
    with launched(environment), patch.object(vllm_nccl, "load_nccl", FakeNccl):
        options = {"num_samples": 2, "max_new_tokens": 3, "temperature": 0.8, **(options or {})}
        options |= {"rewards": [mean_id], "engine": engine, "processing_class": byte_tokenizer()}
        options |= {"train_dataset": prompts(chat=False), "data_collator": None}
        arguments = {"max_steps": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, **arguments}
        trainer = make_trainer(mesh, model, folder, options, getattr(seqshard, kind), **arguments)
        try:
            trainer.train(resume)
            trainer.evaluate(prompts(chat=False)[:1])
        except seqshard.EngineError as error:
            return str(error)
        finally:
            engine.close()
        trainer.save_model()
        if environment:
            assert_sharded(trainer)
    return trainer.state.log_history


@torch.no_grad()
def log_probs(model):
    return model.eval()(IDS).logits.log_softmax(2)


def case(way, model_type, lora=None, sharding=None, mesh=(2, 1), kind="GRPOTrainer", marks=RARE, **config):
    name = "-".join(map(str, [way, model_type, *(lora or ()), sharding, *mesh, kind, *config]))
    return pytest.param(way, model_type, config, lora, sharding, mesh, kind, marks=marks, id=name)


@pytest.mark.parametrize(
    ("way", "model_type", "config", "lora", "sharding", "mesh", "kind"),
    [
        case("nccl", "qwen3_moe", sharding="fsdp2", mesh=(2, 2), marks=()),
        case("folder", "llama", kind="PPOTrainer", marks=(), **TIED),
        case("auto", "llama", LINEAR, mesh=(1, 2), kind="PPOTrainer", marks=()),
        case("folder", "qwen3_moe", EXPERTS, "fsdp2", marks=()),
        case("adapter", "qwen3_moe", EXPERTS, "fsdp2", (2, 2)),
        case("adapter", "mixtral", EXPERTS),
        case("adapter", "mixtral", {**EXPERTS, "alpha_pattern": {"mlp.experts.down_proj": 40}}),
        case("adapter", "qwen2_vl", LINEAR | PATTERNS, mesh=(1, 1), marks=()),
        case("nccl", "qwen2_vl"),
        case("folder", "qwen3_5_text"),
        case("folder", "mixtral", mesh=(2, 1, 2)),
        case("nccl", "qwen3_moe", EXPERTS, mesh=(2, 1, 2)),
        case("nccl", "gpt_oss", sharding="fsdp2"),
        case("nccl", "deepseek_v3", {"target_modules": ["o_proj"]}),
        case("folder", "llama", sharding="fsdp2", mesh=(2, 2), **TIED),
        case("nccl", "llama", LINEAR, "fsdp2", (2, 2), **TIED),
        case("auto", "llama", {**LINEAR, "use_dora": True}),
        case("auto", "llama", {**LINEAR, "modules_to_save": ["lm_head", "norm"]}),
        case("auto", "llama", {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
        case("auto", "llama", {**LINEAR, "trainable_token_indices": [9, 77]}, **TIED),
        case("auto", "qwen2", {**LINEAR, "bias": "all"}),
        case("nccl", "llama", sharding="zero1", marks=EXTRAS),
        case("folder", "qwen3_moe", sharding="zero3", marks=EXTRAS),
        case("folder", "llama", LINEAR, "zero3", marks=EXTRAS),
        case("adapter", "llama", LINEAR, "zero3", marks=EXTRAS),
    ],
)
def test_after_an_update_the_servers_log_probs_are_the_trainers(
    ranks, tmp_path, way, model_type, config, lora, sharding, mesh, kind
):
    base, out = policy(model_type, **config), tmp_path / "out"
    model = with_lora(copy.deepcopy(base), **lora) if lora else base
    group = ranks(*mesh[:2], ep=mesh[2] if mesh[2:] else 1)
    with serving(base, tmp_path, **FLAGS) as server:
        engine = VLLMEngine(server.url, weights=way)
        options = {"kl_coefficient": 0.01} if lora and lora.get("bias") is None else {}  # it copies the adapter
        history, *_ = group.run(train, launcher(sharding) if sharding else {}, model, out, engine, kind, options)
    assert not isinstance(history, str), history
    is_adapter = way == "adapter" or (way, lora) == ("auto", LINEAR)
    assert list(server.adapters) == ["seqshard"] * is_adapter
    assert {body["model"] for body in server.bodies()} == {"seqshard" if is_adapter else "the/model"}
    trained = PeftModel.from_pretrained(copy.deepcopy(base), out) if lora else type(base).from_pretrained(out)
    assert (log_probs(trained) - log_probs(model)).abs().max() > 0.01
    torch.testing.assert_close(
        log_probs(server.adapters.get("seqshard", server.model)), log_probs(trained), atol=1e-4, rtol=0
    )
    if not any(body["logit_bias"] for body in server.bodies()):  # which gives the placeholders' mass to the others
        assert [step[MISMATCH] for step in steps_of(history)] == pytest.approx([0, 0], abs=1e-4)
    assert not list(out.glob("_seqshard-vllm*"))


class Recorder:
    def update_weights(self, weights, version):
        weights.adapter.save(weights.output_dir)
        self.names = [name for name, _ in weights]


def record(mesh, model, folder):
    push_weights(make_trainer(mesh, model, folder), recorder := Recorder(), 0)
    return recorder.names


def test_the_thinker_of_qwen_omni_has_its_names_in_the_full_model(ranks, tmp_path):
    (names,) = ranks(1).run(record, with_lora(multimodal_model("qwen2_5_omni_thinker"), **LINEAR), tmp_path)
    assert "thinker.model.layers.0.self_attn.q_proj.weight" in names
    adapter = load_file(tmp_path / "adapter_model.safetensors")
    assert "base_model.model.thinker.model.layers.0.self_attn.q_proj.lora_A.weight" in adapter


def test_a_restart_saves_the_steps_so_far_and_the_run_resumes_on_another_server(ranks, tmp_path):
    group, model, saves = ranks(1, 2), policy(), {"save_strategy": "steps", "save_steps": 100, "max_steps": 3}
    with serving(model, tmp_path) as server:
        unbroken, _ = group.run(train, {}, model, tmp_path / "unbroken", VLLMEngine(server.url), **saves)
        # This second run on the server starts from its own weights, too.
        server.tamper = lambda route, reply: (
            server.restart() if route == "/resume" and "step2" in server.label else None
        )
        messages = group.run(train, {}, model, tmp_path / "out", VLLMEngine(server.url), **saves)
    assert all("holds the weights 'default'" in one and "has been restarted" in one for one in messages)
    assert [path.name for path in (tmp_path / "out").glob("*-*")] == ["checkpoint-2"]
    with serving(model, tmp_path) as server:
        resumed, _ = group.run(train, {}, model, tmp_path / "out", VLLMEngine(server.url), resume=True, **saves)
    for name in ("reward", "grad_norm"):
        assert [step[name] for step in steps_of(resumed)] == pytest.approx([step[name] for step in steps_of(unbroken)])


@pytest.mark.parametrize("way", exhaustive_except(["nccl", "folder", "adapter"], "adapter"))
def test_an_update_passes_the_rollouts_that_both_replicas_have_in_flight(ranks, tmp_path, way):
    model, third = with_lora(policy(), **LINEAR), byte_tokenizer()(QUESTIONS[4:6]).input_ids
    with serving(policy(), tmp_path, **FLAGS) as server:
        step, labels = server._step, set()

        def held_until_the_update(request, ids):
            if request.prompt in third:
                with server.turn:
                    server.turn.wait_for(lambda: "step0" not in server.label, 60)
                labels.add(server.label.rpartition("-")[2])
            return step(request, ids)

        server._step = held_until_the_update
        options = {"options": {"overlap_steps": 2}, "max_steps": 4, "train_sampling_strategy": "sequential"}
        histories = ranks(1, 2).run(train, {}, model, tmp_path / "out", VLLMEngine(server.url, weights=way), **options)
    assert [len(steps_of(one)) for one in histories] == [4, 4]
    assert labels == {"step1"}


def test_a_server_that_dies_in_an_update_stops_all_ranks_of_a_sharded_model(ranks, tmp_path):
    with serving(model := policy(), tmp_path, **FLAGS) as server:
        server.tamper = lambda route, reply: b"" if route == "/update_weights" and "step1" in server.label else None
        engine, saves = VLLMEngine(server.url, weights="nccl"), {"save_strategy": "steps", "max_steps": 5}
        options = {"options": {"overlap_steps": 2}, **saves}
        messages = ranks(2).run(train, launcher("fsdp2"), model, tmp_path / "out", engine, **options)
    assert all("broke off its reply to /update_weights" in one for one in messages)
    assert [path.name for path in (tmp_path / "out").glob("*-*")] == ["checkpoint-1"]


@pytest.mark.parametrize(
    ("served", "lora", "message"),
    [
        (OTHER_CONFIG, None, "serves another model"),
        pytest.param({"num_hidden_layers": 1}, None, "Start it with the model that is trained", marks=RARE),
        pytest.param(OTHER_CONFIG, LINEAR, "serves another model", marks=RARE),
        pytest.param({}, {"target_modules": ["lm_head"]}, "holds them as one weight", marks=RARE),
    ],
)
def test_another_model_on_the_server_is_refused_before_any_step(ranks, tmp_path, served, lora, message):
    model = with_lora(policy(**TIED), **lora) if lora else policy(**TIED)
    with serving(policy(**TIED, **served), tmp_path, **FLAGS) as server:
        messages = ranks(2).run(train, {}, model, tmp_path / "out", VLLMEngine(server.url))
    assert all(message in one for one in messages), messages
    assert len(server.bodies()) <= 1


def fine_tune_with_key(mesh, recipe):
    with launched({"VLLM_API_KEY": "s3cret"}):
        return fine_tune(mesh, [recipe])


def test_the_shipped_recipe_trains_and_saves_no_key(ranks, tmp_path):
    save_tiny(tmp_path, "llama")
    base = type(policy()).from_pretrained(tmp_path / "model")
    keys = ["sp=2", "train.max_steps=3", "train.batch_size=1", "train.save_steps=2", "rl.max_new_tokens=3"]
    keys += ["data.eval=null", f"rl.reward_functions=[recipes.rewards:correct, {__name__}:mean_id]"]
    with serving(base, tmp_path, max_lora_rank=16, api_key="s3cret") as server:
        recipe = recipe_in(tmp_path, "smollm2-135m-grpo-vllm", *keys, f"vllm.url={server.url}")
        assert ranks(2).run(fine_tune_with_key, recipe) == [None, None]
    steps = steps_of(json.loads((recipe.output_dir / "trainer_state.json").read_text())["log_history"])
    assert steps[0][MISMATCH] < 1e-4 < min(step[MISMATCH] for step in steps[1:])  # sampled one step ahead
    assert not any(b"s3cret" in path.read_bytes() for path in recipe.output_dir.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        pytest.param("grpo-vllm", ["lora.rank=null", "sharding=fsdp2", "train.mixed_precision=bf16"], marks=RARE),
        pytest.param("grpo-vllm", ["model.special_tokens=[<unseen>]"], marks=RARE),
        pytest.param("grpo-vllm", ["model.special_tokens=[<tied>]", "sharding=fsdp2"], marks=RARE),
        pytest.param("grpo-vllm", ["model.quantization=nf4"], marks=EXTRAS),
        pytest.param("grpo-vllm", ["model.quantization=nf4", "sharding=fsdp2"], marks=EXTRAS),
        pytest.param("ppo", [], marks=RARE),
        ("distill", ["distill.on_policy=true", "distill.teacher={folder}/model", "data.train={prompts}"]),
    ],
)
def test_other_recipes_sample_on_a_server(ranks, tmp_path, name, keys):
    save_tiny(tmp_path, "llama", tie_word_embeddings="tied" in str(keys))
    base = type(policy()).from_pretrained(tmp_path / "model")
    if any("special_tokens" in key for key in keys):
        base.resize_token_embeddings(len(byte_tokenizer()) + 1, mean_resizing=False)
    keys = [key.format(folder=tmp_path, prompts=ROOT / "recipes/data/sums/prompts-train.jsonl") for key in keys]
    keys += ["sp=2", "train.max_steps=2", "train.batch_size=1", "rl.max_new_tokens=3", "data.eval=null"]
    with serving(base, tmp_path, max_lora_rank=16) as server:
        recipe = recipe_in(tmp_path, f"smollm2-135m-{name}", *keys, f"vllm.url={server.url}", "rl.overlap_steps=0")
        assert ranks(2).run(fine_tune, [recipe]) == [None, None]
    assert server.label.endswith("-2-step1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["vllm.url=http://me:s3cret@host"], "vllm.url must be like"),
        (["vllm.url=null"], "rl.overlap_steps needs an engine"),
        (["vllm.url=null", "vllm.timeout=5"], "vllm.timeout is set, but no server is named"),
        (["vllm.weights=nccl", "vllm.folder=x"], "vllm.folder is set, but NCCL needs none"),
        (["vllm.weights=adapter", "lora.rank=null"], "but LoRA is off"),
        (["rl.replay_routing=true"], "rl.replay_routing needs the built-in engine"),
        (["method=sft"], "vllm.url is set, but method is sft"),
    ],
)
def test_keys_that_clash_are_refused(tmp_path, overrides, message):
    with pytest.raises(RecipeError, match=message) as caught:
        recipe_in(tmp_path, "smollm2-135m-grpo-vllm", *overrides)
    assert "s3cret" not in str(caught.value)
