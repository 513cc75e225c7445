"""A sharded KV cache and gathered weights keep a decoded token to one host sync."""

import pytest
import torch

from tests.rollout.common import parallel, roll_out
from tests.rollout.test_gathering import shard
from tests.support.batches import make_documents
from tests.support.models import tiny
from tests.support.simulated_cuda import counted


def syncs_of_more_tokens(mesh, model, documents):
    model, totals = shard(mesh, parallel(mesh, model).to(torch.bfloat16), "plain"), []
    for new_tokens in (1, 2, 4):  # the first call also checks the model
        with counted() as counts:
            roll_out(model, documents, max_new_tokens=new_tokens, num_samples=2, shard_cache=True)
        totals.append(counts.syncs.total())
    return totals[2] - totals[1]


@pytest.mark.slow
def test_a_token_from_a_sharded_cache_costs_one_host_sync(cuda_ranks):
    assert cuda_ranks(sp=2).run(
        syncs_of_more_tokens, tiny("gemma2", tie_word_embeddings=False), make_documents([12, 7])
    ) == [2, 2]
