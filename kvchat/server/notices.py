"""Tells whoever runs the server what was left out of a request, once for each kind."""

import logging

log = logging.getLogger(__name__)

MAX_NOTICES = 100  # clients choose the names in them, and could otherwise fill the log
_told: set[str] = set()


def tell(notice: str) -> None:
    if notice in _told or len(_told) >= MAX_NOTICES:
        return
    _told.add(notice)
    log.warning("%s", notice)
    if len(_told) == MAX_NOTICES:
        log.warning("After these %d notices about requests, no more are shown.", MAX_NOTICES)
