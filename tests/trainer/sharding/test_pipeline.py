"""With its layers split over ranks, `seqshard.Trainer` takes one process's steps and saves a stock model."""

import copy
from functools import partial
from itertools import product

import pytest
import torch
from safetensors import safe_open

import seqshard
from tests.support.batches import make_documents
from tests.support.launchers import FSDP2, ZERO2, launched, launcher
from tests.support.models import auto_class, tiny, with_lora
from tests.support.reference import LOSS_TOLERANCE, losses, relative_error, token_accuracy
from tests.support.samples import mixed_samples
from tests.support.stages import (
    assert_trains_as_one_process,
    saved_state,
    staged_trainer,
    steps_in_one_process,
    train_in_stages,
)
from tests.support.steps import raised_by
from tests.support.training import DOCUMENTS, LEARNING_RATE, NormalisedSGD, OwnLoss

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("sp", "dp"), [(1, 1), (2, 1), (1, 2)])
@pytest.mark.parametrize("model_type", ["deepseek_v4", "llama"])
@pytest.mark.exhaustive
def test_weights_after_sgd_steps_are_one_process(ranks, tmp_path, model_type, sp, dp):
    """Every micro-batch has another length, and the epoch's end leaves a replica empty."""
    model = tiny(model_type, tie_word_embeddings=model_type == "llama")
    assert_trains_as_one_process(ranks(sp, dp, pp=2), model, tmp_path, form="packed" if dp == 1 else "left_padded")
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert model_type != "llama" or "lm_head.weight" not in file.keys()  # noqa: SIM118 (not a dict)


@pytest.mark.parametrize(
    ("model_type", "sp", "pp", "forwards", "reentrant"),
    [
        ("deepseek_v4", 1, 4, 5, True),
        pytest.param("deepseek_v4", 1, 3, 1, False, marks=pytest.mark.exhaustive),
        ("qwen3_moe", 1, 3, 4, True),  # the middle stage has no router
        ("qwen3_5_moe_text", 2, 2, 3, False),
        ("gpt_oss", 2, 2, 1, True),
    ],
)
def test_any_number_of_stages_and_micro_batches_with_checkpointing(
    ranks, tmp_path, model_type, sp, pp, forwards, reentrant
):
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    model = tiny(model_type, tie_word_embeddings=True)
    assert_trains_as_one_process(ranks(sp, pp=pp), model, tmp_path, forwards=forwards, **options)


@pytest.mark.parametrize("dense_layers", [[0], [1, 2]])
def test_the_aux_loss_and_the_load_cover_the_routers_of_all_stages(ranks, tmp_path, dense_layers):
    model = tiny("qwen3_moe", mlp_only_layers=dense_layers)
    results = assert_trains_as_one_process(ranks(dp=2, pp=2), model, tmp_path, ranges=[(0, 1), (1, 3)])
    _, _, balances, loads = zip(losses(model, DOCUMENTS[:4]), losses(model, DOCUMENTS[4:8]), strict=True)
    load = sum(loads) / sum(loads).float().mean(1, keepdim=True)
    for (first, *_), _ in results:
        assert first["balance_loss"] == pytest.approx(sum(balances).item() / 2, abs=LOSS_TOLERANCE)
        assert (first["expert_load_min"], first["expert_load_max"]) == pytest.approx(
            (load.min().item(), load.max().item())
        )


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_vl"])
def test_the_first_stage_alone_holds_and_trains_the_vision_encoder(ranks, tmp_path, model_type):
    model, documents = tiny(model_type, num_hidden_layers=3), list(mixed_samples(model_type))
    results = assert_trains_as_one_process(ranks(2, pp=2), model, tmp_path, documents)
    assert [any(".visual." in name for name in held) for _, held in results] == [True, True, False, False]


@pytest.mark.extras
def test_an_adapter_is_saved_in_full(ranks, tmp_path):
    model = with_lora(tiny(tie_word_embeddings=True), target_modules="all-linear", modules_to_save=["norm"])
    assert_trains_as_one_process(ranks(dp=2, pp=2), model, tmp_path)


