"""Who may talk to the server.

Any web page can make a browser post to localhost, and by DNS rebinding even read the answer. The first shows in the
Origin header, and the second in Host.
"""

import hashlib
import hmac
import ipaddress
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError
from .protocols import error_response


@dataclass(frozen=True)
class Access:
    is_local: bool  # it listens only on loopback
    hosts: frozenset[str]  # further names by which it is reached, in lower case
    origins: frozenset[str]  # further web pages, likewise
    keys: tuple[bytes, ...]  # with none, anyone may ask

    def check_source(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        for host in headers.getlist("host"):
            name = host_name(host)
            is_own_address = not self.is_local and _address(name) is not None  # an address cannot be rebound
            if not (_is_loopback(name) or is_own_address or (name and name in self.hosts)):
                raise ApiError(403, f"This server is not known as {host!r:.100}. Start it with --allow-host.")
        for origin in headers.getlist("origin"):
            if not (_is_loopback(_host_of(origin)) or self.origins & {origin.lower(), "*"}):
                raise ApiError(403, f"Pages from {origin!r:.100} are refused. Start the server with --allow-origin.")

    def check_key(self, scope: Scope) -> None:
        if scope["path"] != "/health":
            self.client_of(scope)

    def client_of(self, scope: Scope) -> str | None:
        """A digest of the request's key, which means the same to a later server. None if there are no keys."""
        if not self.keys:
            return None
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for given in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            # Digests, so that the time does not tell the key's length either.
            digest = hashlib.sha256(given.strip().encode("latin-1")).digest()
            matches = [hmac.compare_digest(digest, hashlib.sha256(key).digest()) for key in self.keys]
            if any(matches):
                return digest.hex()
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        raise ApiError(401, message, code="invalid_api_key")


class Guard:
    """Middleware that lets only those requests through for which `check` raises nothing."""

    def __init__(self, app: ASGIApp, check: Callable[[Scope], None]) -> None:
        self._app = app
        self._check = check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        try:
            self._check(scope)
        except ApiError as error:
            answer = error_response(scope, error)
        await answer(scope, receive, send)


def host_name(host: str) -> str:
    """In lower case, and without a port."""
    return _host_of(f"//{host}")


def _host_of(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    return "" if "@" in url else parts.hostname or ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost" or name.endswith(".localhost")
