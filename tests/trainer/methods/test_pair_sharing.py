"""A pair's prompt is computed once in each forward, and DPO's reference sees a pair once in a run."""

import copy
import logging
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from PIL import Image
from transformers import AutoModelForSequenceClassification, TrainerCallback

import seqshard
from seqshard.notices import logger, say_once
from seqshard.patches import forward
from seqshard.trainer.methods import reference_cache
from tests.support.launchers import EXTRAS, launched, launcher
from tests.support.methods import (
    classifier,
    dpo_loss,
    forwards_of,
    pair_documents,
    pairs,
    policy,
    processor_of,
    reward_loss,
    steps_of,
)
from tests.support.models import with_lora
from tests.support.reference import LOSS_TOLERANCE
from tests.support.stages import saved_state
from tests.support.training import assert_same_run, make_trainer, sgd_step
from tests.support.trees import distinct_tokens
from tests.support.vision import clip, picture
from tests.trainer.methods.test_runs import assert_same_end

pytestmark = pytest.mark.slow

# Pairs change their replica and their neighbour. Pair 8 is new in the second epoch, beside an old one.
ORDERS = [[0, 1, 2, 3, 4, 5, 6, 7], [2, 7, 5, 0, 6, 3, 8, 4]]
RECORDS = [{**one, "prompt": f"{one['number']}. Answer this in a word: {one['prompt']}"} for one in pairs(chat=False)]
SP2, SQUARE, STAGES = {"sp": 2}, {"sp": 2, "dp": 2}, {"dp": 2, "pp": 2}
RARE = [pytest.mark.exhaustive, *EXTRAS]


class InOrders:
    def __init__(self, orders):
        self.orders, self.epoch = orders, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.orders[0])

    def __iter__(self):
        return iter(self.orders[self.epoch])


@contextmanager
def decoder_runs():
    """This rank's tokens in each forward with gradients, and in each without."""
    runs, run_decoder = {True: [], False: []}, forward.run_decoder

    def counting(backbone, shard, *args, **kwargs):
        runs[torch.is_grad_enabled()].append(shard.layout.local_count)
        return run_decoder(backbone, shard, *args, **kwargs)

    with patch.object(forward, "run_decoder", counting):
        yield runs[True], runs[False]


