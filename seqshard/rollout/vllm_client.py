"""HTTP to a vLLM server, and what that server says of itself.

Every request has its own connection, which follows no proxy and no redirect, so the API key goes nowhere else.
"""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

import torch

from seqshard.errors import EngineError, one_line, reason, shortened
from seqshard.servers import KEY_VARIABLE

_NEEDS_DEV_MODE = "Start vLLM 0.36 or later with VLLM_SERVER_DEV_MODE=1, and give the URL without /v1."


class Client:
    """Any number of threads may use one."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url, self.timeout, self._parts = url, timeout, urlsplit(url)
        self._sockets: set[socket.socket] = set()
        self._is_closed = False

    def error(self, fault: str) -> EngineError:
        return EngineError(one_line(f"The vLLM server at {self.url} {fault}"))

    def timed_out(self, what: str) -> EngineError:
        return self.error(
            f"has not answered {what} for {self.timeout:g} s. It hangs, is paused or is overloaded: see its log, and "
            "restart it or raise timeout."
        )

    def get(self, path: str) -> Any:
        return self._call("GET", path, None, "", self.timeout)

    def post(self, path: str, body: Any = None, remedy: str = "", *, is_timed: bool = True) -> Any:
        """Gives the reply's JSON, or its text. `remedy` is for a refusal. The caller may keep the time itself."""
        return self._call("POST", path, json.dumps(body or {}).encode(), remedy, self.timeout if is_timed else None)

    def label(self) -> str:
        """Of the weights that the server holds."""
        with self.reading("/weight_info"):
            return str(self.get("/weight_info")["weight_version"])

    def close(self) -> None:
        """Ends the requests in flight, which vLLM then drops too."""
        self._is_closed = True
        for one in self._sockets.copy():
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """Around code that takes a reply apart."""
        try:
            yield
        except (LookupError, TypeError, AttributeError, ValueError, StopIteration) as error:
            raise self.error(
                f"answered {path} otherwise than vLLM does ({type(error).__name__}: {_hidden(reason(error))}). Check "
                "that the URL is that of vLLM 0.36 or later."
            ) from None

    def _call(self, method: str, path: str, body: bytes | None, remedy: str, timeout: float | None) -> Any:
        route, headers = path.partition("?")[0], {"Content-Type": "application/json"}
        if key := _key():
            if not (key.isascii() and key.isprintable()):  # http.client would quote it
                raise EngineError(f"{KEY_VARIABLE} has a character that a header cannot hold. Set it to the plain key.")
            headers["Authorization"] = f"Bearer {key}"
        try:
            with self._connection(timeout) as connection:
                connection.request(method, self._parts.path + path, body, headers)
                reply = connection.getresponse()
                text = reply.read().decode(errors="replace")
        except TimeoutError:
            raise self.timed_out(route) from None
        except (OSError, HTTPException) as error:
            raise self.error(
                f"cannot be reached, or broke off its reply to {route} ({_hidden(reason(error))}). Check the URL and "
                "the server's log, start it if it is down, and launch again once its /health answers."
            ) from None
        content: Any = text
        with suppress(ValueError):
            content = json.loads(text)
        if reply.status != HTTPStatus.OK:
            raise self._refusal(route, reply.status, content, remedy)
        return content

    @contextmanager
    def _connection(self, timeout: float | None) -> Iterator[HTTPConnection]:
        kind = HTTPSConnection if self._parts.scheme == "https" else HTTPConnection
        connection = kind(self._parts.netloc, timeout=self.timeout)
        connection.connect()
        self._sockets.add(own := connection.sock)
        try:
            if self._is_closed:
                raise ConnectionAbortedError("the request was cancelled")
            own.settimeout(timeout)
            yield connection
        finally:
            self._sockets.discard(own)
            connection.close()

    def _refusal(self, route: str, status: int, content: Any, remedy: str) -> EngineError:
        if status == HTTPStatus.UNAUTHORIZED:
            return self.error(f"wants {'another' if _key() else 'an'} API key. Set {KEY_VARIABLE} to it on all ranks.")
        for name in ("error", "message", "detail"):
            content = content.get(name, content) if isinstance(content, dict) else content
        if status == HTTPStatus.NOT_FOUND and content == "Not Found":
            needs = "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1." if "lora" in route else _NEEDS_DEV_MODE
            return self.error(f"has no {route}. {needs}")
        said = shortened(_hidden(" ".join(str(content).split())), 400).rstrip(".")
        return self.error(f"answered {route} with status {status} ({said}). {remedy or 'See its log.'}")


def _key() -> str:
    """Read for each request, so that no object holds it."""
    return os.environ.get(KEY_VARIABLE, "").strip()


def _hidden(text: str) -> str:
    return text.replace(_key(), "[the API key]") if _key() else text


@dataclass(frozen=True)
class Server:
    """How it was started."""

    model: str
    max_model_len: int
    dtype: torch.dtype
    logprobs_mode: str
    transfer_backend: str | None
    max_lora_rank: int
    """0 if it takes no adapters."""
    takes_fused_experts: bool
    """In an adapter."""
    skips_layers: bool
    """Of an adapter, without a word."""

    @classmethod
    def of(cls, client: Client) -> "Server":
        with client.reading("/v1/models"):
            card = next(one for one in client.get("/v1/models")["data"] if one["parent"] is None)
            name, length = card["id"], int(card["max_model_len"])
        with client.reading("/server_info"):
            config = client.get("/server_info?config_format=json")["vllm_config"]
            model, lora = config["model_config"], config["lora_config"] or {}
            return cls(
                name,
                length,
                getattr(torch, model["dtype"].removeprefix("torch.")),
                model["logprobs_mode"],
                (config["weight_transfer_config"] or {}).get("backend"),
                lora.get("max_lora_rank", 0),
                lora.get("enable_mixed_moe_lora_format", False),
                lora.get("target_modules") is not None,
            )
