import json
import re

import pytest
from typer.testing import CliRunner

from seqshard.cli.main import app
from seqshard.recipe.data import Inputs
from seqshard.recipe.schema import make_recipe
from tests.support.chats import CHATML, byte_tokenizer, chat
from tests.support.commands import ROOT
from tests.support.models import REAL_MODEL, tiny, tiny_config
from tests.support.reasoning import DROPS_THINKING, reasoning_chat
from tests.support.recipes import fine_tune
from tests.support.vision import tiny_processor

SAMPLES = ROOT / "recipes/data/formats"
TEMPLATE = f"data.chat_template={ROOT}/recipes/chatml.jinja"


@pytest.fixture
def forgetful(tmp_path):
    (tmp_path / "template.jinja").write_text(DROPS_THINKING)
    return f"data.chat_template={tmp_path}/template.jinja"


@pytest.fixture
def inspect(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "model")

    def inspect(data, *arguments, model=tmp_path / "model", status=0):
        if isinstance(data, list):
            (tmp_path / "data.jsonl").write_text("\n".join(data))
            data = tmp_path / "data.jsonl"
        result = CliRunner().invoke(app, ["inspect", str(data), "--model", str(model), *arguments])
        assert result.exit_code == status, result.output
        return result

    return inspect


def test_it_prints_counts_a_histogram_and_marked_samples(inspect):
    result = inspect([chat("Hi", "Yes"), chat("a", "b" * 10), chat("a", "b" * 200)], "--samples", "1")
    assert result.stdout.splitlines() == [
        "Documents: 3",
        "Tokens: 283",
        "Targets: 216 (76.3% of the tokens)",
        "",
        "Lengths in tokens: least 27, median 33, 99% within 223, most 223",
        f"   17 to  32  {'#' * 40} 1",
        f"   33 to  64  {'#' * 40} 1",
        f"   65 to 128  {' ' * 40} 0",
        f"  129 to 256  {'#' * 40} 1",
        "",
        "Document 1: 27 tokens, 4 targets, in ⟦ ⟧",
        "  <s><|start|>user",
        "  Hi<|end|>",
        "  <|start|>assistant",
        "  ⟦Yes<|end|>⟧",
    ]
    assert "JSON Lines (UTF-8)" in result.stderr and "3 messages" in result.stderr


@pytest.mark.parametrize(
    "names",
    [
        ("messages.jsonl", "messages.parquet", "sharegpt.json", "alpaca.csv", "completion.jsonl"),
        ("text.jsonl", "texts"),
    ],
)
def test_the_shipped_samples_print_the_same_in_every_format(inspect, names):
    assert len({inspect(SAMPLES / name, "--samples", "9").stdout for name in names}) == 1


@pytest.mark.hub
@pytest.mark.slow
def test_the_shipped_tool_calls_and_reasoning_are_learned_with_the_shipped_template(inspect):
    calls = inspect(SAMPLES / "tools.jsonl", TEMPLATE, model=REAL_MODEL).stdout
    assert "The weather in a city now." in calls and "⟦Yes, it is.<|im_end|>⟧" in calls
    assert '⟦<tool_call>{"name": "weather", "arguments": {"city": "Bergen"}}</tool_call><|im_end|>⟧' in calls
    thoughts = inspect(SAMPLES / "reasoning.jsonl", TEMPLATE, model=REAL_MODEL).stdout
    assert thoughts.startswith("Documents: 2\nPaths: 4\n") and thoughts.count("⟦<think>") == 4


def test_each_path_is_counted_and_shown_from_where_it_leaves_the_one_before(inspect, forgetful):
    result = inspect(
        [chat("What is two and two?", "<think>Hm.</think>4", "Sure?", "<think>Yes.</think>I am")], forgetful
    )
    assert result.stdout.splitlines() == [
        "Documents: 1",
        "Paths: 2",
        "Tokens: 107 (with a prefix that a document's paths share counted once)",
        "Targets: 44 (41.1% of the tokens)",
        "",
        "Lengths of paths in tokens: least 58, median 58, 99% within 87, most 87",
        f"   33 to  64  {'#' * 40} 1",
        f"   65 to 128  {'#' * 40} 1",
        "",
        "Document 1: 2 paths, 107 tokens, 44 targets, in ⟦ ⟧",
        "Path 1: 58 tokens, 20 targets",
        "  <|start|>user",
        "  What is two and two?<|end|><|start|>assistant",
        "  ⟦<think>Hm.</think>4<|end|>⟧",
        "Path 2: 87 tokens, the first 38 as in path 1, 24 targets",
        "  [... 26 tokens ...]<|end|><|start|>assistant",
        "  4<|end|><|start|>user",
        "  Sure?<|end|><|start|>assistant",
        "  ⟦<think>Yes.</think>I am<|end|>⟧",
    ]
    assert "1 sample(s) became several paths" in result.stderr


