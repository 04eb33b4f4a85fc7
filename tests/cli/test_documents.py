"""-f with a question: files, folders and patterns, and what is kept of them on disk."""

import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import tokenizers

from kvchat.cli.documents import attachments
from kvchat.system.block_store import wait_for_writes
from tests.support import byte_level_tokenizer

BRIEF = ("--json", "-n", 1, "--temp", 0)


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def question_in(reply):
    prompt = tokenizers.Tokenizer.from_str(byte_level_tokenizer()).decode(reply["prompt_ids"])
    return prompt.removeprefix("user\n").removesuffix("\nassistant\n")


def labels_in(outcome):
    return re.findall(r"^(.*):\n```\n", question_in(outcome.objects[0]), re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["Why?", "-f", "a.txt"], "a.txt:\n```\nA\n```\n\nWhy?"),
        (["Why?", "-f", "a.txt", "--input-first"], "a.txt:\n```\nA\n```\n\nWhy?"),
        (["Why?", "-f", "-", "-f", "./a.txt", "-f", "*.txt"], "stdin:\n```\nP\n```\n\na.txt:\n```\nA\n```\n\nWhy?"),
        (["-f", "a.txt"], "A"),
        (["-f", "."], "a.txt:\n```\nA\n```"),
        (["Why?", "-f", "a.txt", "--raw"], "Why?\n\nA"),
        (["Why?"], "Why?\n\nP"),
        (["Why?", "-f", "a.txt", "--batch", "-"], "a.txt:\n```\nA\n```\n\nWhy?\n\nP"),
        (["Why?", "-f", "a.txt", "--batch", "-", "--input-first"], "a.txt:\n```\nA\n```\n\nP\n\nWhy?"),
        (["-f", "a.txt", "--batch", "-"], "A\n\nP"),
    ],
)
def test_the_order_of_a_prompt(cli, arguments, expected):
    write({"a.txt": "A\n"})
    assert question_in(cli("complete", *arguments, *BRIEF, stdin="P\n").objects[0]) == expected


TREE = {
    ".gitignore": "\ufeff*.log\r\n/top.txt\r\nbuild/\r\n!keep.log\r\n!.git*\r\n!.env\r\n",
    "src/.gitignore": b"# f\xfcr\nsecret*\n!secret.md\n[[:digit:]].py",
    "src/1.py": "t",
    **dict.fromkeys(["top.txt", "x.log", "keep.log", "build/b.py", "src/top.txt", "src/a.py", "src/z.log"], "t"),
    **dict.fromkeys(["src/secret.py", "src/secret.md", "src/deep/build/c.py", "src/deep/é [1].py", "src/.env"], "t"),
}


@pytest.mark.skipif(not shutil.which("git"), reason="git is the oracle")
@pytest.mark.parametrize("path", [".", "src", "src/deep", "**/*.py", "src/*"])
def test_what_git_ignores_is_left_out(cli, path):
    write(TREE)
    outside_a_repository = labels_in(cli("complete", "Why?", "-f", path, *BRIEF))
    subprocess.run(["git", "init", "-q"], check=True)
    listing = ["git", "ls-files", "-z", "--others", "--exclude-standard", f":(glob){path}" if "*" in path else path]
    listed = subprocess.run(listing, check=True, capture_output=True).stdout.decode().split("\0")
    expected = sorted(name for name in listed if name and not Path(name).name.startswith("."))
    assert labels_in(cli("complete", "Why?", "-f", path, *BRIEF)) == outside_a_repository == expected


@pytest.mark.skipif(not shutil.which("git"), reason="git is the oracle")
def test_random_rules_are_read_as_git_reads_them():
    names = ["z", "a", "A.k", "d/z", "d/a", "d/b.k", "d/e/a", "d/e/b.k", "e/d/a"]
    write(dict.fromkeys(names, "t"))
    subprocess.run(["git", "init", "-q"], check=True)
    chance = random.Random(0)
    for _ in range(60):
        subprocess.run(["git", "config", "core.ignorecase", chance.choice(["true", "false"])], check=True)
        for file in (".gitignore", "d/.gitignore", ".git/info/exclude"):
            parts = ["a", "d", "e", "*", "**", "*.k", "a.*", "[a"]
            paths = ["/".join(chance.choices(parts, k=chance.randint(1, 2))) for _ in range(chance.randint(0, 3))]
            rules = [chance.choice(["", "", "!", "/"]) + path + chance.choice(["", "", "/"]) for path in paths]
            write({file: "\n".join([*rules, "!/z"])})
        listed = subprocess.run(["git", "ls-files", "-o", "--exclude-standard"], capture_output=True, text=True).stdout
        expected = [name for name in listed.split() if name in names]
        assert list(attachments(Path())) == expected


