"""What TRL's GRPO and RLOO trainers need besides: completions and rewards that are the same on all ranks."""

import asyncio
import math
import zlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from seqshard.errors import BatchError, RewardError
from seqshard.notices import say_once
from seqshard.parallel.sync import from_all_ranks, on_first_rank, raise_on_all_ranks
from seqshard.patches.state import shadowed
from seqshard.patches.structure import has_sharded_weights
from seqshard.rollout import generate
from seqshard.trainer.methods.frozen import FrozenModel
from seqshard.trainer.metrics import Mean
from seqshard.trainer.trl_mixin.calls import NO_MEDIA
from seqshard.trainer.trl_mixin.method import TRLMethod

_GENERATION_SETTINGS = ("max_new_tokens", "suppress_tokens", "temperature", "top_k", "top_p")


class TRLOnlineMethod(TRLMethod):
    _forwards = 0
    """The training forwards so far."""
    _seeded: tuple[Any, int] = None, 0
    """The step that a seed was last drawn in, and how many came before it there."""

    def configure(self) -> None:
        super().configure()
        for applies, message in self._refusals():
            if applies:
                raise ValueError(message)
        args, mesh = self._trainer.args, self._mesh
        # TRL's config has multiplied by all ranks. Its tensor parallelism divides again in the same way.
        # It has also filled in both settings, and keeps no record of which one was given.
        size = args.per_device_train_batch_size * mesh.dp_size * args.steps_per_generation
        if size % args.num_generations:
            raise ValueError(
                f"A generation has {size} completions (per_device_train_batch_size × {mesh.dp_size} replicas × "
                f"steps_per_generation), which num_generations={args.num_generations} does not divide. Change one."
            )
        if size != args.generation_batch_size:
            say_once(
                f"generation_batch_size is {size} and not {args.generation_batch_size}, because the {mesh.sp_size} "
                f"ranks of an SP group share one batch. For {args.generation_batch_size}, leave it out and set "
                f"steps_per_generation={args.steps_per_generation * mesh.sp_size}."
            )
        args.generation_batch_size = size
        if args.eval_strategy != "no":
            self._check_evaluation()

    def _check_evaluation(self) -> None:
        args, replicas = self._trainer.args, self._mesh.dp_size
        if args.per_device_eval_batch_size * replicas % (group := args.num_generations_eval or args.num_generations):
            raise ValueError(
                f"An evaluation batch (per_device_eval_batch_size × {replicas} replicas) would split a prompt's "
                f"{group} completions. Make it a multiple of that, or set num_generations_eval."
            )

    def _refusals(self) -> list[tuple[Any, str]]:
        trainer, args = self._trainer, self._trainer.args
        ours = "seqshard.GRPOTrainer" + '(..., advantages="rloo")' * (self.name == "RLOOTrainer")
        given = vars(trainer)
        unknown = sorted(set(args.generation_kwargs or ()) - set(_GENERATION_SETTINGS))
        unsampled = {
            "min_p": args.min_p,
            "repetition_penalty": args.repetition_penalty != 1,
            "cache_implementation": args.cache_implementation,
            "use_transformers_continuous_batching": args.use_transformers_continuous_batching,
            f"generation_kwargs' {', '.join(unknown)}": unknown,
        }
        return [
            (args.use_vllm, f"TRL's vLLM client cannot serve SP groups. Unset use_vllm, or use {ours} with engine=."),
            (
                any(given.get(name) for name in ("tools", "environment_factories", "rollout_func")),
                "Every rank would run TRL's tools, environments or rollout_func, and get its own results. Pass them to "
                f"{ours}.",
            ),
            *(
                (is_set, f"seqshard samples the completions, and its engine has no {name}. Leave it unset.")
                for name, is_set in unsampled.items()
            ),
            (
                getattr(args, "cast_lm_head_to_fp32", False),
                "cast_lm_head_to_fp32 replaces the head's forward, which seqshard's fused head never calls. Unset it.",
            ),
            (
                getattr(args, "use_adaptive_entropy", False),
                "A checkpoint would not hold use_adaptive_entropy's coefficient. Set a fixed entropy_coef.",
            ),
        ]

    def attach(self, record: Callable[..., None]) -> None:
        super().attach(record)
        trainer = self._trainer
        self._frozen += [FrozenModel(one, trainer) for one in trainer.reward_funcs if isinstance(one, nn.Module)]

    def can_save(self) -> bool:
        """Not while completions are still to be trained on, except at the run's end."""
        args = self._trainer.args
        is_spent = self._forwards % (args.steps_per_generation * args.num_iterations) == 0
        return is_spent or self._trainer.control.should_training_stop

    def loader(self, dataset: Any, collator: Any, sampler: Any, batch_size: int) -> Any:
        return super().loader(dataset, collator, None if sampler is None else _OwnOrder(sampler), batch_size)

    def mean_loss(self, dataloader: Any, after_batch: Callable[[], None]) -> Mean:
        self._check_evaluation()
        return super().mean_loss(dataloader, after_batch)

    @contextmanager
    def training(self) -> Iterator[None]:
        # A resumed run starts with a generation, so TRL need not work out where it is in one. It counts tokens itself.
        args = self._trainer.args
        uncounted = shadowed(args, "include_num_input_tokens_seen", "no")
        with self.running(), shadowed(args, "ignore_data_skip", True), uncounted:
            yield
        self._forwards += 1

    @contextmanager
    def running(self) -> Iterator[None]:
        given = self._trainer.reward_funcs
        shared = [one if isinstance(one, nn.Module) else partial(self._reward, one) for one in given]
        with super().running(), shadowed(self._trainer, "reward_funcs", shared):
            yield

    def _replacements(self) -> dict[str, Any]:
        return super()._replacements() | {
            "unwrap_model_for_generation": lambda *_, **__: nullcontext(self),
            "shuffle_sequence_dict": partial(self._shuffle, self._module.shuffle_sequence_dict),
        }

    def generate(self, input_ids: Tensor, attention_mask: Tensor, generation_config: Any, **media: Any) -> Tensor:
        """In the place of the model's own. Each replica samples a share of the prompts."""
        if media:
            raise BatchError(f"With the mixin, TRL's {self.name} trains on text. {NO_MEDIA}")
        mesh, config, seed = self._mesh, generation_config, self._next_seed()
        rows = [ids[mask].tolist() for ids, mask in zip(input_ids.cpu(), attention_mask.cpu().bool(), strict=True)]
        copies = math.gcd(*(len(list(run)) for _, run in groupby(rows)))
        own = torch.arange(0, len(rows), copies).tensor_split(mesh.dp_size)[mesh.dp_rank].tolist()
        stops, trainer = config.eos_token_id, self._trainer
        options = {name: getattr(config, name) for name in _GENERATION_SETTINGS}
        options |= {"top_k": config.top_k or None, "suppress_tokens": config.suppress_tokens or ()}
        options |= {"stop_tokens": [stops] if isinstance(stops, int) else stops, "num_samples": copies}
        options |= {"seed": [seed + row for row in own]}
        # With sharded weights a rollout raises on all ranks, and else only within its SP group.
        barrier = nullcontext() if has_sharded_weights(trainer.model) else raise_on_all_ranks(BatchError)
        with barrier:
            groups = generate(trainer.model, [rows[row] for row in own], **options)
        sampled = [list(sample.tokens) for group in groups for sample in group] if mesh.sp_rank == 0 else []
        completions = [torch.tensor(tokens) for theirs in from_all_ranks(sampled) for tokens in theirs]
        padded = nn.utils.rnn.pad_sequence(completions, batch_first=True, padding_value=config.pad_token_id)
        return torch.cat([input_ids, padded.to(input_ids.device)], 1)

    def _shuffle(self, shuffle: Callable[[Any], Any], batch: Any) -> Any:
        """It draws from torch's own stream, which a reward function may have advanced on one rank."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._next_seed())
            return shuffle(batch)

    def _next_seed(self) -> int:
        """The same on all ranks, on any mesh, and in a resumed run."""
        trainer, (last, count) = self._trainer, self._seeded
        step = trainer.state.global_step, trainer.model.training
        self._seeded = step, count + 1 if step == last else 0
        return zlib.crc32(repr((trainer.args.seed, *self._seeded)).encode())

    def _reward(self, function: Callable[..., Any], /, **arguments: Any) -> list[Any]:
        """One rank scores all completions, as a function may be random, or compare them with each other."""

        def score() -> list[Any]:
            rewards = function(**arguments)
            if isinstance(rewards, Awaitable):
                rewards = asyncio.run_coroutine_threadsafe(_awaited(rewards), self._trainer.async_loop).result()
            return [None if reward is None else float(reward) for reward in rewards]

        return on_first_rank(score, RewardError)


class _OwnOrder:
    """TRL's sampler seeds each epoch itself, so this hides its generator from the loader."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        return iter(self._sampler)

    def __len__(self) -> int:
        return len(self._sampler)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result
