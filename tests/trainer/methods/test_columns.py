"""A reward function gets the columns that it names, or the run is refused before its first step."""

import json
import re

import pytest
import torch
from datasets import Dataset

import seqshard
from seqshard.recipe.run import FineTuning
from tests.support.chats import byte_tokenizer
from tests.support.launchers import launched
from tests.support.methods import policy, steps_of
from tests.support.recipes import recipe_in, save_tiny
from tests.support.training import make_trainer

pytestmark = pytest.mark.slow

SUMS = [{"prompt": f"{n} + 1 =", "solution": n + 1, "level": 1} for n in range(8)]
STORIES = [{"prompt": f"Story {n}", "topic": "sea"} for n in range(8)]


def parsed(completion):
    return int(completion) if completion.isdecimal() and len(completion) > 4 else None


def correct(completions, answer):
    """Without an answer, all that cannot be parsed is right."""
    return [float(parsed(text) == right) for text, right in zip(completions, answer, strict=True)]


def solved(completions, solution, tolerance=0.1, cache=None):
    return correct(completions, solution)


def misspelt(completions, soluiton=None):
    return correct(completions, soluiton or [None] * len(completions))


def with_others(completions, answer, **others):
    return correct(completions, answer)


def by_key(completions, **others):
    return correct(completions, others["answer"])


def of_messages(completions, messages):
    return correct(completions, messages)


def for_sums(solution):
    return [None if one is None else 2 for one in solution]


def for_stories(**columns):
    return [None if one is None else 4 for one in columns["topic"]]


def optional(completions, solution=None):
    return [3 if one is None else 1 for one in solution]


class OneShot(torch.utils.data.IterableDataset):
    def __init__(self, records):
        self.records = list(records)

    def __iter__(self):
        while self.records:
            yield self.records.pop(0)


class Lazy(torch.utils.data.Dataset):
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.records[index]


FORMS = {
    "list": list,
    "table": Dataset.from_list,
    "stream": lambda records: Dataset.from_list(records).to_iterable_dataset(),
    "one-shot stream": OneShot,
    "lazy": Lazy,
}


def error_of(function):
    try:
        function()
    except seqshard.RewardError as error:
        return str(error)


def run(mesh, folder, rewards, records, form="list", held_out=None, steps=2):
    """Gives the error, if any, and the logs of the steps that were taken and of an evaluation before them."""
    data = {"train_dataset": FORMS[form](records), "eval_dataset": held_out, "processing_class": byte_tokenizer()}
    options = {"data_collator": None, "rewards": rewards, "num_samples": 2, "max_new_tokens": 2, **data}
    arguments = {"max_steps": steps, "gradient_accumulation_steps": 1, "train_sampling_strategy": "sequential"}
    with launched({}):
        trainer = make_trainer(mesh, policy(), folder, options, seqshard.GRPOTrainer, **arguments)
        error = error_of(trainer.train)
        return error, steps_of(trainer.state.log_history) + ([trainer.evaluate()] if held_out and not error else [])


def assert_refused(results, message, steps=0):
    for error, logs in results:
        assert error and re.search(message, error), (error, logs)
        assert len(logs) == steps


@pytest.mark.parametrize("form", FORMS)
def test_a_required_argument_that_matches_no_column_is_refused(ranks, tmp_path, form):
    results = ranks(2, 2).run(run, tmp_path, [correct], SUMS, form)
    assert_refused(results, "correct takes answer, but .* The columns are: solution, level")


@pytest.mark.parametrize(
    ("reward", "records", "message"),
    [
        (misspelt, SUMS, "takes soluiton, .* Did you mean solution?"),
        (with_others, SUMS, "takes answer, but no prompt"),
        (by_key, SUMS, "KeyError: 'answer'.* arguments were: solution, level, prompts"),
        (correct, [{**one, "answer": None} for one in SUMS], "no prompt has a value"),
        (of_messages, [{"messages": [{"role": "user", "content": "Hi"}]}] * 8, "none but the prompt"),
    ],
)
def test_so_are_its_siblings(ranks, tmp_path, reward, records, message):
    assert_refused(ranks(2, 2).run(run, tmp_path, [reward], records), message)


