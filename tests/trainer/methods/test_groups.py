"""GRPO and PPO compute a group's prompt once, and leave out what adds nothing to the update."""

import copy
from collections import Counter
from unittest.mock import patch

import pytest
import torch
import transformers

import seqshard
from seqshard.data.vision.media import MediaReader
from seqshard.patches.structure import layers_of, transformers_model
from tests.support.cases import exhaustive_except
from tests.support.launchers import FSDP2, ZERO1, ZERO2, ZERO3, launched, launcher
from tests.support.methods import (
    QUESTIONS,
    Judge,
    answered,
    classifier,
    document,
    grpo_steps,
    policy,
    ppo_steps,
    processor_of,
    prompts,
    scores,
    steps_of,
)
from tests.support.models import with_lora
from tests.support.reference import LOSS_TOLERANCE, reference_step
from tests.support.training import assert_same_run, make_trainer
from tests.support.trees import distinct_tokens
from tests.trainer.methods.test_online import add_value_head, saved_state

pytestmark = pytest.mark.slow

SAMPLES = 3
RECORDS = [
    {"prompt": f"{number}: {question} " + "and so on, " * 4, "number": number}
    for number, question in enumerate(QUESTIONS[:8])
]


class Ties(Judge):
    """Gives all responses to the `tied` prompts 0, and no other group equal rewards."""

    def __init__(self, tied=()):
        super().__init__()
        self.tied = tied

    def __call__(self, completion_ids, number):
        self.calls.append(list(zip(number, completion_ids, strict=True)))
        return self.rewards(self.calls[-1])

    def rewards(self, responses):
        return [(one[0] not in self.tied) * (self.score(*one) + at % SAMPLES / 7) for at, one in enumerate(responses)]


def watch(model, name, passes):
    """Notes the rows of each pass through the first layer, but for the rollout's."""

    def note(layer, inputs, output):
        if passes["on"]:
            states = output[0] if isinstance(output, tuple) else output
            passes.setdefault("trained" if states.requires_grad else name, []).append(states.shape[1])
            if states.requires_grad:
                states.register_hook(lambda gradient: passes.setdefault("backward", []).append(gradient.shape[1]))

    inner = transformers_model(model)
    layers_of(inner.get_decoder())[0].register_forward_hook(note)


def train_watched(mesh, name, kind, model, folder, options, shares=True, **arguments):
    """Gives the logs, the responses of each rollout, the rows of each kind of pass, and the notices."""
    passes, notices, generate = {"on": True}, [], seqshard.rollout.generate

    def unwatched(*args, **kwargs):
        with patch.dict(passes, on=False):
            return generate(*args, **kwargs)

    options = {"train_dataset": RECORDS, "num_samples": SAMPLES, "max_new_tokens": 6, "data_collator": None, **options}
    options["processing_class"] = processor_of(model.config.model_type)
    arguments = {"train_sampling_strategy": "sequential", "num_train_epochs": 1, **arguments}
    with (
        launched(launcher(name)),
        patch("seqshard.trainer.methods.responses.generate", unwatched),
        patch("seqshard.patches.prefixes.say_once", notices.append),
    ):
        seqshard.parallelize(model, mesh, share_prefixes=shares)
        trainer = make_trainer(mesh, model, folder, options, getattr(seqshard, f"{kind}Trainer"), **arguments)
        watch(model, "inferred", passes)
        if trainer._reference is not None and trainer._reference.model is not model:
            watch(trainer._reference.model, "inferred", passes)
        for judge, _ in options["rewards"][1:]:
            watch(judge, "scored", passes)
        trainer.train()
        trainer.save_model()
    del passes["on"]
    return steps_of(trainer.state.log_history), options["rewards"][0].calls, passes, notices


