"""Short runs of TRL's trainers: with the mixin on ranks, and stock in one process with the batch of all replicas."""

import asyncio
import copy
import random
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

import seqshard
from tests.support.chats import byte_tokenizer
from tests.support.launchers import assert_sharded, launched, launcher, scale_down
from tests.support.models import randomise, tiny, tiny_config, with_lora
from tests.support.reference import LOSS_TOLERANCE, assert_same_gradients
from tests.support.steps import raised_by

ONLINE = ("GRPO", "RLOO")
_UNSTEADY = ("runtime", "per_second", "_time", "total_flos")
# TRL then sends no telemetry.
_QUIET = {"CI": "1", "TQDM_DISABLE": "1"}


def records(kind, count, seed=0):
    """Prompts are long enough to be shared by their two responses."""
    rng = random.Random(seed)

    def text(shortest, longest):
        return "".join(rng.choices("abcdefgh", k=rng.randint(shortest, longest)))

    rows = [{"prompt": text(2, 30), "chosen": text(1, 9), "rejected": text(1, 9)} for _ in range(count)]
    if kind == "KTO":
        return [{"prompt": row["prompt"], "completion": row["chosen"], "label": rng.random() < 0.5} for row in rows]
    if kind in ONLINE:
        return [{"prompt": row["prompt"], "weight": rng.random()} for row in rows]
    return [row | {"margin": rng.random()} for row in rows] if kind == "Reward" else rows


def mean_id(completion_ids, weight, **_):
    """It also draws from torch's stream, as one rank alone calls it."""
    torch.rand(3)
    return [scale * sum(ids) / len(ids) / 50 for ids, scale in zip(completion_ids, weight, strict=True)]


async def place_in_batch(completions, log_metric, **_):
    await asyncio.sleep(0)
    log_metric("scored", len(completions))
    return [None if index == 1 else index % 3 for index in range(len(completions))]


@dataclass
class Run:
    kind: str
    settings: dict = field(default_factory=dict)
    model_type: str = "llama"
    adapter: str | None = None
    """A "new" one, by `peft_config`, or a "trained" one, of which TRL keeps a copy as the reference."""
    given_reference: bool = False
    reward_model: bool = False
    samples: int = 9
    """They leave a last micro-batch in which one replica has nothing."""
    options: dict = field(default_factory=dict)
    streams: bool = False
    eval_parts: bool = False

    def model(self, is_classifier):
        size = {"vocab_size": len(byte_tokenizer()), "num_hidden_layers": 2}
        if is_classifier:
            config = tiny_config(self.model_type, num_labels=1, **size)
            return randomise(AutoModelForSequenceClassification.from_config(config, attn_implementation="eager"))
        model = tiny(self.model_type, **size)
        # Completions must differ in length.
        model.generation_config.eos_token_id = list(range(2, 42))
        return model

    def save_model(self, folder):
        self.model(self.kind == "Reward").save_pretrained(folder / "model")
        byte_tokenizer().save_pretrained(folder / "model")

    def trainer(self, folder, name, mesh=None, dp=1, **settings):
        """With a `mesh` the mixin's, and else the stock one for `dp` replicas' batches."""
        import trl
        from datasets import Dataset, disable_progress_bars
        from peft import LoraConfig

        disable_progress_bars()
        stock, is_online = getattr(trl, f"{self.kind}Trainer"), self.kind in ONLINE
        defaults = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 1.5}
        defaults |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "num_train_epochs": 1}
        defaults |= {"gradient_accumulation_steps": 2, "logging_steps": 1, "save_strategy": "no", "bf16": False}
        defaults |= {"use_cpu": True, "disable_tqdm": True, "model_init_kwargs": {"use_kernels": False}}
        if is_online:
            defaults |= {"num_generations": 4, "max_completion_length": 6, "max_steps": 2, "temperature": 0.8}
        settings = defaults | self.settings | settings
        settings |= {key: settings[key] * dp for key in settings if key.startswith("per_device")}
        model, options = str(folder / "model"), {}
        if self.adapter == "new":
            task = "SEQ_CLS" if self.kind == "Reward" else "CAUSAL_LM"
            options["peft_config"] = LoraConfig(task_type=task, r=4, lora_alpha=40, target_modules=["q_proj", "v_proj"])
        elif self.adapter == "trained":
            model = with_lora(self.model(False), target_modules=["q_proj", "v_proj"])
        if self.given_reference:
            options["ref_model"] = self.model(False)
            options["ref_model"].lm_head.weight.data *= 0.9
        if is_online:
            options["reward_funcs"] = [mean_id, place_in_batch, *([self.model(True)] if self.reward_model else [])]
            options["reward_processing_classes"] = [None, None, byte_tokenizer()][: len(options["reward_funcs"])]
        # Stock weighs a last batch by the count of prompts that is left over, also where it holds completions.
        counts = self.samples, 4 if is_online else 5
        data = [Dataset.from_list(records(self.kind, count, seed)) for seed, count in enumerate(counts)]
        if self.streams:
            data[0] = data[0].to_iterable_dataset()
        held_out = {"a": data[1], "b": data[1].select(range(3))} if self.eval_parts else data[1]
        options |= {"train_dataset": data[0], "eval_dataset": held_out, "processing_class": byte_tokenizer()}
        options |= self.options
        args = getattr(trl, f"{self.kind}Config")(str(folder / name), **copy.deepcopy(settings))
        if mesh is None:
            return stock(model, args=args, **options)
        made = type("Mixed", (seqshard.Trainer, stock), {})(model, args=args, mesh=mesh, **options)
        scale_down(made)
        return made


