"""Typed reading of a JSON object that came with a checkpoint."""

from dataclasses import dataclass
from typing import Any, TypeGuard

from .files import InconsistentError


def _is_positive(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and 0 < value < 1e38


@dataclass(frozen=True)
class Fields:
    raw: dict[str, Any]
    source: str

    def invalid(self, key: str, expected: str) -> InconsistentError:
        found = f"is {self.raw[key]!r:.60}" if key in self.raw else "is missing"
        return InconsistentError(f"In the config of {self.source}, {key} {found} but must be {expected}", "Correct it.")

    def first_of(self, *keys: str) -> str:
        """The first that is present, or else the last."""
        return next((key for key in keys if key in self.raw), keys[-1])

    def with_values(self, values: dict[str, Any]) -> "Fields":
        return Fields(self.raw | values, self.source)

    def _get(self, key: str, default: object) -> object:
        return default if self.raw.get(key) is None else self.raw[key]

    def count(self, key: str, default: int | None = None, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
        value = self._get(key, default)
        if type(value) is not int or not minimum <= value <= maximum:
            raise self.invalid(key, f"a whole number from {minimum} to {maximum}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not _is_positive(value):
            raise self.invalid(key, "a positive number")
        return float(value)

    def numbers(self, key: str, count: int) -> tuple[float, ...]:
        values = self._get(key, None)
        if not isinstance(values, list) or len(values) != count or not all(map(_is_positive, values)):
            raise self.invalid(key, f"a list of {count} positive numbers")
        return tuple(map(float, values))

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
