"""The prefix tree of a batch, against a trie."""

import random
from itertools import accumulate

import pytest
import torch

from seqshard.parallel.branches import Branches
from seqshard.parallel.prefix_tree import NO_PARENT, find_prefix_tree
from tests.properties.draws import draw_forks, seeds
from tests.support.trees import branching, distinct_tokens, group


def tree_of(documents, *marks):
    return find_prefix_tree(list(map(len, documents)), torch.cat([one.ids for one in documents]), marks)


@seeds(40, 2000)
def test_each_document_is_a_path_and_no_token_stands_twice(seed):
    documents = branching(*draw_forks(random.Random(seed)), seed=seed)
    tree, ids = tree_of(documents), torch.cat([one.ids for one in documents])
    assert len(tree.sources) == sum(tree.lengths) == distinct_tokens(documents) == len(ids) - sum(tree.shared)
    assert torch.equal(ids[tree.sources][tree.nodes], ids)

    before = list(range(-1, len(tree.sources) - 1))
    depths = torch.from_numpy(Branches(tree.lengths, tree.parents).token_depths)
    for start, parent in zip(accumulate([0, *tree.lengths]), tree.parents, strict=False):
        before[start] = parent
    for path in tree.nodes.split(list(map(len, documents))):
        assert [before[node] for node in path] == [NO_PARENT, *path[:-1].tolist()]
        assert depths[path].tolist() == list(range(len(path)))
    # Depth first: a token's parent is on the path to the token before it.
    for node, parent in enumerate(before):
        earlier = node - 1
        while earlier > parent:
            earlier = before[earlier]
        assert earlier == parent


@pytest.mark.parametrize(("prompt", "response"), [(128, 1), (128, 1400), (128, 1500), (128, 3000), (2048, 32)])
def test_prefixes_of_128_tokens_leave_at_most_5_percent_computed_twice(prompt, response):
    tree, distinct = tree_of(group(prompt, [response] * 2)), prompt + 2 * response
    assert (2 * (prompt + response) if tree is None else len(tree.sources)) <= 1.05 * distinct


@pytest.mark.parametrize(("prompt", "response", "is_shared"), [(15, 2, False), (16, 2, True), (16, 300, False)])
def test_a_prefix_that_would_not_pay_is_not_shared(prompt, response, is_shared):
    assert (tree_of(group(prompt, [response] * 2)) is not None) == is_shared


@pytest.mark.parametrize("change", [1, 2**32])
def test_documents_part_where_any_mark_differs(change):
    documents, marks = branching((0, 0, 30), (0, 30, 0)), torch.zeros(60, 3, dtype=torch.long)
    marks[30 + 20, 2] = change
    assert tree_of(documents, marks).shared == [20]
