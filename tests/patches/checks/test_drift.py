"""Ranks whose replicated weights differ are stopped, and ranks that train one model are not."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import seqshard
from tests.support.batches import collate, make_documents, to_device
from tests.support.models import tiny, with_lora


def unwrapped(model, mesh):
    return model


def ddp(model, mesh):
    return DistributedDataParallel(model)


def ddp_passed_by(model, mesh):
    model.wrapper = [DistributedDataParallel(model)]
    return model


def fsdp(model, mesh, axes=("dp", "sp")):
    for module in (*model.get_decoder().layers, model):
        fully_shard(module, mesh=mesh.device_mesh[axes])
    return model


def fsdp_without_the_sp_ranks(model, mesh):
    return fsdp(model, mesh, "dp")


def train(mesh, model, wrap, steps=4, from_logits=False, rate=1e-5):
    """Gives the step at which it was stopped and why, if it was."""
    model = wrap(seqshard.parallelize(model.to(mesh.device), mesh), mesh)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], rate)
    batch = to_device(collate(make_documents([13, 9], seed=mesh.dp_rank))[0], mesh.device)
    labels = {} if from_logits else {"labels": batch["labels"]}
    del batch["labels"]
    for step in range(steps):
        try:
            output = model(**batch, **labels)
        except seqshard.UnsupportedModelError as error:
            return step, str(error)
        (output.logits.square().mean() if from_logits else output.loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    return None


def assert_stopped(results, by_step=1):
    assert len({step for step, _ in results}) == 1
    for step, error in results:
        assert 1 <= step <= by_step
        assert "hold different values of" in error
        assert "wrap it in DistributedDataParallel" in error


@pytest.mark.parametrize(("sp", "dp", "from_logits"), [(2, 1, False), (2, 1, True), (1, 2, False), (2, 2, False)])
def test_a_loop_that_forgets_ddp_is_stopped_after_one_step(ranks, sp, dp, from_logits):
    assert_stopped(ranks(sp, dp).run(train, tiny(), unwrapped, from_logits=from_logits))


def test_so_is_one_that_calls_the_model_inside_ddp(ranks):
    assert_stopped(ranks(sp=2).run(train, tiny(), ddp_passed_by))


def test_so_is_one_whose_adapter_is_sharded_over_the_replicas_alone(ranks):
    model = with_lora(tiny(), target_modules=["q_proj", "up_proj"])
    assert_stopped(ranks(2, 2).run(train, model, fsdp_without_the_sp_ranks))


def thaw_one_weight_after_ddp(model, mesh):
    weight = model.model.layers[1].mlp.up_proj.weight.requires_grad_(False)
    wrapped = DistributedDataParallel(model)
    weight.requires_grad_(True)
    return wrapped


def test_a_single_weight_that_is_not_averaged_is_found_in_time(ranks):
    results = ranks(sp=2).run(train, tiny(), thaw_one_weight_after_ddp, steps=30, rate=1e-3)
    assert_stopped(results, by_step=30)
    assert "model.layers.1.mlp.up_proj.weight" in results[0][1]


@pytest.mark.parametrize("wrap", [ddp, fsdp])
@pytest.mark.slow
def test_ranks_that_average_their_gradients_go_on(ranks, wrap):
    assert ranks(2, 2).run(train, tiny(), wrap, rate=1e-2) == [None] * 4


@torch.no_grad()
def round_differently(model, mesh):
    wrapped = DistributedDataParallel(model)
    for weight in model.parameters() if dist.get_rank() else ():
        weight.copy_(weight.nextafter(weight + 1))
    return wrapped


def test_a_difference_in_the_last_bit_is_no_drift(ranks):
    assert ranks(sp=2).run(train, tiny(), round_differently) == [None] * 2


def evaluate_before_wrapping(mesh):
    from peft import LoraConfig, get_peft_model

    model = tiny()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(dist.get_rank())
        model = seqshard.parallelize(get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")).to(mesh.device), mesh)
    with torch.no_grad():
        return model(**to_device(collate(make_documents([13]))[0], mesh.device)).loss.item()


def test_a_new_adapter_may_differ_by_rank_in_an_evaluation_before_ddp(ranks):
    first, second = ranks(sp=2).run(evaluate_before_wrapping)
    assert first == second
