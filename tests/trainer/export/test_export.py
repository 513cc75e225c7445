"""The saved model has all that its source had, and nothing but the disk keeps its weights from being saved."""

import json
import os
import shutil
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    Gemma3ImageProcessor,
    Gemma3Processor,
)
from transformers.video_utils import load_video

from seqshard import CheckpointError
from tests.data.files.hub_stand_in import NAME, environment_for, serve
from tests.support.chats import CHATML, byte_tokenizer, chat
from tests.support.launchers import EXTRAS, launched, launcher
from tests.support.media import image, line, video, write_image, write_video
from tests.support.models import tiny
from tests.support.processes import Run
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.support.training import make_trainer
from tests.support.vision import TOKEN, clip, picture, tiny_processor

pytestmark = pytest.mark.slow

MTP = {"mtp.fc.weight": torch.arange(6.0).view(2, 3).bfloat16(), "mtp.layers.0.norm.weight": torch.ones(3)}
UNUSED_TEMPERATURE = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.3, "max_new_tokens": 5}


def weights_in(folder):
    """Also checks the index, if there is one."""
    shards = {path.name: load_file(path) for path in folder.glob("model*.safetensors")}
    weights = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    if list(shards) != ["model.safetensors"]:
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}
        assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in weights.values())
    return weights


