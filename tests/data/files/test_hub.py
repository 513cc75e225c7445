"""Datasets on the hub, and folders in the layouts of the `datasets` library."""

import json
from collections import Counter

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seqshard.data.files.hub import Choice
from seqshard.data.files.locations import locate
from seqshard.data.formats.sft import Schema
from seqshard.errors import DataError
from seqshard.recipe.data_keys import DataSection
from seqshard.recipe.data_sources import wanted_sources
from tests.data.files.hub_stand_in import CAUSES, NAME, environment_for, serve
from tests.support.chats import turns
from tests.support.commands import free_port, run_python
from tests.support.recipes import save_tiny

CARD = """---
configs:
- config_name: chats
  default: true
  data_files:
  - {split: train, path: part-*}
  - {split: test, path: held.parquet}
---
"""
CHATS = [{"messages": turns(f"q{index}", "a")} for index in range(4)]
CHATS[0]["messages"][0]["name"] = "Ada"


@pytest.fixture
def repository(tmp_path):
    (folder := tmp_path / "repository").mkdir()
    (folder / "README.md").write_text(CARD)
    table = pa.Table.from_pylist(CHATS)
    for name, rows in {"part-0": table[:2], "part-1": table[2:3], "held": table[3:]}.items():
        pq.write_table(rows, folder / f"{name}.parquet")
    return folder


def rows(name, **choice):
    return [record.fields for record in locate(name, Schema(), Choice(**choice)).records(None)]


def test_a_folder_with_a_dataset_card_has_the_cards_splits(repository):
    assert (rows(repository), rows(repository, held_out=True)) == (CHATS[:3], CHATS[3:])
    with pytest.raises(DataError, match=r"no split called dev\. Set data\.train_split to one of train, test"):
        rows(repository, split="dev")
    before = locate(repository, Schema(), Choice()).identity(full=True)
    pq.write_table(pa.Table.from_pylist(CHATS[:1]), repository / "part-1.parquet")
    assert locate(repository, Schema(), Choice()).identity(full=True) != before


def test_a_saved_dataset_is_read_in_its_own_order_with_json_cells_decoded(tmp_path):
    features = datasets.Features(messages=datasets.List({"role": datasets.Value("string"), "content": datasets.Json()}))
    chats = [{"messages": turns([f"q{index}"], "a")} for index in range(3)]
    dataset = datasets.Dataset.from_list(chats, features=features).select([2, 0])
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path)
    assert rows(tmp_path) == [chats[2], chats[0]]
    with pytest.raises(DataError, match="no split called validation or test"):
        rows(tmp_path, held_out=True)


def test_a_folders_test_split_is_not_trained_on(tmp_path):
    for name, answer in {"train": "NA", "test": "007"}.items():
        (tmp_path / f"{name}.csv").write_text(f"instruction,output\na,{answer}\n")
    with pytest.raises(DataError, match=r"holds both training data and test\.csv"):
        rows(tmp_path)
    assert rows(tmp_path, split="train") == rows(tmp_path / "train*") == [{"instruction": "a", "output": "NA"}]


@pytest.mark.parametrize("key", ["split", "subset", "revision"])
def test_a_key_for_datasets_is_refused_for_a_file(key):
    with pytest.raises(DataError, match=rf"{key} is set, but a\.jsonl is"):
        wanted_sources(DataSection(train="a.jsonl", **{key.replace("split", "train_split"): "x"}))


@pytest.mark.slow
def test_a_hub_name_is_downloaded_or_streamed_and_a_new_commit_is_seen(repository, tmp_path):
    # The endpoint is read at import.
    source = f"""
        import json
        from pathlib import Path
        import datasets
        from seqshard.errors import DataError
        from seqshard.data.files.hub import Choice, HubDataset
        from tests.data.files.hub_stand_in import NAME

        datasets.config.USE_PARQUET_EXPORT = False  # that is another host's
        def show(name=NAME, seed=None, **choice):
            try:
                dataset = HubDataset(name, Choice(**choice))
                print(json.dumps([dataset.identity(True), [record.fields for record in dataset.records(seed)]]))
            except DataError as error:
                print(json.dumps([None, str(error)]))

        show(), show(streaming=True), show(streaming=True, seed=0), show(held_out=True), show("someone/absent")
        for file in (folder := Path({str(repository)!r})).iterdir():
            file.unlink()
        (folder / "train.csv").write_text("instruction,output\\nNA,007\\n")
        show(), show(streaming=True)
    """
    with serve(repository) as endpoint:
        output = run_python(source, **environment_for(endpoint, tmp_path)).stdout
    cached, streamed, shuffled, held_out, absent, *tables = map(json.loads, output.splitlines())
    assert cached == streamed == [cached[0], CHATS[:3]]
    assert (shuffled[1], held_out[1]) == ([CHATS[2], *CHATS[:2]], CHATS[3:])
    assert absent[1].startswith("someone/absent cannot be loaded: it is no local path, and on the Hub it does not")
    assert [table[1] for table in tables] == [[{"instruction": "NA", "output": "007"}]] * 2
    assert len({cached[0], held_out[0], tables[0][0]}) == 3


