"""`VLLMEngine`: sample on a vLLM server, from token ids to token ids. It is written against vLLM 0.36's source.

Each turn of each sample is one request to `/v1/completions`, and the server's prefix cache shares their prompts.
"""

import math
import os
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, get_args
from weakref import WeakSet

import xxhash

from seqshard.errors import BatchError, EngineError
from seqshard.rollout.decoding import Sample
from seqshard.rollout.engine import PolicyWeights, in_background
from seqshard.rollout.inputs import seeds_of, token_ids
from seqshard.rollout.sampling import Sampling, check_count
from seqshard.rollout.stops import StopStrings
from seqshard.rollout.turns import NextTurn, Turn
from seqshard.rollout.vllm_client import Client, Server
from seqshard.rollout.vllm_weights import ADAPTER_NAME, Served, Updater, Way
from seqshard.servers import server_mistakes

_ROUTE = "/v1/completions"
_ANY_VOCABULARY = 2**31
"""The server checks ids against its own."""
_MOST_SUPPRESSED = 1024
"""vLLM does not refuse a request with more, but raises within its workers."""
# vLLM takes what a request leaves out from the model's generation_config.json, or from its command line.
_NEUTRAL = {
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "watermarking": False,
}
_WANTED = {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True, "return_weight_versions": True}


class VLLMEngine:
    """Making one does not contact the server. docs/rollouts.md has the command that starts that."""

    def __init__(
        self,
        url: str,
        *,
        weights: Way = "auto",
        folder: str | os.PathLike[str] | None = None,
        timeout: float = 900,
        max_requests: int = 256,
        max_mismatch: float | None = None,
    ) -> None:
        for mistake in server_mistakes(url, weights, folder):
            raise ValueError(mistake)
        if weights not in get_args(Way):
            raise ValueError(f"weights is {weights!r}, but must be one of {', '.join(get_args(Way))}.")
        for name, value in (("timeout", timeout), ("max_mismatch", 1 if max_mismatch is None else max_mismatch)):
            if not isinstance(value, int | float) or not 0 < value < 1e9:
                raise ValueError(f"{name} must be a number above 0 and below 1e9, not {value!r}.")
        check_count("max_requests", max_requests)
        self.url, self.max_mismatch = url.rstrip("/"), max_mismatch
        self._way, self._folder = weights, None if folder is None else Path(folder).expanduser()
        self._timeout, self._max_requests = timeout, max_requests
        self._updater: Updater | None = None
        self._served: Served | None = None
        self._clients: WeakSet[Client] = WeakSet()
        self._lock = threading.Lock()

    def __reduce__(self) -> Any:
        """A copy is for another process, and has not met the server."""
        options: dict[str, Any] = {"weights": self._way, "folder": self._folder, "timeout": self._timeout}
        options |= {"max_requests": self._max_requests, "max_mismatch": self.max_mismatch}
        return partial(type(self), **options), (self.url,)

    def update_weights(self, weights: PolicyWeights, version: int) -> Served:
        """Every other process that samples must `expect` the result."""
        if self._updater is None:
            self._updater = Updater(self._client(), self._way, self._folder, weights)
        self._served = self._updater.update(weights, f"step{version}")
        return self._served

    def expect(self, served: Served) -> None:
        """Samples that begin after this must come from these weights, or from later ones of the same run."""
        self._served = served

    def close(self) -> None:
        """Ends the requests in flight, and removes the files that were sent. The next update starts a new run."""
        with self._lock:
            for client in self._clients:
                client.close()
        if self._updater is not None:
            self._updater.close()
        self._updater = self._served = None

    def generate(
        self,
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
        stop_strings: Sequence[str] | None = None,
        tokenizer: Any = None,
        media: Sequence[Any] | None = None,
        record_routing: bool = False,
        next_turn: NextTurn | None = None,
    ) -> list[list[Sample]]:
        """As `seqshard.rollout.generate`. The server finds `stop_strings` with its own tokenizer.

        The log-probs are those of the distribution that was sampled from, so after `top_k` and `top_p`. A server that
        gives raw log-probs serves only at temperature 1, where those are the built-in engine's.
        """
        if any(media or ()):
            raise EngineError(
                "A prompt has an image, a video or audio, and VLLMEngine sends only text. Use the built-in engine: "
                "leave out engine, or a recipe's vllm.url."
            )
        if record_routing:
            raise EngineError("VLLMEngine gives no record of the experts. Leave out replay_routing, or the engine.")
        check_count("num_samples", num_samples)
        stops = None if stop_tokens is None else token_ids("stop_tokens", stop_tokens, _ANY_VOCABULARY)
        suppressed = token_ids("suppress_tokens", suppress_tokens, _ANY_VOCABULARY)
        strings = StopStrings(stop_strings or (), tokenizer)
        sampling = Sampling(
            max_new_tokens, temperature, top_k, top_p, frozenset(stops or ()), tuple(suppressed), 0, strings
        )
        ids = [token_ids(f"Prompt {index}", prompt, _ANY_VOCABULARY) for index, prompt in enumerate(prompts)]
        streams = [_digest(prompt, one) for prompt, one in zip(ids, seeds_of(seed, len(ids)), strict=True)]
        groups = [
            [_Episode(index, number, prompt, streams[index]) for number in range(num_samples)]
            for index, prompt in enumerate(ids)
        ]
        if not groups:
            return []
        with closing(self._client()) as client:
            call = _Call(client, self._served, sampling, stops is None)
            call.check(ids)
            call.run([episode for group in groups for episode in group], next_turn, self._max_requests)
        return [[episode.sample() for episode in group] for group in groups]

    def _client(self) -> Client:
        with self._lock:
            self._clients.add(client := Client(self.url, self._timeout))
        return client


