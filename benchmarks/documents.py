"""The cache on disk, long files and long batches, through the command line. Run nothing else meanwhile.

python -m benchmarks.documents TEXT_FILE [second_question|first_run|agreement|many_blocks|crowd|batch|long_file ...]
"""

import csv
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from kvchat.system.storage import cache_folder
from kvchat.text.load_tokenizer import tokenizer_of
from kvchat.text.streaming import decode
from kvchat_weights import open_checkpoint

from .running import GRANITE, KVCHAT, Run, choose, empty_home, header, kvchat, row, run, smol

MODEL = smol("360M")
QUESTIONS = [f"What does the text say about {topic}?" for topic in ("size", "colour", "food", "names", "places")]


def scratch(name: str) -> Path:
    return Path(os.environ["KVCHAT_HOME"], name)


def document(text: str, tokens: int, model: str = MODEL) -> Path:
    """No model is loaded here, since a child's peak memory is at least its parent's."""
    tokenizer = tokenizer_of(open_checkpoint(model))
    path = scratch(f"{tokens}.txt")
    path.write_text(decode(tokenizer, tokenizer.encode_raw(text[: 6 * tokens])[:tokens]))
    return path


def ask(question: str, *flags: object, tokens: int = 1) -> Run:
    return kvchat("complete", question, "-m", MODEL, "-n", tokens, "--temp", 0, *flags)


def computed(reply: dict[str, Any]) -> int:
    return len(reply["prompt_ids"]) - int(reply["cached_tokens"])


def blocks() -> list[Path]:
    return list(cache_folder("prompts").glob("*/blocks/*"))


def median_s(runs: list[Run]) -> float:
    return statistics.median(each.seconds for each in runs)


def second_question(text: str) -> None:
    path = document(text, 4000)
    ask("What is this about?", "-f", path)
    long, short = zip(*((ask(question, "-f", path), ask(question)) for question in QUESTIONS * 2))
    counts = [computed(each.objects[0]) for each in long]
    row("A second question: tokens computed, its own included", f"{min(counts)} to {max(counts)}")
    row("Its first token; a short prompt's", f"{median_s(list(long)):.2f} s; {median_s(list(short)):.2f} s")


def first_run(text: str) -> None:
    path = document(text, 4000)
    ask("Hello")

    def cold(*flags: str) -> Run:
        shutil.rmtree(cache_folder("prompts"), ignore_errors=True)
        return ask(QUESTIONS[0], "-f", path, *flags)

    pairs = [(cold(), cold("--no-save")) for _ in range(5)]
    ratios = sorted(saving.seconds / other.seconds for saving, other in pairs)
    spread = f"{statistics.median(ratios):.3f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    row("The first run, against `--no-save`", f"{spread} of {median_s([other for _, other in pairs]):.1f} s")


def agreement(text: str) -> None:
    flags = ("-f", document(text, 4000), "--kv-dtype", "f32")
    cold, warm = (ask(QUESTIONS[0], *flags, tokens=32).objects[0] for _ in range(2))
    assert cold["token_ids"] == warm["token_ids"] and computed(warm) < 100
    difference = max(abs(one - other) for one, other in zip(cold["logprobs"], warm["logprobs"]))
    row("Log-probabilities against a cold run's, in f32", f"within {difference:.1e}")


def many_blocks(text: str) -> None:
    """The added blocks are empty, since only their number could matter."""
    path = document(text, 3200)
    ask("What is this about?", "-f", path)
    few = Path(os.environ["KVCHAT_HOME"])
    many = shutil.copytree(few, scratch("many"))
    folder = many / blocks()[0].parent.relative_to(few)
    for number in range(100_000):
        (folder / f"{number:032x}-{number % 100}").touch()

    def start(home: Path, question: str) -> Run:
        with patch.dict(os.environ, KVCHAT_HOME=str(home)):
            return ask(question, "-f", path)

    with_many, with_few = zip(*((start(many, question), start(few, question)) for question in QUESTIONS * 2))
    row(
        "That, beside 100,000 blocks; beside 100",
        f"{median_s(list(with_many)):.2f} s; {median_s(list(with_few)):.2f} s",
    )


