"""The thinkers of Qwen2.5-Omni and Qwen3-Omni are exact with audio, alone or as a video's sound."""

import json
import random
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForImageTextToText

import seqshard
from seqshard.parallel.sync import BatchSync
from seqshard.patches.batch import count_batch
from seqshard.patches.flops import BatchCounts, model_flops
from seqshard.pixels import source_of
from seqshard.rollout import Counters, Handoff, generate, prefill
from seqshard.unread import Unread
from tests.data.vision.test_audio import audio, write_encoded, write_wave
from tests.patches.vision.test_families import (
    assert_generates_as_stock,
    assert_same_where_trained,
    errors_then_loss,
    freeze_all_but_the_decoder,
)
from tests.recipe.test_media_runs import changed, recipe_of, save
from tests.rollout.common import assert_same_samples
from tests.support.batches import collate, to_device
from tests.support.chats import turns
from tests.support.media import Loader, line, video
from tests.support.models import randomise
from tests.support.multimodal import (
    Audio,
    Sample,
    audio_samples,
    multimodal_batch,
    multimodal_config,
    multimodal_model,
    multimodal_model_of,
    multimodal_processor,
    multimodal_sample,
    process,
    processor_of,
    tone,
)
from tests.support.reference import reference_step, stock_step
from tests.support.runs import launch
from tests.support.samples import Image, Video
from tests.support.sharding import SHARDINGS
from tests.support.stages import steps_in_one_process, train_in_stages
from tests.support.steps import averaged_gradients, checkpointed, ranks_of_tokens, sharded_step
from tests.support.training import assert_same_run
from tests.support.vision import clip

pytestmark = pytest.mark.slow

QWEN25, QWEN3 = "qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"
both_models = pytest.mark.parametrize("model_type", [QWEN25, QWEN3])
every_mesh = pytest.mark.parametrize(("sp", "dp"), [(2, 1), (3, 1), (2, 2)])
every_form = pytest.mark.parametrize("form", ["packed", "right_padded", "left_padded"])
WITH_SOUND = {"use_audio_in_video": True}
sounds_of = cache(audio_samples)


def sounding(model_type, *parts, fps=1.4, seed=0):
    """As `multimodal_sample`, with a sound for each video. It ends before the last frame, whose time is a fraction."""
    source = multimodal_sample(model_type, *parts, seed=seed).source
    timed, alone, videos = [part for part in parts if isinstance(part, Audio | Video)], iter(source.audio), count()
    source.audio = [
        next(alone) if isinstance(one, Audio) else tone((one.frames - 2.5) / fps, seed=seed) for one in timed
    ]
    options = WITH_SOUND
    if hasattr(processor_of(model_type), "load_audio_from_video"):
        indices = [None if isinstance(one, Audio) else next(videos) for one in timed]
        options = {"load_audio_from_video": True, "audio_from_video_indices": indices}
    media = process(model_type, [source], **({"fps": fps, **options} if source.videos else {}))
    ids = media.pop("input_ids")[0]
    return Sample(ids, ids, media | WITH_SOUND, source)


@cache
def films_of(model_type):
    """The first is so long that Qwen2.5-Omni goes from the sound back to the video."""
    return [
        sounding(model_type, "a", Video(6, 2, 1), "bc", Image(2, 2), Audio(0.4), "def"),
        sounding(model_type, Video(4, 1, 2), "gh", fps=4.4, seed=1),
        sounding(model_type, "only text", seed=2),
    ]


def batch_of(samples, form="packed"):
    """With each sample's own features: a sound's last frames depend on what the feature extractor pads it with."""
    batch = collate([replace(one, media={}) for one in samples], form)[0]
    for name in {name for one in samples for name in one.media} - {"attention_mask"}:
        parts = [one.media[name] for one in samples if name in one.media]
        if "feature" in name:
            parts = [F.pad(part, (0, max(one.shape[-1] for one in parts) - part.shape[-1])) for part in parts]
        batch[name] = WITH_SOUND.get(name) or torch.cat(parts)
    return batch


def assert_step_is_exact(ranks, model, *replicas, form="packed", **options):
    batches = [batch_of(samples, form) for samples in replicas]
    results = ranks.run(sharded_step, model, batches, **options)
    assert_same_where_trained(results[0], reference_step(model, [one for samples in replicas for one in samples]))
    return [held for _, _, (held,) in results]


