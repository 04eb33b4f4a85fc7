"""What one key's later requests may refer to by an id. It lies in memory only."""

import json
from collections import OrderedDict

from .wire import Json

MAX_STORED_BYTES = 64 << 20
_BYTES_PER_ENTRY = 256  # for its id and Python's objects


class Store:
    """Lists of items, as JSON. The one that was used longest ago goes first."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self.nbytes = 0

    def put(self, name: str, items: list[Json]) -> None:
        self._entries[name] = json.dumps(items, ensure_ascii=False).encode(errors="surrogatepass")
        self.nbytes += len(self._entries[name]) + _BYTES_PER_ENTRY
        while self.nbytes > MAX_STORED_BYTES:
            _, oldest = self._entries.popitem(last=False)
            self.nbytes -= len(oldest) + _BYTES_PER_ENTRY

    def get(self, name: str) -> bytes | None:
        if name in self._entries:
            self._entries.move_to_end(name)
        return self._entries.get(name)
