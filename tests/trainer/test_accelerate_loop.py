"""In a plain accelerate loop, the schedule and the clipping are one process's."""

import copy
import gc
import weakref

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from torch.optim.lr_scheduler import ChainedScheduler, ExponentialLR
from torch.utils.data import DataLoader
from transformers import TrainingArguments, get_linear_schedule_with_warmup

import seqshard
from seqshard.trainer.sharding.select import deepspeed_allowed
from tests.support.launchers import OFFLOAD, ZERO1, ZERO2, ZERO3, launched, launcher
from tests.support.models import tiny
from tests.support.reference import assert_same_gradients, mean_loss
from tests.support.steps import raised_by
from tests.support.training import DOCUMENTS, LEARNING_RATE, SAMPLES, Collator

STEPS = 2


def accelerator_on(mesh, environment, accumulation=1, **deepspeed_config):
    gc.collect()  # an earlier test's loader
    if "ACCELERATE_USE_DEEPSPEED" not in environment:
        return Accelerator(cpu=mesh.device.type == "cpu", gradient_accumulation_steps=accumulation)
    args = TrainingArguments("unused", use_cpu=mesh.device.type == "cpu")  # it sets accelerate's state up for gloo
    with deepspeed_allowed(args):
        accelerator = Accelerator(gradient_accumulation_steps=accumulation)
    config = accelerator.deepspeed_plugin.deepspeed_config
    config["zero_optimization"] |= {"reduce_bucket_size": 10**4, "stage3_gather_16bit_weights_on_model_save": True}
    config |= {"gradient_accumulation_steps": accumulation, **deepspeed_config}
    return accelerator


def loop(mesh, environment, model, limit=None, accumulation=1, apart=False, late=False, **deepspeed_config):
    """As accelerate's own examples have it: the schedule is sized by the plain loader."""
    with launched(environment):
        accelerator = accelerator_on(mesh, environment, accumulation, **deepspeed_config)
        loader = DataLoader(SAMPLES[: STEPS * accumulation * mesh.dp_size], collate_fn=Collator("packed"))
        optimizer = torch.optim.SGD(seqshard.parallelize(model, mesh).parameters(), LEARNING_RATE)
        scheduler = get_linear_schedule_with_warmup(optimizer, 0, len(loader) // accumulation)
        loader = seqshard.replica_loader(loader, mesh)
        if apart:
            model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
            scheduler = accelerator.prepare_scheduler(scheduler)
        elif late:
            model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
            scheduler = get_linear_schedule_with_warmup(optimizer, 0, len(loader))
        else:
            model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
        rates, norms = [], []
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    rates += scheduler.get_last_lr()
                    norms += [float(accelerator.clip_grad_norm_(model.parameters(), limit))] if limit else []
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        return rates, norms, accelerator.get_state_dict(model)


def assert_steps_as_one_process(result, model, replicas, limit, accumulation=1):
    start, model = model.state_dict(), copy.deepcopy(model)
    batches = (DOCUMENTS[at : at + replicas] for at in range(0, len(DOCUMENTS), replicas))
    rates, norms = [LEARNING_RATE * (1 - step / STEPS) for step in range(STEPS)], []
    for rate in rates:
        for _ in range(accumulation):
            (mean_loss(model, next(batches)) / accumulation).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), limit or torch.inf).item())
        torch.optim.SGD(model.parameters(), rate).step()
        model.zero_grad()
    assert min(norms) > 1.5, "or a limit of 1 would not show"
    assert result[0] == pytest.approx(rates)
    assert result[1] == pytest.approx(norms[: len(result[1])], rel=5e-5)
    ends = (result[2], model.state_dict())
    assert_same_gradients(*({key: end[key].cpu() - start[key] for key in start} for end in ends))


@pytest.mark.parametrize(("dp", "accumulation", "apart"), [(1, 1, False), (2, 2, False), (2, 1, True)])
def test_a_prepared_scheduler_steps_once_for_each_replica(ranks, dp, accumulation, apart):
    result, *_ = ranks(2, dp).run(loop, launcher("ddp"), tiny(), accumulation=accumulation, apart=apart)
    assert_steps_as_one_process(result, tiny(), dp, None, accumulation)


@pytest.mark.parametrize(("limit", "accumulation"), [(0.1, 1), (1.4, 2), (None, 1)])
@pytest.mark.parametrize("name", [ZERO1, ZERO2, ZERO3])
def test_deepspeed_clips_at_the_limit_that_it_is_given_and_else_not(ranks, name, limit, accumulation):
    result, _ = ranks(sp=2).run(loop, launcher(name), tiny(), limit, accumulation)
    assert len(result[1]) == (STEPS if limit else 0)
    assert_steps_as_one_process(result, tiny(), 1, limit, accumulation)


@pytest.mark.parametrize("name", [ZERO2])
def test_a_limit_in_deepspeeds_config_still_holds(ranks, name):
    result, _ = ranks(sp=2).run(loop, launcher(name), tiny(), 100.0, gradient_clipping=0.3)
    assert_steps_as_one_process(result, tiny(), 1, 0.3)


