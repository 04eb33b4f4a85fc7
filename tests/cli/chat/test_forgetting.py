"""Chats, saved caches and class paths, with a cache that forgets."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import safetensors

import kvchat
from tests.support import assert_logprobs_match, exhaustive

EXACT = ["--json", "--kv-dtype", "f32", "--temp", 0, "-n", 3, "--ignore-eos"]
LONG = "the weather in the north is fine. " * 9
# A chat treats them all alike, and snapkv has the most state.
each_strategy = pytest.mark.parametrize("name", ["snapkv", exhaustive("streaming"), exhaustive("keydiff")])
EXAMPLE = Path(__file__).parents[3] / "examples/forgetful/forgetful.py"


def assert_equals_a_cold_run(model, reply):
    strategy = kvchat.load(model, strategy=reply["strategy"], kv_dtype="f32").strategy
    sequence = strategy.open()
    sequence.protected = 3  # <|im_start|>user\n, which the sinks cover
    strategy.prefill([sequence], [reply["prompt_ids"][:-1]])
    tokens = reply["token_ids"]
    rows = strategy.step([sequence], [reply["prompt_ids"][-1:] + tokens[:-1]])[0].log_softmax(-1)
    assert reply["logprobs"] == pytest.approx(rows[range(len(tokens)), tokens].tolist(), abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["snapkv", "streaming", exhaustive("keydiff")])
def test_no_turn_of_an_endless_chat_computes_more_than_its_own_tokens(cli, name):
    outcome = cli("chat", "-s", name, "-c", 128, *EXACT, stdin="\n".join(f"is {n} fine?" for n in range(50)))
    replies = outcome.objects
    assert len(replies[-1]["prompt_ids"]) > 1024
    for before, reply in itertools.pairwise(replies):
        assert reply["prompt_ids"][: len(before["prompt_ids"])] == before["prompt_ids"]
        assert reply["cached_tokens"] >= len(before["prompt_ids"])
    assert 0 < len(replies[-1]["prompt_ids"]) - replies[-1]["forgotten_tokens"] <= 128


@each_strategy
def test_undo_retry_and_switches_give_a_cold_runs_answer(cli, tiny, name):
    spec = f"{name}:budget=40"
    lines = [LONG, "/retry", LONG, "/undo", "/retry", "/strategy keydiff:budget=48", "so?", "/strategy paged", "and?"]
    outcome = cli("chat", "-s", spec, *EXACT, stdin="\n".join([*lines, f"/strategy {spec}", "well?"]))
    first, retried, _, after_undo, switched, exact, back = outcome.objects
    for reply in (first, retried, after_undo, switched, back):
        assert reply["forgotten_tokens"] > 0
        assert_equals_a_cold_run(tiny, reply)
    assert exact["cached_tokens"] == exact["forgotten_tokens"] == 0
    assert_logprobs_match(tiny, exact)


@pytest.mark.parametrize("kv_dtype", ["f32", "q8", "q4"])
def test_a_resumed_chat_goes_on_as_if_it_had_not_stopped(cli, home, kv_dtype):
    flags = ["-s", "snapkv:budget=40", *EXACT, "--kv-dtype", kv_dtype]
    whole = cli("chat", "--no-save", *flags, stdin=f"{LONG}\n{LONG}").objects[1]
    cli("chat", "--save", "a", *flags, stdin=LONG)
    with safetensors.safe_open(home / "data/conversations/a.safetensors", "np") as file:
        assert file.metadata()["version"] == "4" and len(file.get_tensor("layer 0/kv")) <= 40
    (resumed,) = cli("chat", "--resume", "a", *flags, stdin=LONG).objects
    assert (resumed["cached_tokens"], resumed["token_ids"]) == (whole["cached_tokens"], whole["token_ids"])
    assert resumed["logprobs"] == pytest.approx(whole["logprobs"], abs=1e-4)


@each_strategy
@pytest.mark.parametrize("undone", ["so?", "the weather in the north is fine. " * 3], ids=["short", "evicts"])
def test_an_undo_has_the_same_effect_after_leaving(cli, home, name, undone):
    flags = ["-s", f"{name}:budget=96", *EXACT]
    unbroken = cli("chat", "--no-save", *flags, stdin=f"{LONG}\n{undone}\n/undo\nnext").objects[-1]
    cli("chat", "--save", "a", *flags, stdin=f"{LONG}\n{undone}")
    cache = home / "data/conversations/a.safetensors"
    with_the_turn = cache.read_bytes()
    cli("chat", "--resume", stdin="/undo")
    for _ in range(2):
        (resumed,) = cli("chat", "--resume", "--no-save", "--json", stdin="next").objects
        assert resumed["logprobs"] == pytest.approx(unbroken["logprobs"], abs=1e-4)
        cache.write_bytes(with_the_turn)  # as earlier versions left it


@pytest.mark.parametrize("other", ["paged", "keydiff:budget=48", "streaming:budget=40"])
def test_a_cache_that_has_forgotten_serves_no_other_strategy(cli, tiny, other):
    cli("chat", "--save", "a", "-s", "keydiff:budget=40", *EXACT, stdin=LONG)
    outcome = cli("chat", "--resume", "a", "-s", other, *EXACT, stdin="next")
    assert "has forgotten" in outcome.err and outcome.objects[0]["cached_tokens"] == 0
    assert_equals_a_cold_run(tiny, outcome.objects[0])


def test_a_prompt_cache_is_used_as_far_as_it_gives_a_cold_runs_answer(cli, tiny, tmp_path):
    def complete(prompt):
        flags = ["--raw", "-s", "keydiff:budget=40", "--prompt-cache", tmp_path / "prompt.kv", *EXACT]
        outcome = cli("complete", prompt, *flags)
        (reply,) = outcome.objects
        assert_equals_a_cold_run(tiny, reply)
        assert ("has forgotten" in outcome.err) == ("other" in prompt)
        return reply["cached_tokens"]

    assert complete(LONG + "END") == 0
    assert complete(LONG + "END 12 345") > 40
    assert complete(LONG[:200] + "other") == 0


def test_the_reports_say_what_is_forgotten(cli):
    outcome = cli("chat", "-s", "keydiff", "-c", 48, "-n", 3, "--ignore-eos", stdin=f"{LONG}\n/cache\n/stats\n/compare")
    assert outcome.status == 0
    for words in ("· forgotten", "layer 1 ", "more forgotten", "only keydiff can hold it", "approximate"):
        assert words in outcome.err


@pytest.mark.slow
def test_the_status_line_says_so(terminal):
    screen = terminal("chat", "-s", "streaming:budget=32", "-n", 3, "--ignore-eos")
    screen.enter(LONG)
    screen.wait_for("forgotten")


def test_a_saved_conversation_cannot_name_a_file_to_run(cli, home, tmp_path):
    source = Path(shutil.copy(EXAMPLE, tmp_path / "mine.py"))
    cli("chat", "--save", "a", "-s", f"{source}:ShortKeys:budget=40", *EXACT, stdin=LONG)
    path = home / "data/conversations/a.json"
    content = json.loads(path.read_text())
    content["model_settings"]["strategy"] = f"{source}:ShortKeys"
    path.write_text(json.dumps(content))
    source.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    outcome = cli("chat", "--resume", "a", *EXACT, stdin="next")
    assert not (tmp_path / "ran").exists() and "mine.py" in outcome.err


@pytest.mark.parametrize(
    ("spec", "status", "word"),
    [
        (f"{EXAMPLE}", 2, "Name the class"),
        (f"{EXAMPLE}:ShortKey", 2, "ShortKeys"),
        (f"{EXAMPLE}:Held", 1, "not a subclass"),
        (f"{EXAMPLE}:Random:sed=1", 2, "seed"),
        ("nowhere.py:Thing", 2, "no file"),
        ("no.such.module:Thing", 2, "no strategy or module"),
    ],
)
def test_wrong_class_paths(cli, spec, status, word):
    cli("complete", "hi", "-s", spec).assert_refused(status, word)


def test_a_class_in_a_module(cli):
    spec = "kvchat_strategies.paged:Paged:page_size=4"
    assert cli("complete", "hi", "-n", 1, "-s", spec, "--json").objects[0]["strategy"] == spec


def test_a_saved_cache_that_was_cut_back_serves_no_prompt(tiny, tmp_path):
    """The template rewrites each reply, so the second turn drops tokens that had a say in an eviction."""
    template = "{% for m in messages %}{{ m.content if m.role == 'user' else 'ok' }}|{% endfor %}"
    settings = {"strategy": "streaming:budget=40,block=8", "kv_dtype": "f32", "chat_template": template}
    options = kvchat.Options(temperature=0, max_tokens=12, ignore_eos=True)
    chat = kvchat.load(tiny, **settings).converse()
    chat.send(LONG, options)
    second = chat.send("and so?", kvchat.Options(max_tokens=1))
    chat.save_cache(tmp_path / "kv")
    prompt = second.prompt_ids + second.token_ids
    engine = kvchat.load(tiny, **settings)
    assert second.cached_tokens and engine.load_cache(tmp_path / "kv")
    reply = engine.complete(prompt, options)
    assert reply.logprobs == pytest.approx(kvchat.load(tiny, **settings).complete(prompt, options).logprobs, abs=1e-4)
    assert reply.cached_tokens == 0
