"""Sharded weights are gathered once for a rollout where they fit, and are sharded as before afterwards."""

from collections import Counter
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from seqshard.parallel.mesh import weight_mesh
from seqshard.patches.experts import routed_experts
from seqshard.patches.state import reshard
from seqshard.rollout import placement
from seqshard.rollout.gathering import gathered_bytes
from tests.rollout.common import assert_stock_log_probs, parallel, roll_out
from tests.rollout.test_wrappers import _wrapped
from tests.support.batches import collate, make_documents, to_device
from tests.support.experts import tiny_moe
from tests.support.models import tiny, with_lora
from tests.support.reference import reference_step
from tests.support.steps import assert_same_step, raised_by


class Collectives(TorchDispatchMode):
    """`copies` is how often the weights have been gathered, to the nearest whole number."""

    def __init__(self, weights=1):
        super().__init__()
        self.calls, self._weights, self._gathered = Counter(), weights, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:  # it comes back as its shard
            return NotImplemented
        if op.namespace == "c10d":
            self.calls[name := op.__name__.split(".")[0].strip("_")] += 1
            if name.startswith("allgather"):
                outputs = torch.utils._pytree.tree_leaves(args[0])
                self._gathered += sum(one.numel() for one in outputs if one.is_floating_point())
        return op(*args, **(kwargs or {}))

    @property
    def copies(self):
        return round(self._gathered / self._weights)


def with_free_memory(size):
    return mock.patch.object(placement, "free_memory", lambda device: size / placement.USABLE)


def shard(mesh, model, how):
    shape = (2, mesh.world_size // 2) if how == "hsdp" else (mesh.world_size,)
    options = {"mesh": init_device_mesh(mesh.device.type, shape, mesh_dim_names=("copy", "shard")[-len(shape) :])}
    if how == "offloaded":
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=False)
    for number, layer in enumerate(model.get_decoder().layers):
        fully_shard(layer, reshard_after_forward=2 if how == "partly" else number > 0, **options)
    fully_shard(model.get_output_embeddings(), reshard_after_forward=False, **options)
    return fully_shard(model, **options)


def step(mesh, model, documents):
    """With the collectives that it took, which follow from each unit's settings."""
    with Collectives() as collectives:
        loss = model(**to_device(collate(documents[mesh.dp_rank :: mesh.dp_size])[0], mesh.device)).loss
        loss.backward()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    gradients = {name: weight.grad.to(mesh.device).full_tensor().cpu() for name, weight in trained.items()}
    model.zero_grad()
    return (loss.item(), gradients), collectives.calls