class Run:
    """A run on `RECORDS`, in steps of four prompts for each replica."""

    def __init__(self, pool, name, kind, model, folder, tied=(), judge=None, shares=True, arguments=None, **settings):
        self.kind, self.model, self.folder, self.judge, self.sp = kind, model, folder, judge, pool.sp
        self.settings, self.ties = {"num_samples": SAMPLES, "max_new_tokens": 6, **settings}, Ties(tied)
        self.records, self.processor = settings.get("train_dataset", RECORDS), processor_of(model.config.model_type)
        options = {"rewards": [self.ties, *([(judge, self.processor)] if judge else [])], **settings}
        self.results = pool.run(train_watched, name, kind, model, folder, options, shares, **arguments or {})
        self.logs, _, _, self.notices = self.results[0]
        calls = zip(*(calls for _, calls, _, _ in self.results[:: self.sp]), strict=True)
        self.rollouts = [sorted((one for call in step for one in call), key=lambda one: one[0]) for step in calls]

    def documents(self, responses):
        return [document(self.processor, self.records[number], tokens) for number, tokens in responses]

    def judged(self, responses):
        texts = [self.processor.decode(tokens, skip_special_tokens=True) for _, tokens in responses]
        return [
            answered(self.processor, self.records[one[0]], text) for one, text in zip(responses, texts, strict=True)
        ]

    def assert_matches_reference(self):
        start = copy.deepcopy(self.model)
        if self.kind == "PPO":
            add_value_head(start)
        trained, reference, logs = copy.deepcopy(start), copy.deepcopy(self.model), []
        for responses in self.rollouts:
            rewards = torch.tensor(self.ties.rewards(responses), dtype=torch.float64)
            rewards += scores(self.judge, self.judged(responses)).detach() if self.judge else 0
            steps = grpo_steps if self.kind == "GRPO" else ppo_steps
            logs += steps(trained, reference, self.documents(responses), rewards.tolist(), self.settings)
        saved = saved_state(self.folder, self.model)
        assert_same_run([(history, saved) for history, *_ in self.results], start, (logs, trained.state_dict()))

    def passes(self, kind):
        """How many there were of this kind, which must be alike on all ranks, and their rows on all ranks."""
        rows = [passes.get(kind, []) for _, _, passes, _ in self.results]
        (count,) = set(map(len, rows))
        return count, sum(map(sum, rows))

    def assert_passes(self, kind, count, tokens):
        """A rank's shard may be rounded up, or be a filler token."""
        found, rows = self.passes(kind)
        assert found == count
        assert tokens <= rows <= tokens + count * len(self.results)

    def distinct(self, without=(), documents=None):
        kept = [[one for one in responses if one[0] not in without] for responses in self.rollouts]
        return sum(distinct_tokens((documents or self.documents)(responses)) for responses in kept)

    def real(self, without=()):
        return sum(map(len, self.documents(one for some in self.rollouts for one in some if one[0] not in without)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["GRPO", "PPO"])
@pytest.mark.parametrize("dp", [2, 1])
@pytest.mark.parametrize("name", exhaustive_except(["ddp", FSDP2, ZERO2, ZERO3], "ddp", "fsdp2"))
def test_every_pass_computes_a_prompt_once(ranks, tmp_path, name, dp, kind, lora):
    """Two samples' tokens hold a group of three. The models' dropout is off, and so keeps nothing from sharing."""
    model, judge = policy(attention_dropout=0.3), classifier("qwen2", attention_dropout=0.3).eval()
    model = with_lora(model, target_modules=["q_proj", "up_proj"], lora_dropout=0.3) if lora else model
    settings = {"updates": 2, "kl_coefficient": 0.2, "samples_per_forward": 2, "train_dataset": RECORDS[: 4 * dp]}
    run = Run(ranks(2, dp), name, kind, model.eval(), tmp_path, judge=copy.deepcopy(judge).train(), **settings)
    run.judge = judge
    run.assert_matches_reference()
    for passes in ("trained", "backward"):
        run.assert_passes(passes, 2 * 4, 2 * run.distinct())
    inferences = 1 if kind == "GRPO" else 2  # the reference's, and PPO's old values
    run.assert_passes("inferred", inferences * 4, inferences * run.distinct())
    run.assert_passes("scored", 4, run.distinct(documents=run.judged))
    saved = pytest.approx(1 - run.distinct() / run.real(), abs=1e-4)
    assert [log["tokens_saved"] for log in run.logs] == [saved] * 2
    assert not run.notices


def test_with_sharing_off_no_model_shares_and_all_tokens_count(ranks, tmp_path):
    settings = {"kl_coefficient": 0.2, "tokens_per_forward": 140, "train_dataset": RECORDS[:4]}
    run = Run(ranks(2), "ddp", "GRPO", policy(), tmp_path, judge=classifier("qwen2"), shares=False, **settings)
    run.assert_matches_reference()
    for passes in ("trained", "inferred"):
        run.assert_passes(passes, 8, run.real())
    assert run.passes("scored")[1] >= sum(map(len, run.judged(run.rollouts[0])))
    assert run.logs[0]["tokens_saved"] == 0


def test_with_dropout_kept_all_tokens_count_and_old_log_probs_have_none(ranks, tmp_path):
    settings = {"disable_dropout": False, "updates": 2, "tokens_per_forward": 140, "train_dataset": RECORDS[:4]}
    run = Run(ranks(2), "ddp", "GRPO", policy(attention_dropout=0.3), tmp_path, **settings)
    run.assert_passes("trained", 2 * 8, 2 * run.real())
    assert run.passes("inferred")[0] == 8
    assert run.logs[0]["tokens_saved"] == 0 and run.logs[0]["clipped"] > 0
    assert "attention_dropout is on" in run.notices[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", exhaustive_except([False, True], False))
@pytest.mark.parametrize("aggregation", ["token-mean", "seq-mean-token-mean"])
@pytest.mark.parametrize("name", exhaustive_except(["ddp", FSDP2, ZERO1, ZERO2, ZERO3], "ddp", "zero3"))
def test_tied_groups_are_in_no_pass_but_in_the_divisor_and_the_logs(ranks, tmp_path, name, aggregation, lora):
    """The second replica has nothing left, and the first has one group for each forward."""
    model, tied = with_lora(policy(), target_modules=["q_proj"]) if lora else policy(), (1, 2, 3, 6, 7)
    settings = {"updates": 2, "aggregation": aggregation, "tokens_per_forward": 100}
    settings["arguments"] = {"include_num_input_tokens_seen": "all"}
    run = Run(ranks(2, 2), name, "GRPO", model, tmp_path, tied, **settings)
    run.assert_matches_reference()
    for passes in ("trained", "backward"):
        run.assert_passes(passes, 2 * 3, 2 * run.distinct(without=tied))
    assert run.passes("inferred") == (0, 0)
    shared = run.real(without=tied) - run.distinct(without=tied)
    assert run.logs[1]["tokens_saved"] == pytest.approx(shared / run.real(), abs=1e-4)
    assert run.logs[1]["num_input_tokens_seen"] == 2 * run.real()
    assert run.logs[0]["equal_rewards"] == 5 / 8
    targets = sum(len(tokens) for _, tokens in run.rollouts[0])
    assert run.logs[1]["clipped"] * targets == pytest.approx(clipped_targets(run)) != 0


def clipped_targets(run):
    """In the second update of the first rollout."""
    responses, model = run.rollouts[0], copy.deepcopy(run.model)
    documents, rewards = run.documents(responses), torch.tensor(run.ties.rewards(responses)).view(-1, SAMPLES)
    next(grpo_steps(model, model, documents, rewards.flatten().tolist(), run.settings))
    count = 0
    for one, advantage in zip(documents, (rewards - rewards.mean(1, keepdim=True)).flatten(), strict=True):
        new, old = (each(one.ids[None]).logits[0, :-1].log_softmax(1) for each in (model, run.model))
        ratios = (new - old).gather(1, one.ids[1:, None]).exp()[one.labels[1:] != -100]
        count += int(((advantage > 0) & (ratios > 1.2) | (advantage < 0) & (ratios < 0.8)).sum())
    return count


@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        ("fsdp2", "llama"),
        pytest.param("zero2", "llama", marks=ZERO2.marks),
        pytest.param("zero3", "llama", marks=[*ZERO3.marks, pytest.mark.exhaustive]),
        pytest.param("ddp", "qwen3_moe", marks=pytest.mark.exhaustive),
        pytest.param("ddp", "qwen2_5_vl", marks=pytest.mark.exhaustive),
    ],
)
def test_a_step_with_only_ties_still_has_its_weight_decay_and_momentum(ranks, tmp_path, name, model_type):
    model = policy(model_type, **({"output_router_logits": False} if model_type == "qwen3_moe" else {}))
    arguments = {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 4}
    settings = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.5, "momentum": 0.9})}
    settings["arguments"] = arguments | {"weight_decay": 0.1}
    run = Run(ranks(2), name, "GRPO", model, tmp_path / "both", range(4, 8), **settings)
    assert run.passes("backward")[0] == 2 and run.results[0][2]["backward"][1] == 1
    assert [run.logs[1][key] for key in ("loss", "grad_norm", "clipped", "tflops_per_device")] == [0] * 4
    assert "entropy" not in run.logs[1]

    once, expected = copy.deepcopy(model), {}
    responses = run.rollouts[0]
    (first,) = grpo_steps(once, model, run.documents(responses), run.ties.rewards(responses), run.settings)
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    for key, start in model.state_dict().items():
        decay = 0.5 * 0.1 * (key in decayed and ".visual." not in key)  # text gives the encoder no gradient
        after = once.state_dict()[key] - decay * start
        expected[key] = after + 0.9 * (after - start) - decay * after
    assert_same_run([(run.logs, saved_state(tmp_path / "both", model))], model, ([first, (0, 0)], expected))


