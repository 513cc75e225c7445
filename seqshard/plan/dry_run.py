"""One rank's forward and backward at the real length, on fake tensors and with one layer of each kind.

It runs the model's own code and seqshard's, so it knows of no architecture.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqshard.errors import UnsupportedModelError, first_line
from seqshard.mixers.attention.partition import Partition
from seqshard.mixers.attention.schemes import MEMORY_BOUND, loads, node_groups, plan_rounds
from seqshard.mixers.base import Mixer, State
from seqshard.mixers.decode import DecodeCache
from seqshard.mixers.sparse.mixer import SparseAttention
from seqshard.parallel.layout import Layout
from seqshard.parallel.sync import BatchSync
from seqshard.patches.activations.memory_options import MemoryOptions
from seqshard.patches.activations.recompute import LayerCheckpoints, disable_checkpointing, enable_checkpointing
from seqshard.patches.batch import Shard
from seqshard.patches.experts import expert_weights
from seqshard.patches.forward import run_decoder
from seqshard.patches.parallelize import parallelize
from seqshard.patches.routers import ROUTER_FLAG, start_router_stats, wants_aux_loss
from seqshard.patches.state import in_eval_mode, patch_of
from seqshard.patches.structure import head_of
from seqshard.plan.batch import Batch
from seqshard.plan.choices import EXPERT_LOAD, Choice, Cluster, Groups, PlanError
from seqshard.plan.encoding import EncoderRuns, Encoding
from seqshard.plan.fake_dispatch import fake_dispatch
from seqshard.plan.fake_kernels import FusedHead, fake_kernels
from seqshard.plan.fake_quantization import set_adapter_casts
from seqshard.plan.fake_tensor import MemoryTracker, fake_tensor
from seqshard.plan.meta_model import MetaModel, lone_mesh
from seqshard.plan.meter import Meter, Usage
from seqshard.rollout.footprint import Footprint

Part = int | str
"""A layer's number, or one of these."""
EMBEDDINGS, LAST_NORM, HEAD = "embeddings", "last norm", "head"


@dataclass(frozen=True, eq=False)
class Trace:
    batch: Batch
    sp_rank: int
    sp_nodes: tuple[int, ...]
    tokens: int
    """This rank's."""
    spare_rows: int
    """Of queries and KV heads, that a layer's attention may keep beyond these if the batch has other documents."""
    forward: dict[Part, Usage] = field(default_factory=dict)
    backward: dict[Part, Usage] = field(default_factory=dict)
    encoding: Encoding | None = None
    """If the batch has media."""
    teacher: dict[Part, Usage] = field(default_factory=dict)
    """The forward of a distillation's teacher."""


class _Run(NamedTuple):
    """All that a trace depends on."""

    batch: Batch
    sp: int
    ep: int
    exchange: str
    checkpointing: bool
    memory_options: MemoryOptions
    all_in_half: bool


