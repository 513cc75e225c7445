"""The one check of the model that every forward and every rollout goes through.

PEFT, a `device_map`, a hook or a patch may come at any time. So each call takes a fingerprint of what the checks
depend on, and they run again when that has changed.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from seqshard.errors import UnsupportedModelError
from seqshard.loss.fused import token_statistics
from seqshard.parallel.mesh import check_accelerate
from seqshard.parallel.rng import rank_randomness
from seqshard.parallel.sync import BatchSync
from seqshard.patches.activations.recompute import LayerCheckpoints
from seqshard.patches.activations.tiled_mlp import set_tiles
from seqshard.patches.checks.hooks import HookIndex, HookWatch
from seqshard.patches.checks.modules import (
    check_backbone,
    check_callers,
    check_modules,
    check_settings,
    is_attention,
    varlen_attentions,
)
from seqshard.patches.checks.tied_lora import tie_again
from seqshard.patches.device_map import check_placement, devices_of, forward_attribute, is_hooked, select_devices
from seqshard.patches.experts import check_backward, set_dispatch, split_weights
from seqshard.patches.head import compute_device, head_settings, run_in_head, stock_head_output
from seqshard.patches.liger import in_place_layers
from seqshard.patches.state import in_eval_mode, patch_of
from seqshard.patches.structure import decoder_within, head_features, head_of, is_classifier

# Large rows make large logits, and only those show a soft cap.
_PROBE_SCALES = (1.0, 1.0, 16.0, 16.0, 256.0, 256.0)


class ModelGuard:
    """Raises if `root` would not be exact as it now is, or if a memory option would do nothing.

    It is made within the call's `sync`. `root` is the model, or with `is_backbone` its backbone or decoder. With
    `shards_head`, the model's heads also run on a shard.
    """

    @torch.compiler.disable
    def __init__(self, root: Any, sync: BatchSync, *, is_backbone: bool = False, shards_head: bool = False) -> None:
        self._root, self._patch = root, patch_of(root)
        check_accelerate()
        check_callers()
        with self._patch.turn:
            inventory = self._patch.checked.get(root)
            if inventory is None or inventory.has_changed():
                inventory = self._patch.checked[root] = _Inventory(root, is_backbone)
            hooks = inventory.hooks.current()
            self._devices: set[torch.device] = set()
            if inventory.placed:
                check_placement(root, self._patch.mesh, inventory.placed)
                select_devices(root)  # checkpointing may have been turned on since
                self._devices = set(devices_of(root))
        sync.compare_weights(inventory.replicas)
        if inventory.has_split_experts:
            check_backward(root)
        check_settings(inventory.decoder, self._patch.family, inventory.kinds_of_attention)
        self._checkpoints = inventory.checkpoints
        self._checkpoints.check()
        if inventory.fused:
            tie_again(root)
        for layer in inventory.in_place:
            vars(layer)["in_place"] = False
        names, fused = (inventory.names, inventory.fused) if shards_head else (inventory.backbone_names, ())
        self.watch = HookWatch(hooks, names, fused, sync, self._patch.stage)

    def check_fused_head(self) -> None:
        """With sharded weights this is a collective, so a change elsewhere, perhaps on one rank, must not repeat it."""
        model, patch = self._root, self._patch
        head, device = head_of(model), compute_device(model)
        unwatched = head._forward_hooks.keys() - {hook.key for hook in self.watch.hooks}
        state = (device, patch.loss_backend, type(model).forward, unwatched)
        key = (*state, _Fingerprint(list(head.modules())).take())
        if patch.mesh.is_last_stage and patch.checked.get("head") != key:
            _probe_head(model, device)
            patch.checked["head"] = key

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around all that runs on the shard."""
        with (
            self.watch.forward(),
            rank_randomness(self._patch.mesh, self._devices),
            self._checkpoints.with_memory_options(),
        ):
            yield