def trainer_of(mesh, model, folder, records=RECORDS, orders=ORDERS, kind="DPOTrainer", options=None, **arguments):
    """A step has four pairs, two in each forward."""
    data = {"train_dataset": records, "train_sampler": InOrders(orders), "data_collator": None}
    options = {**data, "processing_class": processor_of(model.config.model_type), **(options or {})}
    arguments = {"num_train_epochs": len(orders), "gradient_accumulation_steps": 2 // mesh.dp_size, **arguments}
    return make_trainer(mesh, model, folder, options, getattr(seqshard, kind), **arguments)


def counted_run(mesh, name, *args, resume=None, **kwargs):
    with launched(launcher(name) if name else {}), decoder_runs() as runs:
        (trainer := trainer_of(mesh, *args, **kwargs)).train(resume)
        trainer.save_model()
    return steps_of(trainer.state.log_history), *runs


def documents_of(model, indices, records=RECORDS):
    return pair_documents(processor_of(model.config.model_type), [records[index] for index in indices])


def assert_dpo_steps(results, model, folder, records=RECORDS, orders=ORDERS, after_step=lambda *_: None):
    trained, reference, logs = copy.deepcopy(model), copy.deepcopy(model), []
    for step in (step for order in orders for step in forwards_of(order, 4)):
        logs.append(sgd_step(trained, dpo_loss(trained, reference, documents_of(model, step, records))[0]))
        after_step(len(logs), reference)
    saved = saved_state(folder, model)
    assert_same_run([(history, saved) for history, *_ in results], model, (logs, trained.state_dict()))


@pytest.mark.parametrize(
    ("mesh", "name", "lora"),
    [
        (SQUARE, "fsdp2", False),
        (STAGES, None, False),
        pytest.param(SQUARE, "zero3", True, marks=RARE),
        pytest.param(SP2, "ddp", False, marks=RARE),
        pytest.param(SQUARE, "ddp", True, marks=RARE),
        pytest.param(SQUARE, "fsdp2", True, marks=RARE),
        pytest.param(SQUARE, "zero2", False, marks=RARE),
        pytest.param(SQUARE, "zero2", True, marks=RARE),
        pytest.param(SQUARE, "zero3", False, marks=RARE),
        pytest.param(STAGES, None, True, marks=RARE),
        pytest.param({"sp": 2, "pp": 2}, None, False, marks=RARE),
    ],
)
def test_the_reference_computes_each_pair_once_wherever_it_lands(ranks, tmp_path, mesh, name, lora):
    model = with_lora(policy(tie_word_embeddings=False), target_modules=["q_proj", "lm_head"]) if lora else policy()
    results = ranks(**mesh).run(counted_run, name, model, tmp_path)
    assert_dpo_steps(results, model, tmp_path)

    histories, trained, frozen = zip(*results, strict=True)
    each = [distinct_tokens(documents_of(model, [index])) for index in range(9)]
    assert sum(map(sum, trained)) == mesh.get("pp", 1) * sum(each[index] for order in ORDERS for index in order)
    assert sum(map(sum, frozen)) == mesh.get("pp", 1) * sum(each)
    assert {len(runs) for runs in frozen} == {4 // mesh.get("dp", 1) + 1}
    assert min(entry["tokens_saved"] for entry in histories[0]) > 0.35


@pytest.mark.parametrize("pool", ["ranks", pytest.param("cuda_ranks", marks=pytest.mark.exhaustive)])
def test_pairs_with_equal_ids_and_other_images_are_other_pairs(request, tmp_path, pool):
    """The second epoch's forwards have a new image after an old one, a new one before text, and nothing new."""
    first, _, text, *_ = pairs(images=True)
    records = [*({**first, "images": [Image.fromarray(picture(2, 3, seed))]} for seed in range(5)), text]
    model, orders = policy("qwen2_5_vl"), [[0, 5, 1, 2], [1, 3, 4, 5], [4, 0, 2, 3]]
    results = request.getfixturevalue(pool)(2).run(counted_run, None, model, tmp_path, records, orders)
    assert_dpo_steps(results, model, tmp_path, records, orders)
    assert [len(frozen) for *_, frozen in results] == [4, 4]


def test_a_pair_is_known_by_its_labels_and_its_videos_and_not_by_its_neighbours():
    processor, model = processor_of("qwen2_5_vl"), seqshard.parallelize(policy("qwen2_5_vl"), seqshard.init_mesh())

    def pair(seed, frames=2, first_label=1, seconds=1.0):
        text = "<|vision_start|><|video_pad|><|vision_end|>ab"
        both = dict(processor(text=[text] * 2, videos=[clip(frames, 2, 2, seed)] * 2, return_tensors="pt"))
        ids, kinds, _ = (both.pop(name) for name in ("input_ids", "mm_token_type_ids", "attention_mask"))
        places = torch.arange(ids.shape[1]).expand_as(ids)
        tokens = {"input_ids": ids, "labels": ids.masked_fill(places < first_label, -100), "position_ids": places}
        tokens = {name: values.reshape(1, -1) for name, values in (tokens | {"mm_token_type_ids": kinds}).items()}
        return tokens, both | {"second_per_grid_ts": torch.full((2,), seconds)}

    def cut(*some):
        tokens, media = (
            {name: torch.cat([one[name] for one in parts], 1 - axis) for name in parts[0]}
            for axis, parts in enumerate(zip(*some, strict=True))
        )
        return reference_cache._Pairs(tokens | media, model)

    every = [pair(0), pair(0, frames=4), pair(1), pair(0, first_label=2), pair(0, seconds=2.0)]
    keys = cut(*every).keys
    assert len(set(keys)) == 5
    assert keys == [cut(one).keys[0] for one in every]
    assert cut(*every).to_run([False, True, False, False, True]) == [True] * 5


def shift(step, reference):
    """One weight alone, and through `data` as TRL's callback does, which no version counter sees."""
    weight = reference.get_parameter("model.layers.1.mlp.down_proj.weight")
    if step == 3:
        local = weight.to_local() if hasattr(weight, "to_local") else getattr(weight, "ds_tensor", weight)
        local.data.mul_(2)


class Shifting(TrainerCallback):
    def __init__(self, reference):
        self.reference = reference

    def on_step_end(self, args, state, control, **_):
        shift(state.global_step, self.reference)


@pytest.mark.parametrize("name", ["ddp", pytest.param("fsdp2", marks=RARE), pytest.param("zero3", marks=RARE)])
def test_a_reference_that_a_callback_changes_is_run_again(ranks, tmp_path, name):
    model, reference = policy(), policy()
    options = {"reference_model": reference, "callbacks": [Shifting(reference)]}
    results = ranks(2).run(counted_run, name, model, tmp_path, options=options)
    assert_dpo_steps(results, model, tmp_path, after_step=shift)


def evaluations(mesh, name, model, folder):
    """The loss and the count of forwards of each: before training, after it, and with the reference changed."""

    def evaluate():
        with decoder_runs() as (_, runs):
            return trainer.evaluate(RECORDS[:4])["eval_loss"], len(runs)

    with launched(launcher(name)):
        trainer = trainer_of(mesh, model, folder, options={"reference_model": (reference := policy())}, max_steps=1)
        before, _, after = evaluate(), trainer.train(), evaluate()
        trainer.save_model()
        shift(3, reference)
        return before, after, evaluate()


@pytest.mark.parametrize("name", ["fsdp2", pytest.param("ddp", marks=RARE), pytest.param("zero3", marks=RARE)])
def test_evaluations_share_their_reference_until_it_changes(ranks, tmp_path, name):
    (losses, counts), _ = (zip(*one, strict=True) for one in ranks(2).run(evaluations, name, policy(), tmp_path))
    assert counts == (4, 2, 4)
    trained, shifted = policy(), policy()
    trained.load_state_dict(saved_state(tmp_path, trained))
    shift(3, shifted)
    expected = [dpo_loss(trained, one, documents_of(one, range(4)))[0].item() for one in (policy(), shifted)]
    assert losses[1:] == pytest.approx(expected, abs=LOSS_TOLERANCE)


@pytest.mark.parametrize(
    ("mesh", "name", "lora"),
    [
        (SP2, "ddp", False),
        pytest.param(SQUARE, "fsdp2", False, marks=RARE),
        pytest.param(SQUARE, "zero3", True, marks=RARE),
        pytest.param(STAGES, None, False, marks=RARE),
    ],
)
def test_a_run_that_resumes_in_a_later_epoch_ends_bit_for_bit_the_same(ranks, tmp_path, mesh, name, lora):
    run = (counted_run, name, with_lora(policy()) if lora else policy())
    ranks(**mesh).run(*run, tmp_path / "full", save_strategy="steps", save_steps=3)
    results = ranks(**mesh).run(*run, tmp_path / "resumed", resume=str(tmp_path / "full/checkpoint-3"))
    assert_same_end(tmp_path / "full", tmp_path / "resumed")
    new_tokens = distinct_tokens(documents_of(run[2], [8]))
    assert sum(sum(frozen) for *_, frozen in results) == mesh.get("pp", 1) * new_tokens


def with_room_for_five(mesh, *args):
    with patch.object(reference_cache, "MOST_PAIRS", 5):
        return counted_run(mesh, None, *args)


def test_pairs_beyond_the_limit_are_computed_each_time(ranks, tmp_path):
    ((_, _, frozen),) = results = ranks().run(with_room_for_five, model := policy(), tmp_path)
    assert_dpo_steps(results, model, tmp_path)
    assert sum(frozen) == distinct_tokens(documents_of(model, range(9))) + distinct_tokens(
        documents_of(model, [5, 6, 7])
    )


def test_a_reference_whose_frequencies_follow_the_batch_runs_in_every_epoch(ranks, tmp_path):
    model = policy(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    ((_, trained, frozen),) = ranks().run(counted_run, None, model, tmp_path)
    assert frozen == trained


def with_notices(mesh, *args, **kwargs):
    say_once.cache_clear()
    with patch.object(logging.Logger, "handle", autospec=True) as handle:
        result = counted_run(mesh, None, *args, **kwargs)
    return result, [call.args[1].getMessage() for call in handle.call_args_list if call.args[0] is logger]


def test_a_reward_model_shares_each_prompt_and_logs_so_though_it_has_dropout(ranks, tmp_path):
    model, trained = classifier(attention_dropout=0.3), classifier()
    results, notices = zip(
        *ranks(2).run(with_notices, model, tmp_path, orders=ORDERS[:1], kind="RewardTrainer"), strict=True
    )
    steps = [documents_of(model, step) for step in forwards_of(ORDERS[0], 4)]
    logs = [sgd_step(trained, reward_loss(trained, step)) for step in steps]
    saved = saved_state(tmp_path, model, AutoModelForSequenceClassification)
    assert_same_run([(history, saved) for history, *_ in results], model, (logs, trained.state_dict()))
    assert sum(sum(runs) for _, runs, _ in results) == sum(map(distinct_tokens, steps))
    saved_shares = [1 - distinct_tokens(step) / sum(map(len, step)) for step in steps]
    assert [entry["tokens_saved"] for entry in results[0][0]] == pytest.approx(saved_shares, abs=1e-4)
    assert ["trains without" in notice for notice in notices[0]] == [True]
