"""A Hub model's name leads to one snapshot, whoever asks."""

import pytest
from huggingface_hub import constants
from transformers import PreTrainedConfig

from seqshard.trainer.export.source import source_folder
from seqshard.trainer.output.model_files import model_folder


@pytest.mark.parametrize(("with_weights", "expected"), [(["old", "new"], "new"), (["old"], "old")])
def test_the_main_branch_counts_unless_only_another_commit_has_weights(tmp_path, monkeypatch, with_weights, expected):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--team--model"
    for commit in ("new", "old"):
        (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
        (snapshot / "config.json").touch()
        if commit in with_weights:
            (snapshot / "model.safetensors").touch()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("new")
    assert model_folder("team/model") == repository / "snapshots" / expected
    assert source_folder(PreTrainedConfig(name_or_path="team/model")) == repository / "snapshots" / expected


@pytest.mark.parametrize("name", ["", "no/such/folder", "x" * 300, "team/absent"])
def test_a_name_that_is_neither_a_folder_nor_cached_leads_nowhere(name):
    assert model_folder(name) is None
