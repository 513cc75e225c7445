"""A method that compares log-probs or scores takes the steps of a model without dropout, and leaves its rates alone."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

import seqshard
from seqshard.patches.dropout import Dropout
from tests.support.launchers import launched, launcher
from tests.support.methods import Judge, classifier, pairs, policy, processor_of, prompts, steps_of
from tests.support.models import with_lora
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.support.training import make_trainer

pytestmark = pytest.mark.slow

# GPT-2 has modules, Llama a float, OPT a float on the checkpointed layer itself, and Mixtral a router's jitter.
RATES = {
    "gpt2": ("attn_pdrop", "resid_pdrop", "embd_pdrop"),
    "llama": ("attention_dropout",),
    "opt": ("dropout", "attention_dropout"),
    "mixtral": ("router_jitter_noise",),
    "qwen2_5_vl": ("attention_dropout",),
}
ONLINE = {"num_samples": 3, "max_new_tokens": 5, "updates": 2, "kl_coefficient": 0.1}


def model_with(kind, model_type, rate, lora=False):
    model = (classifier if kind == "Reward" else policy)(model_type, **dict.fromkeys(RATES[model_type], rate))
    if model_type == "qwen2_5_vl":
        for block in model.model.visual.blocks:
            block.attn.attention_dropout = rate
    return with_lora(model, target_modules=["q_proj", "lm_head"], lora_dropout=rate) if lora else model


def train(mesh, name, kind, model, folder, **options):
    """Gives the logs, whether backward ran a layer again, and whether the model has its dropout again."""
    images = model.config.model_type == "qwen2_5_vl"
    online = {"rewards": [Judge()], **ONLINE} if kind in ("GRPO", "PPO") else {}
    options |= {"train_dataset": (prompts if online else pairs)(images)[:4], "data_collator": None, **online}
    options["processing_class"] = processor_of(model.config.model_type)
    with launched(launcher(name) if name else {}):
        arguments = {"max_steps": 2, "gradient_checkpointing": True, "train_sampling_strategy": "sequential"}
        trainer = make_trainer(mesh, model, folder, options, getattr(seqshard, f"{kind}Trainer"), **arguments)
        in_backward = []
        for name, module in model.named_modules():
            if name.endswith(("q_proj", "c_attn")):
                module.register_forward_pre_hook(lambda *_: in_backward.append(torch._C._current_graph_task_id() >= 0))
        modules = list(model.train().modules())  # training adds a frozen copy of the adapter
        before = rates_of(model, modules)
        trainer.train()
        trainer.save_model()
        return steps_of(trainer.state.log_history), any(in_backward), rates_of(model, modules) == before


def rates_of(model, modules):
    owners = [*modules, model.config.get_text_config()]
    return [
        {key: value for key, value in vars(one).items() if type(value) is float or key == "training"} for one in owners
    ]


@pytest.mark.parametrize(
    ("name", "kind", "model_type", "lora"),
    [
        (None, "DPO", "gpt2", False),
        (None, "DPO", "opt", False),
        pytest.param(None, "DPO", "qwen2_5_vl", False, marks=pytest.mark.exhaustive),
        (None, "Reward", "gpt2", False),
        pytest.param(None, "GRPO", "gpt2", False, marks=pytest.mark.exhaustive),
        (None, "GRPO", "mixtral", False),
        ("fsdp2", "PPO", "llama", True),
    ],
)
def test_the_steps_are_those_of_a_model_without_dropout(ranks, tmp_path, name, kind, model_type, lora):
    (expected, *_), _ = ranks(2).run(train, name, kind, model_with(kind, model_type, 0.0, lora), tmp_path / "plain")
    for logs, recomputes, is_unchanged in ranks(2).run(
        train, name, kind, model_with(kind, model_type, 0.3, lora), tmp_path
    ):
        assert [(one["loss"], one["grad_norm"]) for one in logs] == [
            (one["loss"], one["grad_norm"]) for one in expected
        ]
        assert logs[0].get("clipped", 0) == 0
        assert kind != "DPO" or logs[0]["loss"] == pytest.approx(math.log(2))
        assert recomputes and is_unchanged
    saved = json.loads((tmp_path / ("adapter_config.json" if lora else "config.json")).read_text())
    assert {saved.get("text_config", saved)[key] for key in (["lora_dropout"] if lora else RATES[model_type])} == {0.3}


def test_dropout_can_be_kept(ranks, tmp_path):
    (logs, *_), _ = ranks(2).run(train, None, "DPO", model_with("DPO", "gpt2", 0.3), tmp_path, disable_dropout=False)
    assert abs(logs[0]["loss"] - math.log(2)) > 1e-3


def test_a_recipe_keeps_only_the_dropout_that_it_sets(ranks, tmp_path):
    save_tiny(tmp_path, "llama", attention_dropout=0.3)

    def first_loss_and_adapter(name, *keys, **mesh):
        keys += (
            "train.max_steps=1",
            "train.optimizer=sgd",
            "data.eval=null",
            "lora.rank=2",
            f"output_dir={tmp_path / name}",
        )
        assert ranks(**mesh or {"sp": 2}).run(fine_tune, [recipe_in(tmp_path, "smollm2-135m-dpo", *keys)]) == [None] * 2
        history = json.loads((tmp_path / name / "trainer_state.json").read_text())["log_history"]
        return history[0]["loss"], load_file(tmp_path / name / "adapter_model.safetensors")

    plain, adapter = first_loss_and_adapter("plain")
    with_own, other = first_loss_and_adapter("lora", "lora.dropout=0.5")
    assert [plain, with_own] == pytest.approx([math.log(2)] * 2)  # a new adapter adds 0, whatever it drops
    assert not all(torch.allclose(adapter[name], other[name]) for name in adapter)
    assert first_loss_and_adapter("stages", "sp=1", "pp=2", pp=2)[0] == pytest.approx(math.log(2))
    assert abs(first_loss_and_adapter("config", "model.config.attention_dropout=0.2")[0] - math.log(2)) > 1e-3


@pytest.mark.parametrize(
    ("model_type", "rates"),
    [
        ("falcon", {"attention_dropout": 0.3, "hidden_dropout": 0.3}),  # read from the config in each forward
        ("phimoe", {"router_jitter_noise": 0.3, "input_jitter_noise": 0.3}),  # samples its experts
        ("starcoder2", {"embedding_dropout": 0.3, "residual_dropout": 0.3}),
    ],
)
def test_other_kinds_of_noise_give_way_to_the_forward_of_evaluation(model_type, rates):
    model, ids = policy(model_type, **rates), torch.arange(24)[None]
    noisy, expected = model.train()(ids).logits, model.eval()(ids).logits
    with Dropout(model.train(), True).off():
        torch.testing.assert_close(model.train()(ids).logits, expected)
    assert not torch.allclose(noisy, expected, atol=1e-3)