def crowd(text: str) -> None:
    """Eight processes at a time, a quarter of them killed, while blocks are damaged."""
    budget = 100e6
    chance = random.Random(0)
    prompts = [text[:1500] + text[start : start + 1200] for start in (5000, 10000, 15000)]
    command = [*KVCHAT, "complete", "-m", MODEL, "--raw", "--json", "-n4", "--temp=0", "--kv-dtype=f32", "-t1"]
    cold = {prompt: run([*command, prompt, "--no-save"]).objects[0] for prompt in prompts}

    def reply(prompt: str, patience_s: float | None) -> dict[str, Any] | None:
        with suppress(subprocess.TimeoutExpired):  # it is killed
            ended = subprocess.run([*command, prompt], input=b"", capture_output=True, timeout=patience_s, check=True)
            return dict(json.loads(ended.stdout))
        return None

    jobs = [(chance.choice(prompts), chance.uniform(5, 30) if number % 4 == 3 else None) for number in range(24)]
    peak = 0
    with patch.dict(os.environ, KVCHAT_KV_BUDGET_MB=str(budget / 1e6)), ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(reply, *job) for job in jobs]
        while not all(future.done() for future in futures):
            time.sleep(0.2)
            with suppress(OSError, IndexError):
                peak = max(peak, sum(path.stat().st_size for path in blocks()))
                if chance.random() < 0.05:
                    with chance.choice(blocks()).open("r+b") as file:
                        file.seek(chance.randrange(100_000))
                        file.write(b"damage")
    ended = [(cold[prompt], found) for (prompt, _), future in zip(jobs, futures) if (found := future.result())]
    same = sum(first["token_ids"] == later["token_ids"] for first, later in ended)
    reused = sum(later["cached_tokens"] > 0 for _, later in ended)
    row("A crowd: replies equal to their cold runs", f"{same} of {len(ended)}, of which {reused} reused blocks")
    row("Its peak on disk", f"{peak / 1e6:.1f} of {budget / 1e6:.0f} MB")


def batch(text: str) -> None:
    words = [word for word in text.split() if word.isalpha()]

    def command(rows: int, output: Path) -> list[Any]:
        table = scratch(f"{rows}.csv")
        table.write_text("id,words\n" + "".join(f"{at},{' '.join(words[at : at + 4])}\n" for at in range(rows)))
        flags = ["-m", MODEL, "-q", "q8", "-n", "2", "--raw", "--batch", table, "--output", output]
        return [*KVCHAT, "complete", "Row {id} has these words: {words}", *flags]

    ask("Hello", "-q", "q8")
    small = run(command(1000, scratch("small.csv")))
    for _ in range(3):
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(command(10_000, scratch("large.csv")), input=b"", capture_output=True, timeout=20)
    large = run(command(10_000, scratch("large.csv")))
    with scratch("large.csv").open(encoding="utf-8-sig", newline="") as file:
        is_whole = [int(each["id"]) for each in csv.DictReader(file)] == list(range(10_000))
    row("10,000 rows, killed three times: each once and in order", is_whole)
    row("Their peak memory; that of 1,000", f"{large.peak_bytes / 1e6:.0f} MB; {small.peak_bytes / 1e6:.0f} MB")


def long_file(text: str) -> None:
    flags = ("-m", GRANITE, "-f", document(text, 20_000, GRANITE))
    first, second = (ask(question, *flags) for question in QUESTIONS[:2])
    row("Granite 4 on 20,000 tokens: a first question; a second", f"{first.seconds:.0f} s; {second.seconds:.1f} s")
    own, given = (min(ask("Hello", "-m", GRANITE, *more).peak_bytes for _ in range(3)) for more in ([], ["-c8192"]))
    row("A short prompt's peak memory; with `-c 8192`", f"{own / 1e6:.0f} MB; {given / 1e6:.0f} MB")


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    text = Path(sys.argv[1]).read_text()
    measures = [second_question, first_run, agreement, many_blocks, crowd, batch, long_file]
    chosen = choose(measures, sys.argv[2:], __doc__)
    header("What", "Result")
    for measure in chosen:
        with empty_home():
            measure(text)


if __name__ == "__main__":
    main()
