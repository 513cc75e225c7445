"""`bias_update_rate` moves the routing biases as a plain loop on the stock model does."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import seqshard
from seqshard.errors import CheckpointError, UnsupportedModelError
from seqshard.verification.tiny import random_model
from tests.support.batches import make_documents
from tests.support.cases import exhaustive_except
from tests.support.experts import tiny_moe
from tests.support.forced import BalancedByHand, is_bias, routers_of
from tests.support.launchers import EXTRAS, launched, launcher
from tests.support.methods import (
    classifier,
    dpo_loss,
    pair_documents,
    pairs,
    policy,
    processor_of,
    reward_loss,
    steps_of,
    train_method,
    without_adapter,
)
from tests.support.models import auto_class, tiny, with_lora
from tests.support.recipes import fine_tune, recipe_in
from tests.support.reference import document_statistics
from tests.support.shrunk import save_model, shrunk_config
from tests.support.stages import saved_state, staged_trainer
from tests.support.training import DOCUMENTS, assert_same_run, sgd_step
from tests.support.trees import forest

RATE = 0.05
ON = {"bias_update_rate": RATE}
PLAIN = {"output_router_logits": False}
MERGING = ["lora.rank=2", "lora.modules_to_save=[mlp.gate]", "lora.merge=true"]
slow = pytest.mark.slow


def with_bias(model_type):
    """ERNIE's bias is a frozen weight within the router, AFMoE's one beside it, and MiniMax-M2's a buffer beside it."""
    if model_type == "deepseek_v3":
        return tiny_moe(model_type, **PLAIN)
    return random_model(shrunk_config(model_type, **PLAIN)).train()


def one_process(model, step_size, documents=DOCUMENTS):
    model, logs = copy.deepcopy(model), []
    balancer = BalancedByHand(model, RATE)
    for start in range(0, len(documents), step_size):
        log_probs, _, counts = zip(
            *(document_statistics(model, one) for one in documents[start:][:step_size]), strict=True
        )
        logs.append(sgd_step(model, -torch.cat(log_probs).sum() / max(sum(counts), 1)))
        balancer.step()
    return logs, model.state_dict()


def train(mesh, environment, model, folder, options=ON, resume=None, **arguments):
    with launched(environment):
        trainer = staged_trainer(mesh, model, folder, trainer=options, **arguments)
        trainer.train(resume)
        trainer.save_model()
    return steps_of(trainer.state.log_history)


def assert_run(histories, folder, model, expected, auto=None):
    saved, start = saved_state(folder, model, auto), model.state_dict()
    assert any((expected[1][name] - start[name]).abs().max() > RATE / 2 for name in filter(is_bias, start))
    assert_same_run([(history, saved) for history in histories], model, expected)


def environment_of(name, **options):
    return launcher(name, **options) if name else {}


@slow
@pytest.mark.parametrize(
    ("model_type", "name", "mesh"),
    [
        ("deepseek_v3", "ddp", {"sp": 2, "dp": 2, "ep": 2}),
        ("ernie4_5_moe", None, {"dp": 2, "pp": 2}),
        ("ernie4_5_moe", "fsdp2", {"sp": 2, "dp": 2}),
        pytest.param("afmoe", "zero3", {"sp": 2, "dp": 2}, marks=EXTRAS),
        pytest.param("minimax_m2", "zero2", {"dp": 4}, marks=[*EXTRAS, pytest.mark.exhaustive]),
        pytest.param("deepseek_v3", "zero1", {"sp": 4}, marks=[*EXTRAS, pytest.mark.exhaustive]),
        pytest.param("deepseek_v3", "fsdp2", {"dp": 4, "ep": 4}, marks=pytest.mark.exhaustive),
        pytest.param("deepseek_v3", None, {"sp": 2, "pp": 2, "ep": 2}, marks=pytest.mark.exhaustive),
        pytest.param("deepseek_v3", None, {"pp": 3}, marks=pytest.mark.exhaustive),  # the first has no router
    ],
    ids=str,
)
def test_steps_equal_a_plain_loop_with_padding_and_recomputation(ranks, tmp_path, model_type, name, mesh):
    model, options = with_bias(model_type), {"form": "right_padded", "gradient_checkpointing": True}
    histories = ranks(**mesh).run(train, environment_of(name), model, tmp_path, **options)
    assert_run(histories, tmp_path, model, one_process(model, 4 * mesh.get("dp", 1)))


