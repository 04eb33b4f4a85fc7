"""Finding GGUF files, and what can be wrong with them."""

import random
import shutil
import struct

import gguf
import pytest

from kvchat_weights import CheckpointError, open_checkpoint
from kvchat_weights.gguf import header, names
from tests.gguf_files import WIDE, convert
from tests.support import write_checkpoint
from tests.weights.test_refusals import POINTER

RUN = ["complete", "hi", "-n", 4, "--temp", 0, "--json", "-m"]


@pytest.fixture
def make(editable, tmp_path):
    (tmp_path / "files").mkdir()
    return lambda name="model.gguf", **options: convert(editable, tmp_path / "files" / name, **options)


@pytest.fixture
def refused(cli):
    return lambda path, *words: cli("complete", "hi", "-m", path).assert_refused(1, *words)


@pytest.fixture
def same_reply(cli):
    def check(model):
        outcome = cli(*RUN, model)
        assert outcome.status == 0, outcome.err
        expected = cli(*RUN[:-1]).objects[0]
        assert all(outcome.objects[0][field] == expected[field] for field in ("prompt_ids", "token_ids", "text"))
        return outcome

    return check


def test_a_file_is_known_by_its_header_and_its_neighbours_are_not_read(make, same_reply, cli):
    path = make("sha256-0123")
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        (path.parent / name).write_text("damaged")
    assert "Using" not in same_reply(path).err


def test_a_split_model_opens_by_any_part_or_its_folder(make, same_reply, refused):
    first = make(tensors_in_a_part=8)
    _, second, third = sorted(first.parent.iterdir())
    for model in (first, third, first.parent):
        same_reply(model)
    shutil.copy(third, second)
    refused(first, second.name, "not part 2")
    second.unlink()
    refused(first, f"{second.name} is missing")
    refused(first.parent, "no whole language model")
    refused(first.rename(first.with_name("renamed.gguf")), "one of 3 parts")


def test_a_folder_of_several_models_is_no_choice(make, refused):
    make("a.gguf")
    refused(make("b.gguf").parent, "2 GGUF models", "a.gguf, b.gguf")


def test_a_chat_resumes_from_another_directory(make, cli, monkeypatch, saved, tmp_path):
    monkeypatch.chdir(make().parent)
    assert cli("chat", "-m", "model.gguf", "-n", 2, stdin="one").status == 0
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KVCHAT_MODEL")
    assert cli("chat", "--resume", stdin="two").status == 0 and saved()[::2] == ["one", "two"]


def test_sampling_defaults_come_from_the_file(make):
    path = make(keys={"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    assert open_checkpoint(str(path)).generation == {"temperature": 0.6, "top_k": 20}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"llama.expert_count": 8}, ["ffn_down.weight, which its config does not explain"]),
        ({"general.type": "adapter"}, ["LoRA"]),
        ({"tokenizer.ggml.pre": "falcon"}, ["pre-tokenizer 'falcon'"]),
        ({"tokenizer.ggml.pre": None}, ["pre-tokenizer 'default'"]),
        ({"tokenizer.ggml.model": "t5"}, ["tokenizer 't5'"]),
        ({"tokenizer.ggml.token_type": [1, 1]}, ["token_type", "one for each token"]),
        ({"tokenizer.ggml.merges": ["no such"]}, ["damaged", "tokenizer"]),
        ({"llama.block_count": 10**9}, ["block_count", "damaged"]),
        ({"llama.block_count": 3}, ["lacks the tensor blk.2"]),
        ({"llama.feed_forward_length": 64}, ["has the shape", "damaged"]),
        ({"llama.rope.scaling_beta": 0.1}, ["ollama's own form"]),
        ({"general.sampling.top_p": 7.0}, ["GGUF file's keys", "top_p"]),
        ({"llama.attention.head_count_kv": [2, 1]}, ["head_count_kv"]),
        ({"llama.attention.causal": False}, ["both directions"]),
        ({"llama.rope.scaling.type": "dynamic"}, ["RoPE type 'dynamic'"]),
    ],
)
def test_keys(make, refused, keys, words):
    refused(make(keys=keys), *words)


def test_another_architecture_or_type_is_named(make, refused, tmp_path):
    path = make()
    path.write_bytes(path.read_bytes().replace(b"llama", b"mamba"))
    refused(path, "architecture 'mamba'")
    refused(convert(write_checkpoint(tmp_path / "wide", **WIDE), path, ["F16", "TQ2_0"]), "TQ2_0 weights", "Q4_K_M")
    assert {each.value: each.name for each in gguf.GGMLQuantizationType} == header.TYPE_NAMES


