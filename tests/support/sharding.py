"""Steps under DDP, FSDP2 and ZeRO.

Each takes a list of steps, each with a batch for every replica, and gives the steps' losses and whole gradients.
Give several: the first forward also checks the head, and ZeRO-3 prefetches by a trace of earlier steps.
"""

from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import seqshard
from seqshard.patches.families.base import VisionFamily, registered_family
from seqshard.patches.structure import head_of, layers_of, layers_with_tied_weights
from tests.support.batches import to_device


def _run(mesh, model, wrapped, steps, gradient_of, backward=torch.Tensor.backward, finish=None):
    results = []
    for batches in steps:
        loss = wrapped(**to_device(batches[mesh.dp_rank], mesh.device)).loss
        backward(loss)
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        results.append((loss.item(), {name: gradient_of(weight).cpu().clone() for name, weight in trained.items()}))
        (finish or model.zero_grad)()
    return results


def ddp_steps(mesh, model, steps, **options):
    wrapped = DistributedDataParallel(seqshard.parallelize(model.to(mesh.device), mesh, **options))
    return _run(mesh, model, wrapped, steps, lambda weight: weight.grad)


def fsdp_steps(mesh, model, steps, **options):
    seqshard.parallelize(model.to(mesh.device), mesh, **options)
    everyone = init_device_mesh(mesh.device.type, (mesh.world_size,))
    family = registered_family(model)
    tied = layers_with_tied_weights(decoder := family.decoder(model))
    units = [layer for layer in decoder.layers if tied.isdisjoint(layer.modules())]
    units += [] if model.config.tie_word_embeddings else [head_of(model)]
    if isinstance(family, VisionFamily):
        for part in family.encoder_modules(model):
            units += [*layers_of(part), part]
        units += (
            [] if (backbone := family.backbone(model)) is decoder or model.config.tie_word_embeddings else [backbone]
        )
    for module in (*units, model):
        fully_shard(module, mesh=everyone, mp_policy=MixedPrecisionPolicy(param_dtype=torch.float32))
    assert all(isinstance(weight, DTensor) for weight in model.parameters())
    return _run(mesh, model, model, steps, lambda weight: weight.grad.full_tensor())


def zero_steps(mesh, model, steps, stage, **options):
    import deepspeed
    from deepspeed.utils import safe_get_full_grad

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # for inference, and takes 35 s to compile
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0)
    seqshard.parallelize(model, mesh, **options)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    assert (head_of(model).weight.numel() == 0) == (stage == 3)
    results = _run(mesh, model, engine, steps, safe_get_full_grad, engine.backward, engine.step)
    engine.destroy()
    return results


_DEEPSPEED = [pytest.mark.extras, pytest.mark.slow]
SHARDINGS = {
    "ddp": pytest.param(ddp_steps, id="ddp"),
    "fsdp2": pytest.param(fsdp_steps, id="fsdp2"),
    "zero2": pytest.param(partial(zero_steps, stage=2), id="zero2", marks=_DEEPSPEED),
    "zero3": pytest.param(partial(zero_steps, stage=3), id="zero3", marks=_DEEPSPEED),
}
