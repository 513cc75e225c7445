"""`model.revision`, and an adapter on the Hub, from a cache that has two commits of each."""

import json
import shutil
from unittest.mock import patch

import pytest
from huggingface_hub import constants

from tests.support.adapters import assert_same_logits, new_adapter, prepare, recipe_of, stock
from tests.support.models import randomise
from tests.support.recipes import fine_tune

pytestmark = pytest.mark.slow
OLD, NEW = "1" * 40, "2" * 40


def publish(folder, cache, name, ref, commit):
    repository = cache / f"models--someone--{name}"
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / ref).write_text(commit)


def offline(mesh, cache, recipe):
    with patch.multiple(constants, HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE=True):
        return fine_tune(mesh, [recipe])


def test_all_that_a_run_reads_and_saves_is_of_the_revision(ranks, tmp_path):
    prepare(tmp_path)
    folder, cache = tmp_path / "model", tmp_path / "cache"
    old = stock(folder)
    for ref, commit in (("v1", OLD), ("main", NEW)):
        for name in ("LICENSE", "merges.txt"):
            (folder / name).write_text(ref)
        publish(folder, cache, "model", ref, commit)
        other = stock(folder)
        other.lm_head.weight.data *= 2
        other.save_pretrained(folder)

    def run(name, output, *keys):
        keys = (f"model.name=someone/{name}", "sp=1", "train.learning_rate=0", "lora.merge=true", *keys)
        assert ranks().run(offline, cache, recipe_of(tmp_path, *keys, output=output)) == [None]
        settings = json.loads((tmp_path / output / "adapter_config.json").read_text())
        assert (settings["base_model_name_or_path"], settings["revision"]) == ("someone/model", OLD)
        assert {(tmp_path / output / "merged" / name).read_text() for name in ("LICENSE", "merges.txt")} == {"v1"}
        return stock(tmp_path / output / "merged")

    assert_same_logits(run("model", "first", "model.revision=v1", "lora.rank=4"), old)

    # Here the revision is the adapter's, and the adapter knows its base's.
    publish(tmp_path / "first", cache, "adapter", "main", NEW)
    (adapter := randomise(new_adapter(old), only="lora_")).save_pretrained(tmp_path / "weights")
    shutil.copy(tmp_path / "weights/adapter_model.safetensors", tmp_path / "first")
    publish(tmp_path / "first", cache, "adapter", "v2", OLD)
    assert_same_logits(run("adapter", "second", "model.revision=v2"), adapter)
