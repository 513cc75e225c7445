"""Continuous batching: a finished sample's slot goes to the next one, and prompts are prefilled as they are needed.

Each rank of an SP group decodes the samples of one `Lane`. A step ends with an all-gather of their tokens, which is the
step's only host sync. So every rank knows every sample, and all come to the same decisions with no further message.
"""

from collections import Counter, deque
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from heapq import heapify, heapreplace
from itertools import islice
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from seqshard.errors import BatchError
from seqshard.mixers.base import State
from seqshard.mixers.decode import DecodeCache
from seqshard.notices import say_once
from seqshard.parallel.devices import send_ahead
from seqshard.patches.replay import RoutedExperts
from seqshard.rollout.decoding import Batch, Row, filler_step, run_step
from seqshard.rollout.inputs import Prompt
from seqshard.rollout.prefilling import extend, prefill_states
from seqshard.rollout.runner import Runner
from seqshard.rollout.sampling import Sampling
from seqshard.rollout.turns import NextTurn, ask

# Inserted tokens are fed in steps of their own, a power of two for each row, so no row is padded. The last few of them
# go with the other rows' sampled tokens.
_FEED_WIDTHS = (128, 64, 32, 16, 8, 4)
_FEED_TOKENS = 2048
_FEED_SCORES = 2**22  # for each head, in a step
# Decoding waits for `next_turn`, so ended turns are saved up: until they are half of the rows, or for so many steps.
_TURN_PATIENCE = 32


@dataclass(frozen=True)
class Job:
    """What all the samples of one call share."""

    sampling: Sampling
    slots: int
    """The most samples that a rank decodes at once."""
    prompt_tokens: int
    """The most tokens of the prompts whose states the SP group holds at once. A longer prompt is held alone."""
    next_turn: NextTurn | None
    handed: dict[Prompt, tuple[State, int]]
    """The states that need no prefill, each with the tokens that it covers."""
    routing: dict[Prompt, RoutedExperts]
    """Gets the prompts' experts, if they are recorded."""


