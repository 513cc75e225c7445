"""An optimizer is refused exactly where a rank's part of the weights would get other steps than in one process."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from torch import optim

from seqshard.parallel.optimizers import check_on_shards, check_on_stages
from tests.support.training import NormalisedSGD

CPU = torch.device("cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "on_shards", "on_stages"),
    [
        (partial(optim.Adam, lr=1e-7, amsgrad=True), True, True),
        (partial(optim.RMSprop, momentum=0.9, centered=True), True, True),
        (optim.Adagrad, True, True),
        (optim.Rprop, True, True),
        (optim.Adafactor, False, True),
        (optim.Muon, False, True),
        (partial(transformers.Adafactor, lr=1e-5, scale_parameter=False, relative_step=False), False, True),
        (partial(NormalisedSGD, lr=1e-6, each=True), False, True),
        (partial(NormalisedSGD, lr=1e-6), False, False),
        (optim.LBFGS, False, False),
    ],
)
def test_the_verdict_follows_the_optimizers_rule_and_leaves_it_untouched(make, on_shards, on_stages):
    weight = torch.nn.Parameter(torch.ones(3, 3))
    optimizer = make([("named", weight)])
    optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)  # a warm-up, which is now at 0
    before, random = repr(optimizer.state_dict()), torch.get_rng_state()
    for check, passes in [(check_on_shards, on_shards), (check_on_stages, on_stages)]:
        with nullcontext() if passes else pytest.raises(ValueError, match="other steps"):
            check(optimizer, CPU)
    assert repr(optimizer.state_dict()) == before and weight.eq(1).all() and torch.equal(torch.get_rng_state(), random)
