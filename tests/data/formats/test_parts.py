"""Every usual way to write an image or video part means the same, and no key is passed over."""

import json
import random
import re

import pytest

from seqshard.data.formats.parts import MediaPart
from seqshard.errors import SampleError
from tests.support.chats import parse, turns
from tests.support.media import image, line, video

NULLS = dict.fromkeys(["text", "image", "video", "path", "url", "image_url", "fps", "max_pixels", "index"])


def spell(rng, part, lists):
    """One of the ways to write `part`."""
    kind, source = part.kind, part.source if isinstance(part.source, str) else list(part.source)
    forms = [
        *({"type": kind, key: source} for key in (kind, "path", "url")),
        {"type": f"{kind}_url", f"{kind}_url": source},
        {"type": kind},
    ]
    if isinstance(source, str):
        forms.append({"type": f"{kind}_url", f"{kind}_url": {"url": source, "detail": rng.choice([None, "auto"])}})
    form = rng.choice(forms)
    if len(form) == 1:
        exported = isinstance(source, str) and rng.random() < 0.5
        lists.setdefault(f"{kind}s", []).append({"bytes": None, "path": source} if exported else source)
    return rng.choice([{}, NULLS]) | form | ({"fps": part.fps} if part.fps else {})


def random_sample(rng):
    media, lists, contents = [], {}, []
    for _ in range(rng.randint(1, 3)):
        content = ["?"]
        for _ in range(rng.randint(0, 3)):
            name = f"file {len(media)}"
            choices = [("image", name), ("video", name), ("video", (name, "b")), ("video", (name, "b"), 0.5)]
            media.append(MediaPart(*rng.choice(choices)))
            content.append(spell(rng, media[-1], lists))
        contents += [content, "answer"]
    return {"messages": turns(*contents), "images": None, "videos": [], **lists}, tuple(media)


def test_every_spelling_gives_the_same_parts_and_the_template_sees_no_source():
    rng = random.Random(0)
    for _ in range(300):
        sample, media = random_sample(rng)
        conversation = parse(json.dumps(sample), vision=True)
        assert conversation.media == media
        shown = [part for one in conversation.messages if isinstance(one["content"], list) for part in one["content"]]
        assert [part for part in shown if part["type"] != "text"] == [{"type": part.kind} for part in media]


def test_a_damaged_part_is_refused_in_one_line_or_loses_no_image():
    rng, errors = random.Random(0), 0
    values = [0, True, -1.5, float("nan"), "", "a\nb", [], [[]], [None], {}, {"url": 1}, {"a\n": 1}, None]
    for _ in range(500):
        sample, media = random_sample(rng)
        rng.choice([sample, *sample["messages"][0]["content"]])[rng.choice([*NULLS, "type", "images"])] = rng.choice(
            values
        )
        try:
            assert len(parse(json.dumps(sample), vision=True).media) == len(media)
        except SampleError as error:
            assert len(str(error).splitlines()) == 1
            errors += 1
    assert 100 < errors < 450


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (line([image("a", max_pixels=9)], "b"), 'has "max_pixels", which seqshard would not apply'),
        (line([video("a", video_start=0)], "b"), '"video_start"'),
        (line([image("a", fps=1)], "b"), '"fps"'),
        (line([video("a", fps="2")], "b"), "not a positive number"),
        (line([{"type": "image_url", "image_url": {"url": "a", "detail": "low"}}], "b"), '"detail"'),
        (line([image("a", path="b")], "b"), 'both "image" and "path"'),
        (line([{"type": "text", "text": "a", "image": "b"}], "b"), '"image" in a text part'),
        (line([{"type": "file"}], "b"), '"type" is not'),
        (line([video([])], "b"), "needs a path"),
        (line([{"type": "image"}], "b"), '"images" has none left'),
        (line([{"type": "image", "index": 1}, {"type": "image", "index": 0}], "b", images=["a", "b"]), '"index"'),
        (line([image("a")], "b", images=["a"]), "no message shows 1 of the images"),
        (line("a", "b", image="a"), "no message shows 1 of the images"),
        (line("<image><image>", "b", image="a"), '"images" has none left'),
        (line("a", "b").replace('"user"', '"user", "images": ["a"]'), 'message 1 has "images"'),
        (line("a", [image("a"), "b"]), "message 2 is the assistant's"),
    ],
    ids=lambda value: "" if value.startswith("{") else value,
)
def test_what_would_not_be_honoured_is_refused(text, message):
    with pytest.raises(SampleError, match=re.escape(message)):
        parse(text, vision=True)


def test_a_text_model_refuses_listed_images_but_not_a_column_that_is_called_image():
    with pytest.raises(SampleError, match="text only"):
        parse(line("a", "b", images=["a.png"]))
    with pytest.raises(SampleError, match="text only"):
        parse(line("<image>", "b", image="coco/a.JPG"))
    assert parse(line("a", "b", image="ubuntu:24.04", images=[])).media == ()
