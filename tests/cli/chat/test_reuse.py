"""A turn computes only what is new, and equals transformers' cold run, whatever came before it."""

import itertools
import shutil

import psutil
import pytest
import safetensors.torch

from tests.support import REAL_MODEL, STRATEGIES, assert_logprobs_match, edit_json, slow
from tests.terminal import CTRL_C

EXACT = ["--json", "--kv-dtype", "f32", "--temp", 0, "-n", 3, "--ignore-eos"]
LONG = "the weather in the north is fine. " * 36


def held_after(reply):
    return reply["prompt_ids"] + reply["token_ids"][:-1]


def shared(held, reply):
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(held, reply["prompt_ids"][:-1]))))


@pytest.mark.parametrize("strategy", ["paged", *map(slow, STRATEGIES[1:])])
def test_turn_20_and_turns_after_undo_and_a_switch(cli, tiny, strategy):
    others = [name for name in STRATEGIES if name != strategy]
    lines = [*map(str, range(20)), "/undo", "other", f"/strategy {others[0]}", "more", f"/strategy {others[1]}"]
    replies = cli("chat", "-s", strategy, *EXACT, stdin="\n".join([*lines, "/retry", "/continue"])).objects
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
def test_each_strategy_resumes_from_another(cli, tiny, saver, loader):
    (first,) = cli("chat", "-s", saver, *EXACT, stdin=LONG).objects
    backend = "torch" if saver == "paged" else "native"
    (second,) = cli("chat", "--resume", "-s", loader, "--backend", backend, *EXACT, stdin="and then?").objects
    assert second["cached_tokens"] == shared(held_after(first), second) > 256
    assert_logprobs_match(tiny, second)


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
    assert outcome.err.count("Error:") == 2 and "needs other keys and values" in outcome.err
    assert outcome.objects[1]["cached_tokens"] == 0
    assert_logprobs_match(tiny, outcome.objects[1])


def test_a_prompt_cache_serves_longer_shorter_and_equal_prompts(cli, tiny, tmp_path):
    cached = []
    for prompt, strategy in zip((LONG + "A B C", LONG + "A B", LONG + "A B", "A"), [*STRATEGIES, "paged"]):
        (reply,) = cli("complete", "--raw", prompt, "--prompt-cache", tmp_path / "kv", "-s", strategy, *EXACT).objects
        assert_logprobs_match(tiny, reply)
        cached.append(reply["cached_tokens"] and len(reply["prompt_ids"]) - reply["cached_tokens"])
    assert cached == [0, 1, 1, 0]


@pytest.mark.parametrize("change", ["weights", "rope", "cut short", "flipped bit"])
def test_a_prompt_cache_that_no_longer_fits_is_rebuilt(cli, editable, tmp_path, change):
    def run():
        outcome = cli("complete", LONG, "-m", editable, "--prompt-cache", file, *EXACT)
        assert outcome.status == 0
        return outcome.objects[0], outcome.err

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