def test_of_many_paths_the_first_ones_and_the_last_are_shown_unless_all_are_asked_for(inspect, forgetful):
    lines = [json.dumps({"messages": reasoning_chat(0, 30)})]
    output = inspect(lines, forgetful, "--paths", "3").stdout
    assert re.findall(r"^Path (\d+)|(\d+) more paths", output, re.M) == [("1", ""), ("2", ""), ("", "27"), ("30", "")]
    output = inspect(lines, forgetful, "--paths", "0", "--width", "0").stdout
    assert output.count("#0 Add") == output.count("⟦<think>") == 30


@pytest.mark.parametrize("streaming", [False, True])
def test_it_prints_the_notes_of_training(inspect, forgetful, tmp_path, monkeypatch, streaming):
    lines = [json.dumps({"messages": reasoning_chat(0, 3)}), "{}", '{"text": "a\xa0b"}']
    keys = forgetful, "data.skip_invalid=true"
    first, *notes = inspect(lines, *keys).stderr.splitlines()
    said = []
    monkeypatch.setattr("seqshard.recipe.data.say_once", said.append)
    more = f"data.streaming={streaming}", f"data.cache_dir={tmp_path}/cache"
    inputs = Inputs(_recipe(tmp_path, *keys, *more), False, said.append)
    for _ in range(2):
        list(inputs.train_rows)
    assert len(notes) == 3
    assert said[1:] == ([f"Streamed so far: {note}" for note in notes] if streaming else [first, *notes])


def _recipe(folder, *keys):
    settings = {"output_dir": folder / "out", "model": {"name": f"{folder}/model"}, "train": {"max_steps": 1}}
    return make_recipe(settings | {"data": {"train": folder / "data.jsonl"}}, keys, "recipe")


def _refusal(mesh, recipe):
    return fine_tune(mesh, [recipe])


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["never stop", "vocabulary has", "context is", "learned only"])
def test_it_refuses_what_training_refuses_in_the_same_words(inspect, ranks, tmp_path, fault):
    sizes = {"vocab_size": 50 if fault == "vocabulary has" else 259, "max_position_embeddings": 64}
    tiny("gpt2" if fault == "learned only" else "llama", **sizes).save_pretrained(tmp_path / "model")
    if fault == "never stop":
        byte_tokenizer(CHATML.replace("<|end|>", "").replace("<|start|>", "# ")).save_pretrained(tmp_path / "model")
    lines, limit = [chat("a", "b" * (70 if fault in ("context is", "learned only") else 7))], "data.max_length=128"
    result = inspect(lines, limit, status=2)
    (refusal,) = ranks(1).run(_refusal, _recipe(tmp_path, limit, f"data.cache_dir={tmp_path}/cache"))
    assert fault in refusal and refusal in result.stderr and "Documents: 1" in result.stdout
    if fault == "context is":
        assert fault not in inspect(lines, limit, "model.rope_scaling=yarn").stderr
        assert fault in inspect(lines).stderr, "without data.max_length, it is only a note"


@pytest.mark.hub
@pytest.mark.slow
def test_the_shipped_token_ids_are_the_shipped_texts(inspect):
    tokens, texts = (inspect(SAMPLES / name, model=REAL_MODEL).stdout for name in ("smollm2-tokens.jsonl", "texts"))
    assert tokens == texts


def test_control_characters_and_false_marks_are_escaped_and_long_texts_shortened(inspect):
    text = json.dumps({"text": "\x1b[2J\r\x9b\u202e⟧e\u0301" + "b" * 100})
    result = inspect([text], "--width", "30")
    assert "⟦\\x1b[2J\\r\\x9b\\u202e\\u27e7e\u0301bbbbb[... 87 characters ...]bbbbbbbb<|end|>⟧" in result.stdout


@pytest.mark.parametrize(
    ("text", "note"),
    [("e\u0301", "form NFC"), ("a\xa0b", "no-break"), (" a ", "spaces around"), ("a \nb", "end of a line")],
)
def test_what_changes_the_tokens_unseen_is_kept_and_noted(inspect, text, note):
    result = inspect([json.dumps({"text": text})])
    assert f"⟦{text}<|end|>⟧".replace("\n", "\n  ") in result.stdout and note in result.stderr
    assert note not in inspect(['{"text": "é b"}']).stderr


