import pytest

from seqshard import atomic
from seqshard.atomic import replacing


def test_the_old_content_stays_until_the_new_is_complete(tmp_path):
    (target := tmp_path / "a").write_text("old")
    with replacing(target) as first, replacing(target) as second:
        first.write_text("first")
        second.write_text("second")
        assert target.read_text() == "old"
    assert target.read_text() == "first" and list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, error):
    (target := tmp_path / "a").write_text("old")
    with pytest.raises(error), replacing(target) as path:
        path.write_text("ne")
        raise error
    assert target.read_text() == "old" and list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize("error, left", [(OSError, []), (KeyboardInterrupt, ["a.unfinished"])])
def test_a_folder_is_removed_after_an_error_and_left_after_an_interrupt(tmp_path, error, left):
    with pytest.raises(error), replacing(tmp_path / "a", tmp_path / "a.unfinished") as path:
        path.mkdir()
        (path / "weights").touch()
        raise error
    assert [path.name for path in tmp_path.iterdir()] == left


def test_a_durable_rename_is_flushed_once_it_is_done(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(atomic, "flush", lambda folder: flushed.append(list(folder.iterdir())))
    with replacing(tmp_path / "a", durable=True) as path:
        path.touch()
    assert flushed == [[tmp_path / "a"]]
