"""bf16 weights follow fp32 ones, however small the steps."""

import pytest
import torch

from seqshard.trainer.sharding.master_weights import MasterWeights


def trained(device, dtype, make_optimizer):
    """Three weights, so that one of four ranks keeps none. One of them never gets a gradient."""
    generator = torch.Generator().manual_seed(0)
    weights = [(0.02 * torch.randn(size, generator=generator)).bfloat16().to(device, dtype) for size in (300, 40, 7)]
    optimizer = make_optimizer(
        [{"params": weights[:1], "weight_decay": 0.5}, {"params": weights[1:], "weight_decay": 0}]
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.5, 40)
    for _ in range(40):
        for weight in weights[:2]:
            weight.grad = (1 + torch.randn(weight.shape, generator=generator)).bfloat16().to(weight)
        optimizer.step()
        schedule.step()
    return torch.cat(weights).bfloat16().cpu()


def compare_with_fp32(mesh, inner):
    ours = trained(mesh.device, torch.bfloat16, lambda groups: MasterWeights(groups, inner, lr=1e-5))
    exact, rounded = (
        trained(mesh.device, dtype, lambda groups: inner(groups, lr=1e-5)) for dtype in (torch.float32, torch.bfloat16)
    )
    assert torch.equal(ours, exact)
    assert (rounded != exact).float().mean() > 0.5, "plain bf16 would not do"


@pytest.mark.parametrize("inner", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize(("sp", "dp"), [(1, 1), (2, 2)])
def test_every_rank_gets_the_rounded_weights_of_an_fp32_run(ranks, sp, dp, inner):
    ranks(sp, dp).run(compare_with_fp32, inner)
