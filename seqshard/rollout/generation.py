"""`generate` and `prefill`: check the call on all ranks, have it computed, and give every rank the results."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from seqshard.errors import BatchError
from seqshard.parallel.sync import from_all_ranks
from seqshard.patches.replay import FREE, Recording, RoutedExperts, check_replay
from seqshard.patches.structure import output_vocabulary
from seqshard.rollout.decoding import Row, Sample
from seqshard.rollout.footprint import BATCH_SIZE, PREFILL_TOKENS, Workload
from seqshard.rollout.handoff import Handoff
from seqshard.rollout.handoff_checks import Origin, admit, read_handoffs
from seqshard.rollout.inputs import Prompt, read_prompts, token_ids, with_seeds
from seqshard.rollout.placement import batch_size, check_choices, place
from seqshard.rollout.prefilling import prefill_states
from seqshard.rollout.runner import Counters, Runner, running
from seqshard.rollout.sampling import Sampling, check_count
from seqshard.rollout.scheduling import Job, Scheduler, in_prefill_order, next_round
from seqshard.rollout.stops import StopStrings
from seqshard.rollout.turns import NextTurn


def generate(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    num_samples: int = 1,
    temperature: float = 1.0,
    seed: int | Sequence[int] = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_tokens: Iterable[int] | None = None,
    stop_strings: Iterable[str] | None = None,
    tokenizer: Any = None,
    next_turn: NextTurn | None = None,
    suppress_tokens: Iterable[int] = (),
    media: Sequence[Mapping[str, Any] | None] | None = None,
    speculative_tokens: int = 0,
    handoffs: Sequence[Handoff | None] | None = None,
    weights_version: str | int | None = None,
    model_name: str | None = None,
    reuse_prefix: bool = False,
    record_routing: bool = False,
    max_batch_size: int | None = None,
    max_prefill_tokens: int = PREFILL_TOKENS,
    shard_cache: bool | None = None,
    gather_weights: bool | None = None,
    counters: Counters | None = None,
) -> list[list[Sample]]:
    """`num_samples` continuations of each prompt, with the log-probs that a training forward computes for them.

    The ranks of an SP group pass the same arguments, and all get all the samples. With sharded weights every
    replica must call this, if need be with no prompts. docs/rollouts.md describes each argument.
    """
    with running(model) as runner:
        with runner.sync() as sync:
            runner.begin(sync, counters)
            check_count("num_samples", num_samples)
            if max_batch_size is not None:
                check_count("max_batch_size", max_batch_size, remedy=" None decides by memory.")
            check_count("max_prefill_tokens", max_prefill_tokens)
            if not (next_turn is None or callable(next_turn)):
                raise BatchError(f"next_turn is a {type(next_turn).__name__}. Pass a function, or None for one turn.")
            check_choices(shard_cache=shard_cache, gather_weights=gather_weights)
            stops, suppressed = _special_tokens(runner, stop_tokens, suppress_tokens)
            texts = StopStrings(() if stop_strings is None else stop_strings, tokenizer)
            sampling = Sampling(max_new_tokens, temperature, top_k, top_p, stops, suppressed, speculative_tokens, texts)
            _check_rewinding(runner, speculative_tokens=speculative_tokens, reuse_prefix=reuse_prefix)
            requests = _merge_equal(with_seeds(read_prompts(runner, prompts, media, max_new_tokens), seed))
            offered = read_handoffs(handoffs, len(requests))
            if record_routing:
                _start_recording(runner, offered)
            origin = None if handoffs is None else Origin(runner, model_name, weights_version)
            settings = (sampling, num_samples, reuse_prefix, record_routing, [handoff is None for handoff in offered])
            limits = (max_batch_size, max_prefill_tokens, next_turn is None, shard_cache)
            sync.compare("prompts or settings", _checksum(requests, settings, limits))
        _in_step(runner, [], decodes=True)
        slots = max_batch_size or BATCH_SIZE
        work = Workload(num_samples, max_new_tokens, slots, max_prefill_tokens, shard_cache, speculative_tokens)
        sharded = place(runner, requests, work, gather_weights)
        handed = admit(runner, origin, list(zip(requests, offered, strict=True)), reuse_prefix)
        groups = _rows_of(requests, num_samples, sampling, are_alike=next_turn is None)
        rows = list(dict.fromkeys(row for group in groups for row in group))
        slots = batch_size(
            runner, [row.prompt for row in rows if not row.number], work, may_grow=max_batch_size is None
        )
        job = Job(sampling, slots, max_prefill_tokens * runner.mesh.sp_size, next_turn, handed, routing={})
        if runner.mesh.sp_size > 1:
            with runner.sharding_cache():
                Scheduler(runner, [row for row in rows if row.prompt in sharded], job).run()
        Scheduler(runner, [row for row in rows if row.prompt not in sharded], job).run()
        experts = _collect_experts(runner, rows, job.routing) if record_routing else {}
        return [[row.sample(experts.get(row)) for row in group] for group in groups]


def prefill(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    *,
    weights_version: str | int,
    model_name: str | None = None,
    media: Sequence[Mapping[str, Any] | None] | None = None,
    max_prefill_tokens: int = PREFILL_TOKENS,
    counters: Counters | None = None,
) -> list[Handoff]:
    """Each prompt's state before its last token, for `generate(..., handoffs=)` in this process or another.

    Ranks call it as they call `generate`, and each gets all the handoffs, on the host.
    """
    with running(model) as runner:
        with runner.sync() as sync:
            runner.begin(sync, counters)
            origin = Origin(runner, model_name, weights_version)
            requests = _merge_equal(read_prompts(runner, prompts, media, new_tokens=1))
            rounds = _plan_rounds(runner, requests, max_prefill_tokens)
            sync.compare("prompts or settings", _checksum(requests, list(map(len, rounds)), str(weights_version)))
        handoffs: dict[Prompt, Handoff] = {}
        for part in _in_step(runner, rounds, decodes=False):
            states = prefill_states(runner, part, [part] * runner.mesh.sp_size, to_host=True)
            handoffs |= {prompt: origin.seal(prompt, states.pop(prompt, [])) for prompt in part}
    return [handoffs[prompt] for prompt in requests]


def _special_tokens(runner: Runner, stop: Any, suppress: Any) -> tuple[frozenset[int], tuple[int, ...]]:
    if stop is None:
        ends = getattr(runner.model.generation_config, "eos_token_id", None)
        stops = [] if ends is None else [ends] if isinstance(ends, int) else ends
    else:
        stops = token_ids("stop_tokens", stop, runner.vocabulary)
    predicted = output_vocabulary(runner.model.config)
    suppressed = set(token_ids("suppress_tokens", suppress, predicted))
    if len(suppressed) == predicted:
        raise BatchError("suppress_tokens holds the whole vocabulary, so nothing could be sampled. Leave a token out.")
    return frozenset(sorted(stops)), tuple(sorted(suppressed))


def _check_rewinding(runner: Runner, **settings: Any) -> None:
    meanings = {"speculative_tokens": "speculative decoding", "reuse_prefix": "reuse of part of a prefix"}
    if (used := [f"{name} ({meanings[name]})" for name, value in settings.items() if value]) and runner.is_recurrent:
        raise BatchError(
            f"{' and '.join(used)} cannot be used with {type(runner.model).__name__}, because its recurrent state "
            "cannot be taken back to an earlier token. Leave that out."
        )


def _start_recording(runner: Runner, handoffs: Sequence[Handoff | None]) -> None:
    check_replay(runner.model)
    if any(handoff is not None for handoff in handoffs):
        raise BatchError("A handoff does not hold its prompt's experts, which record_routing needs. Leave one out.")
    runner.recording = Recording(runner.model)


def _merge_equal(prompts: list[Prompt]) -> list[Prompt]:
    """Equal prompts with one seed have equal samples, so they become one object, and are computed once."""
    firsts: dict[bytes, Prompt] = {}
    return [firsts.setdefault(prompt.stream, prompt) for prompt in prompts]


def _rows_of(requests: list[Prompt], num_samples: int, sampling: Sampling, are_alike: bool) -> list[list[Row]]:
    """Equal prompts share their rows if their samples `are_alike`. With several turns, each may get its own replies."""
    firsts = {prompt: index for index, prompt in reversed(list(enumerate(requests)))}
    indices = [firsts[prompt] if are_alike else index for index, prompt in enumerate(requests)]
    groups = {at: [Row(requests[at], at, number, sampling) for number in range(num_samples)] for at in set(indices)}
    return [groups[index] for index in indices]


def _plan_rounds(runner: Runner, requests: list[Prompt], local_tokens: int) -> list[list[Prompt]]:
    check_count("max_prefill_tokens", local_tokens)
    pending, rounds = in_prefill_order(dict.fromkeys(requests)), []
    while pending:
        rounds.append(next_round(pending, len(pending), local_tokens * runner.mesh.sp_size))
    return rounds


def _checksum(requests: list[Prompt], *settings: Any) -> int:
    """Of what the ranks of an SP group must agree on."""
    return zlib.crc32(repr(([prompt.stream for prompt in requests], settings)).encode())


def _in_step(runner: Runner, rounds: list[list[Prompt]], *, decodes: bool) -> list[list[Prompt]]:
    """Replicas that share weights make the same call, and add empty rounds until they have equally many."""
    most_rounds, *calls = runner.largest(len(rounds), decodes, not decodes)
    if all(calls):
        raise BatchError(
            "Some ranks called generate and others prefill, but they share weights, and would wait for each other. "
            "Make the same call on all, if need be with no prompts."
        )
    return rounds + [[] for _ in range(most_rounds - len(rounds))]


def _collect_experts(runner: Runner, rows: list[Row], routing: dict[Prompt, RoutedExperts]) -> dict[Row, RoutedExperts]:
    """`routing` has the prompts' before their last tokens, and so nothing for a prompt of one token."""
    own = {
        number: torch.stack([*row.experts, torch.full_like(row.experts[0], FREE)])
        for number, row in enumerate(rows)
        if row.experts
    }
    found = {}
    for part in from_all_ranks(own, runner.mesh.sp_group)[::-1]:
        for number, decoded in part.items():
            before = [routing[prompt]] if (prompt := rows[number].prompt) in routing else []
            found[rows[number]] = RoutedExperts.join([*before, RoutedExperts.of(decoded)])
    return found
