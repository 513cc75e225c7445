"""A model that is written file by file is the one that `save_pretrained` writes, and no rank holds all of it."""

import errno
import os
from contextlib import contextmanager
from functools import partial
from itertools import count
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from transformers.core_model_loading import Chunk, WeightConverter

import seqshard
from scripts.architectures import MODEL_TYPES
from seqshard.patches.families.base import FAMILIES
from seqshard.trainer.export import weight_files
from seqshard.trainer.export.dtypes import SourceDtypes, write_in_dtypes
from seqshard.trainer.export.extra_weights import add_extra_weights
from seqshard.trainer.export.source import read_json
from seqshard.trainer.sharding import collect
from seqshard.trainer.sharding.collect import Weights
from seqshard.verification.tiny import random_model
from tests.support.cases import exhaustive_except
from tests.support.experts import tiny_moe
from tests.support.launchers import EXTRAS, ZERO1, ZERO2, ZERO3, launched, launcher
from tests.support.live_bytes import LiveBytes
from tests.support.models import tiny, with_lora
from tests.support.shrunk import shrunk_config
from tests.support.stages import saved_state, staged_trainer, steps_in_one_process
from tests.support.steps import raised_by
from tests.support.training import DOCUMENTS
from tests.trainer.sharding.test_hsdp import hsdp

FILE_BYTES, BUFFER_BYTES = 50_000, 5000
INDEX = "model.safetensors.index.json"


@contextmanager
def small_files(size=FILE_BYTES):
    """The buffer is shorter than most weights, and ends within a rank's range."""
    with patch.object(weight_files, "FILE_BYTES", size), patch.object(collect, "_BUFFER_BYTES", BUFFER_BYTES):
        yield


def stored(folder):
    """By the index, which must list exactly what the files hold."""
    files = {path.name: load_file(path) for path in folder.glob("model*.safetensors")}
    if list(files) != ["model.safetensors"]:
        listed = read_json(folder / INDEX)["weight_map"]
        assert sorted(listed.items()) == sorted((name, file) for file, state in files.items() for name in state)
    return {name: one for state in files.values() for name, one in state.items()}


def assert_stored_as_stock(folder, stock, tolerance=0):
    torch.testing.assert_close(stored(folder), stored(stock), rtol=0, atol=tolerance)
    ours, theirs = (read_json(one / INDEX)["metadata"] for one in (folder, stock))
    assert ours == theirs


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type", exhaustive_except([name for name in MODEL_TYPES if name in FAMILIES], "mixtral", "qwen3_vl_moe")
)
def test_each_architecture_has_the_stock_names_and_values_on_disk(tmp_path, model_type):
    made = random_model(shrunk_config(model_type))
    made.save_pretrained(tmp_path / "made", max_shard_size=1)
    loaded = type(made).from_pretrained(tmp_path / "made")
    loaded.save_pretrained(tmp_path / "loaded", max_shard_size=1)
    for name, model in (("made", made), ("loaded", loaded)):
        (folder := tmp_path / f"{name} by us").mkdir()
        with small_files(1):
            weight_files.write_weights(Weights.of(model.state_dict(keep_vars=True)), model, folder)
        assert_stored_as_stock(folder, tmp_path / name)


def test_weights_that_are_one_tensor_on_disk_share_a_file(tmp_path):
    model = tiny()
    model._weight_conversions = [WeightConverter("fused.weight", ["gate_proj.weight", "up_proj.weight"], [Chunk(0)])]
    model.save_pretrained(tmp_path / "stock", max_shard_size=1)
    with small_files(1):
        weight_files.write_weights(Weights.of(model.state_dict(keep_vars=True)), model, tmp_path)
    assert "model.layers.1.mlp.fused.weight" in stored(tmp_path)
    assert_stored_as_stock(tmp_path, tmp_path / "stock")


def save_negated(mesh, environment, model, folder):
    def _save(self, output_dir=None, state_dict=None):
        state = self.model.state_dict() if state_dict is None else state_dict
        transformers.Trainer._save(self, output_dir, {name: -one.cpu() for name, one in state.items()})

    with launched(environment), patch.object(seqshard.Trainer, "_save", _save):
        staged_trainer(mesh, model, folder).save_model()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lora"), [("ddp", False), ("fsdp2", False), ("fsdp2", True)])
def test_a_subclass_that_overrides_save_still_decides_what_is_written(ranks, tmp_path, name, lora):
    model = with_lora(tiny()) if lora else tiny()
    ranks(sp=2).run(save_negated, {} if name == "ddp" else launcher(name), model, tmp_path)
    expected = {key: -one if one.requires_grad else one for key, one in model.state_dict(keep_vars=True).items()}
    torch.testing.assert_close(saved_state(tmp_path, model), expected, rtol=0, atol=0)