@pytest.mark.parametrize(
    ("kind", "model_type", "settings", "is_needed"),
    [
        ("GRPO", "llama", {"entropy_coefficient": 0.1}, True),
        ("GRPO", "llama", {"kl_coefficient": 0.1, "reference_model": policy(initializer_range=0.1)}, True),
        ("GRPO", "qwen3_moe", {}, True),
        ("PPO", "llama", {}, True),
        ("PPO", "llama", {"value_coefficient": 0}, False),
    ],
    ids=["entropy", "kl", "load-balancing", "value", "no-value"],
)
def test_another_term_keeps_tied_groups(ranks, tmp_path, kind, model_type, settings, is_needed):
    settings = {"train_dataset": RECORDS[:4], **settings}
    run = Run(ranks(2), "ddp", kind, policy(model_type), tmp_path, range(4), **settings)
    run.assert_passes("backward", *((2, run.distinct()) if is_needed else (1, 0)))


class AlsoImitating(seqshard.GRPOTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, {**inputs, "output_log_probs": True}, True, num_items_in_batch)
        return loss - outputs.log_probs.sum() * self.mesh.dp_size / num_items_in_batch


def train_imitating(mesh, model, folder):
    options = {"train_dataset": RECORDS[:4], "rewards": [ties := Ties(range(4))], "data_collator": None, "updates": 2}
    options |= {"num_samples": SAMPLES, "max_new_tokens": 6, "processing_class": processor_of("llama")}
    (trainer := make_trainer(mesh, model, folder, options, AlsoImitating, max_steps=2)).train()
    return steps_of(trainer.state.log_history)[0]["loss"], ties.calls[0]


