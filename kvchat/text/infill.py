"""Fill-in-the-middle prompts, laid out as llama.cpp does it, but with any BOS before the other files."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvchat.core.errors import UsageError, require_characters
from kvchat.core.tags import any_of

from .tokenizer import Tokenizer

_BAR = "\uff5c"  # DeepSeek's is wide
# By their names in a GGUF file's keys.
_SPELLINGS = {
    "pre": f"<|fim_prefix|> <fim-prefix> <fim_prefix> <{_BAR}fim▁begin{_BAR}> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
    "suf": f"<|fim_suffix|> <fim-suffix> <fim_suffix> <{_BAR}fim▁hole{_BAR}> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
    "mid": f"<|fim_middle|> <fim-middle> <fim_middle> <{_BAR}fim▁end{_BAR}> <MID> ▁<MID> <|code_middle|> <|middle|>",
    "pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> <EOT> ▁<EOT>",
    "rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "sep": "<|file_sep|>",
}
_SNIPPET = "\n\n--- snippet ---\n\n"  # begins a file where no token does


class Gap(NamedTuple):
    before: str
    line: str  # the current one, up to the gap. It is tokenized apart, so that typing changes no earlier token.
    after: str
    files: Sequence[tuple[str, str]]  # the names and texts of others


class Infill:
    def __init__(self, tokenizer: Tokenizer, declared: Mapping[str, int]) -> None:
        """`declared` has the tokens that a GGUF file names."""
        self._tokenizer = tokenizer
        added = tokenizer.added
        spelled = {role: added[text] for role, texts in _SPELLINGS.items() for text in texts.split() if text in added}
        self._tokens = spelled | dict(declared)
        if not self._tokens.keys() >= {"pre", "suf", "mid"}:
            raise UsageError("This model has no tokens for fill-in-the-middle. Load a code model, such as Granite 4.")
        # The model writes one of these where it would go on with another file or gap.
        self.stops = [text for text, token in added.items() if token in self._tokens.values()]
        self._controls = any_of([*self.stops, *tokenizer.special_texts])

    def encode(self, gap: Gap) -> list[int]:
        def plain(text: str) -> list[int]:
            require_characters(text, "The prompt")
            return self._tokenizer.encode_as_text(text, self._controls)

        def after(role: str, text: str, otherwise: str = "") -> list[int]:
            return [self._tokens[role], *plain(text)] if role in self._tokens else plain(otherwise)

        ids = self._tokenizer.first_ids + after("rep", "myproject\n")
        for name, text in gap.files:
            ids += after("sep", f"{name}\n", otherwise=_SNIPPET) + plain(text)
        ids += after("sep", "filename\n")
        return ids + after("pre", gap.before) + plain(gap.line) + after("suf", gap.after) + after("mid", "")
