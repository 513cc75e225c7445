"""Responses from the user's `rollout_func`, which runs on each SP group's first rank while the others serve it."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np
import torch.distributed as dist

from seqshard.data.digests import digest_of
from seqshard.data.document import Document
from seqshard.errors import BatchError, DataError, EngineError, RolloutError
from seqshard.parallel.sync import from_all_ranks, raise_on_all_ranks
from seqshard.patches.forward import BARRED, as_stock, check_not_barred
from seqshard.patches.state import shadowed
from seqshard.patches.structure import has_sharded_weights, output_vocabulary, transformers_model
from seqshard.rollout import Sample, generate
from seqshard.rollout.engine import in_background
from seqshard.rollout.stops import StopStrings
from seqshard.trainer.faults.watch import reported_at_once
from seqshard.trainer.methods.responses import Response, Sampler, quoted
from seqshard.trainer.methods.tools import raised, resolved

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")
_OPTIONS = ("max_new_tokens", "num_samples", "temperature", "seed", "top_k", "top_p", "stop_tokens", "stop_strings")
_ROUNDING = 1e-2
"""A sure token's log-prob may come out above 0."""
_OVERLAPS = (
    "rollout_func ran the model itself, but with overlap_steps that is training meanwhile. Sample with "
    "trainer.generate(prompt_ids), which uses the engine, or set overlap_steps to 0."
)


@dataclass
class _Call:
    """One of `rollout_func`."""

    options: dict[str, Any]
    seed: str
    stop_tokens: set[int]
    stop_strings: set[str]
    """These two are the run's, and any that it has sampled with."""
    requests: int = 0
    thread: int = 0


_CALL = ContextVar[_Call | None]("_CALL", default=None)


