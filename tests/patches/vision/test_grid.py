"""Placeholders that do not match their pixels are refused on every rank, and training can go on."""

import pytest
import torch

import seqshard
from tests.support.batches import collate, to_device
from tests.support.models import tiny
from tests.support.reference import reference_step
from tests.support.samples import Image, Video, sample
from tests.support.steps import MESHES, assert_same_step, checkpointed, raised_by, sharded_step
from tests.support.vision import VISION_TYPES

PER_TOKEN = ("input_ids", "labels", "position_ids", "mm_token_type_ids")


def truncated(batch, length):
    return {**batch, **{name: batch[name][:, :length] for name in PER_TOKEN}}


def fail_then_step(mesh, model, good, bad, backend, checkpointing):
    """Only the last replica gets the bad batch."""
    if checkpointing:
        checkpointed(model, reentrant=False)
    seqshard.parallelize(model.to(mesh.device), mesh, loss_backend=backend)
    error = raised_by(model, **to_device(bad if mesh.dp_rank == mesh.dp_size - 1 else good, mesh.device))
    return error, sharded_step(mesh, model, [good] * mesh.dp_size, backend)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "checkpointing"), [("torch", True), ("triton", False)])
@pytest.mark.parametrize(("sp", "dp"), MESHES[1:])
@pytest.mark.parametrize("model_type", VISION_TYPES)
@pytest.mark.exhaustive
def test_an_image_cut_in_half_raises_on_every_rank(ranks, model_type, sp, dp, backend, checkpointing):
    model, document = tiny(model_type), sample(model_type, "ab", Image(2, 3), "c")
    expected, good = reference_step(model, [document]), collate([document])[0]
    results = ranks(sp, dp).run(fail_then_step, model, good, truncated(good, 6), backend, checkpointing)
    for error, _ in results:
        assert error.startswith("BatchError")
        assert "3 image placeholders at row 0, column 3, but image 0 of image_grid_thw gives 6 features" in error
    assert_same_step(results[0][1], expected)


def bad_batches(model):
    batch = collate([sample("qwen2_5_vl", "ab", Image(2, 3), Image(1, 2), Video(4, 1, 1), "c")])[0]
    grids, pixels = batch["image_grid_thw"], batch["pixel_values"]
    embeds = {"input_ids": None, "inputs_embeds": model.get_input_embeddings()(batch["input_ids"]).detach()}
    changes = {
        "pixel_values has nothing left for them": {"pixel_values": None, "image_grid_thw": None},
        "lacks placeholder tokens for image 1": truncated(batch, 10),
        "6 image placeholders at row 0, column 3, but image 0 of image_grid_thw gives 2": {
            "image_grid_thw": grids.flip(0)
        },
        "2 image placeholders at row 0, column 3": {"position_ids": batch["position_ids"] % 5},
        "pixel_values is missing": {"pixel_values": None},
        "image_grid_thw describes 0 patches": {"image_grid_thw": None},
        "pixel_values has shape [31, 96]": {"pixel_values": pixels[1:]},
        "pixel_values has shape [96, 32]": {"pixel_values": pixels.T},
        "pixel_values is not a floating-point tensor": {"pixel_values": pixels.byte()},
        "image_grid_thw must be an integer tensor": {"image_grid_thw": grids[None]},
        "the last two multiples of 2": {"image_grid_thw": torch.tensor([[1, 8, 3], [1, 2, 4]])},
        "one number of at least 0 for each of the 1 videos": {"second_per_grid_ts": [1.0, 2.0]},
        "second_per_grid_ts must hold": {"second_per_grid_ts": torch.tensor([torch.nan])},
        "mm_token_type_ids marks a token as 1": {"mm_token_type_ids": batch["mm_token_type_ids"].roll(1)},
        "mm_token_type_ids marks a token as 3": {**embeds, "mm_token_type_ids": 3 * batch["mm_token_type_ids"]},
        "mm_token_type_ids has shape [1, 4]": {"mm_token_type_ids": batch["mm_token_type_ids"][:, :4]},
        "does not show where the images go": {**embeds, "mm_token_type_ids": None},
        "position_ids has shape [2, 1,": {"position_ids": batch["position_ids"].expand(2, 1, -1)},
        "cannot honour the argument mm_encoder_outputs": {"mm_encoder_outputs": {}},
    }
    return {message: {**batch, **change} for message, change in changes.items()}


def errors_of(mesh, model, batches):
    seqshard.parallelize(model.to(mesh.device), mesh)
    return [raised_by(model, **to_device(batch, mesh.device)) for batch in batches]


def test_a_bad_batch_is_refused_with_its_cause(ranks):
    model = tiny("qwen2_5_vl")
    batches = bad_batches(model)
    for errors in ranks(sp=2).run(errors_of, model, list(batches.values())):
        for message, error in zip(batches, errors, strict=True):
            assert error.startswith("BatchError") and message in error, error


def test_a_video_cannot_go_on_in_another_document(ranks):
    batch = collate([sample("glm4v", Video(4, 1, 2))])[0]
    batch["input_ids"][0, 5], batch["position_ids"][0, 5] = batch["input_ids"][0, 0], 0
    for (error,) in ranks(sp=2).run(errors_of, tiny("glm4v"), [batch]):
        assert "continue video 0 of video_grid_thw from an earlier document" in error


def test_frame_rates_are_refused_by_a_family_that_would_ignore_them(ranks):
    batch = {**collate([sample("qwen2_vl", Video(2, 1, 1))])[0], "second_per_grid_ts": [2.0]}
    for (error,) in ranks(sp=2).run(errors_of, tiny("qwen2_vl"), [batch]):
        assert "cannot honour the argument second_per_grid_ts" in error


def error_with_own_picture(mesh, model):
    return errors_of(mesh, model, [collate([sample("qwen2_vl", Image(2, 2), "a", seed=mesh.sp_rank)])[0]])[0]


def test_ranks_of_one_group_that_differ_only_in_their_pictures_raise(ranks):
    assert all("different batches" in error for error in ranks(sp=2).run(error_with_own_picture, tiny("qwen2_vl")))
