import random

import pytest
import torch

from seqshard.trainer.methods.advantages import generalized_advantages, group_advantages
from tests.support.methods import gae


@pytest.mark.parametrize("seed", range(20))
def test_gae_equals_the_recursion_on_each_response_alone(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    lengths = [rng.choice([1, 2, 3, 8, 9, 70]) for _ in range(rng.randint(1, 5))]
    gamma, decay = (rng.choice([0, 0.5, 0.97, 1]) for _ in range(2))
    rewards, values = torch.randn(2, sum(lengths), generator=generator, dtype=torch.float64)
    is_last = torch.cat([torch.arange(length) == length - 1 for length in lengths])
    expected = [gae(*own, gamma, decay) for own in zip(rewards.split(lengths), values.split(lengths), strict=True)]
    torch.testing.assert_close(
        generalized_advantages(rewards, values, is_last, gamma, decay).float(), torch.cat(expected)
    )


@pytest.mark.parametrize("scale", ["group", "none"])
def test_equal_rewards_have_no_advantage_however_their_mean_rounds(scale):
    groups = torch.tensor([[0.1] * 3, [1e15 / 3] * 3], dtype=torch.float64)
    assert not group_advantages(groups, scale, mesh=None).any()
