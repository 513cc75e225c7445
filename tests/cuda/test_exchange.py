"""Every GPU kernel under each scheme of the exchange, whose pieces are strided views and share blocks of keys."""

from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch.distributed as dist

from seqshard.mixers.attention import partition
from seqshard.mixers.attention.exchange import attend_across_shards
from tests.cuda.test_attention_kernels import CUDNN, with_packages
from tests.mixers.test_attention import GPU_KERNELS, TREE_LAYERS, compare_with_dense, dense_attention
from tests.parallel.common import layout_of, tree_layout_of
from tests.support.cases import exhaustive_except
from tests.support.simulated_cuda import counted
from tests.support.trees import branching

pytestmark = pytest.mark.slow


def replicated(leaf, mesh):
    """Its gradient is the ranks' mean, as `layout.gather` expects."""
    alias = leaf.view_as(leaf)
    alias.register_hook(lambda gradient: mean_over_ranks(gradient, mesh))
    return alias


def mean_over_ranks(gradient, mesh):
    dist.all_reduce(total := gradient.contiguous().clone())
    return total / mesh.sp_size


def compare_across_shards(mesh, layer, exchange, on_tree):
    """The long document's chunks are large enough for cuDNN, and start at no multiple of its tile."""
    layout = layout_of([37, 290 * mesh.sp_size, 1, 9, 20], mesh, "zigzag")
    nodes = sources = slice(None)
    if on_tree:
        layout = tree_layout_of(branching((0, 0, 560), (0, 540, 30), (0, 300, 9), (0, 0, 20)), mesh, "zigzag")
        nodes, sources = layout.tree.nodes, layout.tree.sources

    def dense(query, key, value, scoring):
        return dense_attention(query[nodes], key[nodes], value[nodes], layout.documents.lengths, scoring)[sources]

    def ours(query, key, value, scoring):
        sinks = None if scoring.sinks is None else replicated(scoring.sinks, mesh)
        local = [layout.shard(replicated(full, mesh)[nodes][None]) for full in (query, key, value)]
        output = attend_across_shards(*local, layout, replace(scoring, sinks=sinks, exchange=exchange))
        return layout.gather(output)[0][sources]

    with patch.object(partition, "GROUP_QUERIES", 1):
        return compare_with_dense(mesh.device, layer, layout.counts.total, ours, dense)


def compare_with_stand_ins(mesh, layer, *case):
    """The stand-in for flash-attn's packages has neither soft caps nor sinks."""
    with nullcontext() if "sinks" in layer or layer == "soft cap" else with_packages(), counted() as counts:
        return compare_across_shards(mesh, layer, *case), counts.launches[CUDNN]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("sp", "on_tree"),
    [
        (2, False),
        pytest.param(2, True, marks=pytest.mark.exhaustive),
        pytest.param(4, False, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize("exchange", ["keys travel", "split by heads"])
@pytest.mark.parametrize("layer", exhaustive_except(TREE_LAYERS, "plain", "sinks and window"))
def test_each_kernel_is_as_accurate_as_dense_attention_in_each_scheme(cuda_ranks, layer, exchange, sp, on_tree):
    for able, on_cudnn in cuda_ranks(sp=sp).run(compare_with_stand_ins, layer, exchange, on_tree):
        assert len(able) > 1 or layer == "soft cap"
        assert (able == GPU_KERNELS and on_cudnn) or layer != "plain"


@pytest.mark.gpu
@pytest.mark.parametrize("exchange", ["keys travel", "split by heads"])
@pytest.mark.parametrize("layer", ["plain", "window", "sinks"])
def test_each_real_kernel_is_as_accurate_in_each_scheme(ranks, layer, exchange):
    assert all(ranks(sp=2).run(compare_across_shards, layer, exchange, False))
