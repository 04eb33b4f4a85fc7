"""Several ranks give one process's answers, and each holds only its part."""

import random
import re
import shutil
from itertools import pairwise, product, takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvchat
from kvchat.diagnostics.tiny import CONFIG
from kvchat.models.shard import Shard
from kvchat_weights.parsing import parse_config
from tests.gguf_files import BLOCK_TYPES, convert
from tests.models.test_gguf import CONVERTIBLE
from tests.support import BACKENDS, REAL_MODEL, STRATEGIES, assert_logprobs_match, exhaustive, write_checkpoint

pytestmark = pytest.mark.slow
EXACT = ["--json", "--kv-dtype", "f32", "--temp", 0, "--ignore-eos"]


def finished(group):
    assert [each.status() for each in group] == [0] * len(group), group[0].text
    assert all("Error" not in each.text and not each.objects for each in group[1:])
    return group[0]


def bytes_by_rank(screen, what):
    sizes = re.search(rf"{what} ((?:[\d.]+ \w+(?: \+ )?)+)", screen.text)[1].split(" + ")
    return [float(size.split()[0]) * {"kB": 1e3, "MB": 1e6}[size.split()[1]] for size in sizes]


def assert_same(reply, alone, tolerance=0.002):
    assert reply["token_ids"] == alone["token_ids"]
    assert reply["logprobs"] == pytest.approx(alone["logprobs"], abs=tolerance)


def assert_same_until_a_tie(reply, alone, tolerance):
    """A tie within the tolerance may go either way, and the texts differ from there on."""
    pairs = zip(reply["token_ids"], alone["token_ids"], strict=True)
    same = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    assert same and reply["logprobs"][: same + 1] == pytest.approx(alone["logprobs"][: same + 1], abs=tolerance)


