"""Image and video files as users have them, where they come from, and what a bad one gives."""

import base64
import io
import pickle
import re
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from seqshard.data.vision.decoders import read_frames, read_image, scan_video
from seqshard.data.vision.media_files import Sources
from seqshard.errors import DataError
from tests.support.media import Loader, image, line, video, write_image, write_video
from tests.support.vision import clip, picture, tiny_processor

PROCESSOR = tiny_processor("qwen3_vl")
PIXELS = picture(2, 3)
GREY = PIXELS[..., 0]


def png(pixels=PIXELS):
    write_image(buffer := io.BytesIO(), pixels, format="PNG")
    return buffer.getvalue()


def find(path):
    return Sources(path.parent, path.parent).find(path.name, "it")


def rgb(grey):
    return np.stack([grey] * 3, -1)


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    hidden = GREY > 127
    palette = Image.fromarray(hidden.astype(np.uint8))
    palette.putpalette([9, 8, 7, 0, 0, 0])
    with_alpha = Image.fromarray(np.dstack([PIXELS, np.uint8(255) * ~hidden]))
    cases = {
        "sideways.png": (Image.fromarray(np.rot90(PIXELS)), {"exif": sideways}, PIXELS),
        "grey.png": (Image.fromarray(GREY), {}, rgb(GREY)),
        "16-bit.png": (Image.fromarray(GREY.astype(np.uint16) * 257), {}, rgb(GREY)),
        "alpha.png": (with_alpha, {}, np.where(rgb(hidden), 255, PIXELS)),
        "palette.png": (palette, {"transparency": 1}, np.where(rgb(hidden), 255, [9, 8, 7])),
        "cmyk.tiff": (Image.fromarray(PIXELS).convert("CMYK"), {}, PIXELS),
    }
    for name, (stored, options, shown) in cases.items():
        stored.save(tmp_path / name, **options)
        assert np.array_equal(read_image(find(tmp_path / name), 10**6), shown), name


def ramp(count):
    """Frame `i` has the brightness `4 * i`, and a white top row of blocks."""
    frames = np.zeros((count, 32, 48, 3), np.uint8) + 4 * np.arange(count, dtype=np.uint8)[:, None, None, None]
    frames[:, :8] = 255
    return frames


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx-vp9"), ("a.avi", "ffv1"), ("a.ts", "libx264")]
)
def test_a_videos_frames_are_counted_and_picked(tmp_path, name, codec):
    write_video(tmp_path / name, ramp(30), fps=25, codec=codec)
    footage = scan_video(file := find(tmp_path / name), 10**6)
    assert (footage.frame_count, footage.fps, footage.height, footage.width) == (30, 25, 32, 48)
    assert [round(frame[16:].mean() / 4) for frame in read_frames(file, [0, 11, 29, 29])] == [0, 11, 29, 29]


