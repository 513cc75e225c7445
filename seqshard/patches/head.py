"""The last step of a forward: from the decoder's output on this rank's shard to what the call returns.

| Head | When | Gives |
|---|---|---|
| `FusedHead` | With labels, or for per-token outputs | A loss, log-probs, entropy and predicted ids, but no logits |
| `LogitsHead` | Without those | The stock output, with the full sequence's logits on every rank |
| `ClassifierHead` | In a sequence classifier | A row of scores for each document |
| `Head` | When the decoder is called directly | The full sequence's hidden states |

Distillation's two are in distillation.py. The functions at the end call a model's own head module, whatever wraps
or shards it.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast, SequenceClassifierOutputWithPast

from seqshard.errors import BatchError, UnsupportedModelError
from seqshard.loss.aggregation import Sequences, aux_loss_fraction, item_count, loss_divisor, objective_divisor
from seqshard.loss.backends.base import LogitTransform
from seqshard.loss.backends.select import select_backend
from seqshard.loss.chunks import Projection, Term
from seqshard.loss.fused import HeadSettings, predict_, summed_loss, token_statistics
from seqshard.loss.labels import IGNORE_INDEX, has_target
from seqshard.loss.local_objective import LocalObjective
from seqshard.loss.objectives import checked
from seqshard.loss.router_aux import RouterStats
from seqshard.loss.targets import Targets
from seqshard.parallel.collectives import sum_over_ranks
from seqshard.parallel.devices import on_device
from seqshard.parallel.documents import Documents
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.precision import accumulator_dtype
from seqshard.parallel.sync import BatchSync, first_failure
from seqshard.patches.arguments import DECODER_ARGUMENTS, MODEL_ARGUMENTS, ROUTED_EXPERTS, Request
from seqshard.patches.batch import Shard, checksum_of
from seqshard.patches.checks.modules import check_loss
from seqshard.patches.device_map import to_module
from seqshard.patches.routers import (
    ROUTER_FLAG,
    accumulation_steps,
    add_aux_loss,
    gather_router_logits,
    start_router_stats,
)
from seqshard.patches.state import patch_of, shadowed
from seqshard.patches.structure import head_of

Compute = Callable[[Projection], Tensor]


class Decoded(NamedTuple):
    """What the decoder gives on this rank's shard. The routers' fields are None unless they were recorded."""

    hidden: Tensor
    """[local tokens, hidden]. The head must read this, through which the load-balancing loss gets its gradient."""
    stock_output: Any
    aux_loss: Tensor | None = None
    expert_load: Tensor | None = None
    router_logits: list[Tensor] | None = None


@dataclass
class FusedOutput(CausalLMOutputWithPast):
    """`log_probs` and `entropy` are [batch, length], and 0 where a position has no target."""

    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    aux_loss: Tensor | None = None
    """The load-balancing loss, before its coefficient."""
    language_loss: Tensor | None = None
    """A mixture of experts' `loss` without the load-balancing loss."""
    expert_load: Tensor | None = None
    """[routed layers, experts]: the real tokens that each expert was given."""
    router_logits: None = None
    """Like `logits`, never gathered here."""
    metrics: dict[str, Tensor] | None = None
    """An objective's sums over the targets of all replicas."""
    token_values: Tensor | None = None
    """The value head's [batch, length]. An output is a dict too, and DDP and FSDP2 call its `values()`."""
    predictions: Tensor | None = None
    """[batch, length]: the id with the largest logit at each position, and -100 at padding."""