def stock_positions(model, sample):
    """[3, 1, length]."""
    media = sample.media
    return model.get_rope_index(
        sample.ids[None],
        *map(media.get, ("image_grid_thw", "video_grid_thw", "attention_mask", "use_audio_in_video")),
        media["feature_attention_mask"].sum(1) if "feature_attention_mask" in media else None,
        media.get("video_second_per_grid"),
    )[0]


@pytest.mark.exhaustive
@every_form
@every_mesh
@both_models
def test_sounds_are_exact_over_a_shard_edge(ranks, model_type, sp, dp, form):
    model, (short, long) = multimodal_model_of(model_type), sounds_of(model_type)
    replicas = [[short, long]] if dp == 1 else [[long], [short]]
    is_sound = torch.cat([one.ids for one in replicas[0]]) == model.config.audio_token_id
    is_edge = ranks_of_tokens(list(map(len, replicas[0])), sp, "all_to_all").diff() != 0
    assert (is_sound[:-1] & is_sound[1:] & is_edge).any()
    assert_step_is_exact(ranks(sp, dp), model, *replicas, form=form, exchange="all_to_all")


@pytest.mark.exhaustive
@every_form
@every_mesh
@both_models
def test_videos_with_their_sound_are_exact(ranks, model_type, sp, dp, form):
    model, films = multimodal_model_of(model_type), films_of(model_type)
    assert stock_positions(model, films[0])[:, 0, -1].float().frac().any() == (model_type == QWEN3)
    assert_step_is_exact(ranks(sp, dp), model, *([films] if dp == 1 else [films[:1], films[1:]]), form=form)


def with_windows(model_type, n_window):
    config = multimodal_config(model_type)
    config.audio_config.n_window = n_window
    return randomise(AutoModelForImageTextToText.from_config(config, attn_implementation="eager")).train()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 6))])
@pytest.mark.parametrize(("model_type", "n_window"), [(QWEN25, 10), (QWEN25, 7), (QWEN3, 50)])
def test_a_sound_of_any_length_is_exact_whatever_shares_its_call(ranks, model_type, n_window, seed):
    """Around the edges of chunks and windows. Qwen3-Omni pads short sounds to the longest of their document."""
    draw = random.Random(seed)

    def sound(chunks):
        return Audio(max(2 * n_window * chunks + draw.randint(-3, 3), draw.randint(5, 12)) / 100)

    def short():
        return Audio(draw.randint(5, 99) / 100)

    contents = [[short()], [short(), short()], [short(), sound(1)], [sound(2)], [sound(draw.randint(3, 5))], [sound(0)]]
    samples = [multimodal_sample(model_type, "a", *parts, "b", seed=at) for at, parts in enumerate(contents)]
    assert_step_is_exact(ranks(2), with_windows(model_type, n_window), samples)


def rows_in_each_call(mesh, model, batch):
    seen = []
    model.get_encoder("audio").layers[0].register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    seqshard.parallelize(model.to(mesh.device), mesh)(**to_device(batch, mesh.device))
    return seen


