"""Small model-written files in the forms that people have, read as a recipe reads them.

Each template in `inputs` imitates one habit of a real one, with SmolLM2's spare special tokens.
"""

import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from seqshard.data.prepare import Tally
from seqshard.errors import DataError
from seqshard.recipe.data import readings
from seqshard.recipe.schema import make_recipe
from tests.support.chats import marked_paths
from tests.support.models import REAL_MODEL, tiny_config
from tests.support.vision import tiny_processor

pytestmark = pytest.mark.hub
INPUTS = Path(__file__).parent / "inputs"
END = "<|im_end|>"
CALL = 'CALL kiln_heat {"kiln": "east"}'
THOUGHT = "Three sevens make 21.\n</think>\n\n21 mugs." + END
OMIT_TOOLS = ("channels", "result-inside-turn", "text-after-result")
"""Unlike the templates that they imitate, these write no tool list, and so refuse any sample that has one."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    AutoTokenizer.from_pretrained(REAL_MODEL).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def read(model, tmp_path, monkeypatch):
    """Each document's paths, as text with the targets marked."""
    monkeypatch.chdir(INPUTS)

    def read(name, template=None, *keys, model=model, vision=False, as_it_is=False):
        if template is not None:
            tools = "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}" * (template in OMIT_TOOLS and not as_it_is)
            (tmp_path / "chat.jinja").write_text(tools + Path(f"{template}.jinja").read_text())
            keys += (f"data.chat_template={tmp_path / 'chat.jinja'}",)
        settings = {"output_dir": tmp_path / "out", "model": {"name": str(model)}, "data": {"train": name}}
        (reading,) = readings(make_recipe(settings, keys, "test"), vision)
        return [marked_paths(reading.tokenizer, document) for document in reading.documents(Tally())]

    return read


def targets(paths):
    return [text for path in paths for text in re.findall("(?s)⟦(.*?)⟧", path)]


LEARNED = [
    ("think-inline.jsonl", "cuts-thinking", [THOUGHT]),
    ("think-field.jsonl", "cuts-thinking", [THOUGHT]),
    ("think-field.jsonl", "cuts-earlier-thinking", ["<think>\n" + THOUGHT]),
    ("two-rounds.jsonl", "always-opens", [f"Not yet.<issue_closed>{END}", f"Yes.<issue_closed>{END}"]),
    ("two-rounds.jsonl", "channels", ["FINAL Not yet.<|endoftext|>", "FINAL Yes.<|endoftext|>"]),
    ("two-rounds.jsonl", "extra-eos", [f"Not yet.{END}", f"Yes.{END}"]),
    ("two-rounds.jsonl", "always-opens-same", [f"Not yet.{END}", f"Yes.{END}"]),
    ("call-with-text.jsonl", "text-after-result", [f"One moment.{CALL}<jupyter_output>", f"940 degrees.{END}"]),
    (
        "call-with-thinking.jsonl",
        "channels",
        [
            f"NOTE I should read it.{END}<|im_start|>assistant\n"
            'CALL {"name": "kiln_heat", "arguments": {"kiln": "east"}}<jupyter_code>',
            "FINAL 940 degrees.<|endoftext|>",
        ],
    ),
    ("call-then-chat.jsonl", "tools-by-last-question", [CALL + END, f"940 degrees.{END}", f"Yes.{END}"]),
    ("call.jsonl", "result-inside-turn", [f"{CALL}<jupyter_code>", f"940 degrees.{END}"]),
    ("tool-use-blocks.jsonl", "tools-by-last-question", [CALL + END, f"940 degrees.{END}"]),
    ("tool-call-role.jsonl", "tools-by-last-question", [CALL + END, f"940 degrees.{END}"]),
    ("turn-weights.jsonl", None, [f"About 1220.{END}"]),
    ("value-parts.jsonl", None, [f"Not yet.{END}"]),
    ("history.json", None, [f"ls shelf{END}"]),
    ("query-response.jsonl", None, [f"Not yet.{END}"]),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "template", "expected"), LEARNED, ids=lambda value: str(value)[:24])
