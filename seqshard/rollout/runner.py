"""Run a parallelized model for a rollout, through whatever wraps it, and in step with the ranks that share it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from threading import RLock
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate.utils import is_compiled_module
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from seqshard.errors import BatchError, UnsupportedModelError
from seqshard.mixers.base import State
from seqshard.mixers.decode import DecodeCache
from seqshard.mixers.prefill import PrefillCache
from seqshard.mixers.sharding import with_sharded_cache
from seqshard.parallel.devices import on_device, send_ahead
from seqshard.parallel.documents import Documents
from seqshard.parallel.layout import Layout
from seqshard.parallel.sync import BatchSync
from seqshard.patches.batch import Shard, vision_of
from seqshard.patches.checks.guard import ModelGuard
from seqshard.patches.checks.modules import check_wrapper
from seqshard.patches.forward import WORK_ARGUMENT, check_not_barred, run_decoder
from seqshard.patches.head import stock_head_output
from seqshard.patches.replay import Recording
from seqshard.patches.rope import kept_frequencies
from seqshard.patches.state import in_eval_mode, is_patched, patch_of, reshard
from seqshard.patches.structure import has_sharded_weights, is_classifier, transformers_model
from seqshard.patches.vision.sharded_encoder import EncoderShare

# A rollout changes the modules' modes for a while, and its collectives must not mix with another's.
_TURN = RLock()

Result = TypeVar("Result")
Scored = slice | Tensor


@dataclass(kw_only=True)
class Counters:
    """Calls add to the one that they are given. Prompts that are equal within a call count once."""

    prefilled_tokens: int = 0
    """Prompt tokens that this SP group computed before decoding, and the tokens that `next_turn` inserted."""
    reused_tokens: int = 0
    """Prompt tokens whose state came from handoffs."""
    rejections: Counter[str] = field(default_factory=Counter)
    """The handoffs that were not used, by reason."""
    received_bytes: int = 0
    """State that the other ranks of the SP group sent to this one."""
    decode_steps: int = 0
    """This rank's forwards that gave tokens."""


@contextmanager
def running(model: nn.Module) -> Iterator["Runner"]:
    """No gradients, dropout or compiling within this, and no trace afterwards."""
    check_not_barred()
    # Buffers that were made in inference mode could not be written to by the next training step.
    with _TURN, torch.inference_mode(False), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        runner = Runner(model)
        # A new thread starts on the first GPU, and collectives of objects use the current one.
        with on_device(runner.mesh.device):
            try:
                with in_eval_mode(runner.root), kept_frequencies(runner.decoder), runner.exits:
                    yield runner
            finally:
                # Within a caller's autocast, the weights' casts would serve the next step, without gradients.
                torch.clear_autocast_cache()
                reshard(runner.root)


