"""Distillation takes the steps that one process takes on the stock models' full logits."""

import copy
import json
import random
from collections import Counter
from functools import partial
from itertools import chain
from unittest.mock import patch

import pytest
import torch

import seqshard
from seqshard.loss import targets
from seqshard.rollout import Sample
from tests.support.agents import calling_policy, calling_tokenizer, double, spell
from tests.support.batches import Document, make_documents
from tests.support.cases import exhaustive_except
from tests.support.chats import byte_tokenizer
from tests.support.distillation import distillation_loss
from tests.support.experts import is_of_experts, tiny_moe
from tests.support.launchers import FSDP2, ZERO3, assert_sharded, launched, launcher
from tests.support.methods import (
    ANSWERS,
    answered,
    classifier,
    document,
    forwards_of,
    policy,
    processor_of,
    prompts,
    steps_of,
)
from tests.support.models import VOCABULARY, tiny, with_lora
from tests.support.reference import LOSS_TOLERANCE, losses, relative_error
from tests.support.stages import Picker, saved_state
from tests.support.steps import raised_by
from tests.support.training import DOCUMENTS, assert_same_run, make_trainer, sgd_step
from tests.support.trees import forest

pytestmark = pytest.mark.slow

WIDE = {"hidden_size": 72}
LOSS_KEYS = {"beta", "temperature", "cross_entropy_weight"}


class Watched(seqshard.DistillationTrainer):
    """A script's subclass, which notes each response."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.sampled = []

    def _score(self, responses, is_training):
        self.sampled.append(
            [(one.prompt.fields["number"], one.prompt.ids.tolist(), one.tokens, one.env_mask) for one in responses]
        )
        return super()._score(responses, is_training)


def distiller(mesh, model, folder, options, **arguments):
    arguments = {"train_sampling_strategy": "sequential", "num_train_epochs": 1, **arguments}
    return make_trainer(mesh, model, folder, {"data_collator": None, **options}, Watched, **arguments)


def distil(mesh, environment, model, folder, options, parallel=None, resume=None, **arguments):
    """An evaluation's metrics before training, the steps' logs, the samples, and how often rows changed ranks."""
    with launched(environment), patch.object(targets, "all_to_all", side_effect=targets.all_to_all) as moves:
        if parallel is not None:
            seqshard.parallelize(model, mesh, **parallel)
        trainer = distiller(mesh, model, folder, options, **arguments)
        before = trainer.evaluate(options["train_dataset"])
        trainer.train(resume)
        trainer.save_model()
        for frozen in (None, options["teacher"]) if environment else ():
            assert_sharded(trainer, frozen)
    held = {name: len(weight) for name, weight in options["teacher"].named_parameters() if is_of_experts(name)}
    logs = steps_of(trainer.state.log_history)
    return {"before": before, "logs": logs, "sampled": trainer.sampled, "moves": moves.call_count, "experts": held}


def on_documents(documents, form="packed"):
    return {"train_dataset": range(len(documents)), "data_collator": Picker(documents, form)}


def assert_steps(results, folder, model, teacher, steps, evaluated, settings):
    """Each of the `steps` is a list of forwards, and each of those a list of the documents of all replicas."""
    loss_of = partial(distillation_loss, teacher=teacher, **{key: settings[key] for key in LOSS_KEYS & set(settings)})
    before = loss_of(model, documents=evaluated, forwards=[]).item()
    assert [one["before"]["eval_loss"] for one in results] == pytest.approx([before] * len(results), abs=LOSS_TOLERANCE)
    trained = copy.deepcopy(model)
    logs = [sgd_step(trained, loss_of(trained, documents=[*chain(*step)], forwards=step)) for step in steps]
    saved = saved_state(folder, model)
    assert_same_run([(one["logs"], saved) for one in results], model, (logs, trained.state_dict()))


def assert_dataset_run(ranks, folder, name, model, teacher, documents=DOCUMENTS, parallel=None, **settings):
    options = {"teacher": teacher, **(settings if "train_dataset" in settings else on_documents(documents) | settings)}
    more = {"gradient_checkpointing": name == "fsdp2"}
    results = ranks.run(distil, launcher(name) if name else {}, model, folder, options, parallel, **more)
    steps = forwards_of(forwards_of(documents, 2 * ranks.dp), 2)
    assert_steps(results, folder, model, teacher, steps, documents, settings)
    return results


def assert_on_policy_run(ranks, folder, name, model, teacher, records=None, processor=None, **settings):
    """Gives the steps' documents."""
    records, processor = records or prompts(), processor or processor_of(model.config.model_type)
    options = {"teacher": teacher, "train_dataset": records, "processing_class": processor, "on_policy": True}
    options |= {"teacher_tokenizer": processor, "max_new_tokens": 6, "log_characters": 99, **settings}
    results = ranks.run(distil, launcher(name), model, folder, options)

    def document_of(number, prompt, tokens, is_sampled):
        if "tools" not in settings:
            return document(processor, records[number], tokens)
        labels = [token if one else -100 for token, one in zip(tokens, is_sampled or [1] * len(tokens), strict=True)]
        return Document(torch.tensor(prompt + tokens), torch.tensor([-100] * len(prompt) + labels))

    *evaluated, first, second = (
        [document_of(*one) for one in chain(*sampled)]
        for sampled in zip(*(one["sampled"] for one in results[:: ranks.sp]), strict=True)
    )
    assert [len(first), len(second)] == [count * settings.get("num_samples", 1) for count in (8, 1)]
    assert_steps(results, folder, model, teacher, [[first], [second]], [*chain(*evaluated)], {"beta": 1} | settings)
    lines = map(json.loads, (folder / "_completions.jsonl").read_text().splitlines())
    assert Counter(line["split"] for line in lines) == {"eval": 9, "train": 9}
    return first + second


