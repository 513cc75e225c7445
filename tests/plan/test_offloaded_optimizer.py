"""`train.offload_optimizer` moves what the plan says to the host, and changes no step."""

import shutil
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves
from transformers import TrainerCallback

from seqshard.trainer.checkpoints.training_state import parts_of
from tests.cuda.common import logged, saved_weights, small_recipe
from tests.support.launchers import EXTRAS, launcher
from tests.support.recipes import fine_tune, save_tiny
from tests.support.reference import assert_same_gradients

EXHAUSTIVE = pytest.mark.exhaustive
OFFLOADED = "train.offload_optimizer=true"


class _Places(TrainerCallback):
    """Where the optimizer's weights and its state are."""

    def watch(self, trainer):
        self.trainer = trainer
        trainer.add_callback(self)

    def on_step_end(self, *_, **__):
        parts = parts_of(self.trainer.sharding.slots(self.trainer.optimizer))
        tensors = tree_leaves([(part.tensor, part.optimizer.state.get(part.key, {})) for part in parts])
        self.devices = {getattr(one, "_local_tensor", one).device.type for one in tensors if torch.is_tensor(one)}
        self.strategy = str(self.trainer.sharding)
        zero = getattr(self.trainer.model_wrapped, "optimizer", None)
        self.is_zero_offloaded = any(getattr(zero, name, False) for name in ("cpu_offload", "offload_optimizer"))


def trained(mesh, recipe, environment):
    places = _Places()
    assert (mistake := fine_tune(mesh, [recipe], environment, places.watch)) is None, mistake
    return places.devices, places.strategy, places.is_zero_offloaded


def run(ranks, folder, name, way, sp, *keys):
    recipe = small_recipe(folder, name, "pp" if way == "pp" else "ddp", f"sp={sp}", *keys)
    environment = None if way == "pp" or (way, sp) == ("ddp", 1) else launcher(way)
    return ranks(sp=sp, pp=recipe.pp).run(trained, recipe, environment)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "way", "sp"),
    [
        ("qwen3-1.7b", "fsdp2", 1),
        pytest.param("qwen3-1.7b", "ddp", 2, marks=pytest.mark.exhaustive),
        pytest.param("qwen3-1.7b", "ddp", 1, marks=EXHAUSTIVE),
        pytest.param("qwen3-1.7b", "fsdp2", 2, marks=EXHAUSTIVE),
        pytest.param("qwen3-1.7b", "pp", 1, marks=EXHAUSTIVE),
        pytest.param("smollm2-135m-dpo", "fsdp2", 2, marks=EXHAUSTIVE),
        pytest.param("smollm2-135m-grpo", "fsdp2", 2, marks=EXHAUSTIVE),
        pytest.param("smollm2-135m-ppo", "fsdp2", 1, marks=EXHAUSTIVE),
        pytest.param("smollm2-135m-ppo", "ddp", 2, marks=EXHAUSTIVE),
    ],
)
def test_on_a_gpu_the_state_stays_on_the_host_and_a_run_resumes(cuda_ranks, tmp_path, name, way, sp):
    save_tiny(tmp_path, "qwen3")
    keys = OFFLOADED, "train.max_steps=2", "train.save_steps=1", "train.learning_rate=0.003"
    unbroken, resumed = tmp_path / "out", tmp_path / "resumed"
    first = run(cuda_ranks, tmp_path, name, way, sp, *keys)
    shutil.copytree(unbroken / "checkpoint-1", resumed / "checkpoint-1")
    second = run(cuda_ranks, tmp_path, name, way, sp, *keys, f"output_dir={resumed}")

    assert first[0] == second[0] == {"cpu"} and (first[1] == "FSDP2") == (way == "fsdp2")
    assert logged(resumed) == logged(unbroken) and all(logged(unbroken, "grad_norm"))
    torch.testing.assert_close(saved_weights(resumed), saved_weights(unbroken), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pool", "way", "sp"),
    [
        ("ranks", "fsdp2", 1),
        pytest.param("cuda_ranks", "fsdp2", 1, marks=EXHAUSTIVE),
        pytest.param("cuda_ranks", "ddp", 2, marks=EXHAUSTIVE),
        pytest.param("cuda_ranks", "pp", 1, marks=EXHAUSTIVE),
        *(pytest.param("ranks", f"zero{stage}", 2, marks=[EXHAUSTIVE, *EXTRAS]) for stage in (1, 2, 3)),
    ],
)
def test_the_steps_are_those_without_offloading(request, tmp_path, pool, way, sp):
    save_tiny(tmp_path, "qwen3", tie_word_embeddings=True)
    keys = "model.dtype=float32", "train.mixed_precision=none", "train.optimizer=sgd", "train.max_steps=2"
    keys += ("train.learning_rate=4", "overwrite=true")
    start, changes = saved_weights(tmp_path / "model"), []
    for more in ([], [OFFLOADED]):
        _, strategy, is_zero_offloaded = run(
            request.getfixturevalue(pool), tmp_path, "qwen3-1.7b", way, sp, *keys, *more
        )
        changes.append({name: end - start[name] for name, end in saved_weights(tmp_path / "out").items()})
        assert is_zero_offloaded == (bool(more) and way.startswith("zero")) and (strategy == "FSDP2") == (
            way == "fsdp2"
        )

    assert all(change.any() for change in changes[0].values())
    assert_same_gradients(*reversed(changes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pool", "way", "sp"),
    [
        ("ranks", "ddp", 1),
        pytest.param("cuda_ranks", "ddp", 2, marks=EXHAUSTIVE),
        pytest.param("cuda_ranks", "fsdp2", 2, marks=EXHAUSTIVE),
        *(pytest.param("ranks", f"zero{stage}", 2, marks=[EXHAUSTIVE, *EXTRAS]) for stage in (1, 2, 3)),
    ],
)
def test_a_run_with_adamw_resumes_with_offloading_switched_on_or_off(request, tmp_path, pool, way, sp):
    save_tiny(tmp_path, "qwen3")
    keys = "model.dtype=float32", "train.mixed_precision=none", "train.learning_rate=0.003"
    keys += "train.max_steps=3", "train.save_steps=1", "train.keep_checkpoints=3"
    train = partial(run, request.getfixturevalue(pool), tmp_path, "qwen3-1.7b", way, sp, *keys)
    train()
    for source, step, offloads in (("out", 1, True), ("1-True", 2, False), ("1-True", 2, True)):
        folder = tmp_path / f"{step}-{offloads}"
        shutil.copytree(tmp_path / source / f"checkpoint-{step}", folder / f"checkpoint-{step}")
        *_, is_zero_offloaded = train(f"train.offload_optimizer={offloads}", f"output_dir={folder}")

        assert is_zero_offloaded == (offloads and way.startswith("zero"))
        assert logged(folder) == pytest.approx(logged(tmp_path / "out"), rel=1e-5)
        torch.testing.assert_close(saved_weights(folder), saved_weights(tmp_path / "out"), rtol=0, atol=3e-5)
