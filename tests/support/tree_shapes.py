"""Prefix trees as `(lengths, parents)` of their branches, for tests of kernels. A parent of -1 starts a tree."""

import random

import torch

from seqshard.parallel.branches import Branches
from seqshard.parallel.layout import Spans


def spans_of(lengths, parents, device="cpu"):
    return Spans.of(lengths, torch.device(device), branches=Branches(lengths, parents))


def paths_of(lengths, parents):
    """For each token, the tokens of its documents up to it."""
    paths = []
    for length, parent in zip(lengths, parents, strict=True):
        path = paths[parent] if parent >= 0 else []
        for _ in range(length):
            paths.append(path := [*path, len(paths)])
    return paths


def on_each_path(attention, query, key, value, tree, scoring):
    """`attention` on each branch's document alone. Gives the outputs of the branches' own tokens."""
    paths, outputs, stop = paths_of(*tree), [], 0
    for length in tree[0]:
        stop += length
        path = torch.tensor(paths[stop - 1]).to(query.device)
        outputs.append(attention(query[path], key[path], value[path], [len(path)], scoring)[-length:])
    return torch.cat(outputs)


def draw_tree(rng, most=10):
    """In depth-first order, a branch starts anywhere on the path of the one before it."""
    lengths, parents = [rng.choice([2, 9, 20])], [-1]
    for _ in range(rng.randint(1, most)):
        path = paths_of(lengths, parents)[-1][:-1]
        parents.append(rng.choice(rng.choice([path, path[-3:]])) if path and rng.random() < 0.85 else -1)
        lengths.append(rng.choice([1, 2, 5, 11]))
    return lengths, parents


def groups(count, prompt=40, response=6):
    """Each of 8 responses, which fork again in their first tokens."""
    lengths, parents = [], []
    for start in range(0, count * (prompt + 8 * response), prompt + 8 * response):
        own = [start + prompt + index * response for index in range(8)]
        lengths += [prompt + response, *[response] * 7]
        parents += [-1, own[0] + 1, own[0], own[0] - 1, own[3], own[0] - 1, own[0] - 1, own[0] - 1]
    return lengths, parents


def comb(turns, answer_first, turn=3):
    """A chat with a sample for each turn. By this chance, its answer comes before the rest of the chat."""
    rng, lengths, parents, tokens, waiting = random.Random(0), [0], [-1], 0, []
    for _ in range(turns):
        lengths[-1] += turn
        tokens += turn
        if rng.random() < answer_first:
            lengths[-1:] = lengths[-1] + turn, 0
            parents.append(tokens - 1)
            tokens += turn
        else:
            waiting.append(tokens - 1)
    lengths[-1] += turn
    return lengths + [turn] * len(waiting), parents + waiting[::-1]
