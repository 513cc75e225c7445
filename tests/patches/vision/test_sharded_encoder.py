"""The encoder's work is split, and every rank calls it alike whatever its data."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

import seqshard
from tests.support.batches import collate, to_device
from tests.support.models import tiny
from tests.support.reference import assert_same_gradients, mean_loss, reference_step
from tests.support.samples import Image, Video, mixed_samples, sample
from tests.support.sharding import SHARDINGS
from tests.support.steps import assert_matches_reference, assert_same_step, checkpointed
from tests.support.vision import VISION_TYPES


def work_of_a_rank(mesh, model, document):
    seen = {"encoder": [], "embedding": []}
    model.model.visual.register_forward_pre_hook(lambda _, args: seen["encoder"].append(len(args[0]) // 4))
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen["embedding"].append(args[0].numel()))
    seqshard.parallelize(model.to(mesh.device), mesh)(**to_device(collate([document])[0], mesh.device))
    return seen


@pytest.mark.parametrize(
    ("parts", "features"),
    [
        ([Image(2, 2)] * 8, [16, 16]),
        ([Video(12, 2, 3)], [18, 18]),
        # By count, the first rank would get two of the small images as well.
        ([Image(1, 2), Image(1, 2), Image(3, 3), Image(1, 2), Image(1, 2)], [9, 8]),
        # The second rank runs a filler.
        ([Image(3, 3)], [9, 1]),
    ],
)
def test_frames_are_distributed_by_cost_and_each_rank_embeds_only_its_shard(ranks, parts, features):
    document = sample("qwen2_vl", *parts)
    seen = ranks(sp=2).run(work_of_a_rank, tiny("qwen2_vl"), document)
    assert [rank["encoder"] for rank in seen] == [[count] for count in features]
    assert [rank["embedding"] for rank in seen] == [[(len(document) + 1) // 2], [len(document) // 2]]


def run_steps(mesh, steps_under, model, batches, checkpointing):
    return steps_under(mesh, checkpointed(model, reentrant=False) if checkpointing else model, batches)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["plain", "checkpointed", "frozen encoder"])
@pytest.mark.parametrize("steps_under", SHARDINGS.values())
@pytest.mark.parametrize("model_type", VISION_TYPES)
@pytest.mark.exhaustive
def test_replicas_with_and_without_images_keep_step(ranks, model_type, steps_under, setting):
    model, (images, text, both, videos) = tiny(model_type), mixed_samples(model_type)
    model.model.visual.requires_grad_(setting != "frozen encoder")
    steps = [([both], [text]), ([], [videos]), ([text], [images]), ([text], [])][: 4 if setting == "plain" else 2]
    expected = [reference_step(model, first + second) for first, second in steps]
    batches = [[collate(documents)[0] for documents in step] for step in steps]
    for actual, wanted in zip(
        ranks(2, 2).run(run_steps, steps_under, model, batches, setting != "plain")[0], expected, strict=True
    ):
        assert_same_step(actual, wanted)


def forbid_a_graph_in_the_encoder(model):
    def check(module, args, output):
        assert not output.requires_grad

    model.model.visual.merger.register_forward_hook(check)
    return checkpointed(model, reentrant=True)


def test_a_frozen_encoder_has_no_backward_even_under_checkpointing(ranks):
    model = tiny("qwen2_vl")
    model.model.visual.requires_grad_(False)
    assert_matches_reference(ranks(sp=2), model, mixed_samples("qwen2_vl"), prepare=forbid_a_graph_in_the_encoder)


def fsdp1_step(mesh, model, documents):
    """FSDP's first version hides the parameters of the modules that it has flattened."""
    wrapped = FullyShardedDataParallel(seqshard.parallelize(model, mesh), device_id=mesh.device)
    wrapped(**to_device(collate(documents)[0], mesh.device)).loss.backward()
    (flat,) = wrapped.parameters()
    return flat.grad.cpu()


@pytest.mark.slow
def test_an_encoder_whose_parameters_are_hidden_is_not_taken_for_frozen(ranks):
    model, documents = tiny("qwen2_vl"), mixed_samples("qwen2_vl")[:1]
    expected = reference_step(model, documents)[1]
    sizes = [gradient.numel() for gradient in expected.values()]
    parts = torch.cat(ranks(sp=2).run(fsdp1_step, model, documents))[: sum(sizes)].split(sizes)
    assert_same_gradients(
        {name: part.view_as(expected[name]) for name, part in zip(expected, parts, strict=True)}, expected
    )


def pixel_gradient(mesh, model, document):
    batch = to_device(collate([document])[0], mesh.device)
    pixels = batch["pixel_values"].requires_grad_()
    seqshard.parallelize(model.to(mesh.device), mesh)(**batch).loss.backward()
    gradient = torch.zeros_like(pixels) if pixels.grad is None else pixels.grad
    dist.all_reduce(gradient)
    return {"pixels": gradient.cpu() / mesh.world_size}


@pytest.mark.slow
def test_the_pixels_get_their_gradient_through_a_frozen_encoder(ranks):
    model, document = tiny("qwen2_vl"), sample("qwen2_vl", Image(2, 3), Image(1, 2), "abc")
    model.model.visual.requires_grad_(False)
    actual = ranks(sp=3).run(pixel_gradient, model, document)[0]
    pixels = document.media["pixel_values"].requires_grad_()
    mean_loss(model, [document]).backward()
    assert_same_gradients(actual, {"pixels": pixels.grad})


class Centring(torch.nn.Module):
    def forward(self, features):
        return features - features.mean(0)


def test_an_encoder_with_a_module_that_may_mix_frames_is_refused():
    model = tiny("qwen2_vl")
    model.model.visual.merger.mlp.append(Centring())
    with pytest.raises(seqshard.UnsupportedModelError, match=r"model\.visual\.merger\.mlp\.3 \(Centring\) may mix"):
        seqshard.parallelize(model, seqshard.init_mesh())
