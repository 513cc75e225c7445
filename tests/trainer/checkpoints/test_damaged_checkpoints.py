"""A checkpoint whose bytes have changed is never resumed, and never takes the place of a good one."""

import hashlib
import json
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
from transformers import TrainerCallback

from tests.support.models import tiny
from tests.support.runs import checkpoint_names, contents, launch, outcome, script, small_recipe

pytestmark = pytest.mark.slow
STATE, MANIFEST = "state-00001.safetensors", "seqshard_checkpoint.json"


def rewrite(path, data):
    """As a failing disk would: the file keeps its size and its time."""
    before = path.stat()
    assert len(data) == before.st_size and data != path.read_bytes()
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def change(path, old, new):
    rewrite(path, path.read_bytes().replace(old, new, 1))


def change_a_weight(folder):
    data = bytearray((folder / STATE).read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    entry = next(entry for key, entry in json.loads(data[8:start]).items() if "proj.weight|weight|" in key)
    data[start + entry["data_offsets"][0] + 3] ^= 0x80  # its sign
    rewrite(folder / STATE, data)


DAMAGE = {
    "weight": (STATE, change_a_weight),
    "header": (STATE, lambda folder: change(folder / STATE, b'"dtype"', b"\xff" * 7)),
    "step": ("trainer_state.json", lambda folder: change(folder / "trainer_state.json", b'l_step": 3', b'l_step": 1')),
    "manifest": (MANIFEST, lambda folder: change(folder / MANIFEST, b'"lr": 0.5', b'"lr": 0.7')),
    "version": (MANIFEST, lambda folder: change(folder / MANIFEST, b'"version": 2', b'"version": 7')),
}


@pytest.fixture(scope="module")
def unbroken(ranks, tmp_path_factory):
    """The model after four steps, and the checkpoints of the first three."""
    folder = tmp_path_factory.mktemp("unbroken")
    assert outcome(ranks(sp=2), tiny(), folder, max_steps=4) is None
    shutil.rmtree(folder / "checkpoint-4")
    return folder


@pytest.fixture
def out(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "out")


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_is_refused_by_name_and_else_passed_over(ranks, unbroken, out, kind):
    name, damage = DAMAGE[kind]
    damage(out / "checkpoint-3")
    before = contents(out)
    assert f"{name} has changed since" in outcome(ranks(sp=2), tiny(), out, out / "checkpoint-3", max_steps=4)
    assert contents(out) == before
    assert outcome(ranks(sp=2), tiny(), out, True, max_steps=4) is None
    assert (out / "model.safetensors").read_bytes() == (unbroken / "model.safetensors").read_bytes()
    (aside,) = out.glob("passed-over-checkpoint-3-*")
    assert (aside / name).read_bytes() == before[f"checkpoint-3/{name}"]


class SaveOnlyFourth(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save = state.global_step == 4


def test_a_checkpoint_that_was_passed_over_is_not_the_one_that_pruning_keeps(ranks, out):
    change_a_weight(out / "checkpoint-3")
    assert (
        outcome(ranks(sp=2), tiny(), out, True, {"callbacks": [SaveOnlyFourth]}, max_steps=4, save_total_limit=2)
        is None
    )
    assert checkpoint_names(out) == ["checkpoint-2", "checkpoint-4"]


class OverwriteSecond(TrainerCallback):
    def on_save(self, args, state, control, **_):
        if state.global_step == 2 and args.should_save:
            change_a_weight(folder := Path(args.output_dir) / "checkpoint-2")
            os.utime(folder / STATE, (later := (folder / MANIFEST).stat().st_mtime + 1, later))


def test_nor_is_one_that_was_written_to_during_the_run(ranks, tmp_path):
    assert outcome(ranks(sp=2), tiny(), tmp_path, trainer={"callbacks": [OverwriteSecond]}, save_total_limit=2) is None
    assert checkpoint_names(tmp_path) == ["checkpoint-1", "checkpoint-3"]


def test_a_recipe_falls_back_but_does_not_start_again_over_damaged_checkpoints(ranks, tmp_path):
    recipe, out = small_recipe(tmp_path), tmp_path / "out"
    assert launch(ranks(sp=2), recipe(f"output_dir={tmp_path}/unbroken")) is None
    assert launch(ranks(sp=2), recipe(), stops=True) == "stopped"
    change_a_weight(out / "checkpoint-3")
    ruined = shutil.copytree(out, tmp_path / "ruined")
    assert launch(ranks(sp=2), recipe()) is None
    assert (out / "model.safetensors").read_bytes() == (tmp_path / "unbroken/model.safetensors").read_bytes()

    (ruined / "checkpoint-2" / STATE).unlink()
    before = contents(ruined)
    assert "none that is complete and unchanged" in launch(ranks(sp=2), recipe(f"output_dir={ruined}"))
    assert contents(ruined) == before
    assert launch(ranks(sp=2), recipe(f"output_dir={ruined}", "resume=false", "overwrite=true")) is None


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        (STATE, b'"dtype"', b"\xff" * 7),
        (STATE, b"model.layers", b"model.lasers"),
        (STATE, b"random|cpu", b"random|cpx"),
        ("trainer_state.json", b"global_step", b"glObal_step"),
        (MANIFEST, b"saved_at", b"saved_it"),
    ],
)
def test_a_damaged_header_of_format_1_is_a_message(ranks, tmp_path, name, old, new):
    stored = shutil.copytree(Path(__file__).parent / "stored/format-1", tmp_path / "checkpoint-2")
    change(stored / name, old, new)
    assert f"is not a complete seqshard checkpoint: {name}" in outcome(ranks(sp=2), tiny(), tmp_path, stored)
    assert "has no complete checkpoint" in outcome(ranks(sp=2), tiny(), tmp_path, True)


def state_files_summed(mesh, folder):
    with patch("hashlib.file_digest", wraps=hashlib.file_digest) as digest:
        assert script(mesh, tiny(), folder, True, max_steps=4, save_total_limit=2) is None
    paths = [Path(call.args[0].name) for call in digest.call_args_list]
    return [path.parent.name for path in paths if path.match("state-*")]


def test_each_rank_sums_its_share_once_and_pruning_reads_nothing(ranks, out):
    assert ranks(sp=2).run(state_files_summed, out) == [["checkpoint-3", "checkpoint-4.unfinished"]] * 2