def spied(function, note):
    def spy(*args, **kwargs):
        before = torch.get_rng_state()
        result = function(*args, **kwargs)
        note(before, result)
        return result

    return spy


def module_of(run):
    import trl

    return sys.modules[getattr(trl, f"{run.kind}Trainer").__module__]


def train_mixed(mesh, run, folder, way, name="mixed", resume=None, **settings):
    """The logs, what was sampled, and how it was shuffled."""
    completions, shuffles, held = [], [], []
    with launched(_QUIET | launcher(way, precision="bf16" if run.settings.get("bf16") else "no")), ExitStack() as stack:
        trainer = run.trainer(folder, name, mesh, **settings)
        if run.kind in ONLINE:
            trainer._trl.generate = spied(trainer._trl.generate, lambda _, result: completions.append(result))
            shuffle = spied(module_of(run).shuffle_sequence_dict, lambda state, _: shuffles.append(state))
            stack.enter_context(patch.object(module_of(run), "shuffle_sequence_dict", shuffle))
        reference = getattr(trainer, "ref_model", None)
        if reference is not None:
            reference.model.norm.register_forward_hook(lambda _, __, output: held.append(output.shape[0]))
        trainer.train(resume)
        trainer.evaluate()
        trainer.save_model()
        if mesh.ep_size == 1:
            assert_sharded(trainer)
        if reference is not None:
            if mesh.ep_size == 1:
                assert_sharded(trainer, reference)
            assert set(held) <= {1}, "the reference runs on a shard, which is one row"
    return trainer.state.log_history, completions, shuffles


def train_stock(run, folder, dp, completions, shuffles):
    """It is given the same completions, and shuffles them alike. Greedy ones must be those that it samples itself."""
    with launched(_QUIET), ExitStack() as stack:
        trainer = run.trainer(folder, "stock", dp=dp)
        trainer.save_model(str(folder / "start"))
        if run.kind in ONLINE:
            completions, shuffles, shuffle = iter(completions), iter(shuffles), module_of(run).shuffle_sequence_dict

            def generate(input_ids, **options):
                result = next(completions)
                assert torch.equal(result[:, : input_ids.shape[1]], input_ids)
                if trainer.args.top_k == 1:
                    assert torch.equal(result, type(trainer.model).generate(trainer.model, input_ids, **options))
                return result

            def shuffle_alike(batch):
                torch.set_rng_state(next(shuffles))
                return shuffle(batch)

            trainer.model.generate = generate
            stack.enter_context(patch.object(module_of(run), "shuffle_sequence_dict", shuffle_alike))
        trainer.train()
        trainer.evaluate()
        trainer.save_model()
    return trainer.state.log_history


def refusal(mesh, run, folder, resume=None):
    with launched(_QUIET):
        return raised_by(lambda: run.trainer(folder, "refused", mesh).train(resume))


def saved(folder):
    (path,) = folder.glob("*model.safetensors")
    return load_file(path)


def assert_same_logs(actual, expected):
    """All that stock TRL logs, and that does not depend on the clock."""
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        theirs = {name: value for name, value in theirs.items() if not name.endswith(_UNSTEADY)}
        assert all(ours[name] is None for name in theirs if theirs[name] is None)
        theirs = {name: value for name, value in theirs.items() if value is not None}
        assert {name: ours.get(name) for name in theirs} == pytest.approx(theirs, rel=5e-5, abs=LOSS_TOLERANCE)
        for name in {"loss", "eval_loss"} & theirs.keys():
            assert ours[name] == pytest.approx(theirs[name], abs=LOSS_TOLERANCE)


def assert_same_weights(start, actual, expected):
    start = saved(start)
    changes = [{name: (end[name] - start[name]).double() for name in end} for end in map(saved, (actual, expected))]
    assert any(change.any() for change in changes[1].values())
    assert_same_gradients(*changes)


def assert_trains_as_stock(ranks, run, folder, way="ddp", **settings):
    run.save_model(folder)
    history, *sampled = ranks.run(train_mixed, run, folder, way, **settings)[0]
    assert_same_logs(history, train_stock(run, folder, ranks.dp, *sampled))
    assert_same_weights(folder / "start", folder / "mixed", folder / "stock")
    return history, *sampled