def test_each_turn_is_learned_once_through_its_stop_token(read, name, template, expected):
    (paths,) = read(name, template)
    assert targets(paths) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "template", "cause"),
    [
        ("think-field.jsonl", None, r"leaves out the reasoning of message 2.*data\.reasoning"),
        ("two-calls.jsonl", "channels", "leaves out tool call 2 of message 2"),
        ("call.jsonl", "omits-tools", "leaves out the tool list"),
        ("kto.jsonl", None, 'line 2.*"label"'),
        ("audio.jsonl", None, "audio"),
        ("boxes.jsonl", None, '"objects"'),
    ],
)
def test_a_sample_that_would_lose_something_is_refused_with_the_cause(read, name, template, cause):
    with pytest.raises(DataError, match=cause):
        read(name, template)


@pytest.mark.slow
@pytest.mark.parametrize("template", OMIT_TOOLS)
def test_any_template_without_a_tool_list_refuses_one_until_it_is_left_out(read, template):
    with pytest.raises(DataError, match="leaves out the tool list"):
        read("call.jsonl", template, as_it_is=True)
    (paths,) = read("call.jsonl", template, "data.columns={tools: unused}", as_it_is=True)
    assert targets(paths)[0].startswith("CALL") and "940 degrees." in targets(paths)[1]


def test_data_reasoning_keeps_or_drops_what_the_template_has_no_place_for(read):
    assert targets(*read("think-field.jsonl", None, "data.reasoning=inline")) == ["<think>\n" + THOUGHT]
    assert targets(*read("think-field.jsonl", None, "data.reasoning=drop")) == [f"21 mugs.{END}"]


def test_each_round_has_its_thinking_after_the_context_that_it_has_in_use(read):
    asks = f"<|im_start|>user\n{{}}{END}<|im_start|>assistant\n".format
    first = asks("Mugs on 3 shelves of 7?")
    assert read("think-two-rounds.jsonl", "cuts-earlier-thinking") == [
        [
            f"{first}⟦<think>\nThree sevens.\n</think>\n\n21.{END}⟧",
            f"{first}21.{END}{asks('And on 4?')}⟦<think>\nAdd seven.\n</think>\n\n28.{END}⟧",
        ]
    ]


def test_a_system_prompt_that_only_a_generation_prompt_has_is_kept(read):
    assert read("system.jsonl", "tools-by-last-question") == [
        [f"<issue_start>You help in a pottery. Is the glaze dry?<issue_comment>⟦Not yet.{END}⟧"]
    ]


@pytest.mark.parametrize("name", ["tool-use-blocks.jsonl", "tool-call-role.jsonl"])
def test_a_calls_result_is_the_tools_turn(read, name):
    ((path,),) = read(name, "tools-by-last-question")
    assert f"{END}⟧<jupyter_output>940<issue_comment>⟦" in path


def test_openais_preference_file_holds_a_pair(read):
    chosen, rejected = read("preferred-output.jsonl", None, "method=dpo")
    assert (targets(chosen), targets(rejected)) == ([f"Not yet.{END}"], [f"Who cares.{END}"])
    assert "user\nIs the glaze dry?" in chosen[0]


def test_each_bare_list_is_a_chat(read):
    assert list(map(targets, read("bare-lists.jsonl"))) == [[f"Not yet.{END}"], [f"Yes.{END}"]]


def test_a_lone_assistant_turn_is_plain_text(read):
    ((path,),) = read("pretrain-turn.jsonl")
    assert re.sub("[⟦⟧]", "", path) == f"Stoneware shrinks by about a tenth.{END}" and path.endswith("⟧")


@pytest.mark.parametrize("name", ["album/chats.json", "album/sized.jsonl"])
def test_an_image_is_found_from_either_folder_and_its_stated_size_is_ignored(read, tmp_path, name):
    tiny_config("qwen3_vl").save_pretrained(tmp_path / "vision")
    (processor := tiny_processor("qwen3_vl")).save_pretrained(tmp_path / "vision")
    ((path,),) = read(name, model=tmp_path / "vision", vision=True)
    assert processor.image_token in path and targets([path]) == ["Teal.<|end|>"]
