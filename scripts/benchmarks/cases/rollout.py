"""Several samples of one long prompt, from seqshard.rollout.generate and from the stock generate.

The stock model is timed in three ways, each on the same cores:

    stock    one call with num_return_sequences, in one process with a thread for each rank
    split    the same call on every rank, for its share of the samples
    cached   as stock, but the prompt is computed once beforehand and its cache copied for each sample
"""

import copy
import inspect
import statistics
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import seqshard
from benchmarks.harness import ranks
from benchmarks.harness.agreement import OURS
from benchmarks.harness.report import Report, Rows
from benchmarks.harness.timing import Spread, milliseconds, seconds, take_turns
from seqshard.rollout import Sample, generate

LIMITS = {"float32": 1e-4, "bfloat16": 0.5}
"""For a log-prob. In bf16, a logit of 32 is itself rounded by up to 0.125."""


def stock_samples(model: Any, prompt: Tensor, samples: int, new_tokens: int, cached: bool = False) -> None:
    """Plain sampling at temperature 1, to the full length."""
    options = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": None}
    if cached:
        cache = DynamicCache(config=model.config)
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        model(prompt[:, :-1], logits_to_keep=1, **{name: cache})
        cache.batch_repeat_interleave(samples)
        prompt, options = prompt.expand(samples, -1), {**options, name: cache}
    else:
        options["num_return_sequences"] = samples
    ids = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new_tokens, **options)
    assert ids.shape == (samples, prompt.shape[1] + new_tokens)


def on_first_rank(run: Callable[[], object]) -> None:
    """With every rank's core, while the others sleep in the barrier that follows."""
    if ranks.RANK == 0:
        with ranks.all_cores():
            run()


def log_prob_error(stock: Any, prompt: Tensor, sample: Sample) -> float:
    """Against one forward of the stock model over the prompt and the sample."""
    tokens = torch.tensor([sample.tokens], device=prompt.device)
    logits = stock(torch.cat([prompt, tokens[:, :-1]], 1), logits_to_keep=len(sample.tokens), use_cache=False).logits
    expected = logits.float().log_softmax(2).gather(2, tokens[..., None]).flatten().cpu()
    return (expected - torch.tensor(sample.log_probs)).abs().max().item()


@torch.no_grad()
def run(settings: SimpleNamespace, report: Report) -> None:
    stock = AutoModelForCausalLM.from_pretrained(settings.model, dtype=settings.dtype, use_kernels=False).to(
        ranks.DEVICE
    )
    ours = seqshard.parallelize(copy.deepcopy(stock), seqshard.init_mesh(sp=ranks.SIZE))
    ids = AutoTokenizer.from_pretrained(settings.model)(inspect.getsource(statistics), verbose=False).input_ids
    ids = (ids * (settings.prompt_tokens // len(ids) + 1))[: settings.prompt_tokens]
    prompt, samples = torch.tensor([ids], device=ranks.DEVICE), settings.samples
    sample_ours = partial(
        generate, ours, [ids], max_new_tokens=settings.new_tokens, num_samples=samples, stop_tokens=()
    )

    def peers(prompt: Tensor) -> dict[str, Callable[[], object]]:
        sample = partial(stock_samples, stock, prompt, new_tokens=settings.new_tokens)
        ways = {
            "stock": partial(on_first_rank, partial(sample, samples)),
            "split": partial(sample, samples // ranks.SIZE),
            "cached": partial(on_first_rank, partial(sample, samples, cached=True)),
        }
        return {name: way for name, way in ways.items() if name in settings.against}

    # Each rank checks one sample. This and a short prompt also warm everything up.
    error = torch.tensor(ranks.gather(log_prob_error(stock, prompt, sample_ours()[0][-ranks.RANK]))).max().item()
    if not error <= LIMITS[settings.dtype]:
        report.fail(f"{OURS} disagrees with a stock forward: a log-prob is off by {error:.1e}.")
    for peer in peers(prompt[:, :32]).values():
        seconds(peer)

    times = {
        name: own.amax(1) for name, own in take_turns({OURS: sample_ours} | peers(prompt), settings.rounds).items()
    }
    rows: Rows = {
        name: {"time / seqshard's": Spread.of(own / times[OURS]), **milliseconds(own)} for name, own in times.items()
    }
    rows[OURS] |= {"worst log-prob": error}
    report.table("Sampling", rows)
