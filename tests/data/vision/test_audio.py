"""Sounds, and the tracks of videos, give what the Omni models' processors give."""

import base64
import json
import wave

import av
import numpy as np
import pytest
import torch
from datasets import Dataset

from seqshard.data.in_memory import Examples
from seqshard.data.prepare import Tally
from seqshard.data.vision.decoders import read_sound
from seqshard.data.vision.media import Budget, MediaReader
from seqshard.data.vision.media_files import Sources
from seqshard.errors import DataError, SampleError
from tests.data.vision.stock import assert_same_as_stock, stock_inputs
from tests.support.chats import turns
from tests.support.media import Loader, image, line, video, write_image, write_video
from tests.support.multimodal import multimodal_model, multimodal_processor, processor_of, tone
from tests.support.vision import clip, picture, tiny_processor

OMNI = ["qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"]
RATE = 16_000
# Of whole 16-bit values, which a file holds exactly. None ends at a frame's end, and two are nearly as long.
SOUNDS = {
    name: np.round(tone(count / RATE, 200 + count % 900) * 2**15) / np.float32(2**15)
    for name, count in {"a.wav": 8_070, "b.wav": 20_001, "c.wav": 19_900, "track": 59_000}.items()
}


def write_wave(path, samples, rate=RATE):
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.ndim, 2, rate, 0, "NONE", ""))
        file.writeframes((samples.T * 2**15).astype("<i2").tobytes())


def write_encoded(path, codec, samples, rate=RATE, frames=(), start=0):
    with av.open(str(path), "w") as container:
        sound = container.add_stream(codec, rate=rate, layout="mono")
        if len(frames):
            stream = container.add_stream("libx264", rate=10)
            stream.height, stream.width = frames.shape[1:3]
            for pixels in (*frames, None):
                container.mux(stream.encode(None if pixels is None else av.VideoFrame.from_ndarray(pixels)))
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.rate, frame.pts = rate, start
        container.mux([*sound.encode(frame), *sound.encode()])


def audio(source):
    return {"type": "audio", "audio": source}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sounds")
    for name in ("a.wav", "b.wav", "c.wav"):
        write_wave(folder / name, SOUNDS[name])
    write_image(folder / "a.png", picture(2, 3))
    write_video(folder / "mute.mp4", clip(37, 2, 3))
    write_encoded(folder / "talk.mov", "pcm_s16le", SOUNDS["track"], frames=clip(37, 2, 3))
    return folder


def heard(content):
    return [audio(SOUNDS[one["audio"]]) if isinstance(one, dict) and "audio" in one else one for one in content]


@pytest.mark.parametrize("model_type", OMNI)
@pytest.mark.parametrize("names", ["a", "ba", "cba"])
def test_sounds_have_the_processors_tokens_and_features_without_its_padding(folder, model_type, names):
    processor, content = processor_of(model_type), ["Hear", image("a.png"), *(audio(f"{one}.wav") for one in names)]
    batch = Loader(folder, processor).batch(line(content, "A."))
    assert_same_as_stock(batch, stock_inputs(processor, folder, (heard(content), "A.")))
    assert batch["input_features"].shape[-1] <= 135


@pytest.mark.parametrize("model_type", OMNI)
def test_a_sound_longer_than_the_extractors_chunk_is_not_cut(folder, model_type):
    processor, content = multimodal_processor(model_type), [audio("b.wav")]
    stock = stock_inputs(processor, folder, (heard(content), "A."))
    vars(processor.feature_extractor).update(chunk_length=1, n_samples=RATE, nb_max_frames=100)
    assert_same_as_stock(Loader(folder, processor).batch(line(content, "A.")), stock)


@pytest.mark.parametrize("model_type", OMNI)
def test_a_videos_track_is_interleaved_as_the_processor_does_and_the_stock_model_takes_it(folder, model_type):
    processor, content = multimodal_processor(model_type), [audio("a.wav"), video("talk.mov"), audio("b.wav")]
    loader = Loader(folder, processor, video_sound=True, video_fps=2, frame_pixels=400)
    batch, tracks = loader.batch(line(content, "A.")), [SOUNDS[name] for name in ("a.wav", "track", "b.wav")]
    asked = {"load_audio_from_video": True, "audio_from_video_indices": [None, 0, None]}
    options = asked if hasattr(processor, "load_audio_from_video") else {"use_audio_in_video": True}
    size = {"shortest_edge": 64, "longest_edge": 400}
    stock = stock_inputs(processor, folder, (heard(content), "A."), audio=tracks, fps=2.0, size=size, **options)
    assert_same_as_stock(batch, stock)
    assert batch.pop("use_audio_in_video") is True and batch["video_second_per_grid"].tolist() == [1]
    inputs = {name: one.clone() for name, one in batch.items() if name not in ("position_ids", "labels")}
    options = {"attention_mask": torch.ones_like(batch["input_ids"]), "use_audio_in_video": True}
    with torch.no_grad():
        ours, expected = (multimodal_model(model_type)(**one, **options).logits for one in (inputs, stock))
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


