"""A conversation as it is exported and shown."""

from typing import Any

from kvchat import Transcript


def all_messages(transcript: Transcript) -> list[dict[str, Any]]:
    system = [] if transcript.system is None else [{"role": "system", "content": transcript.system}]
    return system + transcript.messages


def as_markdown(transcript: Transcript) -> str:
    return "\n\n".join(f"## {each['role'].title()}\n\n{each['content']}" for each in all_messages(transcript))