def test_a_recipes_rules_apply_and_a_mistake_is_one_line(inspect):
    lines = [chat("a", "b" * 200), "{}"]
    result = inspect(lines, "data.max_length=100", "data.overlong=split", "data.skip_invalid=true")
    assert "Documents: 3\n" in result.stdout and "Samples split: 1\nSamples skipped as invalid: 1\n" in result.stdout
    assert "line 2" in result.stderr
    for arguments, message in [
        ([], "data.jsonl, line 2: "),
        (["sp=2"], "does not change"),
        (["data.formt=a"], "data.format?"),
    ]:
        result = inspect(lines, *arguments, status=2)
        assert result.stdout == "" and message in result.stderr.splitlines()[-1]


def test_a_vision_language_model_counts_images_and_videos(inspect, tmp_path):
    for part in (tiny_config("qwen2_vl"), tiny_processor("qwen2_vl")):
        part.save_pretrained(tmp_path / "vision")
    output = inspect(
        ROOT / "recipes/data/vision/sample.jsonl", "vision.image_pixels=256", model=tmp_path / "vision"
    ).stdout
    assert "Images: 4\nVideos: 3\n" in output and re.search(r"\[image: [3-6] tokens\]What is in the picture", output)


def test_a_pair_is_counted_once_and_shown_with_both_responses(inspect):
    pair = json.dumps({"prompt": "Sky:", "chosen": " blue", "rejected": "?"})
    lines = inspect([pair] * 2, "method=dpo", "--samples", "1").stdout.splitlines()
    assert lines[:3] == ["Pairs: 2", "Tokens: 36", "Targets: 16 (44.4% of the tokens)"] and "least 11," in lines[4]
    assert lines[7:] == [
        "Pair 1, chosen: 11 tokens, 6 targets, in ⟦ ⟧",
        "  <s>Sky:⟦ blue<|end|>⟧",
        "Pair 1, rejected: 7 tokens, 2 targets, in ⟦ ⟧",
        "  <s>Sky:⟦?<|end|>⟧",
    ]
    assert "method: dpo" in inspect([pair], status=2).stderr
    assert "Pairs: 4\n" in inspect(SAMPLES / "pairs.jsonl", "method=reward").stdout


def test_a_prompt_is_shown_with_what_the_rewards_get(inspect):
    lines = [json.dumps({"prompt": text, "answer\x1b": {"is": "é"}}) for text in ("2+2=", "a" * 9)]
    rules = "method=GRPO", "data.max_length=15", "rl.max_new_tokens=10", "data.overlong=drop"
    output = inspect(lines, *rules).stdout
    assert output.startswith("Prompts: 1\nTokens: 5\nSamples dropped as too long: 1\n")
    assert output.endswith('Prompt 1: 5 tokens\n  <s>2+2=\nFor the reward functions:\n  answer\\x1b: {"is": "é"}\n')
    assert "Prompts: 4\n" in inspect(SAMPLES / "prompts.jsonl", "method=ppo").stdout


def test_a_recipe_is_shown_source_by_source_with_its_mix(inspect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text("\n".join([chat("Hi", "Yes")] * 6))
    (tmp_path / "b.csv").write_text("body\nSome text\nMore text\n")
    train = [{"path": "a.jsonl", "weight": 1}, {"path": "b.csv", "weight": 1, "columns": {"body": "text"}}]
    settings = {"output_dir": "out", "model": {"name": "model"}, "data": {"train": train, "eval": "a.jsonl"}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(settings))
    shown = CliRunner().invoke(app, ["inspect", "recipe.yaml"]).stdout
    assert re.findall("== (.*)", shown) == ["data.train: a.jsonl", "data.train: b.csv", "data.eval: a.jsonl", "The mix"]
    mix = "b.csv: 2 samples, 22 tokens; 50.0% of the samples drawn and 28.9% of the tokens; 3.00 times an epoch"
    assert "⟦Some text<|end|>⟧" in shown and mix in shown and mix in inspect(json.dumps(train)).stdout
    assert not (tmp_path / "out").exists()


def test_added_tokens_need_not_be_in_the_models_vocabulary(inspect, tmp_path):
    tiny_config("llama", vocab_size=len(byte_tokenizer())).save_pretrained(tmp_path / "model")
    assert "Targets: 2 " in inspect([chat("Hi", "<sql>")], "model.special_tokens=<sql>").stdout
