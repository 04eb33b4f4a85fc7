"""A turn computes only what is new, and equals transformers' cold run, whatever came before it."""

import itertools
import shutil

import psutil
import pytest
import safetensors.torch

from tests.support import REAL_MODEL, STRATEGIES, assert_logprobs_match, edit_json
from tests.terminal import CTRL_C

EXACT = ["--json", "--kv-dtype", "f32", "--temp", 0, "-n", 3, "--ignore-eos"]
LONG = "the weather in the north is fine. " * 36


def held_after(reply):
    return reply["prompt_ids"] + reply["token_ids"][:-1]


def shared(held, reply):
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(held, reply["prompt_ids"][:-1]))))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.slow
def test_turn_20_and_turns_after_undo_and_a_switch(terminal, tiny, strategy):
    screen = terminal("chat", "-s", strategy, *EXACT)
    for turn in range(20):
        screen.enter(f"{turn}")
    others = [name for name in STRATEGIES if name != strategy]
    for line in ("/undo", "other", f"/strategy {others[0]}", "more", f"/strategy {others[1]}", "/retry", "/continue"):
        screen.enter(line)
    replies = screen.objects
    assert [reply["strategy"] for reply in replies[19:]] == [strategy, strategy, others[0], others[1], others[1]]
    for before, reply in itertools.pairwise(replies[18:]):
        assert reply["cached_tokens"] == shared(held_after(before), reply) > len(reply["prompt_ids"]) - 35
        assert_logprobs_match(tiny, reply)


@pytest.mark.slow
def test_a_turn_after_ctrl_c_on_the_real_model(terminal, saved):
    screen = terminal("chat", "-m", REAL_MODEL, "--json", "--kv-dtype", "f32", "--temp", 0, "-t", 1)
    screen.enter("/stats")  # waits for the model
    process = psutil.Process(screen.process.pid)
    idle = process.cpu_times().user
    screen.type("Tell me a long story.\r")
    screen.wait_until(lambda: process.cpu_times().user > idle + 1)  # --json shows nothing of a begun reply
    screen.type(CTRL_C)
    screen.wait_for("interrupted")
    screen.enter("/set max-tokens 8")
    screen.enter("Who is it about?")
    (reply,) = screen.objects
    assert len(saved()[1]) > 10 and len(reply["prompt_ids"]) - reply["cached_tokens"] < 20
    assert_logprobs_match(REAL_MODEL, reply)


@pytest.mark.parametrize(("saver", "loader"), list(itertools.pairwise([*STRATEGIES, STRATEGIES[0]])))
@pytest.mark.slow
def test_each_strategy_resumes_from_another(terminal, tiny, saver, loader):
    first = terminal("chat", "-s", saver, *EXACT)
    first.enter(LONG)
    assert first.leave() == 0
    second = terminal("chat", "--resume", "-s", loader, "--backend", "torch" if saver == "paged" else "native", *EXACT)
    second.enter("and then?")
    assert second.objects[0]["cached_tokens"] == shared(held_after(first.objects[0]), second.objects[0]) > 256
    assert_logprobs_match(tiny, second.objects[0])


WINDOW = ["-s", "block-mask-sliced:window=9,sinks=2"]


@pytest.mark.parametrize(
    ("saving", "resuming", "reason"),
    [
        ([], ["-q", "q8"], "quantisation"),
        ([], ["--kv-dtype", "f16"], "cache type"),
        ([], WINDOW, "mask"),
        (WINDOW, ["-s", "paged"], "mask"),
        (WINDOW, WINDOW, None),
        (["--kv-dtype", "q8"], ["--kv-dtype", "q8", "-s", "static-masked"], None),
        (["-s", "block-mask-sliced:prefix=30"], ["-s", "block-mask-sliced:prefix=30", "--system", "new"], None),
        ([], ["-c", 200], None),
    ],
)
def test_a_saved_cache_is_used_only_where_it_gives_a_cold_runs_answer(cli, home, saving, resuming, reason):
    cli("chat", "--save", "a", *EXACT, *saving, stdin=f"{LONG}\nshort")
    warm = cli("chat", "--resume", "a", "--no-save", *EXACT, *resuming, stdin="next")
    (home / "data/conversations/a.safetensors").unlink()
    (cold,), (reply,) = cli("chat", "--resume", "a", *EXACT, *resuming, stdin="next").objects, warm.objects
    if reason:
        assert f"another {reason}" in warm.err and reply["cached_tokens"] == 0
    else:
        assert "saved cache" not in warm.err
        begins_otherwise = "--system" in resuming or "-c" in resuming
        assert begins_otherwise or reply["cached_tokens"] > len(reply["prompt_ids"]) - 60
    assert cold["cached_tokens"] == 0
    assert reply["token_ids"] == cold["token_ids"]
    assert reply["logprobs"] == pytest.approx(cold["logprobs"], abs=0.02 if "q8" in saving else 1e-4)


