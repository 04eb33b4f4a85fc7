"""A pattern for each string format that can be enforced.

llguidance's own take no escapes. They also allow 29 February in any year, the year 0000 and a 60th second.
"""

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([0-9][0-9]{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)"
_UP_TO_THE_28TH = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])"
_THE_29TH_OR_30TH = "(0[13-9]|1[0-2])-(29|30)"
_THE_31ST = "(0[13578]|1[02])-31"
_DATE = f"({_YEAR}-({_UP_TO_THE_28TH}|{_THE_29TH_OR_30TH}|{_THE_31ST})|{_LEAP_YEAR}-02-29)"

_COUNT = "[0-9]{1,40}"  # a small model would go on for ever
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.{_COUNT})?([Zz]|[+-]{_HOUR_AND_MINUTE})"
_HOURS = f"T({_COUNT}H({_COUNT}M)?({_COUNT}S)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"
_DAYS = f"({_COUNT}Y({_COUNT}M)?({_COUNT}D)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"

_HEX = "[0-9a-fA-F]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _ipv6_end(room: int) -> str:
    """What may follow `::`, in at most so many groups."""
    ends = [f"({_GROUP}:){{0,{room - size}}}{last}" for size, last in ((1, _GROUP), (2, _IPV4)) if size <= room]
    return f"({'|'.join(ends)})?" if ends else ""


_SHORTENED = "|".join(f"{':'.join([_GROUP] * count)}::{_ipv6_end(7 - count)}" for count in range(8))
_IPV6 = f"(({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})|{_SHORTENED})"

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST_NAME = rf"{_LABEL}(\.{_LABEL})*"
_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_MAILBOX = rf'({_WORD}(\.{_WORD})*|"([ !#-\[\]-~]|\\[ -~])*")'


def _uri_text(more: str) -> str:
    return f"([a-zA-Z0-9._~!$&'()*+,;={more}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"({_uri_text(':')}*@)?(\[({_IPV6}|v{_HEX}+\.{_uri_text(':')}+)\]|{_uri_text('')}*)(:[0-9]*)?"
_PATH = f"{_uri_text(':@/')}*"
_LOCATION = f"//{_AUTHORITY}(/{_PATH})?|/?({_uri_text(':@')}{_PATH})?"
_QUERY = f"{_uri_text(':@/?')}*"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|{_COUNT}W)",
    "email": rf"{_MAILBOX}@({_HOST_NAME}|\[({_IPV4}|IPv6:{_IPV6})\])",
    "hostname": _HOST_NAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:({_LOCATION})(\?{_QUERY})?(#{_QUERY})?",
}
LONGEST_HOST_NAME = 253
