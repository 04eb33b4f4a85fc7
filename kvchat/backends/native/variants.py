"""Chooses among the variants of the kernels, which are one source compiled for several instruction sets."""

import logging
import os

from kvchat.core.errors import UsageError

from . import _core

log = logging.getLogger(__name__)

VARIABLE = "KVCHAT_KERNELS"
PORTABLE = "portable"


def usable() -> list[str]:
    """Those that this processor can run, the fastest first."""
    return [name for name, runs_here in _core.variants() if runs_here]


def candidates() -> list[str]:
    """The environment can rule out the faster ones."""
    names = usable()
    wanted = os.environ.get(VARIABLE) or names[0]
    if wanted not in names:
        raise UsageError(
            f"{VARIABLE} is {wanted!r}, but the kernels that run here are {', '.join(names)}. Name one, or unset it."
        )
    return names[names.index(wanted) :]


def problem(variant: str) -> str:
    """Why the variant cannot be trusted on this processor; empty if it can."""
    difference = "" if variant == PORTABLE else _core.find_difference(variant)
    return difference and f"their {difference} differ from the portable kernels'"


def choose_variant() -> str:
    for variant in candidates():
        if not (reason := problem(variant)):
            break
        log.warning("Not using the %s kernels, which failed their self-check: %s.", variant, reason)
    return variant
