"""Send weights to a vLLM server's workers through its NCCL backend, without vLLM in the trainer's environment.

vLLM documents this for foreign trainers: the sender is rank 0 of a communicator whose unique id goes over HTTP, all
ranks warm it up with an all-reduce of one float, and each weight that `/update_weights` names is one broadcast.
"""

import base64
import ctypes
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, wait
from typing import Any

import torch
from torch import Tensor

from seqshard.errors import EngineError, reason
from seqshard.rollout.engine import in_background
from seqshard.rollout.vllm_client import Client

# nccl.h's numbers.
_SUM = 0
_TYPES = {
    torch.int8: 0,
    torch.uint8: 1,
    torch.int32: 2,
    torch.int64: 4,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
}
_REMEDY = "Give the server GPUs of its own and the trainer's version of NCCL, or set weights to folder."


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


def load_nccl(device: torch.device) -> Any:
    """The library that torch has loaded. Its own bindings cannot abort a communicator whose peer has died."""
    if device.type != "cuda":
        raise EngineError(f"NCCL sends weights from a GPU, and this run is on {device.type}. Set weights to folder.")
    try:
        return ctypes.CDLL("librccl.so.1" if torch.version.hip else "libnccl.so.2")
    except OSError as error:
        raise EngineError(f"NCCL cannot be loaded ({reason(error)}). Install it, or set weights to folder.") from None


class NcclSender:
    def __init__(self, client: Client, device: torch.device) -> None:
        self._client, self._device, self._nccl = client, device, load_nccl(device)
        self._communicator, unique = ctypes.c_void_p(), _UniqueId()
        with client.reading("/get_world_size"):
            size = 1 + client.get("/get_world_size")["world_size"]
        self._call("ncclGetUniqueId", ctypes.byref(unique))

        def join() -> None:
            self._call("ncclCommInitRank", ctypes.byref(self._communicator), size, unique, 0)
            self._run("ncclAllReduce", torch.zeros(1, dtype=torch.float32, device=device), _SUM)

        encoded = base64.b64encode(bytes(unique)).decode()
        info = {"nccl_unique_id_b64": encoded, "rank_offset": 1, "world_size": size, "packed": False}
        self._together(join, "/init_weight_transfer_engine", {"init_info": info}, _REMEDY)

    def send(self, weights: dict[str, Tensor], remedy: str) -> None:
        """Between `/start_weight_update` and `/finish_weight_update`. The device holds one weight at a time."""
        weights = {name: one if one.dtype in _TYPES else one.to(torch.uint8) for name, one in weights.items()}
        info = {
            "names": list(weights),
            "dtype_names": [str(one.dtype).removeprefix("torch.") for one in weights.values()],
            "shapes": [list(one.shape) for one in weights.values()],
        }

        def broadcast() -> None:
            for one in weights.values():
                self._run("ncclBroadcast", one.to(self._device), 0)

        self._together(broadcast, "/update_weights", {"update_info": info}, remedy)

    def close(self) -> None:
        """Also ends a collective that waits for a worker which has given up."""
        communicator, self._communicator = self._communicator, ctypes.c_void_p()
        if communicator:
            wait([in_background(lambda: self._nccl.ncclCommAbort(communicator))], timeout=10)

    def _together(self, collectives: Callable[[], None], path: str, body: Any, remedy: str) -> None:
        """The workers enter the collectives within the request, so either side may wait for one that has failed."""

        def on_device() -> None:
            torch.get_device_module(self._device).set_device(self._device)  # each thread has its own
            collectives()

        sides = in_background(lambda: self._client.post(path, body, remedy)), in_background(on_device)
        done, pending = wait(sides, self._client.timeout, FIRST_EXCEPTION)
        errors = [error for side in sides if side in done and (error := side.exception())]
        if errors or pending:
            self.close()
            raise errors[0] if errors else self._client.error(f"has not received weights in time. {_REMEDY}")

    def _run(self, collective: str, tensor: Tensor, operation_or_root: int) -> None:
        """In place, on the default stream."""
        address, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        self._call(
            collective, address, address, count, _TYPES[tensor.dtype], operation_or_root, self._communicator, None
        )
        torch.get_device_module(self._device).synchronize(self._device)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._nccl, name)(*arguments):
            raise self._client.error(f"got no weights, as {name} gave error {status} (see NCCL_DEBUG=WARN). {_REMEDY}")