@slow
def test_a_shared_prefix_counts_once_for_each_document(ranks, tmp_path):
    model, documents = with_bias("deepseek_v3"), forest()
    histories = ranks(sp=2).run(train, {}, model, tmp_path, documents=documents, per_device_train_batch_size=4)
    assert histories[0][0]["tokens_saved"] > 0.1
    assert_run(histories, tmp_path, model, one_process(model, 8, documents))


@slow
@pytest.mark.parametrize(
    ("kind", "mesh"),
    [("DPO", {"sp": 2, "dp": 2}), ("Reward", {"sp": 2, "dp": 2}), ("Reward", {"dp": 2, "pp": 2})],
    ids=str,
)
def test_pairs_count_without_the_references_forwards(ranks, tmp_path, kind, mesh):
    model, processor, records = (
        (policy if kind == "DPO" else classifier)("deepseek_v3", **PLAIN),
        processor_of(""),
        pairs(),
    )
    options = {"train_dataset": records, "processing_class": processor, **ON}
    results = ranks(**mesh).run(train_method, {}, f"{kind}Trainer", model, tmp_path, options)
    trained, logs = copy.deepcopy(model), []
    balancer = BalancedByHand(trained, RATE)
    for documents in (pair_documents(processor, part) for part in (records[:8], records[8:])):
        loss = dpo_loss(trained, model, documents)[0] if kind == "DPO" else reward_loss(trained, documents)
        logs.append(sgd_step(trained, loss))
        balancer.step()
    assert_run(
        [steps_of(history) for history, _ in results], tmp_path, model, (logs, trained.state_dict()), type(model)
    )


@slow
@pytest.mark.parametrize("name", exhaustive_except(["ddp", "fsdp2"], "fsdp2"))
def test_an_adapter_that_saves_the_routers_keeps_the_bias_and_leaves_the_reference_alone(ranks, tmp_path, name):
    model = with_lora(policy("deepseek_v3", **PLAIN), target_modules=["o_proj"], modules_to_save=["mlp.gate"])
    for weight in (weight for key, weight in model.named_parameters() if "lora_B" in key):
        weight.data.zero_()
    processor, records = processor_of(""), pairs()
    options = {"train_dataset": records, "processing_class": processor, **ON}
    results = ranks(2, 2).run(train_method, launcher(name), "DPOTrainer", model, tmp_path, options)
    trained, logs = copy.deepcopy(model), []
    balancer = BalancedByHand(trained, RATE)
    for documents in (pair_documents(processor, part) for part in (records[:8], records[8:])):
        logs.append(sgd_step(trained, dpo_loss(trained, without_adapter(model), documents)[0]))
        balancer.step()
    assert_run([steps_of(history) for history, _ in results], tmp_path, model, (logs, trained.state_dict()))


def biases_in(folder):
    return {name: one for name, one in load_file(folder / "model.safetensors").items() if is_bias(name)}


@slow
@pytest.mark.parametrize("name", exhaustive_except(["ddp", "fsdp2", pytest.param("zero3", marks=EXTRAS)], "fsdp2"))
def test_steps_below_bf16s_spacing_are_kept(ranks, tmp_path, name):
    model = with_bias("afmoe").bfloat16()
    for bias in (weight for key, weight in model.named_parameters() if is_bias(key)):
        bias.data.fill_(4)
    environment = launcher(name, precision="no" if name == "ddp" else "bf16")
    ranks(sp=2).run(train, environment, model, tmp_path, {"bias_update_rate": 1e-3}, max_steps=1)
    steps = (torch.cat(list(biases_in(tmp_path).values())) - 4) / 1e-3
    assert {-1, 1} <= set(steps.round(decimals=2).tolist()) <= {-1, 0, 1}


