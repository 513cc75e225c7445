"""A recipe's rows: prepared once and never stale when cached, and the same in every worker when streamed."""

import os
import pickle
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest
import torch
from torch.utils.data import DataLoader

from seqshard.data import dataset
from seqshard.data.dataset import cached
from seqshard.errors import DataError, RecipeError
from seqshard.recipe.data import Inputs, readings
from seqshard.recipe.schema import make_recipe
from tests.support.chats import CHATML, byte_tokenizer, chat, load_corpus
from tests.support.media import Loader, image, line, video, write_image, write_video
from tests.support.vision import clip, picture, tiny_processor

LINES = [chat(f"q{index}", "a" * (1 + index % 37)) for index in range(200)]
STREAM = "data.streaming=true", "train.max_steps=9", "data.buffer_tokens=1"


class Project:
    def __init__(self, folder):
        self.folder, self.data, self.vision = folder, folder / "train.jsonl", False
        byte_tokenizer().save_pretrained(folder / "model")
        self.data.write_text("\n".join(LINES))

    def see(self):
        shutil.rmtree(self.folder / "model")
        tiny_processor("qwen2_5_vl").save_pretrained(self.folder / "model")
        self.vision = True

    def recipe(self, *overrides):
        data = {"train": self.data, "cache_dir": self.folder / "cache", "max_length": 1000 if self.vision else 100}
        settings = {"output_dir": self.folder / "out", "model": {"name": f"{self.folder}/model"}, "data": data}
        return make_recipe(settings, overrides, "recipe")

    def inputs(self, *overrides):
        return Inputs(self.recipe(*overrides), self.vision, print)

    def entry(self, *overrides):
        return readings(self.recipe(*overrides), self.vision)[0].cached(self.folder / "cache")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def tokens(documents):
    return sorted((one.ids.tolist(), one.trained.tolist()) for one in documents)


@pytest.mark.parametrize("mode", [(), STREAM], ids=["cached", "streamed"])
def test_rows_hold_every_document_of_a_list_of_files_and_changes_are_counted(project, mode):
    (other := project.folder / "more.jsonl").write_text("\n".join([chat("a", "b" * 200), "{}"]))
    rules = f"data.train=[{project.data}, {other}]", "data.overlong=split", "data.skip_invalid=true"
    inputs = project.inputs(*mode, *rules)
    pieces = load_corpus(other, max_length=100, overlong="split", skip_invalid=True).documents
    assert len(pieces) == 3
    for _ in range(2):
        assert tokens(inputs.documents()) == tokens(load_corpus(project.data).documents + pieces)
        assert inputs.sample_logs() == {"samples_split": 1, "samples_skipped": 1}


def test_cached_rows_travel_to_a_worker_as_a_path(project):
    project.data.write_text("\n".join(chat("q", "a" * 5000) for _ in range(20)))
    rows = project.inputs("data.max_length=6000").train_rows
    assert len(sent := pickle.dumps(rows)) < 5000
    assert tokens(pickle.loads(sent)[-1]) == tokens(rows[19])


def test_the_cache_follows_content_tokenizer_template_and_settings(project):
    assert project.entry().is_new and not project.entry("data.packing=false", "train.seed=1").is_new
    shutil.copy(project.data, copy := project.folder / "copy.jsonl")
    assert not project.entry(f"data.train={copy}").is_new
    assert project.entry("data.max_length=30", "data.overlong=truncate").documents.lengths.max() == 30

    (template := project.folder / "template").write_text("!" + CHATML)
    digests = [project.entry().digest, project.entry(f"data.chat_template={template}").digest]
    times = project.data.stat().st_atime_ns, project.data.stat().st_mtime_ns
    project.data.write_text(project.data.read_text().replace("q99", "x99"))
    os.utime(project.data, ns=times)
    digests.append(project.entry().digest)
    (tokenizer := byte_tokenizer()).add_tokens(["aa"])
    tokenizer.save_pretrained(project.folder / "model")
    assert len({*digests, project.entry().digest}) == 4


