"""A GGUF file's tokenizer, chat template and stop tokens, checked. The rules are llama.cpp's."""

import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from ..families import refusal
from ..fields import Fields
from .header import Header
from .splittings import OF_MODELS, SPLITTINGS, Splitting


class Kind(IntEnum):
    """Numbered as in GGUF, and in SentencePiece."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# A file has room for only one EOS, so these are known by their spelling. Some files fail to mark them as controls.
_END_TOKENS = frozenset(
    {"<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>"}
    | {"<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>", "<end_of_utterance>", "[e~["}
    | {"<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<eos>", "</s>"}
    | {"<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"}
    # Fill-in-the-middle's padding, and its marks for the next repository or file.
    | {"<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"}
    | {
        "<|fim_repo|>",
        "<|repo_name|>",
        "<fim-repo>",
        "<REPO>",
        "<reponame>",
        "<|file_sep|>",
        "<|plamo:file_separator|>",
    }
)
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_INFILL_ROLES = ("pre", "suf", "mid", "pad", "rep", "sep")
_PLAIN_IN_SOME = ("</s>", "<eos>")  # they keep their kind, so that a text that has them keeps its ids
_MARKER = re.compile(r"<[^\s<>]*[A-Za-z][^\s<>]*>|\[/?[A-Z_]{2,}\]")
_ROLE_MARKERS = ("<|system|>", "<|user|>", "<|assistant|>")  # a template may put these together from a role
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@dataclass(frozen=True)
class Vocabulary:
    source: str
    tokens: list[str]
    kinds: list[int]
    scores: list[float]  # SentencePiece's
    merges: list[str]  # a BPE's
    splitting: Splitting | None  # None: SentencePiece
    named: dict[str, int]  # under the names of tokenizer_config.json
    end_ids: frozenset[int]
    infill_ids: dict[str, int]  # by _INFILL_ROLES
    adds_bos: bool
    adds_eos: bool
    adds_space: bool
    applies_nfc: bool
    controls_eat_spaces: bool  # whether the spaces after a control token are dropped
    templates: dict[str, str]  # by name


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

    named = {name: number for name, key in _NAMED.items() if (number := token_id(key)) is not None}
    ids = {token: number for number, token in enumerate(tokens)}
    end_ids = {number for name in _END_KEYS if (number := token_id(name)) is not None}
    for token in _end_tokens(ids, kinds):
        end_ids.add(ids[token])
        if token not in _PLAIN_IN_SOME:
            kinds[ids[token]] = Kind.CONTROL
    templates = _templates(header)
    # Some files give a template's markers the kind of ordinary tokens, which would be cut into pieces.
    for marker in _markers(" ".join(templates.values()), {name: tokens[number] for name, number in named.items()}):
        if marker in ids and kinds[ids[marker]] in (Kind.NORMAL, Kind.UNUSED):
            is_markup = re.fullmatch("</?[a-z]+>", marker) and ids[marker] not in named.values()
            kinds[ids[marker]] = Kind.USER_DEFINED if is_markup else Kind.CONTROL
    described = f"{header.keys['general.architecture']} {header.keys.get('general.name')}".lower()
    is_phi3 = "phi3" in described or "phi-3" in described  # some were converted as llama
    needs_bos = splitting in OF_MODELS.values()  # early files deny it
    return Vocabulary(
        source=source,
        tokens=tokens,
        kinds=kinds,
        scores=[] if splitting else _list(fields, "scores", float, len(tokens)),
        merges=_list(fields, "merges", str) if splitting else [],
        splitting=splitting,
        named=named,
        end_ids=frozenset(end_ids),
        infill_ids={role: number for role in _INFILL_ROLES if (number := token_id(f"fim_{role}")) is not None},
        adds_bos=needs_bos or fields.flag("add_bos_token", splitting is None or splitting.adds_bos),
        adds_eos=fields.flag("add_eos_token"),
        adds_space=fields.flag("add_space_prefix", True),
        applies_nfc=splitting is not None and fields.flag("normalizer.nfc", splitting.applies_nfc),
        controls_eat_spaces=is_phi3 and splitting is None,
        templates=templates,
    )


def _end_tokens(ids: dict[str, int], kinds: list[int]) -> set[str]:
    found = ids.keys() & _END_TOKENS
    if found & {"<|call|>", "<|calls|>"} and found & {"<|return|>", "<|flush|>"}:
        found.discard("<|end|>")  # it ends only one of a reply's messages
    is_gemmas = "<start_of_turn>" in ids or "<|tool_response>" in ids
    if is_gemmas and "</s>" in ids and kinds[ids["</s>"]] != Kind.CONTROL:
        found.discard("</s>")  # it is HTML there
    return found


def _templates(header: Header) -> dict[str, str]:
    stored = header.keys_under("tokenizer.chat_template.") | {"default": header.keys.get("tokenizer.chat_template")}
    return {name: source for name, source in stored.items() if isinstance(source, str) and source}


def _markers(template: str, named: dict[str, str]) -> set[str]:
    """The texts that a template may write as tokens."""
    markers = {*_MARKER.findall(template), *(_ROLE_MARKERS if "<|" in template else ())}
    return markers | {token for name, token in named.items() if name in template and _MARKER.fullmatch(token)}


def _splitting(keys: dict[str, Any], source: str) -> Splitting | None:
    remedy = "Use the safetensors checkpoint that it was made from."
    model = str(keys.get("model", "none"))
    if model == "llama":
        return None
    if model in OF_MODELS:
        return OF_MODELS[model]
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
