"""What expert parallelism adds to an MoE layer's forward and backward. A GPU would have the same counts."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import seqshard
from tests.support.experts import tiny_moe
from tests.support.simulated_cuda import counted

TOKENS = 64


class ExpertFlops(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._grouped_mm.default:
            self.total += 2 * args[0].numel() * args[1].shape[-1]
        return op(*args, **(kwargs or {}))


def costs(mesh, model):
    model = seqshard.parallelize(model.to(mesh.device, torch.bfloat16), mesh)
    block = model.model.layers[-1].mlp
    torch.manual_seed(mesh.dp_rank)
    states = torch.randn(1, TOKENS, model.config.hidden_size).to(mesh.device, torch.bfloat16).requires_grad_()
    with counted() as counts:
        block(states).sum().backward()
    with ExpertFlops() as flops:
        block(states).sum().backward()
    return flops.total, counts


@pytest.mark.slow
def test_ep_adds_no_matmul_work_and_one_host_sync(cuda_ranks):
    alone, split = (cuda_ranks(dp=2, ep=ep).run(costs, tiny_moe()) for ep in (1, 2))
    assert sum(flops for flops, _ in split) == sum(flops for flops, _ in alone) > 0
    for (_, ours), (_, stock) in zip(split, alone, strict=True):
        assert ours.launches["_grouped_mm"] == stock.launches["_grouped_mm"]
        assert ours.launches.total() <= stock.launches.total() + 50
        assert ours.syncs.total() == stock.syncs.total() + 1
        assert 0 < ours.collectives.total() <= 7
