"""Every family that takes media is exact on its own processor's batches, and refuses batches that do not add up."""

import copy
from functools import cache, partial

import pytest
import torch

import seqshard
from seqshard.patches.families.base import registered_family
from seqshard.patches.vision.encoder import host_within
from seqshard.rollout import generate
from tests.support.batches import to_device
from tests.support.multimodal import (
    MEDIA,
    PER_TOKEN,
    RECENT,
    RECENT_VIDEO,
    image_samples,
    multimodal_batch,
    multimodal_model,
    multimodal_model_of,
    multimodal_sample,
    video_samples,
)
from tests.support.multimodal_types import PAN_AND_SCAN
from tests.support.reference import LOSS_TOLERANCE, reference_step
from tests.support.samples import Image
from tests.support.sharding import SHARDINGS, fsdp_steps, zero_steps
from tests.support.stages import steps_in_one_process, train_in_stages
from tests.support.steps import (
    assert_same_step,
    checkpointed,
    raised_by,
    ranks_of_tokens,
    refusal_of_forward,
    sharded_step,
)
from tests.support.training import assert_same_run

pytestmark = pytest.mark.slow
# On the oldest transformers their decoders or heads are refused, also on text.
REFUSED_IF_OLD = ("aria", "aya_vision", "lfm2_vl")


def types(*usual, kind="image", without=()):
    """All that take this `kind` of media. If some are named, only those run without --exhaustive."""
    recent = RECENT + REFUSED_IF_OLD + RECENT_VIDEO * (kind == "video")
    marks = {
        name: [pytest.mark.recent] * (name in recent) + [pytest.mark.exhaustive] * bool(usual and name not in usual)
        for name, kinds in MEDIA.items()
        if kind in kinds and name not in without
    }
    return pytest.mark.parametrize("model_type", [pytest.param(name, marks=own) for name, own in marks.items()])


every_mesh = pytest.mark.parametrize(("sp", "dp"), [(2, 1), (3, 1), (2, 2)])
every_form = pytest.mark.parametrize("form", ["packed", "right_padded", "left_padded"])
images_of, videos_of = cache(image_samples), cache(video_samples)


def assert_same_where_trained(actual, expected):
    """`parallelize` freezes weights that no output depends on, to which the stock model gives no gradient."""
    gradients = {name: one for name, one in expected[1].items() if name in actual[1] or one.any()}
    assert_same_step(actual, (expected[0], gradients))


def assert_exact(ranks, model, *replicas, form="packed", call=None, **options):
    """Gives how many tokens each rank has computed. `call` has arguments for the processor."""
    batches = [multimodal_batch(model.config.model_type, samples, form, **call or {}) for samples in replicas]
    results = ranks.run(sharded_step, model, batches, **options)
    assert len({loss for loss, _, _ in results}) == 1
    assert_same_where_trained(results[0], reference_step(model, [one for samples in replicas for one in samples]))
    return [held for _, _, (held,) in results]


def placeholders_of(config):
    ids = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video"))
    return torch.tensor([one for one in ids if one is not None])


def over_an_edge(config, samples, sp):
    """With a text before or after them, so long that contiguous shards part two neighbouring placeholders."""
    for length in range(2, 200):
        text = multimodal_sample(config.model_type, "x" * length)
        for documents in ([text, *samples], [*samples, text]):
            inside = torch.isin(torch.cat([one.ids for one in documents]), placeholders_of(config))
            is_edge = ranks_of_tokens([len(one) for one in documents], sp, "all_to_all").diff() != 0
            if (inside[:-1] & inside[1:] & is_edge).any():
                return documents
    raise AssertionError("no image lies over an edge")


def assert_exact_over_an_edge(ranks, model, samples, others, form):
    """A second replica gets the `others`."""
    first = over_an_edge(model.config, samples if ranks.dp == 2 else samples + others, ranks.sp)
    held = assert_exact(ranks, model, *[first, others][: ranks.dp], form=form, exchange="all_to_all")
    shards = ranks_of_tokens([len(one) for one in first], ranks.sp, "all_to_all")
    assert held[: ranks.sp] == shards.bincount().tolist()