def wider_teacher(ranks, folder, name):
    """On the same shards. Under ZeRO-3 the student's head is tied, and else the teacher's."""
    model = tiny(tie_word_embeddings=name == "zero3")
    teacher = tiny("qwen2", **WIDE, tie_word_embeddings=name != "zero3")
    results = assert_dataset_run(ranks(2, 2), folder, name, model, teacher)
    assert not any(one["moves"] for one in results)
    summed, count, _, _ = losses(model, DOCUMENTS)
    assert results[0]["before"]["eval_perplexity"] == pytest.approx((summed / count).exp().item(), rel=1e-5)


def hybrid_teacher(ranks, folder, name):
    """Its rows are brought to the student's zigzag shards."""
    documents = make_documents([60, 7, 45, 3, 1])
    results = assert_dataset_run(ranks(2, 2), folder, name, tiny(), tiny("qwen3_next"), documents, beta=1)
    assert results[0]["moves"]


def shared_prefixes(ranks, folder, name):
    """In Triton, with scaled and soft-capped logits."""
    settings = {"beta": 0.3, "temperature": 1.5, "cross_entropy_weight": 0.2, "parallel": {"loss_backend": "triton"}}
    documents = [forest()[number] for number in (2, 7, 8, 9)]
    assert_dataset_run(ranks(2, 2), folder, name, tiny("granite"), tiny("gemma2"), documents, **settings)


def adapters(ranks, folder, name, trained=("q_proj", "lm_head")):
    """On both heads, which have a bias."""
    model = with_lora(tiny("phi"), target_modules=list(trained))
    teacher = with_lora(tiny("phi", **WIDE), target_modules=["v_proj", "lm_head"])
    assert_dataset_run(ranks(2, 2), folder, name, model, teacher, DOCUMENTS[:8])


def frozen_head(ranks, folder, name):
    adapters(ranks, folder, name, trained=["q_proj"])


def teachers_experts(ranks, folder, name, student=tiny):
    results = assert_dataset_run(ranks(2, 2, ep=2), folder, name, student(), tiny_moe("mixtral"), DOCUMENTS[:8])
    assert {count for one in results for count in one["experts"].values()} == {4}


def experts_in_both(ranks, folder, name):
    """Only the student has a load-balancing loss."""
    teachers_experts(ranks, folder, name, tiny_moe)


def stages(ranks, folder, name):
    teacher = tiny("qwen2", **WIDE, tie_word_embeddings=True)
    assert_dataset_run(ranks(2, 1, 2), folder, None, tiny(), teacher, DOCUMENTS[:6], beta=1)


def chats(ranks, folder, name, images=True):
    """With no collator."""
    model, records, processor = policy("qwen2_vl"), prompts(images), processor_of("qwen2_vl")
    teacher = policy("qwen2_5_vl") if images else tiny("qwen2", vocab_size=model.config.text_config.vocab_size)
    answers = [[{"role": "assistant", "content": f"{text}."}] for text in ANSWERS]
    documents = [answered(processor, record, answer) for record, answer in zip(records, answers, strict=False)]
    records = [{**record, "completion": answer} for record, answer in zip(records, answers, strict=False)]
    options = {"train_dataset": records, "processing_class": processor}
    assert_dataset_run(ranks(2, 2), folder, name, model, teacher, documents, **options)


