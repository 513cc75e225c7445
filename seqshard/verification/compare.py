"""Run one check on the ranks of a mesh: in fp32, and again in fp64 where an error may be rounding."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cache
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seqshard.errors import UnsupportedModelError, reason, shortened
from seqshard.mixers.attention.schemes import FORCED
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.sync import BatchSync, from_all_ranks, from_first_rank, raise_on_all_ranks
from seqshard.patches.attention import AttentionConfig
from seqshard.patches.batch import count_batch
from seqshard.patches.dropout import Dropout
from seqshard.patches.experts import average_expert_gradients, own_gradient_reduction, split_weights
from seqshard.patches.families.base import VisionFamily
from seqshard.patches.state import patch_of, shadowed
from seqshard.patches.structure import transformers_model
from seqshard.patches.vision.encoder import NOUNS, host_within
from seqshard.verification.cases import Case, cases
from seqshard.verification.documents import LARGE, SMALL, Writer
from seqshard.verification.reference import Step, gradients_of, stock_step
from seqshard.verification.subject import Subject
from seqshard.verification.verdict import LOSS_LIMIT, Comparison, Verdict

_GRADIENT_LIMIT, _DELTA_NET_LIMIT = 5e-5, 5e-4
# Some gradients are 0 in exact arithmetic (softmax ignores a key bias), and only rounding in fp32.
_NEGLIGIBLE = 1e-6
# Up to this many times the gradients' limit, an error may be fp32's rounding: in a sum that nearly cancels, or under
# a square root near 0, as in Qwen4's n-gram gate. The same batch in fp64 then tells.
_MOST_ROUNDING = 100
# That run has none of the kernels. So in fp32, seqshard may be only this many times as far from it as the stock model.
_MOST_OVER_STOCK = 10
_MISCOUNTED = re.compile(r"features and .*tokens do not match")


class StockError(Exception):
    """The stock model fails, with no part of seqshard on it."""


class MismatchError(Exception):
    """A fault that has a plainer cause than a number beyond its limit."""


def compare(mesh: Mesh, subject: Subject) -> Verdict:
    """The same on every rank."""
    try:
        pair = _Pair(mesh, subject)
        writer = Writer(subject.config, pair.patch.family, subject.media)
        pair.check_token_counts(writer)
        comparisons = tuple(_comparisons(pair, writer, mesh, subject))
    except UnsupportedModelError as error:
        return Verdict("refused", str(error))
    except StockError as error:
        if _MISCOUNTED.search(str(error)):
            return Verdict("mismatch", f"its family counts other tokens than the stock model. {error}")
        return Verdict("not checkable", str(error))
    except MismatchError as error:
        return Verdict("mismatch", str(error))
    media = tuple(NOUNS[kind] for kind in writer.encoders)
    if failed := [comparison.batch for comparison in comparisons if not comparison.passed]:
        why = f"the loss or a gradient is not one process's ({', '.join(failed)}). Do not train it with seqshard."
        why += " To see whether the cause is expert parallelism, pass --ep 1." * (mesh.ep_size > 1)
        return Verdict("mismatch", why, comparisons, media=media, ep=mesh.ep_size)
    why = "the loss and every gradient are one process's, within the limits."
    why += f" The routed experts were split over {mesh.ep_size} ranks." * (mesh.ep_size > 1)
    if not media and subject.config.get_text_config() is not subject.config:
        why += " It was checked on text only."
    return Verdict("exact", why, comparisons, media=media, ep=mesh.ep_size)


def lack_of_memory(weights: int, dtype: torch.dtype, ranks: int, device: str) -> str | None:
    """Why a check does not fit this machine's memory, if so. A host that runs out of it may freeze.

    Each rank holds weights and gradients, and rank 0 also the reference's. Those in fp64 join the fp32 ones.
    """
    size = 4 if dtype == torch.float32 else 4 + dtype.itemsize
    needed = size * weights * (2 * ranks + 2 if device == "cpu" else ranks + 1)
    if needed <= (memory := psutil.virtual_memory().total):
        return None
    return (
        f"Its {weights:,} weights need {needed / 2**30:,.0f} GiB on {ranks} ranks, and this machine has "
        f"{memory / 2**30:,.0f}."
    )


@contextmanager
def as_stock_error(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise StockError(f"{what} ({summary(error)}).") from error


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {shortened(reason(error), 200)}"


def _comparisons(pair: "_Pair", writer: Writer, mesh: Mesh, subject: Subject) -> Iterator[Comparison]:
    wide = cache(lambda: _in_fp64(pair, mesh, subject))
    for case, scheme in pair.runs(cases(writer, subject.length, pair.patch)):
        comparison = pair.compare(case, scheme)
        error = max(comparison.loss_error, comparison.gradient_error)
        if not comparison.passed and error < _MOST_ROUNDING * pair.limit:
            in_fp64 = wide()
            with StayInFp64():
                again = in_fp64.compare(case, scheme)
            if not again.passed or from_first_rank(dist.get_rank() == 0 and pair.rounds_like_stock(in_fp64)):
                comparison = replace(comparison, in_fp64=again)
        yield comparison


def _in_fp64(pair: "_Pair", mesh: Mesh, subject: Subject) -> "_Pair":
    with raise_on_all_ranks(StockError):
        if lack := lack_of_memory(pair.weights, torch.float64, mesh.world_size, mesh.device.type):
            raise StockError(f"An error may be rounding, which only a run in fp64 can tell. {lack} {subject.smaller}")
    return _Pair(mesh, subject.without_kernels(), torch.float64)


class _Pair:
    """The parallelized model, and on rank 0 the stock one with the same weights."""

    def __init__(self, mesh: Mesh, subject: Subject, dtype: torch.dtype = torch.float32) -> None:
        with raise_on_all_ranks(StockError), as_stock_error("The stock model cannot be built"):
            model = subject.stock_model(mesh.device, dtype)
            self._stock = deepcopy(model) if dist.get_rank() == 0 else None
        self.weights = sum(weight.numel() for weight in model.parameters())
        self._model, self._device, self._dtype = subject.parallelized(model, mesh), mesh.device, dtype
        if mesh.ep_size > 1 and not split_weights(self._model):
            raise MismatchError(f"at ep={mesh.ep_size}, no weight of the model was split.")
        self.patch = patch_of(transformers_model(model))
        # What the config does not set, such as an adapter's. With any dropout left, no prefix would be shared.
        self._dropout = Dropout(nn.ModuleList(one for one in (model, self._stock) if one is not None), True)
        self._case: Case | None = None
        self._expected = self._actual = Step(0.0, {})
        """The latest batch's, on rank 0."""
        has_delta_net = any("DeltaNet" in type(module).__name__ for module in model.modules())
        self.limit = _DELTA_NET_LIMIT if has_delta_net else _GRADIENT_LIMIT

    @torch.no_grad()
    def check_token_counts(self, writer: Writer) -> None:
        """Some stock models would take too few placeholders without a word, and drop the features that are over."""
        host = host_within(transformers_model(self._model))
        for kind, encoder in writer.encoders.items():
            examples = (encoder.items(writer.medium(kind, size)) for size in (SMALL, LARGE))
            for counted, items in {sum(item.work.tokens for item in items): items for items in examples}.items():
                with raise_on_all_ranks(StockError), as_stock_error(f"The encoder fails on a random {NOUNS[kind]}"):
                    made = len(encoder.encode(host, items, torch.empty(0, device=self._device))[0])
                if made != counted:
                    raise MismatchError(
                        f"{type(self.patch.family).__name__} counts {counted} tokens for a random {NOUNS[kind]}, and "
                        f"the model's encoder gives {made}. Correct the family's image_tokens, or its encoder's work."
                    )

    def runs(self, batches: Iterator[Case]) -> Iterator[tuple[Case, str | None]]:
        """Each batch with the user's `exchange`, and some again with a forced scheme."""
        for case in batches:
            yield case, None
            if case.in_each_scheme and self._chooses_schemes():
                yield from ((case, scheme) for scheme in FORCED)

    def _chooses_schemes(self) -> bool:
        """After a forward, which shows whether any layer goes through attention's exchange."""
        configs = (vars(module).get("config") for module in self._model.modules())
        attends = any(isinstance(config, AttentionConfig) and config.last_call for config in configs)
        return attends and self.patch.exchange == "auto" and self.patch.mesh.sp_size > 1

    def compare(self, case: Case, scheme: str | None) -> Comparison:
        is_new, self._case = case is not self._case, case
        case = case.of_replica(self.patch.mesh.dp_rank).to(self._device, self._dtype)
        self._actual = Step(0.0, {})
        exchange = shadowed(self.patch, "exchange", scheme or self.patch.exchange)
        with self._dropout.off(), exchange, _frozen(() if case.with_encoders else self._trained_in_encoders()):
            with (
                raise_on_all_ranks(StockError),
                as_stock_error(f"The stock model fails on the documents of the {case.name} batch"),
            ):
                if is_new and self._stock is not None:
                    self._expected = Step(0.0, {})  # frees the last batch's gradients
                    self._expected = stock_step(self._stock, case.documents, self.patch.has_routers)
            losses, gradients = self._sharded_step(case)
            self._actual = Step(losses[0], gradients)
            if fault := from_first_rank(self._wrongly_frozen()):
                raise MismatchError(f"{fault} has a gradient in the stock model, but seqshard has frozen it.")
            case = replace(case, name=f"{case.name} ({scheme})") if scheme else case
            comparison: Any = self._comparison(case, losses) if dist.get_rank() == 0 else None
        return from_first_rank(comparison)

    def _trained_in_encoders(self) -> list[nn.Parameter]:
        family, model = self.patch.family, transformers_model(self._model)
        weights = family.encoder_weights(model) if isinstance(family, VisionFamily) else ()
        return [weight for weight in weights if weight.requires_grad]

    def _wrongly_frozen(self) -> str | None:
        frozen = self._expected.gradients.keys() - self._actual.gradients.keys()
        return min((name for name in frozen if self._expected.gradients[name].any()), default=None)

    def _comparison(self, case: Case, losses: list[float]) -> Comparison:
        errors = _errors(self._actual.gradients, self._expected.gradients, self.limit)
        worst, error = max(errors.items(), key=lambda item: item[1], default=("", 0.0))
        loss_error = max(_or_infinite(abs(loss - self._expected.loss)) for loss in losses)
        found = losses[0], loss_error, worst if error else "", error, self.limit
        return Comparison(case.name, case.tokens, *found, shared=self._shared_tokens(case))

    def _shared_tokens(self, case: Case) -> int:
        sync = BatchSync(self.patch.mesh, all_replicas=False)
        return sum(count_batch(transformers_model(self._model), case.batch, sync).shared)

    def rounds_like_stock(self, wide: "_Pair") -> bool:
        """On the latest batch, measured from the stock model in fp64."""
        exact = wide._expected

        def distances(step: Step) -> tuple[float, float]:
            return abs(step.loss - exact.loss), max(_errors(step.gradients, exact.gradients, self.limit).values())

        each = zip(distances(self._actual), distances(self._expected), (LOSS_LIMIT, self.limit), strict=True)
        return all(ours <= max(limit, _MOST_OVER_STOCK * stock) for ours, stock, limit in each)

    def _sharded_step(self, case: Case) -> tuple[list[float], dict[str, Tensor]]:
        """Each rank's loss, and on rank 0 the gradients, averaged as `Trainer` would."""
        self._model.zero_grad()
        with own_gradient_reduction(self._model):
            loss = self._model(**case.batch, **({"output_router_logits": True} if self.patch.has_routers else {})).loss
            loss.backward()
        gradients = gradients_of(self._model)
        losses, reached = zip(*from_all_ranks((loss.item(), set(gradients))), strict=True)
        if uneven := set.union(*reached) - set.intersection(*reached):
            raise MismatchError(f"{min(uneven)} has a gradient on only some ranks, so DDP would wait for it.")
        if idle := {name for name, one in self._model.named_parameters() if one.requires_grad} - gradients.keys():
            raise MismatchError(
                f"{min(idle)} is left to train, but has no gradient in the {case.name} batch, so DDP would wait for it."
            )
        experts = self._expert_gradients()
        for gradient in (gradients[name] for name in gradients if name not in experts):
            dist.reduce(gradient.div_(len(losses)), 0)
        return list(losses), gradients | experts

    def _expert_gradients(self) -> dict[str, Tensor]:
        """Of the split weights, in their full shapes on rank 0."""
        average_expert_gradients(self._model)
        mesh, full = self.patch.mesh, {}
        for name, weight in split_weights(self._model).items():
            if weight.grad is not None:
                own = weight.grad.contiguous()
                parts = [torch.empty_like(own) for _ in range(mesh.ep_size)] if dist.get_rank() == 0 else None
                if dist.get_rank() < mesh.ep_size:
                    dist.gather(own, parts, 0, mesh.ep_group)
                full[name] = torch.cat(parts) if parts else own
        return full


