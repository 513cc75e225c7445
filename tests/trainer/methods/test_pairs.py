"""DPO and reward models take one process's steps, however the batch and the weights are sharded."""

import copy

import pytest
from transformers import AutoModelForSequenceClassification

from tests.support.cases import exhaustive_except
from tests.support.launchers import FSDP2, ZERO2, ZERO3, launched, launcher
from tests.support.methods import (
    balance,
    classifier,
    dpo_loss,
    forwards_of,
    pair_documents,
    pairs,
    policy,
    processor_of,
    reward_loss,
    steps_of,
    train_method,
)
from tests.support.models import randomise, with_lora
from tests.support.reference import LOSS_TOLERANCE
from tests.support.stages import saved_state
from tests.support.training import LEARNING_RATE, MAX_NORM, assert_same_run, sgd_step

pytestmark = pytest.mark.slow


def dpo_in_one_process(model, documents, reference=None, **settings):
    model, reference, logs = copy.deepcopy(model), reference or copy.deepcopy(model), []
    for step in forwards_of(documents, 16) * 2:
        forwards = forwards_of(step, 8)
        loss = dpo_loss(model, reference, step, **settings)[0]
        logs.append(sgd_step(model, loss + sum(balance(model, some) for some in forwards) / len(forwards)))
    return logs, model.state_dict()


