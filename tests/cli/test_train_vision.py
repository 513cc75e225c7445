"""`seqshard train` on small models that see or hear, in real processes."""

import base64
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.cli.test_train import TRAIN, python
from tests.support.cases import exhaustive_except
from tests.support.chats import turns
from tests.support.commands import ROOT
from tests.support.media import image, line, write_image
from tests.support.models import tiny
from tests.support.multimodal import multimodal_config, multimodal_processor, tone
from tests.support.omni import OMNI_CLASSES, save_omni, write_tone
from tests.support.vision import TOKEN, tiny_processor, tiny_vision_config

pytestmark = pytest.mark.slow

COLOURS = {
    "red": (200, 40, 40),
    "green": (40, 180, 60),
    "blue": (50, 60, 200),
    "yellow": (220, 210, 50),
    "purple": (150, 50, 170),
    "white": (225, 225, 225),
}
PITCHES = {"low": (150, 500), "high": (1500, 4000)}
QUESTION = "Colour?"
RECIPE = """
sp: 2
output_dir: out
model: {name: model}
data: {train: data/train.jsonl, max_length: 512}
train: {learning_rate: 3e-3, warmup_steps: 10, epochs: 12, logging_steps: 50}
"""


def swatches(count, seed):
    """Each colour equally often, in its own shade, with noise, and at a size that says nothing of it."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        name = list(COLOURS)[index % len(COLOURS)]
        noise = rng.normal(0, 30, (*rng.integers(TOKEN, 3 * TOKEN, 2), 3))
        yield name, (COLOURS[name] + rng.uniform(-25, 25, 3) + noise).clip(0, 255).astype(np.uint8)


@pytest.fixture
def vision_project(request, tmp_path):
    torch.manual_seed(0)
    if (model_type := getattr(request, "param", "qwen2_5_vl")) == "gemma3":
        config, processor = multimodal_config(model_type, sliding_window=32), multimodal_processor(model_type)
    else:
        config, processor = tiny_vision_config(model_type), tiny_processor(model_type)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    (data := tmp_path / "data").mkdir()
    lines = []
    for index, (name, pixels) in enumerate(swatches(180, seed=0)):
        write_image(path := data / f"{index}.png", pixels)
        source = path.name if index % 10 else f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
        lines.append(line([image(source), QUESTION], name))
    (data / "train.jsonl").write_text("\n".join(lines))
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return tmp_path


@pytest.mark.parametrize("vision_project", exhaustive_except(["qwen2_5_vl", "gemma3"], "qwen2_5_vl"), indirect=True)
def test_a_model_learns_to_name_the_colour_of_pictures_that_it_has_not_seen(vision_project):
    assert "dp=1, sp=2" in python(vision_project, *TRAIN, "--ranks", 2).stdout
    assert not list(vision_project.glob("out/.*"))

    processor = AutoProcessor.from_pretrained(vision_project / "out")
    model = AutoModelForImageTextToText.from_pretrained(vision_project / "out")
    prompt = processor.apply_chat_template(turns([{"type": "image"}, QUESTION]), add_generation_prompt=True)
    names, pictures = zip(*swatches(120, seed=1), strict=True)
    options = {"add_special_tokens": False, "padding": True, "padding_side": "left", "return_tensors": "pt"}
    inputs = processor(text=[prompt] * len(names), images=[[one] for one in pictures], **options)
    written = model.generate(**inputs, max_new_tokens=8, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    accuracy = np.mean(np.array(processor.batch_decode(written, skip_special_tokens=True)) == names)
    print(f"Accuracy on {len(names)} held-out pictures: {accuracy:.3f}")
    assert accuracy >= 0.9  # 1/6 without the picture


def tones(count, seed):
    """Each at a pitch, length and volume of its own."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        name, (least, most) = list(PITCHES.items())[index % 2]
        yield name, tone(rng.uniform(0.2, 0.5), rng.uniform(least, most), rng.integers(2**32)) * rng.uniform(0.3, 1)


def test_an_omni_model_learns_to_tell_a_high_tone_from_a_low_one(tmp_path):
    save_omni(tmp_path / "model", "qwen2_5_omni", is_random=False)
    (data := tmp_path / "data").mkdir()
    lines = []
    for index, (name, samples) in enumerate(tones(120, seed=0)):
        write_tone(data / f"{index}.wav", samples)
        lines.append(line([{"type": "audio", "audio": f"{index}.wav"}, "Pitch?"], name))
    (data / "train.jsonl").write_text("\n".join(lines))
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    assert "dp=1, sp=2" in python(tmp_path, *TRAIN, "--ranks", 2).stdout

    processor = AutoProcessor.from_pretrained(tmp_path / "out")
    model = OMNI_CLASSES["qwen2_5_omni"].from_pretrained(tmp_path / "out")
    prompt = processor.apply_chat_template(turns([{"type": "audio"}, "Pitch?"]), add_generation_prompt=True)
    names, sounds = zip(*tones(40, seed=1), strict=True)
    options = {"add_special_tokens": False, "padding": True, "padding_side": "left", "return_tensors": "pt"}
    inputs = processor(text=[prompt] * len(names), audio=list(sounds), **options)
    written = model.generate(**inputs, generation_mode="text", thinker_max_new_tokens=6, thinker_do_sample=False)
    answers = processor.batch_decode(written[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"Accuracy on {len(names)} held-out tones: {(accuracy := np.mean(np.array(answers) == names)):.3f}")
    assert accuracy >= 0.9  # 1/2 without the sound


def test_a_file_that_goes_during_training_stops_every_rank_with_one_line(vision_project):
    arguments = [*TRAIN, "--ranks", "2", "sp=1", "data.workers=1", "train.epochs=100"]
    environment = {**os.environ, "ACCELERATE_USE_CPU": "1", "PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], cwd=vision_project, env=environment, **pipes) as process:
        try:
            assert any(text.startswith("Training on") for text in process.stdout), process.stderr.read()
            (vision_project / "data/7.png").unlink()
            _, errors = process.communicate(timeout=120)
        finally:
            process.terminate()
    assert process.returncode == 2 and "Traceback" not in errors, errors
    (message,) = (text for text in errors.splitlines() if text.startswith("seqshard:"))
    assert 'data/train.jsonl, line 8: the image "data/7.png" cannot be read' in message


WITHOUT_THE_EXTRA = (
    "import sys; sys.modules.update(PIL=None, torchvision=None, av=None); from seqshard.cli.main import app; app()"
)


def test_only_a_vision_model_needs_the_vision_extra(project):
    """Gemma 3 is one only if the data has media."""
    tiny("gemma3", vocab_size=259).save_pretrained(project / "model")
    python(project, "-c", WITHOUT_THE_EXTRA, "train", "recipe.yaml", "sp=1", "train.max_steps=1")
    tiny_vision_config("qwen3_vl").save_pretrained(project / "model")
    result = python(project, "-c", WITHOUT_THE_EXTRA, "train", "recipe.yaml", "sp=1", "overwrite=true", check=False)
    (message,) = result.stderr.splitlines()
    assert result.returncode == 2 and "pip install '.[vision]'" in message
