"""Documents beyond a model's context are refused, unless the recipe extends it. The saved config says what ran."""

import json
import shutil
from functools import partial

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

import seqshard
from seqshard.errors import RecipeError
from seqshard.recipe.architecture import load_pretrained
from seqshard.recipe.run import FineTuning
from seqshard.recipe.schema import load_recipe
from seqshard.trainer.export.configs import TrainedOn
from tests.support.chats import byte_tokenizer, turns
from tests.support.launchers import ZERO3, launcher
from tests.support.models import auto_class, tiny, tiny_config, with_lora
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.support.reference import LOSS_TOLERANCE
from tests.support.training import make_trainer

LIMIT, LENGTH = 32, 128
TEXT = "The river rises in the hills, and reaches the sea after many turns through the plain."
IDS = torch.tensor([[*byte_tokenizer()(TEXT).input_ids, 2]])
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": LIMIT}
PLAIN = {"rope_type": "default", "rope_theta": 1e4}
LLAMA3 = {**YARN, "rope_type": "llama3", "rope_theta": 1e4, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def recipe(tmp_path):
    save_tiny(tmp_path, "llama", max_position_embeddings=LIMIT)
    (tmp_path / "train.jsonl").write_text(json.dumps({"text": TEXT}))

    def make(*keys, name="smollm2-135m"):
        data = f"data.train={tmp_path}/train.jsonl", "data.eval=null", f"data.max_length={LENGTH}"
        return recipe_in(tmp_path, name, *data, "train.learning_rate=1e-3", "train.max_steps=1", *keys)

    return make


def run(pool, recipe, sharding=None, **options):
    (message,) = set(pool.run(fine_tune, [recipe], sharding and launcher(sharding), **options))
    return message


def first_log(folder):
    return json.loads((folder / "out/trainer_state.json").read_text())["log_history"][0]


def stock_loss(model, ids=IDS):
    return model(ids, labels=ids).loss.item()


def scaled_by_hand(folder, rope, positions=LENGTH):
    settings = {"rope_parameters": PLAIN | rope, "max_position_embeddings": positions}
    return AutoModelForCausalLM.from_pretrained(folder / "model", **settings)


def write(folder, record):
    (folder / "train.jsonl").write_text(json.dumps(record))


@pytest.mark.slow
@pytest.mark.parametrize("keys", [(), ("data.streaming=true",), ("data.overlong=truncate", "data.max_length=33")])
def test_a_longer_document_is_refused_with_the_key_to_set(ranks, tmp_path, recipe, keys):
    assert "the model's context is 32 tokens. Set model.rope_scaling=yarn" in run(ranks(2), recipe(*keys))
    assert not (tmp_path / "out/config.json").exists()


@pytest.mark.slow
def test_a_response_counts_towards_the_context(ranks, tmp_path, recipe):
    write(tmp_path, {"prompt": TEXT[:20]})
    message = run(ranks(2), recipe("lora.rank=null", name="smollm2-135m-grpo"))
    assert "has 21 tokens, and its response up to 16, but the model's context is 32" in message


@pytest.mark.slow
def test_a_long_row_of_short_documents_needs_no_key(ranks, tmp_path, recipe):
    (tmp_path / "train.jsonl").write_text("\n".join([json.dumps({"text": TEXT[: LIMIT - 2]})] * 4))
    assert run(ranks(2), recipe()) is None
    assert AutoConfig.from_pretrained(tmp_path / "out").max_position_embeddings == LIMIT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "rope", "positions", "way"),
    [
        (["model.rope_scaling=yarn"], YARN, LENGTH, "fsdp2"),
        pytest.param(["model.rope_scaling=yarn"], YARN, LENGTH, "zero3", marks=ZERO3.marks),
        (["model.rope_scaling=linear", "sp=1", "pp=2"], {"rope_type": "linear", "factor": 4.0}, LENGTH, None),
        (["model.rope_scaling=dynamic"], {"rope_type": "dynamic", "factor": 4.0}, LIMIT, None),
        (
            ["model.config.max_position_embeddings=100", "model.config.rope_parameters.rope_theta=1e6"],
            {"rope_theta": 1e6},
            100,
            None,
        ),
    ],
)
def test_the_run_and_the_saved_model_are_scaled_alike(ranks, tmp_path, recipe, keys, rope, positions, way):
    made = recipe(*keys, "train.learning_rate=0")
    assert run(ranks(sp=made.sp, pp=made.pp), made, way) is None

    expected, saved = scaled_by_hand(tmp_path, rope, positions), AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (saved.config.rope_parameters, saved.config.max_position_embeddings) == (PLAIN | rope, positions)
    for ids in (IDS[:, :9], IDS):
        assert torch.equal(saved(ids).logits, expected(ids).logits)
    assert first_log(tmp_path)["loss"] == pytest.approx(stock_loss(saved), abs=LOSS_TOLERANCE)
    assert abs(stock_loss(saved) - stock_loss(scaled_by_hand(tmp_path, {}))) > 100 * LOSS_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma3", "qwen2_5_vl", "qwen3_5_text", "deepseek_v4"])