@pytest.mark.parametrize("trained", ["layers.0.", "layers.1.", "embed_tokens"])
def test_a_stage_may_have_nothing_to_train(ranks, tmp_path, trained):
    model = tiny()
    for name, weight in model.named_parameters():
        weight.requires_grad_(trained in name)
    assert_trains_as_one_process(ranks(dp=2, pp=2), model, tmp_path)


def with_own_optimizer(mesh, model, folder):
    model.model.layers[0].mlp.unused = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.5, weight_decay=0.1)
    train_in_stages(mesh, model, folder, trainer={"optimizers": (optimizer, None)}, max_steps=2)
    assert set(optimizer.param_groups[0]["params"]) <= set(model.parameters())
    assert not any(optimizer.state.get(weight) for name, weight in model.named_parameters() if "unused" in name)
    return model.state_dict()


def test_a_scripts_optimizer_steps_a_tied_weight_once_and_an_unused_one_never(ranks, tmp_path):
    model = tiny(tie_word_embeddings=True)
    results = ranks(dp=2, pp=2).run(with_own_optimizer, model, tmp_path)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.5, weight_decay=0.1)
    for step in (DOCUMENTS[:8], DOCUMENTS[8:]):
        summed, targets, *_ = losses(model, step)
        (summed / targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.5)
        optimizer.step()
        optimizer.zero_grad()
    for held in results:
        for name in held.keys() & model.state_dict().keys():
            torch.testing.assert_close(held[name], model.state_dict()[name])


class OwnOptimizer(seqshard.Trainer):
    def create_optimizer(self):
        self.optimizer = torch.optim.SGD(self.model.parameters(), LEARNING_RATE)


def test_a_tied_weight_stays_tied_when_a_subclass_makes_the_optimizer(ranks, tmp_path):
    assert_trains_as_one_process(ranks(pp=2), tiny(tie_word_embeddings=True), tmp_path, kind=OwnOptimizer)


def train_normalised(mesh, folder, each):
    own = {"optimizer_cls_and_kwargs": (NormalisedSGD, {"lr": 0.1, "each": each})}
    run = partial(train_in_stages, mesh, tiny(), folder, trainer=own)
    return run()[1] if each else raised_by(run)


def test_an_optimizer_may_take_a_statistic_of_each_weight_but_not_of_all(ranks, tmp_path):
    (expected,) = ranks().run(train_normalised, tmp_path / "one", each=True)
    first, last = ranks(pp=2).run(train_normalised, tmp_path / "two", each=True)
    torch.testing.assert_close(first | last, dict(expected))
    for error in ranks(pp=2).run(train_normalised, tmp_path / "refused", each=False):
        assert "NormalisedSGD takes other steps on a stage's weights" in error


class Halving(torch.optim.Optimizer):
    """A wrapper that, like Lookahead, changes the weights after the inner optimizer's step."""

    def __init__(self, optimizer):
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self.optimizer = optimizer

    @torch.no_grad()
    def step(self, closure=None):
        self.optimizer.step()
        for weight in self.param_groups[0]["params"]:
            weight /= 2


class ScheduleFree(torch.optim.SGD):
    def eval(self):
        """Such an optimizer puts its averaged weights into the model here."""


def train_a_loaded_stage(mesh, folder, kind, is_refused=False):
    model = seqshard.load_stage(auto_class("llama").from_pretrained, folder / "start", mesh=mesh)
    optimizer = Halving(torch.optim.SGD(model.parameters())) if kind is Halving else kind(model.parameters())
    run = partial(train_in_stages, mesh, model, folder / str(mesh.pp_size), trainer={"optimizers": (optimizer, None)})
    return raised_by(run) if is_refused else run()[1]


