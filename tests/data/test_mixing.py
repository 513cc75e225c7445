"""Any sources in any shares: every stretch has the shares, and a sample's repeats are even and far apart."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest

from seqshard.data.document import Document
from seqshard.data.mixing import Mix, MixedStream, StoredMix, _Epochs
from seqshard.data.packing import Steps, pack
from seqshard.data.stream import Window

ROW = 64
MODES = pytest.mark.parametrize("mode", ["stored", "streamed"])


def stored_mix(lengths, shares, packs=True, seed=0):
    edges = np.cumsum([0, *map(len, lengths)])
    return StoredMix(Mix(shares, seed, ROW if packs else None), np.concatenate(lengths), edges, list(map(len, lengths)))


def mixed_rows(mode, lengths, shares, count, packs=True, seed=0):
    """Each row's samples, as their source and number."""
    if mode == "stored":
        samples = [(source, at) for source, own in enumerate(lengths) for at in range(len(own))]
        rows = _Epochs(stored_mix(lengths, shares, packs, seed), count).rows(0)
        return [[samples[index] for index in row] for row in rows]

    def reader(source):
        sizes = enumerate(lengths[source])
        documents = [Document(np.zeros(n, np.int32), np.ones(n, bool), fields={"is": (source, at)}) for at, n in sizes]
        return lambda seed, tally: documents

    reads = {str(source): reader(source) for source in range(len(lengths))}
    stream = MixedStream(reads, shares, Window(1, ROW, packs), Steps(1), seed)
    return [[document.fields["is"] for document in row] for row in islice(stream, count)]


@pytest.mark.slow
@MODES
@pytest.mark.parametrize("seed", range(8))
def test_observed_shares_match_the_weights_and_each_sample_comes_once_before_any_twice(mode, seed):
    random, packs = np.random.default_rng(seed), seed % 2 == 0
    sizes = random.choice([1, 3, 40, 150, 400], random.integers(2, 5))
    lengths = [random.integers(1, random.integers(2, ROW + 1), size, endpoint=True) for size in sizes]
    shares = (weights := random.uniform(0.1, 1, len(sizes))) / weights.sum()
    rows = mixed_rows(mode, lengths, shares, 1000, packs, seed)
    assert all(0 < sum(lengths[source][at] for source, at in row) <= ROW for row in rows)

    counts = [np.zeros(size, int) for size in sizes]
    for number, row in enumerate(rows, 1):
        for source, at in row:
            counts[source][at] += 1
        assert all(np.ptp(own) <= 1 for own in counts)
        drawn = np.array([own.sum() for own in counts])
        if not packs:
            assert np.abs(drawn - number * shares).max() < len(sizes)
    # Short documents go ahead into gaps, but only so far.
    assert drawn / drawn.sum() == pytest.approx(shares, abs=0.02)


@MODES
@pytest.mark.parametrize("packs", [True, False])
def test_repeats_of_a_sample_share_no_row_or_step(mode, packs):
    """The long documents leave gaps, in each of which the small source would fit as a whole."""
    rows = mixed_rows(mode, [np.full(500, 36), np.full(12, 2)], [0.5, 0.5], 600, packs)
    steps = [Counter(sample for row in rows[at : at + 8] for sample in row) for at in range(0, 600, 8)]
    assert sum(steps, Counter())[1, 0] > 20 and max(max(step.values()) for step in steps) == 1


@MODES
def test_the_seed_decides_the_mix_and_each_pass_has_another_order(mode):
    first, again, other = (mixed_rows(mode, [np.full(50, 9)] * 2, [0.5, 0.5], 200, False, seed) for seed in (1, 1, 2))
    assert first == again != other
    order = [at for ((source, at),) in first if source == 0]
    assert sorted(order[:50]) == list(range(50)) != order[:50] != order[50:]


def test_an_epoch_ends_when_each_source_is_through_and_the_next_goes_on_from_there():
    mix = stored_mix([np.full(100, 5), np.full(40, 5)], [0.625, 0.375], packs=False)
    packing = mix.first_packing()
    assert np.bincount(packing.members)[:100].tolist() == [1] * 100 and len(packing) == 160
    epochs = _Epochs(mix, len(packing))
    first, second = list(epochs.rows(0)), list(epochs.rows(1))
    assert first == [packing[row] for row in range(160)] == list(epochs.rows(0))
    assert np.bincount(np.ravel(first + second)).tolist() == [2] * 100 + [3] * 40
    assert list(_Epochs(mix, len(packing)).rows(1)) == second


def test_rows_are_nearly_as_full_as_in_any_order():
    random = np.random.default_rng(0)
    mix = stored_mix([random.integers(1, 40, 2000), random.integers(1, 20, 300)], [0.6, 0.4])
    packing = mix.first_packing()
    assert len(packing) <= 1.01 * len(pack(mix.lengths[packing.members], ROW))
