"""Each batch of a check is what its name says, on the shards that the model gets."""

from collections import defaultdict
from dataclasses import replace
from unittest import mock

import pytest
import torch

import seqshard
from seqshard.mixers.attention import exchange_plan
from seqshard.parallel.ranges import without
from seqshard.parallel.sync import BatchSync
from seqshard.patches.batch import cut_shard
from seqshard.patches.state import patch_of
from seqshard.recipe.schema import ModelSection
from seqshard.verification import compare
from seqshard.verification.cases import cases
from seqshard.verification.documents import Writer
from seqshard.verification.subject import Subject
from tests.support.models import model_of, tiny_config


def check_batches(mesh, model, exchange):
    patch = patch_of(seqshard.parallelize(model, mesh, exchange=exchange))
    for sp in (2, 3, 4, 8):
        patch.mesh = replace(mesh, sp_size=sp)  # cutting a shard takes no other rank
        batches = {case.name: case.batch for case in cases(Writer(model.config, patch.family), max(48, 8 * sp), patch)}
        layouts = {
            name: cut_shard(model, batch, BatchSync(mesh, all_replicas=False)).layout for name, batch in batches.items()
        }
        ranks = {name: ranks_by_document(layout) for name, layout in layouts.items()}

        assert len(ranks["packed"][2].unique()) >= max(sp - 1, 2)
        assert (layouts["packed"].order is None) == (exchange == "all_to_all")
        at_edges = [one.tolist() for one in ranks["packed at an edge"]]
        assert at_edges == [[rank] * size for rank in range(sp) for size in (1, max(48 // sp, 8) - 2, 1)]
        cut = [one for one in ranks["one token over an edge"] if len(one) > 1]
        assert any(1 in one.unique_consecutive(return_counts=True)[1] for one in cut)
        has_target = batches["shard without targets"]["labels"][0, 1:] != -100
        assert set(ranks["shard without targets"][0][:-1][has_target].tolist()) == {sp - 1}
        assert layouts["empty shard"].counts.fillers
        for name in {"images", "video"} & batches.keys():
            kinds = batches[name].get("token_type_ids", batches[name].get("mm_token_type_ids"))[0]
            last = ranks[name][-1]
            assert len(last[kinds[-len(last) :] > 0].unique()) > 1, "the second medium is cut"
        assert "images" in batches
        first, second, *_ = ranks["forks"]
        assert {*first[17:].tolist(), *second[17:].tolist()} - {int(first[16])}, (
            "a branch reaches another rank than its fork's"
        )


def ranks_by_document(layout):
    real = torch.arange(len(layout.documents.slots))
    ranks = torch.repeat_interleave(torch.tensor(layout.counts.real))
    return ranks[layout.places(real) if layout.tree is None else layout.nodes].split(layout.documents.lengths)


@pytest.mark.parametrize(
    ("model_type", "exchange"),
    [("qwen2_vl", "auto"), ("qwen3_5", "auto"), ("qwen2_vl", "all_to_all"), ("gemma3", "auto")],
)
def test_a_batch_is_what_it_is_called_on_zigzag_reordered_and_plain_shards(ranks, model_type, exchange):
    ranks().run(check_batches, model_of(model_type), exchange)


def what_travels(mesh, model_type):
    """For each batch, and each of its kinds of layer."""
    found, batches = defaultdict(set), []
    plan_rounds, compare_one = exchange_plan.plan_rounds, compare._Pair.compare

    def noting_the_batch(pair, case, scheme):
        batches.append((case.name, scheme))
        return compare_one(pair, case, scheme)

    def noting_the_rounds(partition, *arguments):
        rounds = plan_rounds(partition, *arguments)
        pieces = [pair for one in rounds for pair in zip(one, partition.shards, strict=True)]
        if any(without(piece.queries.tokens, shard) for piece, shard in pieces):
            found[batches[-1]].add("queries")
        elif any(without(piece.keys.tokens, shard) for piece, shard in pieces):
            found[batches[-1]].add("a halo" if partition.window else "keys")
        return rounds

    with (
        mock.patch.object(compare._Pair, "compare", noting_the_batch),
        mock.patch.object(exchange_plan, "plan_rounds", noting_the_rounds),
    ):
        assert compare.compare(mesh, Subject(tiny_config(model_type), ModelSection(name=model_type), 48))
    return {batch: found[batch] for batch in batches}


@pytest.mark.slow
def test_a_check_reaches_each_scheme(ranks):
    travels = ranks(sp=2).run(what_travels, "gemma2")[0]
    assert travels["packed at an edge", None] == set()
    for name in ("packed", "forks"):
        assert travels[name, "keys travel"] == {"keys", "a halo"}
        assert travels[name, "split by heads"] == {"queries"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "sp"), [("llama", 1), pytest.param("deepseek_v4", 2, marks=pytest.mark.exhaustive)]
)
def test_no_scheme_is_claimed_where_attention_exchanges_nothing(ranks, model_type, sp):
    assert all(scheme is None for _, scheme in ranks(sp).run(what_travels, model_type)[0])
