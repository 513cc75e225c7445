"""`push_to_hub` in a recipe, against a hub on loopback that takes uploads."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants
from transformers import AutoModelForCausalLM, AutoTokenizer

from seqshard import init_mesh
from seqshard.trainer.export.source import read_json
from tests.support.recipes import fine_tune
from tests.support.runs import small_recipe, stop_after_three

pytestmark = pytest.mark.slow


class Uploads(BaseHTTPRequestHandler):
    def respond(self):
        body, server = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server
        answer = {"url": f"{constants.ENDPOINT}/someone/model"}
        status = 403 if server.refused and server.refused in self.path else 200 if self.command == "POST" else 404
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer = {"files": [{"path": one["path"], "uploadMode": "regular", "shouldIgnore": False} for one in files]}
        elif "/commit/" in self.path and status == 200:
            answer = {"commitUrl": f"{answer['url']}/commit/{'a' * 40}", "commitOid": "a" * 40}
            for file in (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"):
                (path := server.folder / file["path"]).parent.mkdir(exist_ok=True, parents=True)
                path.write_bytes(base64.b64decode(file["content"]))
        self.send_response(status)
        self.send_header("Content-Length", str(len(text := json.dumps(answer).encode())))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_POST = respond

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Uploads) as server:
        server.folder, server.refused = tmp_path / "hub", None
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        for name, value in {"ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", "hf_of_this_test")
        yield server
        server.shutdown()


def pushing(folder, *keys):
    return small_recipe(folder)("sp=1", "train.arguments.push_to_hub=true", *keys)


def test_a_stopped_run_resumes_and_only_its_finished_model_is_uploaded(tmp_path, server):
    recipe = pushing(tmp_path, f"data.train={tmp_path}/out/private.jsonl", f"data.cache_dir={tmp_path}/out/cache")
    (tmp_path / "model/LICENSE").write_text("Terms.")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/job.log").write_text("A log.")
    (tmp_path / "out/cluster_config.json").write_text("{}")
    (tmp_path / "train.jsonl").rename(tmp_path / "out/private.jsonl")

    assert fine_tune(init_mesh(), [recipe], prepare=stop_after_three) == "stopped"
    assert not server.folder.exists()
    assert fine_tune(init_mesh(), [recipe]) is None

    assert {path.name for path in server.folder.iterdir()} == {
        *("LICENSE", "README.md", "config.json", "generation_config.json", "model.safetensors", "trainer_state.json"),
        *("chat_template.jinja", "tokenizer.json", "tokenizer_config.json"),
    }
    pushed, saved = (AutoModelForCausalLM.from_pretrained(tmp_path / name).state_dict() for name in ("hub", "out"))
    assert all(torch.equal(pushed[name], weight) for name, weight in saved.items())
    assert AutoTokenizer.from_pretrained(server.folder).chat_template


def test_an_adapter_keeps_its_own_base_here_and_is_pushed_with_the_merged_model(tmp_path, server):
    recipe = pushing(tmp_path, "lora.rank=2", "lora.merge=true", "model.config.max_position_embeddings=9000")
    assert fine_tune(init_mesh(), [recipe]) is None

    bases = [read_json(tmp_path / name / "adapter_config.json")["base_model_name_or_path"] for name in ("out", "hub")]
    for folder in (Path(bases[0]), server.folder / "merged"):
        assert read_json(folder / "config.json")["max_position_embeddings"] == 9000
    assert bases[1] == recipe.model.name and not list(server.folder.glob("_*"))
    assert ModelCard.load(server.folder / "README.md").data.base_model is None


def test_a_refusal_comes_before_training_or_leaves_the_model_saved(tmp_path, server):
    recipe, server.refused = pushing(tmp_path), "/repos/create"
    assert "Set HF_TOKEN to a token that may write" in fine_tune(init_mesh(), [recipe])
    assert not list(tmp_path.glob("out/checkpoint-*"))
    server.refused = "/commit/"
    assert f"is saved in {tmp_path}/out, but was not pushed" in fine_tune(init_mesh(), [recipe])
    assert (tmp_path / "out/config.json").exists()