class DryRuns:
    def __init__(
        self,
        meta_model: MetaModel,
        on_gpu: bool = True,
        groups: Groups | None = None,
        cluster: Cluster | None = None,
        expert_load: float = EXPERT_LOAD,
    ) -> None:
        """Off a GPU, the head's chunks, the kernels' workspace and the exchange's scheme are a CPU's.

        `groups` are by default the recipe's. Without a `cluster`, all ranks share a node.
        """
        groups = groups or Groups.of(meta_model.recipe)
        self.groups = groups.unshared() if meta_model.why_unshared else groups
        self.meta_model, self.on_gpu, self._cluster = meta_model, on_gpu, cluster
        self._expert_load, self._encoders = expert_load, EncoderRuns(meta_model, self._for_encoders)
        self._traces, self._gives_bounds = dict[_Run, Trace](), False
        teacher = meta_model.teacher
        self._teacher = None if teacher is None else DryRuns(teacher, on_gpu, self.groups, cluster, expert_load)
        self._footprints: dict[bool, Footprint] = {}
        set_adapter_casts(meta_model.model, meta_model.packed_layers, not (on_gpu and self.autocasts()))

    def as_bounds(self) -> "DryRuns":
        """The same runs, but for one with ep that is not made yet, a smaller ep gives lower bounds on its bytes."""
        bounds = copy(self)
        bounds._gives_bounds = True
        return bounds

    def batch(self, length: int) -> Batch:
        return Batch.fullest(self.groups, length)

    def autocasts(self) -> bool:
        """For `auto`, a plan takes bf16. fp16 takes the same room."""
        return self.meta_model.recipe.train.mixed_precision != "none"

    def computes_in_half(self, choice: Choice) -> bool:
        """Whether FSDP2 or ZeRO hands the layers all their weights in half precision."""
        return choice.sharding != "ddp" and (self.autocasts() or self.meta_model.recipe.model.dtype == "bfloat16")

    def trace(self, length: int, choice: Choice, exchange: str | None = None) -> Trace:
        """`exchange` is by default the recipe's."""
        # Beside moving what is kept, which `memory` accounts for, offloading only lets a lone rank group its heads.
        groups_heads = (
            bool(choice.offload) and choice.sp == 1 and bool(choice.tile_tokens) and not choice.keep_attention
        )
        memory_options = _WithoutOffloading(choice.tile_tokens, groups_heads, choice.keep_attention)
        casts = self.computes_in_half(choice) and any(one.itemsize > 2 for one in self.meta_model.weights)
        exchange = exchange or self.meta_model.recipe.model.exchange
        run = _Run(self.batch(length), choice.sp, choice.ep, exchange, choice.checkpointing, memory_options, casts)
        if not self._gives_bounds or run.ep == 1 or run in self._traces:
            return self._cached(run)
        ep = max((one.ep for one in self._traces if one.ep < run.ep and one._replace(ep=run.ep) == run), default=1)
        smaller = self._cached(run._replace(ep=ep))
        forward, backward, teacher = (
            {part: usage.at_a_larger_ep() for part, usage in usages.items()}
            for usages in (smaller.forward, smaller.backward, smaller.teacher)
        )
        return replace(smaller, forward=forward, backward=backward, teacher=teacher)

    def _cached(self, run: _Run) -> Trace:
        if run not in self._traces:
            self._traces[run] = self._trace(run)
        return self._traces[run]

    def footprint(self, choice: Choice) -> Footprint:
        """Of a rollout, from what one decoded token leaves in the layers."""
        if (in_half := self.computes_in_half(choice)) not in self._footprints:
            config = self.meta_model.model.config.get_text_config()
            with _as_plan_error(self.meta_model.model, "KV cache"):
                self._footprints[in_half] = Footprint(self._decoded_state(in_half), config)
        return self._footprints[in_half]

    def _decoded_state(self, in_half: bool) -> State:
        meta_model, model, batch = self.meta_model, self.meta_model.model, Batch(1, 1, 0, 1)
        recorder, cache, parts = _Recorder(Trace(batch, 0, (), 1, 0), Meter()), DecodeCache.blank(), list[Part]()

        def mix(mixer: Mixer, *inputs: Any) -> Tensor:
            parts.append(recorder.part)
            return cache.mix(mixer, *inputs)

        layout = Layout.cut(batch.documents(), mesh := lone_mesh(), mesh.device)
        with _one_of_each_kind(meta_model, recorder), _with_fake_weights(model, in_half), in_eval_mode(model):
            parallelize(model, mesh)
            shard = Shard.of_ids(meta_model.family, torch.zeros(1, 1, dtype=torch.long), layout)
            with torch.no_grad(), recorder.tracker, torch.autocast("cpu", enabled=self.autocasts() or in_half):
                run_decoder(meta_model.family.backbone(model), shard, cached=mix)
                state = cache.state()
        copies = Counter[Part](meta_model.kinds)
        return [layer for part, layer in zip(parts, state, strict=True) for _ in range(copies[part] or 1)]

    def check(self, choice: Choice) -> None:
        """Raises `UnsupportedModelError` if the model cannot have these memory options."""
        model = self.meta_model.model
        parallelize(model, lone_mesh(), tile_tokens=choice.tile_tokens, keep_attention=choice.keep_attention)
        parallelize(model, lone_mesh())
        set_checkpointing(model, choice.checkpointing)

    def _trace(self, run: _Run) -> Trace:
        meta_model, costliest = self.meta_model, self._encoders.costliest(run.batch, run.sp)
        documents = run.batch.documents()
        if costliest and meta_model.has_blocks:
            blocks = run.batch.blocks(costliest[0].item.work.tokens, meta_model.media.share)
            documents = replace(documents, blocks=blocks)
        meter, model = Meter(), meta_model.model
        nodes = self._cluster.group_nodes(run.sp) if self._cluster else (0,) * run.sp
        freedom = replace(patch_of(model), exchange=run.exchange).freedom
        with fake_kernels(meter, self.on_gpu), meta_model.as_in_training():
            mesh = lone_mesh(run.sp, sp_nodes=nodes)
            layout = Layout.cut(documents, mesh, mesh.device, run.batch.tree(documents), freedom)
            sp_rank, spare_rows = _fullest_rank(meta_model, layout, run.exchange)
            mesh = replace(mesh, sp_rank=sp_rank, ep_size=run.ep)
            layout = replace(layout, mesh=mesh)
            recorder = _Recorder(Trace(run.batch, mesh.sp_rank, nodes, max(layout.local_count, 1), spare_rows), meter)
            with (
                _one_of_each_kind(meta_model, recorder),
                fake_dispatch(model, mesh, meter, self._expert_load),
                _with_fake_weights(model, run.all_in_half),
            ):
                parallelize(
                    model,
                    mesh,
                    exchange=run.exchange,
                    tile_tokens=run.memory_options.tile_tokens,
                    keep_attention=run.memory_options.keep_attention,
                )
                recorder.tracker.expert_sizes = {weight.numel() for weight in expert_weights(model).values()}
                patch_of(model).memory_options = run.memory_options
                set_checkpointing(model, run.checkpointing)
                with _as_plan_error(model, "activations"):
                    self._step(layout, recorder, autocasts=self.autocasts() or run.all_in_half)
        encoding = self._encoders.encoding(run.batch, run.sp, run.checkpointing, run.all_in_half)
        return replace(recorder.trace, encoding=encoding, teacher=self._teachers_forward(run))

    def _teachers_forward(self, run: _Run) -> dict[Part, Usage]:
        """A checkpointed layer keeps nothing for backward. As in training, only a model of the same type gets tiles."""
        if self._teacher is None:
            return {}
        teacher = self._teacher.meta_model
        is_alike = teacher.config.model_type == self.meta_model.config.model_type
        own = run._replace(
            ep=run.ep if teacher.expert_count else 1,
            checkpointing=teacher.model.supports_gradient_checkpointing,
            memory_options=_WithoutOffloading(run.memory_options.tile_tokens if is_alike else None, False, False),
        )
        return self._teacher._cached(own).forward

    @contextmanager
    def _for_encoders(self, checkpointing: bool, in_half: bool) -> Iterator[torch.autocast]:
        model = self.meta_model.model
        with fake_kernels(Meter(), self.on_gpu), self.meta_model.as_in_training(), _with_fake_weights(model, in_half):
            parallelize(model, lone_mesh())
            set_checkpointing(model, checkpointing)
            yield torch.autocast("cpu", torch.bfloat16, enabled=self.autocasts() or in_half)

    def _step(self, layout: Layout, recorder: "_Recorder", autocasts: bool) -> None:
        """As `_sharded_forward`, less the checks of the batch and the collectives."""
        model, family, moe = self.meta_model.model, self.meta_model.family, self.meta_model.recipe.moe
        patch, backbone = patch_of(model), family.backbone(model)
        ids = torch.zeros(1, dtype=torch.long).expand(layout.documents.shape)
        shard = Shard.of_ids(family, ids, layout)
        checkpoints = LayerCheckpoints(model, family.decoder(model))
        flag = {} if moe.balance_coefficient is None else {ROUTER_FLAG: moe.balance_coefficient > 0}
        sync = BatchSync(lone_mesh(), all_replicas=False)
        sync.local_tokens, sync.with_aux_loss = layout.local_count, wants_aux_loss(backbone, flag)
        sync.local_copies = layout.local_copies
        # Of a head with an adapter or a trained copy, the largest weight, and of those the trained one.
        weight = max(head_of(model).parameters(), key=lambda one: (one.numel(), one.requires_grad))
        scratch: list[Tensor] = []
        embeddings = model.get_input_embeddings()
        with torch.enable_grad(), embeddings.register_forward_hook(self._with_features), recorder.tracker:
            # Autocast's cache holds all layers' copies at once, so `memory` counts it.
            with torch.autocast("cpu", torch.bfloat16, enabled=autocasts, cache_enabled=False):
                checkpoints.check()
                with checkpoints.with_memory_options():
                    router_stats = start_router_stats(sync, with_load=patch.has_routers)
                    hidden = run_decoder(backbone, shard, router_stats).hidden
                recorder.begin(HEAD)
                recorder.in_backward(hidden, LAST_NORM)
                # In a tree the head copies its rows, as the token before a fork has several.
                rows = hidden if layout.tree is None else hidden.index_select(0, torch.arange(len(hidden)))
                loss = FusedHead.apply(rows, weight, self.on_gpu, scratch)
                del hidden, rows
            recorder.begin(HEAD, backward=True)
            loss.backward()
            recorder.begin("end")

    def _with_features(self, module: nn.Module, args: Any, embeds: Tensor) -> Tensor:
        """A trained encoder's need a gradient, also among frozen embeddings."""
        if embeds.requires_grad or not self.meta_model.trains_encoder:
            return embeds
        return embeds + fake_tensor((), embeds.dtype).requires_grad_()


