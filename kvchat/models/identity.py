"""Names a checkpoint's weights, for what is computed from them and stored.

A stamp is a hash of the files' paths, sizes and times, and the name is the first stamp that was seen for this content.
A stamp reads no weights, but chmod or touch change it. So when it changes, the files are read once, to see whether
their content is the same.
"""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from kvchat.system.storage import cache_folder, write_atomically
from kvchat_weights import Checkpoint
from kvchat_weights.tensors import Tensors

VERSION = 1


class Identity(NamedTuple):
    name: str
    stamp: str
    content: str  # a digest
    replaced: str  # the name of what these files held before, if anything


_known: WeakKeyDictionary[Tensors, Identity] = WeakKeyDictionary()


def identify(tensors: Tensors) -> Identity:
    if tensors not in _known:
        _known[tensors] = _look_up(tensors)
    return _known[tensors]


def last_name(tensors: Tensors) -> str:
    """What these files were last called; empty if they never were. It reads no weights."""
    return _read(_record_of(tensors)).name


def name_of(tensors: Tensors) -> str:
    """identify()'s name. For files that were never identified that will be their stamp, so they need not be read."""
    return identify(tensors).name if last_name(tensors) else tensors.stamp


def label_of(checkpoint: Checkpoint) -> str:
    """For people who look at the names of files."""
    return re.sub(r"[^\w.-]", "", checkpoint.short_name)


def place_of(tensors: Tensors) -> str:
    """A hash of the files' paths alone, which stays the same when they get new content."""
    return hashlib.sha256(b"\0".join(map(os.fsencode, tensors.files))).hexdigest()[:32]


def _record_of(tensors: Tensors) -> Path:
    return cache_folder("fingerprints") / f"{place_of(tensors)}.json"


def _look_up(tensors: Tensors) -> Identity:
    path = _record_of(tensors)
    earlier = _read(path)
    if earlier.stamp == tensors.stamp:
        return earlier
    identity = Identity(tensors.stamp, tensors.stamp, content="", replaced="")
    with suppress(OSError):  # then the stamp is the name, which at worst has something computed again
        content = _digest(tensors.files)
        if tensors.current_stamp() != tensors.stamp:  # these are no longer the files that were loaded
            return identity
        if content == earlier.content:
            identity = earlier._replace(stamp=tensors.stamp)
        else:
            identity = identity._replace(content=content, replaced=earlier.name)
        write_atomically(path, json.dumps({"version": VERSION} | identity._asdict()).encode())
    return identity


def _read(path: Path) -> Identity:
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        if stored["version"] == VERSION:
            return Identity(*(str(stored[name]) for name in Identity._fields))
    return Identity("", "", "", "")


def _digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
