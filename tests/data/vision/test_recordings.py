"""A batch holds its media undecoded, and a rank decodes only the parts that it reads."""

import gc
import os
import pickle
import random
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from seqshard.data.vision import recordings
from seqshard.data.vision.decoders import read_frames, read_sound
from seqshard.data.vision.media_files import Sources
from seqshard.errors import DataError
from seqshard.pixels import source_of
from seqshard.unread import PIXEL_ARGUMENTS, Unread, decode
from tests.data.vision.test_audio import SOUNDS, audio, write_encoded, write_wave
from tests.data.vision.test_processors import video_cases
from tests.support.media import Loader, image, line, video, write_image
from tests.support.multimodal import processor_of
from tests.support.vision import VISION_TYPES, clip, picture, tiny_processor

OMNI = "qwen2_5_omni_thinker"


@pytest.fixture
def folder(tmp_path):
    write_image(tmp_path / "a.png", picture(3, 2))
    write_image(tmp_path / "b.png", picture(3, 2, seed=1))
    write_wave(tmp_path / "a.wav", SOUNDS["a.wav"])
    write_encoded(tmp_path / "a.mov", "pcm_s16le", SOUNDS["track"], frames=clip(40, 2, 3))
    return tmp_path


@pytest.fixture
def decoded(monkeypatch):
    """How many images, frames and sounds have been decoded for batches."""
    counts = Counter()

    def count(name, size):
        read = getattr(recordings, name)
        monkeypatch.setattr(recordings, name, lambda *given: counts.update({name: size(*given)}) or read(*given))

    count("read_image", lambda *_: 1)
    count("read_sound", lambda *_: 1)
    count("read_frames", lambda _, indices: len(indices))
    return counts


def sources(batch):
    return {name: source_of(values) for name, values in batch.items() if name in PIXEL_ARGUMENTS}


@pytest.mark.parametrize(
    "model_type", [*VISION_TYPES, *video_cases("internvl", "smolvlm", "gemma4", "llava_onevision")]
)
def test_any_share_of_a_video_is_that_of_the_whole_and_decodes_only_its_frames(folder, decoded, model_type):
    processor = (tiny_processor if model_type in VISION_TYPES else processor_of)(model_type)
    loader, rng = Loader(folder, processor, video_fps=2), random.Random(0)
    rows = [loader.corpus(line([video("a.mov")], "A.")).documents]
    wholes, frames = sources(loader.collate(rows)), len(rows[0][0].media[0].medium.indices)
    assert not decoded and all(isinstance(one, Unread) for one in wholes.values())
    for name, whole in wholes.items():
        expected, first, second = whole.read(), *whole.parts[:2]
        axis = int(first.corner[0] == second.corner[0])
        assert frames // len(whole.parts) in (1, 2)
        for _ in range(3):
            start, end = sorted(rng.sample(range(len(whole.parts) + 1), 2))
            span = axis, start * first.shape[axis], (end - start) * first.shape[axis]
            decoded.clear()
            assert torch.equal(sources(loader.collate(rows))[name].narrow(*span).read(), expected.narrow(*span))
            assert decoded == {"read_frames": (end - start) * frames // len(whole.parts)}


def test_each_medium_is_decoded_once_and_only_when_it_is_read(folder, decoded):
    loader = Loader(folder, processor_of(OMNI), video_sound=True, frame_pixels=400)
    content = [image("a.png"), image("b.png"), audio("a.wav"), video("a.mov")]
    unread = sources(loader.batch(line(content, "A."), line(content[::-1], "B.")))
    assert not decoded
    assert torch.equal(*(unread["input_features"].narrow(0, at, 1).read() for at in (1, 2)))
    assert decoded == {"read_sound": 1}
    decode(unread.values())
    assert decoded == {"read_image": 2, "read_sound": 2, "read_frames": 8}


def test_keys_tell_values_apart_wherever_the_files_are(folder):
    def key(name, **budget):
        return sources(Loader(folder, processor_of(OMNI), **budget).batch(line([image(name)], "A.")))[
            "pixel_values"
        ].key

    shutil.copy(folder / "a.png", folder / "copy.png")
    assert key("a.png") == key("copy.png") != key("b.png")
    assert key("a.png") != key("a.png", image_pixels=128)


def decoded_ahead(batch):
    decode(sources(batch).values())
    return batch


@pytest.mark.parametrize("send", ["pickle", pytest.param("worker", marks=pytest.mark.slow)])
def test_a_batch_is_sent_without_its_tokenizer_and_with_what_was_decoded(folder, decoded, send):
    loader = Loader(folder, processor_of(OMNI), video_sound=True, frame_pixels=400)
    rows = [loader.corpus(line([image("a.png"), video("a.mov")], "A.")).documents]
    unread = pickle.dumps(loader.collate(rows))
    assert b"Tokenizer" not in unread and len(unread) < 60_000
    expected = {name: one.read() for name, one in sources(pickle.loads(unread)).items()}
    if send == "pickle":
        batch = pickle.loads(pickle.dumps(decoded_ahead(loader.collate(rows))))
    else:
        (batch,) = DataLoader(
            rows, collate_fn=lambda some: decoded_ahead(loader.collate(some)), num_workers=1, timeout=60
        )
    decoded.clear()
    assert all(torch.equal(batch[name], values) for name, values in expected.items()) and not decoded


def test_decoding_leaves_no_thread_for_a_forked_worker_to_wait_on(folder):
    def threads_left():
        sources, before = Sources(folder, None), set(os.listdir("/proc/self/task"))
        read_sound(file := sources.find("a.mov", "the video"), 8000)
        list(read_frames(file, [0, 1]))
        return set(os.listdir("/proc/self/task")) - before

    gc.disable()
    try:
        with ThreadPoolExecutor(1) as pool:  # on which PyAV has kept nothing yet
            assert not pool.submit(threads_left).result()
    finally:
        gc.enable()


def test_a_file_that_changes_before_it_is_read_is_named_with_its_line(folder):
    batch = Loader(folder, processor_of("gemma3")).batch(line("a", "b"), line([image("a.png")], "A."))
    shutil.copy(folder / "b.png", folder / "a.png")
    with pytest.raises(DataError, match=r"line 2: .*a\.png\" has changed"):
        batch["pixel_values"].sum()