def text_teacher(ranks, folder, name):
    chats(ranks, folder, name, images=False)


def own_samples(ranks, folder, name):
    teacher = tiny("qwen2", **WIDE, vocab_size=259)
    assert_on_policy_run(ranks(2, 2), folder, name, policy(), teacher, num_samples=2, temperature=0.8)


def padding_rows(ranks, folder, name):
    """The student samples none that the teacher lacks."""
    model, teacher = tiny(vocab_size=600), tiny("qwen2", vocab_size=264)
    documents = assert_on_policy_run(ranks(2, 2), folder, name, model, teacher, beta=0.5)
    assert max(one.ids.max() for one in documents) < 264


def samples_about_images(ranks, folder, name):
    assert_on_policy_run(ranks(2, 2), folder, name, policy("qwen2_vl"), policy("qwen2_5_vl"), prompts(images=True))


def tool_calls(ranks, folder, name):
    options = {"processor": calling_tokenizer(), "tools": [double, spell], "max_new_tokens": 30}
    documents = assert_on_policy_run(ranks(2, 2), folder, name, calling_policy(), calling_policy("qwen2"), **options)
    assert any((one.labels == -100).diff().sum() > 1 for one in documents), "some have a tool's output"


class Echo:
    """An engine that answers with the prompt's end."""

    def update_weights(self, weights, version):
        assert dict(weights)

    def generate(self, prompts, **_):
        return [[Sample(list(prompt[-5:]), [-1.0] * 5, False)] for prompt in prompts]


def an_engine(ranks, folder, name):
    assert_on_policy_run(ranks(2, 2), folder, name, policy(), policy("qwen2"), engine=Echo(), overlap_steps=1)


def sharded(*runs, usual=None):
    """Each under DDP, FSDP2 and ZeRO-3. By default only the `usual` one of those runs."""
    marks = {"ddp": [], "fsdp2": [], "zero3": [pytest.mark.extras]}
    return [
        pytest.param(run, name, marks=own + [pytest.mark.exhaustive] * (name != usual))
        for run in runs
        for name, own in marks.items()
        if name == "ddp" or (run is not stages and (name == "fsdp2" or "experts" not in run.__name__))
    ]


@pytest.mark.parametrize(
    ("run", "name"),
    [
        *sharded(wider_teacher, own_samples, usual="fsdp2"),
        *sharded(hybrid_teacher, teachers_experts, stages, usual="ddp"),
        *sharded(shared_prefixes, adapters, frozen_head, experts_in_both, chats, text_teacher),
        *sharded(padding_rows, samples_about_images, tool_calls, an_engine),
        pytest.param(wider_teacher, "zero2", marks=[pytest.mark.extras, pytest.mark.exhaustive]),
    ],
)
def test_the_steps_and_the_held_out_loss_are_one_processs(ranks, tmp_path, run, name):
    run(ranks, tmp_path, name)


@pytest.mark.parametrize("seed", exhaustive_except(range(12), 0))
def test_any_mesh_families_and_documents(ranks, tmp_path, seed):
    draw = random.Random(seed)
    sp, dp = draw.choice([(1, 1), (2, 1), (3, 1), (4, 1), (2, 2)])
    kinds = ["llama", "gpt2", "cohere", "gemma3_text", "qwen3_5_text", "opt"]
    model, teacher = tiny(draw.choice(kinds)), tiny(draw.choice([*kinds, "mixtral"]), **WIDE)
    documents = draw.choice([forest(seed), make_documents(draw.choices(range(1, 70), k=7), seed=seed)])[: 4 * dp]
    options = on_documents(documents, draw.choice(["packed", "left_padded", "right_padded", "shift_labels"]))
    options |= {"beta": draw.choice([0, 0.5, 1]), "cross_entropy_weight": draw.choice([0, 0.5])}
    assert_dataset_run(ranks(sp, dp), tmp_path, None, model, teacher, documents, **options)