class Lane:
    """The samples that one rank decodes."""

    def __init__(self) -> None:
        self.waiting: deque[Row] = deque()
        self.rows: list[Row] = []
        """Those that have a slot."""

    def next_batch(self, slots: int) -> Batch:
        rows = [row for row in self.rows if not row.stopped]
        if (backlog := max((row.backlog for row in rows), default=0)) >= _FEED_WIDTHS[-1]:
            context = max(len(row.prompt.tokens) + len(row.tokens) for row in rows)
            tokens = max(min(_FEED_SCORES // context, _FEED_TOKENS), slots, _FEED_WIDTHS[-1])
            width = next(width for width in _FEED_WIDTHS if width <= min(backlog, tokens))
            feeding = islice((row for row in rows if row.backlog >= width), tokens // width)
            return Batch({row: row.unfed(width) for row in feeding}, width, samples=False)
        inputs = {row: row.inputs() for row in rows}
        return Batch(inputs, max(map(len, inputs.values()), default=0), samples=True)


class _Status(NamedTuple):
    """Of an SP group before a step. Replicas that share weights learn with the step's tokens if any has each set."""

    failed: bool
    busy: bool
    prefills: bool


class Scheduler:
    """Decodes `rows` to their ends. Every rank of the SP group runs it, and with sharded weights every replica."""

    def __init__(self, runner: Runner, rows: list[Row], job: Job) -> None:
        self._runner, self._job = runner, job
        self._rows: dict[Prompt, list[Row]] = {}
        for row in rows:
            self._rows.setdefault(row.prompt, []).append(row)
        self._pending = in_prefill_order(self._rows)
        self._numbers = {prompt: number for number, prompt in enumerate(self._rows)}
        self._held: Counter[Prompt] = Counter()
        """The unfinished rows of each prompt that has been prefilled."""
        self._lanes = [Lane() for _ in range(1 if runner.shards_cache else runner.mesh.sp_size)]
        self._own = runner.mesh.sp_rank % len(self._lanes)
        drafts = job.sampling.speculative_tokens
        self._cache = DecodeCache(max(drafts + 1, _FEED_WIDTHS[0] if job.next_turn else 1), drafts)
        self._error: Exception | None = None
        self._waited = 0

    def run(self) -> None:
        runner = self._runner
        if not runner.anyone(bool(self._pending)):
            return
        if runner.device.type == "cuda":
            say_once(
                "Rollouts decode in plain torch, without CUDA graphs or a fused attention kernel, so a step launches "
                "as many kernels for one sample as for many. There is nothing to install; larger batches share that "
                "cost."
            )
        status = _Status(failed=False, busy=True, prefills=True)
        while status.busy and not status.failed:
            self._fill_slots()
            if status.prefills if runner.in_lockstep else self._needs_prompts:
                self._prefill()
                self._fill_slots()
            if not runner.in_lockstep and not self._held and self._error is None:
                return
            status = self._step()
        if status.failed:
            with runner.sync():
                if self._error is not None:
                    raise self._error

    @property
    def _room(self) -> int:
        return self._job.prompt_tokens - sum(len(prompt.tokens) for prompt in self._held)

    @property
    def _needs_prompts(self) -> bool:
        """As soon as a lane has no sample in waiting, so that no slot stands empty."""
        if not self._pending or self._error is not None or all(lane.waiting for lane in self._lanes):
            return False
        held, prompt = next(iter(self._held), None), self._pending[0]
        return held is None or (held.long_frequencies == prompt.long_frequencies and len(prompt.tokens) <= self._room)

    def _prefill(self) -> None:
        """One forward of the SP group, for enough prompts to fill every slot once."""
        runner, job, prompts = self._runner, self._job, []
        if self._needs_prompts:
            most = -(-job.slots * len(self._lanes) // len(self._rows[self._pending[0]]))
            prompts = next_round(self._pending, most, self._room)
        rows = [row for prompt in prompts for row in self._rows[prompt]]
        self._held.update(row.prompt for row in rows)
        shares = [Counter(row.prompt for row in share) for share in self._distribute(rows)]
        wanted = [list(shares[rank % len(shares)]) for rank in range(runner.mesh.sp_size)]
        own, computed = shares[self._own], [prompt for prompt in prompts if prompt not in job.handed]
        states = prefill_states(runner, computed, wanted, routing=job.routing)
        with runner.sync() if computed != prompts and self._runs_alone else nullcontext():
            for prompt in filter(job.handed.__contains__, own):
                states[prompt] = extend(runner, prompt, *job.handed[prompt])
        while runner.anyone(False):  # another rank's extension needs this one's shards of the weights
            filler_step(runner)
        for prompt, count in own.items():
            self._cache.open(self._numbers[prompt], states.pop(prompt, []), len(prompt.tokens) - 1, count)

    def _distribute(self, rows: list[Row]) -> list[list[Row]]:
        """To even out the lanes. Each gets a run of neighbours, so that few ranks need each prompt's state."""
        loads = [(len(lane.rows) + len(lane.waiting), number) for number, lane in enumerate(self._lanes)]
        heapify(loads)
        counts = Counter(heapreplace(loads, (loads[0][0] + 1, loads[0][1]))[1] for _ in rows)
        remaining = iter(rows)
        shares = [list(islice(remaining, counts[number])) for number in range(len(self._lanes))]
        for lane, share in zip(self._lanes, shares, strict=True):
            lane.waiting += share
        return shares

    def _fill_slots(self) -> None:
        for number, lane in enumerate(self._lanes):
            while lane.waiting and len(lane.rows) < self._job.slots:
                lane.rows.append(row := lane.waiting.popleft())
                if number == self._own:
                    self._cache.add(row, self._numbers[row.prompt])

    @property
    def _runs_alone(self) -> bool:
        """Whether a decoding forward has no collective, so that an error in it can be raised on all ranks."""
        return not (self._runner.in_lockstep or self._runner.shards_cache)

    def _step(self) -> _Status:
        runner, results, experts = self._runner, None, None
        lanes = self._lanes if self._error is None else [Lane() for _ in self._lanes]
        batches = [lane.next_batch(self._job.slots) for lane in lanes]
        try:
            if batches[self._own].inputs:
                results = run_step(runner, self._cache, batches[self._own], self._job.sampling)
                experts = None if runner.recording is None else runner.recording.take()
            elif runner.in_lockstep:
                filler_step(runner)
        except Exception as error:
            if not self._runs_alone:
                raise
            self._error = error
        own = _Status(self._error is not None, bool(self._held or self._pending), self._needs_prompts)
        status, by_rank, experts = _exchange(runner, own, results, max(batch.results for batch in batches), experts)
        if status.failed:
            return status
        try:
            self._take(batches, by_rank, experts)
            self._end_turns()
        except Exception as error:  # on all ranks of the SP group. The other replicas hear of it in the next step.
            self._error = error
        return status

    def _take(self, batches: list[Batch], by_rank: list[list[list[float]]], experts: Tensor | None) -> None:
        for batch, results_of_lane in zip(batches, by_rank, strict=False):
            size = batch.width * batch.samples
            for number, (row, inputs) in enumerate(batch.inputs.items()):
                row.take(inputs, results_of_lane[number * size : (number + 1) * size])
        if experts is not None:  # of a draft, only what was accepted
            for row, fed in zip(self._cache.order, experts.split(batches[self._own].width), strict=True):
                row.experts += fed[: row.fed - len(row.experts)]

    def _end_turns(self) -> None:
        rows, next_turn = [row for lane in self._lanes for row in lane.rows], self._job.next_turn
        if failed := next((row for row in rows if row.failed), None):
            raise BatchError(
                f"Prompt {failed.index}: the logits of new token {len(failed.tokens) - 1} are not finite, so nothing "
                "can be sampled. Check the weights for NaN, and prefer bf16 to fp16."
            )
        done = {row for row in rows if (next_turn is None if row.stopped else row.is_full)}
        paused = [row for row in rows if row.stopped and row not in done]
        self._waited = self._waited + 1 if paused else 0
        if next_turn and paused and (2 * len(paused) >= len(rows) - len(done) or self._waited >= _TURN_PATIENCE):
            self._waited = 0
            for row, ids in zip(paused, ask(self._runner, next_turn, [row.turn for row in paused]), strict=True):
                if ids is not None and row.insert(ids):
                    self._runner.counters.prefilled_tokens += len(ids)
                else:
                    done.add(row)
        if done:
            for row in filter(done.__contains__, self._lanes[self._own].rows):
                self._cache.drop(row)
            for lane in self._lanes:
                lane.rows = [row for row in lane.rows if row not in done]
            self._held -= Counter(row.prompt for row in done)


def in_prefill_order(prompts: Iterable[Prompt]) -> deque[Prompt]:
    """Longest first, so that those that are held together are padded little."""
    return deque(sorted(prompts, key=lambda prompt: (prompt.long_frequencies, len(prompt.tokens)), reverse=True))


def next_round(pending: deque[Prompt], most_prompts: int, most_tokens: int) -> list[Prompt]:
    """Takes the prompts of one prefill, which are at least one."""
    prompts = [pending.popleft()]
    room = most_tokens - len(prompts[0].tokens)
    while pending and len(prompts) < most_prompts and pending[0].long_frequencies == prompts[0].long_frequencies:
        if (room := room - len(pending[0].tokens)) < 0:
            break
        prompts.append(pending.popleft())
    return prompts


def _exchange(
    runner: Runner, own: _Status, results: Tensor | None, most: int, experts: Tensor | None
) -> tuple[_Status, list[list[list[float]]], Tensor | None]:
    """With one copy to the host: the status, each SP rank's results, padded to the `most`, and this one's `experts`."""
    mesh = runner.mesh
    if mesh.sp_size == 1 and not runner.in_lockstep:
        if results is None:
            return own, [[]], None
        messages, experts = _to_host(results, experts)
        return own, [messages.tolist()], experts
    flags = send_ahead(torch.tensor([[*own, False]], dtype=torch.float64).view(2, 2), mesh.device)
    if runner.in_lockstep:
        dist.all_reduce(flags, dist.ReduceOp.MAX)
    message = flags if results is None else torch.cat([flags, results.to(mesh.device)])
    if missing := len(flags) + most - len(message):
        message = F.pad(message, (0, 0, 0, missing))
    messages = message[None]
    if mesh.sp_size > 1:
        messages = message.new_empty(mesh.sp_size, *message.shape)
        dist.all_gather(list(messages), message, group=mesh.sp_group)
    messages, experts = _to_host(messages, experts)
    return _Status(*messages[:, :2].any(0).flatten().tolist()[:3]), messages[:, 2:].tolist(), experts


def _to_host(values: Tensor, experts: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if experts is None:
        return values.cpu(), None
    both = torch.cat([values.flatten(), experts.flatten().to(values)]).cpu()
    return both[: values.numel()].view_as(values), both[values.numel() :].view_as(experts).to(experts.dtype)
