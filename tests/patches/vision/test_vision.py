"""Every vision-language family gives the reference's loss and gradients, the encoder's too."""

import copy
from functools import cache, partial
from unittest import mock

import pytest
import torch

import seqshard
from tests.support.batches import FORMS, collate, to_device
from tests.support.cases import exhaustive_except
from tests.support.models import model_of, tiny, with_lora
from tests.support.reference import (
    LOSS_TOLERANCE,
    document_statistics,
    reference_step,
    stock_inputs,
    stock_positions,
)
from tests.support.samples import Image, Video, mixed_samples, sample
from tests.support.steps import (
    MESHES,
    assert_close,
    assert_matches_reference,
    assert_within_bf16_limit,
    both_backends,
    checkpointed,
    sharded_step,
)
from tests.support.vision import VISION_TYPES

every_family = pytest.mark.parametrize("model_type", VISION_TYPES)


def with_given_positions(model, documents, form, axes=4):
    batch, places = collate(documents, form)
    positions = torch.ones(4, *batch["input_ids"].shape, dtype=torch.long)
    for document, (row, column) in zip(documents, places, strict=True):
        positions[0, row, column : column + len(document)] = torch.arange(len(document))
        positions[1:, row, column : column + len(document)] = stock_positions(model, document)[:, 0]
    return {**batch, "position_ids": positions[-axes:]}


CASES = (
    "packed with 2-D positions",
    "packed with four rows of positions",
    "padded on the left",
    "padded on the right",
    "an image across shard edges and a replica with none",
    "no image anywhere and fewer tokens than ranks",
    "an empty replica",
)


@cache
def cases(model_type):
    """For each of `CASES`: two replicas' documents, and how they become a batch."""
    mixed, make = mixed_samples(model_type), partial(sample, model_type)
    # Of contiguous shards the first has no target, and beyond sp=2 the last has no placeholder.
    straddling = make(Image(4, 5), "an answer to it")
    straddling.labels[:24] = -100
    setups = [
        (mixed[:2], mixed[2:], "packed"),
        (mixed[2:3], mixed[:2], "given"),
        (mixed[1:3], mixed[:1], "left_padded"),
        (mixed[3:], mixed[1:2], "right_padded"),
        ([straddling], mixed[1:2], "packed"),
        ([make("ab")], [make("c")], "packed"),
        ([], mixed[:1], "packed"),
    ]
    return dict(zip(CASES, setups, strict=True))


@cache
def expected_step(model_type, case):
    first, second, _ = cases(model_type)[case]
    return reference_step(model_of(model_type), first + second)


def hard_step(mesh, model, batches, backend, reentrant, exchange):
    """With the `rope_deltas` that decoding leaves, and in chunks so small that ranks differ in their number."""
    model.model.rope_deltas = torch.tensor([[-7]])
    prepare = None if reentrant is None else partial(checkpointed, reentrant=reentrant)
    with mock.patch("seqshard.loss.chunks._CPU_CHUNKS", ((8,), 0)):
        return sharded_step(mesh, model, batches, backend, prepare, exchange)


def assert_case_is_exact(ranks, model_type, case, backend="torch", reentrant=None, exchange="auto"):
    model, (first, second, form) = model_of(model_type), cases(model_type)[case]
    replicas = [first, second] if ranks.dp == 2 else [first + second]
    assert_matches_reference(
        ranks,
        model,
        *replicas,
        form=form,
        batches=[with_given_positions(model, part, "packed") for part in replicas] if form == "given" else None,
        expected=expected_step(model_type, case),
        backend=backend,
        step=hard_step,
        reentrant=reentrant,
        exchange=exchange,
    )


@every_family
@pytest.mark.slow
def test_images_videos_and_text_in_one_packed_row_are_exact(ranks, model_type):
    assert_case_is_exact(ranks(sp=2), model_type, CASES[0])


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
@both_backends
@pytest.mark.parametrize(("sp", "dp"), MESHES[1:])
@pytest.mark.parametrize("case", CASES)
@every_family
@pytest.mark.exhaustive
def test_every_case_is_exact_on_every_mesh(ranks, model_type, case, sp, dp, backend, checkpointing):
    # Each kind of checkpointing meets each case, family and mesh, under one of the backends.
    reentrant = backend == "torch" if checkpointing else None
    assert_case_is_exact(ranks(sp, dp), model_type, case, backend, reentrant)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", exhaustive_except(VISION_TYPES, "qwen3_vl"))
