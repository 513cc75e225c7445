"""Responses of several turns: the model calls tools, and reads their results."""

import inspect
from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch

from seqshard.data.chat.live import OPENER_TOKENS, LiveChat, appended, writable
from seqshard.data.chat.template import QUESTION, Message
from seqshard.data.document import Document
from seqshard.data.formats.messages import Conversation, content_text
from seqshard.data.in_memory import Examples, chat_of
from seqshard.errors import DataError, RolloutError, SampleError
from seqshard.notices import say_once
from seqshard.parallel.sync import from_all_ranks, raise_on_all_ranks
from seqshard.rollout import Turn
from seqshard.trainer.methods.responses import Response, Sampler, quoted
from seqshard.trainer.methods.shared import Means
from seqshard.trainer.methods.tools import Lease, Outcome, Toolbox, raised


@dataclass(eq=False)
class _Episode:
    """On the SP group's first rank."""

    prompt: Document
    chat: Conversation
    lease: Lease | None
    before: list[int]
    """The last tokens before the turn that is being sampled."""
    rounds: list[list[Message]] = field(default_factory=list)
    """Each turn of calls, with their results."""
    outcomes: Counter[str] = field(default_factory=Counter)
    refusal: str = ""


class EpisodeSampler(Sampler):
    """Tools and environments run on each SP group's first rank alone."""

    def __init__(self, *arguments: Any, toolbox: Toolbox) -> None:
        """Every rank must make this call."""
        super().__init__(*arguments)
        self._toolbox = toolbox
        self._reported: set[tuple[str, type]] = set()
        with raise_on_all_ranks(ValueError):
            description = toolbox.describe() if self._mesh.sp_rank == 0 else None
        self._offered, judges = from_all_ranks(description)[0]  # type: ignore[misc]
        self._has_tools = any(self._offered.schemas.values())
        self._chat = LiveChat(self._processor, {*self._eos_tokens(), *self._turn_ends}, self._has_tools)
        self.rewards, self.is_async = list(map(toolbox.reward, judges)), toolbox.is_async
        self.extras = ("environments",) if self._offered.has_environment else ()
        if isinstance(self._examples, Examples):  # a recipe's prompts have the tools' list already
            self._examples.offer(self._offered)

    def start(
        self, prompts: list[Document], seeds: list[int], *, trains: bool, ahead: bool = False
    ) -> Callable[[], list[Response]]:
        sampling = self._settings.sampling(trains)
        size, is_first = sampling["num_samples"], self._mesh.sp_rank == 0
        with raise_on_all_ranks(RolloutError):
            begun = [self._reset(prompt) for prompt in prompts for _ in range(size)] if is_first else []
        observations = from_all_ranks([text for _, text in begun], self._mesh.sp_group)[0]
        with raise_on_all_ranks(DataError):
            groups = [self._observed(one, observations[at * size : (at + 1) * size]) for at, one in enumerate(prompts)]
        own, episodes = list(chain(*groups)), list[_Episode]()
        for prompt, (lease, _) in zip(own, begun, strict=is_first):
            chat = self._chat_of(prompt)
            episodes.append(_Episode(prompt, chat, lease, prompt.ids[-OPENER_TOKENS:].tolist()))

        # A group that shares its prompt is sampled as one. The others' episodes each go alone, with their own seeds.
        shared = [at * size for at, group in enumerate(groups) if len(set(group)) == 1]
        alone = [at for at in range(len(own)) if len(set(groups[at // size])) > 1]
        hangs, parts = Counter[str](), []
        for is_alone in sorted(set().union(*from_all_ranks({len(set(group)) > 1 for group in groups}))):
            firsts, count = (alone, 1) if is_alone else (shared, size)

            def next_turn(turns: list[Turn], firsts: list[int] = firsts) -> list[list[int] | None]:
                return self._answer([(episodes[firsts[one.prompt] + one.number], one.tokens) for one in turns], hangs)

            # Above the parts of a trainer's seeds.
            own_seeds = [seeds[at // size] + 2**256 * (at % size) for at in firsts]
            options = {**sampling, "num_samples": count}
            call = self._start(
                [own[at] for at in firsts], own_seeds, options, ahead, next_turn if self._has_tools else None
            )
            parts.append(([first + number for first in firsts for number in range(count)], call))

        def finish() -> list[Response]:
            found = {at: one for places, call in parts for at, one in zip(places, call(), strict=True)}
            return self._with_messages([found[at] for at in range(len(own))], episodes)

        return finish

    def _chat_of(self, prompt: Document) -> Conversation:
        """Its messages have been read already, and may name images."""
        chat = replace(chat_of(prompt.fields | {"prompt": [QUESTION]}), messages=prompt.fields["prompt"])
        return self._offered.in_chat(chat, prompt.fields)

    def _reset(self, prompt: Document) -> tuple[Lease | None, str]:
        """An environment for one episode, and what it adds to the prompt."""
        if not self._offered.has_environment:
            return None, ""
        lease = self._toolbox.lease(name := self._offered.environment_of(prompt.fields))
        record = {key: value for key, value in prompt.fields.items() if not (name and key == "environment")}
        record["prompt"] = deepcopy(record["prompt"])
        parameters = inspect.signature(lease.environment.reset).parameters
        if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            record = {key: value for key, value in record.items() if key in parameters}
        observation, kind = self._toolbox.reset(lease, record), type(lease.environment).__name__
        if not isinstance(text := _text_of_parts(observation), str | None):
            raise RolloutError(
                f"{kind}.reset returned {quoted(observation)}. Return text or None: it can add no image."
            )
        if not (text or prompt.media or any(content_text(one["content"]) for one in prompt.fields["prompt"])):
            raise RolloutError(
                f'A record has no "prompt", and {kind}.reset returned no text, so there is no task. Its columns are: '
                f"{', '.join(prompt.fields.keys() - {'prompt'}) or 'none'}. Give it one of the two."
            )
        return lease, writable(text or "")

    def _observed(self, prompt: Document, observations: list[str]) -> list[Document]:
        """Equal observations give one object."""
        found = {"": prompt}
        for text in set(observations) - {""}:
            *earlier, last = prompt.fields["prompt"]
            try:
                told = self._chat.with_observation(prompt, self._chat_of(prompt), text)
            except SampleError as error:
                raise DataError(
                    f"What reset returned cannot be added to a prompt: {error.fault}. Put it into the record's prompt."
                ) from None
            messages = [*earlier, last | {"content": appended(last["content"], text)}]
            found[text] = replace(told, fields=prompt.fields | {"prompt": messages})
        return [found[text] for text in observations]

    def _answer(self, turns: list[tuple[_Episode, list[int]]], hangs: Counter[str]) -> list[list[int] | None]:
        """For each turn that has ended, the tokens that follow it, or None if its episode ends there."""
        most, calling = self._settings.max_tool_calling_iterations, dict[_Episode, Message]()
        for episode, tokens in turns:
            message = self._chat.message(episode.before, tokens, episode.chat.tools)
            if message.get("tool_calls") and (most is None or len(episode.rounds) < most):
                calling[episode] = message
        calls = [(episode.lease, deepcopy(message["tool_calls"])) for episode, message in calling.items()]
        outcomes = dict(zip(calling, self._toolbox.call(calls, hangs), strict=True))
        return [
            self._go_on(episode, tokens, calling[episode], outcomes[episode]) if episode in calling else None
            for episode, tokens in turns
        ]

    def _go_on(
        self, episode: _Episode, tokens: list[int], message: Message, outcomes: list[Outcome]
    ) -> list[int] | None:
        names = [call["function"]["name"] for call in message["tool_calls"]]
        episode.outcomes.update(one.kind for one in outcomes)
        results = []
        for name, one in zip(names, outcomes, strict=False):
            if one.kind in ("raised", "timeout"):
                self._tell(name, one)
            content = _text_of_parts(one.value) if one.kind == "result" else {"error": str(one.value)}
            if isinstance(content, list) and any(
                isinstance(part, dict) and part.get("type") == "image" for part in content
            ):
                episode.refusal = f"The tool {name} returned an image, but a tool's result must be text. Describe it."
            results.append({"role": "tool", "name": name, "content": writable(str(content))})
        if episode.refusal or any(map(self._toolbox.ends_episode, outcomes)):
            return None
        try:
            inserted = self._chat.answer(episode.chat, results, tokens[-1])
        except SampleError as error:
            say_once(f"An episode ended, as its tools' results could not be written: {error.fault}.")
            return None
        episode.rounds.append([message, *results])
        episode.before = [*episode.before, *tokens, *inserted][-OPENER_TOKENS:]
        return inserted

    def _tell(self, name: str, outcome: Outcome) -> None:
        """Once for each tool and kind of error, whose words may differ each time."""
        if (key := (name, type(outcome.value))) in self._reported:
            return
        self._reported.add(key)
        what = raised(outcome.value) if outcome.kind == "raised" else f"gave {outcome.value} (tool_timeout)"
        effect = "ends its episode" if self._toolbox.ends_episode(outcome) else "is shown to the model"
        hint = " With tool_timeout=None, tools run on the trainer's own thread." if "thread" in what else ""
        say_once(f"The tool {name} {what}. Such a call {effect}, and counts in tools/failure_frequency.{hint}")

    def _with_messages(self, responses: list[Response], episodes: list[_Episode]) -> list[Response]:
        with raise_on_all_ranks(RolloutError):
            for episode in episodes:
                if episode.refusal:
                    raise RolloutError(episode.refusal)
            own = [
                (self._messages(response, episode), episode.outcomes)
                for response, episode in zip(responses, episodes, strict=bool(episodes))
            ]
        shared = from_all_ranks(own, self._mesh.sp_group)[0]
        responses = [
            replace(one, messages=said, calls=calls) for one, (said, calls) in zip(responses, shared, strict=True)
        ]
        for at, episode in enumerate(episodes):
            if episode.lease:
                extras = {"environments": episode.lease.environment}
                responses[at] = replace(responses[at], lease=episode.lease, extras=extras)
        return responses

    def log(self, responses: list[Response], means: Means) -> None:
        """TRL's names: the calls of an episode, and the share of the calls that fail."""
        if self._has_tools:
            counts = sum((one.calls for one in responses), Counter[str]())
            calls = counts.total()
            means.add_sum("tools/call_frequency", torch.tensor(calls), len(responses))
            means.add_sum("tools/failure_frequency", torch.tensor(calls - counts["result"]), calls)
            means.add_sum("tools/timeout_frequency", torch.tensor(counts["timeout"]), calls)

    def _messages(self, response: Response, episode: _Episode) -> list[Message]:
        """Those that its tokens hold. Results that left no room for another turn were dropped."""
        mask = response.env_mask or []
        starts = [at for at in range(1, len(mask)) if mask[at] and not mask[at - 1]]
        last = max(starts, default=0)
        before = [*episode.prompt.ids[-OPENER_TOKENS:].tolist(), *response.tokens[:last]]
        message = self._chat.message(before, response.tokens[last:], episode.chat.tools)
        return [*chain(*episode.rounds[: len(starts)]), message]


def _text_of_parts(value: Any) -> Any:
    """TRL takes a list for a message's parts."""
    is_text = isinstance(value, list) and all(isinstance(one, dict) and one.get("type") == "text" for one in value)
    return "".join(str(one.get("text", "")) for one in value) if is_text and value else value