@slow
@pytest.mark.parametrize(("model_type", "mesh"), [("deepseek_v3", {"pp": 2}), ("ernie4_5_moe", {"sp": 2})], ids=str)
def test_a_run_resumes_on_another_mesh_with_its_biases(ranks, tmp_path, model_type, mesh):
    model, saving = with_bias(model_type), {"save_strategy": "steps", "save_steps": 2}
    ranks(**mesh).run(train, {}, model, tmp_path / "first", **saving)
    checkpoint = str(tmp_path / "first/checkpoint-2")
    # A script may also load the model from the checkpoint.
    start = AutoModelForCausalLM.from_pretrained(checkpoint, attn_implementation="eager") if "sp" in mesh else model
    histories = ranks(sp=2, ep=2).run(train, launcher("fsdp2"), start, tmp_path / "second", resume=checkpoint)
    assert_run(histories, tmp_path / "second", model, one_process(model, 4))


@slow
def test_the_best_checkpoints_biases_come_back_with_its_weights(tmp_path):
    options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    train(seqshard.init_mesh(), {}, with_bias("deepseek_v3"), tmp_path, ON | {"eval_dataset": range(8, 10)}, **options)
    best = json.loads((tmp_path / "checkpoint-3/trainer_state.json").read_text())["best_global_step"]
    assert best < 3
    torch.testing.assert_close(biases_in(tmp_path), biases_in(tmp_path / f"checkpoint-{best}"), atol=0, rtol=0)


@slow
@pytest.mark.parametrize(("before", "after"), [(RATE, 0), (0, RATE)])
def test_a_resumed_run_cannot_turn_the_update_on_or_off(tmp_path, before, after):
    mesh, model = seqshard.init_mesh(), with_bias("deepseek_v3")
    train(mesh, {}, copy.deepcopy(model), tmp_path, {"bias_update_rate": before}, save_strategy="steps", max_steps=1)
    unchanged = all(torch.equal(bias, model.state_dict()[name]) for name, bias in biases_in(tmp_path).items())
    assert unchanged == (not before)
    with pytest.raises(CheckpointError, match=f"bias_update_rate was {before}, and is now {after}"):
        train(mesh, {}, model, tmp_path, {"bias_update_rate": after}, resume=True)


@slow
def test_a_skewed_routers_load_evens_out(tmp_path):
    def largest_loads(rate):
        model, documents = with_bias("deepseek_v3"), make_documents([128] * 40)
        for router in routers_of(model):
            router.e_score_correction_bias[:3] += 0.6
        options = {"documents": documents, "learning_rate": 0.01, "gradient_accumulation_steps": 1}
        history = train(seqshard.init_mesh(), {}, model, tmp_path / str(rate), {"bias_update_rate": rate}, **options)
        return [entry["expert_load_max"] for entry in history]

    updated, fixed = largest_loads(0.03), largest_loads(0)
    assert updated[0] == fixed[0] > 2.4
    assert min(fixed[-5:]) > 2.4 and max(updated[-5:]) < 1.8


