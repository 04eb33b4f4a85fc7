"""A conversation as it is exported and shown."""

from typing import Any

from kvchat import Transcript, internals
from kvchat.core.attachments import typed_part


def all_messages(transcript: Transcript) -> list[dict[str, Any]]:
    system = [] if transcript.system is None else [{"role": "system", "content": transcript.system}]
    return system + transcript.messages


def typed_texts(transcript: Transcript) -> list[str]:
    """What the user gave: the system prompt, the questions, and the labels of their files."""
    given = [message["content"] for message in all_messages(transcript) if message["role"] != "assistant"]
    return [*given, *map(typed_part, given), *transcript.files_in(transcript.messages)]


def readable_text(reply: str) -> str:
    return "".join(internals.readable([reply]))


def as_markdown(transcript: Transcript) -> str:
    sections = []
    for message in all_messages(transcript):
        text = readable_text(message["content"]) if message["role"] == "assistant" else message["content"]
        sections.append(f"## {message['role'].title()}\n\n{text}")
    return "\n\n".join(sections)
