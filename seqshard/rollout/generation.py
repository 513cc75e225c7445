"""`generate` and `prefill`: check the call on all ranks, cut it into rounds, then prefill and decode each round.

A round has one prefill. The SP group computes its prompts together, and each rank decodes a share of its samples.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from seqshard.errors import BatchError
from seqshard.mixers.base import State
from seqshard.parallel.layout import even_split
from seqshard.parallel.sync import from_all_ranks
from seqshard.patches.replay import FREE, Recording, RoutedExperts, check_replay
from seqshard.patches.structure import output_vocabulary
from seqshard.rollout.decoding import Row, Sample, decode, wait_for_others
from seqshard.rollout.footprint import Workload
from seqshard.rollout.handoff import Handoff
from seqshard.rollout.handoff_checks import Origin, admit, read_handoffs
from seqshard.rollout.inputs import Prompt, read_prompts, token_ids, with_seeds
from seqshard.rollout.placement import check_choices, place
from seqshard.rollout.prefilling import extend, prefill_states
from seqshard.rollout.runner import Counters, Runner, running
from seqshard.rollout.sampling import Sampling, check_count

_BATCH_SIZE, _PREFILL_TOKENS = 64, 32_768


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
    suppress_tokens: Iterable[int] = (),
    media: Sequence[Mapping[str, Any] | None] | None = None,
    speculative_tokens: int = 0,
    handoffs: Sequence[Handoff | None] | None = None,
    weights_version: str | int | None = None,
    model_name: str | None = None,
    reuse_prefix: bool = False,
    record_routing: bool = False,
    max_batch_size: int = _BATCH_SIZE,
    max_prefill_tokens: int = _PREFILL_TOKENS,
    gather_weights: bool | None = None,
    counters: Counters | None = None,
) -> list[list[Sample]]:
    """`num_samples` continuations of each prompt, with the log-probs that a training forward computes for them.

    The ranks of an SP group pass the same arguments, and all get all the samples. With sharded weights every
    replica must call this, if need be with no prompts. docs/rl.md describes each argument.
    """
    with running(model) as runner:
        with runner.sync() as sync:
            runner.begin(sync, counters)
            check_count("num_samples", num_samples)
            check_count("max_batch_size", max_batch_size)
            check_choices(gather_weights=gather_weights)
            stops, suppressed = _special_tokens(runner, stop_tokens, suppress_tokens)
            sampling = Sampling(max_new_tokens, temperature, top_k, top_p, stops, suppressed, speculative_tokens)
            _check_rewinding(runner, speculative_tokens=speculative_tokens, reuse_prefix=reuse_prefix)
            requests = _merge_equal(with_seeds(read_prompts(runner, prompts, media, max_new_tokens), seed))
            offered = read_handoffs(handoffs, len(requests))
            if record_routing:
                _start_recording(runner, offered)
            origin = None if handoffs is None else Origin(runner, model_name, weights_version)
            most_prompts = max_batch_size * runner.mesh.sp_size // num_samples
            settings = (sampling, num_samples, reuse_prefix, record_routing, [handoff is None for handoff in offered])
            rounds = _plan_rounds(runner, requests, most_prompts, max_prefill_tokens)
            sync.compare("prompts or settings", _checksum(requests, rounds, settings))
        rounds = _in_step(runner, rounds, decodes=True)
        place(
            runner, requests, Workload(num_samples, max_new_tokens, max_batch_size, max_prefill_tokens), gather_weights
        )
        handed = admit(runner, origin, list(zip(requests, offered, strict=True)), reuse_prefix)
        rows: list[Row] = []
        routing: dict[Prompt, RoutedExperts] = {}
        for part in rounds:
            rows += _run_round(runner, part, handed, routing, sampling, num_samples, max_batch_size)
        return _collect(runner, requests, rows, routing, num_samples)


def prefill(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    *,
    weights_version: str | int,
    model_name: str | None = None,
    media: Sequence[Mapping[str, Any] | None] | None = None,
    max_prefill_tokens: int = _PREFILL_TOKENS,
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
            rounds = _plan_rounds(runner, requests, len(requests), max_prefill_tokens)
            sync.compare("prompts or settings", _checksum(requests, rounds, str(weights_version)))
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


def _plan_rounds(runner: Runner, requests: list[Prompt], most_prompts: int, local_tokens: int) -> list[list[Prompt]]:
    """Each round has at least one prompt, and its prompts are longest first."""
    check_count("max_prefill_tokens", local_tokens)
    prompts, most_tokens = dict.fromkeys(requests), local_tokens * runner.mesh.sp_size
    rounds: list[list[Prompt]] = []
    tokens = 0
    for prompt in sorted(prompts, key=lambda prompt: (prompt.long_frequencies, len(prompt.tokens)), reverse=True):
        tokens += len(prompt.tokens)
        is_full = not rounds or len(rounds[-1]) >= most_prompts or tokens > most_tokens
        if is_full or rounds[-1][0].long_frequencies != prompt.long_frequencies:
            rounds.append([])
            tokens = len(prompt.tokens)
        rounds[-1].append(prompt)
    return rounds


def _checksum(requests: list[Prompt], rounds: list[list[Prompt]], settings: Any) -> int:
    """Of what the ranks of an SP group must agree on."""
    return zlib.crc32(repr(([prompt.stream for prompt in requests], list(map(len, rounds)), settings)).encode())


def _in_step(runner: Runner, rounds: list[list[Prompt]], *, decodes: bool) -> list[list[Prompt]]:
    """Replicas that share weights make the same call, and add empty rounds until they have equally many."""
    most_rounds, *calls = runner.largest(len(rounds), decodes, not decodes)
    if all(calls):
        raise BatchError(
            "Some ranks called generate and others prefill, but they share weights, and would wait for each other. "
            "Make the same call on all, if need be with no prompts."
        )
    return rounds + [[] for _ in range(most_rounds - len(rounds))]


def _run_round(
    runner: Runner,
    prompts: list[Prompt],
    handed: dict[Prompt, tuple[State, int]],
    routing: dict[Prompt, RoutedExperts],
    sampling: Sampling,
    num_samples: int,
    max_batch_size: int,
) -> list[Row]:
    """This rank's finished samples. `handed` has the states that need no prefill, each with the tokens it covers."""
    # A rank gets a run of neighbours, so that few ranks need each prompt's state.
    samples = [(prompt, number) for prompt in prompts for number in range(num_samples)]
    edges = pairwise([0, *accumulate(even_split(len(samples), runner.mesh.sp_size))])
    shares = [samples[start:stop] for start, stop in edges]
    wanted = [list(dict.fromkeys(prompt for prompt, _ in share)) for share in shares]
    own = wanted[runner.mesh.sp_rank]

    states = prefill_states(runner, [prompt for prompt in prompts if prompt not in handed], wanted, routing=routing)
    rows = [Row(prompt, number, sampling) for prompt, number in shares[runner.mesh.sp_rank]]
    # With unsharded weights the rest has no collective, so an error in it can be raised on all ranks of the group.
    with nullcontext() if runner.in_lockstep else runner.sync():
        for prompt in filter(handed.__contains__, own):
            states[prompt] = extend(runner, prompt, *handed[prompt])
        decode(runner, rows, states, sampling, max_batch_size)
    wait_for_others(runner)
    return rows


