"""A recipe's run from start to end: loading, being killed, resuming, its output folder, and LoRA."""

import json
import os
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from seqshard import init_mesh
from seqshard.errors import RecipeError
from seqshard.patches.lazy_weights import is_unread
from seqshard.recipe.data import Inputs
from seqshard.recipe.run import FineTuning
from seqshard.trainer.checkpoints import folders
from seqshard.trainer.output.model_files import holds_model
from tests.support.cases import exhaustive_except
from tests.support.chats import chat
from tests.support.launchers import FSDP2, ZERO3, launched, launcher
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.support.reference import LOSS_TOLERANCE, assert_same_gradients, mean_loss
from tests.support.runs import StopAfter
from tests.support.training import DOCUMENTS

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(tmp_path):
    """Two epochs of three steps, with two rows in each."""
    save_tiny(tmp_path, "llama", tie_word_embeddings=True)
    (tmp_path / "train.jsonl").write_text("\n".join(chat(f"Count to {n}", "123456"[:n]) for n in range(1, 7)))
    data = f"data.train={tmp_path}/train.jsonl", "data.max_length=64"
    steps = "train.epochs=2", "train.accumulation_steps=2", "train.save_steps=2", "train.optimizer=sgd"
    return partial(recipe_in, tmp_path, "smollm2-135m", *data, *steps)


def train(ranks, recipe, name=None, **options):
    (message,) = set(ranks.run(fine_tune, [recipe] * ranks.dp, name and launcher(name), **options))
    return message


def changes(folder, name):
    start, end = (load_file(folder / part / "model.safetensors") for part in ("model", name))
    return {key: end[key].float() - start[key] for key in start}


def history(folder):
    return json.loads((folder / "trainer_state.json").read_text())["log_history"]


def die():
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def die_in_a_step(trainer):
    trainer.model.model.norm.register_forward_hook(lambda *_: die() if trainer.state.global_step == 3 else None)


def die_in_a_save(trainer):
    write = trainer.checkpointer._write_shards
    trainer.checkpointer._write_shards = lambda staging: die() if trainer.state.global_step == 4 else write(staging)


def die_in_an_export(trainer):
    """Once half of the files are written."""
    write = trainer.checkpointer.exporter._write

    def write_and_die(folder, state):
        write(folder, state)
        if trainer.state.global_step == 4:
            os.truncate(folder / "model.safetensors", 1000)
            os.kill(os.getpid(), signal.SIGKILL)

    trainer.checkpointer.exporter._write = write_and_die


def stop_late(trainer):
    trainer.add_callback(StopAfter(5))


@pytest.mark.parametrize(("name", "kill"), [("fsdp2", die_in_a_save), ("ddp", die_in_a_step)])
def test_a_killed_run_resumes_by_the_same_command_and_ends_bit_for_bit_alike(ranks, tmp_path, recipe, name, kill):
    # bf16 weights, whose fp32 copies only the checkpoint holds.
    recipe = partial(recipe, "train.optimizer=adamw", "train.learning_rate=1e-3", "model.dtype=bfloat16")
    assert train(ranks(sp=2), recipe(f"output_dir={tmp_path}/unbroken"), name) is None
    with pytest.raises(AssertionError, match="the process died"):
        train(ranks(sp=2), recipe(), name, prepare=kill)
    left = [path.name for path in folders.checkpoint_folders(tmp_path / "out")]
    # The other rank may clear away what a save left.
    assert left == ["checkpoint-2"] or (kill is die_in_a_save and left == ["checkpoint-2", "checkpoint-4.unfinished"])
    assert not holds_model(tmp_path / "out")

    assert train(ranks(sp=2), recipe(), name) is None
    ours, unbroken = (load_file(tmp_path / folder / "model.safetensors") for folder in ("out", "unbroken"))
    assert all(torch.equal(ours[key], weight) and weight.dtype == torch.bfloat16 for key, weight in unbroken.items())
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"
    # The times of the first two steps are the killed run's.
    assert history(tmp_path / "out")[:2] == history(tmp_path / "out/checkpoint-2")
    assert [path.name for path in folders.checkpoint_folders(tmp_path / "out")] == ["checkpoint-2", "checkpoint-4"]


