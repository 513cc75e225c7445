"""What real ranks hold and send while they train a recipe."""

from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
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
    def __init__(self):
        super().__init__()
        self.sent, self.is_updating = Counter(), False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # a DTensor comes back as its shard
        name = function.overloadpacket.__name__ if function.namespace == "c10d" else None
        if name == "alltoall_base_" and args[4]:  # the dispatch's counts have no sizes
            rows, sizes, own = args[1], args[4], _group(args).rank()
            axis = "dp" if self.is_updating else "sp"
            self.sent[axis] += (sum(sizes) - sizes[own]) * rows.nbytes // max(len(rows), 1)
        elif name == "send":
            self.sent["pp"] += _size(args[0])
        elif name in _RINGS:
            (place, rounds), ranks = _RINGS[name], _group(args).size()
            self.sent["dp"] += _size(args[place]) * rounds * (ranks - 1) / ranks
        return function(*args, **(kwargs or {}))


def _group(args):
    return dist.ProcessGroup.unbox(next(one for one in args if isinstance(one, torch.ScriptObject)))


def weights_size(model):
    """With the scales of quantised ones, which in 4 bits may have scales of their own."""
    states = [state for module in model.modules() if (state := getattr(module, "quant_state", None))]
    rows = [module.row_scales for module in model.modules() if hasattr(module, "row_scales")]
    scales = [level.absmax for state in states for level in (state, state.state2) if level]
    return _size([rows, scales, [getattr(one, "ds_tensor", one) for one in model.parameters()]])


def _size(tensors):
    return sum(getattr(one, "_local_tensor", one).nbytes for one in tree_leaves(tensors) if torch.is_tensor(one))


class _LastStep(TrainerCallback):
    def __init__(self, offloads, traffic):
        self.counter, self.held, self.offloads, self.traffic = SentBytes(), {}, offloads, traffic

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == state.max_steps - 1:
            self.dispatched = self.traffic.expert_bytes
            self.counter.__enter__()

    def on_pre_optimizer_step(self, args, state, control, **_):
        self.counter.is_updating = state.global_step == state.max_steps - 1

    def on_optimizer_step(self, args, state, control, model, optimizer, **_):
        weights, optimizer = list(model.parameters()), optimizer.optimizer
        self.held["weights"] = weights_size(model)
        self.held["gradients"] = _size([one.grad for one in weights])
        masters = [copy for one, copy in getattr(optimizer, "masters", {}).items() if self._is_copy(one, copy)]
        if (inner := getattr(optimizer, "optimizer", optimizer)) is not optimizer:
            # ZeRO-3 hands its optimizer one part at a time.
            masters = getattr(optimizer, "fp32_partitioned_groups_flat", [one["params"] for one in inner.param_groups])
        # bitsandbytes' tables of values are shared by all weights.
        states = [value for state in inner.state.values() for name, value in state.items() if "qmap" not in name]
        self.held["optimizer"] = _size([masters, states])

    def _is_copy(self, weight, master):
        """An offloaded one would be, if the weight were on a GPU."""
        return self.offloads or master.data_ptr() != weight.data_ptr()

    def on_step_end(self, args, state, control, **_):
        if state.global_step == state.max_steps:
            self.counter.__exit__(None, None, None)
            self.counter.sent["sp"] -= self.traffic.expert_bytes - self.dispatched  # those follow the routers


def held_and_sent(mesh, recipe):
    """In the last step, in bytes."""
    with launched({}):
        job = FineTuning(recipe, mesh)
        scale_down(job.trainer)
        job.trainer.add_callback(step := _LastStep(recipe.train.offload_optimizer, mesh.traffic))
        job.run()
        dist.barrier()
    return step.held, dict(step.counter.sent)