@contextmanager
def _as_plan_error(model: Any, planned: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedModelError:
        raise
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
        raise PlanError(
            f"A {model.config.model_type} model cannot be run without its weights' values "
            f"({first_line(error)}), so its {planned} cannot be planned. Try a few steps on a GPU."
        ) from error


class _WithoutOffloading(MemoryOptions):
    def offloaded_layers(self, layers: int, *, backward_follows: bool) -> int:
        return 0


class _Recorder:
    """Books what the tracker and the meter count to the part that is running."""

    def __init__(self, trace: Trace, meter: Meter) -> None:
        self.trace, self.tracker, self._meter = trace, MemoryTracker(), meter
        self._usages, self._starts = trace.forward, [0, 0]
        self.part: Part = EMBEDDINGS

    def begin(self, part: Part, backward: bool = False) -> None:
        tracker, meter = self.tracker, self._meter
        work = tracker.flops, meter.attention_bytes, meter.events, meter.indexer_flops, meter.routed, meter.dispatched
        counts = tracker, tracker.beside_experts
        held, beside = ((one.peak - start, one.live - start) for one, start in zip(counts, self._starts, strict=True))
        self._usages[self.part] = Usage(held[0], held[1], *work, beside)
        self._usages, self.part = self.trace.backward if backward else self.trace.forward, part
        tracker.peak, tracker.beside_experts.peak = self._starts = [one.live for one in counts]
        tracker.flops = meter.attention_bytes = meter.indexer_flops = meter.dispatched = 0
        tracker.before_next, meter.events, meter.routed = None, [], []

    def in_backward(self, output: Tensor, part: Part) -> None:
        """`part` has made this `output`."""
        if output.requires_grad:
            output.register_hook(lambda _: self.begin(part, backward=True))


class _Watched(nn.Module):
    """Stands in a layer's place, and runs it only if it is the first of its kind."""

    def __init__(self, layer: nn.Module, index: int, runs: bool, recorder: _Recorder, extras: list[Any]) -> None:
        """`extras` is shared: what the last layer that ran has returned beside the hidden states, if anything."""
        super().__init__()
        vars(self).update(_layer=layer, _index=index, _recorder=recorder, _extras=extras)
        self.running = layer if runs else None

    def __getattr__(self, name: str) -> Any:
        if name == "gradient_checkpointing":  # by which transformers finds what to checkpoint
            raise AttributeError(name)
        return super().__getattr__(name) if name == "running" else getattr(vars(self)["_layer"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden, recorder = args[0] if args else kwargs["hidden_states"], self._recorder
        if self.running is None:
            return (hidden, *self._extras[0]) if self._extras else hidden
        recorder.begin(self._index)
        if self._index == 0:
            recorder.in_backward(hidden, EMBEDDINGS)
        output = self.running(*args, **kwargs)
        self._extras[:] = [] if isinstance(output, Tensor) else [output[1:]]
        recorder.in_backward(output[0] if self._extras else output, self._index)
        # Not yet, because the decoder has still to let go of this layer's input.
        recorder.tracker.before_next = lambda: recorder.begin(LAST_NORM)
        return output


@contextmanager
def _one_of_each_kind(meta_model: MetaModel, recorder: _Recorder) -> Iterator[None]:
    layers, extras = list(meta_model.layers), list[Any]()
    try:
        for index, (layer, kind) in enumerate(zip(layers, meta_model.kinds, strict=True)):
            meta_model.layers[index] = _Watched(layer, index, kind == index, recorder, extras)
        yield
    finally:
        for index, layer in enumerate(layers):
            meta_model.layers[index] = layer


@contextmanager
def _with_fake_weights(model: nn.Module, all_in_half: bool) -> Iterator[None]:
    """Each trained weight has a gradient already, so the tracker sees a new one only until it has been added."""
    places = [
        (module, name, tensor)
        for module in model.modules()
        for named in (module.named_parameters, module.named_buffers)
        for name, tensor in named(recurse=False, remove_duplicate=False)
    ]
    fakes: dict[Tensor, Any] = {one: fake_tensor(one.shape, one.dtype) for one in model.buffers()}
    for weight in model.parameters():
        dtype = torch.bfloat16 if all_in_half and weight.is_floating_point() else weight.dtype
        fakes[weight] = nn.Parameter(fake_tensor(weight.shape, dtype), weight.requires_grad)
        fakes[weight].grad = fake_tensor(weight.shape, dtype) if weight.requires_grad else None
    try:
        for module, name, tensor in places:
            setattr(module, name, fakes[tensor])
        yield
    finally:
        for module, name, tensor in places:
            setattr(module, name, tensor)


def set_checkpointing(model: Any, is_on: bool) -> None:
    if model.supports_gradient_checkpointing:
        disable_checkpointing(model)
        model.disable_input_require_grads()
    elif is_on:
        raise UnsupportedModelError(f"{type(model).__name__} has no activation checkpointing. Leave it off.")
    if is_on:
        enable_checkpointing(model)


def _fullest_rank(meta_model: MetaModel, layout: Layout, exchange: str) -> tuple[int, int]:
    """The one whose share of attention has the most queries and keys, and its `Trace.spare_rows`.

    Of equals it is the last, which has the most past.
    """
    if meta_model.runs(SparseAttention):  # the last rank fetches every other's keys
        return layout.mesh.sp_size - 1, 0
    config = meta_model.decoder.config
    heads, spans, sp = meta_model.attention_size("num_attention_heads"), layout.spans, layout.mesh.sp_size
    if sp == 1 or layout.counts.fillers or not isinstance(heads, int):
        return 0, 0
    kv_heads = meta_model.attention_size("num_key_value_heads")
    kv_heads = kv_heads if isinstance(kv_heads, int) else heads
    # A full layer holds more than a sliding one, if there is any.
    is_sliding = "full_attention" not in (getattr(config, "layer_types", None) or ())
    window = getattr(config, "sliding_window", None) if is_sliding else None
    partition = Partition(spans.paths, layout.shards, heads, kv_heads, window)
    held, by_ulysses = (
        [load.held for load in loads(partition, plan_rounds(partition, layout.mesh, name), node_groups(layout.mesh))]
        for name in (exchange, "all_to_all")
    )
    spare_rows = max(int(MEMORY_BOUND * max(by_ulysses)) - max(held), 0) if exchange == "auto" else 0
    return max(range(sp), key=lambda rank: (held[rank], rank)), spare_rows