def add_weights(folder, extra, sharded=False):
    weights = weights_in(folder) | extra
    (folder / "model.safetensors").unlink()
    if not sharded:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return
    files = {name: f"part-{place % 2}.safetensors" for place, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in files if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def update_json(path, values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def assert_has(folder, names, extra):
    weights = weights_in(folder)
    assert weights.keys() == set(names) | extra.keys()
    torch.testing.assert_close({name: weights[name] for name in extra}, extra, rtol=0, atol=0)


def run_recipe(ranks, folder, *overrides, name="smollm2-135m", sharding=None, pp=1, lines=None):
    (folder / "train.jsonl").write_text("\n".join(lines or [chat("Hi", "Ho"), chat("One", "Two")]))
    settings = f"data.train={folder}/train.jsonl", "data.eval=null", "data.workers=0", "train.max_steps=2"
    recipe = recipe_in(folder, name, *settings, f"sp={2 // pp}", f"pp={pp}", *overrides)
    assert ranks(sp=2 // pp, pp=pp).run(fine_tune, [recipe], sharding and launcher(sharding)) == [None] * 2


def run_script(mesh, source, out, change=None, sharding=None, has_tokenizer=True, load=None, **arguments):
    """Gives the message of an error in saving."""
    with launched(sharding or {}):
        model = AutoModelForCausalLM.from_pretrained(source, **load or {})
        options = {"processing_class": AutoTokenizer.from_pretrained(source) if has_tokenizer else None}
        trainer = make_trainer(mesh, model, out, options, max_steps=1, **arguments)
        if change:
            change(trainer)
        trainer.train()
        try:
            trainer.save_model()
        except CheckpointError as error:
            return str(error)


@pytest.mark.parametrize(
    ("sharding", "pp", "lora"),
    [
        (None, 1, True),
        ("fsdp2", 1, False),
        (None, 2, False),
        pytest.param("zero3", 1, False, marks=EXTRAS),
        pytest.param("zero3", 1, True, marks=[*EXTRAS, pytest.mark.exhaustive]),
    ],
)
def test_a_recipe_keeps_unused_weights_generation_settings_and_the_licence(ranks, tmp_path, sharding, pp, lora):
    save_tiny(tmp_path, "llama", tie_word_embeddings=True)
    source, own = tmp_path / "model", weights_in(tmp_path / "model")
    extra = MTP | {
        "model.layers.2.eh_proj.weight": torch.ones(2),
        "model.layers.2.shared_head.head.weight": torch.ones(2),
    }
    gone = {"lm_head.weight": own["model.embed_tokens.weight"].clone(), "model.rotary_emb.inv_freq": torch.ones(4)}
    add_weights(source, extra | gone, sharded=True)
    update_json(source / "generation_config.json", UNUSED_TEMPERATURE)
    for name in ("LICENSE", "merges.txt", "README.md", "train.py", "optimizer.pt", "all_results.json"):
        (source / name).write_text(name)
    adapter = ["lora.rank=2", "lora.merge=true"] if lora else ["train.save_steps=1"]
    run_recipe(ranks, tmp_path, *adapter, sharding=sharding, pp=pp)

    before = AutoModelForCausalLM.from_pretrained(source)
    for folder in ("out/merged",) if lora else ("out", "out/checkpoint-1"):
        assert_has(out := tmp_path / folder, own, extra)
        after = AutoModelForCausalLM.from_pretrained(out)
        assert not torch.equal(after.model.layers[0].mlp.up_proj.weight, before.model.layers[0].mlp.up_proj.weight)
        assert UNUSED_TEMPERATURE.items() <= after.generation_config.to_dict().items()
        assert not after.generation_config.do_sample and after.config.use_cache
        assert {path.name for path in source.iterdir() if (out / path.name).exists() and path.suffix != ".json"} == {
            *("LICENSE", "merges.txt", "chat_template.jinja")
        }
        assert not (out / "all_results.json").exists()


def test_a_licence_in_the_output_folder_stays(ranks, tmp_path):
    save_tiny(tmp_path, "llama")
    for name in ("model", "out"):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "LICENSE").write_text(name)
    run_recipe(ranks, tmp_path)
    assert (tmp_path / "out/LICENSE").read_text() == "out"


def test_renamed_and_fused_weights_do_not_come_back(ranks, tmp_path):
    """transformers fuses the experts, and adds the prefix that this checkpoint lacks."""
    save_tiny(tmp_path, "qwen3_moe")
    own = weights_in(tmp_path / "model")
    save_file(
        {name.removeprefix("model."): one for name, one in own.items()} | MTP, tmp_path / "model/model.safetensors"
    )
    assert ranks(sp=2).run(run_script, tmp_path / "model", tmp_path / "out") == [None] * 2
    assert_has(tmp_path / "out", own, MTP)


def test_layers_that_a_script_has_cut_do_not_come_back(ranks, tmp_path):
    save_tiny(tmp_path, "llama")
    own = weights_in(tmp_path / "model")
    (tmp_path / "model/model.safetensors").unlink()
    torch.save(own | MTP | {"model.layers.2.enorm.weight": torch.ones(2)}, tmp_path / "model/pytorch_model.bin")
    load = {"num_hidden_layers": 1}
    assert ranks(sp=2).run(run_script, tmp_path / "model", tmp_path / "out", load=load) == [None] * 2
    assert_has(tmp_path / "out", [name for name in own if ".layers.1." not in name], MTP)


def test_a_reward_model_gets_no_language_head(ranks, tmp_path):
    save_tiny(tmp_path, "llama", tie_word_embeddings=False)
    own = weights_in(tmp_path / "model")
    add_weights(tmp_path / "model", MTP)
    pairs = [json.dumps({"prompt": "Hi", "chosen": "Ho", "rejected": "No"})] * 2
    run_recipe(ranks, tmp_path, "method=reward", "data.packing=false", lines=pairs)
    assert_has(tmp_path / "out", own.keys() - {"lm_head.weight"} | {"score.weight"}, {})


def save_gemma3(folder):
    """As published: the processor's parts and its template in files of their own."""
    tokenizer = byte_tokenizer()
    marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
    tokenizer.add_tokens(list(marks.values()), special_tokens=True)
    tokenizer.save_pretrained(folder)
    update_json(folder / "tokenizer_config.json", marks)
    images = Gemma3ImageProcessor(size={"height": 16, "width": 16})
    images.save_pretrained(folder)
    (folder / "processor_config.json").write_text('{"image_seq_length": 4, "processor_class": "Gemma3Processor"}')
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "with images " + CHATML}))
    tiny("gemma3", vocab_size=len(tokenizer)).save_pretrained(folder)


@pytest.mark.parametrize("is_new_template", [False, True])
def test_a_vision_language_model_that_is_tuned_on_text_keeps_its_processor(ranks, tmp_path, is_new_template):
    save_gemma3(tmp_path / "model")
    (template := tmp_path / "new.jinja").write_text("new " + CHATML)
    more = [f"data.chat_template={template}", "lora.rank=2", "lora.merge=true"] if is_new_template else []
    run_recipe(ranks, tmp_path, *more)
    source = AutoProcessor.from_pretrained(tmp_path / "model")
    for folder in ("out", "out/merged")[: 1 + is_new_template]:
        saved = AutoProcessor.from_pretrained(tmp_path / folder)
        assert isinstance(saved, Gemma3Processor)
        assert saved.chat_template == (template.read_text() if is_new_template else source.chat_template)
        inputs = (
            one(text="<boi>", images=Image.fromarray(picture(3, 3)), return_tensors="pt") for one in (saved, source)
        )
        torch.testing.assert_close(*map(dict, inputs))


