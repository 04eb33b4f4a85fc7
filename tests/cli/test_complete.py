import json
import subprocess
import sys
from itertools import cycle

import pytest

from kvchat.cli.output import inert
from tests.support import BACKENDS, FORGETTING, STRATEGIES, assert_logprobs_match

SHORT = ["-n", 8, "--ignore-eos", "--seed", 1]


@pytest.mark.parametrize(("strategy", "backend"), list(zip(STRATEGIES, cycle(BACKENDS))))
def test_complete_prints_the_documented_json(cli, tiny, backend, strategy):
    (reply,) = cli(
        "complete", "hello", "--json", "-s", strategy, "--backend", backend, "--kv-dtype", "f32", *SHORT
    ).objects
    assert (reply["strategy"], reply["backend"], reply["finish_reason"]) == (strategy, backend, "length")
    assert reply["cached_tokens"] == 0 and all(reply["timings"][key] > 0 for key in ("load_s", "prefill_s", "decode_s"))
    assert_logprobs_match(tiny, reply)


def test_stdout_has_the_reply_alone_and_a_limit_is_announced(cli):
    plain, (reply,) = cli("complete", "hello", *SHORT), cli("complete", "hello", "--json", *SHORT).objects
    assert plain.out == inert(reply["text"], terminal=False) + "\n"
    assert "cut off after 8 tokens" in plain.err


def test_the_prompt_may_be_an_argument_a_file_or_stdin(cli, engine, tmp_path):
    def ids(*arguments, stdin=""):
        return cli("complete", "--json", "-n", 1, *arguments, stdin=stdin).objects[0]["prompt_ids"]

    (file := tmp_path / "prompt.txt").write_text("a b\n")
    assert ids("a b") == ids(stdin="a b\n") == ids("--file", file, stdin="not read") == engine.encode("a b")
    assert ids("first", stdin="a b\n\n") == ids("first\n\na b\n")


def test_piped_chat_takes_a_turn_a_line(cli, tiny):
    first, second = cli("chat", "--json", "--kv-dtype", "f32", *SHORT, stdin="hello\n\nagain").objects
    assert second["cached_tokens"] >= len(first["prompt_ids"])
    assert_logprobs_match(tiny, second)
    assert (cli("chat").status, cli("chat").out) == (0, "")


def test_chat_commands_and_failed_turns_never_reach_the_model(cli):
    outcome = cli("chat", "--json", *SHORT, stdin=f"hello\n/clear\n/claer\n{'q' * 2000}\nhello\n/exit\nunsent\n")
    first, second = outcome.objects
    assert first["prompt_ids"] == second["prompt_ids"]
    assert outcome.status == 2 and "/claer is not a command" in outcome.err and "context of 1024" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-s", "pagd"], ["pagd", "Did you mean paged"]),
        (["-s", "paged:size=4"], ["no option 'size'", "page_size"]),
        (["-s", "paged:page_size=big"], ["whole number"]),
        (["-s", "paged:page_size=0"], ["at least 1"]),
        (["-s", "static-masked:align=up"], ["left, right"]),
        (["-s", "block-mask-sliced:sinks=4"], ["window"]),
        (["--temp", "nan"], ["temperature"]),
        (["--top-p", "5"], ["top-p"]),
        (["--top-k", "-1"], ["top-k"]),
        (["--min-p", "2"], ["min-p"]),
        (["--repetition-penalty", "0"], ["repetition-penalty"]),
        (["-c", "-5"], ["context"]),
        (["-c", "many"], ["--context"]),
        (["-n", "0"], ["max-tokens"]),
        (["-t", "0"], ["threads"]),
        (["-q", "q3"], ["q3"]),
        (["--stop", ""], ["stop string"]),
        (["--samples", "0"], ["samples"]),
        (["--raw", "--system", "x"], ["--raw"]),
        (["--device", "abacus"], ["abacus"]),
        (["--colour"], ["--colour"]),
        (["--file", "/no/such/file"], ["/no/such/file"]),
    ],
)
def test_a_wrong_call_is_refused_before_the_model_is_looked_for(cli, arguments, words):
    cli("complete", "hello", "-m", "/no/such/model", *arguments).assert_refused(2, *words)