def test_a_run_killed_in_exporting_the_model_resumes_from_that_checkpoint(ranks, tmp_path, recipe):
    recipe = partial(recipe, "train.optimizer=adamw", "train.learning_rate=1e-3", "train.keep_checkpoints=1")
    assert train(ranks(sp=2), recipe(f"output_dir={tmp_path}/unbroken"), "fsdp2") is None
    with pytest.raises(AssertionError, match="the process died"):
        train(ranks(sp=2), recipe(), "fsdp2", prepare=die_in_an_export)
    earlier, last = (checkpoint.path for checkpoint in folders.complete_checkpoints(tmp_path / "out"))
    assert last.name == "checkpoint-4" and not holds_model(last) and not list(last.glob("model*.safetensors"))
    AutoModelForCausalLM.from_pretrained(earlier)
    with pytest.raises((OSError, ValueError)):
        AutoModelForCausalLM.from_pretrained(last)

    killed = history(last)
    assert train(ranks(sp=2), recipe("train.save_steps=5", "train.keep_checkpoints=2"), "fsdp2") is None
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("out", "unbroken")}) == 1
    assert history(tmp_path / "out")[:4] == killed
    assert [path.name for path in folders.checkpoint_folders(tmp_path / "out")] == ["checkpoint-4", "checkpoint-5"]
    assert not list(tmp_path.glob("out/**/*.unfinished"))


@pytest.mark.parametrize("streams", [False, True])
def test_a_stopped_run_goes_on_with_another_mesh_and_the_same_global_batch(ranks, tmp_path, recipe, streams):
    recipe = partial(recipe, *["data.streaming=true", "train.max_steps=6"] * streams)
    assert train(ranks(), recipe("sp=1", f"output_dir={tmp_path}/unbroken")) is None
    assert train(ranks(sp=2), recipe(), "fsdp2", prepare=stop_late) == "stopped"
    assert "accumulation steps) was 2, and is now 4" in train(ranks(2, 2), recipe())
    assert "train.learning_rate was 0.05, and is now 0.1" in train(ranks(sp=2), recipe("train.learning_rate=0.1"))
    assert train(ranks(2, 2), recipe("train.accumulation_steps=1")) is None
    assert_same_gradients(changes(tmp_path, "out"), changes(tmp_path, "unbroken"))
    assert history(tmp_path / "out")[:4] == history(tmp_path / "out/checkpoint-4")


def test_nothing_in_the_output_folder_is_lost_unasked(ranks, tmp_path, recipe):
    recipe, model = partial(recipe, "sp=1"), tmp_path / "out/model.safetensors"
    assert train(ranks(), recipe(), prepare=stop_late) == "stopped"
    assert "checkpoints of an unfinished run" in train(ranks(), recipe("resume=false"))
    text = (tmp_path / "train.jsonl").read_text()
    (tmp_path / "train.jsonl").write_text(text.replace("Count", "Tally"))
    assert "fingerprint was" in train(ranks(), recipe())
    (tmp_path / "train.jsonl").write_text(text)
    save_tiny(tmp_path / "other", "llama", tie_word_embeddings=True, hidden_size=24)
    assert "fingerprint of model.name was" in train(ranks(), recipe(f"model.name={tmp_path}/other/model"))
    assert train(ranks(), recipe()) is None
    finished = model.read_bytes()
    assert "already holds a model" in train(ranks(), recipe())

    # A run that is to replace the model starts anew, leaves it until the end, and can itself be resumed.
    again = recipe("overwrite=true", "train.learning_rate=0.1")
    assert train(ranks(), again, prepare=stop_late) == "stopped"
    assert model.read_bytes() == finished
    stopped = history(tmp_path / "out/checkpoint-4")
    assert train(ranks(), again) is None
    assert model.read_bytes() != finished and history(tmp_path / "out")[:4] == stopped
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


