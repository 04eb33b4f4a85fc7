"""How ranks start and end, with torchrun and without its help."""

import json
import re
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from tests.parallel import conformance
from tests.parallel.conftest import free_port
from tests.support import assert_logprobs_match, exhaustive, write_checkpoint
from tests.terminal import CTRL_C, Terminal

pytestmark = pytest.mark.slow
SHORT = ["--json", "--kv-dtype", "f32", "-n", "6", "--ignore-eos"]


def torchrun(count, *options, port=None):
    address = ["--master-addr", "127.0.0.1", "--master-port", str(port or free_port())]
    return [sys.executable, "-m", "torch.distributed.run", *address, "--nproc-per-node", str(count), *options, "-m"]


@pytest.mark.parametrize(
    ("mode", "backend", "strategy"),
    [
        exhaustive("tensor", "native", "paged"),
        exhaustive("tensor", "native", "block-mask-sliced"),
        exhaustive("tensor", "torch", "static-masked:align=right"),
        exhaustive("tensor", "cuda", "paged"),
        ("sequence", "native", "static-masked:align=right"),
        exhaustive("sequence", "torch", "paged"),
        exhaustive("sequence", "cuda", "static-masked"),
    ],
)
def test_conformance_with_more_ranks_than_kv_heads(ranks, mode, backend, strategy, monkeypatch):
    if backend == "cuda":
        pytest.importorskip("triton")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(Terminal, "patience_s", 900)
    group = ranks(3, prepare=partial(conformance.main, mode, backend, strategy))
    assert [each.status() for each in group] == [0] * 3 and "passed" in group[0].text, [each.text for each in group]


@pytest.mark.parametrize(("mode", "backend"), [("tensor", "native"), exhaustive("sequence", "torch")])
def test_two_launches_join_as_two_nodes(uneven, mode, backend):
    port, arguments = free_port(), ["kvchat", "complete", "-m", uneven, "-c", "32", "--backend", backend, *SHORT]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    first, second = (
        subprocess.Popen(
            [*torchrun(count, "--nnodes", "2", "--node-rank", node, port=port), *arguments, "--parallel", mode], **pipes
        )
        for node, count in (("0", 2), ("1", 1))
    )
    with first, second:
        out, err = first.communicate(b"hello\n", timeout=120)
        assert (first.returncode, second.wait(60), second.stdout.read()) == (0, 0, b""), err
    assert b"3 ranks" in err and b"Traceback" not in err
    assert_logprobs_match(uneven, json.loads(out))


def test_a_chat_under_torchrun_owns_the_terminal_and_ctrl_c_ends_it_saved(terminal, parrot, saved, home):
    model = parrot("again ", "once more\n", endless=True)
    screen = terminal(
        "kvchat", "chat", "-m", model, "--parallel", "tensor", "-c", 99_000, "-n", 4, launcher=torchrun(2)
    )
    assert screen.enter("hello").count("again once more") == 2
    workers = psutil.Process(screen.process.pid).children(recursive=True)
    screen.enter("/set max-tokens default")
    screen.type("go on\r")
    screen.wait_for("once more", 5)
    screen.type(CTRL_C)
    screen.status()
    assert not psutil.wait_procs(workers, timeout=20)[1] or all(
        each.status() == "zombie" for each in workers if each.is_running()
    )
    assert "forcefully" not in screen.text and screen.echoes
    assert saved()[::2] == ["hello", "go on"] and list(home.rglob("*.safetensors"))


@pytest.mark.parametrize(("victim", "busy"), [(0, False), (2, True), exhaustive(0, True), exhaustive(2, False)])
def test_when_a_rank_dies_the_others_end(ranks, parrot, victim, busy):
    model = parrot("again ", "once more\n", endless=True)
    group = ranks(3, "chat", "-m", model, "--parallel", "tensor", "-c", 99_000, *([] if busy else ["-n", 2]))
    group[0].wait_for_prompt()
    group[0].type("go\r")
    group[0].wait_for("once more" if busy else "tok/s")
    group.pop(victim).process.kill()
    for screen in group:
        screen.status()
        assert "Traceback" not in screen.text and "unexpected" not in screen.text
    assert group[0].status() != 0 and group[0].echoes and re.search("has ended|Lost contact", group[0].text)