@pytest.mark.recent  # PyAV 15 cannot write a rotation
def test_a_sideways_video_is_turned_and_a_variable_rate_is_measured(tmp_path):
    frames = np.rot90(ramp(5), 1, (1, 2)).copy()
    write_video(tmp_path / "a.mkv", frames, fps=30, rotation=-90, times=[0, 1, 2, 30, 60])
    footage = scan_video(file := find(tmp_path / "a.mkv"), 10**6)
    assert (footage.height, footage.width, footage.fps) == (32, 48, 2)
    (frame,) = read_frames(file, [0])
    assert frame[:6].min() > 200 > frame[10:].max()


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damaged")
    (folder / "good.png").write_bytes(png())
    (folder / "cut.png").write_bytes(png()[:-100])
    (folder / "page.png").write_text("<html>")
    (folder / "empty.mp4").touch()
    (folder / "header.ppm").write_bytes(b"P6 10000 10000 255 ")
    (folder / "bomb.ppm").write_bytes(b"P6 99999 99999 255 ")
    (folder / "list.mp4").write_text("ffconcat version 1.0\nfile good.mp4\n")
    write_image(folder / "float.tiff", GREY.astype(np.float32))
    write_image(folder / "thin.png", picture(1, 30)[:1])
    write_video(folder / "good.mp4", clip(4, 2, 2))
    write_video(folder / "still.mp4", clip(1, 2, 2))
    write_video(folder / "large.mp4", clip(2, 9, 9))
    for name, options in {"cut.mp4": {"movflags": "faststart"}, "cut.mkv": {}}.items():
        write_video(folder / name, clip(60, 2, 2), **options)
        full = (folder / name).read_bytes()
        (folder / name).write_bytes(full[: len(full) // 2])
    return folder


BAD_PARTS = [
    (image("absent.png"), 'absent.png" cannot be read (No such file'),
    (image("."), "it is not a file"),
    (image("a\n" * 999), "cannot be read"),
    (image("a\0"), "cannot be read"),
    (image("cut.png"), 'cut.png" cannot be decoded'),
    (image("page.png"), 'page.png" is corrupt'),
    (image("header.ppm"), "has 10000 × 10000 pixels, and vision.max_source_pixels is 5,000"),
    (image("bomb.ppm"), "more pixels than Pillow will decode"),
    (image("float.tiff"), "not 8-bit or 16-bit"),
    (image("thin.png"), 'thin.png" (absolute aspect ratio'),
    (image("data:image/png;base64,A"), "not valid base64"),
    (image("s3://bucket/a.png"), "neither a path nor an http(s) URL"),
    (video("empty.mp4"), 'empty.mp4" is corrupt'),
    (video("list.mp4"), 'list.mp4" is corrupt, or is not a video file'),
    (video("cut.mp4"), 'cut.mp4" is corrupt'),
    (video("cut.mkv"), "of its 6.0 seconds"),
    (video("large.mp4"), 'large.mp4" has 72 × 72 pixels'),
    (video("still.mp4"), "only one frame"),
    (video(["good.png"]), "only one frame"),
    (video(["good.png", "cut.png"]), 'cut.png" cannot be decoded'),
    (video(["good.png", "thin.png"]), 'thin.png" differs in size'),
]


@pytest.mark.parametrize(("part", "message"), BAD_PARTS, ids=[message for _, message in BAD_PARTS])
def test_a_bad_file_is_named_with_its_line_or_skipped(damaged, part, message):
    loader = Loader(damaged, PROCESSOR, max_source_pixels=5000)
    lines = line("a", "b"), line([part], "b")
    with pytest.raises(DataError, match=rf"^\S*train\.jsonl, line 2: .*{re.escape(message)}.*skip_invalid: true\.$"):
        loader.corpus(*lines)
    assert loader.corpus(*lines, skip_invalid=True).tally.skipped == 1


def test_a_file_that_changes_or_goes_after_loading_is_named_with_its_line(tmp_path):
    (path := tmp_path / "a.png").write_bytes(png())
    loader = Loader(tmp_path, PROCESSOR)
    rows = [loader.corpus(line("a", "b"), line([image("a.png")], "b")).documents]
    path.write_bytes(png())
    assert "pixel_values" in pickle.loads(pickle.dumps(loader.collate))(rows)
    path.write_bytes(png(255 - PIXELS))
    with pytest.raises(DataError, match=r'train\.jsonl, line 2: .*a\.png" has changed'):
        loader.collate(rows)["pixel_values"].sum()
    path.unlink()
    with pytest.raises(DataError, match=r'train\.jsonl, line 2: .*a\.png" cannot be read'):
        loader.collate(rows)["pixel_values"].sum()


def test_every_way_to_name_an_image_gives_its_pixels_and_the_corpus_holds_none(tmp_path):
    (tmp_path / "my pictures").mkdir()
    (path := tmp_path / "my pictures/é.png").write_bytes(data := png(picture(12, 12)))
    encodings = base64.b64encode(data), base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")
    inline = [f"data:image/png;base64,{encoded.decode()}" for encoded in encodings]
    names = ["my pictures/é.png", "my pictures\\é.png", str(path), path.as_uri(), *inline]
    loader = Loader(tmp_path, PROCESSOR)
    documents = loader.corpus(*(line([image(name)], "b") for name in names)).documents
    expected = PROCESSOR(images=[Image.open(path)], return_tensors="pt")["pixel_values"]
    assert torch.equal(loader.collate([documents])["pixel_values"], expected.repeat(len(names), 1))
    assert len(pickle.dumps(documents)) < len(data)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        body, name = png(), self.path.partition("?")[0]
        self.send_response({"/absent": 404, "/moved": 302, "/ftp": 302}.get(name, 200))
        self.send_header("Location", f"ftp://127.0.0.1:{self.server.server_port}/a" if name == "/ftp" else "/a.png")
        if name not in ("/unsized", "/slow"):
            self.send_header("Content-Length", str(len(body) + (name == "/short")))
        self.end_headers()
        with suppress(OSError):
            for piece in (body[:9], body[9:99], body[99:]):
                time.sleep({"/slow": 0.04, "/silent": 2}.get(name, 0))
                self.wfile.write(piece)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_url_is_fetched_only_if_allowed_and_once_for_all_ranks_and_epochs(tmp_path, server):
    text = line([image(f"{server.url}/moved")], "b")
    with pytest.raises(DataError, match=r"line 1: .*vision\.allow_urls"):
        Loader(tmp_path, PROCESSOR).corpus(text)
    assert server.requests == []
    expected = PROCESSOR(images=[PIXELS], return_tensors="pt")["pixel_values"]
    for _ in range(2):
        batch = Loader(tmp_path, PROCESSOR, sources={"allow_urls": True}).batch(text)
        assert torch.equal(batch["pixel_values"], expected)
    assert server.requests == ["/moved", "/a.png"]


@pytest.mark.parametrize(
    ("name", "limits", "message"),
    [
        ("absent", {}, "Not Found"),
        ("short", {}, "closed early"),
        ("ftp", {}, "unknown url type"),
        ("unsized", {"max_bytes": 500}, "more than 500 bytes"),
        ("silent", {"silent_seconds": 0.01}, "timed out"),
        ("slow", {"total_seconds": 0.05}, "more than 0.05 seconds"),
    ],
)
def test_a_failed_download_is_a_bad_line_and_is_not_kept(tmp_path, server, name, limits, message):
    loader = Loader(tmp_path, PROCESSOR, sources={"allow_urls": True, **limits})
    with pytest.raises(DataError, match=rf'line 1: the image "http\S+/{name}" cannot be fetched \(.*{message}'):
        loader.corpus(line([image(f"{server.url}/{name}?signature=secret")], "b"))
    assert [path for path in (tmp_path / "store").iterdir() if path.suffix != ".lock"] == []


def test_a_playlist_is_not_followed(tmp_path, server):
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{server.url}/a.ts\n#EXT-X-ENDLIST\n"
    (tmp_path / "a.m3u8").write_text(playlist)
    with pytest.raises(DataError, match="not a video file"):
        Loader(tmp_path, PROCESSOR).corpus(line([video("a.m3u8")], "b"))
    assert server.requests == []