class Head:
    """One call's head. `forward._sharded_forward` calls these methods in this order. This one only gathers."""

    known_arguments = DECODER_ARGUMENTS
    takes_router_flag = True
    """Whether a mixture of experts may be asked for its load-balancing loss. Otherwise the flag may only be off."""
    runs_on_shard = False
    """Whether the model's head modules are given a shard, and not the full sequence."""
    is_fused = False
    """Whether it uses the weights of the model's head in the place of its logits."""
    spans_replicas = False
    """Whether the result covers all DP replicas, and not only this SP group."""

    def __init__(self, model: Any, arguments: dict[str, Any]) -> None:
        self.model, self.arguments, self._patch = model, arguments, patch_of(model)
        if self._patch.has_routers:
            self.known_arguments |= {ROUTED_EXPERTS, ROUTER_FLAG} if self.takes_router_flag else {ROUTED_EXPERTS}
        # A reference model's forward, on the same weights, is no part of the step.
        self._loads = self._patch.expert_loads if torch.is_grad_enabled() else None

    def check(self) -> None:
        """Within the batch sync, before the batch is read."""

    def prepare(self, shard: Shard, sync: BatchSync) -> None:
        """Within the batch sync, so that it may raise on one rank alone."""
        self.layout = shard.layout

    def start(self, sync: BatchSync) -> RouterStats | None:
        """Once the ranks have met, and `sync` has their counts. Gives what is to record the routers, if anything."""
        return start_router_stats(sync, with_load=False, keeps_logits=True, loads=self._loads)

    def on_shard(self, decoded: Decoded) -> Any:
        """Like the decoder, with this rank's own dropout and with the hooks watched. Gives the tensors that it made."""

    def output(self, decoded: Decoded) -> Any:
        """The same on every rank of the SP group."""
        full = type(decoded.stock_output)(
            last_hidden_state=self.layout.gather(decoded.hidden), hidden_states=self._hidden_states(decoded)
        )
        if decoded.router_logits:
            full["router_logits"] = gather_router_logits(decoded.router_logits, self.layout)
        return full

    def _hidden_states(self, decoded: Decoded) -> tuple[Tensor | None, ...] | None:
        if (layers := decoded.stock_output.hidden_states) is None:
            return None
        return tuple(None if states is None else self.layout.gather(states.squeeze(0)) for states in layers)