def peaks_of_saving(mesh, environment, model, folder):
    """Of a checkpoint, of the end of `train`, and of `save_model`."""
    peaks = []

    def measured(function):
        with LiveBytes() as live:
            result = function()
        peaks.append(live.peak)
        return result

    with launched(environment), small_files():
        trainer = staged_trainer(mesh, model, folder, DOCUMENTS[: 4 * mesh.dp_size])
        snapshot = trainer.checkpointer.exporter.snapshot
        trainer.checkpointer.exporter.snapshot = lambda: measured(snapshot)
        trainer.train()
        measured(trainer.checkpointer.save)
        measured(trainer.save_model)
    return peaks


def case(name, sp=1, dp=1, pp=1, ep=1, model_type="qwen3_moe", marks=()):
    return pytest.param(
        name, (sp, dp, pp), ep, model_type, marks=marks, id=f"{name}-{sp}x{dp}x{pp}-ep{ep}-{model_type}"
    )


RARE = [pytest.mark.exhaustive]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes", "ep", "model_type"),
    [
        case("ddp", sp=2, marks=RARE),
        case("fsdp2", sp=3, marks=RARE),
        case("hsdp", sp=2, dp=2, marks=RARE),
        case("zero1", sp=2, marks=[*EXTRAS, *RARE]),
        case("zero2", sp=2, marks=[*EXTRAS, *RARE]),
        case("zero3", sp=3, marks=EXTRAS),
        case("ddp", pp=3, marks=RARE),
        case("ddp", sp=2, dp=2, ep=4, model_type="qwen3_vl_moe"),
        case("fsdp2", sp=2, dp=2, ep=2),
        case("fsdp2", sp=2, dp=2, ep=4, model_type="gpt_oss", marks=RARE),
        case("hsdp", sp=2, dp=2, ep=2, marks=RARE),
        case("ddp", sp=2, pp=2, ep=2, model_type="deepseek_v3", marks=RARE),
        case("ddp", sp=2, pp=2, ep=2),
    ],
)
def test_any_sharding_saves_one_processs_model_within_a_files_memory(ranks, tmp_path, name, sizes, ep, model_type):
    layers = {} if model_type in ("gpt_oss", "qwen3_vl_moe") else {"num_hidden_layers": 6}
    model, ranks = tiny_moe(model_type, tie_word_embeddings=True, **layers), ranks(*sizes, ep=ep)
    environment = hsdp() if name == "hsdp" else launcher(name)
    first, *others = ranks.run(peaks_of_saving, environment, model, tmp_path)

    _, expected = steps_in_one_process(model, 2 * ranks.dp, documents=DOCUMENTS[: 4 * ranks.dp])
    model.load_state_dict(expected)
    model.save_pretrained(tmp_path / "stock", max_shard_size=FILE_BYTES)
    for folder in (tmp_path, tmp_path / "checkpoint-1"):
        assert_stored_as_stock(folder, tmp_path / "stock", tolerance=1e-5)
        assert read_json(folder / "config.json").items() >= read_json(tmp_path / "stock/config.json").items()
    torch.testing.assert_close(saved_state(tmp_path, model), expected, rtol=0, atol=1e-5)
    # Beside a file, the copy that a conversion makes of one weight. The others have the list of ranges, and a buffer.
    sizes = [weight.nbytes for weight in model.parameters()]
    assert max(first) <= FILE_BYTES + BUFFER_BYTES + max(sizes) < sum(sizes) / 2
    assert max(map(max, others)) < FILE_BYTES


@contextmanager
def failing_at_the_third_file(error):
    calls = count(1)

    def save(*args):
        if next(calls) == 3:
            raise error
        save_file(*args)

    with patch.object(weight_files, "save_file", save):
        yield


def fails_in_the_middle(mesh, model, folder):
    with launched(launcher("fsdp2")), small_files():
        trainer = staged_trainer(mesh, model, folder / "out", DOCUMENTS[:4])
        trainer.save_model(folder / "earlier")
        trainer.train()
        with failing_at_the_third_file(OSError(errno.ENOSPC, "full")):
            messages = [raised_by(trainer.save_model, folder / "earlier")]
        with failing_at_the_third_file(ValueError("no conversion")):
            messages.append(raised_by(trainer.save_model, folder / "unconverted"))
        if dist.get_rank() == 1:
            model.model.norm.weight.detach().to_local()[0] = torch.inf
        return [*messages, raised_by(trainer.save_model, folder / "earlier")]


