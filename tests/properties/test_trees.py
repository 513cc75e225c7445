"""On real ranks, a drawn prefix tree gives the outputs, loss and gradients of each document alone."""

import random
from functools import partial
from itertools import accumulate

import pytest
import torch

import seqshard
from seqshard.parallel.layout import even_split
from seqshard.parallel.prefix_tree import find_prefix_tree
from tests.properties.draws import draw_architecture, draw_exchange, draw_forks, naming, seeds
from tests.properties.test_steps import objective
from tests.support.batches import FORMS, collate, make_documents, to_device
from tests.support.models import tiny
from tests.support.reference import document_statistics, gradients_of, losses, mean_loss
from tests.support.samples import Image, sample
from tests.support.steps import (
    MESHES,
    assert_close,
    assert_same_step,
    averaged_gradients,
    checkpointed,
    in_own_precision,
    precision_of,
)
from tests.support.trees import branching, distinct_tokens

pytestmark = pytest.mark.slow
# A seed's family and mesh are its remainders, so that 35 seeds in a row have every pair.
FAMILIES = ("dense", "windowed", "moe", "hybrid", "vision", "deepseek_v4", "hybrid vision")


def draw_model(rng, family):
    if family in ("dense", "windowed"):
        wanted = ("llama", "gpt2") if family == "dense" else ("mistral", "gemma2", "gpt_oss")
        while (architecture := draw_architecture(rng))["model_type"] not in wanted:
            pass
        return architecture | {"max_position_embeddings": 256}
    types = {
        "moe": ["qwen3_moe", "mixtral", "deepseek_v3"],
        "hybrid": ["qwen3_5_text", "qwen3_next"],
        "vision": ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v"],
        "hybrid vision": ["qwen3_5"],
    }
    return {"model_type": rng.choice(types.get(family, [family]))}


def draw_text(rng, sp):
    """A last, lone document moves an edge of contiguous shards onto a fork, or beside it."""
    documents = branching(*draw_forks(rng), seed=rng.randrange(1000))
    rng.shuffle(documents)
    tree = find_prefix_tree(list(map(len, documents)), torch.cat([one.ids for one in documents]))
    forks = [*accumulate(tree.lengths), *(parent + 1 for parent in tree.parents if parent >= 0)]
    wanted = rng.choice(forks) + rng.randint(-1, 1)
    sizes = (size for size in range(1, 120) if wanted in accumulate(even_split(len(tree.sources) + size, sp)))
    documents += make_documents([next(sizes, 1)], seed=10**6)
    return documents, distinct_tokens(documents)


def draw_with_images(rng, model_type):
    """Two images in a prompt. A document has the same pixels, or differs in one value of either image."""
    prompt, documents = ["a" * rng.randint(16, 20), Image(2, rng.randint(1, 3)), "bc", Image(rng.randint(1, 3), 1)], []
    for number in range(rng.randint(3, 5)):
        document = sample(model_type, *prompt[: rng.choice([2, 4, 4])], "xy"[number % 2] * rng.randint(1, 4))
        if number > 1 and rng.random() < 0.6:
            document.media["pixel_values"][rng.choice([0, -1]), rng.randrange(8)] += 3
        document.labels[torch.tensor([rng.random() < 0.4 for _ in document.ids])] = -100
        documents.append(document)
    return documents, sum(map(len, documents)) - 16 * (len(documents) - 1)


def shared_step(mesh, model, batches, reentrant, per_token, exchange):
    model = seqshard.parallelize(model.to(mesh.device), mesh, exchange=exchange)
    model, held = model if reentrant is None else checkpointed(model, reentrant), []
    model.get_decoder().register_forward_hook(lambda _, __, output: held.append(output[0].shape[1]))
    output = model(
        **to_device(batches[mesh.dp_rank], mesh.device), output_log_probs=per_token, output_entropy=per_token
    )
    (output.loss + objective(output.log_probs, output.entropy) if per_token else output.loss).backward()
    values = [one.detach().cpu() for one in (output.log_probs, output.entropy) if per_token]
    load = None if output.expert_load is None else output.expert_load.tolist()
    return output.loss.item(), averaged_gradients(model), values, load, held[0]


def stock_values(model, documents, batch, places):
    values = torch.zeros(2, *batch["input_ids"].shape, dtype=model.dtype)
    for document, (row, column) in zip(documents, places, strict=True):
        values[:, row, column : column + len(document)] = torch.stack(document_statistics(model, document)[:2])
    return list(values)


@seeds(7, 350)
def test_a_drawn_tree_matches_each_document_alone(ranks, seed):
    rng, family, (sp, dp) = random.Random(seed), FAMILIES[seed % len(FAMILIES)], MESHES[seed % len(MESHES)]
    architecture, form, per_token = draw_model(rng, family), rng.choice(FORMS), rng.random() < 0.5
    reentrant = rng.choice([None, None, False, True])
    drawn = [
        draw_with_images(rng, architecture["model_type"]) if "vision" in family else draw_text(rng, sp)
        for _ in range(dp)
    ]
    model, collated = tiny(**architecture), [collate(documents, form) for documents, _ in drawn]
    exchange = draw_exchange(rng, sp)
    if family == "deepseek_v4":
        # A hyper-connection's scale may get a gradient that cancels until the stock model's own fp32 is off by 7e-4.
        model.double().set_experts_implementation("eager")
        reentrant = None  # backward would recompute outside the mode that keeps it in fp64
    with (
        naming(seed=seed, sp=sp, dp=dp, architecture=architecture, form=form, reentrant=reentrant, exchange=exchange),
        precision_of(model),
    ):
        step = partial(in_own_precision, step=shared_step)
        results = ranks(sp, dp).run(exchange.run, step, model, [batch for batch, _ in collated], reentrant, per_token)

        every = [document for documents, _ in drawn for document in documents]
        expected = [stock_values(model, drawn[at][0], *collated[at]) if per_token else [] for at in range(dp)]
        loss, load = mean_loss(model, every), losses(model, every).load
        (loss + sum(objective(*values) for values in expected if values) / dp).backward()
        assert_same_step(results[0], (loss.item(), gradients_of(model)))
        for rank, (_, _, values, rank_load, held) in enumerate(results):
            assert_close(values, expected[rank // sp])
            assert rank_load == (None if load is None else load.tolist())
            assert held <= -(-drawn[rank // sp][1] // sp)
