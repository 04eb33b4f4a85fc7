"""`--draft auto` against `none`, in alternating pairs: the rate of decoding, and whether the replies are the same."""

from statistics import median
from typing import NamedTuple

import kvchat
from kvchat import Options

from .page import Table
from .running import PASSAGE, STORIES

TABLE = Table("drafts", ("Task",), ("`none`", "`auto`", "Ratio", "Same replies"))
EDIT = f"{PASSAGE}\n\nRepeat the text above word for word, but change Karn Point to Gull Point."


class Task(NamedTuple):
    label: str
    prompts: list[str]
    options: Options


# None ignores EOS: past its end a reply repeats itself, which would flatter the drafts.
TASKS = {
    "open": Task("Open text", STORIES[:1], Options(temperature=0, max_tokens=256)),
    "sampled": Task("Open text, sampled with a seed", STORIES[:1], Options(seed=0, max_tokens=256)),
    "batch": Task("Open text, a batch of eight", STORIES, Options(temperature=0, max_tokens=128)),
    "edit": Task("Editing a 300-token passage", [EDIT], Options(temperature=0, max_tokens=300)),
}


class Run(NamedTuple):
    rate: float
    replies: list[list[int]]


def run(engine: kvchat.Engine, task: Task) -> Run:
    engine.strategy.forget()  # so that every run computes the same
    replies = []
    for reply in engine.complete_many(task.prompts, task.options):
        if isinstance(reply, Exception):
            raise reply
        replies.append(reply)
    decoded = sum(len(reply.token_ids) - 1 for reply in replies)  # the first token comes from the prefill
    seconds = max(reply.timings.decode_s for reply in replies)
    return Run(decoded / seconds, [reply.token_ids for reply in replies])


def record(model: str, task: Task, pairs: int = 5) -> None:
    engines = [kvchat.load(model, draft=draft, max_batch=len(task.prompts)) for draft in ("none", "auto")]
    runs = [[run(engine, task) for engine in engines] for _ in range(pairs)]
    rates = [f"{median(each.rate for each in side):.1f}" for side in zip(*runs)]
    gain = median(drafted.rate / plain.rate for plain, drafted in runs)
    prompts = range(len(task.prompts))
    same = sum(all(plain.replies[index] == drafted.replies[index] for plain, drafted in runs) for index in prompts)
    TABLE.record(task.label, *rates, f"**{gain:.2f}x**", f"{same} of {len(prompts)}")
