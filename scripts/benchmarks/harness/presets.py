"""The cases and their presets. The command line is made from this table, without torch."""

from dataclasses import dataclass, field
from typing import Any, Literal

Settings = dict[str, Any]


@dataclass(frozen=True)
class Case:
    summary: str
    function: str
    """As `module:name` in `benchmarks.cases`. It is called on every rank, with the settings and the report."""
    ranks: Literal["all", "one", "none"]
    """A case with none gets a process to itself, without a process group."""
    cpu: Settings
    gpu: Settings = field(default_factory=dict)
    """What differs on a GPU."""
    choices: dict[str, list[str]] = field(default_factory=dict)
    """The names that a setting takes. For a list they are by default the preset's."""
    targets_on: Literal["cpu", "cuda"] = "cpu"
    free: tuple[str, ...] = ("rounds", "against", "masked")
    """The settings on which its targets do not depend."""
    cpu_ranks: int = 2
    loopback: Literal["shared", "counted", "throttled"] = "shared"
    """Unless it is shared with the machine, the ranks get a network namespace of their own."""
    shares_gpus: bool = False
    """Whether it has `cpu_ranks` ranks also on GPUs, however few. It then does without its own loopback."""


@dataclass(frozen=True)
class Job:
    name: str
    settings: Settings
    device: str
    ranks: int
    as_targeted: bool
    """Whether the device, ranks and sizes are those that the case's targets were set for."""
    loopback: str
    gpus: int


def _llama(layers: int, hidden: int, heads: int, kv_heads: int, head_size: int, mlp: int, vocabulary: int) -> Settings:
    return dict(locals())


SMALL = _llama(2, 512, 8, 2, 64, 1536, 8192)
SMOLLM2 = _llama(30, 576, 8, 2, 64, 1536, 49152)
LLAMA_1B = _llama(4, 2048, 16, 4, 128, 8192, 128256)
LLAMA_8B = _llama(4, 4096, 32, 8, 128, 14336, 128256)
HEAD = {"tokens": 2048, "hidden": 576, "vocabulary": 49152, "rounds": 7}
PEERS = {"against": ["deepspeed", "liger"]}
SP_PEERS = {"against": ["deepspeed", "ringmaster"]}
OR_NO_PEERS = {"against": [*SP_PEERS["against"], "none"]}
HOST = {"offload": None, "host_gib": None, "keep_attention": False}
# SmolLM2-135M's own heads, and 8 of its 30 layers.
SMOLLM2_PART = _llama(8, 576, 9, 3, 64, 1536, 49152)
LONG_PROMPT = {"prompt_tokens": 2048, "new_tokens": 32}
SMOLLM2_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

