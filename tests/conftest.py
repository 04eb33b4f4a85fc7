import gc
import hashlib
import json
import os
import shutil
import signal
import sys
from contextlib import ExitStack
from dataclasses import dataclass

import huggingface_hub.constants
import hypothesis
import pytest
from safetensors.torch import load_file, save_file
from torch.nn.attention import flex_attention

import kvchat
from kvchat.cli import run
from tests import quick_starts
from tests.support import write_checkpoint, write_parrot
from tests.terminal import Terminal, stop_fork_server

NEED_ALL_CORES = ("tests/backends/native", "tests/parallel", "tests/system", "test_families", "thread", "packaging")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")
quick_starts.do_each_only_once()

# A shell starts a background job with Ctrl-C ignored, and every process that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection():
    gc.disable()


def pytest_collection_finish():
    gc.freeze()  # torch and transformers make millions of objects, which every collection would scan
    gc.enable()


def pytest_sessionfinish():
    stop_fork_server()


@pytest.fixture(autouse=True)
def own_core(request):
    """With a worker on every core, kvchat's threads would spin on one another's. Some tests are about threads."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    is_crowded = 0 < len(cores) <= int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0))
    if not is_crowded or any(name in request.node.nodeid for name in NEED_ALL_CORES):
        yield
        return
    worker = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
    os.sched_setaffinity(0, {cores[worker % len(cores)]})
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture(autouse=True)
def untraced_flex_attention(request, monkeypatch):
    """Even uncompiled, torch traces it anew for each shape. Only the slow tests wait for that, as users do."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True, raising=False)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("KVCHAT_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("KVCHAT_DEBUG", raising=False)
    return tmp_path / "home"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    """As write_checkpoint(), but each is written once, so no test may change it."""
    folders = {}

    def checkpoint(family="llama", **changes):
        key = repr((family, changes))
        if key not in folders:
            folders[key] = write_checkpoint(tmp_path_factory.mktemp("shared"), family, **changes)
        return folders[key]

    return checkpoint


@pytest.fixture
def editable(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def repetitive(editable):
    """Has only four likely tokens, so that n-grams recur."""
    tensors = load_file(editable / "model.safetensors")
    head = tensors["lm_head.weight"]
    head[102:104], head[:100], head[104:] = -head[100:102], head[:100] / 20, head[104:] / 20
    save_file(tensors, editable / "model.safetensors", {"format": "pt"})
    return editable


@pytest.fixture
def eager_drafts(monkeypatch):
    """Has every guess checked. A random model's would seldom be worth it."""
    monkeypatch.setattr("kvchat.generation.drafting.ROWS_PER_WEIGHT_READ", 1e9)


@pytest.fixture
def hub_cache(tiny, tmp_path, monkeypatch):
    """An empty Hugging Face cache. Calling it puts a checkpoint there, as a download would."""
    root = tmp_path / "hub"
    monkeypatch.setenv("HF_HUB_CACHE", str(root))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(root))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def add(repo, source=tiny):
        folder = root / f"models--{repo.replace('/', '--')}"
        snapshot = folder / "snapshots" / ("a" * 40)
        for each in (snapshot, folder / "blobs", folder / "refs"):
            each.mkdir(parents=True)
        (folder / "refs/main").write_text(snapshot.name)
        for path in source.iterdir():
            blob = hashlib.sha256(path.read_bytes()).hexdigest()
            shutil.copy(path, folder / "blobs" / blob)
            (snapshot / path.name).symlink_to(f"../../blobs/{blob}")
        return snapshot

    return add


@pytest.fixture
def engine(tiny):
    return kvchat.load(tiny, kv_dtype="f32", max_batch=4)


@pytest.fixture
def parrot(tmp_path):
    return lambda *pieces, **options: write_parrot(tmp_path / "parrot", pieces, **options)


@pytest.fixture
def terminal(tiny):
    """Starts kvchat on a pseudo-terminal, on the tiny model unless told otherwise."""
    with ExitStack() as stack:

        def start(*arguments, environment=(), **options):
            variables = {"KVCHAT_MODEL": str(tiny)} | dict(environment)
            return stack.enter_context(Terminal(*arguments, environment=variables, **options))

        yield start


@pytest.fixture
def saved(home):
    """The contents of a saved conversation's messages; by default, of the only one."""

    def contents(name="*"):
        (path,) = (home / "data/conversations").glob(f"{name}.json")
        return [message["content"] for message in json.loads(path.read_text())["messages"]]

    return contents


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def objects(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def assert_refused(self, status, *words):
        assert (self.status, self.out) == (status, ""), self.err
        assert len(self.err.splitlines()) <= 2 and "unexpected" not in self.err and "Traceback" not in self.err
        for word in words:
            assert word in self.err


@pytest.fixture
def cli(tiny, tmp_path, capfd, monkeypatch):
    """Runs the command line in this process, on the tiny model unless told otherwise."""
    monkeypatch.setenv("KVCHAT_MODEL", str(tiny))

    def invoke(*arguments, stdin=b""):
        (tmp_path / "stdin").write_bytes(stdin.encode() if isinstance(stdin, str) else stdin)
        saved = os.dup(0)
        capfd.readouterr()
        with (tmp_path / "stdin").open() as source:
            os.dup2(source.fileno(), 0)
            monkeypatch.setattr(sys, "stdin", source)
            try:
                status = run(list(map(str, arguments)))
            finally:
                os.dup2(saved, 0)
                os.close(saved)
        return Outcome(status, *capfd.readouterr())

    return invoke
