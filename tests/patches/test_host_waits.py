"""Nothing in a layer makes the host wait for the device, forward or backward."""

import copy
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import seqshard
from tests.support.batches import collate, make_documents, to_device
from tests.support.devices import HOST, LOGICAL, logical_devices
from tests.support.models import tiny
from tests.support.steps import checkpointed

aten = torch.ops.aten
# Their result's value or shape must reach the host.
_READS = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2, aten.bincount)
MODELS = {
    "llama": {"num_attention_heads": 3, "num_key_value_heads": 1},
    "gemma2": {},
    "qwen3_5_text": {},
    # How the experts are run is the stock model's choice.
    "deepseek_v4": {"experts_implementation": "batched_mm"},
}


class ForbiddenReads(TorchDispatchMode):
    is_on = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket
        by_mask = name is aten.index and any(index is not None and index.dtype == torch.bool for index in args[1])
        if name in _READS or by_mask or (name is aten._to_copy and kwargs.get("device") == HOST):
            self.check(args[0])
        return func(*args, **kwargs)

    def check(self, tensor):
        if self.is_on and tensor.device != HOST:
            raise RuntimeError("called a synchronizing operation")


@contextmanager
def watched(device):
    """Gives a device, and the switch that makes waiting for it an error."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.callback(torch.cuda.set_sync_debug_mode, 0)
            yield device, lambda is_on: torch.cuda.set_sync_debug_mode(2 * is_on)
            return
        stack.enter_context(logical_devices())
        mode, tolist = stack.enter_context(ForbiddenReads()), torch.Tensor.tolist
        stack.enter_context(patch.object(torch.Tensor, "tolist", lambda self: mode.check(self) or tolist(self)))
        yield LOGICAL[0], lambda is_on: setattr(mode, "is_on", is_on)


def step_without_waits(mesh, model, batch):
    with watched(mesh.device) as (device, forbid):
        model = copy.deepcopy(model).to(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
        checkpointed(seqshard.parallelize(model, mesh, loss_backend="torch"), reentrant=False)
        batch, backwards = to_device(batch, device), []
        model(**batch).loss.backward()  # libraries set themselves up at their first call

        def enter(_, arguments):
            forbid(True)
            with pytest.raises(RuntimeError, match="synchronizing"):
                arguments[0].sum().item()
            arguments[0].register_hook(lambda _: backwards.append(forbid(False)))

        def leave(_, __, output):
            forbid(False)
            output.register_hook(lambda _: forbid(True))

        layers = model.get_decoder().layers
        with layers[0].register_forward_pre_hook(enter), layers[-1].register_forward_hook(leave):
            loss = model(**batch).loss
        loss.backward()
        assert backwards


@pytest.mark.matrix(1)
@pytest.mark.parametrize("sp", [1, 2])
@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.slow
def test_no_layer_waits_for_the_device(ranks, model_type, sp):
    model = tiny(model_type, **MODELS[model_type])
    ranks(sp=sp).run(step_without_waits, model, collate(make_documents([5, 19, 3]))[0])
