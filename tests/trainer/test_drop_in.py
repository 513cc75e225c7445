"""TRL's `SFTTrainer` with the mixin, and a plain accelerate loop, take one process's steps."""

import copy

import pytest
import torch
import transformers
from accelerate import Accelerator, ParallelismConfig
from accelerate.state import AcceleratorState
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import seqshard
from seqshard.trainer.checks import check_settings
from seqshard.trainer.sharding.select import switch_fsdp_on
from tests.support.batches import to_device
from tests.support.chats import byte_tokenizer
from tests.support.launchers import FSDP2, assert_sharded, launched, launcher, scale_down
from tests.support.models import auto_class, tiny
from tests.support.reference import (
    LOSS_TOLERANCE,
    assert_same_gradients,
    document_statistics,
    losses,
    reference_step,
    token_accuracy,
)
from tests.support.steps import raised_by
from tests.support.training import (
    DOCUMENTS,
    LEARNING_RATE,
    MAX_NORM,
    SAMPLES,
    SHUFFLED,
    Collator,
    assert_same_run,
    make_trainer,
    one_process,
    packed,
    sgd_step,
)


def train_with_trl(mesh, environment, model, folder, parallelized=False, **settings):
    import trl
    from datasets import Dataset

    class SFTTrainer(seqshard.Trainer, trl.SFTTrainer):
        pass

    with launched(environment):
        steps = {"optim": "sgd", "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "logging_steps": 1}
        batches = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
        options = {"use_cpu": mesh.device.type == "cpu", "bf16": False, "max_grad_norm": MAX_NORM, "save_steps": 1}
        args = trl.SFTConfig(str(folder), disable_tqdm=True, **{**steps, **batches, **options, **settings})
        data = Dataset.from_list(SAMPLES)
        model = seqshard.parallelize(model, mesh) if parallelized else model
        trainer = SFTTrainer(model, args, train_dataset=data, processing_class=byte_tokenizer(), mesh=mesh)
        scale_down(trainer)
        metrics = trainer.evaluate(data)
        trainer.train()
        trainer.save_model()
        assert_sharded(trainer)
    return [entry for entry in trainer.state.log_history if "loss" in entry], metrics


def assert_trl_run(results, model, folder, expected):
    saved = auto_class(model.config.model_type).from_pretrained(folder).state_dict()
    assert_same_run([(history, saved) for history, _ in results], model, expected)


def tiny_for_trl(model_type="llama", **overrides):
    return tiny(model_type, vocab_size=len(byte_tokenizer()), **overrides)


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ddp", {}),
        ("ddp", {"padding_free": True, "max_length": None, "parallelized": True}),
        ("fsdp2", {"packing": True, "max_length": 32}),
        ("zero3", {}),
    ],
)
def test_trl_steps_and_logs_equal_one_process(ranks, tmp_path, name, settings):
    """A step takes all the samples, however TRL packs them."""
    model = tiny_for_trl()
    results = ranks(2, 2).run(train_with_trl, launcher(name), model, tmp_path, **settings)
    assert_trl_run(results, model, tmp_path, one_process(model, SHUFFLED, len(DOCUMENTS)))
    (first, _), metrics = results[0]
    _, entropies, targets = zip(*(document_statistics(model, one) for one in DOCUMENTS), strict=True)
    expected = {
        "entropy": torch.cat(entropies).sum().item() / sum(targets),
        "mean_token_accuracy": token_accuracy(model, DOCUMENTS),
    }
    assert {key: first[key] for key in expected} == pytest.approx(expected, abs=LOSS_TOLERANCE)
    assert {key: metrics[f"eval_{key}"] for key in expected} == pytest.approx(expected, abs=LOSS_TOLERANCE)


@pytest.mark.slow
@pytest.mark.extras
def test_trls_dft_loss_and_aux_loss_coefficient_are_honoured(ranks, tmp_path):
    model = tiny_for_trl("qwen3_moe", output_router_logits=False)
    settings = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1, "num_train_epochs": 1}
    # This loss has so small a gradient that, at the usual rate, fp32 would round the weights' change by the limit.
    settings["learning_rate"] = 16 * LEARNING_RATE
    results = ranks(2, 2).run(
        train_with_trl, {}, model, tmp_path, loss_type="dft", router_aux_loss_coef=0.3, **settings
    )
    expected = copy.deepcopy(model)
    log_probs, _, targets = zip(*(document_statistics(expected, one) for one in DOCUMENTS), strict=True)
    weighed = -(torch.cat(log_probs) * torch.cat(log_probs).detach().exp()).sum() / sum(targets)
    kept = [one for one in DOCUMENTS if (one.labels != -100).any()]  # TRL drops the others
    log = sgd_step(expected, weighed + 0.3 * losses(expected, kept).balance, settings["learning_rate"])
    assert_trl_run(results, model, tmp_path, ([log], expected.state_dict()))


