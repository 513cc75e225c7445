"""`torch.cuda` and `torch.accelerator`: the devices, the current one, streams, events and random generators."""

import os
import sys
import threading
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch
from weakref import WeakValueDictionary

import torch
import torch._dynamo  # as it is imported, it wants the real classes of streams and events

from tests.support import cuda_attention
from tests.support.placement import is_device
from tests.support.simulated_cuda import counts

_MEMORY_BYTES = 80 * 2**30
# An H100's, whatever the capability.
_SIZES = {
    "total_memory": _MEMORY_BYTES,
    "multi_processor_count": 132,
    "warp_size": 32,
    "memory_clock_rate": 2_619_000,
    "memory_bus_width": 5120,
}
_CUDNN_VERSION = 92400
_HostGenerator = torch.Generator


class _Thread(threading.local):
    def __init__(self):
        self.index, self.streams = 0, {}


_thread = _Thread()
_device_generators = WeakValueDictionary()
_state = SimpleNamespace(machine=None, default_streams=(), user=None)


def index_of(device=None):
    """Of anything that names a CUDA device. With no index, it is the current one."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is None:
        return _thread.index
    if not 0 <= index < _state.machine.devices:
        counts.refuse(f"CUDA error: invalid device ordinal {index}, with {_state.machine.devices} visible")
    return index


def is_cuda(device):
    is_index = isinstance(device, int) and not isinstance(device, bool)
    return is_index or (isinstance(device, str | torch.device) and torch.device(device).type == "cuda")


def to_place(device):
    """`cuda:N` as C++ sees it. Anything else stays as it is."""
    if not is_cuda(device):
        return device
    _state.user = _state.user or os.getpid()
    if _state.user != os.getpid():
        counts.refuse("Cannot re-initialize CUDA in forked subprocess")
    return torch.device("cpu", index_of(device))


def from_place(place):
    return torch.device("cuda", place.index) if is_device(place) else place


class Event:
    def __init__(self, *_, **__):
        self._time = None

    def record(self, stream=None):
        self._time = time.perf_counter()

    def wait(self, stream=None):
        """All work is done by the time that its call returns."""

    def query(self):
        return True

    def synchronize(self):
        counts.sync("Event.synchronize")

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


class Stream:
    cuda_stream = 0

    def __init__(self, device=None, priority=0):
        self.device_index = index_of(device)
        self.device, self._outer = torch.device("cuda", self.device_index), []

    def __enter__(self):
        self._outer.append(_current_stream(self.device))
        _set_stream(self)
        return self

    def __exit__(self, *_):
        _set_stream(self._outer.pop())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def query(self):
        return True

    def is_capturing(self):
        return False

    def synchronize(self):
        counts.sync("Stream.synchronize")


class _DeviceGenerator(_HostGenerator):
    """It draws as the host's generators do, so its numbers are not a GPU's."""

    device = None


class _GeneratorType(type):
    def __call__(cls, device="cpu"):
        if not is_cuda(device):
            return _HostGenerator(device)
        generator = _DeviceGenerator()
        generator.device = torch.device("cuda", index_of(device))
        _device_generators[generator._cdata] = generator
        return generator

    def __instancecheck__(cls, instance):
        return isinstance(instance, _HostGenerator)


class Generator(metaclass=_GeneratorType):
    """Stands as `torch.Generator`."""


def is_device_generator(generator):
    """An operator is handed another Python object than its caller had."""
    return generator._cdata in _device_generators


def default_generator(device=None):
    return torch.cuda.default_generators[index_of(device)]


def with_capability(capability):
    """Within the block, the devices are of another generation."""
    return patch.object(_state, "machine", replace(_state.machine, capability=capability))


def _set_device(device):
    if not (isinstance(device, int) and device < 0):
        _thread.index = index_of(device)


@contextmanager
def _current_device(device):
    previous = _thread.index
    _set_device(device)
    try:
        yield
    finally:
        _thread.index = previous


def _default_stream(device=None):
    return _state.default_streams[index_of(device)]


def _current_stream(device=None):
    return _thread.streams.get(index_of(device)) or _default_stream(device)


def _set_stream(stream):
    _thread.streams[stream.device_index] = stream


def _properties(device=None):
    index_of(device)
    major, minor = _state.machine.capability
    return SimpleNamespace(name=_state.machine.device_name, major=major, minor=minor, **_SIZES)


def _seed_all(seed):
    for generator in torch.cuda.default_generators:
        generator.manual_seed(seed)


def _nothing(*_, **__):
    """No memory is cached or measured, and there is no driver to start."""


def install(machine):
    _state.machine = machine
    _state.default_streams = [Stream(index) for index in range(machine.devices)]
    shared = {
        "is_available": lambda: True,
        "device_count": lambda: machine.devices,
        "current_stream": _current_stream,
        "set_stream": _set_stream,
        "synchronize": lambda device=None: counts.sync("synchronize"),
        "empty_cache": _nothing,
        "reset_peak_memory_stats": _nothing,
    }
    accelerator = {
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "current_device_index": index_of,
        "set_device_index": _set_device,
        "device_index": _current_device,
        "get_memory_info": lambda device=None: (_MEMORY_BYTES, _MEMORY_BYTES),
    }
    random = {
        "manual_seed": lambda seed: default_generator().manual_seed(seed),
        "manual_seed_all": _seed_all,
        "initial_seed": lambda: default_generator().initial_seed(),
        "get_rng_state": lambda device=None: default_generator(device).get_state(),
        "set_rng_state": lambda new_state, device=None: default_generator(device).set_state(new_state),
    }
    cuda = {
        "init": _nothing,
        "_lazy_init": _nothing,
        "_initialized": True,  # activation checkpointing restores the device's generator only if this is set
        "memory_stats_as_nested_dict": lambda device=None: {},
        "current_device": index_of,
        "set_device": _set_device,
        "device": _current_device,
        "Event": Event,
        "Stream": Stream,
        "stream": lambda stream: stream or nullcontext(),
        "default_stream": _default_stream,
        "is_current_stream_capturing": lambda: False,
        "set_sync_debug_mode": counts.set_sync_debug_mode,
        "get_device_properties": _properties,  # the name, the capability and bf16 support are read from it
        "mem_get_info": accelerator["get_memory_info"],
        "default_generators": tuple(Generator(index) for index in range(machine.devices)),
    }
    vars(torch.accelerator).update(shared | accelerator)
    vars(torch.cuda).update(shared | random | cuda)
    vars(torch.cuda.random).update(random, device_count=shared["device_count"])
    torch.cuda.memory.memory_stats_as_nested_dict = cuda["memory_stats_as_nested_dict"]
    torch.Event, torch.Stream, torch.Generator = Event, Stream, Generator
    torch.backends.cudnn.version = lambda: _CUDNN_VERSION
    torch.backends.cuda.can_use_cudnn_attention = cuda_attention.can_use_cudnn_attention
    _forget_that_there_was_no_gpu()


def _forget_that_there_was_no_gpu():
    """A rank is forked from a server that has imported these."""
    torch.get_device_module.cache_clear()
    for name in ("transformers.utils.import_utils", "accelerate.utils.imports"):
        for function in vars(sys.modules[name]).values() if name in sys.modules else ():
            if hasattr(function, "cache_clear"):
                function.cache_clear()