def test_other_layouts_of_rope_train_as_they_are_saved(ranks, tmp_path, recipe, model_type):
    shutil.rmtree(tmp_path / "model")
    layers = {"num_hidden_layers": 1, "layer_types": ["heavily_compressed_attention"], "output_router_logits": False}
    save_tiny(tmp_path, model_type, max_position_embeddings=LIMIT, **layers if model_type == "deepseek_v4" else {})
    assert run(ranks(2), recipe("model.rope_scaling=yarn", "train.learning_rate=0")) is None

    source, saved = (auto_class(model_type).from_pretrained(tmp_path / name) for name in ("model", "out"))
    before, after = (model.config.get_text_config().rope_parameters for model in (source, saved))
    scaled = {"gemma3": "full_attention", "deepseek_v4": "compress"}.get(model_type)
    assert after == before | ({scaled: before[scaled] | YARN} if scaled else YARN)
    assert saved.config.get_text_config().max_position_embeddings == LENGTH
    assert first_log(tmp_path)["loss"] == pytest.approx(stock_loss(saved), abs=LOSS_TOLERANCE)
    assert abs(stock_loss(saved) - stock_loss(source)) > 10 * LOSS_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "reward"])
def test_the_reference_model_and_a_classifier_are_scaled_too(ranks, tmp_path, recipe, method):
    write(tmp_path, {"prompt": turns(TEXT), "chosen": turns("", "ok")[1:], "rejected": turns("", "never")[1:]})
    assert run(ranks(2), recipe("model.rope_scaling=yarn", "lora.rank=null", name=f"smollm2-135m-{method}")) is None
    if method == "dpo":  # log 2 only if the two models agree
        assert first_log(tmp_path)["loss"] == pytest.approx(0.693147, abs=LOSS_TOLERANCE)
    else:
        config = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out").config
        assert (config.num_labels, config.rope_parameters) == (1, PLAIN | YARN)


@pytest.mark.slow
@pytest.mark.extras
def test_an_adapter_is_loaded_with_the_scaling_however_it_is_loaded(ranks, tmp_path, recipe):
    from peft import AutoPeftModelForCausalLM, PeftModel

    keys = "lora.rank=2", "lora.merge=true", "train.learning_rate=0.05", "model.config.rms_norm_eps=0.01"
    assert run(ranks(2), recipe("model.rope_scaling=yarn", *keys)) is None

    out, base = tmp_path / "out", scaled_by_hand(tmp_path, YARN)
    for module in base.modules():
        module.variance_epsilon = 0.01
    expected = PeftModel.from_pretrained(base, out)(IDS).logits
    loads = (AutoModelForCausalLM, out), (AutoPeftModelForCausalLM, out), (AutoModelForCausalLM, out / "merged")
    for loader, folder in loads:
        torch.testing.assert_close(loader.from_pretrained(folder)(IDS).logits, expected, rtol=0, atol=1e-4)

    write(tmp_path, {"text": "Short"})
    assert run(ranks(2), recipe("lora.rank=2", "overwrite=true")) is None
    assert not list(out.glob("_base*")) and (tmp_path / "model/model.safetensors").exists()


def changed_config(folder, config, *keys):
    config.save_pretrained(folder / "model")
    return load_pretrained(AutoConfig, recipe_in(folder, "smollm2-135m", "data.max_length=512", *keys))


@pytest.mark.parametrize(
    ("kind", "rope", "positions", "factor", "saved_positions"),
    [
        ("yarn", YARN, 128, 16, 512),
        ("yarn", YARN, 32, 16, 512),  # as Qwen tells its users to write it
        ("linear", {"rope_type": "linear", "factor": 8.0}, 128, 32, 512),
        ("dynamic", {"rope_type": "dynamic", "factor": 4.0}, 32, 16, 32),
    ],
)
def test_a_scaled_model_gets_a_larger_factor(tmp_path, kind, rope, positions, factor, saved_positions):
    source = tiny_config("llama", rope_parameters=PLAIN | rope, max_position_embeddings=positions)
    config = changed_config(tmp_path, source, f"model.rope_scaling={kind.upper()}")
    assert config.rope_parameters == PLAIN | rope | {"factor": factor}
    assert config.max_position_embeddings == saved_positions


