"""A conversation as it is exported and shown."""

from typing import Any

from kvchat import Transcript
from kvchat.core.attachments import typed_part


def all_messages(transcript: Transcript) -> list[dict[str, Any]]:
    system = [] if transcript.system is None else [{"role": "system", "content": transcript.system}]
    return system + transcript.messages


def typed_texts(transcript: Transcript) -> list[str]:
    """What the user gave: the system prompt, the questions, and the labels of their files."""
    given = [message["content"] for message in all_messages(transcript) if message["role"] != "assistant"]
    return [*given, *map(typed_part, given), *transcript.files_in(transcript.messages)]


def as_markdown(transcript: Transcript) -> str:
    return "\n\n".join(f"## {each['role'].title()}\n\n{each['content']}" for each in all_messages(transcript))