@pytest.mark.slow
@pytest.mark.extras
def test_a_mixture_of_classes_that_would_lose_a_loss_is_refused():
    import trl

    with pytest.raises(TypeError, match=r"seqshard\.Trainer before SFTTrainer"):
        type("Mixed", (trl.SFTTrainer, seqshard.Trainer), {})
    with pytest.raises(TypeError, match=r"seqshard\.Trainer before DPOTrainer"):
        type("Mixed", (trl.DPOTrainer, seqshard.Trainer), {})
    with pytest.raises(TypeError, match=r"seqshard\.DPOTrainer has a loss of its own"):
        type("Mixed", (seqshard.DPOTrainer, trl.DPOTrainer), {})
    with pytest.raises(TypeError, match=r"Use seqshard\.DistillationTrainer"):
        type("Mixed", (seqshard.Trainer, trl.DistillationTrainer), {})


def test_another_subclass_of_trainer_mixes_in_unless_it_has_its_own_loss():
    plain = type("Plain", (transformers.Trainer,), {})
    assert issubclass(type("Mixed", (seqshard.Trainer, plain), {}), plain)
    with pytest.raises(TypeError, match="Own has a loss of its own"):
        type("Mixed", (seqshard.Trainer, type("Own", (transformers.Trainer,), {"compute_loss": print})), {})


def plain_loop(mesh, environment, model, epochs=2):
    """accelerate does the wrapping. Gives the losses and, on rank 0, the weights."""
    with launched(environment):
        on_cpu = mesh.device.type == "cpu"
        accelerator = Accelerator(cpu=on_cpu)
        if on_cpu and "ACCELERATE_USE_FSDP" in environment:
            switch_fsdp_on(accelerator)
        loader = DataLoader(SAMPLES, batch_size=2, shuffle=True, collate_fn=Collator("left_padded"))
        loader, model = seqshard.replica_loader(loader, mesh, seed=42), seqshard.parallelize(model, mesh)
        optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        logs = []
        for batch in (batch for _ in range(epochs) for batch in loader):
            accelerator.backward(loss := model(**batch).loss)
            accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
            logs.append(loss.item())
        return logs, type(model).__name__, accelerator.get_state_dict(model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("name", ["ddp", FSDP2])
def test_a_plain_accelerate_loop_steps_as_one_process(ranks, name, tied):
    model = tiny(tie_word_embeddings=tied)
    (logs, kind, weights), *_ = ranks(2, 2).run(plain_loop, launcher(name), model)
    expected_logs, expected = one_process(model, SHUFFLED, 4)
    assert kind.startswith("FSDP" if name == "fsdp2" else "DistributedDataParallel")
    assert logs == pytest.approx([loss for loss, _ in expected_logs], abs=LOSS_TOLERANCE)
    start = model.state_dict()
    assert_same_gradients(*({key: end[key].cpu() - start[key] for key in start} for end in (weights, expected)))


def head_loss_under_fsdp(mesh, model, batch):
    """As accelerate's bf16 policy has it, on a head that is a unit of its own."""
    policy = MixedPrecisionPolicy(output_dtype=torch.bfloat16)
    fully_shard(
        seqshard.parallelize(model.to(mesh.device), mesh).lm_head, mesh=mesh.device_mesh["sp"], mp_policy=policy
    )
    fully_shard(model, mesh=mesh.device_mesh["sp"])
    (loss := model(**to_device(batch, mesh.device)).loss).backward()
    return loss.item(), {name: weight.grad.full_tensor().cpu() for name, weight in model.named_parameters()}


def test_an_output_dtype_on_the_head_does_not_round_the_loss(ranks):
    (loss, gradients), _ = ranks(sp=2).run(head_loss_under_fsdp, tiny(), packed(DOCUMENTS))
    expected_loss, expected = reference_step(tiny(), DOCUMENTS)
    assert loss == pytest.approx(expected_loss, abs=LOSS_TOLERANCE)
    assert_same_gradients(gradients, expected)


def test_a_loader_that_splits_by_rank_is_refused():
    mesh = seqshard.init_mesh()
    with pytest.raises(ValueError, match="already splits its data by rank"):
        seqshard.replica_loader(DataLoader(SAMPLES, sampler=DistributedSampler(SAMPLES)), mesh)
    with pytest.raises(ValueError, match="Give the DataLoader a batch_size"):
        seqshard.replica_loader(DataLoader(SAMPLES, batch_sampler=[[0]]), mesh)


def beside_accelerates_own(mesh, folder):
    with launched({}):
        model = seqshard.parallelize(tiny().to(mesh.device), mesh)
        trainer = make_trainer(mesh, model, folder)
        # accelerate takes this setting only together with FSDP2 on GPUs.
        AcceleratorState().parallelism_config = ParallelismConfig(cp_size=2)
        return raised_by(model, **to_device(packed(DOCUMENTS), mesh.device)), raised_by(check_settings, trainer)


def test_accelerates_own_context_parallelism_is_refused_in_a_plain_loop_and_by_trainer(ranks, tmp_path):
    for errors in ranks(sp=2).run(beside_accelerates_own, tmp_path):
        assert all("Remove it from parallelism_config" in error for error in errors)


def beside_a_blind_accelerator(mesh):
    with launched({"LOCAL_RANK": "-1"}):
        Accelerator()
        model = seqshard.parallelize(tiny().to(mesh.device), mesh)
        return raised_by(model, **to_device(packed(DOCUMENTS), mesh.device))


def test_an_accelerator_that_would_not_average_the_gradients_is_refused(ranks):
    assert all("accelerate sees 1" in error for error in ranks(sp=2).run(beside_a_blind_accelerator))
