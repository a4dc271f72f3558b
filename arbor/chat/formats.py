"""The `format`s of JSON Schema's strings as patterns, which also work on strings that stand outside JSON.

Each pattern leaves out what Pydantic or Zod would refuse, such as a 30th of February or a leap second. Times
keep their offsets, which the standard asks for and Zod 3 by default does not take.
"""

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_MINUTE})"
_N = r"\d{1,5}"
_SECONDS = rf"{_N}(\.\d{{1,6}})?S"
_HOURS = f"T({_N}H({_N}M)?({_SECONDS})?|{_N}M({_SECONDS})?|{_SECONDS})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,38}[a-zA-Z0-9])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"


def _ipv6() -> str:
    group = f"{_HEX}{{1,4}}"

    def up_to(groups: int) -> str:
        return f"({group}(:{group}){{0,{groups - 1}}})?" if groups else ""

    shortened = (f"{up_to(before)}::{up_to(7 - before)}" for before in range(8))
    return "|".join([f"{group}(:{group}){{7}}", *shortened])


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    return f"({letter}{{4}})*({letter}{{2}}==|{letter}{{3}}=)?"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_N}W|({_N}Y({_N}M)?({_N}D)?|{_N}M({_N}D)?|{_N}D)({_HOURS})?|{_HOURS})",
    "email": rf"[\w+-]+(\.[\w+-]+)*@({_LABEL}\.)+[a-zA-Z]{{2,24}}",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,5}}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "ipvanyaddress": f"{_IPV4}|{_ipv6()}",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "fraction": r"-?\d+(/[1-9]\d*)?",
}
# These formats say what a string is for, and allow any text.
FREE_FORMATS = ("binary", "password", "path", "file-path", "directory-path")
# How Zod's patterns for email, duration and hostname begin. They look ahead, so the format's is used instead.
ZODS_LOOKAHEADS = (r"^(?!\.)(?!.*\.\.)", r"^P(?:(\d+W)|(?!.*W)", r"^(?=.{1,253}\.?$)")
