"""What the stages that train share: a random Llama, real text, `seqshard train`, and comparing two runs' logs."""

import json
import math
import re
import socket
import sysconfig
import time
from pathlib import Path
from typing import Any

import torch
import yaml
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from gpu_check.report import table
from gpu_check.work import Work

Logs = list[dict[str, float]]
"""One entry for each step."""
_EOS = "<|endoftext|>"
# Relative, in bf16. Before the first update both runs have the same weights, and later they drift apart.
_FIRST_LIMITS = {"loss": 2e-3, "grad_norm": 3e-2}
_LATER_LIMITS = {"loss": 2e-2}


def library_source(characters: int) -> list[str]:
    """Files of Python's own library, which every machine has, up to about so many characters."""
    texts = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        if characters > 0 and (text := path.read_text("utf-8", errors="ignore")[:characters]).strip():
            texts.append(text)
            characters -= len(text)
    return texts


def llama(layers: int, hidden: int, heads: int, vocabulary: int) -> dict[str, int]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": 4 * hidden}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 4}
    return sizes | {"vocab_size": vocabulary, "max_position_embeddings": 2**17}


def save_llama(work: Work, sizes: dict[str, int], texts: list[str]) -> PreTrainedTokenizerFast:
    """With random weights, and a tokenizer that is trained on `texts`."""
    (encoder := ByteLevelBPETokenizer()).train_from_iterator(
        texts, vocab_size=sizes["vocab_size"], show_progress=False, special_tokens=[_EOS]
    )
    encoder.save(str(work.folder / "tokenizer.json"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(work.folder / "tokenizer.json"), eos_token=_EOS)
    config = LlamaConfig(**sizes, tie_word_embeddings=True, bos_token_id=None, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    with torch.device(work.device):  # the host takes 20 s for a billion weights
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for part in (model, tokenizer):
        part.save_pretrained(work.folder / "model")
    work.say(f"A random Llama of {model.num_parameters():,} weights in bf16, on the source of Python's library.")
    del model
    torch.cuda.empty_cache()
    return tokenizer


class Run:
    """`seqshard train` on that model. It starts at once, and all its ranks use the first GPU."""

    def __init__(self, work: Work, name: str, texts: list[str], length: int, ranks: int = 1, **train: Any) -> None:
        self._work, self._name, self._started = work, name, time.monotonic()
        self.output, data, recipe = (work.folder / f"{name}{end}" for end in ("", ".jsonl", ".yaml"))
        data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        keys = {
            "sp": ranks,
            "output_dir": str(self.output),
            "model": {"name": str(work.folder / "model"), "dtype": "bfloat16", "activation_checkpointing": True},
            "data": {"train": str(data), "max_length": length, "overlong": "truncate"},
            "train": {"schedule": "constant", **train},
        }
        recipe.write_text(yaml.safe_dump(keys))
        self._processes = {
            (label := f"{name}-rank{rank}"): work.start(label, "-m", "seqshard", "train", recipe, **variables)
            for rank, variables in enumerate(_as_machines(ranks) if ranks > 1 else [{}])
        }

    def finish(self) -> Logs:
        """Reports what seqshard told its user. A rank ends by itself if another fails."""
        work, statuses = self._work, [process.wait() for process in self._processes.values()]
        logs = [work.folder / f"{label}.log" for label in self._processes]
        self.printed = logs[0].read_text("utf-8", errors="replace")
        told = re.findall(r"(?:seqshard: |Training on |Resuming from ).*", self.printed)
        work.say(f"The run `{self._name}` was over within {time.monotonic() - self._started:.0f} s.")
        work.say("\n".join(f"- {line}" for line in told))
        state, failure = self.output / "trainer_state.json", f"Its ranks ended with the statuses {statuses}."
        if not state.exists():
            raise ChildProcessError(failure)
        if any(statuses):  # after training, whose figures still count
            work.fail(failure)
        elif f"Training on {work.device} " not in self.printed:
            work.fail(f"It did not train on {work.device}.")
        else:
            for log in logs:
                log.rename(f"{log}.passed")
        return [entry for entry in json.loads(state.read_text())["log_history"] if "loss" in entry]


def _as_machines(ranks: int) -> list[dict[str, str]]:
    """NCCL refuses two ranks on one GPU of a host. As hosts of their own, they talk over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    shared |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    return [shared | {"RANK": str(rank), "NCCL_HOSTID": f"rank{rank}"} for rank in range(ranks)]


def show_steps(work: Work, runs: dict[str, Logs]) -> None:
    rows = {
        name: {str(entry["step"]): f"{entry['loss']:.4f} ({entry['grad_norm']:.3g})" for entry in logs}
        for name, logs in runs.items()
    }
    work.say(table("Loss (gradient norm) in step", rows))


def check_learning(work: Work, name: str, logs: Logs) -> None:
    first, last = logs[0]["loss"], logs[-1]["loss"]
    if not last < 0.98 * first:
        work.fail(f"The loss of `{name}` went from {first:.4f} to {last:.4f}, and should fall by 2% or more.")


def check_agreement(work: Work, names: str, actual: Logs, expected: Logs) -> None:
    """Of two runs that start from the same weights, and take the same batches."""
    errors = [
        {key: abs(ours[key] / theirs[key] - 1) for key in _FIRST_LIMITS}
        for ours, theirs in zip(actual, expected, strict=True)
    ]
    found = [(f"the first {key}", errors[0][key], limit) for key, limit in _FIRST_LIMITS.items()]
    for key, limit in _LATER_LIMITS.items():
        later = [error[key] for error in errors[1:]]
        found.append((f"a later {key}", math.nan if any(map(math.isnan, later)) else max(later), limit))
    text = f"{names} differ in " + ", ".join(f"{what} by {error:.1e} (limit {limit:g})" for what, error, limit in found)
    (work.say if all(error <= limit for _, error, limit in found) else work.fail)(f"{text}.")
