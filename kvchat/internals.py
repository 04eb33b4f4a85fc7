"""What the command line and the server need beyond the public names. No promise to users covers it."""

from importlib import import_module
from typing import TYPE_CHECKING

from kvchat.api.settings import BACKENDS, DEFAULT_MODEL, KV_DTYPES, QUANTIZATIONS, SPLITS, Settings, model_name
from kvchat.generation.constraints.output_spec import OutputSpec
from kvchat.generation.options import DECLARED, OUTPUT, overridden, without_rivals

if TYPE_CHECKING:
    from kvchat.api.catalogue import Downloaded, delete, derived_files, describe, describe_all, pull, require_downloaded
    from kvchat.api.loader import load_engine
    from kvchat.api.ranks import follow
    from kvchat.cache.registry import option_types, parse_strategy, registered, split_spec, strategy_class
    from kvchat.generation.constraints.validate import require_enforceable
    from kvchat.parallel.group import joined

_HOMES = {
    "kvchat.api.catalogue": "Downloaded delete derived_files describe describe_all pull require_downloaded",
    "kvchat.api.loader": "load_engine",
    "kvchat.api.ranks": "follow",
    "kvchat.cache.registry": "option_types parse_strategy registered split_spec strategy_class",
    "kvchat.generation.constraints.validate": "require_enforceable",
    "kvchat.parallel.group": "joined",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """These are imported on first use, so that `kvchat --help` does not wait for them."""
        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(import_module(home), name)
        raise AttributeError(f"module 'kvchat.internals' has no attribute {name!r}")
