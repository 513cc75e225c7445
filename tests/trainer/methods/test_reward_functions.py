"""Reward functions that were written for verl or TRL get what they would get there."""

import asyncio
import math
import pickle
import signal
import threading
import time
from functools import partial

import numpy as np
import pytest

from seqshard import RewardError
from seqshard.data.document import Document
from seqshard.trainer.methods.columns import Columns
from seqshard.trainer.methods.responses import Response
from seqshard.trainer.methods.reward_functions import reward_function
from seqshard.trainer.methods.reward_loading import import_reward, reward_files, with_settings

ROW = {"data_source": "gsm8k", "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 7}, "score": 9}


def group(row=ROW, texts=("4", "5"), **fields):
    prompt = Document(np.zeros(2, np.int32), np.zeros(2, bool), fields={"prompt": "2 + 2", **row})
    return [Response(prompt, [1, 2, 3], text, True, **fields) for text in texts]


def scores_of(function, responses=None):
    return reward_function(function)(responses or group(), [], "the state")


def single(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
    assert (data_source, kwargs) == ("gsm8k", {})
    assert extra_info == {"index": 7, "num_turns": 2, "rollout_reward_scores": {}}
    extra_info["index"] += 1
    return float(solution_str == ground_truth)


def batched(data_sources, solution_strs, ground_truths, extra_infos):
    return np.array(list(map(single, data_sources, solution_strs, ground_truths, extra_infos)))


async def awaited(data_source, solution_str, ground_truth, extra_info):
    return single(data_source, solution_str, ground_truth, extra_info)


async def awaited_batch(solution_strs, ground_truths):
    return [{"score": text == truth} for text, truth in zip(solution_strs, ground_truths, strict=True)]


def with_a_setting(solution_str, ground_truth, score=1.0):
    return score * (solution_str == ground_truth)


@pytest.mark.parametrize("function", [single, batched, awaited, awaited_batch, with_a_setting])
def test_each_of_verls_forms_scores(function):
    assert scores_of(function).values == [1, 0]


def test_a_function_that_names_trls_arguments_gets_a_column_called_solution_str_as_a_list():
    scores = scores_of(lambda completions, solution_str: solution_str, group({"solution_str": 3}))
    assert scores.values == [3, 3]


def test_async_calls_run_concurrently():
    barrier = asyncio.Barrier(2)

    async def meeting(solution_str):
        return await asyncio.wait_for(barrier.wait(), 5)

    assert sorted(scores_of(meeting).values) == [0, 1]


def test_a_client_stays_alive_between_calls_and_a_notebook_may_call():
    tasks, ticked = [], threading.Event()

    async def client(completions):
        tasks.append(asyncio.get_running_loop().call_later(0.05, ticked.set))
        return [1, 2]

    async def notebook():
        return scores_of(client).values

    assert scores_of(client).values == [1, 2]
    assert ticked.wait(5)
    assert asyncio.run(notebook()) == [1, 2]


class Timeout(BaseException):
    pass


def checked(solution_str):
    def ring(*_):
        raise Timeout

    signal.signal(signal.SIGALRM, ring)
    if solution_str == "4":
        signal.alarm(100)  # which it forgets to cancel
        return 1
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        time.sleep(5)
    except Timeout:
        if solution_str == "uncaught":
            raise
        return -1


async def checked_in_a_coroutine(solution_str):
    return checked(solution_str)


@pytest.fixture
def no_alarm():
    handler, timer = signal.getsignal(signal.SIGALRM), signal.setitimer(signal.ITIMER_REAL, 0)
    yield
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, *timer)


@pytest.mark.parametrize("function", [checked, checked_in_a_coroutine])
def test_a_checker_may_use_an_alarm_and_none_outlasts_it(function, no_alarm):
    assert scores_of(function, group(texts=["5", "4"])).values == [-1, 1]
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)
    with pytest.raises(RewardError, match="raised Timeout"):
        scores_of(function, group(texts=["uncaught"]))


def test_a_dicts_further_keys_are_kept_and_none_means_that_a_function_does_not_apply():
    scores = scores_of(lambda solution_str: {"score": 2, "pred": "x"} if solution_str == "4" else None)
    assert (scores.values[0], math.isnan(scores.values[1]), scores.details) == (2, True, [{"pred": "x"}, {}])


