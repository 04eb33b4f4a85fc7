"""`kvchat cache`"""

import shutil
from typing import Annotated

from ..errors import KvchatError
from ..machine import format_bytes
from ..storage import cache_folder, size_of
from .flags import option
from .output import write_line

KINDS = ("weights", "self-check")


def cache(clear: Annotated[bool, option("--clear", None, "Delete it.")] = False) -> None:
    """Show what kvchat keeps on disk to start faster."""
    entries = sorted(path for kind in KINDS for path in cache_folder(kind).glob("*"))
    sizes = {path: size_of(path) for path in entries}
    for path, size in sizes.items():
        write_line(f"{format_bytes(size):>9}  {path.relative_to(cache_folder())}")
    try:
        for folder in filter(lambda folder: clear and folder.exists(), map(cache_folder, KINDS)):
            shutil.rmtree(folder)
    except OSError as error:
        raise KvchatError(f"Cannot delete {error.filename}: {error.strerror}. Check its permissions.") from error
    write_line(f"{format_bytes(sum(sizes.values())):>9}  {'deleted from' if clear else 'in'} {cache_folder()}")