@pytest.mark.parametrize(("word", "value"), [("no", False), ("Off", False), ("false", False), ("yes", True)])
def test_a_switch_of_the_config_takes_yamls_words(tmp_path, word, value):
    tiny_config("llama", use_cache=not value).save_pretrained(tmp_path)
    text = f"output_dir: out\ndata: {{train: a}}\nmodel: {{name: {tmp_path}, config: {{use_cache: {word}}}}}"
    (tmp_path / "recipe.yaml").write_text(text)
    assert load_pretrained(AutoConfig, load_recipe(tmp_path / "recipe.yaml")).use_cache is value


def test_overrides_are_read_from_a_file_and_from_the_command_line(tmp_path):
    tiny_config("gemma3").save_pretrained(tmp_path / "model")
    (tmp_path / "recipe.yaml").write_text(f"""
        output_dir: out
        data: {{train: a}}
        model:
          name: {tmp_path}/model
          config:
            text_config:
              sliding_window: 7
              final_logit_softcapping: null
              layer_types: [full_attention, sliding_attention]
              rope_parameters.full_attention: {{rope_theta: 5e5}}
    """)
    overrides = ["model.config.text_config.sliding_window=9", "Model.Config.Text_Config.USE_CACHE=False"]
    recipe = load_recipe(tmp_path / "recipe.yaml", overrides)
    text = load_pretrained(AutoConfig, recipe).text_config
    assert (text.sliding_window, text.final_logit_softcapping, text.use_cache) == (9, None, False)
    assert text.layer_types == ["full_attention", "sliding_attention"]
    assert text.rope_parameters["full_attention"] == {"rope_type": "default", "rope_theta": 5e5}


@pytest.mark.parametrize(
    ("model_type", "rope", "key", "message"),
    [
        ("llama", None, "rope_scaling=ntk", "should be 'yarn', 'linear' or 'dynamic'"),
        ("gpt2", None, "rope_scaling=yarn", "has no rotary positions to scale"),
        ("llama", PLAIN | YARN | {"factor": 16.0}, "rope_scaling=yarn", "within the model's context of 512 tokens"),
        ("llama", PLAIN | YARN, "rope_scaling=linear", "discard the yarn scaling.* set model.rope_scaling=yarn"),
        ("llama", LLAMA3, "rope_scaling=yarn", "embeddings=512 and model.config.rope_parameters.factor=16.0"),
        ("phi3", None, "rope_scaling=yarn", "does not take.* set model.config.max_position_embeddings=512"),
        ("llama", None, "config=5", "should have keys under it"),
        ("llama", None, "config.max_position_embedding=9", "Did you mean model.config.max_position_embeddings"),
        ("llama", None, "config.rope_theta=1e6", "Did you mean model.config.rope_parameters.rope_theta"),
        ("llama", None, "config.rope_scaling.factor=2", "Set model.rope_scaling"),
        ("gemma3", None, "config.sliding_window=9", "Did you mean model.config.text_config.sliding_window"),
        ("deepseek_v4", None, "config.rope_theta=9", "Did you mean model.config.rope_parameters.main.rope_theta"),
        ("llama", None, "config.rope_parameters=2", "is a section"),
        ("llama", None, "config.rope_parameters.rope_theta=big", "should be a valid number"),
        ("llama", None, "config.rope_parameters.rope_theta=null", "should have a value"),
        ("llama", None, "config.rope_parameters.rope_type=yran", "should be one of default, linear"),
        ("llama", None, "config.rope_parameters.rope_type=linear", "does not take model.config.*factor"),
        ("llama", None, "config.max_position_embeddings=1.5", "max_position_embeddings"),
        ("llama", None, "config.attention_dropout=nan", "should be a valid number"),
        ("llama", None, "config.use_cache=2", "should be a valid boolean"),
        ("llama", None, "config.dtype=float16", "Set model.dtype"),
        ("llama", None, "config.hidden_act=swoosh", "cannot build the model with model.config.*swoosh"),
        ("llama", None, "config.num_hidden_layers=1", "changes which weights the model has"),
        ("gpt2", None, "config.max_position_embeddings=512", "their shapes, as that of transformer.wpe.weight"),
    ],
)
def test_a_key_that_cannot_work_is_refused_before_any_weight_is_read(tmp_path, model_type, rope, key, message):
    tiny_config(model_type, **{"rope_parameters": rope} if rope else {}).save_pretrained(tmp_path / "model")
    with pytest.raises(RecipeError, match=message):
        FineTuning(
            recipe_in(tmp_path, "smollm2-135m", "sp=1", "data.max_length=512", f"model.{key}"), seqshard.init_mesh()
        )


