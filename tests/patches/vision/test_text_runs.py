"""A model that takes media also trains on text alone, whatever a script has done about its encoder."""

import copy
from unittest import mock

import pytest
import torch

import seqshard
from seqshard.errors import BatchError
from tests.support.batches import Document, collate, make_documents, to_device
from tests.support.multimodal import multimodal_model
from tests.support.reference import reference_step
from tests.support.training import train

TEXT = make_documents([9, 5])


def loss_of(model, documents, **more):
    mesh = seqshard.init_mesh()
    return seqshard.parallelize(model.to(mesh.device), mesh)(
        **to_device(collate(documents)[0] | more, mesh.device)
    ).loss


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4"])
@pytest.mark.parametrize("remove", [delattr, lambda owner, name: setattr(owner, name, None)])
def test_without_its_encoder_it_trains_on_text_only(model_type, remove):
    expected = reference_step(model := multimodal_model(model_type), TEXT)
    remove(model.model, "vision_tower")
    assert loss_of(model, TEXT).item() == pytest.approx(float(expected[0]), rel=1e-5)
    with pytest.raises(BatchError, match="trains on text only"):
        loss_of(model, TEXT, pixel_values=torch.zeros(1, 3, 8, 8))


@pytest.mark.parametrize("model_type", ["llava", "glm46v", "gemma4"])
def test_a_placeholder_without_pixels_is_text_as_in_the_stock_model(model_type):
    model = multimodal_model(model_type)
    ids = TEXT[0].ids.index_fill(0, torch.tensor([3]), model.config.image_token_id)
    documents = [Document(ids, TEXT[0].labels)]
    expected = reference_step(model, documents)
    assert loss_of(model, documents).item() == pytest.approx(float(expected[0]), rel=1e-5)


def resumed_and_uninterrupted(mesh, model, folder):
    with mock.patch("seqshard.patches.parallelize.freeze_unreached", return_value=set()):
        _, first = train(mesh, copy.deepcopy(model), folder / "first", max_steps=2, save_strategy="steps", save_steps=1)
    _, resumed = train(mesh, model, folder / "second", resume=str(folder / "first/checkpoint-1"), max_steps=2)
    return first, resumed


@pytest.mark.slow
def test_a_run_that_left_unreached_weights_trainable_resumes(ranks, tmp_path):
    ((first, resumed),) = ranks(sp=1).run(resumed_and_uninterrupted, multimodal_model("llava"), tmp_path)
    torch.testing.assert_close(resumed, first, rtol=0, atol=0)
