"""Trainer and recipes keep `parallelize`'s memory options, and take the same steps with them."""

import json
from unittest.mock import patch

import pytest
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import seqshard
from seqshard.errors import RecipeError
from seqshard.mixers.attention import mixer
from seqshard.parallel.layout import Layout
from seqshard.patches.activations import recompute, tiled_mlp
from seqshard.patches.activations.offload import Offloaded
from seqshard.patches.activations.tiled_attention import _Call
from seqshard.recipe.run import FineTuning
from tests.recipe.test_methods import recipe_for
from tests.support.chats import chat
from tests.support.launchers import FSDP2, ZERO3, launcher
from tests.support.memory_options import ALL_MEMORY_OPTIONS
from tests.support.models import tiny
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.support.reference import LOSS_TOLERANCE, assert_same_gradients
from tests.support.stages import steps_in_one_process, train_in_stages
from tests.support.training import assert_same_run

CHECKPOINTS = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
KEYS = [f"model.{name}={value}" for name, value in {**ALL_MEMORY_OPTIONS, "activation_checkpointing": True}.items()]


def counted(mesh, function, *args, **kwargs):
    """The function's result, and how often each piece of work was done."""
    with (
        patch.object(Layout, "cut", wraps=Layout.cut) as layouts,
        patch.object(recompute, "attend_across_shards", wraps=recompute.attend_across_shards) as attentions,
        patch.object(mixer, "attend_across_shards", attentions),
        patch.object(_Call, "attend", autospec=True, side_effect=_Call.attend) as in_groups,
        patch.object(tiled_mlp, "run_in_tiles", wraps=tiled_mlp.run_in_tiles) as tiles,
        patch.object(Offloaded, "fetch", autospec=True, side_effect=Offloaded.fetch) as fetches,
    ):
        result = function(mesh, *args, **kwargs)
    calls = {"layouts": layouts, "attentions": attentions, "tiles": tiles, "fetches": fetches}
    counts = {name: spy.call_count for name, spy in calls.items()}
    return result, counts | {"attentions": attentions.call_count + in_groups.call_count}


def train_with_memory_options(mesh, model, folder):
    return train_in_stages(mesh, seqshard.parallelize(model, mesh, **ALL_MEMORY_OPTIONS), folder, **CHECKPOINTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sp", "dp", "pp"),
    [
        ("llama", 2, 1, 1),
        ("qwen3_moe", 1, 1, 2),
        pytest.param("llama", 2, 2, 1, marks=pytest.mark.exhaustive),
        pytest.param("qwen3_5_moe_text", 2, 1, 2, marks=pytest.mark.exhaustive),
        pytest.param("qwen3_5_moe_text", 1, 1, 3, marks=pytest.mark.exhaustive),
    ],
)
def test_steps_are_one_process_with_one_layout_and_one_attention_for_a_forward(ranks, tmp_path, family, sp, dp, pp):
    model = tiny(family)
    results, counts = zip(*ranks(sp, dp, pp).run(counted, train_with_memory_options, model, tmp_path), strict=True)
    trained = {name: weight for _, held in results for name, weight in held.items()}
    assert_same_run([(history, trained) for history, _ in results], model, steps_in_one_process(model, 2 * dp))

    forwards = -(-11 // (2 * dp))
    attentions = sum(name.endswith("self_attn") for name, _ in model.named_modules())
    assert [count["layouts"] for count in counts] == [forwards] * len(counts)
    assert sum(count["attentions"] for count in counts) == forwards * attentions * sp * dp
    assert counts[0]["tiles"] > 0 and counts[0]["fetches"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [FSDP2, pytest.param(*ZERO3.values, id=ZERO3.id, marks=[*ZERO3.marks, pytest.mark.exhaustive])]
)
def test_a_recipes_keys_change_the_work_and_not_the_weights(ranks, tmp_path, name):
    save_tiny(tmp_path, "llama")
    (tmp_path / "train.jsonl").write_text("\n".join(chat(f"Count to {n}", "1234"[:n]) for n in range(1, 5)))
    data = f"data.train={tmp_path}/train.jsonl", "data.max_length=64"
    steps = "train.max_steps=2", "train.accumulation_steps=1", "train.optimizer=sgd", "train.learning_rate=0.5"
    start = load_file(tmp_path / "model/model.safetensors")

    def run(folder, *keys):
        recipe = recipe_in(tmp_path, "smollm2-135m", *data, *steps, f"output_dir={tmp_path / folder}", *keys)
        message, counts = ranks(sp=2).run(counted, fine_tune, [recipe], name and launcher(name))[0]
        assert message is None
        return {
            key: end - start[key] for key, end in load_file(tmp_path / folder / "model.safetensors").items()
        }, counts

    (expected, plain), (actual, counts) = run("plain", "model.activation_checkpointing=false"), run("options", *KEYS)
    assert_same_gradients(actual, expected)
    assert counts["attentions"] == plain["attentions"]
    assert counts["tiles"] > plain["tiles"] == 0
    assert counts["fetches"] > plain["fetches"] == 0


def first_token(completion_ids):
    """A random model earns the recipes' own rewards alike in every response, which leaves GRPO no gradient."""
    return [tokens[0] / 100 for tokens in completion_ids]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "reward", "grpo", "ppo"])
