"""A run logs each source's rewards, and its prompts and completions as text."""

import json
import random
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from huggingface_hub.utils import filter_repo_objects
from PIL import Image
from transformers import TrainingArguments, integrations

import seqshard
from seqshard.recipe.schema import Recipe
from seqshard.trainer.methods.completions import COMPLETIONS, as_json, bounded
from seqshard.trainer.methods.text_trackers import send_rows
from tests.support.cases import exhaustive_except
from tests.support.chats import byte_tokenizer
from tests.support.launchers import launched
from tests.support.methods import policy, steps_of
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.support.training import make_trainer

# At dp=2 in this order, one replica has only sums and the other only stories.
SOURCES = ["openai/sums", "openai/sums", "stories", "stories"] * 4
ROWS = [
    {
        "data_source": source,
        "prompt": [{"role": "user", "content": f"Task {index}"}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": str(index)},
        "extra_info": {"split": "train", "index": index, "tools_kwargs": None},
    }
    for index, source in enumerate(SOURCES)
]
HOSTILE = "<img src=x> ![a](b)\n```\n# \x1b[2J\x00\x9b\u2028\ud800\\"


def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    assert ground_truth == str(extra_info["index"])
    own = {"acc": True, "pred": HOSTILE} if data_source == "openai/sums" else {"style": 0.25}
    return {"score": score(int(ground_truth), solution_str) + bonus, **own}


def score(index, text):
    return index + sum(map(ord, text)) % 7


def with_hooks(completions, data_source, trainer_state, log_metric, log_extra):
    if "stories" in data_source:
        log_metric("at_step", trainer_state.global_step)
        log_metric("reward", -1)
    log_extra("picture", [Image.new("L", (1, 1))] * len(completions))
    return [1 if source == "stories" else None for source in data_source]


def run(mesh, folder, options=None, resume=None, kind=seqshard.GRPOTrainer, evaluates=False, **arguments):
    data = {"train_dataset": Dataset.from_list(ROWS), "processing_class": byte_tokenizer(), "data_collator": None}
    options = {"rewards": [compute_score], "num_samples": 2, "max_new_tokens": 3, **data, **(options or {})}
    usual = {"max_steps": 2, "gradient_accumulation_steps": 1, "train_sampling_strategy": "sequential"}
    with launched({}):
        trainer = make_trainer(mesh, policy(), folder, options, kind, **usual | arguments)
        before = [trainer.evaluate(ROWS[:2])] if evaluates else []
        trainer.train(resume)
        return before + trainer.state.log_history


def lines_in(folder):
    return [json.loads(line) for line in (folder / COMPLETIONS).read_text("utf-8").splitlines()]


def index_of(line):
    return int(line["prompt"][0]["content"].split()[1])


@pytest.mark.slow
def test_replicas_with_other_sources_and_keys_log_them_all(ranks, tmp_path):
    options = {"rewards": [compute_score, with_hooks], "eval_dataset": {"a": ROWS[:3], "b": ROWS[3:4]}}
    histories = ranks(2, 2).run(run, tmp_path, options, eval_strategy="steps", eval_steps=2)
    lines, rewards = lines_in(tmp_path), defaultdict(list)
    prompts = [(1, "train", range(4)), (2, "train", range(4, 8)), (2, "eval_a", range(3)), (2, "eval_b", [3])]
    assert sorted((line["step"], line["split"], index_of(line)) for line in lines) == sorted(
        (step, split, index) for step, split, indices in prompts for index in indices
    )
    for line in lines:
        is_story, responses = line["source"] == "stories", line["responses"]
        assert line["source"] == SOURCES[index_of(line)]
        first, second = (score(index_of(line), one["completion"][0]["content"]) + is_story for one in responses)
        assert [one["reward"] for one in responses] == [first, second]
        assert responses[0]["rewards"] == {"compute_score": first - is_story, "with_hooks": 1 if is_story else None}
        assert responses[0]["details"]["compute_score"].get("pred") == (None if is_story else HOSTILE)
        assert responses[0]["extra"] == {"picture": "<Image>"}
        advantage = (first - second) / 2 / (abs(first - second) / 2**0.5 + 1e-4) if line["split"] == "train" else None
        assert responses[0].get("advantage") == pytest.approx(advantage)
        rewards[line["step"], line["split"][:4], line["source"]] += [first, second]
    for history in histories:
        evaluation = next(log for log in history if "eval_reward" in log)
        for (step, split, source), values in rewards.items():
            log, prefix = (evaluation, "eval_") if split == "eval" else (steps_of(history)[step - 1], "")
            assert log[f"{prefix}reward_of_{source.replace('/', '_')}"] == pytest.approx(sum(values) / len(values))
        expected = {"reward_compute_score_acc": 1, "reward_compute_score_style_of_stories": 0.25, "at_step": 1}
        expected |= {"reward_with_hooks_of_stories": 1, "logged_reward": -1}
        assert steps_of(history)[1].items() >= expected.items()
        assert not any("pred" in name or "hooks_of_openai" in name for log in history for name in log)


@pytest.mark.slow
def test_a_resumed_run_neither_repeats_nor_loses_a_line(ranks, tmp_path):
    arguments = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    arguments |= {"kind": seqshard.PPOTrainer, "evaluates": True}
    (file := tmp_path / COMPLETIONS).write_text('{"step": 9, "split": "train", "of an earlier run')
    ranks(2).run(run, tmp_path, options := {"eval_dataset": ROWS[:1]}, **arguments)
    lines, full = lines_in(tmp_path), file.read_bytes()
    assert [line["step"] for line in lines] == [0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert "advantage" not in lines[2]["responses"][0]
    for step, size, again in [(1, len(full), False), (2, full.index(b'{"step": 3') + 30, True)]:
        file.write_bytes(full[:size])
        ranks(2).run(run, tmp_path, options, str(tmp_path / f"checkpoint-{step}"), **arguments, eval_on_start=again)
        assert lines_in(tmp_path) == lines


@pytest.mark.slow
def test_the_file_is_bounded_or_absent_and_cannot_stop_a_run(ranks, tmp_path):
    options = {"log_prompts": 2, "log_characters": 4, "train_dataset": [{**one, "prompt": "x" * 30} for one in ROWS]}
    ranks(2).run(run, tmp_path, options, max_steps=1, per_device_train_batch_size=6)
    prompt = "xx[... 26 characters ...]xx"
    assert [(one["source"], one["prompt"]) for one in lines_in(tmp_path)] == [(SOURCES[0], prompt), ("stories", prompt)]
    ranks(2).run(run, tmp_path / "off", {"log_prompts": 0}, max_steps=1)
    assert not (tmp_path / "off" / COMPLETIONS).exists()
    (tmp_path / "blocked" / COMPLETIONS).mkdir(parents=True)
    assert len(steps_of(ranks(2).run(run, tmp_path / "blocked")[0])) == 2


@pytest.mark.slow
def test_a_recipe_takes_verls_file_and_function(ranks, tmp_path):
    save_tiny(tmp_path, "llama")
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "train.parquet")
    (tmp_path / "my-reward.py").write_text(f"from {__name__} import compute_score")
    keys = [f"data.train={tmp_path}/train.parquet", "data.eval=null", "train.max_steps=1", "data.max_length=128"]
    keys += [f"rl.reward_functions={tmp_path}/my-reward.py", "rl.reward_kwargs.bonus=0.5", "rl.reward_weights=null"]
    recipe = recipe_in(tmp_path, "smollm2-135m-grpo", *keys, "rl.max_new_tokens=3", "overwrite=true")
    runs = []
    for _ in range(2):
        assert ranks(2).run(fine_tune, [recipe]) == [None] * 2
        runs.append(lines_in(tmp_path / "out"))
    assert runs[0] == runs[1] != []
    for line in runs[0]:
        assert all(
            one["reward"] == score(index_of(line), one["completion"][0]["content"]) + 0.5 for one in line["responses"]
        )
    keys = [*keys[1:], f"data.train={tmp_path}/out/{COMPLETIONS}", "overwrite=true"]
    assert "would replace" in ranks(2).run(fine_tune, [recipe_in(tmp_path, "smollm2-135m-grpo", *keys)])[0]


def by_topic(topic):
    return topic


@pytest.mark.slow
@pytest.mark.parametrize("streaming", exhaustive_except([False, True], True))
def test_a_recipes_entries_are_sources_where_the_data_names_none(ranks, tmp_path, streaming):
    save_tiny(tmp_path, "llama")
    for name, topic in (("sums", 1), ("stories", 5)):
        (tmp_path / f"{name}.jsonl").write_text(2 * (json.dumps({"prompt": name, "topic": topic}) + "\n"))
    keys = [f"data.streaming={streaming}", "data.eval=null", "train.max_steps=1", "data.max_length=128"]
    keys += [f"rl.reward_functions={__name__}:by_topic", "rl.reward_weights=null", "rl.max_new_tokens=1"]
    settings = recipe_in(tmp_path, "smollm2-135m-grpo", *keys, "train.batch_size=2").model_dump(exclude_unset=True)
    settings["data"]["train"] = [{"path": tmp_path / f"{name}.jsonl", "weight": 1} for name in ("sums", "stories")]
    assert ranks(1, 2).run(fine_tune, [Recipe(**settings)] * 2) == [None] * 2
    log = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"][0]
    assert (log["reward_of_sums"], log["reward_of_stories"]) == (1, 5)


def uploaded(mesh, folder):
    class Pushing(seqshard.GRPOTrainer):
        def train(self, *args):
            super().train(*args)
            self.hub_model_id = "someone/model"
            self.push_to_hub()

    with patch("huggingface_hub.HfApi.upload_folder") as upload, patch.object(Pushing, "create_model_card"):
        if "upload_folder" in vars(stock := sys.modules["transformers.trainer"]):
            with patch.object(stock, "upload_folder", upload):
                run(mesh, folder, kind=Pushing, max_steps=1)
        else:
            run(mesh, folder, kind=Pushing, max_steps=1)
    names = [path.name for path in folder.iterdir()]
    return names, list(filter_repo_objects(names, ignore_patterns=upload.call_args.kwargs["ignore_patterns"]))


@pytest.mark.slow
def test_a_scripts_push_leaves_the_file_out(ranks, tmp_path):
    ((names, pushed),) = ranks(1).run(uploaded, tmp_path)
    assert (COMPLETIONS in names, COMPLETIONS in pushed, "config.json" in pushed) == (True, False, True)


def tracked(mesh, folder):
    """Each tracker is a mock, behind a callback of transformers' class that does nothing itself."""
    modules = {name: MagicMock() for name in ("wandb", "trackio", "mlflow", "comet_ml")}
    modules["wandb"].log.side_effect = OSError("down")
    callbacks = []
    for name in ("Wandb", "Trackio", "MLflow", "Comet", "TensorBoard"):
        stock = getattr(integrations, f"{name}Callback")
        quiet = {
            key: lambda *_, **__: None for key in vars(stock) if key.startswith("on_") or key.endswith(("t__", "l__"))
        }
        callbacks.append(type(name, (stock,), quiet)())
    callbacks[-1].tb_writer = writer = MagicMock(get_logdir=lambda: str(folder.parent))
    arguments = {"max_steps": 1, "per_device_train_batch_size": 8, "hub_private_repo": True}
    with patch.dict(sys.modules, modules):
        run(mesh, folder, {"callbacks": callbacks, "num_samples": 4}, **arguments)
    comet = modules["comet_ml"].get_running_experiment()
    return SimpleNamespace(
        tables=[modules[name].Table.call_args.kwargs for name in ("wandb", "trackio")],
        texts=[one.log_text.call_args.args[0] for one in (modules["mlflow"], comet)],
        markdown=writer.add_text.call_args.args[1],
    )


def test_trackers_get_a_few_rows_of_plain_text_and_one_that_fails_stops_nothing(ranks, tmp_path):
    (sent,) = ranks(1).run(tracked, tmp_path)
    for table in sent.tables:
        rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
        assert len(rows) == 16
        assert json.loads(rows[0]["rewards"])["details"]["compute_score"]["pred"] == HOSTILE
        assert json.loads(rows[0]["completion"]) == lines_in(tmp_path)[0]["responses"][0]["completion"]
    for text in (*sent.texts, sent.markdown):
        assert text.encode().count(b"prompt: ") == 16
    assert all(line.startswith("    ") for line in sent.markdown.splitlines() if line)


class EventWriter:
    def __init__(self, log_dir):
        self._file = Path(log_dir, "events")
        self._file.parent.mkdir(parents=True)

    def get_logdir(self):
        return str(self._file.parent)

    def add_text(self, name, text, step):
        self._file.write_text(text)

    def flush(self):
        pass


def test_a_push_leaves_out_the_text_that_tensorboard_shows(tmp_path):
    trainer = MagicMock(args=TrainingArguments(str(tmp_path)))
    trainer.callback_handler.callbacks = [callback := object.__new__(integrations.TensorBoardCallback)]
    callback.tb_writer = EventWriter(tmp_path / "runs/first")
    send_rows(trainer, "train", [{"prompt": "private"}])
    (written,) = (str(file.relative_to(tmp_path)) for file in tmp_path.rglob("events"))
    assert not list(filter_repo_objects([written], ignore_patterns=["_*"]))


@pytest.mark.parametrize(
    ("arguments", "calls"),
    [
        ({}, 0),  # a script may yet call push_to_hub
        ({"trackio_static_space_id": False}, 1),
        ({"trackio_static_space_id": False, "trackio_space_id": "me/public"}, 0),
        ({"hub_private_repo": True}, 1),
    ],
)
def test_trackio_gets_no_text_if_its_logs_may_become_public(tmp_path, arguments, calls):
    trainer = MagicMock(args=TrainingArguments(str(tmp_path), **arguments))
    trainer.callback_handler.callbacks = [object.__new__(integrations.TrackioCallback)]
    with patch.dict(sys.modules, trackio=(trackio := MagicMock())):
        send_rows(trainer, "train", [{"prompt": "private"}])
    assert trackio.log.call_count == calls


def test_any_value_becomes_one_bounded_line_of_json():
    rng = random.Random(0)
    for _ in range(200):
        texts = ["".join(rng.choices(HOSTILE + "é", k=rng.choice([0, 5, 900]))) for _ in range(rng.choice([1, 3, 40]))]
        messages = [{"role": "tool", "content": text} for text in texts]
        line = as_json(bounded(messages, None))
        assert json.loads(line.encode()) == messages
        assert line.isprintable()
        cut = bounded(messages, limit := rng.choice([500, 5000]))
        assert len(cut if isinstance(cut, str) else json.dumps(cut, ensure_ascii=False)) <= limit + 40
    parts = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, b"\0", float("nan")]
    assert bounded(parts, None) == [{"type": "image_url"}, "<bytes>", None]
