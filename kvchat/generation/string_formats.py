"""Closes the gaps in llguidance's string formats.

Those allow 29 February in any year, and what parsers reject: the year 0000, a 60th second and an endless host name.
"""

from typing import Any

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([0-9][0-9]{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)"
_UP_TO_THE_28TH = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])"
_THE_29TH_OR_30TH = "(0[13-9]|1[0-2])-(29|30)"
_THE_31ST = "(0[13578]|1[02])-31"
_DATE = f"({_YEAR}-({_UP_TO_THE_28TH}|{_THE_29TH_OR_30TH}|{_THE_31ST})|{_LEAP_YEAR}-02-29)"

_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-]{_HOUR_AND_MINUTE})"

_PATTERNS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}[Tt]{_TIME}$"}
_LONGEST_HOST_NAME = 253


def narrow_format(part: dict[str, Any]) -> None:
    """The limit goes under allOf, so that the part's own pattern or length holds too."""
    name = str(part.get("format"))
    others = part.get("allOf", [])
    lists_its_values = "const" in part or "enum" in part
    if lists_its_values or not isinstance(others, list):
        return
    if name in _PATTERNS:
        del part["format"]  # with both and a length, llguidance cannot tell whether any string fits
        part["allOf"] = [*others, {"pattern": _PATTERNS[name]}]
    elif name == "hostname":
        part["allOf"] = [*others, {"maxLength": _LONGEST_HOST_NAME}]