def test_bad_prompts_are_refused(cli):
    cli("complete").assert_refused(2, "empty")
    cli("complete", " \n").assert_refused(2, "empty")
    cli("complete", "--raw", "q" * 70, "-c", 64).assert_refused(2, "70 tokens", "context of 64")
    cli("complete", "hello", "-c", 5000).assert_refused(2, "5000", "1024")


def test_a_missing_or_truncated_model_exits_1(cli, editable, monkeypatch):
    cli("complete", "hello", "-m", "/no/such/model").assert_refused(1, "no folder")
    weights = editable / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    cli("complete", "hello", "-m", editable).assert_refused(1, "truncated", "download it again")
    monkeypatch.setenv("KVCHAT_DEBUG", "1")
    assert "Traceback" in cli("complete", "hello", "-m", editable).err


def test_a_batch_keeps_its_order_and_survives_bad_lines(cli, tmp_path):
    lines = [
        json.dumps({"id": "a", "prompt": "hello"}),
        "{broken",
        "",
        json.dumps({"id": 7, "prompt": "q" * 2000}),
        json.dumps({"messages": [{"role": "wizard", "content": "x"}]}),
        json.dumps({"messages": [{"role": "user", "content": "hello"}], "seed": 4}),
    ]
    (file := tmp_path / "batch.jsonl").write_text("\n".join(lines))
    outcome = cli("complete", "--batch", file, *SHORT)
    rows = outcome.objects
    assert [(row["line"], row.get("id"), "error" in row) for row in rows] == [
        (1, "a", False),
        (2, None, True),
        (4, 7, True),
        (5, None, True),
        (6, None, False),
    ]
    assert rows[0]["token_ids"] == rows[4]["token_ids"]
    assert outcome.status == 2 and "line 2" in outcome.err and "'seed' is not used" in outcome.err


def test_a_plain_batch_with_samples(cli):
    rows = cli("complete", "--batch", "-", "--samples", 2, *SHORT, stdin="one\ntwo\n").objects
    assert [(row["line"], row["sample"]) for row in rows] == [(1, 0), (1, 1), (2, 0), (2, 1)]


def test_strategies_and_doctor(cli):
    listed = [line.split()[0] for line in cli("strategies").out.splitlines()]
    assert sorted(listed) == sorted([*STRATEGIES, *FORGETTING, "kvzip"])
    doctor = cli("doctor")
    assert doctor.status == 0 and doctor.out.count(" ok: ") == len(listed) and "native" in doctor.out


@pytest.mark.slow
def test_help_does_not_import_torch():
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "kvchat", "--help"], capture_output=True, text=True)
    assert "compare" in run.stdout and "torch" not in run.stderr and "numpy" not in run.stderr


def start(tiny, *arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-m", "kvchat", *map(str, arguments), "-m", tiny], **pipes)


@pytest.mark.slow
def test_a_batch_answers_before_its_input_ends_and_a_closed_pipe_is_quiet(tiny):
    with start(tiny, "complete", "--batch", "-", "-n", 3) as process:
        for line in (1, 2):
            process.stdin.write(b"hello\n")
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["line"] == line
        process.stdout.close()
        process.stdin.write(b"hello\n")
        process.stdin.flush()
        assert (process.wait(60), process.stderr.read()) == (0, b"")


@pytest.mark.slow
def test_ctrl_c_exits_130(tiny):
    with start(tiny, "chat", "-n", 3, "--json") as process:
        process.stdin.write(b"hello\n")
        process.stdin.flush()
        process.stdout.readline()
        process.send_signal(2)
        assert process.wait(60) == 130 and b"Traceback" not in process.stderr.read()
