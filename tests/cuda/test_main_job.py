"""`seqshard train` on the GPU path, as a user runs it, and that a misplaced tensor would stop it."""

import argparse
import shutil
import sys
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.cuda.common import logged, saved_weights, small_recipe
from tests.data.files.hub_stand_in import environment_for, serve
from tests.support.batches import make_documents
from tests.support.commands import run
from tests.support.models import tiny
from tests.support.recipes import fine_tune, save_tiny
from tests.support.simulated_cuda import Counts, Machine
from tests.support.steps import assert_matches_reference

STEPS = 8
RECIPE = f"""
sp: 2
output_dir: out
model: {{name: model, dtype: bfloat16, activation_checkpointing: true}}
data: {{train: text, format: files, max_length: 128, overlong: split, workers: 1}}
train: {{max_steps: {STEPS}, learning_rate: 0.01, save_steps: {STEPS - 2}}}
"""


def test_a_step_matches_the_stock_model_on_a_cpu(cuda_ranks):
    assert_matches_reference(cuda_ranks(sp=2), tiny("qwen3"), make_documents([5, 19, 3]), backend="auto")


@pytest.fixture
def offline(tmp_path):
    """The variables of a process whose only Hub has nothing. The test fails if it is asked at all."""
    (tmp_path / "hub").mkdir()
    with serve(tmp_path / "hub", requests := []) as endpoint:
        yield environment_for(endpoint, tmp_path / "home")
    assert requests == []


def train(folder, offline, counts, *overrides):
    command = sys.executable, "-m", "seqshard", "train", "recipe.yaml", "--ranks", 2, *overrides
    result = run(*command, cwd=folder, **offline, **Machine(devices=2).environment(folder / counts))
    return result.stdout, [Counts.load(folder / counts, rank).launches for rank in range(2)]


@pytest.mark.slow
def test_the_command_trains_saves_and_resumes_with_the_hub_out_of_reach(tmp_path, offline):
    save_tiny(tmp_path, "qwen3")
    (tmp_path / "text").mkdir()
    shutil.copy(argparse.__file__, tmp_path / "text/source.txt")
    (tmp_path / "recipe.yaml").write_text(RECIPE)

    output, launches = train(tmp_path, offline, "unbroken")
    assert "Training on cuda at dp=1, sp=2" in output
    for rank in launches:
        assert rank["gradient_kernel"] == STEPS and rank["statistics_kernel"] >= STEPS
        assert rank["_flash_attention_backward"] >= 2 * STEPS
    losses = logged(tmp_path / "out")
    assert len(losses) == STEPS and max(losses[-2:]) < losses[0] - 1.5
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16

    checkpoint = f"checkpoint-{STEPS - 2}"
    shutil.copytree(tmp_path / "out" / checkpoint, tmp_path / "resumed" / checkpoint)
    output, launches = train(tmp_path, offline, "after", "output_dir=resumed")
    assert "Resuming from" in output and [rank["gradient_kernel"] for rank in launches] == [2, 2]
    assert logged(tmp_path / "resumed") == losses
    torch.testing.assert_close(saved_weights(tmp_path / "resumed"), saved_weights(tmp_path / "out"), rtol=0, atol=0)


def positions_on_host(layout):
    return layout.documents.positions[layout.local_range]


def offsets_on_host(values, device):
    return values if values.dtype == torch.int32 else values.to(device)


def targets_on_host(call, chunk):
    targets = call.targets[chunk.rows].cpu()
    return call.settings.backend.statistics(chunk.logits, targets, call.settings.transform, False)


# What is replaced, by what, and what the device then says.
FAULTS = {
    "positions in a layer": (
        "seqshard.parallel.layout.Layout.local_positions",
        property(positions_on_host),
        r"expected all tensors on one device, but found \['cpu', 'cuda:\d'\], at transformers/models/qwen3",
    ),
    "offsets in attention": (
        "seqshard.parallel.layout.send_ahead",
        offsets_on_host,
        r"_flash_attention_forward.default expected all tensors on one device, .* at seqshard/mixers/attention/",
    ),
    "counts in a collective": (
        "seqshard.parallel.sync.send_ahead",
        lambda values, device: values,
        r"NCCL: allgather_ got a host tensor.* at seqshard/parallel/sync.py:\d+",
    ),
    "targets in Triton": (
        "seqshard.loss.fused.HeadCall.statistics",
        targets_on_host,
        r"Pointer argument targets of statistics_kernel cannot be accessed .* at seqshard/loss/backends/triton.py:\d+",
    ),
}


def train_with(mesh, recipe, fault):
    with patch(*FAULTS[fault][:2]):
        return fine_tune(mesh, [recipe])


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_tensor_left_on_the_host_fails_the_run(cuda_ranks, tmp_path, fault):
    save_tiny(tmp_path, "qwen3")
    recipe = small_recipe(tmp_path, "qwen3-1.7b", "ddp", "train.max_steps=1")
    with pytest.raises(AssertionError, match=FAULTS[fault][2]):
        cuda_ranks(sp=2).run(train_with, recipe, fault)
