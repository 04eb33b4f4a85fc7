"""Finds a checkpoint's chat templates."""

import logging
from pathlib import Path

from kvchat.core.naming import naming
from kvchat_weights import Checkpoint
from kvchat_weights.files import damaged, read_json, require_content

log = logging.getLogger(__name__)

_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


def _mistral(user: str, system: str = "") -> str:
    """`user` and `system` are Jinja for a message of that role. Without a system role, the usual repair applies."""
    return (
        "{{ bos_token }}{% for message in messages %}"
        f"{{% if message.role == 'user' %}}{user}"
        f"{{% elif message.role == 'system' %}}{system}"
        "{% elif message.role == 'assistant' %}{{ message.content + eos_token }}"
        "{% endif %}{% endfor %}"
    )


# For Mistral's own checkpoints, llama.cpp's converter writes only such a name.
# SentencePiece puts a space after each control token by itself, so Tekken can share its templates.
_V3 = _mistral("[INST]{{ message.content }}[/INST]")
_V7 = _mistral("[INST]{{ message.content }}[/INST]", "[SYSTEM_PROMPT]{{ message.content }}[/SYSTEM_PROMPT]")
_NAMED = {
    "mistral-v1": _mistral("[INST] {{ message.content }} [/INST]{{ '' if loop.last else ' ' }}"),
    "mistral-v3": _V3,
    "mistral-v3-tekken": _V3,
    "mistral-v7": _V7,
    "mistral-v7-tekken": _V7,
}


def templates_of(checkpoint: Checkpoint) -> dict[str, str]:
    """By name. If there is no `default`, `tool_use` serves as that too, as in llama.cpp."""
    found = checkpoint.vocabulary.templates if checkpoint.vocabulary else find_templates(checkpoint.folder)
    templates = {name: _NAMED.get(source, source) for name, source in found.items()}
    if "tool_use" in templates:
        templates.setdefault("default", templates["tool_use"])
    if templates and "default" not in templates:
        log.warning(naming("None of the checkpoint's chat templates is its default. Give one with {chat_template}."))
    return templates


def find_templates(folder: Path) -> dict[str, str]:
    """As in transformers, files of their own overrule all in the settings."""
    if in_files := {name: _read(folder / file) for name, file in _FILES.items() if (folder / file).exists()}:
        return in_files
    stored = (read_json(folder / name).get("chat_template") for name in ("tokenizer_config.json", "chat_template.json"))
    found = next(filter(None, stored), None)
    if isinstance(found, list):
        found = {str(each.get("name")): each.get("template") for each in found if isinstance(each, dict)}
    named = found if isinstance(found, dict) else {"default": found}
    return {name: source for name, source in named.items() if isinstance(source, str) and source}


def _read(path: Path) -> str:
    try:
        return require_content(path).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise damaged(path, "it is not UTF-8") from error