def test_a_checkpoint_that_is_passed_over_is_kept(ranks, tmp_path, recipe):
    recipe = recipe("sp=1")
    assert train(ranks(), recipe, prepare=stop_late) == "stopped"
    (tmp_path / "out/checkpoint-4/trainer_state.json").unlink()
    assert train(ranks(), recipe) is None
    assert len(list(tmp_path.glob("out/passed-over-checkpoint-4-*/state-00000.safetensors"))) == 1


def block_merging(trainer):
    (Path(trainer.args.output_dir) / "merged").touch()


@pytest.mark.extras
def test_the_adapter_outlives_a_merge_that_fails(ranks, tmp_path, recipe):
    with pytest.raises(AssertionError, match="NotADirectoryError"):
        train(ranks(), recipe("sp=1", "lora.rank=2", "lora.merge=true"), prepare=block_merging)
    assert holds_model(tmp_path / "out")


@pytest.mark.extras
def test_zero3_in_bf16_saves_the_recipes_dtype(ranks, tmp_path, recipe):
    assert ranks(sp=2).run(fine_tune, [recipe("train.max_steps=1")], launcher("zero3", precision="bf16")) == [None] * 2
    weights = load_file(tmp_path / "out/model.safetensors").values()
    assert all(weight.dtype == torch.float32 and (weight != weight.bfloat16()).any() for weight in weights)


def elements_held_after_loading(mesh, recipe, environment):
    with launched(environment):
        weights = list(FineTuning(recipe, mesh).model.parameters())
    return sum(getattr(weight, "ds_tensor", weight).numel() for weight in weights if not is_unread(weight))


@pytest.mark.parametrize("name", [FSDP2, ZERO3])
def test_loading_does_not_put_the_full_model_on_every_rank(ranks, tmp_path, recipe, name):
    full = AutoModelForCausalLM.from_pretrained(tmp_path / "model").num_parameters()
    held = ranks(2, 2).run(elements_held_after_loading, recipe(), launcher(name))
    assert held == [0 if name == "fsdp2" else full // 4] * 4


@pytest.mark.parametrize("name", exhaustive_except([FSDP2, ZERO3], "zero3"))
@pytest.mark.parametrize("model_type", exhaustive_except(["deepseek_v3", "qwen3_5_moe"], "qwen3_5_moe"))
@pytest.mark.exhaustive
def test_a_recipe_that_loads_in_shards_trains_the_model_of_one_process(ranks, tmp_path, recipe, name, model_type):
    """Their checkpoints hold each expert apart, and DeepSeek's a buffer that steers the routing."""
    save_tiny(tmp_path, model_type)
    recipe = partial(recipe, "train.max_steps=1", "train.accumulation_steps=1", "train.learning_rate=8")
    evaluated = f"data.eval={tmp_path}/train.jsonl", "data.max_length=128"
    assert train(ranks(), recipe("sp=1", "train.batch_size=2", f"output_dir={tmp_path}/one", *evaluated)) is None
    assert train(ranks(2, 2), recipe(*evaluated), name) is None
    assert_same_gradients(changes(tmp_path, "out"), changes(tmp_path, "one"))
    # So large a step magnifies the gradient's rounding, so the loss after it is compared on the same weights.
    onward = "sp=1", f"model.name={tmp_path}/out", f"output_dir={tmp_path}/onward"
    assert train(ranks(), recipe(*onward, *evaluated)) is None
    ours, before, after = (
        [log["eval_loss"] for log in history(tmp_path / one) if "eval_loss" in log] for one in ("out", "one", "onward")
    )
    assert ours == pytest.approx([before[0], after[0]], abs=LOSS_TOLERANCE)


@pytest.mark.extras
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("ddp", ["lora.modules_to_save=lm_head"]),
        ("fsdp2", ["lora.target_modules=q_proj,lm_head"]),
        ("zero3", []),
    ],
)
def test_a_lora_recipe_saves_the_adapter_of_one_process_and_a_merged_model(ranks, tmp_path, recipe, name, keys):
    from peft import PeftModel

    recipe = partial(recipe, "lora.rank=4", "train.max_steps=3", "train.learning_rate=0.5", *keys)
    assert train(ranks(), recipe("sp=1", f"output_dir={tmp_path}/one")) is None
    assert train(ranks(sp=2), recipe("lora.merge=true"), name) is None
    assert_same_gradients(*(load_file(tmp_path / folder / "adapter_model.safetensors") for folder in ("out", "one")))
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    before = mean_loss(base, DOCUMENTS).item()
    adapted = mean_loss(PeftModel.from_pretrained(base, tmp_path / "out"), DOCUMENTS).item()
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out/merged")
    assert mean_loss(merged, DOCUMENTS).item() == pytest.approx(adapted, abs=LOSS_TOLERANCE) != before
    assert merged.config.tie_word_embeddings == (not keys)
    assert AutoTokenizer.from_pretrained(tmp_path / "out/merged").chat_template