def test_an_image_may_cross_the_edges_of_contiguous_shards(ranks, model_type):
    assert_case_is_exact(ranks(4), model_type, CASES[4], exchange="all_to_all")


@pytest.mark.slow
@every_family
def test_every_case_is_exact_on_one_rank(ranks, model_type):
    for case in CASES:
        assert_case_is_exact(ranks(sp=1), model_type, case)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_batch_form_is_exact(ranks, form):
    assert_matches_reference(ranks(sp=3), model_of("qwen2_5_vl"), mixed_samples("qwen2_5_vl"), form=form)


@pytest.mark.slow
@every_family
def test_these_cases_would_show_positions_that_are_not_multimodal(model_type):
    model, document = model_of(model_type), mixed_samples(model_type)[0]
    flat = copy.copy(document)
    flat.media = {**document.media, "position_ids": torch.arange(len(document))[None]}
    assert abs(reference_step(model, [flat])[0] - reference_step(model, [document])[0]) > 100 * LOSS_TOLERANCE


def without_token_kinds(model, documents):
    return {name: value for name, value in collate(documents)[0].items() if name != "mm_token_type_ids"}


def with_three_axes(model, documents):
    return with_given_positions(model, documents, "packed_rows_padded", axes=3)


def with_one_axis(model, documents):
    batch = collate(documents)[0]
    return {**batch, "position_ids": batch["position_ids"][None]}


def with_embeddings(model, documents):
    batch = collate(documents)[0]
    return {"inputs_embeds": model.get_input_embeddings()(batch.pop("input_ids")), **batch}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("make_batch", [without_token_kinds, with_three_axes, with_one_axis, with_embeddings])
@every_family
def test_other_ways_to_give_a_batch_are_exact(ranks, model_type, make_batch):
    model, documents = tiny(model_type), mixed_samples(model_type)
    model.get_input_embeddings().requires_grad_(make_batch is not with_embeddings)
    assert_matches_reference(ranks(sp=3), model, documents, batches=[make_batch(model, documents)])


@pytest.mark.slow
def test_embeddings_that_hold_their_features_already_are_exact(ranks):
    model, document = tiny("glm4v"), mixed_samples("glm4v")[2]
    for module in (model.model.visual, model.get_input_embeddings()):
        module.requires_grad_(False)
    batch = {**stock_inputs(model, document), "mm_token_type_ids": document.media["mm_token_type_ids"]}
    assert_matches_reference(ranks(sp=2), model, [document], batches=[{**batch, "labels": document.labels[None]}])


def step_with_rounded_frame_rates(mesh, model, batches, **options):
    batch = {**batches[0], "second_per_grid_ts": batches[0]["second_per_grid_ts"].bfloat16()}
    with pytest.warns(UserWarning, match="pass it as a list"):
        return sharded_step(mesh, model, [batch], **options)


@pytest.mark.slow
def test_frame_rates_in_bf16_warn_and_do_not_round_the_positions_as_well(ranks):
    # 129 is exact in bf16, but 3 × 129 is not.
    document = sample("qwen2_5_vl", Video(6, 1, 1, fps=2 / 129), "ab")
    assert_matches_reference(ranks(sp=2), model_of("qwen2_5_vl"), [document], step=step_with_rounded_frame_rates)