def test_naming_a_folder_lifts_only_the_rule_that_ignores_it(cli):
    write({".gitignore": "d/*\n!d/a\n*.key\ne/", **dict.fromkeys(["d/a", "d/b", "e/a", "e/b.key"], "t")})
    assert labels_in(cli("complete", "Why?", "-f", "d", "-f", "e", *BRIEF)) == ["d/a", "e/a"]


def test_what_is_named_is_read_even_if_ignored_or_hidden(cli):
    write(TREE)
    outcome = cli("complete", "Why?", "-f", "x.log", "-f", "build", "-f", "src/.e*", *BRIEF)
    assert labels_in(outcome) == ["x.log", "build/b.py", "src/.env"]
    cli("complete", "Why?", "-f", "src/*.log").assert_refused(2, "git ignores")


@pytest.mark.skipif(not shutil.which("git"), reason="it makes the repository")
def test_a_repository_has_rules_of_its_own_and_none_from_above(cli):
    write({".gitignore": "*.md", "r/a.md": "t", "r/b": "t", "r/c": "t", "rules": "c"})
    subprocess.run(f"git init -q r && git -C r config core.excludesFile {Path.cwd()}/rules", shell=True, check=True)
    write({"r/.git/info/exclude": "b"})
    assert labels_in(cli("complete", "Why?", "-f", "r", *BRIEF)) == ["r/a.md"]
    cli("complete", "Why?", "-f", "r/.*/*").assert_refused(2, "No text file")


def test_a_file_named_as_stdin_is_a_file_in_its_folder(cli):
    write({"-": "mine"})
    assert question_in(cli("complete", "-f", ".", *BRIEF, stdin="piped").objects[0]) == "-:\n```\nmine\n```"


@pytest.mark.parametrize("path", ["d/", "d/**/*"])
def test_a_folder_gives_only_its_text(cli, path):
    write({"d/a.txt": "t", "d/b.png": b"\x89PNG\0\0", "d/c.pdf": "%PDF-1.4", "d/empty": "", "key": "secret"})
    Path("d/link").symlink_to("../key")
    Path("d/up").symlink_to("..")
    outcome = cli("complete", "Why?", "-f", path, *BRIEF)
    assert labels_in(outcome) == ["d/a.txt"]
    assert all(name in outcome.err for name in ("b.png", "pdftotext", "empty", "d/link"))


@pytest.mark.parametrize("flag", ["-f", "--batch"])
@pytest.mark.parametrize(
    ("name", "start", "way"),
    [("a.pdf", b"%PDF-1.7", "pdftotext"), ("a.DOCX", b"PK\3\4", "pandoc"), ("a.xls", b"\xd0\xcf\x11\xe0", "csv")],
)
def test_a_document_s_error_names_a_way_to_its_text(cli, flag, name, start, way):
    write({name: start + bytes(50)})
    cli("complete", "Why?", flag, name).assert_refused(2, name, way)


def test_one_reading_serves_complete_and_chat(cli, home):
    write({f"d/{number}.txt": f"{number}x" * 40 for number in range(8)})
    cold = cli("complete", "Why?", "-f", "d", "--no-save", *BRIEF).objects[0]
    assert "prompts" not in cli("cache").out
    assert cli("complete", "How?", "-f", "d", *BRIEF).objects[0]["cached_tokens"] == 0
    chat = cli("chat", "-f", "d", "--no-save", "-s", "static-masked", *BRIEF, stdin="Why?\n").objects[0]
    assert chat["prompt_ids"] == cold["prompt_ids"] and chat["cached_tokens"] > len(cold["prompt_ids"]) - 50
    write({"d/7.txt": "new"})
    changed = cli("complete", "Why?", "-f", "d", *BRIEF).objects[0]
    assert changed["cached_tokens"] > len(changed["prompt_ids"]) - 70
    wait_for_writes()
    assert "prompts" in cli("cache", "--clear", "--yes").out and not list(home.glob("cache/prompts/*"))


def test_a_conversation_s_cache_goes_before_blocks(cli, home, monkeypatch):
    monkeypatch.setenv("KVCHAT_KV_BUDGET_MB", "0.15")
    write({"a.txt": "x" * 800})
    cli("chat", "-f", "a.txt", "--save", "mine", *BRIEF, stdin="Why?\n")
    saved = home / "data/conversations/mine.safetensors"
    blocks = list(home.glob("cache/prompts/*/blocks/*"))
    assert blocks and sum(path.stat().st_size for path in [saved, *blocks]) <= 150_000
