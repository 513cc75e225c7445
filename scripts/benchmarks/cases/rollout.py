"""Several samples of one long prompt, from seqshard.rollout.generate and from the stock generate.

The stock model is timed in three ways, each on the same cores:

    stock    one call with num_return_sequences, in one process with a thread for each rank
    split    the same call on every rank, for its share of the samples
    cached   as stock, but the prompt is computed once beforehand and its cache copied for each sample

`run_uneven` has many samples of unequal lengths instead, beside transformers' continuous batching.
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
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, DynamicCache, GenerationConfig

import seqshard
from benchmarks.harness import llama, ranks
from benchmarks.harness.agreement import OURS, attempt
from benchmarks.harness.report import Report, Rows
from benchmarks.harness.timing import Spread, milliseconds, seconds, take_turns
from seqshard.rollout import Counters, Sample, generate

LIMITS = {"float32": 1e-4, "bfloat16": 0.5}
"""For a log-prob. In bf16, a logit of 32 is itself rounded by up to 0.125."""
PAGE = 256 if ranks.ON_GPU else 32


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


def continuous_batching(model: Any, prompts: list[list[int]], lengths: list[list[int]], slots: int) -> None:
    """What `generate_batch` runs, with a length for each sample. Its scheduler does not look at those."""
    requests = [(prompt, length) for prompt, own in zip(prompts, lengths, strict=True) for length in own]
    pages = sum((len(prompt) + length) // PAGE + 2 for prompt, length in requests)
    sampling = GenerationConfig(do_sample=True, temperature=1.0, top_k=0, top_p=1.0, eos_token_id=-1, pad_token_id=0)
    # By default the cache takes half of the memory. A CPU's attention is masked, so short prefills are faster there.
    limits = {"max_requests_per_batch": slots, "max_batch_tokens": None if ranks.ON_GPU else max(slots, 256)}
    config = ContinuousBatchingConfig(page_size=PAGE, num_blocks=pages, return_logprobs=True, **limits)
    with model.continuous_batching_context_manager(sampling, continuous_batching_config=config) as manager:
        asked = {manager.add_request(prompt, max_new_tokens=length): length for prompt, length in requests}
        while asked:
            if (result := manager.get_result(timeout=1)) is None:
                assert manager.is_running(), "its thread has ended"
            elif result.is_finished():
                assert len(result.generated_tokens) == asked.pop(result.request_id), result.error


@torch.no_grad()
def run_uneven(settings: SimpleNamespace, report: Report) -> None:
    """Stop tokens come by chance, so no scheduler can know a sample's length. Both sides sample the same lengths."""
    stock = llama.make_model(settings, tied=True).to(getattr(torch, settings.dtype)).eval()
    ours = seqshard.parallelize(copy.deepcopy(stock), seqshard.init_mesh())
    shape, generator = (settings.prompts, settings.prompt_tokens), torch.Generator().manual_seed(0)
    prompts, count = torch.randint(settings.vocabulary, shape, generator=generator), settings.prompts * settings.samples
    options = {"max_new_tokens": settings.new_tokens, "num_samples": settings.samples}
    options["stop_tokens"] = range(0, settings.vocabulary, settings.stop_every)
    results: dict[int | None, tuple[list[list[Sample]], Counters]] = {}

    def sample_ours(slots: int | None) -> None:
        counters = Counters()
        results[slots] = generate(ours, prompts.tolist(), max_batch_size=slots, counters=counters, **options), counters

    sample_ours(None)
    groups = results[None][0]
    error = max(log_prob_error(stock, prompts[at, None].to(ranks.DEVICE), groups[at][-1]) for at in (0, -1))
    if not error <= LIMITS[settings.dtype]:
        report.fail(f"{OURS} disagrees with a stock forward: a log-prob is off by {error:.1e}.")
    lengths = [[len(one.tokens) for one in group] for group in groups]
    bounds = {OURS: None, f"{OURS}, {settings.slots} slots": settings.slots}
    work = {name: partial(sample_ours, slots) for name, slots in bounds.items()}
    # On a CPU, its attention scores each query against the keys of the whole batch, so a smaller one is faster.
    other = count if ranks.ON_GPU else -(-settings.slots // 2)
    peers = {f"transformers, {slots} slots": slots for slots in (settings.slots, other)}
    warm_up = partial(continuous_batching, stock, prompts[:1].tolist(), [[2]], count)
    if not attempt(report, "transformers", lambda: warm_up() or True):
        peers = {}
    work |= {name: partial(continuous_batching, stock, prompts.tolist(), lengths, peers[name]) for name in peers}

    times = {name: own[:, 0] for name, own in take_turns(work, settings.rounds).items()}
    rows: Rows = {
        name: {"time / seqshard's": Spread.of(own / times[OURS]), **milliseconds(own)} for name, own in times.items()
    }
    for name, slots in bounds.items():
        own = [len(one.tokens) for group in results[slots][0] for one in group]
        steps, fewest = results[slots][1].decode_steps, max(*own, -(-sum(own) // (slots or count)))
        rows[name] |= {"steps": steps, "fewest steps": fewest, "steps / fewest": steps / fewest}
    report.table(f"{count} samples of {sum(map(sum, lengths))} tokens in all", rows)
    report.target("steps / the fewest", rows[OURS]["steps / fewest"], "at most", 1.15)
    fastest = torch.stack([times[name] for name in peers]).amin(0) if peers else None
    report.target(
        "time / transformers' best", None if fastest is None else Spread.of(times[OURS] / fastest), "at most", 1
    )