@pytest.mark.parametrize("pattern", ["*.arrow", "manifest.json"])
@pytest.mark.slow
def test_a_damaged_or_half_written_entry_is_rebuilt(project, pattern):
    expected = tokens(project.inputs().documents())
    (path,) = project.folder.glob(f"cache/*/*/{pattern}")
    intact = path.read_bytes()
    changed = intact.replace(b'"documents": 200', b'"documents": 201').replace(b"\1\0\0\0", b"\2\0\0\0")
    for damaged in (changed, intact[: len(intact) // 2], None):
        path.unlink()
        (path.parent / "partial").write_bytes(b"left by a process that was killed")
        if damaged:
            path.write_bytes(damaged)
        assert project.entry().is_new and not project.entry().is_new
    assert tokens(project.inputs().documents()) == expected


def test_one_caller_prepares_and_the_others_share_its_failure_or_its_result(project):
    documents, calls, together = load_corpus(project.data).documents, [], threading.Barrier(3)

    def prepare(tally, media):
        calls.append(time.sleep(0.2))
        if len(calls) == 1:
            raise DataError("A bad line.")
        return documents

    def ask(_):
        together.wait()
        try:
            return len(cached(project.folder, "key", prepare).documents.lengths)
        except DataError as error:
            return str(error)

    with ThreadPoolExecutor(3) as pool:
        assert (list(pool.map(ask, range(3))), len(calls)) == (["A bad line."] * 3, 1)
        assert (list(pool.map(ask, range(3))), len(calls)) == ([200] * 3, 2)


def test_a_working_tree_that_is_not_installed_has_a_cache(project, monkeypatch):
    installed = metadata.Distribution.from_name
    monkeypatch.setattr(metadata.Distribution, "from_name", lambda name: installed(name.replace("seqshard", "absent")))
    monkeypatch.setattr(dataset, "_code_digest", dataset._code_digest.__wrapped__)
    assert project.entry().is_new and not project.entry().is_new


def test_a_cache_that_cannot_be_written_is_named(project):
    with pytest.raises(DataError, match=r"cannot be written .* Set data\.cache_dir"):
        project.inputs(f"data.cache_dir={project.data}")


def test_cached_media_give_the_same_batch_and_are_never_stale(project):
    project.see()
    write_image(project.folder / "a.png", picture(2, 3))
    write_video(project.folder / "a.mp4", clip(20, 2, 2))
    inline = "data:," + "".join(f"%{byte:02x}" for byte in (project.folder / "a.png").read_bytes())
    lines = line([image("a.png"), video("a.mp4"), image(inline)], "a"), line([image("b.png")], "b")
    expected = Loader(project.folder, tiny_processor("qwen2_5_vl")).batch(*lines, skip_invalid=True)
    skip = "data.skip_invalid=true"
    for _ in range(2):
        inputs = project.inputs(skip)
        batch = inputs.collator(list(inputs.train_rows))
        assert batch.keys() == expected.keys() and all(torch.equal(batch[name], expected[name]) for name in batch)
        inputs.remove_stored_media()
        assert not project.entry(skip).is_new

    fingerprints = {inputs.fingerprint(), project.inputs(skip, "vision.image_pixels=128").fingerprint()}
    for name in ("a.png", "b.png"):  # one changes, and one that was missing turns up
        write_image(project.folder / name, 255 - picture(2, 3))
        fingerprints.add(project.inputs(skip).fingerprint())
    assert len(fingerprints) == 4
    (stored,) = (path for path in project.folder.glob("cache/media/*") if not path.suffix)
    stored.write_bytes(b"damaged")
    assert project.entry(skip).tally.images == 3


@pytest.mark.parametrize("mode", [(), STREAM], ids=["cached", "streamed"])
def test_the_fingerprint_follows_the_training_rows_alone(project, tmp_path_factory, mode):
    other = Project(tmp_path_factory.mktemp("elsewhere"))
    fingerprint = project.inputs(*mode).fingerprint()
    assert other.inputs(*mode, "sp=2", "data.workers=2", f"data.eval={project.data}").fingerprint() == fingerprint
    assert other.inputs(*mode, "data.packing=false").fingerprint() != fingerprint
    other.data.write_text("\n".join([*LINES[:-1], LINES[-1].replace("q", "x")]))
    assert other.inputs(*mode).fingerprint() != fingerprint


def test_a_model_that_cannot_take_the_tokens_is_refused(project):
    with pytest.raises(RecipeError, match="vocabulary has 50 tokens"):
        project.inputs().check_tokens(50, None)
    with pytest.raises(RecipeError, match="only 40 positions"):
        project.inputs().check_tokens(259, 40)
    (inputs := project.inputs(*STREAM)).check_tokens(259, 40)
    with pytest.raises(DataError, match="only 40 positions"):
        list(inputs.train_rows)


def test_a_stream_reads_only_as_far_as_it_must(project):
    project.data.write_text("\n".join([*LINES * 3, "{}"]))
    rows = iter(project.inputs(*STREAM).train_rows)
    assert next(rows) and not (project.folder / "cache").exists()
    with pytest.raises(DataError, match="line 601"):
        list(rows)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_a_stream_has_the_same_batches_with_any_number_of_workers_and_new_ones_each_epoch(project):
    project.data.write_text("\n".join([*LINES, "{}"]))

    def epochs(workers):
        inputs = project.inputs(*STREAM, "train.batch_size=3", "data.skip_invalid=true")
        rows = pickle.loads(pickle.dumps(inputs.train_rows)) if workers == 0 else inputs.train_rows
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        loader = DataLoader(rows, batch_size=3, collate_fn=inputs.collator, **options)
        for epoch in (0, 1, 0):
            rows.set_epoch(epoch)
            yield [batch["input_ids"].tolist() for batch in loader]
        assert rows.changes()["skipped"] == 1

    first, second, again = epochs(0)
    assert first == again != second
    assert list(epochs(2)) == [first, second, again]
