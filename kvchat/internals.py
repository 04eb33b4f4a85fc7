"""What the command line and the server need beyond the public names. No promise to users covers it."""

from typing import TYPE_CHECKING

from kvchat.api.settings import BACKENDS, DEFAULT_MODEL, KV_DTYPES, QUANTIZATIONS, SPLITS, Settings, model_name
from kvchat.core.lazy import importer
from kvchat.generation.constraints.output_spec import OutputSpec
from kvchat.generation.options import DECLARED, OUTPUT, overridden, without_rivals

if TYPE_CHECKING:
    from kvchat.api.catalogue import Downloaded, delete, derived_files, describe, describe_all, pull, require_downloaded
    from kvchat.api.engine import prompter_of
    from kvchat.api.loader import load_engine
    from kvchat.api.ranks import follow
    from kvchat.api.window import prompt_limit, within
    from kvchat.cache.registry import option_types, parse_strategy, registered, split_spec, strategy_class, swept
    from kvchat.generation.constraints.validate import require_enforceable
    from kvchat.parallel.world import joined
    from kvchat.text.infill import Gap
    from kvchat.text.readable import readable
else:
    _HOMES = {
        "kvchat.api.catalogue": "Downloaded delete derived_files describe describe_all pull require_downloaded",
        "kvchat.api.engine": "prompter_of",
        "kvchat.api.loader": "load_engine",
        "kvchat.api.ranks": "follow",
        "kvchat.api.window": "prompt_limit within",
        "kvchat.cache.registry": "option_types parse_strategy registered split_spec strategy_class swept",
        "kvchat.generation.constraints.validate": "require_enforceable",
        "kvchat.parallel.world": "joined",
        "kvchat.text.infill": "Gap",
        "kvchat.text.readable": "readable",
    }
    __getattr__ = importer(__name__, _HOMES)