def test_a_glm_video_that_is_left_open_ends_with_its_document(ranks):
    model, cut = model_of("glm4v"), sample("glm4v", "a", Video(2, 1, 2))
    cut.ids, cut.labels = cut.ids[:-1], cut.labels[:-1]
    cut.media["mm_token_type_ids"] = cut.media["mm_token_type_ids"][:, :-1]
    documents = [cut, sample("glm4v", Image(1, 2), "b")]
    assert_matches_reference(ranks(sp=2), model, documents, batches=[without_token_kinds(model, documents)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"use_sliding_window": True, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
        {
            "max_position_embeddings": 8,
            "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 20.0, "mrope_section": [2, 2, 2]},
        },
    ],
    ids=["window", "dynamic frequencies"],
)
def test_windows_and_dynamic_frequencies_are_exact_with_images(ranks, settings):
    document = sample("qwen2_5_vl", "ab", Image(6, 5), "some text", Video(4, 1, 2), "c")
    assert_matches_reference(ranks(sp=3), tiny("qwen2_5_vl", **settings), [document])


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.extras
@pytest.mark.parametrize("order", ["peft first", "parallelize first"])
@every_family
def test_lora_is_exact_also_in_the_encoder(ranks, model_type, order):
    settings = {"target_modules": ["q_proj", "qkv"], "modules_to_save": ["merger"]}
    adapted, documents = with_lora(tiny(model_type), **settings), mixed_samples(model_type)[:2]
    # Under this checkpointing, stock Qwen3-VL gives the adapters in its encoder no gradient.
    first = (adapted, partial(checkpointed, reentrant=True))
    model, prepare = first if order == "peft first" else (tiny(model_type), partial(with_lora, **settings))
    expected = reference_step(adapted, documents)
    assert_matches_reference(ranks(2, 2), model, documents[:1], documents[1:], expected=expected, prepare=prepare)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", exhaustive_except(["qwen2_5_vl", "qwen3_vl"], "qwen3_vl"))
def test_the_bf16_error_is_at_most_one_and_a_half_times_the_stock_models(ranks, model_type):
    parts = ("ab", Image(3, 3), "cd", Video(4, 2, 2), "the answer")
    assert_within_bf16_limit(ranks(sp=2), tiny(model_type), [[sample(model_type, *parts, seed=n)] for n in range(16)])


@torch.no_grad()
def compare_full_outputs(mesh, model_type, documents):
    model = tiny(model_type)  # transformers records hidden states only of classes that this process has built
    stock = [model(**stock_inputs(model, one), output_hidden_states=True, use_cache=False) for one in documents]
    log_probs = torch.cat([document_statistics(model, one)[0] for one in documents])
    hidden = torch.cat([one.hidden_states[-1] for one in stock], 1)
    text = with_given_positions(model, documents[1:2], "packed")

    seqshard.parallelize(model.to(mesh.device), mesh)
    batch = to_device(collate(documents)[0], mesh.device)
    assert_close(model(**batch, output_log_probs=True).log_probs[0].cpu(), log_probs)
    del batch["labels"], text["labels"], text["mm_token_type_ids"]
    output = model(**batch, output_hidden_states=True)
    assert_close(output.logits.cpu(), torch.cat([one.logits for one in stock], 1))
    assert_close(output.hidden_states[1].cpu(), torch.cat([one.hidden_states[1] for one in stock], 1))
    assert_close(model.model(**batch).last_hidden_state.cpu(), hidden)
    assert_close(model.get_decoder()(**to_device(text, mesh.device))[0].cpu(), stock[1].hidden_states[-1])


@pytest.mark.slow
@every_family
def test_log_probs_logits_and_the_inner_modules_outputs_come_back_in_full(ranks, model_type):
    ranks(sp=3).run(compare_full_outputs, model_type, mixed_samples(model_type))


def generate_then_unpatch(mesh, model, document):
    batch = to_device({"input_ids": document.ids[None], **document.media}, mesh.device)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    stock = model.to(mesh.device).eval().generate(**batch, **options).logits
    attributes = [set(vars(part)) for part in model.modules()]
    model = copy.deepcopy(seqshard.parallelize(model, mesh))
    if mesh.sp_rank == 0:
        assert_close(model.generate(**batch, **options).logits, stock)
    assert_close(model(**batch).logits[:, -1], stock[0])
    assert [set(vars(part)) for part in seqshard.unparallelize(model).modules()] == attributes


@pytest.mark.slow
@every_family
def test_generating_from_an_image_is_stock_and_leaves_nothing_stale(ranks, model_type):
    ranks(sp=2).run(generate_then_unpatch, model_of(model_type), mixed_samples(model_type)[0])