def test_fewer_frames_keep_step_with_the_sound(folder):
    batch = Loader(folder, processor_of(OMNI[0]), video_sound=True, max_frames=4).batch(line([video("talk.mov")], "A"))
    assert batch["video_second_per_grid"].tolist() == pytest.approx([3.7 / 2])


def test_a_sound_may_be_given_in_every_form(folder):
    loader, data = Loader(folder, processor_of(OMNI[0])), base64.b64encode((folder / "a.wav").read_bytes()).decode()
    cell = {"array": SOUNDS["a.wav"].tolist(), "sampling_rate": RATE, "path": "gone.wav"}
    parts = [
        audio("a.wav"),
        audio(cell),
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{data}"}},
        {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}},
    ]
    lines = [line([part, "What?"], "A.") for part in parts]
    columns = [{"audios": ["a.wav"]}, {"audio": "a.wav"}, {"audio": cell}, {"audio": {"bytes": None, "path": "a.wav"}}]
    lines += [
        line(content, "A.", **one) for one in columns for content in ("<audio>What?", [{"type": "audio"}, "What?"])
    ]
    lines.append(json.dumps({"instruction": "What?", "output": "A.", "audio": "a.wav"}))
    corpus, stock = (
        loader.corpus(*lines),
        stock_inputs(processor_of(OMNI[0]), folder, (heard([parts[0], "What?"]), "A.")),
    )
    for document in corpus.documents:
        assert_same_as_stock(loader.collate([[document]]), stock)
    assert f"{len(lines)} audio clips" in corpus.tally.summary() and Tally.restored({"images": 1}).audios == 0


def test_pairs_and_prompts_in_memory_take_arrays_bytes_and_paths(folder):
    processor, path = processor_of(OMNI[1]), folder / "a.wav"
    cell = {"array": SOUNDS["a.wav"], "sampling_rate": RATE}
    records = [{"prompt": turns("What?"), "audio": one} for one in (cell, path, {"bytes": path.read_bytes()})]
    records += [{"prompt": turns([audio(cell), "What?"])}, Dataset.from_list([records[0]])[0]]
    stock = stock_inputs(processor, folder, ([audio(cell["array"]), "What?"], "A."))
    pairs, prompts = Examples(processor, "pairs"), Examples(processor, "prompts")
    for record in records:
        assert_same_as_stock(pairs.collate([pairs.row(record | {"chosen": "A.", "rejected": "B."})[:1]]), stock)
        (prompt,) = prompts.row(record)
        assert prompt.media and prompt.ids.tolist() == stock["input_ids"][0, : len(prompt)].tolist()