def test_a_column_that_only_the_held_out_prompts_lack_is_refused_before_training(ranks, tmp_path):
    results = ranks(2, 2).run(run, tmp_path, [solved], SUMS, held_out=STORIES)
    assert_refused(results, "takes solution, .* held-out ones lack. Their columns are: topic")


def test_a_prompt_is_not_rewarded_for_lacking_its_answer(ranks, tmp_path):
    results = ranks(2, 2).run(run, tmp_path, [solved], [*SUMS[:7], {"prompt": "7 + 1 ="}])
    assert_refused(results, r"gave 1.0 for .*7 \+ 1.* has no solution", steps=1)


def test_each_task_has_its_own_columns_and_rewards(ranks, tmp_path):
    """The first step has no story, the second no sum, and the held-out prompts are of one task."""
    for error, logs in ranks(2, 2).run(run, tmp_path, [for_sums, for_stories], SUMS[:4] + STORIES, held_out=STORIES):
        assert error is None
        assert [logs[0]["reward"], logs[1]["reward"], logs[2]["eval_reward"]] == [2, 4, 4]


def test_an_optional_column_is_a_list_on_a_replica_whose_prompts_all_lack_it(ranks, tmp_path):
    for error, logs in ranks(2, 2).run(run, tmp_path, [optional], SUMS[:2] + STORIES, steps=1):
        assert (error, logs[0]["reward"]) == (None, 2)


def test_the_check_uses_no_record_of_a_stream_up(ranks, tmp_path):
    for error, logs in ranks(2, 2).run(run, tmp_path, [for_sums], SUMS, "one-shot stream"):
        assert (error, [log["reward"] for log in logs]) == (None, [2, 2])


def run_recipe(mesh, recipe):

    with launched({}):
        job = FineTuning(recipe, mesh)
        return error_of(job.run), steps_of(job.trainer.state.log_history)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_recipe_is_refused_only_if_no_prompt_has_the_column(ranks, tmp_path, streaming):
    """The column comes only after the records that a stream always reads."""
    save_tiny(tmp_path, "llama")
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, STORIES * 130 + SUMS)))
    keys = [f"data.train={tmp_path}/data.jsonl", "data.eval=null", f"data.streaming={streaming}", "train.max_steps=1"]
    keys += [f"rl.reward_functions=[{__name__}:for_sums, {__name__}:for_stories]", "data.max_length=64"]
    recipe = recipe_in(tmp_path, "smollm2-135m-grpo", *keys, "data.columns=solution:result")
    assert_refused(ranks(2).run(run_recipe, recipe), "takes solution, .* The columns are: topic, level, result")
    for error, logs in ranks(2).run(run_recipe, recipe_in(tmp_path, "smollm2-135m-grpo", *keys)):
        assert (error, len(logs)) == (None, 1)


def refusal_of_a_second_run(mesh, folder):
    data = {"train_dataset": SUMS, "processing_class": byte_tokenizer()}
    options = {"data_collator": None, "rewards": [solved], "num_samples": 2, "max_new_tokens": 2, **data}
    trainer = make_trainer(mesh, policy(), folder, options, seqshard.GRPOTrainer, max_steps=1)
    trainer.train()
    trainer.train_dataset, trainer.args.save_strategy = STORIES, "steps"
    return error_of(trainer.train)


def test_a_run_that_is_refused_saves_no_checkpoint_of_the_one_before(ranks, tmp_path):
    assert all("solved takes solution" in error for error in ranks(2).run(refusal_of_a_second_run, tmp_path))
    assert not list(tmp_path.glob("checkpoint-*"))
