"""Finds a checkpoint's chat template."""

import logging
from pathlib import Path

from kvchat_weights import Checkpoint
from kvchat_weights.files import damaged, read_json, require_content

log = logging.getLogger(__name__)


def template_of(checkpoint: Checkpoint) -> str | None:
    return checkpoint.vocabulary.template if checkpoint.vocabulary else find_template(checkpoint.folder)


def find_template(folder: Path) -> str | None:
    path = folder / "chat_template.jinja"
    if path.exists():
        try:
            return require_content(path).read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise damaged(path, "it is not UTF-8") from error
    stored = (read_json(folder / name).get("chat_template") for name in ("tokenizer_config.json", "chat_template.json"))
    found = next(filter(None, stored), None)
    if isinstance(found, list):
        found = {each.get("name"): each.get("template") for each in found if isinstance(each, dict)}
    if isinstance(found, dict):
        if "default" not in found:
            log.warning("None of the checkpoint's chat templates is its default. Give one with `chat_template`.")
        found = found.get("default")
    return found if isinstance(found, str) else None
