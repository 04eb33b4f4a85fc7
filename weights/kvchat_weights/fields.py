"""Typed reading of a JSON object that came with a checkpoint."""

import math
from dataclasses import dataclass
from typing import Any

from .files import CheckpointError


@dataclass(frozen=True)
class Fields:
    raw: dict[str, Any]
    source: str

    def invalid(self, key: str, expected: str) -> CheckpointError:
        found = f"is {self.raw[key]!r:.60}" if key in self.raw else "is missing"
        return CheckpointError(f"In the config of {self.source}, {key} {found} but must be {expected}. Correct it.")

    def _get(self, key: str, default: object) -> object:
        return default if self.raw.get(key) is None else self.raw[key]

    def count(self, key: str, default: int | None = None, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
        value = self._get(key, default)
        if type(value) is not int or not minimum <= value <= maximum:
            raise self.invalid(key, f"a whole number from {minimum} to {maximum}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def per_layer(self, key: str, layers: int, allowed: tuple[object, ...]) -> list[Any]:
        """Empty where the key is absent."""
        values = self._get(key, [])
        if not isinstance(values, list) or 0 < len(values) < layers or any(value not in allowed for value in values):
            raise self.invalid(key, f"a list with one of {allowed} for each of the {layers} layers")
        return values[:layers]
