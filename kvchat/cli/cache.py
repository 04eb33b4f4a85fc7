"""`kvchat cache`"""

import shutil
from typing import Annotated

from kvchat import KvchatError
from kvchat.system.machine import format_bytes
from kvchat.system.storage import cache_folder, size_of

from .flags import option
from .output import write_line
from .saved_caches import beside_conversations

KINDS = ("weights", "self-check")


def cache(clear: Annotated[bool, option("--clear", None, "Delete it.")] = False) -> None:
    """Show what kvchat keeps on disk to start faster."""
    own = {
        path: str(path.relative_to(cache_folder())) for kind in KINDS for path in sorted(cache_folder(kind).glob("*"))
    }
    labels = own | {path: str(path) for path in beside_conversations()}
    sizes = {path: size_of(path) for path in labels}
    for path, size in sizes.items():
        write_line(f"{format_bytes(size):>9}  {labels[path]}")
    try:
        for folder in filter(lambda folder: clear and folder.exists(), map(cache_folder, KINDS)):
            shutil.rmtree(folder)
        for path in labels if clear else ():
            path.unlink(missing_ok=True)
    except OSError as error:
        raise KvchatError(f"Cannot delete {error.filename}: {error.strerror}. Check its permissions.") from error
    places = f"{cache_folder()}{' and beside conversations' if len(labels) > len(own) else ''}"
    write_line(f"{format_bytes(sum(sizes.values())):>9}  {'deleted from' if clear else 'in'} {places}")
