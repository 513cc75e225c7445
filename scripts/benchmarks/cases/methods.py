"""A full step of the GRPO and DPO trainers on one long prompt, with its prefix shared and not.

Each turn is a new trainer, whose first steps are on a short prompt and are not timed. The learning rate is 0, so that
all turns have the same weights, and the reference is another random model.

TRL's GRPOTrainer gives each rank its share of the responses, without the checkpointing and bf16 that it has by default.
It shares a prefix only in AsyncGRPOTrainer, which needs a vLLM server, and in the rollouts of continuous batching.
"""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, PrinterCallback, TrainerCallback, TrainingArguments
from transformers.utils.logging import disable_progress_bar

import seqshard
from benchmarks.harness import llama, ranks
from benchmarks.harness.agreement import OURS, Outcome, attempt, compare
from benchmarks.harness.contender import LIMITS
from benchmarks.harness.llama import UNSHARED
from benchmarks.harness.report import Report, Rows
from benchmarks.harness.timing import Spread, milliseconds
from seqshard.loss import PolicyObjective

WARM_UP_STEPS = 2
"""The first makes the optimizer's state, and in the second DDP regroups its buckets."""
SHORT_PROMPT, KL_COEFFICIENT, END = 8, 0.04, 0
# These losses add up the errors of many log-probs.
STEP_LIMITS = LIMITS._replace(loss=10 * LIMITS.loss)
PAGE = 256 if ranks.ON_GPU else 64
PEERS = {"trl": "TRL", "trl-batching": "TRL, continuous batching"}


class Step(NamedTuple):
    seconds: float
    outcome: Outcome
    logs: dict[str, float]


class LastStep(TrainerCallback):
    """From the end of the step before, since a rollout may come ahead of `on_step_begin`."""

    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        self.gradients = [weight.grad for weight in model.parameters()]

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        ranks.synchronize()
        if state.global_step == WARM_UP_STEPS:
            self.gradients = []
            ranks.barrier()
            self.start = time.perf_counter()
        self.end = time.perf_counter()


