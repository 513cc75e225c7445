"""`compile_layers` gives the reference's steps, from graphs that serve every length."""

import pytest
import torch
from torch._dynamo.utils import counters

import seqshard
from tests.support.batches import collate, make_documents, to_device
from tests.support.cases import exhaustive_except
from tests.support.memory_options import ALL_MEMORY_OPTIONS, with_memory_options
from tests.support.models import tiny, with_lora
from tests.support.reference import reference_step
from tests.support.samples import mixed_samples
from tests.support.steps import assert_same_step, assert_within_bf16_limit, averaged_gradients
from tests.support.vision import ALL_VISION_TYPES

# Attention lays its output out in one way for several documents and in another for one, so each may get a graph.
BATCHES = [make_documents(lengths) for lengths in ([9, 1, 12], [36], [3, 3, 5, 20, 2], [65], [14, 13])]
SETTINGS = {
    "plain": {"reentrant": None},
    "checkpointed": {"reentrant": False},
    "reentrant": {"reentrant": True},
    "kept and offloaded": {"keep_attention": True, "offload_activations": True},
    "all options": ALL_MEMORY_OPTIONS,
}
exhaustive, gpu, slow = pytest.mark.exhaustive, pytest.mark.gpu, pytest.mark.slow


def compiled_steps(mesh, model, batches, backend, **settings):
    """Each batch's loss and gradients, and how many graphs there were after it."""
    torch.compiler.reset()
    counters.clear()
    model = seqshard.compile_layers(with_memory_options(model.to(mesh.device), mesh, **settings), backend=backend)
    steps = []
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for documents in batches:
            model.zero_grad()
            loss = model(**to_device(collate(documents)[0], mesh.device)).loss
            loss.backward()
            steps.append((loss.item(), averaged_gradients(model), counters["stats"]["unique_graphs"]))
    return steps


def assert_exact_without_recompiling(ranks, model, backend, setting, batches=BATCHES):
    expected = [reference_step(model, documents) for documents in batches]
    for steps in ranks.run(compiled_steps, model, batches, backend, **SETTINGS[setting]):
        for step, reference in zip(steps, expected, strict=True):
            assert_same_step(step, reference)
        graphs = [count for *_, count in steps]
        assert 0 < graphs[1] == graphs[-1], graphs


@pytest.mark.parametrize(
    ("backend", "sp", "setting"),
    [
        pytest.param("aot_eager", 2, "kept and offloaded", marks=slow),
        *(pytest.param("inductor", sp, setting, marks=exhaustive) for sp in (1, 2) for setting in SETTINGS),
        pytest.param("inductor", 1, "plain", marks=gpu, id="gpu-1"),
        pytest.param("inductor", 2, "kept and offloaded", marks=gpu, id="gpu-2"),
    ],
)
def test_steps_are_exact_and_new_lengths_compile_nothing(ranks, backend, sp, setting):
    assert_exact_without_recompiling(ranks(sp), tiny(), backend, setting)


@slow
@pytest.mark.parametrize(
    "model_type",
    exhaustive_except(
        ["gemma2", "gpt2", "qwen3_moe", "gpt_oss", "qwen3_5_text", "deepseek_v4", "qwen3_vl"], "qwen3_moe"
    ),
)
def test_other_kinds_of_layer_are_exact(ranks, model_type):
    batches = [mixed_samples(model_type)[:2], *BATCHES[1:3]] if model_type in ALL_VISION_TYPES else BATCHES[:3]
    if model_type == "deepseek_v4":
        # On the first, hc_scale's gradient nearly cancels, and the stock model's own in fp32 is beyond the limit.
        batches = BATCHES[1:4]
    assert_exact_without_recompiling(ranks(2), tiny(model_type), "aot_eager", "checkpointed", batches)


@slow
def test_lora_is_exact(ranks):
    assert_exact_without_recompiling(ranks(2), with_lora(tiny(), target_modules="all-linear"), "aot_eager", "plain")


def graphs_of(mesh, model, batches):
    return compiled_steps(mesh, model, batches, "eager", reentrant=False)


@slow
def test_many_layers_share_their_graphs_and_a_rank_may_have_one_token_or_none(ranks):
    batches = [BATCHES[0], make_documents([2], masked=0), BATCHES[1]]
    few, many = (tiny(num_hidden_layers=count) for count in (2, 10))
    for short, long in zip(*(ranks(3).run(graphs_of, model, batches) for model in (few, many)), strict=True):
        assert long[-1][2] == short[-1][2]
        for step, documents in zip(short, batches, strict=True):
            assert_same_step(step, reference_step(few, documents))


def half_step(mesh, model, batches, _):
    model = seqshard.compile_layers(seqshard.parallelize(model.to(mesh.device), mesh))
    loss = model(**to_device(batches[0], mesh.device)).loss
    loss.backward()
    return loss.item(), averaged_gradients(model)


@pytest.mark.parametrize("where", [pytest.param("gpu", marks=gpu), pytest.param("anywhere", marks=slow)])
def test_inductor_is_within_the_bf16_limit(ranks, where):
    class Compiled:
        def run(self, _, *args):
            return ranks().run(half_step, *args)

    ranks().run(forget_graphs)
    assert_within_bf16_limit(Compiled(), tiny(), [make_documents([40, 1, 23], seed=seed) for seed in range(16)])


def forget_graphs(mesh):
    torch.compiler.reset()


def test_a_single_graph_is_refused():
    with pytest.raises(ValueError, match="fullgraph cannot hold"):
        seqshard.compile_layers(tiny(), fullgraph=True)