@pytest.mark.slow
def test_a_failure_between_two_files_reaches_all_ranks_and_loses_no_model(ranks, tmp_path):
    model = tiny_moe(tie_word_embeddings=True)
    for disk, other, overflow in ranks(sp=2, ep=2).run(fails_in_the_middle, model, tmp_path):
        assert disk.startswith("CheckpointError") and "No space left" in disk and disk.endswith("rescued-step-1.")
        assert other.startswith("CheckpointError: The weights are saved") and "no conversion" in other
        assert overflow.startswith("CheckpointError: model.norm.weight is not finite")
    torch.testing.assert_close(saved_state(tmp_path / "earlier", model), model.state_dict(), rtol=0, atol=0)
    assert not list(tmp_path.glob("*/*.unfinished"))
    _, expected = steps_in_one_process(model, 2, documents=DOCUMENTS[:4])
    for folder in ("out/rescued-step-1", "unconverted"):
        torch.testing.assert_close(saved_state(tmp_path / folder, model), expected, rtol=0, atol=1e-5)


def ends_before_saving(mesh, model, folder):
    """Gives the files that `train` leaves."""
    with small_files():
        trainer = staged_trainer(mesh, model, folder, DOCUMENTS[:4])
        trainer.train()
        left = os.listdir(folder)
        trainer.fault_watch._rescue()
    return left


@pytest.mark.slow
def test_a_model_of_several_files_is_rescued_from_a_copy_on_the_disk(ranks, tmp_path):
    model = tiny_moe(tie_word_embeddings=True)
    left, _ = ranks(sp=2, ep=2).run(ends_before_saving, model, tmp_path)
    assert left == ["_seqshard.lock"] and (tmp_path / "rescued-step-1" / INDEX).exists()
    _, expected = steps_in_one_process(model, 2, documents=DOCUMENTS[:4])
    torch.testing.assert_close(saved_state(tmp_path / "rescued-step-1", model), expected, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_frozen_embeddings_are_not_collected_for_an_adapter(ranks, tmp_path):
    model = with_lora(tiny(vocab_size=2000), target_modules=["q_proj"])
    first, _ = ranks(sp=2).run(peaks_of_saving, launcher("fsdp2"), model, tmp_path)
    assert max(first) < model.get_input_embeddings().weight.nbytes / 4
    _, expected = steps_in_one_process(model, 2, documents=DOCUMENTS[:4])
    torch.testing.assert_close(saved_state(tmp_path, model), expected, rtol=0, atol=1e-5)


def test_a_sources_unused_weights_are_carried_over_a_file_at_a_time(tmp_path):
    model, source, out = tiny(), tmp_path / "source", tmp_path / "out"
    model.save_pretrained(source)
    expected = stored(source) | {f"mtp.{place}.weight": torch.full([5000], 1.0 * place) for place in range(7)}
    save_file(expected, source / "model.safetensors", {"format": "pt"})
    model.save_pretrained(out, state_dict={})
    with small_files():
        weight_files.write_weights(Weights.of(model.state_dict(keep_vars=True)), model, out)
        add_extra_weights(source, out, model)
    torch.testing.assert_close(stored(out), expected, rtol=0, atol=0)
    assert max(map(weight_files.tensor_bytes, out.glob("*.safetensors"))) <= FILE_BYTES


def test_a_weight_that_has_outgrown_float16_in_a_late_file_leaves_all_in_fp32(tmp_path):
    model = tiny()
    model.model.norm.weight.data[0] = 1e6
    write = partial(weight_files.write_weights, model=model, folder=tmp_path)
    with small_files(10_000):
        dtype = write_in_dtypes(write, Weights.of(model.state_dict(keep_vars=True)), SourceDtypes(torch.float16, {}))
    assert dtype is None
    torch.testing.assert_close(stored(tmp_path), dict(model.state_dict()), rtol=0, atol=0)


def masters_beside_saved(mesh, environment, model, folder):
    from deepspeed.utils import safe_get_full_fp32_param

    with launched(environment), small_files():
        trainer = staged_trainer(mesh, model, folder, DOCUMENTS[:4], bf16=True)
        trainer.train()
        trainer.save_model()
        return {name: safe_get_full_fp32_param(weight).cpu() for name, weight in model.named_parameters()}


@pytest.mark.parametrize("name", exhaustive_except([ZERO1, ZERO2, ZERO3], "zero2"))
def test_zeros_master_weights_are_saved_also_of_a_tied_weight_that_spans_ranks(ranks, tmp_path, name):
    model = tiny(vocab_size=1001, tie_word_embeddings=True)
    masters, *_ = ranks(sp=3).run(masters_beside_saved, launcher(name, precision="bf16"), model, tmp_path)
    torch.testing.assert_close(stored(tmp_path), masters, rtol=0, atol=0)
