"""Downloads, against a small stand-in for the hub on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

from kvchat_weights.fetching import may_get_token
from tests.conftest import Outcome
from tests.gguf_files import convert
from tests.support import exhaustive

pytestmark = pytest.mark.slow


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requests.append((self.command, path.rpartition("/")[2], self.headers.get("Range")))
        if "/acme/misspelt" in path:
            return self.answer(404, X_Error_Code="RepoNotFound")
        revision = unquote(re.search("/(?:revision|resolve)/([^/]+)", path)[1])
        commit = self.server.branches.get(revision, revision)
        if (files := {"a" * 40: self.server.files, **self.server.later}.get(commit)) is None:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if "/revision/" in path:
            self.server.after_listing()
            listing = {"id": "acme/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(listing).encode())
        if "/acme/gated" in path:
            return self.answer(401, X_Error_Code="GatedRepo")
        if (data := files.get(path.rpartition("/")[2])) is None:
            return self.answer(404, X_Error_Code="EntryNotFound")
        start, etag = int(self.headers.get("Range", "bytes=0-")[6:].split("-")[0]), hashlib.sha256(data).hexdigest()
        if self.command == "GET" and path.endswith(".safetensors") and self.server.stalls:
            self.answer(200, data[: len(data) * 3 // 4], Content_Length=len(data), ETag=etag)
            return self.server.released.wait(60)
        return self.answer(206 if start else 200, data[start:], ETag=etag, X_Repo_Commit=commit)

    do_HEAD = do_GET


@pytest.fixture
def hub(tiny, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {path.name: path.read_bytes() for path in tiny.iterdir()} | {"onnx.bin": b"unwanted"}
    server.requests, server.stalls, server.released = [], False, threading.Event()
    server.branches, server.later, server.after_listing = {"main": "a" * 40}, {}, lambda: None
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}

    def start(repo, before="", **more):
        # The checkpoint reader alone, which spares each case the import of torch.
        script = f"{before}\nimport sys, kvchat_weights as w\ntry: print(w.open_checkpoint(sys.argv[1]).folder.name)\n"
        script += "except w.CheckpointError as error: sys.exit(str(error))"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", script, repo], env=environment | more, **pipes)

    def run(repo, **more):
        output = (process := start(repo, **more)).communicate(timeout=60)
        return Outcome(process.returncode, *output)

    server.start, server.run, server.environment = start, run, environment
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.released.set()
    server.shutdown()
    server.server_close()


def fetched(hub):
    return [name for method, name, _ in hub.requests if method == "GET" and name in hub.files]


def test_only_what_is_needed_is_fetched_and_only_once(hub):
    assert hub.run("acme/model").status == 0
    assert sorted(fetched(hub)) == sorted(hub.files.keys() - {"onnx.bin"})
    hub.requests.clear()
    assert hub.run("acme/model").status == 0 and hub.requests == []


def test_a_model_is_pulled_and_then_runs_by_a_short_name_without_the_hub(hub):
    def kvchat(*arguments):
        command = [sys.executable, "-m", "kvchat", *arguments]
        done = subprocess.run(command, env=hub.environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        return Outcome(done.returncode, done.stdout, done.stderr)

    (pulled,) = kvchat("models", "--pull", "acme/model", "--json").objects
    assert (pulled["id"], pulled["runs"]) == ("acme/model", True)
    hub.requests.clear()
    (reply,) = kvchat("complete", "hi", "-m", "MOD", "-n", "2", "--ignore-eos", "--json").objects
    assert len(reply["token_ids"]) == 2
    assert kvchat("models", "--pull", "acme/model").status == 0 and hub.requests == []
    missing = kvchat("models", "--pull", "acme/misspelt")
    assert missing.status == 1 and "Check the spelling" in missing.err


def test_a_download_stays_on_one_commit_and_a_revision_can_be_named(hub, tmp_path):
    first, second = "a" * 40, "b" * 40
    hub.later[second] = hub.files | {"tokenizer_config.json": b"{}"}
    hub.branches["refs/pr/1"] = second
    assert hub.run("acme/model@refs/pr/1").out.strip() == second
    hub.after_listing = lambda: hub.branches.update(main=second)
    assert hub.run("acme/model").out.strip() == first  # the other branch does not stand in for it
    snapshot = tmp_path / "hf/hub/models--acme--model/snapshots" / first
    assert {path.name: path.read_bytes() for path in snapshot.iterdir()} | {"onnx.bin": b"unwanted"} == hub.files
    hub.run("acme/model@v9").assert_refused(1, "no such revision")
    hub.requests.clear()
    assert hub.run("mod@refs/pr/1").out.strip() == second and hub.requests == []


@pytest.mark.parametrize("revision", ["b" * 40, exhaustive("dev")])
def test_what_was_fetched_by_name_never_stands_in_for_main(hub, tmp_path, revision):
    hub.later["b" * 40] = hub.files
    hub.branches["dev"] = "b" * 40
    assert hub.run(f"acme/model@{revision}").status == 0
    (tmp_path / "hf/hub/models--acme--model/refs/dev").unlink(missing_ok=True)  # as if it had moved on
    assert hub.run("acme/model").out.strip() == "a" * 40


def test_a_file_too_large_for_plain_http_is_left_to_the_library(hub):
    limit = len(hub.files["model.safetensors"]) - 1
    lower_the_limit = f"import huggingface_hub.constants as c; c.MAX_HTTP_DOWNLOAD_SIZE = {limit}"
    hub.run("acme/model", before=lower_the_limit).assert_refused(1, "too large", "hf_xet")  # this hub has no Xet
    assert not any(Path(hub.environment["HF_HOME"]).rglob("*.kvchat.*"))


@pytest.mark.parametrize("symlinks", ["0", exhaustive("1")])
def test_only_the_named_quantisation_is_fetched(hub, editable, tmp_path, symlinks):
    (folder := tmp_path / "files").mkdir()
    convert(editable, folder / "m-F32.gguf", tensors_in_a_part=12)
    convert(editable, folder / "m-Q8_0.gguf")
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()} | {"m-IQ1_M.gguf": b"too small"}
    for _ in range(2):
        assert hub.run("acme/model:f32", HF_HUB_DISABLE_SYMLINKS=symlinks).status == 0
    assert fetched(hub) == ["m-F32-00001-of-00002.gguf", "m-F32-00002-of-00002.gguf"]
    hub.requests.clear()
    assert "has no Q6_K file. Name one of m-F32-00001" in hub.run("acme/model:Q6_K").err
    assert "does not run IQ1_M" in hub.run("acme/model:iq1_m").err
    assert hub.run("acme/other").status == 0 and fetched(hub) == ["m-Q8_0.gguf"]


def test_a_gguf_file_does_not_hide_its_repositorys_safetensors(hub, editable, tmp_path):
    hub.files["m-F32.gguf"] = convert(editable, tmp_path / "m.gguf").read_bytes()
    assert hub.run("acme/model:F32").status == 0 and fetched(hub) == ["m-F32.gguf"]
    assert hub.run("acme/model").status == 0 and "model.safetensors" in fetched(hub)


def test_without_symlinks_the_weights_are_stored_once(hub, tmp_path):
    assert hub.run("acme/model", HF_HUB_DISABLE_SYMLINKS="1").status == 0
    weights = hub.files["model.safetensors"]
    copies = [path for path in (tmp_path / "hf").rglob("*") if path.is_file() and path.read_bytes() == weights]
    assert len(copies) == fetched(hub).count("model.safetensors") == 1


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("https://mirror.example/other", True),
        ("https://huggingface.co/acme/model", True),
        ("http://huggingface.co/acme/model", False),
        ("http://mirror.example/other", False),
        ("https://cdn.example/signed", False),
    ],
)
def test_the_token_goes_only_to_the_mirror_and_the_hub(location, expected):
    assert may_get_token(location, asked="https://mirror.example/acme/model") == expected


def test_refusals_come_before_the_weights(hub):
    hub.run("acme/misspelt").assert_refused(1, "Check the spelling")
    hub.run("acme/gated").assert_refused(1, "is gated", "hf auth login")
    hub.run("acme/model", HF_HUB_OFFLINE="1").assert_refused(1, "is not cached", "HF_HUB_OFFLINE")
    hub.files["config.json"] = b'{"model_type": "gemma2"}'
    hub.run("acme/model").assert_refused(1, "gemma2")
    hub.run("acme/model:Q8_0").assert_refused(1, "no GGUF files")
    hub.files["model.bin"] = hub.files.pop("model.safetensors")
    hub.run("acme/model").assert_refused(1, "pickled")
    assert fetched(hub) == ["config.json"]


@pytest.mark.parametrize("spoilt", [False, True])
def test_an_interrupted_download_resumes(hub, tmp_path, spoilt):
    weights = hub.files["model.safetensors"]
    size = int.from_bytes(weights[:8], "little")  # its header is padded beyond the client's 10 MB chunks
    padding = b" " * (16 << 20)
    hub.files["model.safetensors"] = (size + len(padding)).to_bytes(8, "little") + weights[8 : 8 + size] + padding
    hub.files["model.safetensors"] += weights[8 + size :]
    hub.stalls = True
    with hub.start("acme/model") as process:
        while not (begun := [path for path in tmp_path.rglob("*.kvchat.incomplete") if path.stat().st_size]):
            assert process.poll() is None
            hub.released.wait(0.05)
        hub.released.wait(0.3)
        process.kill()
    hub.stalls, kept = False, begun[0].stat().st_size
    if spoilt:
        begun[0].write_bytes(b"x" * kept)
        hub.run("acme/model").assert_refused(1, "arrived damaged")
    assert hub.run("acme/model").status == 0
    assert ("GET", "model.safetensors", f"bytes={kept}-") in hub.requests
