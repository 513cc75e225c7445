"""Recipes on numbered samples of two tasks, and which of those each step of a run was given."""

import json
import re
from collections import defaultdict
from contextlib import suppress

from transformers import TrainerCallback

from seqshard.recipe.run import FineTuning
from seqshard.recipe.schema import make_recipe
from tests.support.launchers import launched

STREAM = {"streaming": True, "buffer_tokens": 1}


def is_long(number):
    return number % 2 == 1


def record(method, number):
    text = f"#{number} " + "abcdefghij"[number % 10] * (number * 7 % 5 + (16 if is_long(number) else 1))
    return {"sft": {"text": text}, "dpo": {"prompt": text, "chosen": "y", "rejected": "n"}}.get(
        method, {"prompt": text}
    )


def low_tokens(completion_ids):
    return [-sum(tokens) / 100 for tokens in completion_ids]


def numbered_recipe(folder, method, samples, data, *overrides, dp=1, rows=8):
    """For the model in `folder`. A step has `rows` rows, whatever `dp` is."""
    (folder / "data.jsonl").write_text("".join(json.dumps(record(method, number)) + "\n" for number in range(samples)))
    settings = {
        "method": method,
        "output_dir": folder / "out",
        "model": {"name": str(folder / "model")},
        "data": {"train": folder / "data.jsonl", "cache_dir": folder / "cache", "max_length": 64, **data},
        "train": {"batch_size": rows // dp, "optimizer": "sgd", "save_steps": 1000},
    }
    if method == "grpo":
        settings["rl"] = {"reward_functions": f"{__name__}:low_tokens", "num_samples": 2, "max_new_tokens": 1}
    return make_recipe(settings, overrides, "recipe")


class StoppedError(Exception):
    pass


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_save |= state.global_step == self.step

    def on_save(self, args, state, control, **_):
        if state.global_step == self.step:
            raise StoppedError


def _run(mesh, recipe, stop):
    seen = defaultdict(list)
    with launched({}):
        trainer = (job := FineTuning(recipe, mesh)).trainer
        get_batch_samples = trainer.get_batch_samples

        def noted(batches):
            for batch in batches:
                rows = [one.ids for one in batch["prompts"]] if "prompts" in batch else batch["input_ids"]
                text = "".join(job.inputs.processor.decode(ids) for ids in rows)
                numbers = [int(number) for number in re.findall(r"#(\d+)", text)]
                seen[trainer.state.global_step + 1] += numbers[:: 2 if recipe.method == "dpo" else 1]
                yield batch

        trainer.get_batch_samples = lambda batches, *rest: get_batch_samples(noted(batches), *rest)
        trainer.add_callback(StopAt(stop))
        with suppress(StoppedError):
            job.run()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    return seen if mesh.sp_rank == 0 else {}, logs


def run_steps(ranks, recipe, stop=None):
    """For each step that this launch took, its samples on all replicas and its rate. It saves and ends at `stop`."""
    results = ranks.run(_run, recipe, stop)
    rates = {entry["step"]: entry["learning_rate"] for entry in results[0][1]}
    return [
        {"samples": sorted(number for seen, _ in results for number in seen.get(step, ())), "rate": rates[step]}
        for step in sorted(results[0][0])
    ]