def _between_steps(mesh, model, how, documents):
    weights = sum(weight.numel() for weight in model.parameters())
    model = shard(mesh, parallel(mesh, model), how)
    before = [step(mesh, model, documents)[1] for _ in range(2)][-1]
    rollouts = []
    for new_tokens in (2, 2 + 4 * mesh.dp_rank):
        with Collectives(weights) as collectives:
            samples = roll_out(model, documents[mesh.dp_rank :], max_new_tokens=new_tokens)[0]
        assert all(isinstance(weight, DTensor) for weight in model.parameters())
        rollouts.append((collectives.copies, collectives.calls["allreduce"]))
    after, calls = step(mesh, model, documents)
    assert calls == before
    return samples, rollouts, after


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "sp"),
    [
        ("lora", 1),
        pytest.param("offloaded", 1, marks=pytest.mark.exhaustive),
        ("hsdp", 2),
        pytest.param("partly", 2, marks=pytest.mark.exhaustive),
    ],
)
def test_fsdp2_gathers_once_and_replicas_do_not_wait_for_each_token(ranks, how, sp):
    model, documents = with_lora(tiny()) if how == "lora" else tiny(), make_documents([9, 5])
    results = ranks(sp=sp, dp=2).run(_between_steps, model, how, documents)
    for rank, (samples, (short, long), after) in enumerate(results):
        assert short == long and short[0] == 1
        assert_stock_log_probs(model, documents[rank // sp :], samples)
        assert_same_step(after, reference_step(model, documents))


def _with_little_room(mesh, model, documents, wrapper):
    weights, copies = sum(weight.numel() for weight in model.parameters()), {}
    with _wrapped(mesh, parallel(mesh, model), wrapper) as (outer, backward):
        size = gathered_bytes(model)
        assert 4 * weights < size < 8 * weights
        cases = {
            "room": (2 * size + 10**6, None),
            "no room for weights": (size - 1, None),
            "no room for the cache": (size + 1000, None),
            "forced": (0, True),
            "forbidden": (10**12, False),
        }
        for name, (free, wish) in cases.items():
            # Only one rank is short of memory.
            with with_free_memory(free) if mesh.dp_rank else nullcontext(), Collectives(weights) as collectives:
                samples = roll_out(model, documents, max_new_tokens=3, gather_weights=wish)[0]
            copies[name] = collectives.copies, samples
            assert gathered_bytes(model) == size
        loss = outer(**to_device(collate(documents)[0], mesh.device)).loss
        return copies, (loss.item(), backward(loss))


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["fsdp2", pytest.param("zero3", marks=pytest.mark.extras)])
def test_weights_stay_sharded_on_all_ranks_if_one_has_no_room(ranks, wrapper):
    model, documents = tiny(), make_documents([7])
    for copies, after in ranks(dp=2).run(_with_little_room, model, documents, wrapper):
        counts = {name: count for name, (count, _) in copies.items()}
        assert counts.pop("room") == counts.pop("forced") == 1
        assert min(counts.values()) >= 3
        for _, samples in copies.values():
            assert_stock_log_probs(model, documents, samples)
        assert_same_step(after, reference_step(model, documents))


def _one_replica_fails(mesh, model, documents, where):
    model, calls = shard(mesh, parallel(mesh, model), "plain"), []
    before = [step(mesh, model, documents)[1] for _ in range(2)][-1]

    def fail(*call):
        calls.append(None)
        if mesh.dp_rank and len(calls) > 3:
            raise torch.OutOfMemoryError("out of memory")

    with model.get_submodule(where).register_forward_pre_hook(fail):
        error = raised_by(roll_out, model, documents)
    assert all(isinstance(weight, DTensor) for weight in model.parameters())
    after, calls = step(mesh, model, documents)
    assert calls == before
    return error, after


@pytest.mark.parametrize("where", ["lm_head", "model.layers.0.mlp"])
def test_an_error_of_one_replica_reaches_all_and_training_goes_on(ranks, where):
    model, documents = tiny(), make_documents([9, 5])
    for error, after in ranks(dp=2).run(_one_replica_fails, model, documents, where):
        assert "out of memory" in error
        assert_same_step(after, reference_step(model, documents))


def _still_in_step(mesh, model, documents):
    weights = sum(weight.numel() for weight in model.parameters())
    model = parallel(mesh, model)
    for experts in routed_experts(model):
        fully_shard(experts, mesh=weight_mesh(dist.group.WORLD, mesh.device.type, mesh.world_size, mesh.ep_size))
    model = shard(mesh, model, "plain")
    if mesh.ep_size == 1:  # as on a reference model
        model.register_forward_hook(reshard)
    with Collectives(weights) as collectives:
        samples = roll_out(model, documents[mesh.dp_rank :], max_new_tokens=2 + 3 * mesh.dp_rank)[0]
    return samples, collectives.copies


@pytest.mark.slow
@pytest.mark.parametrize(("sp", "ep"), [(2, 2), pytest.param(1, 1, marks=pytest.mark.exhaustive)])
def test_replicas_keep_step_with_split_experts_or_a_hook_that_reshards(ranks, sp, ep):
    model, documents = tiny_moe(), make_documents([9, 5])
    for rank, (samples, copies) in enumerate(ranks(sp=sp, dp=2, ep=ep).run(_still_in_step, model, documents)):
        assert copies == 1 or ep == 1
        assert_stock_log_probs(model, documents[rank // sp :], samples)


def _bad_wishes(mesh, model, documents):
    model = shard(mesh, parallel(mesh, model), "plain")
    return [raised_by(roll_out, model, documents, gather_weights=wish) for wish in (bool(mesh.dp_rank), "yes")]


def test_gather_weights_is_checked_on_all_ranks(ranks):
    for differs, is_text in ranks(dp=2).run(_bad_wishes, tiny(), make_documents([7])):
        assert "differ in gather_weights" in differs
        assert "gather_weights must be True, False, or None" in is_text


def _in_half(mesh, model):
    everyone = init_device_mesh(mesh.device.type, (mesh.world_size,))
    return gathered_bytes(fully_shard(model, mesh=everyone, mp_policy=MixedPrecisionPolicy(torch.bfloat16)))


def test_weights_are_counted_in_the_dtype_in_which_they_are_gathered(ranks):
    model = tiny()
    # One unit, and the buffer in which it arrives.
    assert ranks().run(_in_half, model) == [2 * 2 * sum(weight.numel() for weight in model.parameters())]