@pytest.mark.exhaustive
@every_form
@every_mesh
@types()
def test_images_are_exact_over_a_shard_edge(ranks, model_type, sp, dp, form):
    samples = images_of(model_type)
    assert_exact_over_an_edge(ranks(sp, dp), multimodal_model_of(model_type), samples[:2], samples[2:], form)


@pytest.mark.exhaustive
@every_form
@every_mesh
@types(kind="video")
def test_videos_are_exact_over_a_shard_edge(ranks, model_type, sp, dp, form):
    # SmolVLM's processor takes no images together with videos.
    others = images_of(model_type)[1 : 2 if model_type == "smolvlm" and dp == 1 else 3]
    assert_exact_over_an_edge(ranks(sp, dp), multimodal_model_of(model_type), videos_of(model_type), others, form)


@types("mistral3", "kimi_k25")
def test_the_smallest_image_is_exact_alone_on_a_rank(ranks, model_type):
    sample = multimodal_sample(model_type, "a", Image(1, 1), "b", Image(1, 1), "c")
    assert_exact(ranks(2), multimodal_model_of(model_type), [sample])


def test_gemma_3_is_exact_with_pan_and_scan(ranks):
    sample = multimodal_sample("gemma3", "ab", Image(2, 6), Image(2, 2), "c", **PAN_AND_SCAN)
    assert len(sample.media["pixel_values"]) == 1 + 3 + 1
    assert_exact(ranks(3), multimodal_model_of("gemma3"), [sample], call=PAN_AND_SCAN)


@types("gemma3", "llava_onevision", "mistral3")
def test_forks_share_an_image_and_another_with_equal_ids_stays_apart(ranks, model_type):
    make = partial(multimodal_sample, model_type, "look at this one ", Image(3, 5), " and say ")
    first, second, other = make("yes"), make("no"), make("no", seed=1)
    assert torch.equal(second.ids, other.ids)
    held = assert_exact(ranks(2), multimodal_model_of(model_type), [first, other, second])
    assert sum(held) <= len(first) + len(other) + len("no")


def checkpointing(model_type, reentrant):
    # Mistral Large 4 trains its rotary frequencies. Its stock decoder too fails under the reentrant kind.
    return partial(checkpointed, reentrant=reentrant and model_type != "mistral_large4")


def freeze_all_but_the_decoder(model):
    model.requires_grad_(False).get_decoder().requires_grad_(True)
    model.get_output_embeddings().requires_grad_(True)
    return model


@types("internvl", "gemma4")
def test_a_frozen_encoder_is_exact(ranks, model_type):
    model = freeze_all_but_the_decoder(multimodal_model(model_type))
    assert_exact(ranks(3), model, images_of(model_type), prepare=checkpointing(model_type, reentrant=True))


@pytest.mark.exhaustive
@pytest.mark.parametrize("reentrant", [False, True])
@types("llama4", "llava_next", "llava_onevision1_5")
def test_activation_checkpointing_is_exact(ranks, model_type, reentrant):
    prepare = checkpointing(model_type, reentrant)
    assert_exact(ranks(2), multimodal_model_of(model_type), images_of(model_type), prepare=prepare)


@types("internvl", "kimi_k25")
def test_blocks_after_a_frozen_stem_are_trained_under_reentrant_checkpointing(ranks, model_type):
    model = multimodal_model(model_type).requires_grad_(False)
    for module in model.modules():
        if isinstance(module, torch.nn.ModuleList):
            module.requires_grad_(True)
    assert_exact(ranks(2), model, images_of(model_type), prepare=checkpointing(model_type, reentrant=True))


def collate_numbers(model_type, numbers):
    return multimodal_batch(model_type, [images_of(model_type)[number] for number in numbers])


# These are refused: more than one state passes between their layers, or they have a weight outside any module.
UNSPLIT = ("gemma4", "mistral_large4", "deepseek_vl_hybrid", "llava_next", "llava_next_video", "llava_onevision")