def test_a_switch_to_another_mask_computes_again_and_a_bad_one_changes_nothing(cli, tiny):
    lines = [LONG, "/strategy paged:page_size=9999", "/strategy pagd", "/strategy paged", "next"]
    outcome = cli("chat", *WINDOW, *EXACT, stdin="\n".join(lines))
    assert outcome.err.count("Error:") == 2 and "attends to other tokens" in outcome.err
    assert outcome.objects[1]["cached_tokens"] == 0
    assert_logprobs_match(tiny, outcome.objects[1])


def test_a_prompt_cache_serves_longer_shorter_and_equal_prompts(terminal, tiny, tmp_path):
    cached = []
    for prompt, strategy in zip((LONG + "A B C", LONG + "A B", LONG + "A B", "A"), [*STRATEGIES, "paged"]):
        screen = terminal("complete", "--raw", prompt, "--prompt-cache", tmp_path / "kv", "-s", strategy, *EXACT)
        assert screen.status() == 0
        assert_logprobs_match(tiny, reply := screen.objects[0])
        cached.append(reply["cached_tokens"] and len(reply["prompt_ids"]) - reply["cached_tokens"])
    assert cached == [0, 1, 1, 0]


@pytest.mark.parametrize("change", ["weights", "rope", "cut short", "flipped bit"])
@pytest.mark.slow
def test_a_prompt_cache_that_no_longer_fits_is_rebuilt(terminal, editable, tmp_path, change):
    def run():
        screen = terminal("complete", LONG, "-m", editable, "--prompt-cache", file, *EXACT)
        assert screen.status() == 0
        return screen.objects[0], screen.text

    (file := tmp_path / "kv").touch()
    assert "saved cache" not in run()[1]
    data, weights = bytearray(file.read_bytes()), safetensors.torch.load_file(editable / "model.safetensors")
    if change == "weights":
        safetensors.torch.save_file({name: -each for name, each in weights.items()}, editable / "model.safetensors")
    elif change == "rope":
        edit_json(editable / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 50})
    else:
        data[-5] ^= 1
        file.write_bytes(data[:-9] if change == "cut short" else data)
    reply, shown = run()
    assert reply["cached_tokens"] == 0 and "computed again" in shown and run()[0]["cached_tokens"] > 256
    assert_logprobs_match(editable, reply)


def test_a_prompt_cache_never_replaces_another_file(cli, tiny, tmp_path):
    for file in (shutil.copy(tiny / name, tmp_path) for name in ("model.safetensors", "config.json")):
        cli("complete", "hello", "--prompt-cache", file).assert_refused(2, "not a prompt cache")
    cli("complete", "hello", "--prompt-cache", tmp_path).assert_refused(2, "not a prompt cache")
    cli("complete", "hello", "--prompt-cache", tmp_path / "no/kv").assert_refused(2, "no folder")
    cli("complete", "hello", "--prompt-cache", tmp_path / "kv", "--samples", 2).assert_refused(2, "one reply")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_300_turns_in_a_small_context_keep_memory_flat(terminal, saved):
    screen, sizes = terminal("chat", "-c", 512, "-n", 20, "--ignore-eos", "--seed", 0), []
    for turn in range(300):
        assert "Error" not in screen.enter(f"what about {turn}?")
        sizes.append(psutil.Process(screen.process.pid).memory_info().rss)
    assert len(saved()) == 600 and max(sizes[200:]) - max(sizes[:100]) < 5e6
