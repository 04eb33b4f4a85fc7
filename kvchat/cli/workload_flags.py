"""The flags that say which tokens `kvchat compare` feeds, if it is given no prompt."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from kvchat import UsageError
from kvchat.core.errors import require_at_least
from kvchat.core.wording import counted

from .flags import option
from .inputs import name_of

if TYPE_CHECKING:
    from kvchat import Engine
    from kvchat.diagnostics.workloads import Workload

DEPTH_OF_A_TEXT = 1024


@dataclass(frozen=True)
class WorkloadFlags:
    text: Annotated[Path | None, option("--text", "FILE", "Score the -n tokens that follow --depth of its own.")] = None
    recall: Annotated[bool, option("--recall", None, "Plant facts through --depth tokens, and ask for them.")] = False
    facts: Annotated[
        int | None, option("--facts", "N", "Facts in each stretch. Default: one for 64 tokens, and at most 16.")
    ] = None
    windows: Annotated[
        int | None, option("--windows", "N", "Stretches of --text or --recall, for standard errors. Default: 1.")
    ] = None
    prompt_tokens: Annotated[
        int | None,
        option("--prompt-tokens", "N", "Tokens in the timed prefill. Default: 512; 16 in a sweep; 128 of a text."),
    ] = None
    depth: Annotated[
        int | None, option("--depth", "N", "Tokens of context. Default: 0; 1024 with --text or --recall.")
    ] = None
    batch_size: Annotated[int, option("--batch-size", "N", "Sequences that run together.")] = 1
    shared_prefix: Annotated[int, option("--shared-prefix", "N", "Common tokens before each prompt's own.")] = 0
    ragged: Annotated[bool, option("--ragged", None, "Give the prompts lengths up to --prompt-tokens.")] = False
    sweep: Annotated[str | None, option("--sweep", "N,N,...", "Several depths, drawn as a chart.")] = None

    def __post_init__(self) -> None:
        for name, least in (("prompt_tokens", 1), ("depth", 0), ("batch_size", 1), ("shared_prefix", 0)):
            require_at_least(name.replace("_", "-"), getattr(self, name), least)
        require_at_least("facts", self.facts, 1)
        require_at_least("windows", self.windows, 1)
        if self.facts and not self.recall:
            raise UsageError("--facts says how many facts --recall plants. Add --recall.")
        if self.windows and not self.reads_a_text:
            raise UsageError("--windows takes stretches of a text. Add --text or --recall.")
        if self.sweep is not None and (self.depth is not None or not all(map(str.isdecimal, self._swept))):
            raise UsageError("--sweep takes depths like 0,1024,4096, and replaces --depth.")
        if self.reads_a_text and (self.batch_size > 1 or self.shared_prefix or self.ragged):
            raise UsageError("--text and --recall read one text. Drop --batch-size, --shared-prefix and --ragged.")
        if self.shared_prefix and any(self.depths):
            raise UsageError("A shared prefix starts at the first token. Drop --depth and --sweep.")
        if self.ragged and self.batch_size == 1:
            raise UsageError("--ragged needs several sequences. Add --batch-size.")

    @property
    def reads_a_text(self) -> bool:
        return self.text is not None or self.recall

    @property
    def _swept(self) -> list[str]:
        return (self.sweep or "").replace(" ", "").split(",")

    @property
    def depths(self) -> list[int]:
        if self.sweep:
            return sorted(set(map(int, self._swept)))
        if self.depth is None:
            return [DEPTH_OF_A_TEXT if self.reads_a_text else 0]
        return [self.depth]

    @property
    def _timed_tokens(self) -> int:
        if self.prompt_tokens:
            return self.prompt_tokens
        if self.reads_a_text:
            return 128
        return 16 if self.sweep else 512

    def workloads(self, engine: "Engine", text: str, steps: int, room: int) -> list["Workload"]:
        """`room` is how many tokens every strategy can take."""
        from kvchat.diagnostics.workloads import require_fits, synthetic

        timed = self._timed_tokens
        needed = max(self.depths[-1], 1) + steps if text else self.depths[-1] + self.shared_prefix + timed + steps
        require_fits(needed, room)
        if not self.reads_a_text:
            vocab = engine.strategy.model.config.vocab_size
            shape = self.batch_size, self.shared_prefix, self.ragged
            return [synthetic(vocab, timed, steps, depth, *shape) for depth in self.depths]

        stretches = self._stretches(engine, text, needed)
        workloads = []
        for depth in self.depths:
            windows = [self._window(engine, ids, number, depth, steps) for number, ids in enumerate(stretches)]
            require_fits(max(each.quiz.length if each.quiz else 0 for each in windows), room)
            workloads.append(replace(windows[0], later_windows=tuple(windows[1:])))
        return workloads

    def _stretches(self, engine: "Engine", text: str, length: int) -> list[list[int]]:
        from kvchat.diagnostics.recall import filler
        from kvchat.diagnostics.workloads import first_tokens, stretches

        encode = partial(engine.encode, raw=True)
        count = self.windows or 1
        if not text:
            return [first_tokens(filler(length, window), length, encode) for window in range(count)]
        found = list(islice(stretches(text, length, encode), count))
        name = name_of(self.text)
        if not found:
            tokens = counted(len(first_tokens(text, length, encode)), "token")
            raise UsageError(f"{name} has {tokens}, but --depth and -n need {length}. Lower them.")
        if len(found) < count:
            problem = (
                f"{name} has only {counted(len(found), 'window')} of the {length} tokens that --depth and -n need."
            )
            raise UsageError(f"{problem} Lower them or --windows, or give a longer text.")
        return found

    def _window(self, engine: "Engine", ids: list[int], number: int, depth: int, steps: int) -> "Workload":
        """With facts, every figure is of the text that has them, so that it is read only once."""
        from kvchat.diagnostics.recall import plant
        from kvchat.diagnostics.workloads import passage, scored

        if not self.recall:
            return scored(ids, depth, self._timed_tokens, steps)
        quiz = plant(ids[:depth], partial(engine.encode, raw=True), engine.decode, self.facts, number)
        if self.text:
            workload = scored(quiz.text + ids[depth - quiz.displaced :], depth, self._timed_tokens, steps)
        else:
            workload = passage(quiz.text + ids[depth:], depth, self._timed_tokens, steps)
        return replace(workload, quiz=quiz)
