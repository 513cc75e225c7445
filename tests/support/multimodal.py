"""Tiny models that take images, video or audio, their real processors, and the batches that those make."""

import copy
from dataclasses import dataclass, field
from functools import cache
from itertools import chain

import numpy as np
import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.batches import Document, collate
from tests.support.chats import byte_tokenizer
from tests.support.models import randomise
from tests.support.multimodal_types import SAMPLING_RATE, SPECS
from tests.support.samples import Image, Video
from tests.support.vision import clip, picture

MEDIA = {model_type: tuple(spec.parts) for model_type, spec in SPECS.items()}
PER_TOKEN = ("token_type_ids", "mm_token_type_ids")
RECENT = ("glm5_next", "hyperclovax_vision_v2", "lfm3_vl", "llava_onevision1_5", "minimax_m3_vl", "mistral_large4")
"""The oldest transformers lacks these, or their kinds of layer."""
RECENT_VIDEO = ("gemma4", "gemma4_unified", "kimi_k25", "smolvlm")
"""On the oldest transformers, the stock model or processor fails on `video_samples`."""
# The first three's processors stack their videos. A frame of Gemma 4's has many tokens.
_FRAMES = {
    **dict.fromkeys(("internvl", "llava_onevision", "llava_next_video"), (2, 2)),
    **dict.fromkeys(("gemma4", "gemma4_unified"), (2, 1)),
}
_FIRST_SPECIAL = 259  # after the byte tokenizer's own


def _token_ids(spec):
    tokens = dict.fromkeys([*spec.ids.values(), *spec.named_tokens.values(), *spec.other_tokens])
    in_order = sorted(tokens, key=lambda token: token == spec.beyond_vocabulary)
    return {token: index for index, token in enumerate(in_order, _FIRST_SPECIAL)}


def multimodal_config(model_type, **text_overrides):
    spec = copy.deepcopy(SPECS[model_type])
    ids = _token_ids(spec)
    text = {**spec.text, "vocab_size": _FIRST_SPECIAL + len(ids) - bool(spec.beyond_vocabulary), **text_overrides}
    if "hidden_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = text["vocab_size"]
    special = {name: ids[token] for name, token in spec.ids.items()}
    return AutoConfig.for_model(model_type, text_config=text, vision_config=spec.vision, **spec.config, **special)


