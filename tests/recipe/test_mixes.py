"""Recipes with several sources, a held-out share of them, or only the last turn to learn."""

import json
import os
import pickle
import re
import signal
from collections import Counter
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from pydantic import ValidationError
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, TrainerCallback

from seqshard.data import dataset
from seqshard.data.prepare import Tally
from seqshard.errors import DataError, RecipeError
from seqshard.recipe.data import Inputs, readings
from seqshard.recipe.data_keys import DataSection
from seqshard.recipe.data_sources import wanted_sources
from seqshard.recipe.schema import make_recipe
from tests.support.cases import exhaustive_except
from tests.support.chats import byte_tokenizer, chat, marked_paths, turns
from tests.support.media import image, line, write_image
from tests.support.reasoning import DROPS_THINKING, reasoning_chat
from tests.support.recipes import fine_tune, save_tiny
from tests.support.reference import LOSS_TOLERANCE, assert_same_gradients
from tests.support.runs import StopAfter
from tests.support.seen import low_tokens, record, run_steps
from tests.support.vision import picture, tiny_processor

STREAM = "data.streaming=true", "train.max_steps=6", "data.buffer_tokens=1"
MODES = pytest.mark.parametrize("mode", [(), STREAM], ids=["cached", "streamed"])
MIX = "data.train=[{path: a.jsonl, weight: 1}, {path: b.jsonl, weight: 3}]"
A, B = range(24), range(100, 118)
TOKENIZER = byte_tokenizer()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TOKENIZER.save_pretrained("model")
    write_sources("sft")
    return tmp_path


def write(name, records):
    with open(name, "w") as file:
        file.writelines((one if isinstance(one, str) else json.dumps(one)) + "\n" for one in records)


def write_sources(method):
    for name, numbers in {"a.jsonl": A, "b.jsonl": B}.items():
        write(name, [record(method, number) for number in numbers])


def recipe(*overrides, at=""):
    """Ranks have another working folder, and need `at`."""
    data = {"train": "a.jsonl", "cache_dir": f"{at}cache", "max_length": 64}
    settings = {"output_dir": f"{at}out", "model": {"name": f"{at}model"}, "data": data}
    return make_recipe(settings, [re.sub(r"\b(?=\w\.jsonl)", at, one) for one in overrides], "recipe")


def inputs(*overrides, vision=False):
    return Inputs(recipe(*overrides), vision, print)


def numbers(rows, tokenizer=TOKENIZER):
    texts = (tokenizer.decode(path.ids) for row in rows for document in row for path in document.paths())
    return [int(number) for text in texts for number in re.findall(r"#(\d+)", text)]