class FusedHead(Head):
    known_arguments = MODEL_ARGUMENTS
    runs_on_shard = is_fused = True

    def __init__(self, model: PreTrainedModel, arguments: dict[str, Any]) -> None:
        super().__init__(model, arguments)
        self._request, self._module = Request.of(arguments), model.get_output_embeddings()
        self._fields: dict[str, Any] = {}
        self.spans_replicas = self._request.loss

    def check(self) -> None:
        if self._request.loss and "objective" not in self.arguments:
            check_loss(self.model)

    def prepare(self, shard: Shard, sync: BatchSync) -> None:
        super().prepare(shard, sync)
        model, arguments, request = self.model, self.arguments, self._request
        assert shard.targets is not None
        self._targets = shard.targets.to(to_module(shard.targets.ids, self._module).device)
        self._value_head = _value_head_of(model) if request.values else None
        self._local_objective = _cut_objective(arguments, self._targets, sync)
        self._objective = objective = None if self._local_objective is None else self._local_objective.objective

        with_entropy = request.entropy or (objective is not None and objective.with_entropy)
        if isinstance(temperature := shard.temperature, Tensor):
            temperature = self._targets.at_rows(temperature)[:, None]
        settings = head_settings(model, compute_device(model), temperature, with_entropy)
        settings = replace(settings, target_count=self._targets.row_count, repeats=self._targets.repeats)
        self._settings = replace(settings, scores=self._patch.scores)

        self._num_items = float(arguments["num_items_in_batch"]) if "num_items_in_batch" in arguments else None
        is_sum = objective is not None and objective.aggregation == "token-sum"
        self._steps = accumulation_steps(arguments, loss_is_sum=is_sum)
        sync.scaling = zlib.crc32(repr((self._num_items, self._steps)).encode())
        sync.checksum = zlib.crc32(repr(request).encode(), sync.checksum)

    def start(self, sync: BatchSync) -> RouterStats | None:
        self._all_targets, self._items = sync.targets, item_count(self._objective, sync.targets, sync.sequences)
        # Here, because it may raise, and at pp > 1 only the last stage gets further than the decoder.
        if self._objective is None:
            self._divisor = loss_divisor(self._items, self._num_items)
        else:
            self._divisor = objective_divisor(self._objective, self._items, self._num_items)
        return start_router_stats(sync, with_load=self._request.loss and self._patch.has_routers, loads=self._loads)

    def on_shard(self, decoded: Decoded) -> Any:
        request, objective, fields = self._request, self._local_objective, self._fields
        module, targets, settings = self._module, self._targets, self._settings
        hidden = to_module(decoded.hidden, module)
        if self._value_head is not None:
            # FSDP2 hangs its hooks on the outputs, and a view loses those if it is changed in place.
            fields["token_values"] = self.layout.gather(_local_values(self._value_head, hidden)).clone()
        rows = targets.rows_of(hidden)
        run = partial(run_in_head, module, rows)
        if request.predictions:
            predictor = _Predictor(targets, rows, hidden)
            run, settings = partial(predictor.run, module), replace(settings, predictions=predictor.ids)
        if request.per_token or not request.loss:  # `summed_loss` would take gradients that nobody wants
            per_row = run(partial(_stacked_statistics, targets.ids, settings))
            per_token = targets.served(per_row)
            if objective is None:
                self._local_sum = -per_token[:, 0].sum()
            else:
                self._local_sum = objective.sum_of(per_token[:, 0], per_token[:, 1] if settings.with_entropy else None)
            full = targets.gather(per_row)
            fields["log_probs"] = full[..., 0].clone() if request.log_probs else None
            fields["entropy"] = full[..., 1].clone() if request.entropy else None
        elif objective is None:
            self._local_sum = run(lambda parts: summed_loss(parts, targets.ids, settings))
        else:
            self._local_sum = run(partial(objective.fused_sum, targets.ids, settings))
        if request.predictions:
            fields["predictions"] = predictor.gather()
        return fields, self._local_sum

    def output(self, decoded: Decoded) -> FusedOutput:
        fields, mesh = self._fields, self._patch.mesh
        if self._request.loss:
            if (objective := self._local_objective) is None:
                total = sum_over_ranks(self._local_sum, mesh)
            else:
                total, fields["metrics"] = _global_sums(objective, self._local_sum, self._all_targets, mesh)
            # A mean of the ranks' means would overweight those with few targets.
            loss = total / self._divisor
            fraction = aux_loss_fraction(self._items, self._num_items, self._steps)
            fields["loss"] = add_aux_loss(loss, decoded.aux_loss, self.model, fraction)
            fields["language_loss"] = loss if self._patch.has_routers else None
        fields |= {"aux_loss": decoded.aux_loss, "expert_load": decoded.expert_load}
        return FusedOutput(**fields, hidden_states=self._hidden_states(decoded))


class _Predictor:
    """The loss's chunks give the predictions of the rows with a target, and the others follow in the same call.

    The rows of a prefix tree have moved between ranks, so there all of the shard's tokens are put after them.
    """

    def __init__(self, targets: Targets, rows: Tensor, hidden: Tensor) -> None:
        self._layout, self._row_count, self._token_count = targets.layout, len(rows), len(hidden)
        if targets.layout.tree is None:
            self._features = rows
            self._others = (targets.ids == IGNORE_INDEX).nonzero_static(size=len(rows) - targets.row_count)[:, 0]
        else:
            self._features = torch.cat([rows, hidden])
            self._others = torch.arange(len(rows), len(self._features), device=rows.device)
        self.ids = targets.ids.new_empty(len(self._features))

    def run(self, head: nn.Module, compute: Compute) -> Tensor:
        def both(projection: Projection) -> Tensor:
            predict_(self.ids, projection, self._others)
            terms = [Term(features[: self._row_count], weight) for features, weight in projection.terms]
            return compute(Projection(terms, projection.bias))

        return run_in_head(head, self._features, both)

    def gather(self) -> Tensor:
        return self._layout.gather(self.ids[-self._token_count :] - IGNORE_INDEX) + IGNORE_INDEX  # it pads with 0


