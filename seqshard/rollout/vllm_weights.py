"""Replace a vLLM server's weights: through NCCL, from a folder that both sides see, or as a LoRA adapter.

The server is paused meanwhile. That holds the requests in flight, and drops the KV and prefix caches of the old
weights. It also keeps a label, which it reports for every token that it samples, and which a restart resets.
"""

import re
import shutil
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal
from uuid import uuid4

import xxhash
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from seqshard.atomic import replacing
from seqshard.errors import EngineError, reason
from seqshard.notices import say_once
from seqshard.rollout.engine import PolicyWeights
from seqshard.rollout.vllm_client import Client, Server
from seqshard.rollout.vllm_nccl import NcclSender

Way = Literal["auto", "nccl", "folder", "adapter"]
ADAPTER_NAME = "seqshard"
CHUNK_BYTES = 2**30
"""Of one request or file, unless one weight is larger."""
_LABEL = re.compile(r"seqshard-(?P<way>\w+)-(?P<run>\w+)-(?P<count>\d+)-(?P<version>.*)")
_SAME_MODEL = (
    "Start it with the model that is trained, from a checkpoint that is not quantised and has any added tokens, and "
    "with --language-model-only if only the text model trains"
)


@dataclass(frozen=True)
class Served:
    """What a server holds after an update. Rank 0 gives this to the other ranks."""

    server: Server
    way: Way
    run: str
    count: int = 0
    """Of this run's updates. A trainer's version may go back, as when a script resumes."""
    version: str = ""

    @classmethod
    def found(cls, client: Client, server: Server) -> "Served | None":
        """None if no run has updated the server."""
        label: Any = _LABEL.fullmatch(client.label())
        return label and cls(server, label["way"], label["run"], int(label["count"]), label["version"])

    @property
    def label(self) -> str:
        return f"seqshard-{self.way}-{self.run}-{self.count}-{self.version}"

    def check(self, label: str, client: Client) -> None:
        """A later update of this run may have overtaken a request."""
        found = _LABEL.fullmatch(label)
        if found and found["run"] == self.run and int(found["count"]) >= self.count:
            return
        if label == "default":
            cause = "has been restarted. Launch again, which sends the weights anew"
        elif found and found["run"] == self.run:
            cause = "has missed an update. If a proxy hides several servers, use one with --data-parallel-size"
        else:
            cause = "has been updated by another program. Give each run a server of its own, and launch again"
        raise client.error(f"holds the weights {label!r}, not {self.label!r}, so it {cause}.")