class Runner:
    """A model for the length of one rollout."""

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = transformers_model(model)
        if not is_patched(self.model):
            raise ValueError(
                "This model has not been parallelized, so it has no mesh to roll out on. Call "
                "seqshard.parallelize(model, seqshard.init_mesh()) first, which also works in one process."
            )
        self.patch = patch_of(self.model)
        if self.patch.stage is not None:
            raise self.patch.stage.refusal("A rollout")
        if self.patch.runs_stock:
            raise ValueError(
                "A rollout needs all ranks of an SP group, but the model is running on this one alone. In "
                "rollout_func, call trainer.generate(prompt_ids), in which the others take part."
            )
        self.mesh, self.family = self.patch.mesh, self.patch.family
        self.backbone: Any = self.family.backbone(self.model)
        self.decoder = self.family.decoder(self.model)
        self.vision = vision_of(self.model)
        self.has_three_axes = self.vision is not None and self.family.multimodal_positions
        self.vocabulary: int = self.model.config.get_text_config().vocab_size
        self.root = _outermost_needed(model, self.model)
        self.counters, self.exits = Counters(), ExitStack()
        self.recording: Recording | None = None
        """If set, it has the experts that the last forward's routers chose."""
        self.in_lockstep = has_sharded_weights(model)
        """Whether each call of a module is a collective of all replicas, as it is while weights are sharded."""
        self.shards_cache = False
        """Whether the SP group's ranks now decode the same samples, each from its shard of the KV cache."""
        self.device = self.mesh.device if self.in_lockstep else next(self.decoder.parameters()).device
        """Where tokens enter. With a `device_map`, later layers are elsewhere."""
        self._shared_error: Exception | None = None
        self._template: State | None = None
        self._step_layouts: dict[int, Layout] = {}

    def begin(self, sync: BatchSync, counters: Counters | None) -> None:
        """Checks the model, within the rollout's first `sync`. From here to its end, the hooks are watched."""
        if is_classifier(self.model):
            raise UnsupportedModelError(
                f"{type(self.model).__name__} predicts no tokens. Load the model with AutoModelForCausalLM."
            )
        check_wrapper(self.root)
        sync.compare("exchange", self.patch.exchange == "auto")
        self.exits.enter_context(ModelGuard(self.model, sync).watch.forward())
        for name, module in self.decoder.named_modules():
            if self.family.mixer_forward(module) and not self.family.mixers:
                raise UnsupportedModelError(
                    f"{name} ({type(module).__name__}) mixes tokens in a way whose state seqshard cannot hand from "
                    "prefill to decode. Use the model's own generate()."
                )
        if not isinstance(counters, Counters | None):
            raise BatchError(f"counters is a {type(counters).__name__}. Pass a seqshard.rollout.Counters, or None.")
        self.counters = counters or self.counters

    @property
    def is_recurrent(self) -> bool:
        return any(map(self.family.is_recurrent, self.decoder.modules()))

    @contextmanager
    def sync(self) -> Iterator[BatchSync]:
        """Of all the ranks that could wait for this one."""
        try:
            with BatchSync(self.mesh, all_replicas=self.in_lockstep) as sync:
                yield sync
        except Exception as error:
            self._shared_error = error
            raise

    @contextmanager
    def sharding_cache(self) -> Iterator[None]:
        self.shards_cache = True
        try:
            yield
        finally:
            self.shards_cache = False

    def leave_lockstep(self) -> None:
        """The replicas meet again only at the rollout's end, where an error of one is still raised on all."""
        self.in_lockstep = False
        self.exits.push(self._meet)

    def _meet(self, kind: type[BaseException] | None, error: BaseException | None, traceback: Any) -> None:
        # After any other error, this rank's SP group is waiting for it in another collective.
        if error is None or error is self._shared_error:
            BatchSync(self.mesh, all_replicas=True).__exit__(kind, error, traceback)

    def largest(self, *numbers: int) -> list[int]:
        """Of each number, over the replicas that share the weights."""
        if not self.in_lockstep:
            return list(numbers)
        largest = send_ahead(torch.tensor(numbers, dtype=torch.long), self.mesh.device)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return largest.tolist()

    def anyone(self, wishes: bool) -> bool:
        """Whether to run the model: because this rank `wishes` to, or one that needs its shards of the weights."""
        return any(self.largest(int(wishes)))

    def template(self) -> State:
        """The state after one token. Only a forward shows what the layers hold, and in which dtype."""
        if self._template is None:
            cache, zero = DecodeCache.blank(), torch.zeros(1, dtype=torch.long)
            self.step(zero, zero, 0, cache)
            self._template = cache.state()
        return self._template

    def prefill(self, ids: Tensor, layout: Layout, encoder_share: EncoderShare | None, cache: PrefillCache) -> None:
        """Run the decoder on this rank's shard of `ids`, [tokens], for what it leaves in `cache`."""
        self.in_forward(partial(self._hidden, ids, layout, encoder_share, cache))

    def step(
        self, ids: Tensor, positions: Tensor, largest_position: float, cache: DecodeCache, scored: Scored = slice(None)
    ) -> Tensor:
        """[tokens] -> the logits [tokens, vocabulary], or those of the `scored` tokens, with no host sync.

        `ids` may be on the host or the device, and `positions` are on the host.
        """
        positions = positions[:, None].expand(-1, 3) if self.has_three_axes else positions
        row = self._row_of(len(ids))
        layout = replace(row, documents=replace(row.documents, positions=positions, largest_position=largest_position))

        def logits() -> Tensor:
            return stock_head_output(self.model, self._hidden(ids, layout, None, cache)[:, scored]).logits[0]

        return self.in_forward(logits)

    def _row_of(self, count: int) -> Layout:
        """To the layers a step's tokens are one row, and only the cache knows whose they are."""
        if count not in self._step_layouts:
            slots = torch.arange(count)
            documents, alone = (
                Documents((1, count), slots, slots == 0, slots, 0),
                replace(self.mesh, sp_rank=0, sp_size=1),
            )
            self._step_layouts[count] = Layout.cut(documents, alone, self.device)
        return self._step_layouts[count]

    def _hidden(
        self, ids: Tensor, layout: Layout, encoder_share: EncoderShare | None, cache: PrefillCache | DecodeCache
    ) -> Tensor:
        shard = Shard.of_ids(self.family, send_ahead(ids[None], self.device), layout, encoder_share)
        shard = replace(shard, choices=self.recording)
        mix = with_sharded_cache(cache.mix, self.mesh) if self.shards_cache else cache.mix
        return run_decoder(self.backbone, shard, cached=mix).stock_output.last_hidden_state

    def in_forward(self, work: Callable[[], Result]) -> Result:
        """FSDP2, ZeRO-3 and accelerate's autocast all hang on the outermost call."""
        results, errors = list[Result](), list[Exception]()

        def run() -> Tensor:
            try:
                results.append(work())
            except Exception as error:  # the wrappers' hooks must still close this forward
                errors.append(error)
            return torch.empty(0, device=self.device)

        self.root(**{WORK_ARGUMENT: run})
        if errors:
            raise errors.pop()
        return results[0]


def _outermost_needed(model: nn.Module, inner: nn.Module) -> nn.Module:
    """DDP would broadcast buffers between replicas that are not in step, and a user's module has its own forward."""
    names = next(name for name, module in model.named_modules() if module is inner).split(".")
    path = list(accumulate(filter(None, names), nn.Module.get_submodule, initial=model))
    others = [module for module in path[:-1] if not _passes_arguments_on(module)]
    if not others:
        return model
    if any(isinstance(module, FSDPModule) for module in path[: path.index(others[-1]) + 1]):
        raise UnsupportedModelError(
            f"FSDP2 gathers weights in the forward of {type(others[-1]).__name__}, which a rollout cannot call. "
            "Apply fully_shard to the transformers model within it, and pass that."
        )
    return path[path.index(others[-1]) + 1]


def _passes_arguments_on(wrapper: nn.Module) -> bool:
    homes = (cls.__module__ for cls in type(wrapper).__mro__)
    return is_compiled_module(wrapper) or any(home.startswith(("deepspeed.", "peft.")) for home in homes)