class LogitsHead(Head):
    known_arguments = MODEL_ARGUMENTS

    def output(self, decoded: Decoded) -> Any:
        full = super().output(decoded)
        options = {name: self.arguments[name] for name in ("logits_to_keep",) if name in self.arguments}
        output = stock_head_output(self.model, full.last_hidden_state, hidden_states=full.hidden_states, **options)
        if decoded.aux_loss is None:
            return output
        # A stock output class may lack these, and then the stock model does not give them either.
        routing = {"aux_loss": decoded.aux_loss, "router_logits": full.get("router_logits")}
        return replace(output, **{name: value for name, value in routing.items() if hasattr(output, name)})


class ClassifierHead(Head):
    takes_router_flag = False
    runs_on_shard = True

    def check(self) -> None:
        if "labels" in self.arguments:
            raise BatchError(
                "A parallelized classifier takes no labels. Build the loss from its logits, which have a row for "
                "each document, or train it on pairs with seqshard.RewardTrainer."
            )

    def start(self, sync: BatchSync) -> RouterStats | None:
        return start_router_stats(sync, with_load=False, with_aux_loss=False, loads=self._loads)

    def on_shard(self, decoded: Decoded) -> Tensor:
        module = head_of(self.model)
        self._scores = self.layout.gather(module(to_module(decoded.hidden, module)))
        return self._scores

    def output(self, decoded: Decoded) -> SequenceClassifierOutputWithPast:
        pad_id = self.model.config.get_text_config().pad_token_id
        pooled = _pooled_slots(self.layout.documents, self.arguments.get("input_ids"), pad_id)
        logits = self._scores.flatten(0, 1)[pooled.to(self._scores.device)]
        return SequenceClassifierOutputWithPast(logits=logits, hidden_states=self._hidden_states(decoded))


def head_settings(
    model: PreTrainedModel, device: torch.device, temperature: float | Tensor = 1.0, with_entropy: bool = False
) -> HeadSettings:
    patch = patch_of(model)
    transform = LogitTransform(patch.family.logit_scale(model), patch.family.logit_softcap(model), temperature)
    return HeadSettings(select_backend(patch.loss_backend, device), transform, with_entropy)


def compute_device(model: PreTrainedModel) -> torch.device:
    """Where the model computes. FSDP2 may keep its shards on the host between calls."""
    weight = next(model.get_output_embeddings().parameters(), None)
    return weight.device if type(weight) is nn.Parameter else patch_of(model).mesh.device


def _cut_objective(arguments: dict[str, Any], targets: Targets, sync: BatchSync) -> LocalObjective | None:
    if "objective" not in arguments:
        return None
    documents, mesh = targets.layout.documents, targets.layout.mesh
    objective = checked(arguments["objective"], documents.shape)
    # Each SP rank has the full batch, so a sequence's length takes no collective.
    sequences = Sequences(
        documents.starts.cumsum(0) - 1, has_target(documents, arguments.get("labels"), arguments.get("shift_labels"))
    )
    tensors = {name: sequences.at_targets(name, documents.real(values)) for name, values in objective.tensors.items()}
    sync.sequences = sequences.count if mesh.sp_rank == 0 else 0
    sync.objective = 1 + zlib.crc32(repr(objective.settings()).encode())
    marks = [torch.tensor(len(tensors)), *(tensors[name] for name in sorted(tensors))]
    sync.checksum = checksum_of(marks, sync.checksum)
    sp_group = mesh.sp_group if mesh.sp_size > 1 else None
    return LocalObjective(objective, tensors, sequences, targets.tokens, targets.served(targets.ids), sp_group)


def _global_sums(
    local: LocalObjective, local_sum: Tensor, targets: int, mesh: Mesh
) -> tuple[Tensor, dict[str, Tensor]]:
    """The summed loss and the metrics of all ranks. The same collective tells if the function failed on one."""
    metrics = local.close()
    failed = metrics.new_full((1,), local.error is not None)
    sums = sum_over_ranks(torch.cat([local_sum.double()[None], failed, metrics]), mesh)
    failure = first_failure(local.error, mesh.stage_group) if mesh.stage_size > 1 and sums[1] else None
    if local.error is not None:
        raise local.error
    if failure is not None:
        raise BatchError("The objective failed on rank {}: {}".format(*failure))
    named = dict(zip(local.objective.metrics, sums.detach()[2:], strict=True))
    return sums[0].to(local_sum.dtype), {"targets": metrics.new_full((), targets), **named}