@pytest.mark.parametrize("name", exhaustive_except(["ddp", FSDP2, ZERO3], "ddp"))
def test_bf16_is_as_close_to_fp32_as_the_stock_models_in_bf16(ranks, tmp_path, name):
    # ZeRO starts its master weights from rounded ones.
    model, teacher, documents = tiny().bfloat16().float(), tiny("qwen2", **WIDE), DOCUMENTS[:8]
    options = on_documents(documents) | {"teacher": teacher}
    ranks(2, 2).run(distil, launcher(name, precision="bf16"), model, tmp_path, options, bf16=True)

    def change(dtype):
        trained = copy.deepcopy(model)
        loss = distillation_loss(own := copy.deepcopy(model).to(dtype), copy.deepcopy(teacher).to(dtype), documents)
        gradients = torch.autograd.grad(loss, list(own.parameters()))
        sgd_step(trained, sum((one * slope).sum() for one, slope in zip(trained.parameters(), gradients, strict=True)))
        return flat_change(trained.state_dict())

    def flat_change(state):
        return torch.cat([(state[name] - start).flatten() for name, start in model.state_dict().items()])

    ours, stock, exact = flat_change(saved_state(tmp_path, model)), change(torch.bfloat16), change(torch.float32)
    assert relative_error(ours, exact) <= 1.5 * relative_error(stock, exact)


def test_a_run_resumes_only_with_its_own_teacher_and_loss(ranks, tmp_path):
    def run(folder, resume=None, teacher=None, **settings):
        options = on_documents(DOCUMENTS) | {"teacher": teacher or tiny("qwen2"), **settings}
        return ranks().run(distil, {}, tiny(), tmp_path / folder, options, None, resume, **saving)

    saving, checkpoint = {"save_strategy": "steps", "save_steps": 1}, str(tmp_path / "first" / "checkpoint-1")
    run("first")
    run("second", checkpoint)
    torch.testing.assert_close(*(saved_state(tmp_path / one, tiny()) for one in ("first", "second")), rtol=0, atol=0)

    other = tiny("qwen2")
    other.lm_head.weight.data += 0.1
    for settings, cause in (({"teacher": other}, "the teacher's frozen weight lm_head"), ({"beta": 1}, "beta was 0")):
        options = on_documents(DOCUMENTS) | {"teacher": tiny("qwen2"), **settings}
        errors = ranks().run(refusal_to_train, tiny(), tmp_path / "third", options, checkpoint)
        assert all(error.startswith("CheckpointError") and cause in error for error in errors)


def refusal_to_train(mesh, model, folder, options, resume=None):
    return raised_by(lambda: distiller(mesh, model, folder, options).train(resume))


def test_a_batch_that_one_replicas_teacher_cannot_read_raises_on_all_ranks(ranks, tmp_path):
    options = on_documents(make_documents([5, 5, 30, 5])) | {"teacher": tiny("gpt2", max_position_embeddings=20)}
    for error in ranks(2, 2).run(refusal_to_train, tiny(), tmp_path, options):
        assert error.startswith("BatchError: The teacher cannot read a batch.") and "only 20 positions" in error


def refusals(mesh, folder):
    tokenizer, other = byte_tokenizer(), byte_tokenizer()
    other.add_tokens(["<think>"])
    policy("qwen2").save_pretrained(folder / "teacher")
    other.save_pretrained(folder / "teacher")
    saved = type(tiny("qwen2")).from_pretrained(folder / "teacher")
    model = policy()
    cases = {
        "'<think>' has id 259 in the teacher's tokenizer, and no id in the student's": {"teacher": saved},
        "differ by more than padding": {"teacher": tiny(), "teacher_tokenizer": tokenizer},
        f"predicts {VOCABULARY} ids and the student 259. Only their tokenizers": {"teacher": tiny()},
        "predicts no tokens": {"teacher": classifier()},
        "teacher is a str": {"teacher": "a/name"},
        "The teacher shares weights": {"teacher": model},
        "beta is 2": {"beta": 2},
        "max_new_tokens is for a student that samples": {"max_new_tokens": 3},
        "kl_coefficient is for GRPO and PPO": {"on_policy": True, "kl_coefficient": 0.1},
        "cross_entropy_weight is for a dataset's labels": {"on_policy": True, "cross_entropy_weight": 0.1},
        "Pass the tokenizer as processing_class": {"processing_class": None},
        "liger loss backend cannot distil": {"model": seqshard.parallelize(policy(), mesh, loss_backend="liger")},
    }
    errors = {}
    for cause, given in cases.items():
        options = {"teacher": policy("qwen2"), "processing_class": tokenizer, **given}
        errors[cause] = raised_by(distiller, mesh, options.pop("model", model), folder / "out", options)
    return errors


def test_what_cannot_be_distilled_is_refused(ranks, tmp_path):
    (errors,) = ranks().run(refusals, tmp_path)
    assert not {cause: error for cause, error in errors.items() if cause not in error}
