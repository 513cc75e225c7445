"""Optimizers that need a full weight take one process's steps, and resume, however the weights are spread.

Muon's Newton-Schulz runs in bf16 and 8-bit state is rounded, so a gradient's last bit can move a weight far more than
the tolerance. So the stock optimizer is given the run's own gradients, and must end at its weights bit for bit. At
each of those steps, the run's gradients must be the stock model's.
"""

import copy
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, TrainerCallback

import seqshard
from seqshard.trainer.optimizers.muon import hidden_matrices
from tests.support.experts import is_of_experts
from tests.support.launchers import OFFLOAD, launched, launcher
from tests.support.models import tiny, with_lora
from tests.support.reference import assert_same_gradients, gradients_of, mean_loss, relative_error
from tests.support.steps import raised_by
from tests.support.training import DOCUMENTS, MAX_NORM, NormalisedSGD, make_trainer

pytestmark = pytest.mark.slow
RATE, DECAY, BETAS, EPSILON, STEPS = 0.02, 0.1, (0.8, 0.9), 1e-3, 3
RUN = {
    **{"learning_rate": RATE, "lr_scheduler_type": "linear", "weight_decay": DECAY, "max_steps": STEPS},
    **{"adam_beta1": BETAS[0], "adam_beta2": BETAS[1], "adam_epsilon": EPSILON, "ddp_find_unused_parameters": False},
    **{"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "train_sampling_strategy": "sequential"},
    **{"save_strategy": "steps", "save_steps": 1},
}
HSDP = {"ACCELERATE_USE_PARALLELISM_CONFIG": "true"} | {
    f"PARALLELISM_CONFIG_DP_{kind}_SIZE": "2" for kind in ("REPLICATE", "SHARD")
}
LAYOUTS = {
    "one": ({}, dict),
    "ddp": ({"sp": 2}, lambda: launcher("ddp")),
    "fsdp2": ({"sp": 2}, lambda: launcher("fsdp2")),
    "offloaded": ({"sp": 4}, lambda: launcher("fsdp2", *OFFLOAD["fsdp2"])),
    "hsdp": ({"sp": 4}, lambda: launcher("fsdp2") | HSDP),
    "stages": ({"sp": 2, "pp": 2}, dict),
    "ddp with ep": ({"sp": 4, "ep": 2}, lambda: launcher("ddp")),
    "fsdp2 with ep": ({"sp": 4, "ep": 2}, lambda: launcher("fsdp2")),
}


def small(**overrides):
    """Some weights are large enough for 8-bit state and end within a block. One of four ranks holds no expert."""
    sizes = {"vocab_size": 101, "intermediate_size": 91, "num_hidden_layers": 2, "output_router_logits": False}
    return tiny("qwen3_moe", attention_bias=True, **sizes, **overrides)


def reset_bitsandbytes(name):
    """It keeps the embedding's position in a global."""
    if "bit" in name:
        import bitsandbytes

        bitsandbytes.optim.GlobalOptimManager.get_instance().initialize()


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        own = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        full = {name: one.to(args.device).full_tensor() for name, one in own.items() if isinstance(one, DTensor)}
        self.steps.append({name: one.to("cpu", copy=True) for name, one in (own | full).items()})


def train(mesh, environment, model, folder, name, resume=None):
    """Gives this rank's gradients for each step, and how many matrices it orthogonalised."""
    reset_bitsandbytes(name)
    seen, counts, stock_step = Gradients(), [], torch.optim.Muon.step

    def counting(optimizer):
        counts.extend(one.grad is not None for group in optimizer.param_groups for one in group["params"])
        stock_step(optimizer)

    with launched(environment), patch.object(torch.optim.Muon, "step", counting):
        named = {"optim_args": "momentum=0.9, eps=1e-6"} if "muon" in name else {"optim": name}
        trainer = make_trainer(mesh, model, folder, {"callbacks": [seen]}, **RUN, **named)
        if name == "muon":
            trainer.optimizer_cls_and_kwargs = seqshard.muon(model, trainer.args)
        elif name == "torch muon":
            trainer.optimizer_cls_and_kwargs = torch.optim.Muon, {"lr": RATE}
        counts.clear()
        trainer.train(resume)
        trainer.save_model()
    return seen.steps, sum(counts)


def run(ranks, layout, *arguments, **options):
    mesh, environment = LAYOUTS[layout]
    results = ranks(**mesh).run(train, environment(), *arguments, **options)
    steps = [
        {name: one for part in step for name, one in part.items()}
        | {
            name: torch.cat([part[name] for part in step[:2]])
            for name in step[0]
            if "ep" in mesh and is_of_experts(name)
        }
        for step in zip(*(own for own, _ in results), strict=True)
    ]
    return steps, [count for _, count in results]


def is_hidden(name):
    return "proj" in name and "bias" not in name


def stock_optimizers(model, name, folder):
    """Also gives the tensors that they step, with where each lies in the model: an expert is a matrix of its own."""
    places = {weight: (key, ...) for key, weight in model.named_parameters() if weight.requires_grad}
    if name == "torch muon":
        return [torch.optim.Muon(places, RATE, DECAY)], places
    if name != "muon":
        reset_bitsandbytes(name)
        settings = {key: value for key, value in RUN.items() if key.startswith(("adam", "learning", "weight"))}
        args = transformers.TrainingArguments(folder, use_cpu=True, optim=name, **settings)
        return [transformers.Trainer(model, args).create_optimizer()], places
    for weight in [weight for weight in places if weight.ndim == 3]:
        key, _ = places.pop(weight)
        places |= {matrix: (key, expert) for expert, matrix in enumerate(weight.detach())}
    hidden = [one for one, (key, _) in places.items() if is_hidden(key)]
    others = [
        {"params": [one], "weight_decay": DECAY * (one.ndim == 2)}
        for one, (key, _) in places.items()
        if not is_hidden(key)
    ]
    muon = torch.optim.Muon(hidden, RATE, DECAY, momentum=0.9, eps=1e-6, adjust_lr_fn="match_rms_adamw")
    return [muon, torch.optim.AdamW(others, RATE, BETAS, EPSILON)], places


def one_process(mesh, model, name, folder, given=None, dtype=torch.float32):
    """The last weights. Its gradients are computed in `dtype`. It checks any `given` ones, and steps by those."""
    with launched({}):
        optimizers, places = stock_optimizers(model, name, folder)
    for step in range(STEPS):
        computing = copy.deepcopy(model).to(dtype)
        computing.set_experts_implementation("eager")  # which has fp64
        mean_loss(computing, DOCUMENTS[4 * step : 4 * step + 4]).backward()
        torch.nn.utils.clip_grad_norm_(computing.parameters(), MAX_NORM)
        gradients = gradients_of(computing)
        if given:
            assert_same_gradients(given[step], gradients)
        for tensor, (key, index) in places.items():
            tensor.grad = (given[step] if given else gradients)[key][index].to(torch.float32, copy=True)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = RATE * ((STEPS - step) / STEPS)
            optimizer.step()
    return model.state_dict()


def saved(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def assert_equal(actual, expected):
    assert actual.keys() == expected.keys()
    assert not {
        name: relative_error(one, expected[name])
        for name, one in actual.items()
        if not torch.equal(one, expected[name])
    }


def cases(*usual, others):
    every = [(case, []) for case in usual] + [(case, [pytest.mark.exhaustive]) for case in others]
    return [pytest.param(*case, marks=marks + [pytest.mark.extras] * ("bit" in case[0])) for case, marks in every]


@pytest.mark.parametrize(
    ("name", "layout", "then"),
    cases(
        ("muon", "ddp", "fsdp2"),
        ("muon", "fsdp2", "stages"),
        ("muon", "hsdp", "one"),
        ("muon", "ddp with ep", "fsdp2 with ep"),
        ("adamw_torch", "fsdp2 with ep", "ddp with ep"),
        ("adafactor", "offloaded", "ddp"),
        ("paged_adamw_8bit", "fsdp2", "ddp"),
        others=[
            ("muon", "stages", "hsdp"),
            ("muon", "fsdp2 with ep", "ddp"),
            ("muon", "offloaded", "ddp"),
            ("adafactor", "stages", "hsdp"),
            ("adamw_8bit", "hsdp", "stages"),
            ("adamw_8bit", "ddp", "offloaded"),
            ("lion_8bit", "fsdp2", "one"),
            ("paged_adamw_32bit", "offloaded", "one"),
            ("ademamix_8bit", "fsdp2", "ddp"),
        ],
    ),
)
def test_the_steps_are_one_processs_and_resume_on_any_mesh(ranks, tmp_path, name, layout, then):
    model, checkpoint = small(tie_word_embeddings=layout == "stages"), tmp_path / "checkpoint-2"
    gradients, counts = run(ranks, layout, model, tmp_path, name)
    (expected,) = ranks().run(one_process, model, name, tmp_path, gradients)
    assert_equal(saved(tmp_path), expected)
    if name == "muon":  # 11 matrices, and 12 of experts, which each replica of HSDP steps where they are
        assert sum(counts) == STEPS * (11 + 12 * (1 + (layout == "hsdp"))) and min(counts) > 0

    run(ranks, layout, model, tmp_path / "resumed", name, checkpoint)
    assert_equal(saved(tmp_path / "resumed"), expected)

    last, _ = run(ranks, then, model, tmp_path / "moved", name, checkpoint)
    (expected,) = ranks().run(one_process, model, name, tmp_path, gradients[:2] + last)
    assert_equal(saved(tmp_path / "moved"), expected)


def test_rounding_moves_a_muon_run_no_further_than_it_moves_one_processs(ranks, tmp_path):
    model = small()
    start = model.state_dict()
    run(ranks, "fsdp2", model, tmp_path, "muon")
    ends = [one_process(None, copy.deepcopy(model), "muon", None, dtype=one) for one in (torch.float64, torch.float32)]
    exact, stock, ours = (
        torch.cat([(end[name] - start[name]).flatten() for name in start]) for end in (*ends, saved(tmp_path))
    )
    assert relative_error(ours, exact) <= 2 * relative_error(stock, exact)


def test_a_script_may_give_torchs_own_muon_to_an_adapter_under_fsdp2(ranks, tmp_path):
    model = with_lora(tiny(), target_modules=["q_proj", "down_proj"])
    gradients, _ = run(ranks, "fsdp2", model, tmp_path, "torch muon")
    expected = one_process(None, model, "torch muon", None, gradients)
    trained = {name.replace(".default", ""): one for name, one in expected.items() if "lora_" in name}
    assert_equal(load_file(tmp_path / "adapter_model.safetensors"), trained)


def hidden_names(mesh, model):
    hidden = hidden_matrices(seqshard.parallelize(model, mesh))
    return {name for name, weight in model.named_parameters() if weight in hidden}


@pytest.mark.parametrize(
    ("model_type", "is_matrix"),
    [
        ("qwen3_next", is_hidden),
        ("gpt_oss", is_hidden),
        ("gpt2", lambda name: ".c_" in name and name.endswith("weight")),
    ],
)
def test_muon_leaves_embeddings_routers_gates_convolutions_and_biases_to_adamw(ranks, model_type, is_matrix):
    model = tiny(model_type)
    assert ranks().run(hidden_names, model) == [set(filter(is_matrix, dict(model.named_parameters())))]


def train_with(mesh, environment, folder, resume=None, trainer=None, **arguments):
    with launched(environment):
        make_trainer(mesh, tiny(), folder, trainer, **RUN, **arguments).train(resume)


def refusal(*arguments, **options):
    return raised_by(train_with, *arguments, **options)


def test_an_optimizer_that_needs_all_weights_at_once_is_refused_under_fsdp2(ranks, tmp_path):
    joint = {"optimizer_cls_and_kwargs": (NormalisedSGD, {"lr": 0.1})}
    assert all(
        "no rank has them all" in one for one in ranks(sp=2).run(refusal, launcher("fsdp2"), tmp_path, None, joint)
    )


class StateInGroups(torch.optim.SGD):
    """As GrokAdamW keeps it."""

    def step(self, closure=None):
        for group in self.param_groups:
            group["state"] = {weight: weight.grad.clone() for weight in group["params"]}


def test_a_run_whose_state_was_not_saved_is_not_resumed_without_it(ranks, tmp_path):
    options = {"optimizer_cls_and_kwargs": (StateInGroups, {})}
    ranks().run(train_with, {}, tmp_path, None, options)
    assert "state in its groups" in ranks().run(refusal, {}, tmp_path, tmp_path / "checkpoint-1", options)[0]


@pytest.mark.extras
def test_the_state_of_torchs_adamw_is_not_taken_for_that_of_bitsandbytes(ranks, tmp_path):
    run(ranks, "one", tiny(), tmp_path, "adamw_torch")
    (error,) = ranks().run(refusal, {}, tmp_path, tmp_path / "checkpoint-1", optim="adamw_8bit")
    assert "AdamW of torch, but this run uses AdamW of bitsandbytes in 8 bits" in error