@pytest.mark.slow
def test_the_hubs_refusals_are_told_apart_and_a_cached_copy_says_why_it_is_taken(repository, tmp_path):
    source = """
        import time
        import datasets
        from seqshard.errors import DataError
        from seqshard.data.files.hub import Choice, HubDataset

        datasets.config.USE_PARQUET_EXPORT = False  # that is another host's
        time.sleep = lambda seconds: None  # between the tries of a request
        for name in {}:
            try:
                print(len(list(HubDataset(f"someone/{{name}}", Choice()).records(None))))
            except DataError as error:
                print(error)
    """
    with serve(repository) as endpoint:
        served = run_python(source.format([*CAUSES, "chats"]), **environment_for(endpoint, tmp_path))
    for message, cause in zip(served.stdout.splitlines(), [*CAUSES.values(), "3"], strict=True):
        assert cause in message
    endpoint = f"http://127.0.0.1:{free_port()}"
    cut_off = run_python(source.format(["other", "chats"]), **environment_for(endpoint, tmp_path))
    unknown, cached = cut_off.stdout.splitlines()
    assert f"the Hub at {endpoint} cannot be reached" in unknown and cached == "3"
    assert "is taken from the cache, which may hold another commit, because" in cut_off.stderr


@pytest.mark.slow
def test_a_cache_folder_may_start_with_a_tilde_that_no_shell_has_expanded(repository, tmp_path):
    (project := tmp_path / "users/ada/project").mkdir(parents=True)
    source = f"""
        import os
        import datasets
        from seqshard.data.dataset import default_folder
        from seqshard.data.files.hub import Choice, HubDataset

        datasets.config.USE_PARQUET_EXPORT = False  # that is another host's
        os.chdir({str(project)!r})
        print(len(list(HubDataset({NAME!r}, Choice()).records(None))), default_folder())
    """
    home = {"HOME": project.parent, "HF_DATASETS_CACHE": "~/cache"}
    with serve(repository) as endpoint:
        output = run_python(source, **environment_for(endpoint, tmp_path), **home).stdout
    assert output == f"3 {project.parent}/cache/seqshard\n" and not any(project.iterdir())
    assert {path.is_relative_to(project.parent / "cache") for path in tmp_path.rglob("*.arrow")} == {True}


@pytest.mark.slow
def test_only_one_rank_asks_the_hubs_api_and_its_error_reaches_all(repository, tmp_path):
    save_tiny(tmp_path, "llama")
    streamed = [f"data.train={NAME}", "data.streaming=true", "train.max_steps=1"]
    downloaded = [f"data.train={NAME}", f"data.eval={NAME}"]
    runs = [(1, downloaded), (3, downloaded), (1, streamed), (3, streamed), (3, ["data.train=someone/limited"])]
    mix = [{"path": NAME, "weight": 1}, {"path": NAME, "subset": "chats", "split": "test", "weight": 1}]
    runs += [(1, [f"data.train={json.dumps(mix)}"])]
    source = f"""
        from tests.data.files.hub_runs import start_each
        start_each({str(tmp_path)!r}, {runs})
    """
    with serve(repository, requests := []) as endpoint:
        output = run_python(source, **environment_for(endpoint, tmp_path)).stdout
    results = [json.loads(line.removeprefix("result ")) for line in output.splitlines() if line.startswith("result ")]
    by_run = [part.splitlines() for part in "\n".join(requests).split("GET /next-run")[1:]]
    api = [Counter(request for request in part if " /api/" in request) for part in by_run]
    assert api[0] and api[0] == api[1] and api[2] and api[2] == api[3]
    assert results[0] * 3 == results[1] and results[2] * 3 == results[3]
    assert results[0][0]["documents"] == results[2][0]["documents"] == 3
    assert results[5][0]["documents"] == 6
    # Once by each of the two machines.
    assert by_run[1].count(next(one for one in by_run[1] if one.startswith("GET") and "part-0" in one)) == 2
    assert ["rate limit was reached" in message for message in results[4]] == [True] * 3