@pytest.mark.parametrize("sharding", ["ddp", pytest.param("fsdp2", marks=pytest.mark.exhaustive)])
def test_a_model_that_was_loaded_through_its_text_class_is_saved_with_its_vision_encoder(ranks, tmp_path, sharding):
    save_tiny(tmp_path, "qwen3_5")
    source, out = tmp_path / "model", tmp_path / "out"
    add_weights(source, MTP)
    assert ranks(sp=2).run(run_script, source, out, sharding=launcher(sharding)) == [None] * 2
    own = weights_in(source)
    assert_has(out, own, {name: weight for name, weight in own.items() if "visual" in name} | MTP)
    model, report = AutoModelForImageTextToText.from_pretrained(out, output_loading_info=True)
    assert not report["missing_keys"] and model.config.text_config.use_cache
    assert not torch.equal(model.lm_head.weight, own["lm_head.weight"])
    assert torch.equal(AutoModelForCausalLM.from_pretrained(out).lm_head.weight, model.lm_head.weight)
    assert type(AutoProcessor.from_pretrained(out)) is type(tiny_processor("qwen3_5"))


def record_batches(trainer):
    trainer.model.register_forward_pre_hook(
        lambda _, __, batch: torch.save(
            {
                name: torch.as_tensor(batch[name]).clone()
                for name in ("input_ids", "pixel_values", "pixel_values_videos")
            },
            f"{trainer.args.output_dir}/batch-{trainer.args.process_index}.pt",
        ),
        with_kwargs=True,
        prepend=True,
    )


