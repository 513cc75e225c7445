"""A relative path starts in the data file's folder, or else in the working folder."""

import pickle
import re

import pytest
import torch

from seqshard.errors import DataError
from tests.recipe.test_data import STREAM, Project
from tests.support.media import image, line, video, write_image, write_video
from tests.support.vision import clip, picture

PIXELS = {"data": picture(2, 3), "here": 255 - picture(2, 3), "there": picture(2, 3) // 2}
MODES = pytest.mark.parametrize("mode", [(), STREAM], ids=["cached", "streamed"])


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in PIXELS:
        (tmp_path / name).mkdir()
    for name in ("here", "there"):
        write_image(tmp_path / name / "a.png", PIXELS[name])
    monkeypatch.chdir(tmp_path / "here")
    (project := Project(tmp_path / "data")).see()
    project.data.write_text(line([image("a.png")], "b"))
    return project


def shown(inputs):
    """The folder whose image the model is given."""
    given = inputs.collator(list(inputs.train_rows))["pixel_values"]
    expected = {name: inputs.processor(images=[one], return_tensors="pt") for name, one in PIXELS.items()}
    return [name for name, batch in expected.items() if torch.equal(batch["pixel_values"], given)]


@MODES
def test_the_data_files_folder_comes_first_and_a_resumed_run_notices_another_file(project, monkeypatch, mode):
    fingerprints = []

    def check(folder):
        inputs = project.inputs(*mode)
        assert shown(inputs) == [folder]
        fingerprints.append(inputs.fingerprint())

    check("here")
    monkeypatch.chdir("../there")
    check("there")
    monkeypatch.chdir("../here")
    check("here")
    write_image(project.folder / "a.png", PIXELS["data"])
    check("data")
    assert list(map(fingerprints.index, fingerprints)) == [0, 1, 0, 3]


@MODES
def test_a_worker_finds_the_same_file_wherever_it_runs(project, monkeypatch, mode):
    inputs = project.inputs(*mode)
    monkeypatch.chdir("../there")
    inputs.train_rows = pickle.loads(pickle.dumps(inputs.train_rows))
    assert shown(inputs) == ["here"]


def test_videos_and_frames_are_found_too_and_a_folder_of_that_name_hides_nothing(project):
    write_video("a.mp4", clip(20, 2, 2))
    (project.folder / "a.mp4").mkdir()
    project.data.write_text(line([video("a.mp4"), video(["a.png", "..\\there\\a.png"])], "b"))
    assert project.entry().tally.videos == 2
    assert not project.entry().is_new


def test_a_missing_file_is_named_in_both_places_and_noticed_when_it_turns_up(project, tmp_path):
    project.data.write_text(line("a", "b") + "\n" + line([image("b.png")], "b"))
    first, second = (re.escape(f'"{tmp_path}/{name}/b.png"') for name in ("data", "here"))
    with pytest.raises(DataError, match=f"line 2: the image {first} cannot be read .* nor {second}.* working folder"):
        project.entry()
    assert project.entry("data.skip_invalid=true").tally.images == 0
    write_image("b.png", PIXELS["here"])
    assert project.entry("data.skip_invalid=true").tally.images == 1
