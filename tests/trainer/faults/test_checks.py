"""What is checked before it can do harm: ids, the batches of an SP group, and numbers that are not finite."""

import pytest
import torch
import torch.distributed as dist

import seqshard
from seqshard.parallel.sync import raise_on_all_ranks
from tests.support.batches import collate, to_device
from tests.support.chats import byte_tokenizer
from tests.support.launchers import FSDP2, ZERO1, ZERO2, ZERO3, launched, launcher
from tests.support.methods import Judge, pairs, policy, prompts
from tests.support.models import VOCABULARY, tiny
from tests.support.samples import Image, sample
from tests.support.steps import raised_by
from tests.support.training import make_trainer

EXHAUSTIVE = pytest.mark.exhaustive
IDS = torch.arange(1, 13).view(2, 6)


def changed(tensor, value, place=(1, 4)):
    tensor = tensor.clone()
    tensor[place] = value
    return tensor


def errors_of(mesh, model, batches):
    """The last rank gets the second batch of each pair."""
    model, own = seqshard.parallelize(model.to(mesh.device).eval(), mesh), dist.get_rank() == mesh.world_size - 1
    return [raised_by(model, **to_device(pair[own], mesh.device)) for pair in batches]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"input_ids": changed(IDS, VOCABULARY), "labels": IDS}, "input_ids holds 67"),
        ({"input_ids": IDS, "labels": changed(IDS, -1), "attention_mask": (IDS > 2).long()}, "labels holds -1"),
        ({"input_ids": IDS, "shift_labels": changed(IDS, 99)}, "shift_labels holds 99"),
        ({"input_ids": changed(IDS, -3)}, "input_ids holds -3"),
        ({"input_ids": changed(IDS, 99), "output_log_probs": True}, "input_ids holds 99"),
        ({"input_ids": changed(IDS, 99), "use_cache": True}, "input_ids holds 99"),
    ],
)
def test_an_id_outside_the_vocabulary_is_named_with_its_position(ranks, batch, message):
    for (error,) in ranks(sp=2).run(errors_of, tiny(), [(batch, batch)]):
        assert error.startswith(f"BatchError: {message} at row 1, position 4, which is outside")


def loss_of(mesh, model, batch):
    return seqshard.parallelize(model.to(mesh.device), mesh)(**to_device(batch, mesh.device)).loss.item()


def test_a_label_that_is_no_target_may_be_anything(ranks):
    first = {"input_ids": IDS, "labels": changed(IDS, 999, (1, 0))}
    assert ranks(sp=2).run(loss_of, tiny(), first) == ranks(sp=2).run(loss_of, tiny(), {**first, "labels": IDS})


def test_the_part_in_which_two_ranks_batches_differ_is_named_on_all(ranks):
    model = tiny()
    plain = {"input_ids": IDS, "labels": IDS}
    embedded = {"inputs_embeds": model.model.embed_tokens(IDS).detach(), "labels": IDS}
    differences = {
        "shape": (plain, {"input_ids": IDS[:1], "labels": IDS[:1]}),
        "input_ids": (plain, {**plain, "input_ids": changed(IDS, 0)}),
        "labels": (plain, {**plain, "labels": changed(IDS, -100)}),
        "attention_mask": (plain, {**plain, "attention_mask": (IDS < 12).long()}),
        "documents or position_ids": (plain, {**plain, "position_ids": IDS.sub(1) % 3}),
        "inputs_embeds": (embedded, {**embedded, "inputs_embeds": changed(embedded["inputs_embeds"], 1, (1, 4, 2))}),
        "other arguments": (plain, {**plain, "output_entropy": True}),
    }
    for errors in ranks(2, 2).run(errors_of, model, list(differences.values())):
        for part, error in zip(differences, errors, strict=True):
            assert f"ranks 2 and 3 differ in their {part}." in error


@pytest.mark.slow
@pytest.mark.extras
def test_pictures_that_differ_in_one_value_are_told_apart(ranks):
    batch = collate([sample("qwen2_vl", Image(2, 2), "a")])[0]
    other = {**batch, "pixel_values": changed(batch["pixel_values"], 0.123, (0, 1))}
    for (error,) in ranks(sp=2).run(errors_of, tiny("qwen2_vl"), [(batch, other)]):
        assert "differ in their images or videos" in error


def shared_errors(mesh, errors):
    def fail(error):
        with raise_on_all_ranks(seqshard.CheckpointError):
            if dist.get_rank() == 1:
                raise error

    return [raised_by(fail, error) for error in errors]


def test_a_rank_that_is_out_of_memory_is_so_to_the_others_too(ranks):
    errors = MemoryError(), RuntimeError("can't allocate memory"), ValueError("the sample 'out of memory'")
    assert ranks(sp=2).run(shared_errors, errors)[0] == [
        "OutOfMemoryError: Rank 1: MemoryError",
        "OutOfMemoryError: Rank 1: can't allocate memory",
        "CheckpointError: the sample 'out of memory'",
    ]