@pytest.mark.parametrize(
    ("model_type", "frames"),
    [("qwen2_5_vl", 40), ("qwen3_vl", 12), ("glm4v", 40), pytest.param("qwen3_vl", 40, marks=pytest.mark.exhaustive)],
)
def test_the_saved_processor_gives_the_tokens_and_pixels_of_training(ranks, tmp_path, model_type, frames):
    """12 frames stay below vision.max_frames, and 40 pass it."""
    save_tiny(tmp_path, model_type)
    tiny_processor(model_type).image_processor.save_pretrained(tmp_path / "model")
    write_image(tmp_path / "a.png", picture(9, 12))
    write_video(tmp_path / "a.mp4", clip(frames, 6, 8) // 64)
    (tmp_path / "train.jsonl").write_text(sample := line([image("a.png"), video("a.mp4")], "Seen."))
    sizes = f"vision.image_pixels={12 * TOKEN**2}", f"vision.frame_pixels={6 * TOKEN**2}"
    settings = *sizes, "vision.video_fps=5", "vision.max_frames=8", f"data.train={tmp_path}/train.jsonl"
    recipe = recipe_in(tmp_path, "qwen2.5-vl-7b-sp2", *settings, "data.workers=0", "model.dtype=float32")
    assert ranks(sp=2).run(fine_tune, [recipe], prepare=record_batches) == [None] * 2

    saved, seen = AutoProcessor.from_pretrained(tmp_path / "out"), torch.load(tmp_path / "out/batch-0.pt")
    pixels, about = load_video(str(tmp_path / "a.mp4"), backend="pyav")
    inputs = saved(
        text=saved.apply_chat_template(json.loads(sample)["messages"]),
        images=[Image.open(tmp_path / "a.png")],
        videos=[pixels],
        video_metadata=[about],
        add_special_tokens=False,
        return_tensors="pt",
    )
    torch.testing.assert_close({name: inputs[name] for name in seen}, seen, rtol=0, atol=0)
    legacy = json.loads((tmp_path / "out/preprocessor_config.json").read_text())
    assert legacy["size"]["longest_edge"] == saved.image_processor.size["longest_edge"]


def test_a_script_without_a_tokenizer_gets_the_sources_with_its_templates_and_code(ranks, tmp_path):
    save_tiny(tmp_path, "llama")
    source, out, templates = tmp_path / "model", tmp_path / "out", {"default": CHATML, "tool_use": "tools " + CHATML}
    byte_tokenizer(templates).save_pretrained(source)
    update_json(source / "config.json", {"auto_map": {"AutoModel": "modeling_own.Own"}})
    (source / "modeling_own.py").write_text("from .layers import Own\n")
    (source / "layers.py").write_text("raise SystemExit\n")
    assert ranks(sp=2).run(run_script, source, out, has_tokenizer=False) == [None] * 2
    assert AutoTokenizer.from_pretrained(out).chat_template == templates
    assert {path.name for path in out.glob("*.py")} == {"modeling_own.py", "layers.py"}
    assert AutoModelForCausalLM.from_pretrained(out).config.use_cache


def test_a_tokenizer_that_was_put_in_the_folder_beforehand_stays(ranks, tmp_path):
    save_tiny(tmp_path, "llama")
    for path in byte_tokenizer("mine " + CHATML).save_pretrained(out := tmp_path / "out"):
        os.utime(path, (0, 0))
    assert ranks(sp=2).run(run_script, tmp_path / "model", out, has_tokenizer=False) == [None] * 2
    assert AutoTokenizer.from_pretrained(out).chat_template == "mine " + CHATML


def test_no_legacy_template_overrides_a_processor_that_the_script_saves_afterwards(ranks, tmp_path):
    """The first save leaves one, as its processor and its tokenizer have different templates."""
    source, out = tmp_path / "model", tmp_path / "out"
    save_gemma3(source)
    assert ranks(sp=2).run(run_script, source, out) == [None] * 2
    update_json(source / "chat_template.json", {"chat_template": CHATML})
    assert ranks(sp=2).run(run_script, source, out) == [None] * 2
    processor = AutoProcessor.from_pretrained(out)
    assert processor.chat_template == CHATML
    processor.chat_template = "mine " + CHATML
    processor.save_pretrained(out)
    assert AutoProcessor.from_pretrained(out).chat_template == "mine " + CHATML


def set_a_temperature(trainer):
    trainer.model.generation_config.temperature = 0.6


def set_a_length_in_the_config(trainer):
    trainer.model.config.max_length = 7


def keep_an_object_in_the_config(trainer):
    trainer.model.config.devices = {"cpu"}


def keep_a_function_in_the_arguments(trainer):
    trainer.args.scale = lambda: 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (set_a_temperature, None),
        (set_a_length_in_the_config, "generation parameters"),
        (keep_an_object_in_the_config, "not JSON serializable"),
        (keep_a_function_in_the_arguments, "lambda"),
    ],
)
def test_the_weights_are_saved_whatever_else_cannot_be(ranks, tmp_path, change, cause):
    save_tiny(tmp_path, "llama", tie_word_embeddings=True)
    ranks(sp=2).run(run_script, tmp_path / "model", tmp_path / "plain")
    for message in ranks(sp=2).run(run_script, tmp_path / "model", tmp_path / "out", change, save_strategy="steps"):
        assert message is None if cause is None else (cause in message and "The weights are saved" in message)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "plain").state_dict()
    for folder in (tmp_path / "out", tmp_path / "out/checkpoint-1"):
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), expected)
        assert AutoTokenizer.from_pretrained(folder).chat_template == CHATML


def test_a_hub_model_keeps_what_loading_did_not_download(tmp_path):
    save_gemma3(source := tmp_path / "model")
    own = weights_in(source)
    add_weights(source, MTP, sharded=True)
    (source / "LICENSE").write_text("Some rights")
    code = f"import seqshard, {__name__} as t; t.run_script(seqshard.init_mesh(), {NAME!r}, 'out')"
    with serve(source) as endpoint:
        environment = environment_for(endpoint, tmp_path / "home")
        unset = [f"--unset={name}" for name, value in environment.items() if value is None]
        command = [shutil.which("env"), *unset, sys.executable, "-c", code]
        with Run.commands(tmp_path, command, **environment) as run:
            assert run.end() == [0], run.stderr
    assert_has(tmp_path / "out", own, MTP)
    assert isinstance(AutoProcessor.from_pretrained(tmp_path / "out"), Gemma3Processor)
    assert (tmp_path / "out/LICENSE").read_text() == "Some rights"