@pytest.mark.parametrize(
    ("name", "key", "message"),
    [
        ("smollm2-135m-grpo", "rope_scaling=dynamic", "would change while grpo samples"),
        ("smollm2-135m-reward", "loss_backend=triton", "a reward model's head runs in torch"),
        ("qwen3-30b-a3b", "config.router_aux_loss_coef=1", "moe.balance_coefficient takes the place"),
    ],
)
def test_a_key_that_the_rest_of_the_recipe_rules_out_is_refused(tmp_path, name, key, message):
    with pytest.raises(RecipeError, match=message):
        recipe_in(tmp_path, name, f"model.{key}")


@pytest.mark.slow
def test_verify_checks_the_model_that_the_recipe_trains(tmp_path):
    tiny_config("deepseek_v4").save_pretrained(tmp_path / "model")
    text = "{output_dir: out, data: {train: a}, model: {name: %s/model, rope_scaling: dynamic}}"
    (tmp_path / "recipe.yaml").write_text(text % tmp_path)
    verdict = seqshard.verify(tmp_path / "recipe.yaml", sp=1, tiny=True)
    assert not verdict.passed and "Choose a static rope_type" in str(verdict)


def as_before_the_check(mesh, recipe):
    """Neither the refusal nor a record of the documents."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FineTuning, "_checks_context", lambda _: False)
        patch.setattr(TrainedOn, "record", lambda _: {})
        return fine_tune(mesh, [recipe])


@pytest.mark.slow
def test_a_run_that_began_without_the_check_resumes_twice_and_saves_its_length(ranks, tmp_path, recipe):
    recipe = partial(recipe, "train.max_steps=3", "train.save_steps=1")
    assert ranks(2).run(as_before_the_check, recipe(f"output_dir={tmp_path}/old")) == [None] * 2
    shutil.copytree(tmp_path / "old/checkpoint-1", tmp_path / "out/checkpoint-1")
    assert "was trained without model.rope_scaling" in run(ranks(2), recipe("model.rope_scaling=yarn"))
    assert run(ranks(2), recipe()) is None
    shutil.copytree(tmp_path / "out/checkpoint-2", tmp_path / "again/checkpoint-2")
    assert run(ranks(2), recipe(f"output_dir={tmp_path}/again")) is None

    old, new = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("old", "again"))
    assert torch.equal(old(IDS).logits, new(IDS).logits)
    assert new.config.max_position_embeddings == IDS.shape[1]


def run_script(mesh, folder, adapter=False, **settings):
    model = AutoModelForCausalLM.from_pretrained(folder / "model", **settings)
    samples = [{"input_ids": ids.tolist(), "labels": ids.tolist()} for ids in (IDS[0, :5], IDS[0])]
    steps = {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential", "num_train_epochs": 1}
    trainer = make_trainer(
        mesh, with_lora(model) if adapter else model, folder / "out", {"train_dataset": samples}, **steps
    )
    trainer.train()
    trainer.save_model()
    return trainer.model.state_dict()


LONG_ROPE = {**YARN, "rope_type": "longrope", "factor": None, "original_max_position_embeddings": 16}
LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rope", "positions"),
    [({}, IDS.shape[1]), (LONG_ROPE, IDS.shape[1]), ({"rope_type": "dynamic", "factor": 2.0}, LIMIT)],
)
def test_a_script_saves_the_length_that_it_trained_on_with_the_same_logits(ranks, tmp_path, rope, positions):
    """Only the second replica has the long document."""
    model = tiny(vocab_size=259, max_position_embeddings=LIMIT, rope_parameters=PLAIN | rope)
    model.save_pretrained(tmp_path / "model")
    model.load_state_dict(ranks(dp=2).run(run_script, tmp_path)[0])

    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out", attn_implementation="eager")
    assert saved.config.max_position_embeddings == positions
    assert torch.equal(saved(IDS).logits, model(IDS).logits)


@pytest.mark.slow
@pytest.mark.extras
def test_a_scripts_adapter_keeps_the_scaling_that_its_model_was_loaded_with(ranks, tmp_path, recipe):
    ranks(2).run(run_script, tmp_path, adapter=True, rope_parameters=PLAIN | YARN, max_position_embeddings=LENGTH)
    config = AutoModelForCausalLM.from_pretrained(tmp_path / "out").config
    assert (config.rope_parameters, config.max_position_embeddings) == (PLAIN | YARN, LENGTH)