class FunctionSampler(Sampler):
    extras = None

    def __init__(self, *arguments: Any, function: Callable[..., Any], trainer: Any) -> None:
        super().__init__(*arguments)
        self._function, self._trainer = function, trainer
        self.is_async = inspect.iscoroutinefunction(function)
        self._guard = ExitStack()

    def start(
        self, prompts: list[Document], seeds: list[int], *, trains: bool, ahead: bool = False
    ) -> Callable[[], list[Response]]:
        sampling = self._settings.sampling(trains)
        with raise_on_all_ranks(DataError):
            media = {one: self._media(one) for one in prompts if one.media}
        stops = self._eos_tokens() | self._turn_ends  # the function may make a chat of any prompt
        options = {**self._options, "temperature": sampling["temperature"], "stop_tokens": sorted(stops)}
        # Before the hooks that gather sharded weights.
        watched = {self._model, transformers_model(self._model)} if self._settings.overlap_steps else set()
        hooks = [module.register_forward_pre_hook(check_not_barred, prepend=True) for module in watched]
        prompts = [one for one in prompts for _ in range(sampling["num_samples"])]
        job: Callable[[], list[Response]] = list
        if prompts and self._mesh.sp_rank == 0:
            seed = digest_of(list(map(str, seeds)), self._mesh.dp_rank)
            call = _Call(options, seed, stops, set(self._settings.stop_strings or ()))
            job = partial(copy_context().run, self._run, prompts, call)
            job = in_background(job).result if ahead else job

        def finish() -> list[Response]:
            try:
                with raise_on_all_ranks(RolloutError), self._served():
                    own = job()
            finally:
                for hook in hooks:
                    hook.remove()
            # A prompt's columns and the extra fields need not be fit for pickling.
            plain = [replace(one, prompt=Document(one.prompt.ids, one.prompt.trained), extras={}) for one in own]
            shared, responses = from_all_ranks(plain, self._mesh.sp_group)[0], []
            known: dict[tuple[Document, bytes], Document] = {}  # the logs know a group by its one prompt
            for prompt, one in zip(prompts, own or shared, strict=True):
                given = replace(prompt, ids=one.prompt.ids, trained=one.prompt.trained)
                given = known.setdefault((prompt, given.ids.tobytes()), given)
                responses.append(replace(one, prompt=given, media=media.get(prompt)))
            return responses

        return finish

    def _run(self, prompts: list[Document], call: _Call) -> list[Response]:
        """In a context of its own, which an async function inherits."""
        call.thread = threading.get_ident()
        _CALL.set(call)
        BARRED.set(_OVERLAPS if self._settings.overlap_steps else "")
        try:
            output = resolved(self._function([deepcopy(one.fields["prompt"]) for one in prompts], self._trainer))
        except (RolloutError, EngineError):
            raise
        except (Exception, SystemExit) as error:
            raise RolloutError(f"rollout_func {raised(error)}. Fix it, or have it catch that.") from error
        return self._read(output, prompts, call)

    def generate(self, prompts: Sequence[Sequence[int]], options: dict[str, Any]) -> list[list[Sample]]:
        if (call := _CALL.get()) is None:
            return super().generate(prompts, options)
        if self._engine is None and call.thread != threading.get_ident():
            raise RolloutError(
                "The built-in engine samples on the trainer's thread, so trainer.generate in an async rollout_func "
                "needs an engine. Name one, or make it a plain function."
            )
        if unknown := options.keys() - set(_OPTIONS):
            raise RolloutError(f"trainer.generate takes no {min(unknown)}. It takes {', '.join(_OPTIONS)}.")
        if (rows := _listed(prompts)) is None or not all(map(_are_ids, ids := list(map(_listed, rows)))):
            raise RolloutError(
                f"trainer.generate was given {quoted(prompts)}. Pass a list of token ids for each prompt."
            )
        call.requests += 1
        # Equal prompts must get other samples, in one request and in the next.
        seeds = [int(digest_of(call.seed, call.requests, at)[:15], 16) for at in range(len(ids))]
        options = {**call.options, "seed": seeds, **{name: _listed(one) or one for name, one in options.items()}}
        groups = self._sample(ids, options)
        call.stop_tokens.update(options["stop_tokens"] or ())
        call.stop_strings.update(StopStrings(options.get("stop_strings") or (), self._examples.tokenizer).strings)
        return groups

    def _sample(self, ids: list[Any], options: dict[str, Any]) -> list[list[Sample]]:
        if self._engine is not None:
            return self._engine.generate(ids, **self._with_tokenizer(options))
        options.pop("tokenizer", None)
        self._guard.close()
        try:
            return self._serve((ids, options))  # type: ignore[return-value]
        finally:
            self._keep_model_apart()

    def _with_tokenizer(self, options: dict[str, Any]) -> dict[str, Any]:
        return options | ({"tokenizer": self._examples.tokenizer} if options.get("stop_strings") else {})

    @contextmanager
    def _served(self) -> Iterator[None]:
        """Each rank takes part in all requests that need it, until the last function has returned."""
        self._keep_model_apart()
        try:
            with self._guard:
                yield
        except Exception:  # an interrupt waits for no other rank
            self._serve_others()
            raise
        self._serve_others()

    def _serve_others(self) -> None:
        is_over = self._engine is not None
        while not is_over:
            # A bad request raises in the function that has made it, which may go on.
            with suppress(BatchError):
                is_over = self._serve(None) is None

    def _serve(self, request: tuple[list[Any], dict[str, Any]] | None) -> list[list[Sample]] | None:
        """None if no rank has a request. Replicas that share weights sample in step, and others by themselves."""
        is_sharded = self._is_sharded
        requests = from_all_ranks(request, None if is_sharded else self._mesh.sp_group)
        if not any(requests):
            return None
        own = requests[self._mesh.dp_rank * self._mesh.sp_size if is_sharded else 0]
        ids, options = own or ([], {"max_new_tokens": 1})
        with reported_at_once():
            try:
                return generate(self._model, ids, **self._with_tokenizer(options), **self._settings.memory_options)
            except BatchError as error:  # all these ranks have it, so it is no fault of the run's
                refusal = error
        raise refusal

    def _keep_model_apart(self) -> None:
        """To the function it is the stock model, as one rank in a collective would wait for the others forever."""
        inner = transformers_model(self._model)
        self._guard.enter_context(as_stock(inner))
        if self._is_sharded:
            for module in {self._model, inner}:
                self._guard.callback(module.register_forward_pre_hook(_refuse_forward, prepend=True).remove)
            self._guard.enter_context(shadowed(inner, "generate", _refuse_forward))

    @property
    def _is_sharded(self) -> bool:
        return dist.get_world_size() > 1 and has_sharded_weights(self._model)

    def _read(self, output: Any, prompts: list[Document], call: _Call) -> list[Response]:
        if not isinstance(output, Mapping) or (missing := [key for key in _REQUIRED if key not in output]):
            fault = f"has no {missing[0]}" if isinstance(output, Mapping) else f"is a {type(output).__name__}"
            raise RolloutError(f"What rollout_func returned {fault}. Return a dict with {', '.join(_REQUIRED)}.")
        columns = {}
        for key, given in {"env_mask": None, **output}.items():
            is_own = key in (*_REQUIRED, "env_mask")
            if (given is None and key not in _REQUIRED[:2]) or not (is_own or isinstance(given, list)):
                given = [given] * len(prompts)
            if (values := _listed(given)) is None or len(values) != len(prompts):
                count = f"is {quoted(given)}" if values is None else f"has {len(values)} entries"
                raise RolloutError(
                    f"rollout_func was given {len(prompts)} prompts, and the {key} that it returned {count}. Return a "
                    "list with one entry for each. The prompts are already repeated, once for each sample."
                )
            columns[key] = values
        rows = ({key: values[at] for key, values in columns.items()} for at in range(len(prompts)))
        strings = StopStrings(call.stop_strings, self._examples.tokenizer)

        def has_stopped(tokens: list[int]) -> bool:
            return tokens[-1] in call.stop_tokens or strings.ends(tokens)

        return [self._checked(at, prompts[at], row, has_stopped) for at, row in enumerate(rows)]

    def _checked(self, at: int, prompt: Document, row: dict[str, Any], has_stopped: Callable[..., bool]) -> Response:
        def refuse(key: str, fault: str, remedy: str) -> NoReturn:
            raise RolloutError(f"rollout_func returned {key}[{at}] = {quoted(row[key])}, which {fault}. {remedy}.")

        keys, config = (*_REQUIRED, "env_mask"), transformers_model(self._model).config
        ids, tokens, log_probs, mask = (_listed(row[key]) for key in keys)
        for key, some in (("prompt_ids", ids), ("completion_ids", tokens)):
            if not some or not _are_ids(some):
                refuse(key, "is no list of token ids", "Give at least one id, without padding")
            limit = config.get_text_config().vocab_size if key == "prompt_ids" else output_vocabulary(config)
            if not 0 <= min(some) <= max(some) < limit:
                refuse(key, f"has an id outside of the model's {limit:,}", "Use the model's tokenizer, and no padding")
        assert ids and tokens
        if prompt.media and ids != prompt.ids.tolist():
            refuse(
                "prompt_ids", "differs from its prompt's own ids", "With images, video or audio, give the processor's"
            )
        for key, some in (("env_mask", mask), ("logprobs", log_probs)):
            if row[key] is not None and (some is None or len(some) != len(tokens)):
                refuse(key, f"does not fit the {len(tokens)} completion_ids", "Give one number for each")
        if mask is not None and not all(isinstance(one, Real) and one in (0, 1) for one in mask):
            refuse(
                "env_mask", "has other values than 0 and 1", "Give 1 for a token of the model's, and 0 for any other"
            )
        if log_probs is not None:
            log_probs = [
                one if is_sampled else 0.0 for one, is_sampled in zip(log_probs, mask or [1] * len(tokens), strict=True)
            ]
            if not all(isinstance(one, Real) and -np.inf < float(one) <= _ROUNDING for one in log_probs):
                refuse("logprobs", "has what is no log-prob", "Give each sampled token's, or None for all logprobs")
            log_probs = list(map(float, log_probs))
        stopped = has_stopped(tokens := list(map(int, tokens)))
        return Response(
            replace(prompt, ids=np.array(ids, np.int32), trained=np.zeros(len(ids), dtype=bool)),
            tokens,
            self._text(tokens, stopped),
            stopped,
            log_probs=log_probs,
            env_mask=mask and list(map(int, mask)),
            extras={key: value for key, value in row.items() if key not in keys},
        )


def _refuse_forward(*_: Any, **__: Any) -> NoReturn:
    raise RolloutError(
        "rollout_func ran the model itself, but it is on one rank, and the weights are sharded over several. Sample "
        "with trainer.generate(prompt_ids), in which the other ranks take part."
    )


def _listed(value: Any) -> list[Any] | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple | set):
        return None
    return [one.item() if getattr(one, "ndim", None) == 0 else one for one in value]


def _are_ids(values: list[Any] | None) -> bool:
    return values is not None and all(isinstance(one, Integral) and not isinstance(one, bool) for one in values)
