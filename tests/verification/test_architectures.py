"""The support table says what `seqshard verify` finds. scripts/support_table.py checks every row, and this a sample."""

import pytest

from scripts.architectures import EP, SP, Row, ep_verdict_of, listed_rows, status_of, verdicts_of
from seqshard.patches.families.base import FAMILIES
from seqshard.verification.ranks import Ranks
from tests.support.cases import exhaustive_except

TABLE = {model_type: row.status for model_type, row in listed_rows().items()}
# Families that no other test builds, one whose blank image is a single token, and one for each way of not being exact.
SAMPLE = [
    *("hunyuan_v1_moe", "mistral3", "bert", "doge", "rwkv", "whisper", "gemma3n"),
    *exhaustive_except(["aya_vision", "gemma4_unified", "llava_onevision", "qwen3_omni_moe_thinker"]),
    *exhaustive_except(["cohere2_moe", "granite_docling", "hyperclovax_vision_v2", "phimoe", "qwen2_moe"]),
]
# What AutoModelForCausalLM makes of two image-text types. test_odd_parts.py checks them.
DECODERS_ALONE = {"emu3_text_model", "mllama_text_model"}


def test_the_table_calls_exactly_the_registered_families_exact():
    assert {name for name, status in TABLE.items() if status == "exact"} == FAMILIES.keys() - DECODERS_ALONE
    assert "mismatch" not in TABLE.values()


@pytest.fixture(scope="module")
def own_ranks(ranks):
    ranks()  # starts the fork server as the other tests need it
    with Ranks(SP) as started:
        yield started


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_row_is_what_verify_finds(own_ranks, model_type):
    verdicts = verdicts_of(model_type, own_ranks)
    assert status_of(verdicts) == TABLE[model_type], "\n".join(map(str, verdicts.values()))


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.parametrize("model_type", ["llama", *exhaustive_except(["dbrx", "gemma4_text", "llama4", "nemotron_h"])])
def test_a_rows_mark_of_ep_is_what_verify_finds(model_type):
    with Ranks(EP, EP) as ranks:
        verdict = ep_verdict_of(model_type, ranks)
    assert (None if verdict is None else verdict.status) == listed_rows()[model_type].ep_status, str(verdict)


@pytest.mark.parametrize("note", ["", "fp64", "a window; refused with experts"])
def test_a_mark_of_ep_replaces_the_last_and_leaves_the_other_notes(note):
    row = plain = Row("exact", "MoE", note)
    for status in ("exact", "not checkable", "mismatch", "exact", None):
        assert (row := row.with_ep(status)).ep_status == status
    assert row == plain
