"""Scratch memory, copies for each device, and that the logical devices would show a mistake."""

import os
import sys
import threading
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from seqshard.mixers.attention import flash_attn
from seqshard.mixers.attention.kernels import plan_calls
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.recurrent.fla import fla_convolution, fla_delta_rule
from seqshard.mixers.recurrent.halo import Halo
from seqshard.parallel import devices as module
from seqshard.parallel.devices import on_device, scratch
from seqshard.parallel.documents import find_documents
from seqshard.parallel.layout import Layout
from seqshard.parallel.mesh import init_mesh
from tests.support.devices import (
    LOGICAL,
    PATIENCE,
    current_index,
    in_threads,
    logical_devices,
    matmuls_as_launches,
    two_devices,  # noqa: F401
)


@pytest.fixture(autouse=True)
def no_slots_yet():
    module._slots.clear()


def borrowed(device, *shape, dtype=torch.float32):
    """The result stays referenced, so that equal addresses mean one allocation."""
    with scratch(torch.empty(0, dtype=dtype, device=device), *shape) as buffer:
        assert (buffer.shape, buffer.dtype, buffer.device) == (shape, dtype, torch.device(device))
        assert buffer.is_contiguous()
        return buffer.fill_(1)


def test_logical_devices_refuse_what_gpus_refuse():
    with logical_devices():
        first, second = (torch.tensor([[1.0, 2.0]], device=device) for device in LOGICAL)
        assert (first + second.to(first.device)).tolist() == [[2, 4]]
        for other in (second, second.sum(), first.cpu()):
            with pytest.raises(RuntimeError, match="all tensors on one device"):
                first + other
        with matmuls_as_launches(), pytest.raises(RuntimeError, match="while device 0 was current"):
            second @ second.T


def test_a_device_is_current_only_in_its_block_and_thread(devices):
    with pytest.raises(KeyError), on_device(devices[1]):
        assert current_index(devices[1]) == 1
        assert in_threads(partial(current_index, devices[1])) == [0]
        raise KeyError
    assert current_index(devices[1]) == 0


def test_scratch_asked_for_small_large_and_small_again(devices):
    small, large, again = (borrowed(devices[1], *shape) for shape in ((2, 3), (50, 7), (2, 3)))
    assert small.data_ptr() != large.data_ptr() == again.data_ptr()
    assert borrowed(devices[1], 7, 100, dtype=torch.bfloat16).data_ptr() == large.data_ptr()
    assert borrowed(devices[1], 50, 7, dtype=torch.float64).data_ptr() != large.data_ptr()
    borrowed(devices[1], 0, 7)


def test_scratch_on_device_0_device_1_and_device_0(devices):
    first, second, third = borrowed(devices[0], 4), borrowed(devices[1], 9), borrowed(devices[0], 4)
    assert first.data_ptr() == third.data_ptr() != second.data_ptr()


@pytest.mark.parametrize("indices", [(0, 0), (0, 1), (0, 1, 0, 1)], ids=str)
def test_threads_create_and_use_slots_at_the_same_moment(devices, indices, monkeypatch):
    barrier, slot_class, made = threading.Barrier(len(indices), timeout=PATIENCE), module._Slot, []

    def new_slot():
        barrier.wait()  # each has found no slot, and none has stored one
        made.append(slot := slot_class())
        return slot

    def use(number, device):
        kept = []
        for _ in range(2):
            with scratch(torch.empty(0, device=device), 5) as buffer:
                for turn in range(len(indices)):
                    if turn == number:
                        buffer.fill_(number)
                    barrier.wait()
                kept.append((buffer, buffer.tolist()))
                barrier.wait()
            barrier.wait()
        return kept

    monkeypatch.setattr(module, "_Slot", new_slot)
    results = in_threads(*(partial(use, number, devices[index]) for number, index in enumerate(indices)))
    for number, (index, kept) in enumerate(zip(indices, results, strict=True)):
        assert [(buffer.device, values) for buffer, values in kept] == [(devices[index], [number] * 5)] * 2
    # One slot served each device, and in each round one of its threads had it: the devices share no lock.
    slots = sorted(slot.memory.data_ptr() for slot in made if slot.memory is not None)
    assert len(slots) == len(set(indices))
    for buffers in zip(*results, strict=True):
        assert sorted(buffer.data_ptr() for buffer, _ in buffers if buffer.data_ptr() in slots) == slots


def test_large_scratch_is_let_go_after_use(monkeypatch):
    monkeypatch.setattr(module, "KEPT_BYTES", 40)
    at_limit = weakref.ref(borrowed("cpu", 10).untyped_storage())
    assert at_limit() is not None
    larger = weakref.ref(borrowed("cpu", 11).untyped_storage())
    assert at_limit() is larger() is None


def test_scratch_from_inference_mode_serves_training():
    with torch.inference_mode():
        first = borrowed("cpu", 4)
    assert not module._slots[first.device].memory.is_inference()
    assert borrowed("cpu", 4).data_ptr() == first.data_ptr()


def test_a_slot_serves_one_stream_after_another(monkeypatch):
    slot, streams = module._Slot(), iter(["default", "default", "side", "side"])
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: next(streams))
    first, second, third, fourth = (slot.grown_to(4, torch.device("meta")) for _ in range(4))
    assert first is second is not third is fourth


def test_other_libraries_kernels_are_launched_on_their_tensors_device(devices, monkeypatch):
    """Also without a map, when no layer has selected it."""
    seen, states = [], torch.zeros(3, 1, 8, device=devices[1])

    def kernel(first, *args, **kwargs):
        seen.append(current_index(first.device))
        return first, None

    names = ("flash_attn_varlen_func", "causal_conv1d", "chunk_gated_delta_rule", "FLACPContext")
    for library in ("flash_attn", "fla.modules.causal_conv1d", "fla.ops.cp", "fla.ops.gated_delta_rule"):
        monkeypatch.setitem(sys.modules, library, SimpleNamespace(**dict.fromkeys(names, kernel)))
    halo = Halo(Layout.cut(find_documents((1, 3)), init_mesh(), devices[1]), 3)
    monkeypatch.setattr(flash_attn, "_varlen_function", flash_attn._varlen_function.__wrapped__)  # or it keeps ours
    flash_attn.flash_attention(2, *[states] * 3, plan_calls("flash", halo.pieces, Scoring(1.0), 8), Scoring(1.0))
    fla_convolution(states, states, halo.pieces)
    fla_delta_rule(*[states] * 3, *[states[..., 0]] * 2, halo)
    assert seen == [1, 1, 1]


@pytest.mark.slow
def test_a_compiled_graph_takes_no_slot(device):
    def doubled(values):
        with on_device(values.device), scratch(values, 3) as buffer:
            return buffer.copy_(values) * 2

    assert torch.compile(doubled, backend="eager")(torch.ones(3, device=device)).tolist() == [2, 2, 2]
    assert not module._slots


def test_tensors_without_data_get_no_slot():
    borrowed("meta", 4)
    with FakeTensorMode():
        borrowed("cpu", 4)
    assert not module._slots


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_no_slot_that_is_locked():
    with scratch(torch.empty(0), 4):
        if not (child := os.fork()):
            os._exit(len(module._slots))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.gpu
def test_another_stream_gets_other_scratch():
    first = borrowed("cuda:0", 4)
    with torch.cuda.stream(torch.cuda.Stream(0)):
        assert borrowed("cuda:0", 4).data_ptr() != first.data_ptr()
