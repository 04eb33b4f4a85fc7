import csv
import io

import pytest

from kvchat.diagnostics.compare import Comparison
from kvchat.diagnostics.contender import Contender
from kvchat.diagnostics.workloads import synthetic
from kvchat_strategies.static_masked import StaticMasked
from tests.support import STRATEGIES

SMALL = ["compare", "-n", 4, "--repeats", 2, "-c", 512]
SLOT = 2 * 2 * 2 * 8 * 2  # keys and values, layers, heads, head_dim, bytes


def test_the_three_strategies_really_differ(cli):
    outcome = cli(*SMALL, "--depth", 100, "--prompt-tokens", 30, "--batch-size", 2, "--json")
    results = {each["strategy"]: each for each in outcome.objects[0]["results"]}
    slots = {
        name: [each[f"kv_{key}"] / SLOT for key in ("reserved_bytes", "used_bytes", "read_bytes_per_token")]
        for name, each in results.items()
    }
    assert slots == {"static-masked": [1024, 268, 512], "paged": [288, 268, 134], "block-mask-sliced": [1024, 268, 256]}
    for each in results.values():
        assert each["kl"] < 1e-5 and each["max_logit_diff"] < 0.02 and each["top1_agreement"] == 1
        assert each["prefill_tok_s"] == pytest.approx(60 / each["ttft_s"]) and each["decode_tok_s"] > 0


def test_a_wrong_strategy_exits_1_and_an_approximate_one_only_reports(cli, monkeypatch):
    windowed = cli(*SMALL, "--prompt-tokens", 30, "-s", "block-mask-sliced:window=4")
    assert windowed.status == 0 and "approximate" in windowed.out
    select = StaticMasked.select
    monkeypatch.setattr(StaticMasked, "select", lambda self, spans, window: select(self, spans, 25))
    broken = cli(*SMALL, "--prompt-tokens", 30)
    assert broken.status == 1 and broken.out.count("DISAGREES") == 1 and "static-masked disagrees" in broken.err


def test_runs_alternate_and_none_profits_from_earlier_pages(engine):
    contenders = [Contender.beside(engine.strategy, name, 1) for name in ("paged", "paged:page_size=4")]
    events = []
    Comparison("tiny", contenders, repeats=2).run(synthetic(300, 40, 2, depth=16), events.append)
    assert events[3:] == ["timing paged", "timing paged:page_size=4", "timing paged:page_size=4", "timing paged"]
    assert [each.sequences[0].computed for each in contenders] == [16 + 3 * 42] * 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["hello there", "--show-cache"], ["slab 0", "table 0", "▒···"]),
        (["--sweep", "0,100,300"], ["milliseconds per token", "depth 300"]),
        (["--batch-size", 3, "--shared-prefix", 300, "--prompt-tokens", 9, "--ragged", "--show-cache"], ["]x3"]),
        (["--prompt-tokens", 9, *["-s", "block-mask-sliced:window=4,sinks=2,block_size=4"] * 5], ["sinks=2"]),
    ],
)
def test_reports_fit_80_columns(cli, arguments, words):
    outcome = cli(*SMALL, *arguments)
    assert outcome.status == 0 and max(map(len, outcome.out.splitlines())) <= 80 and "\x1b" not in outcome.out
    assert all(word in outcome.out for word in words)


def test_csv(cli):
    rows = list(csv.DictReader(io.StringIO(cli(*SMALL, "--sweep", "0,20", "--csv").out)))
    assert [(row["depth"], row["strategy"]) for row in rows] == [
        (d, s) for d in ("0", "20") for s in sorted(STRATEGIES)
    ]


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["hello", "--depth", 4], "prompt"),
        (["--sweep", "a,b"], "--sweep"),
        (["--depth", 500], "context is 512"),
        (["--json", "--csv"], "Choose one"),
        (["--repeats", 0], "repeats"),
        (["-s", "paged", "-s", "nothing"], "nothing"),
    ],
)
def test_wrong_calls(cli, arguments, word):
    cli(*SMALL, *arguments).assert_refused(2, word)


def test_the_model_and_formats_are_named_and_so_is_what_the_kl_is_against(cli, tiny):
    run = ["compare", "-s", "paged", "-q", "q4", "--prompt-tokens", 4, "-n", 1, "--repeats", 1]
    table = cli(*run).out
    assert f"{tiny}, q4 weights, f16 cache" in table and "same q4 weights" in table
    (result,) = cli(*run, "--json").objects[0]["results"]
    assert (result["model"], result["quantize"], result["kv_dtype"]) == (str(tiny), "q4", "f16")


def test_flags_that_would_do_nothing_and_a_batch_beyond_memory_are_refused(cli):
    cli("compare", "--template-var", "a=1").assert_refused(2, "template flags")
    cli("compare", "hi", "--raw", "--template-var", "a=1").assert_refused(2, "--raw")
    cli("compare", "--batch-size", 10**9).assert_refused(1, "would fit")