@pytest.mark.parametrize(("model_type", "rows"), [(QWEN25, 600), (QWEN3, 156)])
def test_each_rank_encodes_its_share_of_a_long_sound_in_one_call(ranks, model_type, rows):
    batch = multimodal_batch(model_type, [multimodal_sample(model_type, Audio(12), "a")])
    assert ranks(3).run(rows_in_each_call, multimodal_model_of(model_type), batch) == [[rows // 3]] * 3


@pytest.mark.exhaustive
@pytest.mark.parametrize("steps_under", SHARDINGS.values())
@both_models
def test_replicas_without_audio_or_without_any_media_keep_step(ranks, model_type, steps_under):
    model, (short, long), (film, _, text) = multimodal_model(model_type), sounds_of(model_type), films_of(model_type)
    model.get_encoder("audio").conv_chunksize = 1  # Qwen3-Omni then calls its convolutions once for each chunk
    image = multimodal_sample(model_type, Image(2, 2), "a")
    steps = [([long], [image]), ([text], [short]), ([], [film]), ([text], [])]
    batches = [[batch_of(samples) for samples in step] for step in steps]
    for actual, (first, second) in zip(ranks(2, 2).run(steps_under, model, batches)[0], steps, strict=True):
        assert_same_where_trained(actual, reference_step(model, first + second))


def test_short_sounds_are_exact_when_the_convolutions_take_a_few_chunks_at_a_time(ranks):
    model = multimodal_model(QWEN3)
    model.get_encoder("audio").conv_chunksize = 2
    assert_step_is_exact(ranks(1), model, sounds_of(QWEN3)[::-1])


def without_a_graph_in_the_encoder(model):
    def check(module, args, output):
        assert not output.requires_grad

    model.get_encoder("audio").ln_post.register_forward_hook(check)
    return checkpointed(model, reentrant=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("trained", ["all", "blocks", "nothing"])
@both_models
def test_reentrant_checkpointing_is_exact_whichever_part_of_the_encoder_trains(ranks, model_type, trained):
    model, prepare = multimodal_model(model_type), partial(checkpointed, reentrant=True)
    if trained != "all":
        freeze_all_but_the_decoder(model).get_encoder("audio").layers.requires_grad_(trained == "blocks")
    prepare = without_a_graph_in_the_encoder if trained == "nothing" else prepare
    assert_step_is_exact(ranks(2), model, sounds_of(model_type), prepare=prepare)


@both_models
def test_forks_share_a_video_with_its_sound_and_another_with_equal_ids_stays_apart(ranks, model_type):
    make = partial(sounding, model_type, "look at this one ", Video(4, 1, 2), " and say ", fps=4.4)
    first, second, other = make("yes"), make("no"), make("no", seed=1)
    assert torch.equal(second.ids, other.ids)
    held = assert_step_is_exact(ranks(2), multimodal_model_of(model_type), [first, other, second])
    assert sum(held) <= len(first) + len(other) + len("no")


def test_documents_that_differ_by_a_fraction_of_a_position_stay_apart(ranks):
    samples = [multimodal_sample(QWEN3, "a", Video(4, 1, 2), "some text " * 4, fps=fps) for fps in (4.2, 3.8)]
    model = multimodal_model_of(QWEN3)
    first, second = (stock_positions(model, one) for one in samples)
    assert torch.equal(first.long(), second.long()) and not torch.equal(first, second)
    assert_step_is_exact(ranks(2), model, samples)


def test_a_short_sound_is_not_shared_with_a_document_that_pads_it_further(ranks):
    make = partial(multimodal_sample, QWEN3, "listen to this one ", Audio(0.3), " and to ")
    assert_step_is_exact(ranks(2), multimodal_model_of(QWEN3), [make("nothing"), make(Audio(0.7))])


def collate_films(model_type, numbers):
    return batch_of([films_of(model_type)[number] for number in numbers])


@pytest.mark.parametrize("model_type", [pytest.param(QWEN25, marks=pytest.mark.exhaustive), QWEN3])
def test_pipeline_stages_train_as_one_process(ranks, tmp_path, model_type):
    model, samples = multimodal_model_of(model_type), films_of(model_type)
    collator = {"data_collator": partial(collate_films, model_type)}
    results = ranks(2, pp=2).run(train_in_stages, model, tmp_path, documents=samples, trainer=collator)
    trained = {name: weight for _, held in results for name, weight in held.items()}
    expected = steps_in_one_process(model, 2, documents=samples)
    assert_same_run([(history, trained) for history, _ in results], model, expected)


def positions_at_the_rotary_embedding(mesh, model, batch):
    seen, decoder = [], seqshard.parallelize(model.to(mesh.device), mesh).get_decoder()
    decoder.rotary_emb.register_forward_pre_hook(lambda _, args: seen.append(args[1].cpu()))
    for module in (decoder.embed_tokens, decoder, model):
        policy = MixedPrecisionPolicy(torch.bfloat16)
        fully_shard(module, mesh=init_device_mesh(mesh.device.type, (1,)), mp_policy=policy)
    model(**to_device(batch, mesh.device))
    return seen[-1]


def test_mixed_precision_does_not_round_fractional_positions(ranks):
    model, film = multimodal_model_of(QWEN3), films_of(QWEN3)[0]
    batch = batch_of([film])
    batch["video_second_per_grid"] = batch["video_second_per_grid"].tolist()
    (seen,) = ranks(1).run(positions_at_the_rotary_embedding, model, batch)
    assert torch.equal(seen, stock_positions(model, film))


@both_models
def test_a_batch_may_bring_its_own_positions(ranks, model_type):
    model, films = multimodal_model_of(model_type), films_of(model_type)
    batch = batch_of(films)
    axes = torch.cat([stock_positions(model, one) for one in films], 2)
    batch["position_ids"] = torch.cat([batch["position_ids"][None], axes])
    assert_same_where_trained(ranks(2).run(sharded_step, model, [batch])[0], reference_step(model, films))


@pytest.mark.parametrize("parts", [(), (Audio(0.3),), (Image(2, 2), Audio(0.3))], ids=["text", "audio", "image"])
@both_models
def test_masked_tokens_within_a_document_have_the_stock_positions(ranks, model_type, parts):
    model, sample = multimodal_model_of(model_type), multimodal_sample(model_type, "abcd", *parts, "efghi")
    batch = {"input_ids": sample.ids[None], "labels": sample.ids[None], **sample.media}
    batch["attention_mask"][0, [2, -3]] = 0
    assert_same_where_trained(ranks(2).run(sharded_step, model, [batch])[0], stock_step(model, batch))


def test_a_placeholder_without_any_media_is_text(ranks):
    model, text = multimodal_model_of(QWEN25), multimodal_sample(QWEN25, "abcde")
    text.ids[1:3] = text.labels[1:3] = torch.tensor([model.config.audio_token_id, model.config.image_token_id])
    batch = collate([replace(text, media={})])[0]
    assert_same_where_trained(ranks(2).run(sharded_step, model, [batch])[0], reference_step(model, [text]))


@both_models
def test_a_start_token_that_the_model_wrote_is_text(ranks, model_type):
    model, sample = multimodal_model_of(model_type), multimodal_sample(model_type, Image(2, 2), Audio(0.3), "abcd")
    positions = stock_positions(model, sample)
    sample.ids[[-3, -1]] = torch.tensor([model.config.audio_start_token_id, model.config.vision_start_token_id])
    batch = {"input_ids": sample.ids[None], "labels": sample.ids[None], **sample.media}
    expected = stock_step(model, batch | {"position_ids": positions})
    assert_same_where_trained(ranks(2).run(sharded_step, model, [batch])[0], expected)


@both_models
def test_greedy_rollouts_equal_stock_generate(ranks, model_type):
    assert_generates_as_stock(ranks(2), model_type, [*films_of(model_type), *sounds_of(model_type)])


def step_from_files(mesh, model, batch):
    assert isinstance(source_of(batch["input_features"]), Unread)
    loss = seqshard.parallelize(model.to(mesh.device), mesh)(**seqshard.to_device(batch, mesh)).loss
    loss.backward()
    return loss.item(), averaged_gradients(model)


@both_models
def test_sounds_that_are_still_in_their_files_are_exact(ranks, tmp_path, model_type):
    write_wave(tmp_path / "long.wav", tone(4.37))
    write_wave(tmp_path / "short.wav", tone(0.31, 900))
    write_encoded(tmp_path / "talk.mov", "pcm_s16le", tone(2.5), frames=clip(25, 2, 2))
    loader = Loader(tmp_path, multimodal_processor(model_type), video_sound=True, video_fps=1.6, frame_pixels=400)
    contents = [[audio("short.wav")], [audio("short.wav"), video("talk.mov")], [audio("long.wav")]]
    documents, samples = loader.corpus(*(line([*parts, "What?"], "That") for parts in contents)).documents, []
    for document in documents:
        media = {
            name: one.clone() if torch.is_tensor(one) else one for name, one in loader.collate([[document]]).items()
        }
        ids, labels, positions = map(media.pop, ("input_ids", "labels", "position_ids"))
        samples.append(Sample(ids[0], labels[0], media | {"attention_mask": torch.ones_like(positions)}))
    model = multimodal_model_of(model_type)
    actual = ranks(3).run(step_from_files, model, loader.collate([documents]))[0]
    assert_same_where_trained(actual, reference_step(model, samples))


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["dpo", "grpo"])
@both_models
def test_other_methods_learn_from_a_videos_sound(ranks, tmp_path, model_type, method):
    save(tmp_path, model_type)
    write_encoded(tmp_path / "talk.mov", "pcm_s16le", tone(0.9), frames=clip(25, 2, 2))
    sides = {side: [{"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    contents = [video("talk.mov"), "What?"], "Which?", [video("talk.mov"), "Who?"]
    lines = [json.dumps({"prompt": turns(content), **sides}) for content in contents]
    rollouts = f"rl.reward_functions={save.__module__}:by_first_token", "rl.max_new_tokens=4", "rl.num_samples=2"
    keys = f"method={method}", "data.packing=null", "train.max_steps=3", "train.weight_decay=0"
    keys += ("vision.video_sound=true", "vision.frame_pixels=400", *rollouts * (method == "grpo"))
    assert launch(ranks(sp=2), recipe_of(tmp_path, lines, *keys)) is None
    assert any("audio_tower.conv" in name for name in changed(tmp_path))


def counted_flops(model, batch):
    work = BatchCounts()
    seqshard.parallelize(model, seqshard.init_mesh())(**batch)
    work.add(count_batch(model, batch, BatchSync(seqshard.init_mesh(), all_replicas=False)))
    return model_flops(model, work, torch.Tensor.size) - model_flops(
        model, replace(work, encoded=Counter()), torch.Tensor.size
    )


@both_models
def test_the_flops_of_a_frozen_audio_encoder_are_the_stock_ones(model_type):
    model, sample = freeze_all_but_the_decoder(multimodal_model(model_type)), multimodal_sample(model_type, Audio(3))
    with FlopCounterMode(display=False) as counter:
        model.get_audio_features(sample.media["input_features"], sample.media["feature_attention_mask"])
    assert counted_flops(model, batch_of([sample])) == pytest.approx(counter.get_total_flops(), rel=1e-9)


def with_and_without_a_handoff(mesh, model, sample):
    """The handoff's prompt ends with the tokens that close the video, and the other goes on."""
    model, ids, counters = seqshard.parallelize(model.to(mesh.device), mesh), sample.ids.tolist(), Counters()
    media = [sample.media | {"attention_mask": None}]
    (handoff,) = prefill(model, [ids[:-2]], media=media, weights_version=0)
    roll_out = partial(generate, model, [ids + 40 * ids[-2:]], media=media, max_new_tokens=4, stop_tokens=())
    handed = roll_out(handoffs=[Handoff(bytes(handoff))], weights_version=0, reuse_prefix=True, counters=counters)
    return handed, roll_out(), counters.reused_tokens, handoff.header["prompt"]["position_offset"]


@both_models
def test_a_handoff_holds_the_offset_of_a_video_with_sound(ranks, model_type):
    model, sample = multimodal_model_of(model_type), sounding(model_type, Video(4, 1, 8), "gh", fps=4.4)
    handed, computed, reused, offset = ranks(2).run(with_and_without_a_handoff, model, sample)[0]
    assert_same_samples(handed, computed)
    assert reused == len(sample) - 3
    assert offset == pytest.approx(stock_positions(model, sample)[0, 0, -1].item() - (len(sample) - 1), abs=1e-4)


def bad_batches(model, films):
    """Each with words that its error must have."""
    config, good = model.config, batch_of(films)
    ids, mask = good["input_ids"], good["feature_attention_mask"]
    silent = multimodal_batch(config.model_type, [multimodal_sample(config.model_type, Video(2, 1, 1), Audio(0.3))])
    per_token = ("input_ids", "labels", "position_ids")
    yield "a video has no sound", silent | WITH_SOUND
    yield "Pass use_audio_in_video=True", good | {"use_audio_in_video": None}
    yield "video_second_per_grid, which is missing", good | {"video_second_per_grid": None}
    yield "lack the start or end", good | {"input_ids": ids.masked_fill(ids == config.audio_start_token_id, 5)}
    yield "lack the start or end", silent | {name: silent[name][:, 1:] for name in per_token}
    yield "put the text's positions in front", good | {"position_ids": good["position_ids"].expand(3, 1, -1)}
    yield "feature_attention_mask is missing", good | {"feature_attention_mask": None}
    yield "Pad sounds on the right", good | {"feature_attention_mask": mask.flip(1)}
    yield "too few for one token", good | {"feature_attention_mask": 0 * mask}
    yield "input_features has nothing left", good | {"feature_attention_mask": F.pad(mask[:, 20:], (0, 20))}
    yield "mel bins", good | {"input_features": good["input_features"][:, 1:]}


@both_models
def test_a_bad_batch_raises_on_every_rank(ranks, model_type):
    model, films = multimodal_model_of(model_type), films_of(model_type)
    words, batches = zip(*bad_batches(model, films), strict=True)
    for errors, loss in ranks(2, 2).run(errors_then_loss, model, batch_of(films), batches):
        for expected, error in zip(words, errors, strict=True):
            assert error.startswith("BatchError") and expected in error, (expected, error)
        assert loss == pytest.approx(reference_step(model, films)[0], abs=1e-5)