def test_a_scripts_optimizer_is_judged_alike_on_stages_that_hold_meta_weights(ranks, tmp_path):
    tiny().save_pretrained(tmp_path / "start")
    (expected,) = ranks().run(train_a_loaded_stage, tmp_path, torch.optim.Adadelta)
    first, last = ranks(pp=2).run(train_a_loaded_stage, tmp_path, torch.optim.Adadelta)
    torch.testing.assert_close(first | last, dict(expected))
    for kind, message in [(Halving, "Halving cannot be tried"), (ScheduleFree, "changes weights outside its step")]:
        assert all(message in error for error in ranks(pp=2).run(train_a_loaded_stage, tmp_path, kind, True))


def evaluate(mesh, model, folder, documents):
    return staged_trainer(mesh, model, folder, documents, per_device_eval_batch_size=1).evaluate(range(len(documents)))


def test_an_evaluation_of_many_lengths_gives_the_means_over_all_targets_on_every_rank(ranks, tmp_path):
    model, documents = tiny("deepseek_v4"), make_documents([3 + 7 * index % 23 for index in range(19)])
    with torch.no_grad():
        summed, targets, *_ = losses(model, documents)
    for metrics in ranks(dp=2, pp=2).run(evaluate, model, tmp_path, documents):
        assert metrics["eval_loss"] == pytest.approx(summed.item() / targets, abs=LOSS_TOLERANCE)
        assert metrics["eval_token_accuracy"] == pytest.approx(token_accuracy(model, documents))


@pytest.mark.parametrize(
    ("model_type", "dtype", "autocast"),
    [
        # transformers 5.17 loads DeepSeek-V4 in mixed dtypes, which need autocast.
        pytest.param(*case, marks=[pytest.mark.recent] if case == ("deepseek_v4", torch.bfloat16, False) else [])
        for case in product(["deepseek_v4", "olmo2"], [torch.bfloat16, torch.float32], [True, False])
    ],
)
def test_in_any_precision_the_split_changes_no_bit(ranks, tmp_path, model_type, dtype, autocast):
    tiny(model_type).save_pretrained(tmp_path / "start")
    model = auto_class(model_type).from_pretrained(tmp_path / "start", dtype=dtype)
    options = {"bf16": autocast, "max_grad_norm": 0}
    ((logs, expected),) = ranks().run(train_in_stages, model, tmp_path / "one", **options)
    for history, held in ranks(pp=2).run(train_in_stages, model, tmp_path, **options):
        assert [entry["loss"] for entry in history] == pytest.approx([entry["loss"] for entry in logs])
        assert [name for name in held if not torch.equal(held[name], expected[name])] == []


def refusal(mesh, model, folder, environment=None, late_adapter=False, **options):
    with launched(environment or {}):
        if late_adapter:
            model = with_lora(seqshard.parallelize(model, mesh), target_modules=["q_proj"])
        return raised_by(staged_trainer, mesh, model, folder, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": OwnLoss}, "a compute_loss of your own"),
        ({"optim": "lomo"}, "changes the weights during backward"),
        ({"fp16": True}, "use bf16"),
        pytest.param({"late_adapter": True}, "apply PEFT before parallelize", marks=pytest.mark.extras),
    ],
)
def test_settings_that_would_not_be_exact_are_refused(ranks, tmp_path, options, message):
    for error in ranks(pp=2).run(refusal, tiny(), tmp_path, **options):
        assert error.startswith("ValueError") and message in error


@pytest.mark.parametrize("name", [FSDP2, ZERO2])
def test_sharded_weights_are_refused(ranks, tmp_path, name):
    for error in ranks(pp=2).run(refusal, tiny(), tmp_path, launcher(name)):
        assert "a weight belongs to one stage" in error


def save_merged(mesh, model, folder, environment):
    with launched(environment):
        trainer = staged_trainer(mesh, model, folder)
        trainer.model = model.merge_and_unload()
        return raised_by(trainer.save_model)


