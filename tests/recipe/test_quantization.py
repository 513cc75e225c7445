"""`model.quantization` and checkpoints that ship quantised, against stock QLoRA in one process."""

import json
import sys
from collections import Counter
from copy import deepcopy
from functools import partial

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, set_seed

import seqshard
from seqshard.errors import RecipeError, UnsupportedModelError
from seqshard.patches.flops import BatchCounts, model_flops
from seqshard.patches.lazy_weights import is_unread
from seqshard.patches.structure import is_packed
from seqshard.recipe import quantization
from seqshard.recipe.architecture import on_meta_device, read_architecture
from seqshard.recipe.data import Inputs
from seqshard.recipe.quantization import load_plain
from seqshard.recipe.run import FineTuning
from seqshard.recipe.saved_adapter import resolve_adapter
from seqshard.recipe.schema import ModelSection, make_recipe
from tests.support.batches import Document
from tests.support.cases import exhaustive_except
from tests.support.commands import ROOT
from tests.support.launchers import launched
from tests.support.methods import prompts, steps_of
from tests.support.models import auto_class, tiny, tiny_config
from tests.support.quantized import ship_bitsandbytes, ship_fp8, ship_mxfp4, stock_quantized
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.support.reference import LOSS_TOLERANCE, assert_same_gradients, mean_loss
from tests.support.runs import launch, small_recipe

STEPS, RATE = 2, 0.5
SGD = (
    *("train.optimizer=sgd", f"train.learning_rate={RATE}", "train.max_grad_norm=0", "train.schedule=constant"),
    *(f"train.max_steps={STEPS}", "data.eval=null", "data.max_length=128"),
)
PLAIN = "model.quantization=null"
needs_bitsandbytes = pytest.mark.extras


def qlora(folder, *overrides):
    """Each step has all of the data."""
    chats = ROOT.joinpath("recipes/data/sums/chats-train.jsonl").read_text().splitlines()
    (folder / "train.jsonl").write_text("\n".join(chats[:2]))
    return recipe_in(folder, "smollm2-135m-qlora", f"data.train={folder}/train.jsonl", *SGD, *overrides)


def history(ranks, recipe):
    assert set(ranks.run(fine_tune, [recipe] * ranks.dp)) == {None}
    return steps_of(json.loads((recipe.output_dir / "trainer_state.json").read_text())["log_history"])


def documents_of(recipe):
    inputs = Inputs(recipe, False, print)
    assert len(inputs.train_rows) == 1
    pairs = [(torch.tensor(one.ids).long(), torch.tensor(one.trained)) for one in inputs.documents()]
    return [Document(ids, ids.where(trained, -100)) for ids, trained in pairs]