@pytest.mark.exhaustive
def test_an_idle_chat_outlasts_the_timeout_of_a_pass(ranks):
    impatient = (
        "import datetime, kvchat.parallel.world as world, torch.distributed as dist\n"
        "sum = world.World.sum\n"
        "world.World.sum = lambda *a: dist.group.WORLD.set_timeout(datetime.timedelta(seconds=3)) or sum(*a)\n"
    )
    group = ranks(2, "chat", "--parallel", "tensor", *SHORT, prepare=partial(exec, impatient, {}))
    group[0].enter("before")
    time.sleep(5)
    group[0].enter("after")
    assert (group[0].leave(), group[1].status(), len(group[0].objects)) == (0, 0, 2)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["-m", "/no/such/model"], 1, "no folder"),
        (["-c", 4], 2, "context of 4"),
        (["--file", "/no/such/file"], 2, "Cannot read"),
        (["--colour"], 2, "--colour"),
        (["-q", "q9"], 2, "q9"),
        (["-s", "paged:page_size=9999"], 2, "Lower"),
    ],
)
def test_a_mistake_is_reported_once_and_ends_all_ranks(ranks, arguments, status, words):
    first, second = ranks(2, "complete", "hello", "--parallel", "tensor", *arguments)
    assert (first.status(), second.status()) == (status, 0) and words in first.text and "Error" not in second.text


def test_a_mistake_on_another_rank_ends_rank_0(ranks):
    first, second = ranks(2, "complete", "hello", "--parallel", "tensor", only_last=["--colour"])
    assert second.status() == 2 and "--colour" in second.text and first.status() != 0


@pytest.mark.parametrize(
    ("rank", "fault", "words"),
    [
        (0, "TorchOps.select_outputs = lambda *a: exec('raise torch.OutOfMemoryError')", "Lower --context"),
        (1, "Llama.room_for_cache = lambda model: 1000", "would fit"),
    ],
)
def test_a_rank_without_memory_ends_the_chat_with_the_remedy(ranks, rank, fault, words):
    script = (
        "import os, torch; from kvchat.models.llama import Llama\n"
        "from kvchat.backends.torch_ops import TorchOps\n"
        f"if os.environ['RANK'] == '{rank}': {fault}\n"
    )
    flags = ["--parallel", "sequence", "-s", "static-masked", "--backend", "torch"]
    first, second = ranks(2, "chat", *flags, prepare=partial(exec, script, {}))
    first.type("hello\r")
    assert (first.status(), second.status()) == (1, 0) and words in first.text and "in step" not in first.text


@pytest.mark.parametrize("flag", ["-m", exhaustive("-q"), exhaustive("--parallel")])
def test_nodes_that_disagree_are_refused(ranks, tiny, flag):
    value = {"-m": tiny, "-q": "q8", "--parallel": "sequence"}[flag]
    first, second = ranks(2, "complete", "hello", "--parallel", "tensor", only_last=[flag, value])
    assert second.status() == 2 and "differs from rank 0's" in second.text
    assert first.status() != 0 and not first.objects


def test_a_strategy_that_forgets_is_refused(ranks):
    first, second = ranks(2, "compare", "-s", "paged", "-s", "keydiff", "--parallel", "sequence")
    assert first.status() == 2 and "cannot evict from a split" in first.text and "2 ranks" not in first.text
    assert "Traceback" not in second.text


def test_more_ranks_than_heads_are_refused_and_one_rank_works(ranks, tmp_path):
    model = write_checkpoint(tmp_path / "narrow", num_attention_heads=1, num_key_value_heads=1)
    first, _ = ranks(2, "complete", "hello", "-m", model, "--parallel", "tensor")
    assert first.status() == 2 and "too few for 2 ranks" in first.text
    (only,) = ranks(1, "complete", "hello", "-m", model, "--parallel", "tensor", *SHORT)
    assert only.status() == 0
    assert_logprobs_match(model, only.objects[0])


def test_a_single_process_has_nothing_to_do_with_ranks(cli, tiny):
    cli("complete", "hello", "--parallel", "tensor").assert_refused(2, "torchrun")
    cli("complete", "hello", "--parallel", "pipeline").assert_refused(2, "tensor, sequence")
    script = (
        f"import sys, kvchat, torch; kvchat.load({str(tiny)!r}).complete('hello', kvchat.Options(max_tokens=2))\n"
        "assert not torch.distributed.is_initialized() and 'kvchat.parallel' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
