"""Under every shipped accelerate config, `seqshard.Trainer` takes one process's steps and saves a stock model."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file

import seqshard
from tests.support.cases import exhaustive_except
from tests.support.launchers import FSDP2, OFFLOAD, ZERO1, ZERO2, ZERO3, assert_sharded, launched, launcher
from tests.support.models import auto_class, tiny, with_lora
from tests.support.reference import LOSS_TOLERANCE, losses, mean_loss, relative_error
from tests.support.samples import mixed_samples
from tests.support.steps import raised_by
from tests.support.training import (
    DOCUMENTS,
    LEARNING_RATE,
    MAX_NORM,
    SAMPLES,
    SHUFFLED,
    assert_same_run,
    make_trainer,
    one_process,
    packed,
    sgd_step,
)

ONE_PASS = {"train_sampling_strategy": "sequential", "num_train_epochs": 1}


def train_sharded(mesh, environment, model, folder, trainer=None, evaluates=False, **arguments):
    """Gives the training logs, and the evaluations before and after."""
    with launched(environment):
        trainer = make_trainer(mesh, model, folder, trainer, **arguments)
        before = evaluates and trainer.evaluate(SAMPLES)
        trainer.train()
        after = evaluates and trainer.evaluate(SAMPLES)
        trainer.save_model()
        assert_sharded(trainer)
    return [entry for entry in trainer.state.log_history if "loss" in entry], (before, after)


def assert_saved_run(results, model, saved, expected):
    assert_same_run([(history, saved.state_dict()) for history, _ in results], model, expected)
    assert any(norm > MAX_NORM for _, norm in expected[0]), "so that clipping counts"


def saved_in(folder, model_type="llama"):
    return auto_class(model_type).from_pretrained(folder)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("name", ["ddp", FSDP2, ZERO1, ZERO2, ZERO3])
@pytest.mark.exhaustive
def test_a_dense_model_steps_and_evaluates_as_in_one_process(ranks, tmp_path, name, tied):
    model = tiny(tie_word_embeddings=tied)
    results = ranks(2, 2).run(train_sharded, launcher(name), model, tmp_path, evaluates=True)
    saved = saved_in(tmp_path)
    assert_saved_run(results, model, saved, one_process(model, SHUFFLED, 8))
    assert ("lm_head.weight" in load_file(tmp_path / "model.safetensors")) != tied
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    expected = pytest.approx([mean_loss(one, DOCUMENTS).item() for one in (model, saved)], abs=LOSS_TOLERANCE)
    assert all([metrics["eval_loss"] for metrics in both] == expected for _, both in results)


@pytest.mark.parametrize("name", exhaustive_except([FSDP2, ZERO2, ZERO3], "fsdp2", "zero3"))
def test_offloading_to_the_host_keeps_the_steps_and_the_optimizer(ranks, tmp_path, name):
    model = tiny(tie_word_embeddings=True)
    results = ranks(2, 2).run(train_sharded, launcher(name, *OFFLOAD[name]), model, tmp_path)
    assert_saved_run(results, model, saved_in(tmp_path), one_process(model, SHUFFLED, 8))


@pytest.mark.parametrize("name", [ZERO2])
def test_offloading_keeps_a_scripts_own_optimizer(ranks, tmp_path, name):
    model, own = tiny(), {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": LEARNING_RATE})}
    results = ranks(2, 2).run(train_sharded, launcher(name, *OFFLOAD[name]), model, tmp_path, own, optim="adamw_torch")
    assert_saved_run(results, model, saved_in(tmp_path), one_process(model, SHUFFLED, 8))


@pytest.mark.parametrize("name", exhaustive_except([FSDP2, ZERO2, ZERO3], "fsdp2", "zero3"))
def test_mixed_precision_is_as_near_to_fp32_as_a_stock_bf16_step(ranks, tmp_path, name):
    # DeepSpeed makes its fp32 copies from the bf16 weights, so these start as a published checkpoint's do.
    model = tiny()
    model.load_state_dict({key: weight.bfloat16() for key, weight in model.state_dict().items()})
    step = {"max_steps": 1, "max_grad_norm": 0, **ONE_PASS}
    ((log,), _), *_ = ranks(2, 2).run(train_sharded, launcher(name, precision="bf16"), model, tmp_path, **step)
    exact, stock = copy.deepcopy(model), copy.deepcopy(model).bfloat16()
    stock.model.rotary_emb = model.model.rotary_emb  # as from_pretrained leaves it
    for one in (exact, stock):
        mean_loss(one, DOCUMENTS[:8]).backward()
    saved = saved_in(tmp_path)
    assert saved.dtype == torch.float32
    steps = [
        (start - end) / log["learning_rate"] for start, end in zip(model.parameters(), saved.parameters(), strict=True)
    ]
    ours, exact, stock = (
        torch.cat([part.flatten() for part in parts])
        for parts in (steps, *([weight.grad for weight in one.parameters()] for one in (exact, stock)))
    )
    assert 1e-3 < relative_error(ours, exact) <= 1.5 * relative_error(stock, exact)
    assert log["loss"] != torch.tensor(log["loss"]).bfloat16().item(), "the loss stays in fp32"
    assert not all(torch.equal(weight, weight.bfloat16().float()) for weight in saved.parameters())


ADAPTERS = {
    "layers": {"target_modules": "all-linear"},
    "head": {"target_modules": ["q_proj", "lm_head"]},
    "saved": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "embed_tokens", "norm"]},
}


def train_adapted_after(mesh, environment, model, folder, settings):
    return train_sharded(mesh, environment, with_lora(seqshard.parallelize(model, mesh), **settings), folder)


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.parametrize("name", ["ddp", FSDP2, ZERO3])
@pytest.mark.exhaustive
def test_lora_steps_as_in_one_process_and_its_saved_adapter_merges(ranks, tmp_path, name, kind):
    from peft import PeftModel

    model = with_lora(tiny(), **ADAPTERS[kind])
    if kind == "head":
        results = ranks(2, 2).run(train_adapted_after, launcher(name), tiny(), tmp_path, ADAPTERS[kind])
    else:
        results = ranks(2, 2).run(train_sharded, launcher(name), model, tmp_path, gradient_checkpointing=True)
    saved = PeftModel.from_pretrained(tiny(), tmp_path)
    assert_saved_run(results, model, saved, one_process(model, SHUFFLED, 8))
    assert not (tmp_path / "model.safetensors").exists()
    adapted = mean_loss(saved, DOCUMENTS).item()
    assert mean_loss(saved.merge_and_unload(), DOCUMENTS).item() == pytest.approx(adapted, abs=LOSS_TOLERANCE)


@pytest.mark.parametrize("name", [FSDP2, ZERO3])
@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.exhaustive
def test_a_vision_model_steps_as_in_one_process_with_an_image_free_replica(ranks, tmp_path, name, model_type):
    images, text, both, videos = mixed_samples(model_type)
    model, documents = tiny(model_type), [images, both, text, text, videos, images, text, text, both]
    with torch.no_grad():  # near 1, fp32 would round a gain's small change by more than the limit
        for weight_name, weight in model.named_parameters():
            weight *= 0.25 if "visual" in weight_name and "norm" in weight_name else 1
    trainer = {"train_dataset": documents, "data_collator": packed}
    results = ranks(2, 2).run(train_sharded, launcher(name), model, tmp_path, trainer, **ONE_PASS)
    assert_saved_run(results, model, saved_in(tmp_path, model_type), one_process(model, [range(9)], 8, documents))


@pytest.mark.parametrize("name", exhaustive_except([FSDP2, ZERO3], "fsdp2"))
@pytest.mark.parametrize("model_type", exhaustive_except(["qwen3_moe", "qwen3_next"], "qwen3_moe"))
@pytest.mark.exhaustive
def test_experts_step_as_in_one_process_with_an_empty_replica(ranks, tmp_path, name, model_type):
    model, logs = tiny(model_type), []
    expected = copy.deepcopy(model)
    # In the last forward the second replica has no sample.
    for forwards in 2 * [[DOCUMENTS[:4], DOCUMENTS[4:6]]]:
        summed, targets, balances, _ = zip(*(losses(expected, part) for part in forwards), strict=True)
        logs.append(sgd_step(expected, sum(summed) / sum(targets) + 0.7 * sum(balances) / 2))
    options = {"train_sampling_strategy": "sequential", "gradient_checkpointing": True}
    results = ranks(2, 2).run(train_sharded, launcher(name), model, tmp_path, {"train_dataset": SAMPLES[:6]}, **options)
    assert_saved_run(results, model, saved_in(tmp_path, model_type), (logs, expected.state_dict()))


def train_from_first_rank(mesh, model, folder):
    is_first = mesh.dp_rank == mesh.sp_rank == 0
    arguments = {"fsdp": True, "fsdp_config": {"activation_checkpointing": True}}
    return train_sharded(
        mesh, {"ACCELERATE_USE_FSDP": "true"}, model if is_first else model.to("meta"), folder, **arguments
    )


@pytest.mark.slow
def test_fsdp2_from_training_arguments_needs_weights_on_the_first_rank_only(ranks, tmp_path):
    model = tiny()
    results = ranks(2, 2).run(train_from_first_rank, model, tmp_path)
    assert_saved_run(results, model, saved_in(tmp_path), one_process(model, SHUFFLED, 8))


def refusal(mesh, environment, folder, arguments):
    return raised_by(train_sharded, mesh, environment, tiny(), folder, **arguments)


def zero(**keys):
    return {"deepspeed": {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto", **keys}}


@pytest.mark.parametrize(
    ("environment", "arguments", "message"),
    [
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_SYNC_MODULE_STATES": "false"}, {}, "fsdp_version: 2"),
        ({}, {"save_on_each_node": True}, "all machines share"),
        *(
            pytest.param({}, zero(**keys), message, marks=ZERO3.marks)
            for keys, message in [
                ({"zero_optimization": {"stage": 0}}, "stage 0"),
                ({"zero_optimization": {"stage": 3, "zero_quantized_gradients": True}}, "change the gradients"),
                ({"zero_optimization": {"stage": 2}, "gradient_clipping": 9}, "gradient_clipping=9"),
                ({"zero_optimization": {"stage": 2}, "sequence_parallel_size": 2}, "the mesh alone sets sp"),
            ]
        ),
    ],
)
def test_sharding_that_cannot_be_exact_is_refused(ranks, tmp_path, environment, arguments, message):
    assert all(message in error for error in ranks(2, 2).run(refusal, environment, tmp_path, arguments))


@pytest.mark.parametrize("name", exhaustive_except([ZERO2, ZERO3], "zero2"))
def test_a_scripts_factored_optimizer_is_refused(ranks, tmp_path, name):
    arguments = {"trainer": {"optimizer_cls_and_kwargs": (torch.optim.Adafactor, {})}}
    for error in ranks(2, 2).run(refusal, launcher(name), tmp_path, arguments):
        assert "Adafactor takes other steps on a shard" in error


def out_of_order(mesh, environment, folder):
    with launched(environment):
        trainer = make_trainer(mesh, tiny(), folder, max_steps=1)
        if trainer.is_fsdp_enabled:
            trainer.optimizer = torch.optim.SGD(trainer.model.parameters())
            error, trainer.optimizer = raised_by(trainer.train), None
            trainer.create_optimizer_and_scheduler(1)
        trainer.train()
        error = error if trainer.is_fsdp_enabled else raised_by(trainer.train)
        trainer.save_model()
    return error


@pytest.mark.parametrize("name", [FSDP2, ZERO2, ZERO3])
def test_an_early_optimizer_or_a_second_training_is_refused_and_loses_nothing(ranks, tmp_path, name):
    message = "make it in create_optimizer" if name == "fsdp2" else "has trained this model already"
    assert all(message in error for error in ranks(sp=2).run(out_of_order, launcher(name), tmp_path))
    assert not torch.equal(saved_in(tmp_path).lm_head.weight, tiny().lm_head.weight)
