"""What the names of GGUF files say: which quantisation, and which part of how many."""

import re
from collections.abc import Iterable
from pathlib import Path

from ..files import CheckpointError, listed, stays_inside

PREFERRED = ("Q4_K_M", "Q8_0")
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
# An image encoder, a head that drafts for the model, or the statistics for a quantisation, which name no type.
_NO_MODEL = re.compile(r"mmproj|(^|/)(mtp|eagle3|dflash|dspark)-[^/]*$|^(?!.*(q\d_|f16|f32)).*imatrix", re.IGNORECASE)
_UNREADABLE = re.compile(r"(?<![a-z0-9])(i?q1_\w+|tq[12]_\w+|nvfp4)", re.IGNORECASE)
_FEW_BITS = re.compile(r"(?<![a-z0-9])i?q([23])_", re.IGNORECASE)


def parts_of(name: str) -> list[str]:
    """The names of all parts of its model."""
    split = _SPLIT.fullmatch(name)
    if not split or not int(split[2]):
        return [name]
    return [f"{split[1]}-{number:05}-of-{split[2]}.gguf" for number in range(1, int(split[2]) + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """The first part of each model whose parts are all there."""
    present = {name for name in names if name.lower().endswith(".gguf") and stays_inside(name)}
    firsts = [name for name in present if name == parts_of(name)[0] and not _NO_MODEL.search(name)]
    return sorted(name for name in firsts if present.issuperset(parts_of(name)))


def models_under(snapshot: Path) -> list[str]:
    return models_among(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())


def find(models: list[str], quantization: str) -> str | None:
    """The first model whose name has the quantisation as a whole word. If none is given, PREFERRED goes first."""
    if not quantization:
        choices = [find(models, each) for each in PREFERRED] + sorted(models, key=_bits_lacking)
        return next(filter(None, choices), None)
    word = re.compile(rf"(?<![a-z0-9]){re.escape(quantization)}(?!\w)", re.IGNORECASE)
    return next(filter(word.search, models), None)


def _bits_lacking(name: str) -> int:
    """Of four. A file that would be refused lacks all."""
    few = _FEW_BITS.search(name)
    return 4 if _UNREADABLE.search(name) else 4 - int(few[1]) if few else 0


def choose(repo: str, models: list[str], quantization: str) -> str:
    """Spares the download of a file whose name shows that it would be refused."""
    if not models:
        raise CheckpointError(f"{repo} has no GGUF files. Drop `:{quantization}`.")
    name = find(models, quantization)
    if name is None:
        raise CheckpointError(f"{repo} has no {quantization} file. Name one of {listed(models, most=30)}.")
    if found := _UNREADABLE.search(name):
        raise CheckpointError(f"kvchat does not run {found[0].upper()} weights. Use {repo}:Q4_K_M, or a larger one.")
    return name
