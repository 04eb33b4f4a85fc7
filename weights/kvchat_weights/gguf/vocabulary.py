"""A GGUF file's tokenizer, chat template and stop tokens, checked. The rules are llama.cpp's."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from ..families import refusal
from ..fields import Fields
from .header import Header


class Kind(IntEnum):
    """Numbered as in GGUF, and in SentencePiece."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Splitting(NamedTuple):
    """How a byte-level BPE cuts a text into words."""

    patterns: tuple[str, ...]  # each cuts what the one before has left
    takes_whole_words: bool = False  # before any merge; such a tokenizer also adds BOS by default


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_CASED_WORD}{_CONTRACTION}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
SPLITTINGS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), Splitting((_LLAMA3,), takes_whole_words=True)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), Splitting((_LLAMA3,))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting((_QWEN2,))),
    **dict.fromkeys(("smollm", "refact", "starcoder"), Splitting((r"\p{N}", _GPT2))),
    **dict.fromkeys(("tekken", "pixtral"), Splitting((_TEKKEN,), takes_whole_words=True)),
    "gpt-4o": Splitting((_GPT4O,)),
    "gpt-2": Splitting((_GPT2,)),
}

# A file has room for only one EOS, so these are known by their spelling. Some files fail to mark them as controls.
_END_TOKENS = frozenset(
    {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"}
)
_END_TOKENS_IF_CONTROLS = frozenset({"</s>", "<eos>"})  # in other vocabularies they are plain text
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@dataclass(frozen=True)
class Vocabulary:
    source: str
    tokens: list[str]
    kinds: list[int]
    scores: list[float]  # SentencePiece's
    merges: list[str]  # a byte-level BPE's
    splitting: Splitting | None  # None: SentencePiece
    named: dict[str, int]  # under the names of tokenizer_config.json
    end_ids: frozenset[int]
    adds_bos: bool
    adds_eos: bool
    adds_space: bool
    controls_eat_spaces: bool  # whether the spaces after a control token are dropped
    template: str | None


def vocabulary_of(header: Header, source: str) -> Vocabulary:
    keys = header.keys_under("tokenizer.ggml.")
    splitting = _splitting(keys, source)
    fields = Fields(keys if splitting else _SENTENCEPIECE_IDS | keys, source)
    tokens = _list(fields, "tokens", str)
    kinds = _list(fields, "token_type", int, len(tokens))
    if not set(kinds) <= set(Kind):
        raise fields.invalid("token_type", "numbers from 1 to 6")

    def token_id(name: str) -> int | None:
        number = fields.raw.get(f"{name}_token_id")
        return number if type(number) is int and 0 <= number < len(tokens) else None  # -1 also means none

    end_ids = {number for name in ("eos", "eot", "eom") if (number := token_id(name)) is not None}
    for number, token in enumerate(tokens):
        if token in _END_TOKENS or (token in _END_TOKENS_IF_CONTROLS and kinds[number] == Kind.CONTROL):
            end_ids.add(number)
            kinds[number] = Kind.CONTROL
    described = f"{header.keys['general.architecture']} {header.keys.get('general.name')}".lower()
    is_phi3 = "phi3" in described or "phi-3" in described  # some were converted as llama
    template = header.keys.get("tokenizer.chat_template")
    return Vocabulary(
        source=source,
        tokens=tokens,
        kinds=kinds,
        scores=[] if splitting else _list(fields, "scores", float, len(tokens)),
        merges=_list(fields, "merges", str) if splitting else [],
        splitting=splitting,
        named={name: number for name, key in _NAMED.items() if (number := token_id(key)) is not None},
        end_ids=frozenset(end_ids),
        adds_bos=fields.flag("add_bos_token", splitting is None or splitting.takes_whole_words),
        adds_eos=fields.flag("add_eos_token"),
        adds_space=fields.flag("add_space_prefix", True),
        controls_eat_spaces=is_phi3 and splitting is None,
        template=template if isinstance(template, str) and template else None,
    )


def _splitting(keys: dict[str, Any], source: str) -> Splitting | None:
    remedy = "Use the safetensors checkpoint that it was made from."
    model = str(keys.get("model", "none"))
    if model == "llama":
        return None
    if model != "gpt2":
        raise refusal(source, f"has the tokenizer {model!r:.60}", remedy)
    name = str(keys.get("pre", "default"))
    if name not in SPLITTINGS:
        raise refusal(source, f"has the pre-tokenizer {name!r:.60}", remedy)
    return SPLITTINGS[name]


def _list(fields: Fields, key: str, element: type, length: int | None = None) -> list[Any]:
    """All elements of a list in a GGUF file have one type."""
    values = fields.raw.get(key)
    if (
        not isinstance(values, list)
        or not values
        or type(values[0]) is not element
        or length not in (None, len(values))
    ):
        raise fields.invalid(key, f"a list of {element.__name__}{', one for each token' if length else ''}")
    return list(values)