def test_other_methods_log_the_same_steps(ranks, tmp_path, method):
    save_tiny(tmp_path, "llama")
    reward = [f"rl.reward_functions={__name__}:first_token", "rl.reward_weights=null"] if method == "grpo" else []

    def run(folder, *options):
        keys = [*reward, *options]
        recipe = recipe_for(tmp_path, method, f"output_dir={tmp_path / folder}", "train.optimizer=sgd", *keys)
        message, counts = ranks(sp=2).run(counted, fine_tune, [recipe])[0]
        assert message is None
        history = json.loads((recipe.output_dir / "trainer_state.json").read_text())["log_history"]
        return [entry[key] for entry in history if "grad_norm" in entry for key in ("loss", "grad_norm")], counts

    (expected, _), (actual, counts) = run("plain"), run("options", *KEYS, "model.tile_tokens=50")
    assert any(expected) and counts["tiles"] > 0 and counts["fetches"] > 0
    assert actual == pytest.approx(expected, rel=5e-5, abs=LOSS_TOLERANCE)


@pytest.mark.parametrize(("text", "value"), [("true", True), ("false", False), ("1", 1.0), ("0.25", 0.25)])
def test_a_recipe_tells_a_switch_from_a_share(tmp_path, text, value):
    read = recipe_in(tmp_path, "smollm2-135m", *KEYS, f"model.offload_activations={text}").model.offload_activations
    assert (read, type(read)) == (value, type(value))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("offload_activations=true", "Set model.activation_checkpointing"),
        ("keep_attention=true", "Set model.activation_checkpointing"),
        ("offload_activations=1.5", "a share from 0 to 1"),
        ("tile_tokens=0", "tile_tokens"),
    ],
)
def test_a_recipe_refuses_a_key_that_cannot_work(tmp_path, key, message):
    with pytest.raises(RecipeError, match=message):
        recipe_in(tmp_path, "smollm2-135m", "model.activation_checkpointing=false", f"model.{key}")


@pytest.mark.slow
def test_a_recipe_refuses_checkpointing_where_transformers_has_none(tmp_path):
    save_tiny(tmp_path, "llama")  # for its tokenizer
    config = AutoConfig.for_model("ctrl", vocab_size=512, n_embd=32, dff=32, n_layer=1)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    recipe = recipe_in(tmp_path, "smollm2-135m", "sp=1", "model.activation_checkpointing=true")
    with pytest.raises(RecipeError, match=r"Set model\.activation_checkpointing: false"):
        FineTuning(recipe, seqshard.init_mesh())