def multimodal_processor(model_type):
    """The model's real processor, over the byte tokenizer."""
    spec = copy.deepcopy(SPECS[model_type])
    branches = "".join(f"{{% elif part.type == '{kind}' %}}{{{{ {text!r} }}}}" for kind, text in spec.parts.items())
    template = (
        "{% for m in messages %}<|start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{% if part.type == 'text' %}}{{{{ part.text }}}}{branches}"
        "{% endif %}{% endfor %}{% endif %}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    plain = byte_tokenizer(template)
    plain.add_tokens(list(_token_ids(spec)), special_tokens=True)
    tokenizer = type(plain)(
        tokenizer_object=plain.backend_tokenizer,
        chat_template=template,
        **plain.special_tokens_map,
        **spec.named_tokens,
    )

    def build(name, arguments, **more):
        return getattr(transformers, name)(**arguments, **more)

    names = ("image_processor", "video_processor", "feature_extractor")
    parts = {name: build(*getattr(spec, name)) for name in names if getattr(spec, name)}
    return build(*spec.processor, tokenizer=tokenizer, chat_template=template, **parts)


def multimodal_model(model_type, **text_overrides):
    """Its weights are large, or a leak between documents would hide under the tolerance."""
    config = multimodal_config(model_type, **text_overrides)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager", dtype=torch.float32)
    model.builder = _Builder(model_type)
    for name, weight in randomise(model).named_parameters():
        if model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            weight.data *= 0.4  # its scores are not scaled, and a sharp softmax magnifies rounding errors
    return model.train()


@dataclass
class _Builder:
    """Builds a model where it is unpickled.

    Many projectors read hidden states, which transformers records only of classes that the process has built.
    """

    model_type: str

    def __reduce__(self):
        return _builder_after_building, (self.model_type,)


@cache
def _builder_after_building(model_type):
    with torch.device("meta"):
        AutoModelForImageTextToText.from_config(multimodal_config(model_type), attn_implementation="eager")
    return _Builder(model_type)


multimodal_model_of, processor_of = cache(multimodal_model), cache(multimodal_processor)


@dataclass
class Audio:
    seconds: float
    hertz: float = 440.0


def tone(seconds, hertz=440.0, seed=0):
    """A sine with a little noise, as [samples] at `SAMPLING_RATE`."""
    times = np.arange(round(seconds * SAMPLING_RATE)) / SAMPLING_RATE
    noise = np.random.default_rng(seed).normal(scale=0.02, size=len(times))
    return (0.5 * np.sin(2 * np.pi * hertz * times) + noise).astype(np.float32)


@dataclass
class Source:
    """What a processor is given for one document."""

    text: str = ""
    images: list = field(default_factory=list)
    videos: list = field(default_factory=list)
    video_metadata: list = field(default_factory=list)
    audio: list = field(default_factory=list)


@dataclass
class Sample(Document):
    source: Source = field(default_factory=Source)


def process(model_type, sources, **options):
    """The real processor's output for these documents together, padded on the right."""
    given = {}
    if any(source.images for source in sources):
        nested = [[PIL.Image.fromarray(image) for image in source.images] for source in sources]
        given["images"] = list(chain(*nested)) if model_type == "got_ocr2" else nested  # its inner lists are pages
    if videos := [video for source in sources for video in source.videos]:
        metadata = [dict(entry) for source in sources for entry in source.video_metadata]
        given |= {"videos": videos, "video_metadata": metadata, "do_sample_frames": False}
        given |= SPECS[model_type].video_call
        if model_type == "smolvlm":
            given["videos"] = [source.videos for source in sources]
    if audio := [sound for source in sources for sound in source.audio]:
        given["audio"] = audio
    options = {"add_special_tokens": False, "padding": True, "padding_side": "right", "return_tensors": "pt", **options}
    processor = processor_of(model_type)
    if model_type == "got_ocr2" and not given:  # its processor refuses text alone
        processor = processor.tokenizer
    output = dict(processor(text=[source.text for source in sources], **given, **options))
    if model_type == "llama4" and "pixel_values" in output:  # in bf16, which a stock model in fp32 cannot take
        output["pixel_values"] = output["pixel_values"].float()
    output.pop("video_metadata", None)
    return output


def multimodal_sample(model_type, *parts, seed=0, **options):
    """One document of texts, `Image`s, `Video`s and `Audio`s. Every token in the vocabulary is a target.

    Sizes are in squares of `TOKEN` pixels. `options` go to the processor.
    """
    source = Source()
    for index, part in enumerate(parts, 100 * seed):
        if isinstance(part, Image):
            source.images.append(picture(part.rows, part.columns, index))
        elif isinstance(part, Video):
            source.videos.append(clip(part.frames, part.rows, part.columns, index))
            timing = {"fps": part.fps, "duration": part.frames / part.fps, "frames_indices": list(range(part.frames))}
            source.video_metadata.append({"total_num_frames": part.frames, **timing})
        elif isinstance(part, Audio):
            source.audio.append(tone(part.seconds, part.hertz, index))
        source.text += part if isinstance(part, str) else SPECS[model_type].parts[type(part).__name__.lower()]
    media = process(model_type, [source], **options)
    ids = media.pop("input_ids")[0]
    if "audio" not in MEDIA[model_type]:  # Omni computes multimodal positions only if it is given a mask
        del media["attention_mask"]
    beyond = _token_ids(SPECS[model_type]).get(SPECS[model_type].beyond_vocabulary, -1)
    return Sample(ids, ids.masked_fill(ids == beyond, -100), media, source)


def multimodal_batch(model_type, samples, form="packed", **options):
    """In any of `batches.FORMS`, with the media as the processor gives them for all the samples together."""
    batch, places = collate([Document(sample.ids, sample.labels) for sample in samples], form)
    if not samples:
        return batch
    media = process(model_type, [sample.source for sample in samples], **options)
    ids, mask = media.pop("input_ids"), media.pop("attention_mask").bool()
    assert torch.equal(ids[mask], torch.cat([sample.ids for sample in samples]))
    for name in media.keys() & PER_TOKEN:
        rows, media[name] = media[name], torch.zeros_like(batch["input_ids"])
        for values, sample, (row, column) in zip(rows, samples, places, strict=True):
            media[name][row, column : column + len(sample)] = values[: len(sample)]
    return batch | media


def image_samples(model_type):
    """Two images of different shapes, text alone, and one more image."""
    return [
        multimodal_sample(model_type, "ab", Image(3, 5), "c", Image(2, 2), "def"),
        multimodal_sample(model_type, "only text", seed=1),
        multimodal_sample(model_type, Image(4, 2), "gh", seed=2),
    ]


def video_samples(model_type):
    """Videos of different shapes and frame rates, and of different lengths if the processor takes those together."""
    first, second = _FRAMES.get(model_type, (6, 2))
    return [
        multimodal_sample(model_type, "i", Video(first, 2, 1, fps=0.4), "jk", seed=3),
        multimodal_sample(model_type, Video(second, 1, 2), "l", seed=4),
    ]


def audio_samples(model_type):
    """Two sounds of different lengths, and one that is longer than the encoder's window, beside an image."""
    return [
        multimodal_sample(model_type, "m", Audio(0.3), "n", Audio(0.55, 2000), "op", seed=5),
        multimodal_sample(model_type, Image(2, 3), Audio(2.3, 900), "q", seed=6),
    ]
