"""Programs and plugins that follow a released manual keep working."""

import runpy
from pathlib import Path

import pytest
import torch

import kvchat
from kvchat.testing import CHECKS, FORGETTING_CHECKS
from tests.promises.programs import every_hook, first_program
from tests.promises.programs.backwards import Backwards
from tests.promises.programs.every_hook import Biased, EveryForgettingHook, EveryHook, OneBlock
from tests.promises.programs.forgetful import Random, ShortKeys
from tests.promises.programs.growing import Growing
from tests.support import REAL_MODEL, assert_logprobs_match, oracle_logprobs, random_ids

PROGRAMS = Path(__file__).parent / "programs"
GREEDY = kvchat.Options(temperature=0, max_tokens=4, ignore_eos=True)


def test_the_examples_of_the_python_api(hub_cache, tmp_path, monkeypatch):
    hub_cache("HuggingFaceTB/SmolLM2-360M-Instruct")
    monkeypatch.chdir(tmp_path)
    Path("manual.txt").write_text("the weather is fine in the north. " * 5)
    names = runpy.run_path(PROGRAMS / "python_api.py")
    assert [message["role"] for message in names["later"].messages] == ["user", "assistant"]
    assert names["later"].messages == names["chat"].messages
    assert names["engine"].load_cache("manual.kv") == names["reply"].prompt_ids


@pytest.mark.slow
def test_the_five_confusions(hub_cache):
    hub_cache(REAL_MODEL)
    assert runpy.run_path(PROGRAMS / "five_confusions.py")["one"].shape == (1, 4, 1, 16)


@pytest.mark.parametrize("strategy", ["paged", Backwards(), Growing(), EveryHook(), OneBlock()], ids=str)
def test_a_program_runs_on_each_plugin(tiny, strategy):
    first_program.main(tiny, strategy)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [Backwards(), EveryHook(), OneBlock()], ids=str)
def test_a_plugin_conforms(strategy):
    for check in CHECKS:
        check(strategy, backend="auto")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [ShortKeys(first_layer=1), Random(), EveryForgettingHook()], ids=str)
def test_a_plugin_that_forgets_conforms(strategy):
    for check in FORGETTING_CHECKS:
        check(strategy)


def test_a_plugin_is_named_by_its_file_and_takes_options(cli, tiny):
    name = f"{PROGRAMS / 'growing.py'}:Growing:recent=5"
    (reply,) = cli("complete", "hello", "-s", name, "--kv-dtype", "f32", "-n", 1, "--json").objects
    visible = torch.ones(1, *[len(reply["prompt_ids"])] * 2, dtype=torch.bool).tril().triu(-4)
    expected = oracle_logprobs(tiny, reply["prompt_ids"], visible)[-1, reply["token_ids"]]
    assert reply["logprobs"] == pytest.approx(expected.tolist(), abs=0.002)


def test_every_hook_is_called(tiny, tmp_path):
    every_hook.called.clear()
    engine, ids = kvchat.load(tiny, strategy=EveryHook(), kv_dtype="f32", max_batch=3), random_ids(30)
    cache = engine.strategy
    sequence = cache.open()
    cache.prefill([sequence], [ids])
    cache.truncate(cache.fork(sequence), 3)
    assert cache.usage().reserved >= cache.usage().used > 0
    reply = engine.complete(ids, GREEDY)
    assert reply.cached_tokens >= 16  # a whole page, at least
    assert_logprobs_match(tiny, vars(reply))
    engine.save_cache(tmp_path / "saved.kv", ids)
    cache.forget()
    engine = kvchat.load(tiny, strategy=EveryForgettingHook(budget=16, block=4, sinks=2, recent=4))
    assert engine.complete(ids, GREEDY).forgotten_tokens == 20

    hooks = "set_up extents select release share reserved_slots arrange reserve committed adopt forget joint_prefix"
    assert every_hook.called == {*hooks.split(), "approximate", "max_pass_tokens", "reach", "score", "reposition"}


def test_a_plugin_draws_its_cache(cli):
    name = "tests.promises.programs.every_hook:EveryHook"
    outcome = cli("compare", "-s", name, "--prompt-tokens", 4, "-n", 1, "--repeats", 1, "--show-cache")
    assert outcome.status == 0 and "drawn by EveryHook" in outcome.out


def test_the_engine_calls_a_plugin_s_own_prefill_and_step(tiny):
    assert kvchat.load(tiny, strategy=Biased()).complete("hello", GREEDY).token_ids == [70, 71, 71, 71]


def test_a_plugin_gathers_and_rotates_keys(tiny):
    strategy, ids = kvchat.load(tiny, strategy=EveryHook(), kv_dtype="f32").strategy, random_ids(4)
    sequence = strategy.open()
    strategy.prefill([sequence], [ids[::-1]])
    expected = strategy.cache.read(0, 4)[:, 0]  # in the first layer, a row depends only on its token and position
    strategy.truncate(sequence, 0)
    strategy.prefill([sequence], [ids])
    strategy.cache.gather(0, torch.tensor([3, 2, 1, 0]).expand(2, 2, 4))
    strategy.cache.rotate(0, torch.tensor([-3, -1, 1, 3]).expand(2, 2, 4))
    torch.testing.assert_close(strategy.cache.read(0, 4)[:, 0], expected, atol=1e-4, rtol=0)