def assert_dpo_run(ranks, folder, name, model, records, reference=None, **settings):
    processor = processor_of(model.config.model_type)
    options = {"train_dataset": records, "processing_class": processor, "reference_model": reference, **settings}
    more = {"num_train_epochs": 2, "gradient_checkpointing": True, "evaluates": True}
    results = ranks(2, 2).run(train_method, launcher(name), "DPOTrainer", model, folder, options, **more)
    saved = saved_state(folder, model)
    expected = dpo_in_one_process(model, pair_documents(processor, records), reference, **settings)
    assert_same_run([(steps_of(history), saved) for history, _ in results], model, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("name", exhaustive_except(["ddp", FSDP2, ZERO2, ZERO3], "fsdp2", "zero3"))
def test_dpo_with_a_copy_of_the_model_or_its_adapter_as_its_reference(ranks, tmp_path, name, lora):
    model = policy(tie_word_embeddings=not lora)
    model = with_lora(model, target_modules=["q_proj", "lm_head"], modules_to_save=["norm"]) if lora else model
    assert_dpo_run(ranks, tmp_path, name, model, pairs(chat=lora))


@pytest.mark.parametrize("settings", [{"loss": "hinge", "beta": 0.3}, {"loss": "ipo", "beta": 0.4}])
def test_other_losses_and_another_reference(ranks, tmp_path, settings):
    assert_dpo_run(ranks, tmp_path, "ddp", policy(), pairs(), policy("qwen2"), **settings)


@pytest.mark.parametrize(
    ("name", "model_type"), [pytest.param("ddp", "qwen3_moe", marks=pytest.mark.exhaustive), ("fsdp2", "qwen2_5_vl")]
)
def test_dpo_with_experts_and_with_images(ranks, tmp_path, name, model_type):
    assert_dpo_run(ranks, tmp_path, name, policy(model_type), pairs(images="vl" in model_type))


def test_dpo_logs_and_evaluates_means_over_all_pairs(ranks, tmp_path):
    model, reference, processor = policy(), policy("qwen2"), processor_of("llama")
    data = {"train_dataset": pairs(), "eval_dataset": pairs()[2:]}
    options = {**data, "processing_class": processor, "reference_model": reference}
    results = ranks(2, 2).run(train_method, {}, "DPOTrainer", model, tmp_path, options, eval_on_start=True)
    documents = pair_documents(processor, pairs())
    for prefix, place, some in (("eval_", 0, documents[4:]), ("", 1, documents[:16])):
        loss, rewards = dpo_loss(model, reference, some)
        good, bad = rewards.T
        means = {"accuracy": good > bad, "margin": good - bad, "chosen_reward": good, "rejected_reward": bad}
        for history, _ in results:
            for name, values in {"loss": loss, **means}.items():
                assert history[place][prefix + name] == pytest.approx(values.double().mean().item(), abs=LOSS_TOLERANCE)


def test_an_evaluation_between_two_logs_changes_neither_its_means_nor_theirs(ranks, tmp_path):
    options = {"train_dataset": pairs()[:8], "eval_dataset": pairs()[8:], "processing_class": processor_of("llama")}
    run = (train_method, {}, "RewardTrainer", classifier(), tmp_path, options)

    def margins(logging_steps):
        settings = {"logging_steps": logging_steps, "eval_strategy": "steps", "eval_steps": 1}
        ((history, _),) = ranks().run(*run, **settings, save_strategy="no")
        return [[entry[name] for entry in history if name in entry] for name in ("margin", "eval_margin")]

    (of_each_step, held_out), (of_both_steps, between_logs) = margins(1), margins(2)
    assert of_both_steps == pytest.approx([sum(of_each_step) / 2])
    assert between_logs == held_out


def test_a_reward_model_is_scored_at_the_same_token_before_and_in_training(ranks, tmp_path):
    model = classifier()
    model.config.pad_token_id = None
    options = {"train_dataset": pairs(chat=False)[:4], "processing_class": processor_of("llama")}
    ((history, _),) = ranks().run(train_method, {}, "RewardTrainer", model, tmp_path, options, evaluates=True)
    assert history[0]["eval_loss"] == pytest.approx(steps_of(history)[0]["loss"], abs=LOSS_TOLERANCE)


def train_from_unequal_weights(mesh, folder):
    model = policy()
    model.lm_head.weight.data[3] += mesh.sp_rank
    options = {"train_dataset": pairs(), "processing_class": processor_of("llama")}
    return train_method(mesh, {}, "DPOTrainer", model, folder, options, max_steps=1)[0][0]


def test_the_reference_is_the_first_ranks_model_as_the_trained_one_is(ranks, tmp_path):
    assert [log["chosen_reward"] for log in ranks(2).run(train_from_unequal_weights, tmp_path)] == [0, 0]


def dpo_by_trl(mesh, model, folder, loss):
    import trl
    from datasets import Dataset

    with launched({}):
        steps = {"optim": "sgd", "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "logging_steps": 1}
        batches = {"per_device_train_batch_size": 8, "num_train_epochs": 2, "train_sampling_strategy": "sequential"}
        options = {"use_cpu": mesh.device.type == "cpu", "bf16": False, "max_grad_norm": MAX_NORM, "disable_tqdm": True}
        args = trl.DPOConfig(str(folder), loss_type=[loss], beta=0.3, save_strategy="no", **steps, **batches, **options)
        data, tokenizer = Dataset.from_list(pairs(chat=False)), processor_of("llama")
        trainer = trl.DPOTrainer(model, copy.deepcopy(model), args=args, train_dataset=data, processing_class=tokenizer)
        trainer.train()
    return [(one["loss"], one["grad_norm"]) for one in steps_of(trainer.state.log_history)], model.cpu().state_dict()


@pytest.mark.extras
@pytest.mark.parametrize("loss", exhaustive_except(["sigmoid", "hinge", "ipo"], "sigmoid"))
def test_dpo_takes_the_steps_of_trl(ranks, tmp_path, loss):
    model = policy()
    options = {"train_dataset": pairs(chat=False), "processing_class": processor_of("llama"), "loss": loss, "beta": 0.3}
    results = ranks(2, 2).run(train_method, {}, "DPOTrainer", model, tmp_path, options, num_train_epochs=2)
    saved = saved_state(tmp_path, model)
    (expected,) = ranks().run(dpo_by_trl, model, tmp_path / "trl", loss)
    assert_same_run([(steps_of(history), saved) for history, _ in results], model, expected)


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("ddp", "llama"),
        ("ddp", "qwen3_moe"),
        ("fsdp2", "lora"),
        ("fsdp2", "qwen3_5"),
        pytest.param("zero3", "llama", marks=ZERO3.marks),
    ],
)
def test_a_reward_model_steps_as_in_one_process(ranks, tmp_path, name, variant):
    model_type = variant.replace("lora", "llama")
    model, processor, records = classifier(model_type), processor_of(model_type), pairs(images=variant == "qwen3_5")
    if variant == "lora":
        from peft import LoraConfig, get_peft_model

        model = randomise(get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=4)), only="lora_")
    options = {"train_dataset": records, "processing_class": processor, "center_coefficient": 0.05}
    results = ranks(2, 2).run(train_method, launcher(name), "RewardTrainer", model, tmp_path, options)
    saved, trained = saved_state(tmp_path, model, AutoModelForSequenceClassification), copy.deepcopy(model)
    steps = forwards_of(pair_documents(processor, records), 16)
    logs = [sgd_step(trained, reward_loss(trained, step, center_coefficient=0.05)) for step in steps]
    assert_same_run([(steps_of(history), saved) for history, _ in results], model, (logs, trained.state_dict()))