def assert_trains_as(stock, ranks, recipe):
    """`stock` is the base model. Gives it as it is after the same steps, and the run's logs."""
    logs, documents, base = history(ranks, recipe), documents_of(recipe), deepcopy(stock)
    if recipe.lora.rank:
        set_seed(recipe.train.seed)
        stock = get_peft_model(stock, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
        saved = PeftModel.from_pretrained(base, recipe.output_dir)
    else:
        saved = AutoModelForCausalLM.from_pretrained(recipe.output_dir)
        assert not hasattr(saved.config, "quantization_config")
    start = {name: weight.detach().clone() for name, weight in stock.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.SGD(map(stock.get_parameter, start), RATE)
    assert len(logs) == STEPS
    for log in logs:
        optimizer.zero_grad()
        (loss := mean_loss(stock, documents)).backward()
        optimizer.step()
        assert log["loss"] == pytest.approx(loss.item(), abs=LOSS_TOLERANCE)
    changes = [{name: one.get_parameter(name) - start[name] for name in start} for one in (saved, stock)]
    assert all(change.any() for change in changes[1].values())
    assert_same_gradients(*changes)
    if recipe.lora.merge:
        merged, report = AutoModelForCausalLM.from_pretrained(recipe.output_dir / "merged", output_loading_info=True)
        assert not any(report.values()) and not hasattr(merged.config, "quantization_config")
        assert mean_loss(merged, documents).item() == pytest.approx(mean_loss(stock, documents).item(), abs=1e-5)
    return logs


@pytest.mark.slow
@needs_bitsandbytes
@pytest.mark.parametrize(
    "case",
    exhaustive_except(
        [(kind, sharding) for kind in ("nf4", "int8") for sharding in ("ddp", "fsdp2", "hsdp", "zero1", "zero2")],
        *(("nf4", "ddp"), ("nf4", "fsdp2"), ("int8", "fsdp2")),
    ),
)
def test_sgd_steps_and_the_merged_model_are_stock_qloras(ranks, tmp_path, case):
    kind, sharding = case
    save_tiny(tmp_path, "qwen2")
    keys = (
        f"model.quantization={kind}",
        f"sharding={sharding}",
        "lora.merge=true",
        *["shard_size=2"] * (sharding == "hsdp"),
    )
    pool = ranks(sp=2, dp=2 if sharding == "hsdp" else 1)
    assert_trains_as(stock_quantized(tmp_path / "model", kind), pool, qlora(tmp_path, *keys))


@pytest.mark.slow
@needs_bitsandbytes
@pytest.mark.parametrize(
    "case",
    exhaustive_except([("gpt2", "ddp"), ("gpt2", "fsdp2"), ("llama", "ddp")], ("gpt2", "fsdp2")),
)
def test_with_memory_options_and_transposed_layers(ranks, tmp_path, case):
    model_type, sharding = case
    save_tiny(tmp_path, model_type)
    options = "model.activation_checkpointing=true", "model.tile_tokens=16", "model.offload_activations=true"
    recipe = qlora(tmp_path, *options, f"sharding={sharding}", "lora.merge=true")
    assert_trains_as(stock_quantized(tmp_path / "model", "nf4"), ranks(sp=2), recipe)


def flops_of(recipe):
    with launched({}):
        trainer = FineTuning(recipe, seqshard.init_mesh()).trainer
        trainer.evaluate(trainer.train_dataset)
        return model_flops(
            trainer.model.get_base_model(), BatchCounts(Counter([9]), head_rows=8), trainer.sharding.shape
        )


@pytest.mark.slow
@needs_bitsandbytes
def test_packed_weights_count_as_many_flops_as_plain_ones(tmp_path):
    save_tiny(tmp_path, "llama")
    packed, plain = (flops_of(qlora(tmp_path, "sp=1", *keys)) for keys in ([], [PLAIN, f"output_dir={tmp_path}/plain"]))
    assert packed == plain > 0


@pytest.mark.slow
@needs_bitsandbytes
@pytest.mark.parametrize(
    "case",
    exhaustive_except([(kind, one) for kind in ("nf4", "fp4", "int8") for one in ("ddp", "fsdp2")], ("fp4", "fsdp2")),
)
def test_a_bitsandbytes_checkpoint_trains_as_it_is(ranks, tmp_path, case):
    kind, sharding = case
    save_tiny(tmp_path, "llama")
    settings = {"fp4": {"bnb_4bit_quant_storage": "bfloat16", "bnb_4bit_use_double_quant": False}}.get(kind, {})
    stock = ship_bitsandbytes(tmp_path / "model", kind, **settings)
    assert_trains_as(
        stock, ranks(sp=2), qlora(tmp_path, PLAIN, f"sharding={sharding}", "lora.merge=true", "model.dtype=float32")
    )


def shipped(folder, kind):
    """A plain model with the checkpoint's values."""
    if kind == "mxfp4":
        save_tiny(folder, "gpt_oss", hidden_size=64, intermediate_size=32, output_router_logits=False)
        return ship_mxfp4(folder / "model")
    if kind == "fp8":
        save_tiny(folder, "qwen3_moe", output_router_logits=False)
        return ship_fp8(folder / "model")
    save_tiny(folder, "llama")
    return ship_bitsandbytes(folder / "model", kind).dequantize(torch.float32).requires_grad_()


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    exhaustive_except(
        [
            *((kind, keys) for kind in ("fp8", "mxfp4") for keys in ("sharding=ddp", "sharding=fsdp2", "pp=2")),
            *(pytest.param(("nf4", keys), marks=needs_bitsandbytes) for keys in ("sharding=ddp", "sharding=fsdp2")),
        ],
        ("mxfp4", "sharding=fsdp2"),
    ),
)
def test_without_lora_a_checkpoint_is_dequantised(ranks, tmp_path, case):
    kind, keys = case
    stock, mesh = shipped(tmp_path, kind), {"sp": 1, "pp": 2} if keys == "pp=2" else {"sp": 2}
    assert_trains_as(stock, ranks(**mesh), qlora(tmp_path, PLAIN, "lora.rank=null", keys, f"sp={mesh['sp']}"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", exhaustive_except(["fp8", "mxfp4"], "fp8"))
def test_an_adapter_trains_on_a_dequantised_checkpoint_and_merges_into_it(ranks, tmp_path, kind):
    stock = shipped(tmp_path, kind)
    recipe = qlora(tmp_path, PLAIN, "lora.merge=true", "sp=1", "pp=2")
    logs, documents = history(ranks(sp=1, pp=2), recipe), documents_of(recipe)
    assert logs[0]["loss"] == pytest.approx(before := mean_loss(stock, documents).item(), abs=LOSS_TOLERANCE)
    after = mean_loss(PeftModel.from_pretrained(stock, recipe.output_dir), documents).item()
    merged = AutoModelForCausalLM.from_pretrained(recipe.output_dir / "merged")
    assert mean_loss(merged, documents).item() == pytest.approx(after, abs=1e-5) and abs(after - before) > 0.01


@pytest.mark.slow
@needs_bitsandbytes
@pytest.mark.parametrize("sharding", exhaustive_except(["ddp", "fsdp2"], "fsdp2"))
def test_a_reward_model_trains_and_judges_rollouts_in_4_bits(ranks, tmp_path, sharding):
    save_tiny(tmp_path, "llama")
    common = "lora.rank=2", f"sharding={sharding}", "train.max_steps=2", "train.batch_size=1", "data.eval=null"
    common, judge = (*common, "model.quantization=nf4"), tmp_path / "judge"
    history(ranks(sp=2), recipe_in(tmp_path, "smollm2-135m-reward", *common, f"output_dir={judge}", "lora.merge=true"))

    # With one token to choose from, the stock models tell what the response and its score must be.
    (tmp_path / "one.jsonl").write_text(json.dumps({**prompts()[1], "answer": 1}))
    keys = f"rl.reward_models={judge}/merged", "rl.reward_weights=[0, 0, 1]", "rl.top_k=1", "rl.max_new_tokens=1"
    keys += "rl.entropy_coefficient=1", f"data.train={tmp_path}/one.jsonl"
    first, second = history(ranks(sp=2), recipe_in(tmp_path, "smollm2-135m-ppo", *common, *keys))
    tokenizer, chat = AutoTokenizer.from_pretrained(judge), prompts()[1]["prompt"]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    text = tokenizer.decode(stock_quantized(tmp_path / "model", "nf4")(**ids).logits[0, -1].argmax())
    ids = tokenizer.apply_chat_template([*chat, {"role": "assistant", "content": text}], return_tensors="pt")
    score = stock_quantized(judge / "merged", "nf4", AutoModelForSequenceClassification)(**ids).logits.item()
    assert first["reward"] == pytest.approx(score, abs=1e-5)
    assert first["kl"] == pytest.approx(0, abs=1e-5) and abs(second["kl"]) > 1e-3


@pytest.mark.slow
@needs_bitsandbytes
@pytest.mark.parametrize(
    "case",
    exhaustive_except(
        [(method, *way) for method in ("dpo", "grpo", "reward") for way in (("nf4", "fsdp2"), ("int8", "ddp"))],
        ("grpo", "int8", "ddp"),
    ),
)
def test_other_methods_step_as_on_the_dequantised_model(ranks, tmp_path, case):
    """The checkpoint lists its plain layers, and a reward model's new head is not among them."""
    method, kind, sharding = case
    save_tiny(tmp_path, "llama")
    model = ship_bitsandbytes(tmp_path / "model", kind, llm_int8_skip_modules=["lm_head"])
    model.dequantize(torch.float32).save_pretrained(tmp_path / "plain")
    AutoTokenizer.from_pretrained(tmp_path / "model").save_pretrained(tmp_path / "plain")
    keys = "lora.rank=2", f"sharding={sharding}", "train.batch_size=1", *SGD, "data.max_length=256"
    keys += ("rl.max_new_tokens=3", "rl.entropy_coefficient=1") * (method == "grpo")
    logs = [
        history(ranks(sp=2), recipe_in(tmp_path, f"smollm2-135m-{method}", *keys, *places))
        for places in ((), (f"model.name={tmp_path}/plain", f"output_dir={tmp_path}/expected"))
    ]
    for ours, expected in zip(*logs, strict=True):
        assert expected["grad_norm"] > 0
        for key in ("loss", "grad_norm") if method != "reward" else ():  # a new head is random
            assert ours[key] == pytest.approx(expected[key], rel=5e-5, abs=LOSS_TOLERANCE)


@pytest.mark.slow
@needs_bitsandbytes
@pytest.mark.parametrize("sharding", exhaustive_except(["ddp", "fsdp2"], "fsdp2"))
def test_a_run_resumes_only_with_its_own_quantisation(ranks, tmp_path, sharding):
    recipe, pool = small_recipe(tmp_path), ranks(sp=2)
    keys = "lora.rank=2", "model.quantization=nf4"
    assert launch(pool, recipe(*keys), stops=True) == "stopped"
    for other in ("int8", "null"):
        assert "cannot be resumed: model.quantization was nf4" in launch(
            pool, recipe(*keys, f"model.quantization={other}")
        )
    resumed = history(pool, recipe(*keys, f"sharding={sharding}"))
    unbroken = history(pool, recipe(*keys, f"output_dir={tmp_path}/unbroken"))
    assert resumed[-1]["loss"] == pytest.approx(unbroken[-1]["loss"], abs=LOSS_TOLERANCE)


@pytest.mark.slow
@needs_bitsandbytes
@pytest.mark.parametrize(
    "case",
    exhaustive_except(
        [
            (kind, sharding, key)
            for kind in ("nf4", "int8")
            for sharding in ("ddp", "fsdp2", "zero2")
            for key in ("model.dtype=bfloat16", "train.mixed_precision=bf16")
        ],
        ("nf4", "fsdp2", "train.mixed_precision=bf16"),
    ),
)
def test_a_bf16_checkpoint_trains_in_bf16_and_merges_into_bf16(ranks, tmp_path, case):
    kind, sharding, key = case
    save_tiny(tmp_path, "qwen2")
    stock = ship_bitsandbytes(tmp_path / "model", kind, dtype=torch.bfloat16).dequantize(torch.float32).float()
    recipe = qlora(tmp_path, PLAIN, f"sharding={sharding}", key, "lora.merge=true")
    first, second = (log["loss"] for log in history(ranks(sp=2), recipe))
    assert first == pytest.approx(mean_loss(stock, documents_of(recipe)).item(), rel=2**-7) and second < first - 0.5
    assert {one.dtype for one in load_file(recipe.output_dir / "merged/model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.slow
@needs_bitsandbytes
@pytest.mark.parametrize("ships", exhaustive_except([False, True], False))
def test_an_adapter_goes_on_from_what_its_merged_model_computes(ranks, tmp_path, ships):
    save_tiny(tmp_path, "llama")
    if ships:
        ship_bitsandbytes(tmp_path / "model", "fp4")
    first = qlora(tmp_path, "lora.modules_to_save=o_proj", "lora.merge=true", *[PLAIN] * ships)
    history(ranks(sp=2), first)
    model = first.model.model_dump(exclude_unset=True, exclude={"quantization"}) | {"name": str(first.output_dir)}
    second = qlora(tmp_path, f"output_dir={tmp_path}/next").model_copy(update={"model": ModelSection(**model)})
    expected = mean_loss(AutoModelForCausalLM.from_pretrained(first.output_dir / "merged"), documents_of(first))
    assert history(ranks(sp=2), second)[0]["loss"] == pytest.approx(expected.item(), abs=LOSS_TOLERANCE)


def set_up(recipe):
    with launched({}):
        return FineTuning(recipe, seqshard.init_mesh()).model


@pytest.mark.slow
@needs_bitsandbytes
@pytest.mark.parametrize("kind", exhaustive_except(["nf4", "int8"], "nf4"))
def test_only_the_decoders_frozen_layers_are_packed_and_their_bytes_are_known(tmp_path, kind):
    save_tiny(tmp_path, "qwen3_vl_moe")
    keys = "sp=1", f"model.quantization={kind}", "lora.modules_to_save=o_proj", "model.freeze=*.k_proj"
    recipe = qlora(tmp_path, *keys, "vision.media=image")
    model = set_up(recipe).get_base_model()
    layers = {name.removesuffix(".base_layer"): one for name, one in model.named_modules() if is_packed(one)}
    assert {name.partition("self_attn.")[2] for name in layers} == {"q_proj", "k_proj", "v_proj"}
    adapted = {name for name, one in model.named_modules() if hasattr(one, "lora_A")}
    assert layers.keys() - adapted == {name for name in layers if name.endswith("k_proj")}
    assert any(".visual." in name for name in adapted)

    def held(layer):
        state = getattr(layer, "quant_state", None)
        return (
            layer.weight.nbytes,
            state.absmax.nbytes + state.state2.absmax.nbytes if state else layer.row_scales.nbytes,
        )

    meta_model = on_meta_device(*read_architecture(recipe)[:2])
    assert quantization.packed_bytes(meta_model, recipe) == {name: held(layer) for name, layer in layers.items()}


@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [
        ("llama", {}, []),
        ("qwen3_moe", {"num_experts": 32}, ["fused experts, which bitsandbytes cannot quantise"]),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, ["is in fp8, and is dequantised to float32"]),
    ],
)
def test_weights_that_stay_at_full_size_are_named(tmp_path, monkeypatch, model_type, settings, expected):
    monkeypatch.setattr(quantization, "say_once", (said := []).append)
    model = on_meta_device(auto_class(model_type), tiny_config(model_type, **settings))
    quantization.announce(model, qlora(tmp_path), "model")
    assert all(part in line for part, line in zip(expected, said, strict=True))


NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.mark.parametrize(
    ("settings", "keys", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, [PLAIN], "is quantised with gptq, and seqshard reads only"),
        ({"quant_method": "awq", "bits": 4}, [], "is quantised with awq"),
        (NF4, ["model.quantization=int8"], "is already in nf4, and would be rounded twice"),
        (NF4, [PLAIN, "pp=2"], "is quantised, but a pipeline stage"),
        (None, ["pp=2"], "model.quantization is nf4, but a pipeline stage"),
        (None, ["sharding=zero3"], "does not shard a quantised model for ZeRO-3"),
        (None, ["sharding=fsdp2", "lora.arguments.use_dora=true"], "DoRA needs the norms"),
    ],
)
def test_what_cannot_work_is_refused_from_the_config(tmp_path, settings, keys, message):
    tiny_config("llama", **({"quantization_config": settings} if settings else {})).save_pretrained(tmp_path / "model")
    with pytest.raises(RecipeError, match=message):
        read_architecture(qlora(tmp_path, *keys))


@pytest.mark.slow
def test_fp8_weights_that_transformers_would_misread_are_refused(tmp_path):
    save_tiny(tmp_path, "llama")
    ship_fp8(tmp_path / "model", suffix="_scale")
    with pytest.raises(RecipeError, match=r"does not read, such as model.layers.0.mlp.down_proj.weight_scale"):
        set_up(qlora(tmp_path, PLAIN, "sp=1"))


@pytest.mark.slow
@pytest.mark.parametrize("block", [10, 20])
def test_fp8_blocks_need_not_fill_a_weight(tmp_path, block):
    save_tiny(tmp_path, "deepseek_v3")
    expected = ship_fp8(tmp_path / "model", block).state_dict()
    assert any(size > block and size % block for name, one in expected.items() if "proj" in name for size in one.shape)
    load = partial(AutoModelForCausalLM.from_pretrained, tmp_path / "model", dtype=torch.float32)
    loaded = load_plain(load, AutoConfig.from_pretrained(tmp_path / "model")).state_dict()
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


def test_a_missing_bitsandbytes_is_named_with_its_install_command(tmp_path, monkeypatch):
    tiny_config("llama").save_pretrained(tmp_path / "model")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(RecipeError, match=r"pip install 'seqshard\[bitsandbytes\]'"):
        set_up(qlora(tmp_path, "sp=1"))


@needs_bitsandbytes
@pytest.mark.slow
def test_a_scripts_int8_layers_with_outlier_columns_are_refused(tmp_path):
    tiny().save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match=r"q_proj.*outlier columns.*llm_int8_threshold=0"):
        seqshard.parallelize(stock_quantized(tmp_path, "int8", llm_int8_threshold=6.0), seqshard.init_mesh())


@pytest.mark.slow
@needs_bitsandbytes
def test_an_adapter_remembers_the_quantisation_of_a_base_that_ships_in_fp8(ranks, tmp_path):
    save_tiny(tmp_path, "llama")
    ship_fp8(tmp_path / "model")
    history(ranks(sp=2), qlora(tmp_path, "train.max_steps=1"))
    keys = {"output_dir": "next", "model": {"name": str(tmp_path / "out")}, "data": {"train": "unread"}}
    assert resolve_adapter(make_recipe(keys, (), "the recipe")).model.quantization == "nf4"


@pytest.mark.slow
@needs_bitsandbytes
def test_an_orthogonal_start_is_refused_on_quantised_layers(tmp_path):
    save_tiny(tmp_path, "llama")
    with pytest.raises(RecipeError, match="cannot start an orthogonal adapter"):
        set_up(qlora(tmp_path, "sp=1", "lora.arguments.init_lora_weights=orthogonal"))


def weights_in_memory(mesh, recipe):
    with launched({}):
        model = FineTuning(recipe, mesh).model
    return [name for name, one in model.named_parameters() if not (is_unread(one) or one.is_meta or ".lora_" in name)]


@pytest.mark.slow
@needs_bitsandbytes
@pytest.mark.parametrize("kind", exhaustive_except(["nf4", "int8"], "nf4"))
def test_before_fsdp2_shards_them_no_rank_holds_the_packed_weights_or_the_others(ranks, tmp_path, kind):
    save_tiny(tmp_path, "llama")
    recipe = qlora(tmp_path, f"model.quantization={kind}", "sharding=fsdp2")
    assert ranks(sp=2).run(weights_in_memory, recipe) == [[], []]


@pytest.mark.slow
@needs_bitsandbytes
@pytest.mark.parametrize(
    "case",
    exhaustive_except(
        [(kind, one) for kind in ("nf4", "shipped nf4", "fp8") for one in ("ddp", "fsdp2")], ("nf4", "fsdp2")
    ),
)
def test_quantised_models_train_with_split_experts_as_without(ranks, tmp_path, case):
    kind, sharding = case
    save_tiny(tmp_path, "qwen3_moe")
    if kind != "nf4":
        ship_fp8(tmp_path / "model") if kind == "fp8" else ship_bitsandbytes(tmp_path / "model", "nf4")
    keys = f"sharding={sharding}", "lora.target_modules=q_proj", *[PLAIN] * (kind != "nf4")
    whole, split = (
        history(ranks(sp=2, ep=ep), qlora(tmp_path, *keys, f"ep={ep}", f"output_dir={tmp_path}/{ep}")) for ep in (1, 2)
    )
    assert [log["loss"] for log in split] == pytest.approx([log["loss"] for log in whole], abs=LOSS_TOLERANCE)
