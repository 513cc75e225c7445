"""Time several samples of one long prompt, from seqshard.rollout.generate and from the stock generate.

    .venv/bin/torchrun --nproc-per-node 2 scripts/benchmark_rollout.py

All ranks form one SP group, with one thread each. The stock model is timed in three ways, each on the same cores:

    stock    one call with num_return_sequences, in one process with a thread for each rank
    split    the same call on every rank, for its share of the samples
    cached   as stock, but the prompt is computed once beforehand and its cache copied for each sample
"""

import argparse
import copy
import inspect
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import seqshard
from seqshard.rollout import Sample, generate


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
    if dist.get_rank() == 0:
        torch.set_num_threads(dist.get_world_size())
        run()
        torch.set_num_threads(1)


def seconds(run: Callable[[], object]) -> float:
    """Until the last rank has finished."""
    dist.barrier()
    start = time.perf_counter()
    run()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    dist.barrier()
    return time.perf_counter() - start


def log_prob_error(stock: Any, prompt: Tensor, sample: Sample) -> float:
    """Against one forward of the stock model over the prompt and the sample."""
    tokens = torch.tensor([sample.tokens], device=prompt.device)
    logits = stock(torch.cat([prompt, tokens[:, :-1]], 1), logits_to_keep=len(sample.tokens), use_cache=False).logits
    expected = logits.float().log_softmax(2).gather(2, tokens[..., None]).flatten().cpu()
    return (expected - torch.tensor(sample.log_probs)).abs().max().item()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--against", nargs="+", choices=["stock", "split", "cached"], default=["stock"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    mesh = seqshard.init_mesh(sp=seqshard.init_mesh().world_size)
    if options.samples % mesh.sp_size:
        parser.error(f"--samples must be a multiple of the {mesh.sp_size} ranks")

    stock = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(mesh.device)
    ours = seqshard.parallelize(copy.deepcopy(stock), mesh)
    ids = AutoTokenizer.from_pretrained(options.model)(inspect.getsource(statistics), verbose=False).input_ids
    ids = (ids * (options.prompt_tokens // len(ids) + 1))[: options.prompt_tokens]
    prompt = torch.tensor([ids], device=mesh.device)
    roll = partial(
        generate, ours, [ids], max_new_tokens=options.new_tokens, num_samples=options.samples, stop_tokens=()
    )

    def contenders(prompt: Tensor) -> dict[str, Callable[[], object]]:
        run = partial(stock_samples, stock, prompt, new_tokens=options.new_tokens)
        return {
            "stock": partial(on_first_rank, partial(run, options.samples)),
            "split": partial(run, options.samples // mesh.sp_size),
            "cached": partial(on_first_rank, partial(run, options.samples, cached=True)),
        }

    # Each rank checks one sample. This and a short prompt also warm everything up.
    error = torch.tensor(log_prob_error(stock, prompt, roll()[0][-mesh.sp_rank]), device=mesh.device)
    dist.all_reduce(error, dist.ReduceOp.MAX)
    if options.dtype == "float32" and not error <= 1e-4:
        raise SystemExit(f"A log-prob is off by {error:.1e}.")
    for name in options.against:
        seconds(contenders(prompt[:, :32])[name])

    # Taking turns within each round lets a busy machine slow them all alike.
    runs = [roll, *map(contenders(prompt).get, options.against)]
    times = torch.tensor([[seconds(run) for run in runs] for _ in range(options.rounds)])
    if mesh.sp_rank == 0:
        print(f"{options.samples} samples of {options.new_tokens} tokens from {len(ids)}, at sp={mesh.sp_size}")
        print(f"{options.dtype} on {mesh.device.type}: {times[:, 0].median():.2f} s, log-probs within {error:.1e}")
        for name, ratios in zip(options.against, (times[:, 1:] / times[:, :1]).T.tolist(), strict=True):
            print(f"against {name:8}{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
