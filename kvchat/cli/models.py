"""`kvchat models`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from kvchat import UsageError, internals
from kvchat.system.machine import format_bytes
from kvchat.system.storage import size_of

from .confirmation import YesFlag, confirm_deletion, require_deletion
from .flags import JsonFlag, model_names, option
from .output import notice, write_json, write_line


def models(
    pull: Annotated[list[str] | None, option("--pull", "ID", "Download it. Repeatable.")] = None,
    delete: Annotated[
        list[str] | None,
        option("--delete", "ID", "Delete it, and what was made from it. Repeatable.", autocompletion=model_names),
    ] = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """List, download or delete models.

    They are kept in the Hugging Face cache, which other programs share. -m takes any part of a name that fits only one.

    \b
      kvchat models
      kvchat models --pull HuggingFaceTB/SmolLM2-1.7B-Instruct
      kvchat chat -m 1.7b
    """
    from kvchat_weights.hub import cache_root

    if pull and delete:
        raise UsageError("--pull and --delete do not go together. Run them one after the other.")
    require_deletion(yes, "--delete", is_given=bool(delete))
    if delete:
        _delete(list(dict.fromkeys(delete)), yes, as_json)
    elif pull:
        for name in pull:
            _show([internals.pull(name)], as_json)
    else:
        found = internals.describe_all()
        _show(found, as_json)
        notice(f"{len(found)} in {cache_root()}: {format_bytes(sum(model.size_bytes for model in found))}")


def _show(found: list["internals.Downloaded"], as_json: bool) -> None:
    id_width = max((len(model.id) for model in found), default=0)
    family_width = max((len(model.family or "?") for model in found), default=0)
    for model in found:
        if as_json:
            write_json(asdict(model))
            continue
        verdict = "runs" if model.runs else f"does not run: {model.problem}"
        size = format_bytes(model.size_bytes)
        family = model.family or "?"
        write_line(
            f"{model.id:<{id_width}}  {model.revision or '':7.7}  {family:<{family_width}}  {size:>8}  {verdict}"
        )
        for name in model.gguf_files:
            write_line(f"  {name}")


def _delete(repos: list[str], yes: bool, as_json: bool) -> None:
    for repo in repos:  # all or none
        internals.require_downloaded(repo)
    doomed = list(map(internals.describe, repos))
    for model in doomed:
        is_link = Path(model.path).is_symlink()
        where = f"only its link at {model.path}" if is_link else f"in {model.path}"
        notice(f"This deletes {model.id}: {format_bytes(model.size_bytes)}, {where}")
        for path in internals.derived_files(model.id):
            notice(f"and weights that kvchat made from it: {format_bytes(size_of(path))}, in {path}")
    confirm_deletion(yes)
    for model in doomed:
        internals.delete(model.id)
        notice(f"Deleted {model.id}.")
        if as_json:
            write_json(asdict(model))
