"""Other data of the same length is told apart, the same data never is, and looking changes nothing."""

import json
import random

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, Subset

from seqshard.trainer.checkpoints.data_identity import DataIdentity

ROWS = [{"input_ids": [n, n + 1, 7, 8], "labels": [-100, n + 1, 7, 8]} for n in range(40)]
OTHER = [{**row, "input_ids": [*row["input_ids"][:-1], 9]} for row in ROWS]


def is_refused(saved, now):
    return DataIdentity.of(now).differs(json.loads(json.dumps(DataIdentity.of(saved).record())))


class Lazy(Dataset):
    def __init__(self, rows, draw=lambda: 0):
        self.rows, self.draw = rows, draw

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"input_ids": torch.tensor([*self.rows[index]["input_ids"], self.draw()]), "pixels": torch.rand(3)}


class Streamed(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source


class Draining(Streamed):
    def __iter__(self):
        while self.source:
            yield self.source.pop()


def global_draw():
    return random.randrange(9) + np.random.randint(9) + int(torch.randint(9, ()))


KINDS = {
    "list": list,
    "arrow": datasets.Dataset.from_list,
    "arrow with a random transform": lambda rows: datasets.Dataset.from_list(rows).with_transform(
        lambda batch: {"input_ids": [[random.SystemRandom().randrange(99)]]}
    ),
    "list with new ids": lambda rows: [{**row, "id": random.SystemRandom().randrange(10**9)} for row in rows],
    "torch": Lazy,
    "torch with augmentation": lambda rows: Subset(Lazy(rows, global_draw), range(30)),
    "stream": Streamed,
    "shuffled stream": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(4).shuffle(seed=1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_only_other_samples_are_refused(kind):
    make = KINDS[kind]
    assert not is_refused(make(ROWS), make(ROWS))
    assert is_refused(make(ROWS), make(OTHER)) and is_refused(make(ROWS), make(ROWS[::-1]))


def test_stored_data_is_the_same_in_any_container_and_layout(tmp_path):
    table = datasets.Dataset.from_list(ROWS[::-1]).select(range(39, -1, -1))
    table.save_to_disk(tmp_path, num_shards=3)
    assert not any(is_refused(ROWS, one) for one in (table.with_format("torch"), datasets.load_from_disk(tmp_path)))
    assert is_refused(table, [*ROWS[:17], OTHER[17], *ROWS[18:]])


def test_media_may_lie_in_another_folder():
    def chats(folder, name="cat.png"):
        return [{"messages": [{"role": "user", "content": [{"type": "image", "image": f"{folder}/{name}"}]}]}]

    assert not is_refused(chats("/scratch/1"), chats("/scratch/2"))
    assert is_refused(chats("/scratch/1"), chats("/scratch/1", "dog.png"))


class OwnGenerator:
    def __init__(self, seed, chance):
        self.generator, self.chance = np.random.default_rng(seed), chance

    def __call__(self):
        return int(self.generator.random() < self.chance)


@pytest.mark.parametrize("chance", [0.02, 0.5, 0.9])
def test_augmentation_by_a_generator_that_is_seeded_anew_at_each_launch_is_not_refused(chance):
    launches = [Lazy(ROWS, OwnGenerator(seed, chance)) for seed in range(100)]
    assert not any(map(is_refused, launches[::2], launches[1::2]))


def test_a_stream_is_the_same_in_a_later_epoch_and_stays_in_it():
    saved, later = (KINDS["shuffled stream"](ROWS) for _ in range(2))
    later.set_epoch(3)
    assert not is_refused(saved, later) and later.epoch == 3


def closing_over(rows):
    class Closure(IterableDataset):
        def __iter__(self):
            yield from source

    source = (row for row in rows)
    return Closure()


@pytest.mark.parametrize(
    "make", [lambda rows: Streamed(row for row in rows), lambda rows: Streamed(iter(rows)), Draining, closing_over]
)
@pytest.mark.parametrize("repeats", [1, 30])
def test_a_stream_that_can_be_read_only_once_loses_no_sample(make, repeats):
    DataIdentity.of(stream := make(ROWS * repeats))
    assert sum(1 for _ in stream) == len(ROWS) * repeats


class Shuffling(Streamed):
    def __iter__(self):
        np.random.shuffle(self.source)
        yield from self.source


@pytest.mark.parametrize("length", [10, 2**18])
def test_a_stream_that_shuffles_in_place_keeps_its_order(length):
    DataIdentity.of(stream := Shuffling(np.arange(length)))
    assert (stream.source == np.arange(length)).all()


def test_no_random_stream_moves():
    def draws(looks):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        own = Lazy(ROWS, OwnGenerator(0, 0.5))
        for dataset in (Lazy(ROWS, global_draw), own) * looks:
            assert DataIdentity.of(dataset).first
        return [global_draw() for _ in range(9)], own.draw.generator.random()

    assert draws(looks=True) == draws(looks=False)