@pytest.mark.parametrize(
    ("real", "mode", "count", "backend"),
    [
        *product([False], ["tensor", "sequence"], [3], BACKENDS),
        *(exhaustive(*each) for each in product([False], ["tensor", "sequence"], [2], BACKENDS)),
        (True, "tensor", 2, "native"),
        exhaustive(True, "sequence", 3, "native"),
    ],
)
def test_ranks_match_one_process_across_slice_boundaries(ranks, cli, uneven, tmp_path, real, mode, count, backend):
    # Slices end at 24, or at 16 and 32. One row crosses each in its prefill, and the other while decoding.
    (batch := tmp_path / "batch.txt").write_text(f"{'the ' * 14}the\n{'the ' * 32}the\n")
    model, kv_heads = (REAL_MODEL, 3) if real else (uneven, 5)
    flags = ["complete", "--raw", "--batch", batch, "-m", model, "--backend", backend, "-s", "static-masked", *EXACT]
    flags += ["-c", 48, "-n", 20, "--max-batch", 2]
    first = finished(ranks(count, *flags, "--parallel", mode))
    assert [(len(each["prompt_ids"]), len(each["token_ids"])) for each in first.objects] == [(15, 20), (33, 15)]
    for reply, alone in zip(first.objects, cli(*flags).objects, strict=True):
        assert_same(reply, alone)
        assert_logprobs_match(model, reply)

    slot, layers = (30 * 3 * 64 * 8, 212.3e6) if real else (2 * 5 * 12 * 8, 138_240)
    heads = [(kv_heads // count + (rank < kv_heads % count)) / kv_heads for rank in range(count)]
    cache, weights = ([1 / count] * count, [1] * count) if mode == "sequence" else (heads, heads)
    assert bytes_by_rank(first, "cache") == pytest.approx([2 * 48 * slot * part for part in cache], rel=0.04)
    assert bytes_by_rank(first, "layers") == pytest.approx([layers * part for part in weights], rel=0.02)


@pytest.mark.parametrize("name", ["gemma 3", exhaustive("granite 4"), exhaustive("phi-4-mini, short")])
def test_a_gguf_file_of_another_family_is_split_within_its_blocks(ranks, tmp_path, name):
    model_type, changes = CONVERTIBLE[name]
    wide = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 16, "num_attention_heads": 16}
    if model_type != "gemma3_text":
        wide |= {"head_dim": 8, "num_attention_heads": 32, "shared_intermediate_size": 256}
    folder = write_checkpoint(tmp_path / "source", model_type, **changes | wide)
    path = convert(folder, tmp_path / "model.gguf", BLOCK_TYPES)
    slides = model_type == "gemma3_text"
    prompt = "".join(random.Random(0).choices("bcdfgjklmpq", k=950)) if slides else "hello"
    flags = ["complete", prompt, "--raw", "-m", path, "--backend", "torch", "-s", "paged", "--max-batch", 1, "-n", 4]
    first = finished(ranks(3, *flags, *EXACT, "--parallel", "tensor"))
    assert_logprobs_match(folder, first.objects[0])
    if slides:  # the prompt outgrows the cache, so sliding layers have freed rows and used them again
        layers, key_and_value = 6, 2 * 16 * 4
        assert max(bytes_by_rank(first, "cache")) < len(first.objects[0]["prompt_ids"]) * layers * key_and_value


@pytest.mark.parametrize("quantize", ["q8", "q4"])
@pytest.mark.parametrize("backend", [exhaustive("torch"), "native"])
def test_quantised_slices_have_a_single_processes_codes(ranks, cli, home, uneven, quantize, backend):
    flags = ["complete", "hello", "-m", uneven, "-q", quantize, "--backend", backend, "-n", 4, *EXACT]
    (alone,) = cli(*flags).objects
    shutil.rmtree(home)
    for expected_notices in (1, 0):  # one rank makes them, and then they are stored
        group = ranks(3, *flags, "--parallel", "tensor")
        first = finished(group)
        assert sum("Quantising" in screen.text for screen in group) == expected_notices
        if backend == "native":  # it rounds each slice's activations by themselves
            assert_same_until_a_tie(first.objects[0], alone, tolerance=0.15)
        else:
            assert_same(first.objects[0], alone)


@pytest.mark.parametrize("mode", ["tensor", exhaustive("sequence")])
def test_a_chat_switches_strategy_and_its_saved_cache_suits_any_number_of_ranks(ranks, cli, uneven, mode):
    flags = ["-m", uneven, "-c", 200, "-n", 4, *EXACT]
    (before,) = cli("chat", *flags, stdin="the weather " * 20).objects
    group = ranks(3, "chat", "--resume", *flags, "--parallel", mode)
    for strategy in STRATEGIES:
        group[0].enter(f"/strategy {strategy}")
        group[0].enter("and?")
    assert group[0].enter("/compare").count("agrees") == 3 and group[0].leave() == 0
    replies = [before, *finished(group).objects, *cli("chat", "--resume", *flags, stdin="last").objects]
    for earlier, reply in pairwise(replies):
        assert reply["cached_tokens"] >= len(earlier["prompt_ids"])
        assert_logprobs_match(uneven, reply)


@pytest.mark.parametrize("mode", [exhaustive("tensor"), "sequence"])
def test_compare_samples_drafts_and_a_q8_cache(ranks, cli, uneven, mode):
    compared = finished(
        ranks(2, "compare", "--prompt-tokens", 40, "-c", 64, "-n", 3, "--repeats", 1, "--parallel", mode)
    )
    assert compared.text.count("agrees") == 3
    for more in (["--samples", 3, "--temp", 1, "--seed", 0], ["--draft", uneven], ["--kv-dtype", "q8"]):
        flags = ["complete", "hello", "-m", uneven, "-c", 32, "-n", 12, *EXACT, *more]
        for pair in zip(finished(ranks(2, *flags, "--parallel", mode)).objects, cli(*flags).objects, strict=True):
            assert_same(*pair, tolerance=0.02 if "q8" in more else 0.002)


@given(st.integers(1, 9), st.integers(1, 8), st.integers(1, 72), st.integers(72, 3000))
def test_shards_cover_a_model_exactly_once(kv_heads, group, count, inner):
    shape = {"num_attention_heads": kv_heads * group, "num_key_value_heads": kv_heads, "intermediate_size": inner}
    config = parse_config(CONFIG | shape | {"vocab_size": 101}, "test")
    if count > kv_heads * group:
        with pytest.raises(kvchat.UsageError, match="too few"):
            Shard(config, 0, count)
        return
    assert [token for rank in range(count) for token in Shard(config, rank, count).vocab] == list(range(101))
    shards = [Shard(config, rank, count).layers[0] for rank in range(count)]
    for name, total in (("heads", kv_heads * group), ("inner", inner)):
        assert [index for each in shards for index in getattr(each, name)] == list(range(total))
        assert all(getattr(each, name) for each in shards)
    assert [head for each in shards if each.is_first_with_its_kv_heads for head in each.kv_heads] == [*range(kv_heads)]
    assert all({head // group for head in each.heads} == set(each.kv_heads) for each in shards)
