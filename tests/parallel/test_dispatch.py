"""Any routing gives what all experts in one place give, and a token goes to a rank once."""

import random
from functools import partial

import torch

from seqshard.parallel.dispatch import on_own_experts, through_experts
from tests.properties.draws import naming, seeds

WIDTH = 5


def by_matrices(matrices, states, chosen, weights):
    """For one choice a token. One beyond the last expert adds nothing."""
    padded = torch.cat([matrices, torch.zeros_like(matrices[:1])])
    return torch.einsum("tk,tkoi,ti->to", weights, padded[chosen], states).tanh()


def in_one_place(matrices, states, chosen, weights):
    choices = zip(chosen.split(1, 1), weights.split(1, 1), strict=True)
    return sum(by_matrices(matrices, states, *choice) for choice in choices)


def draw(seed, ranks, ep):
    """All experts, and each rank's tokens. Often some experts, or all of a rank's, get none."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    experts = ep * rng.randint(1, 3)
    top_k = rng.randint(1, min(experts, 4))
    popular = rng.sample(range(experts + 1), rng.randint(top_k, experts + 1))
    noise = partial(torch.randn, generator=generator, dtype=torch.float64)
    tokens = []
    for count in (rng.choice([1, 1, 2, 17]) for _ in range(ranks)):
        chosen = torch.tensor([rng.sample(popular, top_k) for _ in range(count)])
        tokens.append((noise(count, WIDTH), chosen, noise(count, top_k), noise(count, WIDTH)))
    return noise(experts, WIDTH, WIDTH), tokens


def results_of(compute, matrices, states, chosen, weights, upstream):
    leaves = [one.clone().requires_grad_() for one in (matrices, states, weights)]
    output = compute(leaves[0], leaves[1], chosen, leaves[2])
    return [one.cpu() for one in (output.detach(), *torch.autograd.grad(output, leaves, upstream))]


def dispatched(mesh, matrices, tokens):
    served, before = [], mesh.traffic.expert_bytes

    def compute(own, states, chosen, weights):
        def experts(*pairs):
            served.append(len(pairs[0]))
            return by_matrices(own, *pairs)

        return through_experts(states, chosen, weights, partial(on_own_experts, experts), len(own), mesh)

    given = matrices.chunk(mesh.ep_size)[mesh.ep_rank], *tokens[torch.distributed.get_rank()]
    return results_of(compute, *(one.to(mesh.device) for one in given)), served, mesh.traffic.expert_bytes - before


@seeds(12, 300)
def test_a_drawn_routing_gives_the_outputs_and_gradients_of_one_process(ranks, seed):
    size, ep = [(2, 2), (3, 3), (4, 2), (4, 4)][seed % 4]
    matrices, tokens = draw(seed, size, ep)
    expected = [results_of(in_one_place, matrices, *own) for own in tokens]
    results = ranks(dp=size, ep=ep).run(dispatched, matrices, tokens)
    owners, rows = [chosen // (len(matrices) // ep) for _, chosen, _, _ in tokens], 0
    with naming(seed=seed):
        for rank, ((output, own_matrices, *others), served, _) in enumerate(results):
            group = range(rank - rank % ep, rank - rank % ep + ep)
            torch.testing.assert_close([output, *others], [expected[rank][0], *expected[rank][2:]])
            torch.testing.assert_close(own_matrices, sum(expected[one][1] for one in group).chunk(ep)[rank % ep])
            assert served == [max(sum(int((owners[one] == rank % ep).sum()) for one in group), 1)]
            rows += sum(int((owners[one] == rank % ep).any(1).sum()) for one in group if one != rank)
        # A row goes there with its routing, and comes back without. Backward does the same the other way round.
        assert sum(sent for _, _, sent in results) == 2 * rows * 8 * (2 * WIDTH + 2 * tokens[0][1].shape[1])
