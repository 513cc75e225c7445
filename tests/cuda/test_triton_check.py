"""A machine on which Triton cannot launch a kernel is found out before a model is loaded."""

from unittest import mock

import pytest
import transformers

import seqshard
from seqshard.parallel import triton_check, triton_probe
from seqshard.recipe import model
from tests.support.commands import run_python
from tests.support.fla_stand_in import fla_installed
from tests.support.models import tiny
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.support.simulated_cuda import counted

pytestmark = pytest.mark.slow


def test_tritons_own_failures_are_given_their_causes(tmp_path):
    """Triton builds its driver before it first touches the GPU, so only torch has to pretend."""
    source = f"""
        import os, sysconfig
        import torch, triton
        from seqshard.parallel import triton_check, triton_probe

        target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
        assert triton.compile(triton.compiler.ASTSource(triton_probe._store_one, {{"target": "*fp32"}}), target).asm
        torch.cuda.is_available, torch.empty = lambda: True, lambda *sizes, dtype, device: torch.zeros(sizes)
        for variables in [{{"PATH": ""}}, {{"CC": "absent-cc"}}, {{"CC": "false"}}, {{"CC": "false", "BARE": "1"}}]:
            if child := os.fork():  # Triton remembers its compiler
                os.waitpid(child, 0)
                continue
            os.environ.update(variables)
            if "BARE" in variables:
                sysconfig.get_path = lambda name: {str(tmp_path)!r}
            try:
                triton_check.check_triton(torch.device("cuda"), otherwise="do without")
            except ValueError as error:
                print(error, flush=True)
            os._exit(0)
    """
    fresh = {"TRITON_INTERPRET": None, "CC": None, "TRITON_CACHE_DIR": tmp_path, "TRITON_LIBCUDA_PATH": tmp_path}
    causes = ["finds no C compiler. Install gcc", "CC names 'absent-cc'", "false failed", "needs Python's headers"]
    for message, cause in zip(run_python(source, **fresh).stdout.splitlines(), causes, strict=True):
        assert cause in message and message.endswith(", or else do without.")


def probe(mesh):
    with counted() as counts:
        triton_probe.launch(mesh.device)
    return counts.launches["_store_one"]


def test_the_probe_launches_on_the_ranks_device(cuda_ranks):
    assert cuda_ranks(sp=2).run(probe) == [1, 1]


def without_compiler(failing=True):
    return mock.patch.object(triton_check, "_launch_failure", lambda _: "it finds no C compiler" if failing else None)


def start_recipe(mesh, recipe):
    """The message, and how many models this rank loaded."""
    spy = mock.patch.object(model, "load_pretrained", wraps=model.load_pretrained)
    with without_compiler(mesh.sp_rank == 1), fla_installed(), spy as load:
        return fine_tune(mesh, [recipe]), load.call_count


@pytest.mark.parametrize(
    ("model_type", "overrides", "remedy"),
    [
        ("llama", [], "choose the torch loss backend"),
        ("llama", ["model.loss_backend=torch", "model.compile_layers=true"], "train without compiling"),
        ("qwen3_5_text", ["model.loss_backend=torch"], "uninstall flash-linear-attention"),
    ],
)
def test_a_recipe_stops_on_all_ranks_if_one_has_no_compiler(cuda_ranks, tmp_path, model_type, overrides, remedy):
    save_tiny(tmp_path, model_type)
    results = cuda_ranks(sp=2).run(start_recipe, recipe_in(tmp_path, "smollm2-135m", *overrides))
    assert [f"it finds no C compiler, or else {remedy}" in message for message, _ in results] == [True, True]
    assert results[1][1] == 0


def test_a_reward_model_has_no_fused_head_and_so_needs_no_compiler(cuda_ranks, tmp_path):
    save_tiny(tmp_path, "llama")
    recipe = recipe_in(tmp_path, "smollm2-135m-reward", "data.eval=null", "train.max_steps=1", "train.batch_size=1")
    assert cuda_ranks(sp=2).run(start_recipe, recipe) == [(None, 1)] * 2
    assert (tmp_path / "out/model.safetensors").exists()


def start_trainer(mesh, folder):
    with without_compiler(), pytest.raises(ValueError, match="it finds no C compiler"):
        seqshard.Trainer(model=tiny("llama"), args=transformers.TrainingArguments(folder), mesh=mesh)


def test_a_scripts_trainer_stops_before_training(cuda_ranks, tmp_path):
    cuda_ranks().run(start_trainer, tmp_path)
