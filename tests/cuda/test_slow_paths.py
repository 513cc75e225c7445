"""A GPU run says once which slow path it takes, and why."""

import logging
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch

import seqshard
from seqshard import notices
from seqshard.mixers.recurrent import delta_rule
from seqshard.mixers.recurrent.halo import Halo
from seqshard.parallel.precision import is_ampere_or_later
from seqshard.plan.meta_model import lone_mesh
from seqshard.rollout import generate
from tests.mixers.test_recurrence import draw_rule_inputs
from tests.parallel.common import layout_of
from tests.support.fla_stand_in import fla_installed, modules_replaced
from tests.support.models import tiny
from tests.support.simulated_cuda import counted
from tests.support.simulated_cuda.runtime import with_capability

pytestmark = pytest.mark.slow


@contextmanager
def heard():
    notices.say_once.cache_clear()
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    notices.logger.addHandler(handler)
    try:
        yield messages
    finally:
        notices.logger.removeHandler(handler)


def notices_of_two_steps(mesh, model, dtype=torch.bfloat16, capability=(9, 0), hip=None, fla=False, triton=True):
    with ExitStack() as stack:
        is_ampere_or_later.cache_clear()
        stack.callback(is_ampere_or_later.cache_clear)
        if mesh.device.type == "cuda":
            stack.enter_context(with_capability(capability))
        stack.enter_context(mock.patch.object(torch.version, "hip", hip))
        stack.enter_context(fla_installed() if fla else modules_replaced({"fla": None}))
        if not triton:
            stack.enter_context(mock.patch("seqshard.loss.backends.select.find_spec", return_value=None))
        messages = stack.enter_context(heard())
        model = seqshard.parallelize(model.to(mesh.device, dtype), mesh)
        ids = torch.tensor([[3, 4, 5]], device=mesh.device)
        for _ in range(2):
            model(ids, labels=ids)
    return [message for message in messages if not message.lower().startswith("seqshard: attention")]


@pytest.mark.parametrize(
    ("model_type", "setting", "expected"),
    [
        ("llama", {}, None),
        ("llama", {"triton": False}, "The loss runs in plain torch"),
        ("qwen3_5_text", {"fla": True}, None),
        ("qwen3_5_text", {}, "is not installed. Run `pip install flash-linear-attention`"),
        ("qwen3_5_text", {"dtype": torch.float32}, "bf16), and run `pip install flash-linear-attention`"),
        ("qwen3_5_text", {"fla": True, "dtype": torch.float32}, "train.mixed_precision: bf16)."),
        ("qwen3_5_text", {"fla": True, "capability": (7, 5)}, "only on NVIDIA GPUs from Ampere"),
        ("qwen3_5_text", {"fla": True, "hip": "7.0"}, "only on NVIDIA GPUs from Ampere"),
        ("qwen3_moe", {}, None),
        ("qwen3_moe", {"dtype": torch.float32}, "needs bf16 weights, and autocast leaves these in torch.float32"),
        ("qwen3_moe", {"capability": (8, 0)}, "only for sm_90 and sm_100 GPUs"),
        ("deepseek_v4", {}, None),
    ],
)
def test_a_slow_path_is_announced_once_with_its_cause(cuda_ranks, model_type, setting, expected):
    (messages,) = cuda_ranks().run(notices_of_two_steps, tiny(model_type), **setting)
    assert [expected in message for message in messages] == ([True] if expected else []), messages


def test_sparse_attention_says_why_it_runs_without_its_kernels(cuda_ranks):
    (messages,) = cuda_ranks().run(notices_of_two_steps, tiny("deepseek_v4"), dtype=torch.float32)
    (message,) = (message for message in messages if "Sparse attention runs in plain torch" in message)
    assert "not in torch.float32" in message


def test_experts_that_are_set_to_loop_are_announced(cuda_ranks):
    (model := tiny("qwen3_moe")).set_experts_implementation("eager")
    ((message,),) = cuda_ranks().run(notices_of_two_steps, model)
    assert 'set_experts_implementation("grouped_mm")' in message


@pytest.mark.parametrize("model_type", ["qwen3_next", "deepseek_v4"])
def test_a_cpu_run_says_nothing(model_type):
    """The mesh is that of `seqshard plan`'s dry run, which is on the CPU on any machine."""
    seqshard.init_mesh()  # a forward needs a process group
    assert notices_of_two_steps(lone_mesh(), tiny(model_type), torch.float32, triton=False) == []


def rollout_with_fla(mesh, model):
    model = seqshard.parallelize(model.to(mesh.device, torch.bfloat16), mesh)
    with fla_installed() as spy, heard() as messages:
        generate(model, [list(range(3, 22)), [7, 8, 9]], max_new_tokens=2)
    return spy.call_count, [message for message in messages if "plain torch" in message]


def test_a_prefill_takes_flash_linear_attention_and_decoding_is_announced(cuda_ranks):
    model = tiny("qwen3_5_text")
    layers = model.config.layer_types.count("linear_attention")
    (first_calls, (message,)), (last_calls, unsaid) = cuda_ranks(sp=2).run(rollout_with_fla, model)
    # The first rank also works out the state that it passes on.
    assert (first_calls, last_calls, unsaid) == (2 * layers, layers, [])
    assert "Rollouts decode in plain torch" in message


def launches_of_delta_rule(mesh, chunks):
    tokens = chunks * delta_rule.CHUNK
    inputs = [part.float().requires_grad_() for part in draw_rule_inputs(tokens, 1, 1, 4, 4, mesh.device)]
    halo = Halo(layout_of([tokens * mesh.sp_size], mesh), 0)
    with counted() as counts:
        delta_rule.gated_delta_rule(*inputs, halo).sum().backward()
    return counts.launches.total(), counts.syncs.total()


def test_gated_delta_net_in_plain_torch_launches_by_the_root_of_the_length(cuda_ranks):
    (short, _), (long, syncs) = (cuda_ranks(sp=2).run(launches_of_delta_rule, chunks)[1] for chunks in (64, 256))
    assert long < 2 * short and long < 600 and not syncs
