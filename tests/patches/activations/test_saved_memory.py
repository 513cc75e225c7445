"""What the memory options save, and the streams and pinned memory of offloading."""

from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

import seqshard
from seqshard.mixers.attention import partition
from seqshard.patches.activations import offload
from tests.support.batches import collate, make_documents, to_device
from tests.support.memory_options import ALL_MEMORY_OPTIONS, LiveActivations, with_memory_options
from tests.support.models import tiny, tiny_config
from tests.support.reference import gradients_of, reference_step
from tests.support.steps import assert_same_step

TOKENS, HIDDEN = 2048, 64
TILED = {"tile_tokens": 128}
OFFLOADED = {**TILED, "offload_activations": True}
SLEEP_CYCLES = 10**7  # some milliseconds, in which the host queues much more than a tiny layer's work


def llama_shaped(hidden, layers, heads=8):
    """Llama-8B's proportions."""
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads // 4, "head_dim": hidden // heads}
    config = tiny_config(
        "llama", hidden_size=hidden, intermediate_size=hidden * 7 // 2, num_hidden_layers=layers, **sizes
    )
    return AutoModelForCausalLM.from_config(config).train()


def peak_in_hidden_states(layers, **memory_options):
    """Of the tensors as large as a layer's keys. The smaller are weights' gradients, tiles and positions."""
    model = with_memory_options(llama_shaped(HIDDEN, layers), seqshard.init_mesh(), **memory_options)
    batch, size = collate(make_documents([TOKENS]))[0], TOKENS * HIDDEN * 4
    # The head's chunk does not grow with the length, and is here to be as small as a tile.
    with patch("seqshard.loss.chunks._CPU_CHUNKS", ((128,), 0)), LiveActivations(smallest=size // 4) as live:
        model(**batch).loss.backward()
    return live.peak / size


@pytest.mark.slow
def test_a_tiled_and_offloaded_layer_needs_few_hidden_states(monkeypatch):
    monkeypatch.setattr(partition, "GROUP_QUERIES", 1)
    assert peak_in_hidden_states(3, **OFFLOADED) <= 9
    assert peak_in_hidden_states(3) > 25


def peak_in_queries(mesh, reentrant):
    """Of a layer whose heads are so much wider than its hidden states that little else counts."""
    sizes = {"hidden_size": 16, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 32}
    model = tiny(num_hidden_layers=1, **sizes).to(mesh.device)
    with_memory_options(model, mesh, reentrant, tile_tokens=32)
    batch = to_device(collate(make_documents([512 * mesh.sp_size]))[0], mesh.device)
    with LiveActivations(smallest=0) as live:
        model(**batch).loss.backward()
    return live.peak / (512 * 16 * 32 * 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sp", "reentrant"), [(1, None), (2, False), pytest.param(2, True, marks=pytest.mark.exhaustive)]
)
def test_no_rank_holds_all_heads_queries_keys_and_values(ranks, sp, reentrant):
    """Those and the output would be four. Here it is the kernels' outputs, `o_proj`'s input and its gradient."""
    assert max(ranks(sp=sp).run(peak_in_queries, reentrant)) < 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("memory_options", "growth"),
    [
        pytest.param(TILED, 2, marks=pytest.mark.exhaustive),
        pytest.param(OFFLOADED, 0, marks=pytest.mark.exhaustive),
        pytest.param({**TILED, "offload_activations": 0.5}, 1, marks=pytest.mark.exhaustive),
        ({**OFFLOADED, "keep_attention": True}, 0),
    ],
    ids=str,
)
def test_an_offloaded_layer_leaves_nothing_on_the_device(memory_options, growth):
    assert peak_in_hidden_states(6, **memory_options) - peak_in_hidden_states(4, **memory_options) == growth