@types("gemma3", "idefics3", without=UNSPLIT)
def test_pipeline_stages_train_as_one_process(ranks, tmp_path, model_type):
    model, samples = multimodal_model_of(model_type), images_of(model_type)
    rate = 8.0  # there is one step, which must be far larger than the weights' rounding
    collator = {"data_collator": partial(collate_numbers, model_type)}
    results = ranks(2, pp=2).run(
        train_in_stages, model, tmp_path, documents=samples, trainer=collator, learning_rate=rate
    )
    trained = {name: weight for _, held in results for name, weight in held.items()}
    expected = steps_in_one_process(model, 2, documents=samples, rate=rate)
    assert_same_run([(history, trained) for history, _ in results], model, expected)


def assert_replicas_keep_step(ranks, model, steps_under, steps):
    batches = [[multimodal_batch(model.config.model_type, samples) for samples in step] for step in steps]
    for actual, (first, second) in zip(ranks.run(steps_under, model, batches)[0], steps, strict=True):
        assert_same_where_trained(actual, reference_step(model, first + second))


@pytest.mark.exhaustive
@pytest.mark.parametrize("steps_under", SHARDINGS.values())
@types("gemma3", "llava_next", "mistral3", "smolvlm", without=["lfm3_vl"])
def test_a_replica_without_images_keeps_step(ranks, model_type, steps_under):
    two, text, one = images_of(model_type)
    steps = [([two], [text]), ([], [one]), ([text], [])]
    assert_replicas_keep_step(ranks(2, 2), multimodal_model_of(model_type), steps_under, steps)


@types(without=["lfm3_vl"])
def test_a_dummy_calls_the_modules_that_any_images_call_also_in_bf16(model_type):
    """Under ZeRO-3, each call is a collective."""
    model = seqshard.parallelize(copy.deepcopy(multimodal_model_of(model_type)).bfloat16(), seqshard.init_mesh())
    encoder, seen = registered_family(model).encoders(model.config)[0], []
    for name, module in model.named_modules():
        if list(module.parameters(recurse=False)):
            module.register_forward_pre_hook(lambda *_, name=name: seen[-1].append(name))
    for arguments in (encoder.example(1), multimodal_batch(model_type, images_of(model_type))):
        seen.append([])
        with torch.no_grad():
            encoder.encode(host_within(model), encoder.items(arguments), torch.empty(0, dtype=torch.bfloat16))
    assert seen[0] and seen[0] == seen[1]


def refusal_under_zero3(mesh, model, steps):
    return raised_by(zero_steps, mesh, model, steps, stage=3)


@pytest.mark.recent
@pytest.mark.extras
def test_lfm3_refuses_images_under_zero3_on_every_rank_and_the_remedies_work(ranks):
    two, text, _ = images_of("lfm3_vl")
    for steps_under in (fsdp_steps, partial(zero_steps, stage=2)):
        assert_replicas_keep_step(ranks(2, 2), multimodal_model_of("lfm3_vl"), steps_under, [([two], [text])])
    steps = [[multimodal_batch("lfm3_vl", [one]) for one in (two, text)]]
    errors = ranks(1, 2).run(refusal_under_zero3, multimodal_model_of("lfm3_vl"), steps)
    assert all("Use FSDP2 or ZeRO-2" in error for error in errors)