def undecorated(*args, **kwargs):
    return with_a_setting(*args, **{name: kwargs[name] for name in kwargs.keys() & {"solution_str"}})


@pytest.mark.parametrize(
    ("function", "row", "message"),
    [
        (lambda solution_str: {"acc": 1}, ROW, 'under "score"'),
        (lambda solution_str: {"score": "1"}, ROW, "gave '1' for the response"),
        (lambda solution_strs: [1], ROW, "for 2 responses"),
        (lambda completions: [{"score": 1}] * 2, ROW, "Return a finite number"),
        (single, {**ROW, "reward_model": {"style": "rule"}}, "the prompt '2 . 2' has no reward_model.ground_truth"),
        (lambda log_extra: log_extra("x", [1]) or [0, 0], ROW, "log_extra 1 values of x for 2 responses"),
        (undecorated, ROW, "functools.wraps"),
    ],
)
def test_a_mistake_is_named(function, row, message):
    with pytest.raises(RewardError, match=message):
        scores_of(function, group(row))


def test_data_without_verls_columns_is_refused_beforehand():
    data = Columns.of([{"answer": 4}], True)
    with pytest.raises(RewardError, match=r"takes ground_truth, .* The columns are: answer"):
        reward_function(with_a_setting).check(data, None, ())
    with pytest.raises(RewardError, match=r"takes data_sources, but the held-out prompts have no data_source"):
        reward_function(batched).check(data, Columns.of([ROW], True), ())
    with pytest.raises(RewardError, match="takes reward_router_address"):
        reward_function(lambda solution_str, reward_router_address: 0).check(data, None, ())
    assert scores_of(with_a_setting, group({"ground_truth": "5"})).values == [0, 1]


def test_extras_are_further_columns():
    responses, data = group(extras={"environments": 3}, env_mask=[1, 0, 1]), Columns.of([ROW], True)
    function = reward_function(lambda environments: environments)
    for extras in (["environments"], None):
        function.check(data, None, extras)
    with pytest.raises(RewardError, match="takes environments"):
        function.check(data, None, ())
    function.check_extras(responses, data.values)
    with pytest.raises(RewardError, match=r"takes environments, .* rollout_func"):
        function.check_extras(group(), data.values)
    assert function(responses, [], None).values == [3, 3]
    in_verls = scores_of(
        lambda solution_str, extra_info: extra_info["environments"] * extra_info["num_turns"], responses
    )
    assert in_verls.values == [12, 12]


def test_a_function_gets_trls_hooks():
    def logging(completions, trainer_state, **others):
        others["log_metric"]("accuracy", np.float32(0.5))
        others["log_extra"]("seen", [trainer_state] * 2)
        return [0, 0]

    reward_function(logging).check(Columns.of([ROW], True), None, ())
    scores = scores_of(logging)
    assert (scores.metrics, scores.columns) == ([("accuracy", 0.5)], {"seen": ["the state"] * 2})


def test_a_function_is_found_in_a_file_of_any_name(tmp_path):
    (file := tmp_path / "my-rewards" / "math.py").parent.mkdir()
    file.write_text("import math\ndef compute_score(solution_str): return math.pi\nother = compute_score\n")
    function = import_reward(str(file))
    assert function is import_reward(f"{file}:other") is pickle.loads(pickle.dumps(function))
    assert (function(""), reward_files(f"{file}:other")) == (math.pi, [file])
    for path, message in [(f"{file}:nothing", "Name a function in that file"), (f"{tmp_path}/no.py", "there is no")]:
        with pytest.raises(ValueError, match=message):
            import_reward(path)


def test_a_setting_goes_to_the_functions_that_take_it():
    first, second = with_settings([with_a_setting, batched], {"score": 3})
    assert (scores_of(first).values, second) == ([3, 0], batched)
    assert reward_function(partial(first, score=2)).name == "with_a_setting"
    with pytest.raises(ValueError, match="No reward function takes scroe"):
        with_settings([with_a_setting], {"scroe": 3})