@pytest.mark.recent
def test_a_script_follows_the_processors_choice_of_a_videos_sound(folder):
    processor, record = multimodal_processor(OMNI[1]), {"prompt": turns("What?"), "videos": [folder / "talk.mov"]}
    for processor.load_audio_from_video in (False, True):
        batch = (examples := Examples(processor, "prompts")).collate([examples.row(record)])
        assert ("input_features" in batch) == ("use_audio_in_video" in batch) == processor.load_audio_from_video


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.flac", "flac"), ("a.mp3", "libmp3lame"), ("a.ogg", "libopus"), ("a.m4a", "aac"), ("a.wav", "")],
)
def test_a_file_of_any_rate_and_format_keeps_its_length_pitch_and_loudness(tmp_path, name, codec):
    samples = (0.5 * np.sin(2 * np.pi * 1000 * np.arange(48_000) / 48_000)).astype(np.float32)
    if codec:
        write_encoded(tmp_path / name, codec, samples, 48_000)
    else:
        write_wave(tmp_path / name, np.stack([1.5 * samples, 0.5 * samples]), 48_000)
    sound = read_sound(Sources(tmp_path, None).find(name, "the audio"), RATE)
    assert len(sound) == pytest.approx(RATE, rel=0.01) and sound.std() == pytest.approx(samples.std(), rel=0.06)
    assert np.abs(np.fft.rfft(sound, RATE)).argmax() == 1000


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (audio("junk.wav"), "is corrupt, or is not a sound file"),
        (audio("list.m3u8"), "is corrupt, or is not a sound file"),
        (audio("cut.flac"), "is corrupt|ends after"),
        (audio("empty.wav"), "has 0 ms of sound|is corrupt"),
        (audio("short.wav"), "has 10 ms of sound, and the model's processor needs 25 ms"),
        (audio([0.5] * 900), "sampling_rate"),
        (audio({"array": [0.5, "a"], "sampling_rate": RATE}), "not numbers"),
        (audio({"array": [float("nan")] * 900, "sampling_rate": RATE}), "NaN"),
        (video("mute.mp4"), "has no sound track"),
        (video(["a.png", "a.png"]), "has no sound track"),
    ],
)
def test_a_bad_sound_is_a_bad_sample(folder, part, message):
    (folder / "junk.wav").write_bytes(b"RIFF and no more")
    (folder / "list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.wav\n#EXT-X-ENDLIST\n")
    write_wave(folder / "empty.wav", np.zeros(0))
    write_wave(folder / "short.wav", np.zeros(160))
    write_encoded(cut := folder / "cut.flac", "flac", SOUNDS["track"])
    cut.write_bytes(cut.read_bytes()[:40_000])
    loader, lines = Loader(folder, processor_of(OMNI[0]), video_sound=True), [line("a", "b"), line([part], "b")]
    with pytest.raises(DataError, match=rf"line 2: .*({message})"):
        loader.corpus(*lines)
    assert loader.corpus(*lines, skip_invalid=True).tally.skipped == 1


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_s16le"), ("a.mp3", "libmp3lame"), ("a.webm", "libopus")])
def test_a_file_that_was_cut_short_is_refused_and_the_whole_one_is_not(tmp_path, name, codec):
    write_encoded(path := tmp_path / name, codec, tone(6).astype(np.float32))
    assert len(read_sound(Sources(tmp_path, None).find(name, "it"), RATE)) == pytest.approx(6 * RATE, rel=0.01)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(SampleError, match=r"ends after \d\.\d of its 6\.\d seconds|is corrupt"):
        read_sound(Sources(tmp_path, None).find(name, "it"), RATE)


def test_a_wave_from_a_pipe_and_mp3s_that_are_joined_or_padded_are_read_in_full(tmp_path):
    write_wave(wav := tmp_path / "a.wav", tone(2) / 2)
    wav.write_bytes((data := wav.read_bytes())[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])
    write_encoded(mp3 := tmp_path / "a.mp3", "libmp3lame", tone(1).astype(np.float32))
    mp3.write_bytes(2 * mp3.read_bytes() + bytes(2000))
    for name in ("a.wav", "a.mp3"):
        assert len(read_sound(Sources(tmp_path, None).find(name, "it"), RATE)) == pytest.approx(2 * RATE, rel=0.1)


def test_a_track_that_starts_late_keeps_step_with_its_frames(tmp_path):
    write_encoded(tmp_path / "a.mkv", "pcm_s16le", SOUNDS["a.wav"], frames=clip(37, 2, 3), start=2 * RATE)
    sound = read_sound(Sources(tmp_path, None).find("a.mkv", "it"), RATE)
    assert not sound[: 2 * RATE].any() and np.array_equal(sound[2 * RATE :], SOUNDS["a.wav"])


def test_a_sound_that_is_decoded_within_autocast_has_the_same_features(folder):
    first, second = (Loader(folder, processor_of(OMNI[0])).batch(line([audio("a.wav")], "A.")) for _ in range(2))
    with torch.autocast("cpu"):
        within = first["input_features"].clone()
    assert torch.equal(within, second["input_features"])


def test_a_listed_sound_that_no_message_shows_is_refused_and_a_note_is_not(folder):
    loader = Loader(folder, processor_of(OMNI[0]))
    with pytest.raises(DataError, match=r"no message shows 1 of the sounds.*unused_audios"):
        loader.corpus(line("a", "b", audios=["a.wav"]))
    corpus = loader.corpus(line("a", "b", audio="stereo"), json.dumps({"text": "a", "audio": "a.wav"}))
    assert corpus.tally.documents == 2 and not corpus.tally.audios


def test_a_videos_sound_is_a_setting_only_where_it_is_on():
    off, on = (MediaReader(processor_of(OMNI[0]), Budget(video_sound=one), 9).settings() for one in (False, True))
    assert off[2] == (None,) * 4 and on != off
    with pytest.raises(DataError, match=r"vision\.video_sound is set, but seqshard trains only"):
        MediaReader(tiny_processor("qwen2_vl"), Budget(video_sound=True), 9)