@pytest.mark.recent
def test_a_key_that_the_model_ignores_freezes_no_block(ranks):
    model = copy.deepcopy(multimodal_model_of("lfm2_vl"))
    model.config.vision_feature_layer = -2  # as in LFM2-VL's first checkpoints
    assert_exact(ranks(sp=2), model, images_of("lfm2_vl"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("steps_under", [SHARDINGS["fsdp2"], SHARDINGS["zero3"]])
@types("llava_onevision", without=["lfm3_vl"], kind="video")
def test_a_replica_with_videos_keeps_step_with_one_that_has_none(ranks, model_type, steps_under):
    (_, text, image), videos = images_of(model_type), videos_of(model_type)
    steps = [(videos[:1], [image]), ([text], videos[1:])]
    assert_replicas_keep_step(ranks(2, 2), multimodal_model_of(model_type), steps_under, steps)


def greedy_on_ranks(mesh, model, samples, **options):
    model = seqshard.parallelize(model.to(mesh.device), mesh)
    prompts, media = [one.ids.tolist() for one in samples], [one.media | {"attention_mask": None} for one in samples]
    groups = generate(model, prompts, media=media, temperature=0, stop_tokens=(), **options)
    return [(one.tokens, one.log_probs) for (one,) in groups]


def assert_generates_as_stock(ranks, model_type, samples):
    model = multimodal_model(model_type).eval()
    special = range(259, model.config.get_text_config().vocab_size)
    options = {"max_new_tokens": 5, "suppress_tokens": list(special)}
    stock_options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    for sample, (tokens, log_probs) in zip(
        samples, ranks.run(greedy_on_ranks, model, samples, **options)[0], strict=True
    ):
        inputs = {"input_ids": sample.ids[None], "attention_mask": torch.ones_like(sample.ids)[None], **sample.media}
        stock = model.generate(**inputs, **options, **stock_options)
        assert tokens == stock.sequences[0, len(sample) :].tolist()
        expected = torch.cat(stock.logits).log_softmax(1)[range(len(tokens)), tokens]
        assert log_probs == pytest.approx(expected.tolist(), abs=1e-4)


@types("gemma3", "gemma4", "llama4", "mistral3")
def test_greedy_rollouts_from_images_equal_stock_generate(ranks, model_type):
    assert_generates_as_stock(ranks(2), model_type, images_of(model_type))


@types("llava_onevision", kind="video")
def test_greedy_rollouts_from_videos_equal_stock_generate(ranks, model_type):
    assert_generates_as_stock(ranks(2), model_type, videos_of(model_type))


# The stock models do without these.
OPTIONAL = {"pixel_attention_mask", "pixel_mask", "batch_num_images"}


def bad_batches(config, samples):
    """Each with words that its error must have."""
    make = partial(multimodal_batch, config.model_type)
    good, per_token = make(samples), ("input_ids", "labels", "position_ids", *PER_TOKEN)
    tokens = {name: values for name, values in good.items() if name in per_token}
    last = int((good["input_ids"][0] == config.image_token_id).nonzero().max())
    yield "placeholder", good | {name: values[:, :last] for name, values in tokens.items()}
    yield "pixel_values has nothing left", make(samples[:1]) | tokens
    yield "lacks placeholder tokens", make(samples + samples[:1]) | tokens
    yield "pixel_values is not a floating-point", good | {"pixel_values": good["pixel_values"].byte()}
    yield "pixel_values", good | {"pixel_values": good["pixel_values"].flatten()}
    for name in good.keys() - tokens.keys() - OPTIONAL - {"pixel_values"}:
        yield "pixel_values", good | {"pixel_values": None}  # if nothing shows an image, a placeholder is text
        yield name, good | {name: None}
        yield name, good | {name: good[name][:-1]}


def errors_then_loss(mesh, model, good, batches):
    """Only the last replica gets the bad ones."""
    seqshard.parallelize(model.to(mesh.device), mesh)
    errors = [raised_by(model, **to_device(bad if mesh.dp_rank else good, mesh.device)) for bad in batches]
    return errors, model(**to_device(good, mesh.device)).loss.item()


@types("gemma4", "idefics3", "lfm2_vl", "llava", "llava_onevision", "mistral3")
def test_a_bad_batch_raises_on_every_rank(ranks, model_type):
    model, samples = multimodal_model_of(model_type), images_of(model_type)
    words, batches = zip(*bad_batches(model.config, samples), strict=True)
    results = ranks(2, 2).run(errors_then_loss, model, multimodal_batch(model_type, samples), batches)
    for errors, _ in results:
        for expected, error in zip(words, errors, strict=True):
            assert error.startswith("BatchError") and expected in error, (expected, error)
    assert [loss for _, loss in results] == pytest.approx([reference_step(model, samples)[0]] * 4, abs=LOSS_TOLERANCE)


def test_gemma_4_with_embeddings_for_each_layer_takes_images_only_beside_ids(ranks):
    model, batch = multimodal_model_of("gemma4"), multimodal_batch("gemma4", images_of("gemma4"))
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids")).detach()
    assert all("pass input_ids" in error for error in ranks(2).run(refusal_of_forward, model, batch))
