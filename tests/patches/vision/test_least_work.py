"""A rank decodes only what it encodes, an image is encoded once, and no encoder runs for nothing."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils.data import get_worker_info

import seqshard
from seqshard.data.vision.recordings import FileRecording
from seqshard.errors import BatchError, DataError
from seqshard.pixels import source_of
from seqshard.unread import PIXEL_ARGUMENTS
from tests.support.batches import collate, make_documents, to_device
from tests.support.media import Loader, image, line, video, write_image, write_video
from tests.support.models import tiny
from tests.support.multimodal import image_samples, multimodal_batch, multimodal_model, multimodal_processor
from tests.support.sharding import fsdp_steps
from tests.support.training import train
from tests.support.vision import clip, picture, tiny_processor


def documents_with(folder, processor, *contents):
    for seed in range(4):
        write_image(folder / f"{seed}.png", picture(2, 4, seed))
    write_video(folder / "clip.mp4", clip(8, 2, 2), fps=2)
    loader = Loader(folder, processor)
    return loader.collate, loader.corpus(*(line([part, "What?"], "That") for part in contents)).documents


class NotingRecording(FileRecording):
    def decode(self, indices):
        with self.log.open("a") as file:
            file.writelines(f"{self.key}-{index} {get_worker_info() is None}\n" for index in indices)
        return super().decode(indices)


def noting(collator, log, rows):
    batch = collator(rows)
    for name in batch.keys() & PIXEL_ARGUMENTS:
        for part in source_of(batch[name]).parts:
            part.recording.__class__, part.recording.log = NotingRecording, log
    return batch


def decoded_in_training(mesh, model, folder, collator, documents, workers):
    """Each part that this rank or its workers decode, and whether the rank itself did."""
    log = folder / f"decoded-{mesh.sp_rank}"
    trainer = {"train_dataset": [documents], "data_collator": partial(noting, collator, log)}
    train(mesh, model, folder / "out", trainer, max_steps=1, dataloader_num_workers=workers)
    return [one.rsplit(" ", 1) for one in log.read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "workers"), [("qwen2_vl", 0), ("qwen2_vl", 1), ("internvl", 0), ("idefics3", 1)]
)
def test_each_image_and_frame_is_decoded_by_one_rank(ranks, tmp_path, model_type, workers):
    contents = [image(f"{seed}.png") for seed in (0, 1, 2, 3, 0)]
    if model_type == "qwen2_vl":
        model, processor, contents = tiny(model_type), tiny_processor(model_type), [*contents, video("clip.mp4")]
    else:
        model, processor = multimodal_model(model_type), multimodal_processor(model_type)
    collator, documents = documents_with(tmp_path, processor, *contents)
    first, second = ranks(sp=2).run(decoded_in_training, model, tmp_path, collator, documents, workers)
    assert len(first) == len(second) == (4 if model_type == "qwen2_vl" else 2)  # with two pairs of frames each
    assert set(Counter(part for part, _ in first + second).values()) == {1}
    assert {by_rank for _, by_rank in first + second} == {str(not workers)}


def gradients_from_files_and_from_pixels(mesh, model, batch):
    encoded, results = [], []
    model.model.vision_tower.embeddings.register_forward_pre_hook(lambda _, args: encoded.append(len(args[0])))
    seqshard.parallelize(model.to(mesh.device), mesh)
    for is_decoded in (False, True):
        model.zero_grad()
        given = batch | {"pixel_values": batch["pixel_values"].clone()} if is_decoded else batch
        model(**seqshard.to_device(given, mesh)).loss.backward()
        for weight in (trained := [weight for weight in model.parameters() if weight.requires_grad]):
            torch.distributed.all_reduce(weight.grad)
        results.append(torch.cat([weight.grad.flatten() for weight in trained]))
    return encoded, *results


@pytest.mark.slow
def test_a_file_that_several_documents_show_is_encoded_once(ranks, tmp_path):
    contents = [image(f"{seed}.png") for seed in (0, 1, 0, 0)]
    collator, documents = documents_with(tmp_path, multimodal_processor("llava"), *contents)
    for number, document in enumerate(documents):
        document.ids[0] = 10 + number  # so that they share no prefix
    results = ranks(sp=2).run(gradients_from_files_and_from_pixels, multimodal_model("llava"), collator([documents]))
    for encoded, from_files, from_pixels in results:
        assert encoded == [1, 2]
        assert (from_files - from_pixels).norm() < 5e-6 * from_pixels.norm()


def error_of_a_forward(mesh, model, batch):
    with pytest.raises((BatchError, DataError)) as raised:
        seqshard.parallelize(model.to(mesh.device), mesh)(**seqshard.to_device(batch, mesh))
    return str(raised.value)


@pytest.mark.slow
def test_a_file_that_changes_stops_the_ranks_that_do_not_decode_it_too(ranks, tmp_path):
    collator, documents = documents_with(tmp_path, multimodal_processor("llava"), image("0.png"))
    write_image(tmp_path / "0.png", picture(2, 4, seed=9))
    errors = ranks(sp=2).run(error_of_a_forward, multimodal_model("llava"), collator([documents]))
    assert all("has changed since the data was loaded" in error for error in errors)


def calls_of_the_encoder(mesh, model, steps):
    calls = []
    model.model.vision_tower.register_forward_pre_hook(lambda *_: calls.append(None))
    fsdp_steps(mesh, model, steps)
    return len(calls)


@pytest.mark.slow
@pytest.mark.parametrize(("is_frozen", "expected"), [(True, 1), (False, 3)])
def test_a_frozen_encoder_runs_only_if_some_replica_has_an_image(ranks, is_frozen, expected):
    model, text = multimodal_model("gemma3"), collate(make_documents([9]))[0]
    for part in (model.model.vision_tower, model.model.multi_modal_projector):
        part.requires_grad_(not is_frozen)
    steps = [[text, text], [text, multimodal_batch("gemma3", image_samples("gemma3"))], [text, text]]
    assert ranks(1, 2).run(calls_of_the_encoder, model, steps) == [expected] * 2


@pytest.mark.parametrize(
    ("make", "name", "expected"),
    [
        (lambda: tiny("llama"), "pixel_values", "LlamaForCausalLM trains on text only in seqshard, and the batch has"),
        (lambda: multimodal_model("gemma3"), "pixel_values_videos", "takes only images beside text in seqshard"),
        (lambda: multimodal_model("gemma4"), "input_features", "takes only images and video beside text in seqshard"),
    ],
)
def test_a_medium_that_the_model_does_not_take_is_named_before_its_token_types(make, name, expected):
    mesh, batch = seqshard.init_mesh(), collate(make_documents([9]))[0]
    batch = {"token_type_ids": torch.ones_like(batch["input_ids"]), **batch, name: torch.zeros(1, 3, 8, 8)}
    with pytest.raises(BatchError, match=expected):
        seqshard.parallelize(make().to(mesh.device), mesh)(**to_device(batch, mesh.device))
