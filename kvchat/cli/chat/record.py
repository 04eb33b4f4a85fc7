"""One chat's transcript, and where it is being saved."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from kvchat import KvchatError, Transcript
from kvchat.cli import saved_chats
from kvchat.cli.output import notice
from kvchat.cli.saved_chats import Claim, InUseError


class Record:
    def __init__(self, autosave: bool) -> None:
        self.autosave = autosave
        self.behind = False  # whether the transcript has changes that are not on disk
        self.transcript = Transcript()
        self.claim: Claim | None = None  # None until there is a name or something to save
        self.saved_cache: Path | None = None  # where keys and values for this transcript may be

    def open(self, name: str) -> None:
        """Changes nothing if it fails."""
        transcript = saved_chats.read(name)
        claim = None
        if self.claim and self.claim.name == name:
            claim = self.claim
            self.claim = None
        elif self.autosave:
            try:
                claim = Claim(name)
                transcript = saved_chats.read(name)  # its last writer may have added a turn before it let go
            except InUseError:
                claim = Claim.like(name)
                notice(f"{name} is open in another chat, so this one goes on as {claim.name}.")
        self.begin(transcript)
        self.claim = claim
        self.saved_cache = saved_chats.cache_path_of(name)

    def begin(self, transcript: Transcript) -> None:
        self._release()
        self.transcript = transcript
        self.saved_cache = None
        self.behind = False

    def rename(self, name: str) -> None:
        """An earlier name keeps its copy, unless kvchat chose it."""
        transcript = self.transcript
        old = self.claim
        drops_old = not self.is_named_by_user
        if old and old.name == name:
            transcript.automatic_name = ""
            return
        new = Claim.new(name)
        try:
            if transcript.messages:
                new.write(replace(transcript, automatic_name=""))
                self.behind = False
        except KvchatError:
            new.release()
            raise
        transcript.automatic_name = ""
        self.claim = new
        if old and drops_old:
            with suppress(OSError):  # it may have none
                self.saved_cache = old.cache_path.rename(new.cache_path)
            old.delete()
        if old:
            old.release()

    def save(self) -> str:
        if self.claim is None:
            self.claim = Claim.like(None)
            self.transcript.automatic_name = self.claim.name
        self.claim.write(self.transcript)
        self.behind = False
        return self.claim.name

    @property
    def is_named_by_user(self) -> bool:
        return self.claim is not None and self.claim.name != self.transcript.automatic_name

    @property
    def name(self) -> str | None:
        """None if nothing is on disk."""
        return self.claim.name if self.claim and self.claim.path.exists() else None

    def changed(self) -> None:
        """A chat goes on when it cannot be saved, and the next change tries again."""
        self.behind = bool(self.transcript.messages or self.name)
        try:
            if self.autosave and self.behind:
                self.save()
        except KvchatError as error:
            notice(str(error))

    def _release(self) -> None:
        if self.claim:
            self.claim.release()
        self.claim = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._release()
