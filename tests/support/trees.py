"""Documents that begin alike, and the checks of a step on them."""

import torch

from tests.support.batches import Document, collate, make_documents
from tests.support.models import VOCABULARY
from tests.support.reference import reference_step
from tests.support.steps import assert_same_step, sharded_step

SHORTEST_PREFIX = 16


def branching(*forks, masked=0.25, seed=0):
    """A document for each `(source, kept, added)`: the first `kept` tokens of document `source`, and `added` more.

    The first of those differs from all that earlier documents have there. Each document has labels of its own.
    """
    generator, documents = torch.Generator().manual_seed(seed), []
    for number, (source, kept, added) in enumerate(forks):
        prefix = documents[source].ids[:kept] if kept else torch.zeros(0, dtype=torch.long)
        assert len(prefix) == kept
        ids = torch.cat([prefix, make_documents([added], seed=1000 * seed + number)[0].ids])
        taken = {int(other.ids[kept]) for other in documents if len(other) > kept}
        while added and int(ids[kept]) in taken:
            ids[kept] = (ids[kept] + 1) % VOCABULARY
        documents.append(Document(ids, ids.masked_fill(torch.rand(len(ids), generator=generator) < masked, -100)))
    return documents


def group(prompt, responses, seed=0):
    """Responses of these lengths to one prompt, whose tokens have no labels."""
    documents = branching((0, 0, prompt + responses[0]), *((0, prompt, length) for length in responses[1:]), seed=seed)
    for document in documents:
        document.labels[:prompt] = -100
    return documents


def forest(seed=0):
    """Two trees and a lone document: forks within forks and side by side, a copy, and a document's own beginning."""
    forks = [(0, 0, 40), (0, 0, 9), (0, 21, 14), (0, 21, 1), (2, 30, 7), (0, 22, 3), (0, 40, 0), (2, 26, 0)]
    return branching(*forks, (0, 0, 17), (8, 17, 6), (8, 16, 11), seed=seed)


def distinct_tokens(documents):
    """By a trie of their ids, in which documents that part within `SHORTEST_PREFIX` tokens stay apart."""
    seen = set()
    for number, document in enumerate(documents):
        ids = tuple(document.ids.tolist())
        root = ids[:SHORTEST_PREFIX] if len(ids) >= SHORTEST_PREFIX else number
        seen.update((root, ids[:length]) for length in range(1, len(ids) + 1))
    return len(seen)


def assert_shared_step_matches_reference(ranks, model, *replicas, form="packed", step=sharded_step, **options):
    """`replicas` are each DP replica's documents, of which each rank must compute its share of the distinct tokens."""
    results = ranks.run(step, model, [collate(documents, form)[0] for documents in replicas], **options)
    assert len({loss for loss, _, _ in results}) == 1
    assert_same_step(results[0], reference_step(model, [document for part in replicas for document in part]))
    for rank, (_, _, held) in enumerate(results):
        assert held[0] <= max(-(-distinct_tokens(replicas[rank // ranks.sp]) // ranks.sp), 1)