class _Fingerprint:
    """Of these modules' classes, forwards and children, and of their attention's settings."""

    def __init__(self, modules: Collection[nn.Module]) -> None:
        self._modules, self._attributes = modules, list(map(vars, modules))
        self._classes = {type(module) for module in modules}
        self._placed = list(filter(is_hooked, modules))
        self.attentions: list[Any] = list(filter(is_attention, modules))

    def take(self) -> tuple[list[Any], ...]:
        """What runs for every module is a loop in C, as a large model with LoRA has thousands."""
        tables = filter(None, map(itemgetter("_modules"), self._attributes))
        return (
            list(map(type, self._modules)),
            list(chain.from_iterable(map(dict.values, tables))),
            list(map(dict.get, self._attributes, repeat("forward"))),
            [cls.forward for cls in self._classes],
            [vars(module).get(forward_attribute(module)) for module in self._placed],
            [(vars(module).get("config"), vars(module).get("is_causal")) for module in self.attentions],
        )


class _Inventory:
    """Checks every module, brings tiles and devices up to date, and keeps what each forward needs of the modules."""

    def __init__(self, root: Any, is_backbone: bool) -> None:
        patch = patch_of(root)
        (check_backbone if is_backbone else check_modules)(root, patch.family)
        select_devices(root)
        if patch.memory_options.tile_tokens is not None:
            set_tiles(root)
        holders = {name.rpartition(".")[0] for name in split_weights(root)}
        self.has_split_experts = bool(holders)
        if holders:
            set_dispatch(root)
        modules, own = dict(root.named_modules()), f"[ep rank {patch.mesh.ep_rank}]"
        self.replicas = {name + own * (name in holders): module for name, module in modules.items()}
        """By names that are equal on the ranks whose weights should be."""
        self._fingerprint = _Fingerprint(list(modules.values()))
        self._taken = self._fingerprint.take()

        backbone = root if is_backbone else patch.family.backbone(root)
        self.decoder = decoder_within(backbone, patch.family)
        inside = set(backbone.modules())
        # The root's own hooks are given the full batch.
        self.names = {module: name for name, module in modules.items() if module is not root}
        self.backbone_names = {module: name for module, name in self.names.items() if module in inside}
        self.fused = set() if is_backbone or is_classifier(root) else set(head_of(root).modules())
        self.hooks = HookIndex(self.names, self.fused)
        self.placed = {name: module for name, module in modules.items() if is_hooked(module)}
        self.checkpoints = LayerCheckpoints(root, self.decoder)
        self.in_place = in_place_layers(root)
        attentions: list[Any] = [*filter(is_attention, self.decoder.modules()), *varlen_attentions(root, patch.family)]
        self.kinds_of_attention = list({(type(one), id(one.config.shared_config)): one for one in attentions}.values())

    def has_changed(self) -> bool:
        return self._fingerprint.take() != self._taken


@torch.no_grad()
def _probe_head(model: PreTrainedModel, device: torch.device) -> None:
    """Compare the fused head with the model's own, to refuse a transform of the logits that the family omits."""
    head = model.get_output_embeddings()
    width, _ = head_features(model)
    dtype = next((weight.dtype for weight in head.parameters() if weight.is_floating_point()), model.dtype)
    generator = torch.Generator().manual_seed(0)
    rows = torch.stack([scale * torch.randn(width, generator=generator, device="cpu") for scale in _PROBE_SCALES])
    rows = rows.to(device, dtype)
    settings = head_settings(model, device)

    # Autocast would cache the weight's cast from here, with no gradient, for the step that follows.
    with in_eval_mode(head), torch.autocast(device.type, enabled=False):
        logits = stock_head_output(model, rows[None]).logits[0]
        targets = logits.argmin(1)
        targets[::2] = logits[::2].argmax(1)
        try:
            fused = run_in_head(head, rows, lambda parts: token_statistics(parts, targets, settings)[0])
        except (IndexError, RuntimeError) as error:
            if not head._forward_hooks:
                raise
            raise _unknown_transform(model) from error  # a hook was given log-probs in place of logits
    expected = logits.float().log_softmax(1).gather(1, targets[:, None])[:, 0]
    # 1e-3 leaves room for TF32.
    precision = max(4 * torch.finfo(logits.dtype).eps, 4 * torch.finfo(dtype).eps, 1e-3)
    tolerance = precision * (1 + logits.float().nan_to_num(0, 0, 0).abs().amax(1))
    if fused.shape != expected.shape or ((fused - expected).abs() > tolerance).any():
        raise _unknown_transform(model)


def _unknown_transform(model: PreTrainedModel) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{type(model).__name__} transforms its logits, in its forward or in a hook on its head, in a way that "
        "the fused head does not know. Remove the hook, or state the transform in the family: docs/design.md."
    )