def _stacked_statistics(targets: Tensor, settings: HeadSettings, projection: Projection) -> Tensor:
    """[rows, 1 or 2]: log-probs and perhaps entropy, as the one tensor that a head's hooks expect."""
    return torch.stack([part for part in token_statistics(projection, targets, settings) if part is not None], 1)


def _pooled_slots(documents: Documents, ids: Tensor | None, pad_id: int | None) -> Tensor:
    """As in the stock model: each document's last token that is not the pad token, or else its first."""
    places = torch.arange(len(documents.slots))
    eligible = places if ids is None or pad_id is None else places * (documents.real(ids) != pad_id)
    last = places[documents.starts].scatter_reduce(0, documents.starts.cumsum(0) - 1, eligible, "amax")
    return documents.slots[last]


def _value_head_of(model: PreTrainedModel) -> nn.Module:
    if not isinstance(head := getattr(model, "value_head", None), nn.Module):
        raise BatchError(
            f"output_values needs a value head, but this {type(model).__name__} has none. "
            "Set model.value_head = nn.Linear(hidden_size, 1) before the model is wrapped."
        )
    return head


def _local_values(value_head: nn.Module, hidden: Tensor) -> Tensor:
    """[local tokens], in at least fp32."""
    # A trained head may be kept wider than a frozen model. FSDP2's shards do not show the dtype that it computes in.
    if not isinstance(value_head, FSDPModule):
        weight = [*value_head.parameters()][-1]
        # No device_map names this head, so no hook brings it its input. ZeRO-3's weights are empty between calls.
        hidden = hidden.to(weight.device if weight.numel() else hidden.device, weight.dtype)
    with on_device(hidden.device):
        values = value_head(hidden).squeeze(1)
    return values.to(accumulator_dtype(values.dtype))


def run_in_head(head: nn.Module, hidden: Tensor, compute: Compute) -> Tensor:
    """Call `head`, but with `compute` of its weights as its forward.

    FSDP2 and ZeRO-3 gather a weight only during its module's call, and hang their backward hooks on
    what that call returns.
    """
    computed = []

    def forward(hidden: Tensor) -> Tensor:
        computed.append(_project(head, compute, hidden))
        return computed[-1]

    with shadowed(head, "forward", forward), on_device(hidden.device):
        returned = head(hidden)
    # FSDP2's `output_dtype` is meant for logits, and would round a loss. Its hooks are on what it was given.
    is_rounded = isinstance(head, FSDPModule) and returned.dtype != computed[-1].dtype
    return computed[-1] if is_rounded else returned


def _project(head: Any, compute: Compute, hidden: Tensor) -> Tensor:
    # By name, so that peft is not imported.
    kind = {f"{cls.__module__}.{cls.__name__}" for cls in type(head).__mro__}
    if "peft.utils.other.ModulesToSaveWrapper" in kind:
        active = [] if head.disable_adapters else head.active_adapters
        saved = [head.modules_to_save[name] for name in active if name in head.modules_to_save]
        return run_in_head(saved[0] if saved else head.original_module, hidden, compute)
    if "peft.tuners.lora.layer.Linear" in kind:
        return _run_in_all(_lora_parts(head, hidden), compute)
    if "peft.utils.other.TrainableTokensWrapper" in kind:
        return run_in_head(head.token_adapter, hidden, compute)
    if "peft.tuners.trainable_tokens.layer.TrainableTokensLayer" in kind:
        return _with_trained_tokens(head, compute, hidden)
    return compute(Projection([Term(hidden, _plain_weight(head))], head.bias))


def _plain_weight(head: Any) -> Tensor:
    forward = type(head).forward
    # Ergo's differs only in the dtype of its logits.
    is_linear = forward is nn.Linear.forward or forward.__qualname__ == "ErgoLinearWithFP32Output.forward"
    if not is_linear or not _is_plain(head.weight):
        raise UnsupportedModelError(
            f"The head ({type(head).__name__}) is not a linear layer with a plain floating-point weight, so the "
            "fused head cannot use it. Leave the head out of quantisation and tensor parallelism, and train it "
            "in full, by modules_to_save, by trainable_token_indices or by plain LoRA."
        )
    return head.weight