@pytest.mark.extras
@pytest.mark.parametrize("pp", [1, 2])
def test_a_model_that_replaced_the_trained_one_is_not_saved_in_part(ranks, tmp_path, pp):
    model, environment = with_lora(tiny(), target_modules=["q_proj"]), launcher("fsdp2") if pp == 1 else {}
    for error in ranks(2 // pp, pp=pp).run(save_merged, model, tmp_path, environment):
        assert error.startswith("CheckpointError: trainer.model was replaced")


def freeze_late(mesh, model, folder):
    trainer = staged_trainer(mesh, model, folder)
    model.get_input_embeddings().requires_grad_(False)
    return raised_by(trainer.train)


def test_freezing_one_end_of_a_tied_weight_raises_on_every_rank(ranks, tmp_path):
    for error in ranks(pp=3).run(freeze_late, tiny(num_hidden_layers=3, tie_word_embeddings=True), tmp_path):
        assert "model.embed_tokens.weight is tied to the head, but only one" in error


def load_and_train(mesh, folder):
    model = seqshard.load_stage(auto_class("llama").from_pretrained, folder / "start", mesh=mesh)
    model.resize_token_embeddings(model.config.vocab_size - 1)
    train_in_stages(mesh, model, folder, trainer={"mesh": None})


@pytest.mark.parametrize("tied", [True, False])
def test_trainer_takes_its_mesh_from_a_loaded_stage(ranks, tmp_path, tied):
    model = tiny(num_hidden_layers=3, tie_word_embeddings=tied, vocab_size=tiny().config.vocab_size + 1)
    model.save_pretrained(tmp_path / "start")
    ranks(pp=3).run(load_and_train, tmp_path)
    model.resize_token_embeddings(model.config.vocab_size - 1)
    saved, (_, expected) = saved_state(tmp_path, model), steps_in_one_process(model, 2)
    assert max(relative_error(saved[name], weight) for name, weight in expected.items()) < 1e-5


def train_on_own_order(mesh, model, folder):
    order = list(range(len(DOCUMENTS)))[:: -1 if mesh.pp_rank else 1]
    return raised_by(staged_trainer(mesh, model, folder, trainer={"train_dataset": order}).train)


def test_stages_with_different_batches_raise_on_every_rank(ranks, tmp_path):
    for error in ranks(2, pp=2).run(train_on_own_order, tiny(), tmp_path):
        assert error.startswith("BatchError: The stages of one replica were given different batches")


class _FailOnce:
    def __init__(self, call):
        self.left = call

    def __call__(self, *arguments):
        self.left -= 1
        if not self.left:
            raise MemoryError("no room")


def fail_and_train_again(mesh, model, folder, layer, in_backward):
    mlp = model.model.layers[layer].mlp
    (mlp.register_full_backward_hook if in_backward else mlp.register_forward_hook)(_FailOnce(2))
    trainer, before = staged_trainer(mesh, model, folder, gradient_accumulation_steps=4), copy.deepcopy(model)
    error = raised_by(trainer.train)
    assert all(map(torch.equal, before.parameters(), model.cpu().parameters()))
    model.to(mesh.device)
    trainer.train()
    trainer.save_model()
    return error


@pytest.mark.parametrize(("layer", "in_backward"), [(0, False), (0, True), (1, True), (2, False)])
def test_an_error_in_one_stage_reaches_all_and_leaves_the_run_able_to_go_on(ranks, tmp_path, layer, in_backward):
    model = tiny(num_hidden_layers=3)
    errors = ranks(pp=3).run(fail_and_train_again, model, tmp_path, layer, in_backward)
    assert errors.pop(layer) == "MemoryError: no room"
    assert errors == [f"RuntimeError: Rank {layer}, in stage {layer}, failed: no room"] * 2
    saved, (_, expected) = saved_state(tmp_path, model), steps_in_one_process(model, 2, 4)
    assert max(relative_error(saved[name], weight) for name, weight in expected.items()) < 1e-5
