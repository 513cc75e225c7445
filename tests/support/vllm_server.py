"""A stand-in for `vllm serve` on 127.0.0.1, after vLLM 0.36's source. It shares no code with the product.

It samples from a stock model, and takes weights only by the names and shapes that `save_pretrained` writes. It is
stricter than vLLM in that an unknown field is an error. Run it in the test's process, and give the ranks its `url`:

    with serving(model, folder) as server:
        engine = VLLMEngine(server.url)
"""

import base64
import copy
import ctypes
import json
import re
import shutil
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import parse_qsl, urlsplit

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from safetensors.torch import load_file, save_file
from transformers import TopKLogitsWarper, TopPLogitsWarper

NAME = "the/model"
_NCCL_TYPES = {7: torch.float32, 9: torch.bfloat16, 4: torch.int64}
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_NEUTRAL |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Completion(Strict):
    model: str | None = None
    prompt: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=1)] = 16
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    logprobs: int | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=4)] = []
    stop_token_ids: Annotated[list[int], Field(max_length=128)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool = True
    watermarking: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    return_weight_versions: bool = False


class InitInfo(Strict):
    nccl_unique_id_b64: str
    rank_offset: Literal[1]
    world_size: int
    packed: Literal[False] = False


class UpdateInfo(Strict):
    names: list[str]
    dtype_names: list[str]
    shapes: list[list[int]]


class Refused(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


class FakeVLLM:
    """`tamper(route, reply)` may change a reply, raise `Refused`, or block. `requests` has each (route, body)."""

    def __init__(
        self,
        model,
        folder,
        tokenizer=None,
        *,
        logprobs_mode="processed_logprobs",
        max_model_len=4096,
        dtype="torch.float32",
        nccl=False,
        max_lora_rank=0,
        mixed_moe_lora=False,
        lora_target_modules=None,
        dev_mode=True,
        api_key=None,
        defaults=None,
    ):
        self.folder, self.tokenizer, self._kind = Path(folder) / "vllm-server", tokenizer, type(model)
        self.logprobs_mode, self.max_model_len, self.dtype, self.nccl = logprobs_mode, max_model_len, dtype, nccl
        self.max_lora_rank, self.mixed_moe_lora, self.lora_targets = max_lora_rank, mixed_moe_lora, lora_target_modules
        self.dev_mode, self.api_key, self.defaults = dev_mode, api_key, defaults or {}
        model.save_pretrained(self.folder)
        self._first, self._first_model = load_file(self.folder / "model.safetensors"), copy.deepcopy(model).eval()
        self._first = {name: one.clone() for name, one in self._first.items()}
        self.tamper, self.requests, self.turn = None, [], threading.Condition()
        self._link = None
        self.restart()

    def restart(self):
        self.model, self.weights, self.adapters, self.label = self._first_model, self._first, {}, "default"
        self.is_paused, self._incoming, self._prefix_cache = False, None, {}

    def bodies(self, route="/v1/completions"):
        return [body for path, body in self.requests if path == route]

    def answer(self, method, route, query, body, headers):
        if self.api_key and route.startswith("/v1") and headers["Authorization"] != f"Bearer {self.api_key}":
            return 401, {"error": "Unauthorized"}
        handler = getattr(self, f"_{method}{route.replace('/', '_')}", None)
        is_on = self.max_lora_rank if "lora" in route else self.dev_mode or route.startswith("/v1")
        if handler is None or not is_on:
            return 404, {"detail": "Not Found"}
        self.requests.append((route, body))
        try:
            reply = handler(**query, **body)
            changed = self.tamper and self.tamper(route, reply)
            return 200, reply if changed is None else changed
        except Exception as error:
            status = 400 if isinstance(error, ValidationError) else getattr(error, "status", 500)
            message = getattr(error, "message", None) or repr(error)
            return status, {"error": {"message": message, "type": "Error", "param": None, "code": status}}

    def _get_v1_models(self):
        adapters = [{"id": name, "parent": NAME, "max_model_len": None} for name in self.adapters]
        return {"data": [{"id": NAME, "root": NAME, "parent": None, "max_model_len": self.max_model_len}, *adapters]}

    def _get_server_info(self, config_format="text"):
        lora = {"max_lora_rank": self.max_lora_rank, "enable_mixed_moe_lora_format": self.mixed_moe_lora}
        lora["target_modules"] = self.lora_targets
        config = {
            "model_config": {"dtype": self.dtype, "logprobs_mode": self.logprobs_mode},
            "lora_config": lora if self.max_lora_rank else None,
            "weight_transfer_config": {"backend": "nccl"} if self.nccl else None,
        }
        return {"vllm_config": config if config_format == "json" else str(config)}

    def _get_weight_info(self):
        return {"weight_version": self.label}

    def _get_get_world_size(self):
        return {"world_size": 1}

    def _post_update_weight_version(self, new_version):
        assert isinstance(new_version, str)
        self.label = new_version
        return {"success": True, "new_version": new_version}

    def _post_pause(self, mode="abort", clear_cache="true"):
        assert mode == "keep", "the other modes end or refuse the requests of other replicas"
        with self.turn:
            self.is_paused = True
            if clear_cache == "true":
                self._prefix_cache.clear()
        return {"status": "paused"}

    def _post_resume(self):
        with self.turn:
            self.is_paused = False
            self.turn.notify_all()
        return {"status": "resumed"}

    def _load(self, weights):
        """vLLM wants every weight, and ignores a tied head."""
        assert self.is_paused, "weights changed under the running requests"
        shapes = [{name: list(one.shape) for name, one in some.items()} for some in (weights, self._first)]
        if wrong := sorted(name for name in {*weights, *self._first} if shapes[0].get(name) != shapes[1].get(name)):
            raise Refused(500, f"There is no module or parameter named {wrong[0]!r} of shape {shapes[0].get(wrong[0])}")
        self.weights = {name: one.clone() for name, one in weights.items()}
        (self.folder / "model.safetensors").unlink()
        save_file(self.weights, self.folder / "model.safetensors", {"format": "pt"})
        self.model = self._kind.from_pretrained(self.folder, attn_implementation="eager", dtype=torch.float32)

    def _post_collective_rpc(self, method, kwargs):
        assert method == "reload_weights"
        assert kwargs.keys() == {"weights_path"}
        if not (files := sorted(Path(kwargs["weights_path"]).glob("*.safetensors"))):
            raise Refused(500, f"Cannot find any model weights with `{kwargs['weights_path']}`")
        self._load({name: one for file in files for name, one in load_file(file).items()})
        return {"results": [None]}

    def _post_v1_load_lora_adapter(self, lora_name, lora_path, load_inplace=False, is_3d_lora_weight=False):
        from peft import PeftModel

        if lora_name in self.adapters and not load_inplace:
            raise Refused(400, f"The lora adapter '{lora_name}' has already been loaded.")
        config = json.loads((Path(lora_path) / "adapter_config.json").read_text())
        saved = load_file(Path(lora_path) / "adapter_model.safetensors")
        assert config["r"] <= self.max_lora_rank
        assert not (config["modules_to_save"] or config["use_dora"]) and config["bias"] == "none"
        assert all(name.endswith((".lora_A.weight", ".lora_B.weight")) for name in saved)
        assert is_3d_lora_weight == any(".experts.lora_A" in name for name in saved) <= self.mixed_moe_lora
        # vLLM finds a layer by its name in the checkpoint. The tests' random values tell which one that is.
        own = {float(one.sum()): name.removesuffix(".weight") for name, one in self.model.state_dict().items()}
        renamed, patterns = {}, {"rank_pattern": {}, "alpha_pattern": {}}
        for name, values in saved.items():
            layer = name.removeprefix("base_model.model.").rsplit(".", 2)[0].removesuffix(".base_layer")
            assert any(one.startswith(f"{layer}.") for one in self._first), f"the checkpoint has no {layer}"
            found = layer if layer.endswith(".experts") else own[float(self.weights[f"{layer}.weight"].sum())]
            renamed[name.replace(layer, found)] = values
            # The patterns go by those names too, and the file's first match counts.
            part = (".gate_up_proj" if ".base_layer." in name else ".down_proj") * layer.endswith(".experts")
            for kind, exact in patterns.items():
                for key in [key for key in config[kind] if re.match(rf"(.*\.)?({key})$", layer + part)][:1]:
                    exact[found.replace("block_sparse_moe", "mlp") + part] = config[kind][key]
        shutil.copytree(lora_path, copied := self.folder.with_name("vllm-adapter"), dirs_exist_ok=True)
        (copied / "adapter_config.json").write_text(json.dumps(config | patterns))
        save_file(renamed, copied / "adapter_model.safetensors")
        adapted = PeftModel.from_pretrained(copy.deepcopy(self.model), copied).eval()
        self.adapters[lora_name] = adapted
        return f"Success: LoRA adapter '{lora_name}' added successfully."

    def _post_init_weight_transfer_engine(self, init_info):
        assert self.nccl, "Weight transfer not configured."
        info = InitInfo(**init_info)
        unique = base64.b64decode(info.nccl_unique_id_b64, validate=True)
        assert (info.world_size, len(unique)) == (2, 128)
        self.close_link()
        with socket.create_connection(("127.0.0.1", int.from_bytes(unique[:2])), timeout=20) as link:
            self._link = link.makefile("rb")
        self._receive("ncclAllReduce", [1], torch.float32)
        return {"message": "Weight transfer initialized"}

    def close_link(self):
        if self._link is not None:
            self._link.close()

    def _receive(self, collective, shape, dtype):
        tensor = torch.empty(shape, dtype=dtype)
        name, count, kind = json.loads(self._link.readline())
        assert (name, count, _NCCL_TYPES[kind]) == (collective, tensor.numel(), dtype), "NCCL would hang"
        self._link.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
        return tensor

    def _post_start_weight_update(self):
        assert self._incoming is None, "start_weight_update called while a weight update is already active."
        self._incoming = {}
        return {"message": "Weight update started"}

    def _post_update_weights(self, update_info):
        assert self._incoming is not None, "start_weight_update must be called before update_weights."
        info, incoming, self._incoming = UpdateInfo(**update_info), self._incoming, None
        for name, dtype, shape in zip(info.names, info.dtype_names, info.shapes, strict=True):
            incoming[name] = self._receive("ncclBroadcast", shape, getattr(torch, dtype))
            assert name in self._first, f"There is no module or parameter named {name!r}"
        self._incoming = incoming
        return {"message": "Weights updated"}

    def _post_finish_weight_update(self):
        assert self._incoming is not None, "finish_weight_update called without a matching start_weight_update."
        incoming, self._incoming = self._incoming, None
        self._load(incoming)
        return {"message": "Weight update finished"}

    def _post_v1_completions(self, **body):
        request = Completion(**body)
        if request.model not in (None, NAME, *self.adapters):
            raise Refused(404, f"The model `{request.model}` does not exist.")
        if len(request.prompt) + request.max_tokens > self.max_model_len:
            raise Refused(400, f"This model's maximum context length is {self.max_model_len} tokens.")
        if max(request.prompt) >= self.model.config.get_text_config().vocab_size:
            raise Refused(400, f"Token id {max(request.prompt)} is out of vocabulary")
        given = {name: value for name in _NEUTRAL if (value := getattr(request, name)) is not None}
        sampling, eos = _NEUTRAL | self.defaults | given, self.model.generation_config.eos_token_id
        assert all(sampling[name] == _NEUTRAL[name] for name in list(_NEUTRAL)[3:]), "a penalty has leaked in"
        stops = {*request.stop_token_ids, *(() if request.ignore_eos else eos if isinstance(eos, list) else [eos])}
        generator = torch.Generator().manual_seed(request.seed or 0)
        tokens, log_probs, spans, ending, cause = [], [], [], "length", None
        while ending == "length" and len(tokens) < min(request.max_tokens, self.defaults.get("max_tokens", 2**31)):
            label, logits = self._step(request, request.prompt + tokens)
            token, log_prob = self._choose(logits, request.logit_bias or {}, sampling, generator)
            if not spans or spans[-1]["version"] != label:
                spans.append({"version": label, "start": len(tokens)})
            tokens.append(token)
            log_probs.append(log_prob)
            spans[-1]["end"] = len(tokens)
            skips = request.skip_special_tokens is not False
            text = self.tokenizer.decode(tokens, skip_special_tokens=skips) if request.stop else ""
            cause = next((one for one in request.stop if one in text), token if token in stops else None)
            ending = "length" if cause is None else "stop"
        choice = {
            "index": 0,
            "text": "",
            "logprobs": None if request.logprobs is None else {"token_logprobs": log_probs},
            "finish_reason": ending,
            "stop_reason": cause,
            "token_ids": tokens if request.return_token_ids else None,
            "prompt_token_ids": request.prompt if request.return_token_ids else None,
            "weight_versions": spans if request.return_weight_versions else None,
        }
        return {"object": "text_completion", "model": request.model, "choices": [choice]}

    @torch.no_grad()
    def _step(self, request, ids):
        """Requests take turns, a token at a time. As in vLLM, only a reset frees them of the old weights' caches."""
        with self.turn:
            self.turn.wait_for(lambda: not self.is_paused)
            model, key = self.adapters.get(request.model, self.model), (request.model, *ids)
            if key not in self._prefix_cache:
                self._prefix_cache[key] = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].clone()
            return self.label, self._prefix_cache[key]

    def _choose(self, logits, biases, sampling, generator):
        scores = logits.clone()
        for token, bias in biases.items():
            scores[int(token)] += min(100, max(-100, bias))
        if temperature := sampling["temperature"]:
            scores = scores[None] / max(temperature, 0.01)
            scores = TopKLogitsWarper(sampling["top_k"])(None, scores) if sampling["top_k"] > 0 else scores
            scores = (TopPLogitsWarper(sampling["top_p"])(None, scores) if sampling["top_p"] < 1 else scores)[0]
        token = int(torch.multinomial(scores.softmax(0), 1, generator=generator) if temperature else scores.argmax())
        reported = scores if self.logprobs_mode.startswith("processed") else logits
        return token, float((reported.log_softmax(0) if self.logprobs_mode.endswith("logprobs") else reported)[token])


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts, text = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        assert not text or self.headers["Content-Type"] == "application/json"
        request = self.command.lower(), parts.path, dict(parse_qsl(parts.query)), json.loads(text or "{}")
        status, reply = self.server.vllm.answer(*request, self.headers)
        # Bytes from `tamper` are the start of a reply that breaks off.
        is_cut = isinstance(reply, bytes)
        content = reply if is_cut else (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        with suppress(OSError):  # the client has given up
            self.send_response(status)
            self.send_header("Content-Length", str(len(content) + is_cut))
            self.end_headers()
            self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *args):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextmanager
def serving(model, folder, tokenizer=None, **flags):
    """`model` is a stock one without an adapter. Stop strings need the `tokenizer`. `server.kill()` ends it early."""
    vllm = FakeVLLM(model, folder, tokenizer, **flags)
    with _Server(("127.0.0.1", 0), _Handler) as http:
        http.vllm, vllm.url = vllm, f"http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        vllm.kill = lambda: (http.shutdown(), http.server_close())
        try:
            yield vllm
        finally:
            vllm._post_resume()
            vllm.close_link()
            http.shutdown()


class FakeNccl:
    """libnccl's functions as ctypes calls them, for host memory and a communicator of two ranks over loopback."""

    def __init__(self, device):
        self._listener = self._link = None

    def ncclGetUniqueId(self, unique):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(20)
        assert ctypes.sizeof(unique._obj) == 128
        # Zeros follow, at which a C string would end.
        ctypes.memmove(unique, self._listener.getsockname()[1].to_bytes(2) + bytes(125) + b"!", 128)
        return 0

    def ncclCommInitRank(self, communicator, size, unique, rank):
        assert (size, rank, bytes(unique)[-1:]) == (2, 0, b"!")
        with self._listener:
            self._link, _ = self._listener.accept()
        communicator._obj.value = 1
        return 0

    def _send(self, name, source, target, count, kind, operation_or_root, communicator, stream):
        assert (target.value, operation_or_root, communicator.value, stream) == (source.value, 0, 1, None)
        values = ctypes.string_at(source, count.value * _NCCL_TYPES[kind].itemsize)
        self._link.sendall(json.dumps([name, count.value, kind]).encode() + b"\n" + values)
        return 0

    def ncclAllReduce(self, *arguments):
        return self._send("ncclAllReduce", *arguments)

    def ncclBroadcast(self, *arguments):
        return self._send("ncclBroadcast", *arguments)

    def ncclCommAbort(self, communicator):
        self._link.close()
        return 0