def _is_plain(weight: Tensor) -> bool:
    # Quantised weights and DTensors take over their own operations.
    return weight.is_floating_point() and weight.element_size() > 1 and type(weight) in (Tensor, nn.Parameter)


def _with_trained_tokens(head: Any, compute: Compute, hidden: Tensor) -> Tensor:
    """The base layer's weight, with the rows that PEFT trains in the place of its own."""
    if head.disable_adapters and head.merged:
        head.unmerge()
    if head.disable_adapters or head.merged:
        return run_in_head(head.base_layer, hidden, compute)
    _plain_weight(head.base_layer)
    return compute(Projection([Term(hidden, head.get_merged_weights(head.active_adapters))], head.base_layer.bias))


def _lora_parts(head: Any, hidden: Tensor) -> list[tuple[nn.Module, Tensor]]:
    """The linear layers whose outputs add up to the logits, each with its input."""
    if head.disable_adapters and head.merged:
        head.unmerge()
    parts = [(head.base_layer, hidden)]
    for name in [] if head.disable_adapters or head.merged else head.active_adapters:
        if name not in head.lora_A:
            continue
        down, up = head.lora_A[name], head.lora_B[name]
        if name in head.lora_variant or up.bias is not None:
            raise UnsupportedModelError(
                f"The head's adapter {name!r} is not plain LoRA, so the fused head cannot use it. "
                "Leave the head out of target_modules, or turn off DoRA, other variants and lora_bias."
            )
        parts.append((up, down(head.lora_dropout[name](hidden.to(down.weight.dtype))) * head.scaling[name]))
    return parts


def _run_in_all(parts: list[tuple[nn.Module, Tensor]], compute: Compute) -> Tensor:
    """Nest the parts' calls, so that all their weights are gathered at once. Only the first has a bias."""

    def with_the_rest(first: Projection) -> Tensor:
        return _run_in_all(parts[1:], lambda rest: compute(Projection([*first.terms, *rest.terms], first.bias)))

    return run_in_head(*parts[0], with_the_rest if parts[1:] else compute)


def stock_head_output(model: PreTrainedModel, hidden: Tensor, **arguments: Any) -> Any:
    """The stock forward's output for these final hidden states, without running the decoder."""
    hidden = to_module(hidden, model.get_output_embeddings())
    if isinstance(kept := arguments.get("logits_to_keep"), Tensor):
        arguments["logits_to_keep"] = kept.to(hidden.device)
    output = _DecoderOutput(last_hidden_state=hidden, hidden_states=arguments.pop("hidden_states", None))
    decoder, owner, name = patch_of(model).family.decoder(model), model, model.base_model_prefix
    if model.base_model is model:  # Llama 4's base_model_prefix names none of its children
        places = ((parent, name, child) for parent in model.modules() for name, child in parent.named_children())
        owner, name = next((parent, name) for parent, name, child in places if child is decoder)
    stand_in = _DecoderStandIn(getattr(owner, name), decoder, output)
    if patch_of(model).has_routers:
        arguments[ROUTER_FLAG] = False
    with shadowed(owner, name, stand_in), on_device(hidden.device):
        return type(model).forward(model, inputs_embeds=hidden, return_dict=True, **arguments)


class _DecoderOutput:
    """Serves for any decoder's output class: the fields that it was not given are None."""

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def __getattr__(self, name: str) -> Any:
        return self._fields.get(name)

    def __getitem__(self, index: int) -> Any:
        return list(self._fields.values())[index]


class _DecoderStandIn:
    def __init__(self, base_model: nn.Module, decoder: nn.Module, output: _DecoderOutput) -> None:
        self._base_model, self._decoder, self._output = base_model, decoder, output

    def __call__(self, *args: Any, **kwargs: Any) -> _DecoderOutput:
        return self._output

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._base_model, name)
        return self if attribute is self._decoder else attribute
