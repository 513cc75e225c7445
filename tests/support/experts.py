"""Runs whose routed experts are split over ranks."""

import torch
from torch.distributed.tensor import DTensor

import seqshard
from tests.support.launchers import launched
from tests.support.models import tiny
from tests.support.stages import saved_state, staged_trainer, steps_in_one_process
from tests.support.training import DOCUMENTS, LEARNING_RATE, MAX_NORM, assert_same_run

EXPERTS = 8
ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
_COUNT_KEYS = {"gpt_oss": "num_local_experts", "mixtral": "num_local_experts", "deepseek_v3": "n_routed_experts"}


def tiny_moe(model_type="qwen3_moe", **overrides):
    """With eight experts, of which a token takes three, so that it often has two on one rank."""
    settings = {_COUNT_KEYS.get(model_type, "num_experts"): EXPERTS, "num_experts_per_tok": 3}
    return tiny(model_type, **(settings | ({"n_group": 4} if model_type == "deepseek_v3" else {}) | overrides))


def is_of_experts(name, weight=None):
    """A vector within them is a norm's, which they share."""
    return ".experts." in name and "lora_" not in name and (weight is None or weight.ndim > 1)


def train_split(mesh, environment, model, folder, options=None, **arguments):
    """Gives the steps' logs, and what this rank holds, with FSDP2's shards put together."""
    with launched(environment):
        if options is not None:
            seqshard.parallelize(model, mesh, **options)
        trainer = staged_trainer(mesh, model, folder, **arguments)
        trainer.train()
        trainer.save_model()
        held = model.state_dict()
        for name, weight in held.items():
            if isinstance(weight, DTensor):
                assert weight.device_mesh.size() == mesh.world_size // (
                    mesh.ep_size if is_of_experts(name, weight) else 1
                )
                held[name] = weight.to(mesh.device).full_tensor()
    return [entry for entry in trainer.state.log_history if "loss" in entry], {k: v.cpu() for k, v in held.items()}


def assert_split_run(ranks, environment, model, folder, documents=DOCUMENTS, rate=LEARNING_RATE, **arguments):
    """The logs and the saved model are one process's, and each rank holds just its own experts of that."""
    results = ranks.run(train_split, environment, model, folder, documents=documents, learning_rate=rate, **arguments)
    saved = saved_state(folder, model, type(model))
    expected = steps_in_one_process(model, 2 * ranks.dp, documents=documents, rate=rate)
    assert any(norm > MAX_NORM for _, norm in expected[0]), "so that clipping counts"
    assert_same_run([(history, saved) for history, _ in results], model, expected)
    for rank, (_, held) in enumerate(results):
        assert any(map(is_of_experts, held))
        for name, weight in held.items():
            own = saved[name].chunk(ranks.ep)[rank % ranks.ep] if is_of_experts(name, weight) else saved[name]
            assert torch.equal(weight, own.to(weight.dtype)), name
    return results