@pytest.mark.parametrize(
    ("offset", "written", "words"),
    [
        (0, b"GGML", ["damaged"]),
        (0, POINTER.encode(), ["Git LFS pointer"]),
        (4, struct.pack("<I", 1), ["version 1"]),
        (4, struct.pack(">I", 3), ["big-endian"]),
        (8, struct.pack("<Q", 2**60), ["damaged", "tensors"]),
        (16, struct.pack("<Q", 2**60), ["damaged", "keys"]),
        (24, struct.pack("<Q", 2**63), ["damaged", "a text of"]),
    ],
)
def test_a_damaged_header(make, refused, offset, written, words):
    path = make()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(written)
    refused(path, *words)


def test_any_truncation_is_called_so(make):
    path = make()
    whole = path.read_bytes()
    for length in (0, 3, 4, 23, *random.Random(0).sample(range(8000), 30), len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match="truncated or damaged"):
            open_checkpoint(str(path))


@pytest.mark.slow
def test_no_damage_to_a_header_gets_past_as_another_error(make):
    path = make()
    whole = path.read_bytes()
    start_of_data = gguf.GGUFReader(path).data_offset
    generator = random.Random(0)
    places = [*range(700), *range(start_of_data - 1800, start_of_data)]  # the vocabulary lies between
    refusals = 0
    for place in generator.sample(places, 500):
        path.write_bytes(whole[:place] + bytes([generator.choice([0, 1, 9, 127, 255])]) + whole[place + 1 :])
        try:
            open_checkpoint(str(path))
        except CheckpointError:
            refusals += 1
    assert refusals > 300


FILES = [
    "README.md",
    "mmproj-f16.gguf",
    "m-BF16.gguf",
    "m-IQ4_XS.gguf",
    "m-Q2_K.gguf",
    "m-Q4_K_M.gguf",
    "m.q4_k_s.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "../m-Q5_0.gguf",
    "m-imatrix-Q6_K.gguf",
    "m.imatrix.gguf",
]


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        ("Q6_K", 10),
        ("m.imatrix", None),
        ("", 5),
        ("q4_k_m", 5),
        ("Q4_K_S", 6),
        ("Q8_0", 7),
        ("bf16", 2),
        ("F16", None),
        ("Q4_K", None),
        ("Q5_0", None),
    ],
)
def test_a_quantisation_is_a_whole_word_in_any_case(quantization, expected):
    assert names.find(names.models_among(FILES), quantization) == (expected and FILES[expected])


def test_downloaded_files_are_listed_found_and_deleted(make, hub_cache, cli, same_reply, home):
    make("m-Q8_0.gguf")
    snapshot = hub_cache("acme/Model-GGUF", make("m-F32.gguf").parent)
    (listed,) = cli("models", "--json").objects
    assert (listed["family"], listed["runs"], listed["gguf_files"]) == ("llama", True, ["m-F32.gguf", "m-Q8_0.gguf"])
    assert "m-Q8_0.gguf" in cli("models").out
    assert "Using m-Q8_0.gguf" in same_reply("acme/Model-GGUF").err
    assert "Using" not in same_reply("model-gg:f32").err
    cli("complete", "hi", "-m", "acme/Model-GGUF:Q4_0").assert_refused(1, "acme/Model-GGUF:Q4_0 is not cached")
    assert cli(*RUN, "acme/Model-GGUF:F32", "-q", "q8").status == 0 and list(home.rglob("*.q8.safetensors"))
    assert cli("models", "--delete", "acme/Model-GGUF", "-y").status == 0
    assert not snapshot.exists() and not list(home.rglob("*.q8.safetensors"))


def test_a_chat_keeps_its_file_when_another_is_downloaded_from_a_later_revision(make, hub_cache, cli, monkeypatch):
    first = hub_cache("acme/Model-GGUF", make("m-Q8_0.gguf").parent)
    assert cli("chat", "-m", "acme/Model-GGUF", "-n", 2, stdin="one").status == 0
    (later := first.with_name("b" * 40)).mkdir()
    shutil.copy(make("m-Q4_K_M.gguf"), later)
    (first.parents[1] / "refs/main").write_text(later.name)
    assert cli("models", "--json").objects[0]["gguf_files"] == ["m-Q4_K_M.gguf", "m-Q8_0.gguf"]
    monkeypatch.delenv("KVCHAT_MODEL")
    assert cli("chat", "--resume", "--json", stdin="two").objects[0]["cached_tokens"] > 0
    cli("models", "--delete", "acme/Model-GGUF:Q8_0").assert_refused(2, "all its GGUF files")


def test_ollamas_gemma_is_refused_rather_than_misread(refused, tmp_path):
    folder = write_checkpoint(tmp_path / "gemma", "gemma3_text", head_dim=8)
    refused(convert(folder, tmp_path / "blob", keys={"tokenizer.ggml.model": "llama"}), "ollama's own form of gemma3")
