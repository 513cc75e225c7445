"""What real ranks hold and send while they train a recipe."""

from collections import Counter

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import TrainerCallback

from seqshard.recipe.run import FineTuning
from tests.support.launchers import launched, scale_down

# The argument that is unsharded, and how often a ring passes it round.
_RINGS = {
    "allreduce_": (0, 2),
    "broadcast_": (0, 1),
    "_allgather_base_": (0, 1),
    "allgather_": (0, 1),
    "_reduce_scatter_base_": (1, 1),
}


class SentBytes(TorchDispatchMode):
    def __init__(self, mesh):
        super().__init__()
        self.mesh, self.sent = mesh, Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented  # a DTensor comes back as its shard
        name = function.overloadpacket.__name__ if function.namespace == "c10d" else None
        if name == "alltoall_base_":
            rows, sizes = args[1], args[4]
            self.sent["sp"] += (sum(sizes) - sizes[self.mesh.sp_rank]) * rows.nbytes // max(len(rows), 1)
        elif name == "send":
            self.sent["pp"] += _size(args[0])
        elif name in _RINGS:
            (place, rounds), ranks = _RINGS[name], self.mesh.stage_size
            self.sent["dp"] += _size(args[place]) * rounds * (ranks - 1) / ranks
        return function(*args, **(kwargs or {}))


def _size(tensors):
    return sum(getattr(one, "_local_tensor", one).nbytes for one in tree_leaves(tensors) if torch.is_tensor(one))


class _LastStep(TrainerCallback):
    def __init__(self, mesh):
        self.counter, self.held = SentBytes(mesh), {}

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == state.max_steps - 1:
            self.counter.__enter__()

    def on_optimizer_step(self, args, state, control, model, optimizer, **_):
        weights, optimizer = list(model.parameters()), optimizer.optimizer
        self.held["weights"] = _size([getattr(one, "ds_tensor", one) for one in weights])
        self.held["gradients"] = _size([one.grad for one in weights])
        inner = getattr(optimizer, "inner", None) or getattr(optimizer, "optimizer", optimizer)
        masters = [] if inner is optimizer else [group["params"] for group in inner.param_groups]
        # ZeRO-3 hands its optimizer one part at a time.
        masters = getattr(optimizer, "fp32_partitioned_groups_flat", masters)
        self.held["optimizer"] = _size([masters, list(inner.state.values())])

    def on_step_end(self, args, state, control, **_):
        if state.global_step == state.max_steps:
            self.counter.__exit__(None, None, None)


def held_and_sent(mesh, recipe, launcher):
    """In the last step, in bytes."""
    with launched(launcher):
        job = FineTuning(recipe, mesh)
        scale_down(job.trainer)
        job.trainer.add_callback(step := _LastStep(mesh))
        job.run()
        dist.barrier()
    return step.held, dict(step.counter.sent)