@slow
@pytest.mark.parametrize("model_type", [pytest.param("longcat_flash", marks=pytest.mark.recent), "zaya"])
def test_choices_that_compute_nothing_keep_their_bias_and_count_for_no_expert(tmp_path, model_type):
    model, documents = with_bias(model_type), DOCUMENTS[:4]
    biases = {name: one for name, one in model.named_buffers() if is_bias(name) or "balancing_biases" in name}
    for bias, router in zip(biases.values(), routers_of(model), strict=True):  # so that some tokens take them
        margins = []
        with router.register_forward_hook(lambda _, __, out, margins=margins: margins.append(out[0].softmax(1))):
            document_statistics(model, documents[1])
        bias[:8], bias[8:] = 0, (margins[0][:, :8].amax(1) - margins[0][:, 8]).mean().item()
    start, chosen = copy.deepcopy(biases), {router: [] for router in routers_of(model)}
    hooks = [one.register_forward_hook(lambda one, _, out: chosen[one].append(out[2][out[1] > 0])) for one in chosen]
    for document in documents:
        document_statistics(model, document)
    for hook in hooks:
        hook.remove()
    train(seqshard.init_mesh(), {}, model, tmp_path, documents=documents)
    for (name, before), parts in zip(start.items(), chosen.values(), strict=True):
        load = torch.cat(parts).bincount(minlength=8)[:8].float()
        assert 0 < load.sum() < sum(map(len, documents)) * next(iter(chosen)).top_k
        change = model.get_buffer(name) - before
        torch.testing.assert_close(change[:8], RATE * torch.sign(load.mean() - load))
        assert not change[8:].any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiny("llama"), "this llama model has no bias that chooses experts"),
        (lambda: tiny("gpt_oss"), "this gpt_oss model has no bias that chooses experts"),
        (lambda: with_lora(tiny("deepseek_v3"), target_modules=["o_proj"]), "Add mlp.gate to modules_to_save"),
    ],
)
def test_an_update_that_would_be_lost_is_refused(tmp_path, make, message):
    with pytest.raises(UnsupportedModelError, match=message):
        staged_trainer(seqshard.init_mesh(), make(), tmp_path, trainer=ON)


def test_a_bias_that_is_rounded_later_is_refused(tmp_path):
    trainer = staged_trainer(seqshard.init_mesh(), with_bias("deepseek_v3"), tmp_path, trainer=ON)
    trainer.model.bfloat16()
    with pytest.raises(UnsupportedModelError, match=r"has been cast to torch\.bfloat16"):
        trainer.train()


@pytest.mark.parametrize("rate", [-0.1, True, "0.1", float("nan"), float("inf")])
def test_a_rate_that_is_no_amount_is_refused(rate):
    with pytest.raises(ValueError, match="bias_update_rate is"):
        seqshard.Trainer(tiny("deepseek_v3"), bias_update_rate=rate)


@slow
@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("deepseek_v3", ["sharding=fsdp2", "ep=2"]),
        ("deepseek_v3", MERGING),
        ("afmoe", ["sharding=fsdp2"]),
        pytest.param("laguna", ["model.dtype=bfloat16", *MERGING], marks=pytest.mark.exhaustive),
        pytest.param("afmoe", ["sharding=zero3"], marks=[*EXTRAS, pytest.mark.exhaustive]),
        pytest.param("afmoe", ["pp=2", "sp=1"], marks=pytest.mark.exhaustive),
        pytest.param("glm4v_moe", [], marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_recipes_saved_model_has_the_updated_biases(ranks, tmp_path, model_type, keys):
    save_model(tmp_path, model_type)
    # The saved model gets its source's dtypes, in which these steps would be lost.
    auto_class(model_type).from_pretrained(tmp_path / "model").bfloat16().save_pretrained(tmp_path / "model")
    recipe = recipe_in(tmp_path, "smollm2-135m", "sp=2", "moe.bias_update_rate=1e-3", "train.max_steps=1", *keys)
    assert ranks(sp=recipe.sp, pp=recipe.pp, ep=recipe.ep).run(fine_tune, [recipe]) == [None] * 2
    start, end = biases_in(tmp_path / "model"), biases_in(tmp_path / ("out/merged" if recipe.lora.merge else "out"))
    steps = torch.cat([end[name] - start[name] for name in start]) / 1e-3
    assert {-1, 1} <= set(steps.round(decimals=2).tolist()) <= {-1, 0, 1}
