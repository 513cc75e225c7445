"""From the first layer's forward to the end of its backward, nothing makes the host wait for the device."""

import copy

import pytest
import torch

import seqshard
from tests.support.batches import collate, make_documents, to_device
from tests.support.cases import exhaustive_except
from tests.support.models import tiny
from tests.support.steps import checkpointed

MODELS = {
    "llama": {"num_attention_heads": 3, "num_key_value_heads": 1},
    "gemma2": {},
    "qwen3_5_text": {},
    # How the experts are run is the stock model's choice.
    "deepseek_v4": {"experts_implementation": "batched_mm"},
}


def step_without_waits(mesh, model, batch):
    model = copy.deepcopy(model).to(mesh.device, torch.bfloat16)
    checkpointed(seqshard.parallelize(model, mesh, loss_backend="torch"), reentrant=False)
    batch, backwards = to_device(batch, mesh.device), []
    model(**batch).loss.backward()  # libraries set themselves up at their first call

    @seqshard.token_wise
    def enter(_, arguments):
        torch.cuda.set_sync_debug_mode("error")
        with pytest.raises(RuntimeError, match="synchronizing"):
            arguments[0].sum().item()
        arguments[0].register_hook(lambda _: backwards.append(torch.cuda.set_sync_debug_mode("default")))

    try:
        with model.get_decoder().layers[0].register_forward_pre_hook(enter):
            loss = model(**batch).loss
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert backwards


@pytest.mark.exhaustive
@pytest.mark.parametrize("sp", [1, 2])
@pytest.mark.parametrize("model_type", exhaustive_except(MODELS, *MODELS.keys() - {"deepseek_v4"}))
@pytest.mark.slow
def test_neither_a_layer_nor_the_head_waits_for_the_device(ranks, cuda_ranks, model_type, sp):
    """On a GPU if there is one, and else on the simulated device."""
    model, pool = tiny(model_type, **MODELS[model_type]), ranks if torch.cuda.is_available() else cuda_ranks
    pool(sp=sp).run(step_without_waits, model, collate(make_documents([5, 19, 3]))[0])