def test_a_subclasss_own_loss_gets_tied_groups_and_the_outputs_that_it_asks_for(ranks, tmp_path):
    ((loss, responses),) = ranks().run(train_imitating, model := policy(), tmp_path)
    documents = [document(processor_of("llama"), RECORDS[number], tokens) for number, tokens in responses]
    assert loss == pytest.approx(reference_step(model, documents)[0], abs=LOSS_TOLERANCE)


def count_image_work(mesh, model, folder):
    counts, features = Counter(), MediaReader.features

    def decode(*args):
        counts["decoded"] += 1
        return features(*args)

    def note(module, inputs, output):
        counts["trained" if output.requires_grad else "inferred"] += len(output)

    model.model.visual.patch_embed.register_forward_hook(note)
    options = {"train_dataset": prompts(images=True)[:2], "rewards": [Ties()], "updates": 2, "samples_per_forward": 2}
    with patch.object(MediaReader, "features", decode):
        train_watched(mesh, "ddp", "GRPO", model, folder, options)
    return counts


def test_a_prompts_image_is_decoded_once_and_encoded_once_in_each_pass(ranks, tmp_path):
    first, second = ranks(2).run(count_image_work, policy("qwen2_5_vl"), tmp_path)
    processor = processor_of("qwen2_5_vl")
    patches = sum(len(document(processor, one, []).media["pixel_values"]) for one in prompts(images=True)[:2])
    assert first["decoded"] == 2
    fillers = 4 * 2  # in each forward, one rank has no frame
    assert (first + second)["trained"] == 2 * (patches + fillers)
