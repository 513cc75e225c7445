"""Serve a folder as the one repository of a hub on loopback, with the calls that `datasets` and transformers make."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

NAME = "someone/chats"
REFUSALS = {
    "someone/limited": (429, {"RateLimit": '"api";r=0;t=0'}),
    "someone/broken": (500, {}),
    "someone/gated": (403, {"X-Error-Code": "GatedRepo"}),
    "someone/private": (401, {"X-Error-Code": "RepoNotFound"}),
    "someone/expired": (401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
}
CAUSES = {
    "limited": "rate limit was reached (HTTP 429)",
    "broken": "server error (HTTP 500)",
    "gated": "it is gated",
    "private": "does not exist or is private",
    "expired": "refuses access (HTTP 401: Invalid credentials",
}
"""What a user should be told of each."""


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        folder, path = self.server.folder, unquote(urlsplit(self.path).path)
        self.server.requests.append(f"{self.command} {path}")
        files = {file.name: file.read_bytes() for file in sorted(folder.iterdir())}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        listing = [{"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in files.items()]
        status, body, headers = 200, b"", {"X-Repo-Commit": commit}
        if refusal := next((answer for name, answer in REFUSALS.items() if name in path), None):
            status, headers = refusal
        elif NAME not in path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif "/paths-info/" in path:
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            body = json.dumps([entry for entry in listing if entry["path"] in asked]).encode()
        elif "/tree/" in path and "/" not in path.partition("/tree/")[2]:
            body = json.dumps(listing).encode()
        elif path.startswith("/api/") and "/tree/" not in path:
            body = json.dumps({"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}).encode()
        elif (name := path.rpartition("/")[2]) in files:
            body, headers["ETag"] = files[name], f'"{hashlib.sha1(files[name]).hexdigest()}"'
            if span := self.headers.get("Range"):
                first, last = span.removeprefix("bytes=").split("-")
                status, body = 206, body[int(first) : int(last or len(body)) + 1]
        else:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = respond

    def log_message(self, *arguments):
        pass


@contextmanager
def serve(folder, requests=None):
    """Gives the value for HF_ENDPOINT. Each request's method and path are added to `requests`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests = folder, [] if requests is None else requests
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def environment_for(endpoint, home):
    """Of a process that knows no other hub, has no token, and starts with an empty cache."""
    quiet = {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
    unset = dict.fromkeys(["HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "USE_HUB_KERNELS"])
    return {"HF_ENDPOINT": endpoint, "HF_HOME": str(home), **quiet, **unset}
