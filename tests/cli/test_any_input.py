"""Whatever a parser is given, it yields a result or a clear error."""

import copy
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kvchat
from kvchat.cli.chat.commands import COMMANDS
from kvchat.cli.chat.editor import PrivateHistory
from kvchat.cli.chat.settings import NAMES
from tests.support import STRATEGIES

pytestmark = pytest.mark.slow
reusing_fixtures = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])

NUMBERS = ["0", "-1", "3", "17", "1e9", "nan", "inf", "9" * 12, "9" * 30, "9" * 5000, "٣", "0.5", "true", ""]
TEXT = st.text(st.characters(codec="utf-8"), max_size=8) | st.sampled_from(["hi", "<|im_end|>", '["', "[" * 3000])
KEYS = ["id", "prompt", "messages", "continue_final_message", "role", "content", "type", "text", "tool_calls", "name"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.sampled_from(["user", "text", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)
ROLE = st.sampled_from(["user", "assistant", "system", "tool"])
MESSAGE = st.fixed_dictionaries({"role": ROLE | JSON, "content": TEXT | JSON}, optional={"tool_calls": JSON})
ROW = JSON | st.fixed_dictionaries(
    {"messages": st.lists(MESSAGE, max_size=3)}, optional={"id": JSON, "continue_final_message": st.booleans()}
)


def assert_clean(outcome):
    assert "unexpected" not in outcome.err and "Traceback" not in outcome.err, outcome.err
    assert outcome.status == 0 or "Error" in outcome.err


@reusing_fixtures
@given(rows=st.lists(ROW.map(json.dumps), min_size=5, max_size=15))
def test_batch_lines(cli, rows):
    outcome = cli("complete", "--batch", "-", "-n", 1, stdin="\n".join(['{"prompt": "hi"}', *rows]))
    assert_clean(outcome)
    answers = [json.loads(line, parse_constant=pytest.fail) for line in outcome.out.splitlines()]
    assert [answer["line"] for answer in answers] == list(range(1, len(rows) + 2))


@reusing_fixtures
@given(
    start=st.sampled_from([b"", b"\xff\xfe", b"\xef\xbb\xbf", b"\xff\xfe\0\0", b"text\n"]), data=st.binary(max_size=40)
)
def test_any_bytes(cli, start, data):
    for flags in ([], ["--batch", "-"]):
        assert_clean(cli("complete", "-n", 1, *flags, stdin=start + data))


OPTIONS_OF_MASKS = ["block_size", "window", "window=4,sinks", "prefix"]
OPTION = st.tuples(
    st.sampled_from(["page_size", "align", "block_size", "window", "sinks", "prefix", "mask_mod", ""]),
    st.sampled_from(NUMBERS) | TEXT,
).map("=".join)


@settings(reusing_fixtures, max_examples=100)
@given(name=st.sampled_from(STRATEGIES), options=st.lists(OPTION, max_size=2))
def test_strategy_options(tiny, name, options):
    try:
        engine = kvchat.load(tiny, strategy=f"{name}:{','.join(options)}", context=64, max_batch=1)
        reply = engine.complete("the weather", kvchat.Options(max_tokens=2, ignore_eos=True))
    except kvchat.KvchatError as error:
        assert options and len(str(error)) < 400
    else:
        assert len(reply.token_ids) == 2


@pytest.mark.parametrize("option", ["paged:page_size", *(f"block-mask-sliced:{name}" for name in OPTIONS_OF_MASKS)])
def test_every_number_as_a_strategy_option(cli, option):
    outcomes = {number: cli("complete", "hi", "-n", 1, "-c", 64, "-s", f"{option}={number}") for number in NUMBERS}
    for outcome in outcomes.values():
        assert_clean(outcome)
    assert (outcomes["3"].status, outcomes["-1"].status, outcomes["0.5"].status) == (0, 2, 2)


SETTING = st.tuples(st.sampled_from(list(NAMES)), st.sampled_from(NUMBERS) | TEXT).map(" ".join)
COMMAND = st.tuples(
    st.sampled_from(sorted(COMMANDS.keys() - {"/exit", "/compare"})),
    st.just("") | TEXT | st.sampled_from([*STRATEGIES, "~nobody/x", "'", ".", "a" * 300]),
).map(" ".join)


@reusing_fixtures
@given(lines=st.lists(COMMAND | SETTING.map("/set {}".format) | st.just("hello"), min_size=8, max_size=20))
def test_slash_commands(cli, tmp_path, monkeypatch, lines):
    monkeypatch.chdir(tmp_path)
    lines = [line for line in lines if not line.startswith(("/export /", "/export ~", "/export .."))]
    assert_clean(cli("chat", "-n", 2, "-c", 128, stdin="\n".join(["hello", *lines])))


@pytest.fixture
def stored(cli, home, tmp_path):
    """A conversation that uses every field, and its cache."""
    (tmp_path / "notes").write_text("x")
    lines = ["/set top-k 3", "/system hush", f"/file {tmp_path}/notes", *["q" * 60] * 4]
    cli("chat", "--save", "a", "-n", 2, "-c", 256, stdin="\n".join(lines))
    path = home / "data/conversations/a.json"
    return path, json.loads(path.read_text()), path.with_suffix(".safetensors").read_bytes()


def places_in(value):
    """Each container and key, at any depth."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


@settings(reusing_fixtures, max_examples=80)
@given(data=st.data())
def test_conversation_files(cli, stored, data):
    path, content = stored[0], copy.deepcopy(stored[1])
    assert all(content[name] for name in ("overflows", "files", "reply_ids", "model_settings"))
    places = list(places_in(content))
    container, key = places[data.draw(st.integers(0, len(places) - 1))]
    container[key] = data.draw(JSON)
    path.write_text(text := json.dumps(content))
    assert_clean(cli("conversations"))
    assert_clean(cli("chat", "--resume", "a", "--no-save", "-n", 1, stdin="/continue\n/stats\nmore\n/undo\n/undo"))
    assert path.read_text() == text


@reusing_fixtures
@given(at=st.integers(0, 700), junk=st.binary(max_size=3), cut=st.booleans())
def test_cache_files_and_the_history(cli, stored, at, junk, cut):
    path, _, cache = stored
    damaged = cache[:at] + junk + (b"" if cut else cache[at + len(junk) :])
    path.with_suffix(".safetensors").write_bytes(damaged)
    outcome = cli("chat", "--resume", "a", "--no-save", "-n", 1, stdin="more")
    assert outcome.status == 0 and (damaged in (cache, b"") or "computed again" in outcome.err)
    assert all(
        isinstance(line, str) for line in PrivateHistory(path.with_suffix(".safetensors")).load_history_strings()
    )


@given(seed=st.integers(0, 99), data=st.data())
@reusing_fixtures
def test_stop_strings(engine, seed, data):
    free = engine.complete("hi", kvchat.Options(seed=seed, max_tokens=30)).text
    own = st.integers(0, len(free)).map(lambda start: free[start : start + 2])
    stops = data.draw(st.lists((own | TEXT | st.sampled_from(["\ufffd", "<s>"])).filter(bool), min_size=1, max_size=3))
    text = engine.complete("hi", kvchat.Options(seed=seed, max_tokens=30, stop=stops)).text
    assert free.startswith(text) and not any(stop in text for stop in stops)
    if not any("<" in stop for stop in stops):  # a control token is no part of the text
        assert text == free or any(free.startswith(stop, len(text)) for stop in stops)


@pytest.mark.parametrize("stop", ["", "\ud800", 3])
def test_what_cannot_be_a_stop_string(stop):
    with pytest.raises(kvchat.UsageError, match="stop string"):
        kvchat.Options(stop=["fine", stop])