CASES = {
    "head": Case(
        "cross-entropy from hidden states, forward and backward",
        "head:run_head",
        "one",
        HEAD | {"masked": [0.0, 0.7], "against": ["stock", "torch", "trl", "liger"]},
        {"tokens": 4096, "hidden": 4096, "vocabulary": 128256, "rounds": 11, "masked": [0.0]},
        targets_on="cuda",
    ),
    "objective": Case(
        "log-probs, entropy and a PPO objective, forward and backward",
        "head:run_objective",
        "one",
        HEAD | {"against": ["recomputing", "stock", "trl", "liger"]},
        {"tokens": 16384, "hidden": 4096, "vocabulary": 131072, "rounds": 5},
        targets_on="cuda",
    ),
    "distill": Case(
        "a divergence between two models' logits, from hidden states, forward and backward",
        "distillation:run",
        "one",
        HEAD | {"rounds": 2, "divergences": ["reverse"], "against": ["stock", "trl", "liger"]},
        {"tokens": 4096, "hidden": 4096, "vocabulary": 128256, "rounds": 11},
        choices={"divergences": ["forward", "reverse", "jsd"]},
        free=("rounds", "against", "divergences"),
    ),
    "packed": Case(
        "documents packed into one row, at sp=1",
        "step:run_packed",
        "one",
        SMALL | {"tokens": 8192, "documents": 16, "rounds": 3},
        LLAMA_1B | {"tokens": 32768, "vocabulary": 32768},
    ),
    "scaling": Case(
        "ten times the tokens in ten times the documents",
        "step:run_scaling",
        "all",
        SMALL | {"tokens": 2048, "documents": 4, "rounds": 3},
        LLAMA_1B | {"tokens": 8192},
    ),
    "overhead": Case(
        "seqshard's own time in a step, at sp=1",
        "overhead:run",
        "one",
        SMALL | {"tokens": 4096, "rounds": 5},
        LLAMA_8B | {"tokens": 16384},
    ),
    "step": Case(
        "a Llama step against a perfect split",
        "step:run_step",
        "all",
        SMALL | PEERS | {"tokens": 4096, "rounds": 15},
        LLAMA_8B | {"tokens": 16384, "rounds": 3},
    ),
    "uneven": Case(
        "the same with 9 heads and 3 KV heads",
        "step:run_step",
        "all",
        SMALL | PEERS | {"hidden": 576, "heads": 9, "kv_heads": 3, "tokens": 4096, "rounds": 15},
        {"layers": 4, "hidden": 1152, "head_size": 128, "mlp": 3072, "vocabulary": 32768, "tokens": 32768},
    ),
    "memory": Case(
        "a rank's peak memory for each added token, with checkpointing",
        "memory:run_memory",
        "all",
        SMOLLM2 | PEERS | {"lengths": [1024, 2048], "tile_tokens": 256},
        {"lengths": [16384, 32768], "tile_tokens": 2048},
    ),
    "lengths": Case(
        "time and peak memory against length, with checkpointing",
        "memory:run_lengths",
        "all",
        SMALL | PEERS | {"lengths": [1024, 2048, 4096, 8192], "tile_tokens": 256, "rounds": 3},
        _llama(4, 1024, 8, 2, 128, 4096, 128256)
        | {"lengths": [8192, 16384, 32768, 65536], "tile_tokens": 8192, "rounds": 3},
    ),
}
DEFAULT_CASES = list(CASES)
CASES |= {
    "attention": Case(
        "each attention kernel, forward and backward, on short, long and mixed documents",
        "attention:run",
        "one",
        {"heads": 8, "kv_heads": 2, "head_size": 64, "lengths": [256, 2048], "rounds": 5},
        {"heads": 32, "kv_heads": 8, "head_size": 128, "lengths": [2048, 16384, 65536], "rounds": 3},
    ),
    "planning": Case(
        "a rank's work on the host before a forward's first layer",
        "planning:run",
        "one",
        {"tokens": 2**22, "sp": 256, "heads": 32, "kv_heads": 8, "rounds": 7},
    ),
    "traffic": Case(
        "bytes on the wire over plain Ulysses', and the busiest rank's FLOPs, on five kinds of batch",
        "exchange:run_traffic",
        "all",
        {"batches": ["packed", "sliding", "gqa", "mha", "mixed"], "tokens": 2048, "seed": 1}
        | {"layers": 2, "hidden": 512, "head_size": 16, "mlp": 1536, "vocabulary": 1024}
        | SP_PEERS,
        choices=OR_NO_PEERS,
        free=("against", "batches", "seed"),
        cpu_ranks=4,
        loopback="counted",
    ),
    "throttled": Case(
        "a packed step on a link so slow that Ulysses' bytes take half of its compute time",
        "exchange:run_throttled",
        "all",
        SMALL | SP_PEERS | {"tokens": 4096, "seed": 1, "rounds": 9},
        choices=OR_NO_PEERS,
        free=("against", "rounds", "seed"),
        loopback="throttled",
    ),
    "throttled-gqa": Case(
        "the same on one document, with 8 heads to a KV head",
        "exchange:run_throttled",
        "all",
        SMALL | SP_PEERS | {"heads": 16, "head_size": 32, "tokens": 2048, "rounds": 9},
        choices=OR_NO_PEERS,
        loopback="throttled",
    ),
    "checks": Case(
        "the share of a step that the checks of the model, its hooks and its weights take",
        "checks:run",
        "all",
        SMOLLM2 | {"tokens": 1024, "rounds": 5},
        LLAMA_1B | {"layers": 16, "tokens": 16384},
    ),
    "longest": Case(
        "one step on a very long row, with tiles and offloading; Llama-8B's shapes on a GPU",
        "memory:run_longest",
        "all",
        SMALL | {"tokens": 16384, "documents": 1, "tile_tokens": 256} | HOST,
        LLAMA_8B | {"layers": 32, "tokens": 507904, "tile_tokens": 8192},
        targets_on="cuda",
        free=("offload", "host_gib", "keep_attention", "tile_tokens", "tokens"),
    ),
    "plan": Case(
        "a step's peak memory beside what `seqshard plan` predicts, with all ranks and half of them in an SP group",
        "planned_memory:run",
        "all",
        {
            "models": ["dense", "moe", "hybrid"],
            "memory_options": ["plain", "checkpointed", "kept", "tiled", "offloaded"],
        }
        | {"layers": 8, "hidden": 128, "vocabulary": 1024, "lengths": [512, 1024, 2048], "tile_tokens": 256},
        {"hidden": 1024, "vocabulary": 32768, "lengths": [8192, 16384, 32768], "tile_tokens": 2048},
        free=("models", "memory_options"),
    ),
    "delta-net": Case(
        "a step of Gated DeltaNet models, and the activations that a rank saves",
        "families:run_delta_net",
        "all",
        {"mixers": ["alone", "hybrid"], "tokens": 4096, "hidden": 512, "rounds": 5},
    ),
    "deepseek-v4": Case(
        "a step of a small DeepSeek-V4 against the stock eager model, and a rank's peak memory",
        "families:run_deepseek_v4",
        "all",
        {"lengths": [1024, 2048], "index_topk": 64, "rounds": 3},
    ),
    "hybrids": Case(
        "a step of small Nemotron-H, Kimi Linear, Qwen4 and GLM-5 models, what a rank saves, and the ranks' balance",
        "hybrids:run",
        "all",
        {"architectures": ["nemotron_h", "kimi_linear", "qwen4", "glm_5"], "tokens": 4096, "hidden": 256}
        | {"index_topk": 256, "rounds": 3},
        free=("rounds", "architectures"),
    ),
    "vision": Case(
        "a vision-language step on equal images, and a rank's share of the encoder's work",
        "vision:run",
        "all",
        {
            "encoders": ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v", "gemma3", "internvl", "mistral3"],
            "images": 8,
            "pixels": 448,
            "rounds": 5,
        },
    ),
    "stages": Case(
        "a step of several micro-batches under pp, sp and dp, beside torch's own pipeline stage",
        "pipeline:run",
        "all",
        {"tokens": 512, "micro_batches": 8, "hidden": 384, "rounds": 5},
    ),
    "experts": Case(
        "bytes, time and peak memory of an MoE step with ep, beside FSDP2 alone and transformers' expert parallelism",
        "experts:run",
        "all",
        _llama(2, 512, 8, 2, 64, 256, 512)
        | {"experts": 32, "top_k": 4, "tokens": 1024, "against": ["transformers"], "rounds": 5},
        _llama(4, 2048, 16, 4, 128, 1024, 4096) | {"tokens": 8192},
        choices={"against": ["transformers", "none"]},
        cpu_ranks=4,
        loopback="counted",
        shares_gpus=True,
    ),
    "loading": Case(
        "how far loading and sharding a model raise each process's resident memory, beside from_pretrained",
        "loading:run",
        "all",
        _llama(8, 512, 8, 2, 64, 256, 512) | {"experts": 32, "top_k": 4, "file_mib": 64},
        cpu_ranks=4,
    ),
    "saving": Case(
        "how far checkpoints, save_model and a LoRA merge raise each process's resident memory",
        "saving:run",
        "all",
        _llama(12, 512, 8, 2, 64, 256, 512) | {"experts": 16, "top_k": 4, "file_mib": 32},
        cpu_ranks=4,
    ),
    "rollout": Case(
        "several samples of one long prompt, beside the stock generate",
        "rollout:run",
        "all",
        {"model": SMOLLM2_NAME, "dtype": "float32", "prompt_tokens": 2048, "samples": 8, "new_tokens": 16}
        | {"against": ["stock"], "rounds": 3},
        {"dtype": "bfloat16"},
        choices={"against": ["stock", "split", "cached"], "dtype": ["float32", "bfloat16"]},
    ),
    "rollout-memory": Case(
        "a rank's share of a long prompt's KV cache, and the weights that a rollout gathers under FSDP2",
        "rollout_memory:run",
        "all",
        _llama(16, 256, 4, 4, 64, 512, 8192) | {"prompt_tokens": 4096, "new_tokens": 8, "samples": 4},
        LLAMA_1B | {"layers": 16, "prompt_tokens": 131072},
    ),
    "decode": Case(
        "many samples of unequal lengths: decoding steps, and time beside transformers' continuous batching",
        "rollout:run_uneven",
        "one",
        SMALL
        | {"dtype": "float32", "prompts": 32, "samples": 8, "prompt_tokens": 64, "new_tokens": 160, "stop_every": 64}
        | {"slots": 64, "rounds": 1},
        LLAMA_1B | {"dtype": "bfloat16"},
        choices={"dtype": ["float32", "bfloat16"]},
    ),
    "prefixes": Case(
        "forward and backward of several responses to one prompt, with it shared and not",
        "prefixes:run_group",
        "all",
        SMOLLM2_PART | LONG_PROMPT | {"samples": 8, "rounds": 3},
        LLAMA_1B | {"rounds": 7},
    ),
    "paths": Case(
        "forward and backward of a chat of several paths, and of its turns as separate samples",
        "prefixes:run_paths",
        "all",
        SMOLLM2_PART | {"turns": 8, "prompt_tokens": 128, "new_tokens": 64, "rounds": 3},
        LLAMA_1B | {"prompt_tokens": 1024, "new_tokens": 512, "rounds": 7},
    ),
    "grpo": Case(
        "a GRPO step with its rollout and a KL term, with the prompt shared and not, beside TRL's",
        "methods:run_grpo",
        "all",
        SMOLLM2_PART | LONG_PROMPT | {"samples": 8, "against": ["trl", "trl-batching"], "rounds": 3},
        LLAMA_1B,
    ),
    "dpo": Case(
        "a DPO step in the first epoch, with the prompt shared and not",
        "methods:run_dpo",
        "all",
        SMOLLM2_PART | LONG_PROMPT | {"rounds": 3},
        LLAMA_1B | {"prompt_tokens": 8192},
    ),
    "unshared": Case(
        "what looking for shared prefixes costs a step that has none",
        "prefixes:run_unshared",
        "all",
        SMOLLM2_PART | {"tokens": 1024, "documents": 8, "rounds": 3},
        LLAMA_1B | {"tokens": 16384, "documents": 32, "rounds": 7},
    ),
    "tree": Case(
        "the host's time to find the prefix tree of a large batch",
        "prefixes:run_tree",
        "one",
        {"tokens": 2**22, "documents": 10_000, "samples": 8, "sp": 256, "rounds": 7},
    ),
    "trace": Case(
        "the host's time for a forward of an agent trace with hundreds of paths",
        "prefixes:run_trace",
        "one",
        {"turns": 300, "prompt_tokens": 160, "new_tokens": 53, "vocabulary": 1024, "sp": 8, "rounds": 5},
    ),
    "preparation": Case(
        "time and memory to tokenize and pack chats, beside TRL's",
        "data:run_preparation",
        "none",
        {"model": SMOLLM2_NAME, "chats": [10_000, 100_000]},
    ),
    "long-chat": Case(
        "time to prepare one conversation of ever more rounds, on real chat templates",
        "long_chat:run",
        "none",
        {"model": SMOLLM2_NAME, "chat_rounds": [50, 500, 5000], "rounds": 3}
        | {"templates": ["smollm2", "qwen2_5", "llama3_1", "qwen3", "glm4moe", "mistral_7b_v0_3"]},
        choices={
            "templates": ["smollm2", "qwen2_5", "llama3_1", "qwen3", "glm4moe", "mistral_7b_v0_3", "gptoss", "gemma4"]
        },
        free=("rounds", "templates"),
    ),
    "long-text": Case(
        "memory and time to prepare one long text, beside tokenizing it in one piece",
        "long_text:run",
        "none",
        {"model": SMOLLM2_NAME, "megabytes": 30, "texts": ["code", "cjk"]},
        choices={"texts": ["code", "cjk", "emoji", "spaces", "chat"]},
        free=("texts",),
    ),
    "packing": Case(
        "how full the rows are, and how even the replicas' work, beside TRL's",
        "data:run_packing",
        "none",
        {"samples": 100_000},
    ),
}
OPTIONS = {name: value for case in CASES.values() for name, value in case.cpu.items()} | {
    "offload": 1.0,
    "host_gib": 1.0,
}
"""Every setting, with a value of its type."""
HELP = {
    "against": "the peers",
    "seed": "of the documents' lengths",
    "mixers": "DeltaNet alone, or Qwen3.5's hybrid with attention",
    "memory_options": "tiled is also checkpointed, and offloaded is also tiled",
    "pixels": "an image's side",
    "stop_every": "one token in so many is a stop token",
    "slots": "a max_batch_size to compare with the default",
    "masked": "shares of the tokens that are no targets",
    "offload": "the share of the layers, by default as many as the host has room for",
    "host_gib": "the host's memory to fill, by default 90%% of what is free",
}
_SHARES = ("masked", "offload")


def flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def make_jobs(names: list[str], given: Settings, gpus: int, ranks: int | None) -> list[Job]:
    """Raises ValueError for whatever would be ignored, or could not run."""
    if unknown := [name for name in names if name not in CASES]:
        raise ValueError(f"There is no case called {unknown[0]}. Choose from {', '.join(CASES)}.")
    for option, value in given.items():
        _check(option, value, [CASES[name] for name in names if option in CASES[name].cpu])
    if ranks is not None and not any(CASES[name].ranks == "all" for name in names):
        raise ValueError("No chosen case shards, so --ranks would be ignored. Leave it out.")
    needs_gpu_each = gpus and not all(CASES[name].shares_gpus for name in names if CASES[name].ranks == "all")
    if ranks is not None and not 1 <= ranks <= (gpus if needs_gpu_each else ranks):
        raise ValueError("--ranks must be at least 1, and with GPUs at most their number.")
    if {"offload", "host_gib"} <= given.keys():
        raise ValueError("--offload sets the share that --host-gib would derive. Give only one of them.")

    jobs, device = [], "cuda" if gpus else "cpu"
    for name in names:
        case = CASES[name]
        preset = case.cpu | (case.gpu if gpus else {})
        settings = preset | {option: value for option, value in given.items() if option in preset}
        usual = case.cpu_ranks if case.shares_gpus else gpus or case.cpu_ranks
        count = {"all": ranks or usual, "one": 1, "none": 0}[case.ranks]
        if gpus and case.loopback != "shared" and not case.shares_gpus:
            raise ValueError(f"{name} measures gloo's loopback, which GPUs do not use. Add --cpu.")
        _check_together(name, settings, count)
        resized = any(settings[option] != preset[option] for option in preset if option not in case.free)
        usual_ranks = case.ranks != "all" or count == (1 if gpus else case.cpu_ranks)
        as_targeted = device == case.targets_on and not resized and usual_ranks
        jobs.append(Job(name, settings, device, count, as_targeted, "shared" if gpus else case.loopback, gpus))
    return jobs


