"""Run a parallelized model for a rollout, through whatever wraps it, and in step with the ranks that share it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from threading import RLock
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from seqshard.errors import UnsupportedModelError
from seqshard.parallel.documents import Documents
from seqshard.parallel.layout import Layout
from seqshard.parallel.roll_call import RollCall
from seqshard.patches.apply import transformers_model
from seqshard.patches.batch import Shard
from seqshard.patches.delta_net import delta_net_forward
from seqshard.patches.inspection import check_modules, check_still_patched
from seqshard.patches.memory import MEMORY_ARGUMENT, WORK_ARGUMENT, Memory
from seqshard.patches.positions import kept_frequencies
from seqshard.patches.sharded_call import run_on_shard
from seqshard.patches.state import is_patched, patch_of
from seqshard.patches.stock_head import stock_head_output
from seqshard.patches.tower import TowerShare
from seqshard.patches.vision import VisionFamily

# A rollout changes the modules' modes for a while, and its collectives must not mix with another's.
_TURN = RLock()


class Runner:
    def __init__(self, model: nn.Module) -> None:
        self.model: Any = transformers_model(model)
        if not is_patched(self.model):
            raise ValueError(
                "This model has not been parallelized, so it has no mesh to roll out on. Call "
                "seqshard.parallelize(model, seqshard.init_mesh()) first, which also works in one process."
            )
        self.patch = patch_of(self.model)
        self.mesh, self.family = self.patch.mesh, self.patch.family
        self.backbone: Any = self.family.backbone(self.model)
        self.decoder = self.family.decoder(self.model)
        self.vision = self.family if isinstance(self.family, VisionFamily) else None
        self.vocabulary: int = self.model.config.get_text_config().vocab_size
        self._root = _without_needless_wrappers(model)
        self.in_lockstep = any(isinstance(module, FSDPModule) for module in model.modules()) or any(
            hasattr(weight, "ds_id") for weight in model.parameters()
        )
        """Whether weights are sharded. Then each call of a module is a collective of all replicas."""
        self.device = self.mesh.device if self.in_lockstep else next(self.decoder.parameters()).device

    def check(self) -> None:
        check_modules(self.model, self.family)
        check_still_patched(self.backbone)
        for name, module in self.decoder.named_modules():
            if self.family.mixer_forward(module) not in (None, delta_net_forward):
                raise UnsupportedModelError(
                    f"{name} ({type(module).__name__}) mixes tokens in a way whose state seqshard cannot hand from "
                    "prefill to decode. Use the model's own generate()."
                )

    @property
    def is_recurrent(self) -> bool:
        return any(map(self.family.mixer_forward, self.decoder.modules()))

    def meeting(self) -> RollCall:
        """Of all the ranks that could wait for this one."""
        return RollCall(self.mesh, all_replicas=self.in_lockstep)

    def anyone(self, wishes: bool) -> bool:
        """Whether to run the model: because this rank `wishes` to, or one that needs its shards of the weights."""
        if not self.in_lockstep:
            return wishes
        flag = torch.tensor(int(wishes), device=self.mesh.device)
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        return bool(flag)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """No gradients and no dropout within this, and no trace afterwards."""
        with _TURN, torch.no_grad(), kept_frequencies(self.decoder):
            training = [module for module in self._root.modules() if module.training]
            for module in training:
                module.training = False
            try:
                yield
            finally:
                for module in training:
                    module.training = True
            # A forward without a backward leaves FSDP2's root whole.
            for module in self._root.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def prefill(self, ids: Tensor, layout: Layout, tower_share: TowerShare | None, memory: Memory) -> None:
        """Run the decoder on this rank's shard of `ids`, [tokens], for what it leaves in `memory`."""
        self._in_forward(partial(self._hidden, ids, layout, tower_share, memory))

    def step(
        self, ids: Tensor, positions: Tensor, largest_position: int, memory: Memory, scored: slice = slice(None)
    ) -> Tensor:
        """On this rank alone: [tokens] -> the logits [tokens, vocabulary], or those of the `scored` tokens."""
        count = len(ids)
        positions = positions[:, None].expand(-1, 3) if self.vision else positions
        # To the layers the tokens are one row, and only the memory knows whose they are.
        documents = Documents((1, count), torch.arange(count), torch.arange(count) == 0, positions, largest_position)
        layout = Layout.cut(documents, replace(self.mesh, sp_rank=0, sp_size=1), self.device)

        def logits() -> Tensor:
            return stock_head_output(self.model, self._hidden(ids, layout, None, memory)[:, scored]).logits[0]

        return self._in_forward(logits)

    def _hidden(self, ids: Tensor, layout: Layout, tower_share: TowerShare | None, memory: Memory) -> Tensor:
        inputs = self.family.shard_inputs({"input_ids": ids[None].to(self.device)}, layout)
        call = partial(self.backbone, **{MEMORY_ARGUMENT: memory})
        return run_on_shard(self.backbone, call, Shard(layout, inputs, None, tower_share), {}, None).last_hidden_state

    def _in_forward(self, work: Callable[[], Tensor]) -> Tensor:
        """FSDP2, ZeRO-3 and accelerate's autocast all hang on the outermost call."""
        results = []

        def run() -> Tensor:
            results.append(work())
            return torch.empty(0, device=self.device)

        self._root(**{WORK_ARGUMENT: run})
        return results[0]


def _without_needless_wrappers(model: nn.Module) -> nn.Module:
    """DDP would broadcast buffers between replicas that are not in step, and torch.compile trace each new shape."""
    if isinstance(model, DistributedDataParallel):
        return _without_needless_wrappers(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else _without_needless_wrappers(compiled)