def test_entries_are_read_in_any_case_and_written_back_as_they_were():
    data = recipe("data.train=[{PATH: a.jsonl, Format: TEXT, columns: {Body: text}, split: 'x[:5]'}, b.jsonl]").data
    written = data.model_dump(mode="json", exclude_unset=True)
    entry = {"path": "a.jsonl", "format": "text", "columns": {"Body": "text"}, "split": "x[:5]"}
    assert written["train"] == [entry, "b.jsonl"] and DataSection(**written) == data
    with pytest.raises(ValidationError) as caught:
        DataSection(train=["a.jsonl", {"path": "b.jsonl", "wieght": 2}])
    assert [error["loc"] for error in caught.value.errors()] == [("train", 1, "wieght")]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train=[{path: a.jsonl, weight: 2}, b.jsonl]"], "none for b.jsonl, so its share"),
        (["data.train=[{path: a.jsonl, weight: 1e300}, {path: b.jsonl, weight: 1e-300}]"], "factor of a million"),
        (["data.train=[{path: a.jsonl, weight: 1e5}, {path: b.jsonl, weight: 1}]"], "of a.jsonl 75,000 times"),
        (["data.train=[{path: a.jsonl"], "should be YAML"),
        (["data.train=[{path:a.jsonl}]"], "a space after each colon"),
        (["data.train=[b.jsonl, {path: a.jsonl, split: x}]"], "The split of an entry of data.train is set, but a"),
        (["data.train={path: a.jsonl, columns: {text: body}}"], "entry has its own columns, so make the change there"),
        (["data.eval={path: a.jsonl, weight: 2}"], "each held-out sample counts once"),
        (["data.eval=b.jsonl", "data.eval_fraction=0.1"], "both give held-out data"),
        (["data.eval_fraction=0.1", *STREAM], "needs all samples before training starts"),
        (["data.eval_fraction=0.99"], "a.jsonl has 24 sample.*leave none to train on"),
        (["data.last_turn_only=true"], "data.train has no chat"),
        (["data.last_turn_only=true", "data.format=text"], "the format text has no turns"),
        (["data.last_turn_only=true", "method=dpo"], "is for sft"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises((RecipeError, DataError), match=message):
        inputs(*overrides)


@MODES
def test_sources_without_weights_are_each_read_once_by_their_own_keys(mode):
    write("a.jsonl", [{"body": f"#{number}"} for number in A])
    write("b.jsonl", [{"body": "#999", "q": f"#{number}", "output": "y"} for number in B])
    train = "data.train=[a.jsonl, {path: b.jsonl, columns: {q: instruction}, format: alpaca}]"
    assert sorted(numbers(inputs(train, "data.columns=body:text", *mode).train_rows)) == [*A, *B]


@MODES
@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_observed_shares_match_the_weights_and_the_run_says_them(mode, method, capsys):
    write_sources(method)
    rows = pickle.loads(pickle.dumps(inputs(MIX, f"method={method}", *mode).train_rows))
    counts = Counter(numbers(islice(rows, 500))[:: 1 + (method == "dpo")])
    said = capsys.readouterr().out
    if mode:
        assert sum(counts[number] for number in B) / counts.total() == pytest.approx(0.75, abs=0.01)
        assert "b.jsonl: streamed from JSON Lines (UTF-8); 75.0% of the samples drawn" in said
    else:
        assert counts == Counter([*A, *[*B] * 4])
        assert re.search(r"b.jsonl: 18 samples, \d+ tokens; 75.0% of the samples drawn .*; 4.00 times an epoch", said)


@MODES
def test_a_sample_counts_once_however_many_pieces_it_has(mode):
    write("a.jsonl", [{"text": f"#{number} " + "x" * 200} for number in A])
    counts = Counter(numbers(islice(inputs(MIX, "data.overlong=split", *mode).train_rows, 1000)))
    assert sum(counts[number] for number in B) / counts.total() == pytest.approx(0.75, abs=0.01)


def test_other_weights_tokenize_nothing_and_are_another_run(monkeypatch):
    fingerprint = inputs(MIX).fingerprint()
    monkeypatch.delattr(dataset, "_build")
    assert inputs(MIX.replace("1}", "0.1}").replace("3}", "0.3}")).fingerprint() == fingerprint
    assert inputs(MIX.replace("3}", "2}")).fingerprint() != fingerprint
    assert inputs("data.train={path: a.jsonl}").fingerprint() == inputs().fingerprint()
    assert inputs(MIX, *STREAM).fingerprint() != inputs(MIX.replace("3}", "2}"), *STREAM).fingerprint()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pieces", "paths", "separate paths", "sides"])
def test_nothing_of_a_held_out_sample_is_trained_on(folder, kind):
    (folder / "template").write_text(DROPS_THINKING)
    sample, *keys = {
        # At this length no number is cut.
        "pieces": (lambda n: {"text": f"#{n:03} " * 30}, "data.overlong=split", "data.max_length=61"),
        "paths": (lambda n: {"messages": reasoning_chat(n, 3)}, "data.chat_template=template", "data.max_length=160"),
        "sides": (lambda n: record("dpo", n), "method=dpo"),
    }[kind.split()[-1]]
    write("a.jsonl", map(sample, A))
    write("b.jsonl", map(sample, B))

    def split(*more):
        made = inputs(MIX, "data.eval_fraction=0.25", *keys, *more)
        if kind == "separate paths":
            made.separate_paths("it is a test", held_out_too=True)
            assert not any(document.forks for document in made.documents())
        return set(numbers(made.train_rows)), {name: set(numbers(rows)) for name, rows in made.eval_dataset.items()}

    trained, held_out = split()
    assert {name: len(own) for name, own in held_out.items()} == {"a": 6, "b": 5}
    assert sorted([*trained, *held_out["a"], *held_out["b"]]) == [*A, *B]
    assert split("data.train=[b.jsonl, a.jsonl]", "sp=2")[1] == held_out != split("train.seed=1")[1]


def test_held_out_sources_get_short_names_that_differ():
    entries = ["x/dev.jsonl.gz", "y/dev.csv", "z/**/*.parquet", "a.jsonl", "a.jsonl"]
    entries += [{"path": "owner/maths", "subset": subset} for subset in ("easy", "hard")]
    _, *held_out = wanted_sources(DataSection(train="t.jsonl", eval=entries))
    assert [one.label for one in held_out] == ["x_dev", "y_dev", "z", "a_4", "a_5", "maths_easy", "maths_hard"]
    assert sorted(numbers(inputs("data.eval=b.jsonl").eval_dataset)) == [*B]


def test_each_dataset_has_its_own_split(folder):
    (folder / "set").mkdir()
    for split, number in {"train": 1, "extra": 2, "test": 3}.items():
        write(f"set/{split}.jsonl", [{"text": f"#{number}"}])
    (folder / "set/README.md").write_text(
        "---\nconfigs:\n- config_name: default\n  data_files:\n"
        + "".join(f"  - {{split: {split}, path: {split}.jsonl}}\n" for split in ("train", "extra", "test"))
        + "---\n"
    )
    made = inputs("data.train=[{path: set, weight: 1}, {path: set, split: extra, weight: 2}]", "data.eval=set")
    assert (sorted(numbers(made.train_rows)), numbers(made.eval_dataset)) == ([1, 2, 2], [3])


@MODES
def test_images_are_mixed_with_text(folder, mode):
    tiny_processor("qwen2_5_vl").save_pretrained("seeing")
    write_image(folder / "a.png", picture(2, 3))
    write("b.jsonl", [line([image("a.png"), f"#{number}"], "y") for number in B])
    made = inputs(MIX, "model.name=seeing", "data.max_length=400", *mode, vision=True)
    rows = list(islice(made.train_rows, 3))
    shown = sum(number in B for number in numbers(rows, made.processor.tokenizer))
    assert len(made.collator(rows)["image_grid_thw"]) == shown > 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_a_mixed_stream_has_the_same_batches_with_workers_and_counts_a_skipped_sample_once():
    write("b.jsonl", [*(record("sft", number) for number in B), {}])

    def batches(workers):
        made = inputs(MIX, *STREAM, "train.batch_size=3", "data.skip_invalid=true")
        loader = DataLoader(made.train_rows, batch_size=3, collate_fn=made.collator, num_workers=workers)
        return [batch["input_ids"].tolist() for batch in islice(loader, 30)], made.sample_logs()

    assert batches(2) == (batches(0)[0], {"samples_skipped": 1})


def learned(records, *overrides):
    write("a.jsonl", records)
    (reading,) = readings(recipe("data.max_length=999", *overrides), False)
    paths = [path for one in reading.documents(Tally()) for path in marked_paths(reading.tokenizer, one)]
    return [re.findall(r"(?s)⟦(.*?)(?:\[\{.*?)?<\|end\|>⟧", path) for path in paths]


def test_the_last_turn_is_all_that_answers_the_users_last_message(folder):
    call = {"role": "assistant", "content": "look", "tool_calls": [{"name": "f", "arguments": {}}]}
    rounds = [call, {"role": "tool", "content": "found"}]
    first, last = turns("q1", "a1"), turns("q2", "a2")
    records = [
        {"messages": [first[0], *rounds, first[1], last[0], *rounds, last[1]]},
        {"messages": turns("q1", "a1", "q2", "a2", "thanks")},
        {"prompt": first[:1], "completion": [first[1], *last]},
        {"instruction": "q2", "output": "a2", "history": [["q1", "a1"]]},
        {"text": "plain"},
    ]
    only = "data.last_turn_only=true"
    assert learned(records, only) == [["look", "a2"], ["a2"], ["a2"], ["a2"], ["plain"]]
    for mode in ((), STREAM):
        assert len({inputs("data.max_length=999", *mode, *keys).fingerprint() for keys in ([], [only])}) == 2
    (folder / "template").write_text(DROPS_THINKING)
    assert learned([{"messages": reasoning_chat(1, 4)}], only, "data.chat_template=template") == [
        ["<think>Count on. </think>4"]
    ]
    with pytest.raises(DataError, match="its last turn is marked as not learned"):
        learned([{"messages": [*first, last[0], last[1] | {"weight": 0}]}], only)


def test_added_tokens_in_a_message_are_those_tokens_and_the_templates_own_stay_text():
    write("a.jsonl", [chat("<sql> <|start|>", "<eos_sql> done")])
    (plain,), (added,) = (inputs(*keys).documents() for keys in ([], ["model.special_tokens=[<sql>, <eos_sql>]"]))
    assert plain.ids.max() < len(TOKENIZER) and (added.ids >= len(TOKENIZER)).sum() == 2
    assert (added.ids == TOKENIZER.convert_tokens_to_ids("<|start|>")).sum() == 2
    assert added.target_count == len(" done") + 2


class Killer(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 5 and dist.get_rank() == 0:
            os.kill(os.getpid(), signal.SIGKILL)


def kill_in_the_sixth_step(trainer):
    trainer.add_callback(Killer())


def stop_in_the_sixth_step(trainer):
    trainer.add_callback(StopAfter(5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "is_killed"),
    [((), True), (STREAM, False), pytest.param(STREAM, True, marks=pytest.mark.exhaustive)],
    ids=["cached-killed", "streamed-stopped", "streamed-killed"],
)
def test_a_mix_that_is_killed_and_resumed_on_another_mesh_equals_an_unbroken_one(ranks, folder, mode, is_killed):
    """A killed rank takes seconds to replace."""
    save_tiny(folder, "llama", num_hidden_layers=1)
    steps = "train.max_steps=8", "train.save_steps=4", "train.optimizer=sgd", "train.learning_rate=0.05"
    keys = MIX, *(mode or ["data.eval_fraction=0.2"]), *steps, "train.batch_size=8"

    def train(group, *more, **options):
        return set(group.run(fine_tune, [recipe(*keys, *more, at=f"{folder}/")] * group.dp, **options)).pop()

    assert train(ranks(dp=2), "train.batch_size=4", f"output_dir={folder}/unbroken") is None
    if is_killed:
        with pytest.raises(AssertionError, match="the process died"):
            train(ranks(), prepare=kill_in_the_sixth_step)
    else:
        assert train(ranks(), prepare=stop_in_the_sixth_step) == "stopped"
    assert mode or 1 < json.loads((folder / "out/checkpoint-4/trainer_state.json").read_text())["epoch"] < 2
    refusal = train(ranks(sp=2), "sp=2", MIX.replace("3}", "1}"))
    assert "weights in data.train, was [0.25, 0.75], and is now [0.5, 0.5]" in refusal
    assert train(ranks(sp=2), "sp=2") is None
    start, *ends = (load_file(folder / name / "model.safetensors") for name in ("model", "out", "unbroken"))
    assert_same_gradients(*({key: end[key] - start[key] for key in start} for end in ends))


@pytest.mark.slow
@pytest.mark.parametrize("method", exhaustive_except(["sft", "dpo", "reward", "grpo", "ppo"], "sft", "grpo"))
def test_each_method_trains_on_a_mix_and_evaluates_each_source(ranks, folder, method):
    save_tiny(folder, "llama", num_hidden_layers=1)
    write_sources({"reward": "dpo"}.get(method, method))
    keys = [MIX, f"method={method}", "data.eval_fraction=0.1", "train.max_steps=2", "train.batch_size=4"]
    if is_online := method in ("grpo", "ppo"):
        keys += [f"rl.reward_functions={low_tokens.__module__}:low_tokens", "rl.num_samples=2", "rl.max_new_tokens=1"]
    steps = run_steps(ranks(dp=2), recipe(*keys, at=f"{folder}/"))
    assert all(0.5 < sum(number in B for number in step["samples"]) / len(step["samples"]) < 1 for step in steps)
    history = json.loads((folder / "out/trainer_state.json").read_text())["log_history"]
    before = {key: value for entry in history if entry["step"] == 0 for key, value in entry.items()}
    assert {f"eval{name}_{'reward' if is_online else 'loss'}" for name in ("", "_a", "_b")} <= before.keys()
    if method == "sft":
        model = AutoModelForCausalLM.from_pretrained("model")
        for name, rows in inputs(*keys).eval_dataset.items():
            samples = [torch.tensor(document.ids).long()[None] for row in rows for document in row]
            total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in samples)
            expected = total / sum(ids.numel() - 1 for ids in samples)
            assert before[f"eval_{name}_loss"] == pytest.approx(expected, abs=LOSS_TOLERANCE)
