"""What the planned exchange costs beside Ulysses: bytes on the wire, the busiest rank's FLOPs, and memory."""

import random
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import seqshard
from seqshard.mixers.attention import exchange, partition
from seqshard.mixers.attention.options import Scoring
from seqshard.parallel.mesh import Traffic
from tests.mixers.test_partition import mesh_of
from tests.parallel.common import layout_of, tree_layout_of
from tests.support.batches import collate, make_documents, to_device
from tests.support.cases import exhaustive_except
from tests.support.memory_options import LiveActivations
from tests.support.models import tiny
from tests.support.reference import reference_step
from tests.support.steps import assert_same_step, averaged_gradients
from tests.support.trees import group

HEAD_SIZE = 8


@contextmanager
def counted(mesh):
    """The bytes that go to each other rank, and the scores that the kernels are asked for."""
    counts = SimpleNamespace(sent=torch.zeros(mesh.sp_size, dtype=torch.long), scores=0)
    all_to_all, attend = dist.all_to_all_single, exchange.attend

    def send(received, sent, received_sizes, sizes, **kwargs):
        counts.sent += torch.tensor([part.nbytes for part in sent.split(sizes)])
        counts.sent[mesh.sp_rank] = 0
        return all_to_all(received, sent, received_sizes, sizes, **kwargs)

    def kernel(query, key, value, spans, scoring, *others):
        assert len(key) == len(query) + spans.past_keys and spans.branches is None
        seen = torch.cat([torch.arange(length) + 1 for length in spans.lengths])
        seen[: spans.lengths[0]] += spans.past_keys
        counts.scores += query.shape[1] * int(seen.clamp(max=scoring.window or len(key)).sum())
        return attend(query, key, value, spans, scoring, *others)

    with mock.patch.object(dist, "all_to_all_single", send), mock.patch.object(exchange, "attend", kernel):
        yield counts


def counted_step(mesh, model, batch, nodes=()):
    mesh = replace(mesh, sp_nodes=nodes)
    model = seqshard.parallelize(model.to(mesh.device), mesh, loss_backend="torch")
    with counted(mesh) as counts:
        loss = model(**to_device(batch, mesh.device)).loss
        loss.backward()
    return (loss.item(), averaged_gradients(model)), counts


def run_counted(ranks, model, lengths, **options):
    """The step is exact. Gives the bytes as [sender, receiver], and each rank's scores."""
    documents = make_documents(lengths)
    steps, counts = zip(*ranks.run(counted_step, model, collate(documents)[0], **options), strict=True)
    assert_same_step(steps[0], reference_step(model, documents))
    return torch.stack([own.sent for own in counts]), [own.scores for own in counts]


def model_with(heads, kv_heads, layers=1, model_type="llama", **others):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "num_hidden_layers": layers}
    return tiny(model_type, hidden_size=32, head_dim=HEAD_SIZE, max_position_embeddings=512, **sizes, **others)


def packed(tokens, longest, seed):
    rng, lengths = random.Random(seed), []
    while left := tokens - sum(lengths):
        lengths.append(min(rng.randint(2, longest), left))
    return lengths


