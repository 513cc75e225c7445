"""A vision encoder's kernel launches and host syncs follow neither its frames nor its windows."""

import copy
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import AutoModelForImageTextToText

import seqshard
from seqshard.patches.vision.sharded_encoder import embed_with_features
from tests.patches.vision.test_omni import assert_step_is_exact, films_of
from tests.support.batches import to_device
from tests.support.cases import exhaustive_except
from tests.support.models import auto_class, randomise, tiny, tiny_config
from tests.support.multimodal import (
    Audio,
    audio_samples,
    multimodal_batch,
    multimodal_config,
    multimodal_model,
    multimodal_sample,
)
from tests.support.samples import Image, Video, mixed_samples, sample
from tests.support.simulated_cuda import counted
from tests.support.steps import assert_close, assert_matches_reference, checkpointed
from tests.support.training import packed
from tests.support.vision import ALL_VISION_TYPES, VISION_TYPES

pytestmark = pytest.mark.slow


def attention_calls(counts):
    return {name: count for name, count in counts.launches.items() if "attention" in name}


def counts_of_steps(mesh, model, batches, reentrant):
    model = seqshard.parallelize(model.to(mesh.device), mesh, loss_backend="torch")
    model = model if reentrant is None else checkpointed(model, reentrant)
    steps, encodings = [], []

    def counted_encoding(*args):
        with counted() as counts:
            encodings.append(counts)
            return embed_with_features(*args)

    for batch in (batches[0], *batches):  # the first forward also checks the head
        batch = to_device(batch, mesh.device)
        with counted() as counts, mock.patch("seqshard.patches.forward.embed_with_features", counted_encoding):
            model(**batch).loss.backward()
        steps.append(counts)
    return steps[1:], encodings[1:]


def with_depth(model_type, depth):
    config = tiny_config(model_type)
    config.vision_config.depth = depth
    return randomise(auto_class(model_type).from_config(config)).bfloat16().train()


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("model_type", exhaustive_except(ALL_VISION_TYPES, "qwen2_5_vl", "qwen3_vl", "glm4v"))
@pytest.mark.exhaustive
def test_a_block_makes_one_varlen_call_and_no_sync(cuda_ranks, model_type, reentrant):
    few = sample(model_type, Image(1, 1), Video(2, 1, 1), "a")
    many = sample(model_type, Image(5, 3), Image(1, 2), Image(3, 4), Video(8, 3, 1), "a")
    batches = [packed([few]), packed([many])]
    (((small, large), encodings),) = cuda_ranks().run(counts_of_steps, with_depth(model_type, 2), batches, reentrant)
    (((deep,), _),) = cuda_ranks().run(counts_of_steps, with_depth(model_type, 5), batches[1:], reentrant)

    assert encodings[0].launches == encodings[1].launches
    assert encodings[0].syncs == encodings[1].syncs
    assert large.syncs == deep.syncs
    assert attention_calls(small) == attention_calls(large)
    forwards = 1 if reentrant is None else 2
    added = {name: count - large.launches[name] for name, count in attention_calls(deep).items()}
    assert added == {"_flash_attention_forward": 3 * forwards, "_flash_attention_backward": 3}


def with_audio_depth(model_type, depth):
    config = multimodal_config(model_type)
    config.audio_config.encoder_layers = depth
    return randomise(AutoModelForImageTextToText.from_config(config)).bfloat16().train()


@pytest.mark.parametrize("reentrant", [None, True])
@pytest.mark.parametrize("model_type", ["qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"])
@pytest.mark.exhaustive
def test_an_audio_block_makes_one_varlen_call_and_no_sync(cuda_ranks, model_type, reentrant):
    contents = [Audio(1.1)], [Audio(0.3), Audio(4.5), Audio(2.2)]
    batches = [multimodal_batch(model_type, [multimodal_sample(model_type, *parts, "a")]) for parts in contents]
    run = partial(cuda_ranks().run, counts_of_steps)
    (((_, large), encodings),) = run(with_audio_depth(model_type, 2), batches, reentrant)
    (((deep,), _),) = run(with_audio_depth(model_type, 5), batches[1:], reentrant)

    assert attention_calls(encodings[0]) == attention_calls(encodings[1])
    assert encodings[0].syncs == encodings[1].syncs
    assert large.syncs == deep.syncs
    added = {name: count - large.launches[name] for name, count in attention_calls(deep).items()}
    assert added == {"_flash_attention_forward": 6 if reentrant else 3, "_flash_attention_backward": 3}


@pytest.mark.parametrize("model_type", ["qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"])
def test_sounds_and_videos_with_sound_are_exact_on_the_device(cuda_ranks, model_type):
    samples = [*films_of(model_type), *audio_samples(model_type)]
    assert_step_is_exact(cuda_ranks(sp=2), multimodal_model(model_type), samples)


@pytest.mark.parametrize("model_type", VISION_TYPES)
def test_the_devices_kernels_give_the_references_gradients(cuda_ranks, model_type):
    assert_matches_reference(cuda_ranks(sp=2), tiny(model_type), mixed_samples(model_type))


def features_and_calls(model, media):
    with counted() as counts:
        features = model.get_image_features(media["pixel_values"], media["image_grid_thw"]).pooler_output
    return torch.cat(features), sum(attention_calls(counts).values())


@torch.no_grad()
def compare_copies(mesh, model, media):
    model.set_attn_implementation("sdpa")
    media, saved = to_device(media, mesh.device), model.config.to_json_string(use_diff=False)
    sibling = type(model)(model.config).to(mesh.device)
    expected, stock_calls = features_and_calls(model.to(mesh.device), media)
    assert stock_calls == 6 + 1 + 2, "the windows in one block, and the images in the other"

    seqshard.parallelize(model, mesh)
    assert model.config.to_json_string(use_diff=False) == saved
    assert model.config.vision_config._attn_implementation == "sdpa"
    assert features_and_calls(sibling, media)[1] == stock_calls
    for one in (copy.deepcopy(model), pickle.loads(pickle.dumps(model.cpu())), model):
        features, calls = features_and_calls(one.to(mesh.device), media)
        assert_close(features, expected)
        assert calls == 2
        assert features_and_calls(seqshard.unparallelize(one), media)[1] == stock_calls


def test_the_kernel_goes_with_the_instance_and_its_copies_until_unparallelize(cuda_ranks):
    cuda_ranks().run(compare_copies, tiny("qwen2_5_vl"), mixed_samples("qwen2_5_vl")[0].media)
