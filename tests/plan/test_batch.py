"""No forward that a recipe allows computes more tokens than the batch that is planned for it."""

import random

import numpy as np
import pytest
import torch

from seqshard.parallel.prefix_tree import find_prefix_tree
from seqshard.plan.batch import Batch
from seqshard.plan.choices import Cluster, Groups, PlanError, Question
from seqshard.plan.dry_run import DryRuns
from seqshard.plan.meta_model import MetaModel
from seqshard.recipe.schema import make_recipe
from tests.support.models import tiny_config

GRPO = ["method=grpo", "rl.reward_functions=a:b", "rl.num_samples=4", "rl.max_new_tokens=10"]


def recipe_of(*keys, name="model"):
    return make_recipe({"output_dir": "-", "model": {"name": str(name)}, "data": {"train": "-"}}, keys, "test")


def computed_by_a_forward(rows):
    lengths = list(map(len, rows))
    tree = find_prefix_tree(lengths, torch.from_numpy(np.concatenate(rows)))
    return sum(lengths if tree is None else tree.lengths)


def test_no_prompts_make_a_fuller_batch_than_the_planned_one():
    draw = random.Random(0)
    for _ in range(200):
        groups = Groups(draw.randint(1, 3), draw.choice([2, 3, 8, 40]), draw.choice([1, 10, 600]))
        room = draw.choice([1, 15, 16, 17, 40, 300])
        planned = Batch.fullest(groups, room + groups.response)
        for prompts in ([room] * 3, [min(room, 15)] * 3, [draw.randint(1, room) for _ in range(3)]):
            rows = [
                np.repeat([group, row], [prompts[group], groups.response])
                for group in range(groups.count)
                for row in range(groups.size)
            ]
            assert computed_by_a_forward(rows) <= planned.computed, (groups, prompts)


@pytest.mark.parametrize(
    ("limits", "lengths", "branches"),
    [
        ({}, [100] * 6, [100, 10, 10] * 2),
        ({"samples_per_forward": 2}, [100, 100, 100, 80], [100, 10, 10, 80]),
        ({"tokens_per_forward": 113}, [100, 100, 93], [100, 10, 3]),
        ({"tokens_per_forward": 110}, [100, 100], [100, 10]),
        ({"tokens_per_forward": 7}, [100], None),
    ],
)
def test_the_batch_is_a_tree_that_fills_a_forward(limits, lengths, branches):
    batch = Batch.fullest(Groups(2, 3, response=10, **limits), 100)
    tree = batch.tree(documents := batch.documents())

    assert documents.lengths == lengths and (tree and tree.lengths) == branches
    assert batch.computed == sum(branches or lengths)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dropout", "keys", "options", "computed"),
    [
        (0.0, GRPO, (), 130),
        (0.0, [*GRPO, "train.batch_size=3"], (), 390),
        (0.0, [*GRPO, "train.batch_size=3", "rl.samples_per_forward=2"], (), 200),
        (0.0, [*GRPO, "train.batch_size=3", "rl.tokens_per_forward=150"], (), 150),
        (0.0, [*GRPO, "model.share_prefixes=false"], (), 400),
        (0.0, [*GRPO, "model.share_prefixes=false", "rl.samples_per_forward=3"], (), 300),
        (0.1, GRPO, (), 130),
        (0.0, [*GRPO, "model.config.attention_dropout=0.1"], (), 400),
        pytest.param(0.0, [*GRPO, "lora.rank=2", "lora.dropout=0.1"], (), 400, marks=pytest.mark.extras),
        (0.0, ["method=dpo"], (), 200),
        (0.1, ["method=reward"], (None, 10), 110),
        (0.0, [], (4, 10), 130),
        (0.1, [], (4, 10), 400),
    ],
)
def test_a_prompt_counts_once_only_if_the_run_would_share_it(tmp_path, dropout, keys, options, computed):
    tiny_config("llama", attention_dropout=dropout).save_pretrained(tmp_path)
    question = Question(recipe_of(*keys, name=tmp_path), Cluster.of(1, "80GB"), {}, *options)

    assert DryRuns(MetaModel(question.recipe), groups=question.groups).batch(100).computed == computed


def test_a_group_that_is_not_the_recipes_is_refused():
    with pytest.raises(PlanError, match=r"rl\.num_samples and rl\.max_new_tokens make the groups"):
        Question(recipe_of(*GRPO), Cluster.of(1, "80GB"), group_size=8)