FIVE_TO_ONE = {"model_type": "gemma3_text", "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
TARGETS = {
    "packed documents": (packed(512, 64, 0), {"heads": 32, "kv_heads": 8}, 4, 0.15),
    "32 windows": ([256], {"heads": 8, "kv_heads": 4, "layers": 6, "sliding_window": 8, **FIVE_TO_ONE}, 4, 0.3),
    "few KV heads": ([256], {"heads": 32, "kv_heads": 4}, 2, 0.35),
    "as many KV heads as heads": ([256], {"heads": 8, "kv_heads": 8}, 4, 1.05),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_a_step_sends_a_share_of_plain_ulysses_bytes_and_has_even_flops(ranks, name):
    lengths, sizes, sp, share = TARGETS[name]
    sent, scores = run_counted(ranks(sp), model_with(**sizes), lengths)
    # Queries, outputs, keys and values, and their gradients, less the part that stays.
    per_token = 2 * 2 * (sizes["heads"] + sizes["kv_heads"]) * HEAD_SIZE * 4 * sizes.get("layers", 1)
    assert 0 < sent.sum() <= share * per_token * sum(lengths) * (sp - 1) / sp
    assert 0 < max(scores) <= 1.1 * sum(scores) / sp


@pytest.mark.slow
def test_only_keys_and_values_cross_between_nodes(ranks):
    tokens, heads, kv_heads = 256, 16, 4
    sent, scores = run_counted(ranks(4), model_with(heads, kv_heads), [tokens], nodes=(0, 0, 2, 2))
    # The first node has the document's two ends, and needs the middle. The second needs only the start.
    keys_and_values = 2 * kv_heads * HEAD_SIZE * 4 * (tokens // 2 + tokens // 4)
    assert sent[:2, 2:].sum() == sent[2:, :2].sum() == keys_and_values
    assert min(sent[0, 1], sent[2, 3]) > keys_and_values / 2, "queries are split by heads within a node"
    assert max(scores) <= 1.1 * sum(scores) / 4


def memory_of_a_layer(batch, sp, node, heads, kv_heads, window, name):
    """The most that a rank saves, and its peak. A transfer moves nothing here, and holds its buffers until the wait."""
    figures = []
    for rank in range(sp):
        mesh = mesh_of(sp, rank, node)
        mesh.traffic, mesh.sp_group = Traffic(), None
        cut = layout_of if isinstance(batch[0], int) else tree_layout_of
        layout = cut(batch, mesh, "zigzag" if name == "auto" else "none")
        shapes = [(layout.local_count, count, 32) for count in (heads, kv_heads, kv_heads)]
        leaves = [torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
        with (
            mock.patch.object(dist, "all_to_all_single", lambda *held, **_: SimpleNamespace(wait=lambda: held)),
            mock.patch.object(exchange, "attend", lambda *args: Kernel.apply(*args[:3])),
            LiveActivations(1) as live,
        ):
            scoring = Scoring(1.0, window, exchange=name)
            output = exchange.attend_across_shards(*(leaf.clone() for leaf in leaves), layout, scoring).contiguous()
            saved = live.now
            torch.autograd.grad(output, leaves, torch.ones_like(output))
        figures.append((saved, live.peak))
    return torch.tensor(figures).amax(0)


class Kernel(torch.autograd.Function):
    """Allocates and saves what a varlen kernel does. A CPU's kernels have workspaces that a GPU's do not."""

    @staticmethod
    def forward(ctx, *states):
        ctx.save_for_backward(*states, output := states[0].new_empty(states[0].shape))
        return output

    @staticmethod
    def backward(ctx, upstream):
        return tuple(one.new_empty(one.shape) for one in ctx.saved_tensors[:3])


# The batch, sp, the ranks of a node, heads, KV heads and the window. The bound admits the first ones, and not the last.
WORST_PLANS = {
    "keys travel": ([256], 2, None, 8, 4, None),
    "a wide halo": ([512], 4, None, 8, 8, 40),
    "long among short": ([140, *[4] * 29], 2, None, 12, 12, None),
    "a tree": (group(96, [30] * 8), 2, None, 12, 12, None),
    "keys would be too many": ([512], 4, None, 32, 8, None),
    "keys of two nodes would be too many": ([512], 4, 2, 8, 8, None),
}


@pytest.mark.slow
@pytest.mark.parametrize("group_queries", [1, 10**6])
@pytest.mark.parametrize("name", exhaustive_except(WORST_PLANS, "keys travel", "keys would be too many"))
def test_a_layer_saves_and_peaks_within_the_stated_bounds(monkeypatch, name, group_queries):
    monkeypatch.setattr(partition, "GROUP_QUERIES", group_queries)
    saved, peak = memory_of_a_layer(*WORST_PLANS[name], "auto") / memory_of_a_layer(*WORST_PLANS[name], "all_to_all")
    assert saved <= 1.35 and peak <= 1.5