def _digest(*values: Any) -> int:
    return xxhash.xxh3_128_intdigest(repr(values).encode())


@dataclass(eq=False)
class _Episode:
    index: int
    number: int
    prompt: list[int]
    stream: int
    """Of the prompt and its seed."""
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    stopped: bool = False
    turns: int = 1

    @property
    def seed(self) -> int:
        """For the next turn. vLLM's seeds are signed and have 64 bits."""
        return _digest(self.stream, self.number, len(self.tokens)) % 2**63

    def add(self, tokens: list[int], log_probs: list[float] | None) -> None:
        """Tokens without `log_probs` are inserted."""
        self.turns += log_probs is None
        self.tokens += tokens
        self.log_probs += [0.0] * len(tokens) if log_probs is None else log_probs
        self.mask += [int(log_probs is not None)] * len(tokens)

    def sample(self) -> Sample:
        return Sample(self.tokens, self.log_probs, self.stopped, env_mask=self.mask if self.turns > 1 else None)


class _Call:
    """One call of `generate`. Its requests wait in threads, and all else happens on the caller's."""

    def __init__(self, client: Client, served: Served | None, sampling: Sampling, stops_at_eos: bool) -> None:
        self._client, self._sampling, self._stops_at_eos = client, sampling, stops_at_eos
        self._server = served.server if served else Server.of(client)
        self._served = served or Served.found(client, self._server)
        self._request: dict[str, Any] = _NEUTRAL | _WANTED
        self._request |= {
            "model": ADAPTER_NAME if self._served and self._served.way == "adapter" else self._server.model,
            "temperature": float(sampling.temperature),
            "top_k": int(sampling.top_k or 0),
            "top_p": float(sampling.top_p or 1),
            "ignore_eos": not stops_at_eos,
            "stop_token_ids": sorted(sampling.stop_tokens),
            "stop": sampling.stop_strings.strings,
            # vLLM allows no lower bias, and its only mask lists all the tokens that remain.
            "logit_bias": dict.fromkeys(map(str, sampling.suppress_tokens), -100) or None,
        }

    def check(self, prompts: list[list[int]]) -> None:
        temperature, mode, error = self._sampling.temperature, self._server.logprobs_mode, self._client.error
        if temperature and not 0.01 <= temperature <= 2:
            raise EngineError(f"temperature is {temperature:g}, but vLLM samples at 0.01 to 2. Choose one of those.")
        if (count := len(self._request["logit_bias"] or ())) > _MOST_SUPPRESSED:
            raise EngineError(
                f"{count:,} tokens are to be suppressed, such as those that a teacher lacks, but vLLM takes at most "
                f"{_MOST_SUPPRESSED:,}. Use the built-in engine: leave out engine, or a recipe's vllm.url."
            )
        if mode != "processed_logprobs" and not (mode == "raw_logprobs" and temperature in (0, 1)):
            raise error(
                f"gives {mode}, which are not the log-probs at temperature {temperature:g}. Start it with "
                "--logprobs-mode processed_logprobs."
            )
        if not all(prompts):
            raise BatchError(f"Prompt {prompts.index([])} is empty. Give it at least a start token.")
        if (needed := max(map(len, prompts)) + self._sampling.max_new_tokens) > self._server.max_model_len:
            raise error(
                f"holds {self._server.max_model_len:,} tokens, and a prompt with max_new_tokens needs {needed:,}. "
                "Start it with a larger --max-model-len, or shorten those."
            )

    def run(self, episodes: list[_Episode], next_turn: NextTurn | None, max_requests: int) -> None:
        """The timeout is for the next reply, as a request may wait long in the server's queue."""
        waiting, in_flight = deque(episodes), dict[Future[Any], _Episode]()

        def send() -> None:
            while waiting and len(in_flight) < max_requests:
                one = waiting.popleft()
                own = {"prompt": one.prompt + one.tokens, "seed": one.seed, "max_tokens": self._room(one)}
                in_flight[in_background(partial(self._client.post, _ROUTE, self._request | own, is_timed=False))] = one

        send()
        while in_flight:
            if not (done := wait(in_flight, self._client.timeout, FIRST_COMPLETED).done):
                raise self._client.timed_out(f"any of {len(in_flight):,} requests for samples")
            ended = []
            for reply in [one for one in in_flight if one in done]:
                episode = in_flight.pop(reply)
                tokens, log_probs, episode.stopped = self._read(reply, episode)
                episode.add(tokens, log_probs)
                if episode.stopped:
                    ended.append((episode, Turn(episode.index, episode.number, list(tokens))))
            send()  # so that the server has work while the tools run
            if next_turn is not None and ended:
                waiting.extendleft(reversed(self._continued(ended, next_turn)))  # their prefixes are still cached
                send()

    def _room(self, episode: _Episode) -> int:
        return int(self._sampling.max_new_tokens) - len(episode.tokens)

    def _continued(self, ended: list[tuple[_Episode, Turn]], next_turn: NextTurn) -> list[_Episode]:
        answers = next_turn([turn for _, turn in ended])
        if not isinstance(answers, list | tuple) or len(answers) != len(ended):
            raise BatchError(f"next_turn must give a list with ids, or None, for each of its {len(ended)} turns.")
        continued = []
        for (episode, _), answer in zip(ended, answers, strict=True):
            if answer is not None:
                inserted, episode.stopped = token_ids("An answer of next_turn", answer, _ANY_VOCABULARY), False
                if len(inserted) < self._room(episode):
                    episode.add(inserted, None)
                    continued.append(episode)
        return continued

    def _read(self, reply: Future[Any], episode: _Episode) -> tuple[list[int], list[float], bool]:
        """A turn's tokens and log-probs, and whether it has stopped."""
        try:
            content = reply.result()
        except EngineError as error:
            if self._served is not None and "status 404" in str(error):  # a restart loses the adapter
                self._served.check(self._client.label(), self._client)
            raise
        with self._client.reading(_ROUTE):
            (choice,) = content["choices"]
            ending, tokens = choice["finish_reason"], choice["token_ids"]
            if ending not in ("stop", "length"):
                raise self._client.error(f"ended a sample by {ending!r}. Let no other program pause it or abort.")
            log_probs = [float(one) for one in choice["logprobs"]["token_logprobs"]]
            if fault := self._fault(choice, episode, log_probs):
                raise self._client.error(f"{fault}. Check that nothing between changes requests or replies.")
            if ending == "length" and len(tokens) < self._room(episode):
                raise self._client.error(
                    f"cut a sample off at {len(tokens):,} of {self._room(episode):,} tokens. Start it with "
                    "--generation-config vllm, and no limit in --override-generation-config."
                )
            # vLLM writes -9999 for -inf, and raw log-probs can be 0 but for rounding.
            if not all(math.isfinite(one) and -9999 < one < 1e-3 for one in log_probs):
                raise self._client.error("gave a sampled token an impossible log-prob. Check the weights for NaN.")
            labels = [span["version"] for span in choice["weight_versions"]]
            if self._served is not None:
                for label in labels or ["none"]:
                    self._served.check(label, self._client)
        return tokens, log_probs, ending == "stop"

    def _fault(self, choice: dict[str, Any], episode: _Episode, log_probs: list[float]) -> str | None:
        tokens, stops = choice["token_ids"], self._sampling.stop_tokens
        if choice["prompt_token_ids"] != episode.prompt + episode.tokens:
            return "answered another prompt than it was sent"
        if not 0 < len(tokens) <= self._room(episode) or len(tokens) != len(log_probs):
            return f"gave {len(tokens):,} tokens and {len(log_probs):,} log-probs for {self._room(episode):,} or fewer"
        if not all(type(token) is int and token >= 0 for token in tokens):
            return "gave something else than token ids"
        if not stops.isdisjoint(tokens[:-1]) or not set(self._sampling.suppress_tokens).isdisjoint(tokens):
            return "sampled a suppressed token, or went on after a stop token"
        has_cause = self._stops_at_eos or tokens[-1] in stops or choice["stop_reason"] in self._request["stop"]
        return (
            "stopped a sample at no stop token or string"
            if choice["finish_reason"] == "stop" and not has_cause
            else None
        )
