"""Cut a rollout into rounds of one prefill each, and spread a round's samples over the SP group."""

from itertools import accumulate, pairwise

from seqshard.parallel.layout import even_split
from seqshard.rollout.counters import Counters
from seqshard.rollout.decoding import Row, decode, extend, wait_for_others
from seqshard.rollout.memory import DecodingMemory
from seqshard.rollout.prefilling import prefill_states
from seqshard.rollout.prompts import Prompt
from seqshard.rollout.runner import Runner
from seqshard.rollout.sampling import Sampling
from seqshard.rollout.state import State


def plan_rounds(prompts: list[Prompt], most_prompts: int, most_tokens: int) -> list[list[Prompt]]:
    """Each round has at least one prompt, and its prompts are longest first."""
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


def run_round(
    runner: Runner,
    prompts: list[Prompt],
    handed: dict[Prompt, tuple[State, int]],
    sampling: Sampling,
    num_samples: int,
    max_batch_size: int,
    counters: Counters,
) -> list[Row]:
    """This rank's finished samples. `handed` has the states that need no prefill, each with the tokens it covers."""
    # A rank gets a run of neighbours, so that few ranks need each prompt's state.
    samples = [(prompt, number) for prompt in prompts for number in range(num_samples)]
    edges = pairwise([0, *accumulate(even_split(len(samples), runner.mesh.sp_size))])
    shares = [samples[start:stop] for start, stop in edges]
    wanted = [list(dict.fromkeys(prompt for prompt, _ in share)) for share in shares]
    own = wanted[runner.mesh.sp_rank]

    states = prefill_states(runner, [prompt for prompt in prompts if prompt not in handed], wanted, counters)
    rows = [Row(prompt, number, sampling) for prompt, number in shares[runner.mesh.sp_rank]]
    with runner.on_its_own():
        for prompt in filter(handed.__contains__, own):
            states[prompt] = extend(runner, prompt, *handed[prompt])
        for start in range(0, len(rows), max_batch_size):
            batch = rows[start : start + max_batch_size]
            memory = _memory(batch, states)
            if start + max_batch_size >= len(rows):
                states.clear()  # so that the memory alone holds them, and can free them
            decode(runner, batch, memory, sampling, counters)
            del memory
    wait_for_others(runner)
    return rows


def _memory(rows: list[Row], states: dict[Prompt, State]) -> DecodingMemory:
    numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(row.prompt for row in rows))}
    return DecodingMemory(
        states=[states.get(prompt, []) for prompt in numbers],
        lengths=[len(prompt.tokens) - 1 for prompt in numbers],
        owners=[numbers[row.prompt] for row in rows],
    )