@pytest.fixture
def blocks(monkeypatch):
    """The host's blocks, by address. They are small, so that a tensor spans several, and shares its first and last."""
    seen, take = {}, offload.HostArena.take

    def spy(arena, size):
        for lease, piece in take(arena, size):
            seen[lease.block.data_ptr()] = lease.block
            yield lease, piece

    monkeypatch.setattr(offload, "BLOCK_BYTES", 2**12)
    monkeypatch.setattr(offload.HostArena, "take", spy)
    return seen


def assert_steps_match(model, stock, device, steps):
    """Each step has other tokens, so bytes that are left from the one before would show."""
    for seed, lengths in enumerate(steps):
        documents = make_documents(lengths, seed=seed)
        loss = model(**to_device(collate(documents)[0], device)).loss
        loss.backward()
        gradients = {name: gradient.cpu() for name, gradient in gradients_of(model).items()}
        assert_same_step((loss.item(), gradients), reference_step(stock, documents))
        model.zero_grad()


def test_the_host_holds_what_the_longest_step_needs_and_no_more(device, blocks):
    stock = tiny(num_hidden_layers=4)
    model = with_memory_options(tiny(num_hidden_layers=4).to(device), seqshard.init_mesh(), offload_activations=True)
    assert_steps_match(model, stock, device, [[30], [50, 20], [41]])
    assert len(blocks) == -(-3 * 70 * 48 * 4 // 2**12)
    assert all(block.is_pinned() == (device.type != "cpu") for block in blocks.values())


@pytest.mark.gpu
@pytest.mark.parametrize("late", ["copies", "compute"])
@pytest.mark.parametrize(
    ("reentrant", "memory_options"),
    [(False, {"offload_activations": 1.0}), (True, {"offload_activations": True}), (False, ALL_MEMORY_OPTIONS)],
    ids=str,
)
def test_either_stream_may_fall_behind(device, monkeypatch, blocks, late, reentrant, memory_options):
    copy = offload.HostPool.copy

    def late_copy(pool, pairs):
        with torch.cuda.stream(pool.stream):
            torch.cuda._sleep(SLEEP_CYCLES)
        return copy(pool, pairs)

    model = with_memory_options(tiny(num_hidden_layers=4).to(device), seqshard.init_mesh(), reentrant, **memory_options)
    if late == "copies":
        monkeypatch.setattr(offload.HostPool, "copy", late_copy)
    else:
        for layer in model.model.layers:
            layer.mlp.register_forward_pre_hook(seqshard.token_wise(lambda *_: torch.cuda._sleep(SLEEP_CYCLES)))
    assert_steps_match(model, tiny(num_hidden_layers=4), device, [[30, 13]] * 3)
    assert blocks


@pytest.mark.gpu
def test_no_memory_option_makes_the_host_wait(device):
    model = with_memory_options(
        tiny(num_hidden_layers=3).to(device, torch.bfloat16), seqshard.init_mesh(), **ALL_MEMORY_OPTIONS
    )

    def watch(module, forward, backward):
        def hook(_, __, output):
            torch.cuda.set_sync_debug_mode(forward)
            output.register_hook(lambda _: torch.cuda.set_sync_debug_mode(backward))

        module.register_forward_hook(seqshard.token_wise(hook))

    watch(model.model.layers[0], "error", "default")
    watch(model.model.norm, "default", "error")
    try:
        model(**to_device(collate(make_documents([30, 13]))[0], device)).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_a_llama_8b_layer_needs_few_hidden_states_with_its_kernels_workspace(device):
    """At 508,000 tokens, 11 of them and that model's weights and gradients are 73 GiB."""
    with torch.device(device):
        model = llama_shaped(4096, layers=3, heads=32).bfloat16()
    with_memory_options(model, seqshard.init_mesh(), tile_tokens=2048, offload_activations=True)

    def peak(tokens):
        batch = to_device(collate(make_documents([tokens]))[0], device)
        torch.cuda.reset_peak_memory_stats()
        model(**batch).loss.backward()
        return torch.cuda.max_memory_allocated()

    peak(64)  # the gradients are there from now on
    assert (peak(2**17) - peak(2**16)) / (2**16 * 4096 * 2) < 11
