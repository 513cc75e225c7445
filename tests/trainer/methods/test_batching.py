"""A group stays in one forward wherever that fits, and no forward computes more than its limits allow."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch

from seqshard.data.document import Document, Placed
from seqshard.data.vision.media import Medium
from seqshard.data.vision.media_files import File
from seqshard.parallel.prefix_tree import find_prefix_tree
from seqshard.trainer.methods.batching import Batching


def group(first, prompt, responses, start=(), media=()):
    """A prompt of `start` and then tokens of its own, and responses of these lengths that part at once."""
    ids = np.array([*start, *range(1000 * first, 1000 * first + prompt - len(start))], dtype=np.int32)
    document = Document(ids, np.zeros(prompt, bool), media)
    return [document.continued([number] * length) for number, length in enumerate(responses)]


def groups(count, prompt=100, responses=(5, 5, 5, 5), **options):
    return [one for first in range(1, count + 1) for one in group(first, prompt, responses, **options)]


@pytest.mark.parametrize(
    ("limits", "shared", "unshared"),
    [
        ({}, [12, 8], [12, 8]),
        ({"samples": 1}, [1] * 20, [1] * 20),
        ({"samples": 2}, [4] * 5, [2] * 10),
        ({"samples": 3}, [8, 8, 4], [3, 1] * 5),
        ({"samples": 6}, [12, 8], [4] * 5),
        ({"tokens": 240}, [8, 8, 4], [2] * 10),
        ({"tokens": 239}, [4] * 5, [2] * 10),
        ({"tokens": 115}, [3, 1] * 5, [1] * 20),
        ({"tokens": 7}, [1] * 20, [1] * 20),
        ({"samples": 2, "tokens": 500}, [4] * 5, [2] * 10),
    ],
)
def test_only_a_group_that_fits_in_no_forward_is_split(limits, shared, unshared):
    batching = Batching(group_size=4, groups=3, **limits)
    assert batching.sizes(groups(5), shares_prefixes=True) == shared
    assert batching.sizes(groups(5), shares_prefixes=False) == unshared


def test_a_common_system_prompt_counts_once_unless_its_images_differ():
    def image(name):
        return Medium("image", (File(name, Path(name), name.encode()),), (1, 10, 16))

    def sizes(*images):
        parts = [
            group(first, 100, [5, 5], start=range(90), media=(Placed(image(name), 20, 60),))
            for first, name in enumerate(images, 1)
        ]
        return Batching(group_size=2, groups=3, tokens=150).sizes([one for part in parts for one in part], True)

    assert sizes("cat", "cat", "cat") == [6]
    assert sizes("cat", "dog", "dog") == [2, 4]


@pytest.mark.parametrize("seed", range(30))
def test_the_limits_bound_the_tokens_that_the_layout_computes(seed):
    rng = random.Random(seed)
    longest = rng.choice([3, 40, 900])
    documents = [
        one
        for first in range(1, 7)
        for one in group(first, rng.choice([15, 16, 30, 200]), [rng.randint(1, longest) for _ in range(3)], range(15))
    ]
    limits = rng.choice([{"samples": rng.randint(1, 7)}, {"tokens": rng.randint(1, 3 * (200 + longest))}])
    source = iter(documents)
    for size in Batching(group_size=3, groups=4, **limits).sizes(documents, shares_prefixes=True):
        forward = [next(source) for _ in range(size)]
        lengths = list(map(len, forward))
        tree = find_prefix_tree(lengths, torch.from_numpy(np.concatenate([one.ids for one in forward])))
        computed = sum(lengths) - (tree.saved if tree else 0)
        assert size == 1 or computed <= (limits.get("tokens") or limits["samples"] * max(lengths))
    assert next(source, None) is None
