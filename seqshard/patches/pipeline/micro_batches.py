"""Take micro-batches through a model whose layers are split over pipeline stages.

Each micro-batch runs the model's ordinary forward on every stage. All are cut into shards beforehand, so that the
stages know the shapes that they will exchange.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from seqshard.errors import BatchError
from seqshard.parallel.pipeline import Boundary, Channel, Link, Tag, from_last_stage, run_stages
from seqshard.parallel.sync import BatchSync
from seqshard.patches.arguments import Request, without_none
from seqshard.patches.batch import Shard, cut_shard
from seqshard.patches.pipeline.split import embedding_dtype
from seqshard.patches.pipeline.stage import Stage, StageEnd, Visit
from seqshard.patches.routers import ROUTER_FLAG, wants_aux_loss
from seqshard.patches.state import patch_of


def pass_through_stages(
    model: PreTrainedModel,
    batches: Sequence[dict[str, Any]],
    compute: Callable[[dict[str, Any]], Any],
    *,
    trains: bool,
    autocasts: bool,
) -> list[Any]:
    """On the last stage, the result of `compute` for each batch. On the others, None for each.

    `compute` calls the model once, with that batch's tokens, and only on the last stage does that call return. If it
    `trains`, it then also calls backward. Every rank must make this call.
    """
    patch = patch_of(model)
    stage, mesh, backbone = patch.stage, patch.mesh, patch.family.backbone(model)
    assert stage is not None
    # Under autocast a layer may give fp32, whatever the weights are.
    is_wide = autocasts or getattr(model.config.get_text_config(), "residual_in_fp32", False)
    dtype = torch.promote_types(embedding_dtype(model), torch.float32) if is_wide else embedding_dtype(model)
    stage.steps += 1
    with BatchSync(mesh, all_replicas=True, all_stages=True) as sync:
        sync.plan = zlib.crc32(
            repr((stage.ranges, dtype, len(batches), trains, patch.share_prefixes, patch.exchange)).encode()
        )
        arguments = list(map(without_none, batches))
        for one in arguments:
            _check_outputs(backbone, one)
        shards = [cut_shard(model, one, sync) for one in arguments]
    if sync.has_noise and any(shard.layout.tree for shard in shards):  # another stage has dropout
        unused = BatchSync(mesh, all_replicas=False)
        shards = [cut_shard(model, one, unused, may_share=False) for one in arguments]
    streams = patch.family.streams(model.config.get_text_config())
    micro_batches = [
        _MicroBatch(stage, index, own, streams, dtype, partial(compute, batch), trains)
        for index, (batch, own) in enumerate(zip(batches, shards, strict=True))
    ]
    run_stages(mesh, micro_batches, with_backward=trains, objection=stage.take_objection)
    return [one.result for one in micro_batches]


def call_through_stages(model: PreTrainedModel, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """A script's own call of the model. Every stage gets the last one's output."""
    mesh = patch_of(model).mesh
    if torch.is_grad_enabled():
        raise BatchError(
            f"At pp={mesh.pp_size} a backward has to pass through the other stages, so training goes through "
            "seqshard.Trainer. To score a batch, call the model on every rank under torch.no_grad()."
        )
    autocasts = torch.is_autocast_enabled(mesh.device.type)
    (output,) = pass_through_stages(
        model, [arguments], lambda batch: forward(model, **batch), trains=False, autocasts=autocasts
    )
    output = from_last_stage(tree_map_only(Tensor, Tensor.cpu, output), mesh)
    return tree_map_only(Tensor, lambda tensor: tensor.to(mesh.device), output)


def _check_outputs(backbone: Any, arguments: dict[str, Any]) -> None:
    """Of each layer's own outputs, the last stage has only its share."""
    unmet = (
        "output_hidden_states" if arguments.get("output_hidden_states", backbone.config.output_hidden_states) else ""
    )
    if wants_aux_loss(backbone, arguments) and not Request.of(arguments).fused:
        unmet = ROUTER_FLAG
    if unmet:
        raise BatchError(f"{unmet} asks for a tensor from every layer, but the layers are split. Set it to False.")


class _MicroBatch:
    def __init__(
        self,
        stage: Stage,
        index: int,
        shard: Shard,
        streams: tuple[int, ...],
        dtype: torch.dtype,
        compute: Callable[[], Any],
        trains: bool,
    ) -> None:
        self._stage, self._compute, self._trains = stage, compute, trains
        self._layout, inputs = shard.layout, shard.inputs
        self._visit: Visit | None = None
        self.result: Any = None

        def link(layer: int) -> Link:
            routed, shape = sum(stage.routed[:layer]), (1, inputs["position_ids"].shape[-1], *streams)
            plain = Channel(Tag(stage.steps, index, layer), shape, dtype)
            return Link(
                replace(
                    plain, ids=inputs.get("input_ids"), routing_shape=(routed, 3, stage.experts) if routed else None
                ),
                replace(plain, routing_shape=(stage.experts,) if routed else None),
            )

        self.before = link(stage.layers.start) if stage.index else None
        self.after = None if stage.is_last else link(stage.layers.stop)

    def forward(self, state: Boundary | None) -> Boundary | None:
        if state is not None and self._trains:
            state.streams.requires_grad_()
        visit = self._stage.visit = Visit(state, self._layout)
        try:
            self.result = self._compute()
        except StageEnd:
            pass
        finally:
            self._stage.visit = None
        self._visit = visit if self._trains else None
        if self.after is None or visit.streams is None:
            return None
        routing = None if visit.router_stats is None else visit.router_stats.hand_on()
        return Boundary(self.after.forward.tag, visit.streams, visit.ids, routing)

    def backward(self, gradient: Boundary | None) -> Boundary | None:
        visit, self._visit = self._visit, None
        assert visit is not None
        # The last stage has run its backward already, and the first may be entirely frozen.
        if gradient is not None and visit.streams is not None and visit.streams.requires_grad:
            if visit.router_stats is not None and gradient.routing is not None:
                visit.router_stats.set_gradient(gradient.routing)
            visit.streams.backward(gradient.streams)
        if self.before is None or visit.arrived is None or (streams := visit.arrived.streams.grad) is None:
            return None
        return Boundary(
            self.before.backward.tag,
            streams,
            routing=None if visit.router_stats is None else visit.router_stats.sums_gradient,
        )