class Setup:
    """What all contenders get alike. A token's text is its id."""

    def __init__(self, settings: SimpleNamespace, folder: str) -> None:
        self.settings, self.folder, self.mesh = settings, folder, seqshard.init_mesh(sp=ranks.SIZE)
        self.policy, self.reference = (llama.make_model(settings, tied=True, seed=seed) for seed in range(2))
        for model in (self.policy, self.reference):
            model.config.update({"bos_token_id": None, "eos_token_id": END, "pad_token_id": END})
            model.generation_config.update(bos_token_id=None, eos_token_id=END, pad_token_id=END)
        words = {f"{token}": token for token in range(1, settings.vocabulary)} | {"<end>": END}
        tokenizer = Tokenizer(models.WordLevel(words, unk_token="1"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>")
        self._generator = torch.Generator().manual_seed(0)
        self.prompts = [*(self.text(SHORT_PROMPT) for _ in range(WARM_UP_STEPS)), self.text(settings.prompt_tokens)]

    def text(self, length: int) -> str:
        ids = torch.randint(1, self.settings.vocabulary, (length,), generator=self._generator)
        return "".join(f" {token}" for token in ids.tolist())

    def arguments(self, **more: Any) -> dict[str, Any]:
        """The gradient's norm is taken and applied, but never clips."""
        steps = {"max_steps": WARM_UP_STEPS + 1, "learning_rate": 0.0, "max_grad_norm": 1e9, "logging_steps": 1}
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        devices = {"use_cpu": not ranks.ON_GPU, "ddp_find_unused_parameters": False}
        return {"output_dir": f"{self.folder}/run", **steps, **quiet, **devices, **more}

    def parallelized(self, model: Any, shares: bool = True) -> Any:
        return seqshard.parallelize(copy.deepcopy(model), self.mesh, share_prefixes=shares)

    def ours(self, kind: Any, records: list[dict[str, str]], **options: Any) -> dict[str, Callable[[], Step]]:
        def step(shares: bool) -> Step:
            args = self.arguments(per_device_train_batch_size=1, train_sampling_strategy="sequential")
            model, reference = (self.parallelized(one, shares) for one in (self.policy, self.reference))
            data = {"train_dataset": records, "processing_class": self.tokenizer}
            return last_step(kind(model, TrainingArguments(**args), reference_model=reference, **data, **options))

        return {OURS: partial(step, True), UNSHARED: partial(step, False)}


@contextmanager
def set_up(settings: SimpleNamespace) -> Iterator[Setup]:
    disable_progress_bar()
    with TemporaryDirectory() as folder:
        yield Setup(settings, ranks.gather(folder)[0])
        ranks.barrier()


def last_step(trainer: Any) -> Step:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(clock := LastStep())
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry][-1]
    outcome = Outcome(torch.tensor(logs["loss"], dtype=torch.float64), clock.gradients)
    return Step(max(ranks.gather(clock.end - clock.start)), outcome, logs)


def time_steps(
    report: Report, steps: dict[str, Callable[[], Step]], rounds: int, for_peer: Callable[[], Outcome] | None = None
) -> Rows:
    """The first round also checks the gradients: ours without sharing against those with, and a peer's `for_peer`."""
    rows: Rows = {}
    times: dict[str, list[float]] = {}
    shared = None
    for turn in range(rounds):
        for name in list(times if turn else steps):
            if (step := steps[name]() if turn else attempt(report, name, steps[name])) is None:
                continue
            times.setdefault(name, []).append(step.seconds)
            report.progress(f"{name}: a step took {step.seconds:.2f} s")
            if not turn:
                rows[name] = {"tokens saved": step.logs.get("tokens_saved")}
                if name == OURS:
                    shared = step.outcome
                else:
                    expected = shared if name == UNSHARED or for_peer is None else for_peer()
                    assert expected is not None
                    rows[name]["worst gradient"] = compare(report, name, step.outcome, expected, STEP_LIMITS)
            del step
            ranks.release_memory()
    seconds = {name: torch.tensor(own, dtype=torch.float64) for name, own in times.items()}
    return {
        name: {"time / seqshard's": Spread.of(own / seconds[OURS]), **milliseconds(own), **rows[name]}
        for name, own in seconds.items()
    }


def run_dpo(settings: SimpleNamespace, report: Report) -> None:
    """One pair, which is new, so that the reference runs. A response's last token is the EOS."""
    with set_up(settings) as setup:
        sides = {side: setup.text(settings.new_tokens - 1) for side in ("chosen", "rejected")}
        steps = setup.ours(seqshard.DPOTrainer, [{"prompt": prompt, **sides} for prompt in setup.prompts])
        rows = time_steps(report, steps, settings.rounds)
    report.table(f"A DPO step of {settings.layers} layers", rows)
    report.target("the speed-up from sharing", rows.get(UNSHARED, {}).get("time / seqshard's"), "at least", 1.8)


class MeanId:
    """A reward that differs within a group. It keeps the responses that this rank scored last."""

    __name__ = "mean_id"

    def __call__(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.responses = completion_ids
        return [sum(ids) / len(ids) for ids in completion_ids]


def trl_step(setup: Setup, reward: MeanId, batching: bool) -> Step:
    from trl import GRPOConfig, GRPOTrainer

    settings, model = setup.settings, copy.deepcopy(setup.policy)
    model.config.name_or_path = f"{setup.folder}/reference"  # from where TRL loads it
    group = {"num_generations": settings.samples, "per_device_train_batch_size": settings.samples // ranks.SIZE}
    loss = {"beta": KL_COEFFICIENT, "use_bias_correction_kl": False, "loss_type": "dapo"}
    rollout = {"max_completion_length": settings.new_tokens, "use_transformers_continuous_batching": batching}
    if batching:
        # By default the cache takes half of the memory. Small pages share more, and a CPU's attention is masked.
        pages = settings.samples * ((settings.prompt_tokens + settings.new_tokens) // PAGE + 2)
        cache = {"page_size": PAGE, "num_blocks": pages, "max_batch_tokens": None if ranks.ON_GPU else 256}
        rollout["transformers_continuous_batching_config"] = cache
    plain = {"bf16": False, "gradient_checkpointing": False, "shuffle_dataset": False}
    args = GRPOConfig(**setup.arguments(**plain, **group, **loss, **rollout))
    args.model_init_kwargs = {"device_map": None}
    data = Dataset.from_dict({"prompt": setup.prompts})
    step = last_step(GRPOTrainer(model, reward, args, train_dataset=data, processing_class=setup.tokenizer))
    assert not model.is_gradient_checkpointing
    return step


def outcome_on_responses(setup: Setup, reward: MeanId) -> Outcome:
    """seqshard's loss and gradients on the responses that a peer has just sampled."""
    responses = [ids for own in ranks.gather(reward.responses) for ids in own]
    prompt, rewards = setup.tokenizer(setup.prompts[-1]).input_ids, torch.tensor(reward(responses))
    lengths = [len(prompt) + len(ids) for ids in responses]
    columns = {
        "input_ids": [token for ids in responses for token in (*prompt, *ids)],
        "labels": [token for ids in responses for token in (*[-100] * len(prompt), *ids)],
        "position_ids": [position for length in lengths for position in range(length)],
    }
    batch = {name: torch.tensor([values], device=ranks.DEVICE) for name, values in columns.items()}
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).repeat_interleave(torch.tensor(lengths))
    with torch.no_grad():
        fixed = setup.parallelized(setup.reference)(**batch, output_log_probs=True).log_probs
    objective = PolicyObjective(advantages[None].to(fixed), reference_log_probs=fixed, kl_coefficient=KL_COEFFICIENT)
    ours = llama.ours(setup.policy)
    ours.loss = lambda model, batch: model(**batch, objective=objective).loss
    return ours.outcome(batch)


def run_grpo(settings: SimpleNamespace, report: Report) -> None:
    """The rollout, the rewards, the reference's forward and one update."""
    with set_up(settings) as setup:
        reward, records = MeanId(), [{"prompt": prompt} for prompt in setup.prompts]
        sampling = {"num_samples": settings.samples, "max_new_tokens": settings.new_tokens}
        steps = setup.ours(seqshard.GRPOTrainer, records, rewards=reward, kl_coefficient=KL_COEFFICIENT, **sampling)
        peers = {name: key for key, name in PEERS.items() if key in settings.against}
        if peers and ranks.RANK == 0:
            setup.reference.save_pretrained(f"{setup.folder}/reference")
        ranks.barrier()
        steps |= {name: partial(trl_step, setup, reward, key == "trl-batching") for name, key in peers.items()}
        rows = time_steps(report, steps, settings.rounds, partial(outcome_on_responses, setup, reward))
    report.comparison(f"A GRPO step of {settings.layers} layers", rows)
    report.note(
        "seqshard's rollout prefills the prompt once, with or without sharing. TRL samples other responses, so its "
        "gradient is compared with seqshard's on those."
    )
    report.target("the speed-up from sharing", rows.get(UNSHARED, {}).get("time / seqshard's"), "at least", 4)
