"""What a run sets up and logs only on a GPU: its device, the allocator, NCCL's limits, and MFU."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from accelerate import Accelerator
from transformers import TrainingArguments

import seqshard
from seqshard.parallel.devices import ALLOCATOR_VARIABLES
from tests.parallel.test_timeouts import assert_all_wait, run_well
from tests.support import simulated_cuda
from tests.support.models import tiny
from tests.support.simulated_cuda.runtime import with_capability
from tests.support.training import DOCUMENTS, SAMPLES, Collator, assert_same_run, one_process, train
from tests.trainer.test_flops import logs_of_steps_of_a_second, stock_flops

pytestmark = pytest.mark.slow

HEARTBEAT = "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"
ON_GPU = {"ACCELERATE_USE_CPU": "0", **simulated_cuda.INTERPRETER}


def start_with_one_gpu(**variables):
    for name in (*ALLOCATOR_VARIABLES, HEARTBEAT):
        os.environ.pop(name, None)
    os.environ.update(variables)
    simulated_cuda.install(simulated_cuda.Machine(devices=1))


def torch_head(mesh):
    return seqshard.parallelize(tiny(), mesh, loss_backend="torch")


def trains_and_resumes(mesh, folder):
    options = {"train_sampling_strategy": "sequential", "max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    train(mesh, torch_head(mesh), folder, **options)
    return train(mesh, torch_head(mesh), folder / "resumed", resume=folder / "checkpoint-1", **options)


def test_ddp_trains_and_resumes_when_each_rank_sees_only_its_own_gpu(cuda_ranks, tmp_path):
    results = cuda_ranks(sp=2, devices=1).run(trains_and_resumes, tmp_path)
    assert_same_run(results, tiny(), one_process(tiny(), [range(8)], 4))


def arguments_before_the_mesh():
    start_with_one_gpu()
    args = TrainingArguments("out", max_steps=1, per_device_train_batch_size=1)
    accelerator = Accelerator()
    model = torch_head(seqshard.init_mesh(sp=2))
    assert accelerator.local_process_index == int(os.environ["LOCAL_RANK"]) == 0  # DeepSpeed reads the variable
    accelerator.wait_for_everyone()
    seqshard.Trainer(model, args, Collator("packed"), SAMPLES).train()
    # TrainingArguments has started the default group, with its own 30 minutes.
    assert_all_wait(7200, at_least=3)


def test_so_it_does_when_accelerate_has_read_the_local_rank_first(tmp_path):
    run_well(tmp_path, arguments_before_the_mesh, environment=ON_GPU)


def one_rank_goes_first(makes_arguments_first):
    start_with_one_gpu()
    args = TrainingArguments("out") if makes_arguments_first else None
    mesh = seqshard.init_mesh(sp=2)
    args, is_first = args or TrainingArguments("out"), mesh.sp_rank == 0
    assert Accelerator().is_local_main_process == is_first
    with args.main_process_first():
        assert Path("prepared").exists() != is_first
        Path("prepared").touch()
    trainer = seqshard.Trainer(torch_head(mesh), args, Collator("packed"), SAMPLES)
    assert trainer.is_local_process_zero() == is_first  # which decides who prints the logs


@pytest.mark.parametrize("makes_arguments_first", [False, True])
def test_a_machine_still_has_one_main_process(tmp_path, makes_arguments_first):
    run_well(tmp_path, one_rank_goes_first, makes_arguments_first, environment=ON_GPU)


def sets_the_allocator(variables, reserved, expected):
    start_with_one_gpu(**variables)
    setter = torch._C._accelerator_setAllocatorSettings  # the real one, which refuses a setting that it does not know
    with (
        patch("torch._C._accelerator_setAllocatorSettings", wraps=setter) as watched,
        patch("torch.accelerator.memory_reserved", return_value=reserved),
    ):
        seqshard.init_mesh()
    assert [call.args[0] for call in watched.call_args_list] == expected
    assert os.environ[HEARTBEAT] == variables.get(HEARTBEAT, "7200")


@pytest.mark.parametrize(
    ("variables", "reserved", "expected"),
    [
        ({}, 0, ["expandable_segments:True"]),
        ({}, 2**21, []),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:False", HEARTBEAT: "60"}, 0, []),
        ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:128"}, 0, []),
    ],
)
def test_expandable_segments_and_a_long_heartbeat_give_way_to_the_users_choice(tmp_path, variables, reserved, expected):
    run_well(tmp_path, sets_the_allocator, variables, reserved, expected, ranks=1, environment=ON_GPU)


def keeps_torchs_heartbeat():
    start_with_one_gpu(SEQSHARD_TIMEOUT_SECONDS="60")
    seqshard.init_mesh()
    assert os.environ[HEARTBEAT] == "480"


def test_a_short_timeout_does_not_shorten_the_heartbeat(tmp_path):
    run_well(tmp_path, keeps_torchs_heartbeat, ranks=1, environment=ON_GPU)


def logs_on(mesh, capabilities, folder, **arguments):
    with with_capability(capabilities[mesh.sp_rank]):
        return logs_of_steps_of_a_second(mesh, {}, torch_head(mesh), folder, **arguments)[0]


@pytest.mark.parametrize(
    ("capabilities", "arguments", "peak"),
    [
        ([(9, 0), (9, 0)], {"bf16": True}, 2 * 989e12),
        ([(9, 0), (8, 0)], {}, 67e12 + 19.5e12),
        ([(9, 0), (12, 0)], {}, None),
    ],
)
def test_mfu_is_over_all_gpus_peaks_in_the_compute_dtype_or_is_left_out(
    cuda_ranks, tmp_path, capabilities, arguments, peak
):
    flops = stock_flops(tiny(), DOCUMENTS[:4])
    for log in cuda_ranks(sp=2).run(logs_on, capabilities, tmp_path, **arguments):
        assert log["tflops_per_device"] == pytest.approx(flops / 2e12, rel=5e-4)
        assert log.get("mfu") == (peak and pytest.approx(flops / peak, rel=5e-4))
