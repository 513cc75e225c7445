"""Drawn jobs are distributed evenly, and drawn rows reach the rank that holds their token."""

import random

import pytest
import torch

from seqshard.parallel.balance import RowExchange, distribute_by_cost
from seqshard.parallel.documents import find_documents
from seqshard.parallel.layout import Layout


def test_no_rank_would_gain_by_giving_a_job_away():
    rng = random.Random(0)
    for _ in range(300):
        size, costs = rng.randint(1, 5), [rng.choice([1, 3, rng.randint(1, 50)]) for _ in range(rng.randint(0, 12))]
        jobs = list(zip(costs, distribute_by_cost(costs, size), strict=True))
        loads = [sum(cost for cost, assigned in jobs if assigned == rank) for rank in range(size)]
        assert sum(loads) == sum(costs)
        assert all(loads[rank] - cost <= min(loads) for cost, rank in jobs)


def deliver_drawn_rows(mesh):
    rng = random.Random(0)
    for _ in range(25):
        length, density = rng.randint(0, 14), rng.choice([0, 0.3, 1])
        tokens = torch.tensor([token for token in range(length) if rng.random() < density], dtype=torch.long)
        producers = torch.tensor([rng.randrange(mesh.sp_size) for _ in tokens], dtype=torch.long)
        layout = Layout.cut(find_documents((1, length)), mesh, mesh.device)
        exchange = RowExchange.plan(tokens, producers, layout)

        made = tokens[producers == mesh.sp_rank].float().to(mesh.device).requires_grad_()
        arrived = exchange(made)
        held = range(length)[layout.local_range]
        assert arrived.tolist() == [token for token in held if token in tokens]
        assert arrived.tolist() == [held[place] for place in exchange.places]
        arrived.square().sum().backward()
        assert torch.equal(made.grad, 2 * made)


@pytest.mark.parametrize("sp", [1, 2, 3, 4])
def test_rows_reach_their_tokens_and_gradients_their_producers(ranks, sp):
    ranks(sp).run(deliver_drawn_rows)
