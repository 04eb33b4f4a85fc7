"""Puts the self-check before a back end's fast paths. A back end that has none never imports torch here."""

from kvchat.backends.base import AnyBackend
from kvchat_weights import Config


def guard(backend: AnyBackend, config: Config, kv_dtype: str) -> None:
    """From now on, the back end checks each fast path when it first needs it."""
    if backend.fast_paths:
        from .selfcheck import SelfCheck

        backend.trusts = SelfCheck(backend, config, kv_dtype).passes
