"""bf16 weights follow fp32 ones, however small the steps."""

import pytest
import torch

from seqshard.trainer.optimizers.owners import on_replicas


class Averaging(torch.optim.Optimizer):
    """As a schedule-free one does, it counts steps in its groups and has other weights for evaluation."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] += 1
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                weight -= group["lr"] * weight.grad
                mean = self.state[weight].setdefault("mean", weight.clone())
                mean.lerp_(weight, 1 / group["count"])

    @torch.no_grad()
    def eval(self):
        for weight, state in self.state.items():
            weight.copy_(state.get("mean", weight))


class Normalised(torch.optim.Optimizer):
    """Divides by the largest gradient of all weights."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        stepped = [(one, group["lr"]) for group in self.param_groups for one in group["params"] if one.grad is not None]
        largest = max(weight.grad.abs().max() for weight, _ in stepped)
        for weight, rate in stepped:
            weight -= 4 * rate * weight.grad / largest


def trained(device, dtype, make_optimizer):
    """Three weights, so that one of four ranks keeps none. One of them never gets a gradient."""
    generator = torch.Generator().manual_seed(0)
    weights = [(0.02 * torch.randn(size, generator=generator)).bfloat16().to(device, dtype) for size in (300, 40, 7)]
    optimizer = make_optimizer(
        [{"params": weights[:1], "weight_decay": 0.5}, {"params": weights[1:], "weight_decay": 0}]
    )
    # This one also changes Adam's betas and SGD's momentum.
    has_momentum = bool({"betas", "momentum"} & optimizer.defaults.keys())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-5, 41, cycle_momentum=has_momentum)
    for _ in range(40):
        for weight in weights[:2]:
            weight.grad = (1 + torch.randn(weight.shape, generator=generator)).bfloat16().to(weight)
        optimizer.step()
        schedule.step()
    if hasattr(optimizer, "eval"):
        optimizer.eval()
    return torch.cat(weights).bfloat16().cpu()


def compare_with_fp32(mesh, inner):
    ours = trained(mesh.device, torch.bfloat16, lambda groups: on_replicas(inner(groups, lr=1e-5), mesh, fp32=True))
    exact, rounded = (
        trained(mesh.device, dtype, lambda groups: inner(groups, lr=1e-5)) for dtype in (torch.float32, torch.bfloat16)
    )
    assert torch.equal(ours, exact)
    assert (rounded != exact).float().mean() > 0.5, "plain bf16 would not do"


@pytest.mark.slow
@pytest.mark.parametrize("inner", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad, Averaging, Normalised])
@pytest.mark.parametrize(("sp", "dp"), [(1, 1), (2, 2)])
def test_every_rank_gets_the_rounded_weights_of_an_fp32_run(ranks, sp, dp, inner):
    ranks(sp, dp).run(compare_with_fp32, inner)