@pytest.mark.parametrize("name", [ZERO2])
def test_offloading_keeps_the_loops_optimizer(ranks, name):
    result, _ = ranks(sp=2).run(loop, launcher(name, *OFFLOAD[name]), tiny())
    assert_steps_as_one_process(result, tiny(), 1, None)


def prepare_adafactor(mesh, environment):
    with launched(environment):
        accelerator, model = accelerator_on(mesh, environment), seqshard.parallelize(tiny(), mesh)
        return raised_by(accelerator.prepare, model, torch.optim.Adafactor(model.parameters()))


@pytest.mark.parametrize("name", [ZERO2])
def test_a_factored_optimizer_is_refused_under_zero(ranks, name):
    assert all("takes other steps on a shard" in error for error in ranks(sp=2).run(prepare_adafactor, launcher(name)))


@pytest.mark.parametrize("name", [ZERO2])
def test_a_scheduler_may_be_made_from_the_prepared_optimizer(ranks, name):
    result, _ = ranks(sp=2).run(loop, launcher(name), tiny(), late=True)
    assert_steps_as_one_process(result, tiny(), 1, None)


def engine_outlives_free_memory(mesh, environment):
    with launched(environment):
        accelerator, model = accelerator_on(mesh, environment, train_micro_batch_size_per_gpu=1), tiny()
        optimizer = torch.optim.SGD(seqshard.parallelize(model, mesh).parameters(), LEARNING_RATE)
        engine = weakref.ref(accelerator.prepare(model, optimizer)[0])
        del model, optimizer
        accelerator.free_memory()
        gc.collect()
        return engine() is not None


@pytest.mark.parametrize("name", [ZERO2])
def test_free_memory_lets_go_of_deepspeeds_engine(ranks, name):
    assert ranks(sp=2).run(engine_outlives_free_memory, launcher(name)) == [False, False]


def chained_rate(mesh, environment):
    with launched(environment):
        accelerator, model = accelerator_on(mesh, environment), seqshard.parallelize(tiny(), mesh)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        scheduler = ChainedScheduler([ExponentialLR(optimizer, 0.5)])
        _, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        optimizer.step()
        scheduler.step()
        return scheduler.get_last_lr()


def test_a_scheduler_need_not_count_its_steps(ranks):
    assert ranks(sp=2).run(chained_rate, launcher("ddp")) == [[0.5], [0.5]]


def misuse_deepspeed(mesh, environment):
    """With the optimizer and the schedule of DeepSpeed's config."""
    with launched(environment):
        accelerator = accelerator_on(
            mesh,
            environment,
            optimizer={"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}},
            scheduler={"type": "WarmupDecayLR", "params": {"warmup_num_steps": 2, "total_num_steps": "auto"}},
        )
        model = seqshard.parallelize(tiny(), mesh)
        loader = seqshard.replica_loader(DataLoader(SAMPLES, collate_fn=Collator("packed")), mesh)
        optimizer = DummyOptim(list(model.parameters()))
        model, *_ = accelerator.prepare(model, optimizer, loader, DummyScheduler(optimizer, total_num_steps=10))
        batch = next(iter(loader))
        accelerator.backward(model(**batch).loss)
        return (
            model.lr_scheduler.total_num_steps,
            raised_by(accelerator.clip_grad_norm_, model.parameters(), 1.0, norm_type=1),
            raised_by(accelerator.clip_grad_norm_, model.module.lm_head.parameters(), 1.0),
            raised_by(accelerator.backward, model(**batch).loss),
        )


@pytest.mark.parametrize("name", [ZERO2])
def test_deepspeeds_own_schedule_has_its_full_length_and_what_it_cannot_do_is_refused(ranks, name):
    for length, other_norm, some_weights, no_step in ranks(sp=2).run(misuse_deepspeed, launcher(name)):
        assert length == 10
        assert "clips only the 2-norm of all gradients" in other_norm
        assert some_weights == other_norm
        assert "no optimizer.step() between" in no_step


def schedule_by_the_replicas_loader(mesh, environment, parallelized):
    with launched(environment):
        accelerator = accelerator_on(mesh, environment)
        model = seqshard.parallelize(tiny(), mesh)
        model = model if parallelized else tiny()
        loader = seqshard.replica_loader(DataLoader(SAMPLES, collate_fn=Collator("packed")), mesh)
        optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
        scheduler = get_linear_schedule_with_warmup(optimizer, 0, len(loader))
        try:
            *_, prepared = accelerator.prepare(model, optimizer, scheduler)
        except ValueError as error:
            return str(error)
        optimizer.step()
        prepared.step()
        return scheduler.last_epoch


def test_a_schedule_that_may_count_either_loaders_batches_is_refused(ranks):
    assert ranks(sp=2).run(schedule_by_the_replicas_loader, launcher("ddp"), True) == [1, 1]
    for error in ranks(2, 2).run(schedule_by_the_replicas_loader, launcher("ddp"), True):
        assert "Leave it out of prepare" in error


def test_a_stock_models_scheduler_is_left_to_accelerate(ranks):
    assert ranks(sp=2).run(schedule_by_the_replicas_loader, launcher("ddp"), False) == [2, 2]