class InfiniteOnOneReplica(seqshard.Trainer):
    """Its gradients stay finite."""

    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) + (torch.inf if self.mesh.dp_rank else 0)


def spoil_the_gradient(mesh, model):
    def hook(_, __, output):
        if output.requires_grad and dist.get_rank() == mesh.world_size - 1:
            output.register_hook(lambda gradient: gradient * torch.nan)

    model.model.norm.register_forward_hook(seqshard.token_wise(hook))


def first_step(mesh, environment, model, folder, kind=None, trainer=None, **arguments):
    """The error, after which the model is saved as it then is."""
    with launched(environment):
        if kind is None or isinstance(kind, str):
            spoil_the_gradient(mesh, model)
        kind = getattr(seqshard, kind) if isinstance(kind, str) else kind
        made = make_trainer(mesh, model, folder, trainer, kind, save_strategy="steps", save_steps=1, **arguments)
        error = raised_by(made.train)
        made.save_model()
    return error


def assert_no_step(errors, name, model, folder):
    assert all(error.startswith(f"NonFiniteError: The {name} is ") and "in step 1," in error for error in errors)
    assert not list(folder.glob("checkpoint-*"))
    torch.testing.assert_close(type(model).from_pretrained(folder).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", FSDP2, ZERO2, ZERO3, pytest.param("zero1", marks=[*ZERO1.marks, EXHAUSTIVE])])
@pytest.mark.parametrize("precision", ["bf16", pytest.param("no", marks=EXHAUSTIVE)])
def test_a_gradient_that_is_not_finite_on_one_rank_stops_all_before_the_step(ranks, tmp_path, name, precision):
    model = tiny().bfloat16().float()  # ZeRO rounds the weights
    errors = ranks(sp=2).run(first_step, launcher(name, precision=precision), model, tmp_path)
    assert_no_step(errors, "gradient's norm", model, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", FSDP2, ZERO2, pytest.param("zero3", marks=[*ZERO3.marks, EXHAUSTIVE])])
def test_so_does_one_replicas_loss(ranks, tmp_path, name):
    errors = ranks(dp=2).run(first_step, launcher(name), model := tiny(), tmp_path, InfiniteOnOneReplica)
    assert_no_step(errors, "loss", model, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [{"max_grad_norm": 0}, {}])
def test_so_it_does_in_stages_and_without_clipping(ranks, tmp_path, arguments):
    errors = ranks(pp=2).run(first_step, {}, model := tiny(), tmp_path, **arguments)
    assert_no_step(errors, "gradient's norm", model, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["GRPOTrainer", "PPOTrainer", "DPOTrainer"])
def test_so_it_does_for_preferences_and_rewards(ranks, tmp_path, kind):
    online = {"train_dataset": prompts(), "num_samples": 2, "max_new_tokens": 3, "rewards": [Judge()]}
    options = {"train_dataset": pairs()} if kind == "DPOTrainer" else online
    options |= {"processing_class": byte_tokenizer(), "data_collator": None}
    errors = ranks(sp=2).run(first_step, {}, model := policy(), tmp_path, kind, options)
    assert_no_step(errors, "gradient's norm", model, tmp_path)


def steps_with_a_loss_scale(mesh, model, folder):
    with launched({}):
        spoil_the_gradient(mesh, model)
        trainer = make_trainer(mesh, model, folder, max_steps=2)
        # accelerate makes no scaler on a CPU.
        trainer.accelerator.scaler = torch.amp.GradScaler(mesh.device.type, init_scale=1024)
        trainer.train()
        return trainer.accelerator.scaler.get_scale(), model.cpu().state_dict()


@pytest.mark.slow
def test_under_a_loss_scale_such_a_step_is_skipped_as_usual(ranks, tmp_path):
    for scale, weights in ranks(sp=2).run(steps_with_a_loss_scale, model := tiny(), tmp_path):
        assert scale == 256
        torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=0)


def overflowing(mesh, model, folder):
    with launched({}):
        trainer = make_trainer(mesh, model, folder, max_steps=1, save_strategy="steps")
        trainer.create_optimizer().register_step_post_hook(lambda *_: trainer.model.lm_head.weight.data.mul_(torch.inf))
        return raised_by(trainer.train), raised_by(trainer.save_model)


@pytest.mark.slow
def test_weights_that_a_step_has_overflowed_are_not_saved(ranks, tmp_path):
    for errors in ranks(sp=2).run(overflowing, tiny(), tmp_path):
        assert all(error.startswith("CheckpointError: lm_head.weight is not finite after step 1") for error in errors)
    assert not list(tmp_path.iterdir())