def _check_together(name: str, settings: Settings, ranks: int) -> None:
    factors = {
        "plan": {"hidden": 32, "layers": 4},
        "delta-net": {"hidden": 256},
        "hybrids": {"hidden": 256, "index_topk": 4},
        "vision": {"pixels": 28},
        "stages": {"hidden": 128, "micro_batches": ranks},
        "experts": {"experts": ranks, "mlp": 8, "hidden": 8},
        "loading": {"experts": ranks},
        "saving": {"experts": ranks},
        "rollout": {"samples": ranks},
        "grpo": {"samples": ranks},
        "traffic": {"hidden": 32, "tokens": 32 * ranks},
        "throttled": {"tokens": 4 * ranks},
    }
    for option, factor in factors.get(name, {}).items():
        if settings[option] % factor:
            raise ValueError(f"In {name}, {flag_of(option)} must be a multiple of {factor}, not {settings[option]}.")
    if (varied := {"grpo": "samples", "dpo": "new_tokens"}.get(name)) and settings[varied] < 2:
        raise ValueError(f"In {name}, responses must differ from each other. Raise {flag_of(varied)} to 2 or more.")
    if name == "stages" and ranks == 1:
        raise ValueError("stages needs two ranks or more. Raise --ranks, or with one GPU add --cpu.")
    if CASES[name].loopback != "shared" and ranks == 1:
        raise ValueError(f"In {name}, one rank would send nothing. Raise --ranks.")
    if settings.get("top_k", 0) > settings.get("experts", 0):
        raise ValueError(f"In {name}, a token cannot choose more experts than there are. Lower --top-k.")
    if "gqa" in settings.get("batches", ()) and ranks % 2:
        raise ValueError(f"In {name}, the batch gqa runs at sp=2. Give an even --ranks, or other --batches.")
    if settings.get("heads", 1) % settings.get("kv_heads", 1):
        raise ValueError(f"In {name}, {settings['kv_heads']} KV heads do not divide the heads. Set --kv-heads.")
    if settings.get("hidden", 0) % settings.get("heads", 1):
        raise ValueError(f"In {name}, Llama needs a width that its {settings['heads']} heads divide. Set --hidden.")
    if min(settings.get("lengths") or [settings.get("tokens", 2)]) < 2 * settings.get("documents", 1):
        raise ValueError(f"In {name}, a document would have no target. Give at least two tokens for each.")
    if name == "memory" and len(set(settings["lengths"])) != 2:
        raise ValueError("memory compares two lengths. Give --lengths two different ones.")


def _check(option: str, value: Any, takers: list[Case]) -> None:
    flag = flag_of(option)
    if not takers:
        raise ValueError(f"No chosen case has {flag}, so it would be ignored. --help lists the cases that do.")
    for one in value if isinstance(value, list) else [value]:
        if isinstance(one, str) and (isinstance(value, list) or option in takers[0].choices):
            known = dict.fromkeys(name for case in takers for name in (case.cpu | case.choices)[option])
            if one not in known:
                raise ValueError(f"{flag} has no {one} in the chosen cases. Choose from {', '.join(known)}.")
        elif option in _SHARES:
            if not 0 <= one <= 1:
                raise ValueError(f"{flag} is a share, from 0 to 1, and cannot be {one}.")
        elif not isinstance(one, str | bool) and one < 1:
            raise ValueError(f"{flag} must be at least 1, not {one}.")
