"""The cheapest choice that fits, and the longest length at which one does."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress, product
from math import inf
from typing import Any

from seqshard.errors import UnsupportedModelError
from seqshard.plan.batch import Batch
from seqshard.plan.choices import MOST_TOKENS, SHARDINGS, Choice, PlanError, Question
from seqshard.plan.dry_run import DryRuns
from seqshard.plan.encoding import Encoding
from seqshard.plan.memory import RankMemory, least_memory, rank_memory
from seqshard.plan.meta_model import MetaModel
from seqshard.plan.refusals import ep_refusal, refusal
from seqshard.plan.rollouts import Rollout, rollout_of
from seqshard.plan.step_time import StepTime, Traces, seconds_for_a_token, step_time
from seqshard.plan.traffic import Sent, Traffic, step_traffic

TILE_TOKENS = 4096
SHORTEST = 256
_MICRO_BATCHES_FOR_A_STAGE = 4
_SECANTS = 10


@dataclass(frozen=True)
class Plan:
    length: int
    batch: Batch
    choice: Choice
    memory: RankMemory
    traffic: Traffic
    ulysses: Sent
    """What `traffic.sp` would be with `model.exchange: all_to_all`."""
    time: StepTime
    encoding: Encoding | None
    rollout: Rollout | None


@dataclass(frozen=True)
class Answer:
    found: Plan | None
    """At the length that was asked for, or else at the longest that fits."""
    missed: Plan | None
    """If what was asked for does not fit, the choice that comes nearest."""
    is_longest: bool
    limit: str | None = None
    """What other than memory keeps the rows from being longer."""


class Planner:
    def __init__(self, question: Question, on_gpu: bool = True) -> None:
        self.question, self.meta_model = question, MetaModel(question.recipe, question.media_share)
        self.runs = DryRuns(self.meta_model, on_gpu, question.groups, question.cluster)
        self._bounds = self.runs.as_bounds()
        rows = self.runs.groups.count * self.runs.groups.size
        if 2 * rows > MOST_TOKENS:
            raise PlanError(
                f"A batch has {rows:,} rows, and a planned one may have 16M tokens. Lower train.batch_size."
            )
        self.limit = min(self.meta_model.position_limit or MOST_TOKENS, MOST_TOKENS // rows)
        """The longest length that the model, or else the plan, can take."""
        self._allows = cache(self._model_allows)
        self._least = cache(lambda strategy: least_memory(self.runs, question.cluster, strategy))
        self._eps = self._accepted_eps()
        self._strategies = self._accepted_strategies()

    def answer(self, length: int | None) -> Answer:
        """For rows of this length, or of the longest."""
        is_learned = self.limit == self.meta_model.position_limit
        cause = "the model has learned no more positions" if is_learned else "a planned batch may have 16M tokens"
        if length is not None and length > self.limit:
            raise PlanError(f"--length may be {self.limit:,} at most: {cause}. Lower it.")
        if length is not None and (found := self.cheapest(length)):
            return Answer(found, None, is_longest=False)
        found = self.longest()
        missed = None if found and length is None else self._nearest(length or min(SHORTEST, self.limit))
        return Answer(found, missed, is_longest=True, limit=cause if found and found.length == self.limit else None)

    def cheapest(self, length: int) -> Plan | None:
        best: tuple[float, Choice] | None = None
        per_node = self.question.cluster.gpus_per_node
        for sp in sorted(
            {strategy.sp for strategy in self._roomy_strategies()}, key=lambda sp: (per_node % sp > 0, sp)
        ):
            strategies = [strategy for strategy in self._roomy_strategies() if strategy.sp == sp]
            # A group spans nodes only if no other fits, or to do without ep.
            if best is not None and per_node % sp and not per_node % best[1].sp:
                strategies = [strategy for strategy in strategies if strategy.ep == 1 < best[1].ep]
                if not strategies:
                    break
            untiled = Traces(self.runs.trace(length, self._plainest(strategies[0])))
            choices = [choice for strategy in strategies for choice in self._with_memory_options(strategy, length)]
            costs = {one: seconds_for_a_token(self.meta_model, self.question, one, untiled) for one in choices}
            # A larger group only exchanges more.
            if best is not None and min(costs.values()) >= best[0]:
                break
            hopeful = cache(partial(self._may_fit, length))
            for choice in sorted(choices, key=costs.__getitem__):
                if best is not None and costs[choice] >= best[0]:
                    break
                if hopeful(choice.strategy) and (fitted := self._fitted(length, choice))[0] <= 1:
                    found = self.cost(length, fitted[1]), fitted[1]
                    best = min(best or found, found, key=lambda pair: pair[0])
        return None if best is None else self.plan(length, best[1])

    def longest(self) -> Plan | None:
        """To within 2% and `SHORTEST` tokens."""
        strategies = self._roomy_strategies()
        # Of those that hold the same weights, the largest group has the fewest tokens on a rank.
        widest = {
            (strategy.pp, strategy.sharding, strategy.ep, strategy.shard_size, strategy.offload_optimizer): strategy
            for strategy in sorted(strategies, key=lambda strategy: strategy.sp)
        }
        fits, found = 0, None
        # The longer the rows, the more the dispatched ones outweigh what ep saves.
        for strategy in sorted(widest.values(), key=lambda strategy: (strategy.pp, strategy.ep, self._least(strategy))):
            if (length := self._longest_with(strategy, fits)) > fits:
                fits, found = length, strategy
        if found is None:
            return None
        # Smaller groups would only be tried in vain.
        with_all, self._strategies = (
            self._strategies,
            [strategy for strategy in self._strategies if strategy.sp == found.sp],
        )
        try:
            return self.cheapest(fits)
        finally:
            self._strategies = with_all

    def plan(self, length: int, choice: Choice) -> Plan:
        cluster, trace = self.question.cluster, self.runs.trace(length, choice)
        memory = rank_memory(self.runs, cluster, length, choice)
        forced = self.runs.trace(length, choice, "all_to_all") if choice.sp > 1 else trace
        traffic, ulysses = (step_traffic(self.meta_model, one, cluster, choice) for one in (trace, forced))
        time = step_time(self.meta_model, cluster, choice, self._traces(length, choice), choice.micro_batches)
        rollout = rollout_of(self.runs, length, choice)
        return Plan(length, trace.batch, choice, memory, traffic, ulysses.sp, time, trace.encoding, rollout)

    def cost(self, length: int, choice: Choice) -> float:
        return seconds_for_a_token(self.meta_model, self.question, choice, self._traces(length, choice))

    def _traces(self, length: int, choice: Choice) -> Traces:
        own = self.runs.trace(length, choice)
        is_plain = not choice.tile_tokens and choice.ep == 1
        return Traces(own) if is_plain else Traces(self.runs.trace(length, self._plainest(choice)), own)

    def load(self, length: int, choice: Choice, runs: DryRuns | None = None) -> float:
        """The fuller of a GPU and a host, as a share of its memory."""
        cluster = self.question.cluster
        memory = rank_memory(runs or self.runs, cluster, length, choice)
        overflows = memory.host > cluster.host_memory
        return max(memory.total / cluster.gpu_memory, memory.host / max(cluster.host_memory, 1) if overflows else 0)

    def _nearest(self, length: int) -> Plan:
        """The choice that comes nearest to fitting, of those with the least weights and state on a rank."""
        strategies = self._roomy_strategies() or self._strategies
        strategy = min(strategies, key=lambda strategy: (self._least(strategy), -strategy.sp))
        choices = (self._within_host(length, choice, self.runs) for choice in self._leanest(strategy, length))
        return self.plan(length, min(choices, key=partial(self.load, length)))

    def _leanest(self, strategy: Choice, length: int) -> list[Choice]:
        """With tiles and without, since they may cost more than they save, in fp32 sums."""
        return [*{choice.tile_tokens: choice for choice in self._with_memory_options(strategy, length)}.values()][::-1]

    def _may_fit(self, length: int, strategy: Choice) -> bool:
        """A dry run with tiles takes longest, and so comes last."""
        choices = (self._within_host(length, one, self._bounds) for one in reversed(self._leanest(strategy, length)))
        return any(self.load(length, choice, self._bounds) <= 1 for choice in choices)

    def _load(self, length: int, strategy: Choice) -> float:
        """Of the leanest memory options, or the first that fit."""
        least = inf
        for choice in self._leanest(strategy, length):
            if (least := min(least, self._fitted(length, choice)[0])) <= 1:
                break
        return least

    def _fitted(self, length: int, choice: Choice) -> tuple[float, Choice]:
        """The load and the choice, within the host. A load above 1 may be a bound, which spares a run for each ep."""
        for runs in (self._bounds, self.runs) if choice.ep > 1 else (self.runs,):
            fitted = self._within_host(length, choice, runs)
            if (load := self.load(length, fitted, runs)) > 1:
                break
        return load, fitted

    def _longest_with(self, strategy: Choice, known: int) -> int:
        """Or `known`, if this strategy does not beat it."""
        low, high, length = known, self.limit + 1, min(_next_length(known), self.limit)
        points = [(0, self._least(strategy).gpu / self.question.cluster.gpu_memory)]
        while low < length < high:
            points.append((length, self._load(length, strategy)))
            low, high = (length, high) if points[-1][1] <= 1 else (low, length)
            # The load is nearly linear in the length, so a few secants find where it is 1. Bisection is the fallback.
            (before, earlier), (_, load) = points[-2:]
            guess = length + (1 - load) * (length - before) / (load - earlier) if load != earlier else inf
            if len(points) > _SECANTS or not low <= guess < high:
                guess = (low * high) ** 0.5
            length = min(max(_round_length(min(guess, 64 * low)), _next_length(low)), self.limit)
            if low == known:
                break
        return low

    def _within_host(self, length: int, choice: Choice, runs: DryRuns) -> Choice:
        """With as large a share of the layers offloaded as the host has room for."""
        cluster = self.question.cluster

        def overflows(share: float) -> bool:
            return rank_memory(runs, cluster, length, replace(choice, offload=share)).host > cluster.host_memory

        if not choice.offload or "offload" in self.question.pinned or not overflows(choice.offload):
            return choice
        fitting = bisect_left(range(1, 100), True, key=lambda percent: overflows(percent / 100))
        return replace(choice, offload=fitting / 100 or False)

    def _roomy_strategies(self) -> list[Choice]:
        cluster, needs = self.question.cluster, map(self._least, self._strategies)
        is_roomy = (least.gpu < cluster.gpu_memory and least.host <= cluster.host_memory for least in needs)
        return list(compress(self._strategies, is_roomy))

    def _accepted_strategies(self) -> list[Choice]:
        why = cache(partial(refusal, self.meta_model))
        refusals = {one: why(one.placement) for one in self._all_strategies()}
        if all(refusals.values()):
            raise PlanError(next(iter(refusals.values())))
        return [strategy for strategy, refused in refusals.items() if not refused]

    def _all_strategies(self) -> Iterator[Choice]:
        gpus, recipe, pinned = self.question.cluster.gpus, self.question.recipe, self.question.pinned
        sizes = [size for size in range(1, gpus + 1) if gpus % size == 0]
        may_split = not recipe.is_online and recipe.train.mixed_precision != "fp16"
        for pp in self._options("pp", sizes if may_split else [1]):
            shardings = self._options("sharding", SHARDINGS if pp == 1 else ["ddp"])
            groups = [sp for sp in self._options("sp", sizes) if gpus % (sp * pp) == 0]
            eps = [ep for ep in self._eps if gpus % (ep * pp) == 0]
            try:
                if groups and eps:
                    self.meta_model.stages(pp)
            except ValueError as error:
                if "pp" in pinned or pp == 1:
                    raise PlanError(str(error)) from None
                continue
            micro_batches = pinned.get("micro_batches", 1 if pp == 1 else _MICRO_BATCHES_FOR_A_STAGE * pp)
            for sharding in shardings:
                for ep, size, offloads, sp in product(
                    eps, self._shard_sizes(sharding), self._optimizer_offloads(sharding), groups
                ):
                    mesh, state = (gpus // (sp * pp), sp, pp), {"offload_optimizer": offloads, "shard_size": size}
                    yield Choice(*mesh, sharding, micro_batches=micro_batches, ep=ep, **state)

    def _accepted_eps(self) -> list[int]:
        gpus, experts = self.question.cluster.gpus, self.meta_model.expert_count or 1
        sizes = self._options("ep", (size for size in range(1, experts + 1) if gpus % size == experts % size == 0))
        refusals = {ep: ep_refusal(self.meta_model, ep, gpus) for ep in sizes}
        if all(refusals.values()):
            raise PlanError(refusals[sizes[0]])
        return [ep for ep in sizes if not refusals[ep]]

    def _shard_sizes(self, sharding: str) -> list[int | None]:
        """HSDP shards over one node, or over several if that leaves at least two replicas."""
        cluster = self.question.cluster
        if sharding != "hsdp":
            return [None]
        in_nodes = range(cluster.gpus_per_node, cluster.gpus, cluster.gpus_per_node)
        sizes = [size for size in in_nodes if size > 1 and cluster.gpus % size == 0]
        sizes = [size for size in sizes if size % self.question.pinned.get("ep", 1) == 0]
        return self._options("shard_size", sizes or [cluster.gpus] * ("sharding" in self.question.pinned))

    def _optimizer_offloads(self, sharding: str) -> list[bool]:
        """The values of `offload_optimizer` that are worth a try with this sharding."""
        cluster, pinned = self.question.cluster, self.question.pinned
        values = self._options("offload_optimizer", [False, True] if cluster.host_memory else [False])
        if "sharding" in pinned or sharding == "ddp":
            return values
        # One GPU shards nothing. An offloaded ZeRO saves no more than FSDP2.
        return [offloads for offloads in values if (sharding == "fsdp2" if offloads else cluster.gpus > 1)]

    def _with_memory_options(self, strategy: Choice, length: int) -> Iterator[Choice]:
        """For each size of tile, the most frugal comes last."""
        has_tiles = self.runs.batch(length).computed > TILE_TOKENS * strategy.sp
        for tile_tokens, checkpointing, keep_attention, offload in product(
            self._allowed_options("tile_tokens", [None, TILE_TOKENS] if has_tiles else [None]),
            self._allowed_options("checkpointing", [False, True]),
            self._allowed_options("keep_attention", [True, False]),
            self._options("offload", [False, True]),
        ):
            if checkpointing or not (keep_attention or offload):
                memory_options = {"tile_tokens": tile_tokens, "keep_attention": keep_attention, "offload": offload}
                yield replace(strategy, checkpointing=checkpointing, **memory_options)

    def _plainest(self, choice: Choice) -> Choice:
        """Without tiles and ep, and otherwise as `_load` will first want it."""
        checkpointing = self._allowed_options("checkpointing", [False, True])[-1]
        return replace(choice.strategy, checkpointing=checkpointing, ep=1)

    def _options(self, name: str, values: Any) -> list[Any]:
        return [self.question.pinned[name]] if name in self.question.pinned else list(values)

    def _allowed_options(self, name: str, values: list[Any]) -> list[Any]:
        """A pinned one is not tried first, so that its refusal reaches the user."""
        return self._options(name, (value for value in values if not value or self._allows(name, value)))

    def _model_allows(self, name: str, value: Any) -> bool:
        try:
            self.runs.check(replace(Choice(checkpointing=name == "keep_attention"), **{name: value}))
        except UnsupportedModelError:
            return False
        return True


def _round_length(tokens: float) -> int:
    """Down, to a multiple of `SHORTEST` with seven binary digits."""
    step = max(2 ** (int(tokens).bit_length() - 7), SHORTEST)
    return int(tokens // step * step)


def _next_length(tokens: int) -> int:
    return _round_length(tokens + max(2 ** (tokens.bit_length() - 7), SHORTEST))
