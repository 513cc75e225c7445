"""Ordinary pairs and prompts get the tokens that TRL's trainers give them."""

from types import SimpleNamespace

import pytest
from datasets import Dataset
from transformers import AutoTokenizer

from seqshard.data.in_memory import Examples
from seqshard.errors import DataError
from tests.data.chat.test_turns import published_tokenizer
from tests.data.formats.test_pairs import FULL, PROMPT, SPELLINGS, says
from tests.support.models import REAL_MODEL

pytestmark = [pytest.mark.extras, pytest.mark.slow]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]
PAIRS = [
    SPELLINGS["explicit"],
    FULL,
    {"prompt": PROMPT, "chosen": says("4"), "rejected": says(""), "tools": TOOLS},
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."},
    {"prompt": "The sky is ", "chosen": "blue.", "rejected": "\nGreen."},
    {"chosen": "Human: Sky?\n\nAssistant: It is blue.", "rejected": "Human: Sky?\n\nAssistant: It is black."},
]


@pytest.fixture(scope="module", params=[pytest.param("real", marks=pytest.mark.hub), "qwen3", "llama3_1"])
def tokenizer(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        if request.param == "real":
            yield AutoTokenizer.from_pretrained(REAL_MODEL)
        else:
            yield published_tokenizer(request.param, "<|im_start|>", "<|im_end|>", "<|eot_id|>")


def writes(tokenizer, tools):
    """SmolLM2's template has no place for them, and TRL trains without them."""
    return not tools or "Adds." in tokenizer.apply_chat_template(PROMPT, tools=tools, tokenize=False)


def prepared(trainer_class, tokenizer, record):
    """A trainer's own preparation, without a model."""
    arguments = SimpleNamespace(dataset_num_proc=None, max_length=None)
    trainer = SimpleNamespace(_tokenizer=tokenizer)
    return trainer_class._prepare_dataset(trainer, Dataset.from_list([record]), tokenizer, arguments, "train")[0]


def test_pairs_have_trls_tokens_and_targets_but_for_the_newline_after_the_end(tokenizer):
    from trl import DPOTrainer, RewardTrainer

    examples, scored = Examples(tokenizer, "pairs"), Examples(tokenizer, "scored pairs")
    for record in (one for one in PAIRS if writes(tokenizer, one.get("tools"))):
        dpo, reward = (prepared(trainer, tokenizer, record) for trainer in (DPOTrainer, RewardTrainer))
        assert [one.ids.tolist() for one in scored.row(record)] == [reward["chosen_ids"], reward["rejected_ids"]]
        for side, document in zip(("chosen_ids", "rejected_ids"), examples.row(record), strict=True):
            assert document.ids.tolist() == dpo["prompt_ids"] + dpo[side]
            ends_in_newline = tokenizer.decode(dpo[side][-1]) == "\n"
            assert document.ids[document.trained].tolist() == (dpo[side][:-1] if ends_in_newline else dpo[side])


def test_prompts_have_trls_tokens(tokenizer):
    from trl import GRPOTrainer

    settings = {"_is_vlm": False, "environment_factories": None, "chat_template": None, "chat_template_kwargs": {}}
    for prompt, tools in [(PROMPT, None), (PROMPT, TOOLS), ("The sky is", None)]:
        if not writes(tokenizer, tools):
            with pytest.raises(DataError, match="leaves out the tool list"):
                Examples(tokenizer, "prompts").row({"prompt": prompt, "tools": tools})
            continue
        trainer = SimpleNamespace(processing_class=tokenizer, _tokenizer=tokenizer, tools=tools, **settings)
        (document,) = Examples(tokenizer, "prompts").row({"prompt": prompt, "tools": tools})
        assert [document.ids.tolist()] == GRPOTrainer._tokenize_prompts(trainer, [prompt])[0]