class Updater:
    """On rank 0, for one run."""

    def __init__(self, client: Client, way: Way, folder: Path | None, weights: PolicyWeights) -> None:
        self._client, server = client, Server.of(client)
        self._served = Served(server, self._choose(way, server, weights), uuid4().hex[:12])
        self._sender = NcclSender(client, weights.device) if self._served.way == "nccl" else None
        # Only one run at a time has this output folder, so what is found there was left by a killed one.
        owner = xxhash.xxh3_64_hexdigest(bytes(weights.output_dir.resolve()))
        self._folder = (folder or weights.output_dir).resolve() / f"_seqshard-vllm-{owner}"
        self._remove_files = weakref.finalize(self, _remove_updates, self._folder, self._served.run)
        _remove_updates(self._folder)
        say_once(f"The vLLM server at {client.url} samples, and gets the weights by way of: {self._served.way}.")

    def update(self, weights: PolicyWeights, version: str) -> Served:
        if self._served.count:
            self._served.check(self._client.label(), self._client)
        self._served = replace(self._served, count=self._served.count + 1, version=version)
        {"nccl": self._broadcast, "folder": self._reload, "adapter": self._load_adapter}[self._served.way](weights)
        return self._served

    def close(self) -> None:
        self._remove_files()
        if self._sender is not None:
            self._sender.close()

    def _choose(self, way: Way, server: Server, weights: PolicyWeights) -> Way:
        adapter, has_nccl = weights.adapter, server.transfer_backend == "nccl"
        if way == "adapter" and (adapter is None or adapter.obstacle):
            fault = f"vLLM cannot load one that {adapter.obstacle}" if adapter else "the model has none"
            raise EngineError(f"weights is adapter, but {fault}. Set weights to auto, which then sends all of them.")
        if way in ("auto", "adapter") and adapter and not adapter.obstacle:
            self._check_takes(server, adapter.rank, adapter.has_fused_experts)
            return "adapter"
        if way == "nccl" and not has_nccl:
            flag = """--weight-transfer-config '{"backend": "nccl"}'"""
            raise self._client.error(f"does not take weights through NCCL. Start it with {flag}.")
        return way if way != "auto" else "nccl" if has_nccl and weights.device.type == "cuda" else "folder"

    def _check_takes(self, server: Server, rank: int, has_fused_experts: bool) -> None:
        if rank > server.max_lora_rank or has_fused_experts > server.takes_fused_experts:
            allowed = next((one for one in (8, 16, 32, 64, 128, 256, 320) if one >= rank), 512)
            flags = f"--enable-lora --max-lora-rank {allowed}" + " --enable-mixed-moe-lora-format" * has_fused_experts
            raise self._client.error(
                f"cannot take this adapter. Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and {flags}, or set "
                "weights to nccl or folder, which send the merged weights."
            )
        if server.skips_layers:
            raise self._client.error("may skip some of an adapter's layers. Start it without --lora-target-modules.")
        if (found := Served.found(self._client, server)) and found.way != "adapter":
            raise self._client.error("holds an earlier run's weights, not the adapter's base model. Restart it.")

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """After a failure it stays paused until the next run's update, because half a model must not sample."""
        self._client.post("/pause?mode=keep&clear_cache=true")
        self._client.post("/update_weight_version", {"new_version": self._served.label})
        yield
        self._client.post("/resume")

    def _broadcast(self, weights: PolicyWeights) -> None:
        assert self._sender is not None
        chunks = self._chunks(iter(weights))  # which may refuse, and then leaves the server as it is
        with self._paused():
            try:
                self._client.post("/start_weight_update")
            except EngineError as error:
                if "already active" not in str(error):
                    raise
                with suppress(EngineError):  # a killed run's update is incomplete, but this ends it all the same
                    self._client.post("/finish_weight_update")
                self._client.post("/start_weight_update")
            for chunk in chunks:
                self._sender.send(chunk, f"{_SAME_MODEL}.")
            self._client.post("/finish_weight_update", remedy=f"{_SAME_MODEL}.")

    def _reload(self, weights: PolicyWeights) -> None:
        try:
            with self._new_folder() as (staging, path):
                for number, chunk in enumerate(self._chunks(weights)):
                    save_file(chunk, staging / f"model-{number:05}.safetensors", {"format": "pt"})
            call = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
            with self._paused():
                self._client.post("/collective_rpc", call, f"{_SAME_MODEL}. {self._must_see_folder}")
        finally:
            _remove_updates(self._folder)

    def _load_adapter(self, weights: PolicyWeights) -> None:
        adapter = weights.adapter
        assert adapter is not None
        with self._new_folder() as (staging, path):
            adapter.save(staging)
        # In place, so that the requests in flight go on with it. The files stay, as vLLM may evict it and read again.
        request = {"lora_name": ADAPTER_NAME, "lora_path": str(path), "load_inplace": True}
        request["is_3d_lora_weight"] = adapter.has_fused_experts
        with self._paused():
            remedy = f"Start it with the adapter's base model. {self._must_see_folder}"
            self._client.post("/v1/load_lora_adapter", request, remedy)
        _remove_updates(self._folder, keep=path)

    @property
    def _must_see_folder(self) -> str:
        return f"It must see {self._folder.parent} under that path, or else set folder to one that both sides share."

    @contextmanager
    def _new_folder(self) -> Iterator[tuple[Path, Path]]:
        """Where to write, and where that is afterwards."""
        path = self._folder / f"update-{self._served.run}-{self._served.count}"
        try:
            with replacing(path, path.with_suffix(".unfinished")) as staging:
                staging.mkdir(parents=True)
                yield staging, path
        except (OSError, SafetensorError) as error:
            raise EngineError(
                f"The weights for the vLLM server cannot be written in {self._folder.parent} ({reason(error)}). Make "
                "room there, or set folder to another that both sides share."
            ) from None

    def _chunks(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        """Matrices are rounded to the server's dtype. It may keep vectors, such as routing biases, in fp32."""
        chunk, size = dict[str, Tensor](), 0
        for name, weight in weights:
            if weight.ndim > 1 and weight.is_floating_point() and weight.itemsize > self._served.server.dtype.itemsize:
                weight = weight.to(self._served.server.dtype)
            if chunk and size + weight.nbytes > CHUNK_BYTES:
                yield chunk
                chunk, size = {}, 0
            chunk[name], size = weight, size + weight.nbytes
        yield chunk


def _remove_updates(folder: Path, run: str = "[0-9a-f]{12}", keep: Path | None = None) -> None:
    """Only what `Updater` has written."""
    for path in folder.glob("update-*"):
        if path != keep and re.fullmatch(rf"update-{run}-\d+(\.unfinished)?", path.name):
            shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        folder.rmdir()
