"""A sharded 4-bit model with LoRA takes the steps of stock QLoRA in one process."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support.cases import exhaustive_except
from tests.support.launchers import launched, launcher
from tests.support.models import tiny, with_lora
from tests.support.reference import LOSS_TOLERANCE, mean_loss
from tests.support.steps import raised_by
from tests.support.training import DOCUMENTS, SAMPLES, SHUFFLED, assert_same_run, make_trainer, one_process

pytestmark = [pytest.mark.slow, pytest.mark.extras]

NESTED = {"bnb_4bit_use_double_quant": True}
FLOAT_STORAGE = {"bnb_4bit_quant_storage": "float32"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    tiny(attention_bias=True).save_pretrained(folder)
    return folder


def qlora(source, settings, **lora):
    bits = {} if "load_in_8bit" in settings else {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    config = BitsAndBytesConfig(**bits, **settings)
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, attn_implementation="eager")
    return with_lora(model, target_modules="all-linear", **lora).train()


def packed_layers(model):
    return [module for module in model.modules() if type(module).__module__.startswith("bitsandbytes")]


def without_values(model):
    """As a rank holds it that has built the model from its config."""
    from bitsandbytes.nn import Params4bit

    for layer in packed_layers(model):
        layer.weight = layer.quant_state = None
    for layer in packed_layers(model.to("meta")):
        layer.weight = Params4bit(torch.empty(layer.out_features, layer.in_features, device="meta"))
    return model


def train_packed(mesh, environment, source, folder, settings, lora=None, resume=None, **arguments):
    """Gives the logs, the held-out loss, and the bytes of each packed weight: on this rank, and in all."""
    model = qlora(source, settings, **lora or {})
    with launched(environment):
        is_fsdp = "ACCELERATE_USE_FSDP" in environment
        trainer = make_trainer(
            mesh, without_values(model) if is_fsdp and dist.get_rank() else model, folder, **arguments
        )
        trainer.train(resume)
        loss = trainer.evaluate(SAMPLES)["eval_loss"] if is_fsdp else None
        trainer.save_model()
        weights = [layer.weight for layer in packed_layers(model) if is_fsdp]
        held = [(weight.to_local().clone(), weight.numel()) for weight in weights]
    return [entry for entry in trainer.state.log_history if "loss" in entry], loss, held


def adapter_of(state):
    return {
        name.partition(".default")[0].removesuffix(".weight"): one for name, one in state.items() if "lora_" in name
    }


class Start:
    """Only the adapter changes."""

    def __init__(self, model):
        self.state_dict = lambda: adapter_of(model.state_dict())


def assert_sharded_bits(results, model):
    for place, layer in enumerate(packed_layers(model)):
        shards = [held[place][0] for *_, held in results]
        assert all(2 * len(shard) == results[0][2][place][1] for shard in shards)
        assert torch.equal(torch.cat(shards).cpu(), layer.weight.data.cpu().view(torch.uint8).view(-1, 1))


CASES = {
    "fsdp2": ("fsdp2", NESTED, {}, {}),
    "float storage, checkpointing": ("fsdp2", FLOAT_STORAGE, {}, {"gradient_checkpointing": True}),
    "dora": ("fsdp2", {}, {"use_dora": True}, {}),
    "zero2": ("zero2", NESTED, {}, {}),
}


@pytest.mark.parametrize("case", exhaustive_except(CASES, "fsdp2"))
def test_4bit_lora_steps_as_stock_qlora(ranks, source, tmp_path, case):
    name, settings, lora, arguments = CASES[case]
    results = ranks(2).run(train_packed, launcher(name), source, tmp_path, settings, lora, **arguments)
    model = qlora(source, settings, **lora)
    logs, weights = one_process(model, SHUFFLED, 4)
    saved = adapter_of(load_file(tmp_path / "adapter_model.safetensors"))
    assert_same_run([(history, saved) for history, *_ in results], Start(model), (logs, adapter_of(weights)))
    if name == "fsdp2":
        assert_sharded_bits(results, model)
        model.load_state_dict({name: weight for name, weight in weights.items() if "lora_" in name}, strict=False)
        assert results[1][1] == pytest.approx(mean_loss(model, DOCUMENTS).item(), abs=LOSS_TOLERANCE)


def test_mixed_precision_leaves_the_bits_alone_and_a_resumed_run_is_the_same(ranks, source, tmp_path):
    settings, environment = FLOAT_STORAGE | {"bnb_4bit_compute_dtype": "bfloat16"}, launcher("fsdp2", precision="bf16")
    steps = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "train_sampling_strategy": "sequential"}
    run = train_packed, environment, source
    results = ranks(2).run(*run, tmp_path / "all", settings, **steps)
    assert_sharded_bits(results, model := qlora(source, FLOAT_STORAGE))
    # Rounding the fp32 that holds them would wipe out half of the 4-bit values.
    assert results[0][0][0]["loss"] == pytest.approx(mean_loss(model, DOCUMENTS[:4]).item(), rel=2**-8)
    ranks(2).run(*run, tmp_path / "resumed", settings, resume=str(tmp_path / "all/checkpoint-1"), **steps)
    unbroken, resumed = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("all", "resumed"))
    assert all(torch.equal(weight, resumed[name]) for name, weight in unbroken.items())


def refusal(mesh, environment, source, folder, settings, lora):
    model = qlora(source, settings, **lora)
    with launched(environment):
        return raised_by(make_trainer, mesh, model, folder)


@pytest.mark.parametrize(
    ("name", "settings", "lora", "message"),
    [
        ("fsdp2", {"load_in_8bit": True, "llm_int8_threshold": 0.0}, {}, "keeps a full copy"),
        ("fsdp2", {}, {"bias": "all"}, "swap its trained bias"),
        ("zero3", {}, {}, "ZeRO-3 cannot partition"),
        ("zero2", FLOAT_STORAGE, {}, "DeepSpeed would round"),
    ],
)
def test_what_sharding_would_corrupt_is_refused(ranks, source, tmp_path, name, settings, lora, message):
    errors = ranks(2).run(refusal, launcher(name, precision="bf16"), source, tmp_path, settings, lora)
    assert all(message in error for error in errors), errors