@contextmanager
def _frozen(weights: Sequence[nn.Parameter]) -> Iterator[None]:
    for weight in weights:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)


def _errors(actual: dict[str, Tensor], expected: dict[str, Tensor], limit: float) -> dict[str, float]:
    """Relative, in the L2 norm. A gradient that should be negligible is at its `limit` when it stops being so."""
    norms = {name: gradient.norm().item() for name, gradient in expected.items()}
    floor, errors = _NEGLIGIBLE * max(norms.values(), default=0), {}
    for name in actual | expected:
        ours = actual.get(name, torch.zeros(()))
        if norms.get(name, 0) <= floor:
            error = limit * ours.norm().item() / floor if floor else (math.inf if ours.any() else 0.0)
        else:
            error = (ours - expected[name]).norm().item() / norms[name]
        errors[name] = _or_infinite(error)
    return errors


def _or_infinite(error: float) -> float:
    """No comparison with NaN is true, so `max` could pass over one."""
    return math.inf if math.isnan(error) else error


class StayInFp64(TorchFunctionMode):
    """Keeps a model in fp64 throughout, where transformers casts to fp32 for norms, softmax and the loss."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(
            *map(_fp64_for_fp32, args), **{name: _fp64_for_fp32(value) for name, value in (kwargs or {}).items()}
        )


def _fp64_for_fp32(value: Any) -> Any:
    return torch.float64 if value is torch.float32 else value