@pytest.mark.extras
@pytest.mark.parametrize("name", exhaustive_except([FSDP2, ZERO3], "zero3"))
def test_lora_on_bf16_weights_leaves_a_frozen_encoder_and_the_routers_alone(ranks, tmp_path, recipe, name):
    save_tiny(tmp_path, "qwen3_5_moe")
    keys = "lora.rank=2", "model.dtype=bfloat16", "vision.freeze_tower=true", "train.max_steps=1", "data.max_length=128"
    assert train(ranks(sp=2), recipe(*keys), name) is None
    adapter = load_file(tmp_path / "out/adapter_model.safetensors")
    assert all(weight.any() for weight in adapter.values())
    assert any("linear_attn" in key for key in adapter) and not any(
        "visual" in key or ".gate." in key for key in adapter
    )


@pytest.mark.extras
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["lora.rank=4", "lora.target_modules=v_proj,qproj"], r"has qproj, but no trained module.* q_proj"),
        (["lora.rank=4", "lora.target_modules=mlp"], "PEFT refuses the lora keys"),
        (["lora.merge=true"], "lora.merge is set, but LoRA is off"),
        (["train.report_to=tensorbord"], "has tensorbord, which transformers does not know"),
    ],
)
def test_a_key_that_cannot_work_is_refused_before_training(recipe, keys, message):
    with launched({}), pytest.raises(RecipeError, match=message):
        FineTuning(recipe("sp=1", *keys), init_mesh())


@pytest.mark.extras
def test_the_shipped_lora_recipe_trains_a_step(ranks, tmp_path):
    save_tiny(tmp_path, "qwen2")
    assert train(ranks(sp=4), recipe_in(tmp_path, "qwen2.5-72b-lora", "sp=4"), "fsdp2") is None
    assert all(weight.any() for weight in load_file(tmp_path / "out/adapter_model.safetensors").values())


def test_the_log_tells_how_full_the_rows_were_and_what_was_dropped(ranks, tmp_path, recipe):
    with (tmp_path / "train.jsonl").open("a") as file:
        file.write("\n" + chat("Count on", "1" * 64))
    keys = "train.accumulation_steps=3", "data.overlong=drop", "model.share_prefixes=false"
    recipe = recipe("train.max_steps=1", *keys)
    assert train(ranks(2, 2), recipe) is None
    tokens, log = sum(map(len, Inputs(recipe, False, print).documents())), history(tmp_path / "out")[0]
    assert log["packing_efficiency"] == pytest.approx(tokens / (6 * 64), abs=1e-4)
    assert log["samples_dropped"] == 1


def test_mixed_precision_stays_near_full_precision(ranks, tmp_path, recipe):
    losses = []
    for precision in ("none", "bf16"):
        keys = f"train.mixed_precision={precision}", f"data.eval={tmp_path}/train.jsonl", "overwrite=true"
        assert train(ranks(sp=2), recipe(*keys)) is None
        losses.append(history(tmp_path / "out")[-1]["eval_loss"])
    assert 0 < abs(losses[0] - losses[1]) < 0.05