def _collect(
    runner: Runner, requests: list[Prompt], rows: list[Row], routing: dict[Prompt, RoutedExperts], num_samples: int
) -> list[list[Sample]]:
    places = {prompt: index for index, prompt in reversed(list(enumerate(requests)))}
    with runner.sync():
        if failed := next((row for row in rows if row.failed), None):
            raise BatchError(
                f"Prompt {places[failed.prompt]}: the logits of new token {len(failed.tokens) - 1} are not finite, so "
                "nothing can be sampled. Check the weights for NaN, and prefer bf16 to fp16."
            )
    own = {(places[row.prompt], row.number): (row.tokens, row.log_probs, row.stopped, _experts(row)) for row in rows}
    found = {key: value for part in from_all_ranks(own, runner.mesh.sp_group) for key, value in part.items()}

    def sample(prompt: Prompt, number: int) -> Sample:
        ids, log_probs, stopped, decoded = found[places[prompt], number]
        experts = None if decoded is None else RoutedExperts.of(decoded)
        if experts is not None and prompt in routing:  # a prompt of one token has no prefill
            experts = RoutedExperts.join([routing[prompt], experts])
        return Sample(list(ids), list(log_probs), stopped, experts)

    return [[sample(prompt, number) for number in range(num_samples)] for prompt in requests]


def _experts(row: Row) -> Tensor | None:
    """From the prompt's last token on."""
    return torch.stack([*row.experts, torch.full_like(row.experts[0], FREE)]) if row.experts else None
