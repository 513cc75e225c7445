"""A recipe's steps mix its tasks, and a resumed run has the steps of an unbroken one."""

import pytest

from tests.support.recipes import save_tiny
from tests.support.seen import STREAM, is_long, numbered_recipe, run_steps

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    save_tiny(tmp_path, "llama", num_hidden_layers=1)
    return tmp_path


@pytest.mark.parametrize("mode", [{}, STREAM], ids=["cached", "streamed"])
@pytest.mark.parametrize(
    ("method", "data", "rows"),
    [("sft", {"packing": False}, 8), ("sft", {"max_length": 128}, 2), ("dpo", {}, 8), ("grpo", {}, 8)],
    ids=["documents", "packed", "pairs", "prompts"],
)
def test_a_step_of_an_even_mix_holds_both_tasks(ranks, folder, mode, method, data, rows):
    """By chance, one step of eight samples in 128 would not."""
    recipe = numbered_recipe(folder, method, 400, mode | data, "train.max_steps=12", dp=2, rows=rows)
    steps = run_steps(ranks(dp=2), recipe)
    assert len(steps) == 12
    assert sum(len(set(map(is_long, step["samples"]))) == 1 for step in steps) <= 1


@pytest.mark.parametrize("mode", [{}, STREAM], ids=["cached", "streamed"])
def test_each_epoch_has_other_rows_and_resumes_on_another_mesh(ranks, folder, mode):
    def recipe(*overrides, dp):
        return numbered_recipe(folder, "sft", 60, mode, "train.max_steps=12", *overrides, dp=dp, rows=4)

    unbroken = run_steps(ranks(dp=2), recipe(f"output_dir={folder}/unbroken", dp=2))
    numbers = [number for step in unbroken for number in step["samples"]]
    assert sorted(numbers[:60]) == sorted(numbers[60:120]) == list(range(60))
    assert len({tuple(step["samples"]) for step in unbroken}) == 12
    first = run_steps(ranks(dp=2), recipe(dp=2), stop=7)
    assert first + run_steps(ranks(sp=2), recipe("sp=2", dp=1)) == unbroken
